"""Lower the error of the inner sum that integrates a posterior without closed forms.

The posterior is cheap beside the user's function, so its sum should never be what limits a result.
A control variate comes first, and then more points.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.rules import Rule
from pn_torch.measures import Gaussian, Measure, Uniform
from pn_torch.measures.scores import factors_of, normal_inputs, tail_mass
from pn_torch.tensors import sum_of

# The panels on which each factor of a product is tabulated, and the Gauss rule on each.
_PANELS, _GAUSS = 128, np.polynomial.legendre.leggauss(4)

# Controls and the usual points are tried while the sum's variance is over this share of the rest.
_NEGLIGIBLE = 0.05

# A finer sum has up to so many times the points that it seems to need.
_AMPLE = 4

# A control's sum may miss its integral by so many standard errors.
_REACH = 4.0

#: Maps ``t x d`` points to ``k x t`` values.
Function = Callable[[Tensor], Tensor]


class Control(NamedTuple):
    """``k`` functions, their integrals, and the standard deviations of those from rounding."""

    function: Function
    integral: Tensor
    rounding: Tensor | float = 0.0


class Sum(NamedTuple):
    """``k`` estimates of integrals, and their variances."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, values: Tensor, rule: Rule, control: Control | None = None) -> Sum:
        """That of ``k x N`` values at the rule's points."""
        if control is None:
            return cls(values @ rule.weights, rule.error(values).square().sum(-1))
        followed = control.function(rule.points)
        own, rest = cls.of(followed, rule), cls.of(values - followed, rule)
        # A control may have mass where the rule has no point, and no batch would show that.
        unseen = ((own.mean - control.integral).square() - _REACH**2 * own.variance).relu()
        return cls(rest.mean + control.integral, rest.variance + control.rounding**2 + unseen)

    def or_better(self, other: Sum) -> Sum:
        better = other.variance < self.variance
        return Sum(other.mean.where(better, self.mean), other.variance.where(better, self.variance))


def sharpened(
    function: Function,
    values: Tensor,
    rule: Rule,
    controls: Iterable[Control],
    finer: Callable[[int], Rule],
    sizes: tuple[int, float],
    rest: Tensor,
) -> Sum:
    """The best estimates of the integrals of ``function``, which has ``values`` on ``rule``.

    Args:
        function: What is integrated.
        values: ``k x N``.
        rule: A sampled rule.
        controls: Tried in turn.
        finer: Gives a rule with so many points.
        sizes: The usual number of points, and the most that are affordable.
        rest: The ``k`` other variances of the result. A larger one of the sum's needs more points.
    """
    best, chosen, controls = Sum.of(values, rule), None, iter(controls)
    while (best.variance > _NEGLIGIBLE * rest).any() and (control := next(controls, None)):
        found = Sum.of(values, rule, control)
        chosen = control if (found.variance / best.variance).median() < 1 else chosen
        best = best.or_better(found)
    for most, share in zip(sizes, (_NEGLIGIBLE, 1.0)):
        # The error falls about as the number of points grows.
        excess = (best.variance / (share * rest)).nan_to_num(0).max().item() ** 0.5
        size = 2 ** math.frexp(min(_AMPLE * excess * len(rule.points), most) / 2)[1]
        if excess > 1 and size > len(rule.points):
            values = function((rule := finer(size)).points)
            best = Sum.of(values, rule).or_better(Sum.of(values, rule, chosen)).or_better(best)
    return best


def product_control(function: Function, measure: Measure, rule: Rule) -> Control | None:
    """The product of functions of one standard coordinate that matches f on the axes.

    That is f(c) prod_i f(c with z_i) / f(c), for the centre c, and f must keep one sign. Each
    factor's logarithm is interpolated linearly, and stays constant beyond the rule's points.
    """
    space, d = measure.standard(), measure.dim
    simple = all(isinstance(factor, Uniform | Gaussian) for factor in factors_of(space))
    normal, (lower, upper) = normal_inputs(measure), space.bounds
    if not simple or len(space.blocks()) < d or not (lower < upper).all():
        return None
    reach = measure.standardize(rule.points).abs().amax(0)
    lower, upper = lower.where(~normal, -reach), upper.where(~normal, reach)
    step, knots = (upper - lower) / _PANELS, torch.arange(_PANELS + 1).to(lower).unsqueeze(-1)
    grid, on_axis = lower + step * knots, torch.eye(d, dtype=torch.bool, device=lower.device)
    Z = grid.unsqueeze(1).where(on_axis, grid[_PANELS // 2]).flatten(0, 1)
    values = function(measure.unstandardize(Z)).unflatten(-1, (-1, d))
    center = values[:, _PANELS // 2, :1]
    logs = (values / center.unsqueeze(-1)).log()

    def log_factors(Z: Tensor) -> Iterable[Tensor]:
        places = ((Z - lower) / step).clamp(0, _PANELS)
        for table, place in zip(logs.unbind(-1), places.mT):
            left = place.long().clamp_max(_PANELS - 1)
            yield table[:, left].lerp(table[:, left + 1], place - left)

    offsets, weights = map(lower.new_tensor, _GAUSS)
    Z = lower + step * (knots[:-1] + (1 + offsets) / 2).reshape(-1, 1)
    beyond = normal * tail_mass(reach)
    masses = weights.repeat(_PANELS).unsqueeze(-1) * (-Z * Z * normal / 2).exp()
    masses = masses / masses.sum(0) * (1 - 2 * beyond)
    means = torch.stack([part.exp() @ own for part, own in zip(log_factors(Z), masses.mT)], -1)
    means = means + beyond * logs[:, [0, -1]].exp().sum(1)
    return Control(
        lambda X: center * sum_of(log_factors(measure.standardize(X))).exp(),
        center[:, 0] * means.prod(-1),
    )
