"""Maximise E f(x, w) over x: the integrated knowledge gradient beside BoTorch's own way.

Run ``python -m benchmarks.expectation``. Both loops start from the same 12 points, choose 28 more,
refit the same ``SingleTaskGP`` at every step, and end by recommending the x with the best posterior
mean of the expectation. BoTorch's loop is that of its tutorial on environmental variables:
``AppendFeatures``, ``ExpectationPosteriorTransform`` and ``qLogNoisyExpectedImprovement`` choose x,
and w is drawn at random. Regret is in standard deviations of the expectation over x.
"""

import argparse
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from botorch import test_functions
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.objective import ExpectationPosteriorTransform
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import AppendFeatures
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood

import pn_torch as pn
from benchmarks.problems.decisions import absorber, newsvendor
from pn_torch.optimize import minimize

INITIAL, BUDGET = 12, 40


class Problem(NamedTuple):
    """f on the unit cube, with x first. BoTorch's loop sees w through ``points``."""

    f: Callable
    x_dim: int
    w: pn.Measure
    points: pn.Empirical
    truth: pn.Empirical

    @property
    def bounds(self):
        return torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, self.x_dim)

    def expectation(self, x):
        w = self.truth.points
        pairs = [x[:, None].expand(-1, len(w), -1), w.expand(len(x), -1, -1)]
        return self.f(torch.cat(pairs, -1)) @ self.truth.weights


def finite(f, x_dim, w):
    return Problem(f, x_dim, w, w, w)


def continuous(f, x_dim, w):
    few, many = (pn.Empirical(w.sample(n, seed=0, method="sobol")) for n in (12, 512))
    return Problem(f, x_dim, w, few, many)


def negated(function, order=None):
    """Minus a BoTorch test function, on the unit cube, with its inputs in another order."""
    lower, upper = function.bounds

    def f(U):
        U = U if order is None else U[..., order]
        return -function.evaluate_true(lower + (upper - lower) * U.clamp(0, 1))

    return f


def branin_williams(U):
    """Williams, Santner and Notz (2000)."""
    branin = negated(test_functions.Branin())
    return -branin(U[..., [0, 2]]) * branin(U[..., [3, 1]])


def problems():
    grid = torch.cartesian_prod(torch.tensor([0.25, 0.5, 0.75]), torch.tensor([0.2, 0.4, 0.6, 0.8]))
    twelve = pn.Empirical(grid, [3, 7, 7, 3, 6, 14, 14, 6, 3, 7, 7, 3])
    levels = pn.Empirical(torch.linspace(0.1, 0.9, 9), [math.comb(8, k) for k in range(9)])
    hartmann = test_functions.Hartmann
    return {
        # The defaults were chosen on these two.
        "Branin-Williams": finite(branin_williams, 2, twelve),
        "Hartmann 4": finite(negated(hartmann(4)), 2, twelve),
        # These were first run for the figures in the docs.
        "Hartmann 6": finite(negated(hartmann(6)), 4, twelve),
        "Newsvendor": continuous(newsvendor, 2, pn.Uniform([0.2, 0.1], [0.9, 0.6])),
        "Absorber": continuous(absorber, 2, pn.Uniform(0, 1)),
        "Hartmann 3": finite(negated(hartmann(3), [0, 2, 1]), 2, levels),
    }


def fitted(X, Y):
    model = SingleTaskGP(X, Y.unsqueeze(-1))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def knowledge_gradient(model, problem, X, seed):
    dims = range(problem.x_dim, X.shape[-1])
    return pn.qIntegratedKnowledgeGradient(model, problem.w, dims, problem.bounds, seed=seed)


def ours(model, problem, X, seed):
    acqf = knowledge_gradient(model, problem, X, seed)
    return pn.optimal_design(acqf, acqf.space, 1, seed=seed)


def botorch(model, problem, X, seed):
    points = problem.points
    model.input_transform = AppendFeatures(points.points).eval()
    acqf = qLogNoisyExpectedImprovement(
        model,
        X[:, : problem.x_dim],
        SobolQMCNormalSampler(torch.Size([128]), seed=seed),
        posterior_transform=ExpectationPosteriorTransform(
            len(points.points), points.weights[:, None]
        ),
        prune_baseline=True,
    )
    x, _ = optimize_acqf(
        acqf, problem.bounds, q=1, num_restarts=4, raw_samples=64, options={"maxiter": 50}
    )
    return torch.cat([x, problem.w.sample(1, seed)], -1)


def optimum(problem):
    """The largest expectation, and the standard deviation of the expectation over x."""
    x = pn.Uniform(*problem.bounds).sample(2048, seed=0, method="sobol")
    values = problem.expectation(x)
    starts = x[values.topk(8).indices].unsqueeze(1)
    ends = [minimize(lambda x: -problem.expectation(x)[0], s, 100, bounds=(0, 1)) for s in starts]
    return -min(end.value for end in ends), values.std().item()


def run(problem, choose, seed):
    """The expectation at the recommended x, and the CPU seconds of a step."""
    torch.manual_seed(seed)
    X = pn.Product(pn.Uniform(*problem.bounds), problem.w).sample(INITIAL, seed)
    start = time.process_time()
    while len(X) < BUDGET:
        X = torch.cat([X, choose(fitted(X, problem.f(X)), problem, X, BUDGET * seed + len(X))])
    seconds = (time.process_time() - start) / (BUDGET - INITIAL)
    best = knowledge_gradient(fitted(X, problem.f(X)), problem, X, seed).best
    return problem.expectation(best).item(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(problems())[2:])
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--cache", type=Path, help="a file that keeps finished runs")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    done = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    print("| Problem | BoTorch's regret | Ours | Ratio | Medians | Seconds a step |")
    print("| --- " * 6 + "|")
    for name in options.names:
        problem, table = problems()[name], []
        best, spread = optimum(problem)
        for choose in (botorch, ours):
            keys = [f"{name}, {choose.__name__}, {seed}" for seed in range(options.seeds)]
            for seed, key in enumerate(keys):
                done[key] = done.get(key) or run(problem, choose, seed)
                if options.cache:
                    options.cache.write_text(json.dumps(done))
            values, seconds = np.array([done[key] for key in keys]).T
            table.append(((best - values) / spread, seconds.mean()))
        (theirs, their_time), (own, own_time) = table
        means = [f"{r.mean():.3f} ± {r.std(ddof=1) / len(r) ** 0.5:.3f}" for r in (theirs, own)]
        print(
            f"| {name} | {means[0]} | {means[1]} | {own.mean() / theirs.mean():.2f} | "
            f"{np.median(theirs):.3f}, {np.median(own):.3f} | {their_time:.2f}, {own_time:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
