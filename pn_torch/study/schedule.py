"""Stages, the budget and the stopping rule, for ask and tell and for the loop alike."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from pn_torch.estimate.result import Result
from pn_torch.estimate.strategy import History, Strategy
from pn_torch.study.header import describe, difference
from pn_torch.study.journal import Journal, JournalError, Record
from pn_torch.study.ledger import DONE, FAILED, PENDING, Ledger
from pn_torch.tensors import EPS

# Costs such as 0.1 do not add up exactly.
_SLACK = 1 + 1e-9


@dataclass(frozen=True)
class Tolerance:
    """Met when each 95% interval's half-width is at most ``max(atol, rtol * |mean|)``."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 <= value < np.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {value}.")

    def __bool__(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def __str__(self) -> str:
        return " or ".join(f"{k}={v:g}" for k, v in vars(self).items() if v is not None)

    def met(self, result: Result) -> bool:
        if not self:
            return False
        lower, upper = result.interval(0.95)
        allowed = ((self.rtol or 0.0) * result.mean.abs()).clamp_min(self.atol or 0.0)
        return bool((((upper - lower) / 2 <= allowed) & (upper - lower).isfinite()).all())


class Values(NamedTuple):
    """``n x m`` values, their noise variances if any, and the rounding with which they came."""

    Y: np.ndarray
    Yvar: np.ndarray | None = None
    precision: float = EPS

    def rows(self, rows: np.ndarray) -> Values:
        return Values(self.Y[rows], None if self.Yvar is None else self.Yvar[rows], self.precision)

    def record(self) -> Record:
        noise = {} if self.Yvar is None else {"Yvar": self.Yvar}
        rounding = {} if self.precision == EPS else {"precision": self.precision}
        return {"Y": self.Y, **noise, **rounding}


class Schedule:
    """A strategy, its ledger and their journal.

    Every change is a record that reaches the journal before the ledger. Methods that read or
    change the ledger are called within :meth:`synced`.

    Attributes:
        unsaved: Ids and values that the loop has paid for and the journal has not yet taken.
        exhausted: Whether the strategy had no nodes left when it was last asked.
    """

    def __init__(
        self,
        strategy: Strategy,
        budget: float | None,
        tolerance: Tolerance,
        path: str | os.PathLike[str] | None,
    ) -> None:
        self.strategy, self.tolerance = strategy, tolerance
        self.costs = np.array(strategy.costs, dtype=np.float64)
        self.ledger = Ledger(strategy.measure.dim)
        self.journal = None if path is None else Journal(path)
        self.unsaved: deque[tuple[np.ndarray, Values]] = deque()
        self.exhausted = False
        self._lock = threading.RLock()
        self._estimate: tuple[tuple[int, int], Result] | None = None
        with self.synced() as ledger:
            if self.journal and self.journal.empty:
                self.commit(describe(strategy))
            if budget is not None and budget != ledger.budget:
                fits = self.cost(slice(ledger.planned)) <= budget * _SLACK
                planned = ledger.planned if fits else ledger.size
                self.commit({"event": "budget", "budget": budget, "planned": planned})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_estimate": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @contextmanager
    def synced(self) -> Iterator[Ledger]:
        """The ledger, up to date and closed to other threads and processes."""
        with self._lock, self.journal.locked(self._apply) if self.journal else nullcontext():
            yield self.ledger

    def commit(self, record: Record) -> None:
        if self.journal:
            self.journal.append(record, self._apply)
        else:
            self._apply(record)

    def _apply(self, record: Record) -> None:
        if record["event"] != "start":
            self.ledger.apply(record)
        elif self.journal and (cause := difference(record, describe(self.strategy))):
            raise JournalError(f"{self.journal.path} belongs to {cause}.")

    def cost(self, ids: np.ndarray | slice) -> float:
        return float(self.costs[self.ledger.source[ids]].sum())

    def affordable(self, source: np.ndarray, spent: float) -> int:
        """How many of these evaluations fit in the budget, in order, after ``spent``."""
        budget = np.inf if self.ledger.budget is None else self.ledger.budget
        return int(np.searchsorted(spent + self.costs[source].cumsum(), budget * _SLACK, "right"))

    def plan(self, least: int, ahead: bool = False) -> bool:
        """Queue the next stage, if there is one. ``ahead`` puts off the check of the last one."""
        ledger, strategy = self.ledger, self.strategy
        spent = self.cost(slice(ledger.planned))
        if not self.affordable(self.costs.argmin(keepdims=True), spent):
            return False
        history = ledger.history(ledger.planned, strategy.measure.device, not strategy.adaptive)
        remaining = None if ledger.budget is None else ledger.budget - spent
        X, source = (t.detach().cpu().numpy() for t in strategy.propose(history, least, remaining))
        count = self.affordable(source, spent)
        self.exhausted = not count
        if count:
            record = {"event": "plan", "first": ledger.planned, "ahead": ahead}
            self.commit(record | self.nodes(X[:count], source[:count]))
        return bool(count)

    def nodes(self, X: np.ndarray, source: np.ndarray) -> Record:
        return {"X": X, "fidelity": source} if len(self.costs) > 1 else {"X": X}

    def hand_out(self, n: int | None = None) -> np.ndarray:
        """Make the next ``n`` queued nodes pending, or all of them. Returns their ids."""
        first, planned = self.ledger.size, self.ledger.planned
        until = planned if n is None else min(first + n, planned)
        if until > first:
            self.commit({"event": "ask", "until": until})
        return np.arange(first, until)

    def ask(self, n: int) -> np.ndarray:
        """Up to ``n`` new ids. Before each new stage, the values so far may end the run."""
        while (missing := n - (self.ledger.planned - self.ledger.size)) > 0:
            if self.converged(self.ledger.size) or not self.plan(missing):
                break
        return self.hand_out(n)

    def acceptable(self, values: Values) -> np.ndarray:
        """Which rows hold values that the strategy takes. The wrong width is an error."""
        Y, log = values.Y, self.strategy.log_values
        expected = 1 if log else self.ledger.outputs or max(Y.shape[1], 1)
        if Y.shape[1] != expected:
            raise ValueError(f"Each node has {expected} output(s), but {Y.shape[1]} were given.")
        return (np.isfinite(Y) | (np.isneginf(Y) & log)).all(1)

    def save(self, ids: np.ndarray, values: Values) -> None:
        """Record acceptable values. A trial that has one already keeps it."""
        new = self.ledger.status[ids] != DONE
        if not new.all():
            ids, values = ids[new], values.rows(new)
        if len(ids):
            self.acceptable(values)
            self.commit({"event": "tell", "ids": ids, **values.record()})

    def converged(self, end: int) -> bool:
        """Whether the values of the first ``end`` trials meet the tolerance."""
        checked = self.tolerance and len(self.ledger.ids(DONE, end))
        return bool(checked) and self.tolerance.met(self._estimated(end))

    def _estimated(self, end: int) -> Result:
        # Values are never taken back, so their count tells whether the last fit is still good.
        key = len(self.ledger.ids(DONE, end)), len(self.ledger.ids(FAILED, end))
        if self._estimate is None or self._estimate[0] != key:
            self._estimate = key, self.strategy.estimate(self.history(end))
        return self._estimate[1]

    def history(self, end: int) -> History:
        return self.ledger.history(end, self.strategy.measure.device)

    def result(self, end: int | None = None) -> Result:
        """The result from every trial, or from the stages that end at ``end``."""
        ledger = self.ledger
        between_stages = end is not None or ledger.planned == ledger.size
        end = ledger.size if end is None else end
        result = self._estimated(end)
        converged = between_stages and self.tolerance.met(result)
        reason = f"met {self.tolerance}" if converged else self._standing(end)
        result = replace(result, converged=converged, reason=reason)
        failed = ledger.ids(FAILED, end)
        if not len(failed):
            return result
        X = torch.as_tensor(ledger.X[failed], device=self.strategy.measure.device)
        reasons = [ledger.reasons[i] for i in failed.tolist()]
        diagnostics = {**result.diagnostics, "failed": X, "failure_reasons": reasons}
        flag = _failure_flag(ledger.X[failed], end)
        return replace(result, flags=(*result.flags, flag), diagnostics=diagnostics)

    def _standing(self, end: int) -> str:
        """Where a run stands that has not met a tolerance."""
        pending = self.ledger.ids(PENDING, end)
        spent = self.cost(slice(end)) - self.cost(pending)
        if not self.affordable(self.costs.argmin(keepdims=True), spent):
            stop = "spent the budget"
        elif len(pending):
            return f"{len(pending):,} pending"
        elif self.exhausted:
            stop = "ran out of nodes within the budget"
        else:
            return "still running"
        return f"{stop} without meeting {self.tolerance}" if self.tolerance else stop


def _failure_flag(X: np.ndarray, total: int) -> str:
    ends = [(f"{a:.6g}", f"{b:.6g}") for a, b in zip(X.min(0), X.max(0))]
    if len(X) == 1:
        where = f"at ({', '.join(a for a, _ in ends)})"
    else:
        where = "within " + " x ".join(f"[{a}, {b}]" for a, b in ends)
    return f"{len(X):,} of {total:,} evaluations failed, {where}; the estimate extrapolates there."
