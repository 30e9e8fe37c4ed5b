"""The calls that an executor has been given."""

from __future__ import annotations

import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any
from uuid import uuid4

import numpy as np

from pn_torch.study.ledger import Values
from pn_torch.study.simulator import Simulator

_ASSUMED_WORKERS = 8


class Pool:
    """An executor and its unfinished calls.

    One whose size is fixed and known gets a call per worker, so that none starts after a stop.
    Any other gets all that there are, which lets a cluster grow to take them.

    Attributes:
        running: The trials' ids for each call that was submitted and not yet taken in.
    """

    def __init__(self, executor: Any, workers: int | None) -> None:
        # A Dask client stands for its executor.
        executor = executor.get_executor() if hasattr(executor, "get_executor") else executor
        if not hasattr(executor, "submit"):
            raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}.")
        self.running: dict[Future[Values], np.ndarray] = {}
        self._executor: Executor = executor
        self._size = workers or getattr(executor, "_max_workers", None)
        self._arrival = threading.Event()
        if isinstance(executor, ProcessPoolExecutor):
            # It forks at its first call. Later, its workers could inherit the journal's lock and
            # outlive us with it, or hang on the OpenMP threads that planning starts.
            executor.submit(int)

    @property
    def workers(self) -> int:
        """How many calls run at once."""
        if not self._size and hasattr(dask := getattr(self._executor, "_client", None), "nthreads"):
            return max(sum(dask.nthreads().values()), 1)  # type: ignore[union-attr]
        return self._size or _ASSUMED_WORKERS

    @property
    def full(self) -> bool:
        return self._size is not None and len(self.running) >= self._size

    def start(self, simulator: Simulator, X: np.ndarray) -> Future[Values]:
        # Dask takes equal arguments for one task, and would repeat its failure without a call.
        return self._executor.submit(simulator, X, uuid4().int)

    def submit(self, simulator: Simulator, X: np.ndarray, ids: np.ndarray) -> None:
        future = self.start(simulator, X)
        self.running[future] = ids
        future.add_done_callback(lambda _: self._arrival.set())

    def finished(self) -> list[Future[Values]]:
        """Wait until some calls have ended. ``concurrent.futures.wait`` misses cancelled ones."""
        while True:
            self._arrival.clear()
            if finished := [future for future in self.running if future.done()]:
                return finished
            self._arrival.wait()

    def cancel_queued(self) -> int:
        """Cancel the calls that have not started. Returns how many go on."""
        if unfinished := [future for future in self.running if not future.done()]:
            # Dask cancels running calls too, so spare those that are first in line.
            for future in unfinished[self.workers :]:
                future.cancel()
        return sum(not future.done() for future in unfinished)
