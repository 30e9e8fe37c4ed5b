"""Emukit's side of the benchmarks. Integrals are over the unit cube."""

import GPy
import numpy as np
from emukit.core.loop.model_updaters import ModelUpdater
from emukit.model_wrappers.gpy_quadrature_wrappers import create_emukit_model_from_gpy_model
from emukit.quadrature.acquisitions import IntegralVarianceReduction
from emukit.quadrature.loop import VanillaBayesianQuadratureLoop
from emukit.quadrature.methods import VanillaBayesianQuadrature
from scipy.stats import qmc


def quadrature(X, y, **kernel):
    X, Y = np.asarray(X), np.reshape(y, (-1, 1))
    gp = GPy.models.GPRegression(X, Y, GPy.kern.RBF(X.shape[1], **kernel))
    base = create_emukit_model_from_gpy_model(gp, integral_bounds=[(0, 1)] * X.shape[1])
    return VanillaBayesianQuadrature(base_gp=base, X=X, Y=Y)


def interval(model, shift=0.0, scale=1.0):
    mean, variance = model.integrate()
    mean, half = shift + scale * mean, 1.96 * scale * np.sqrt(max(variance, 0))
    return {"mean": mean, "lower": mean - half, "upper": mean + half}


def integrate(f, dim, budget, seed):
    """Emukit's loop with its defaults: an RBF kernel, refitted after each node."""
    np.random.seed(seed)
    X = np.random.rand(3, dim)
    model = quadrature(X, f(X))
    VanillaBayesianQuadratureLoop(model).run_loop(lambda X: f(X).reshape(-1, 1), budget - 3)
    return interval(model)


def integrate_sobol(f, dim, budget, seed):
    """One fit of an RBF kernel with a lengthscale per input, to standardised values."""
    X = qmc.Sobol(dim, seed=seed).random_base2((budget - 1).bit_length())[:budget]
    y = f(X)
    scale = y.std() or 1.0
    model = quadrature(X, (y - y.mean()) / scale, ARD=True)
    model.optimize()
    return interval(model, y.mean(), scale)


class KeepKernel(ModelUpdater):
    """Gives the model each new node, and fits nothing."""

    def __init__(self, model):
        self.model = model

    def update(self, loop_state):
        self.model.set_data(loop_state.X, loop_state.Y)


def greedy(n, dim, lengthscale):
    def work():
        np.random.seed(0)
        model = quadrature(np.full((1, dim), 0.5), [0.0], lengthscale=lengthscale)
        loop = VanillaBayesianQuadratureLoop(model, model_updater=KeepKernel(model))
        loop.run_loop(lambda X: np.zeros((len(X), 1)), n - 1)
        return {"variance": model.integrate()[1]}

    return work


def integral(X, y, lengthscale):
    X, y = np.array(X), np.array(y)
    return lambda: {"mean": quadrature(X, y, lengthscale=lengthscale).integrate()[0]}


def acquisition(X, candidates, lengthscale):
    candidates = np.array(candidates)
    criterion = IntegralVarianceReduction(quadrature(X, np.zeros(len(X)), lengthscale=lengthscale))

    def work():
        share, gradient = criterion.evaluate_with_gradients(candidates)
        return {"share": share[:, 0], "gradient": gradient}

    return work
