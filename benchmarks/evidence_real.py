"""log_evidence on statistical models with broad priors, with and without a start near the peak.

    python benchmarks/evidence_real.py [--development] [--methods ...] [--cache results.json]

Each run has the default budget. The start is one draw from the posterior. The method "pyvbmc" runs
that package on the same budget. Errors are in nats, and those of the posterior's mean in its
standard deviations. Times leave out the likelihood's own. It exits with an error if a target is
missed.
"""

import argparse
import json
import math
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from peers import Peer, PeerError
from problems.statistical_models import DEVELOPMENT, HELD_OUT, reference

import pn_torch as pn

# Lower seeds served to develop the method.
FIRST = 200


def ours(model, truth, seed, started=False):
    spent = 0.0

    def timed(X):
        nonlocal spent
        start, values = time.process_time(), model.log_likelihood(X)
        spent += time.process_time() - start
        return values

    prior, point = pn.Product(*model.priors), truth["draws"][seed] if started else None
    start = time.process_time()
    with np.errstate(all="ignore"):
        result = pn.log_evidence(timed, prior, seed=seed, start=point, numpy=True, progress=False)
    seconds, draws = time.process_time() - start - spent, np.array(truth["draws"][:256])
    lower, upper = (end[:, 0].numpy() for end in result.predict(draws).interval())
    values = model.log_likelihood(draws)
    means = [row for row in result.summary().rows if row.quantity == "Mean"]
    return {
        "mean": result.mean.item(),
        "interval": [end.item() for end in result.interval()],
        "parameters": [row.estimate for row in means],
        "halves": [row.upper - row.estimate for row in means],
        "band": np.mean((lower < values) & (values < upper)),
        "seconds": seconds,
    }


def pyvbmc(model, truth, seed):
    def log_joint(Z):
        return model.log_joint(Z.numpy())

    with Peer("pyvbmc") as peer:
        try:
            dim = len(model.priors)
            options = {"dim": dim, "budget": max(64, 25 * dim), "seed": seed}
            row = peer("once", name="evidence", log_joint=log_joint, **options)
        except PeerError:
            return {"mean": math.inf, "parameters": math.inf, "seconds": math.nan}
    return row | {"parameters": model.parameters(np.array(row.pop("Z"))).mean(0).tolist()}


METHODS = {"ours": ours, "start": partial(ours, started=True), "pyvbmc": pyvbmc}


def measure(options):
    """For each method, one row for each model and seed. PyVBMC, which is slow, has one seed."""
    cache = options.cache
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}

    def cached(key, function, *arguments):
        if key not in known:
            known[key] = function(*arguments)
            if cache:
                cache.write_text(json.dumps(known))
        return known[key]

    rows = {method: [] for method in options.methods}
    for make in DEVELOPMENT if options.development else HELD_OUT:
        name, model = make.__name__, make()
        truth, dim = cached(name, reference, model), len(model.priors)
        print(f"{name}: {dim} parameters, {truth['narrower']:.0f} times narrower than the prior")
        for method, own in rows.items():
            seeds = range(FIRST, FIRST + (1 if method == "pyvbmc" else options.seeds))
            for seed in seeds:
                row = cached(f"{name} {method} {seed}", METHODS[method], model, truth, seed)
                own.append(judged(row, truth))
            print(f"  {method:8}{describe(own[-len(seeds) :])}", flush=True)
    return rows


def judged(row, truth):
    """The row with its errors, and those over its half-widths beyond the reference's own doubt."""
    error = abs(row["mean"] - truth["log evidence"])
    shifts = np.abs(row["parameters"] - np.array(truth["mean"]))
    row = row | {"error": error, "shift": (shifts / truth["stddev"]).max()}
    if "interval" not in row:
        return row
    half = abs(row["interval"][int(row["mean"] < truth["log evidence"])] - row["mean"])
    halves = np.hypot(row["halves"], 1.96 * np.array(truth["mean error"]))
    ratio = error / math.hypot(half, 1.96 * truth["error"])
    return row | {
        "half": row["interval"][1] - row["mean"],
        "ratio": ratio,
        "ratios": shifts / halves,
    }


def median(rows, name):
    values = [row[name] for row in rows if not math.isnan(row.get(name, math.nan))]
    return np.median(values) if values else math.nan


def describe(rows):
    names = {"error": "error", "half": "half-width", "shift": "worst mean", "seconds": "seconds"}
    medians = ", ".join(f"{label} {median(rows, name):.2g}" for name, label in names.items())
    unbounded = sum(row.get("half") == math.inf for row in rows)
    return (
        f"{medians}; largest error {max(row['error'] for row in rows):.2g}; {unbounded} unbounded"
    )


def targets(rows):
    """Each target, and whether it is met."""
    met = {}
    for method in (method for method in rows if method != "pyvbmc"):
        own = rows[method]
        ratios = {
            "log Z": np.array([row["ratio"] for row in own]),
            "the means": np.concatenate([row["ratios"] for row in own]),
        }
        for name, each in ratios.items():
            met[f"{method}: coverage of {name} {np.mean(each <= 1):.1%} >= 90%"] = (
                np.mean(each <= 1) >= 0.9
            )
            met[f"{method}: worst miss of {name} {each.max():.2f} <= 3 half-widths"] = (
                each.max() <= 3
            )
        band, worst = np.mean([row["band"] for row in own]), max(row["error"] for row in own)
        met[f"{method}: median error {median(own, 'error'):.3f} < 0.1"] = median(own, "error") < 0.1
        met[f"{method}: the bands of predict hold {band:.0%} >= 90% of the posterior"] = band >= 0.9
        if method == "start":
            met[f"{method}: largest error {worst:.2f} < 0.2"] = worst < 0.2
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--development", action="store_true", help="the models that tuned it")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["ours", "start"])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--cache", type=Path, help="keeps finished runs, and skips them next time")
    rows = measure(parser.parse_args())
    for method, own in rows.items():
        print(f"Medians of {method}: {describe(own)}")
    met = targets(rows)
    for target, good in met.items():
        print(f"{'met' if good else 'MISSED':7}{target}")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
