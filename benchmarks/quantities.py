"""Quantities of published simulators beside sparse polynomial chaos, and failure probabilities.

    python benchmarks/quantities.py simulators cache.json   # add --development to tune
    python benchmarks/quantities.py reliability --budget 64
    python benchmarks/quantities.py speed

The cache keeps the references and the peer's answers, as ``chaos.py`` does.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from peers import Peer
from peers.chaos import chaos
from problems import reliability, simulators
from scipy import stats

import pn_torch as pn

Q = pn.quantities

#: Smaller errors all count as this one. They are in standard deviations, or shares of the variance.
FLOOR = 1e-4


def reference(problem, sets=8):
    """The 95% quantile and the total indices, and their standard errors, from Sobol points."""
    d, rows = problem.measure.dim, []
    for seed in range(sets):
        y = problem(problem.measure.sample(2**18, seed, "sobol"))
        U = torch.from_numpy(stats.qmc.Sobol(2 * d, bits=52, seed=seed).random(2**15))
        A, B = (problem.measure.from_unit(part) for part in U.chunk(2, -1))
        swapped = (A.index_copy(1, torch.tensor([i]), B[:, [i]]) for i in range(d))
        a = problem(A)
        shares = [(problem(X) - a).square().mean().item() / 2 for X in swapped]
        rows.append([np.quantile(y, 0.95), *np.divide(shares, problem.stddev**2)])
    return [np.mean(rows, 0).tolist(), stats.sem(rows, 0).tolist()]


def covers(result, truth, error):
    """Whether each 95% interval comes within two standard errors of its reference."""
    lower, upper = (end.numpy() for end in result.interval())
    return (lower <= truth + 2 * error) & (truth - 2 * error <= upper)


def on_simulators(args):
    cache = json.loads(args.cache.read_text()) if args.cache.exists() else {}
    ours, theirs, widths, held = [], [], [], []

    def worst(values):
        return [values[0], values[1], values[2:].max() if len(values) > 3 else np.nan]

    with ExitStack() as stack:
        peer = None
        for problem in simulators.development() if args.development else simulators.held_out():
            d = problem.measure.dim
            n = 32 if d == 1 else 64
            if (key := f"{problem.name}/{n}/{args.seed}") not in cache:
                peer = peer or stack.enter_context(Peer("openturns"))
                cache[key] = chaos(peer, problem, problem.measure.sample(n, args.seed, "sobol"))
            if problem.name not in cache:
                cache[problem.name] = reference(problem)
            args.cache.write_text(json.dumps(cache))
            truth, error = np.c_[[problem.stddev, 0], cache[problem.name]]
            unit, answer = np.r_[[problem.stddev] * 2, [1] * d], cache[key]

            result = pn.integrate(problem, problem.measure, n, seed=args.seed, progress=False)
            found = result.estimate([Q.StdDev(), Q.Quantile(0.95), Q.SobolIndices("total")])
            given = np.r_[answer["stddev"], answer["quantile"], answer["total"]]
            ours.append(worst(abs(found.mean.numpy() - truth) / unit))
            theirs.append(worst(abs(given - truth) / unit))
            widths.append(worst(found.distribution.half_width.numpy() / unit))
            inside = covers(found, truth, error)
            held.append([*inside[:2], inside[2:].mean() if d > 1 else np.nan])
            cells = zip(ours[-1], widths[-1], theirs[-1], held[-1])
            row = (f"| {a:.0e} ± {w:.0e} (chaos {b:.0e}) {c:4.0%}" for a, w, b, c in cells)
            print(f"{problem.name:24}{d:3}", *row, flush=True)

    print(f"\n{len(ours)} simulators       error    chaos   ratio  half-width  covers")
    for i, name in enumerate(("standard deviation", "95% quantile", "worst total index")):
        a, b, width = (
            stats.gmean(np.maximum(np.array(rows)[:, i], FLOOR), nan_policy="omit")
            for rows in (ours, theirs, widths)
        )
        coverage = np.nanmean(np.array(held, dtype=float)[:, i])
        print(f"{name:19}{a:8.1e}{b:9.1e}{a / b:8.2f}{width:12.1e}{coverage:8.0%}")


def on_reliability(args):
    references, errors, held = json.loads(reliability.REFERENCES.read_text()), [], []
    options = {"seed": args.seed, "progress": False, "acquisition": pn.qBPN if args.bpn else None}
    for problem in reliability.development() if args.development else reliability.held_out():
        (truth, error), start = references[problem.name], time.process_time()
        result = pn.propagate(
            problem, problem.measure, Q.Probability(below=0), args.budget, **options
        )
        found, lower, upper = (t.item() / truth - 1 for t in (result.mean, *result.interval()))
        errors.append(abs(found))
        held.append(covers(result, truth, error).item())
        print(
            f"{problem.name:20}{len(problem.inputs):3}{truth:9.1e}{found:+9.2%} "
            f"[{lower:+.1%}, {upper:+.1%}]{'' if held[-1] else ' missed'}",
            f"{time.process_time() - start:.0f} s",
            flush=True,
        )
    print(f"\nMedian error {np.median(errors):.2%}; covers {sum(held)} of {len(held)}")


def speed(args):
    print("inputs outputs   fit  summary  (CPU seconds, 100 runs)")
    for row, (d, m) in enumerate([(2, 1), (5, 1), (10, 1), (20, 1), (40, 1), (10, 2), (10, 4)]):
        measure = pn.Product(*([stats.uniform(), stats.norm()] * d)[:d])
        X = measure.sample(100, args.seed, "sobol")
        trend = (X / torch.arange(1, d + 1)).sum(-1, keepdim=True)
        Y = (trend * torch.linspace(0.5, 1, m)).sin() + X[:, :1] * X[:, 1:2]
        start = time.process_time()
        result = pn.integrate_data(X, Y, measure)
        fitted = time.process_time()
        result.summary()
        if row:  # the first only warms up
            print(f"{d:6}{m:8}{fitted - start:6.2f}{time.process_time() - fitted:9.2f}", flush=True)


def main():
    parts = {"simulators": on_simulators, "reliability": on_reliability, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("cache", type=Path, nargs="?", default=Path("quantities-cache.json"))
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--bpn", action="store_true")
    parser.add_argument("--budget", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
