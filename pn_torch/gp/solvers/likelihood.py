"""The likelihood of a covariance matrix, and what its derivatives need, on NumPy arrays."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from scipy.linalg import blas, lapack
from torch import Tensor

from pn_torch.gp.solvers.cholesky import host_cholesky
from pn_torch.tensors import EPS, Array


def column_space(basis: Tensor) -> Tensor:
    """``n x r`` orthonormal columns that span those of an ``n x p`` matrix of any rank."""
    if not basis.shape[-1]:
        return basis
    vectors, values, _ = torch.linalg.svd(basis, full_matrices=False)
    return vectors[:, values > EPS**0.5 * values[0]]


class Misfit:
    """The two terms of the restricted likelihood of y = g + H beta, for g ~ N(0, K).

    A search needs them thousands of times, and so does not build a solver, nor differentiate
    through its factor.

    Args:
        matrix: K, ``n x n``.
        basis: H, ``n x r`` independent columns.
        values: ``n x k``.

    Attributes:
        log_det: log |K| + log |H^T K^-1 H|. Its gradient in K is P.
        squares: The ``k`` values of y^T P y, with P as in ``DenseSolver.precision``. Their
            gradients are -P y y^T P.
        residual: ``n x k``, M y for the :meth:`whitener` M.
    """

    def __init__(self, matrix: Array, basis: Array, values: Array) -> None:
        self.factor, r = host_cholesky(matrix), basis.shape[-1]
        # OpenBLAS would start its threads for dtrtrs, however small the system.
        whitened = blas.dtrsm(1.0, self.factor, np.concatenate([basis, values], -1), lower=1)
        self.orthonormal, rest, pivots = whitened[:, :r], whitened[:, r:], self.factor.diagonal()
        if r:
            packed, reflectors = lapack.dgeqrf(self.orthonormal)[:2]
            self.orthonormal = lapack.dorgqr(packed, reflectors)[0]
            pivots = np.concatenate([pivots, np.abs(packed.diagonal())])
        self.residual = self._projected(rest)
        self.log_det = 2 * np.log(pivots).sum()
        self.squares = np.square(self.residual).sum(0)

    def _projected(self, whitened: Array) -> Array:
        return whitened - self.orthonormal.dot(self.orthonormal.T.dot(whitened))

    @cached_property
    def _inverse(self) -> Array:
        return lapack.dtrtri(self.factor, lower=1)[0]

    def whitener(self) -> Array:
        """M, ``n x n``, with M^T M = P."""
        return self._projected(self._inverse)

    def whiten(self, columns: Array) -> Array:
        """M times ``n x c`` columns."""
        return self._projected(self._inverse @ columns)

    def dual(self) -> Array:
        """P y, ``n x k``."""
        return self._inverse.T @ self._projected(self.residual)

    def precision(self, less: Array) -> Array:
        """P - B B^T for ``n x c`` columns B. Taking the mean's part from K^-1 would cancel."""
        whitener = self.whitener()
        return whitener.T @ whitener - less @ less.T
