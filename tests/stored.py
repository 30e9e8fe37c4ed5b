"""The programs whose files the releases wrote into ``data/``. They use only documented names."""

import scipy.stats
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

import pn_torch as pn

SQUARE = pn.Uniform([0, 0], 1)
PLANE = pn.Product(pn.Gaussian(0, 1), scipy.stats.uniform(0, 2))


def integrand(X):
    return X[:, 0].cos() * X[:, 1]


def coarse(X):
    return 0.8 * integrand(X) + 0.1 * X[:, 1]


def log_likelihood(X):
    return -50 - 2 * X[:, 0] ** 2 - X[:, 1]


#: For each kind of journal, its call, its functions and the true value.
RUNS = {
    "integral": (
        lambda f, **options: pn.integrate(f[0], PLANE, 32, **options),
        [integrand],
        0.6065306597,
    ),
    "fidelities": (
        lambda f, **options: pn.integrate_multi_fidelity(f, PLANE, [1, 4], 100, **options),
        [coarse, integrand],
        0.6065306597,
    ),
    "evidence": (
        lambda f, **options: pn.log_evidence(f[0], PLANE, 24, **options),
        [log_likelihood],
        -51.6432795946,
    ),
    "quantity": (
        lambda f, **options: pn.propagate(f[0], PLANE, pn.quantities.StdDev(), 32, **options),
        [integrand],
        0.6237072612,
    ),
}

#: How to open each kind's journal without running anything.
STUDIES = {
    "integral": lambda path: pn.Study(PLANE, path=path),
    "fidelities": lambda path: pn.Study(PLANE, path=path, costs=[1, 4]),
    "evidence": lambda path: pn.Study(pn.Evidence(PLANE), path=path),
    "quantity": lambda path: pn.Study(PLANE, path=path, quantity=pn.quantities.StdDev()),
}


def contents(study):
    """All that a study shows of its trials."""
    trials = {
        status: [[trial.id, trial.fidelity, *trial.x.tolist()] for trial in getattr(study, status)]
        for status in ("done", "pending", "failed")
    }
    return {"repr": repr(study), **trials, "Y": study.Y.tolist()}


def _grid(n, *steps):
    """A rank-1 lattice, which no change to the library's samplers can move."""
    return (torch.outer(torch.arange(n), torch.tensor(steps)) % n).double().add(0.5) / n


X = _grid(13, 1, 5)
Y = torch.stack([(3 * X[:, 0]).sin() + X[:, 1], X.prod(-1).exp()], -1)
ROWS = torch.cat([X, torch.arange(13).unsqueeze(-1) % 2], -1)
POINTS = _grid(3, 1, 2)


def _pde():
    kernel = ScaleKernel(RBFKernel()).double()
    kernel.base_kernel.lengthscale = 0.2
    operator, line = -pn.operators.Laplacian(), pn.Uniform(0, 1)
    return pn.solve_pde(operator, 1, line, pn.Dirichlet(0), nodes=_grid(5, 1), covar_module=kernel)


def _kernels():
    k = pn.kernels
    smooth = k.SeparableKernel(RBFKernel(), k.FeatureTaskKernel(RBFKernel(), [0.0, 1.0]))
    rough = k.SeparableKernel(k.ProductMaternKernel(0.5), k.LearntTaskKernel(2, rank=1))
    return pn.MultiOutputGP(ROWS, Y[:, 0], covar_module=smooth + rough)


def _fidelities():
    kernels = [pn.kernels.ProductMaternKernel(1.5), pn.kernels.ProductMaternKernel(2.5)]
    kernel = pn.kernels.AutoregressiveKernel(kernels, rho=2.0)
    return pn.MultiOutputGP(ROWS, Y[:, 0], covar_module=kernel)


#: ``IntegratedModel`` is missing, because it has no state of its own.
MODELS = {
    "FunctionalGP": lambda: pn.FunctionalGP(X, Y[:, 0]),
    "FunctionalGP, noisy": lambda: pn.FunctionalGP(X, Y, learn_noise=True),
    "KroneckerGP": lambda: pn.KroneckerGP(X, Y),
    "KroneckerGP, noisy": lambda: pn.KroneckerGP(X, Y, learn_noise=True),
    "MultiOutputGP": lambda: pn.MultiOutputGP(ROWS, Y[:, 0]),
    "MultiOutputGP, coregionalised": _kernels,
    "MultiOutputGP, fidelities": _fidelities,
    "LatticeGP": lambda: pn.LatticeGP(X, Y[:, 0]),
    "LinearRegression": lambda: pn.LinearRegression(X, Y[:, 0], 0.1, pn.Gaussian([0, 1], 2)),
    "SquareRootGP": lambda: pn.SquareRootGP(X, Y[:, 1]),
    "LogGP": lambda: pn.LogGP(X, -9 * (X - 0.4).square().sum(-1) + Y[:, 0]),
    "PDESolution": _pde,
}


def posterior(model):
    """The means and the variances at three points."""
    points = POINTS[:, :1] if isinstance(model, pn.PDESolution) else POINTS
    with torch.no_grad():
        belief = model.posterior(points)
        return belief.mean.flatten().tolist(), belief.variance.flatten().tolist()
