"""Accuracy and coverage of multi-fidelity and multilevel quadrature.

python benchmarks/multi_fidelity.py [jumps] [forrester] [suite] [failures]
"""

import math
import sys
from functools import partial

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from gpytorch.kernels import ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

import pn_torch as pn
from pn_torch.test_functions import forrester_pair, held_out_suite, step_pair


def score(result, truth):
    """The last output's absolute error, and its half-width."""
    return abs(result.mean[-1].item() - truth), (result.interval()[1] - result.mean)[-1].item()


def jumps():
    """The slides' set-up: 20 even nodes, of which five are of high fidelity."""
    for low, high in (step_pair(), forrester_pair(jump=True)):
        X = torch.linspace(*high.measure.bounds[:, 0], 20, dtype=torch.float64)
        best = torch.isin(torch.arange(1, 21), torch.tensor([4, 10, 11, 14, 17]))
        Y, measure = torch.where(best, high(X), low(X)), high.measure
        results = {
            "high fidelity alone": pn.integrate_data(X[best], Y[best], measure),
            "two fidelities": pn.integrate_multi_fidelity_data(
                [(X[~best], Y[~best]), (X[best], Y[best])], measure
            ),
        }
        rough = [ScaleKernel(pn.kernels.ProductMaternKernel(0.5)) for _ in range(2)]
        kernels = {"default": None, "autoregressive": pn.kernels.AutoregressiveKernel(rough)}
        for name, kernel in kernels.items():
            model = pn.MultiOutputGP(torch.stack([X, best], -1), Y, covar_module=kernel)
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
            results[f"MultiOutputGP, {name}"] = pn.integrate_model(model, measure)
        print(high.name)
        for name, result in results.items():
            print(
                "  {:30} error {:.3f}, half-width {:.3f}".format(
                    name, *score(result, high.integral)
                )
            )


def summarize(name, scores):
    errors, widths = np.array(scores).T
    typical = [math.exp(np.log(np.maximum(x, 1e-12)).mean()) for x in (errors, widths)]
    print(
        f"  {name:24} RMSE {np.sqrt((errors**2).mean()):.2g}, typical error {typical[0]:.2g}, "
        f"half-width {typical[1]:.2g}, covered {(errors <= widths).sum()}/{len(errors)}",
        flush=True,
    )


def forrester():
    (low, high), both, alone = forrester_pair(), [], []
    for seed in range(20):
        result = pn.integrate_multi_fidelity(
            [low, high], high.measure, [1, 8], 48, seed=seed, progress=False
        )
        both.append(score(result, high.integral))
        alone.append(score(pn.integrate(high, high.measure, 6, seed=seed), high.integral))
    print(f"Smooth Forrester, costs 1 : 8, budget 48; last run {result.diagnostics['evaluations']}")
    summarize("two fidelities", both)
    summarize("high fidelity alone", alone)
    print(f"  better in {sum(a[0] < b[0] for a, b in zip(both, alone))}/20 seeds")


def approximation(problem, kind, X):
    """A cheap stand-in for ``problem``, as a coarse solver or a simpler theory might give."""
    measure = problem.measure
    spread = problem(measure.sample(256, seed=0, method="sobol")).std()
    Z = measure.standardize(X)
    if kind == "biased":
        return 0.8 * problem(X) + 0.3 * spread * Z.mean(-1).cos()
    if kind == "distorted":
        return problem(X) + 0.1 * spread * (problem(X) / spread + 3 * Z[:, 0]).sin()
    return spread * (5 * Z.mean(-1)).sin()


def suite():
    """Errors are relative. No default was chosen on these integrands."""
    problems = list(enumerate(held_out_suite()))
    alone = [pn.integrate(f, f.measure, 32, seed=seed, progress=False) for seed, f in problems]
    for kind in ("biased", "distorted", "unrelated"):
        scores = {"two fidelities": [], "two levels": [], "high fidelity alone": []}
        for seed, high in problems:
            low, measure = partial(approximation, high, kind), high.measure
            X0, X1 = measure.sample(128, seed, "sobol"), measure.sample(17, seed + 100, "sobol")
            results = (
                pn.integrate_multi_fidelity(
                    [low, high], measure, [1, 10], 320, seed=seed, progress=False
                ),
                pn.integrate_multilevel([(X0, low(X0)), (X1, high(X1) - low(X1))], measure),
                alone[seed],
            )
            for found, result in zip(scores.values(), results):
                found.append(np.array(score(result, high.integral)) / abs(high.integral))
        print(f"Costs 1 : 10, budget 320, {kind} low fidelity")
        for name, found in scores.items():
            summarize(name, found)


def margins(X):
    """How far the last of ``n x d`` normal inputs may go before a failure, in three cases."""
    return 3 + 0.3 * X[:, 0] ** 2 - (2 * X[:, 0]).sin() / 2, 3.3 - X.prod(-1) / 3, 4 - X[:, 0].abs()


def failures():
    """Errors are relative. The cheap simulator is scaled, and has a smooth bias."""
    both, alone, failure = [], [], pn.quantities.Probability(below=0)
    for case, dim in enumerate((2, 3, 2)):

        def high(X, case=case):
            return margins(X[:, :-1])[case] - X[:, -1]

        def low(X, high=high):
            return 0.8 * high(X) + 0.5 + 0.3 * (X.mean(-1) + 1).sin()

        normal = pn.Gaussian([0.0] * dim, torch.eye(dim, dtype=torch.float64))
        margin = margins(normal.sample(2**21, 0, "sobol")[:, :-1])[case]
        truth = torch.special.ndtr(-margin).mean().item()
        for seed in range(3):
            run = partial(pn.propagate, measure=normal, quantity=failure, seed=seed, progress=False)
            both.append(np.array(score(run([low, high], budget=240, costs=[1, 10]), truth)) / truth)
            alone.append(np.array(score(run(high, budget=24), truth)) / truth)
    print("Failure probabilities, costs 1 : 10, budget 240")
    summarize("two fidelities", both)
    summarize("high fidelity alone", alone)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (jumps, forrester, suite, failures)}
    for name in sys.argv[1:] or parts:
        parts[name]()
