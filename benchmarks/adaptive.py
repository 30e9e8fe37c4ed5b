"""The default call on problems that it was not tuned on, beside what people otherwise use.

python benchmarks/adaptive.py gonnet [--budget 256]   beside Gauss-Legendre and SciPy's quad
python benchmarks/adaptive.py poles | tails           poles at an end, and heavy tails
python benchmarks/adaptive.py points | critical       poles at a point, finite or just divergent
python benchmarks/adaptive.py rises                   a change of regime far out in a tail
python benchmarks/adaptive.py divergent               how many get an infinite interval
python benchmarks/adaptive.py features                jumps, kinks and peaks, beside Sobol's mean
python benchmarks/adaptive.py simulators              published ones; chaos.py runs the peer
python benchmarks/adaptive.py bands                   predict and the model, from Sobol nodes
"""

import argparse
import time

import numpy as np
from peers.classic_rules import capped_quad, gauss_legendre
from problems import hard, simulators
from problems.compositions import point_poles

import pn_torch as pn

#: For each suite: its problems for a seed, the usual budget, and the floor on errors.
SUITES = {
    "gonnet": (lambda seed: hard.gonnet(), 64, 1e-9),
    "poles": (lambda seed: hard.poles(seed, held_out=True), 64, 1e-12),
    "tails": (lambda seed: hard.tails(seed, held_out=True), 64, 1e-12),
    "points": (point_poles, 64, 1e-12),
    "critical": (lambda seed: point_poles(seed, power=1.0), 64, 1e-12),
    "rises": (hard.rises, 64, 1e-12),
    "divergent": (hard.divergent, 64, 1e-12),
    "features": (
        lambda seed: [p for d in (2, 3) for p in hard.local_features(seed, d)],
        128,
        1e-12,
    ),
    "simulators": (lambda seed: simulators.held_out(), 64, 1e-5),
}


def typical(values, floor=1e-12):
    """The geometric mean."""
    return np.exp(np.log(np.maximum(values, floor)).mean())


def peer_errors(suite, problem, budget):
    """The absolute errors of the other methods, by name."""
    if suite == "gonnet":
        rules = {"Gauss-Legendre": gauss_legendre, "quad": capped_quad}
        return {name: abs(rule(problem, budget) - problem.integral) for name, rule in rules.items()}
    if suite == "features":
        means = [
            problem(problem.measure.sample(budget, s, "sobol")).mean().item() for s in range(16)
        ]
        return {"Sobol": typical(np.abs(np.array(means) - problem.integral))}
    return {}


def integrals(suite, seeds, budget):
    problems, usual, floor = SUITES[suite]
    rows = []
    for seed in seeds:
        for problem in problems(seed):
            n = (budget or usual) // (
                2 if suite == "simulators" and problem.measure.dim == 1 else 1
            )
            start = time.process_time()
            result = pn.integrate(problem, problem.measure, n, seed=seed, progress=False)
            unit = getattr(problem, "stddev", abs(problem.integral))
            row = {"error": abs(result.mean.item() - problem.integral) / unit}
            row |= {
                level: (result.interval(level)[1] - result.mean).item() / unit
                for level in (0.95, 0.5)
            }
            row |= {
                "seconds": time.process_time() - start,
                "infinite": result.stddev.isinf().item(),
            }
            row |= {name: error / unit for name, error in peer_errors(suite, problem, n).items()}
            rows.append(row)
            numbers = ", ".join(f"{key} {value:.2g}" for key, value in row.items())
            print(f"{problem.name}, {problem.measure.dim}-D: {numbers}", *result.flags, flush=True)
    columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    error, finite = columns.pop("error"), ~columns.pop("infinite")
    print(f"{len(rows)} runs, {(~finite).sum()} with an infinite interval")
    if suite in ("divergent", "critical"):
        return
    wide, narrow, seconds = (columns.pop(key) for key in (0.95, 0.5, "seconds"))
    print(f"Error {typical(error, floor):.1e}, half-width {typical(wide[finite], floor):.1e}")
    print(
        f"95% intervals cover {np.mean(error <= wide):.0%}, 50% ones {np.mean(error <= narrow):.0%}"
    )
    print(f"Median seconds {np.median(seconds):.1f}")
    for name, errors in columns.items():
        print(f"{name}: {typical(errors, floor):.1e}")


def bands(seeds):
    rows = []
    for seed in seeds:
        for problem in simulators.held_out():
            X, points = (
                problem.measure.sample(64, seed, "sobol"),
                problem.measure.sample(2000, 99 + seed),
            )
            result, values = (
                pn.integrate_data(X, problem(X), problem.measure),
                problem(points)[:, None],
            )
            band, own = result.predict(points), result.model.posterior(points)
            lower, upper = band.interval()
            inside = (lower <= values) & (values <= upper)
            in_model = (own.mean - values).abs() <= 1.96 * own.variance.sqrt()
            ratio = ((upper - lower) / 2).median() / (band.mean - values).abs().median()
            rows.append(
                [inside.double().mean().item(), in_model.double().mean().item(), ratio.item()]
            )
            print(problem.name, np.round(rows[-1], 3), flush=True)
    inside, in_model, ratios = np.array(rows).T
    print(
        f"predict holds {inside.mean():.1%}, and under 80% on {(inside < 0.8).sum()} of {len(rows)}"
    )
    print(f"The model holds {in_model.mean():.1%}; half-width over error {typical(ratios):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=[*SUITES, "bands"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[7])
    parser.add_argument("--budget", type=int)
    arguments = parser.parse_args()
    if arguments.suite == "bands":
        bands(arguments.seeds)
    else:
        integrals(arguments.suite, arguments.seeds, arguments.budget)
