"""ProbNum's side of the benchmarks. Integrals are over the unit cube."""

import numpy as np
from probnum.quad import bayesquad, bayesquad_from_data
from probnum.randprocs.kernels import ExpQuad


def unit_cube(dim):
    return np.zeros(dim), np.ones(dim)


def integrate(f, dim, budget, seed):
    """``bayesquad`` with its defaults: random nodes, and an RBF kernel of fitted scale."""
    rng = np.random.default_rng(seed)
    belief, _ = bayesquad(f, dim, domain=unit_cube(dim), rng=rng, options={"max_evals": budget})
    mean, half = belief.mean, 1.96 * np.sqrt(max(belief.var, 0))
    return {"mean": mean, "lower": mean - half, "upper": mean + half}


def integral(X, y, lengthscale):
    X, y = np.array(X), np.array(y)
    kernel, domain = ExpQuad((X.shape[1],), lengthscales=lengthscale), unit_cube(X.shape[1])
    return lambda: {"mean": bayesquad_from_data(X, y, kernel, domain=domain)[0].mean}
