"""The mean, the standard deviation, and each input's share of the variance."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.inference.result import Result
from pn_torch.inference.rules import inner_rule
from pn_torch.measures import BATCHES, Product
from pn_torch.quantities.base import Plan, Quantity, Target, integral_behind
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.output import Output, Sample
from pn_torch.tensors import TINY

# The pairs of points for draws of the function, and the least for its mean.
_DRAWN_PAIRS, _LEAST_PAIRS = 32, 128

# The relative error that the solver's jitter leaves in a variance.
_JITTER = 3e-7

# The batches share one expansion, so on known functions their errors were too small by this much.
_SHARED = 1.5


@dataclass(frozen=True)
class Mean(Quantity):
    """E f(X). It is the result's own integral over the measure's mass, with its closed forms."""

    name = "Mean"
    moments = 1

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        return values @ weights

    def target(self, output: Output) -> Target:
        return Target(output, output.drawn.points, output.drawn.weights.unsqueeze(0))

    def estimate(self, result: Result, *others: Quantity) -> Result:
        if others:
            return super().estimate(result, *others)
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
    polynomials grow too, so the expansion's correction may then be its error.
    """
    sample, whole = output.sample._replace(weights=output.weights(output.sample)), slice(None)
    values = sample.values + output.frame[1] * output.expansion.optimism * sample.sampled

    def validated(rows: slice, weights: Tensor) -> Tensor:
        return on(rows, sample._replace(weights=weights, values=values[rows]))

    center, scaled = on(whole, sample), output.scaled(sample.values)
    correction = _variance(output, sample, _fitted(output, sample.points), scaled) - 1
    unseen = correction.abs() * output.heaviness * sample.sampled + _JITTER
    others = torch.stack([(validated(whole, sample.weights) - center) / 2, unseen * center / 2], -1)
    return center, torch.cat(
        [(_SHARED if sample.sampled else 1) * output.error(sample, validated), others], -1
    )


def _fitted(output: Output, Z: Tensor) -> Tensor:
    return output.expansion(Z) - output.expansion.coefficients[0]


@dataclass(frozen=True)
class StdDev(Quantity):
    """The standard deviation of f(X): the output's own spread, which no further run shrinks."""

    name = "Standard deviation"
    bounds = (0.0, math.inf)
    relative = True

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
    """

    kind: str = "total"
    bounds = (0.0, 1.0)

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
        return Plan(output, center, error, [drawn, swaps.drawn], of)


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
        both = Product(inputs.standard, inputs.standard)
        pairs, self._weights, _ = inner_rule(both, output.nodes, self.size, None, 1, BATCHES)
        if both.has_draws:  # each batch of pairs shows the error of its own draws
            U = inputs.sobol(self.size, both.unit_dim, 1).chunk(2, -1)
            pairs = torch.cat(list(map(inputs.from_unit, U)), -1)
            self._weights = torch.full_like(self._weights, 1 / self.size)
        A, B = pairs.chunk(2, -1)
        swapped = [A.index_copy(1, group.to(A.device), B[:, group]) for group in inputs.groups]
        self._points = torch.stack([A, B, *swapped])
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
