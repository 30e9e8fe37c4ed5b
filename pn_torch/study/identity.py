"""What is kept with stored values about their function, and how many to compute again.

Nothing in a function shows that it is unchanged, since it may read any file, module or service.
So some values are always computed again, unless the user vouches for it.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.result import Result
from pn_torch.inference.strategy import Strategy
from pn_torch.measures import Measure
from pn_torch.measures.labels import Names, label_text, permutation
from pn_torch.methods.fidelities import MultiFidelity
from pn_torch.study.journal import Record, as_lists
from pn_torch.study.ledger import Values
from pn_torch.study.recheck import Recheck, Stored
from pn_torch.tensors import EPS, on_host

#: The user's name for a function as it now is, or one for each fidelity.
Version: TypeAlias = str | int | Sequence[str | int | None] | None

# A third of the values are computed again, within these limits, and twice as many after an edit.
_FEWEST, _MOST = 2, 6


@dataclass(eq=False)
class Identity:
    """One function in the course of a run.

    Attributes:
        name: What to call it in a message.
        version: The user's name for it.
        code: The checksum of its own code.
        caution: Why its stored values are in doubt.
    """

    name: str
    version: str | None
    code: str | None
    caution: str | None = None

    def record(self) -> Record:
        """What a journal or a result keeps of it."""
        fields = {"version": self.version, "code": self.code, "caution": self.caution}
        return {key: value for key, value in fields.items() if value is not None}

    def claim(self, stored: Stored, count: int | None) -> Recheck | None:
        """The check that ``stored`` must pass to be this function's, on ``count`` values if given.

        If the values may be used at all, :attr:`caution` is what must be said of them.
        """
        record, total = stored.record, len(stored.X)
        vouched = self.version is not None and self.version == record.get("version")
        if count is None:
            few, edit = min(max(total // 3, _FEWEST), _MOST), self._edit(record)
            count = 0 if vouched else 2 * few if edit else few
            if count < total:
                self.caution = self.caution or record.get("caution")
            if count and count < total and edit:
                self.caution = (
                    f"{self.name} has {edit} since it gave the values in {stored.where}. {count} "
                    f"of the {total:,} values were computed again and agree, so all are used. If "
                    f"it may differ elsewhere, pass recheck={total} to compare them all; if it is "
                    "the same, recheck=0 ends this caution."
                )
        return Recheck(stored, count, self.name) if count else None

    def _edit(self, record: Record) -> str | None:
        for key, edit in (("version", "changed its version"), ("code", "changed its code")):
            old, new = record.get(key), getattr(self, key)
            if old is not None and new is not None and old != new:
                return edit
        return None


def versions(version: Version, count: int) -> list[str | None]:
    """One for each of ``count`` simulators."""
    given: list[Any] = list(version) if isinstance(version, list | tuple) else [version] * count
    if len(given) != count or not all(isinstance(v, str | int | None) for v in given):
        raise ValueError(
            "version must be a string or a whole number, or a list of one for each of the "
            f"{count} simulator(s), but is {version!r}."
        )
    return [None if v is None else str(v) for v in given]


def checksum(function: Any) -> str | None:
    """That of a function's own instructions, without comments, layout or what it refers to."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = getattr(type(function), "forward", type(function).__call__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType):
        return None
    return hashlib.sha256(ascii(list(_steps(code))).encode()).hexdigest()[:16]


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval)
        elif isinstance(step.argval, frozenset):  # its order differs between processes
            yield step.opname, sorted(map(repr, step.argval))
        else:
            yield (
                step.opname,
                step.argval if step.opcode in dis.hasconst + dis.hasname else step.arg,
            )


def origin(record: Record, Yvar: Any, precision: float, gradients: Any = None) -> Record:
    """What ``resume`` needs to know of one function's values besides ``X`` and ``Y``, for JSON."""
    noise = {} if Yvar is None else {"Yvar": Yvar.tolist()}
    if gradients is not None:
        noise["gradients"] = as_lists(on_host(torch.as_tensor(gradients)))
    return {**record, **noise, **({} if precision == EPS else {"precision": precision})}


def _with_labels(X: Tensor, earlier: Measure | None, measure: Measure) -> Any:
    """An earlier run's nodes with its labels, which ``measure`` may list in another order."""
    if earlier is None or not (earlier.categories and measure.categories):
        return X
    cells = X.numpy().astype(object)
    for i, labels in earlier.categories.items():
        cells[:, i] = [label_text(labels[code]) for code in cells[:, i]]
    return cells


def stored_in(result: Result, strategy: Strategy, inputs: Names) -> list[Stored]:
    """An earlier result's values for each simulator. With costs, its nodes end in the fidelity."""
    if not isinstance(result, Result) or result.X is None or result.Y is None:
        raise ValueError(f"resume must be the result of an earlier run, not {result!r}.")
    X, Y = result.X.detach().cpu(), result.Y.detach().cpu().numpy()
    labelled = strategy.kind == MultiFidelity.kind or len(strategy.costs) > 1
    fidelity = X[:, -1].numpy() if labelled else np.zeros(len(X))
    if not np.isin(fidelity, range(len(strategy.costs))).all():
        raise ValueError(f"resume is not from a run with these {len(strategy.costs)} simulators.")
    X = X[:, :-1] if labelled else X
    order: Any = slice(None)
    if inputs and result.names:
        order = permutation(result.names, inputs, "The result to resume", "input")
    points = _with_labels(X, (result.source or result).measure, strategy.measure)[:, order]
    nodes = strategy.measure.check_points(points, "resume.X").cpu().numpy()
    outputs = None if labelled and Y.shape[1] == 1 else result.outputs
    records = {int(i): record for i, record in result.origin.items()}  # JSON's keys are strings
    stored, failures = [], _failures(result, order)
    for i in range(len(strategy.costs)):
        record, rows = records.get(i, {}), fidelity == i
        Yvar = np.reshape(record["Yvar"], Y[rows].shape) if "Yvar" in record else None
        values = Values(Y[rows], Yvar, record.get("precision", EPS), names=outputs)
        if "gradients" in record and strategy.takes_gradients:
            gradients = np.array(record["gradients"], np.float64).reshape(
                *values.Y.shape, X.shape[-1]
            )
            values = values._replace(gradients=gradients[..., order])
        failed = [(x, reason) for x, level, reason in failures if level == i]
        stored.append(Stored(nodes[rows], values, record, "the result to resume", failed))
    return stored


def _failures(result: Result, order: Any) -> list[tuple[np.ndarray, int, str]]:
    """The node, the simulator and the reason of each run that failed."""
    if (X := result.diagnostics.get("failed")) is None:
        return []
    levels = result.diagnostics["failed_fidelities"].tolist()
    return list(zip(on_host(X[:, order]), levels, result.diagnostics["failure_reasons"]))
