"""Coverage, error and time of the defaults, on problems that cross every factor.

python benchmarks/audit.py --seed 5 [6 ...] [--count 160] [--verbose]

Each level of each factor gets a row. A run's answer is one number for each output, or for a band
one at each of 200 points. A number is covered if its 95% interval comes within two standard errors
of the reference. A miss is its distance over the half-width plus that margin; the table has the
worst among the runs, or for bands the worst 95th percentile. Errors and half-widths are geometric
means, over the error of the same question put to as many Sobol points with the same noise.

The factors are crossed at random, so features meet in pairs. A run counts as refused if a
``ValueError`` comes before any evaluation, and ``--verbose`` prints its message.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RQKernel
from problems.audit import FACTORS, RANGES, levels, problem
from scipy import stats

import pn_torch as pn

Q = pn.quantities

# The noise, as a share of each output's deviation; the Sobol sets; the points for paths and bands.
_NOISE, _SETS, _POINTS, _BAND = 0.05, 8, 2048, 200

# The chance of a stray failure, and the pairs of points behind an index's reference.
_STRAY, _PAIRS = 0.08, 2**13

# Levels that a verbose run leaves out.
_PLAIN = "none", "no", "unknown", "default"


class Refused(Exception):
    """Two features that do not go together."""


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
    first, second = map(list, np.array_split(range(found.measure.dim), 2))
    known = {
        "own mean": (OwnMean(), mean),
        "deviation": (Q.StdDev(), deviation),
        "quantile": (Q.Quantile(0.9), quantile),
        "with noise": (Q.Quantile(0.9, with_noise=True), quantile),
        "failure": (Q.Failure(), mean),
        "given success": (Q.Mean(given_success=True), mean),
    }
    if name.endswith("index"):
        kind, groups = ("total", [first]) if name == "group index" else ("second", [first, second])
        return Q.SobolIndices(kind, groups=[[*map(int, own)] for own in groups]), None
    return known.get(name, (Q.Mean(), mean))


def index(quantity, f, measure, size, seed):
    """Jansen's total index of one group. For two that share out the inputs, their interaction."""
    A, B = measure.sample(size, seed, "sobol"), measure.sample(size, seed + 99, "sobol")
    B, values = B[np.random.default_rng(seed).permutation(size)], f(A).numpy()
    flags = (torch.isin(torch.arange(measure.dim), torch.tensor(own)) for own in quantity.groups)
    halves = sum(((f(B.where(own, A)).numpy() - values) ** 2).mean(0) / 2 for own in flags)
    return halves / values.var(0).clip(1e-300) - (quantity.kind == "second")


def noisy(row, found, rng):
    """The map from values to the same with the row's noise, and its deviation if that is known."""
    center, unit = found.reference(mean)[0], found.reference(deviation)[0]
    noise = _NOISE * unit * (row["noise"] != "none")

    def skewed(values):  # larger where the values are
        sizes = 2 * noise * (1.5 + np.tanh((values - center) / (unit + 1e-300)))
        return values + sizes * (rng.exponential(size=values.shape) - 1)

    if row["noise"] == "skewed":
        return skewed, None
    known = torch.as_tensor(noise**2) if row["noise"] == "known" else None
    return lambda values: values + noise * rng.normal(size=values.shape), known


def gradients(row, found, rng):
    """What the row is told of the gradient. A wrong one has a factor on one input's derivative."""
    factors = torch.ones(found.measure.dim, dtype=torch.float64)
    if row["gradients"] == "wrong":
        factors[rng.integers(len(factors))] = rng.choice([-1, 0, 0.5, 1.2])
    return lambda X: None if row["gradients"] == "none" else factors * found.gradient(X)


def families(row, measure):
    kernel = RQKernel(ard_num_dims=measure.dim + (row["entry"] == "related"))
    return [*pn.families.default(), kernel] if row["families"] == "with a kernel" else None


def fitted(row, f, gradient, measure, Yvar, quantity, seed):
    """The result of the row's entry point."""
    options, budget, entry = {"learn_noise": row["noise"] == "learnt"}, row["budget"], row["entry"]
    fails = row["failures"] != "none"
    options["families"] = families(row, measure)
    if row["range"] == "declared":
        options["output_range"] = RANGES[row["structure"]]
    if entry == "data":
        X = measure.sample(budget, seed)
        Yvar = None if Yvar is None else Yvar.expand(budget, -1)
        target = [measure] if row["question"] == "list" else measure
        options |= {"gradients": gradient(X), "nan_is_failure": fails}
        return pn.integrate_data(X, f(X, counted=False), target, Yvar, **options)
    if entry == "study":
        study = pn.Study(measure, budget, seed=seed, **options)
        while trials := study.ask(16):
            for trial in trials:
                if (value := f(trial.x[None])[0]).isnan().any():
                    study.fail(trial.id)
                else:
                    study.tell(trial.id, value, Yvar, gradient=gradient(trial.x[None]))
        return study.result()
    options |= {"seed": seed, "progress": False, "catch": ArithmeticError if fails else ()}
    options["gradients"] = row["gradients"] != "none"

    def both(X):
        return (f(X.detach()), gradient(X.detach())) if options["gradients"] else f(X)

    def by_name(**point):
        labels = {label: code for own in measure.categories.values() for code, label in own.items()}
        numbers = [labels[x] if isinstance(x, str) else float(x) for x in point.values()]
        found = both(torch.tensor([numbers], dtype=torch.float64))
        return tuple(part[0] for part in found) if options["gradients"] else found[0].numpy()

    def at_row(X, T):
        own = torch.arange(len(X)), (T[:, 0] * (row["outputs"] - 1)).round().long()
        return tuple(part[own] for part in both(X)) if options["gradients"] else f(X)[own]

    if entry == "keywords":
        named = measure.named([f"x{i}" for i in range(measure.dim)])
        return pn.integrate(by_name, named, budget, keywords=True, **options)
    if entry == "related":
        rows = torch.linspace(0, 1, row["outputs"], dtype=torch.float64)[:, None]
        return pn.integrate_related(at_row, measure, rows, budget, **options)
    if entry == "propagate":
        return pn.propagate(both, measure, quantity, budget, **options)
    return pn.integrate(both, measure, budget, **options)


def reloaded(result, families, quantity):
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder, "result"))
        return pn.load(Path(folder, "result"), families=families, quantity=quantity)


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
        result = result.estimate(quantity, progress=False)
    return result.mean, *result.interval()


def reference(row, found, quantity, of, with_noise, seed):
    """The true answers, their standard errors, and the errors of as many Sobol points."""
    name, measure, size = row["question"], found.measure, row["budget"]

    def f(X):
        return torch.as_tensor(with_noise(found.f(X).numpy()))

    def on_sobol(size, seed, f):
        if of is None:
            return index(quantity, f, measure, size // (len(quantity.groups) + 1), seed)
        X = measure.sample(size, seed, "sobol")
        kept = ~found.fails(X) if name == "given success" else np.ones(size)
        return of(found.fails(X)[:, None] if name == "failure" else f(X).numpy(), kept / kept.sum())

    asked = found
    if name == "with noise":
        asked = replace(found, values=with_noise(found.values))
    elif name == "failure":
        asked = replace(found, values=found.failing[..., None])
    elif name == "given success":
        kept = found.weights * ~found.failing
        asked = replace(found, weights=kept / kept.sum(1, keepdims=True))
    if of is None:
        each = [index(quantity, found.f, measure, _PAIRS, seed + i) for i in range(_SETS)]
        truth, doubt = np.mean(each, 0).clip(0, 1), stats.sem(each)
    else:
        truth, doubt = asked.reference(of)
    errors = np.abs([on_sobol(size, seed + i, f) - truth for i in range(_SETS)])
    sobol = stats.gmean(np.maximum(errors, doubt + 1e-12 * np.abs(truth) + 1e-300))
    if name == "paths":  # their sums stand for the function's own on the same points
        return on_sobol(_POINTS, seed, found.f), 0, sobol
    if name == "band":
        return found.f(measure.sample(_BAND, seed + 1)).numpy(), 0, sobol
    return truth, doubt, sobol


def run(row, seed, number):
    """One row of levels, as a :class:`Run`."""
    found, rng = problem(row, [seed, number]), np.random.default_rng([seed, number, 1])
    seed, measure, unit = 1000 * seed + number, found.measure, found.reference(deviation)[0]
    (with_noise, Yvar), (quantity, of) = noisy(row, found, rng), question(row["question"], found)
    (truth, doubt, sobol), calls = reference(row, found, quantity, of, with_noise, seed), []

    def f(X, counted=True):
        calls.extend([X] * counted)
        failed = {"region": found.fails(X), "stray": rng.random(len(X)) < _STRAY}
        values = with_noise(found.f(X).numpy())
        values[failed.get(row["failures"], [])] = np.nan
        return torch.as_tensor(values)

    start = time.process_time()
    try:
        result = fitted(row, f, gradients(row, found, rng), measure, Yvar, quantity, seed)
    except ValueError as error:
        raise error if calls else Refused(error) from None
    if row["saved"] == "yes":
        own = row["entry"] == "propagate" and row["question"] == "own mean"
        result = reloaded(result, families(row, measure), quantity if own else None)
    center, lower, upper = (
        t.detach().numpy() for t in answer(row, result, measure, quantity, seed)
    )
    seconds, error = time.process_time() - start, truth - center
    margin = 2 * doubt + 1e-12 * unit.max() + 1e-300
    reach = np.where(error > 0, upper - center, center - lower).clip(0)
    if (center % 1 == 0).all() and (truth % 1 == 0).all():  # a count's band may have no width
        reach = reach.clip(0.5)
    misses = np.abs(error) / (reach + margin)
    miss = np.quantile(misses, 0.95) if row["question"] == "band" else misses.max()
    sizes = np.maximum(np.abs(error), doubt), (upper - lower) / 2
    error, width = (np.nan if row["question"] == "band" else typical(s / sobol) for s in sizes)
    return Run(np.mean(misses <= 1), miss, error, width, seconds)


def typical(values):
    """The geometric mean of the finite values. Sobol points may hit a count's quantile exactly."""
    values = np.asarray(values)[np.isfinite(values)]
    return np.exp(np.log(values.clip(1e-6, 1e2)).mean()) if values.size else np.nan


def table(rows, runs):
    """A Markdown table with a line for all runs, and one for each level."""
    header = "Runs | Coverage | Worst miss | Error over Sobol's | Half-width over it | Seconds"
    lines = [f"| Level | {header} |", "| --- " * 7 + "|"]
    groups = {"All": runs} | {
        f"{factor}: {level}": [run for row, run in zip(rows, runs) if row[factor] == level]
        for factor, own in FACTORS.items()
        for level in dict.fromkeys(own)
    }
    for name, group in groups.items():
        if done := [run for run in group if isinstance(run, Run)]:
            covered, miss, error, width, seconds = np.transpose(done)
            rest = Counter(run for run in group if not isinstance(run, Run))
            others = "".join(f", {count} {end}" for end, count in rest.items())
            lines.append(
                f"| {name} | {len(done)}{others} | {covered.mean():.0%} | {miss.max():.1f} | "
                f"{typical(error):.3f} | {typical(width):.2f} | {np.median(seconds):.1f} |"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="several are pooled")
    parser.add_argument("--count", type=int, default=160)
    parser.add_argument("--only", type=int, nargs="+", help="the indices of the runs to make")
    parser.add_argument("--verbose", action="store_true", help="print each run")
    parser.add_argument("--least", type=float, default=0, help="fail below this coverage")
    arguments = parser.parse_args()
    rows, runs = {}, []
    for seed in arguments.seed:
        own = dict(enumerate(levels(seed, arguments.count)))
        rows |= {(seed, number): own[number] for number in arguments.only or own}
    for (seed, number), row in rows.items():
        try:
            runs.append(run(row, seed, number))
            notes = [f"{x:.2g}" for x in runs[-1]]
        except Refused as refusal:
            runs.append("refused")
            notes = [f"refused: {refusal}"]
        except Exception:
            runs.append("crashed")
            notes = [traceback.format_exc()]
        if arguments.verbose or runs[-1] == "crashed":
            own = (str(level) for level in row.values() if level not in _PLAIN)
            print(number, *own, *notes, sep=", ", flush=True)
    print(table(rows.values(), runs))
    covered = np.mean([run.covered for run in runs if isinstance(run, Run)])
    sys.exit("crashed" in runs or bool(covered < arguments.least))
