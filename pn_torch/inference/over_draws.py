"""The average of a posterior mean over draws that stand for a measure, and those draws' error."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.inner_sum import Function
from pn_torch.inference.rules import Rule
from pn_torch.measures import BATCHES, Draws, Empirical, Measure, batch_error, widening_of


class Average(NamedTuple):
    """``k`` estimates, and a ``k x BATCHES`` root of the covariance of their errors."""

    mean: Tensor
    error: Tensor

    def or_better(self, other: Average) -> Average:
        better = other.error.norm(dim=-1) < self.error.norm(dim=-1)
        return Average(
            other.mean.where(better, self.mean), other.error.where(better[:, None], self.error)
        )


def over_draws(
    function: Function, measure: Measure, rule: Callable[[Measure, int], Rule]
) -> Average:
    """That under any measure with draws. The ``rule`` serves if they are only one part of it."""
    if isinstance(measure, Empirical):
        return over_points(function, measure)
    return over_rules(function, measure, rule, None)


def over_points(function: Function, measure: Empirical) -> Average:
    """That of ``function`` at every draw, with any control variates that lower its error."""
    values, batches = function(measure.points), []
    if isinstance(measure, Draws) and measure.degree and measure.sampling_error:
        # A polynomial of a high degree follows a peak or a jump badly, and runs away beside it.
        return reduce(Average.or_better, (Average(*own) for own in measure.averages(values)))
    for index in range(BATCHES):
        batch = measure.batch(index)
        assert isinstance(batch, Empirical)
        own = values if batch.points is measure.points else function(batch.points)
        batches.append(own @ batch.rule_weights)
    return Average(values @ measure.rule_weights, batch_error(torch.stack(batches, -1), -1))


def over_rules(
    function: Function,
    measure: Measure,
    rule: Callable[[Measure, int], Rule],
    control: tuple[Function, Tensor] | None,
) -> Average:
    """That under a measure of which draws are one part, such as a factor.

    Args:
        function: Maps ``t x d`` points to ``k x t`` values.
        measure: The probability measure.
        rule: Gives the points for a batch and its index.
        control: A like function, with its ``k x (1 + BATCHES)`` exact integrals under the measure
            and its batches. Only through those do the draws' control variates count.
    """
    rules = [rule(measure.batch(index), index) for index in range(BATCHES)]

    def sums(own: Function) -> Tensor:
        return torch.stack([own(points) @ weights for points, weights, _ in rules], -1)

    whole, factor = sums(function), widening_of(measure)
    found = Average(whole.mean(-1), factor * batch_error(whole, -1))
    if control is None:
        return found
    rest, exact = whole - sums(control[0]), control[1]
    error = batch_error(exact[:, 1:] + factor * rest, -1)
    return found.or_better(Average(exact[:, 0] + rest.mean(-1), error))
