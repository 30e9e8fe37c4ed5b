"""Coverage and error on outputs with atoms, beside those of Sobol points.

    python -m benchmarks.atoms --count 30 --seed 1000

Each problem gets one run of ``integrate``, which is asked for its mean, the chance of lying above
the median value, and the 90% quantile. Errors are over the root mean square error of the same
number of Sobol points. With ``--table``, flags are given as 16 to 64 rows with one to ten 1s.
"""

import argparse
import time
from collections import defaultdict

import numpy as np
import torch

import pn_torch as pn
from benchmarks.problems.atoms import KINDS, SETS, SIZE, problem

Q = pn.quantities


def judged(result, quantities, values, count):
    """For each quantity: whether it is covered, and its error and half-width over Sobol's error."""
    for quantity, mean, lower, upper in zip(quantities, result.mean, *result.interval()):

        def of(values, quantity=quantity):
            return quantity.of(values, torch.full_like(values[0], 1 / values.shape[-1]))

        truth, doubt = of(values.view(1, -1))[0], 2.4 * of(values).std() / SETS**0.5
        doubt = doubt + values.std() / SIZE  # on a line, the sets may all err alike
        sobol = (of(values[:, : 32 * count].reshape(-1, count)) - truth).square().mean().sqrt()
        covered = lower - doubt - 1e-12 <= truth <= upper + doubt + 1e-12
        ratios = torch.stack([mean - truth, (upper - lower) / 2]) / sobol
        yield float(covered), *(ratios if sobol > 1e-12 else ratios * torch.nan).tolist()


def run(kind, seed, budget, only_mean):
    own = problem(kind, seed)
    result = pn.integrate(own.f, own.measure, budget, seed=seed, progress=False)
    rows = dict(zip(["mean"], judged(result, [Q.Mean()], own.values, budget)))
    if kind != "flag" and not only_mean:
        asked = [Q.Probability(above=own.values.median().item()), Q.Quantile(0.9)]
        found = judged(result.estimate(asked, progress=False), asked, own.values, budget)
        rows |= zip(["probability", "quantile"], found)
    return own.name, rows


def table(seed):
    random = np.random.default_rng(seed)
    count, dim = int(random.choice([16, 32, 64])), int(random.choice([2, 3, 5, 8, 12, 20]))
    own = problem("flag", seed, dim, random.uniform(1.5, min(8, count / 3)) / count)
    X = own.measure.sample(count, seed, *["sobol"] * (seed % 2))
    if not 1 <= (y := own.f(X)).sum() <= 10:
        return "", {}
    result = pn.integrate_data(X, y, own.measure)
    return own.name, dict(zip(["mean"], judged(result, [Q.Mean()], own.values, count)))


def main(*given):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    for name, default in {"count": 10, "seed": 0, "budget": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("table", "only-mean", "verbose"):
        parser.add_argument(f"--{name}", action="store_true")
    options = parser.parse_args(given or None)
    for kind in ["flag"] if options.table else options.kinds:
        found, start = defaultdict(list), time.process_time()
        for seed in range(options.seed, options.seed + options.count):
            name, rows = (
                table(seed) if options.table else run(kind, seed, options.budget, options.only_mean)
            )
            for question, row in rows.items():
                found[question].append(row)
            if rows and (options.verbose or not all(row[0] for row in rows.values())):
                cells = (f"{e:+8.3f} ± {w:7.3f}{' ' if c else '!'}" for c, e, w in rows.values())
                print(f"  {seed} {name:22}", *cells, flush=True)
        for question, rows in found.items():
            covered, errors, widths = np.array(rows).T
            print(
                f"{kind} {question}: {covered.sum():.0f} of {len(rows)} covered; error: median "
                f"{np.nanmedian(abs(errors)):.3f}, root mean square "
                f"{np.nanmean(errors**2) ** 0.5:.2f}, mean {np.nanmean(errors):+.2f}; "
                f"half-width: median {np.nanmedian(widths):.2f}"
            )
        print(f"{kind}: {(time.process_time() - start) / options.count:.2f} s each", flush=True)


if __name__ == "__main__":
    main()
