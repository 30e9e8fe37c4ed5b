"""The tail index of a pole at a point, a corner or an edge, from the level sets of the fit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.discrepancy.regimes import are_outer
from pn_torch.discrepancy.tail_index import DIVERGENT, TailIndex, spread_below, tail_index
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.rules import around
from pn_torch.measures import Measure, Uniform
from pn_torch.measures.scores import normal_inputs, scored, tail_mass

# The points around a peak, and the most inputs in which they find its level sets.
_POINTS, _MOST_INPUTS = 4096, 6

# The levels run from half of the peak down to that which holds so many times its mass, and between
# these two masses.
_LEVELS, _WIDER, _BULK = 12, 10.0, (0.05, 0.4)

# A peak is so many times the upper quartile of the sizes. An output has at most the second number.
_OUTLYING, _MOST_PEAKS = 2.0, 4

# A spike is so many times the median size, and its neighbours.
_SPIKE, _OVER_NEIGHBOURS = 20.0, 4.0

# Values fall steeply if the first few span the first factor, and all of them the second.
_STEEP, _VANISHED = 1e-2, 1e-9

#: On a line, a peak is resolved once more than so many values exceed half of it.
CROWD = 8


def crowd(dim: int) -> int:
    """The same in ``dim`` inputs. Fewer than would fix each one's curvature may share a flank."""
    return max(CROWD, 2 * dim + 2)


class Peak(NamedTuple):
    """One output's peak.

    Attributes:
        column: The output.
        high: ``n`` flags for its nodes above half of its height.
        growth: Its tail index, up to that half.
        flank: ``n`` flags for its nodes above the lowest level of that index.
        volume: The fit's integral above that level.
    """

    column: int
    high: Tensor
    growth: TailIndex
    flank: Tensor
    volume: Tensor


def peaks(fitted: Fitted, measure: Measure, allowed: Tensor) -> Iterator[Peak]:
    """The unresolved peaks of each output, whose highest nodes are among the ``allowed`` ones."""
    X, Y, chart = fitted.data.X, fitted.data.Y, scored(measure)
    normal, middle = normal_inputs(chart), Y.median(0).values
    if not 0 < normal.sum() <= _MOST_INPUTS:
        return
    Z, sizes = chart.standardize(X), (Y - middle).abs()
    U, found = tail_mass(-Z[:, normal]), dict[int, list[Any]]()
    for column, size in enumerate(sizes.mT):
        rows = _local_maxima(U, size)
        cells = torch.cdist(U, U[rows]).argmin(-1) if len(rows) else rows
        for i, row in enumerate(rows.tolist()):
            high = (cells == i) & (size > size[row] / 2)
            high[row] = True
            second = size.where(cells == i, 0).topk(2).values[1]
            if allowed[row] and high.sum() <= crowd(X.shape[-1]):
                found.setdefault(row, []).append((column, cells == i, high, second, rows))
    for row in sorted(found, key=lambda row: -len(found[row]))[: 2 * _MOST_PEAKS]:
        points, near, weights = _around(chart, Z, row)
        signs = (Y[row] - middle).sign()
        values = (fitted.mean(points) - middle) * signs
        for column, cell, high, second, rows in found[row]:
            spread = spread_below(Y, signs)[column]
            own = values[:, column].where(rows[torch.cdist(near, U[rows]).argmin(-1)] == row, 0)
            level = sizes[row, column].minimum(own.max()) / 2
            # How wide a lone top is, the fit only guesses. The next value is the last known one.
            if high.sum() == 1 and weights @ (own > second).to(level) < _BULK[0] / _WIDER:
                level = level.minimum(second)
            mass = weights @ (own > level).to(level)
            if 0 < mass < (bulk := (_WIDER * mass).clamp(*_BULK)):
                own, order = own.sort(descending=True)
                logs = bulk.log() + torch.linspace(1, 0, _LEVELS).to(mass) * (mass / bulk).log()
                levels = own[torch.searchsorted(weights[order].cumsum(0), logs.exp())]
                place = rows.new_tensor(row)
                index = tail_index(place, levels, logs, spread)
                flank, volume = (
                    cell & (sizes[:, column] >= levels[-1]) | high,
                    weights[order] @ (own - levels[-1]).relu(),
                )
                yield Peak(
                    column, high, index._replace(level=level), flank, volume + levels[-1] * bulk
                )


def unclimbed(fitted: Fitted, measure: Measure) -> Iterator[tuple[int, int]]:
    """The outputs and rows of largest values that may lie any number of nats below their peak.

    Such values fall steeply towards 0, as a likelihood's do. Only a fit to their logarithm bounds
    the top, if it predicts the largest within a nat, and stays under its own ceiling around them.
    """
    X, sizes, chart = fitted.data.X, fitted.data.Y.abs(), scored(measure)
    least = sizes.where(sizes > 0, torch.inf).amin(0)
    # Far out in a tail, a large value is growth.
    tops, rows = (sizes * ~are_outer(measure, X)[:, None]).topk(min(measure.dim + 2, len(X)), 0)
    steep = (tops[-1] < _STEEP * tops[0]) & (least < _VANISHED * tops[0])
    if not steep.any() or fitted.best.family.follows_tails or not normal_inputs(chart).any():
        return
    for column in steep.nonzero()[:, 0].tolist():
        row = int(rows[0, column])
        if fitted.logarithm and fitted.errors.residuals[column, rows[:, column]].abs().max() < 1:
            points, _, weights = _around(chart, chart.standardize(X), row)
            values = fitted.mean(points)[:, column].abs()
            capped = values >= fitted.values(torch.full_like(least, torch.inf))[column].abs()
            if weights @ (values * capped) <= weights @ values / 2:
                continue
        yield column, row


def spike(z: Tensor, y: Tensor) -> int | None:
    """The row of a lone value on a line, if the nodes around it rise as a divergent pole's would.

    No fit follows such a value, so the masses here are the distances from it.
    """
    sizes = (y - y.median()).abs()
    top = sizes.argmax()
    if len(z) < 12 or not z.min() < z[top] < z.max() or sizes[top] < _SPIKE * sizes.median():
        return None
    distances, order = (z - z[top]).abs().sort()
    levels, radii = (
        torch.stack([t[2:5].median(), t[6:12].median()]) for t in (sizes[order], distances)
    )
    # Values that are exactly equal around it are a step, whose height is known.
    lone = levels[0] == 0 and len(y.unique()) > 2
    spread = spread_below(y, y[top] - y.median())
    steep = levels[0] > 0 and tail_index(top, levels, radii.log(), spread).power > DIVERGENT
    return int(top) if (steep or lone) and sizes[top] > _OVER_NEIGHBOURS * levels[0] else None


def _local_maxima(U: Tensor, sizes: Tensor) -> Tensor:
    """The rows of outlying sizes that exceed those of their nearest neighbours, largest first."""
    rows = sizes.topk(min(len(sizes), CROWD * _MOST_PEAKS)).indices
    rows = rows[sizes[rows] > _OUTLYING * sizes.quantile(0.75)]
    near = torch.cdist(U[rows], U).topk(min(len(U), 2 * U.shape[-1] + 3), largest=False).indices
    return rows[sizes[rows] >= sizes[near].amax(-1)][:_MOST_PEAKS] if len(rows) else rows


def _around(chart: Measure, Z: Tensor, row: int) -> tuple[Tensor, Tensor, Tensor]:
    """Points that gather at one of the nodes with scores ``Z``, down to its neighbours' spacing.

    Also their places in the unit cube, and their weights.
    """
    U = tail_mass(-Z[:, (normal := normal_inputs(chart))])
    distances = (U - U[row]).abs().amax(-1)
    finest = distances.where(distances > 0, 1).min() / 4
    near, weights = around(U[row], finest, Uniform(0 * U[row], 1).sample(_POINTS, 0, "sobol"))
    scores = chart.standard().sample(_POINTS, 1, "sobol")
    # Beyond the nodes a fit may fall again, which the function need not.
    scores[:, normal] = torch.special.ndtri(near).clamp(*Z[:, normal].aminmax(dim=0))
    labels = list(chart.categories)  # a rare label's large values are no pole
    scores[:, labels] = Z[row, labels]
    return chart.unstandardize(scores), near, weights
