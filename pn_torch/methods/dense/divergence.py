"""Signs in the values that an integral is infinite, or that most of it has not been seen."""

from __future__ import annotations

from collections.abc import Callable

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

# A node is very deep with less mass beyond it, and another is well inside with so many times more.
_VERY_DEEP, _WELL_INSIDE = 1e-10, 100.0

# A value lies at a corner beyond this normal score. Nodes within this share of the inputs' mass
# show its growth, if their masses span so many nats, and it diverges from this power on.
_AT_CORNER, _NEAR_CORNER, _CORNER_SPAN, _DIVERGENT_CORNER = 1.5, 0.25, 4.0, 0.93

# A node that is nearer to a face than this share of its way to the corner tells of that face.
_AT_FACE = 0.003

# A peak is unresolved if it is so many times its near neighbours, and most of the other values.
_OVER_NEIGHBOURS, _OVER_OTHERS = 4.0, 20.0

# The most inputs in which the nearest nodes say how a peak falls.
_PEAK_DIM = 3


def diverging_end(
    measure: Measure,
    X: Tensor,
    y: Tensor,
    known: Callable[[Tensor], Tensor] | None = None,
    corner: float = 1.0,
) -> str | None:
    """The end of an input, in words, towards which ``n`` values grow too fast to be integrable.

    Other inputs can make values grow that would not along a line. If the function is ``known``
    between the nodes, its growth along the line to the last one decides. A corner counts if the
    mass between it and its nearest node is below ``corner``.
    """
    chart = scored(measure)
    Z, sizes = chart.standardize(X), (y - y.median()).abs()
    for i in normal_inputs(chart).nonzero()[:, 0].tolist():
        for side, name in ((-1, "lower"), (1, "upper")):
            beyond = tail_mass(side * Z[:, i])
            if X.shape[-1] > 1 and beyond.min() > _DEEP / len(X):
                continue
            rows = _ladder(beyond, sizes, candidates=1 if X.shape[-1] == 1 else 3)
            large = sizes[rows[0]] > 2 * sizes.quantile(0.75)
            if not (
                (large and _grows_steadily(beyond[rows], y[rows])) or _outweighs(beyond, sizes)
            ):
                continue
            if not known or _on_line(known, chart, Z[rows[0]], i) >= _STEADY * _DIVERGENT:
                return f"the {name} end of {measure.label(i)}"
    return _diverging_corner(measure, Z, sizes, corner)


def _grows_steadily(beyond: Tensor, y: Tensor) -> bool:
    """Whether four values, from the outermost inwards, follow a power that has no integral."""
    if len(y) < 4:
        return False
    outer, inner = _power(beyond[:3], y[:3]), _power(beyond[1:], y[1:])
    return outer >= max(_DIVERGENT, _STEADY * inner) and inner > _DIVERGENT / 2


def _outweighs(beyond: Tensor, sizes: Tensor) -> bool:
    """Whether a very deep last value, times the mass beyond it, exceeds any well inside."""
    terms, last = sizes * beyond, beyond.argmin()
    inside = terms.where(beyond > _WELL_INSIDE * beyond[last], 0)
    return bool(beyond[last] < _VERY_DEEP and terms[last] > inside.max())


def _diverging_corner(measure: Measure, Z: Tensor, sizes: Tensor, most: float) -> str | None:
    """The same for the corner beside the largest value, where the ends of several inputs meet."""
    top = Z[sizes.argmax()]
    inputs = (normal_inputs(scored(measure)) & (top.abs() > _AT_CORNER)).nonzero()[:, 0]
    if len(inputs) < 2:
        return None
    beyond = tail_mass(Z[:, inputs] * top[inputs].sign())
    distances = beyond.norm(dim=-1)
    near = (distances < _NEAR_CORNER) & (sizes > 2 * sizes.quantile(0.25))
    near &= beyond.amin(-1) > _AT_FACE * distances
    masses, logs = len(inputs) * distances[near].log(), sizes[near].log()
    if len(masses) < 4 or masses.max() - masses.min() < _CORNER_SPAN or masses.min().exp() > most:
        return None
    # A bounded function, however steep, is nearer an exponential of the distance than a power.
    power, exponential = torch.corrcoef(torch.stack([logs, masses, distances[near]]))[0, 1:]
    if power > exponential:
        return None
    # The direction blurs any three values, so the power is the slope through the nearer half.
    rows = masses.argsort()[: max(4, len(masses) // 2)]
    masses = masses[rows] - masses[rows].mean()
    if -masses @ logs[rows] < _DIVERGENT_CORNER * masses @ masses:
        return None
    return "a corner of " + " and ".join(map(measure.label, inputs.tolist()))


def _on_line(function: Callable[[Tensor], Tensor], chart: Measure, z: Tensor, i: int) -> float:
    """The power by which ``function`` grows along input ``i``, up to the normal scores ``z``."""
    Z = z.repeat(3, 1)
    Z[:, i] *= z.new_tensor([1.0, 0.9, 0.8])
    return _power(tail_mass(Z[:, i].abs()), function(chart.unstandardize(Z)))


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
