"""Many inputs, analytic functions and larger budgets, beside Sobol points and sparse grids.

python benchmarks/many_inputs.py directions | models --seeds 11 12 --budget 64
python benchmarks/many_inputs.py links --table          random rows, beside their plain average
python benchmarks/many_inputs.py analytic | peaks --budget 256
python benchmarks/many_inputs.py race --grids           needs `pip install Tasmanian`

Errors are geometric means. One that is below its reference's standard error counts as that, and a
run is covered if its 95% interval comes within two of them.
"""

import argparse
import time

import numpy as np
from peers.classic_rules import sparse_grids
from problems import many_inputs
from scipy import stats

import pn_torch as pn

SUITES = ["directions", "models", "links", "analytic", "peaks", "race"]

# The sets of points behind a peer's typical error, and the floor on the race's relative errors.
_SETS, _FLOOR = 32, 1e-10


def run(problem, seed, arguments):
    """The relative errors and half-width of one run, whether it covers, and its seconds."""
    (truth, doubt, _), budget, measure = problem.reference, arguments.budget, problem.measure
    start = time.process_time()
    if arguments.table:
        X = measure.sample(budget, seed)
        result = pn.integrate_data(X, problem(X), measure)
    else:
        result = pn.integrate(problem, measure, budget, seed=seed, progress=False)
    row = {"seconds": time.process_time() - start}
    floor = max(doubt / abs(truth), _FLOOR if arguments.suite == "race" else 1e-16)

    def relative(estimate):
        return np.maximum(np.abs(np.divide(estimate, truth) - 1), floor)

    width = (result.interval()[1] - result.mean).item()
    row |= {"error": relative(result.mean.item()), "half-width": width / abs(truth)}
    row["covered"] = abs(result.mean.item() - truth) <= width + 2 * doubt + 1e-15 * abs(truth)
    if arguments.table:
        row["average"] = relative(result.Y.mean().item())
    else:
        row["Sobol"] = stats.gmean(
            relative([problem.sobol(budget, s).mean() for s in range(_SETS)])
        )
    if arguments.grids:
        row["sparse grid"] = relative([*sparse_grids(problem, budget)]).min()
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11])
    parser.add_argument("--budget", type=int, default=64)
    parser.add_argument("--table", action="store_true", help="random rows in place of a run")
    parser.add_argument("--grids", action="store_true", help="the best sparse grid, in hindsight")
    arguments, rows = parser.parse_args(), []
    for seed in arguments.seeds:
        for i, problem in enumerate(getattr(many_inputs, arguments.suite)(seed)):
            rows.append(run(problem, 100 * seed + i, arguments))
            numbers = ", ".join(f"{key} {value:.2g}" for key, value in rows[-1].items())
            print(f"{problem.name}, {problem.dim} inputs: {numbers}", flush=True)
    columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    print(f"{len(rows)} runs, of which {columns.pop('covered').mean():.0%} cover")
    for key, values in columns.items():
        print(f"{key}: {stats.gmean(values[np.isfinite(values)]):.2g}")
    if arguments.table:
        ratio = np.linalg.norm(columns["error"]) / np.linalg.norm(columns["average"])
        print(f"Root mean square error over the average's: {ratio:.2g}")
