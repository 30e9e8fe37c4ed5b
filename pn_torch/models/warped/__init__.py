"""Models of a function that is a nonlinear map of a ``FunctionalGP``."""

from pn_torch.models.warped.base import WarpedGP
from pn_torch.models.warped.logarithm import LogGP
from pn_torch.models.warped.square_root import SquareRootGP

__all__ = ["LogGP", "SquareRootGP", "WarpedGP"]
