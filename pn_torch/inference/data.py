"""What a fit is given."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from pn_torch.functionals import Functional


@dataclass(frozen=True, eq=False)
class Data:
    """``n`` observations of each of ``k`` functions, which will share their hyperparameters.

    Attributes:
        functional: What was observed, with ``n`` components.
        Y: The ``n x k`` values, in the user's units.
        error: Their ``n x k`` known standard deviations, from noise or from rounding.
    """

    functional: Functional
    Y: Tensor
    error: Tensor | None = None

    @property
    def X(self) -> Tensor:
        """The ``n x d`` nodes, if the observations are values."""
        return self.functional.blocks[0][0].atom.X
