"""A PDE with its conditions, and the nodes that each has so far."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from scipy.spatial import KDTree
from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.measures import Uniform
from pn_torch.methods.pde.conditions import Condition, Side
from pn_torch.models.hyperparameters import input_spans
from pn_torch.operators import SCALAR, field_at
from pn_torch.tensors import as_tensor, on_host


@dataclass(frozen=True, eq=False)
class Part:
    """The equation or one condition.

    Attributes:
        condition: Its operator and its values.
        name: What errors call the values.
        X: Its ``n x d`` nodes.
        box: The box in which, or on whose ``sides``, it holds; ``None`` if at the nodes alone.
        values: The ``n`` values there, once they have been asked for.
    """

    condition: Condition
    name: str
    X: Tensor
    box: Uniform | None = None
    sides: tuple[Side, ...] = ()
    values: Tensor | None = None

    def at(self, X: Tensor) -> Functional:
        """The left-hand side at points of the part."""
        outward = None
        if self.box is not None and self.sides:
            outward = (self.box.upper == X).to(X) - (self.box.lower == X).to(X)
        functional = self.condition.at(X, outward)
        if functional.size() != len(X):
            raise ValueError(
                f"An equation or a condition must have one component, unlike a Gradient. {SCALAR}"
            )
        return functional

    @cached_property
    def functional(self) -> Functional:
        return self.at(self.X)

    @cached_property
    def is_movable(self) -> bool:
        """Whether the left-hand side is known between the nodes, as it is not from arrays."""
        if self.condition.points is not None or (self.sides and self.X.shape[-1] == 1):
            return False
        try:
            self.at(self.X[:2])
        except ValueError:
            return False
        return True

    @property
    def has_values(self) -> bool:
        """Whether its values can be had at new points, as they cannot from an array."""
        values = self.condition.values
        return callable(values) or not as_tensor(values, self.name).ndim

    @property
    def can_grow(self) -> bool:
        """Whether it can take new nodes."""
        return self.box is not None and self.is_movable and self.has_values

    def evaluated(self, X: Tensor | None = None) -> Part:
        """The part with its values, or with further nodes ``X`` too, by one call."""
        new = self.X if X is None else X
        values = field_at(self.condition.values, new, self.name).expand(len(new))
        if self.values is None:
            return replace(self, values=values)
        return replace(self, X=torch.cat([self.X, new]), values=torch.cat([self.values, values]))

    def spread(self, count: int, seed: int) -> Tensor:
        """``count`` points in the box or on each side."""
        free = Uniform(self.X.new_zeros(self.X.shape[-1] - bool(self.sides)), 1.0)
        return self.from_unit(free.sample(count, seed, "sobol"))

    def from_unit(self, unit: Tensor) -> Tensor:
        """Points of a unit cube in the box or on each side, denser at the edges as Chebyshev's."""
        assert self.box is not None
        box, sides = self.box, self.sides
        # None is so near an edge that rounding could put it there.
        unit = (torch.pi / 2 * (1e-4 + (1 - 2e-4) * unit)).sin().square()
        return (
            torch.cat([on_side(box, s, unit) for s in sides]) if sides else box.unstandardize(unit)
        )


def on_side(box: Uniform, side: Side, unit: Tensor) -> Tensor:
    """Points of the unit cube with one input less than ``box``, moved to one of its sides."""
    i = side.input
    X = box.unstandardize(torch.cat([unit[:, :i], unit.new_zeros(len(unit), 1), unit[:, i:]], 1))
    X[:, i] = box.bounds[side.end, i]
    return X


def nearest(X: Tensor, count: int) -> Tensor:
    """For each point, its own index and those of up to ``count`` nearest ones."""
    Z = on_host(X / input_spans(X))
    return torch.as_tensor(KDTree(Z).query(Z, min(count + 1, len(X)))[1], device=X.device)


def neighbours(X: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The two ends of the segments from each point to its ``count`` nearest ones, each once."""
    near = nearest(X, count)
    pairs = torch.stack([near[:, :1].expand_as(near), near], -1)[:, 1:].flatten(0, 1)
    first, second = pairs.sort(-1).values.unique(dim=0).unbind(-1)
    return X[first], X[second]
