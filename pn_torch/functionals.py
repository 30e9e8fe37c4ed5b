"""Linear functionals in one normal form.

A functional is a stack of blocks. A block is a sum of terms. A term is a coefficient times an
output times an atom, and an atom is a derivative at points, an integral, or both at once over
different inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Measure, MeasureLike, NoExactRule, as_measure
from pn_torch.measures.labels import Names, input_names, permutation, read_table
from pn_torch.tensors import ArrayLike, TensorTree, as_points, as_tensor, check_finite, join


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


class Functional(TensorTree):
    """A vector of linear functionals of a function. Components run by point, outputs fastest.

    Functionals add, subtract, :meth:`stack`, and scale by a number or by one number per point.

    Example:
        >>> contrast = pn.Integral(pn.Uniform(0, 1)) - 0.5 * pn.Evaluation([0.5])
        >>> pn.Functional.stack(contrast, pn.Evaluation([0.0, 1.0])).size()
        3
    """

    __array_ufunc__ = None  # so that an array times a functional reaches __rmul__

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = tuple(blocks)
        dims = sorted({term.atom.dim for term in self.terms()})
        if len(dims) != 1:
            raise ValueError(f"The dimensions of the functionals' inputs differ: {dims}.")
        self.dim = dims[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.size()} components of a function on R^{self.dim})"

    @property
    def device(self) -> torch.device:
        return self.blocks[0][0].atom.X.device

    @property
    def is_values(self) -> bool:
        """Whether this is one block of plain evaluations."""
        first, *others = self.terms()
        plain = not isinstance(first.coefficient, Tensor) and first.coefficient == 1
        return plain and first.atom.is_value and not others

    def size(self, num_outputs: int = 1) -> int:
        """The number of components, for a function that has ``num_outputs``."""
        shapes = (block_shape(block, num_outputs) for block in self.blocks)
        return sum(shape[-2] * shape[-1] for shape in shapes)

    @property
    def names(self) -> Names:
        """The first names that a measure gives to all the inputs, or else a table of points."""
        atoms = sorted((term.atom for term in self.terms()), key=lambda a: a.labels is not None)
        return next((tuple(a.names.values()) for a in atoms if len(a.names) == self.dim), None)

    def in_order(self, names: Names) -> Functional:
        """The functional on a function whose inputs are ``names``, or an error that names a misfit.

        If the function has no names, the parts that share the functional's own take their order.
        """
        if (order := names or self.names) is None:
            return self

        def ordered(term: Term) -> Term:
            own = set(term.atom.names.values())
            matched = own if names else own & set(order)
            return replace(term, atom=term.atom.in_order(order)) if matched else term

        return self.map(ordered)

    def terms(self) -> Iterator[Term]:
        """Every term of every block."""
        return (term for block in self.blocks for term in block)

    def map(self, function: Callable[[Term], Term]) -> Functional:
        """The functional with ``function`` applied to each term."""
        return Functional([tuple(map(function, block)) for block in self.blocks])

    def apply(self, function: Callable[[Atom, Tensor], Tensor], num_outputs: int) -> Tensor:
        """The functional applied to ``F`` known functions, as ``[batch] x size x F``.

        ``function(atom, outputs)`` returns what broadcasts to ``[batch] x n x k x F``.
        """
        results = []
        for block in self.blocks:
            total: Any = 0.0
            for term in block:
                coefficient = torch.as_tensor(term.coefficient, dtype=torch.float64)
                value = function(term.atom, term.outputs(num_outputs))
                total = total + value * (
                    coefficient[..., None] if coefficient.ndim else coefficient
                )
            shape = np.broadcast_shapes(total.shape, (*block_shape(block, num_outputs), 1))
            results.append(total.expand(shape).flatten(-3, -2))
        return join(results, dim=-2)

    def outputs(self, num_outputs: int) -> Tensor:
        """The output that each component's first term reads, ``[batch] x size``."""
        indices = [
            block[0].outputs(num_outputs).expand(block_shape(block, num_outputs)).flatten(-2)
            for block in self.blocks
        ]
        return join(indices, dim=-1, event_dims=1)

    @staticmethod
    def stack(*functionals: Functional) -> Functional:
        """The components of ``functionals``, one after another."""
        blocks: list[Block] = []
        for block in Functional([b for f in functionals for b in f.blocks]).blocks:
            merged = _merge(blocks[-1], block) if blocks else None
            blocks[-1:] = [merged] if merged else [*blocks[-1:], block]
        return Functional(blocks)

    def __add__(self, other: Functional) -> Functional:
        if not isinstance(other, Functional):
            return NotImplemented
        try:
            blocks = [a + b for a, b in zip(self.blocks, other.blocks, strict=True)]
            for block in blocks:
                block_shape(block, 1)
        except ValueError:
            raise ValueError(
                f"Cannot add {self} and {other}: they need the same number of points, or one "
                "point, in each stacked part."
            ) from None
        return Functional(blocks)

    def __radd__(self, other: int) -> Functional:
        return self if other == 0 else NotImplemented  # for sum()

    def __mul__(self, factor: ArrayLike) -> Functional:
        factor = check_finite(as_tensor(factor, "The factor"), "The factor").to(self.device)
        sizes = [block_shape(block, 1)[-2] for block in self.blocks]
        if factor.ndim and factor.shape[-1] not in (1, sum(sizes)):
            raise ValueError(f"Cannot scale {sum(sizes)} points by shape {tuple(factor.shape)}.")
        per_point = factor.ndim and factor.shape[-1] > 1
        parts = factor.split(sizes, dim=-1) if per_point else [factor] * len(sizes)
        return Functional(
            [
                tuple(replace(t, coefficient=t.coefficient * part.unsqueeze(-1)) for t in block)
                for block, part in zip(self.blocks, parts)
            ]
        )

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Functional:
        return self * (1 / as_tensor(divisor, "The divisor"))

    def __neg__(self) -> Functional:
        return self * -1.0

    def __sub__(self, other: Functional) -> Functional:
        return self + -other


def _merge(first: Block, second: Block) -> Block | None:
    """One block for two blocks of plain values, so that a long run stays one kernel call."""
    terms = first + second
    if len(terms) > 2 or any(
        not t.atom.is_value or isinstance(t.coefficient, Tensor) or t.coefficient != 1
        for t in terms
    ):
        return None
    if len({(None if t.output is None else t.output.shape[-1], t.atom.labels) for t in terms}) > 1:
        return None
    outputs = [t.output.expand(t.shape(1)) for t in terms if t.output is not None]
    atom = replace(terms[0].atom, X=join([t.atom.X for t in terms], dim=-2))
    return (Term(atom, join(outputs, dim=-2) if outputs else None),)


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


class Evaluation(Functional):
    """The values f(x) at the rows of ``X``.

    Args:
        X: ``[batch] x n x d`` points. A table's columns are matched to a model's names.
        output: ``None`` for every output, one index, one index per point, or a ``1 x k`` or
            ``[batch] x n x k`` array for ``k`` outputs at each point.
    """

    def __init__(self, X: ArrayLike, output: ArrayLike = None) -> None:
        X, labels = as_points(read_table(X, "X")), input_names(X)
        atom = Atom(X, (0,) * X.shape[-1], labels=labels)
        super().__init__([(Term(atom, as_outputs(output, X)),)])


class Integral(Functional):
    """The integral of f against ``measure``, over all of its inputs or some.

    Args:
        measure: A measure or a distribution.
        output: ``None`` for every output, one index, or several.
        dims: The inputs that ``measure`` covers, if not all.
        at: With ``dims``, ``[batch] x n`` points in the remaining inputs: one integral for each.

    Example:
        >>> pn.Integral(pn.Uniform(0, 1), dims=[0], at=[2.0]).dim  # over x, with w held at 2
        2
    """

    def __init__(
        self,
        measure: MeasureLike,
        output: ArrayLike = None,
        dims: Sequence[int] | None = None,
        at: ArrayLike = None,
    ) -> None:
        measure = as_measure(measure)
        if at is not None and dims is None:
            raise ValueError("With `at`, give `dims`: the inputs that the measure covers.")
        empty = torch.zeros(1, 0, dtype=torch.float64, device=measure.device)
        held = empty if at is None else as_points(read_table(at, "at"), "at")
        dim = measure.dim + held.shape[-1]
        dims = tuple(range(dim) if dims is None else (int(i) + dim * (int(i) < 0) for i in dims))
        if len(dims) != measure.dim or len(set(dims) & set(range(dim))) != len(dims):
            raise ValueError(
                f"dims must name {measure.dim} different inputs out of {dim}, but is {dims}. "
                "`at` gives the values of the other inputs."
            )
        X = held.new_zeros(*held.shape[:-1], dim)
        X[..., [i for i in range(dim) if i not in dims]] = held
        measure = measure if measure.device == X.device else measure.to(X.device)
        atom = Atom(X, (0,) * dim, measure.normalized(), dims, input_names(at))
        super().__init__([(Term(atom, as_outputs(output, X), measure.mass),)])


def as_functional(target: Functional | MeasureLike | Sequence[Any]) -> Functional:
    """A functional as it is, a measure as its integral, and a list of either as their stack."""
    if isinstance(target, list | tuple):
        return Functional.stack(*map(as_functional, target))
    return target if isinstance(target, Functional) else Integral(target)
