"""Posterior expectations from 64 evaluations, against the mean over all 4,000 draws.

    python benchmarks/draws.py [--tuning | --kinds K ...] [--seed S] [--repeats R] [--cache FILE]

The method was developed on the ``--tuning`` kinds of model, and is reported on the others. Each
posterior gets ``R`` sets of 4 chains of 1,000. Errors are in standard deviations of the prediction.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from problems.posteriors import problem, reference, sample

import pn_torch as pn

TUNING = "logistic", "poisson", "linear"
OTHERS = "probit", "robust", "weibull", "counts", "saturating", "groups", "rates"
SAMPLERS = "hamiltonian", "langevin", "walk"


def runs(kinds, seed, repeats, cache):
    """Each problem with its sampler, its sets of chains and its reference."""
    known = torch.load(cache) if cache and cache.exists() else {}
    for i, (kind, d) in enumerate(product(kinds, range(3, 11))):
        if kind == "groups" and d < 5:
            continue
        own, sampler = problem(kind, d, seed + i // 3), SAMPLERS[i % 3]
        if (key := (kind, d, seed, repeats)) not in known:
            chains = sample(own, sampler, seed + i, 4 * repeats, warmup=300)
            known[key] = chains, reference(own, chains, 2**16)
            if cache:
                torch.save(known, cache)
        yield own, sampler, *known[key]


def report(name, rows):
    _, plain, error, width, doubt, seconds = np.array(rows).T
    # No reference is exact, so an interval is given its reference's own 95% margin too.
    covered = error < np.hypot(width, 2 * doubt)
    print(
        f"{name:16}{len(rows):5}{np.median(plain):10.1e}{np.median(error):10.1e}"
        f"{np.median(plain / error):7.0f}{np.median(width):11.1e}{covered.mean():9.0%}"
        f"{(error < width).mean():8.0%}{np.median(seconds):9.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--kinds", nargs="+", choices=TUNING + OTHERS, default=OTHERS)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    kinds, found, unused = TUNING if options.tuning else options.kinds, [], 0
    for own, sampler, chains, (truth, doubt, spread) in runs(
        kinds, options.seed, options.repeats, options.cache
    ):
        for seed, samples in enumerate(chains.split(4)):
            start = time.process_time()
            draws = pn.Draws(samples, own.log_prob)
            result = pn.integrate(own.f, draws, 64, seed=seed, progress=False)
            seconds, unused = time.process_time() - start, unused + (not draws.degree)
            errors = [
                abs(mean.item() - truth) for mean in (own.f(draws.points).mean(), result.mean)
            ]
            sizes = np.array([*errors, result.distribution.half_width.item(), doubt]) / spread
            found.append((own.name.split()[0], sampler, [own.dim, *sizes, seconds]))
    print(f"{'':16} runs all draws  64 calls  ratio half-width coverage  strict  seconds")
    for low, high in ((3, 4), (5, 7), (8, 10)):
        report(f"{low} to {high}", [row for *_, row in found if low <= row[0] <= high])
    for label in (*kinds, *SAMPLERS):
        report(label, [row for *labels, row in found if label in labels])
    report("all", [row for *_, row in found])
    print(f"The scores went unused in {unused} runs.")


if __name__ == "__main__":
    main()
