"""Where the containers of pandas, Polars, xarray and Arrow keep their labels.

None of them is imported. A table is a data frame, a ``DataArray`` with a coordinate on its last
dimension, a ``Dataset``, a structured array, a dict of columns or a list of dicts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Labels: TypeAlias = Sequence[Any] | None


def column_labels(table: Any) -> Labels:
    """The labels of a table's columns, or ``None`` for what is no table."""
    if isinstance(table, Mapping):
        return list(table)
    if is_series(table):
        return None
    if is_xarray(table):
        return _coordinate(table, -1) if table.ndim else None
    if _is_records(table):
        return list(
            dict.fromkeys(label for record in table for label in entry_labels(record) or ())
        )
    if fields := getattr(getattr(table, "dtype", None), "names", None):
        return list(fields)
    columns = getattr(table, "column_names" if _is_arrow(table) else "columns", None)
    return None if columns is None else list(columns)


def row_labels(table: Any) -> Labels:
    """The labels of the rows of a table or a series, or the first among a dict's columns."""
    if isinstance(table, Mapping):
        return next(filter(None, map(entry_labels, table.values())), None)
    if is_xarray(table):
        return _coordinate(table, 0) if table.ndim in (1, 2) else None
    return table.index.tolist() if hasattr(table, "iloc") else None


def entry_labels(vector: Any) -> Labels:
    """The keys of a dict, or the index of a series."""
    if isinstance(vector, Mapping):
        return list(vector)
    return row_labels(vector) if is_series(vector) else None


def point_labels(X: Any) -> Labels:
    """The labels of a table's columns, or of the entries of one point."""
    return column_labels(X) or entry_labels(X)


def series_name(series: Any) -> str | None:
    """What a series is called. A number, as pandas gives a row or a column, is no name."""
    name = getattr(series, "name", None) if is_series(series) else None
    return name if isinstance(name, str) and name else None


def is_series(value: Any) -> bool:
    """Whether ``value`` is a vector of one of these libraries, with labels or without."""
    return hasattr(type(value), "to_numpy") and len(getattr(value, "shape", ())) == 1


def is_xarray(value: Any) -> bool:
    """Whether ``value`` is a ``DataArray`` or a ``Dataset``."""
    return hasattr(type(value), "coords") and hasattr(type(value), "dims")


def as_dict(vector: Any) -> Mapping[Any, Any]:
    """A labelled vector's entries."""
    if isinstance(vector, Mapping):
        return vector
    return dict(zip(entry_labels(vector) or (), vector.to_numpy()))


def columns_at(table: Any, labels: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """The cells of the columns at ``places`` among the table's ``labels``."""
    if _is_records(table):
        records = [as_dict(record) for record in table]
        return [[record.get(labels[i]) for record in records] for i in places]
    if is_xarray(table) and not isinstance(table, Mapping):
        array = table.to_numpy()
        return [array[..., i] for i in places]
    return [table[labels[i]] for i in places]


def upright(table: Any, wanted: Labels, like: Any = None) -> Any:
    """``table`` with a row for each point, since xarray knows its dimensions by name alone.

    The columns lie along the coordinate that has the ``wanted`` labels, or across the dimension
    that holds the rows of ``like``. A dataset's columns may be among its coordinates.
    """
    if not is_xarray(table):
        return table
    if hasattr(type(table), "data_vars"):
        return {
            key: table[key] for key in [*table, *(k for k in wanted or () if k in table.coords)]
        }
    for i, dim in reversed(list(enumerate(table.dims))):
        if wanted and set(wanted) & set(_coordinate(table, i) or ()):
            return table.transpose(..., dim)
    if is_xarray(like) and table.ndim == 2 and table.dims[1] == next(iter(like.dims), None):
        return table.T
    return table


def _coordinate(array: Any, axis: int) -> Labels:
    index = array.indexes.get(array.dims[axis])
    return None if index is None else index.tolist()


def _is_arrow(table: Any) -> bool:
    return isinstance(getattr(table, "column_names", None), list)


def _is_records(table: Any) -> bool:
    return isinstance(table, list | tuple) and bool(table) and entry_labels(table[0]) is not None
