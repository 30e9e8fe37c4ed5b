"""Conditioning on D outputs at n shared nodes under K ⊗ B, in O(n³ + D³).

Both solvers take ``[batch] x n x D`` values with an unknown mean H beta for each output. Their
targets are ``a`` scalar functionals, each applied to the ``[batch] x a x k`` outputs of an index.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import cholesky, solve_triangular
from pn_torch.gp.solvers.dense import DenseSolver
from pn_torch.tensors import EPS, TINY


class Targets(NamedTuple):
    """What a solver's ``project`` returned, and the outputs to which it applies."""

    projection: Any
    outputs: Tensor


def _contract(spec: str, diagonal: bool, *operands: Tensor) -> Tensor:
    """``einsum`` between the targets (a, j) and (b, l), or only where these are the same."""
    if diagonal:
        spec = spec.replace("ajbl", "aj").replace("ab", "a").replace("b", "a").replace("l", "j")
    return torch.einsum(spec, *operands)


def _inner(left: Tensor, right: Tensor, diagonal: bool) -> Tensor:
    """Inner products of columns, shaped to broadcast against ``a x k [x b x k']``."""
    if diagonal:
        return (left * right).sum(-2).unsqueeze(-1)
    return (left.mT @ right)[..., :, None, :, None]


def _indices(left: Targets, right: Targets, diagonal: bool) -> tuple[Tensor, Tensor]:
    i, j = left.outputs, right.outputs
    return (i, j) if diagonal else (i[..., None, None], j[..., None, None, :, :])


def _on_own_output(weights: Tensor, outputs: Tensor, count: int) -> Tensor:
    """``a x n`` weights on the values of each target's own output, as ``a x k x n x D``."""
    own = outputs.unsqueeze(-1) == torch.arange(count, device=outputs.device)
    return weights[..., None, :, None] * own.unsqueeze(-2)


def _gradient_of(value: Tensor) -> Tensor:
    """Zeros that have the gradient of ``value``."""
    return value - value.detach()


class NoiselessKronecker:
    """Without noise each output is solved alone, and the covariance is B times the scalar one.

    Only the likelihood factorises B. ``nugget`` holds ``n`` variances at the level of rounding.
    """

    def __init__(self, K: Tensor, basis: Tensor, B: Tensor, nugget: Tensor) -> None:
        self.B, self.scalar = B, DenseSolver(cholesky(K, K.diagonal() + nugget, nugget), basis)
        self.project = self.scalar.project

    def fit(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """``(coefficients, dual)``: the means are basis coefficients + cross^T dual."""
        return self.scalar.fit(values)[:2]

    def reduction(self, left: Targets, right: Targets, diagonal: bool) -> Tensor:
        """The fall of the covariance, ``a x k x b x k'``; ``a x k`` if ``diagonal``."""
        known, unknown = (_inner(*p, diagonal) for p in zip(left.projection, right.projection))
        return self.B[_indices(left, right, diagonal)] * (known - unknown)

    def weights(self, targets: Targets) -> Tensor:
        """``a x k x n x D`` weights on the values."""
        return _on_own_output(self.scalar.weights(targets.projection), targets.outputs, len(self.B))

    def log_likelihood(self, values: Tensor) -> Tensor:
        """The ``[batch]`` log density, with the mean integrated out."""
        scalar, root = self.scalar, cholesky(self.B)
        centered = values - scalar.basis @ self.fit(values)[0].detach()
        fit = scalar.fit(solve_triangular(root, centered.mT).mT)
        return scalar.log_likelihood(fit) - scalar.dof * root.diagonal().log().sum()


class NoisyKronecker:
    """Solves A = K ⊗ B + I ⊗ diag(noise) by one eigendecomposition for each side.

    A target is its least-squares estimate from the mean's basis, plus a remainder that is
    conditioned on the contrasts that the basis leaves. B and the noise may both be singular.

    Eigenvectors have no gradient at repeated eigenvalues, so they are detached. First derivatives
    come from d(A^-1) = -A^-1 dA A^-1 instead.
    """

    def __init__(self, K: Tensor, basis: Tensor, B: Tensor, noise: Tensor) -> None:
        self.K, self.basis, self.B, self.noise = K, basis, B, noise
        self.live = any(tensor.requires_grad for tensor in (K, B, noise))
        with torch.no_grad():
            (n, p), size = basis.shape, K.diagonal().mean().clamp_min(TINY**0.5)
            orthogonal, upper = torch.linalg.qr(basis, mode="complete")
            self.least_squares = solve_triangular(upper[:p].mT, orthogonal[:, :p].mT, True)
            contrasts = orthogonal[:, p:]
            kappa, rotation = torch.linalg.eigh(contrasts.mT @ K @ contrasts)
            root = cholesky(size * B, size * B.diagonal() + noise, noise)
            whitened = solve_triangular(root, noise.sqrt().diag())
            share, mixing = torch.linalg.eigh(whitened @ whitened.mT)
            share, kappa = share.clamp(0, 1), kappa.clamp_min(0) / size + EPS * max(n, 32)
            # (Q ⊗ V)^T A (Q ⊗ V) is diagonal, with the entries ``spectrum``.
            self.Q, self.V = contrasts @ rotation, solve_triangular(root, mixing, transposed=True)
            self.spectrum = kappa.unsqueeze(-1) * (1 - share) + share
            logs = upper.diagonal().abs().log().sum(), root.diagonal().log().sum()
            self._log_det = self.spectrum.log().sum() + 2 * (len(B) * logs[0] + (n - p) * logs[1])

    def _inverse(self, values: Tensor) -> Tensor:
        return self.Q @ (self.Q.mT @ values @ self.V / self.spectrum) @ self.V.mT

    def _change(self, dual: Tensor) -> Tensor:
        """Zeros with the gradient dA ``dual``."""
        dual = dual.detach()
        return _gradient_of(self.K @ dual @ self.B + dual * self.noise)

    def _centered(self, values: Tensor) -> Tensor:
        return values - self.basis @ (self.least_squares @ values)

    def solve(self, values: Tensor) -> Tensor:
        """A^-1 values, on the contrasts."""
        dual = self._inverse(self._centered(values))
        return dual - self._inverse(self._change(dual)) if self.live else dual

    def fit(self, values: Tensor) -> tuple[Tensor, Tensor]:
        dual = self.solve(values) @ self.B
        return self.least_squares @ (values - self.K @ dual), dual

    def project(self, cross: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``n x a`` each: the least-squares weights, ``cross``, and the remainders' ``cross``."""
        rough = (basis @ self.least_squares).mT
        return rough, cross, cross - self.K @ rough

    @cached_property
    def _loadings(self) -> Tensor:
        return self.B @ self.V

    def _cross(self, targets: Targets) -> Tensor:
        """The remainders' covariance with the values, ``a x k x n x D``."""
        return targets.projection[2].mT[..., None, :, None] * self.B[targets.outputs].unsqueeze(-2)

    def reduction(self, left: Targets, right: Targets, diagonal: bool) -> Tensor:
        (u, _, x), (v, cross, y) = left.projection, right.projection
        i, j = _indices(left, right, diagonal)
        total = self.B[i, j] * (_inner(u, cross, diagonal) + _inner(x, v, diagonal))
        total = total - self.noise[i] * (i == j) * _inner(u, v, diagonal)
        products = _contract("...ia,...ib->...abi", diagonal, self.Q.mT @ x, self.Q.mT @ y)
        first, second = self._loadings[left.outputs], self._loadings[right.outputs]
        shares = products @ self.spectrum.reciprocal()
        if diagonal:
            total = total + torch.einsum("...am,...ajm->...aj", shares, first * second)
        else:
            total = total + torch.einsum("...abm,...ajm,...blm->...ajbl", shares, first, second)
        if not self.live:
            return total
        s, t = (self._inverse(self._cross(side).detach()) for side in (left, right))
        return total - _contract("...ajim,...blim->...ajbl", diagonal, s, self._change(t))

    def weights(self, targets: Targets) -> Tensor:
        rough = _on_own_output(targets.projection[0].mT, targets.outputs, len(self.B))
        return rough + self.solve(self._cross(targets))

    def log_likelihood(self, values: Tensor) -> Tensor:
        log_det = self._log_det
        if self.live:
            kappa, own = (self.Q * (self.K @ self.Q)).sum(0), (self.V * self._loadings).sum(0)
            spectrum = kappa.unsqueeze(-1) * own + self.noise @ self.V.square()
            log_det = log_det + (_gradient_of(spectrum) / self.spectrum).sum()
        quadratic = (self._centered(values) * self.solve(values)).sum((-2, -1))
        return -0.5 * (quadratic + log_det + self.spectrum.numel() * math.log(2 * math.pi))
