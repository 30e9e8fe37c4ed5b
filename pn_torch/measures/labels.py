"""The one reader of what carries labels: by label, and never by position."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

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
    series_name,
    upright,
)
from pn_torch.tensors import ArrayLike, as_tensor, tensors_in

Names: TypeAlias = tuple[str, ...] | None

#: For each categorical input by its column, the label that each number there stands for.
Categories: TypeAlias = dict[int, dict[float, Any]]


class Columns(tuple[str, ...]):
    """The names of some inputs, if they have any, which also know the inputs' ``categories``."""

    categories: Categories


def with_categories(names: Names, categories: Categories) -> Names:
    """``names``, such that :func:`read_table` turns labels into their numbers."""
    if not categories:
        return names
    columns = Columns(names or ())
    columns.categories = categories
    return columns


def label_text(label: Any) -> str:
    """A category's label as a file or a table of text has it."""
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return str(getattr(label, "__name__", label))


def as_names(labels: Labels) -> Names:
    """Labels as the names of inputs. Numbers, which pandas gives by default, name nothing."""
    if not labels or not all(isinstance(label, str) for label in labels):
        return None
    return tuple(map(_text, labels))


def input_names(X: Any) -> Names:
    """The names that a table's columns give to the inputs, unless they repeat."""
    return None if isinstance(X, Tensor) else _distinct(as_names(column_labels(X)))


def output_names(Y: Any, X: Any = None) -> Names:
    """The names of the outputs whose values at ``X`` are ``Y``, unless they repeat.

    They are the name of a series, or any labels of columns but 0, 1, 2, ..., such as times.
    """
    labels = column_labels(upright(Y, None, X))
    if labels is None:
        return as_names([series_name(Y)])
    return None if _is_default(labels) else _distinct(tuple(map(_text, labels)))


def _distinct(names: Names) -> Names:
    return names if names and len(set(names)) == len(names) else None


def _text(label: Any) -> str:
    return str(label).strip()  # a header that was typed as "a, b" holds " b"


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


def permutation(labels: Sequence[Any], wanted: Sequence[Any], name: str, kind: str) -> list[int]:
    """As :func:`positions`, where no label may be left over."""
    order = positions(labels, wanted, name, kind)
    if others := [labels[i] for i in sorted(set(range(len(labels))) - set(order))]:
        raise ValueError(
            f"{name} has the {kind} {_listed(others)}, where only {_listed(wanted)} belong."
        )
    return order


def read_table(table: Any, name: str, wanted: Labels = None, finite: bool = True) -> ArrayLike:
    """A table's ``wanted`` columns, or all of them, as an ``n x d`` tensor in their own precision.

    An array without labels comes back as it is. With ``wanted``, a series is one point if its
    index has the inputs' names, and otherwise the column that its own name says. With ``finite``,
    a cell that is empty or infinite is refused with its place.
    """
    if isinstance(table, Tensor):
        return table
    table, categories = upright(table, wanted), getattr(wanted, "categories", {})
    if wanted and is_series(table):
        entries = entry_labels(table)
        if entries is not None and (len(wanted) > 1 or wanted[0] in entries):
            positions(entries, wanted, name, "entry")
            table = [table]
        elif len(wanted) == 1:
            table = {series_name(table) or wanted[0]: table}
    if wanted and isinstance(table, Mapping):
        table = _by_entry(table, wanted, name)
    labels = column_labels(table)
    if labels is None or not (labels or wanted):
        return _coded_array(table, name, categories) if categories else table
    if not wanted and len(set(labels)) < len(labels):
        return table  # only their positions tell such columns apart
    places = positions(labels, wanted, name, "column") if wanted else range(len(labels))
    if is_xarray(table) and table.ndim > 2:  # a batch
        return as_tensor(table, name, dtype=None)[..., list(places)]
    rows, columns = None, []
    for column_index, (i, cells) in enumerate(zip(places, columns_at(table, labels, places))):
        where, own, source = f"Column {labels[i]!r} of {name}", None, table
        if isinstance(table, Mapping):  # whose columns may each have their own order
            own, source = entry_labels(cells), cells
            cells = list(cells.values()) if isinstance(cells, Mapping) else cells
        if column_index in categories:
            cells = _codes(cells, where, source, categories[column_index])
        rows, column = rows or own, _numbers(cells, where, source, finite)
        columns.append(in_order(column, own, rows, where, "the columns before it"))
        if len(columns[-1]) != len(columns[0]):
            raise ValueError(
                f"{where} has {len(columns[-1])} rows, but those before it have {len(columns[0])}."
            )
    same = len({column.dtype for column in columns}) == 1
    return torch.stack(
        [c.to(columns[0].device, None if same else torch.float64) for c in columns], 1
    )


def _by_entry(table: Mapping[Any, Any], wanted: Sequence[Any], name: str) -> Mapping[Any, Any]:
    """``table``, with the columns "w[0]", "w[1]", ... from the ``n x ...`` array of a site "w"."""
    sites = {_text(label).partition("[")[0] for label in wanted if label not in table}
    columns = dict(table)
    for key in sites & table.keys():
        array = as_tensor(table[key], f"Site {key!r} of {name}", dtype=None)
        for index in np.ndindex(array.shape[1:]) if array.ndim > 1 else ():
            columns[f"{key}[{','.join(map(str, index))}]"] = array[:, *index]
    return columns if len(columns) > len(table) else table


def _coded_array(array: Any, name: str, categories: Categories) -> ArrayLike:
    """An array without headings. A categorical column may hold its labels, or their numbers."""
    if getattr(getattr(array, "dtype", None), "kind", "O") in "biuf" or tensors_in(array):
        return array
    cells = np.array(array, dtype=object)
    cells = cells.reshape(-1, 1) if cells.ndim < 2 else cells
    if cells.ndim > 2 or cells.shape[-1] <= max(categories):
        return array  # whose shape is refused
    columns = []
    for i, column in enumerate(cells.T.tolist()):
        where = f"Column {i} of {name}"
        if i in categories and not all(isinstance(cell, Real) for cell in column):
            column = _codes(column, where, array, categories[i])
        columns.append(_numbers(column, where, array, True).double())
    return torch.stack(columns, 1)


def _codes(cells: Any, where: str, source: Any, labels: dict[float, Any]) -> np.ndarray:
    """The numbers that stand for a column's labels, which may have passed through a text file."""
    if not isinstance(cells, list):
        cells = np.atleast_1d(np.asarray(cells, dtype=object)).tolist()
    codes = {label: code for code, label in labels.items()}
    texts = {label_text(label): code for code, label in labels.items()}

    def code(i: int, cell: Any) -> float:
        cell = cell.item() if isinstance(cell, np.generic | Tensor) else cell
        text = label_text(cell)
        empty = text in ("nan", "None", "<NA>") and not isinstance(cell, str | bytes)
        if isinstance(cell, Hashable) and cell in codes:
            return codes[cell]
        for key in () if empty else (text, text.strip()):
            if key in texts:
                return texts[key]
        if isinstance(cell, float):  # which may have been rounded to single precision
            for label in codes:
                if isinstance(label, float) and math.isclose(cell, label, rel_tol=2e-7):
                    return codes[label]
        hint = " pandas reads 'NA' and 'None' as empty unless keep_default_na=False." * empty
        raise ValueError(
            f"{where} {'is empty' if empty else f'has the unknown label {cell!r}'} in "
            f"{_row(i, source)}. Its labels are {_listed(list(codes))}.{hint}"
        )

    return np.array([code(i, cell) for i, cell in enumerate(cells)], dtype=np.float64)


def _numbers(cells: Any, where: str, source: Any, finite: bool) -> Tensor:
    """One column of ``source``, or an error that names its first cell that is no number."""
    numbers = cells
    tensors = isinstance(cells, Tensor) or (isinstance(cells, list) and tensors_in(cells[:1]))
    if not tensors and np.asarray(cells).dtype.kind not in "biufc":
        numbers = [_number(c, where, i, source) for i, c in enumerate(np.atleast_1d(cells))]
    column = torch.atleast_1d(as_tensor(numbers, where, dtype=None))
    if column.shape[1:].numel() != 1:
        raise ValueError(
            f"{where} must have one number a row, but has shape {tuple(column.shape)}."
        )
    column = column.flatten()
    for i in (~column.isfinite()).nonzero().flatten().tolist() if finite else ():
        cause = "is empty (NaN)" if column[i].isnan() else f"has {column[i].item()}"
        raise ValueError(f"{where} must be finite, but {cause} in {_row(i, source)}.")
    return column


def _number(cell: Any, where: str, i: int, source: Any) -> float:
    """One cell of text makes its whole column text, so numbers are told apart from it here."""
    text = str(cell).strip()
    if text in ("", "None", "<NA>"):
        return np.nan
    try:
        return float(text if isinstance(cell, np.generic) else cell)
    except (TypeError, ValueError):
        raise ValueError(
            f"{where} has {text!r}, which is no number, in {_row(i, source)}."
        ) from None


def _row(i: int, source: Any) -> str:
    rows = row_labels(source)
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


def read_values(
    values: Any, rows: Labels, name: str, other: str, wanted: Labels = None, finite: bool = True
) -> Any:
    """A series or a table as a tensor, in the order of ``rows``. Anything else stays as it is."""
    own = row_labels(values)
    if column_labels(values) is not None:
        values = read_table(values, name, wanted, finite)
    elif own is not None and is_series(values):
        values = _numbers(values, name, values, finite)
    return in_order(values, own, rows, name, other)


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
    shared = columns if not by_row and set(columns or ()) & set(map(_text, own)) else None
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
    labels = tuple(map(_text, column_labels(Y) or ()))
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
    if len(labels) == 1 or (numbered and set(map(_text, labels)) != set(outputs or ())):
        return _numbers(value, "The value", value, finite=False)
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
    rows = columns if rows is None or (_is_default(rows) and as_names(columns)) else rows
    if len(rows) != len(matrix):
        raise ValueError(
            f"{name} has {len(matrix)} rows without labels, and the columns {_listed(columns)}. "
            "It must be square, or have the inputs' names as its index."
        )
    return matrix[positions(rows, order, name, "row")]
