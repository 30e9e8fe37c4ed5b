"""A Monte Carlo estimate that knows its error."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

#: Draws come in this many independent sets, whose spread gives the standard error.
REPLICATES = 8


@dataclass(frozen=True, eq=False)
class Estimate:
    """A criterion's value and its standard error, which is 0 for a closed form.

    Subtracting two estimates from the same acquisition function or problem compares their designs
    on the same draws. The difference usually has a far smaller error than either.

    Attributes:
        replicates: ``R x [batch]`` independent estimates.
    """

    replicates: Tensor

    @property
    def mean(self) -> Tensor:
        """``[batch]``."""
        return self.replicates.mean(0)

    @property
    def standard_error(self) -> Tensor:
        """``[batch]``."""
        count = len(self.replicates)
        return self.replicates.std(0) / count**0.5 if count > 1 else torch.zeros_like(self.mean)

    def __sub__(self, other: Estimate) -> Estimate:
        first, second = (estimate.replicates.movedim(0, -1) for estimate in (self, other))
        return Estimate((first - second).movedim(-1, 0))

    def __neg__(self) -> Estimate:
        return Estimate(-self.replicates)

    def __repr__(self) -> str:
        pairs = zip(self.mean.flatten().tolist(), self.standard_error.flatten().tolist())
        return f"Estimate({', '.join(f'{mean:.6g} ± {error:.2g}' for mean, error in pairs)})"
