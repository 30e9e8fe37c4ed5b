"""Nodes and values as a user gives them for one integrand."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from pn_torch.inference.gradient_tables import as_gradients
from pn_torch.measures import Measure, aligned
from pn_torch.measures.labels import Names, input_names
from pn_torch.tensors import (
    EPS,
    ArrayLike,
    as_tensor,
    as_values,
    as_variances,
    map_tensors,
    precision_of,
)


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

    def map(self, function: Callable[[Tensor], Tensor]) -> Table:
        """The table with ``function`` applied to each of its tensors, as to pick some rows."""
        return Table(*map_tensors(tuple(self), function))


def as_table(
    measure: Measure,
    X: ArrayLike,
    Y: ArrayLike,
    Yvar: ArrayLike = None,
    where: str = "",
    outputs: Names = None,
    gradients: ArrayLike = None,
    nan_is_failure: bool = False,
) -> Table:
    """The checked arrays, on the device of ``X``. In an error, ``where`` follows their names.

    With ``nan_is_failure`` it keeps the rows that are not finite, which :func:`outcomes` takes out.
    """
    given = X, Y
    with _naming_failures():
        X, Y, Yvar = aligned(measure.columns, X, Y, Yvar, where, outputs, not nan_is_failure)
        node_precision, X = precision_of(X), measure.check_points(X, f"X{where}")
        values = as_values(Y, X.shape[-2], f"Y{where}", not nan_is_failure).to(X.device)
    Yvar = (
        None if Yvar is None else as_variances(of_successes(Yvar, values), values, f"Yvar{where}")
    )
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


@contextmanager
def _naming_failures() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if re.match(r"(Column .* of )?Y\b.* must be finite", str(error)):
            error.args = (f"{error} If such a row is a run that failed, pass nan_is_failure=True.",)
        raise


def of_successes(Yvar: ArrayLike, Y: Tensor) -> Tensor:
    """Noise variances, with 0 in any rows that belong to ``n x m`` values that are not finite."""
    noise, failed = as_tensor(Yvar, "Yvar").to(Y.device), ~Y.isfinite().all(-1)
    by_row = noise.ndim and failed.shape == noise.shape[:1] and failed.any()
    return noise.index_put((failed,), noise.new_zeros(())) if by_row else noise


def outcomes(table: Table) -> tuple[Table, Tensor]:
    """The rows whose values are all finite, and the nodes of the others."""
    if (good := table.Y.isfinite().all(-1)).all():
        return table, table.X[:0].detach()
    return table.map(lambda t: t[good]), table.X[~good].detach()


def named_by(measure: Measure, X: ArrayLike) -> Measure:
    """``measure``, with the labels of a table's columns as its inputs' names if it has none."""
    names = input_names(X)
    usable = measure.names is None and names and len(names) == measure.dim
    return measure.named(names) if usable else measure
