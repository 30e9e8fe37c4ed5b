"""A Gaussian process of which only the signs are seen, without noise."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import cholesky

# The most sweeps, their damping, and the change in the score and the log precisions that ends them.
_SWEEPS, _DAMPING, _SETTLED = 40, 0.5, 0.02


class Sites(NamedTuple):
    """Noisy values of a GP that say about as much as its signs do.

    Attributes:
        values: ``n`` values.
        noise: Their variances.
        score: The log probability of each sign given the others, summed.
    """

    values: Tensor
    noise: Tensor
    score: float


def propagate(covariance: Tensor, signs: Tensor) -> Sites:
    """Expectation propagation for ``n`` signs under an ``n x n`` prior, all sites at once.

    Source: Rasmussen and Williams, *Gaussian Processes for Machine Learning*, Section 3.6.
    """
    prior = covariance.diagonal()
    precision, shift = 1 / prior, signs / prior.sqrt()
    score = -math.inf
    for _ in range(_SWEEPS):
        inverse = torch.cholesky_inverse(cholesky(covariance, noise=1 / precision))
        # Each cavity is the prediction that leaves its own site out.
        variance = (1 / inverse.diagonal() - 1 / precision).maximum(1e-10 * prior)
        mean = shift / precision - inverse @ (shift / precision) / inverse.diagonal()
        z = (signs * mean / variance.sqrt()).clamp_min(-8)
        log_chance = torch.special.log_ndtr(z)
        hazard = (-z * z / 2 - log_chance).exp() / math.sqrt(2 * math.pi)
        # The share of the variance that goes when the cavity is cut off at zero.
        fall = (hazard * (z + hazard)).clamp(1e-4, 1 - 1e-4)
        target = fall / (1 - fall) / variance
        value = mean + signs * variance.sqrt() * hazard / fall
        precision, shift = precision.lerp(target, _DAMPING), shift.lerp(target * value, _DAMPING)
        before, score = score, log_chance.sum().item()
        if abs(score - before) < _SETTLED and (precision / target).log().abs().mean() < _SETTLED:
            break
    return Sites(shift / precision, 1 / precision, score)
