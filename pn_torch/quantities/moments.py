"""The mean and the standard deviation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pn_torch.inference.atoms import Atoms
from pn_torch.inference.result import Result
from pn_torch.quantities.base import Plan, Quantity, Target, WithOptions, integral_behind
from pn_torch.quantities.output import Output
from pn_torch.quantities.outputs import Outputs, Pass, Summed
from pn_torch.quantities.probability import Probability
from pn_torch.quantities.sample import Sample
from pn_torch.tensors import TINY

# The relative error that the solver's jitter leaves in a variance.
_JITTER = 3e-7

# The batches share one expansion, so on known functions their errors were too small by this much.
_SHARED = 1.5

_CHANCE = Probability(above=0.5)

# A plain sum misses by up to so many of its standard errors.
_REACH = 3.0


@dataclass(frozen=True)
class Mean(WithOptions):
    """E f(X). It is the result's own integral over the measure's mass, with its closed forms."""

    name = "Mean"
    is_linear = True
    moments = 1

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        return values @ weights

    def within(self, draws: Tensor, atoms: Atoms) -> Tensor:
        return atoms.clip(draws)

    def _of_flags(self, output: Output) -> bool:
        """Whether it is the chance of an event, which may be too rare for the usual points."""
        if self.transform is None:
            return False
        seen = output.posterior.values if output.Y is None else output.Y
        values = torch.cat([seen, output.sample.values])
        return bool(((values == 0) | (values == 1)).all())

    def plan(self, output: Output) -> Plan:
        return _CHANCE.plan(output) if self._of_flags(output) else super().plan(output)

    def together(self, outputs: Outputs) -> Pass | None:
        found, belief = (
            super().together(outputs),
            outputs.posterior.integral(outputs.inputs.measure),
        )
        if found is None or belief is None:
            return found
        stddev = belief.stddev().nan_to_num(0, 0)
        return found._replace(
            summed=lambda: Summed(belief.mean, stddev.unsqueeze(-1)[..., :0], None, stddev)
        )

    def target(self, output: Output) -> Target:
        if self._of_flags(output):
            return _CHANCE.target(output)
        return Target(output, output.drawn.points, output.drawn.weights.unsqueeze(0))

    def estimate(self, result: Result, *others: Quantity, progress: bool = True) -> Result:
        if others or self != type(self)():
            return super().estimate(result, *others, progress=progress)
        integral = integral_behind(result)
        own, mass = integral.distribution, float(integral.measure.mass)
        return replace(
            integral,
            distribution=own.times(1 / mass),
            model_variance=integral.model_variance / mass**2,
            flags=result.flags,
            name=self.name,
            rule=integral.rule if mass == 1 else None,
            source=integral,
        )


def variance_with(output: Output, sample: Sample, fitted: Tensor, values: Tensor) -> Tensor:
    """Var h = Var g + 2 E[g (h - g)] + Var(h - g), for the expansion g less its constant.

    ``fitted`` is that g at the sample's points, and ``values`` are ``... x N`` scaled values of h.
    """
    weights = sample.weights / sample.weights.sum()
    residual = values - fitted
    residual = residual - (residual @ weights).unsqueeze(-1)
    own = output.expansion.coefficients[1:].square().sum()
    return own + (residual * (2 * fitted + residual)) @ weights


def summed_variances(
    output: Output, sample: Sample, on: Callable[[slice, Sample], Tensor]
) -> tuple[Tensor, Tensor]:
    """``k`` ratios or roots of variances, from ``on`` some rows of a sample, and their error.

    A polynomial may grow where the rule has no points, as on the light side of a heavy tail, so the
    expansion's correction may be its error. So may any part of that correction which the plain
    sum's own error cannot explain.
    """
    sample = sample._replace(weights=output.weights(sample))
    center, scaled = on(slice(None), sample), output.scaled(sample.values)
    batches = output.error(
        sample, lambda rows, own: on(rows, sample._replace(weights=own, values=sample.values[rows]))
    )
    correction = variance_with(output, sample, _fitted(output, sample.points), scaled) - 1
    plain = output.error(sample, lambda rows, weights: scaled[rows].square() @ weights).norm()
    unseen = (correction.abs() * output.heaviness).maximum(correction.abs() - _REACH * plain)
    unseen = (unseen * sample.sampled + _JITTER) * center / 2
    return center, torch.column_stack([(_SHARED if sample.sampled else 1) * batches, unseen])


def _fitted(output: Output, Z: Tensor) -> Tensor:
    return output.expansion(Z) - output.expansion.coefficients[0]


@dataclass(frozen=True)
class StdDev(WithOptions):
    """The standard deviation of f(X): the output's own spread, which no further run shrinks."""

    name = "Standard deviation"
    bounds = (0.0, math.inf)
    relative = True

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        deviations = values - (values @ weights).unsqueeze(-1)
        unit = deviations.abs().amax(-1).clamp_min(TINY)
        return unit * ((deviations / unit.unsqueeze(-1)).square() @ weights).relu().sqrt()

    def plan(self, output: Output) -> Plan:
        if output.on_line:
            plan = self._on_panels(output)
            return replace(plan, error=plan.error.hypot(_JITTER * plan.center / 2))
        plan, sample, drawn = self._expanded(output), output.sample, output.drawn
        error = output.error(sample, lambda rows, own: self._checked(sample.values[rows], own))
        if not sample.sampled or plan.error.norm() < error.norm():
            return plan
        center = self._checked(sample.values, sample.weights)
        return Plan(output, center, error, [drawn], partial(self._checked, weights=drawn.weights))

    def _expanded(self, output: Output) -> Plan:
        """With the expansion as a control variate, which only pays where it leaves little."""
        sample, drawn = output.sample, output.drawn
        fitted, at_drawn = (_fitted(output, part.points) for part in (sample, drawn))

        def stddev(part: Sample, fitted: Tensor, values: Tensor) -> Tensor:
            variance = variance_with(output, part, fitted, output.scaled(values))
            return output.frame[1] * variance.clamp_min(0).sqrt().unsqueeze(-1)

        center, error = summed_variances(
            output, sample, lambda rows, own: stddev(own, fitted[rows], own.values)
        )
        # On the points that chose its terms, no batch shows the bias that what it leaves can cause.
        left = output.expansion.residual.square() @ sample.weights * sample.sampled
        error = torch.column_stack([error, 2 * left * center])
        return Plan(output, center, error, [drawn], lambda y: stddev(drawn, at_drawn, y))
