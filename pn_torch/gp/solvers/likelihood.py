"""The likelihood of a covariance matrix, with a gradient that takes one more solve."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import cholesky, solve_triangular
from pn_torch.tensors import EPS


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
        log_det: log |K| + log |H^T K^-1 H|.
        squares: The ``k`` values of y^T P y, with P as in ``DenseSolver.precision``.
    """

    def __init__(self, matrix: Tensor, basis: Tensor, values: Tensor) -> None:
        self.factor = cholesky(matrix)
        whitened = solve_triangular(self.factor, torch.cat([basis, values], -1))
        trend, rest = whitened.tensor_split([basis.shape[-1]], -1)
        self.orthonormal, upper = torch.linalg.qr(trend)
        self.residual = rest.addmm(self.orthonormal, self.orthonormal.mT @ rest, alpha=-1)
        self.log_det = torch.cat([self.factor.diagonal(), upper.diagonal()]).square().log_().sum()
        self.squares = self.residual.square().sum(0)

    def gradient(self, of_log_det: Tensor, of_squares: Tensor) -> Tensor:
        """That of a weighted sum of the terms in K. Their own are P and -P y y^T P."""
        both = torch.cat([self.orthonormal, self.residual], -1)
        solved = solve_triangular(self.factor, both, transposed=True)
        weights = torch.cat([of_log_det.expand(self.orthonormal.shape[-1]), of_squares])
        inverse = torch.cholesky_inverse(self.factor).mul_(of_log_det)
        return inverse.addmm_(solved * weights, solved.mT, alpha=-1)
