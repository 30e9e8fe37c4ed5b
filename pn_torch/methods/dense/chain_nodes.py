"""Nodes among a chain's draws, which are the only points known to lie in its support.

With control variates, what is left of the error is the fit's. So the nodes minimise the variance of
the corrected average over all draws, under a Matérn-5/2 prior in whitened coordinates. They are
chosen one at a time, and then each is exchanged for the best other draw, as in Fedorov's algorithm.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pn_torch.gp.repeats import is_new
from pn_torch.measures import Draws
from pn_torch.tensors import Array, on_host

# The least number of candidates, and the most draws that stand for the measure.
_CANDIDATES, _SUMMED = 1536, 8192

# The lengthscale over the root of the dimension, the variance of the constant, and the nugget.
_LENGTH, _CONSTANT, _NUGGET = 2.0, 10.0, 1e-6

# The most nodes that are exchanged, and how often each is.
_EXCHANGED, _PASSES = 256, 3


def chain_nodes(draws: Draws, taken: Tensor, count: int, seed: int) -> Tensor:
    """``count`` draws beside ``taken``; fewer if there are no more."""
    X = draws.points[np.random.default_rng(seed).permutation(len(draws.points))]
    X, total = X[is_new(X, taken)], len(taken) + count
    if not 0 < count < len(X) or total > _CANDIDATES // 2:
        return X[:count]
    X, every = torch.cat([taken, X[:_CANDIDATES]]), len(draws.points) // _SUMMED + 1
    unit = _LENGTH * (draws.dim / 5) ** 0.5
    Z, summed = (on_host(draws.standardize(x)) / unit for x in (X, draws.points[::every]))
    weights = on_host(draws.rule_weights if every == 1 else draws.weights[::every])
    means = [_kernel(z, summed) @ weights for z in np.array_split(Z, len(Z) // 8 + 1)]
    design = _Design(Z, np.concatenate(means) / weights.sum(), total)
    for place in range(total):
        design.add(place, place if place < len(taken) else design.best())
    for place in [*range(len(taken), total)] * (_PASSES * (total <= _EXCHANGED)):
        design.remove(place)
        design.add(place, design.best())
    return X[design.rows[len(taken) :].tolist()]


def _kernel(A: Array, B: Array) -> Array:
    squares = np.square(A).sum(-1)[:, None] + np.square(B).sum(-1) - 2 * A @ B.T
    r = np.sqrt(np.abs(squares, out=squares))
    return _CONSTANT + (1 + r + squares / 3) * np.exp(-r)


class _Design:
    """The posterior at ``M`` candidates given some of them, by updates of rank one.

    Attributes:
        rows: The candidate in each of ``n`` places, or -1.
        weights: ``n x (M + 1)`` weights on the nodes: each candidate's, and the integral's.
        cross: The candidates' covariances with the integral.
    """

    def __init__(self, Z: Array, means: Array, size: int) -> None:
        self.Z, self.means, self.rows = Z, means, np.full(size, -1)
        self.cross, self.variances = means.copy(), np.full(len(Z), _CONSTANT + 1 + _NUGGET)
        self.weights, self.precision = np.zeros((size, len(Z) + 1)), np.zeros((size, size))

    def best(self) -> int:
        gains = np.square(self.cross) / self.variances.clip(_NUGGET)
        gains[self.rows[self.rows >= 0]] = -1
        return int(gains.argmax())

    def add(self, place: int, row: int) -> None:
        prior = np.append(_kernel(self.Z[[row]], self.Z)[0], self.means[row])
        prior[row] += _NUGGET
        covariances = prior - prior[self.rows] * (self.rows >= 0) @ self.weights
        change, variance = -self.weights[:, row], max(covariances[row], _NUGGET)
        change[place], self.rows[place] = 1, row
        self._update(change, covariances, 1 / variance)

    def remove(self, place: int) -> None:
        change, self.rows[place] = self.precision[place].copy(), -1
        self._update(change, self.weights[place].copy(), -1 / change[place])

    def _update(self, change: Array, covariances: Array, factor: float) -> None:
        self.weights += np.outer(factor * change, covariances)
        self.precision += np.outer(factor * change, change)
        self.cross -= factor * covariances[-1] * covariances[:-1]
        self.variances -= factor * np.square(covariances[:-1])
