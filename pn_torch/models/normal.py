"""Marginals as a BoTorch posterior, without GPyTorch's absolute floors and jitter."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from pn_torch.gp.process import Marginal
from pn_torch.models.covariance import Covariance, Recipe

# Means and variances are computed for this many points at a time.
_CHUNK = 4096


class _Normal(MultivariateNormal):
    @property
    def variance(self) -> Tensor:
        return self.lazy_covariance_matrix.diagonal().expand_as(self.loc)


class _MultitaskNormal(MultitaskMultivariateNormal, _Normal):
    pass


def as_posterior(
    marginal_at: Callable[[Tensor], Marginal],
    X: Tensor,
    observation_noise: bool | Tensor = False,
    ensemble: bool = False,
) -> Posterior:
    """The posterior at ``[batch] x q x d`` points, whose marginal has its outputs fastest."""
    whole = cache(lambda: marginal_at(X))

    def read(name: str) -> Tensor:
        if X.shape[-2] <= _CHUNK:
            return getattr(whole(), name)
        return torch.cat([getattr(marginal_at(part), name) for part in X.split(_CHUNK, -2)], -1)

    mean = read("mean")
    num_outputs = mean.shape[-1] // max(X.shape[-2], 1) or whole().process.num_outputs
    if isinstance(observation_noise, Tensor):
        by_point = observation_noise + mean.new_zeros(mean.shape[-1] // num_outputs, num_outputs)
        noise = by_point.flatten(-2)
    else:
        noise = read("noise") if observation_noise else mean.new_zeros(mean.shape[-1])
    mean = torch.broadcast_tensors(mean, noise)[0]
    recipe = Recipe(
        mean,
        cache(lambda: read("variance") + noise),
        lambda: whole().covariance + torch.diag_embed(noise),
    )
    normal: _Normal
    if num_outputs > 1:
        normal = _MultitaskNormal(mean.unflatten(-1, (-1, num_outputs)), Covariance(recipe))
    else:
        normal = _Normal(mean, Covariance(recipe))
    return GaussianMixturePosterior(normal) if ensemble else GPyTorchPosterior(normal)


def without_floors(posterior: Posterior) -> Posterior:
    """The result of a posterior transform, which has built GPyTorch's own distribution."""
    normal = getattr(posterior, "distribution", None)
    if type(posterior) is not GPyTorchPosterior or normal is None or isinstance(normal, _Normal):
        return posterior
    operator = normal.lazy_covariance_matrix
    operator = operator.expand(*normal.batch_shape, *operator.matrix_shape)
    covariance = Covariance(Recipe(normal.loc, operator.diagonal, operator.to_dense))
    if isinstance(normal, MultitaskMultivariateNormal):
        return GPyTorchPosterior(
            _MultitaskNormal(normal.mean, covariance, False, normal._interleaved)
        )
    return GPyTorchPosterior(_Normal(normal.mean, covariance))
