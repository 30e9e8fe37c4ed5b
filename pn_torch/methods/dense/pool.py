"""A few points from a large pool with many features: a random subset that is also balanced.

With few points for each feature, a design that trusts a kernel picks unusual points, and the fit
cannot correct for them. Here every point keeps the chance that its weight gives it. Many are drawn,
and then halved again and again so that both halves have nearly the same kernel mean. Source:
Dwivedi and Mackey (2021), *Kernel Thinning*.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pn_torch.gp.repeats import is_new
from pn_torch.measures import Empirical

# The most points that are drawn before halving, and the most passes over the pairs of one halving.
_DRAWN, _PASSES = 2048, 4


def balanced_subset(pool: Empirical, taken: Tensor, count: int, seed: int) -> Tensor:
    """``count`` points of the pool beside ``taken``; fewer if it has no more."""
    random = np.random.default_rng([seed, len(taken)])
    # Exponential clocks order the points as draws without replacement would.
    clocks = pool.weights.new_tensor(random.exponential(size=len(pool.weights))) / pool.weights
    X = pool.points[clocks.argsort()[: int((pool.weights > 0).sum())]]
    X = X[is_new(X, taken)]
    if not 0 < count < len(X):
        return X[:count]
    # Drawing most of an unevenly weighted pool would even out the chances.
    most = min(len(X), _DRAWN, round(1 / pool.weights.max().item()))
    X = X[: count * 2 ** max((most // count).bit_length() - 1, 0)]
    if len(X) == count:
        return X
    gram, rows = _gram(X).cpu().numpy(), np.arange(len(X))
    while len(rows) > count:
        rows = _halved(gram, random.permutation(rows))
    return X[rows.tolist()]


def _gram(X: Tensor) -> Tensor:
    """Minus the distance between standardised points: the kernel of the energy distance."""
    Z = ((X - X.mean(0)) / X.std(0)).nan_to_num(0, 0, 0)
    return -torch.cdist(Z, Z)


def _halved(gram: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """One of each pair of rows. Their order is random, so either is as likely to stay."""
    first, second = np.split(rows, 2)
    differences = gram[first] - gram[second]
    products = differences[:, first] - differences[:, second]
    np.fill_diagonal(products, 0)
    signs = np.zeros(len(first))
    for i in np.tile(np.arange(len(first)), _PASSES):
        signs[i] = -1.0 if products[i] @ signs > 0 else 1.0
    return np.where(signs > 0, first, second)
