"""Gaussian conditioning by a dense Cholesky factor, with unknown mean coefficients."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import cholesky, solve_triangular
from pn_torch.tensors import join


class Projection(NamedTuple):
    """What observations explain of ``t`` targets.

    The targets' covariance falls from C to C - explained^T explained + unknown^T unknown.

    Attributes:
        explained: ``[batch] x n x t``, the whitened covariance with the observations.
        unknown: ``[batch] x p x t``, the share of the mean's estimated coefficients.
    """

    explained: Tensor
    unknown: Tensor

    def reduction(self, other: Projection | None = None) -> Tensor:
        """The fall of the covariance with ``other``; of the variances if there is none."""
        if other is None:
            return self.explained.square().sum(-2) - self.unknown.square().sum(-2)
        return self.explained.mT @ other.explained - self.unknown.mT @ other.unknown


class Fit(NamedTuple):
    """Observed values, solved: the posterior mean is cross^T ``dual`` + basis ``coefficients``.

    Attributes:
        coefficients: ``[batch] x p x k``, the generalised least-squares estimate.
        dual: ``[batch] x n x k``, K^-1 (y - H coefficients).
        quadratic: ``[batch] x k``, the squared Mahalanobis norm of that residual.
    """

    coefficients: Tensor
    dual: Tensor
    quadratic: Tensor


class DenseSolver:
    """Solves y = g + H beta, for g ~ N(0, K) and a flat prior on beta.

    Source: Rasmussen and Williams, *Gaussian Processes for Machine Learning*, Section 2.7.

    Args:
        factor: ``[batch] x n x n``, the lower Cholesky factor of K.
        basis: ``[batch] x n x p``, the matrix H. It need not have full rank, and p may be 0.
    """

    def __init__(self, factor: Tensor, basis: Tensor) -> None:
        self.factor = factor
        self._solve_basis(basis)

    def _solve_basis(self, basis: Tensor) -> None:
        self.basis, self.whitened_basis = basis, self.whiten(basis)
        n, p = basis.shape[-2:]
        #: The projector onto the coefficients that the observations leave open, if there are any.
        self._open = _null_projector(basis)
        stacked = self.whitened_basis
        self._log_padding: Tensor | float = 0.0
        #: The number of observations left after estimating the coefficients.
        self.dof: Tensor | int = n - p
        if self._open is not None:
            # Unit precision on the open coefficients makes the system regular and changes no other.
            size = stacked.detach().square().sum((-2, -1), keepdim=True).sqrt()
            size = torch.where(size > 0, size, 1.0)
            stacked = join([stacked, size * self._open], dim=-2)
            nullity = self._open.diagonal(dim1=-2, dim2=-1).sum(-1).round()
            self.dof, self._log_padding = n - p + nullity, nullity * size[..., 0, 0].log()
        if p == 1:
            self._upper = stacked.norm(dim=-2, keepdim=True)
            orthonormal = stacked / self._upper
        else:
            orthonormal, self._upper = torch.linalg.qr(stacked)
        self._orthonormal = orthonormal[..., :n, :]

    def whiten(self, right: Tensor, transposed: bool = False) -> Tensor:
        """L^-1 B or L^-T B, for the root L of K."""
        return solve_triangular(self.factor, right, transposed)

    def _log_det_covariance(self) -> Tensor:
        return 2 * self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def _inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.factor)

    def extend(
        self, cross: Tensor, covariance: Tensor, basis: Tensor, scale: Tensor, noise: Tensor
    ) -> DenseSolver:
        """The solver with ``q`` more observations, in O(n^2 q).

        Args:
            cross: ``[batch] x n x q``, their covariance with the present observations.
            covariance: ``[batch] x q x q``, their own.
            basis: ``[batch] x q x p``, their rows of H.
            scale: ``[batch] x q``, as in :func:`cholesky`.
            noise: ``[batch] x q``, their noise variances.
        """
        n, q = cross.shape[-2:]
        left = self.whiten(cross).mT
        corner = cholesky(covariance - left @ left.mT, scale, noise, size=n + q)
        # Built transposed, which is the layout that LAPACK wants.
        factor = corner.new_zeros(*corner.shape[:-2], n + q, n + q).mT
        factor[..., :n, :n], factor[..., n:, :n], factor[..., n:, n:] = self.factor, left, corner
        return DenseSolver(factor, join([self.basis, basis], dim=-2))

    def project(self, cross: Tensor, basis: Tensor) -> Projection:
        """For targets with the covariance ``cross`` (``n x t``) and the ``basis`` (``t x p``)."""
        explained = self.whiten(cross)
        residual = basis.mT - self.whitened_basis.mT @ explained
        if self._open is not None:
            residual = residual - self._open @ basis.mT
        return Projection(explained, solve_triangular(self._upper.mT, residual))

    def undetermined(self, basis: Tensor) -> Tensor:
        """The part of a ``t x p`` basis on open coefficients; ``t x 0`` once there are none."""
        if self._open is None:
            return basis[..., :0]
        remaining = basis @ self._open
        rounding = 1e-9 * basis.detach().abs().sum(-1, keepdim=True)
        return torch.where(remaining.abs() > rounding, remaining, 0.0)

    def weights(self, projection: Projection) -> Tensor:
        """``[batch] x t x n`` weights, whose product with y is the targets' posterior mean."""
        return self.whiten(self.whitened_weights(projection), transposed=True).mT

    def whitened_weights(self, projection: Projection) -> Tensor:
        """``[batch] x n x t`` weights on the whitened y."""
        return projection.explained + self._orthonormal @ projection.unknown

    def fit(self, values: Tensor) -> Fit:
        """Solve for ``[batch] x n x k`` values: ``k`` independent sets."""

        def regress(whitened: Tensor) -> tuple[Tensor, Tensor]:
            share = self._orthonormal.mT @ whitened
            coefficients = solve_triangular(self._upper.mT, share, transposed=True)
            return coefficients, whitened - self._orthonormal @ share

        # A first pass removes a large offset, whose rounding would swamp the variation.
        with torch.no_grad():
            rough, _ = regress(self.whiten(values))
        fine, residual = regress(self.whiten(values - self.basis @ rough))
        dual = self.whiten(residual, transposed=True)
        return Fit(rough + fine, dual, residual.square().sum(-2))

    @cached_property
    def log_det(self) -> Tensor:
        """log |K| + log |H^T K^-1 H|, the determinant of the restricted likelihood."""
        mean = self._upper.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1) - self._log_padding
        return self._log_det_covariance() + 2 * mean

    def log_likelihood(self, fit: Fit) -> Tensor:
        """The ``[batch]`` log density of the values, with beta integrated out."""
        normalizer = self.log_det + self.dof * math.log(2 * math.pi)
        return -0.5 * (fit.quadratic + normalizer.unsqueeze(-1)).sum(-1)

    def precision(self) -> Tensor:
        """P = K^-1 - K^-1 H (H^T K^-1 H)^-1 H^T K^-1, ``[batch] x n x n``.

        Leaving out observation i gives the residual dual_i / P_ii, with the variance 1 / P_ii.
        """
        mean = self.whiten(self._orthonormal, transposed=True)
        return self._inverse() - mean @ mean.mT

    def precision_diagonal(self) -> Tensor:
        """The diagonal of :meth:`precision`, in the time and memory of one factorisation."""
        n, parts = self.factor.shape[-1], []
        # The columns of L^-1 from `start` on are zero above that row.
        for start in range(0, n, step := max(256, n // 8)):
            columns = torch.eye(n - start, min(step, n - start)).to(self.factor)
            parts.append(
                solve_triangular(self.factor[..., start:, start:], columns).square().sum(-2)
            )
        return torch.cat(parts, -1) - self.whiten(self._orthonormal, True).square().sum(-1)


def _null_projector(basis: Tensor) -> Tensor | None:
    """The projector onto the null space of H, or ``None`` if H has full column rank."""
    if not basis.shape[-1]:
        return None
    rows = torch.nn.functional.normalize(basis.detach(), dim=-1, eps=1e-300)
    values, vectors = torch.linalg.eigh(rows.mT @ rows)
    null = values <= 1e-13 * values[..., -1:]
    return (vectors * null.unsqueeze(-2)) @ vectors.mT if null.any() else None
