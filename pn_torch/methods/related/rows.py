"""The rows t as a user gives them: features, or plain labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pn_torch.measures import Empirical, Measure, Product
from pn_torch.measures.composite import product
from pn_torch.measures.labels import Names, as_names, positions
from pn_torch.measures.reading import read_table
from pn_torch.measures.scores import factors_of
from pn_torch.measures.tables import column_labels, columns_at, series_name
from pn_torch.tensors import EPS, TINY, as_points, distances, farthest_first, on_host

# A feature is read on a log scale if it spans this ratio, and is so much more evenly spread there.
_DECADE, _MORE_EVEN = 10.0, 2.0


@dataclass(frozen=True, eq=False)
class Rows:
    """``D`` rows. A node of a run is a point x followed by its row's ``columns``.

    Attributes:
        columns: ``D x p`` features, or for labels the ``D x 1`` indices.
        labels: The labels, if the rows have no features.
        names: Those of the columns.
        whole: Whether the features were given as integers.
    """

    columns: Tensor
    labels: tuple[Any, ...] | None = None
    names: Names = None
    whole: bool = False

    @classmethod
    def of(cls, at: Any, device: torch.device) -> Rows:
        """From a tensor, an array, a table, or a list of labels."""
        names = as_names(column_labels(at) or [series_name(at)])
        if (labels := _labels(at)) is not None:
            positions(labels, labels, "at", "label")  # refuses one that repeats
            indices = torch.arange(len(labels), dtype=torch.float64, device=device)
            return cls(indices.unsqueeze(-1), tuple(labels), names)
        table = read_table(at, "at", names)
        columns = as_points(table, "at").detach().to(device)
        if columns.ndim > 2 or not columns.numel():
            raise ValueError(
                "at must have one row of features, or one label, for each integral, but has shape "
                f"{tuple(columns.shape)}."
            )
        given = table if isinstance(table, Tensor) else np.asarray(table)
        return cls(columns, None, names, "int" in str(given.dtype))

    def form(self) -> dict[str, Any]:
        """As text and numbers, for a file."""
        labels = self.labels and [str(label) for label in self.labels]
        return {"columns": self.columns, "labels": labels, "names": self.names, "whole": self.whole}

    @classmethod
    def from_form(cls, form: dict[str, Any]) -> Rows:
        labels, names = (form[key] and tuple(form[key]) for key in ("labels", "names"))
        return cls(form["columns"], labels, names, form["whole"])

    def __len__(self) -> int:
        return len(self.columns)

    def joint(self, measure: Measure) -> Measure:
        """The measure of a node: ``measure`` on x, and equal weights on the rows."""
        return Product(measure, Empirical(self.columns).named(self.names))

    def read(self, T: Any, name: str = "T") -> Tensor:
        """The ``n x p`` columns for a user's ``n`` features or labels."""
        if self.labels is None:
            return as_points(read_table(T, name, self.names), name, self.columns.shape[-1])
        given = _cells(T, self.names)
        if given is None:
            raise ValueError(f"{name} must list one label for each point, since at has labels.")
        kinds = list(dict.fromkeys(given))
        places = dict(zip(kinds, positions(self.labels, kinds, "at", "label")))
        return self.columns[[places[label] for label in given]]

    def argument(self, columns: Any) -> Any:
        """What f takes for the ``[n] x p`` columns of nodes, as a tensor or as an array."""
        is_tensor = isinstance(columns, Tensor)
        if self.labels is None and not self.whole:
            return columns
        whole = columns.round().long() if is_tensor else columns.round().astype(np.int64)
        if self.labels is None:
            return whole
        found = [self.labels[i] for i in whole.reshape(-1).tolist()]
        return found[0] if whole.ndim == 1 else found if is_tensor else np.array(found)

    def describe(self, row: int) -> str:
        """What to call a row in print."""
        if self.labels is not None:
            return str(self.labels[row])
        own, rounding = self.columns[row], EPS * self.columns.abs().amax(0) * ~self.logarithmic
        values = [f"{value:.4g}" for value in own.where(own.abs() > rounding, 0.0).tolist()]
        if self.names:
            return ", ".join(f"{name} = {value}" for name, value in zip(self.names, values))
        return "t = " + (values[0] if len(values) == 1 else f"({', '.join(values)})")

    @cached_property
    def logarithmic(self) -> Tensor:
        """``p`` flags for the features that the user has spaced on a log scale."""

        def is_geometric(levels: Tensor) -> bool:
            if len(levels) < 4 or levels[0] <= 0 or levels[-1] < _DECADE * levels[0]:
                return False
            return _MORE_EVEN * _unevenness(levels.log()) < _unevenness(levels)

        flags = [is_geometric(column.unique()) for column in self.columns.mT]
        return torch.tensor(flags, device=self.columns.device)

    def chart(self, Z: Tensor) -> Tensor:
        """Nodes as the fit sees them, with logarithms in the place of those features."""
        if not self.logarithmic.any():
            return Z
        X, T = Z.tensor_split([-len(self.logarithmic)], -1)
        # Below the least row the logarithm goes on as its tangent, so any number has a place.
        least = self.columns.amin(0).where(self.logarithmic, 1.0)
        logs = T.maximum(least).log() + (T / least - 1).clamp_max(0)
        return torch.cat([X, logs.where(self.logarithmic, T)], -1)

    def slopes(self, Z: Tensor) -> Tensor:
        """The derivatives of the nodes' columns in those of :meth:`chart`."""
        X, T = Z.detach().tensor_split([-len(self.logarithmic)], -1)
        own = T.maximum(self.columns.amin(0)).where(self.logarithmic, 1.0)
        return torch.cat([torch.ones_like(X), own], -1)

    def charted(self) -> Rows:
        """The rows as the fit sees them."""
        return replace(self, columns=self.chart(self.columns))


def _unevenness(levels: Tensor) -> float:
    """The largest distance of sorted values from an even grid, as a share of their range."""
    even = torch.linspace(0, 1, len(levels)).to(levels)
    return ((levels - levels[0]) / (levels[-1] - levels[0]) - even).abs().max().item()


def _cells(given: Any, names: Names = None) -> list[Any] | None:
    """The entries of a vector or of one column, or ``None`` for anything else."""
    if (labels := column_labels(given)) is not None:
        places = positions(labels, names, "T", "column") if names else range(len(labels))
        if len(places) != 1:
            return None
        given = columns_at(given, labels, places)[0]
    if isinstance(given, Tensor):
        given = given.tolist()
    cells = np.asarray(given, dtype=object)
    return cells.reshape(-1).tolist() if cells.ndim < 2 or cells.shape[1:] == (1,) else None


def _labels(at: Any) -> Sequence[Any] | None:
    """The labels, if ``at`` is one column that holds text."""
    cells = None if isinstance(at, Tensor) else _cells(at)
    return cells if cells and any(isinstance(cell, str) for cell in cells) else None


def split(joint: Measure) -> tuple[Measure, Tensor]:
    """The measure on x and the rows' columns, from :meth:`Rows.joint`."""
    *own, rows = factors_of(joint)
    assert isinstance(rows, Empirical)
    return product(own), rows.points


def crossed(X: Tensor, columns: Tensor) -> Tensor:
    """``D x N x (d + p)`` nodes: each of ``N`` points in each of ``D`` rows."""
    shape = len(columns), len(X), -1
    return torch.cat([X.expand(shape), columns.unsqueeze(1).expand(shape)], -1)


def scaled(T: Tensor, columns: Tensor) -> Tensor:
    """``T`` in the units in which each of the rows' ``columns`` spans 0 to 1."""
    lower, upper = columns.aminmax(dim=0)
    return (T - lower) / (upper - lower).where(upper - lower > TINY, 1.0)


def nearest_row(T: Tensor, columns: Tensor) -> Tensor:
    """For each of ``n x p`` features, the index of the closest row."""
    found = KDTree(on_host(scaled(columns, columns))).query(on_host(scaled(T, columns)))[1]
    return torch.as_tensor(found, device=T.device)


def halves(columns: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """Some ``rows``, cut in two across the feature in which they spread most."""
    own = columns[rows]
    widest = (own.amax(0) - own.amin(0)).argmax()
    return rows[own[:, widest].argsort(stable=True)].tensor_split(2)


def anchors(columns: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Up to ``count`` rows, each the farthest from the others, and how many each stands for."""
    places = scaled(columns, columns)
    rows = [int(np.random.default_rng(seed).integers(len(columns)))]
    rows += farthest_first(places, places[rows], count - 1)
    return columns[rows], distances(places, places[rows]).argmin(-1).bincount().to(columns)
