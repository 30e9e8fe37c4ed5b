"""Where a likelihood is zero: a noise-free GP classifier."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import cholesky
from pn_torch.methods.evidence.depth import Frame
from pn_torch.methods.evidence.kernel import PeakKernel

# The amplitudes of a PeakKernel for a flat, a curved and a ragged boundary.
_SHAPES = ((1, 0.03, 0.03, 0, 0.01), (1, 0.5, 0.5, 0.3, 0.1), (1, 0.5, 0.5, 1, 1))
_SWEEPS, _DAMPING = 40, 0.5


class Sites(NamedTuple):
    """Noisy values of a GP that say about as much as its signs do.

    Attributes:
        kernel: The GP's kernel.
        values: ``n`` values.
        noise: Their variances.
        score: The log probability of each sign given the others, summed.
    """

    kernel: PeakKernel
    values: Tensor
    noise: Tensor
    score: float


def classify(Z: Tensor, possible: Tensor, frame: Frame) -> Sites:
    """A GP that is positive at the ``possible`` ones of ``n x d`` nodes and negative elsewhere."""
    lengths, metric = Z.new_tensor([1.6, 1.3]), torch.eye(Z.shape[-1]).to(Z)
    kernels = [
        PeakKernel(frame.center, frame.whitening, Z.new_tensor(shape), lengths, metric)
        for shape in _SHAPES
    ]
    signs = 2 * possible.to(Z) - 1
    return max((propagate(kernel, Z, signs) for kernel in kernels), key=lambda sites: sites.score)


def propagate(kernel: PeakKernel, Z: Tensor, signs: Tensor) -> Sites:
    """Expectation propagation, with all sites updated at once.

    Source: Rasmussen and Williams, *Gaussian Processes for Machine Learning*, Section 3.6.
    """
    covariance = kernel.forward(Z, Z)
    prior = covariance.diagonal()
    precision, shift = 1 / prior, signs / prior.sqrt()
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
    return Sites(kernel, shift / precision, 1 / precision, log_chance.sum().item())
