"""Random functions whose outputs have atoms: payoffs, clipped sensors, counts and flags."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import pn_torch as pn

KINDS = ("payoff", "sensor", "count", "flag", "gate")
SHAPES = ("plane", "curved", "ball", "corner", "union", "sparse")
INPUTS = (1, 2, 2, 3, 5, 8, 12, 20)

# The reference is a mean over so many independent sets of Sobol points, of this size.
SETS, SIZE = 8, 2**14


@functools.cache
def measure_and_points(dim, boxed):
    """Inputs with mean 0 and variance 1, and the reference's points."""
    ones = torch.ones(dim, dtype=torch.float64)
    measure = pn.Uniform(-(3**0.5) * ones, 3**0.5 * ones) if boxed else pn.Gaussian(0 * ones, 1.0)
    return measure, torch.cat([measure.sample(SIZE, 900 + i, "sobol") for i in range(SETS)])


def smooth(shape, dim, random):
    """A function whose level sets have this shape."""
    weights = random.normal(size=(3, dim)) * random.lognormal(0, 0.5, dim)
    u, v, w = torch.tensor(weights / np.linalg.norm(weights, axis=1, keepdims=True))
    center, (i, j) = torch.tensor(random.normal(0, 0.5, dim)), random.permutation(dim)[[0, -1]]
    bend, rate = random.uniform(0.15, 0.5), random.uniform(1, 2)
    return {
        "plane": lambda X: X @ u,
        "curved": lambda X: X @ u + bend * (X @ v) ** 2 + bend * (rate * X @ w).sin(),
        "ball": lambda X: u.sum().sign() * ((X - center) * u).square().sum(-1),
        "corner": lambda X: torch.minimum(X[:, i], X[:, j] + bend),
        "union": lambda X: torch.maximum(X @ u, X @ v - bend),
        "sparse": lambda X: X[:, i] + bend * 2 * (rate * X[:, j]).sin() + 0.1 * X @ u,
    }[shape]


@dataclass
class Problem:
    """A function, its measure, and its ``SETS x SIZE`` values at the reference's points."""

    name: str
    f: Callable
    measure: pn.measures.Measure
    values: torch.Tensor


def problem(kind, seed, dim=None, mass=None):
    """One of a ``kind``. For a flag, ``mass`` is the chance of a 1."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    dim, shape = dim or int(random.choice(INPUTS)), str(random.choice(SHAPES))
    measure, points = measure_and_points(dim, kind != "payoff" and random.random() < 0.5)
    h, mass = smooth(shape, dim, random), mass or float(np.exp(random.uniform(-2.8, -0.5)))
    if kind == "payoff":
        shares = torch.tensor(random.dirichlet(np.ones(dim) * 2))
        sigma, shape = torch.tensor(random.uniform(0.1, 0.5, dim)), random.choice(["call", "put"])

        def h(X):
            return (1 if shape == "call" else -1) * (sigma * X).exp() @ shares

    def level(p):
        return h(points[:SIZE]).quantile(p).item()

    edge, low, high = level(1 - mass), level(random.uniform(0.05, 0.4)), level(0.9)
    step, size = (high - low) / random.uniform(1.5, 8), smooth("plane", dim, random)
    top = high if random.random() < 0.5 else None
    f = {
        "payoff": lambda X: (h(X) - edge).relu(),
        "sensor": lambda X: h(X).clamp(low, top),
        "count": lambda X: ((h(X) - low) / step).floor().relu(),
        "flag": lambda X: (h(X) > edge).double(),
        "gate": lambda X: (h(X) > edge) * (0.3 * size(X)).exp(),
    }[kind]
    return Problem(f"{kind} {shape} d={dim}", f, measure, f(points).view(SETS, SIZE))
