"""Our side of ``speed.py``, and the floors. Integrals are over the unit cube."""

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch import ExactMarginalLogLikelihood
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from scipy import stats

import pn_torch as pn

SMOOTH = pn.test_functions.genz("gaussian", 4, seed=7)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def unit_cube(dim):
    return pn.Uniform([0] * dim, 1)


def fixed(lengthscale):
    """The keywords of a model with a fixed RBF kernel and a zero mean."""
    kernel = RBFKernel().double().requires_grad_(False)
    kernel.lengthscale = tensor(lengthscale)
    return {"covar_module": kernel, "mean_module": ZeroMean()}


def gram(X, lengthscale):
    matrix = (-0.5 * (torch.cdist(X, X) / lengthscale) ** 2).exp()
    return matrix + 1e-10 * torch.eye(len(X), dtype=X.dtype)


def peak(dim):
    return pn.test_functions.genz("product peak", dim, seed=7)


def _tables(n, dim):
    """Values of four families, since the time of one fit depends much on the function."""
    X = unit_cube(dim).sample(n, 0, "sobol")
    families = ("oscillatory", "corner peak", "gaussian", "continuous")
    return [(X, pn.test_functions.genz(name, dim, seed=7)(X).unsqueeze(-1)) for name in families]


def table(n, dim):
    tables = _tables(n, dim)
    return lambda: {"means": [pn.integrate_data(*pair, unit_cube(dim)).mean for pair in tables]}


def single_task(n, dim):
    tables = _tables(n, dim)

    def work():
        for model in (SingleTaskGP(X, (Y - Y.mean()) / Y.std()) for X, Y in tables):
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return {}

    return work


def adaptive(dim):
    return lambda: {"mean": pn.integrate(peak(dim), unit_cube(dim), progress=False).mean}


def location():
    return pn.__file__


def plain(dim, shape, seed):
    """A default run of 64 evaluations, on a function with no narrow feature."""
    random, cube = np.random.default_rng(seed), unit_cube(dim)
    a, b = torch.tensor(np.array([0.3 + random.random(dim), random.normal(size=dim)])) / dim**0.5
    f, measure = {
        "wave": (
            lambda X: (X @ a).cos() * (0.3 * X @ b).exp() + 0.3 * X[:, 0] ** 2,
            pn.Gaussian([0] * dim, 1),
        ),
        "product": (lambda X: 1 / (1 + 4 * (a * (X - 0.3)).square()).prod(-1), cube),
        "kink": (lambda X: (3 * X @ a).sin() + (X[:, 0] - 0.4).abs(), cube),
    }[shape]
    return {"mean": pn.integrate(f, measure, 64, seed=seed, progress=False).mean}


def mixed(dim, shape, law, seed):
    """A default run of 64 evaluations, on a function and a measure that the seed draws."""
    a, c = torch.rand(2, dim, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    a, c = (1 + 2 * a) / dim**0.5, 0.2 + 0.6 * c
    if law == "scipy":
        laws = (
            stats.gamma(2 + s, scale=0.2) if i % 2 else stats.beta(1 + s, 2)
            for i, s in enumerate(c.tolist())
        )
        measure = pn.Product(*laws)
    else:
        measure = pn.Uniform(0, 0.5 + c) if law == "box" else pn.Gaussian(0.5, c / 4)
    f = {
        "smooth": lambda X: (X @ a).cos(),
        "kink": lambda X: (-(X - c).abs() @ a).exp(),
        "peak": lambda X: 1 / (1 + 20 * (X - c).square().mean(-1)),
        "pole": lambda X: X[:, 0].abs() ** -0.3 + X @ a,
    }[shape]
    return {"mean": pn.integrate(f, measure, 64, seed=seed, progress=False).mean}


def design(n, dim, lengthscale, sequential):
    def work():
        prior = pn.FunctionalGP(torch.empty(0, dim), torch.empty(0), **fixed(lengthscale))
        criterion = pn.qBayesRisk(prior, unit_cube(dim))
        X = pn.optimal_design(criterion, unit_cube(dim), n, sequential=sequential)
        return {"variance": criterion.criterion(X[None]).item()}

    return work


def integral(X, y, lengthscale):
    X, y = tensor(X), tensor(y)

    def work():
        result = pn.integrate_model(pn.FunctionalGP(X, y, **fixed(lengthscale)), unit_cube(3))
        return {"mean": result.mean.item(), "variance": result.variance.item()}

    return work


def cholesky(X, lengthscale):
    matrix = gram(tensor(X), lengthscale)
    return lambda: {"corner": torch.linalg.cholesky(matrix)[-1, -1].item()}


def acquisition(X, candidates, lengthscale):
    model = pn.FunctionalGP(X, [0.0] * len(X), **fixed(lengthscale))
    criterion, variance = (
        pn.qBayesRisk(model, unit_cube(3)),
        model.posterior_of(unit_cube(3)).variance,
    )
    candidates = tensor(candidates).unsqueeze(-2).requires_grad_()

    def work():
        share = 1 - criterion.criterion(candidates) / variance
        return {"share": share, "gradient": torch.autograd.grad(share.sum(), candidates)[0][:, 0]}

    return work


def _related(n, outputs):
    X, t = unit_cube(3).sample(n, 0, "sobol"), torch.linspace(0, 1, outputs, dtype=torch.float64)
    return X, (X.sum(-1, keepdim=True) + t).sin(), (-(t[:, None] - t).abs()).exp()


def kronecker(n, outputs, lengthscale):
    X, Y, B = _related(n, outputs)

    def work():
        model = pn.KroneckerGP(X, Y, task_covariance=B, **fixed(lengthscale))
        result = pn.integrate_model(model, unit_cube(3))
        return {"mean": result.mean, "variance": result.variance}

    return work


def kronecker_floor(n, outputs, lengthscale):
    X, Y, B = _related(n, outputs)
    K, z = gram(X, lengthscale), pn.kernel_mean(fixed(lengthscale)["covar_module"], unit_cube(3), X)

    def work():
        solved = torch.cholesky_solve(Y, torch.linalg.cholesky(K))
        return {"mean": B @ (torch.cholesky_solve(solved.mT, torch.linalg.cholesky(B)) @ z)}

    return work


def lattice(n, dim):
    def work():
        X = unit_cube(dim).sample(n, 0, "lattice")
        kernel = pn.kernels.ShiftInvariantKernel(order=2).double().requires_grad_(False)
        kernel.weights = 0.5
        model = pn.LatticeGP(X, X.sum(-1).exp(), covar_module=kernel, mean_module=ZeroMean())
        result = pn.integrate_model(model, unit_cube(dim))
        return {"mean": result.mean.item(), "variance": result.variance.item()}

    return work


def default(budget, seed=0):
    """The default call on a smooth 4-D integrand that is not periodic."""
    result = pn.integrate(SMOOTH, SMOOTH.measure, budget, seed=seed, progress=False)
    return {"mean": result.mean.item()}


def sobol(budget, seed):
    return {"mean": SMOOTH(SMOOTH.measure.sample(budget, seed, "sobol")).mean().item()}
