"""Nodes and rows that minimise the Bayes risk of all the integrals, the sum of their variances.

Under squared loss BPN is twice that risk, so it chooses the same.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pn_torch.design.acquisition.greedy import pivots
from pn_torch.design.acquisition.space import nearest
from pn_torch.families.setting import typical_lengthscale
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.inference.errors import Belief
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.kernels import SphereSobolevKernel
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.methods.dense.reach import within_reach
from pn_torch.methods.related.families import is_sphere
from pn_torch.methods.related.rows import crossed, halves, scaled, split
from pn_torch.methods.related.rule import row_rule
from pn_torch.models.hyperparameters import stationary_kernel
from pn_torch.tensors import EPS, TINY

#: The most rows whose integrals stand for all.
ANCHORS = 48

# The points in each of those rows, and the least number of candidates.
_POINTS, _CANDIDATES = 64, 1024

# A new value is taken to leave this share of the variance at its node, as the model may be wrong.
_DISTRUST = 0.02

# The prior variance that stands for the unknown constant in a first design.
_LEVEL = 10.0

# An error of over so many times the largest value is an exponential that has run away.
_EXPLODED = 10.0

# A candidate lies within this normal score, unless the values so far call for more.
_FARTHEST = 4.0


def even_nodes(joint: Measure, taken: Tensor, count: int, seed: int) -> Tensor:
    """``count`` nodes in linear time: a Sobol sequence, dealt out in runs to neighbouring rows.

    Any run of that sequence is even, so any group of neighbouring rows has even nodes together.
    """
    (measure, columns), start = split(joint), len(taken)
    order = _in_order(scaled(columns, columns), torch.arange(len(columns), device=taken.device))
    # The shift moves on with the run, so that few nodes at a time still reach every row.
    places = torch.arange(count, device=taken.device) * len(columns) // max(count, 1)
    rows = order[(places + start) % len(columns) if count < len(columns) else places]
    Z = torch.cat([measure.sample(start + count, seed, "sobol")[start:], columns[rows]], -1)
    return Z[is_new(Z, taken)]


def _in_order(places: Tensor, rows: Tensor) -> Tensor:
    """``rows``, with neighbours next to each other."""
    if len(rows) <= 4 or places.shape[-1] == 1:
        return rows[places[rows, 0].argsort(stable=True)]
    return torch.cat([_in_order(places, half) for half in halves(places, rows)])


def anchors(columns: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Up to ``count`` rows, each the farthest from the others, and the number that it stands for."""
    places = scaled(columns, columns)
    gaps, owners = torch.full_like(places[:, 0], math.inf), torch.zeros_like(places[:, 0]).long()
    rows = [int(np.random.default_rng(seed).integers(len(columns)))]
    for step in range(count):
        distances = (places - places[rows[-1]]).square().sum(-1)
        owners, gaps = owners.masked_fill(distances < gaps, step), gaps.minimum(distances)
        if step + 1 == count or not gaps.any():
            break
        rows.append(int(gaps.argmax()))
    return columns[rows], owners.bincount().to(columns)


def candidates(joint: Measure, taken: Tensor, count: int, seed: int) -> Tensor:
    """New nodes among which to choose ``count``. Half lie in anchors, which include the edges."""
    (measure, columns), size = split(joint), max(_CANDIDATES, 4 * count)
    chart = scored(measure)
    # Normal scores put more points beside the faces of a box, and in the tails of a density.
    X = measure.sample(size, seed, "sobol")
    wider = chart.unstandardize(
        (Z := chart.standardize(X)).where(~normal_inputs(chart), (1.35 * Z).clamp(-_FARTHEST, _FARTHEST))
    )
    X = nearest(measure, wider)
    random, (few, _) = np.random.default_rng(seed), anchors(columns, ANCHORS // 2, seed)
    T = torch.cat([own[random.integers(len(own), size=size // 2)] for own in (columns, few)])
    Z = torch.cat([X, T], -1)
    return Z[is_new(Z, taken)]


@torch.no_grad()
def planned_nodes(joint: Measure, taken: Tensor, count: int, seed: int, labels: bool) -> Tensor:
    """``count`` nodes beside ``taken``, under a Matérn-3/2 prior in x and between the rows."""
    (measure, columns), pool = split(joint), candidates(joint, taken, count, seed)
    d, space = measure.dim, measure.standard()
    widening = math.sqrt(joint.dim / d)
    within = stationary_kernel(1.5, widening * typical_lengthscale(space))
    within = SphereSobolevKernel() if is_sphere(measure) else within
    across = stationary_kernel(1.5, torch.full_like(columns[0], math.sqrt(joint.dim) / 2))

    def between(S: Tensor, T: Tensor) -> Tensor:
        return 1.0 + (S == T.mT) if labels else across.forward(*(scaled(t, columns) for t in (S, T)))

    Z = torch.cat([pool, taken])
    X, T = measure.standardize(Z[:, :d]), Z[:, d:]
    rule, (rows, counts) = inner_rule(measure, X[:0], 1024), anchors(columns, 4 * ANCHORS, seed)
    means = rule.weights @ within.forward(measure.standardize(rule.points), X)
    cross = counts.sqrt().unsqueeze(-1) * (between(rows, T) * means + _LEVEL)
    covariance = within.forward(X, X) * between(T, T) + _LEVEL
    noise = torch.full_like(X[:, 0], 1e-6)
    return pool[_best_subset(covariance, cross, noise, len(pool), count)]


@torch.no_grad()
def risk_nodes(
    fitted: Fitted,
    output: int,
    joint: Measure,
    pending: Tensor,
    count: int,
    seed: int,
    tolerance: tuple[float, float],
) -> Tensor:
    """At most ``count`` nodes beside the fit's and ``pending``, for one of its outputs.

    With a relative ``tolerance`` (rtol, atol), each integral's error counts over what is allowed.
    """
    (measure, columns), X, y = split(joint), fitted.data.X, fitted.data.Y[:, output]
    pool = candidates(joint, torch.cat([X, pending]), count, seed)
    pool = pool[within_reach(joint, X, y, pool)]
    if len(pool) <= count:
        return pool
    rule = row_rule(measure, X[:, : measure.dim], _POINTS * min(measure.dim, 2), seed)
    rows, counts = anchors(columns, ANCHORS, seed)
    at = fitted.at(torch.cat([pool, pending]))
    largest = _EXPLODED * y.abs().max() if fitted.signed[output] else math.inf
    unit = at.stddev()[output].clamp_min(TINY)
    parts = [_cross(fitted, output, rule, some, at, unit, largest) for some in rows.split(4)]
    cross, means = (torch.cat(each) for each in zip(*parts))
    allowed = (tolerance[0] * means.abs()).clamp_min(tolerance[1]) if tolerance[0] else 1 + 0 * means
    cross = cross * (counts.sqrt() / allowed.clamp_min(EPS * allowed.max() + TINY)).unsqueeze(-1)
    cross = (cross / cross.abs().nan_to_num(0, 0).max().clamp_min(TINY)).nan_to_num(0, 0, 0)
    correlation = _covariance(at, at, output, unit, unit).fill_diagonal_(1.0)
    noise = _DISTRUST + (fitted.noise[output].sqrt() / unit).clamp_max(1e6).square()
    return pool[_best_subset(correlation.nan_to_num_(0).clamp_(-1, 1), cross, noise, len(pool), count)]


def _covariance(a: Belief, b: Belief, output: int, left: Tensor, right: Tensor) -> Tensor:
    """That of two beliefs' errors, over each one's units."""

    def scaled_by(belief: Belief, unit: Tensor) -> Belief:
        return Belief(belief.mean, [error.times(1 / unit) for error in belief.errors])

    return scaled_by(a, left).covariance(scaled_by(b, right), output)


def _cross(
    fitted: Fitted, output: int, rule: Rule, rows: Tensor, at: Belief, unit: Tensor, largest: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The covariances of some rows' integrals with values in their own ``unit``, and the means."""
    own = fitted.at(crossed(rule.points, rows).flatten(0, 1))
    spread = fitted.data.Y[:, output].std().clamp_min(TINY)
    capped = spread * (own.stddev()[output] / largest).clamp_min(1)
    cross = _covariance(own, at, output, capped, unit).view(len(rows), len(rule.points), -1)
    return rule.weights @ cross, own.mean[output].view(len(rows), -1) @ rule.weights


def _best_subset(covariance: Tensor, cross: Tensor, noise: Tensor, size: int, count: int) -> Tensor:
    """``count`` of the first ``size`` of ``N`` values, given the rest, that explain most.

    They are chosen one at a time, and then exchanged for others while that pays (Fedorov, 1972).

    Args:
        covariance: ``N x N``, without the noise.
        cross: ``R x N``, their covariances with the integrals.
        noise: ``N`` variances.
        size: The number of candidates.
        count: The number to choose.
    """
    if count >= size:
        return torch.arange(size, device=cross.device)
    given, own = slice(size, None), slice(size)
    if len(noise) > size:  # where the error is only rounding, its covariance need not be consistent
        least = torch.linalg.eigvalsh(covariance[given, given])[0].clamp_max(0)
        factor = cholesky(covariance[given, given], noise=noise[given] - least, tries=MAX_TRIES)
        known = solve_triangular(factor, covariance[given, own])
        cross = cross[:, own] - solve_triangular(factor, cross[:, given].mT).mT @ known
        covariance = covariance[own, own] - known.mT @ known
    noise = noise[own]
    variances, zero = covariance.diagonal().relu() + noise, noise.new_zeros(())
    endless = torch.full_like(cross[:, 0], math.inf)
    chosen = pivots(lambda i: covariance[i][0], variances, cross, endless, count, noise.min(), zero)
    for _ in range(count):
        factor, failed = torch.linalg.cholesky_ex(covariance[chosen][:, chosen] + noise[chosen].diag())
        if failed:
            break
        precision = torch.cholesky_inverse(factor)
        weights, roots = precision @ covariance[chosen], precision.diagonal().rsqrt().unsqueeze(-1)
        left = cross - cross[:, chosen] @ weights
        unexplained = (variances - (weights * covariance[chosen]).sum(0)).maximum(noise)
        # Giving up value j gives u_j u_j^T back to the covariance, and g_j u_j^T to the cross.
        u, g = roots * weights, roots * (precision @ cross[:, chosen].mT)
        losses = g.square().sum(-1, keepdim=True)
        gains = left.square().sum(0) + u * (2 * g @ left + losses * u)
        gains = (gains / (unexplained + u.square()) - losses).index_fill_(1, chosen, 0)
        gain, best = gains.flatten().max(0)
        if not gain > 0.01 * losses.median():
            break
        chosen[best // size] = best % size
    return chosen
