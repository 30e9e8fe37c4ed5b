"""Nodes that minimise an integral's variance, where every input is an interval or a normal.

Under k(x, x') = prod_i (1 + r_i) exp(-r_i) and an unknown constant, the best weights w sum to 1 and

    V = E k(X, X') - 2 w . z + w^T K w,    dV/dx_j = 2 w_j (sum_l w_l dK_jl/dx_j - dz_j/dx_j),

for the kernel means z. The weights are optimal, so their own change adds nothing. A plan takes a
hundred such gradients of a few thousand numbers each, and so works on NumPy arrays.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.linalg.lapack import dpotrs
from torch import Tensor

from pn_torch.design.acquisition.greedy import pivots
from pn_torch.embeddings.matern import MaternFactor
from pn_torch.embeddings.pair import Pair
from pn_torch.functionals import Atom
from pn_torch.gp.process import ROUNDING_FLOOR
from pn_torch.gp.solvers.cholesky import cholesky, host_cholesky, solve_triangular
from pn_torch.measures import Gaussian, Measure, Uniform
from pn_torch.measures.scores import factors_of
from pn_torch.optimize import descend
from pn_torch.tensors import EPS, Array, on_host

# Panels of a kernel mean's table for each node along an input. Its error and V then both fall as
# the fourth power of the nodes' spacing.
_PANELS = 32

# The prior variance that stands for the unknown constant while nodes are chosen one at a time.
_LEVEL = 100.0

# Nodes have settled once two steps lower V by less than this share.
_FLAT = 3e-3

# The most entries at a time, so that temporaries stay in the processor's cache.
_CACHED = 2**16


def is_separable(space: Measure) -> bool:
    """Whether ``space`` is a product of intervals and of normals that vary."""
    return len(space.blocks()) == space.dim and all(
        isinstance(part, Uniform)
        or (isinstance(part, Gaussian) and bool(part.covariance.diagonal().all()))
        for part in factors_of(space)
    )


class Plan:
    """The variance V as a function of new nodes, beside those that are taken.

    Args:
        space: A measure that :func:`is_separable`.
        lengthscale: ``d`` lengthscales.
        taken: ``m x d`` nodes.
        total: About how many nodes there will be.
    """

    def __init__(self, space: Measure, lengthscale: Tensor, taken: Tensor, total: int) -> None:
        self.taken, self.rates = on_host(taken), math.sqrt(3) / on_host(lengthscale)
        self.spacing = total ** (-1 / space.dim)
        ends = torch.cat([space.bounds, taken]).aminmax(dim=0)
        knots = torch.linspace(0, 1, math.ceil(_PANELS / self.spacing) + 1, dtype=taken.dtype)
        grid = ends.min.lerp(ends.max, knots.to(taken).unsqueeze(-1))
        self.origin, self.step = on_host(ends.min), on_host(grid[1] - grid[0])
        parts, tables = factors_of(space), []
        sizes = [part.dim for part in parts]
        self.prior = 1.0
        for part, own, x in zip(parts, lengthscale.split(sizes), grid.split(sizes, -1)):
            pair = Pair(atom := Atom(x, (0,) * part.dim), atom)
            factor = MaternFactor(1.5, own)
            tables.append(torch.stack([factor.mean(x, order, part, pair) for order in (0, 1)]))
            for i, length in enumerate(own):
                line = part.marginal([i])
                self.prior *= MaternFactor(1.5, length).variance(line, line, pair).item()
        values, slopes = on_host(torch.cat(tables, -1))
        rise, slopes = np.diff(values, axis=0), slopes * self.step
        a, b = slopes[:-1], slopes[1:]
        # The coefficients of Hermite's cubic on each panel.
        self.cubics = np.stack([values[:-1], a, 3 * rise - 2 * a - b, a + b - 2 * rise])

    def means(self, Z: Array) -> tuple[Array, Array]:
        """The ``n`` kernel means z, and the ``n x d`` gradients of their logarithms."""
        place = (Z - self.origin) / self.step
        panel = place.astype(int).clip(0, self.cubics.shape[1] - 1)
        t, (a, b, c, d) = place - panel, self.cubics[:, panel, np.arange(Z.shape[-1])]
        factors = a + t * (b + t * (c + t * d))
        return factors.prod(-1), (b + t * (2 * c + 3 * t * d)) / (factors * self.step)

    def _gaps(self, A: Array, B: Array) -> Iterator[Array]:
        """``g x a x b`` differences of ``d x a`` and ``d x b`` points, a few inputs at a time."""
        step = max(_CACHED // max(A.shape[-1] * B.shape[-1], 1), 1)
        for i in range(0, len(A), step):
            yield A[i : i + step, :, None] - B[i : i + step, None]

    def _kernel(self, A: Array, B: Array) -> Array:
        """Between points in units of the rates, with the inputs in the first dimension."""
        distance, polynomial = 0.0, 1.0
        for r in self._gaps(A, B):
            distance = distance - np.abs(r, out=r).sum(0)
            polynomial = polynomial * np.add(r, 1, out=r).prod(0)
        return np.exp(distance) * polynomial

    def _scaled(self, Z: Array) -> Array:
        return np.ascontiguousarray((Z * self.rates).T)

    def log_variance(self, new: Array) -> tuple[float, Array]:
        """log V with ``n x d`` more nodes, and its gradient in them."""
        Z, m = np.concatenate([self.taken, new]), len(self.taken)
        A, (z, slopes) = self._scaled(Z), self.means(Z)
        matrix = self._kernel(A, A)
        factor = host_cholesky(matrix)
        free, constant = dpotrs(factor, np.array([z, np.ones_like(z)]).T, lower=1)[0].T
        w = free + constant * (1 - free.sum()) / constant.sum()
        variance = max(self.prior + w @ (matrix @ w - 2 * z), ROUNDING_FLOOR * self.prior)
        # d log k / d tau = -tau / (1 + |tau|)
        weighted = matrix[m:] * w
        pulls = [
            np.einsum("gij,ij->gi", tau / (1 + np.abs(tau)), weighted)
            for tau in self._gaps(A[:, m:], A)
        ]
        change = np.concatenate(pulls).T * self.rates + (z[:, None] * slopes)[m:]
        return math.log(variance), change * (w[m:, None] * (-2 / variance))

    def greedy(self, pool: Array, count: int) -> Array:
        """``count`` of ``N x d`` candidates, each the one that most lowers V."""
        T, P = self._scaled(self.taken), self._scaled(pool)

        def covariance(A: Array, B: Array) -> Tensor:
            return torch.from_numpy(self._kernel(A, B) + _LEVEL)

        z, seen = (torch.from_numpy(self.means(Z)[0] + _LEVEL) for Z in (pool, self.taken))
        factor = cholesky(covariance(T, T))
        known = solve_triangular(factor, covariance(T, P))
        seen = solve_triangular(factor, seen.unsqueeze(-1)).mT

        def column(index: Tensor) -> Tensor:
            i = int(index)
            return covariance(P[:, i : i + 1], P)[0].addmv_(known.mT, known[:, i], alpha=-1)

        rounding = z.new_tensor(4 * EPS * max(count + len(known), 32) * (1 + _LEVEL))
        variances = 1 + _LEVEL + rounding - known.square().sum(0)
        left = self.prior + _LEVEL - seen.square().sum(-1)
        floor = z.new_tensor(ROUNDING_FLOOR * self.prior)
        return pool[
            pivots(column, variances, z - seen @ known, left, count, rounding, floor).numpy()
        ]

    def nodes(self, pool: Tensor, bounds: Tensor, count: int, steps: int) -> Tensor:
        """``count`` nodes from ``pool``, moved together within ``bounds`` for so many steps."""
        Z = self.greedy(on_host(pool), count)
        if steps:
            box = list(on_host(bounds))
            Z, _ = descend(
                self.log_variance, Z, 3 * steps // 2, box, self.spacing / 4, _FLAT, memory=10
            )
        return pool.new_tensor(Z)
