"""Error and coverage of ``integrate`` at large budgets, beside the scrambled Sobol mean.

python benchmarks/large_budgets.py [smooth] [rough] [many] [boxes] [others] [--seed N]

Sobol's error is the root mean square over 8 scrambles.
"""

import argparse
import sys

import numpy as np

import pn_torch as pn
from pn_torch.test_functions import GENZ_FAMILIES, genz, held_out_suite, keister

BUDGETS = (2**12, 10_000, 2**16, 2**18)


def suites(seed):
    """Problems on which no setting of the large-budget path was chosen."""
    held_out, families, seed = held_out_suite(seed), list(GENZ_FAMILIES), 100 + seed
    on_box = [isinstance(p.measure, pn.Uniform) for p in held_out]
    return {
        "smooth": [genz(f, d, seed) for f in families[:4] for d in (3, 5)],
        "rough": [genz(f, d, seed) for f in families[4:] for d in (2, 3, 5, 8)],
        "many": [
            *(genz(f, d, seed) for f, d in zip(families, [16, 24, 16, 100, 48, 32])),
            keister(16),
        ],
        "boxes": [p for p, box in zip(held_out, on_box) if box],
        "others": [p for p, box in zip(held_out, on_box) if not box],
    }


def run(problem, seed):
    """For each budget: the relative error, the half-width, and the error of the Sobol mean."""
    rows, result = [], None
    values = [problem(problem.measure.sample(BUDGETS[-1], 1000 + i, "sobol")) for i in range(8)]
    for budget in BUDGETS:
        result = pn.integrate(
            problem, problem.measure, budget, seed=seed, resume=result, progress=False
        )
        sobol = np.sqrt(
            np.mean([(y[:budget].mean().item() - problem.integral) ** 2 for y in values])
        )
        errors = result.mean - problem.integral, result.interval()[1] - result.mean, sobol
        rows.append([abs(e.item() / problem.integral) for e in errors])
    numbers = (f"{x:.0e}" for x in np.ravel(rows))
    print(problem.name, problem.measure.dim, *numbers, result.method, file=sys.stderr)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(suites(0)))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Problems | Budget | Error | Half-width | Covered | Sobol's error | Worst ratio |")
    print("| --- " * 7 + "|")
    for name in arguments.names:
        problems = suites(arguments.seed)[name]
        runs = [run(problem, 100 * arguments.seed + i) for i, problem in enumerate(problems)]
        for budget, rows in zip(BUDGETS, np.swapaxes(runs, 0, 1).clip(1e-15)):
            error, width, sobol = np.exp(np.log(rows).mean(0))
            covered = f"{(rows[:, 0] <= rows[:, 1]).sum()} of {len(rows)}"
            print(
                f"| {name} | {budget:,} | {error:.1e} | {width:.1e} | {covered} | {sobol:.1e} | "
                f"{(rows[:, 0] / rows[:, 2]).max():.2g} |",
                flush=True,
            )
