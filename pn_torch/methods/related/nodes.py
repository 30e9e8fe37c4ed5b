"""Nodes and rows that minimise the Bayes risk of all the integrals, the sum of their variances.

Under squared loss BPN is twice that risk, so it chooses the same.
"""

from __future__ import annotations

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pn_torch.design.acquisition.greedy import pivots
from pn_torch.design.acquisition.space import nearest
from pn_torch.families.setting import typical_lengthscale
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.gp.solvers.dense import Projection
from pn_torch.inference.errors import Belief
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.rules import inner_rule
from pn_torch.kernels import SphereSobolevKernel
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.methods.dense.reach import within_reach
from pn_torch.methods.related.families import is_sphere
from pn_torch.methods.related.rows import anchors, crossed, halves, scaled, split
from pn_torch.methods.related.rule import row_rule
from pn_torch.models.hyperparameters import stationary_kernel
from pn_torch.tensors import EPS, TINY

#: The most rows whose integrals stand for all.
ANCHORS = 40

# The points in each of those rows, and the least number of candidates.
_POINTS, _CANDIDATES = 64, 1024

# A new value is taken to leave this share of the variance at its node, as the model may be wrong.
_NUGGET = 1e-3

# The prior variance that stands for the unknown constant in a first design.
_LEVEL = 10.0

# An error of over so many times the largest value is an exponential that has run away.
_LARGEST = 10.0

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


def candidates(joint: Measure, taken: Tensor, count: int, seed: int) -> Tensor:
    """New nodes among which to choose ``count``. Half lie in anchors, which include the edges."""
    (measure, columns), size = split(joint), max(_CANDIDATES, 4 * count)
    chart = scored(measure)
    # Normal scores put more points beside the faces of a box, and in the tails of a density.
    X = measure.sample(size, seed, "sobol")
    wider = chart.unstandardize(
        (Z := chart.standardize(X)).where(
            ~normal_inputs(chart), (1.35 * Z).clamp(-_FARTHEST, _FARTHEST)
        )
    )
    X = nearest(measure, wider)
    random, (few, _) = np.random.default_rng(seed), anchors(columns, ANCHORS // 2, seed)
    T = torch.cat([own[random.integers(len(own), size=size // 2)] for own in (columns, few)])
    Z = torch.cat([X, T], -1)
    return Z[is_new(Z, taken)]


@torch.no_grad()
def planned_nodes(joint: Measure, taken: Tensor, count: int, seed: int, labels: bool) -> Tensor:
    """``count`` nodes beside ``taken``, under a Matérn-3/2 prior in x and between the rows."""
    if not count:
        return taken[:0]
    (measure, columns), pool = split(joint), candidates(joint, taken, count, seed)
    d, space = measure.dim, measure.standard()
    widening = math.sqrt(joint.dim / d)
    within = stationary_kernel(1.5, widening * typical_lengthscale(space))
    within = SphereSobolevKernel() if is_sphere(measure) else within
    across = stationary_kernel(1.5, torch.full_like(columns[0], math.sqrt(joint.dim) / 2))

    def between(S: Tensor, T: Tensor) -> Tensor:
        return (
            1.0 + (S == T.mT) if labels else across.forward(*(scaled(t, columns) for t in (S, T)))
        )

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
    rule = row_rule(measure, X[:, : measure.dim], _POINTS * (1 + (measure.dim > 2)), seed)
    rows, counts = anchors(columns, ANCHORS, seed)
    largest = _LARGEST * y.abs().max() if fitted.signed[output] else math.inf
    at = _without_allowance(fitted.at(torch.cat([pool, pending])), output)
    # Values are measured in their own standard deviations, which may span decades.
    unit = at.stddev()[0].clamp_min(TINY)
    at = Belief(at.mean, [error.times(1 / unit) for error in at.errors])
    parts = []
    for some in rows.split(8):
        own = _without_allowance(fitted.at(crossed(rule.points, some).flatten(0, 1)), output)
        capped = (own.stddev()[0] / largest).clamp_min(1).view(len(some), -1)
        means = own.mean.view(len(some), -1) @ rule.weights
        parts.append((_cross(own, rule.weights / capped, at), means))
    cross, means = (torch.cat(each) for each in zip(*parts))
    if tolerance[0]:
        allowed = (tolerance[0] * means.abs()).clamp_min(tolerance[1])
        cross = cross * (allowed.max() / allowed).nan_to_num(1).clamp_max(1 / EPS).unsqueeze(-1)
    cross = (cross * counts.sqrt().unsqueeze(-1)).nan_to_num(0, 0, 0)
    cross = cross / cross.abs().max().clamp_min(TINY)
    correlation = at.covariance(at, 0).fill_diagonal_(1.0).nan_to_num_(0).clamp_(-1, 1)
    noise = _NUGGET + (fitted.noise[output].sqrt() / unit).clamp_max(1e6).square()
    return pool[_best_subset(correlation, cross, noise, len(pool), count)]


def _without_allowance(belief: Belief, output: int) -> Belief:
    """One output, without the allowance for a rougher function. Planned nodes see to that."""
    own = slice(output, output + 1)
    errors = [e._replace(scale=e.scale[own]) for e in belief.errors if e.cause != "allowance"]
    return Belief(belief.mean[own], errors)


def _cross(grid: Belief, weights: Tensor, at: Belief) -> Tensor:
    """The ``R x t`` covariances of sums with ``R x N`` weights over a grid, and ``t`` values."""
    total = weights.new_zeros(())
    for a, b in zip(grid.errors, at.errors):
        loadings = (a.scale.view_as(weights) * weights).unsqueeze(1)

        def summed(matrix: Tensor, loadings: Tensor = loadings) -> Tensor:
            return (loadings @ matrix.unflatten(0, weights.shape))[:, 0]

        if a.marginal is None:
            own = loadings.sum(-1)
        elif type(a.marginal) is type(b.marginal) is ConditionedMarginal:
            left, right = a.marginal, cast(ConditionedMarginal, b.marginal)
            # Summing first spares the product of two large projections.
            projection = Projection(*(summed(part[0].mT).mT for part in left.projection))
            own = (
                summed(left.before.cross(right.before)[0])
                - projection.reduction(right.projection)[0]
            )
        else:
            own = summed(a.marginal.cross(b.marginal)[0])
        total = total + own * b.scale
    return total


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
        factor, failed = torch.linalg.cholesky_ex(
            covariance[chosen][:, chosen] + noise[chosen].diag()
        )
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
