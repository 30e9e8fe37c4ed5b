"""The Gaussian measure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pn_torch.measures.alignment import by_label
from pn_torch.measures.base import Measure, panel_rule
from pn_torch.tensors import TINY, ArrayLike, as_covariance, as_tensor, check_finite


class Gaussian(Measure):
    """The normal distribution N(mean, covariance) on R^d.

    Its ``bounds`` are five standard deviations either side of the mean. Labelled arguments, such
    as a series and a data frame, are matched by label and name the inputs.

    Args:
        mean: ``d`` values, or one for every dimension.
        covariance: A positive semi-definite ``d x d`` matrix, ``d`` variances, or one variance.
    """

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        self.names, (mean, covariance) = by_label(mean=mean, covariance=covariance)
        mean = check_finite(torch.atleast_1d(as_tensor(mean, "mean")), "mean")
        matrix = torch.atleast_1d(as_tensor(covariance, "covariance", dtype=None))
        self.dim = max(len(mean), len(matrix))
        sizes = {len(mean), len(matrix)} - {1} | ({len(matrix)} if matrix.ndim > 1 else set())
        if mean.ndim > 1:
            raise ValueError(
                f"mean must be a vector, but has shape {tuple(mean.shape)}. Flatten it, and "
                "reshape the points in your function."
            )
        if not self.dim or sizes - {self.dim}:
            raise ValueError(
                f"The dimensions differ: mean has shape {tuple(mean.shape)}, "
                f"covariance {tuple(matrix.shape)}."
            )
        # A matrix that is being differentiated may leave its pattern of zeros.
        coupled = matrix.ndim > 1 and matrix.requires_grad
        matrix = torch.diag(matrix.expand(self.dim)) if matrix.ndim == 1 else matrix
        self.mean = mean.expand(self.dim)
        self.covariance = as_covariance(matrix, "covariance").to(mean.device)
        links = (self.covariance != 0).cpu().numpy() | coupled
        self._labels = list(range(self.dim))
        if links.sum() > links.trace():
            self._labels = connected_components(links, directed=False)[1].tolist()

    def __repr__(self) -> str:
        return f"Gaussian({self.mean.tolist()}, {self.covariance.tolist()})"

    @property
    def stddev(self) -> Tensor:
        """The ``d`` standard deviations."""
        return self.covariance.diagonal().clamp_min(TINY).sqrt()

    @property
    def bounds(self) -> Tensor:
        return torch.stack([self.mean - 5 * self.stddev, self.mean + 5 * self.stddev])

    def _root(self) -> Tensor:
        """R with R R^T the correlation matrix, which may be singular."""
        correlation = self.covariance / self.stddev / self.stddev.unsqueeze(-1)
        root, failed = torch.linalg.cholesky_ex(correlation)
        if failed:
            values, vectors = torch.linalg.eigh(correlation)
            return vectors * torch.where(values > 1e-14, values, 0).sqrt()
        return root

    def from_unit(self, U: Tensor) -> Tensor:
        return self.unstandardize(torch.special.ndtri(U))

    def standard(self) -> Measure:
        # A direction without variance has a coordinate that is always 0.
        variances = self._root().detach().any(0).to(self.mean)
        return self.centered(variances).named(self.names)

    @classmethod
    def centered(cls, variances: Tensor) -> Gaussian:
        """Independent inputs with the mean 0 and ``d`` variances, which are not checked."""
        return cls._like(torch.zeros_like(variances), variances.diag(), list(range(len(variances))))

    def standardize(self, X: Tensor) -> Tensor:
        return (X - self.mean) / self.stddev @ torch.linalg.pinv(self._root()).mT

    def unstandardize(self, Z: Tensor) -> Tensor:
        return self.mean + self.stddev * (Z @ self._root().mT)

    def blocks(self) -> list[list[int]]:
        labels = self._labels
        return [[i for i in range(self.dim) if labels[i] == label] for label in sorted(set(labels))]

    @staticmethod
    def _like(mean: Tensor, covariance: Tensor, labels: list[int]) -> Gaussian:
        new = Gaussian.__new__(Gaussian)
        new.mean, new.covariance, new._labels, new.dim = mean, covariance, labels, len(labels)
        return new

    def marginal(self, dims: Sequence[int]) -> Measure:
        dims = list(dims)
        labels = [self._labels[i] for i in dims]
        return self._like(self.mean[dims], self.covariance[dims][:, dims], labels).named(
            self.names_of(dims)
        )

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        covariance = self.covariance * scale * scale.unsqueeze(-1)
        return self._like(shift + scale * self.mean, covariance, self._labels).named(self.names)

    def moments(self, powers: Tensor) -> Tensor:
        @cache
        def moment(factors: tuple[int, ...]) -> Tensor:
            """Stein's lemma: E[x_i g] = mean_i E[g] + sum_j covariance_ij E[dg/dx_j]."""
            if not factors:
                return self.mean.new_ones(())
            i, rest = factors[0], factors[1:]
            total = self.mean[i] * moment(rest)
            for k, j in enumerate(rest):
                total = total + self.covariance[i, j] * moment(rest[:k] + rest[k + 1 :])
            return total

        rows = [tuple(i for i, p in enumerate(row) for _ in range(p)) for row in powers.tolist()]
        return torch.stack([moment(row) for row in rows])

    def knots(self) -> Tensor:
        return self.mean + self.stddev * torch.arange(-9, 10, 1.5).to(self.mean)

    def rule(self, cuts: Tensor) -> tuple[Tensor, Tensor]:
        z, weights = panel_rule(
            torch.arange(-9, 10, 1.5).to(cuts), (cuts - self.mean) / self.stddev
        )
        return self.mean + self.stddev * z, weights * (-z * z / 2).exp() / math.sqrt(2 * math.pi)
