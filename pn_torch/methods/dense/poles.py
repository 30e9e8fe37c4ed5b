"""A pole at a point, a corner or an edge, which a fit rounds off at its nearest node.

Whatever its place and shape, the value that a pole exceeds on a mass M grows as M^-p. The fit
knows those masses up to the largest value, so it gives p. Beyond a level lies p / (1 - p) times
the level and its mass, and from p = 1 on the integral diverges.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.families.growth import Growth
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.rules import Rule
from pn_torch.measures import Measure, Uniform
from pn_torch.measures.scores import normal_inputs, scored, tail_mass
from pn_torch.methods.dense.scouts import are_outer
from pn_torch.tensors import EPS, TINY

# The points around the largest value, and the most inputs in which they find its level sets.
_POINTS, _MOST_INPUTS = 4096, 6

# The power is the slope through so many masses, from that above half the largest value to this.
_LEVELS, _BULK = 12, 0.05

# The least ratio of those two masses, for a power at all and for a long span.
_SPAN, _LONG_SPAN = 3.0, 30.0

# The largest power that is extrapolated, and the least that cannot be told from 1.
_STEEPEST, _DIVERGENT = 0.9, 0.95

# The standard deviation of the fit's error, as a share of what the power puts beyond the level.
_UNSEEN = 0.75

# A peak is resolved once more than so many values exceed half of it.
_CROWD = 8

# A pole is ruled out at the first number of each pair, and counts in full from the second: the
# share of the top by which a high value is mispredicted, and the inner power over the outer one.
_MISSED, _STEADY = (0.01, 0.03), (0.75, 0.88)

# In a box, a power that is this steady over a long span counts however well it is predicted.
_PURE = 0.88, 0.95


class Pole(NamedTuple):
    """What the values of one output suggest.

    Attributes:
        row: The node with the largest value.
        error: The standard deviation of what the fit leaves out of the integral.
        moments: How many of the output's first two moments look finite.
    """

    row: int
    error: Tensor
    moments: int


def poles(fitted: Fitted, measure: Measure, grain: float) -> Iterator[tuple[int, Pole]]:
    """The columns of a fit whose largest value may lie on the flank of a pole, each with it.

    The sum that integrates the fit misses what has less mass than its ``grain``.
    """
    X, Y, chart = fitted.data.X, fitted.data.Y, scored(measure)
    # That family has a power of its own, and so do the allowances for the tails.
    if isinstance(fitted.best.family, Growth) or not 0 < normal_inputs(chart).sum() <= _MOST_INPUTS:
        return
    middle = Y.median(0).values
    tops, rows = (Y - middle).abs().max(0)
    high = (Y - middle).abs() > tops / 2
    misses = (fitted.errors.residuals.mT * fitted.warp.slope(Y)).abs().where(high, 0).amax(0)
    missed, crowds = _ramp(misses / tops, *_MISSED), high.sum(0)
    boxed = not normal_inputs(measure).any()
    suspect = ((missed > 0) | boxed) & (crowds <= _CROWD) & ~are_outer(measure, X)[rows]
    for row in rows[suspect].unique().tolist():
        rule = _around(chart, X, row)
        sizes = (fitted.mean(rule.points) - middle) * (Y[row] - middle).sign()
        for j in (suspect & (rows == row)).nonzero()[:, 0].tolist():
            level = tops[j].minimum(sizes[:, j].max()) / 2
            mass = rule.weights @ (sizes[:, j] > level).to(level)
            if not 0 < mass < _BULK / _SPAN:
                continue
            power, inner, outer = _powers(sizes[:, j], rule.weights, mass)
            is_long, steady = mass < _BULK / _LONG_SPAN, _ramp(inner / outer, *_STEADY)
            # A bounded peak levels off towards its top. One value alone cannot show that.
            doubt = missed[j] * (steady if crowds[j] > 1 else 1)
            doubt = doubt.maximum(boxed * is_long * _ramp(inner / outer, *_PURE))
            kept = power.clamp_max(_STEEPEST)
            beyond = level * mass**kept * mass.clamp_min(grain) ** (1 - kept) * kept / (1 - kept)
            finite = sum(bool(k * power < _DIVERGENT) for k in (1, 2))
            is_sure = is_long and doubt == steady == 1
            yield j, Pole(row, _UNSEEN * doubt * beyond, finite if is_sure else 2)


def summit(fitted: Fitted, column: int, X: Tensor, allowed: Tensor) -> list[int]:
    """The row of ``X`` at which an unresolved peak's fit is highest, if that tops every value.

    Nodes around a pole look like the shoulders of a round hill, so the Bayes risk asks for none
    between them. Beyond the nodes' range a high fit is only extrapolation.
    """
    y = fitted.data.Y[:, column]
    sizes = (y - y.median()).abs()
    if isinstance(fitted.best.family, Growth) or (sizes > sizes.max() / 2).sum() > _CROWD:
        return []
    lower, upper = fitted.data.X.aminmax(dim=0)
    allowed = allowed & ((lower < X) & (X < upper)).all(-1)
    height, row = (fitted.mean(X)[:, column] - y.median()).abs().where(allowed, 0).max(0)
    return [int(row)] * bool(height > sizes.max())


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start)).clamp(0, 1)


def _around(chart: Measure, X: Tensor, row: int) -> Rule:
    """A rule with as many points at each scale of distance from a node, in each input's mass."""
    normal = normal_inputs(chart)
    U = tail_mass(-chart.standardize(X)[:, normal])
    distances = (U - U[row]).abs().amax(-1)
    finest = (distances.where(distances > 0, 1).min() / 4).clamp_min(EPS**0.75)
    ends = (torch.stack([-U[row], 1 - U[row]]) / finest).asinh()
    T = Uniform(*ends).sample(_POINTS, 0, "sobol")
    Z = chart.standard().sample(_POINTS, 1, "sobol")
    Z[:, normal] = torch.special.ndtri((U[row] + finest * T.sinh()).clamp(TINY, 1 - EPS))
    return Rule(chart.unstandardize(Z), T.cosh().log().sum(-1).softmax(0), True)


def _powers(sizes: Tensor, weights: Tensor, mass: Tensor) -> list[Tensor]:
    """p for ``N`` sizes from the bulk up to a ``mass``, and in the inner and the outer half."""
    sizes, order = sizes.sort(descending=True)
    masses = weights[order].cumsum(0)
    logs = torch.linspace(1, 0, _LEVELS).to(mass) * (mass / _BULK).log()
    floor = sizes[torch.searchsorted(masses, 0.9)]
    levels = (sizes[torch.searchsorted(masses, _BULK * logs.exp())] - floor).clamp_min(TINY).log()

    def slope(x: Tensor, y: Tensor) -> Tensor:
        x = x - x.mean()
        return (-x @ y / (x @ x)).clamp_min(EPS)

    return [slope(logs, levels), *map(slope, logs.chunk(2), levels.chunk(2))]
