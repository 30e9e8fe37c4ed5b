"""Volume between limits that are infinite, or that depend on earlier inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.alignment import as_vector
from pn_torch.measures.base import Measure
from pn_torch.measures.labels import as_names, positions
from pn_torch.measures.tables import as_dict, entry_labels
from pn_torch.tensors import as_tensor

#: A number, which may be infinite, or a function of the earlier inputs.
Limit: TypeAlias = Tensor | Callable[..., Any]


class Region(Measure):
    """What :class:`~pn_torch.Lebesgue` gives where the limits are no box.

    It has no box, mass or draws, and asking for them is an error. So whatever does not go through
    a :class:`~pn_torch.measures.substitution.Substitution` refuses it.
    """

    def __init__(self, lower: Any, upper: Any) -> None:
        lower, upper = as_vector(lower), as_vector(upper)
        order = entry_labels(lower) or entry_labels(upper)
        sides = [_limits(side, order, name) for name, side in (("lower", lower), ("upper", upper))]
        sizes = [len(side) for side in sides]
        self.names, self.dim = as_names(order), max(sizes)
        if set(sizes) - {1, self.dim}:
            raise ValueError(
                f"The dimensions of the bounds differ: lower has {sizes[0]}, upper {sizes[1]}."
            )
        self.lower, self.upper = (side * (self.dim // len(side)) for side in sides)
        for i, (a, b) in enumerate(zip(self.lower, self.upper)):
            start, end = (
                -math.inf if callable(a) else a.item(),
                math.inf if callable(b) else b.item(),
            )
            if not start < end:
                raise ValueError(
                    f"The bounds ({_text(a)}, {_text(b)}) of {self.label(i)} must have "
                    "lower < upper."
                )

    def __repr__(self) -> str:
        lower, upper = (", ".join(map(_text, side)) for side in (self.lower, self.upper))
        return f"Lebesgue([{lower}], [{upper}])"

    @property
    def device(self) -> torch.device:
        numbers = [limit for limit in self.lower + self.upper if isinstance(limit, Tensor)]
        return numbers[0].device if numbers else torch.device("cpu")

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"{self} has limits that are infinite or depend on other inputs, so it is neither a "
            "box nor a distribution. It serves for the integral of a function or a table, alone or "
            "in a Product: in integrate, integrate_data, a Study, and with fidelities or levels. "
            "Here, give a finite box or a distribution."
        )

    @property
    def bounds(self) -> Tensor:
        self._refuse()

    @property
    def mass(self) -> Tensor:
        self._refuse()

    def from_unit(self, U: Tensor) -> Tensor:
        self._refuse()

    def normalized(self) -> Measure:
        self._refuse()


def is_region(*sides: Any) -> bool:
    """Whether any of these limits is a function or infinite."""
    for entry in (entry for side in sides for entry in entries(side)):
        with suppress(ValueError):  # what is no number gets a better message from the box
            if callable(entry) or as_tensor(entry, "A limit").isinf().any():
                return True
    return False


def entries(side: Any) -> list[Any]:
    """The limits on one side, which may be labelled, a sequence or only one."""
    side = as_vector(side)
    if (labels := entry_labels(side)) is not None:
        return [*map(as_dict(side).get, labels)]
    several = isinstance(side, list | tuple) or len(getattr(side, "shape", ())) > 0
    return list(side) if several else [side]


def _limits(side: Any, order: Sequence[Any] | None, name: str) -> list[Limit]:
    given = entries(side)
    if order and (labels := entry_labels(side)):
        positions(order, labels, "lower", "entry")
        given = [given[i] for i in positions(labels, order, name, "entry")]
    limits = [entry if callable(entry) else as_tensor(entry, name) for entry in given]
    if not limits or any(isinstance(limit, Tensor) and limit.ndim for limit in limits):
        raise ValueError(f"{name} must have one number or function for each input.")
    return limits


def _text(limit: Limit) -> str:
    return (
        str(limit.item()) if isinstance(limit, Tensor) else getattr(limit, "__name__", "function")
    )


def limit_at(function: Callable[..., Any], earlier: Tensor) -> Tensor:
    """``n`` values of a limit at ``n x k`` earlier inputs, which it takes as ``k`` arguments.

    It may be written for NumPy or torch, and for arrays or single numbers. Only a result with a
    value for each row counts as vectorised, since ``np.max([x, y])`` is meant for one point.
    """

    def whole(columns: Any) -> Tensor:
        return as_tensor(function(*columns), "A limit").reshape(len(earlier))

    def each(columns: Any) -> Tensor:
        return torch.stack([as_tensor(function(*x), "A limit").reshape(()) for x in zip(*columns)])

    errors = []
    for call in (whole, each):
        for columns in (earlier.mT.cpu().numpy().copy(), earlier.mT.clone()):
            try:
                with np.errstate(all="ignore"):
                    return call(columns).to(earlier.device)
            except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
                errors.append(error)
    on_numbers = errors[2]
    raise ValueError(
        f"The limit {_text(function)} must take the {earlier.shape[-1]} earlier input(s) as "
        f"separate arguments and return a number, but gave {on_numbers!r}."
    ) from on_numbers
