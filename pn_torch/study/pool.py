"""The calls that an executor has been given."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import numpy as np

from pn_torch.study.simulator import Answer, Failure, IntegrandError, Simulator

_ASSUMED_WORKERS = 8
# Seconds between looks. Not every job says when it ends, and on Windows Ctrl-C ends no wait.
_POLL = 0.25
# Seconds that a Dask cluster may have no worker before the user is told.
_PATIENCE = 10.0

_NOT_THE_FUNCTION = (
    "The executor failed here, and no trial was charged for it. Workers must be able to import "
    "pn_torch and to unpickle f: for a ProcessPoolExecutor, define f at the top level of a module. "
    "If a worker died or ran out of time, run again on a working executor. If one trial always "
    "ends its worker, give it up with study.fail(id)."
)


def pool_of(executor: Any, workers: int | None) -> Pool:
    """The pool for an executor, or for a Dask client. Neither Dask nor submitit is imported."""
    executor = executor.get_executor() if hasattr(executor, "get_executor") else executor
    if not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}.")
    packages = {kind.__module__.partition(".")[0] for kind in type(executor).__mro__}
    kind = _Dask if "distributed" in packages else _Submitit if "submitit" in packages else Pool
    return kind(executor, workers)


@contextmanager
def _machinery() -> Iterator[None]:
    """Say so of any exception that is not the function's own."""
    try:
        yield
    except (Failure, IntegrandError):
        raise
    except Exception as error:
        if _NOT_THE_FUNCTION not in getattr(error, "__notes__", ()):  # calls may share one
            error.add_note(_NOT_THE_FUNCTION)
        raise


class Pool:
    """An executor and the calls whose outcomes have not been taken.

    One whose size is fixed and known gets a call per worker, so that none starts after a stop.
    Any other gets all that there are, which lets a cluster grow to take them.
    """

    def __init__(self, executor: Any, workers: int | None) -> None:
        self._executor = executor
        self._size = workers or getattr(executor, "_max_workers", None)
        self._calls: set[Future[Answer]] = set()
        self._arrival = threading.Event()
        if isinstance(executor, ProcessPoolExecutor):
            # It forks at its first call. Later, its workers could inherit the journal's lock and
            # outlive us with it, or hang on the OpenMP threads that planning starts.
            with _machinery():
                executor.submit(int)

    @property
    def workers(self) -> int:
        """How many calls run at once."""
        return self._size or _ASSUMED_WORKERS

    def has_room(self, calls: int) -> bool:
        """Whether it takes another beside so many calls."""
        return self._size is None or calls < self._size

    def start(self, simulator: Simulator, X: np.ndarray) -> Future[Answer]:
        """Submit a call, once there is room for it."""
        while self._size and not self.has_room(len(busy := self._unfinished())):
            self.finished(busy)
        with _machinery():
            call = self._submit(simulator, X)
        self._calls.add(call)
        if hasattr(call, "add_done_callback"):
            call.add_done_callback(lambda _: self._arrival.set())
        return call

    def finished(
        self, calls: Collection[Future[Answer]], wait: bool = True
    ) -> list[Future[Answer]]:
        """Those that have ended, once there are any, or else after one interval without ``wait``.

        ``concurrent.futures.wait`` would miss cancelled calls, and takes no other kind of job.
        """
        while True:
            self._arrival.clear()
            with _machinery():
                if finished := [call for call in calls if self._done(call)]:
                    return finished
                self._waiting()
            self._arrival.wait(_POLL)
            if not wait:
                return []

    def take(self, call: Future[Answer]) -> Answer:
        """Wait for a call. If the function raised, this raises ``Failure``."""
        self.finished([call])
        self._calls.discard(call)
        with _machinery():
            return self._result(call)

    def interrupted(self, call: Future[Answer]) -> bool:
        """Whether a finished call ended in an interrupt or an exit, which ``take`` would raise."""
        return not isinstance(call.exception(), Exception | None) if call.done() else False

    def cancel_queued(self) -> list[Future[Answer]]:
        """Cancel the calls that are known not to have started, and return them."""
        cancelled = [
            call for call in self._queued(self._unfinished()) if call.cancel() is not False
        ]
        self._calls.difference_update(cancelled)
        return cancelled

    def abandon(self) -> None:
        """Cancel whatever is left, as far as the executor can."""
        for call in self._unfinished():
            call.cancel()
        self._calls.clear()

    def _waiting(self) -> None:
        """Called at each look that finds nothing finished."""

    def _unfinished(self) -> list[Future[Answer]]:
        return [call for call in self._calls if not self._done(call)]

    def _submit(self, simulator: Simulator, X: np.ndarray) -> Future[Answer]:
        return self._executor.submit(simulator, X)

    def _done(self, call: Future[Answer]) -> bool:
        return call.done()

    def _result(self, call: Future[Answer]) -> Answer:
        return call.result()

    def _queued(self, calls: list[Future[Answer]]) -> list[Future[Answer]]:
        """Some executors never mark a call as running, and would cancel one that is."""
        queued = [call for call in calls if not (hasattr(call, "running") and call.running())]
        return queued if len(queued) < len(calls) else []


class _Dask(Pool):
    """Its futures do not say whether they run, and its workers take them in any order."""

    def __init__(self, executor: Any, workers: int | None) -> None:
        super().__init__(executor, workers)
        self._client, self._stopped = executor._client, False
        self._next_look = time.monotonic() + _PATIENCE

    @property
    def workers(self) -> int:
        with _machinery():
            return self._size or max(sum(self._client.nthreads().values()), 1)

    def _waiting(self) -> None:
        if time.monotonic() < self._next_look or self._client.status != "running":
            return
        self._next_look = time.monotonic() + _PATIENCE
        if not self._client.nthreads():  # they may be in a queue, so this is no error
            warnings.warn(
                "The Dask cluster has no workers, and the run is waiting for one. If none is on "
                "its way, call cluster.scale(n) or cluster.adapt().",
                stacklevel=1,
            )

    def _submit(self, simulator: Simulator, X: np.ndarray) -> Future[Answer]:
        # Dask would take equal arguments for one task, and repeat its outcome without a call.
        call = self._executor.submit(simulator, X, key=(key := f"pn_torch-{uuid4().hex}"))
        call.key = key
        return call

    def _done(self, call: Future[Answer]) -> bool:
        return call.done() or self._client.status == "closed"

    def _result(self, call: Future[Answer]) -> Answer:
        if not call.done():
            raise BrokenExecutor("The Dask client was closed, or has lost its scheduler.")
        return call.result()

    def _queued(self, calls: list[Any]) -> list[Future[Answer]]:
        if self._stopped or not calls:
            return []
        running = [*self._client.call_stack().values()]
        time.sleep(_POLL)  # for the news of any call that had just ended
        running += [*self._client.call_stack().values(), *self._client.has_what().values()]
        started = {key for keys in running for key in keys}
        self._stopped = True  # that finds them all, and each look troubles every worker
        return [call for call in calls if call.key not in started and not call.done()]


class _Submitit(Pool):
    """Each call is a job, which reports an exception only as text."""

    def __init__(self, executor: Any, workers: int | None) -> None:
        # The local mode has no queue, and would start a whole stage at once.
        local = getattr(executor, "cluster", executor.name()) == "local"
        super().__init__(executor, workers or (os.cpu_count() if local else None))

    def _submit(self, simulator: Simulator, X: np.ndarray) -> Future[Answer]:
        return self._executor.submit(_returning_errors, simulator, X)

    def _result(self, call: Any) -> Answer:
        if isinstance(outcome := call.result(), Exception):
            raise outcome
        return outcome

    def _queued(self, calls: list[Any]) -> list[Future[Answer]]:
        if not any(call.state == "PENDING" for call in calls):
            return []
        calls[0].done(force_check=True)  # renews every job's state, which may be a minute old
        return [call for call in calls if call.state == "PENDING"]


def _returning_errors(simulator: Simulator, X: np.ndarray) -> Answer | Exception:
    try:
        return simulator(X)
    except (Failure, IntegrandError) as error:
        return error
