"""The allowance for tails beyond the data, where a stationary kernel forgets a trend."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pn_torch.measures import Continuous, Measure, Product

# The mass that lies beyond the last panel of the 1-D rule.
_CUT = 1.5e-15


def tail_variance(predict: Callable[[Tensor], Tensor], measure: Measure, X: Tensor) -> Tensor:
    """The squared change of the integral, were the fit continued past the outermost nodes.

    In each tail of an input with a density, the fit goes on from the last node as its Taylor
    polynomial of degree 0, 1 or 2. The one that is closest to the fit counts, so a model
    that follows any such trend is charged nothing.

    Args:
        predict: The posterior mean, from ``t x d`` points to ``t x k`` values.
        measure: A probability measure.
        X: The ``n x d`` nodes.
    """
    total, column = X.new_zeros(()), 0
    for factor in measure.factors if isinstance(measure, Product) else [measure]:
        x, column = X[:, column], column + factor.dim
        for edge in (x.argmin(), x.argmax()) if isinstance(factor, Continuous) else ():
            step = (x[edge] - x.mean()) / 20
            if not step:
                continue
            nodes, weights = factor.rule(x[edge, None])
            t = (nodes - x[edge]) / step
            t, weights = t[t > 0], weights[t > 0]
            ray = X[edge].repeat(3 + len(t), 1)
            ray[:, column - 1] += step * torch.cat([t.new_tensor([0, -1, -2]), t])
            values = predict(ray)
            last, slope = values[0], (3 * values[0] - 4 * values[1] + values[2]) / 2
            bend = values[0] - 2 * values[1] + values[2]
            terms = torch.stack([last - values[3:], t.outer(slope), (t**2).outer(bend) / 2])
            total = total + (weights @ terms.cumsum(0).abs()).amin(0) + _CUT * values.abs().amax(0)
    return total**2
