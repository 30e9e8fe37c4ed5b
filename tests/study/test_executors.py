"""The loop on threads, processes, a Dask cluster and submitit."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import time
import warnings
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import submitit
import torch
from averaging import Averaging, Counted, atol_for, wave
from distributed import Client, LocalCluster

import pn_torch as pn
from pn_torch.study import IntegrandError

PATIENCE = 60
FIRST_NODE = pn.Study(Averaging()).ask()[0].x.item()


def serial(budget):
    return pn.Study(Averaging(), budget).run(wave)


class Opaque(Executor):
    """An executor that does not say how many workers it has."""

    def __init__(self, pool):
        self.submit = pool.submit


@pytest.mark.parametrize(("workers", "wrap"), [(4, lambda pool: pool), (12, Opaque)])
def test_every_worker_is_used(workers, wrap):
    barrier = threading.Barrier(workers, timeout=PATIENCE)

    def f(X):
        barrier.wait()
        return wave(X)

    with ThreadPoolExecutor(workers) as pool:
        result = pn.Study(Averaging(), 24).run(f, wrap(pool))
        assert pool.submit(int).result() == 0  # it was not shut down
    assert result.X.equal(serial(24).X) and result.Y.equal(serial(24).Y)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("atol", [None, 1e-9])
def test_nobody_waits_for_a_straggler(adaptive, atol):
    others = threading.Semaphore(0)

    def f(X):
        if X.item() == FIRST_NODE:
            assert all(others.acquire(timeout=PATIENCE) for _ in range(29))
        others.release()
        return wave(X)

    with ThreadPoolExecutor(3) as pool:
        study = pn.Study(Averaging(stage=5, reads_values=adaptive), 30, atol=atol)
        assert study.run(f, pool, asynchronous=adaptive or None).Y.equal(serial(30).Y)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_tolerance_stops_the_workers_and_every_value_is_used(asynchronous):
    f = Counted()
    with ThreadPoolExecutor(4) as pool:
        study = pn.Study(Averaging(stage=10), 1000, atol=atol_for(15))
        result = study.run(f, pool, asynchronous=asynchronous)
    assert result.converged and len(result.X) == len(f.X) and study.pending == []
    assert 20 <= len(f.X) <= (43 if asynchronous else 20)


@pytest.mark.parametrize("error", [OSError("gone"), KeyboardInterrupt()])
@pytest.mark.parametrize("wrap", [lambda pool: pool, Opaque])
def test_running_evaluations_are_kept_after_an_exception(error, wrap):
    started, paid = threading.Semaphore(0), []

    def f(X):
        if X.item() == FIRST_NODE:
            assert all(started.acquire(timeout=PATIENCE) for _ in range(3))
            raise error
        started.release()
        time.sleep(0.1)
        paid.append(X.item())
        return wave(X)

    with ThreadPoolExecutor(4) as pool, pytest.raises(type(error)) as caught:
        pn.Study(Averaging(), 200).run(f, wrap(pool))
    study = caught.value.study
    assert sorted(study.X.flatten().tolist()) == sorted(paid) and 3 <= len(paid) < 100
    assert study.run(wave).Y.equal(serial(200).Y)


def test_a_wrong_shape_is_explained_on_an_executor_too():
    with ThreadPoolExecutor(2) as pool, pytest.raises(IntegrandError, match="pointwise=True"):
        pn.Study(Averaging(pn.Uniform([0, 0], 1)), 8).run(lambda x: x[0] * x[1], pool)


def process_id(X):
    return torch.stack([wave(X), torch.full_like(X[:, 0], os.getpid())], -1)


def dies_at(x, X):
    if X.item() == x:
        os.kill(os.getpid(), signal.SIGKILL)
    return wave(X)


def processes(count):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("Other processes could not import this module.")
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"))


def test_a_process_pool(tmp_path):
    with processes(2) as pool:
        result = pn.Study(Averaging(), 40, tmp_path / "run.jsonl").run(process_id, pool)
    assert result.Y[:, :1].equal(serial(40).Y) and os.getpid() not in result.Y[:, 1]


def test_a_broken_pool_fails_no_trial(tmp_path):
    f, path = partial(dies_at, serial(40).X[20].item()), tmp_path / "run.jsonl"
    with processes(1) as pool, pytest.raises(BrokenExecutor):
        pn.Study(Averaging(), 40, path).run(f, pool, catch=Exception)
    rest = Counted()
    assert pn.Study(Averaging(), 40, path).run(rest, recheck=0).Y.equal(serial(40).Y)
    assert len(rest.X) == 20


@pytest.mark.parametrize("f", [lambda X: X, Counted(threading.Lock().acquire)])
def test_a_function_that_cannot_be_pickled_fails_no_trial(f, tmp_path):
    study = pn.Study(Averaging(), 8, tmp_path / "run.jsonl")
    with processes(2) as pool, pytest.raises((pickle.PicklingError, TypeError)) as caught:
        study.run(f, pool, catch=Exception)
    assert "pickle" in str(caught.value) and "top level" in caught.value.__notes__[0]
    assert not study.failed and study.run(wave).Y.equal(serial(8).Y)


def test_an_executor_that_was_shut_down_fails_no_trial():
    study, pool = pn.Study(Averaging(), 8), ThreadPoolExecutor(1)
    pool.shutdown()
    with pytest.raises(RuntimeError, match="shutdown(.|\n)*no trial was charged"):
        study.run(wave, pool, catch=Exception)
    assert not study.failed


class Diverged(Exception):
    """Pickle cannot rebuild it, for either of two reasons."""

    def __init__(self, step, residual):
        super().__init__(f"step {step}")
        self.residual, self.solver = residual, threading.Lock()


def diverges(X):
    if X.item() == FIRST_NODE:
        raise Diverged(7, 0.5)
    return wave(X)


def test_an_exception_that_cannot_be_pickled_is_still_the_functions():
    with processes(1) as pool:
        with pytest.raises(Diverged, match="step 7(.|\n)*in diverges") as caught:
            pn.Study(Averaging(), 4).run(diverges, pool)
        result = pn.Study(Averaging(), 4).run(diverges, pool, catch=Diverged)
    assert caught.value.residual == 0.5
    assert result.diagnostics["failure_reasons"] == ["Diverged('step 7')"]


def test_no_wait_is_endless_since_ctrl_c_would_not_end_it_on_windows(monkeypatch):
    wait, timeouts = threading.Condition.wait, []

    def watched(self, timeout=None):
        if threading.current_thread() is threading.main_thread():
            timeouts.append(timeout)
        return wait(self, timeout)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # starting the thread is a wait too
        monkeypatch.setattr(pool, "_adjust_thread_count", lambda: None)
        monkeypatch.setattr(threading.Condition, "wait", watched)
        study = pn.Study(Averaging(), 3)
        for _ in range(2):
            study.run(lambda X: time.sleep(0.02) or wave(X), pool, progress=False)
    assert timeouts and None not in timeouts and max(timeouts) <= 1


class Silent(Executor):
    """It takes the last call first and never marks one as running, so any can be cancelled."""

    def __init__(self, calls):
        self.calls, self.stack = calls, []

    def submit(self, *call):
        self.stack.append((future := Future(), call))
        if len(self.stack) == self.calls:
            threading.Thread(target=self.work).start()
        return future

    def work(self):
        for future, (function, *args) in reversed(self.stack):
            try:
                future.set_result(function(*args))
            except Exception as error:
                if not future.cancelled():
                    future.set_exception(error)


def test_a_call_is_not_cancelled_unless_it_is_known_to_wait():
    f = Counted(lambda X: time.sleep(0.01) or wave(X), at=1, error=OSError())
    with pytest.raises(OSError) as caught:
        pn.Study(Averaging(), 20).run(f, Silent(20))
    assert len(caught.value.study.X) == len(f.X) == 19


def test_submitit_runs_jobs_and_reports_their_errors(tmp_path, monkeypatch):
    def f(x):
        if x.item() == first:
            raise subprocess.CalledProcessError(3, "solver")
        return x * (1 - x)

    first, study = FIRST_NODE, pn.Study(Averaging(), 2, tmp_path / "run.jsonl")
    monkeypatch.setenv("PYTHONPATH", str(Path(pn.__file__).parents[1]))
    executor = submitit.AutoExecutor(tmp_path / "jobs", cluster="local")
    result = study.run(f, executor, pointwise=True, catch=subprocess.CalledProcessError)
    assert result.Y.equal(serial(2).Y[1:])
    assert result.diagnostics["failure_reasons"] == ["CalledProcessError(3, 'solver')"]


def test_a_job_that_cannot_start_fails_no_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    study, executor = pn.Study(Averaging(), 2), submitit.LocalExecutor(tmp_path, python="false")
    with pytest.raises(RuntimeError, match="not produced any output(.|\n)*no trial was charged"):
        study.run(wave, executor, catch=Exception)
    assert not study.failed and len(study.pending) == 2


class SlurmJob(submitit.Job):
    """The first job has failed and the second has started, which only a new ``sacct`` shows."""

    def __init__(self, call, queue):
        self.call, self.queue, self.place = call, queue, len(queue.jobs)
        self.cancelled = self._cancel_at_deletion = False

    @property
    def state(self):
        return "RUNNING" if self.place == 1 and self.queue.fresh else "PENDING"

    def done(self, force_check=False):
        self.queue.fresh |= force_check
        return self.place == 0 or (self.place == 1 and self.queue.jobs[-1].cancelled)

    def cancel(self):
        self.cancelled = True

    def result(self):
        return pickle.loads(pickle.dumps(self.call()))

    def exception(self):
        return None


class Slurm(submitit.Executor):
    jobs, fresh = (), False

    def _internal_process_submissions(self, submissions):
        self.jobs += (SlurmJob(submissions[0].result, self),)
        return self.jobs[-1:]


def test_a_stop_on_slurm_cancels_only_the_jobs_that_wait(tmp_path):
    with pytest.raises(Diverged) as caught:
        pn.Study(Averaging(), 12).run(diverges, queue := Slurm(tmp_path))
    assert [job.cancelled for job in queue.jobs] == [False] * 2 + [True] * 10
    assert [trial.id for trial in caught.value.study.done] == [1]


@contextmanager
def dask_client(folder, **workers):
    cluster = LocalCluster(
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
        local_directory=folder,
        **workers,
    )
    with cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def threaded_client(tmp_path):
    with dask_client(tmp_path, n_workers=1, threads_per_worker=3, processes=False) as client:
        yield client


def test_a_stop_on_dask_keeps_the_calls_that_run_wherever_they_were_in_line(
    threaded_client, tmp_path
):
    def f(X):
        """The tenth call to start fails, and the later ones outlast the stop."""
        (folder / str(X.item())).touch()
        if len(list(folder.iterdir())) >= 10:
            try:
                (tmp_path / "failed").mkdir()
            except FileExistsError:
                time.sleep(1.5)
            else:
                (folder / str(X.item())).rename(folder / "failed")
                raise OSError("gone")
        return X

    (folder := tmp_path / "started").mkdir()
    with pytest.raises(OSError, match="gone") as caught:
        pn.Study(Averaging(), 60).run(f, threaded_client)
    started = {file.name for file in folder.iterdir()} - {"failed"}
    assert set(map(str, caught.value.study.X.flatten().tolist())) == started and len(started) < 40


def test_a_dask_cluster_without_workers_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr("pn_torch.study.pool._PATIENCE", 0.0)
    with dask_client(tmp_path, n_workers=0, processes=False) as client, warnings.catch_warnings():
        warnings.filterwarnings("error", "The Dask cluster has no workers")
        with pytest.raises(UserWarning, match="cluster.scale"):
            pn.Study(Averaging(), 1).run(torch.clone, client)


def test_dask_retries_a_call_and_a_closed_client_ends_the_run(threaded_client, tmp_path):
    def flaky(X):
        if not (marker := tmp_path / "tried").exists():
            marker.touch()
            raise OSError("not mounted")
        return X

    assert len(pn.Study(Averaging(), 1).run(flaky, threaded_client.get_executor(retries=1)).X) == 1

    study = pn.Study(Averaging(), 4)
    stuck = threaded_client.get_executor(resources={"licence": 1})  # which no worker has
    (closing := threading.Timer(0.3, threaded_client.close)).start()
    with pytest.raises((BrokenExecutor, CancelledError)):
        study.run(flaky, stuck, catch=Exception)
    closing.join()
    assert not study.failed


def test_a_dask_cluster_that_loses_a_worker_or_has_a_passing_error(tmp_path):
    victim, marker = serial(24).X[9].item(), tmp_path / "killed"

    def f(X):
        if X.item() == victim and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return X * (1 - X)

    with dask_client(tmp_path, n_workers=2, threads_per_worker=1) as client:
        path = tmp_path / "run.jsonl"
        result = pn.Study(Averaging(), 24, path).run(f, client.get_executor())
        assert int(marker.read_text()) != os.getpid()
        assert result.Y.equal(serial(24).Y)
        # The client itself will do too.
        assert pn.Study(Averaging(), 30, path).run(f, client).Y.equal(serial(30).Y)

        def flaky(X):
            if not (tmp_path / "mounted").exists():
                raise OSError("not mounted")
            return X * (1 - X)

        # Dask remembers a task's failure for as long as the exception holds its future.
        with pytest.raises(OSError, match="not mounted") as caught:
            pn.Study(Averaging(), 1).run(flaky, client.get_executor())
        (tmp_path / "mounted").touch()
        assert caught.value.study.run(flaky, client.get_executor()).Y.equal(serial(1).Y)
