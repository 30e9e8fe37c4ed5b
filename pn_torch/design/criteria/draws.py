"""The fixed normal draws of a Monte Carlo criterion."""

from __future__ import annotations

import math

import torch
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import MCSampler, SobolQMCNormalSampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from pn_torch.design.criteria.estimate import REPLICATES


class Normals:
    """Standard normal draws of the kind and the seed of a BoTorch ``sampler``.

    Attributes:
        count: The sampler's number of draws, shared among the replicates.
    """

    def __init__(self, sampler: MCSampler | None, default_size: int) -> None:
        self.sampler = sampler or SobolQMCNormalSampler(torch.Size([default_size]), seed=0)
        self.count = math.ceil(self.sampler.sample_shape.numel() / REPLICATES)
        self._drawn: dict[tuple[int, int, int], Tensor] = {}

    def __call__(self, count: int, dim: int, stream: int, like: Tensor) -> Tensor:
        """``R x count x dim`` draws, from R independently seeded samplers. ``stream`` is 0 or 1."""
        if (count, dim, stream) not in self._drawn:
            ones = like.new_ones(dim)
            standard = GPyTorchPosterior(MultivariateNormal(0 * ones, DiagLinearOperator(ones)))
            first = (2 * self.sampler.seed + stream) * REPLICATES
            samplers = (
                type(self.sampler)(torch.Size([count]), seed=first + i) for i in range(REPLICATES)
            )
            draws = [sampler(standard).squeeze(-1) for sampler in samplers]
            self._drawn[count, dim, stream] = torch.stack(draws)
        return self._drawn[count, dim, stream]
