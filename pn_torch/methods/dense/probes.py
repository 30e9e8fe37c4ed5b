"""Nodes where the fit only guesses: far out in the tails, past a growing end, and on a peak.

Nothing in the bulk foretells what lies there, so the Bayes risk never asks for them.
"""

from __future__ import annotations

import math
from itertools import product

import torch
from numpy.random import default_rng
from torch import Tensor
from torch.nn.functional import normalize

from pn_torch.design.acquisition.space import nearest
from pn_torch.discrepancy.peaks import CROWD, crowd
from pn_torch.discrepancy.regimes import FAR, NEAR_ENOUGH, are_outer, regime_changes
from pn_torch.discrepancy.tail_index import Ends, Lines
from pn_torch.gp.repeats import is_new
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.rules import Focus
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.evidence.search import climb
from pn_torch.methods.evidence.space import Scores
from pn_torch.tensors import EPS

# A probe must pass the outermost node by this share of its input's usual range.
_FURTHER = 0.1

# An input that has kept one sign may have to. A probe keeps this share of its least size so far.
_KEPT = 0.25

# The scores of a probe's other inputs are this share of a draw's.
_OTHERS = 0.5

# Probes that serve several inputs wait for so many nodes for each input, or for a good fit.
_PER_INPUT = 6

# One probe is far out in at most this share of the unbounded inputs.
_PACKED = 0.25

# The gap behind a change of regime gets nodes at these shares of it.
_INSIDE = (0.7, 0.35)

# A value stands out by this factor over the upper quartile, and is mispredicted by this share.
_OUTLYING, _MISSED = 4.0, 0.03

# A fitted peak guides the probes if it misses the largest value by less than this share.
_FORETOLD = 0.2

# A peak is climbed while its top lies within this normal score in every input.
_CENTRAL = 1.6

# Probes on a fitted peak lie at these shares of the highest node's distance.
_NEARER = (0.25, 0.7)

# A top beyond this normal score in each input of a box is at a corner. No step exceeds the second.
_CORNER, _TOWARDS = 0.8, 0.6

# From so many inputs on, a fit that misses no value by this share is probed at these ranked draws.
_MANY, _LEARNT, _DRAWS, _RANKS = 3, 1e-3, 1024, [0, -1, 2, -3, 5, -6, 9, -10]

# An end is open while this share of a typical value lies beyond it, and then gets a node that is
# at least so many normal scores further out.
_OPEN, _PAST = 1e-6, 0.2

# A value dwarfs another from this factor on.
_DWARFS = 100.0


def changes_regime(fit: TableFit) -> bool:
    """Whether the function is of another kind far out than in the bulk."""
    return any(next(regime_changes(g.fitted, fit.probability, fit.X), None) for g in fit.groups)


def open_ends(fitted: Fitted, measure: Measure, column: int) -> list[tuple[int, float]]:
    """The inputs and sides beyond which a family that follows them has much of the integral.

    So is the end of a line whose last value dwarfs the others, and leaves a fit nothing to follow.
    """
    x, y = fitted.data.X[:, 0], fitted.data.Y[:, column]
    if not fitted.best.family.follows_tails:
        (top, second), (row, _) = (y - y.median()).abs().topk(2)
        lone = measure.dim == 1 and top > _DWARFS * second and normal_inputs(scored(measure)).all()
        return [(0, side) for side in (-1.0, 1.0) if lone and (side * x).argmax() == row]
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
    if not fitted.best.family.follows_tails and (sizes > sizes.max() / 2).sum() <= crowd(
        measure.dim
    ):
        inner = ((nodes.amin(0) < X) & (X < nodes.amax(0))).all(-1) & ~are_outer(measure, X)
        heights = (fitted.mean(X)[:, column] - y.median()).abs()
        height, row = heights.where(allowed & inner, 0).max(0)
        rows += [int(row)] * bool(height > sizes.max())
    return X.new_tensor(sorted(set(rows))).long()


@torch.no_grad()
def tail_probes(fit: TableFit, taken: Tensor, count: int, seed: int, spare: int = 0) -> Tensor:
    """At most ``count`` nodes: behind a change of regime, up a peak, and then in the tails.

    A fit that has little else to learn gets the rest at its extremes, and up to ``spare`` more.
    """
    measure, X = fit.probability, taken
    for group in fit.groups:
        found = [each for each in regime_changes(group.fitted, measure, X) if each.is_open]
        # Nodes on one line would vouch for each other, and say nothing of what lies beside it.
        Z = measure.standard().sample(len(_INSIDE) * len(found), seed + len(X), "sobol")
        for z, (share, (i, gap, _)) in zip(Z, product(_INSIDE, found)):
            z[i] = gap[0].lerp(gap[1], share)
        X = torch.cat([X, measure.unstandardize(Z)]) if found else X
    X = torch.cat([X, _up_peak(fit, count // 2, seed)])
    X = torch.cat([X, _in_tails(fit, X, count + len(taken) - len(X), seed)])[len(taken) :]
    X = nearest(measure, torch.cat([X[:count], _at_extremes(fit, seed)[:count]])[: count + spare])
    return X[is_new(X, taken)]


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
    below = (fitted.data.Y[:, :1] < values).sum(0)
    # The outermost draws need no node beyond them, the next ones at most one, and so on.
    beyond = below.minimum(fitted.size - below)
    return X[order[beyond <= torch.arange(len(_RANKS)).to(beyond) // 2]]


def _up_peak(fit: TableFit, count: int, seed: int) -> Tensor:
    """Probes towards the top of the highest peak, while few values reach half of it."""
    chart = scored(fit.probability)
    for belief in fit.beliefs if chart.dim > 1 and count and not fit.noisy else ():
        fitted = belief.fitted
        Y, focus = fitted.data.Y, fitted.best.focus
        sizes = (Y - Y.median(0).values).abs()
        tops, rows = sizes.max(0)
        if flank := next(filter(None, belief.flanks), None):
            steps = _steps(flank.center, 2 * count, seed) * normal_inputs(chart)
            radii = flank.radius * torch.linspace(_NEARER[0], 1, len(steps)).to(steps)
            return chart.unstandardize(flank.center + radii.unsqueeze(-1) * steps)
        misses = (fitted.errors.residuals.mT * fitted.warp.slope(Y)).abs().gather(0, rows[None])[0]
        unresolved = (tops > _OUTLYING * sizes.quantile(0.75, 0)) & (focus.along is None)
        unresolved &= (sizes > tops / 2).sum(0) <= crowd(chart.dim)
        unresolved &= (misses > _MISSED * tops) | (focus.peak is not None)
        for column, top in zip(unresolved.nonzero()[:, 0].tolist(), rows[unresolved].tolist()):
            # On a box, the top may be a corner, which the Bayes risk approaches by itself.
            Z = chart.standardize(fit.X[top])
            near = normal_inputs(chart) & ~normal_inputs(fit.probability) & (Z.abs() > _CORNER)
            highest = fit.X[top] if focus.peak is None else focus.peak[0]
            if not (near.all() or are_outer(chart, highest, _CENTRAL)):
                # A peak that is fitted to a lone value sits on that value, wherever the top is.
                own = focus if misses[column] < _FORETOLD * tops[column] else Focus()
                return _climbed(Scores(fit.probability), fit.X, Y[:, column], own, count, seed)
    return fit.X[:0]


def _climbed(scores: Scores, X: Tensor, y: Tensor, focus: Focus, count: int, seed: int) -> Tensor:
    """``count`` points: by the evidence's search, or ever nearer to a fitted peak's centre."""
    Z, top = scores(X), int((y - y.median()).abs().argmax())
    if focus.peak is None:
        heights = (y - y.median()) / (y[top] - y.median())
        depth = -(heights - heights.min() + EPS).log()
        steps = climb(Z, depth - depth[top], 0 * depth, top, count, seed)
        return scores.points(steps.clamp(Z[top] - _TOWARDS, Z[top] + _TOWARDS))
    center, beside = scores(focus.peak)
    widths = (beside - center).abs() + EPS
    steps = _steps(center, min(count, CROWD + 1), seed)
    radii = ((Z[top] - center) / widths).norm() * torch.linspace(*_NEARER, len(steps)).to(Z)
    return scores.points(center + widths * radii.unsqueeze(-1) * steps)


def _steps(like: Tensor, count: int, seed: int) -> Tensor:
    """``count`` random unit vectors."""
    return normalize(like.new_tensor(default_rng(seed).normal(size=(count, len(like)))))


def _in_tails(fit: TableFit, taken: Tensor, count: int, seed: int) -> Tensor:
    """Probes for the tails that no node has reached. With more than ``count``, they share nodes."""
    measure, normal = fit.probability, normal_inputs(fit.probability)
    inputs, random = normal.nonzero()[:, 0], default_rng(seed)
    # The two tails of an input stand together, so that they are dealt to different probes.
    flips = taken.new_tensor(random.choice([-1, 1], (len(inputs), 1)))
    inputs = inputs[random.permutation(len(inputs)).tolist()].repeat_interleave(2)
    sides, ends = (
        (flips * flips.new_tensor([1, -1])).flatten(),
        torch.arange(len(inputs)).to(inputs),
    )
    # Until the bulk is learnt, its own error is the larger risk, and far values would delay that.
    doubt = max((group.fitted.errors.doubt.max() for group in fit.groups), default=0)
    early = len(taken) < _PER_INPUT * measure.dim and doubt > _MISSED
    if not len(inputs) or (early and len(inputs) > 2 / _PACKED):
        return taken[:0]
    lower, upper = taken.aminmax(dim=0)

    def points(Z: Tensor) -> Tensor:
        X = measure.unstandardize(Z).maximum((_KEPT * lower).where(lower > 0, -torch.inf))
        return X.minimum((_KEPT * upper).where(upper < 0, torch.inf))

    outermost, rows = (sides * measure.standardize(taken)[:, inputs]).max(0)
    Z = measure.standard().sample(len(inputs), seed, "sobol")
    Z = Z.where(~normal, _OTHERS * Z)
    farthest = points(Z.index_put((ends, inputs), FAR * sides))[ends, inputs]
    ranges = 2 * fit.charts.given.lengthscale[inputs] / measure.dim**0.5
    is_open = sides * (farthest - taken[rows, inputs]) > _FURTHER * ranges
    is_open &= outermost < FAR - NEAR_ENOUGH
    tails, most = int(is_open.sum()), math.ceil(_PACKED * len(inputs) / 2)
    probes = max(min(tails, max(count, 2)), math.ceil(tails / most))
    dealt = ends[:tails] % max(probes, 1), inputs[is_open]
    return points(Z[:probes].index_put(dealt, FAR * sides[is_open]))
