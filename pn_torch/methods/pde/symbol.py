"""How much an equation amplifies waves that are too short for the check's polynomials.

With its coefficients frozen at x, the operator multiplies exp(i k . z) by its symbol,
s(x, k) = sum_a c_a(x) (i k)^a. So a residual with that wave vector causes an error of 1 / |s| times
its size. Where s vanishes the wave is free, and grows only until it leaves the box.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pn_torch.tensors import TINY, Array

# The wave vectors that are tried in the other inputs, for each one that is solved for.
_ACROSS = 12


def short_wave_gain(
    orders: Array, factors: Array, resolved: float, exits: Sequence[int], periodic: Sequence[int]
) -> Array:
    """At each of ``n`` points, the largest 1 / ``|s|`` over the wave vectors that are unresolved.

    Args:
        orders: The ``T x d`` multi-indices a.
        factors: The ``n x T`` coefficients c_a, on the box [-1, 1]^d.
        resolved: The least length of k.
        exits: The inputs along which a wave can leave. The box fixes k in them only to about 1.
        periodic: The inputs along which it never leaves.
    """
    dim, random = orders.shape[1], np.random.default_rng(0)

    def monomials(k: Array) -> Array:
        return ((1j * k[..., None, :]) ** orders).prod(-1)

    sizes = np.geomspace(math.pi / 2, max(resolved, 2), _ACROSS if dim > 1 else 1)
    across = sizes[:, None] * random.choice([-1, 1], (len(sizes), dim))
    steps = np.concatenate([np.eye(dim)[list(exits)], -np.eye(dim)[list(exits)]])
    least, odd = np.full(len(factors), math.inf), orders % 2 * ~np.isin(range(dim), periodic)
    for i, own in enumerate(np.eye(dim, dtype=bool)):
        # |s| is least beside a root in k_i, or else at the edge of what is resolved.
        terms = factors[:, None] * monomials(np.where(own, 1.0, across))
        roots = _roots(terms @ (orders[:, i, None] == np.arange(orders[:, i].max() + 1))).real
        edge = np.sqrt(np.maximum(resolved**2 - (dim - 1) * sizes**2, sizes[0] ** 2))[:, None]
        along = np.concatenate([roots, np.zeros_like(terms.real[..., :1]) + [-1, 1]], -1)
        along = np.copysign(np.maximum(abs(along), edge), along)
        k = np.where(own, along[..., None], across[:, None])
        nearby = np.einsum("nt,nabst->nabs", factors, monomials(k[..., None, :] + steps))
        # Odd derivatives carry a wave one way, so it leaves where a side cannot reflect it.
        carried = abs((factors[:, None, None] * monomials(k)) @ odd) / abs(k)
        least = np.minimum(least, np.maximum(abs(nearby).max(-1), carried.max(-1)).min((1, 2)))
    return factors.any(-1) / np.maximum(least, 1e-30)


def _roots(coefficients: Array) -> Array:
    """The roots of polynomials whose last coefficient is the highest. Absent ones are far away."""
    degree = coefficients.shape[-1] - 1
    if not degree:
        return coefficients[..., :0]
    top, floor = coefficients[..., -1:], 1e-30 * abs(coefficients).max(-1, keepdims=True) + TINY
    companion = np.zeros((*top.shape[:-1], degree, degree), complex) + np.eye(degree, k=-1)
    companion[..., -1] = -coefficients[..., :-1] / np.where(abs(top) > floor, top, floor)
    return np.linalg.eigvals(companion)
