"""Gaussian conditioning by the FFT, for a covariance that is circulant in some order."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.gp.solvers.dense import DenseSolver
from pn_torch.tensors import EPS


def in_order(values: Tensor, positions: Tensor) -> Tensor:
    """``... x n`` values, each moved to its position."""
    return torch.empty_like(values).scatter_(-1, positions.expand_as(values), values)


def eigenvalues(column: Tensor, noise: Tensor | float = 0.0) -> Tensor:
    """The distinct eigenvalues of a symmetric circulant covariance, by frequency from 0 to n / 2.

    The jitter is that of a dense factor: max(n, 32) machine epsilons of the diagonal.

    Args:
        column: ``[batch] x n``, its first column.
        noise: A variance to add to its diagonal, ``[batch] x 1``.
    """
    jitter = EPS * max(column.shape[-1], 32) * column[..., :1]
    return torch.fft.rfft(column).real.clamp_min(0) + jitter + noise


class CirculantSolver(DenseSolver):
    """:class:`DenseSolver` in O(n log n), for K_ij = column[(positions_i - positions_j) mod n].

    Its root of K is the inverse Fourier transform times the roots of the eigenvalues. The Fourier
    basis is taken real, as cosines and sines, so whitening is one FFT.

    Args:
        spectrum: ``[batch] x (n // 2 + 1)``, from :func:`eigenvalues`.
        positions: A permutation of 0, ..., n - 1.
        basis: ``[batch] x n x p``, the matrix H.
    """

    def __init__(self, spectrum: Tensor, positions: Tensor, basis: Tensor) -> None:
        n = len(positions)
        self.spectrum, self.positions = spectrum, positions
        #: The frequencies that have a sine as well as a cosine.
        self._paired = slice(1, (n + 1) // 2)
        self._norms = torch.ones_like(spectrum)
        self._norms[..., self._paired] = 2
        self._roots = (spectrum / self._norms).sqrt()
        self._solve_basis(basis)

    def whiten(self, right: Tensor, transposed: bool = False) -> Tensor:
        n, rows = len(self.positions), right.mT
        if not right.numel():
            return right + self.spectrum[..., :1, None]
        if not transposed and not rows.requires_grad and rows.equal(rows[..., :1].expand_as(rows)):
            # Constants, such as the mean's basis and the cube's kernel mean, need no transform.
            first = rows[..., :1] * n**0.5 / self._roots[..., None, :1]
            return torch.nn.functional.pad(first, (0, n - 1)).mT
        if not transposed:
            waves = torch.fft.rfft(in_order(rows, self.positions), norm="ortho")
            roots, paired = self._roots.unsqueeze(-2), self._paired
            parts = waves.real / roots, waves.imag[..., paired] / roots[..., paired]
            return torch.cat(parts, dim=-1).mT
        cosines, sines = rows[..., : n // 2 + 1], rows[..., n // 2 + 1 :]
        waves = torch.complex(cosines, torch.nn.functional.pad(sines, (1, 1 - n % 2)))
        values = torch.fft.irfft(waves / (self._roots * self._norms).unsqueeze(-2), n, norm="ortho")
        return values.index_select(-1, self.positions).mT

    def _log_det_covariance(self) -> Tensor:
        return (self._norms * self.spectrum.log()).sum(-1)

    def precision_diagonal(self) -> Tensor:
        own = (self._norms / self.spectrum).sum(-1, keepdim=True) / len(self.positions)
        return own - self.whiten(self._orthonormal, transposed=True).square().sum(-1)

    def _inverse(self) -> Tensor:
        n = len(self.positions)
        check_size(n)
        column = torch.fft.irfft(1 / self.spectrum, n)
        return column[..., (self.positions.unsqueeze(-1) - self.positions) % n]
