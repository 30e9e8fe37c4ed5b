"""Curves and fields: accuracy, coverage, time and memory, and failures behind a minimum.

python benchmarks/curves.py accuracy [--seed 0]
python benchmarks/curves.py memory
python benchmarks/curves.py minimum [--seed 0]

Times are CPU seconds. The references come from 8 scrambles of 32,768 Sobol points, and a number is
covered if its 95% interval comes within two of their standard errors.
"""

import argparse
import resource
import time

import numpy as np
import torch
from problems.curves import PROBLEMS, doses, front, resonance
from scipy import stats

import pn_torch as pn

Q = pn.quantities


def timed(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def curve_of(model, count):
    t = torch.arange(count).double() / count
    return lambda X: model(X, t)


def covered(result, values, of):
    found = torch.stack([of(Y) for Y in values])
    truth, doubt = found.mean(0), 2 * found.std(0) / len(found) ** 0.5 + 1e-9 * found.abs().mean(0)
    lower, upper = result.interval()
    return ((lower - doubt <= truth) & (truth <= upper + doubt)).double().mean().item()


def peak(Y):
    return Y.amax(-1)


def accuracy(args):
    names = "mean", "band", "quantile", "deviation", "probability", "peak"
    print(f"{'':10} error/Sobol", *names, "| seconds: one output, 200, their quantiles")
    rows, options = [], {"seed": args.seed, "progress": False}
    pn.integrate(curve_of(front, 2), PROBLEMS[front], 16, **options).estimate(Q.Quantile(0.5))
    for model, measure in PROBLEMS.items():
        f = curve_of(model, 200)
        values = [f(measure.sample(2**15, 100 + i, "sobol")) for i in range(8)]
        pn.Study(measure, 64, seed=args.seed).ask(1)  # so that no timed run pays for the plan
        alone = [
            timed(pn.integrate, lambda X, j=j, f=f: f(X)[:, j], measure, **options)[1]
            for j in (65, 135)
        ]
        result, seconds = timed(pn.integrate, f, measure, **options)
        quantile, asked = timed(result.estimate, Q.Quantile(0.9), progress=False)
        truth, level = sum(values).mean(0) / 8, values[0][:, 100].quantile(0.9).item()
        sobol = torch.stack([f(measure.sample(64, i, "sobol")).mean(0) - truth for i in range(8)])
        ratio = ((result.mean - truth) / sobol.square().mean(0).sqrt()).square().mean().sqrt()
        X = measure.sample(200, args.seed + 1)
        cases = {
            Q.StdDev(): lambda Y: Y.std(0),
            Q.Probability(above=level): lambda Y, level=level: (level < Y).double().mean(0),
            Q.Quantile(0.9, transform=peak): lambda Y: peak(Y).quantile(0.9),
        }
        held = [
            covered(result, values, lambda Y: Y.mean(0)),
            covered(result.predict(X), [f(X)] * 2, lambda Y: Y),
            covered(quantile, values, lambda Y: Y.kthvalue(int(0.9 * len(Y)) + 1, 0).values),
            *(covered(result.estimate(q, progress=False), values, of) for q, of in cases.items()),
        ]
        rows.append([ratio.item(), seconds / np.mean(alone), asked / seconds, *held])
        cells = (f"{share:{len(name)}.0%}" for name, share in zip(names, held))
        print(
            f"{model.__name__:10} {ratio:11.3f}",
            *cells,
            f"| {np.mean(alone):.2f} {seconds:.2f} {asked:.2f}",
            flush=True,
        )
    error, run, asked = stats.gmean(np.array(rows)[:, :3])
    print(
        f"\nError over Sobol's {error:.2f}; 200 outputs over one {run:.2f}; "
        f"quantiles over the run {asked:.2f}"
    )
    print("Coverage:", *(f"{name} {share:.0%}" for name, share in zip(names, np.mean(rows, 0)[3:])))


def memory(args):
    for model in resonance, doses:
        result, seconds = timed(
            pn.integrate, curve_of(model, 5000), PROBLEMS[model], progress=False
        )
        times = [
            timed(result.estimate, q, progress=False)[1]
            for q in (Q.Quantile(0.9), Q.Mean(transform=peak))
        ]
        times.append(timed(result.summary)[1])
        used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{model.__name__}: run {seconds:.1f} s; quantiles, peak and summary",
            *np.round(times, 1),
            f"s; {used:.2f} GB so far",
        )


def minimum(args):
    """Three margins in other units, along inputs or along random directions, as one output."""
    for seed in range(args.seed, args.seed + 4):
        rng = np.random.default_rng(seed)
        dim, edges, units = int(rng.integers(4, 13)), rng.uniform(2.8, 3.5, 3), 30 ** rng.random(3)
        truth = 1 - stats.norm.cdf(edges).prod()
        for name, axes in {
            "inputs": np.eye(dim),
            "oblique": stats.ortho_group.rvs(dim, random_state=rng),
        }.items():

            def least(X, axes=axes, edges=edges, units=units):
                Z = X.numpy() @ axes[:, :3]
                return (units * np.expm1(0.2 * (edges - Z))).min(-1)

            inputs, failure = pn.Gaussian([0] * dim, 1), Q.Probability(below=0)
            result = pn.propagate(least, inputs, failure, 100, seed=seed, progress=False)
            found, lower, upper = (t.item() / truth for t in (result.mean, *result.interval()))
            print(
                f"{name:8}{dim:3} inputs: {found:.2f} of the truth, in [{lower:.2f}, {upper:.2f}]",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "memory", "minimum"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    globals()[arguments.part](arguments)
