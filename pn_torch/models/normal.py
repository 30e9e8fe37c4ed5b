"""A marginal as a BoTorch posterior, without GPyTorch's absolute floors and jitter."""

from __future__ import annotations

from functools import cached_property

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import (
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from pn_torch.gp.process import Marginal, check_proper
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky


class _Covariance(DenseLinearOperator):
    """A covariance that may be singular, and whose factor has a relative jitter."""

    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        variances = self.tensor.diagonal(dim1=-2, dim2=-1)
        check_proper(variances)
        # At an observed node all that is left is rounding, which can be far from definite.
        factor = cholesky(
            self.tensor, variances.amax(-1, keepdim=True).expand_as(variances), tries=MAX_TRIES
        )
        return TriangularLinearOperator(factor.mT if upper else factor, upper=upper)


class _Normal(MultivariateNormal):
    """Builds its covariance only on demand, so that variances on a large grid stay cheap."""

    source: tuple[Marginal, Tensor] | None = None

    def read_from(self, marginal: Marginal, noise: Tensor) -> None:
        self.source = marginal, noise
        del self._covar

    @cached_property
    def _covar(self) -> LinearOperator:
        assert self.source is not None
        marginal, noise = self.source
        return _Covariance(marginal.covariance + torch.diag_embed(noise))

    @property
    def variance(self) -> Tensor:
        if self.source is None:
            return self.lazy_covariance_matrix.diagonal().expand_as(self.loc)
        marginal, noise = self.source
        return marginal.variance + noise


class _MultitaskNormal(MultitaskMultivariateNormal, _Normal):
    pass


def as_posterior(
    marginal: Marginal,
    X: Tensor,
    observation_noise: bool | Tensor = False,
    posterior_transform: PosteriorTransform | None = None,
    ensemble: bool = False,
) -> Posterior:
    """The posterior at ``[batch] x q x d`` points, from their marginal with outputs fastest."""
    mean = marginal.mean
    num_outputs = mean.shape[-1] // max(X.shape[-2], 1) or marginal.process.num_outputs
    if isinstance(observation_noise, Tensor):
        by_point = observation_noise + mean.new_zeros(mean.shape[-1] // num_outputs, num_outputs)
        noise = by_point.flatten(-2)
    else:
        noise = marginal.noise if observation_noise else mean.new_zeros(mean.shape[-1])
    mean = torch.broadcast_tensors(mean, noise)[0]
    placeholder = DiagLinearOperator(torch.zeros_like(mean))
    normal: _Normal
    if num_outputs > 1:
        normal = _MultitaskNormal(mean.unflatten(-1, (-1, num_outputs)), placeholder)
    else:
        normal = _Normal(mean, placeholder)
    normal.read_from(marginal, noise)
    posterior = GaussianMixturePosterior(normal) if ensemble else GPyTorchPosterior(normal)
    return (
        posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)
    )
