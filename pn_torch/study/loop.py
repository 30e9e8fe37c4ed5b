"""The loop that evaluates a study's nodes, here or on an executor."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pn_torch.estimate.result import Result
from pn_torch.study.ledger import PENDING
from pn_torch.study.schedule import Schedule, Values
from pn_torch.study.simulator import MISMATCHES, Simulator

_LARGEST_BATCH = 2**16


@dataclass(eq=False)
class Loop:
    """One run, to the tolerance or the end of the budget. ``Study.run`` describes the options.

    A stage goes to the executor whole. If nodes do not depend on values, workers that would wait
    for its end start on the next one. Each stage is still checked with its own values and the
    earlier ones only, so the result does not depend on timing.
    """

    schedule: Schedule
    simulators: Sequence[Simulator]
    executor: Executor | None
    workers: int
    batch_size: int | None
    asynchronous: bool
    bar: Any
    _waiting: deque[np.ndarray] = field(default_factory=deque)
    _running: dict[Future[Values], np.ndarray] = field(default_factory=dict)
    _arrival: threading.Event = field(default_factory=threading.Event)

    def run(self) -> Result:
        self._save()
        with self.schedule.synced() as ledger:
            spent = self.schedule.cost(slice(ledger.size))
            self.bar.update(spent - self.schedule.cost(ledger.ids(PENDING)))
        try:
            while (result := self._advance()) is None:
                self._evaluate()
        finally:
            self._drain()
        self._save()
        return result

    def _advance(self) -> Result | None:
        """Check a stage that has ended and find more work. Returns the result when it is final."""
        schedule, ledger = self.schedule, self.schedule.ledger
        idle = self.workers - len(self._running) - len(self._waiting)
        if idle <= 0 and ledger.unchecked is None:
            return None
        with schedule.synced():
            if ledger.unchecked is not None and not len(ledger.ids(PENDING, ledger.unchecked)):
                if schedule.converged(ledger.unchecked):
                    return schedule.result(ledger.unchecked)
                ledger.unchecked = None
            if not self._running and not self._waiting:
                ids = self._left_over()
                ids = ids if len(ids) else self._next(idle)
                if not len(ids):
                    return schedule.result()
                self._waiting.extend(self._batches(ids))
            elif idle > 0 and schedule.strategy.adaptive:
                self._waiting.extend(self._batches(schedule.ask(idle if self.asynchronous else 0)))
            elif idle > 0 and ledger.unchecked is None:
                if ledger.planned == ledger.size and not schedule.exhausted:
                    schedule.plan(self.workers, ahead=bool(schedule.tolerance))
                self._waiting.extend(self._batches(schedule.hand_out()))
        return None

    def _left_over(self) -> np.ndarray:
        """The trials that an earlier run left pending, as far as the present budget goes."""
        schedule, ledger = self.schedule, self.schedule.ledger
        ids = ledger.ids(PENDING)
        spent = schedule.cost(slice(ledger.size)) - schedule.cost(ids)
        return ids[: schedule.affordable(ledger.source[ids], spent)]

    def _next(self, idle: int) -> np.ndarray:
        """The rest of the present stage, or else the next one."""
        schedule, ledger = self.schedule, self.schedule.ledger
        if ledger.planned == ledger.size and not schedule.converged(ledger.size):
            schedule.plan(idle)
        return schedule.hand_out()

    def _batches(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Cut ids into calls, each so small beside the run so far that a crash loses little."""
        careful = self.schedule.journal or self.executor or self.simulators[0].pointwise
        source = self.schedule.ledger.source[ids]
        for run in np.split(ids, np.flatnonzero(np.diff(source)) + 1):
            while len(run):
                before = int(run[0])
                # The first call has one node, where a function's wrong shape is never ambiguous.
                size = max(before // 1024, 1) if careful or not before else max(before // 16, 2)
                size = self.batch_size or min(size, _LARGEST_BATCH)
                yield run[:size]
                run = run[size:]

    def _evaluate(self) -> None:
        """Start what is waiting, and take in at least one call's values."""
        ledger = self.schedule.ledger
        if self.executor is None:
            ids = self._waiting.popleft()
            try:
                values = self._simulator(ids)(ledger.X[ids])
            except MISMATCHES as error:
                raise self._explained(error, ids)  # noqa: B904  (it keeps or sets the cause)
            self._receive(ids, values)
            return
        while self._waiting:
            ids = self._waiting[0]
            ahead = ledger.unchecked is not None and ids[0] >= ledger.unchecked
            if ahead and len(self._running) >= self.workers:
                break
            future = self.executor.submit(self._simulator(ids), ledger.X[ids])
            self._running[future] = self._waiting.popleft()
            future.add_done_callback(lambda _: self._arrival.set())
        for future in self._finished():
            ids = self._running[future]
            try:
                values = future.result()
            except MISMATCHES as error:
                raise self._explained(error, ids)  # noqa: B904
            self._receive(ids, values)
            del self._running[future]

    def _simulator(self, ids: np.ndarray) -> Simulator:
        return self.simulators[self.schedule.ledger.source[ids[0]]]

    def _finished(self) -> list[Future[Values]]:
        """Wait until some of the running calls have ended."""
        while True:
            self._arrival.clear()
            if finished := [future for future in self._running if future.done()]:
                return finished
            self._arrival.wait()

    def _explained(self, error: Exception, ids: np.ndarray) -> Exception:
        """A function that has never worked was probably written for another shape or type."""
        ledger = self.schedule.ledger
        if type(error) not in MISMATCHES:
            return error
        mismatch = self._simulator(ids).mismatch(ledger.X[ids], f"raised {error!r}")
        if ledger.outputs:
            error.add_note(str(mismatch) if len(ids) > 1 else f"At trial {ids[0]}.")
            return error
        mismatch.__cause__ = error
        return mismatch

    def _receive(self, ids: np.ndarray, values: Values) -> None:
        """Save the good values of one call, then object to the others."""
        schedule = self.schedule
        good = schedule.acceptable(values)
        schedule.unsaved.append((ids, values) if good.all() else (ids[good], values.rows(good)))
        self._save()
        self.bar.update(schedule.cost(ids))
        if not good.all():
            row = good.argmin()
            raise ValueError(
                f"The integrand must be finite, but returned {values.Y[row].squeeze().tolist()} at "
                f"x = {schedule.ledger.X[ids[row]].tolist()} (trial {ids[row]})."
            )

    def _save(self) -> None:
        unsaved = self.schedule.unsaved
        with self.schedule.synced():
            while unsaved:
                self.schedule.save(*unsaved[0])
                unsaved.popleft()

    def _drain(self) -> None:
        """Cancel the calls that have not started, and keep the values of the others."""
        # Some executors cancel running calls too, so spare those that are first in line.
        for future in [future for future in self._running if not future.done()][self.workers :]:
            future.cancel()
        while self._running:
            for future in self._finished():
                if not future.cancelled() and future.exception() is None:
                    # The run is ending already. A bad value stays pending, an unsaved one queued.
                    with suppress(ValueError, OSError):
                        self._receive(self._running[future], future.result())
                del self._running[future]
