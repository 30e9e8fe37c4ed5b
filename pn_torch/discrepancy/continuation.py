"""A trend that goes on beyond the outermost nodes, where a stationary kernel forgets it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pn_torch.measures import Continuous, Empirical, Measure
from pn_torch.measures.scores import factors_of

# The mass that lies beyond the last panel of the 1-D rule.
_CUT = 1.5e-15

# The steps from the last node to the middle, and the share of a change that a parabola may miss.
_STEPS, _HOLDS = 20, 0.02

# A finite measure whose last atom has less mass than this stands for one that goes on.
_TRUNCATED = 1e-14


def truncation_error(predict: Callable[[Tensor], Tensor], measure: Measure) -> Tensor:
    """What a count's atoms past its last may add, were their terms to fall slowly."""
    if not isinstance(measure, Empirical) or measure.dim > 1 or measure.categories:
        return measure.bounds.new_zeros(())
    ends = measure.points[:, 0].argsort()[[0, -1]]
    masses = measure.weights[ends] * (measure.weights[ends] < _TRUNCATED)
    return len(measure.points) * masses @ predict(measure.points[ends]).abs()


def continuation_error(predict: Callable[[Tensor], Tensor], measure: Measure, X: Tensor) -> Tensor:
    """The change of the integral, were the fit continued past the outermost nodes.

    In each tail of a density or a count, the fit goes on from the last node as its Taylor
    polynomial of degree 0, 1 or 2. The one that is closest to the fit counts, so a model that
    follows any such trend is charged nothing. But if one parabola holds from there to the middle,
    it counts instead, since a kernel lets go of a polynomial where the nodes end.

    Args:
        predict: The posterior mean, from ``t x d`` points to ``t x k`` values.
        measure: A probability measure.
        X: The ``n x d`` nodes.
    """
    total, column = X.new_zeros(()), 0
    for factor in factors_of(measure):
        x, column = X[:, column], column + factor.dim
        for edge in (
            (x.argmin(), x.argmax())
            if factor.dim == 1
            and isinstance(factor, Continuous | Empirical)
            and not factor.categories
            else ()
        ):
            step = (x[edge] - x.mean()) / _STEPS
            if not step:
                continue
            if isinstance(factor, Empirical):
                nodes, weights = factor.points[:, 0], factor.weights
            else:
                nodes, weights = factor.rule(x[edge, None])
            t = (nodes - x[edge]) / step
            t, weights = t[t > 0], weights[t > 0]
            inward = t.new_tensor([0, -1, -2, -_STEPS / 4, -_STEPS / 2, -_STEPS])
            ray = X[edge].repeat(len(inward) + len(t), 1)
            ray[:, column - 1] += step * torch.cat([inward, t])
            inside, outside = predict(ray).tensor_split([len(inward)])
            local = weights @ (_continued(inside[:3], t) - outside).abs()
            whole = _continued(inside[[0, 4, 5]], 2 / _STEPS * torch.cat([inward[3:4], t]))[2]
            holds = (whole[0] - inside[3]).abs() < _HOLDS * (inside[0] - inside[3]).abs()
            change = (weights @ (whole[1:] - outside).abs()).where(holds, local.amin(0))
            total = total + change + _CUT * torch.cat([inside, outside]).abs().amax(0)
    return total


def _continued(values: Tensor, t: Tensor) -> Tensor:
    """``3 x t x k`` Taylor polynomials at ``t``, of the parabola through values at 0, -1 and -2."""
    slope = (3 * values[0] - 4 * values[1] + values[2]) / 2
    bend = values[0] - 2 * values[1] + values[2]
    level = values[0].expand(len(t), -1)
    return torch.stack([level, t.outer(slope), (t**2).outer(bend) / 2]).cumsum(0)
