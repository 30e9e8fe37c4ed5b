"""Labels for a design: each label's nodes are spread as evenly as all of them are.

Under a kernel k that is centred on the nodes, sum_a (1 / n_a) sum_{i, j with label a} k_ij
is the discrepancy of the labels' slices. Nodes swap labels while that falls. Source: Ba, Myers
and Brenneman (2015), *Optimal Sliced Latin Hypercube Designs*.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from torch import Tensor

from pn_torch.gp.repeats import is_new
from pn_torch.measures import Categorical, Measure
from pn_torch.measures.categorical import evened
from pn_torch.measures.composite import product
from pn_torch.measures.scores import factors_of
from pn_torch.tensors import Array, on_host

# However rare a label is, it gets so many nodes, if that leaves half of them to go by weight.
_LEAST = 3

# The most nodes that swap labels, and their passes.
_SWAPPED, _PASSES = 2048, 3


def label_nodes(
    measure: Measure,
    taken: Tensor,
    count: int,
    seed: int,
    nodes: Callable[[Measure, Tensor, int, int], Tensor],
) -> Tensor:
    """``count`` nodes beside ``taken``, which show every label as early as they can.

    ``nodes`` takes the same four arguments, and places the inputs that have no labels.
    """
    factors, n = factors_of(measure), len(taken)
    labelled = dict(zip(measure.categories, (f for f in factors if isinstance(f, Categorical))))
    X = torch.cat([taken, taken.new_zeros(count, measure.dim)])
    if others := [i for i in range(measure.dim) if i not in labelled]:
        rest = product([f for f in factors if not isinstance(f, Categorical)])
        own = nodes(rest, taken[:, others], count, seed)
        X[n:, others] = torch.cat([own, rest.sample(count - len(own), seed + n, "sobol")])
    random = np.random.default_rng([seed, n])
    labels = np.array(
        [_dealt(f, taken[:, [i]], count, random) for i, f in labelled.items()], dtype=int
    )
    if count and len(X) <= _SWAPPED:
        _swap(labels, _kernel(on_host(X[:, others]), len(X) / (labels.max() + 1)), n)
    first = np.zeros(len(X), dtype=int)
    for (i, factor), own in zip(labelled.items(), labels):
        X[n:, i] = factor.points[own[n:].tolist(), 0]
        first[np.unique(own, return_index=True)[1]] += 1
    X = X[n:][np.argsort(-first[n:], kind="stable").tolist()]
    if not (new := is_new(X, taken)).all():  # the support is finite
        X = torch.cat([X, evened(measure, 1.0).sample(max(4096, 4 * (n + count)), seed, "sobol")])
        new = is_new(X, taken)
    return X[new][:count]


def _dealt(factor: Categorical, taken: Tensor, count: int, random: np.random.Generator) -> Array:
    """The taken nodes' labels, then ``count`` more in a random order (Sainte-Laguë's shares)."""
    weights, held = on_host(factor.weights), factor.index(taken).tolist()
    counts, new = np.bincount(np.array(held, dtype=int), minlength=len(weights)), []
    least = np.clip((len(held) + count) // (2 * np.count_nonzero(weights)), 1, _LEAST)
    order = random.permutation(len(weights))  # which settles ties
    for _ in range(count):
        claims = weights / (counts + 0.5) + 2 * (weights > 0) * (least - counts).clip(0)
        new.append(order[claims[order].argmax()])
        counts[new[-1]] += 1
    return np.array([*held, *random.permutation(new)])


def _kernel(X: Array, size: float) -> Array:
    """``n x n``, on the ranks of ``n x d`` points. It falls over the gaps among ``size`` nodes."""
    ranks = rankdata(X, axis=0) / len(X)
    return np.exp(-(size ** (1 / max(X.shape[-1], 1))) * cdist(ranks, ranks, "cityblock"))


def _swap(labels: Array, kernel: Array, fixed: int) -> None:
    """Lower the discrepancy of ``c x n`` labels in place. The first ``fixed`` nodes keep theirs."""
    rows, free = np.arange(labels.shape[1]), slice(fixed, None)
    for c in np.tile(np.arange(len(labels)), _PASSES):
        own, matrix = labels[c], kernel.copy()
        for other in np.delete(labels, c, 0):
            matrix *= 1 + ((other == other[:, None]) / np.bincount(other)[other] * len(other)) / 4
        matrix -= matrix.mean(0)
        matrix -= matrix.mean(1, keepdims=True)
        shares, diagonal = 1 / np.bincount(own).clip(1), matrix.diagonal()
        sums = matrix @ np.eye(len(shares))[own]
        for i in rows[free]:
            a, apart = own[i], diagonal[i] + diagonal - 2 * matrix[i]
            changes = shares[a] * (2 * (sums[:, a] - sums[i, a]) + apart)
            changes += shares[own] * (2 * (sums[i, own] - sums[rows, own]) + apart)
            changes[own == a] = 0
            if changes[j := fixed + changes[free].argmin()] < -1e-9:
                b, step = own[j], matrix[j] - matrix[i]
                sums[:, a] += step
                sums[:, b] -= step
                own[i], own[j] = b, a
