"""A measure as independent groups of inputs, and weighted points that stand for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.rules import Focus, Rule, inner_rule
from pn_torch.measures import BATCHES, Draws, Empirical, Measure
from pn_torch.measures.base import unit_points
from pn_torch.measures.composite import product
from pn_torch.tensors import map_tensors

# Differs from any seed that a user would choose for the nodes.
_SEED = 2**42

# A finite measure with up to this many points is summed over whole.
_WHOLE = 2**17


class Inputs:
    """A probability measure in coordinates where each independent group has its own columns.

    Attributes:
        measure: The probability measure.
        standard: The measure in those coordinates, which are each group's standard ones.
        groups: Each group's columns there.
        labels: What to call each group.
        finite: The measure's own points, if they are few enough to sum over.
    """

    def __init__(self, measure: Measure) -> None:
        self.measure = measure = map_tensors(measure, Tensor.detach).normalized()
        self._blocks = measure.blocks()
        self._parts = [measure.marginal(block).named(None) for block in self._blocks]
        self._order = np.argsort(np.concatenate(self._blocks)).tolist()
        self.standard = product([part.standard() for part in self._parts])
        self.groups = torch.arange(measure.dim).split([len(block) for block in self._blocks])
        self.labels = [" and ".join(map(measure.label, block)) for block in self._blocks]
        self.dim, self.finite = measure.dim, None
        if isinstance(own := self.standard, Empirical) and len(own.points) <= _WHOLE:
            self.finite = Rule(own.points, own.weights, own.sampling_error)
        if isinstance(own, Draws):
            self.finite = Rule(own.points, own.weights, False)

    def groups_of(self, members: Sequence[str | int]) -> tuple[int, ...]:
        """The groups that hold some inputs, by their names or positions. A vector has one name."""
        names, columns = self.measure.names or (), set[int]()
        for member in members:
            found = [i for i, name in enumerate(names) if member in (name, name.partition("[")[0])]
            if type(member) is int and -self.dim <= member < self.dim:
                found = [member % self.dim]
            if not found:
                raise ValueError(
                    f"A group has {member!r}, which is no input. They are "
                    f"{f'{list(names)}, or ' * bool(names)}0 to {self.dim - 1}."
                )
            columns.update(found)
        groups = tuple(i for i, block in enumerate(self._blocks) if columns & set(block))
        for i in groups:
            if not columns >= set(self._blocks[i]):
                raise ValueError(
                    f"{self.labels[i]} depend on each other, so a group must have all of them or "
                    f"none, unlike {list(members)}."
                )
        return groups

    def coordinates(self, X: Tensor) -> Tensor:
        """From the user's ``n x d`` points."""
        return torch.cat([p.standardize(X[:, b]) for p, b in zip(self._parts, self._blocks)], -1)

    def points(self, Z: Tensor) -> Tensor:
        """The user's points, from ``n x d`` coordinates."""
        parts = [part.unstandardize(Z[:, group]) for part, group in zip(self._parts, self.groups)]
        return torch.cat(parts, -1)[:, self._order]

    def sobol(self, size: int, dim: int, seed: int) -> Tensor:
        """``size x dim`` points of the unit cube."""
        return unit_points(size, dim, _SEED + seed, "sobol").to(self.standard.device)

    def from_unit(self, U: Tensor) -> Tensor:
        """Coordinates from uniform points. Each batch gets its own share of any given draws."""
        if not self.standard.has_draws:
            return self.standard.from_unit(U)
        batches = enumerate(U.tensor_split(BATCHES))
        return torch.cat([self.standard.batch(i).from_unit(part) for i, part in batches])

    def rule(
        self,
        size: int,
        nodes: Tensor,
        magnitude: Callable[[Tensor], Tensor] | None = None,
        peak: Tensor | None = None,
        seed: int = 0,
    ) -> Rule:
        """About ``size`` coordinates for averages, as :func:`inner_rule` describes.

        A ``peak`` is given in the user's points.
        """
        if self.finite is not None:
            return self.finite
        if self.standard.has_draws:
            return self.even(size)
        focus = Focus(peak=None if peak is None else self.coordinates(peak))
        return inner_rule(self.standard, nodes, size, magnitude, seed, BATCHES, focus=focus)

    def even(self, size: int) -> Rule:
        """``size`` coordinates of equal weight."""
        Z = self.from_unit(self.sobol(size, self.standard.unit_dim, 0))
        return Rule(Z, torch.full_like(Z[:, 0], 1 / size), True)


def thinned(weights: Tensor, importance: Tensor, size: int, ordered: bool) -> tuple[Tensor, Tensor]:
    """About ``size`` rows of a rule and their new weights, as :meth:`Rule.thinned` picks them.

    They come in an order whose every beginning is a rule too, so they can be thinned again. Rows
    that are not ``ordered`` in that way are shuffled first.
    """
    places = torch.arange(len(weights), device=weights.device)
    rows = places if ordered else places[np.random.default_rng(0).permutation(len(places))]
    if len(rows) <= size:
        return rows, weights[rows]
    held = rows[weights[rows] > 0]
    kept, new, _ = Rule(places[: len(held)], weights[held], True).thinned(importance[held], size)
    order = ((kept + 0.5) * new / weights[held[kept]]).argsort()
    return held[kept[order]], new[order]
