"""Emukit's side of the evidence benchmark. The prior is N(0, I)."""

import GPy
import numpy as np
from emukit.core.loop import FixedIntervalUpdater
from emukit.model_wrappers.gpy_quadrature_wrappers import create_emukit_model_from_gpy_model
from emukit.quadrature.loop import WSABILLoop
from emukit.quadrature.measures import GaussianMeasure
from emukit.quadrature.methods import WSABIL


def wsabi(f, dim, budget, seed):
    """WSABI-L with its own loop, from 3 d + 4 draws of the prior, refitted every fourth node.

    The likelihood is divided by its best starting value, without which it would underflow.
    """
    np.random.seed(seed)
    X = np.random.randn(3 * dim + 4, dim)
    logs = f(X)
    Y = np.exp(logs - logs.max()).reshape(-1, 1)
    gp = GPy.models.GPRegression(X, Y, GPy.kern.RBF(dim, lengthscale=0.5))
    base = create_emukit_model_from_gpy_model(gp, measure=GaussianMeasure(np.zeros(dim), 1.0))
    model = WSABIL(base, X, Y)
    loop = WSABILLoop(model, FixedIntervalUpdater(model, 4))
    loop.run_loop(lambda X: np.exp(f(X) - logs.max()).reshape(-1, 1), budget - len(X))
    model.optimize()
    return float(np.log(model.integrate()[0]) + logs.max())
