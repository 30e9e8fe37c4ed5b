"""The mean, the standard deviation, and each input's share of the variance."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.inference.result import Result
from pn_torch.inference.rules import inner_rule
from pn_torch.measures import BATCHES, Product, batch_error
from pn_torch.quantities.base import Plan, Quantity, Target, integral_behind
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.levels import Probability
from pn_torch.quantities.output import Output, Sample
from pn_torch.quantities.outputs import SCRAMBLES, Outputs, Pass, Summed
from pn_torch.quantities.transformed import Transform
from pn_torch.tensors import TINY

# The pairs of points for draws of the function, and the least for its mean.
_DRAWN_PAIRS, _LEAST_PAIRS = 32, 128

# The relative error that the solver's jitter leaves in a variance.
_JITTER = 3e-7

# The batches share one expansion, so on known functions their errors were too small by this much.
_SHARED = 1.5

# For all outputs in one pass: the points for the indices of their means, and for their draws.
_SWAPPED, _SWAPPED_DRAWS = 2**15, 448

_CHANCE = Probability(above=0.5)

# A plain sum misses by up to so many of its standard errors.
_REACH = 3.0


@dataclass(frozen=True)
class Mean(Quantity):
    """E f(X). It is the result's own integral over the measure's mass, with its closed forms."""

    transform: Transform | None = field(default=None, kw_only=True, repr=False)
    given_success: bool = field(default=False, kw_only=True, repr=False)
    failed_as: float | None = field(default=None, kw_only=True, repr=False)
    name = "Mean"
    moments = 1

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        return values @ weights

    def _of_flags(self, output: Output) -> bool:
        """Whether it is the chance of an event, which may be too rare for the usual points."""
        if self.transform is None:
            return False
        values = torch.cat([output.posterior.values, output.sample.values])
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
            distribution=replace(own, center=own.center / mass, unit=own.unit / mass),
            model_variance=integral.model_variance / mass**2,
            flags=result.flags,
            name=self.name,
            rule=integral.rule if mass == 1 else None,
            source=integral,
        )


def _variance(output: Output, sample: Sample, fitted: Tensor, values: Tensor) -> Tensor:
    """Var h = Var g + 2 E[g (h - g)] + Var(h - g), for the expansion g less its constant.

    ``fitted`` is that g at the sample's points, and ``values`` are ``... x N`` scaled values of h.
    """
    weights = sample.weights / sample.weights.sum()
    residual = values - fitted
    residual = residual - (residual @ weights).unsqueeze(-1)
    own = output.expansion.coefficients[1:].square().sum()
    return own + (residual * (2 * fitted + residual)) @ weights


def _summed(output: Output, on: Callable[[slice, Sample], Tensor]) -> tuple[Tensor, Tensor]:
    """``k`` ratios or roots of variances, from ``on`` some rows of the sample, and their error.

    The expansion was fitted to this sample, so the batches get values that it misses as it would
    new ones. And a rule that follows a heavy tail leaves the other side unwatched, where
    polynomials grow too, so the expansion's correction may then be its error. So may any part of
    that correction which the plain sum's own error cannot explain.
    """
    sample, whole = output.sample._replace(weights=output.weights(output.sample)), slice(None)
    values = sample.values + output.frame[1] * output.expansion.optimism * sample.sampled

    def validated(rows: slice, weights: Tensor) -> Tensor:
        return on(rows, sample._replace(weights=weights, values=values[rows]))

    center, scaled = on(whole, sample), output.scaled(sample.values)
    correction = _variance(output, sample, _fitted(output, sample.points), scaled) - 1
    plain = output.error(sample, lambda rows, weights: scaled[rows].square() @ weights).norm()
    unseen = (correction.abs() * output.heaviness).maximum(correction.abs() - _REACH * plain)
    unseen = unseen * sample.sampled + _JITTER
    others = torch.stack([(validated(whole, sample.weights) - center) / 2, unseen * center / 2], -1)
    return center, torch.cat(
        [(_SHARED if sample.sampled else 1) * output.error(sample, validated), others], -1
    )


def _fitted(output: Output, Z: Tensor) -> Tensor:
    return output.expansion(Z) - output.expansion.coefficients[0]


@dataclass(frozen=True)
class StdDev(Quantity):
    """The standard deviation of f(X): the output's own spread, which no further run shrinks."""

    transform: Transform | None = field(default=None, kw_only=True, repr=False)
    given_success: bool = field(default=False, kw_only=True, repr=False)
    failed_as: float | None = field(default=None, kw_only=True, repr=False)
    name = "Standard deviation"
    bounds = (0.0, math.inf)
    relative = True

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        deviations = values - (values @ weights).unsqueeze(-1)
        unit = deviations.abs().amax(-1).clamp_min(TINY)
        return unit * ((deviations / unit.unsqueeze(-1)).square() @ weights).relu().sqrt()

    def plan(self, output: Output) -> Plan:
        sample, drawn = output.sample, output.drawn
        fitted, at_drawn = (_fitted(output, part.points) for part in (sample, drawn))

        def stddev(part: Sample, fitted: Tensor, values: Tensor) -> Tensor:
            variance = _variance(output, part, fitted, output.scaled(values))
            return output.frame[1] * variance.clamp_min(0).sqrt().unsqueeze(-1)

        center, error = _summed(output, lambda rows, own: stddev(own, fitted[rows], own.values))
        return Plan(output, center, error, [drawn], lambda y: stddev(drawn, at_drawn, y))


@dataclass(frozen=True)
class SobolIndices(Quantity):
    """Each input's share of the variance of f(X) (Sobol, 2001).

    The first-order index of input i is Var E[f | X_i] / Var f: the share that knowing it would
    remove. The total index is E Var[f | all others] / Var f: the share that would be left if all
    others were known. Inputs that depend on each other count as one group.

    Args:
        kind: ``"first"`` or ``"total"``.
        transform: As for any :class:`Quantity`.
    """

    kind: str = "total"
    transform: Transform | None = field(default=None, kw_only=True, repr=False)
    given_success: bool = field(default=False, kw_only=True, repr=False)
    failed_as: float | None = field(default=None, kw_only=True, repr=False)
    bounds = (0.0, 1.0)
    of_inputs = True

    def __post_init__(self) -> None:
        if self.kind not in ("first", "total"):
            raise ValueError(f"kind must be 'first' or 'total', but is {self.kind!r}.")

    @property
    def name(self) -> str:
        return "Total index" if self.kind == "total" else "First-order index"

    def labels(self, inputs: Inputs, count: int) -> list[str]:
        return [f"{self.name} of {label}" for label in inputs.labels]

    def check(self, inputs: Inputs) -> None:
        if len(inputs.groups) == 1 < inputs.dim:
            raise ValueError(
                "Sobol indices share the variance among independent inputs or groups of them, but "
                f"all {inputs.dim} inputs of this measure depend on each other."
            )

    def plan(self, output: Output) -> Plan:
        if (swaps := output.shared.get(_Swaps)) is None:
            swaps = output.shared[_Swaps] = _Swaps(output)
        total, sample, drawn = self.kind == "total", output.sample, output.drawn
        masks = swaps.masks(total)
        exact = masks.to(sample.values) @ output.expansion.coefficients.square()
        masks = torch.cat([masks, swaps.varies.unsqueeze(0)])
        parts, at_drawn = (output.expansion(part.points, masks) for part in (sample, drawn))

        def indices(own: Sample, parts: Tensor, y: Tensor, rows: slice, swapped: Tensor) -> Tensor:
            """From values at a sample, where g has ``parts``, and at ``rows`` of the swaps."""
            weights, y = own.weights / own.weights.sum(), output.scaled(y)
            residual = y - parts[-1]
            residual = residual - (residual @ weights).unsqueeze(-1)
            left = (residual.square() @ weights).unsqueeze(-1) * swaps.shares(total, rows, swapped)
            found = exact + 2 * (weights * residual) @ parts[:-1].mT + left
            return found / _variance(output, own, parts[-1], y).clamp_min(TINY).unsqueeze(-1)

        def on(rows: slice, own: Sample) -> Tensor:
            start, stop, _ = rows.indices(count := len(sample.weights))
            pairs = slice(start * swaps.size // count, stop * swaps.size // count)
            return indices(own, parts[:, rows], own.values, pairs, swaps.values[:, pairs])

        def of(values: Tensor, swapped: Tensor) -> Tensor:
            swapped = swapped.unflatten(-1, (-1, _DRAWN_PAIRS))
            return indices(drawn, at_drawn, values, slice(_DRAWN_PAIRS), swapped)

        center, error = _summed(output, on)
        if len(center) == 1:  # one input has all of the variance
            return Plan(output, 1 + 0 * center, error[:, :0], [drawn], lambda y: 0 * y[..., :1])
        if output.at_peak:  # too few of the swaps hit the peak for their batches to show an error
            center, error = center.clamp(0, 1), torch.eye(len(center)).to(center)
        return Plan(output, center, error, [drawn, swaps.drawn], of)

    def together(self, outputs: Outputs) -> Pass | None:
        if (count := len(outputs.inputs.groups)) == 1:
            return None if outputs.count == 1 else _whole_share(outputs)
        if _Swaps not in outputs.shared:
            points, weights = _swapped(outputs.inputs, max(_SWAPPED_DRAWS // (count + 2), 16), 1)
            outputs.shared[_Swaps] = Sample(points.flatten(0, 1), weights, True, weights)
        drawn, own = outputs.shared[_Swaps], int(self.kind == "total")

        def of(values: Tensor) -> Tensor:
            parts, variance = _shares(values.unflatten(-1, (count + 2, -1)), drawn.weights)
            return parts[own] / variance

        def summed() -> Summed:
            if SobolIndices not in outputs.shared:
                outputs.shared[SobolIndices] = _batches(outputs)
            parts, variance = outputs.shared[SobolIndices]
            error = batch_error((parts[:, own] / variance).movedim(0, -1), -1)
            return Summed(parts[:, own].sum(0) / variance.sum(0), error)

        return Pass(outputs, summed, drawn, of)


def _whole_share(outputs: Outputs) -> Pass:
    """One input has all of the variance."""
    drawn = outputs.drawn(False)
    ones = torch.ones_like(drawn.values[:, :1])
    return Pass(
        outputs, lambda: Summed(ones, ones[..., None][..., :0]), drawn, lambda y: 0 * y[..., :1]
    )


def _swapped(inputs: Inputs, size: int, scrambles: int) -> tuple[Tensor, Tensor]:
    """``(2 + groups) x size x d`` points, as :class:`_Swaps` has them, and ``size`` weights."""
    both = Product(inputs.standard, inputs.standard)
    pairs, weights, _ = inner_rule(both, both.bounds, size, None, 1, scrambles)
    if both.has_draws:  # each batch of pairs shows the error of its own draws
        U = inputs.sobol(size, both.unit_dim, 1).chunk(2, -1)
        pairs, weights = (
            torch.cat(list(map(inputs.from_unit, U)), -1),
            torch.full_like(weights, 1 / size),
        )
    A, B = pairs.chunk(2, -1)
    swapped = [A.index_copy(1, group.to(A.device), B[:, group]) for group in inputs.groups]
    return torch.stack([A, B, *swapped]), weights


def _shares(values: Tensor, weights: Tensor, unit: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From ``... x (2 + groups) x N`` values at swapped points, in a ``unit`` of their own.

    Returns:
        The ``2 x ... x groups`` variances of the first-order and the total effects, and the
        ``... x 1`` variances of the values.
    """
    weights = weights / weights.sum()
    values = values - (values[..., :2, :] @ weights).mean(-1)[..., None, None]
    values = values / (
        values.abs().amax((-2, -1), keepdim=True).clamp_min(TINY) if unit is None else unit
    )
    changes = values[..., 2:, :] - values[..., :1, :]
    parts = torch.stack([(values[..., 1:2, :] * changes) @ weights, changes.square() @ weights / 2])
    return parts, (values[..., :2, :].square() @ weights).mean(-1, keepdim=True) + TINY**0.25


def _batches(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """:func:`_shares` of all outputs' means, with a first dimension for the batches."""
    size = 2 ** int(math.log2(max(_SWAPPED / (len(outputs.inputs.groups) + 2), 1024)))
    points, weights = _swapped(outputs.inputs, size, SCRAMBLES)
    found, unit = [], None
    for own, masses in zip(points.tensor_split(BATCHES, 1), weights.tensor_split(BATCHES)):
        values = outputs.mean(own.flatten(0, 1)).unflatten(-1, own.shape[:2])
        unit = values.abs().amax((-2, -1), keepdim=True).clamp_min(TINY) if unit is None else unit
        parts = [_shares(y, masses, u) for y, u in zip(values.split(256), unit.split(256))]
        found.append([torch.cat(each, -2) for each in zip(*parts)])
    return torch.stack([parts for parts, _ in found]), torch.stack([own for _, own in found])


class _Swaps:
    """Pairs of points A and B, and A with each group of inputs in turn from B.

    They share out the variance that the expansion leaves, by the estimators of Jansen (1999) and
    of Saltelli et al. (2010).

    Attributes:
        values: ``(2 + groups) x size`` values of the posterior mean: at A, at B, then the swaps.
    """

    def __init__(self, output: Output) -> None:
        self.output, inputs = output, output.inputs
        self.size = max(2 ** int(math.log2(output.effort.size / len(inputs.groups))), _LEAST_PAIRS)
        self._points, self._weights = _swapped(inputs, self.size, BATCHES)
        flat = self._points.flatten(0, 1)
        self.values = output.mean(flat).view(-1, self.size)
        self._fitted = output.expansion(flat).view(-1, self.size)
        # For each term of the expansion and each group, how many of the term's inputs it holds.
        terms = output.expansion.inputs()
        self._held = torch.stack([torch.isin(terms, g.to(terms)).sum(-1) for g in inputs.groups])
        self.varies = self._held.any(0)

    def masks(self, total: bool) -> Tensor:
        """``groups x P`` flags for the terms of the expansion that count towards each index."""
        return (self._held > 0) & (total | (self._held == self._held.sum(0)))

    @cached_property
    def drawn(self) -> Sample:
        """The first pairs and their swaps."""
        values = self.values[:, :_DRAWN_PAIRS].flatten()
        points = self._points[:, :_DRAWN_PAIRS].flatten(0, 1)
        return Sample(points, torch.ones_like(values), False, values)

    def shares(self, total: bool, rows: slice, values: Tensor) -> Tensor:
        """The ``... x groups`` indices of what the expansion leaves of ``values`` at ``rows``."""
        weights = self._weights[rows] / self._weights[rows].sum()
        left = self.output.scaled(values) - self._fitted[:, rows]
        left = left - (left @ weights).mean(-1)[..., None, None]
        a, b, swapped = left[..., :1, :], left[..., 1:2, :], left[..., 2:, :]
        parts = (swapped - a).square() / 2 if total else b * (swapped - a)
        return parts @ weights / ((left.square() @ weights).mean(-1, keepdim=True) + TINY**0.25)
