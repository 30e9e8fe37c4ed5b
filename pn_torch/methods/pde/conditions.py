"""Boundary and initial conditions: a region, an operator and values."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from numbers import Integral
from operator import index
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.measures.labels import input_names
from pn_torch.measures.reading import read_table
from pn_torch.operators import (
    LINEAR,
    SCALAR,
    Directional,
    Field,
    Identity,
    Operator,
    Partial,
    as_field,
)
from pn_torch.tensors import ArrayLike, as_points

#: ``None``, a side such as ``(0, "lower")``, a list of sides, or ``n x d`` points.
Region: TypeAlias = Any

ENDS = ("lower", "upper")


class Side(NamedTuple):
    """The face of a box on which ``input`` is at its lower (``end`` 0) or upper (1) bound."""

    input: int
    end: int


class Condition:
    """``operator u = values`` on a part of the boundary, or at any points.

    Args:
        operator: A differential operator with one component.
        values: A number, a function from ``n x d`` points to ``n`` numbers, or, if ``on`` holds
            points, one number for each.
        on: A side of the box such as ``(0, "lower")``, a list of sides, or ``n x d`` points.
            ``None`` is every side that no other condition names, except the end of time.

    Example:
        >>> free_end = pn.Condition(pn.operators.Partial(0, 0), 0.0, on=(0, "upper"))
    """

    def __init__(self, operator: Operator, values: Field, on: Region = None) -> None:
        if isinstance(operator, list | tuple | dict):
            raise TypeError(f"Expected one of pn.operators, but got several. {SCALAR}")
        if not isinstance(operator, Operator):
            kind = type(operator).__name__
            raise TypeError(f"Expected one of pn.operators, but got {kind}. {LINEAR}")
        self.operator, self.values = operator, as_field(values, "A right-hand side")
        self.sides = _as_sides(on)
        self.points = (
            None if on is None or self.sides else as_points(read_table(on, "on"), "on").detach()
        )
        self.labels = input_names(on)

    def at(self, X: Tensor, outward: Tensor | None = None) -> Functional:
        """The left-hand side at ``X``, where a box has the unit normals ``outward``."""
        return self.operator.at(X)


class Dirichlet(Condition):
    """u = ``values``. The arguments are those of :class:`Condition`."""

    def __init__(self, values: Field, on: Region = None) -> None:
        super().__init__(Identity(), values, on)


class Robin(Condition):
    """``a`` u + ``b`` du/dn = ``values``, for the outward normal n.

    Args:
        a: A coefficient: a number, a function of the points, or one number per point.
        b: Another.
        values: As for :class:`Condition`.
        on: As for :class:`Condition`.
        normals: If ``on`` holds points, their outward normals, of any length: ``d`` numbers,
            ``n x d``, or a function of the points.
    """

    def __init__(
        self, a: Field, b: Field, values: Field, on: Region = None, normals: ArrayLike = None
    ) -> None:
        super().__init__(a * Identity(), values, on)
        if (self.points is None) != (normals is None):
            raise ValueError(
                f"{type(self).__name__} needs `normals` if `on` holds points, and only then."
            )
        self.b, self.normals = as_field(b, "b"), None
        if self.points is not None:
            given = normals(self.points) if callable(normals) else normals
            parts = Directional(given).at(self.points).terms()
            size = sum(torch.as_tensor(term.coefficient).square() for term in parts).sqrt()  # type: ignore[union-attr]
            if not size.all():
                raise ValueError("normals must not be zero.")
            self.normals = Directional(given) / size.flatten().expand(len(self.points))

    def at(self, X: Tensor, outward: Tensor | None = None) -> Functional:
        return (self.operator + self.b * (self.normals or Directional(outward))).at(X)


class Neumann(Robin):
    """du/dn = ``values``, for the outward normal n. The arguments are those of :class:`Robin`."""

    def __init__(self, values: Field, on: Region = None, normals: ArrayLike = None) -> None:
        super().__init__(0.0, 1.0, values, on, normals)


class Initial(Condition):
    """u = ``values`` at the start of time. The end of time then needs no condition.

    Args:
        values: As for :class:`Condition`. A function gets whole points, time included.
        time: The index of the input that is time.
        order: The order of a derivative in time to take first: 1 for an initial velocity.
        on: ``n x d`` points, if the domain is not a box.
    """

    def __init__(self, values: Field, time: int, order: int = 0, on: Region = None) -> None:
        super().__init__(Partial(time, order=order), values, (time, "lower") if on is None else on)
        self.time = time


class Periodic(Condition):
    """u is periodic in one input of a box, whose two sides then need no other condition.

    For an equation of order m in that input, u and its first m - 1 derivatives in it agree on the
    two sides.

    Args:
        dim: The index of the input.

    Example:
        >>> operator = pn.operators.Identity() - pn.operators.Laplacian()
        >>> u = pn.solve_pde(operator, torch.cos, pn.Uniform(0, 2 * torch.pi), pn.Periodic(0), 16)
        >>> round(u.predict([0.0]).mean.item(), 4)  # cos(x) / 2
        0.5
    """

    def __init__(self, dim: int) -> None:
        if not isinstance(dim, Integral):
            raise TypeError(f"Periodic takes the index of one input, but got {dim!r}.")
        super().__init__(Identity(), 0.0, (dim, "lower"))
        self.dim: int = int(dim)
        self.upper: Tensor | None = None

    def matching(self, order: int, upper: Tensor) -> Periodic:
        """The condition on one derivative, in a box with the ``d`` bounds ``upper``."""
        condition = copy.copy(self)
        condition.operator, condition.upper = Partial(self.dim, order=order), upper
        return condition

    def at(self, X: Tensor, outward: Tensor | None = None) -> Functional:
        assert self.upper is not None
        opposite = X.clone()
        opposite[:, self.dim] = self.upper[self.dim]
        return self.operator.at(X) - self.operator.at(opposite)


def _as_sides(on: Region) -> list[Side]:
    """The sides that ``on`` names; none if it is ``None`` or holds points."""
    if not isinstance(on, list | tuple | str):
        return []
    pairs: Any = [on] if any(isinstance(item, str) for item in on) else on
    if not any(isinstance(p, list | tuple | str) and isinstance(p[-1], str) for p in pairs):
        return []
    if any(isinstance(p, str) or len(p) != 2 or p[1] not in ENDS for p in pairs):
        raise ValueError(f"A side is (input, 'lower') or (input, 'upper'), but `on` is {on!r}.")
    return [Side(index(i), ENDS.index(end)) for i, end in pairs]


def sides_of(conditions: Sequence[Condition], dim: int) -> list[list[Side]]:
    """The sides of a box with ``dim`` inputs on which each condition holds."""

    def checked(side: Side) -> Side:
        if not -dim <= side.input < dim:
            raise ValueError(f"A condition names input {side.input}, but the domain has {dim}.")
        return Side(side.input % dim, side.end)

    named = [sorted(set(map(checked, condition.sides))) for condition in conditions]
    whole = [c.time for c in conditions if isinstance(c, Initial)]
    whole += [c.dim for c in conditions if isinstance(c, Periodic)]
    taken = {checked(Side(i, end)) for i in whole for end in (0, 1)}.union(*named)
    rest = [Side(i, end) for i in range(dim) for end in (0, 1) if (i, end) not in taken]
    if not rest and any(not c.sides and c.points is None for c in conditions):
        raise ValueError("A condition has on=None, but the other conditions leave it no side.")
    return [own or (rest if c.points is None else []) for c, own in zip(conditions, named)]
