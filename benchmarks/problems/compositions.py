"""Integrands drawn at random, so that each seed gives problems that nothing was tuned on."""

import itertools
from functools import reduce

import numpy as np
import torch
from scipy import special, stats

import pn_torch as pn
from pn_torch.test_functions import Problem

PROFILES = {
    "sine": np.sin,
    "exponential": lambda t: np.exp(0.6 * t),
    "front": lambda t: np.tanh(2 * t),
    "square": lambda t: t * t / 2,
    "kink": np.abs,
    "hinge": lambda t: np.maximum(t, 0),
    "softplus": lambda t: np.logaddexp(0, 2 * t),
    "bump": lambda t: np.exp(-t * t),
    "Lorentzian": lambda t: 1 / (1 + 4 * t * t),
    "step": lambda t: 1.0 * (t > 0),
    "hyperbola": lambda t: np.sqrt(0.2 + t * t),
    "clip": lambda t: np.clip(t, -1, 1),
    "line": lambda t: t,
}


def _on_tensors(formula):
    return lambda X: torch.as_tensor(formula(X.numpy()))


def _laws(rng, dim):
    u = rng.uniform
    kinds = [
        lambda: stats.uniform(0, 1),
        lambda: stats.norm(u(3, 6), u(0.2, 0.6)),
        lambda: stats.uniform(u(0.5, 2), u(0.5, 3)),
        lambda: stats.lognorm(u(0.1, 0.6)),
        lambda: stats.gamma(u(3, 12)),
        lambda: stats.beta(u(1.5, 5), u(1.5, 5), loc=0.5),
    ]
    if rng.random() < 0.55:
        return [rng.choice(kinds)() for _ in range(dim)]
    return [rng.choice(kinds[:2])()] * dim


def composition(seed: int) -> tuple[Problem, float, float]:
    """Two ridge functions, added, multiplied or compared, in 1 to 8 inputs.

    Also its standard deviation, and the standard error of its reference. That is the mean of eight
    scrambles of 2^15 Sobol points.
    """
    rng = np.random.default_rng([seed, 6])
    dim = int(rng.choice([1, 1, 2, 2, 3, 3, 4, 5, 6, 8]))
    laws = _laws(rng, dim)
    mean, stddev = np.transpose([(law.mean(), law.std()) for law in laws])

    def ridge(name):
        slopes, offset = rng.normal(size=dim) * rng.exponential(size=dim), 0.6 * rng.normal()
        slopes *= rng.uniform(0.5, 1.4) / np.linalg.norm(slopes)
        return lambda X: PROFILES[name]((X - mean) / stddev @ slopes + offset)

    names, c = rng.choice(list(PROFILES), 2), rng.uniform(0.1, 1)
    (g, h), powers = map(ridge, names), rng.uniform(-1, 2, dim) * (rng.random(dim) < 0.7)
    powers = np.where(mean < 2 * stddev, abs(powers), powers)
    formula = rng.choice(
        [
            g,
            lambda X: g(X) + c * h(X),
            lambda X: (1 + c * g(X)) * h(X),
            lambda X: (abs(X / mean) ** powers).prod(-1) + 0.3 * c * g(X),
            lambda X: np.maximum(g(X), c * h(X)),
        ]
    )
    scrambles = (stats.qmc.Sobol(dim, seed=rng).random(2**15) for _ in range(8))
    U = np.concatenate([*scrambles]).clip(1e-12, 1 - 1e-12)
    values = formula(np.stack([law.ppf(u) for law, u in zip(laws, U.T)], -1))
    measure = pn.Product(*laws) if dim > 1 else pn.as_measure(laws[0])
    problem = Problem(" and ".join(names), _on_tensors(formula), measure, float(values.mean()))
    return problem, values.std(), stats.sem(values.reshape(8, -1).mean(1))


def point_poles(seed: int, power: float | None = None) -> list[Problem]:
    """Ten poles in the unit cube: at corners, along edges, on faces and inside.

    Each grows as (the mass nearer to it)^-power. By default that is 0.3 to 0.85; at 1 it diverges.
    """
    rng = np.random.default_rng([seed, 7])
    places = [("corner", 2), ("corner", 3), ("corner", 4), ("edge", 2), ("edge", 2)]
    places += [("face", 2), ("face", 3), ("inside", 1), ("inside", 2), ("inside", 3)]
    return [_point_pole(rng, *place, power or rng.uniform(0.3, 0.85)) for place in places]


def _point_pole(rng, place, dim, power):
    inner = {"face": dim - 1, "inside": dim}.get(place, 0)
    center = np.r_[rng.uniform(0.2, 0.8, inner), rng.integers(0, 2, dim - inner)]
    stretch, slopes = np.exp(rng.uniform(-0.6, 0.6, dim)), rng.uniform(-1, 1, dim)
    norm, wave = 2 if inner else rng.integers(1, 3), rng.uniform(-2, 2) * rng.integers(2)

    def pole(offsets):
        return np.linalg.norm(offsets * stretch, norm, -1) ** (-dim * power)

    def formula(X):
        offsets, along = X[:, :dim] - center, 0.5 + X[:, -1] if place == "edge" else 1
        return pole(offsets) * np.exp(offsets @ slopes) * along + wave * np.cos(np.pi * X[:, 0])

    integral = np.inf
    if power < 1:
        # Along each ray to a face, a Gauss-Jacobi rule has the pole as its weight.
        t, weights = special.roots_sh_jacobi(20, dim * (1 - power), dim * (1 - power))
        integral = sum(
            (volumes * pole(rays)) @ np.exp(np.outer(rays @ slopes, t)) @ weights
            for rays, volumes in _rays(center)
        )
    cube = pn.Uniform([0] * (dim + (place == "edge")), 1)
    return Problem(f"{place}, power {power:.2f}", _on_tensors(formula), cube, float(integral))


def _rays(center, order=24):
    """For each face of the unit cube, rays from ``center`` to a Gauss rule on it, with weights."""
    dim, (nodes, weights) = len(center), special.roots_sh_legendre(order)
    face = np.array([*itertools.product(nodes, repeat=dim - 1)])
    areas = reduce(np.kron, [weights] * (dim - 1), np.ones(1))
    for axis, side in itertools.product(range(dim), (0, 1)):
        if height := abs(side - center[axis]):
            yield np.insert(face, axis, side, axis=1) - center, height * areas
