"""Coverage, error and time of the defaults, on problems that cross every factor.

python benchmarks/audit.py --seed 5 [--count 160] [--verbose]

Each level of each factor gets a row. A run's answer is one number for each output, or for a band
one at each of 200 points. A number is covered if its 95% interval comes within two standard errors
of the reference. A miss is its distance over the half-width plus that margin; the table has the
worst among the runs, or for bands the worst 95th percentile. Errors and half-widths are geometric
means, over the error of the same question put to as many Sobol points with the same noise.
"""

import argparse
import sys
import time
import traceback
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RQKernel
from problems.audit import FACTORS, levels, problem
from scipy import stats

import pn_torch as pn

Q = pn.quantities

# The noise, as a share of each output's deviation; the Sobol sets; the points for paths and bands.
_NOISE, _SETS, _POINTS, _BAND = 0.05, 8, 2048, 200


class Run(NamedTuple):
    """The share covered, the worst miss, and the error and half-width over Sobol's error."""

    covered: float
    miss: float
    error: float
    width: float
    seconds: float


class OwnMean(Q.Quantity):
    moments = 1

    def of(self, values, weights):
        return values @ weights


def mean(values, weights):
    return weights @ values


def deviation(values, weights):
    return (weights @ (values - weights @ values) ** 2) ** 0.5


def quantile(values, weights):
    order = values.argsort(0)
    rows = (weights[order].cumsum(0) < 0.9).sum(0, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, rows, 0), 0)[0]


def question(name, found):
    """The quantity that a question asks for, and the same as a function of weighted values."""
    if name == "probability":
        # A little below a quantile, so that the level is not that of a plateau.
        level = (found.reference(quantile)[0] - 0.1 * found.reference(deviation)[0])[0]
        return Q.Probability(above=level), lambda values, weights: weights @ (values > level)
    known = {"deviation": (Q.StdDev(), deviation), "quantile": (Q.Quantile(0.9), quantile)}
    return known.get(name, (OwnMean() if name == "own mean" else Q.Mean(), mean))


def gradients(row, found, rng):
    """What the row is told of the gradient. A wrong one has a factor on one input's derivative."""
    factors = torch.ones(found.measure.dim, dtype=torch.float64)
    if row["gradients"] == "wrong":
        factors[rng.integers(len(factors))] = rng.choice([-1, 0, 0.5, 1.2])
    return lambda X: None if row["gradients"] == "none" else factors * found.gradient(X)


def fitted(row, f, gradient, measure, Yvar, quantity, seed):
    """The result of the row's entry point."""
    options, budget = {"learn_noise": row["noise"] == "learnt"}, row["budget"]
    if row["families"] == "with a kernel" and "families" in pn.__all__:
        options["families"] = [*pn.families.default(), RQKernel(ard_num_dims=measure.dim)]
    if row["entry"] == "data":
        X, target = measure.sample(budget, seed), measure
        Yvar = None if Yvar is None else Yvar.expand(budget, -1)
        target = [measure] if row["question"] == "list" else measure
        return pn.integrate_data(X, f(X), target, Yvar, gradients=gradient(X), **options)
    if row["entry"] != "study" and row["gradients"] != "none":
        f, options["gradients"] = lambda X, f=f: (f(X.detach()), gradient(X.detach())), True
    if row["entry"] == "integrate":
        return pn.integrate(f, measure, budget, seed=seed, progress=False, **options)
    if row["entry"] == "propagate":
        return pn.propagate(f, measure, quantity, budget, seed=seed, progress=False, **options)
    study = pn.Study(measure, budget, seed=seed, **options)
    while trials := study.ask(16):
        for trial in trials:
            study.tell(trial.id, f(trial.x[None])[0], Yvar, gradient=gradient(trial.x[None]))
    return study.result()


def answer(row, result, measure, quantity, seed):
    """The estimates, and the ends of their 95% intervals."""
    if row["question"] == "paths":
        sums = result.paths(measure.sample(_POINTS, seed, "sobol"), 64, seed).mean(1)
        return sums.mean(0), *(sums.mean(0) + z * sums.std(0) for z in (-1.96, 1.96))
    if row["question"] == "band":
        result = result.predict(measure.sample(_BAND, seed + 1))
    elif row["question"] == "model":
        result = pn.integrate_model(result.model, measure)
    elif row["entry"] != "propagate" and row["question"] not in ("mean", "list"):
        result = result.estimate(quantity)
    return result.mean, *result.interval()


def run(row, seed, index):
    """One row of levels, as a :class:`Run`."""
    found, rng = problem(row, [seed, index]), np.random.default_rng([seed, index, 1])
    seed, measure, unit = 1000 * seed + index, found.measure, found.reference(deviation)[0]
    noise, (quantity, of) = (
        _NOISE * unit * (row["noise"] != "none"),
        question(row["question"], found),
    )

    def f(X):
        return found.f(X) + torch.as_tensor(noise * rng.normal(size=(len(X), len(noise))))

    def on_sobol(size, seed, f):
        return of(f(measure.sample(size, seed, "sobol")).numpy(), np.full(size, 1 / size))

    truth, doubt = found.reference(of)
    errors = np.abs([on_sobol(row["budget"], seed + i, f) - truth for i in range(_SETS)])
    sobol = stats.gmean(np.maximum(errors, doubt + 1e-12 * unit))
    if row["question"] == "paths":  # their sums stand for the function's own on the same points
        truth, doubt = on_sobol(_POINTS, seed, found.f), 0
    elif row["question"] == "band":
        truth, doubt = found.f(measure.sample(_BAND, seed + 1)).numpy(), 0

    start, Yvar = (
        time.process_time(),
        torch.as_tensor(noise**2) if row["noise"] == "known" else None,
    )
    result = fitted(row, f, gradients(row, found, rng), measure, Yvar, quantity, seed)
    center, lower, upper = (
        t.detach().numpy() for t in answer(row, result, measure, quantity, seed)
    )
    seconds, error, margin = time.process_time() - start, truth - center, 2 * doubt + 1e-12 * unit
    misses = np.abs(error) / (np.where(error > 0, upper - center, center - lower).clip(0) + margin)
    miss = np.quantile(misses, 0.95) if row["question"] == "band" else misses.max()
    sizes = np.maximum(np.abs(error), doubt), (upper - lower) / 2
    error, width = (np.nan if row["question"] == "band" else typical(s / sobol) for s in sizes)
    return Run(np.mean(misses <= 1), miss, error, width, seconds)


def typical(values):
    """The geometric mean of the finite values."""
    values = np.asarray(values)[np.isfinite(values)]
    return np.exp(np.log(values.clip(1e-6)).mean()) if values.size else np.nan


def table(rows, runs):
    """A Markdown table with a line for all runs, and one for each level. ``None`` is a crash."""
    header = "Runs | Coverage | Worst miss | Error over Sobol's | Half-width over it | Seconds"
    lines = [f"| Level | {header} |", "| --- " * 7 + "|"]
    groups = {"All": runs} | {
        f"{factor}: {level}": [run for row, run in zip(rows, runs) if row[factor] == level]
        for factor, own in FACTORS.items()
        for level in dict.fromkeys(own)
    }
    for name, group in groups.items():
        if done := [run for run in group if run]:
            covered, miss, error, width, seconds = np.transpose(done)
            crashes = f", {len(group) - len(done)} crashed" * (len(done) < len(group))
            lines.append(
                f"| {name} | {len(done)}{crashes} | {covered.mean():.0%} | {miss.max():.1f} | "
                f"{typical(error):.3f} | {typical(width):.2f} | {np.median(seconds):.1f} |"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=160)
    parser.add_argument("--only", type=int, nargs="+", help="the indices of the runs to make")
    parser.add_argument("--verbose", action="store_true", help="print each run")
    parser.add_argument("--least", type=float, default=0, help="fail below this coverage")
    arguments = parser.parse_args()
    rows, runs = dict(enumerate(levels(arguments.seed, arguments.count))), []
    rows = {index: rows[index] for index in arguments.only or rows}
    for index, row in rows.items():
        try:
            runs.append(run(row, arguments.seed, index))
        except Exception:
            traceback.print_exc()
            runs.append(None)
        if arguments.verbose or not runs[-1]:
            print(index, *row.values(), *(f"{x:.2g}" for x in runs[-1] or ()), sep=", ", flush=True)
    print(table(rows.values(), runs))
    sys.exit(not all(runs) or bool(np.mean([run.covered for run in runs]) < arguments.least))
