"""What a quantity is, and how a result estimates it.

The best guess is the quantity of the posterior mean, on many points. Its error has two parts: how
much the quantity changes on draws of the function, at fewer points, and the error of the sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.autograd import refusing
from pn_torch.inference.atoms import Atoms
from pn_torch.inference.result import Result
from pn_torch.measures import Measure
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.joint import most_moments
from pn_torch.quantities.noise import joint_with_noise
from pn_torch.quantities.output import FULL, Effort, Output
from pn_torch.quantities.outputs import Outputs, Pass
from pn_torch.quantities.sample import Sample
from pn_torch.quantities.success import check_options, condition, with_failures
from pn_torch.quantities.transformed import Transform, name_of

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


class Entry(NamedTuple):
    """One number of an estimate: the places of its quantity and its component, and two names."""

    quantity: int
    component: int
    label: str
    output: str


class Quantity:
    """A number, or ``k`` numbers, that describe the distribution of an output f(X).

    A new quantity is a subclass with the method :meth:`of`. It then works in
    :meth:`Result.estimate` and in :func:`~pn_torch.propagate`.

    Args:
        transform: Maps ``n x m`` outputs to ``n`` numbers or flags, such as ``Y.amax(-1)`` for the
            peak of a curve. The quantity is then that of this one number, not of each output.
        with_noise: Whether it is that of a run's own value, if the values are noisy. Otherwise it
            is that of f, the mean value at each point.
        given_success: Whether it is that of the runs that succeed, if some fail.
        failed_as: Or a value, of the output or of the transform, that a run counts as in a region
            where runs fail. ``math.inf`` passes any upper limit, and ``-math.inf`` any lower one.

    Attributes:
        bounds: The least and the largest value that it can have.
        relative: Whether it is positive, and its errors are best thought of as factors.
        radius: How far from the centre it may be decided, in normal scores. A design for it
            starts that wide.
        moments: How many moments the output must have for it to exist, up to 2.
        is_linear: Whether it is a mean, which noise does not change.
        of_inputs: Whether it also turns on which inputs give which values.
        of_runs: Whether it is the chance of failure, which is about no output.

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
    is_linear = of_inputs = of_runs = False
    transform: Transform | None = None
    with_noise: bool = False
    given_success: bool = False
    failed_as: float | None = None

    def __init__(
        self,
        *,
        transform: Transform | None = None,
        with_noise: bool = False,
        given_success: bool = False,
        failed_as: float | None = None,
    ) -> None:
        if transform is not None:
            self.transform = transform
        if with_noise:
            self.with_noise = with_noise
        if given_success or failed_as is not None:
            self.given_success, self.failed_as = given_success, failed_as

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

    def within(self, draws: Tensor, atoms: Atoms) -> Tensor:
        """``... x m`` draws of it, held to what the outputs' limits and steps allow."""
        return draws

    def check(self, inputs: Inputs) -> None:
        """Raise a ``ValueError`` if it has no meaning for these inputs."""

    def plan(self, output: Output) -> Plan:
        """How to estimate it. A subclass may know better points than the shared ones."""
        sample, drawn = output.sample if self.moments else output.central, output.drawn
        if output.on_line:
            if self.moments and output.heaviness > _LIGHT:
                return self._on_panels(output)
            # Gauss rules would not resolve a step in ``of``.
            rule = output.inputs.even(output.effort.size)
            sample = Sample(*rule, output.mean(rule.points))

        def of(values: Tensor, weights: Tensor = drawn.weights) -> Tensor:
            return self._checked(values, weights)

        def on(rows: slice, weights: Tensor) -> Tensor:
            values = sample.values[rows]
            return of(values, output.tilted(values, weights) if self.moments else weights)

        center = on(slice(None), output.weights(sample))
        return Plan(output, center, output.error(sample, on), [drawn], of)

    def _on_panels(self, output: Output) -> Plan:
        """On a line, by Gauss rules. The coarser one errs most at a kink between two nodes."""
        fine, coarse = (self._checked(s.values, s.weights) for s in (output.fresh, output.sample))
        of = partial(self._checked, weights=output.drawn.weights)
        return Plan(output, fine, (fine - coarse).unsqueeze(-1) / 2, [output.drawn], of)

    def _checked(self, values: Tensor, weights: Tensor) -> Tensor:
        """:meth:`of` as ``... x k``, for weights of any sum."""
        found = self.of(values, weights / weights.sum())
        if found.shape[: values.ndim - 1] != values.shape[:-1] or found.ndim > values.ndim:
            raise ValueError(
                f"{type(self).__name__}.of must reduce the last dimension of its values, but "
                f"from shape {tuple(values.shape)} it returned {tuple(found.shape)}."
            )
        return found.reshape(*values.shape[:-1], -1).to(values)

    def together(self, outputs: Outputs) -> Pass | None:
        """How to estimate it for all outputs on the same points, if it can be."""
        if type(self).of is Quantity.of:
            return None
        wide = self.moments > 0
        drawn = outputs.drawn(wide)

        def of(values: Tensor, weights: Tensor = drawn.weights) -> Tensor:
            # ``of`` is asked for one batch dimension, as it is for one output.
            return self._checked(values.flatten(0, -2), weights).unflatten(0, values.shape[:-1])

        return Pass(outputs, partial(outputs.summed, of, wide), drawn, of)

    def target(self, output: Output) -> Target:
        """The quantity to first order in the function. Without a gradient, the mean stands in."""
        plan = self.plan(output)
        with torch.enable_grad():
            values = tuple(sample.values for sample in plan.samples)
            slopes = torch.cat(torch.autograd.functional.jacobian(plan.of, values), -1)
        if not (slopes := slopes.nan_to_num(0, 0, 0)).any():
            return Target(output, output.drawn.points, output.drawn.weights.unsqueeze(0))
        return Target(output, torch.cat([sample.points for sample in plan.samples]), slopes)

    def estimate(self, result: Result, *others: Quantity, progress: bool = True) -> Result:
        """What :meth:`Result.estimate` returns for this quantity, followed by ``others``."""
        return estimate(result, as_quantities([self, *others]), progress=progress)


@dataclass(frozen=True)
class WithOptions(Quantity):
    """A quantity that is a dataclass, with the arguments of :class:`Quantity` as keywords."""

    transform: Transform | None = field(default=None, kw_only=True, repr=False)
    with_noise: bool = field(default=False, kw_only=True, repr=False)
    given_success: bool = field(default=False, kw_only=True, repr=False)
    failed_as: float | None = field(default=None, kw_only=True, repr=False)


def as_quantities(given: Any) -> tuple[Quantity, ...]:
    """One quantity or a list of them, checked."""
    found = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not found or not all(isinstance(quantity, Quantity) for quantity in found):
        raise TypeError(
            "Expected a quantity such as pn.quantities.StdDev(), with its brackets, or a list of "
            f"them, but got {given!r}."
        )
    for transform in (quantity.transform for quantity in found):
        if not (transform is None or callable(transform) and isinstance(transform, Hashable)):
            raise TypeError(
                "transform must be a function of the outputs, such as lambda Y: Y.amax(-1), but "
                f"is {transform!r}."
            )
    for quantity in found:
        check_options(quantity)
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
    if integral.summarize is None or integral.parameters is not None:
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
    progress: bool = True,
) -> Result:
    """The joint result for ``quantities``: their components in order, with the outputs fastest.

    ``diagnostics["entries"]`` has the quantity, the component and the output of each number.
    """
    integral = integral_behind(result)
    inputs = checked_inputs(integral.measure, quantities)
    outputs = list(range(len(integral.mean)) if outputs is None else outputs)
    distribution, counts, moments = with_failures(
        joint_with_noise, integral, quantities, inputs, effort, outputs, progress
    )
    center = refusing(distribution.center, [integral.mean], _NO_GRADIENT)
    names, entries, labels = [output_label(integral, j) for j in outputs], [], []
    for i, (quantity, count) in enumerate(zip(quantities, counts)):
        own = names if quantity.transform is None else [name_of(quantity.transform)]
        shown = len(own) > 1 or integral.outputs or quantity.transform is not None
        own, shown = (["a run"], False) if quantity.of_runs else (own, shown)
        for component, label in enumerate(quantity.labels(inputs, count)):
            label += " with noise" * bool(quantity.with_noise) + condition(quantity)
            entries += [Entry(i, component, label, name) for name in own]
            labels += [f"{label} ({name})" if shown else label for name in own]
    return replace(
        result,
        distribution=replace(distribution, center=center),
        model_variance=distribution.variance(),
        method="draws from the posterior",
        converged=False,
        reason="",
        flags=cautions(result, quantities, moments),
        diagnostics={**result.diagnostics, "entries": entries},
        name=", ".join(quantity.name for quantity in quantities),
        labels=tuple(labels),
        rule=None,
        source=integral,
        summarize=integral.summarize and partial(integral.summarize, asked=quantities),
    )


def cautions(
    result: Result, quantities: Sequence[Quantity], moments: Mapping[Any, int] | None = None
) -> tuple[str, ...]:
    """The result's own, and one for each reason why a quantity has no bounds.

    ``moments`` has the number that each transform seems to have.
    """
    integral, flags = integral_behind(result), list(result.flags)
    outputs = [
        (output_label(integral, j), n) for j, n in enumerate(most_moments(integral).tolist())
    ]
    for transform in dict.fromkeys(quantity.transform for quantity in quantities):
        needed = max(quantity.moments for quantity in quantities if quantity.transform == transform)
        found = outputs if transform is None else [(name_of(transform), (moments or {})[transform])]
        for most in range(-1, needed):
            if names := [name for name, own in found if own == most]:
                flags.append(_UNBOUNDED[most].format(", ".join(names[:8])))
    return tuple(dict.fromkeys(flags))
