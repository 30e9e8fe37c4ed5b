"""Categorical inputs: coverage, and the error beside that of a Sobol average of as many points.

    python benchmarks/labels.py [--first SEED] [--count N] [--budget N] [--data] [--ordered]

``--data`` fits random rows, of which one is given to each label. ``--ordered`` passes the labels'
numbers as an ``Empirical`` measure. The seeds below 1,000 were used in development.
"""

import argparse
import time

import numpy as np
import torch
from problems.labels import KINDS, Labelled

import pn_torch as pn


def run(seed: int, options: argparse.Namespace) -> list[float]:
    problem = Labelled(seed)
    truth, measure, n = problem.integral(), problem.measure, options.budget
    sobol = torch.stack([problem(measure.sample(n, i, "sobol")).mean() for i in range(32)])
    if options.ordered:
        measure = pn.Product(*(f.moved(f.points) if f.categories else f for f in measure.factors))
    start = time.process_time()
    if options.data:
        X, random = measure.sample(n, seed), np.random.default_rng(seed)
        for i, size in enumerate(problem.sizes):
            X[random.permutation(n)[:size].tolist(), i] = torch.arange(size).to(X)
        result = pn.integrate_data(X, problem(X), measure)
    else:
        result = pn.integrate(problem, measure, n, seed=seed, progress=False)
    error, width = abs(result.mean.item() - truth), (result.interval()[1] - result.mean).item()
    plain, seconds = (sobol - truth).square().mean().sqrt().item(), time.process_time() - start
    if options.verbose:
        kernel = max((found := result.diagnostics["kernels"][0]), key=found.get)
        print(
            f"{seed} {problem.kind} {problem.sizes} d={problem.d}: {error / plain:.1e} of Sobol's, "
            f"{error / width:.2f} of the half-width, {seconds:.1f} s, {kernel}",
            flush=True,
        )
    return [error <= width, width == np.inf, error / plain, width / plain, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("first", 1000), ("count", 120), ("budget", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("data", "ordered", "verbose"):
        parser.add_argument(f"--{name}", action="store_true")
    options = parser.parse_args()
    seeds = np.arange(options.first, options.first + options.count)
    rows = np.array([run(int(seed), options) for seed in seeds])
    print("| Kind | Covered | Infinite | Error / Sobol's | Half-width / Sobol's | CPU s |")
    for i, kind in enumerate([*KINDS, "all"]):
        own = rows[(seeds % len(KINDS) == i) | (kind == "all")]
        error, width, seconds = np.median(own[:, 2:], 0)
        print(
            f"| {kind} | {own[:, 0].sum():.0f}/{len(own)} | {own[:, 1].sum():.0f} | {error:.2g} | "
            f"{width:.2g} | {seconds:.1f} |"
        )


if __name__ == "__main__":
    main()
