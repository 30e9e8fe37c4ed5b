"""The loop that evaluates a study's nodes, here or on an executor."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from filelock import Timeout
from tqdm import tqdm

from pn_torch.inference.result import Result
from pn_torch.study.earlier import add
from pn_torch.study.identity import Identity, Stored
from pn_torch.study.journal import JournalError
from pn_torch.study.ledger import DONE, PENDING, Values
from pn_torch.study.pool import Pool
from pn_torch.study.schedule import Schedule
from pn_torch.study.simulator import MISMATCHES, IntegrandError, Simulator

#: What an ``except`` clause takes.
Exceptions: TypeAlias = type[Exception] | tuple[type[Exception], ...]

_LARGEST_BATCH = 2**16
_BAR_DELAY = 2.0


@dataclass(eq=False)
class Loop:
    """One run: ask, evaluate and tell until nothing is left. ``Study.run`` has the options."""

    schedule: Schedule
    simulators: list[Simulator]
    pool: Pool | None
    batch_size: int | None
    asynchronous: bool
    catch: Exceptions
    progress: bool
    resumed: Sequence[Stored]
    recheck: int | None
    _identities: list[Identity] = field(default_factory=list)
    _waiting: deque[np.ndarray] = field(default_factory=deque)
    _started: set[int] = field(default_factory=set)
    _bar: Any = None

    def run(self) -> Result:
        schedule = self.schedule
        with self._alone():
            self._save()
            self._claim()
            with schedule.synced() as ledger:
                ids, spent = ledger.ids(PENDING), schedule.spent()
                # What an earlier run left pending comes first, as far as the budget now goes.
                self._queue(ids[: schedule.affordable(ledger.fidelity[ids], spent)])
            with tqdm(
                total=ledger.budget,
                initial=spent,
                bar_format="{l_bar}{bar}| {n:,.0f}/{total_fmt} [{elapsed}<{remaining}]",
                delay=_BAR_DELAY,
                leave=False,
                disable=not self.progress,
            ) as self._bar:
                try:
                    while self._advance():
                        self._evaluate()
                finally:
                    self._drain()
                    self._part()
            with schedule.synced():
                return schedule.result()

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
        schedule, several = self.schedule, len(self.simulators) > 1
        for fidelity, simulator in enumerate(self.simulators):
            identity = Identity(simulator.function, f"Simulator {fidelity}" if several else "f")
            self._identities.append(identity)
            for stored in (*self._held(fidelity), *self.resumed[fidelity : fidelity + 1]):
                if len(stored.X):
                    probe = partial(self._probe, fidelity)
                    identity.claim(stored, probe, self.recheck, schedule.strategy.noisy)
        schedule.graphs.parameters = [t for i in self._identities for t in i.moments[0].parameters]
        if self.resumed:
            with schedule.synced():
                X, Y = map(np.vstack, zip(*((s.X, s.values.Y) for s in self.resumed)))
                counts = [len(stored.X) for stored in self.resumed]
                add(schedule, X, Values(Y), np.arange(len(counts)).repeat(counts))
        self._record(range(len(self.simulators)))

    def _held(self, fidelity: int) -> list[Stored]:
        """The study's values, unless no function gave any and the caller has just supplied them."""
        schedule = self.schedule
        with schedule.synced() as ledger:
            record, done = ledger.functions.get(fidelity), ledger.ids(DONE)
            if record is None and not schedule.inherited and not self.recheck:
                return []
            done = done[ledger.fidelity[done] == fidelity]
            where = str(schedule.journal.path) if schedule.journal else "this study"
            return [Stored(ledger.X[done], ledger.values(done), record, where)]

    def _probe(self, fidelity: int, X: np.ndarray) -> list[Values | None]:
        """New values at nodes that have one, or ``None`` for a failure that the run would catch."""
        simulator, pool = replace(self.simulators[fidelity], graphs=False), self.pool
        found: list[Values | None] = []
        size = pool.workers if pool else 1
        for nodes in np.split(X[:, None], range(size, len(X), size)):
            calls = [
                pool.start(simulator, x).result if pool else partial(simulator, x) for x in nodes
            ]
            for x, call in zip(nodes, calls):
                outcome = self._outcome(call, simulator, x)
                found.append(None if isinstance(outcome, Exception) else outcome)
        return found

    def _watch(self, fidelities: Sequence[int]) -> None:
        for fidelity in fidelities:
            self._identities[fidelity].watch()
        self._record(fidelities)

    def _part(self) -> None:
        """Record the functions as the run leaves them. That only spares the next a few calls."""
        try:
            self._watch(range(len(self.simulators)))
        except (JournalError, OSError):
            self.schedule.ledger.functions.update(enumerate(i.record() for i in self._identities))

    def _record(self, fidelities: Sequence[int]) -> None:
        with self.schedule.synced() as ledger:
            for fidelity in fidelities:
                function = self._identities[fidelity].record()
                if function != ledger.functions.get(fidelity):
                    record = {"event": "function", "fidelity": fidelity, "function": function}
                    self.schedule.commit(record)

    def _say(self, message: str) -> None:
        if self.progress:
            tqdm.write(message, file=sys.stderr)

    def _advance(self) -> bool:
        """Find work for idle workers. Returns whether any is waiting or running."""
        busy = len(self._waiting) + (len(self.pool.running) if self.pool else 0)
        idle = (self.pool.workers if self.pool else 1) - busy
        if idle > 0 and (self.asynchronous or not busy):
            with self.schedule.synced():
                # Workers that wait for each other have no say in the size of a stage.
                self._queue(self.schedule.ask(idle if self.asynchronous else 1, whole=True))
        return bool(busy or self._waiting)

    def _queue(self, ids: np.ndarray) -> None:
        """Cut ids into calls, each so small beside the run so far that a crash loses little."""
        careful = self.schedule.journal or self.pool or self.catch or self.simulators[0].pointwise
        fidelity = self.schedule.ledger.fidelity[ids]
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

    def _evaluate(self) -> None:
        """Start what is waiting, and take in at least one call's outcome."""
        X, pool = self.schedule.ledger.X, self.pool
        if pool is None:
            ids = self._waiting.popleft()
            self._take(ids, partial(self.simulators[self._fidelity(ids)], X[ids]))
            return
        while self._waiting and not pool.full:
            ids = self._waiting.popleft()
            pool.submit(self.simulators[self._fidelity(ids)], X[ids], ids)
        for future in pool.finished():
            self._take(pool.running[future], future.result)
            del pool.running[future]

    def _take(self, ids: np.ndarray, call: Callable[[], Values]) -> None:
        """Record the values of one call, or its failure."""
        simulator = self.simulators[self._fidelity(ids)]
        outcome = self._outcome(call, simulator, self.schedule.ledger.X[ids])
        if isinstance(outcome, Exception):
            self._fail(ids, repr(outcome))
        else:
            self._receive(ids, outcome)
        self._bar.update(self.schedule.cost(ids))

    def _outcome(
        self, call: Callable[[], Values], simulator: Simulator, X: np.ndarray
    ) -> Values | Exception:
        """The values of a call at ``X``, or its exception if that is one to catch."""
        try:
            return call()
        except (IntegrandError, BrokenExecutor, CancelledError):
            raise  # these say nothing about the nodes
        except self.catch as error:
            return error
        except MISMATCHES as error:
            # A function that has never worked on such a shape may be written for another.
            batch = len(X) > 1 and not simulator.pointwise
            if type(error) not in MISMATCHES or simulator.proven > batch:
                raise
            raise simulator.mismatch(X, f"raised {error!r}") from error

    def _receive(self, ids: np.ndarray, values: Values) -> None:
        """Save the good values of one call, then object to the others."""
        schedule, fidelity = self.schedule, self._fidelity(ids)
        good = schedule.acceptable(values)
        schedule.unsaved.append((ids, values) if good.all() else (ids[good], values.rows(good)))
        if len(self._identities[fidelity].moments) == 1:
            self._watch([fidelity])  # now, because a run that is killed has no end
        self._save()
        if len(ids) > self.simulators[fidelity].proven:
            self.simulators[fidelity] = replace(self.simulators[fidelity], proven=len(ids))
        if self.catch:
            self._fail(ids[~good], "The value was not finite.")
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
        if self.pool is None:
            return
        if count := self.pool.cancel_queued():
            self._say(f"Stopping once {count} running call(s) end. Interrupt to abandon them.")
        while self.pool.running:
            for future in self.pool.finished():
                if not future.cancelled() and future.exception() is None:
                    # The run is ending already. A bad value stays pending, an unsaved one queued.
                    with suppress(ValueError, OSError):
                        self._receive(self.pool.running[future], future.result())
                del self.pool.running[future]
