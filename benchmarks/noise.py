"""Stochastic simulators: the mean beside the average of Sobol points, and a run's own quantities.

python benchmarks/noise.py [held_out | developed] [seeds] [budget]
"""

import sys

import numpy as np
from problems.stochastic import DEVELOPED, HELD_OUT

import pn_torch as pn

Q = pn.quantities
FIRST_SEED = 7000


def questions(values):
    """Quantities of a run's own value, and their references from many runs."""
    levels, own = (0.1, 0.5, 0.95), {"with_noise": True}
    limit = np.quantile(values, 0.7, method="lower")
    asked = [Q.StdDev(**own), *(Q.Quantile(level, **own) for level in levels)]
    asked += [Q.Probability(above=limit, **own), Q.ExpectedShortfall(0.9, **own)]
    return asked, np.array(references(values, limit))


def references(values, limit):
    quantiles = np.quantile(values, (0.1, 0.5, 0.95), method="lower")
    top = np.sort(values)[-round(len(values) / 10) :].mean()
    return [values.std(), *quantiles, (values > limit).mean(), top]


def covered(result, truth):
    lower, upper = (end.numpy() for end in result.interval())
    return (lower <= truth) & (truth <= upper)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors), 0))


def measure(f, inputs, seeds, budget):
    """One row of the table, and the hits of the mean's and of the quantities' intervals."""
    random = np.random.default_rng([FIRST_SEED, *f.__name__.encode()])
    values = f(inputs.sample(2**17, 1, "sobol").numpy(), random)
    mean, (asked, truths) = values.mean(), questions(values)
    X = np.concatenate([inputs.sample(budget, seed, "sobol").numpy() for seed in range(400)])
    tables = f(X, random).reshape(-1, budget)
    sobol = rms(tables.mean(-1) - mean)
    plain = rms([references(table, asked[4].above) for table in tables] - truths)
    errors, hits, widths, own, misses, found = [[], []], [], [], [], [], 0
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        for flag in (False, True):
            options = {"seed": seed, "learn_noise": flag, "numpy": True, "progress": False}
            result = pn.integrate(lambda X: f(X, random), inputs, budget, **options)
            errors[flag].append(result.mean.item() - mean)
            hits.append(covered(result, mean)[0])
            widths.append((result.interval()[1] - result.interval()[0]).item() / 2)
            if not flag:
                found += result.fits[0].best.family.setting.noisy
                estimate = result.estimate(asked, progress=False)
                own.append(covered(estimate, truths))
                misses.append(estimate.mean.numpy() - truths)
    ratio = np.median(rms(misses)[plain > 0] / plain[plain > 0])
    cells = [f"{found}/{seeds}", *(f"{rms(e) / sobol:.2f}" for e in errors), f"{np.mean(hits):.0%}"]
    cells += [f"{np.median(widths) / sobol:.1f}", f"{ratio:.2f}", f"{np.mean(own):.0%}"]
    print(f"| {f.__name__} | {' | '.join(cells)} |", flush=True)
    return np.array(errors).T / sobol, hits, own


def main(suite="held_out", seeds="14", budget="64"):
    problems = {"held_out": HELD_OUT, "developed": DEVELOPED}[suite]
    found = [measure(f, inputs, int(seeds), int(budget)) for f, inputs in problems.items()]
    errors, hits, own = map(np.concatenate, zip(*found))
    print(f"Error over Sobol's, without and with the flag: {rms(errors).round(2)}")
    print(f"Bias in the same unit: {errors.mean(0).round(2)}")
    print(f"Coverage of the mean: {hits.mean():.1%}; of each quantity: {own.mean(0).round(2)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
