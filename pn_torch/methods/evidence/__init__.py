"""Models of a function that is a nonlinear map of a ``FunctionalGP``."""

from pn_torch.methods.evidence.logarithm import LogGP
from pn_torch.methods.evidence.square_root import SquareRootGP
from pn_torch.methods.evidence.warped import WarpedGP

__all__ = ["LogGP", "SquareRootGP", "WarpedGP"]
