"""``integrate_data`` on long tables of random points, and ``integrate`` on large pools.

python benchmarks/scattered.py tables | pools
"""

import resource
import sys
import time

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits, load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale

import pn_torch as pn


def tables():
    for name in ("gaussian", "continuous", "discontinuous"):
        problem = pn.test_functions.genz(name, 3, seed=100)
        for n in (10_000, 100_000):
            X, start = problem.measure.sample(n, seed=1), time.process_time()
            result = pn.integrate_data(X, problem(X), problem.measure)
            seconds = time.process_time() - start
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            found = result.mean - problem.integral, result.interval()[1] - result.mean
            error, width, plain = (
                abs(x.item() / problem.integral)
                for x in (*found, problem(X).mean() - problem.integral)
            )
            cells = f"{error:.1e} | {width:.1e} | {plain:.1e} | {seconds:.0f} | {peak:.1f}"
            print(f"| {name} | {n:,} | {cells} |", flush=True)


def losses():
    """Features, and each row's loss under a model that was fitted to them."""
    for name, load in (("Digits, log loss", load_digits), ("Wine, log loss", load_wine)):
        X, y = load(return_X_y=True)
        chances = LogisticRegression(C=0.003).fit(scale(X), y).predict_proba(scale(X))
        yield name, X, -np.log(chances[np.arange(len(y)), y])
    X, y = load_diabetes(return_X_y=True)
    yield "Diabetes, absolute error", X, abs(Ridge(0.1).fit(X, y).predict(X) - y)
    X = np.random.default_rng(1).standard_t(5, (50_000, 6)) @ np.cos(
        np.arange(384).reshape(6, 64) ** 2
    )
    yield "Six hidden factors", X, np.logaddexp(0, X[:, :8].mean(1))


def pools(budget=48, seeds=20):
    for name, X, y in losses():
        row_of = {x.tobytes(): i for i, x in enumerate(X)}

        def f(points, y=y, row_of=row_of):
            return y[[row_of[x.tobytes()] for x in points]]

        start, pool = time.process_time(), pn.Empirical(X)
        runs = [pn.integrate(f, pool, budget, seed=100 + i, numpy=True) for i in range(seeds)]
        errors = torch.cat([run.mean for run in runs]) - y.mean()
        covered = (errors.abs() <= torch.cat([run.interval()[1] - run.mean for run in runs])).sum()
        ratio = errors.square().mean().sqrt() / (y.std() * np.sqrt(1 / budget - 1 / len(y)))
        print(
            f"| {name} | {len(X):,} x {X.shape[1]} | {ratio:.2f} | "
            f"{covered} of {seeds} | {(time.process_time() - start) / seeds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    {"tables": tables, "pools": pools}[sys.argv[1]]()
