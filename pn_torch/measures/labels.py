"""Tables, vectors and matrices that carry labels, read by label and never by position.

Nothing here imports pandas. A table is anything with ``columns`` (pandas, Polars), with
``column_names`` (Arrow), a structured array, a dict of columns or a list of dicts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.tensors import ArrayLike, as_tensor, tensors_in

Labels: TypeAlias = Sequence[Any] | None


def column_labels(table: Any) -> Labels:
    """The labels of a table's columns, or ``None`` for what is no table."""
    if isinstance(table, Mapping):
        return list(table)
    if _is_records(table):
        return list(
            dict.fromkeys(label for record in table for label in entry_labels(record) or ())
        )
    if fields := getattr(getattr(table, "dtype", None), "names", None):
        return list(fields)
    columns = getattr(table, "column_names" if _is_arrow(table) else "columns", None)
    return None if columns is None else list(columns)


def row_labels(table: Any) -> Labels:
    """The index of a data frame or a series, or the first labels among a dict's columns."""
    if isinstance(table, Mapping):
        return next(filter(None, map(entry_labels, table.values())), None)
    return table.index.tolist() if hasattr(table, "iloc") else None


def entry_labels(vector: Any) -> Labels:
    """The keys of a dict, or the index of a series."""
    if isinstance(vector, Mapping):
        return list(vector)
    return row_labels(vector) if getattr(vector, "ndim", None) == 1 else None


def as_names(labels: Labels) -> tuple[str, ...] | None:
    """Labels as the names of inputs. Numbers, which pandas gives by default, name nothing."""
    if not labels or not all(isinstance(label, str) for label in labels):
        return None
    return tuple(map(_text, labels))


def _text(label: Any) -> str:
    return str(label).strip()  # a header that was typed as "a, b" holds " b"


def _is_arrow(table: Any) -> bool:
    return isinstance(getattr(table, "column_names", None), list)


def _is_records(table: Any) -> bool:
    return isinstance(table, list | tuple) and bool(table) and entry_labels(table[0]) is not None


def _is_default(labels: Sequence[Any]) -> bool:
    return list(labels) == list(range(len(labels)))


def _listed(labels: Sequence[Any]) -> str:
    return ", ".join(map(repr, labels[:12])) + (", ..." if len(labels) > 12 else "")


def positions(labels: Sequence[Any], wanted: Sequence[Any], name: str, kind: str) -> list[int]:
    """Where each of ``wanted`` stands among ``labels``, which an error calls ``kind``."""
    texts, own = [_text(label) for label in labels], [_text(label) for label in wanted]
    counts, places = Counter(texts), {text: i for i, text in enumerate(texts)}
    if missing := [label for label, text in zip(wanted, own) if text not in places]:
        raise ValueError(f"{name} has no {kind} {_listed(missing)}; it has {_listed(labels)}.")
    others = places.keys() - set(own)
    for label, text in zip(wanted, own):
        if counts[text] > 1:
            raise ValueError(f"{name} has the {kind} {label!r} more than once.")
        if f"{text}.1" in others:
            raise ValueError(
                f"{name} has the {kind} {label!r} and also '{text}.1', which is how pandas reads a "
                "repeated heading. Drop the one that is not meant."
            )
    return [places[text] for text in own]


def read_table(table: Any, name: str, wanted: Labels = None) -> ArrayLike:
    """A table's ``wanted`` columns, or all of them, as an ``n x d`` tensor in their own precision.

    An array without labels comes back as it is. With ``wanted``, a series is one point if its
    index has the inputs' names, and otherwise the column that its own name says.
    """
    if isinstance(table, Tensor):
        return table
    if wanted and (entries := entry_labels(table)) is not None and not isinstance(table, Mapping):
        if len(wanted) > 1 or wanted[0] in entries:
            positions(entries, wanted, name, "entry")
            table = [table]
        else:
            table = {getattr(table, "name", None) or wanted[0]: table}
    labels = column_labels(table)
    if labels is None or not (labels or wanted):
        return table
    if wanted is None and len(set(labels)) < len(labels):
        return table  # only their positions tell such columns apart
    rows, columns = None, []
    for i in positions(labels, wanted, name, "column") if wanted else range(len(labels)):
        label = labels[i]
        cells = [record.get(label) for record in table] if _is_records(table) else table[label]
        where, own = f"Column {label!r} of {name}", None
        if isinstance(table, Mapping):  # whose columns may each have their own order
            own = entry_labels(cells)
            cells = list(cells.values()) if isinstance(cells, Mapping) else cells
        rows = rows or own
        columns.append(in_order(_numbers(cells, where), own, rows, where, "the columns before it"))
        if len(columns[-1]) != len(columns[0]):
            raise ValueError(
                f"{where} has {len(columns[-1])} rows, but those before it have {len(columns[0])}."
            )
    same = len({column.dtype for column in columns}) == 1
    return torch.stack(
        [c.to(columns[0].device, None if same else torch.float64) for c in columns], 1
    )


def _numbers(cells: Any, where: str) -> Tensor:
    """One column, or an error that names its first cell that is no finite number."""
    numbers = cells
    tensors = isinstance(cells, Tensor) or (isinstance(cells, list) and tensors_in(cells[:1]))
    if not tensors and np.asarray(cells).dtype.kind not in "biufc":
        numbers = [_number(c, where, i, cells) for i, c in enumerate(np.atleast_1d(cells))]
    column = torch.atleast_1d(as_tensor(numbers, where, dtype=None))
    if column.shape[1:].numel() != 1:
        raise ValueError(
            f"{where} must have one number a row, but has shape {tuple(column.shape)}."
        )
    column = column.flatten()
    for i in (~column.isfinite()).nonzero().flatten().tolist():
        cause = "is empty (NaN)" if column[i].isnan() else f"has {column[i].item()}"
        raise ValueError(f"{where} must be finite, but {cause} in {_row(i, cells)}.")
    return column


def _number(cell: Any, where: str, i: int, cells: Any) -> float:
    """One cell of text makes its whole column text, so numbers are told apart from it here."""
    text = str(cell).strip()
    if text in ("", "None", "<NA>"):
        return np.nan
    try:
        return float(text if isinstance(cell, np.generic) else cell)
    except (TypeError, ValueError):
        raise ValueError(
            f"{where} has {text!r}, which is no number, in {_row(i, cells)}."
        ) from None


def _row(i: int, cells: Any) -> str:
    rows = row_labels(cells)
    return f"row {i}" if rows is None or rows[i] == i else f"row {i} (labelled {rows[i]!r})"


def in_order(values: ArrayLike, own: Labels, rows: Labels, name: str, other: str) -> ArrayLike:
    """``values``, whose rows are labelled ``own``, in the order of the ``rows`` of ``other``."""
    if own is None or rows is None or len(own) != len(rows) or list(own) == list(rows):
        return values
    places = {label: i for i, label in enumerate(own)}
    # Labels 0, 1, 2, ... may be the rows' own, or only what a new series is given.
    if (
        len(places) < len(own)
        or places.keys() != set(rows)
        or _is_default(own)
        or _is_default(rows)
    ):
        raise ValueError(
            f"{name} has rows labelled {_listed(own[:4])}, ... and {other} {_listed(rows[:4])}, "
            "..., so which belong together is not clear. To pair them by label, use "
            ".loc[other.index]; to pair them by position, use .to_numpy()."
        )
    return as_tensor(values, name, dtype=None)[[places[label] for label in rows]]


def read_values(values: Any, rows: Labels, name: str, other: str, wanted: Labels = None) -> Any:
    """A series or a table as a tensor, in the order of ``rows``. Anything else stays as it is."""
    own = row_labels(values)
    if column_labels(values) is None:
        found = values if own is None else _numbers(values, name)
    else:
        found = read_table(values, name, wanted)
    return in_order(found, own, rows, name, other)


def aligned(
    names: Labels, X: ArrayLike, Y: ArrayLike, Yvar: ArrayLike = None, where: str = ""
) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
    """Nodes, values and variances without their labels, with rows and columns that correspond.

    Each keeps its precision, and one that has no labels comes back as it is.

    Args:
        names: The measure's names, which pick the columns of ``X``.
        X: The nodes.
        Y: The values, which follow the rows of ``X``.
        Yvar: Their variances, which follow those rows, and the columns of ``Y`` if they have them.
        where: Follows the arrays' names in an error.
    """
    used = {n: X[n] for n in names if n in X} if names and isinstance(X, Mapping) else X
    nodes, rows = read_table(X, f"X{where}", names), row_labels(used)
    if rows is not None and isinstance(nodes, Tensor) and len(rows) != len(nodes):
        rows = None  # a series that is one point
    values = read_values(Y, rows, f"Y{where}", "X")
    outputs, own = column_labels(Y) or (), column_labels(Yvar) or entry_labels(Yvar) or ()
    shared = outputs if as_names(outputs) and set(outputs) & set(own) else None
    if shared and column_labels(Yvar) is None:  # a series with one variance for each output
        Yvar = [Yvar]
    other = "X" if rows else "Y"
    return nodes, values, read_values(Yvar, rows or row_labels(Y), f"Yvar{where}", other, shared)


def by_label(**given: Any) -> tuple[tuple[str, ...] | None, list[Any]]:
    """The inputs' names, and vectors or square matrices in the order of the first with labels."""
    labels = {key: entry_labels(value) or column_labels(value) for key, value in given.items()}
    first = next((key for key in given if labels[key]), None)
    if first is None:
        return None, list(given.values())
    order = labels[first] or ()
    for own in labels.values():
        positions(order, own or (), first, "entry")
    return as_names(order), [arranged(value, order, key) for key, value in given.items()]


def arranged(value: Any, order: Sequence[Any], name: str) -> ArrayLike:
    """The entries ``order`` of a labelled vector, or those rows and columns of a square table."""
    if (entries := entry_labels(value)) is not None:
        if any(isinstance(value[label], Mapping) for label in entries):  # a dict of rows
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
    rows = columns if rows is None or (_is_default(rows) and as_names(columns)) else rows
    if len(rows) != len(matrix):
        raise ValueError(
            f"{name} has {len(matrix)} rows without labels, and the columns {_listed(columns)}. "
            "It must be square, or have the inputs' names as its index."
        )
    return matrix[positions(rows, order, name, "row")]
