"""Pictures. They need Matplotlib, which the ``plot`` extra installs."""

from pn_torch.plotting.design import criterion
from pn_torch.plotting.pde import solution
from pn_torch.plotting.quadrature import calibration, convergence, posterior

__all__ = ["calibration", "convergence", "criterion", "posterior", "solution"]
