"""Where the support of some draws ends. Stein's identity fails at an end that has any density.

A log density shows its ends by being infinite or undefined past them. Otherwise an end shows in
the draws: the score predicts a tail, and they stop short of it.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import TypeAlias

import numpy as np

from pn_torch.measures.draws.chains import principal_axes
from pn_torch.tensors import TINY, Array

#: Whether the log density is finite at all of ``t x d`` points.
Inside: TypeAlias = Callable[[Array], bool]

# The least and the most blocks of draws. The extremes of a quarter of them describe a tail.
_BLOCKS = 16, 64

# The chance that draws without any end are given one.
_FALSE_ALARM = 0.02

# Above this chance the chains may just have missed a tail, and the error grows by this factor.
_CERTAIN, _UNCERTAIN = 1e-5, 3.0

# Ends that parameters commonly have. For a positive one it is enough that the score predicts so
# many draws past them.
_USUAL, _EXPECTED = (0.0, 1.0, -1.0), 1.5

# The halvings that find an end, and the step to either side that confirms it, in deviations.
_HALVINGS, _STEP = 44, 1e-3

# So many of the outermost draws are moved out by this factor, to see whether the support is a box.
_OUTERMOST, _STRETCH = 256, 1.2


def edges(
    X: Array, scores: Array, moves: Array, effective_size: float, inside: Inside | None
) -> tuple[Array, float]:
    """``2 x d`` limits of the parameters that move, and a factor on the error for uncertain ones.

    Each limit is infinite, or at most as far out as the support's end.
    """
    scales, d = principal_axes(X)[0], X.shape[1]
    Z = (X - X.mean(0)) / scales
    correlations, level = Z.T @ Z / len(Z), _FALSE_ALARM / (2 * moves.sum())
    blocks = np.array_split(np.arange(len(X)), int(np.clip(effective_size, *_BLOCKS)))

    def seen(j: int, side: float, held: Array) -> tuple[float, float]:
        """Along a parameter's regression line, the score is nearly that of its marginal."""
        line, rows = correlations[j], correlations[held]
        line = line - np.linalg.lstsq(rows[:, held], rows[:, j], rcond=1e-9)[0] @ rows
        marginal = scores @ (scales * line) / (scales[j] * max(line[j], 1e-9))
        limit, chance = _seen(side * X[:, j], side * marginal, side, blocks, level)
        return side * limit, chance

    found, guessed, factor = np.repeat([[-np.inf], [np.inf]], d, 1), [], 1.0
    for j, (end, side) in product(np.flatnonzero(moves).tolist(), enumerate((-1.0, 1.0))):
        known = inside and _probed(X, j, side * scales[j], inside)
        found[end, j] = seen(j, side, ~moves)[0] if known is None else known
        guessed += [(j, end, side)] * bool(known is None and np.isfinite(found[end, j]))
    # A line that runs into another parameter's end makes this one seem to end too.
    for j, end, side in guessed:
        limit, chance = seen(j, side, (np.isfinite(found).any(0) | ~moves) & (np.arange(d) != j))
        if np.isinf(limit):
            found[end, j] = limit
        elif chance > _CERTAIN:
            factor = _UNCERTAIN
    return found, factor


def is_box(X: Array, limits: Array, moves: Array, inside: Inside) -> bool:
    """Whether the log density stays finite a little beyond the draws, within the ``limits``."""
    scales, roots, axes = principal_axes(X)
    centered = X - X.mean(0)
    radii = np.square(centered / scales @ (axes[:, roots > 0] / roots[roots > 0])).sum(-1)
    rows = radii.argsort()[-_OUTERMOST:]
    moved = X[rows] + (_STRETCH - 1) * centered[rows] * moves
    lower, upper = np.where(np.isfinite(limits), [X.min(0), X.max(0)], limits)
    return inside(moved.clip(lower, upper))


def _probed(X: Array, j: int, reach: float, inside: Inside) -> float | None:
    """The end of parameter j within ``reach`` of the draws, if it is the same for all of them."""

    def holds(rows: Array, value: float) -> bool:
        return inside(np.where(np.arange(X.shape[1]) == j, value, rows))

    row = X[[(reach * X[:, j]).argmax()]]
    inner, outer = row[0, j], row[0, j] + reach
    if holds(row, outer):
        return None
    for _ in range(_HALVINGS):
        middle = (inner + outer) / 2
        inner, outer = (middle, outer) if holds(row, middle) else (inner, middle)
    others = X[:: len(X) // 4]
    beyond = any(holds(other[None], inner + _STEP * reach) for other in others)
    return inner if holds(others, inner - _STEP * reach) and not beyond else None


def _seen(
    x: Array, score: Array, side: float, blocks: list[Array], level: float
) -> tuple[float, float]:
    """The upper end that ``N`` draws of one parameter show, and the chance of so short a tail.

    ``side`` is -1 if the draws are mirrored.
    Above the (K + 1)-th extreme of the blocks, the log density falls by D up to the largest. In a
    tail that goes on, D is the largest of K exponential variables: P(D < t) = (1 - e^-t)^K.
    """
    rows = np.array([block[x[block].argmax()] for block in blocks])
    rows = rows[x[rows].argsort()][-len(blocks) // 4 - 1 :]
    top, rates, count = x[rows], -score[rows], len(rows) - 1
    fall = max(float(np.diff(top) @ (rates[1:] + rates[:-1]) / 2), TINY**0.5)
    chance = (-np.expm1(-fall)) ** count
    stops = chance < level
    for usual in side * np.array(_USUAL):
        if 0 <= (gap := usual - top[-1]) < (top[-1] - top[0]) / 2:
            expected = count * np.exp(-fall - max(rates[-1], 0) * gap) / -np.expm1(-fall)
            if stops or (expected > _EXPECTED and (side * x >= 0).all() and usual >= 0):
                return usual, chance
    # An end that is not known exactly is put inside the draws. Those past it then show its error.
    return top[count // 2] if stops else np.inf, chance
