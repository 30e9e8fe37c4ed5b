"""Random simulators that fail in a region, with their true values there."""

from dataclasses import dataclass

import numpy as np
import torch

import pn_torch as pn

SHAPES = ("extreme", "half-space", "corner", "ball", "two pieces", "shell", "wavy")


@dataclass
class Problem:
    """``f`` is what a run would give, and ``fails`` flags the points at which it gives nothing."""

    name: str
    measure: pn.Measure
    f: object
    fails: object

    def __call__(self, X):
        return self.f(X).masked_fill(self.fails(X), torch.nan)


def problem(seed, shape, dim, mass):
    """In the shape "extreme" a run fails if its output is large. Elsewhere the region has nothing
    to do with the output, which for odd seeds jumps there by up to three standard deviations."""
    random = np.random.default_rng([seed, dim, SHAPES.index(shape)])
    normal = bool(random.integers(2))
    measure = pn.Gaussian([0.0] * dim, 1.0) if normal else pn.Uniform([-(3**0.5)] * dim, 3**0.5)

    def direction():
        u = torch.tensor(random.standard_normal(dim) * random.permutation(0.7 ** np.arange(dim)))
        return u / u.norm()

    a, b, c, u, v = (direction() for _ in range(5))
    growth, phase = random.uniform(0.7, 1.5), random.uniform(0, 6)
    first, second = random.permutation(dim)[[0, -1]]
    some = torch.tensor(random.permutation(dim) < 3)

    def smooth(X):
        if shape == "extreme":
            return (growth * X @ a + 0.3 * (X @ b + phase).sin()).exp() + 0.2 * (X @ c) ** 2
        return X @ a + (1.3 * X @ b + phase).sin() + 0.3 * (X @ c) ** 2

    depth = {
        "extreme": smooth,
        "half-space": lambda X: X @ u,
        "corner": lambda X: torch.minimum(X[:, first], X[:, second]),
        "ball": lambda X: -((X - 0.8 * u) * some).norm(dim=-1),
        "two pieces": lambda X: torch.maximum(X @ u, X @ v if dim > 1 else -X @ u),
        "shell": lambda X: (X * some).norm(dim=-1),
        "wavy": lambda X: X @ u + 0.7 * (2 * X @ v).sin(),
    }[shape]
    X = measure.sample(2**14, 99, "sobol")
    level = depth(X).quantile(1 - mass)
    jump = random.uniform(-3, 3) * smooth(X).std() * (seed % 2) * (shape != "extreme")

    def fails(X):
        return depth(X) > level

    return Problem(f"{shape}, d={dim}", measure, lambda X: smooth(X) + jump * fails(X), fails)
