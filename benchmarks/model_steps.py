"""A step of qLogNoisyExpectedImprovement on ``result.model``, beside one on a ``SingleTaskGP``.

A step is the construction and ``optimize_acqf``, with 8 restarts from 256 raw samples. Both models
have the same Sobol nodes, and neither's fit is timed. Further outputs are constraints.
A result is asked nothing before its step, so the step pays for what it computes on first use.

    python benchmarks/model_steps.py [--seeds 3] [--first 0] [name ...]
"""

import argparse
import statistics
import time
import warnings

import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.objective import GenericMCObjective
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

import pn_torch as pn


def hills(X):
    return (5 * X[:, 0]).sin() * (3 * X[:, 1] - 1).cos() - (X - 0.4).square().sum(-1)


def ridge(X):
    t = (X - 0.5) @ torch.linspace(-1, 2, X.shape[-1]).to(X)
    return (2 * t).sin() - 0.3 * t**2


def constrained(X):
    return torch.stack([hills(X), (3 * X.sum(-1)).cos() - 0.2, (X[:, 0] - X[:, 1]).abs() - 0.4], -1)


# The function on the unit cube, its inputs, the nodes, and the standard deviation of the noise.
PROBLEMS = {
    "few nodes": (hills, 2, 16, 0),
    "hills": (hills, 4, 48, 0),
    "near-exact": (hills, 2, 64, 0),
    "Branin": (lambda X: -Branin()(15 * X - X.new_tensor([5, 0])), 2, 32, 0),
    "Hartmann": (lambda X: -Hartmann()(X), 6, 64, 0),
    "decades": (lambda X: (3 * hills(X)).exp(), 3, 48, 0),
    "ridge": (ridge, 10, 128, 0),
    "peak": (lambda X: 1 / (1 + 60 * (X - 0.37).square().sum(-1)), 3, 64, 0),
    "polynomial": (lambda X: X[:, 0] * X[:, 1] - (X - 0.3).square().sum(-1), 5, 64, 0),
    "kink": (lambda X: -(X[:, 0] - X[:, 1] ** 2 - 0.2).abs() - (X[:, 1] - 0.6) ** 2, 2, 64, 0),
    "jump": (lambda X: (X[:, 0] + X[:, 1] > 0.9) * 2 - (X - 0.6).square().sum(-1), 2, 48, 0),
    "additive": (lambda X: (7 * X + torch.arange(8)).sin().sum(-1), 8, 96, 0),
    "noisy": (hills, 3, 64, 0.2),
    "two outputs": (lambda X: constrained(X)[:, :2], 3, 32, 0),
    "three outputs": (constrained, 2, 32, 0),
}


def fitted(name, seed):
    """The result, and a ``SingleTaskGP`` on its data."""
    f, dim, n, noise = PROBLEMS[name]
    cube = pn.Uniform([0] * dim, 1)
    X = cube.sample(n, seed=seed, method="sobol")
    torch.manual_seed(seed)
    Y = f(X).reshape(n, -1)
    Y = Y + noise * torch.randn_like(Y)
    stock = SingleTaskGP(X, Y, input_transform=Normalize(dim))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(stock.likelihood, stock))
    return pn.integrate_data(X, Y, cube, learn_noise=noise > 0), stock


def step(model, X, seed):
    """The CPU seconds, the calls of the acquisition function, and whether BoTorch warned."""
    torch.manual_seed(seed)
    options, calls = {}, []
    if model.num_outputs > 1:
        options["objective"] = GenericMCObjective(lambda Y, X=None: Y[..., 0])
        options["constraints"] = [lambda Y, j=j: Y[..., j] for j in range(1, model.num_outputs)]
    bounds = torch.stack([0 * X[0], 0 * X[0] + 1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = time.process_time()
        acqf = qLogNoisyExpectedImprovement(model, X, **options)
        acqf.register_forward_hook(lambda *_: calls.append(None))
        optimize_acqf(acqf, bounds, q=1, num_restarts=8, raw_samples=256)
        seconds = time.process_time() - start
    return seconds, len(calls), any("Optimization failed" in str(w.message) for w in caught)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first", type=int, default=0)
    arguments, ratios = parser.parse_args(), []
    print("| Problem | Seconds | SingleTaskGP | Ratio | Calls | Warnings | First seed's family |")
    result, stock = fitted("few nodes", 0)
    step(stock, result.X, 0)  # what BoTorch loads on first use counts for neither
    for name in arguments.names:
        runs, families = [], []
        for seed in range(arguments.first, arguments.first + arguments.seeds):
            result, stock = fitted(name, seed)
            runs.append([step(model, result.X, seed) for model in (result.model, stock)])
            families.append(next(iter(result.diagnostics["kernels"][0])))
            ratios.append(runs[-1][0][0] / runs[-1][1][0])
        ours, theirs = torch.tensor(runs).mean(0).tolist()
        print(
            f"| {name} | {ours[0]:.2f} | {theirs[0]:.2f} | {ours[0] / theirs[0]:.1f} "
            f"| {ours[1]:.0f}, {theirs[1]:.0f} "
            f"| {ours[2] * len(runs):.0f}, {theirs[2] * len(runs):.0f} | {families[0]} |",
            flush=True,
        )
    print(f"The median ratio is {statistics.median(ratios):.1f}, the largest {max(ratios):.1f},")
    print(f"and {sum(ratio <= 3 for ratio in ratios)} of {len(ratios)} are at most 3.")
    result = fitted("two outputs", arguments.first)[0]
    expectation = pn.IntegratedModel(result.model, pn.Uniform(0, 1), dims=[2])
    seconds, _, warned = step(expectation, result.X[:, :2], arguments.first)
    print(f"A constrained expectation takes {seconds:.1f} s{', and warns' * warned}.")


if __name__ == "__main__":
    main()
