"""Gradients as a user gives them, matched by label to the nodes, the outputs and the inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.labels import (
    Names,
    as_names,
    input_names,
    output_names,
    permutation,
    positions,
)
from pn_torch.measures.reading import read_values
from pn_torch.measures.tables import (
    Labels,
    column_labels,
    entry_labels,
    is_series,
    is_xarray,
    row_labels,
    upright,
)
from pn_torch.tensors import as_tensor


def as_gradients(
    G: Any,
    shape: tuple[int, int, int],
    inputs: Names,
    X: Any = None,
    Y: Any = None,
    outputs: Names = None,
    name: str = "gradients",
) -> Tensor:
    """``n x m x d`` derivatives without a graph, which are NaN where they are not known.

    Args:
        G: An array, which may lack dimensions of length 1; a table with a column for each input
            that has derivatives; or a dict of either by output. One point's table has a row for
            each output.
        shape: ``n``, ``m`` and ``d``.
        inputs: The inputs' names.
        X: The nodes as they were given, whose labels order the rows.
        Y: Likewise the values, whose order of outputs an array follows.
        outputs: The outputs' names, in the order that is wanted.
        name: What an error calls ``G``.
    """
    (n, _, d), given = shape, None if Y is None else output_names(Y, X)
    wanted, rows = outputs or given, row_labels(upright(X, inputs)) if n > 1 else None
    G = _by_output(upright(G, inputs), wanted, inputs, n == 1)
    if isinstance(G, _ByOutput):
        places = positions(wanted or (), list(G), "The values", "output")
        parts = [_array(part, (n, 1, d), inputs, X, rows, name) for part in G.values()]
        found = parts[0].new_full(shape, math.nan)
        found[:, places] = torch.cat(parts, 1)
    else:
        found = _array(G, shape, inputs, X, rows, name)
        if given and wanted and given != wanted:
            found = found[:, permutation(given, wanted, "Y", "column")]
    return found.where(found.isfinite(), math.nan)


class _ByOutput(dict[Any, Any]):
    """Each output's gradients, by its name."""


def _by_output(G: Any, outputs: Names, inputs: Names, single: bool) -> Any:
    def are_outputs(labels: Labels) -> bool:
        texts = {str(label).strip() for label in labels or ()}
        return bool(texts & set(outputs or ())) and not texts <= set(inputs or ())

    if isinstance(G, Mapping):
        return _ByOutput(G) if are_outputs(list(G)) else G
    if is_xarray(G):
        for dim in (dim for dim in G.dims[:-1] if dim in G.indexes):
            if are_outputs(labels := G.indexes[dim].tolist()) and (single or G.ndim == 3):
                return _ByOutput({label: G.sel({dim: label}) for label in labels})
    elif single and not is_series(G) and are_outputs(labels := row_labels(G)):
        return _ByOutput({label: G.loc[label] for label in labels or ()})
    return G


def _array(
    G: Any, shape: tuple[int, int, int], inputs: Names, X: Any, rows: Labels, name: str
) -> Tensor:
    G, (n, m, d) = upright(G, inputs), shape
    if n == 1 and is_series(G) and as_names(entry_labels(G)):
        G = [G]
    labels, own = as_names(column_labels(G)), input_names(X)
    if inputs and labels:
        places = positions(inputs, labels, f"For the columns of {name}, the measure", "input")
        columns = as_tensor(read_values(G, rows, name, "X", labels, finite=False), name)
        G = columns.new_full((*columns.shape[:-1], d), math.nan)
        G[..., places] = columns
    elif inputs and own and [label for label in own if label in inputs] != list(inputs):
        raise ValueError(
            f"X has the columns {list(own)} and the measure the inputs {list(inputs)}, so the "
            f"order of {name} is not clear. Give it labels too, or put X in the measure's order."
        )
    else:
        G = read_values(G, rows, name, "X", finite=False)
    if isinstance(G, list | tuple) and not all(isinstance(part, Tensor) for part in G):
        with suppress(TypeError, ValueError):  # None stands for NaN
            G = np.array(G, dtype=np.float64)
    found = as_tensor(G, name).detach()
    if [size for size in found.shape if size != 1] != [size for size in shape if size != 1]:
        short = shape[n == 1 :] if m > 1 else (n, d)[n == 1 :]
        raise ValueError(
            f"{name} must have shape {short}: the derivatives of {m} output(s) in {d} input(s) at "
            f"{n} point(s), with NaN for any that is not known. It has shape {tuple(found.shape)}."
        )
    return found.reshape(shape)
