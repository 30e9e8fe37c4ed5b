"""Decisions under uncertainty: ``pn.maximize`` beside BoTorch's own loop, on 48 evaluations.

Run ``python -m benchmarks.decisions``. Regret is in standard deviations of the objective over the
bounds. BoTorch's loop, in ``peers/botorch_decisions.py``, runs on the problems without constraints.
The coverage and the constraints' figures come from the same runs as the regret.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np

import pn_torch as pn
from benchmarks.peers.botorch_decisions import decide
from benchmarks.problems.decisions import developed_on, held_out

Q, BUDGET = pn.quantities, 48


def botorch(problem, seed):
    start = time.process_time()
    x = decide(problem, BUDGET, seed)
    return {"seconds": time.process_time() - start, "value": problem.value(x).item()}


def ours(problem, seed, **options):
    quantity = Q.Mean() if problem.tail == 1 else Q.ExpectedShortfall(problem.tail)
    outputs = problem.values(problem.box.bounds, 1).shape[-1]
    limits = [
        pn.Constraint(Q.Probability(below=0), j, at_most=problem.chance) for j in range(1, outputs)
    ]
    options |= {"constraints": limits, "perturb": problem.perturb, "progress": False}
    start = time.process_time()
    result = pn.maximize(problem.f, problem.bounds, problem.w, quantity, BUDGET, seed, **options)
    seconds, x = time.process_time() - start, result.best[None]
    return {
        "seconds": seconds,
        "value": problem.value(x).item(),
        "interval": [end.item() for end in result.interval()],
        "failure": problem.failure(x)[0].tolist() if limits else [],
        "intervals": [[end.item() for end in own.interval()] for own in result.constraints],
        "feasible": result.feasible,
        "flags": result.flags,
    }


def row(name, problem, optimum, runs):
    (best, spread, error), cells, own = optimum, [name], runs["ours"]
    regrets = {
        key: np.array([best - run["value"] for run in some]) / spread for key, some in runs.items()
    }
    cells += [f"{r.mean():.3f} ± {r.std(ddof=1) / len(r) ** 0.5:.3f}" for r in regrets.values()]
    if not problem.chance:
        cells.append(f"{regrets['ours'].mean() / regrets['botorch'].mean():.2f}")
    # The true value is itself a sum.
    slack = 3 * error + 1e-12 * spread
    held = [run["interval"][0] - slack <= run["value"] <= run["interval"][1] + slack for run in own]
    widths = np.array([np.diff(run["interval"]) for run in own]) / 2 / spread
    cells += [f"{sum(held)} of {len(own)}", f"{np.median(widths):.2g}"]
    if problem.chance:
        worst = np.array([max(run["failure"]) for run in own]) / problem.chance
        cells += [f"{(worst <= 1).sum()} of {len(own)}", f"{np.median(worst):.2f}"]
    cells.append(
        ", ".join(f"{np.mean([r['seconds'] for r in some]):.1f}" for some in runs.values())
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(held_out()))
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--cache", type=Path, help="a file that keeps finished runs")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    lines = (
        options.cache.read_text().splitlines() if options.cache and options.cache.exists() else []
    )
    done = {found["key"]: found for found in map(json.loads, lines)}

    def cached(key, compute):
        if key not in done:
            done[key] = {"key": key, **compute()}
            if options.cache:
                with options.cache.open("a") as file:
                    print(json.dumps(done[key]), file=file)
        return done[key]

    print("Problem, BoTorch's regret, ours, ratio, covered, half-width, seconds; with constraints:")
    print("problem, regret, covered, half-width, kept, chance over its limit, seconds")
    for name in options.names:
        problem = (developed_on() | held_out())[name]
        optimum = cached(name, lambda p=problem: {"optimum": p.optimum()})["optimum"]
        runs = {
            way.__name__: [
                cached(f"{name}, {way.__name__}, {seed}", lambda: way(problem, seed))  # noqa: B023
                for seed in range(options.seeds)
            ]
            for way in ([ours] if problem.chance else [botorch, ours])
        }
        print(row(name, problem, optimum, runs), flush=True)


if __name__ == "__main__":
    main()
