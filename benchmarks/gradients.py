"""When gradients pay: 48 calls with them, against 48 and 144 calls without.

python benchmarks/gradients.py [--seeds 4] [--first 100] [--development]

Errors are root mean squares over the seeds, in standard deviations of the output: that of the mean,
and that of predictions at 512 random points. The reference is the mean over 2^20 Sobol points, in
four scrambles, and an interval covers it if it comes within two of its standard errors.

python benchmarks/gradients.py --wide

times 64 calls of a network with 200 inputs.
"""

import argparse
import resource
import time

import numpy as np
import torch
from problems.differentiable import development, held_out, wide
from scipy import stats

import pn_torch as pn

RUNS = (48, True), (48, False), (144, False)


def reference(model, size=2**18):
    """The mean, its standard error, and the output's standard deviation."""
    sets = (model.measure.sample(size, 7 + i, "sobol") for i in range(4))
    values = torch.stack([torch.cat([model.f(x) for x in X.split(4096)]) for X in sets])
    return values.mean().item(), values.mean(1).std().item() / 2, values.std().item()


def run(model, truth, budget, gradients, seed):
    """The errors of the mean and of predictions, their coverages, the cautions and the seconds."""
    (mean, doubt, unit), start = truth, time.process_time()
    result = pn.integrate(
        model.f, model.measure, budget, seed=seed, gradients=gradients, progress=False
    )
    seconds, X = time.process_time() - start, model.measure.sample(512, 1000 + seed)
    predicted, values = result.predict(X), model.f(X).unsqueeze(-1)
    (lower, upper), (below, above) = result.interval(), predicted.interval()
    return (
        max(abs(result.mean.item() - mean), doubt) / unit,
        (predicted.mean - values).square().mean().sqrt().item() / unit,
        float(lower - 2 * doubt <= mean <= upper + 2 * doubt),
        ((below <= values) & (values <= above)).double().mean().item(),
        any("gradients" in flag for flag in result.flags),
        seconds,
    )


def report(models, found):
    """Print the table of a ``models x RUNS x seeds x 6`` array."""
    errors = np.sqrt(np.square(found[..., :2]).mean(2)).transpose(0, 2, 1)
    print("| Model | Inputs | Mean: 48 with | 48 without | 144 without ", end="")
    print("| Predictions: 48 with | 48 without | 144 without |\n" + "| --- " * 8 + "|")
    for model, row in zip(models, errors):
        cells = " | ".join(f"{error:.0e}".replace("e-0", "e-") for error in row.ravel())
        print(f"| {model.name} | {model.measure.dim} | {cells} |")
    ratios = (errors / errors[..., :1]).reshape(len(models), -1)
    for name, row in (("geometric mean", stats.gmean(ratios)), ("median", np.median(ratios, 0))):
        print(f"| Ratio, {name} | | " + " | ".join(f"{ratio:.2g}" for ratio in row) + " |")
    for (budget, gradients), own in zip(RUNS, found.mean((0, 2))):
        print(
            f"{budget} {'with' if gradients else 'without'}: coverage {own[2]:.1%}, of predictions "
            f"{own[3]:.1%}; cautions about gradients {own[4]:.0%}; {own[5]:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first", type=int, default=100)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--wide", action="store_true")
    arguments = parser.parse_args()
    if arguments.wide:
        error, predictions, *_, seconds = run(wide(), reference(wide(), 2**13), 64, True, 0)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"mean {error:.1e}, predictions {predictions:.1e}, {seconds:.0f} s, {memory:.1f} GB")
    else:
        models = development() if arguments.development else held_out()
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        found = [
            [[run(model, truth, *kind, seed) for seed in seeds] for kind in RUNS]
            for model, truth in zip(models, map(reference, models))
        ]
        report(models, np.array(found))
