"""Signs in the values that an integral is infinite, or that most of it has not been seen."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored, tail_mass
from pn_torch.tensors import TINY

# Values that grow as (the mass beyond them)^-p have no integral for p >= 1. Estimates from this up
# count, since nothing could tell them from 1.
_DIVERGENT = 0.97

# A power that falls to less than this share of itself between nodes is that of a bounded function.
_STEADY = 0.7

# The least ratio of the masses beyond two nodes whose values are compared.
_APART = 2.5

# With several inputs the others blur the growth, so the mass beyond the last of n nodes must be
# below this over n. Adaptive nodes soon get there.
_DEEP = 0.05

# A peak is unresolved if it is so many times its near neighbours, and most of the other values.
_OVER_NEIGHBOURS, _OVER_OTHERS = 4.0, 20.0

# The most inputs in which the nearest nodes say how a peak falls.
_PEAK_DIM = 3


def diverging_end(measure: Measure, X: Tensor, y: Tensor) -> str | None:
    """The end of an input, in words, towards which ``n`` values grow too fast to be integrable."""
    chart = scored(measure)
    Z, sizes = chart.standardize(X), (y - y.median()).abs()
    for i in normal_inputs(chart).nonzero()[:, 0].tolist():
        for side, name in ((-1, "lower"), (1, "upper")):
            beyond = tail_mass(side * Z[:, i])
            if X.shape[-1] > 1 and beyond.min() > _DEEP / len(X):
                continue
            rows = _ladder(beyond, sizes, candidates=1 if X.shape[-1] == 1 else 3)
            if len(rows) == 4 and sizes[rows[0]] > 2 * sizes.quantile(0.75):
                outer, inner = (_power(beyond[r], y[r]) for r in (rows[:3], rows[1:]))
                if outer >= max(_DIVERGENT, _STEADY * inner) and inner > _DIVERGENT / 2:
                    return f"the {name} end of {measure.label(i)}"
    return None


def _ladder(beyond: Tensor, sizes: Tensor, candidates: int) -> list[int]:
    """Up to four rows from the outermost inwards, each the largest of the next few candidates."""
    order, rows = beyond.argsort(), [int(beyond.argmin())]
    while len(rows) < 4 and len(rest := order[beyond[order] > _APART * beyond[rows[-1]]]):
        rows.append(int(rest[sizes[rest[:candidates]].argmax()]))
    return rows


def _power(beyond: Tensor, y: Tensor) -> float:
    """p, from 0 to 8, for which y = a + b beyond^-p at three nodes."""
    ratio = (y[0] - y[1]) / (y[1] - y[2])
    if not ratio > 0:
        return 0.0
    p = torch.linspace(0.005, 8, 1600).to(y)
    first, second = beyond.log().diff()
    logs = p * first + (-(-p * first).expm1()).log() - (-(-p * second).expm1()).log()
    return p[(logs - ratio.log()).abs().argmin()].item()


def unresolved_peak(measure: Measure, X: Tensor, y: Tensor) -> int | None:
    """The row of an inner node towards which the values rise as steeply as a divergent pole's."""
    (n, d), sizes = X.shape, (y - y.median()).abs()
    top = int(sizes.argmax())
    inner = ((X[top] > X.amin(0)) & (X[top] < X.amax(0))).all()
    if (
        d > _PEAK_DIM
        or n < 12
        or not inner
        or sizes[top] < _OVER_OTHERS * sizes.quantile(0.5 if d == 1 else 0.75)
    ):
        return None
    Z = measure.standardize(X)
    distances, order = (Z - Z[top]).norm(dim=-1).sort()
    near, far = slice(2, 5), slice(6, 12)
    close, beyond = (sizes[order[ring]].median() for ring in (near, far))
    volumes = (distances[far].median() / distances[near].median().clamp_min(TINY)) ** d
    # Values that are exactly equal around it are a step, whose height is known.
    steep = close > 0 and close >= beyond * volumes**_DIVERGENT
    lone = close == 0 and d == 1 and 0 < sizes[top] and len(y.unique()) > 2
    return top if (steep or lone) and sizes[top] > _OVER_NEIGHBOURS * close else None
