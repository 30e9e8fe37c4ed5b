"""Draws as samplers return them: an array, a table, or a dict of sites with their own shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.labels import Names, input_names
from pn_torch.measures.reading import read_table
from pn_torch.measures.tables import is_xarray, series_name
from pn_torch.tensors import as_tensor


class Layout(NamedTuple):
    """How draws came.

    Attributes:
        leading: The shape that counts them: ``(n,)`` or ``(chains, n)``.
        sites: Each site's name and shape, if they came in a dict.
        names: The names of their columns.
    """

    leading: tuple[int, ...]
    sites: tuple[tuple[str, tuple[int, ...]], ...]
    names: Names

    def flat(self, given: Any, name: str, leading: tuple[int, ...] | None = None) -> Tensor:
        """The rows of something that is laid out as the draws are, or is a matrix already."""
        leading = self.leading if leading is None else leading
        if not (isinstance(given, Mapping) and self.sites):
            found = _array(read_table(given, name, self.names), name)
            if found.shape[: len(leading)] != leading and found.shape[:1] != (math.prod(leading),):
                raise ValueError(f"{name} has shape {tuple(found.shape)}, for {leading} draws.")
            return found.reshape(math.prod(leading), -1)
        parts = []
        for key, shape in self.sites:
            if key not in given:
                raise ValueError(f"{name} has no site {key!r}; it has {list(given)}.")
            part = _array(given[key], f"Site {key!r} of {name}")
            if part.shape != (*leading, *shape):
                raise ValueError(
                    f"Site {key!r} of {name} has shape {tuple(part.shape)}, where "
                    f"{(*leading, *shape)} belongs."
                )
            parts.append(part.reshape(math.prod(leading), math.prod(shape)).double())
        return torch.cat([part.to(parts[0].device) for part in parts], -1)


def split(X: Any, sites: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, Any]:
    """``... x d`` points, as a tensor or an array, site by site."""
    ends = np.cumsum([0, *(math.prod(shape) for _, shape in sites)]).tolist()
    return {
        key: X[..., start:stop].reshape((*X.shape[:-1], *shape))
        for (key, shape), start, stop in zip(sites, ends, ends[1:])
    }


def layout_of(samples: Any, grouped: bool | None) -> Layout:
    """That of ``samples``. Unless ``grouped`` says, their shapes tell whether chains come first."""
    if not isinstance(samples, Mapping):
        found = _array(read_table(samples, "samples"), "samples")
        grouped = found.ndim == 3 if grouped is None else grouped
        if not 1 <= found.ndim - grouped <= 2:
            raise ValueError(
                f"samples must be n x d or chains x n x d, but has shape {tuple(found.shape)}."
            )
        names = input_names(samples) or ((name,) if (name := series_name(samples)) else None)
        return Layout(tuple(found.shape[: 1 + grouped]), (), names)
    if not samples or not all(isinstance(key, str) for key in samples):
        raise ValueError(f"samples must map the names of sites to draws, but has {list(samples)}.")
    parts = {key: _array(value, f"Site {key!r}") for key, value in samples.items()}
    shapes = {key: tuple(part.shape) for key, part in parts.items()}
    if grouped is None:
        # A chain is longer than there are chains, and there are more draws than a site has entries.
        first, *others = {shape[:2] for shape in shapes.values()}
        grouped = not others and len(first) == 2 and first[0] < first[1]
        grouped |= is_xarray(samples) and "chain" in samples.dims  # type: ignore[attr-defined]
    leading, *others = {shape[: 1 + grouped] for shape in shapes.values()}
    if others or len(leading) <= grouped:
        raise ValueError(
            f"Every site must begin with the same {'chains and ' * grouped}number of draws, but "
            f"the shapes are {shapes}."
        )
    sites = tuple((key, shape[len(leading) :]) for key, shape in shapes.items())
    names = tuple(
        key + (f"[{','.join(map(str, index))}]" if index else "")
        for key, shape in sites
        for index in np.ndindex(shape)
    )
    return Layout(leading, sites, names)


def _array(value: Any, name: str) -> Tensor:
    if is_xarray(value) and {"chain", "draw"} <= set(value.dims):
        value = value.transpose("chain", "draw", ...)
    if isinstance(value, list | tuple) and len({getattr(v, "shape", ()) for v in value}) > 1:
        raise ValueError(f"{name} has parts of different shapes. Cut the chains to one length.")
    return as_tensor(value, name, dtype=None)
