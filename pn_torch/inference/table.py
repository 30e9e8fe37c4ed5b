"""Nodes and values as a user gives them for one integrand."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from pn_torch.inference.gradient_tables import as_gradients
from pn_torch.measures import Measure, aligned
from pn_torch.measures.labels import Names, input_names
from pn_torch.tensors import EPS, ArrayLike, as_values, as_variances, precision_of


class Table(NamedTuple):
    """``n x m`` values at ``n x d`` nodes, their noise variances, and the rounding of each.

    ``gradients`` is ``n x m x d``, with NaN for each derivative that is not known.
    """

    X: Tensor
    Y: Tensor
    Yvar: Tensor | None
    precision: float
    node_precision: float = EPS
    gradients: Tensor | None = None


def as_table(
    measure: Measure,
    X: ArrayLike,
    Y: ArrayLike,
    Yvar: ArrayLike = None,
    where: str = "",
    outputs: Names = None,
    gradients: ArrayLike = None,
) -> Table:
    """The checked arrays, on the device of ``X``. In an error, ``where`` follows their names."""
    given = X, Y
    X, Y, Yvar = aligned(measure.columns, X, Y, Yvar, where, outputs)
    node_precision, X = precision_of(X), measure.check_points(X, f"X{where}")
    values = as_values(Y, X.shape[-2], f"Y{where}").to(X.device)
    Yvar = None if Yvar is None else as_variances(Yvar, values, f"Yvar{where}")
    for name, array in (("X", X), ("Y", values), ("Yvar", Yvar)):
        if array is not None and (array.ndim > 2 or not array.shape[-1]):
            raise ValueError(
                f"{name}{where} must have one row per point and at least one column, but has "
                f"shape {tuple(array.shape)}."
            )
    if gradients is not None:
        shape = len(X), values.shape[-1], measure.dim
        gradients = as_gradients(gradients, shape, measure.names, *given, outputs).to(X.device)
    return Table(X, values, Yvar, precision_of(Y), node_precision, gradients)


def named_by(measure: Measure, X: ArrayLike) -> Measure:
    """``measure``, with the labels of a table's columns as its inputs' names if it has none."""
    names = input_names(X)
    usable = measure.names is None and names and len(names) == measure.dim
    return measure.named(names) if usable else measure
