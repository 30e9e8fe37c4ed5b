"""The likelihood of a covariance matrix, with a gradient that takes one more solve."""

from __future__ import annotations

from typing import Any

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


class Misfit(torch.autograd.Function):
    """The two terms of the restricted likelihood of y = g + H beta, for g ~ N(0, K).

    They are log |K| + log |H^T K^-1 H| and y^T P y, with P as in ``DenseSolver.precision``. Their
    derivatives in K are P and -P y y^T P. A search calls this thousands of times, and so does not
    build a solver, nor differentiate through its factor.

    ``apply`` takes the ``n x n`` matrix K, ``n x r`` independent columns H and ``n x k`` values.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, basis: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        factor, r = cholesky(matrix), basis.shape[-1]
        whitened = solve_triangular(factor, torch.cat([basis, values], -1))
        orthonormal, upper = torch.linalg.qr(whitened[:, :r])
        residual = whitened[:, r:] - orthonormal @ (orthonormal.mT @ whitened[:, r:])
        ctx.save_for_backward(factor, orthonormal, residual)
        log_det = 2 * torch.cat([factor.diagonal(), upper.diagonal().abs()]).log().sum()
        return log_det, residual.square().sum(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (factor, orthonormal, residual), (of_log_det, of_squares) = ctx.saved_tensors, gradients
        solved = solve_triangular(factor, torch.cat([orthonormal, residual], -1), transposed=True)
        weights = torch.cat([of_log_det.expand(orthonormal.shape[-1]), of_squares])
        return (
            of_log_det * torch.cholesky_inverse(factor) - solved * weights @ solved.mT,
            None,
            None,
        )
