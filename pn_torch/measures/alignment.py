"""Several labelled arguments in one order: nodes with their values, or the parts of a measure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.labels import (
    Names,
    as_names,
    heading,
    input_names,
    is_default,
    listed,
    output_names,
    permutation,
    positions,
)
from pn_torch.measures.reading import as_column, read_table, read_values
from pn_torch.measures.tables import (
    Labels,
    as_dict,
    column_labels,
    columns_at,
    entry_labels,
    is_series,
    is_xarray,
    point_labels,
    row_labels,
    upright,
)
from pn_torch.tensors import ArrayLike, as_tensor


def aligned(
    names: Labels,
    X: ArrayLike,
    Y: ArrayLike,
    Yvar: ArrayLike = None,
    where: str = "",
    outputs: Names = None,
    finite: bool = True,
) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
    """Nodes, values and variances without their labels, with rows and columns that correspond.

    Each keeps its precision, and one that has no labels comes back as it is.

    Args:
        names: The inputs' names, which pick the columns of ``X``.
        X: The nodes, or ``None`` if there are only values.
        Y: The values, which follow the rows of ``X``.
        Yvar: Their variances, which follow those rows, and the columns of ``Y`` if they have them.
        where: Follows the arrays' names in an error.
        outputs: The outputs' names. If ``Y`` has labels, they must be these, and take this order.
        finite: Whether a labelled value that is not finite is refused here, with its place.
    """
    like = X if isinstance(X, Mapping) else upright(X, names)
    X, Y = upright(X, names), upright(Y, outputs, like)
    used = {n: X[n] for n in names if n in X} if names and isinstance(X, Mapping) else X
    nodes, rows = read_table(X, f"X{where}", names), row_labels(used)
    if rows is not None and isinstance(nodes, Tensor) and len(rows) != len(nodes):
        rows = None  # a series that is one point
    values, labels = read_values(Y, rows, f"Y{where}", "X", None, finite), _given(Y, outputs)
    Yvar, columns = upright(Yvar, labels or outputs, like), labels or outputs
    own = point_labels(Yvar) or ()
    # Numbers in the index of a series are those of the rows, if it has as many.
    by_row = (
        is_series(Yvar) and not as_names(own) and list(own) == list(rows or row_labels(Y) or ())
    )
    shared = columns if not by_row and set(columns or ()) & set(map(heading, own)) else None
    if shared and column_labels(Yvar) is None:  # a series with one variance for each output
        Yvar = [Yvar]
    other = "X" if rows else "Y"
    noise = read_values(Yvar, rows or row_labels(Y), f"Yvar{where}", other, shared, finite)
    if outputs is None or labels is None or labels == outputs:
        return nodes, values, noise
    order = permutation(labels, outputs, f"Y{where}", "column")
    values = as_tensor(values, f"Y{where}", dtype=None)[..., order]
    if noise is not None:
        noise = as_tensor(noise, f"Yvar{where}")
        per_row = noise.shape == values.shape[:1]
        noise = noise[..., order] if noise.shape[-1:] == (len(order),) and not per_row else noise
    return nodes, values, noise


def _given(Y: Any, outputs: Names) -> Names:
    """The labels of the values. Repeated ones count only against ``outputs``, to be refused."""
    labels = tuple(map(heading, column_labels(Y) or ()))
    return output_names(Y) or (labels if set(labels) & set(outputs or ()) else None)


def read_data(
    X: ArrayLike, Y: ArrayLike, Yvar: ArrayLike, names: Names = None, finite: bool = True
) -> tuple[ArrayLike, ArrayLike, ArrayLike, tuple[Names, Names]]:
    """What :func:`aligned` gives for a model's first data, and their inputs' and outputs' names."""
    return *aligned(names, X, Y, Yvar, finite=finite), (names or input_names(X), output_names(Y, X))


def as_row(value: Any, outputs: Names = None) -> Any:
    """The values at one point as a table of one row, if they have labels.

    A series may also be a piece of a column. Its labels are those of rows, and are dropped, if it
    has one entry, or if pandas has numbered them and they are not the ``outputs``.
    """
    labels = entry_labels(value)
    if labels is None or isinstance(value, Mapping):
        return value
    numbered = not is_xarray(value) and all(isinstance(label, int) for label in labels)
    if len(labels) == 1 or (numbered and set(map(heading, labels)) != set(outputs or ())):
        return as_column(value, "The value", value, finite=False)
    positions(labels, labels, "The value", "entry")
    return [value]


def by_label(**given: Any) -> tuple[Names, list[Any]]:
    """The inputs' names, and vectors or square matrices in the order of the first with labels."""
    given = {key: as_vector(value) for key, value in given.items()}
    labels = {key: point_labels(value) for key, value in given.items()}
    first = next((key for key in given if labels[key]), None)
    if first is None:
        return None, list(given.values())
    order = labels[first] or ()
    for own in labels.values():
        positions(order, own or (), first, "entry")
    return as_names(order), [arranged(value, order, key) for key, value in given.items()]


def as_vector(value: Any) -> Any:
    """A frame of one row, as Polars' ``min`` and ``mean`` give, as a dict of its entries.

    Anything else stays as it is, and so does a matrix whose row is labelled as its column.
    """
    labels = column_labels(value)
    if (
        not labels
        or getattr(value, "shape", None) != (1, len(labels))
        or row_labels(value) == labels
    ):
        return value
    positions(labels, labels, "The row", "column")
    cells = columns_at(value, labels, range(len(labels)))
    return {label: np.asarray(column)[0] for label, column in zip(labels, cells)}


def arranged(value: Any, order: Sequence[Any], name: str) -> ArrayLike:
    """The entries ``order`` of a labelled vector, or those rows and columns of a square table."""
    if (entries := entry_labels(value)) is not None:
        if any(isinstance(row, Mapping) for row in as_dict(value).values()):  # a dict of rows
            return torch.stack(
                [
                    arranged(value[entries[i]], order, name)
                    for i in positions(entries, order, name, "row")
                ]
            )
        positions(entries, order, name, "entry")
        return read_table([value], name, order)[0]
    if (columns := column_labels(value)) is None:
        return value
    matrix, rows = read_table(value, name, order), row_labels(value)
    # Rows without labels of their own, as in a file with only a header, follow the columns.
    rows = columns if rows is None or (is_default(rows) and as_names(columns)) else rows
    if len(rows) != len(matrix):
        raise ValueError(
            f"{name} has {len(matrix)} rows without labels, and the columns {listed(columns)}. "
            "It must be square, or have the inputs' names as its index."
        )
    return matrix[positions(rows, order, name, "row")]
