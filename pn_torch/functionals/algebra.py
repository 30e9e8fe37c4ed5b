"""Sums, multiples and stacks of functionals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals.terms import Atom, Block, Term, block_shape
from pn_torch.measures import Measure
from pn_torch.measures.labels import Names
from pn_torch.tensors import ArrayLike, TensorTree, as_tensor, check_finite, join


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
        return first.is_value and not others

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

    def measures(self) -> list[Measure]:
        """The measure of each term that is an integral."""
        return [term.atom.measure for term in self.terms() if term.atom.measure]

    def with_measures(self, function: Callable[[Any], Measure]) -> Functional:
        """The functional with ``function(atom)`` in place of the measure of each integral."""

        def of(term: Term) -> Term:
            atom = term.atom
            return (
                replace(term, atom=replace(atom, measure=function(atom))) if atom.measure else term
            )

        return self.map(of)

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
    if len(terms) > 2 or not all(term.is_value for term in terms):
        return None
    if len({(None if t.output is None else t.output.shape[-1], t.atom.labels) for t in terms}) > 1:
        return None
    outputs = [t.output.expand(t.shape(1)) for t in terms if t.output is not None]
    atom = replace(terms[0].atom, X=join([t.atom.X for t in terms], dim=-2))
    return (Term(atom, join(outputs, dim=-2) if outputs else None),)
