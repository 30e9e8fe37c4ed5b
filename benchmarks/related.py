"""About 200 related integrals from 128 evaluations, against a run for their mean.

    python benchmarks/related.py [--development] [--seeds 2] [--methods related sliced]

"sliced" runs ``integrate`` over (x, t) and then takes each row's integral by ``integrate_data``.
It needs nothing new, so it also runs on release 0.2. Errors are the RMSE over the rows, and widths
the root mean square of the 95% half-widths, both over the standard deviation of the integrals.
"""

import argparse
import time

import numpy as np
from problems.related import DEVELOPMENT, HELD_OUT

import pn_torch as pn

BUDGET = 128


def related(problem, seed):
    return pn.integrate_related(
        problem.f, problem.measure, problem.at, BUDGET, seed=seed, progress=False
    )


def sliced(problem, seed):
    f, d, _, at = problem
    joint = pn.Product(problem.measure, pn.Uniform(at.amin(0), at.amax(0)))
    run = pn.integrate(lambda Z: f(Z[:, :d], Z[:, d:]), joint, BUDGET, seed=seed, progress=False)
    return pn.integrate_data(run.X, run.Y, pn.Integral(problem.measure, dims=range(d), at=at))


def measured(method, problem, truth, seed):
    start = time.process_time()
    result = method(problem, seed)
    seconds, (lower, upper) = time.process_time() - start, result.interval()
    error, width = (
        (each.square().mean().sqrt() / truth.std()).item()
        for each in (result.mean - truth, (upper - lower) / 2)
    )
    return error, width, ((lower <= truth) & (truth <= upper)).double().mean().item(), seconds


if __name__ == "__main__":
    methods = {method.__name__: method for method in (related, sliced)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    arguments = parser.parse_args()
    for name, problem in (DEVELOPMENT if arguments.development else HELD_OUT).items():
        truth, seeds = problem.truth(), range(10, 10 + arguments.seeds)
        for key in arguments.methods:
            runs = np.array([measured(methods[key], problem, truth, seed) for seed in seeds])
            error, width = np.exp(np.log(runs[:, :2]).mean(0))
            print(
                f"{name:20} {key:8} error {error:.1e}  width {width:.1e}  coverage "
                f"{runs[:, 2].mean():.2f} (least {runs[:, 2].min():.2f}) {runs[:, 3].mean():.1f} s",
                flush=True,
            )
