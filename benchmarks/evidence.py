"""The error and coverage of log_evidence, beside Emukit's WSABI-L and importance sampling.

    python benchmarks/evidence.py [--families ...] [--methods ...] [--cache results.json]

``evidence_real.py`` has the statistical models with broad priors.

Errors are in nats. The seeds start at 100; lower ones served to develop the method. It exits
with an error if a target is missed.
"""

import argparse
import json
import math
import sys
import time
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from peers import HERE, Peer
from problems.likelihoods import FAMILIES, problem
from scipy.special import logsumexp

import pn_torch as pn

STANDARD = ["gaussian", "banana", "two_modes", "heavy_tails", "logistic"]
PEERS = ExitStack()


def ours(warp, f, dim, budget, seed):
    prior, start = pn.Gaussian(np.zeros(dim), 1), time.process_time()
    result = pn.log_evidence(f, prior, budget, seed, warp=warp, numpy=True, progress=False)
    half = (result.interval(0.95)[1] - result.mean).item()
    return {"mean": [result.mean.item()], "half": half, "seconds": time.process_time() - start}


@cache
def emukit_process():
    return PEERS.enter_context(Peer("emukit", HERE / "emukit_evidence.py"))


def emukit(f, dim, budget, seed):
    mean = emukit_process()("wsabi", f=lambda X: f(X.numpy()), dim=dim, budget=budget, seed=seed)
    return {"mean": [mean]}


def sampling(f, dim, budget, seed):
    """The mean likelihood of draws from the prior, 25 times over."""
    draws = np.random.default_rng(seed).normal(size=(25, budget, dim))
    return {"mean": [logsumexp(f(X)) - math.log(budget) for X in draws]}


METHODS = {
    "log": partial(ours, "log"),
    "sqrt": partial(ours, "square root"),
    "emukit": emukit,
    "sampling": sampling,
}


def measure(options):
    """For each method, one row per problem."""
    known = (
        json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    )
    rows = {method: [] for method in options.methods}
    seeds = range(100, 100 + options.seeds)
    for method, seed, family, dim in product(rows, seeds, options.families, options.dims):
        key = f"{method} {family} {dim} {options.budget} {seed}"
        if key not in known:
            f, truth = problem(family, dim, seed)
            row = METHODS[method](f, dim, options.budget, seed)
            errors = np.abs(np.array(row["mean"]) - truth)
            known[key] = row | {"error": np.median(np.where(np.isnan(errors), np.inf, errors))}
            if options.cache:
                options.cache.write_text(json.dumps(known))
        rows[method].append(known[key] | {"family": family, "dim": dim})
    return rows


def median(rows, name="error"):
    return np.median([row[name] for row in rows])


def coverage(rows):
    return np.mean([row["error"] <= row["half"] for row in rows])


def report(rows, options):
    """Print median errors, with the coverage and median half-width where there is an interval."""
    print(f"{'':12}" + "".join(f"{method:>28}" for method in rows))
    groups = [("family", name) for name in options.families] + [("dim", d) for d in options.dims]
    for field, value in [*groups, (None, None)]:
        cells = []
        for own in rows.values():
            own = [row for row in own if row.get(field) == value]
            bar = f" ({coverage(own):.0%}, {median(own, 'half'):.1e})" if "half" in own[0] else ""
            cells.append(f"{median(own):.1e}{bar}")
        label = {"family": value, "dim": f"{value}-D", None: f"all {len(own)}"}[field]
        print(f"{label:12}" + "".join(f"{cell:>28}" for cell in cells))
    for method, own in rows.items():
        seconds = f", median {median(own, 'seconds'):.1f} s" if "seconds" in own[0] else ""
        print(f"{method}: largest error {max(row['error'] for row in own):.2g}{seconds}")


def targets(rows):
    """Each target, and whether it is met."""
    log = rows["log"]
    easy = median([row for row in log if row["family"] == "gaussian" and row["dim"] in (2, 3)])
    return {
        f"Gaussians in 2-D and 3-D: median error {easy:.1e} < 0.01": easy < 0.01,
        f"Coverage {coverage(log):.0%} >= 90%": coverage(log) >= 0.9,
        "Median error below Emukit's": median(log) < median(rows["emukit"]),
        "Median error 10 times below sampling's": 10 * median(log) <= median(rows["sampling"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=STANDARD)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--dims", nargs="+", type=int, default=[2, 3, 4, 5])
    parser.add_argument("--budget", type=int, default=96)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keeps finished runs, and skips them next time")
    options = parser.parse_args()
    with PEERS:
        rows = measure(options)
    report(rows, options)
    if options.families == STANDARD and {"log", "emukit", "sampling"} <= set(rows):
        met = targets(rows)
        for target, good in met.items():
            print(f"{'met' if good else 'MISSED':7}{target}")
        sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
