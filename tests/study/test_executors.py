"""The loop on threads, processes and a Dask cluster."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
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


def test_a_dask_cluster_that_loses_a_worker_or_has_a_passing_error(tmp_path):
    victim, marker = serial(24).X[9].item(), tmp_path / "killed"

    def f(X):
        if X.item() == victim and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return X * (1 - X)

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
        local_directory=tmp_path,
    )
    with cluster, Client(cluster) as client:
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
