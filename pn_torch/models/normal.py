"""Marginals as a BoTorch posterior, without GPyTorch's absolute floors and jitter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.models.covariance import Covariance, Recipe, root_of
from pn_torch.models.rows import Rows


class _Normal(MultivariateNormal):
    @property
    def variance(self) -> Tensor:
        return self.lazy_covariance_matrix.diagonal().expand_as(self.loc)


class _MultitaskNormal(MultitaskMultivariateNormal, _Normal):
    pass


def as_posterior(
    rows: Rows,
    attach: Callable[[Tensor, str], Tensor],
    observation_noise: bool | Tensor = False,
    ensemble: bool = False,
) -> Posterior:
    """The posterior of some ``rows``.

    Args:
        rows: The values at the points.
        attach: Gives a marginal's attribute of this name its gradient in the hyperparameters.
        observation_noise: As in BoTorch.
        ensemble: Whether the last batch dimension holds the members of a mixture.
    """
    mean, m = attach(rows.read("mean"), "mean"), rows.num_outputs

    recipe = Recipe(
        mean,
        cache(lambda: attach(rows.read("variance"), "variance")),
        lambda: attach(rows.covariance(), "covariance"),
    )
    if rows.shared is not None:
        count = mean.shape[-1] - rows.shared.mean.shape[-1]
        recipe = recipe._replace(last=(count, lambda: attach(rows.last(), "covariance")))
    if isinstance(observation_noise, Tensor):
        recipe = _plus(
            recipe, (observation_noise + mean.new_zeros(mean.shape[-1] // m, m)).flatten(-2)
        )
    elif observation_noise:
        recipe = _plus(recipe, attach(rows.read("noise"), "noise"))
    normal = _normal(recipe, m)
    return GaussianMixturePosterior(normal) if ensemble else GPyTorchPosterior(normal)


def correlated(members: Sequence[Any], noises: Tensor | None, correlation: Tensor) -> Posterior:
    """The posterior of ``m`` outputs, from each one's own and their ``correlation`` R.

    Outputs i and j have the covariance R_ij L_i L_j^T, for the Cholesky factors L of their own.
    Any ``[batch] x q x m`` variances of ``noises`` are added.
    """
    recipes = [member.distribution.lazy_covariance_matrix.recipe for member in members]

    def stacked(parts: Iterable[Tensor], dim: int) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*parts), dim)

    @cache
    def variances() -> Tensor:
        return stacked((recipe.variances() for recipe in recipes), -1).flatten(-2)

    def factor(own: Iterable[Tensor]) -> Tensor:
        roots = stacked(map(root_of, own), -2).unsqueeze(-1)
        return (roots * root_of(correlation.to(roots)).unsqueeze(-2)).flatten(-2).flatten(-3, -2)

    def matrix() -> Tensor:
        check_size(mean.shape[-1])
        root = factor(recipe.matrix().nan_to_num(0, 0, 0) for recipe in recipes)
        return (root @ root.mT).diagonal_scatter(variances().expand(root.shape[:-1]), 0, -2, -1)

    mean = stacked((recipe.like for recipe in recipes), -1).flatten(-2)
    recipe = Recipe(mean, variances, matrix, root=lambda: factor(r.matrix() for r in recipes))
    recipe = recipe if noises is None else _plus(recipe, noises.flatten(-2))
    return GPyTorchPosterior(_normal(recipe, len(members)))


def _plus(recipe: Recipe, noise: Tensor) -> Recipe:
    return Recipe(
        torch.broadcast_tensors(recipe.like, noise)[0],
        cache(lambda: recipe.variances() + noise),
        lambda: recipe.matrix() + torch.diag_embed(noise),
    )


def _normal(recipe: Recipe, num_outputs: int) -> _Normal:
    """The distribution whose mean is the recipe's ``like``, with the outputs fastest."""
    if num_outputs == 1:
        return _Normal(recipe.like, Covariance(recipe), validate_args=False)
    return _MultitaskNormal(recipe.like.unflatten(-1, (-1, num_outputs)), Covariance(recipe))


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
