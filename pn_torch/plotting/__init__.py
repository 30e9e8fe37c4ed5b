"""Pictures. They need Matplotlib, which the ``plot`` extra installs."""

from pn_torch.plotting.design import criterion
from pn_torch.plotting.evidence import corner
from pn_torch.plotting.pde import solution
from pn_torch.plotting.quadrature import calibration, convergence, posterior
from pn_torch.plotting.quantities import curve, distribution, sensitivities, sensitivity
from pn_torch.plotting.rows import related
from pn_torch.plotting.subspace import directions

__all__ = [
    "calibration",
    "convergence",
    "corner",
    "criterion",
    "curve",
    "directions",
    "distribution",
    "posterior",
    "related",
    "sensitivities",
    "sensitivity",
    "solution",
]
