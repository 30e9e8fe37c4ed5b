"""Error and coverage of ``integrate`` on the lattice path, beside the scrambled Sobol mean.

python benchmarks/large_budgets.py [seeds]
"""

import sys

import numpy as np

import pn_torch as pn
from pn_torch.test_functions import GENZ_FAMILIES, genz, held_out_suite, keister

BUDGETS = (4096, 10_000, 2**16)


def suites(seed):
    """Problems on which no setting of the lattice path was chosen."""
    held_out = held_out_suite(seed)
    smooth, rough = list(GENZ_FAMILIES)[:4], list(GENZ_FAMILIES)[4:]
    return {
        "Smooth Genz, 3-D and 5-D": [genz(f, d, 100 + seed) for f in smooth for d in (3, 5)],
        "Kinks and jumps of Genz, 3-D and 5-D": [
            genz(f, d, 100 + seed) for f in rough for d in (3, 5)
        ],
        "Genz and Keister, 16-D": [*(genz(f, 16, 100 + seed) for f in GENZ_FAMILIES), keister(16)],
        "Held-out suite, boxes": [p for p in held_out if isinstance(p.measure, pn.Uniform)],
        "Held-out suite, other measures": [
            p for p in held_out if not isinstance(p.measure, pn.Uniform)
        ],
    }


def run(problem, seed):
    """For each budget: the relative error, the half-width, and the error of the Sobol mean."""
    rows, result = [], None
    for budget in BUDGETS:
        result = pn.integrate(
            problem, problem.measure, budget, seed=seed, resume=result, progress=False
        )
        sobol = problem(problem.measure.sample(budget, seed, "sobol")).mean()
        errors = result.mean - problem.integral, result.interval()[1] - result.mean
        rows.append([abs(e.item() / problem.integral) for e in (*errors, sobol - problem.integral)])
    print(problem.name, problem.measure.dim, *(f"{x:.0e}" for x in np.ravel(rows)), file=sys.stderr)
    return rows


if __name__ == "__main__":
    found = {}
    for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 1):
        for name, problems in suites(seed).items():
            found.setdefault(name, []).extend(
                run(problem, 100 * seed + i) for i, problem in enumerate(problems)
            )
    print("| Problems | Budget | Error | Half-width | Covered | Sobol's error |")
    print("| --- " * 6 + "|")
    for name, runs in found.items():
        for budget, rows in zip(BUDGETS, np.swapaxes(runs, 0, 1)):
            error, width, sobol = np.exp(np.log(rows.clip(1e-15)).mean(0))
            covered = f"{(rows[:, 0] <= rows[:, 1]).sum()} of {len(rows)}"
            print(f"| {name} | {budget:,} | {error:.1e} | {width:.1e} | {covered} | {sobol:.1e} |")
