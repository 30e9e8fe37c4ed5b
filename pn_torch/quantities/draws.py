"""The distribution of a quantity, from its deviations on draws of the function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pn_torch.gp.process import check_proper
from pn_torch.inference.distribution import Distribution
from pn_torch.tensors import EPS, TINY, root_sum_of_squares

# No deviation is more than so many times the one that 95% stay below, or it would rule the mean.
_LARGEST = 2.5


@dataclass(frozen=True, eq=False)
class Sampled(Distribution):
    """Equally likely draws. Where ``spread`` is infinite, anything within ``bounds`` may be.

    Attributes:
        draws: ``S x m``.
        bounds: ``2 x m``.
    """

    draws: Tensor = field(kw_only=True)
    bounds: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, draws: Tensor, bounds: Tensor, known: Tensor) -> Sampled:
        """From ``S x m`` draws, of which only the ``known`` columns say more than their mean."""
        center = draws[0] + (draws - draws[0]).mean(0)
        unit = root_sum_of_squares(draws - center, 0) / len(draws) ** 0.5
        if (whole := (draws % 1 == 0).all(0)).any():  # a count's quantile is a count
            center = draws.median(0).values.where(whole, center)
        spread = torch.where(known, 1.0, math.inf).to(center)
        return cls(center, spread, unit=unit.where(known, 1.0), draws=draws, bounds=bounds)

    @property
    def half_width(self) -> Tensor:
        return (self.quantile(0.975) - self.quantile(0.025)) / 2

    def scale_matrix(self) -> Tensor:
        deviations = (self.draws - self.center) * self.spread.isfinite()
        return (deviations.mT @ deviations / len(deviations)).diagonal_scatter(self.variance())

    def quantile(self, p: float) -> Tensor:
        rank = min(int(p * len(self.draws)), len(self.draws) - 1) + 1
        own = self.draws.kthvalue(rank, 0).values
        return own.where(self.spread.isfinite(), self.bounds[int(p > 0.5)])

    def rsample(self, shape: Sequence[int]) -> Tensor:
        check_proper(self.spread)
        return self.draws[torch.randint(len(self.draws), tuple(shape), device=self.draws.device)]


def around(center: Tensor, deviations: Tensor, relative: bool) -> Tensor:
    """Draws of a quantity whose best guess, ``k`` values, is off by ``S x k`` ``deviations``.

    Each deviation counts with both signs, around their median b. That says that a drawn function is
    rougher than the mean, and is in proportion to the posterior's variance, which is in doubt. So
    half of the draws lack b, as if the posterior were far too wide, and the others have between 0
    and 2 b. A ``relative`` quantity is positive, and falls by the factor by which it rose.
    """
    largest = _LARGEST * deviations.abs().quantile(0.95, 0)
    deviations = deviations.clamp(-largest, largest)
    bias = deviations.median(0).values
    shares = (np.random.default_rng(0).permutation(len(deviations)) + 0.5) / len(deviations)
    centered = deviations - bias
    moved = centered + 2 * bias * bias.new_tensor(shares).unsqueeze(-1)
    both = torch.cat([moved, -centered])
    if not relative:
        return center + both
    factors = (1 + torch.cat([moved, centered]) / center.clamp_min(TINY)).clamp(0, 1 / EPS)
    return torch.where(both > 0, center + both, center * factors.minimum(1 / factors))
