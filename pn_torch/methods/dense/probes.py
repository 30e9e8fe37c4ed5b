"""Nodes where the fit only guesses: far out in the tails, past a growing end, and on a peak.

Nothing in the bulk foretells what lies there, so the Bayes risk never asks for them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.design.acquisition.space import nearest
from pn_torch.discrepancy.peaks import CROWD
from pn_torch.discrepancy.regimes import FAR, NEAR_ENOUGH, are_outer, regime_changes
from pn_torch.discrepancy.tail_index import Ends, Lines
from pn_torch.families.base import FEATURE_DIM
from pn_torch.gp.repeats import is_new
from pn_torch.inference.posterior import Fitted
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored, tail_mass
from pn_torch.methods.dense.inference import TableFit
from pn_torch.tensors import TINY

# A probe must pass the outermost node by this share of its input's usual range.
_FURTHER = 0.1

# An input that has kept one sign may have to. A probe keeps this share of its least size so far.
_KEPT = 0.25

# The scores of a probe's other inputs are this share of a draw's.
_OTHERS = 0.5

# What hides in a tail is taken to be so many times the input's effect, which is at least this share
# of the values' spread.
_HIDDEN, _LEAST_EFFECT = 4.0, 0.1

# The gap behind a change of regime gets nodes at these shares of it.
_INSIDE = (0.35, 0.7)

# A value stands out by this factor over the upper quartile, and is mispredicted by this share.
_OUTLYING, _MISSED = 4.0, 0.03

# A corner is approached from between these normal scores, in steps of this size.
_CORNER, _TOWARDS = (0.8, 2.0), 0.6

# From so many inputs on, a fit that misses no value by this share is probed at these ranked draws.
_MANY, _LEARNT, _DRAWS, _RANKS = 3, 1e-3, 1024, [0, -1]

# An end is open while this share of a typical value lies beyond it, and then gets a node that is
# at least so many normal scores further out.
_OPEN, _PAST = 1e-6, 0.2


def may_be_probes(measure: Measure, X: Tensor) -> Tensor:
    """Flags for the ``n x d`` nodes that lie as far out as a probe of a tail or a corner does."""
    return are_outer(measure, X) | are_outer(scored(measure), X, _CORNER[0] + _TOWARDS)


def changes_regime(fit: TableFit) -> bool:
    """Whether the function is of another kind far out than in the bulk."""
    return any(next(regime_changes(g.fitted, fit.probability, fit.X), None) for g in fit.groups)


def open_ends(fitted: Fitted, measure: Measure, column: int) -> list[tuple[int, float]]:
    """The inputs and sides beyond which a family that follows them has much of the integral."""
    if not fitted.best.family.follows_tails:
        return []
    y = fitted.data.Y[:, column]
    ends = Ends.of(measure, fitted.data.X, fitted.data.Y)
    beyond = ends.fitted(Lines(measure, fitted.data.X, fitted.data.Y, fitted.mean))[:, column]
    is_open = beyond > _OPEN * (y - y.median()).abs().median()
    return list(zip(ends.inputs[is_open].tolist(), ends.sides[is_open].tolist()))


def guessed(fitted: Fitted, measure: Measure, column: int, X: Tensor, allowed: Tensor) -> Tensor:
    """The ``allowed`` rows of ``X`` that lie farthest past the open ends, or highest on a peak.

    Nodes around a pole look like the shoulders of a round hill. So while few values reach half of
    the largest, the fit's highest point between the nodes gets one, if it tops them all.
    """
    nodes, y, rows = fitted.data.X, fitted.data.Y[:, column], []
    for i, side in open_ends(fitted, measure, column):
        seen, Z = (side * scored(measure).standardize(points)[:, i] for points in (nodes, X))
        farthest, row = Z.where(allowed, -torch.inf).max(0)
        rows += [int(row)] * bool(farthest > seen.max() + _PAST)
    sizes = (y - y.median()).abs()
    if not fitted.best.family.follows_tails and (sizes > sizes.max() / 2).sum() <= CROWD:
        inner = ((nodes.amin(0) < X) & (X < nodes.amax(0))).all(-1) & ~are_outer(measure, X)
        heights = (fitted.mean(X)[:, column] - y.median()).abs()
        height, row = heights.where(allowed & inner, 0).max(0)
        rows += [int(row)] * bool(height > sizes.max())
    return X.new_tensor(sorted(set(rows))).long()


@torch.no_grad()
def tail_probes(fit: TableFit, taken: Tensor, count: int, seed: int) -> Tensor:
    """At most ``count`` nodes: behind a change of regime, and then in the riskiest tails."""
    measure, X = fit.probability, taken
    for group in fit.groups:
        found = regime_changes(group.fitted, measure, X)
        for i, gap, _ in [change for change in found if change.is_open]:
            # Nodes on one line would vouch for each other, and say nothing of what lies beside it.
            Z = measure.standard().sample(len(_INSIDE), seed + len(X), "sobol")
            Z[:, i] = gap[0].lerp(gap[1], gap.new_tensor(_INSIDE))
            X = torch.cat([X, measure.unstandardize(Z)])
    others = _in_corner(fit), _at_extremes(fit, seed), _in_tails(fit, X, seed)
    X = nearest(measure, torch.cat([X[len(taken) :], *others]))
    return X[is_new(X, taken)][:count]


def _at_extremes(fit: TableFit, seed: int) -> Tensor:
    """Probes at the lowest and highest values of a fit that leaves the nodes little else to learn.

    A clip or a switch shows there first, and in many inputs no one input's tail reaches that far.
    """
    doubts = [group.fitted.errors.doubt.max() for group in fit.groups]
    if fit.measure.dim < _MANY or not doubts or max(doubts) > _LEARNT:
        return fit.X[:0]
    X = fit.probability.sample(_DRAWS, seed, "sobol")
    fitted = fit.groups[0].fitted
    values, order = (each[_RANKS] for each in fitted.mean(X)[:, 0].sort())
    lowest, highest = fitted.data.Y[:, 0].aminmax()
    return X[order[(values < lowest) | (values > highest)]]


def _in_corner(fit: TableFit) -> Tensor:
    """A probe nearer to the corner of a box, if an outlying value beside it was not foreseen."""
    chart = scored(fit.probability)
    for _, fitted, _ in fit.groups if 1 < chart.dim <= FEATURE_DIM and not fit.noisy else ():
        Y = fitted.data.Y
        sizes = (Y - Y.median(0).values).abs()
        tops, rows = sizes.max(0)
        misses = (fitted.errors.residuals.mT * fitted.warp.slope(Y)).abs().gather(0, rows[None])[0]
        for row in rows[(tops > _OUTLYING * sizes.quantile(0.75, 0)) & (misses > _MISSED * tops)]:
            Z = chart.standardize(fit.X[row])
            near = normal_inputs(chart) & ~normal_inputs(fit.probability) & (Z.abs() > _CORNER[0])
            if near.sum() > 1 and Z[near].abs().min() < _CORNER[1]:
                return chart.unstandardize(Z + _TOWARDS * near * Z.sign()).unsqueeze(0)
    return fit.X[:0]


def _in_tails(fit: TableFit, taken: Tensor, seed: int) -> Tensor:
    """A probe for each tail that may hide more than the integral's error, the worst first."""
    measure, normal = fit.probability, normal_inputs(fit.probability)
    if not len(inputs := normal.nonzero()[:, 0].repeat_interleave(2)):
        return taken[:0]
    ends = torch.arange(len(inputs), device=inputs.device)
    sides = (2 * (ends % 2) - 1).to(taken)
    outermost, rows = (sides * measure.standardize(taken)[:, inputs]).max(0)
    Z = measure.standard().sample(len(inputs), seed, "sobol")
    Z = Z.where(~normal, _OTHERS * Z)
    inner = measure.unstandardize(Z.index_put((ends, inputs), 0 * sides))
    X = measure.unstandardize(Z.index_put((ends, inputs), FAR * sides))
    lower, upper = taken.aminmax(dim=0)
    X = X.maximum((_KEPT * lower).where(lower > 0, -torch.inf))
    X = X.minimum((_KEPT * upper).where(upper < 0, torch.inf))

    steps = sides * (X[ends, inputs] - taken[rows, inputs])
    ranges = 2 * fit.charts.own.lengthscale[inputs] / measure.dim**0.5
    is_open = (outermost < FAR - NEAR_ENOUGH) & (steps > _FURTHER * ranges)
    risks, order = (_HIDDEN * tail_mass(outermost) * _effects(fit, X, inner) * is_open).sort()
    return X[order[risks > 1].flip(0)]


def _effects(fit: TableFit, X: Tensor, inner: Tensor) -> Tensor:
    """The predicted change from ``inner`` to ``X`` over the integral's error: the largest."""
    effects = torch.full_like(X[:, 0], 0.0 if fit.groups else 1 / TINY**0.5)
    for _, fitted, _ in fit.groups:
        Y = fitted.data.Y
        residuals = fitted.errors.residuals.mT * fitted.warp.slope(Y)
        error = residuals.abs().quantile(0.75, 0) / len(Y) ** 0.5 + TINY
        changes = (fitted.mean(X) - fitted.mean(inner)).abs() + _LEAST_EFFECT * Y.std(0)
        effects = effects.maximum((changes / error).nan_to_num(0).amax(-1))
    return effects
