"""The loop that evaluates a study's nodes, here or on an executor."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from filelock import Timeout

from pn_torch.inference.result import Result
from pn_torch.methods.failures import NOT_FINITE
from pn_torch.progress import Bar
from pn_torch.study.earlier import add, add_failed
from pn_torch.study.identity import Identity
from pn_torch.study.ledger import DONE, PENDING, Values
from pn_torch.study.pool import Pool
from pn_torch.study.recheck import Recheck, Stored
from pn_torch.study.schedule import Schedule
from pn_torch.study.simulator import MISMATCHES, Answer, Failure, Simulator

#: What an ``except`` clause takes.
Exceptions: TypeAlias = type[Exception] | tuple[type[Exception], ...]

_LARGEST_BATCH = 2**16
_BAR_DELAY = 2.0


@dataclass(eq=False)
class Loop:
    """One run: ask, evaluate and tell until nothing is left. ``Study.run`` has the options."""

    schedule: Schedule
    simulators: list[Simulator]
    identities: list[Identity]
    pool: Pool | None
    batch_size: int | None
    asynchronous: bool
    catch: Exceptions
    progress: bool
    resumed: Sequence[Stored]
    recheck: int | None
    # The trials of each call on the pool, and calls that began before their turn, by their nodes.
    _running: dict[Future[Answer], np.ndarray] = field(default_factory=dict)
    _early: dict[tuple[int, bytes], Future[Answer]] = field(default_factory=dict)
    _waiting: deque[np.ndarray] = field(default_factory=deque)
    _started: set[int] = field(default_factory=set)
    _bar: Any = None

    def run(self) -> Result:
        with self._alone():
            self._save()
            try:
                self._claim()
                self._begin()
                self._finish()
            finally:
                if self.pool:
                    self.pool.abandon()
            with self.schedule.synced():
                return self.schedule.result()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other runs off the journal, since they would evaluate our pending trials again."""
        if not self.schedule.journal:
            yield
            return
        lock = self.schedule.journal.lock("run.lock")
        try:
            held = lock.acquire(timeout=_BAR_DELAY)
        except Timeout:
            self._say(f"Waiting for another run on {self.schedule.journal.path} to end.")
            held = lock.acquire()
        with held:
            yield

    def _claim(self) -> None:
        """See that the stored values are these functions', before any is added to them."""
        checks = [
            (fidelity, check)
            for fidelity, identity in enumerate(self.identities)
            for stored in (*self._held(fidelity), *self.resumed[fidelity : fidelity + 1])
            if len(stored.X) and (check := identity.claim(stored, self.recheck))
        ]
        if self.pool and checks:
            self._start_early(self.pool, checks)
        for fidelity, check in checks:
            check.run(partial(self._again, fidelity), self.schedule.strategy.noisy)

    def _held(self, fidelity: int) -> list[Stored]:
        """The study's values, unless no function gave any and the caller has just supplied them."""
        schedule = self.schedule
        with schedule.synced() as ledger:
            record, done = ledger.functions.get(fidelity), ledger.ids(DONE)
            if record is None and not schedule.inherited and not self.recheck:
                return []
            done = done[ledger.fidelity[done] == fidelity]
            where = str(schedule.journal.path) if schedule.journal else "this study"
            return [Stored(ledger.X[done], ledger.values(done), record or {}, where)]

    def _start_early(self, pool: Pool, checks: list[tuple[int, Recheck]]) -> None:
        """Start the checks' calls, and the run's first ones on the workers that they leave free.

        The latter are planned on a draft, so that a refusal leaves the study as it was.
        """

        def calls() -> Iterator[tuple[int, np.ndarray]]:
            for fidelity, check in checks:
                yield from ((fidelity, x) for x in check.X[check.rows, None])
            draft = replace(self, schedule=self.schedule.draft(), _waiting=deque(), _started=set())
            draft._begin()
            draft._advance()
            yield from ((draft._fidelity(i), draft.schedule.ledger.X[i]) for i in draft._waiting)

        for fidelity, X in calls():
            self._early[fidelity, X.tobytes()] = self._start(pool, fidelity, X)
            if not pool.has_room(len(self._early)):
                return

    def _start(self, pool: Pool, fidelity: int, X: np.ndarray) -> Future[Answer]:
        early = self._early.pop((fidelity, X.tobytes()), None)
        return pool.start(self.simulators[fidelity], X) if early is None else early

    def _again(self, fidelity: int, X: np.ndarray, together: bool) -> list[Values | None]:
        """New values at nodes that have one, or ``None`` for a failure that the run would catch."""
        size = (self.batch_size or (1 if self._careful else _LARGEST_BATCH)) if together else 1
        batches, pool = [X[i : i + size] for i in range(0, len(X), size)], self.pool
        calls = [
            partial(pool.take, self._start(pool, fidelity, batch))
            if pool
            else partial(self._call, fidelity, batch)
            for batch in batches
        ]
        found: list[Values | None] = []
        for batch, call in zip(batches, calls):
            outcome = self._outcome(call, fidelity, batch)
            if isinstance(outcome, Exception):
                found += [None] * len(batch)
                continue
            self.schedule.graphs.recheck(outcome)
            failed = ~self.schedule.finite(outcome) & bool(self.catch)
            found += [None if bad else outcome.rows(np.array([i])) for i, bad in enumerate(failed)]
        return found

    def _begin(self) -> None:
        """Record the functions, take in the values to resume, and queue what is pending."""
        schedule = self.schedule
        with schedule.synced() as ledger:
            for fidelity, identity in enumerate(self.identities):
                if (function := identity.record()) != ledger.functions.get(fidelity):
                    schedule.commit(
                        {"event": "function", "fidelity": fidelity, "function": function}
                    )
            for fidelity, stored in enumerate(self.resumed):
                values = schedule.matched(stored.values, "The result to resume")
                add(schedule, stored.X, values, fidelity, run=True)
                schedule.keep_names(values.names)
            # Without ``catch``, f may have been mended, and new nodes will show whether it was.
            if self.catch or not schedule.can_spend(schedule.spent()):
                for fidelity, stored in enumerate(self.resumed):
                    add_failed(schedule, stored.failed, fidelity)
            # What an earlier run left pending comes first, as far as the budget now goes.
            ids = ledger.ids(PENDING)
            self._queue(ids[: schedule.affordable(ledger.fidelity[ids], schedule.spent())])

    def _finish(self) -> None:
        """Evaluate until nothing is left."""
        with Bar(
            total=self.schedule.ledger.budget,
            initial=self.schedule.spent(),
            bar_format="{l_bar}{bar}| {n:,.0f}/{total_fmt} [{elapsed}<{remaining}]",
            delay=_BAR_DELAY,
            miniters=0,
            leave=False,
            disable=not self.progress,
        ) as self._bar:
            try:
                while self._advance():
                    self._evaluate()
            finally:
                self._drain()

    def _say(self, message: str) -> None:
        if self.progress:
            Bar.write(message, file=sys.stderr)

    def _advance(self) -> bool:
        """Find work for idle workers. Returns whether any is waiting or running."""
        busy = len(self._waiting) + len(self._running)
        idle = (self.pool.workers if self.pool else 1) - busy
        if idle > 0 and (self.asynchronous or not busy):
            with self.schedule.synced():
                # Workers that wait for each other have no say in the size of a stage.
                self._queue(self.schedule.ask(idle if self.asynchronous else 1, whole=True))
        return bool(busy or self._waiting)

    @property
    def _careful(self) -> bool:
        """Whether evaluations seem dear, so that calls should be of single nodes."""
        return bool(
            self.schedule.journal or self.pool or self.catch or self.simulators[0].pointwise
        )

    def _queue(self, ids: np.ndarray) -> None:
        """Cut ids into calls, each so small beside the run so far that a crash loses little."""
        careful, fidelity = self._careful, self.schedule.ledger.fidelity[ids]
        for run in np.split(ids, np.flatnonzero(np.diff(fidelity)) + 1):
            while len(run):
                before = int(run[0])
                size = max(before // 1024, 1) if careful else max(before // 16, 2)
                size = min(self.batch_size or min(size, _LARGEST_BATCH), len(run))
                # A function's first call has one node, where a wrong shape is never ambiguous.
                # So has a batch of d nodes, on which a pointwise function would seem to work.
                if self._fidelity(run) not in self._started:
                    self._started.add(self._fidelity(run))
                    if not self.batch_size or size == self.schedule.ledger.X.shape[-1]:
                        size = 1
                self._waiting.append(run[:size])
                run = run[size:]

    def _fidelity(self, ids: np.ndarray) -> int:
        return int(self.schedule.ledger.fidelity[ids[0]])

    def _call(self, fidelity: int, X: np.ndarray) -> Answer:
        return self.simulators[fidelity](X)

    def _evaluate(self) -> None:
        """Start what is waiting, and take in at least one call's outcome."""
        X, pool = self.schedule.ledger.X, self.pool
        if pool is None:
            ids = self._waiting.popleft()
            self._take(ids, partial(self._call, self._fidelity(ids), X[ids]))
            return
        while self._waiting and pool.has_room(len(self._running)):
            ids = self._waiting.popleft()
            self._running[self._start(pool, self._fidelity(ids), X[ids])] = ids
        for call in pool.finished(self._running):
            self._take(self._running[call], partial(pool.take, call))
            del self._running[call]

    def _take(self, ids: np.ndarray, call: Callable[[], Answer]) -> None:
        """Record the values of one call, or its failure."""
        try:
            outcome = self._outcome(call, self._fidelity(ids), self.schedule.ledger.X[ids])
        except Exception as error:
            error.add_note(f"Trial {ids[0]} was in the call, and is still pending.")
            raise
        if isinstance(outcome, Exception):
            self._fail(ids, repr(outcome))
        else:
            self._receive(ids, outcome)
        self._bar.update(self.schedule.cost(ids))

    def _outcome(
        self, call: Callable[[], Answer], fidelity: int, X: np.ndarray
    ) -> Values | Exception:
        """The values of a call at ``X``, or the function's exception if that is one to catch."""
        simulator = self.simulators[fidelity]
        try:
            values, dtype, traced = call()
        except Failure as failure:
            error = failure.error
        else:
            proven = max(simulator.proven, len(X))
            self.simulators[fidelity] = replace(
                simulator, dtype=dtype, traced=traced, proven=proven
            )
            return values
        # An executor that the function itself uses says nothing about the nodes either.
        if isinstance(error, self.catch) and not isinstance(error, BrokenExecutor | CancelledError):
            return error
        # A function that has never worked on such a shape may be written for another.
        batch = len(X) > 1 and not simulator.pointwise
        if type(error) in MISMATCHES and simulator.proven <= batch:
            raise simulator.mismatch(X, f"raised {error!r}") from error
        raise error

    def _receive(self, ids: np.ndarray, values: Values) -> None:
        """Save the good values of one call, then object to the others."""
        schedule = self.schedule
        values = schedule.matched(values, "The integrand's value")
        try:
            good = schedule.acceptable(values)
        except ValueError as error:
            x = schedule.strategy.measure.by_name(schedule.ledger.X[ids[0]].tolist())
            advice = (
                f", with fidelity {self._fidelity(ids)}. All fidelities must return the same "
                "outputs, so interpolate curves to one grid"
            ) * (len(self.simulators) > 1)
            raise ValueError(
                f"{error} That was at x = {x} (trial {ids[0]}){advice}. If a solver stopped early, "
                "there or in the earlier runs, let f raise an exception for it and pass that as "
                "catch."
            ) from None
        schedule.unsaved.append((ids, values) if good.all() else (ids[good], values.rows(good)))
        self._save()
        if self.catch:
            self._fail(ids[~good], NOT_FINITE)
        elif not good.all():
            row = good.argmin()
            x = schedule.strategy.measure.by_name(schedule.ledger.X[ids[row]].tolist())
            raise ValueError(
                f"The integrand must be finite, but returned {values.Y[row].squeeze().tolist()} at "
                f"x = {x} (trial {ids[row]}). To go on without such nodes, pass catch=ValueError."
            )

    def _fail(self, ids: np.ndarray, reason: str) -> None:
        for id in ids.tolist():
            with self.schedule.synced():
                self.schedule.fail(id, reason)

    def _save(self) -> None:
        with self.schedule.synced():
            self.schedule.save_waiting()

    def _drain(self) -> None:
        """After an exception, keep the values of the calls that had started."""
        pool, said = self.pool, False
        while pool and self._running:
            # An executor may show only later which calls wait, and a broken one never.
            with suppress(Exception):
                for call in pool.cancel_queued():
                    self._running.pop(call, None)
            finished = pool.finished(self._running, wait=False)
            for call in finished:
                # The run is ending already. A bad value stays pending, an unsaved one queued.
                with suppress(Exception):
                    if not pool.interrupted(call):
                        self._receive(self._running[call], pool.take(call).values)
                del self._running[call]
            if self._running and not said:
                said, count = True, len(self._running)
                self._say(f"Stopping once {count} running call(s) end. Interrupt to abandon them.")
