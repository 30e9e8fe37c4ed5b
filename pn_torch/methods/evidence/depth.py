"""How far a log-likelihood lies below its best value, and the coordinates that suit its peak."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.methods.evidence.tuning import TUNING

#: Depths are rounded to this, so that a shift of the log-likelihood changes not one bit of them.
STEP = 2.0**-16

#: A value so many nats down stands for minus infinity, whatever the others are.
FLOOR = 1e30


def depths(log_values: Tensor, top: Tensor | None = None) -> Tensor:
    """How far each value lies below ``top``, or below the largest, in nats."""
    return (((log_values.max() if top is None else top) - log_values) / STEP).round() * STEP


def bulk_depth(dim: int) -> float:
    """The depth above which a Gaussian peak has more than 99.8% of its mass."""
    return TUNING.negligible + dim


class Frame(NamedTuple):
    """Where the best nodes are, and how far down they reach.

    Attributes:
        center: Their mean.
        whitening: Maps their offsets from it to vectors of mean square 1.
        depth: The depth down to which values matter: that of the bulk, once it holds enough nodes.
    """

    center: Tensor
    whitening: Tensor
    depth: float

    @classmethod
    def of(cls, Z: Tensor, depth: Tensor) -> Frame:
        """The frame of ``n x d`` nodes with ``n`` depths, which may be infinite."""
        d, best = Z.shape[-1], depth[depth.isfinite()].sort().values[: 2 * Z.shape[-1] + 2]
        reach = max(bulk_depth(d), best[-1].item())
        weights = 1 / (1 + (depth / reach) ** 4)
        center = weights @ Z / weights.sum()
        covariance = (Z - center).mT * weights @ (Z - center) / weights.sum()
        # Too few nodes borrow their shape from the impossible ones.
        covariance += (1 - len(best) / (2 * d + 2)) * torch.diag(Z.var(0, correction=0))
        variances = covariance.diagonal()
        floor = 1e-8 * variances + (1e-20 * variances.sum() if variances.any() else 1.0)
        root = torch.linalg.cholesky(covariance + torch.diag(floor))
        return cls(center, root.inverse().mT / math.sqrt(d), reach)


class TailWarp(NamedTuple):
    """The latent value g = -knee ((1 + t / knee)^power - 1) / power of a depth t.

    Near the peak g is -t. A power above 1 makes heavy tails quadratic in the inputs, and one
    below 1 does so for light tails.
    """

    knee: Tensor
    power: Tensor

    def forward(self, depth: Tensor) -> tuple[Tensor, Tensor]:
        """g, and |dg/dt|."""
        log = (depth / self.knee).log1p()
        return -self.knee * (self.power * log).expm1() / self.power, ((self.power - 1) * log).exp()

    def inverse(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """-t, and its derivative in g. Above the best value, -t is g."""
        log = (self.power * (-latent).clamp_min(0) / self.knee).log1p() / self.power
        return latent.relu() - self.knee * log.expm1(), ((1 - self.power) * log).exp()
