"""BoTorch's own loop for a risk measure, as in its tutorials on risk-averse optimisation.

It starts from 16 Sobol points and adds batches of 8 from ``qLogNoisyExpectedImprovement``, with
``AppendFeatures`` or ``InputPerturbation`` over 16 fresh Sobol values of w. It runs f at a random
w, or for input noise at x itself. In the end it recommends the x whose posterior mean has the best
value over 256 values of w, which serves it better than its best node.
"""

import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.risk_measures import CVaR, Expectation
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import (
    AppendFeatures,
    ChainedInputTransform,
    InputPerturbation,
    Normalize,
)
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood

import pn_torch as pn
from pn_torch.optimize import minimize

INITIAL, BATCH, POINTS = 16, 8, 16


def fitted(X, Y, expand=None):
    transform = Normalize(X.shape[-1])
    if expand is not None:
        transform = ChainedInputTransform(expand=expand, normalize=transform)
    model = SingleTaskGP(X, Y[:, None], input_transform=transform)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def decide(problem, budget, seed):
    """The ``1 x d`` decision."""
    torch.manual_seed(seed)
    box, perturb = problem.box, problem.perturb
    X = (box if perturb else pn.Product(box, problem.w)).sample(INITIAL, seed, "sobol")
    # CVaR averages one value more than its level says.
    alpha = 1 - problem.tail + 0.5 / POINTS
    risk = Expectation(POINTS) if problem.tail == 1 else CVaR(alpha, POINTS)
    while len(X) < budget:
        w = problem.w.sample(POINTS, method="sobol")
        model = fitted(X, problem.f(X), InputPerturbation(w) if perturb else AppendFeatures(w))
        sampler = SobolQMCNormalSampler(torch.Size([64]))
        acqf = qLogNoisyExpectedImprovement(model, X[:, : box.dim], sampler, risk)
        x, _ = optimize_acqf(acqf, box.bounds, BATCH, 3, 32, options={"maxiter": 40})
        X = torch.cat([X, x if perturb else torch.cat([x, problem.w.sample(BATCH)], -1)])
    model = fitted(X, problem.f(X))
    model.posterior(X[:1])
    weights = model.prediction_strategy.mean_cache.detach()

    def mean(X):  # up to its level and scale
        return model.covar_module.forward(model.input_transform(X), model.train_inputs[0]) @ weights

    guess = problem._replace(f=lambda X: mean(X.flatten(end_dim=-2)))
    x = torch.cat([X[:, : box.dim], box.sample(256, seed, "sobol")])
    with torch.no_grad():
        start = x[guess.value(x, 64).argmax()][None]
    return minimize(
        lambda x: -guess.value(x, 256)[0], start, 30, bounds=tuple(box.bounds), first_step=0.02
    ).point
