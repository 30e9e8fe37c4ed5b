"""Nodes that minimise the Bayes risk under the fitted posterior."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pn_torch.design.acquisition.greedy import pivots
from pn_torch.design.acquisition.space import nearest
from pn_torch.discrepancy.regimes import are_outer
from pn_torch.gp.process import ROUNDING_FLOOR
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.inference.data import spread_of
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.rules import Focus, Rule, inner_rule
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.probes import guessed, open_ends
from pn_torch.methods.dense.reach import within_reach
from pn_torch.tensors import EPS, TINY, root_sum_of_squares

# The points that stand for the measure, which are also the candidates. They are chosen from so many
# times more, where the error is largest.
_TARGET, _SURPLUS = 768, 8

# With more inputs than this the error is spread too evenly for a large surplus to pay.
_FOCUSED_DIM = 4

# A new value is taken to leave this share of the variance around its node. So the slope between two
# close nodes is not worth a node, nor is a value where the error is much smaller than nearby.
_DISTRUST = 0.05

# The error is even if, at so many points, its mean is at least this share of its root mean square.
_PROBES, _EVEN = 512, 0.6

# The nodes for each parameter of a direction, from which the next ones may follow it. Fewer do
# if they typically miss by less than this share of the values' spread.
_PER_PARAMETER, _LEFT = 3, 0.1

# An error of over so many times the largest value is an exponential that has run away.
_EXPLODED = 10.0

# The most fits that choose nodes in one stage.
_TURNS = 4

# Residuals below this share of the values' spread are rounding, and no guide to where to go.
_SETTLED = 1e-5


@torch.no_grad()
def risk_nodes(fit: TableFit, pending: Tensor, count: int, seed: int) -> Tensor:
    """At most ``count`` nodes beside the fit's and ``pending``. The fits take turns."""
    outputs, X = _in_doubt(fit)[: min(_TURNS, count)], pending
    for turn, (fitted, column) in enumerate(outputs):
        share = (count - len(X) + len(pending)) // (len(outputs) - turn)
        rule, allowed = _focused_rule(fit, fitted, column, X, share, seed + turn)
        probes = guessed(fitted, fit.probability, column, rule.points, allowed)[: share // 2]
        X, allowed = torch.cat([X, rule.points[probes]]), allowed.index_fill(0, probes, False)
        X = torch.cat([X, _greedy(fit, fitted, column, rule, allowed, X, share - len(probes))])
    return X[len(pending) :]


@torch.no_grad()
def is_even(fit: TableFit) -> bool:
    """Whether the error is spread evenly. Nodes that are moved together then beat any others."""
    if "is_even" not in vars(fit):  # one fit may guide several stages
        vars(fit)["is_even"] = _is_even(fit)
    return vars(fit)["is_even"]


def _is_even(fit: TableFit) -> bool:
    outputs = _in_doubt(fit)[:_TURNS]
    if any(any(belief.flanks) for belief in fit.beliefs):
        return False
    if outputs and (fit.measure.dim == 1 or any(f.best.family.is_local for f, _ in outputs)):
        return False
    # Nodes that follow directions which are still in doubt would only leave the bulk emptier.
    outputs = [(fitted, column) for fitted, column in outputs if _is_fixed(fitted, column)]
    points = fit.probability.sample(_PROBES, seed=1, method="sobol")
    stddevs = (_pooled(f, column, fit.guide(f).predict(points).scale) for f, column in outputs)
    return not any(s.mean() * _PROBES**0.5 < _EVEN * root_sum_of_squares(s, 0) for s in stddevs)


def _is_fixed(fitted: Fitted, column: int) -> bool:
    """Whether the values fix any directions: by their number, or by how little they leave."""
    best = fitted.best
    miss, spread = (
        t[column].abs().median() for t in (fitted.errors.residuals, best.hypothesis.values)
    )
    enough = fitted.size >= _PER_PARAMETER * len(best.theta[best.family.flat])
    return enough or bool(miss < _LEFT * spread)


@torch.no_grad()
def candidates(fit: TableFit, pending: Tensor, count: int, seed: int) -> Tensor:
    """The points among which :func:`risk_nodes` would choose ``count`` for the worst output."""
    for fitted, column in _in_doubt(fit)[:1]:
        rule, allowed = _focused_rule(fit, fitted, column, pending, count, seed)
        return rule.points[allowed]
    return pending[:0]


def _in_doubt(fit: TableFit) -> list[tuple[Fitted, int]]:
    """The fits that are not known to rounding, each with its worst output, the worst first."""
    found = [
        (doubt, group.fitted, column)
        for group in fit.groups
        for column, doubt in enumerate(group.fitted.errors.doubt.tolist())
        if doubt > _SETTLED or open_ends(group.fitted, fit.probability, column)
    ]
    worst: dict[Fitted, int] = {}
    for _, fitted, column in sorted(found, key=lambda entry: -entry[0]):
        worst.setdefault(fitted, column)
    return list(worst.items())


def _pooled(fitted: Fitted, column: int, stddev: Tensor) -> Tensor:
    """The root mean squares of ``t x k`` errors over the outputs' spreads, in one's units."""
    spreads = spread_of(fitted.data.Y).clamp_min(TINY)
    if len(spreads) == 1:
        return stddev[:, 0]
    return spreads[column] * root_sum_of_squares(stddev / spreads, -1) / len(spreads) ** 0.5


def _focused_rule(
    fit: TableFit, fitted: Fitted, column: int, pending: Tensor, count: int, seed: int
) -> tuple[Rule, Tensor]:
    """A rule that is dense where one output's error is large, and which points may be nodes."""
    family: Any = fitted.best.family
    taken, size = torch.cat([fit.X, pending]), max(_TARGET, 6 * count)

    def stddev(X: Tensor) -> Tensor:
        pooled = _pooled(fitted, column, fit.guide(fitted).predict(X).scale)
        return pooled.clamp_max(_largest_error(fitted, column))

    surplus = _SURPLUS if fit.measure.dim <= _FOCUSED_DIM else 2
    # Points that gather at a peak on a face would pile up at the edge of the nodes' reach.
    focus = fitted.best.focus
    if focus.peak is not None and are_outer(scored(fit.probability), focus.peak[0]):
        focus = Focus()
    rule = inner_rule(family.chart.measure, taken, surplus * size, stddev, seed + 1, focus=focus)
    rule = rule.thinned(stddev(rule.points), size)
    # Rounding may have moved a point off a finite support.
    continuous = normal_inputs(scored(fit.probability))
    X = rule.points.where(continuous, nearest(fit.probability, rule.points))
    near = within_reach(fit.probability, fit.X, fitted.data.Y[:, column], X)
    # Nodes would only pile up at the edge of what they may not reach.
    return Rule(X, rule.weights * near, False), near & is_new(X, taken)


def _greedy(
    fit: TableFit,
    fitted: Fitted,
    column: int,
    rule: Rule,
    allowed: Tensor,
    pending: Tensor,
    count: int,
) -> Tensor:
    """``count`` of the rule's points, each the one that most lowers the variance of its sum."""
    if not (count := min(count, int(allowed.sum()))):
        return pending[:0]
    X, size = torch.cat([rule.points, pending]), len(rule.points)
    at = fit.guide(fitted).at(X)
    # The function is measured in its own standard deviations, which span decades beside a pole.
    stddev = at.stddev().clamp_min(TINY)
    own, unit = stddev[column], _pooled(fitted, column, stddev.mT)
    correlation = at.covariance(at, column, own).fill_diagonal_(1.0).nan_to_num_(0).clamp_(-1, 1)
    links = correlation[:, :size].square().mul_(rule.weights).add_(TINY)
    around = links @ unit[:size] / links.sum(-1)
    noise = _DISTRUST * (around / unit).clamp(1, 1e6).square()
    noise = noise + (fitted.noise[column].sqrt() / own).clamp_max(1e6).square()
    if len(pending):  # where the error is only rounding, its correlations need not be consistent
        noise[size:] -= torch.linalg.eigvalsh(correlation[size:, size:])[0].clamp_max(0)
    loadings = rule.weights * unit[:size].clamp_max(_largest_error(fitted, column))
    loadings = loadings / loadings.max().clamp_min(TINY) + TINY
    loadings, prior = loadings / loadings.sum(), correlation[:size, :size]
    floor = ROUNDING_FLOOR * (loadings @ prior @ loadings)
    factor = cholesky(correlation[size:, size:], noise=noise[size:], tries=MAX_TRIES)
    known = solve_triangular(factor, correlation[size:, :size])
    left = prior.addmm(known.mT, known, alpha=-1)
    cross, rounding = loadings.unsqueeze(0) @ left, 4 * EPS * max(count, 32) * unit.new_ones(())
    variances, rows = left.diagonal() + noise[:size] + rounding, allowed.nonzero()[:, 0]
    chosen = pivots(
        lambda i: left[rows[i], rows],
        variances[rows],
        cross[:, rows],
        cross @ loadings,
        count,
        rounding,
        floor,
    )
    return X[rows[chosen]]


def _largest_error(fitted: Fitted, column: int) -> float:
    """The most that a standard deviation counts. A logarithm's may explode beyond the nodes."""
    largest = fitted.warp.slope(fitted.data.Y)[:, column].abs().max().item()
    return _EXPLODED * largest if fitted.logarithm else torch.inf
