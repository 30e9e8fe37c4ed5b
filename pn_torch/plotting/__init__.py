"""Pictures. They need Matplotlib, which the ``plot`` extra installs."""

from pn_torch.plotting.design import criterion
from pn_torch.plotting.evidence import corner
from pn_torch.plotting.pde import solution
from pn_torch.plotting.quadrature import calibration, convergence, posterior
from pn_torch.plotting.quantities import curve, distribution, sensitivities, sensitivity
from pn_torch.plotting.rows import related

__all__ = [
    "calibration",
    "convergence",
    "corner",
    "criterion",
    "curve",
    "distribution",
    "posterior",
    "related",
    "sensitivities",
    "sensitivity",
    "solution",
]
