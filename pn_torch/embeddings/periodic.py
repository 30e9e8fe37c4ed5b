"""Oscillating kernels. They have no closed forms, and use the general 1-D rule."""

from __future__ import annotations

import math

import torch
from gpytorch.kernels import CosineKernel, PeriodicKernel, SpectralMixtureKernel
from torch import Tensor

from pn_torch.embeddings.separable import Factor, per_input, separable
from pn_torch.tensors import sum_of


class PeriodicFactor(Factor):
    """exp(-2 sin^2(pi (x - y) / period) / l). GPyTorch does not square l."""

    smooth = True

    def __init__(self, period: Tensor, lengthscale: Tensor) -> None:
        self.period, self.lengthscale = period, lengthscale

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        return (-2 * (math.pi * (x - y) / self.period).sin() ** 2 / self.lengthscale).exp()

    def scales(self) -> tuple[float, float]:
        return (self.period * self.lengthscale.clamp_max(1).sqrt()).min().item() / 2, math.inf


class SpectralFactor(Factor):
    """sum_q w_q exp(-2 pi^2 tau^2 s_q^2) cos(2 pi tau mu_q), for ``Q x [batch] x 1 x 1`` each."""

    smooth = True

    def __init__(self, weights: Tensor, means: Tensor, spreads: Tensor) -> None:
        self.weights, self.means, self.spreads = weights, means, spreads

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        angle = 2 * math.pi * (x - y)
        return sum_of(
            w * (-0.5 * (angle * s) ** 2).exp() * (angle * mu).cos()
            for w, mu, s in zip(self.weights, self.means, self.spreads)
        )

    def scales(self) -> tuple[float, float]:
        fastest = (self.means.abs() + 4 * self.spreads).max().item()
        return 2 / fastest, (1.6 / self.spreads.min()).item()


@separable(PeriodicKernel)
def _periodic(kernel: PeriodicKernel, dim: int) -> list[Factor]:
    parameters = per_input(kernel.period_length, dim), per_input(kernel.lengthscale, dim)
    return [PeriodicFactor(*own) for own in zip(*parameters)]


@separable(SpectralMixtureKernel)
def _spectral_mixture(kernel: SpectralMixtureKernel, dim: int) -> list[Factor]:
    weights = kernel.mixture_weights.double().movedim(-1, 0)[..., None, None]
    means = per_input(kernel.mixture_means.movedim(-3, 0), dim)
    spreads = per_input(kernel.mixture_scales.movedim(-3, 0), dim)
    return [SpectralFactor(weights, *own) for own in zip(means, spreads)]


@separable(CosineKernel)
def _cosine(kernel: CosineKernel, dim: int) -> list[Factor] | None:
    mean = 0.5 / kernel.period_length.double().unsqueeze(0)
    factor = SpectralFactor(torch.ones_like(mean), mean, torch.zeros_like(mean))
    return [factor] if dim == 1 else None
