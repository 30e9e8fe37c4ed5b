"""Bayesian linear regression as a Gaussian process on feature vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import LinearMean
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.measures import Gaussian, MeasureLike, as_measure
from pn_torch.measures.alignment import read_data
from pn_torch.measures.tables import Labels
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.models.hyperparameters import NoiseLikelihood
from pn_torch.tensors import ArrayLike, as_points, as_values, as_variances


class LinearRegression(FunctionalGP):
    """y = features(x) beta + noise, with a Gaussian prior on the ``p`` coefficients beta.

    The posterior precision of beta is A^T Σ^-1 A + Σ_0^-1, for the features A and the noise Σ
    (Oates et al., *Optimality Criteria for Probabilistic Numerical Methods*, Example 3).
    Functionals act on the map from a feature vector to its product with beta.

    Args:
        train_X: ``n x d`` points. With ``n = 0`` the model is the prior.
        train_Y: Their ``n`` values.
        noise: The noise variance of every observation, past and future.
        prior: The Gaussian distribution of beta.
        features: Maps ``... x d`` points to ``... x p``. By default the points themselves.

    Example:
        >>> model = pn.LinearRegression([[1, 0]], [3], noise=1, prior=pn.Gaussian([0, 0], 1))
        >>> model.posterior_of(model.coefficients).mean.round(decimals=6).tolist()
        [1.5, 0.0]
    """

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        noise: float,
        prior: MeasureLike,
        features: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        prior = as_measure(prior)
        if not isinstance(prior, Gaussian):
            raise ValueError("prior must be a pn.Gaussian or a multivariate normal distribution.")
        wanted = prior.names if features is None else None
        train_X, train_Y, _, (labels, outputs) = read_data(train_X, train_Y, None, wanted)
        X = as_points(train_X, "train_X", prior.dim if features is None else None)
        Y = as_values(train_Y, X.shape[-2], "train_Y").to(X.device)
        if Y.shape[-1] != 1:
            raise ValueError(f"train_Y must have one column, but has {Y.shape[-1]}.")
        variance = as_variances(noise, X.new_zeros(1, 1), "noise")
        mean = LinearMean(prior.dim, bias=False).requires_grad_(False)
        mean.weights.data = prior.mean.detach().clone().unsqueeze(-1)
        # Until `features` is set, the rows of the data are feature vectors.
        kernel = _Covariance(prior.covariance)
        super().__init__(_features(features, X, prior.dim), train_Y, variance, kernel, mean)
        self.features, self.train_X, self._labels = features, X, labels
        self.input_names, self.output_names = prior.names if features else labels, outputs
        self.likelihood = NoiseLikelihood(variance[0])

    @property
    def coefficients(self) -> Functional:
        """beta, as a target."""
        return Evaluation(torch.eye(self.dim).to(self.train_X))

    def columns(self, labels: Labels) -> Labels:
        return self._labels

    def observe(self, X: Tensor) -> Functional:
        return Evaluation(_features(getattr(self, "features", None), X, self.covar_module.dim))


def _features(features: Callable[[Tensor], Tensor] | None, X: Tensor, dim: int) -> Tensor:
    return as_points(features(X) if features else X, "features", dim)


class _Covariance(Kernel):
    """k(a, b) = a^T Σ_0 b."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.dim = len(matrix)
        self.register_buffer("matrix", matrix.detach())

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return (x1 @ self.matrix * x2).sum(-1) if diag else x1 @ self.matrix @ x2.mT
