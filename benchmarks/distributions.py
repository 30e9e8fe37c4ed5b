"""The mean of every distribution that torch and SciPy list, plain, shifted and scaled.

python benchmarks/distributions.py                  # the converted measure's own mean
python benchmarks/distributions.py --integrate      # the interval of pn.integrate
python benchmarks/distributions.py --integrate --sample 40 --seed 1 --part 1/2

Each case is right, refused with a ValueError, or has no finite mean to compare. Anything else is a
failure, and sets the exit status. The seed picks the shifts, the scales, the sample and the nodes.
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from functools import partial

import numpy as np
import torch
from problems.distributions import cases

import pn_torch as pn

# How far a mean by the measure's own rule may be off, relative to the spread.
TOLERANCE = 1e-6


def own_mean(measure):
    """An interval from the measure's own moments. Only draws give it a width beyond rounding."""
    powers = torch.eye(measure.dim, dtype=torch.long)[:1]
    mean, draws = measure.moments(powers).item(), measure.sample(256, 0, "lhs")[:, 0]
    width = TOLERANCE * draws.std().item()
    if measure.has_draws:
        means = torch.cat([measure.batch(i).moments(powers) for i in range(8)])
        width += 5 * means.std().item() / 8**0.5
    return mean - width, mean + width


def integrated(measure, budget, seed):
    result = pn.integrate(lambda X: X[:, 0], measure, budget, seed=seed, progress=False)
    return tuple(end.item() for end in result.interval())


def outcome(make, interval=own_mean):
    """What became of a case, and the figures or the message."""
    with warnings.catch_warnings(action="ignore"):
        given, mean, error = make()
    try:
        measure = pn.as_measure(given)
    except ValueError as refusal:
        return "refused", str(refusal)
    lower, upper = interval(measure)
    if not np.isfinite(mean):
        return "no finite mean", f"[{lower:.9g}, {upper:.9g}]"
    error += 1e-12 * abs(mean)
    right = lower - error <= mean <= upper + error
    return "right" if right else "wrong", f"{mean:.9g} for [{lower:.9g}, {upper:.9g}]"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--integrate", action="store_true")
    parser.add_argument("--budget", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, help="run this many cases only")
    parser.add_argument("--part", default="1/1", help="run the k-th of n parts, as k/n")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    options = parser.parse_args()
    chosen = [case for case in cases(options.seed).items() if options.only in case[0]]
    order = np.random.default_rng(options.seed).permutation(len(chosen))[: options.sample]
    part, parts = map(int, options.part.split("/"))
    interval = partial(integrated, budget=options.budget, seed=options.seed)
    counts = Counter()
    for name, make in (chosen[i] for i in sorted(order[part - 1 :: parts])):
        start = time.process_time()
        try:
            verdict, detail = outcome(make, interval if options.integrate else own_mean)
        except Exception as error:
            verdict, detail = "crashed", repr(error)
        counts[verdict] += 1
        if (seconds := time.process_time() - start) > 5 or verdict != "right":
            print(f"{name}: {verdict}, {detail} ({seconds:.1f} s)", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
