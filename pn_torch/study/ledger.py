"""The state of a study, in arrays with one row per trial."""

from __future__ import annotations

from bisect import bisect_left
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.strategy import History, Nodes
from pn_torch.measures.labels import Names, permutation
from pn_torch.study.journal import Record
from pn_torch.tensors import EPS

PENDING, DONE, FAILED = range(3)


class Values(NamedTuple):
    """``n x m`` values, their noise variances if any, and the rounding with which they came.

    ``graph`` is the values as autograd knows them, or else says what became of their graph.
    ``names`` are the outputs', if the values had labels. ``gradients`` are ``n x m x d``, with NaN
    for what is not known.
    """

    Y: np.ndarray
    Yvar: np.ndarray | None = None
    precision: float = EPS
    graph: Tensor | Literal["none", "cut", "unknown"] = "unknown"
    names: Names = None
    gradients: np.ndarray | None = None

    def rows(self, rows: np.ndarray) -> Values:
        graph = self.graph if isinstance(self.graph, str) else self.graph[torch.as_tensor(rows)]
        Yvar = None if self.Yvar is None else self.Yvar[rows]
        gradients = None if self.gradients is None else self.gradients[rows]
        return Values(self.Y[rows], Yvar, self.precision, graph, self.names, gradients)

    def in_order(self, names: Names, subject: str) -> Values:
        """The values of the outputs ``names``. An error calls them ``subject``."""
        if names is None or self.names in (None, names):
            return self
        order = permutation(self.names or (), names, subject, "output")
        graph = self.graph if isinstance(self.graph, str) else self.graph[:, order]
        Yvar = None if self.Yvar is None else self.Yvar[:, order]
        gradients = None if self.gradients is None else self.gradients[:, order]
        return Values(self.Y[:, order], Yvar, self.precision, graph, names, gradients)

    def record(self) -> Record:
        noise = {} if self.Yvar is None else {"Yvar": self.Yvar}
        rounding = {} if self.precision == EPS else {"precision": self.precision}
        gradients = {} if self.gradients is None else {"gradients": self.gradients}
        return {"Y": self.Y, **noise, **rounding, **gradients}


class Ledger:
    """What a sequence of records adds up to. A trial's id is its row.

    Applying the latest record again changes nothing, so one that was interrupted can be replayed.

    Attributes:
        size: The number of trials that were handed out or added.
        stages: Zero, and the row at which each stage ends.
        outputs: The number of outputs, or 0 until a value has arrived.
        input_names: The first names that the inputs were given.
        output_names: Likewise for the outputs, in the order of the columns of ``Y``.
        budget: The total cost allowed.
        functions: For each fidelity that has been run, the record of its function.
        gradients: For each trial that was given any, its ``m x d`` derivatives.
        retractions: Rises whenever a value is taken back, or gains derivatives.
    """

    def __init__(self, dim: int) -> None:
        self.size = self.outputs = self.retractions = 0
        self.input_names: Names = None
        self.output_names: Names = None
        self.stages = [0]
        self.budget: float | None = None
        self.functions: dict[int, Record] = {}
        self.X, self.Y, self.Yvar = np.zeros((0, dim)), np.zeros((0, 0)), np.zeros((0, 0))
        self.fidelity, self.status = np.zeros(0, np.int64), np.zeros(0, np.int8)
        self.precisions = np.zeros(0, np.float32)
        self.reasons: dict[int, str] = {}
        self.gradients: dict[int, np.ndarray] = {}

    @property
    def planned(self) -> int:
        """The end of the nodes that wait in the rows from ``size`` on."""
        return self.stages[-1]

    def apply(self, record: Record) -> None:
        """Take in one record, whose arrays may be lists."""
        match record["event"]:
            case "start" | "names":
                self.input_names = tuple(record.get("inputs", ())) or self.input_names
                self.output_names = tuple(record.get("outputs", ())) or self.output_names
            case "budget":
                self._end_stages(self.size)
                self.budget = record["budget"]
            case "plan":
                self._end_stages(record["first"], self._place(record))
            case "ask":
                self.size = record["until"]
            case "tell":
                self._fill(np.asarray(record["ids"]), record)
            case "gradients":
                self._keep_gradients(np.asarray(record["ids"]), record)
                self.retractions += 1
            case "fail":
                self.status[record["id"]], self.reasons[record["id"]] = FAILED, record["reason"]
            case "retract":
                self.status[record["id"]], self.Yvar[record["id"]] = PENDING, 0
                self.gradients.pop(record["id"], None)
                self.retractions += 1
                if not len(self.ids(DONE)):  # its width or its labels may have been the mistake
                    self.outputs, self.output_names = 0, None
            case "function":
                fields = record["function"]  # format 2 has others, which nothing reads
                known = fields.keys() & {"version", "code", "caution"}
                self.functions[record["fidelity"]] = {key: fields[key] for key in sorted(known)}
            case "add":
                end = self._place(record)
                self._fill(np.arange(record["first"], end), record)
                self._end_stages(record["first"], end)
                self.size = end
            case event:
                raise LookupError(f"unknown event {event!r}")

    def _end_stages(self, *ends: int) -> None:
        """Make these the last ends, which drops any nodes that were waiting beyond the first."""
        self.stages[bisect_left(self.stages, ends[0]) :] = ends

    def _place(self, record: Record) -> int:
        rows = slice(record["first"], record["first"] + len(record["X"]))
        for name in ("X", "Y", "Yvar", "fidelity", "status", "precisions"):
            old = getattr(self, name)
            if len(old) < rows.stop:
                new = np.zeros((max(rows.stop, 2 * len(old)), *old.shape[1:]), old.dtype)
                new[: len(old)] = old
                setattr(self, name, new)
        self.X[rows], self.fidelity[rows] = record["X"], record.get("fidelity", 0)
        return rows.stop

    def _fill(self, ids: np.ndarray, record: Record) -> None:
        Y = np.asarray(record["Y"], dtype=np.float64)
        if not self.outputs:
            self.Y, self.Yvar = np.zeros((2, len(self.X), Y.shape[1]))
            self.outputs = Y.shape[1]
        self.Y[ids] = Y
        if "Yvar" in record:
            self.Yvar[ids] = record["Yvar"]
        self.precisions[ids] = record.get("precision", EPS)
        self._keep_gradients(ids, record)
        self.status[ids] = DONE

    def _keep_gradients(self, ids: np.ndarray, record: Record) -> None:
        if "gradients" in record:
            self.gradients.update(zip(ids.tolist(), np.array(record["gradients"], np.float64)))

    def gradients_of(self, ids: np.ndarray) -> np.ndarray:
        """The ``n x m x d`` derivatives of trials, with NaN for those that are not known."""
        unknown = np.full((self.outputs, self.X.shape[-1]), np.nan)
        return np.array([self.gradients.get(i, unknown) for i in ids.tolist()])

    def ids(self, status: int, end: int | None = None) -> np.ndarray:
        """The trials that have this status, among the first ``end``."""
        return np.flatnonzero(self.status[: self.size if end is None else end] == status)

    def values(self, ids: np.ndarray) -> Values:
        """A copy of the values of trials that are done."""
        Y, Yvar = self.Y[ids] if len(ids) else np.zeros((0, 1)), self.Yvar[ids]
        precision = float(self.precisions[ids].max(initial=EPS))
        names = self.output_names if len(ids) else None
        some = self.gradients and not self.gradients.keys().isdisjoint(ids.tolist())
        gradients = self.gradients_of(ids) if some else None
        return Values(Y, Yvar if Yvar.any() else None, precision, names=names, gradients=gradients)

    def history(self, end: int, device: torch.device, blind: bool = False) -> History:
        """A copy of the first ``end`` rows. With ``blind``, those with values show as pending."""

        def rows(array: np.ndarray, ids: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(array.take(ids, axis=0), device=device)

        def nodes(ids: np.ndarray) -> Nodes:
            return Nodes(rows(self.X, ids), rows(self.fidelity, ids))

        done, pending, failed = (self.ids(status, end) for status in (DONE, PENDING, FAILED))
        if blind:
            done, pending = done[:0], np.flatnonzero(self.status[:end] != FAILED)
        Y, Yvar, precision, _, names, gradients = self.values(done)
        return History(
            nodes(done),
            torch.as_tensor(Y, device=device),
            None if Yvar is None else torch.as_tensor(Yvar, device=device),
            nodes(pending),
            nodes(failed),
            precision,
            names,
            None if gradients is None else torch.as_tensor(gradients, device=device),
        )
