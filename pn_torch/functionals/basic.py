"""Values and integrals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pn_torch.functionals.algebra import Functional
from pn_torch.functionals.terms import Atom, Term, as_outputs
from pn_torch.measures import MeasureLike, as_measure
from pn_torch.measures.labels import input_names
from pn_torch.measures.reading import read_table
from pn_torch.tensors import ArrayLike, as_points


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
