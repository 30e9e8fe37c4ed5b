"""The sum that stands for the measure in each row. It is paid for in every row, so it is short."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.families.setting import typical_lengthscale
from pn_torch.functionals import Evaluation, Integral
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.prior import Prior
from pn_torch.inference.inner_sum import Function
from pn_torch.inference.over_draws import Average, over_points, over_rules
from pn_torch.inference.quadrature import points_in
from pn_torch.inference.rules import Focus, Rule, inner_rule
from pn_torch.measures import BATCHES, Empirical, Measure
from pn_torch.models.hyperparameters import stationary_kernel
from pn_torch.tensors import EPS

# On a line there are so many points for each panel between nodes, and so many more for the tails.
_PER_PANEL, _TAILS = 8, 64


def focus_in_x(focus: Focus, columns: Tensor) -> Focus:
    """That of a fit over (x, t), for its sums over x in the ``D x p`` rows."""
    p, (along, peak) = columns.shape[-1], focus

    def in_the_middle_row(X: Tensor) -> Tensor:
        assert along is not None
        return along(torch.cat([X, columns.median(0).values.expand(len(X), p)], -1))

    return Focus(along and in_the_middle_row, None if peak is None else peak[:, :-p])


def _points(
    measure: Measure, nodes: Tensor, size: int, focus: Focus, seed: int = 0, magnitude: Any = None
) -> Rule:
    """Gauss rules on a line, and otherwise Sobol points with their importance weights."""
    if measure.dim > 1:
        return inner_rule(measure, nodes, size, magnitude, seed, focus=focus)
    ranks = torch.linspace(0, len(nodes) - 1, size // _PER_PANEL, device=nodes.device)
    edges = nodes.sort(0).values[ranks.round().long()] if len(nodes) else nodes
    edges = edges if focus.peak is None else torch.cat([edges, focus.peak])
    rule = inner_rule(measure, edges, size + _TAILS, seed=seed)
    kept = rule.weights.abs() > EPS**1.5
    return Rule(rule.points[kept], rule.weights[kept], rule.sampled)


def _kernel_weights(measure: Measure, points: Tensor) -> Tensor | None:
    """Those of Bayesian quadrature under a Matérn-5/2 kernel, if it has a closed form."""
    space = measure.standard()
    if measure.dim == 1 or points_in(space) > 1:
        return None
    kernel = stationary_kernel(2.5, typical_lengthscale(space))
    prior = Prior(kernel, PolynomialMean(), measure.dim, points.new_zeros(1))
    if (integral := prior(Integral(space))).method >= Method.DISCRETIZED:
        return None
    seen = Observation(Evaluation(measure.standardize(points)), noise=1e-10)
    return Conditioned(prior, seen).update(integral).weights[0]


@torch.no_grad()
def row_rule(
    measure: Measure, nodes: Tensor, size: int, seed: int = 0, peak: Tensor | None = None
) -> Rule:
    """About ``size`` points of a probability measure, for a function fitted at ``n x d`` nodes.

    They gather around any ``peak``. Otherwise Sobol points get a kernel's weights.
    """
    rule = _points(measure, nodes, size, Focus(peak=peak), seed)
    weights = _kernel_weights(measure, rule.points) if rule.sampled and peak is None else None
    return rule if weights is None else rule._replace(weights=weights)


@torch.no_grad()
def row_average(
    measure: Measure, nodes: Tensor, size: int, focus: Focus, magnitude: Any = None
) -> Callable[[Function], Average]:
    """Maps a function to its means over about ``size`` points, and a root of their errors.

    Each quarter of a Sobol sequence is a rule too, and the error is the root mean square distance
    of their means from that of the whole. The points' own weights compete with a kernel's, which
    on a smooth function are worth many times more points. Draws have the error of their batches.
    ``magnitude`` is as for :func:`~pn_torch.inference.rules.inner_rule`.
    """
    if measure.has_draws:
        if isinstance(measure, Empirical) and len(measure.points) <= size:
            return partial(over_points, measure=measure)

        def of_batch(batch: Measure, index: int) -> Rule:
            return _points(batch, nodes, size // BATCHES, focus, index, magnitude)

        return partial(over_rules, measure=measure, rule=of_batch, control=None)

    X, weights, sampled = rule = _points(measure, nodes, size, focus, 0, magnitude)
    if not sampled:
        finite = isinstance(measure, Empirical)
        return partial(
            _refined, rule, rule if finite else _points(measure, nodes, size // 4, focus)
        )
    own = [weights, *(part / part.sum() for part in weights.tensor_split(4))]
    # The kernel is round, and does worse on points that are stretched along a few directions.
    Z = X if focus.along is None else _points(measure, nodes, size, Focus(peak=focus.peak)).points
    kernel: list[Any] = [_kernel_weights(measure, part) for part in (Z, *Z.tensor_split(4))]

    def average(function: Function) -> Average:
        found = _by_quarters(values := function(X), *own)
        if kernel[0] is None:
            return found
        return found.or_better(_by_quarters(values if Z.equal(X) else function(Z), *kernel))

    return average


def _refined(fine: Rule, coarse: Rule, function: Function) -> Average:
    """Four times the points of a Gauss rule at least halve its error."""
    mean = function(fine.points) @ fine.weights
    change = 0 * mean if coarse is fine else function(coarse.points) @ coarse.weights - mean
    return Average(mean, change.unsqueeze(-1) / 2)


def _by_quarters(values: Tensor, whole: Tensor, *quarters: Tensor) -> Average:
    mean = values @ whole
    parts = [part @ weights for part, weights in zip(values.tensor_split(4, -1), quarters)]
    return Average(mean, (torch.stack(parts, -1) - mean.unsqueeze(-1)) / 2)
