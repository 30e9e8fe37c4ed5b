"""Stages, the budget and the stopping rule, for ask and tell and for the loop alike."""

from __future__ import annotations

import copy
import os
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pn_torch.autograd import any_grad_mode
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Strategy
from pn_torch.measures.labels import Names
from pn_torch.methods.failures import propose, reported
from pn_torch.saving import estimated
from pn_torch.study.gradients import Graphs, guarded
from pn_torch.study.header import describe, difference
from pn_torch.study.identity import origin
from pn_torch.study.journal import Journal, JournalError, JournalLost, Record
from pn_torch.study.ledger import DONE, FAILED, PENDING, Ledger, Values

# Costs such as 0.1 do not add up exactly.
_SLACK = 1 + 1e-9

# Fewer values can agree by chance, so they do not end a run that could go on.
_FEWEST_VALUES = 8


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

    def met(self, result: Result, margin: float) -> bool:
        lower, upper = result.interval(0.95)
        allowed = ((self.rtol or 0.0) * result.mean.abs()).clamp_min(self.atol or 0.0)
        within = (margin * (upper - lower) / 2 <= allowed) & (upper - lower).isfinite()
        return bool((within | result.constant).all())


class Schedule:
    """A strategy, its ledger and their journal.

    Every change is a record that reaches the journal before the ledger. Methods that read or
    change the ledger are called within :meth:`synced`.

    Attributes:
        unsaved: Ids and values that the loop has paid for and the journal has not yet taken.
        exhausted: Whether the strategy had no nodes left when it was last asked.
        inherited: Whether the journal had values when it was opened.
        graphs: What autograd knows about the values.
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
        self.graphs = Graphs()
        self._lost: str | None = None
        self._lock = threading.RLock()
        self._estimates: dict[tuple[int, ...], Result] = {}
        with self.synced() as ledger:
            self.inherited = bool(ledger.outputs)
            if self.journal and self.journal.empty:
                self.commit(describe(strategy))
            if budget is not None and budget != ledger.budget:
                self.commit({"event": "budget", "budget": budget})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_estimates": {}, "graphs": Graphs()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def draft(self) -> Schedule:
        """A copy with no journal, on which to see what would come next."""
        with self.synced() as ledger:
            draft = copy.copy(self)
            draft.journal, draft.ledger = None, copy.deepcopy(ledger)
        return draft

    @contextmanager
    def synced(self, reading: bool = False) -> Iterator[Ledger]:
        """The ledger, up to date and closed to other threads and processes.

        If the journal has gone, what is in memory can still be read, but nothing can change.
        """
        with self._lock, ExitStack() as stack:
            if self.journal and not self._lost:
                try:
                    stack.enter_context(self.journal.locked(self._apply))
                except JournalLost as error:
                    self._lost = str(error)
            if self._lost and not reading:
                raise JournalLost(self._lost)
            if self._lost:
                self.save_waiting()
            yield self.ledger

    def commit(self, record: Record) -> None:
        if self.journal and not self._lost:
            self.journal.append(record, self._apply)
        else:
            self._apply(record)

    def _apply(self, record: Record) -> None:
        own, cause = self.strategy.measure.names, None
        if own and (recorded := tuple(record.get("inputs", own))) != own:
            cause = f"a measure with the inputs {recorded}, not {own}"
        elif record["event"] == "start":
            cause = difference(record, describe(self.strategy))
        if self.journal and cause:
            raise JournalError(f"{self.journal.path} belongs to {cause}.")
        self.ledger.apply(record)

    @property
    def input_names(self) -> Names:
        """The measure's, or else those of the first table of nodes."""
        return self.strategy.measure.names or self.ledger.input_names

    def matched(self, values: Values, subject: str) -> Values:
        """``values`` in the order of the study's outputs. An error calls them ``subject``."""
        names, places = self.ledger.output_names, tuple(map(str, range(self.ledger.outputs)))
        if names is None and set(values.names or ()) == set(places):  # pandas' own labels, moved
            names = places
        return values.in_order(names, subject)

    def keep_names(self, outputs: Names, inputs: Names = None) -> None:
        """Record any names that are new, once the values that brought them have been taken."""
        ledger, record = self.ledger, {}
        if not ledger.input_names and (inputs := self.strategy.measure.names or inputs):
            record["inputs"] = inputs
        # A single output is often called after its fidelity.
        shared = len(self.costs) == 1 or ledger.outputs > 1
        if not ledger.output_names and outputs and len(outputs) == ledger.outputs and shared:
            record["outputs"] = outputs
        if record:
            self.commit({"event": "names", **record})

    def cost(self, ids: np.ndarray | slice) -> float:
        return float(self.costs[self.ledger.fidelity[ids]].sum())

    def spent(self) -> float:
        """The cost of the trials that are done or have failed."""
        return self.cost(slice(self.ledger.size)) - self.cost(self.ledger.ids(PENDING))

    def affordable(self, fidelity: np.ndarray, spent: float) -> int:
        """How many of these evaluations fit in the budget, in order, after ``spent``."""
        budget = np.inf if self.ledger.budget is None else self.ledger.budget
        return int(np.searchsorted(spent + self.costs[fidelity].cumsum(), budget * _SLACK, "right"))

    def can_spend(self, spent: float) -> bool:
        return bool(self.affordable(self.costs.argmin(0, keepdims=True), spent))

    @any_grad_mode
    def _plan(self, least: int) -> bool:
        """Queue the next stage, if there is one."""
        ledger, strategy = self.ledger, self.strategy
        spent = self.cost(slice(ledger.planned))
        if not self.can_spend(spent):
            return False
        history = ledger.history(ledger.planned, strategy.measure.device, not strategy.adaptive)
        remaining = None if ledger.budget is None else ledger.budget - spent
        again = strategy.repeats(history, remaining)
        X, fidelity = (t[again].cpu().numpy() for t in history.done)
        if not self.affordable(fidelity, spent):
            nodes = propose(strategy, history, least, remaining)
            X, fidelity = (t.detach().cpu().numpy() for t in nodes)
        count = self.affordable(fidelity, spent)
        self.exhausted = not count
        if count:
            record = {"event": "plan", "first": ledger.planned}
            self.commit(record | self.nodes(X[:count], fidelity[:count]))
        return bool(count)

    def nodes(self, X: np.ndarray, fidelity: np.ndarray) -> Record:
        return {"X": X, "fidelity": fidelity} if len(self.costs) > 1 else {"X": X}

    def ask(self, n: int, whole: bool = False) -> np.ndarray:
        """Make up to ``n`` more nodes pending, unless the tolerance is met. Returns their ids.

        With ``whole`` the rest of their stage comes too, unless an earlier stage may yet stop it.
        """
        ledger, first = self.ledger, self.ledger.size
        if not n or self.converged():
            return np.arange(0)
        while ledger.planned < first + n and self._plan(first + n - ledger.planned):
            pass
        if ledger.planned > first:
            whole = whole and not (self.tolerance and self._checkpoint() < ledger.stages[-2])
            until = ledger.planned if whole else min(first + n, ledger.planned)
            self.commit({"event": "ask", "until": until})
        return np.arange(first, ledger.size)

    def acceptable(self, values: Values) -> np.ndarray:
        """Which rows hold values that the strategy takes. The wrong width is an error.

        Runs that failed have no width, so one NaN stands for any number of outputs.
        """
        Y, log, good = values.Y, self.strategy.log_values, self.finite(values)
        expected = 1 if log else self.ledger.outputs or max(Y.shape[1], 1)
        if Y.shape[1] != expected and good.any():
            raise ValueError(f"Each node has {expected} output(s), but {Y.shape[1]} were given.")
        return good

    def finite(self, values: Values) -> np.ndarray:
        """Which rows are finite, or a logarithm of zero where the values are logarithms."""
        return (np.isfinite(values.Y) | (np.isneginf(values.Y) & self.strategy.log_values)).all(1)

    def save(self, ids: np.ndarray, values: Values) -> None:
        """Record acceptable values. A trial that has one already keeps it."""
        values, new = self.matched(values, "The value"), self.ledger.status[ids] != DONE
        if not new.all():
            self.complete(ids[~new], values.rows(~new).gradients)
            ids, values = ids[new], values.rows(new)
        if len(ids):
            self.acceptable(values)
            self.commit({"event": "tell", "ids": ids, **values.record()})
            self.graphs.take(ids, values)
            self.keep_names(values.names)

    def check_gradients(self) -> None:
        """Refuse gradients, if they could not be used."""
        if not self.strategy.takes_gradients:
            raise ValueError(
                "This kind of run takes no gradients. Only an integral or a quantity of one "
                "simulator does: integrate, propagate, or a Study without costs."
            )

    def complete(self, ids: np.ndarray, gradients: np.ndarray | None) -> None:
        """Record any derivatives that trials with values still lack."""
        if gradients is not None and len(ids):
            held = self.ledger.gradients_of(ids)
            if (new := (np.isnan(held) & ~np.isnan(gradients)).any((1, 2))).any():
                whole = np.where(np.isnan(held), gradients, held)
                self.commit({"event": "gradients", "ids": ids[new], "gradients": whole[new]})

    def save_waiting(self) -> None:
        """Record the values that are ``unsaved``."""
        while self.unsaved:
            self.save(*self.unsaved[0])
            self.unsaved.popleft()

    def retract(self, id: int, reason: str) -> None:
        ledger = self.ledger
        if self.strategy.adaptive and ledger.planned > ledger.size:
            # This drops the nodes that wait, which may have been chosen for the wrong value.
            self.commit({"event": "budget", "budget": ledger.budget})
        self.commit({"event": "retract", "id": id, "reason": reason})
        self.graphs.forget(id)

    def fail(self, id: int, reason: str) -> None:
        if self.ledger.status[id] == PENDING:
            self.commit({"event": "fail", "id": id, "reason": reason})

    def _checkpoint(self) -> int:
        """The end of the latest stage whose values may stop the run.

        Looking only at whole stages keeps the looks few, and the quick evaluations from standing
        for the slow ones. A straggler holds up the look for one further stage at most.
        """
        stages, size, pending = self.ledger.stages, self.ledger.size, self.ledger.ids(PENDING)
        whole = bisect_right(stages, pending[0] if len(pending) else size) - 1
        return stages[max(whole, bisect_right(stages, size - len(pending)) - 2)]

    def converged(self) -> bool:
        """Whether the tolerance is met at the checkpoint, and still with every later value."""
        if not self.tolerance:
            return False
        end = self._checkpoint()
        can_go_on = self.can_spend(self.spent()) and not self.exhausted
        if (count := len(self.ledger.ids(DONE, end))) < (_FEWEST_VALUES if can_go_on else 1):
            return False
        margin = self.strategy.margin(count) if can_go_on else 1.0
        return all(self.tolerance.met(self._estimated(e), margin) for e in (end, self.ledger.size))

    @any_grad_mode
    def _estimated(self, end: int) -> Result:
        """The estimate from the first ``end`` trials. The last two that were wanted are kept."""
        done = self.ledger.ids(DONE, end)
        # Between retractions, the values' count and the last one's id tell which they are.
        last, failed = int(done[-1]) if len(done) else 0, len(self.ledger.ids(FAILED, end))
        key = self.ledger.retractions, len(done), last, failed
        result = self._estimates.pop(key, None) or estimated(self.strategy, self.history(end))
        self._estimates = dict([*self._estimates.items(), (key, result)][-2:])
        return result

    def history(self, end: int) -> History:
        return self.ledger.history(end, self.strategy.measure.device)

    def _differentiable(self) -> Result:
        """The estimate from every value, with its whole gradient or a refusal to give any."""
        strategy = self.strategy
        if not (self.graphs and torch.is_grad_enabled()):
            return guarded(self._estimated(self.ledger.size), strategy.measure)
        done, history = self.ledger.ids(DONE), self.history(self.ledger.size)
        Y = self.graphs.attached(done, history.Y)
        if Y.requires_grad and len(self.costs) == 1 and history.gradients is None:
            result = estimated(strategy, replace(history, Y=Y))
            result = replace(result, Y=None if result.Y is None else result.Y.detach())
        else:
            result = self._estimated(self.ledger.size)
        follows = len(self.costs) == 1 and result.mean.requires_grad
        result = guarded(result, strategy.measure, [] if follows else [Y])
        return self.graphs.guarded(result, done, Y)

    @any_grad_mode
    def result(self) -> Result:
        """The result from every value so far."""
        ledger, converged = self.ledger, self.converged()
        reason = f"met {self.tolerance}" if converged else self._standing()
        result, done, origins = self._differentiable(), ledger.ids(DONE), {}
        for i in range(len(self.costs)):
            values = ledger.values(done[ledger.fidelity[done] == i])
            function = ledger.functions.get(i, {})
            origins[i] = origin(function, values.Yvar, values.precision, values.gradients)
        cautions = [self._lost, *(function.get("caution") for function in origins.values())]
        flags = (*result.flags, *filter(None, cautions))
        result = replace(result, converged=converged, reason=reason, flags=flags, origin=origins)
        inputs, measure = self.input_names, result.measure
        measure = measure.named(inputs) if measure and not measure.names else measure
        outputs = ledger.output_names or result.outputs
        result = replace(result, measure=measure, inputs=inputs, outputs=outputs)
        reasons = [ledger.reasons[i] for i in ledger.ids(FAILED).tolist()]
        if not reasons:
            return result
        return reported(result, self.history(ledger.size).failed, ledger.size, reasons)

    def _standing(self) -> str:
        """Where a run stands that has not met a tolerance."""
        if not self.can_spend(self.spent()):
            stop = "spent the budget"
        elif len(pending := self.ledger.ids(PENDING)):
            return f"{len(pending):,} pending"
        elif self.exhausted:
            stop = "ran out of nodes within the budget"
        else:
            return "still running"
        return f"{stop} without meeting {self.tolerance}" if self.tolerance else stop
