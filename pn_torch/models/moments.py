"""The mean and the covariance of any BoTorch posterior at ``N`` points with ``m`` outputs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from botorch.posteriors import GPyTorchPosterior, TransformedPosterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal
from torch import Tensor

from pn_torch.seeding import seeded
from pn_torch.tensors import TINY

# Terms of Mehler's series. They hold 98% of the variance of exp(2 z), and the rest is kept too.
_TERMS = 8

# Draws from a posterior that has no known form. They leave about 3% of error in a variance.
_DRAWS = 2048

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(48)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
_NORMS = np.sqrt([math.factorial(k) for k in range(_TERMS + 1)])
_HERMITE = (np.polynomial.hermite_e.hermevander(_NODES, _TERMS) / _NORMS)[:, 1:].T


class Moments(ABC):
    """The first two moments of a posterior.

    Attributes:
        mean: ``[batch] x N x m``.
    """

    mean: Tensor

    @abstractmethod
    def covariance(self, rows: slice, columns: slice) -> Tensor:
        """The covariance between two ranges of the ``N m`` values, outputs fastest."""


def moments_of(posterior: Any) -> Moments:
    """Exact moments where the form of ``posterior`` is known, and else those of draws from it."""
    if type(posterior) in (GPyTorchPosterior, GaussianMixturePosterior):
        return _Normal(posterior.distribution)
    if isinstance(posterior, EnsemblePosterior):
        weights = posterior.weights.expand(posterior.values.shape[:-2])
        return _Weighted(posterior.values, weights, 1.0)
    inner, steps = posterior, list[Any]()
    while type(inner) is TransformedPosterior:
        inner, steps = inner._posterior, [inner._sample_transform, *steps]
    if steps and type(inner) in (GPyTorchPosterior, GaussianMixturePosterior):
        transformed = _Transformed(_Normal(inner.distribution), steps)
        if transformed.is_elementwise():
            return transformed
    with seeded(0, posterior.device):
        draws = posterior.rsample(torch.Size([_DRAWS])).movedim(0, -3)
    # The mean of the draws has 1 / count of their variance as its own.
    inflation = (_DRAWS + 1) / (_DRAWS - 1)
    return _Weighted(draws, draws.new_full([_DRAWS], 1 / _DRAWS), inflation)


class _Normal(Moments):
    def __init__(self, normal: Any) -> None:
        self.normal, self._several = normal, isinstance(normal, MultitaskMultivariateNormal)
        self.mean = normal.mean if self._several else normal.mean.unsqueeze(-1)

    @cached_property
    def _order(self) -> Tensor:
        """The places of the values, outputs fastest, in the distribution's own layout."""
        n, m = self.mean.shape[-2:]
        places = torch.arange(n * m, device=self.mean.device)
        return (
            places.view(m, n).T.flatten()
            if self._several and not self.normal._interleaved
            else places
        )

    def variances(self) -> Tensor:
        """``[batch] x N m``, without GPyTorch's floor."""
        return self.normal.lazy_covariance_matrix.diagonal()[..., self._order]

    def covariance(self, rows: slice, columns: slice) -> Tensor:
        matrix = self.normal.covariance_matrix
        if not self._several:
            return matrix[..., rows, columns]
        return matrix[..., self._order[rows], :][..., self._order[columns]]


class _Transformed(Moments):
    """h(u) for normal u. With the Hermite coefficients c_k of h at each point and the correlation
    r of u, the covariance is sum_k c_k c'_k r^k (Mehler's formula)."""

    def __init__(self, latent: _Normal, steps: list[Any]) -> None:
        self.latent, self.steps = latent, steps
        self.stddev = latent.variances().clamp_min(TINY**0.5).sqrt()
        spread = self.stddev.unflatten(-1, latent.mean.shape[-2:])
        z = spread.new_tensor(_NODES).view(-1, *[1] * max(spread.ndim, latent.mean.ndim))
        self.values = self.apply(latent.mean + spread * z).movedim(0, -1)
        self.mean = self.values @ spread.new_tensor(_WEIGHTS)

    def apply(self, latent: Tensor) -> Tensor:
        for step in self.steps:
            latent = step(latent)
        return latent

    @torch.no_grad()
    def is_elementwise(self) -> bool:
        """Whether moving every second latent value leaves the others' images as they are."""
        center = self.latent.mean
        moved = torch.arange(center.shape[-2:].numel(), device=center.device) % 2
        moved = moved.view(center.shape[-2:])
        before, after = self.apply(center), self.apply(center + moved)
        return before.shape == center.shape and bool(((before == after) | (moved > 0)).all())

    def covariance(self, rows: slice, columns: slice) -> Tensor:
        centred = (self.values - self.mean.unsqueeze(-1)).flatten(-3, -2)
        weighted = centred * centred.new_tensor(_WEIGHTS)
        coefficients = weighted @ centred.new_tensor(_HERMITE).T
        rest = (weighted * centred).sum(-1) - coefficients.square().sum(-1)
        scales = self.stddev[..., rows, None] * self.stddev[..., None, columns]
        correlation = (self.latent.covariance(rows, columns) / scales).clamp(-1, 1)
        total: Any = 0.0
        for c in [rest.clamp_min(TINY**0.5).sqrt(), *coefficients.flip(-1).unbind(-1)]:
            total = (total + c[..., rows, None] * c[..., None, columns]) * correlation
        return total


class _Weighted(Moments):
    """``[batch] x S x N x m`` values with ``[batch] x S`` weights."""

    def __init__(self, values: Tensor, weights: Tensor, inflation: float) -> None:
        self.mean = (weights[..., None, None] * values).sum(-3)
        centred = (values - self.mean.unsqueeze(-3)).flatten(-2)
        self.root = centred * (inflation * weights).sqrt().unsqueeze(-1)

    def covariance(self, rows: slice, columns: slice) -> Tensor:
        return self.root[..., rows].mT @ self.root[..., columns]
