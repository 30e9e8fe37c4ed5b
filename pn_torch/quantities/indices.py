"""The shares of the variance that inputs, groups of them, and pairs have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.rules import inner_rule
from pn_torch.measures import BATCHES, Product, batch_error
from pn_torch.quantities.base import Plan, WithOptions
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.moments import summed_variances, variance_with
from pn_torch.quantities.output import Output
from pn_torch.quantities.outputs import SCRAMBLES, Outputs, Pass, Summed
from pn_torch.quantities.sample import Sample, frame_of, heaviness_of
from pn_torch.tensors import TINY

# The pairs of points for draws of the function, and the least for its mean.
_DRAWN_PAIRS, _LEAST_PAIRS = 32, 128

# For all outputs in one pass: the points for the indices of their means, and for their draws.
_SWAPPED, _SWAPPED_DRAWS = 2**15, 448

_NAMES = {"first": "First-order index", "second": "Second-order index", "total": "Total index"}


@dataclass(frozen=True)
class SobolIndices(WithOptions):
    """Each input's share of the variance of f(X), or each pair's (Sobol, 2001).

    The first-order index of input i is S_i = Var E[f | X_i] / Var f: the share that knowing it
    would remove. The total index is E Var[f | all others] / Var f: the share that would be left if
    all others were known. The second-order index of a pair is Var E[f | X_i, X_j] / Var f - S_i -
    S_j: what their interaction adds. Inputs that depend on each other count as one.

    Args:
        kind: ``"first"``, ``"total"`` or ``"second"``. Pairs come in the order of
            ``itertools.combinations``.
        groups: Sets of inputs that each count as one, such as ``[["width", "height"], "load"]``,
            by their names or positions. A dict also names the groups. Inputs may be left out.
        transform: As for any :class:`Quantity`.

    Example:
        >>> inputs = {name: pn.Gaussian(0, 1) for name in "abc"}
        >>> result = pn.integrate(lambda a, b, c: a + b * c, inputs, budget=32, keywords=True)
        >>> result.estimate(pn.quantities.SobolIndices("second")).mean.round(decimals=2).tolist()
        [0.0, 0.0, 0.5]
    """

    kind: str = "total"
    groups: Any = None
    #: What to call the groups, if they came in a dict.
    names: tuple[str, ...] | None = field(default=None, kw_only=True, repr=False)
    bounds = (0.0, 1.0)
    of_inputs = True

    def __post_init__(self) -> None:
        if self.kind not in _NAMES:
            raise ValueError(f"kind must be 'first', 'total' or 'second', but is {self.kind!r}.")
        if (groups := self.groups) is None:
            return
        names = self.names
        if isinstance(groups, Mapping):
            names, groups = tuple(map(str, groups)), list(groups.values())
        found = tuple(map(_members, groups)) if _is_list(groups) else ()
        if not (found and all(found)):
            raise ValueError(
                "groups must list some inputs for each group, by their names or positions, such "
                f"as [['a', 'b'], ['c']], but is {self.groups!r}."
            )
        vars(self).update(groups=found, names=names and tuple(names))

    @property
    def name(self) -> str:
        return _NAMES[self.kind]

    def subjects(self, inputs: Inputs) -> list[str]:
        """The input, the group or the pair of each index."""
        sets = self._design(inputs).sets
        own = list(self.names or (" and ".join(inputs.labels[i] for i in s) for s in sets))
        if self.kind != "second":
            return own
        return [f"{a} with {b}" for a, b in combinations(own, 2)]

    def labels(self, inputs: Inputs, count: int) -> list[str]:
        return [f"{self.name} of {label}" for label in self.subjects(inputs)]

    def check(self, inputs: Inputs) -> None:
        if len(inputs.groups) == 1 < inputs.dim:
            raise ValueError(
                "Sobol indices share the variance among independent inputs or groups of them, but "
                f"all {inputs.dim} inputs of this measure depend on each other."
            )
        sets, mirrored = self._design(inputs)
        if mirrored and (len(sets) < 2 or len(set().union(*sets)) < sum(map(len, sets))):
            raise ValueError(
                "Second-order indices need two or more inputs, or groups that share no input."
            )

    def _design(self, inputs: Inputs) -> _Design:
        alone = ((i,) for i in range(len(inputs.groups)))
        sets = alone if self.groups is None else map(inputs.groups_of, self.groups)
        return _Design(tuple(sets), self.kind == "second")

    def plan(self, output: Output) -> Plan:
        design: Any = self._design(output.inputs)
        if (swaps := output.shared.get(design)) is None:
            swaps = output.shared[design] = _Swaps(output, design)
        sample, drawn, masks = output.fresh, output.drawn, swaps.masks(self.kind)
        exact = masks.to(sample.values) @ output.expansion.coefficients.square()
        # Of many pairs, few have any term.
        used = masks.any(-1).nonzero()[:, 0]
        masks = torch.cat([masks[used], swaps.varies.unsqueeze(0)])
        parts, at_drawn = (output.expansion(part.points, masks) for part in (sample, drawn))

        def indices(own: Sample, parts: Tensor, y: Tensor, rows: slice, swapped: Tensor) -> Tensor:
            """From values at a sample, where g has ``parts``, and at ``rows`` of the swaps."""
            weights, y = own.weights / own.weights.sum(), output.scaled(y)
            residual = y - parts[-1]
            residual = residual - (residual @ weights).unsqueeze(-1)
            shares = swaps.shares(self.kind, rows, swapped)
            found = exact + (residual.square() @ weights).unsqueeze(-1) * shares
            found = found.index_add(-1, used, 2 * (weights * residual) @ parts[:-1].mT)
            return found / variance_with(output, own, parts[-1], y).clamp_min(TINY).unsqueeze(-1)

        def on(rows: slice, own: Sample) -> Tensor:
            start, stop, _ = rows.indices(count := len(sample.weights))
            pairs = slice(start * swaps.size // count, stop * swaps.size // count)
            return indices(own, parts[:, rows], own.values, pairs, swaps.values[:, pairs])

        def of(values: Tensor, swapped: Tensor) -> Tensor:
            swapped = swapped.unflatten(-1, (-1, _DRAWN_PAIRS))
            return indices(drawn, at_drawn, values, slice(_DRAWN_PAIRS), swapped)

        center, error = summed_variances(output, sample, on)
        if len(output.inputs.groups) == 1:  # one input has all of the variance
            nothing = 0 * center
            return Plan(output, 1 + nothing, error[:, :0], [drawn], lambda y: nothing * y[..., :1])
        # Where few points hold what the expansion leaves, their batches understate its error.
        left = sample._replace(values=output.scaled(sample.values) - parts[-1])
        share = frame_of(left.values, left.weights)[1] ** 2 * heaviness_of(left) * sample.sampled
        unseen = share * swaps.shares(self.kind, slice(None), swaps.values) / 2
        # Steps too fine for n noisy values pass for noise, and would add to the interactions.
        fine = (output.noise / output.frame[1] ** 2).clamp_max(output.posterior.size**-0.5)
        own = {"first": 0, "second": 1 / len(center), "total": 1}[self.kind]
        error = torch.column_stack([error, unseen, fine * (own - center) / 2])
        if output.at_peak:  # too few of the swaps hit the peak for their batches to show an error
            center, error = center.clamp(0, 1), torch.eye(len(center)).to(center)
        return Plan(output, center, error, [drawn, swaps.drawn], of)

    def together(self, outputs: Outputs) -> Pass | None:
        design, shared = self._design(outputs.inputs), outputs.shared
        if len(outputs.inputs.groups) == 1:
            return None if outputs.count == 1 else _whole_share(outputs, len(design.sets))
        if design not in shared:
            points, weights = design.points(
                outputs.inputs, max(_SWAPPED_DRAWS // design.rows, 16), 1
            )
            shared[design] = Sample(points.flatten(0, 1), weights, True, weights)
        drawn = shared[design]

        def of(values: Tensor) -> Tensor:
            values = values.unflatten(-1, (design.rows, -1))
            parts, variance = design.shares(values, drawn.weights)
            return parts[self.kind] / variance

        def summed() -> Summed:
            if (key := (design, "batches")) not in shared:
                shared[key] = _batches(outputs, design)
            parts, variance = shared[key][0][self.kind], shared[key][1]
            error = batch_error((parts / variance).movedim(0, -1), -1)
            return Summed(parts.sum(0) / variance.sum(0), error)

        return Pass(outputs, summed, drawn, of)


def _is_list(given: Any) -> bool:
    return (
        isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    )


def _members(group: Any) -> tuple[Any, ...]:
    members = group if _is_list(group) else [group]
    return tuple(member.item() if hasattr(member, "item") else member for member in members)


class _Design(NamedTuple):
    """Pairs of points A and B, and A with each set of inputs in turn from B.

    With f at such a swap for set i called A_i, and B_i likewise, the variances of the effects are
    E B (A_i - A), E (A_i - A)^2 / 2 in total, and E (A_i - A) (B_j - B) for a pair. Sources: Jansen
    (1999), Saltelli (2002), and Saltelli et al. (2010).

    Attributes:
        sets: Each one's places among the independent groups of the inputs.
        mirrored: Whether B with each set from A follows, as pairs need.
    """

    sets: tuple[tuple[int, ...], ...]
    mirrored: bool

    @property
    def rows(self) -> int:
        return 2 + len(self.sets) * (1 + self.mirrored)

    def columns(self, inputs: Inputs) -> list[Tensor]:
        return [torch.cat([inputs.groups[i] for i in own]) for own in self.sets]

    def points(self, inputs: Inputs, size: int, scrambles: int) -> tuple[Tensor, Tensor]:
        """``rows x size x d`` points, and ``size`` weights."""
        both = Product(inputs.standard, inputs.standard)
        pairs, weights, _ = inner_rule(both, both.bounds, size, None, 1, scrambles)
        if both.has_draws:  # each batch of pairs shows the error of its own draws
            U = inputs.sobol(size, both.unit_dim, 1).chunk(2, -1)
            pairs, weights = (
                torch.cat(list(map(inputs.from_unit, U)), -1),
                torch.full_like(weights, 1 / size),
            )
        A, B = pairs.chunk(2, -1)
        swapped = [
            kept.index_copy(1, own.to(A.device), other[:, own])
            for kept, other in ((A, B), (B, A))[: 1 + self.mirrored]
            for own in self.columns(inputs)
        ]
        return torch.stack([A, B, *swapped]), weights

    def effects(self, values: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Each kind's ``... x k`` variances, from ``... x rows x N`` values whose mean is 0."""
        a, b, count = values[..., :1, :], values[..., 1:2, :], len(self.sets)
        changes = values[..., 2 : 2 + count, :] - a
        if not self.mirrored:
            return {"first": (b * changes) @ weights, "total": changes.square() @ weights / 2}
        products = (changes * weights) @ (values[..., 2 + count :, :] - b).mT
        i, j = torch.triu_indices(count, count, 1, device=values.device)
        return {"second": (products + products.mT)[..., i, j] / 2}

    def shares(
        self, values: Tensor, weights: Tensor, unit: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The :meth:`effects` of any values and their ``... x 1`` variances, in some ``unit``."""
        weights = weights / weights.sum()
        values = values - (values[..., :2, :] @ weights).mean(-1)[..., None, None]
        values = values / (_unit(values) if unit is None else unit)
        variance = (values[..., :2, :].square() @ weights).mean(-1, keepdim=True)
        return self.effects(values, weights), variance + TINY**0.25


def _unit(values: Tensor) -> Tensor:
    return values.abs().amax((-2, -1), keepdim=True).clamp_min(TINY)


def _whole_share(outputs: Outputs, count: int) -> Pass:
    """One input has all of the variance."""
    drawn = outputs.drawn(False)
    ones = torch.ones_like(drawn.values[:, :1]).repeat(1, count)
    summed = Summed(ones, ones[..., None][..., :0])
    return Pass(outputs, lambda: summed, drawn, lambda y: 0 * ones * y[..., :1])


def _batches(outputs: Outputs, design: _Design) -> tuple[dict[str, Tensor], Tensor]:
    """The shares of all outputs' means, with a first dimension for the batches."""
    size = 2 ** int(math.log2(max(_SWAPPED / design.rows, 1024)))
    points, weights = design.points(outputs.inputs, size, SCRAMBLES)
    found, unit = [], None
    for own, masses in zip(points.tensor_split(BATCHES, 1), weights.tensor_split(BATCHES)):
        values = outputs.mean(own.flatten(0, 1)).unflatten(-1, own.shape[:2])
        unit = _unit(values) if unit is None else unit
        found += [design.shares(y, masses, u) for y, u in zip(values.split(256), unit.split(256))]

    def joined(parts: Iterable[Tensor]) -> Tensor:
        return torch.cat(list(parts)).unflatten(0, (BATCHES, -1))

    effects = {kind: joined(own[kind] for own, _ in found) for kind in found[0][0]}
    return effects, joined(variance for _, variance in found)


class _Swaps:
    """One output on a design, which shares out the variance that its expansion leaves.

    Attributes:
        values: ``rows x size`` values of the posterior mean.
        varies: ``P`` flags for the terms of the expansion that are not constant.
    """

    def __init__(self, output: Output, design: _Design) -> None:
        self.output, self.design, inputs = output, design, output.inputs
        self.size = max(2 ** int(math.log2(output.effort.size / len(design.sets))), _LEAST_PAIRS)
        self._points, self._weights = design.points(inputs, self.size, BATCHES)
        flat = self._points.flatten(0, 1)
        self.values = output.mean(flat).view(-1, self.size)
        self._fitted = output.expansion(flat).view(-1, self.size)
        # For each set and each term of the expansion, how many of the term's inputs it holds.
        terms = output.expansion.inputs()
        self._held = torch.stack(
            [torch.isin(terms, c.to(terms)).sum(-1) for c in design.columns(inputs)]
        )
        self._orders = (terms >= 0).sum(-1)
        self.varies = self._orders > 0

    def masks(self, kind: str) -> Tensor:
        """``k x P`` flags for the terms of the expansion that count towards each index."""
        held = self._held
        if kind != "second":
            return (held > 0) & ((kind == "total") | (held == self._orders))
        a, b = held[torch.triu_indices(len(held), len(held), 1, device=held.device)]
        return (a > 0) & (b > 0) & (a + b == self._orders)

    @cached_property
    def drawn(self) -> Sample:
        """The first pairs and their swaps."""
        values = self.values[:, :_DRAWN_PAIRS].flatten()
        points = self._points[:, :_DRAWN_PAIRS].flatten(0, 1)
        return Sample(points, torch.ones_like(values), False, values)

    def shares(self, kind: str, rows: slice, values: Tensor) -> Tensor:
        """The ``... x k`` indices of what the expansion leaves of ``values`` at ``rows``."""
        weights = self._weights[rows] / self._weights[rows].sum()
        left = self.output.scaled(values) - self._fitted[:, rows]
        left = left - (left @ weights).mean(-1)[..., None, None]
        variance = (left.square() @ weights).mean(-1, keepdim=True) + TINY**0.25
        return self.design.effects(left, weights)[kind] / variance
