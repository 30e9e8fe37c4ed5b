"""Cholesky factors with a relative jitter."""

from __future__ import annotations

import math

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from scipy.linalg.lapack import dpotrf
from torch import Tensor

from pn_torch.tensors import EPS, Array

#: The largest dense system. Its matrix takes 3.2 GB, and a solve holds three of them.
MAX_DENSE = 20_000

#: Tries for a matrix that may hold nothing but rounding: the jitter then passes its whole scale.
MAX_TRIES = 18

# In machine epsilons.
_LEAST_JITTER = 32


def check_size(n: int, batch: tuple[int, ...] = ()) -> None:
    """Refuse a dense problem that would exhaust memory, before anything is allocated."""
    entries = math.prod(batch) * n * n
    if entries > MAX_DENSE**2:
        raise ValueError(
            f"This dense problem is too large: {n:,} observations"
            f"{f' in batches of shape {tuple(batch)}' if batch else ''} need "
            f"{8e-9 * entries:,.1f} GB for one matrix, and the limit is {MAX_DENSE:,}. Use a "
            "subset; or pn.integrate or pn.integrate_data, which take any number; or, for many "
            "outputs, pn.KroneckerGP or pn.MultiOutputGP."
        )


def cholesky(
    matrix: Tensor,
    scale: Tensor | None = None,
    noise: Tensor | float = 0.0,
    size: int = 0,
    tries: int = 10,
) -> Tensor:
    """L with L L^T = matrix + diag(noise + tau scale), for the first tau that works.

    tau starts at max(size, 32) times the machine epsilon and grows tenfold, for each member of a
    batch separately. So the jitter is at the level of rounding, whatever the units of each row.

    Args:
        matrix: ``[batch] x n x n``, positive semi-definite up to rounding. It may be singular.
        scale: ``[batch] x n`` variances to which that rounding is relative; by default the
            diagonal. For a Schur complement, pass the variances before conditioning.
        noise: ``[batch] x n`` variances to add to the diagonal.
        size: The size of the whole system, if ``matrix`` is its last block.
        tries: How many values of tau to try.
    """
    scale = (matrix.diagonal(dim1=-2, dim2=-1) if scale is None else scale).abs()
    # A row without variance, such as Brownian motion at 0, borrows the scale of the others.
    typical = scale.mean(-1, keepdim=True)
    scale = torch.where(scale > 0, scale, torch.where(typical > 0, typical, 1e-100))
    tau = matrix.new_full((*matrix.shape[:-2], 1), EPS * max(size, matrix.shape[-1], _LEAST_JITTER))
    for _ in range(tries):
        # LAPACK reads columns, so the transpose of a symmetric matrix saves it a copy.
        jittered = matrix.clone()
        jittered.diagonal(dim1=-2, dim2=-1).add_(noise + tau * scale)
        factor, failed = torch.linalg.cholesky_ex(jittered.mT)
        if not failed.any():
            return factor
        tau = torch.where(failed.unsqueeze(-1) > 0, 10 * tau, tau)
    if not matrix.isfinite().all():
        raise NanError("The covariance matrix is not finite; check the kernel's parameters.")
    raise NotPSDError("The covariance matrix is not positive semi-definite; check the kernel.")


def host_cholesky(matrix: Array) -> Array:
    """:func:`cholesky` of one NumPy matrix. The first tau nearly always works, without torch."""
    jittered, n = matrix.copy(), len(matrix)
    jittered.ravel()[:: n + 1] *= 1 + EPS * max(n, _LEAST_JITTER)
    factor, failed = dpotrf(jittered.T, lower=1, overwrite_a=1)
    return cholesky(torch.from_numpy(matrix)).numpy() if failed else factor


def solve_triangular(factor: Tensor, right: Tensor, transposed: bool = False) -> Tensor:
    """L^-1 B, or L^-T B. A batch of B shares one L without copying it."""
    if factor.ndim == 2 and right.ndim > 2:
        columns = right.movedim(-2, 0)
        solved = solve_triangular(factor, columns.flatten(1), transposed)
        return solved.reshape(columns.shape).movedim(0, -2)
    return torch.linalg.solve_triangular(
        factor.mT if transposed else factor, right, upper=transposed
    )
