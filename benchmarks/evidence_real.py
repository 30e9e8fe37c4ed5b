"""log_evidence beside PyVBMC, on statistical models with 4 to 12 parameters and broad priors.

    python benchmarks/evidence_real.py [--development] [--methods ...] [--cache results.json]

Each run has 20 evaluations for each parameter, and at least 100. Errors are in nats, and those of
the posterior's mean in its standard deviations. Times leave out the likelihood's own. It exits
with an error if a target is missed.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import numpy as np
from evidence_models import DEVELOPMENT, HELD_OUT, reference
from peers import Peer, PeerError

import pn_torch as pn


def ours(model, budget, seed):
    spent = 0.0

    def timed(X):
        nonlocal spent
        start, values = time.process_time(), model.log_likelihood(X)
        spent += time.process_time() - start
        return values

    prior, start = pn.Product(*model.priors), time.process_time()
    with np.errstate(over="ignore"):
        result = pn.log_evidence(timed, prior, budget, seed, numpy=True, progress=False)
    seconds, draws = (
        time.process_time() - start - spent,
        result.parameters.sample(2**14, 0, "sobol"),
    )
    band, values = result.predict(draws[:256]).interval(), model.log_likelihood(draws[:256].numpy())
    lower, upper = (end[:, 0].numpy() for end in band)
    return {
        "mean": result.mean.item(),
        "half": (result.interval()[1] - result.mean).item(),
        "parameters": draws.mean(0).tolist(),
        "band": np.mean((lower < values) & (values < upper)),
        "seconds": seconds,
    }


def pyvbmc(model, budget, seed):
    def log_joint(Z):
        return model.log_joint(Z.numpy())

    with Peer("pyvbmc") as peer:
        try:
            options = {"dim": len(model.priors), "budget": budget, "seed": seed}
            row = peer("once", name="evidence", log_joint=log_joint, **options)
        except PeerError:
            return {"mean": math.inf, "parameters": math.inf, "seconds": math.nan}
    return row | {"parameters": model.parameters(np.array(row.pop("Z"))).mean(0).tolist()}


METHODS = {"ours": ours, "pyvbmc": pyvbmc}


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
            for seed in range(100, 100 + (options.seeds if method == "ours" else 1)):
                key, budget = f"{name} {method} {seed}", max(100, 20 * dim)
                row = cached(key, METHODS[method], model, budget, seed)
                shift = np.abs(row["parameters"] - np.array(truth["mean"])) / truth["stddev"]
                error = abs(row["mean"] - truth["log evidence"])
                own.append(row | {"model": name, "error": error, "shift": shift.max()})
                print(f"  {method:8}{describe(own[-1:])}", flush=True)
    return rows


def median(rows, name):
    values = [row[name] for row in rows if not math.isnan(row.get(name, math.nan))]
    return np.median(values) if values else math.nan


def describe(rows):
    names = {"error": "error", "half": "half-width", "shift": "worst mean", "seconds": "seconds"}
    return ", ".join(f"{label} {median(rows, name):.3g}" for name, label in names.items())


def targets(rows):
    """Each target, and whether it is met."""
    own = rows["ours"]
    error, coverage = median(own, "error"), np.mean([row["error"] <= row["half"] for row in own])
    band = np.mean([row["band"] for row in own])
    met = {
        "Median error under 0.15": error < 0.15,
        f"Coverage {coverage:.0%} >= 90%": coverage >= 0.9,
        f"The bands of predict hold {band:.0%} >= 90% of posterior draws": band >= 0.9,
        "Worst coordinate of the mean typically within 0.15": median(own, "shift") < 0.15,
    }
    if "pyvbmc" in rows:
        theirs = {row["model"]: row["seconds"] for row in rows["pyvbmc"]}
        ratio = np.nanmedian([row["seconds"] / theirs[row["model"]] for row in own])
        met["Median error below PyVBMC's"] = error < median(rows["pyvbmc"], "error")
        met[f"{ratio:.2f} of PyVBMC's time <= 1/3"] = ratio <= 1 / 3
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--development", action="store_true", help="the models that tuned it")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="keeps finished runs, and skips them next time")
    rows = measure(parser.parse_args())
    for method, own in rows.items():
        print(f"Medians of {method}: {describe(own)}")
    met = targets(rows) if "ours" in rows else {}
    for target, good in met.items():
        print(f"{'met' if good else 'MISSED':7}{target}")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
