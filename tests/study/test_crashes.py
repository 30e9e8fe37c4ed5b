"""Processes that share a journal, and that are killed."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from averaging import Averaging, Counted, answer, wave
from tqdm import tqdm

import pn_torch as pn

pytest.importorskip("posix", reason="These tests fork and kill.")
FORK = multiprocessing.get_context("fork")
PATIENCE = 60


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def opened(path, budget=None, **options):
    return pn.Study(Averaging(stage=7), budget, path, **options)


def ask_and_tell(path, budget, acknowledge):
    study = opened(path, budget)
    while trials := study.pending or study.ask(3):
        for trial in trials:
            answer(study, [trial])
            acknowledge(trial.id + 1)


def run(path, budget, acknowledge):
    study = opened(path, budget)

    def f(X):
        acknowledge(len(study.X))
        return wave(X)

    study.run(f)


def test_no_acknowledged_value_is_lost_in_120_kills(tmp_path):
    rng, kills, progress = random.Random(0), 0, set()
    for i in range(12):
        path, (reader, writer) = tmp_path / f"{i}.jsonl", FORK.Pipe()
        for _ in range(10):
            child = FORK.Process(target=[ask_and_tell, run][i % 2], args=(path, 10**6, writer.send))
            child.start()
            # Most kills come while it writes; the others while it creates or reads the file.
            if rng.random() < 0.8:
                assert reader.poll(PATIENCE)
            time.sleep(rng.uniform(0, 0.01))
            child.kill()
            child.join()
            kills += child.exitcode == -signal.SIGKILL
            acknowledged = 0
            while reader.poll():
                acknowledged = reader.recv()
            study = opened(path)
            assert len(study.X) >= acknowledged and study.Y[:, 0].equal(wave(study.X))
            progress.add(acknowledged)
        budget = len(study.X) + 20
        resumed, whole = opened(path, budget).run(wave), opened(None, budget).run(wave)
        assert resumed.X.equal(whole.X) and resumed.mean.equal(whole.mean)
    assert kills == 120 and len(progress) > 10


@pytest.mark.parametrize("journal", [False, True])
def test_an_interrupt_at_any_call_leaves_a_study_that_goes_on(tmp_path, journal, monkeypatch):
    def trace(frame, event, _):
        ours = frame.f_globals.get("__package__") == "pn_torch.study"
        if ours and frame.f_code.co_name != "<genexpr>" and next(calls) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", lambda fd: None)
    whole = pn.Study(Averaging(stage=2), 3, atol=0).run(wave)
    for moment in itertools.count():
        path, calls = tmp_path / f"{moment}.jsonl" if journal else None, itertools.count()
        study, previous = pn.Study(Averaging(stage=2), 3, path, atol=0), sys.gettrace()
        try:
            sys.settrace(trace)
            study.run(wave)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert study.run(wave).Y.equal(whole.Y)
    assert moment > 100


def work(path):
    study, own = opened(path, 90), []
    while trials := study.ask(2):
        for trial in trials:
            study.tell(trial.id, os.getpid())
            own.append(trial.id)
        time.sleep(0.002)
    return os.getpid(), own


def test_processes_share_a_journal_that_none_has_created_yet(path):
    with ProcessPoolExecutor(3, FORK) as pool:
        shares = list(pool.map(work, [path] * 3))
    assert sorted(i for _, own in shares for i in own) == list(range(90))
    study = opened(path)
    assert len(study.X.unique()) == 90 and all((study.Y[own] == pid).all() for pid, own in shares)


def test_each_study_sees_what_the_other_did(path):
    first, second = opened(path, 8), opened(path)
    assert [first.ask()[0].id, second.ask()[0].id] == [0, 1]
    second.tell(0, 1.0)
    with pytest.raises(ValueError, match="different value"):
        first.tell(0, 2.0)
    assert [trial.id for trial in first.pending] == [1]


def test_a_second_run_waits_and_evaluates_nothing_twice(path, monkeypatch, capsys):
    monkeypatch.setattr("pn_torch.study.loop._BAR_DELAY", 0.01)
    both = threading.Barrier(2, timeout=PATIENCE)
    f = Counted(lambda X: time.sleep(0.02) or wave(X))

    def run(_):
        study = opened(path, 20)
        both.wait()
        return study.run(f, version="1")

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert len(f.X) == 20 and first.mean.equal(second.mean)
    assert "Waiting for another run" in capsys.readouterr().err


def test_a_process_that_died_with_the_lock_of_tqdm_holds_up_no_run():
    def die():
        tqdm.get_lock().acquire()
        os._exit(0)

    shared = tqdm.get_lock()
    (child := FORK.Process(target=die)).start()
    child.join()
    try:
        (child := FORK.Process(target=opened(None, 4).run, args=(wave,))).start()
        child.join(PATIENCE)
        assert child.exitcode == 0
    finally:
        child.kill()
        type(shared).mp_lock = shared.locks[0] = FORK.RLock()


def report_and_sleep(X):
    np.savetxt(os.environ["WORKER_FILE"] + ".new", [os.getpid()])
    os.rename(os.environ["WORKER_FILE"] + ".new", os.environ["WORKER_FILE"])
    time.sleep(10 * PATIENCE)


def test_the_orphans_of_a_killed_run_do_not_block_the_next(path, monkeypatch):
    monkeypatch.setenv("WORKER_FILE", str(file := path.with_name("worker")))
    parent = FORK.Process(
        target=lambda: opened(path, 8).run(report_and_sleep, ProcessPoolExecutor(1, FORK))
    )
    parent.start()
    while not file.exists() and parent.is_alive():
        time.sleep(0.01)
    parent.kill()
    with ThreadPoolExecutor(1) as pool:
        try:
            assert len(pool.submit(opened(path).run, wave).result(PATIENCE).X) == 8
        finally:
            os.kill(int(np.loadtxt(file)), signal.SIGKILL)
            parent.join()
