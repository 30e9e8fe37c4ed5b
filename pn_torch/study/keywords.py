"""A function with named arguments, called at one point."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Empirical, Measure, Mixture, Product
from pn_torch.measures.labels import Categories
from pn_torch.tensors import as_tensor

# The name of an array's entry, such as "w[0,2]".
_ENTRY = re.compile(r"(.+)\[(\d+(?:,\d+)*)\]")


class Argument(NamedTuple):
    """How to read one argument from a point.

    Attributes:
        columns: The point's column, or an array of them in the argument's shape.
        whole: Whether it only takes whole numbers.
        labels: For a categorical input, the label that each number stands for.
    """

    columns: np.ndarray
    whole: bool = False
    labels: Mapping[float, Any] | None = None

    def at(self, x: Any) -> Any:
        """Its value at a point of length ``d``. Only a point with a graph gives tensors."""
        value = x[self.columns]
        if isinstance(value, Tensor):
            if value.requires_grad and not (self.whole or self.labels):
                return value.as_subclass(_Traced)
            value = value.detach().cpu().numpy()
        if self.labels:
            return self.labels[min(self.labels, key=lambda code: abs(code - value))]
        value = value.round().astype(np.int64) if self.whole else value
        return value if value.ndim else value.item()


class _Traced(Tensor):
    """``math.exp`` would take a tensor for a number, and so drop a part of the gradient."""

    def __float__(self) -> float:
        if self.requires_grad:
            raise TypeError("A tensor that requires grad is no Python number.")
        return super().__float__()


def arguments_of(measure: Measure, names: Sequence[str] | None) -> dict[str, Argument]:
    """The keywords for the inputs ``names``. Entries such as "x[0]" and "x[1]" form one array."""
    if not names or any(name == f"input {i}" for i, name in enumerate(names)):
        raise ValueError(
            "With keywords=True every input needs a name. Give the measure as a dict, such as "
            "{'length': pn.Uniform(1, 2), 'load': pn.Gaussian(0, 1)}."
        )
    whole, categories = np.array(_are_whole(measure)), measure.categories
    entries: dict[str, dict[tuple[int, ...], int]] = {}
    for i, name in enumerate(names):
        found = None if i in categories else _ENTRY.fullmatch(name)
        key, index = (found[1], tuple(map(int, found[2].split(",")))) if found else (name, ())
        entries.setdefault(key, {})[index] = i
    return {key: _argument(key, own, whole, categories) for key, own in entries.items()}


def _argument(
    key: str, entries: dict[tuple[int, ...], int], whole: np.ndarray, categories: Categories
) -> Argument:
    shape = tuple(max(sizes) + 1 for sizes in zip(*entries))
    if set(entries) != set(np.ndindex(shape)):
        raise ValueError(
            f"With keywords=True the inputs '{key}[...]' are one array, but their indices "
            f"{[list(index) for index in entries]} do not fill one."
        )
    columns = np.reshape([entries[index] for index in np.ndindex(shape)], shape)
    labels = None if shape else categories.get(columns.item())
    return Argument(columns, bool(whole[columns].all()), labels)


def _are_whole(measure: Measure) -> list[bool]:
    if isinstance(measure, Product):
        return [flag for factor in measure.factors for flag in _are_whole(factor)]
    if isinstance(measure, Mixture):
        return list(map(all, zip(*map(_are_whole, measure.components))))
    if isinstance(measure, Empirical) and measure.may_count:
        points = measure.points
        return ((points == points.round()) & (points.abs() < 2**53)).all(0).tolist()
    return [False] * measure.dim


class ByName(partial):
    """f(**point) as a function of one point. As a ``partial``, a journal knows it by f's code."""

    arguments: dict[str, Argument]
    pairs: bool

    @classmethod
    def of(cls, f: Callable[..., Any], arguments: dict[str, Argument], pairs: bool) -> ByName:
        """Refuses an ``f`` that takes other names. With ``pairs`` it may return gradients too."""
        _check_names(f, list(arguments))
        new = cls(f)
        new.arguments, new.pairs = arguments, pairs
        return new

    def point(self, x: Any) -> dict[str, Any]:
        """The keywords at a point of length ``d``."""
        return {key: argument.at(x) for key, argument in self.arguments.items()}

    def __call__(self, x: Any) -> Any:
        found = super().__call__(**self.point(x))
        if self.pairs and isinstance(found, tuple) and len(found) == 2:
            return _flat(found[0]), _flat(found[1], self.arguments)
        return _flat(found)


def _check_names(f: Callable[..., Any], names: list[str]) -> None:
    try:
        target = f.forward if isinstance(f, torch.nn.Module) else f
        parameters = inspect.signature(target, follow_wrapped=False).parameters.values()
        if all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):  # a decorator
            parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):  # compiled code may have no signature
        return
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    unknown = [] if takes_any else [name for name in names if name not in named]
    missing = [
        p.name
        for p in parameters
        if p.default is p.empty
        and (p.kind is p.POSITIONAL_ONLY or (p.name in named and p.name not in names))
    ]
    causes = [f"f takes no keyword {', '.join(map(repr, unknown))}"] * bool(unknown)
    causes += [f"no input gives its argument {', '.join(map(repr, missing))}"] * bool(missing)
    if causes:
        raise ValueError(
            f"With keywords=True, {' and '.join(causes)}. The inputs are {names}, and f takes "
            f"{named}. Hold an argument fixed with a number in the measure, or functools.partial."
        )


def _flat(value: Any, keys: Container[str] | None = None) -> Any:
    """A dict's arrays, or those under some ``keys``, as entries: "curve[0]", "curve[1]", ..."""
    if isinstance(value, _Traced):
        return value.as_subclass(Tensor)
    if isinstance(value, list | tuple):
        return [_flat(part, keys) for part in value]
    if not isinstance(value, Mapping):
        return value
    entries: dict[Any, Any] = {}
    for key, given in value.items():
        part = _flat(given, keys)
        if (isinstance(part, list) or getattr(part, "ndim", 0) > 0) and (
            keys is None or key in keys
        ):
            part = as_tensor(part, f"The entry {key!r} that f returns", dtype=None)
            entries |= {f"{key}[{','.join(map(str, i))}]": part[i] for i in np.ndindex(part.shape)}
        else:
            entries[key] = part
    return entries
