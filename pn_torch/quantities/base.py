"""What a quantity is, and how a result estimates it.

The best guess is the quantity of the posterior mean, on many points. Its error has two parts: how
much the quantity changes on draws of the function, at fewer points, and the error of the sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode, refusing
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky
from pn_torch.inference.result import Result
from pn_torch.measures import Measure
from pn_torch.quantities.draws import Sampled, around
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.output import FULL, Effort, Output, Sample
from pn_torch.tensors import EPS

# The draws of the function, and the share of one quantity's points at which they are exact.
_PATHS, _EXACT = 256, 0.6

# Up to this heaviness, points of equal weight reach far enough into a tail.
_LIGHT = 0.1

_UNBOUNDED = {
    -1: "The values do not bound the mean of {}, so they bound no other quantity of it.",
    0: "The values of {} grow too fast to bound more than its quantiles and probabilities.",
    1: "The values of {} grow so fast that its variance may be infinite.",
}
_NO_GRADIENT = "Only the mean of a result has a gradient; quantities such as a quantile have none."


@dataclass(frozen=True, eq=False)
class Plan:
    """A quantity with ``k`` components, for one output.

    Attributes:
        output: The belief that it was made under.
        center: The ``k`` best guesses.
        error: A ``k x r`` root of the variance that their own sums have.
        samples: The points at which to draw the function.
        of: Maps ``... x N`` values at each sample to the ``... x k`` quantity. Only its changes
            count, so it may be off by a constant.
        steep: Whether it rests on rare large errors, so that a draw's exponential counts in full.
    """

    output: Output
    center: Tensor
    error: Tensor
    samples: Sequence[Sample]
    of: Callable[..., Tensor]
    steep: bool = False


class Target(NamedTuple):
    """What new nodes should pin down, for one quantity of one output.

    Attributes:
        output: The belief.
        points: ``N x d`` coordinates.
        weights: ``k x N`` weights, of ``k`` sums of the values whose squared errors are the loss.
            With ``scores``, ``N`` losses for putting a point on the wrong side of a level.
        scores: The points' ``N`` distances from that level, in standard deviations.
    """

    output: Output
    points: Tensor
    weights: Tensor
    scores: Tensor | None = None


class Quantity:
    """A number, or ``k`` numbers, that describe the distribution of an output f(X).

    A new quantity is a subclass with the method :meth:`of`. It then works in
    :meth:`Result.estimate` and in :func:`~pn_torch.propagate`.

    Attributes:
        bounds: The least and the largest value that it can have.
        relative: Whether it is positive, and its errors are best thought of as factors.
        radius: How far from the centre it may be decided, in normal scores. A design for it
            starts that wide.
        moments: How many moments the output must have for it to exist, up to 2.

    Example:
        >>> class MeanAbsolute(pn.quantities.Quantity):
        ...     def of(self, values, weights):
        ...         return values.abs() @ weights
        >>> result = pn.integrate(lambda X: X, pn.Uniform(-1, 1), budget=8)
        >>> round(result.estimate(MeanAbsolute()).mean.item(), 3)
        0.5
    """

    bounds: tuple[float, float] = (-math.inf, math.inf)
    relative: bool = False
    radius: float = 0.0
    moments: int = 2

    @property
    def name(self) -> str:
        """What to call it in print."""
        return type(self).__name__

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        """The ``...`` or ``... x k`` quantity of ``... x N`` values, whose weights sum to 1."""
        raise NotImplementedError(f"{type(self).__name__} must define of(values, weights).")

    def labels(self, inputs: Inputs, count: int) -> list[str]:
        """What to call each of its ``count`` components."""
        return [self.name] if count == 1 else [f"{self.name} {i}" for i in range(count)]

    def check(self, inputs: Inputs) -> None:
        """Raise a ``ValueError`` if it has no meaning for these inputs."""

    def plan(self, output: Output) -> Plan:
        """How to estimate it. A subclass may know better points than the shared ones."""
        sample, drawn = output.sample if self.moments else output.central, output.drawn
        on_line = not sample.sampled and output.inputs.finite is None
        if on_line and not (self.moments and output.heaviness > _LIGHT):
            # Gauss rules would neither resolve a step in ``of`` nor report their error.
            rule = output.inputs.even(output.effort.size)
            sample = Sample(*rule, output.mean(rule.points))

        def of(values: Tensor, weights: Tensor = drawn.weights) -> Tensor:
            found = self.of(values, weights / weights.sum())
            if found.shape[: values.ndim - 1] != values.shape[:-1] or found.ndim > values.ndim:
                raise ValueError(
                    f"{type(self).__name__}.of must reduce the last dimension of its values, but "
                    f"from shape {tuple(values.shape)} it returned {tuple(found.shape)}."
                )
            return found.reshape(*values.shape[:-1], -1).to(values)

        def on(rows: slice, weights: Tensor) -> Tensor:
            values = sample.values[rows]
            return of(values, output.tilted(values, weights) if self.moments else weights)

        center = on(slice(None), output.weights(sample))
        return Plan(output, center, output.error(sample, on), [drawn], of)

    def target(self, output: Output) -> Target:
        """The quantity to first order in the function. Without a gradient, the mean stands in."""
        plan = self.plan(output)
        with torch.enable_grad():
            values = tuple(sample.values for sample in plan.samples)
            slopes = torch.cat(torch.autograd.functional.jacobian(plan.of, values), -1)
        if not (slopes := slopes.nan_to_num(0, 0, 0)).any():
            return Target(output, output.drawn.points, output.drawn.weights.unsqueeze(0))
        return Target(output, torch.cat([sample.points for sample in plan.samples]), slopes)

    def estimate(self, result: Result, *others: Quantity) -> Result:
        """What :meth:`Result.estimate` returns for this quantity, followed by ``others``."""
        return estimate(result, as_quantities([self, *others]))


def as_quantities(given: Any) -> tuple[Quantity, ...]:
    """One quantity or a list of them, checked."""
    found = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not found or not all(isinstance(quantity, Quantity) for quantity in found):
        raise TypeError(
            "Expected a quantity such as pn.quantities.StdDev(), with its brackets, or a list of "
            f"them, but got {given!r}."
        )
    return found


def checked_inputs(measure: Measure, quantities: Sequence[Quantity]) -> Inputs:
    """The measure's inputs, unless one of the quantities has no meaning under it."""
    if not math.isfinite(measure.mass):
        raise ValueError("A measure of infinite mass gives the output no distribution.")
    inputs = Inputs(measure)
    for quantity in quantities:
        quantity.check(inputs)
    return inputs


def integral_behind(result: Result) -> Any:
    """The result for the integral of the same function, which has a posterior and a measure."""
    integral = result.source or result
    if integral.summarize is None:
        raise ValueError(
            f"This result ({integral.method}) has no function of random inputs behind it. "
            "Quantities come from integrate, integrate_data, propagate, a Study, or fidelities."
        )
    return integral


def output_label(integral: Result, index: int) -> str:
    """What to call an output."""
    if integral.outputs:
        return integral.outputs[index]
    return f"output {index}" if len(integral.mean) > 1 else "the output"


def estimate(
    result: Result,
    quantities: Sequence[Quantity],
    effort: Effort = FULL,
    outputs: Sequence[int] | None = None,
) -> Result:
    """The joint result for ``quantities``: their components in order, with the outputs fastest."""
    integral = integral_behind(result)
    outputs = list(range(len(integral.mean)) if outputs is None else outputs)
    distribution, labels = joint(integral, quantities, effort, outputs)
    center = refusing(distribution.center, [integral.mean], _NO_GRADIENT)
    if len(outputs) > 1 or integral.outputs:
        labels = [f"{label} ({output_label(integral, j)})" for label in labels for j in outputs]
    return replace(
        result,
        distribution=replace(distribution, center=center),
        model_variance=distribution.variance(),
        method="draws from the posterior",
        converged=False,
        reason="",
        flags=cautions(result, quantities),
        name=", ".join(quantity.name for quantity in quantities),
        labels=tuple(labels),
        rule=None,
        source=integral,
        summarize=integral.summarize and partial(integral.summarize, asked=quantities),
    )


def _most_moments(integral: Result, output: int) -> int:
    """The highest moment that the values bound, up to 2; -1 if they do not even bound quantiles."""
    found = 2 if integral.moments is None else integral.moments(output)
    if integral.distribution.half_width[output].isfinite():
        return max(found, 1)
    return 0 if found == 0 else -1


def cautions(result: Result, quantities: Sequence[Quantity]) -> tuple[str, ...]:
    """The result's own, and one for each reason why a quantity has no bounds."""
    integral, needed = integral_behind(result), max(quantity.moments for quantity in quantities)
    found = [_most_moments(integral, j) for j in range(len(integral.mean))]
    flags = list(result.flags)
    for most in range(-1, needed):
        if names := [output_label(integral, j) for j, own in enumerate(found) if own == most]:
            flags.append(_UNBOUNDED[most].format(", ".join(names[:8])))
    return tuple(dict.fromkeys(flags))


@any_grad_mode
@torch.no_grad()
def joint(
    integral: Any, quantities: Sequence[Quantity], effort: Effort, outputs: Sequence[int]
) -> tuple[Sampled, list[str]]:
    """The distribution of the quantities of ``outputs``, and the labels of one output's."""
    inputs = checked_inputs(integral.measure, quantities)
    most, found = [_most_moments(integral, j) for j in outputs], []
    for j, own, ranks in zip(outputs, most, _ranks(integral, inputs)[list(outputs)]):
        output = Output(integral.posterior, integral.X, inputs, j, effort)
        found.append(_draws(quantities, output, own, ranks))
    counts = [part.shape[-1] for part in found[0]]
    draws = torch.stack([torch.cat(parts, -1) for parts in found], -1).flatten(-2)
    columns = [(q, own) for q, n in zip(quantities, counts) for _ in range(n) for own in most]
    bounds = draws.new_tensor([q.bounds for q, _ in columns]).mT
    valid = draws.new_tensor([q.moments <= own for q, own in columns]).bool()
    valid &= draws.isfinite().all(0)
    labels = [label for q, count in zip(quantities, counts) for label in q.labels(inputs, count)]
    return Sampled.of(draws.clamp(*bounds), bounds, valid), labels


def _ranks(integral: Any, inputs: Inputs) -> Tensor:
    """``m x S`` ranks of joint draws of the outputs' means (Iman and Conover, 1982)."""
    belief, m = integral.posterior.integral(inputs.measure), len(integral.mean)
    normal = integral.mean.new_tensor(np.random.default_rng(0).standard_normal((m, _PATHS)))
    if belief is not None:
        normal = cholesky(belief.correlation(), tries=MAX_TRIES) @ normal
    return normal.argsort().argsort()


def _draws(
    quantities: Sequence[Quantity], output: Output, moments: int, ranks: Tensor
) -> list[Tensor]:
    """``S x k`` joint draws of each quantity. All are equal if it needs more ``moments``.

    They are put in the order that gives their means these ``ranks``, which couples the outputs.
    """
    plans, random = [q.plan(output) for q in quantities], np.random.default_rng(output.index)
    paths: dict[tuple[bool, int], Tensor] = {}
    for belief, steep in dict.fromkeys((p.output, p.steep) for p in plans) if moments >= 0 else ():
        own = [plan for plan in plans if plan.output is belief and plan.steep == steep]
        samples = {(steep, id(s)): s for plan in own for s in plan.samples}
        X = output.inputs.points(torch.cat([sample.points for sample in samples.values()]))
        exact = int(_EXACT * output.effort.drawn)
        values = belief.posterior.paths(X, _PATHS, output.index, exact, steep)[..., 0]
        parts, first = (
            values.split([len(s.points) for s in samples.values()], -1),
            own[0].samples[0],
        )
        order = (parts[0] @ first.weights).argsort()[ranks]
        paths.update(zip(samples, (part[order] for part in parts)))
    draws = []
    for quantity, plan in zip(quantities, plans):
        deviations = plan.center.new_zeros(_PATHS, len(plan.center))
        if quantity.moments <= moments:
            deviations = _changes(plan, [paths[plan.steep, id(sample)] for sample in plan.samples])
            deviations = _with_error(plan, deviations, random)
        draws.append(around(plan.center, deviations, quantity.relative))
    return draws


def _changes(plan: Plan, paths: list[Tensor]) -> Tensor:
    """``S x k`` changes of the quantity on draws of the function."""
    output, means = plan.output, [sample.values for sample in plan.samples]
    if not plan.steep:
        paths = [output.summed(y) if s is output.drawn else y for s, y in zip(plan.samples, paths)]
    return plan.of(*paths) - plan.of(*means)


def _with_error(plan: Plan, deviations: Tensor, random: np.random.Generator) -> Tensor:
    """``S x k`` deviations, with the error of the plan's own sums and of rounding."""
    error = torch.cat([plan.error, 16 * EPS * plan.center.unsqueeze(-1)], -1)
    normal = error.new_tensor(random.standard_normal((len(deviations), error.shape[-1])))
    return deviations + normal @ error.mT
