"""The parts of the normal form: atoms, terms and blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Measure, NoExactRule
from pn_torch.measures.labels import Names, permutation
from pn_torch.tensors import ArrayLike, TensorTree, as_tensor


@dataclass(frozen=True, eq=False)
class Atom(TensorTree):
    """f -> the derivative ``order`` of f at each row of ``X``, integrated over the inputs ``dims``.

    Attributes:
        X: ``[batch] x n x d`` points. The columns ``dims`` are placeholders.
        order: The order of the derivative in each of the ``d`` inputs.
        measure: A probability measure on the inputs ``dims``, if there are any.
        dims: The integrated inputs, in the order of the measure's coordinates.
        labels: The names of the other inputs, if the points came as a table.
    """

    X: Tensor
    order: tuple[int, ...]
    measure: Measure | None = None
    dims: tuple[int, ...] = ()
    labels: Names = None

    @property
    def dim(self) -> int:
        return len(self.order)

    @property
    def is_value(self) -> bool:
        """Whether this is a plain evaluation."""
        return self.measure is None and not any(self.order)

    @property
    def names(self) -> dict[int, str]:
        """The names that the measure and the points give to the inputs, by their place."""
        held = (i for i in range(self.dim) if i not in self.dims)
        named = zip(self.dims, self.measure.names or ()) if self.measure else ()
        return dict(sorted([*zip(held, self.labels or ()), *named]))

    def in_order(self, names: Sequence[str]) -> Atom:
        """The atom on a function whose inputs are ``names``. Inputs without a name stay put."""
        own = self.names
        whole, places = len(own) == self.dim, list(own)
        if not whole and len(names) != self.dim:
            return self  # it is refused for its dimension
        subject = "The measure" if self.labels is None else "The table of points"
        wanted = names if whole else [names[i] for i in places]
        for i, name in own.items():
            if not whole and name not in wanted:
                raise ValueError(f"{subject} has {name!r} as input {i}, but the order is {names}.")
        moved = dict(zip(places, permutation(list(own.values()), wanted, subject, "input")))
        columns = [places[moved[i]] if i in moved else i for i in range(self.dim)]
        if columns == list(range(self.dim)):
            return self
        if any(self.order):
            raise ValueError(
                f"The points have the columns {list(own.values())} and the function the inputs "
                f"{list(names)}, so which one a derivative's index means is not clear. Put the "
                "columns in the function's order."
            )
        try:
            return self.select(columns)
        except NoExactRule:  # the measure cannot list its inputs in another order
            dims = tuple(columns.index(i) for i in self.dims)
            return Atom(self.X[..., columns], self.order, self.measure, dims)

    def select(self, columns: Sequence[int]) -> Atom:
        """The atom as a function of the inputs ``columns`` sees it."""
        columns = list(columns)
        if columns == list(range(self.dim)):
            return self
        dims = tuple(k for k, column in enumerate(columns) if column in self.dims)
        own = [self.dims.index(columns[k]) for k in dims]
        measure = self.measure.marginal(own) if self.measure and own else None
        return Atom(self.X[..., columns], tuple(self.order[i] for i in columns), measure, dims)

    def rows(self, rows: slice | Tensor) -> Atom:
        """The atom at some of its points."""
        return replace(self, X=self.X[..., rows, :])

    def at(self, points: Tensor) -> Atom:
        """The atom with its integral replaced by values at ``N`` points: ``n * N`` rows."""
        X = self.X.unsqueeze(-2).repeat_interleave(len(points), dim=-2)
        X[..., list(self.dims)] = points
        return Atom(X.flatten(-3, -2), self.order)

    def affine(self, shift: Tensor, scale: Tensor) -> tuple[Atom, Tensor]:
        """The atom on g, and the chain rule's factor, for f(x) = g(shift + scale * x)."""
        dims = list(self.dims)
        measure = self.measure and self.measure.affine(shift[dims], scale[dims])
        factor = (scale ** scale.new_tensor(self.order)).prod()
        return replace(self, X=shift + scale * self.X, measure=measure), factor

    def monomials(self, powers: Tensor) -> Tensor:
        """The atom applied to prod_i x_i^p_i for each row p of ``powers``: ``[batch] x n x F``."""
        result = self.X.new_ones(*self.X.shape[:-1], len(powers))
        if self.measure is not None:
            result = result * self.measure.moments(powers[:, list(self.dims)])
        for i, order in enumerate(self.order):
            if i not in self.dims:
                p = powers[:, i].to(self.X)
                for _ in range(order):
                    result, p = result * p, (p - 1).clamp_min(0)
                result = result * self.X[..., i, None] ** p
        return result


@dataclass(frozen=True, eq=False)
class Term(TensorTree):
    """coefficient x output x atom: ``n x k`` components, for ``n`` points and ``k`` outputs each.

    Attributes:
        atom: What is done to the function.
        output: Indices that broadcast to ``[batch] x n x k``, or ``None`` for every output.
        coefficient: A number, or a tensor that broadcasts to ``[batch] x n x k``.
    """

    atom: Atom
    output: Tensor | None = None
    coefficient: Tensor | float = 1.0

    @property
    def is_scaled(self) -> bool:
        """Whether the coefficient is anything but the number 1."""
        return isinstance(self.coefficient, Tensor) or self.coefficient != 1

    @property
    def is_value(self) -> bool:
        """Whether this is a plain evaluation."""
        return self.atom.is_value and not self.is_scaled

    def outputs(self, num_outputs: int) -> Tensor:
        """The indices of the outputs, for a function that has ``num_outputs``."""
        if self.output is None:
            return torch.arange(num_outputs, device=self.atom.X.device).unsqueeze(0)
        return self.output

    def shape(self, num_outputs: int) -> tuple[int, ...]:
        """``[batch] x n x k``."""
        outputs = (num_outputs,) if self.output is None else self.output.shape
        coefficient = getattr(self.coefficient, "shape", ())
        if self.output is None and num_outputs > 1 and math.prod(coefficient[-1:]) > 1:
            raise ValueError(
                "With several components per point, as in a gradient, name the outputs: "
                f"operator.at(X, output=0), or output=[{list(range(num_outputs))}] for all."
            )
        return np.broadcast_shapes((*self.atom.X.shape[:-1], 1), outputs, coefficient)


Block = tuple[Term, ...]


def block_shape(block: Block, num_outputs: int) -> tuple[int, ...]:
    """``[batch] x n x k`` for a sum of terms."""
    return np.broadcast_shapes(*(term.shape(num_outputs) for term in block))


def block_rows(block: Block, rows: slice | Tensor) -> Block:
    """A sum of terms at some of its points. Terms that share their points go on sharing them."""

    def cut(value: Any) -> Any:
        per_point = isinstance(value, Tensor) and value.ndim > 1 and value.shape[-2] > 1
        return value[..., rows, :] if per_point else value

    points = {id(term.atom.X): cut(term.atom.X) for term in block}
    return tuple(
        Term(replace(t.atom, X=points[id(t.atom.X)]), cut(t.output), cut(t.coefficient))
        for t in block
    )


def as_outputs(output: ArrayLike, X: Tensor) -> Tensor | None:
    """Indices of outputs that broadcast to ``[batch] x n x k`` for the ``n`` points ``X``."""
    if output is None:
        return None
    indices = as_tensor(output, "output").detach().to(X.device)
    if ((indices < 0) | (indices != indices.round())).any():
        raise ValueError("output must hold whole numbers from 0, which index the outputs.")
    n = X.shape[-2]
    if indices.ndim < 2:
        indices = indices.reshape(1, -1) if n == 1 else indices.reshape(-1, 1)
    if indices.shape[-2] not in (1, n):
        raise ValueError(f"output has {indices.shape[-2]} rows, but there are {n} points.")
    return indices.long()
