"""Studies with the default nodes and inference: kills, workers, long journals and resumes.

    python benchmarks/studies.py [kills] [workers] [journal] [resumes]

It needs ``fork``, and exits with an error if a target is missed.
"""

import argparse
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import pn_torch as pn
from pn_torch.study.ledger import Values
from pn_torch.study.recheck import Recheck, Stored
from pn_torch.test_functions import genz

FORK = multiprocessing.get_context("fork")


def ask_and_tell(problem, path, acknowledge):
    study = pn.Study(problem.measure, 64, path)
    while trials := study.pending or study.ask(4):
        for trial in trials:
            value = problem(trial.x[None]).item()
            study.tell(trial.id, value)
            acknowledge((trial.x.tolist(), value))


def kills(folder):
    """Kill a process at random moments, and restart it, until each of several studies is done."""
    rng, killed, lost, studies, same = random.Random(0), 0, 0, 0, 0
    while killed < 200:
        problem, path = genz("gaussian", 2, studies), folder / f"kills{studies}.jsonl"
        acknowledged, (reader, writer), finished = [], FORK.Pipe(), False
        while not finished:
            child = FORK.Process(target=ask_and_tell, args=(problem, path, writer.send))
            child.start()
            # Some kills come while it opens the journal or plans; the others while it tells.
            if rng.random() < 0.7:
                while child.is_alive() and not reader.poll(0.01):
                    pass
            time.sleep(rng.uniform(0, 0.015))
            child.kill()
            child.join()
            if child.exitcode not in (0, -signal.SIGKILL):
                raise RuntimeError("The study's process failed.")
            killed += child.exitcode != 0
            while reader.poll():
                acknowledged.append(reader.recv())
            study = pn.Study(problem.measure, path=path)
            held = list(zip(study.X.tolist(), study.Y.flatten().tolist()))
            lost += sum(pair not in held for pair in acknowledged)
            finished = len(held) == 64
        resumed, whole = study.result(), pn.integrate(problem, problem.measure, batch_size=1)
        same += all(getattr(resumed, k).equal(getattr(whole, k)) for k in ("X", "mean", "variance"))
        studies += 1
    print(f"{killed} kills: {lost} acknowledged values lost")
    print(f"{same} of {studies} resumed studies equal an uninterrupted run, bit for bit")
    return not lost and same == studies


def timed_run(problem, workers, seconds, **options):
    """The wall time and relative error of a run whose evaluations vary threefold in length."""

    def sleeping(X):
        time.sleep(seconds * random.Random(X.sum().item()).uniform(0.5, 1.5))
        return problem(X)

    start = time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        result = pn.integrate(sleeping, problem.measure, executor=pool, progress=False, **options)
    return time.perf_counter() - start, abs(result.mean.item() / problem.integral - 1)


def workers(_):
    """Eight workers against one: the time of a whole call. The result is the same."""
    one, eight = (timed_run(genz("gaussian", 5), count, 2.0, budget=64) for count in (1, 8))
    gain = one[0] / eight[0]
    print(f"64 evaluations of 1 to 3 s: {one[0]:.1f} s, 8 workers {eight[0]:.1f} s, {gain:.1f}x")
    return gain >= 5 and one[1] == eight[1]


def median_time(call, repeats):
    times = []
    for i in range(repeats):
        start = time.perf_counter()
        call(i)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def journal_costs(path, count):
    """The times to open a journal of ``count`` values, to tell one more, and to sync a line."""
    measure = pn.Uniform([0] * 5, 1)
    study = pn.Study(measure, path=path)
    trials = study.ask(count + 200)
    for trial in trials[:count]:
        study.tell(trial.id, trial.x.sum())
    opening = median_time(lambda _: pn.Study(measure, path=path), 7)
    telling = median_time(lambda i: study.tell(count + i, 1.0), 200)
    with open(path.with_suffix(".floor"), "wb", buffering=0) as file:
        floor = median_time(lambda _: (file.write(bytes(70)), os.fsync(file.fileno())), 200)
    print(
        f"{count:,} values: open {1e3 * opening:.0f} ms, tell {1e3 * telling:.2f} ms "
        f"(a bare write and sync {1e3 * floor:.2f} ms)"
    )
    return opening, telling


def journal(folder):
    """Opening should take ten times as long with ten times the values, and telling no longer."""
    short, long = (journal_costs(folder / f"{count}.jsonl", count) for count in (1_000, 10_000))
    print(f"ten times the values: open {long[0] / short[0]:.1f}x, tell {long[1] / short[1]:.2f}x")
    return long[0] / short[0] < 15 and long[1] / short[1] < 1.5


def refusals(old, new, repeats=400):
    """The share of resumes of 64 values that the default check refuses, and its mean cost."""
    refused, calls = 0, []

    def evaluate(X, together):
        calls.append(len(X))
        return [Values(np.full((1, 1), value, float)) for value in new(X)]

    for seed in range(repeats):
        X = pn.Uniform([0, 0], 1).sample(64, seed, "sobol").numpy()
        stored = Stored(X, Values(old(X).astype(float)[:, None]), {}, "a table")
        try:
            Recheck(stored, 6, "f").run(evaluate, noisy=False)
        except pn.JournalError:
            refused += 1
    return refused / repeats, sum(calls) / repeats


def resumes(_):
    """Undeclared noise should resume, and a changed function should not."""
    rng = np.random.default_rng(0)

    def smooth(X):
        return np.sin(3 * X[:, 0] - 2 * X[:, 1])

    def normal(X):
        return smooth(X) + 0.1 * rng.normal(size=len(X))

    noises = {
        "normal noise": normal,
        "gamma factor": lambda X: np.exp(4 * X[:, 0]) * rng.gamma(2, 0.5, len(X)),
        "Cauchy noise": lambda X: rng.standard_cauchy(len(X)),
        "counts": lambda X: rng.poisson(3, len(X)),
        "0/1 at 8%": lambda X: rng.random(len(X)) < 0.08,
    }
    changes = {
        "a factor of 1.0001": (smooth, lambda X: 1.0001 * smooth(X)),
        "a strip of 25%": (smooth, lambda X: smooth(X) + (X[:, 0] > 0.75)),
        "a strip of 10%": (smooth, lambda X: smooth(X) + (X[:, 0] > 0.9)),
        "a threshold moved by 10%": (lambda X: X[:, 0] > 0.5, lambda X: X[:, 0] > 0.6),
        "a shift of 8 noises": (normal, lambda X: normal(X) + 0.8),
        "a shift of 20 noises": (normal, lambda X: normal(X) + 2),
    }
    shares = {}
    for name, pair in ({name: (f, f) for name, f in noises.items()} | changes).items():
        shares[name], cost = refusals(*pair)
        print(f"{name}: {shares[name]:.1%} refused, after {cost:.0f} evaluations")
    return max(shares[name] for name in noises) < 0.02 and shares["a factor of 1.0001"] == 1


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kills, workers, journal, resumes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    names = parser.parse_args().parts or parts
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in names if not parts[name](Path(folder))]
    if missed:
        raise SystemExit(f"Missed the target of: {', '.join(missed)}")
