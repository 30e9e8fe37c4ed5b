"""The integrals of a fit's errors, as double sums over points."""

from __future__ import annotations

import math
from functools import cached_property

from torch import Tensor

from pn_torch.inference.data import subset
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.quadrature import Quadrature
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.tensors import TINY, sum_of

# The least and the most points on each side. Between them there are four for each node.
_POINTS = 512, 1024

# If fewer than one in so many of them count, they are picked from half as many times more.
_SURPLUS = 16

#: With more nodes, a point's error costs too much to ask for it at every candidate.
SUMMED_NODES = 2048


class ErrorSums:
    """Those for a ``quadrature``. If ``fine``, the points always go where the errors are large.

    Attributes:
        sides: The weights of one exact rule, or of two independent ones, and the fit's mean and
            whole error at their points. A double sum over one set of Sobol points would count its
            own error too.
        errors: The integral of each of the fit's errors, with a ``k x 1`` scale.
        counted: The share of the points that count; infinite if no better ones could be had.
    """

    def __init__(self, quadrature: Quadrature, fine: bool = False) -> None:
        self.quadrature, self.fitted = quadrature, quadrature.fitted
        fitted, size = self.fitted, min(max(_POINTS[0], 4 * self.fitted.size), _POINTS[1])
        # On a line, every gap between the nodes needs points of its own.
        rule = self._rule(max(size, 4 * fitted.size * (fitted.dim == 1)), 1)
        rule = self._thinned(rule, size) if len(rule.points) > 2 * size else rule
        self.sides = [] if fine and rule.sampled else [(rule.weights, fitted.at(rule.points))]
        self.counted = math.inf
        if rule.sampled and (fine or _SURPLUS < size * self._concentration(rule)):
            pools = (self._rule(size * _SURPLUS // 2, seed) for seed in (1, 2))
            rules = (self._thinned(pool, size) for pool in pools)
            self.sides = [(own.weights, fitted.at(own.points)) for own in rules]
        elif rule.sampled:
            other, self.counted = self._rule(size, 2), 1 / (size * self._concentration(rule).item())
            self.sides.append((other.weights, fitted.at(other.points)))
        self.errors = list(map(self._summed, self.sides[0][1].errors, self.sides[-1][1].errors))
        self.sides = [(w, Belief(at.mean, [Error(at.stddev())])) for w, at in self.sides]

    def _rule(self, size: int, seed: int) -> Rule:
        own = self.quadrature
        if own.visited.any():
            return own.rule
        X, focus = self.fitted.data.X, self.fitted.best.focus
        return inner_rule(own.measure, X, size, own.magnitude, seed, focus=focus)

    def _concentration(self, rule: Rule) -> Tensor:
        """One over the number of points that count (Kish's)."""
        return (rule.weights * _shares(self.sides[0][1].stddev(), rule)).square().sum()

    @cached_property
    def _guide(self) -> Fitted:
        """What shows where the errors are large: the fit, or one with a node for each point."""
        fitted = self.fitted
        many = fitted.size > SUMMED_NODES
        return fitted.given(subset(fitted.data, _POINTS[1])) if many else fitted

    def _thinned(self, rule: Rule, size: int) -> Rule:
        return rule.thinned(_shares(self._guide.predict(rule.points).scale.mT, rule), size)

    def _summed(self, a: Error, b: Error) -> Error:
        left, right, unit = self.sides[0][0], self.sides[-1][0], self.quadrature.unit.unsqueeze(-1)
        if a.marginal is None:
            return a._replace(scale=self.mean_of([a.scale, b.scale]).unsqueeze(-1))
        product = (a.scale / unit * left) @ a.marginal.cross(b.marginal)[0]
        size = (product * b.scale / unit * right).sum(-1, keepdim=True).relu().sqrt() * unit
        return a._replace(scale=size.copysign(a.scale.sum(-1, keepdim=True)), marginal=None)

    def mean_of(self, values: list[Tensor]) -> Tensor:
        """The integral of ``... x N`` values on each of the sides."""
        return sum_of(v @ weights for v, (weights, _) in zip(values, self.sides)) / len(self.sides)


def _shares(stddev: Tensor, rule: Rule) -> Tensor:
    """The mean over the outputs of ``k x N`` standard deviations, each over its integral."""
    return (stddev / (stddev @ rule.weights).clamp_min(TINY).unsqueeze(-1)).nan_to_num(0).mean(0)
