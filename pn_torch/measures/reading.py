"""The one reader of tables: by label, and never by position."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.labels import (
    Categories,
    heading,
    is_default,
    label_text,
    listed,
    positions,
)
from pn_torch.measures.tables import (
    Labels,
    column_labels,
    columns_at,
    entry_labels,
    is_series,
    is_xarray,
    row_labels,
    series_name,
    upright,
)
from pn_torch.tensors import ArrayLike, as_tensor, tensors_in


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
        rows, column = rows or own, as_column(cells, where, source, finite)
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
    sites = {heading(label).partition("[")[0] for label in wanted if label not in table}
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
        columns.append(as_column(column, where, array, True).double())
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
            f"{_row(i, source)}. Its labels are {listed(list(codes))}.{hint}"
        )

    return np.array([code(i, cell) for i, cell in enumerate(cells)], dtype=np.float64)


def as_column(cells: Any, where: str, source: Any, finite: bool) -> Tensor:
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
    if len(places) < len(own) or places.keys() != set(rows) or is_default(own) or is_default(rows):
        raise ValueError(
            f"{name} has rows labelled {listed(own[:4])}, ... and {other} {listed(rows[:4])}, "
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
        values = as_column(values, name, values, finite)
    return in_order(values, own, rows, name, other)
