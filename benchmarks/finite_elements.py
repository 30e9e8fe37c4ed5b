"""The limit of step size 0 on finite-element solvers with two uncertain parameters.

python benchmarks/finite_elements.py [--levels 2 3 4] [--seeds 0 1 2] [--problems NAME ...]

It needs scikit-fem. Each solver has linear triangles on meshes that halve their width. Its
reference has quadratic ones on the finest mesh, refined towards each singular point, and a Gauss
rule in the parameters. Errors and half-widths are shares of the finest mesh's own error.
"""

import argparse
from functools import partial

import numpy as np
import skfem as fem
import torch
from problems.finite_elements import PROBLEMS

import pn_torch as pn

SQUARE = pn.Uniform([0, 0], 1)


def gauss_rule(n=5):
    x, w = np.polynomial.legendre.leggauss(n)
    return np.stack(np.meshgrid(x, x), -1).reshape(-1, 2) / 2 + 0.5, np.outer(w, w).ravel() / 4


def on_rows(solve, X):
    return np.array([solve(*x) for x in X])


def references(problem):
    """The exact and the finest mesh's values at the Gauss rule's points."""
    start, finest, singular = PROBLEMS[problem]
    mesh = graded = start().refined(finest)
    for step in range(16 if singular else 0):
        centres = graded.p[:, graded.t].mean(1).T
        distance = np.linalg.norm(centres[:, None] - np.array(singular), axis=-1).min(1)
        graded = graded.refined(np.flatnonzero(distance < 2.0 ** (1.5 - finest - step)))
    solvers = problem(graded, fem.ElementTriP2()), problem(mesh, fem.ElementTriP1())
    return [on_rows(solve, gauss_rule()[0]) for solve in solvers]


def moments(values):
    weights = gauss_rule()[1]
    mean = weights @ values
    return np.array([mean, np.sqrt(weights @ (values - mean) ** 2)])


def scores(problem, levels, seed, exact, finest):
    """For the mean, the standard deviation and the values: error, half-width and coverage."""
    start, top, _ = PROBLEMS[problem]
    refinements = np.arange(top - levels + 1, top + 1)
    fs = [
        partial(on_rows, problem(start().refined(k), fem.ElementTriP1()))
        for k in refinements.tolist()
    ]
    costs = 4.0 ** (refinements - top)
    result = pn.integrate_multi_fidelity(
        fs, SQUARE, costs, 16, seed=seed, step_sizes=0.5**refinements, numpy=True, progress=False
    )
    answers = result, result.estimate(pn.quantities.StdDev()), result.predict(gauss_rule()[0])
    rows = []
    for answer, truth, own in zip(answers, [*moments(exact), exact], [*moments(finest), finest]):
        mean, lower, upper = (t.flatten().numpy() for t in (answer.mean, *answer.interval()))
        sizes = [
            np.abs(e).mean() / np.abs(own - truth).mean() for e in (mean - truth, upper - mean)
        ]
        rows.append([*sizes, np.mean((lower <= truth) & (truth <= upper))])
    return rows, result.diagnostics["order"].item()


def line(name, rows):
    """Geometric means of the errors and the half-widths, and the shares that are covered."""
    sizes, covered = np.exp(np.log(np.array(rows)[..., :2]).mean(0)), np.mean(rows, 0)[:, 2]
    cells = [f"{e:6.2g} ± {w:<5.2g} {c:4.0%}" for (e, w), c in zip(sizes, covered)]
    return f"{name:14}" + " | ".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--problems", nargs="+", default=[p.__name__ for p in PROBLEMS])
    options = parser.parse_args()
    known = {p: references(p) for p in PROBLEMS if p.__name__ in options.problems}
    for levels in options.levels:
        print(f"{levels} meshes: the mean, the standard deviation, the values, and the order")
        every = []
        for problem, both in known.items():
            rows, orders = zip(*(scores(problem, levels, seed, *both) for seed in options.seeds))
            print(line(problem.__name__, rows), f"| {np.median(orders):.2f}", flush=True)
            every += rows
        print(line("all", every))


if __name__ == "__main__":
    with torch.no_grad():
        main()
