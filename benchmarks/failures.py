"""Simulators that fail: the runs that are lost, and how often the intervals hold.

python benchmarks/failures.py regions [--seed 100] [--count 42]   shapes and sizes, 1 to 10 inputs
python benchmarks/failures.py flaky                               one run in ten, anywhere
"""

import argparse
import math

import numpy as np
import torch
from problems.failing import SHAPES, problem

import pn_torch as pn

Q = pn.quantities
DIMS, MASSES = (1, 2, 3, 5, 8, 10), (0.1, 0.03, 0.1, 0.25, 0.1)


def cases(seed, count):
    for i in range(count):
        mass = MASSES[(i + seed) % len(MASSES)]
        yield mass, problem(seed + i // 2, SHAPES[i % len(SHAPES)], DIMS[i % len(DIMS)], mass)


def questions(case):
    """By name: a quantity, its true value, and the unit of its interval's half-width."""
    X = case.measure.sample(2**17, 7, "sobol")
    y, fails = case.f(X), case.fails(X)
    limit, stddev = y[~fails].quantile(0.9).item(), y.std()
    return {
        "Failure": (Q.Failure(), fails.double().mean(), 1),
        "Mean": (Q.Mean(), y.mean(), stddev),
        "Probability": (Q.Probability(above=limit), (y > limit).double().mean(), 1),
        "Mean given success": (Q.Mean(given_success=True), y[~fails].mean(), stddev),
        "Quantile given success": (Q.Quantile(0.9, given_success=True), limit, stddev),
        "Probability, failed as inf": (
            Q.Probability(above=limit, failed_as=math.inf),
            ((y > limit) | fails).double().mean(),
            1,
        ),
    }


def regions(seed, count):
    lost, rows = {}, {}
    for i, (mass, case) in enumerate(cases(seed, count)):
        result = pn.integrate(case, case.measure, seed=seed + i, catch=ValueError, progress=False)
        asked = questions(case)
        found = result.estimate([own[0] for own in asked.values()], progress=False)
        lower, upper = found.interval()
        lower[1], upper[1] = (end.item() for end in result.interval())
        lost.setdefault(mass, []).append(64 - len(result.X))
        line = f"{case.name:18} {mass:4} lost {lost[mass][-1]:2}"
        for j, (name, (_, truth, unit)) in enumerate(asked.items()):
            holds, width = bool(lower[j] <= truth <= upper[j]), (upper - lower)[j] / 2 / unit
            rows.setdefault(name, []).append((holds, float(width)))
            line += (
                f" {float((found.mean[j] - truth) / unit):+.3f}/{width:.3f}{' ' if holds else '!'}"
            )
        print(line, flush=True)
    for mass, each in sorted(lost.items()):
        print(f"Mass {mass}: of 64 runs, {np.median(each):g} lost and at most {max(each)}")
    for name, each in rows.items():
        holds, widths = zip(*each)
        print(f"{name}: {sum(holds)} of {len(holds)} hold, half-width {np.median(widths):.2g}")


def flaky(seed, count):
    rows = []
    for i, (_, case) in enumerate(cases(seed, count)):
        case, random = (
            problem(2 * (seed + i), "wavy", case.measure.dim, 0.1),
            np.random.default_rng([seed, i]),
        )

        def unreliable(X, case=case, random=random):
            return case.f(X).masked_fill(torch.tensor(random.random(len(X)) < 0.1), math.nan)

        options = {"seed": seed + i, "progress": False}
        result = pn.integrate(unreliable, case.measure, catch=ValueError, **options)
        whole = pn.integrate(case.f, case.measure, len(result.X), **options)
        lower, upper = result.estimate(Q.Failure()).interval()
        region = bool(result.failures and result.failures.region)
        rows.append((region, bool(lower <= 0.1 <= upper), float(result.stddev / whole.stddev)))
        print(case.name, 64 - len(result.X), *rows[-1], flush=True)
    region, holds, ratios = zip(*rows)
    print(f"Of {len(rows)}: {sum(region)} taken for a region, {sum(holds)} hold the rate")
    print(f"Width over that of as many runs of which none fails: median {np.median(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["regions", "flaky"])
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--count", type=int, default=42)
    options = parser.parse_args()
    {"regions": regions, "flaky": flaky}[options.part](options.seed, options.count)
