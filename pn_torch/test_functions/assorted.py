"""Integrands unlike Genz's: singularities, oblique kinks and jumps, and other measures."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy import stats
from scipy.special import fresnel, ndtr, sici

from pn_torch.measures import Gaussian, Mixture, Product, Uniform, UniformSphere
from pn_torch.test_functions.classic import keister
from pn_torch.test_functions.problem import Problem

pi = math.pi


def _cube(dim: int) -> Uniform:
    return Uniform([0] * dim, 1)


def _normal(dim: int) -> Gaussian:
    return Gaussian([0] * dim, 1)


def development_suite(seed: int = 0) -> list[Problem]:
    """The 14 integrands, beside Genz's, on which the defaults were chosen."""
    c = float(np.random.default_rng(seed).uniform(0.2, 0.8))  # moves kinks and jumps
    rows = [
        ("square root", lambda X: X[:, 0].sqrt(), _cube(1), 2 / 3),
        ("logarithm", lambda X: -X[:, 0].log(), _cube(1), 1.0),
        (
            "fast wave",
            lambda X: 2 + (90 * X[:, 0] + c).sin(),
            _cube(1),
            2 + (math.cos(c) - math.cos(90 + c)) / 90,
        ),
        (
            "oblique kink",
            lambda X: (X[:, 0] - X[:, 1] - c / 2).abs(),
            _cube(2),
            1 / 3 + c**2 / 4 - c**3 / 24,
        ),
        (
            "disc",
            lambda X: ((X - 0.4 - c / 4).norm(dim=-1) < 0.35).double(),
            _cube(2),
            pi * 0.35**2,
        ),
        ("maximum", lambda X: X.amax(-1), _cube(3), 3 / 4),
        (
            "simplex",
            lambda X: (X.sum(-1) < 1 + c).double(),
            _cube(3),
            ((1 + c) ** 3 - 3 * c**3) / 6,
        ),
        ("Sobol g", lambda X: (((4 * X - 2).abs() + 1) / 2).prod(-1), _cube(4), 1.0),
        ("inert inputs", lambda X: (2 * X[:, 2]).exp() * X[:, 5], _cube(8), math.expm1(2) / 4),
        (
            "Ishigami",
            lambda X: X[:, 0].sin() * (1 + 0.1 * X[:, 2] ** 4) + 7 * X[:, 1].sin() ** 2,
            Uniform([-pi] * 3, pi),
            3.5,
        ),
        (
            "call option",
            lambda X: ((X[:, 0] / 2).exp() - math.exp(c / 2)).relu(),
            _normal(1),
            math.exp(1 / 8) * ndtr(0.5 - c) - math.exp(c / 2) * ndtr(-c),
        ),
        (
            "lognormal ratio",
            lambda X: X[:, 0] ** 2 / X[:, 1],
            Product(stats.lognorm(0.5), stats.lognorm(c)),
            math.exp(0.5 + c**2 / 2),
        ),
        (
            "cosine lobe",
            lambda X: (X[:, 0] * math.cos(c) + X[:, 2] * math.sin(c)).relu(),
            UniformSphere(3),
            1 / 4,
        ),
    ]
    return [*(Problem(*row) for row in rows), keister(3)]


def held_out_suite(seed: int = 0) -> list[Problem]:
    """23 integrands that played no part in choosing the defaults."""
    c = float(np.random.default_rng(seed).uniform(0.2, 0.8))
    a = 7.5 + 10 * c
    correlated = Gaussian([0.2, 0, -0.1, 0.3], 0.6 * np.eye(4) + 0.4)
    clusters = Mixture(
        [0.3, 0.7], [Gaussian([-1, 0], [0.2, 0.5]), Gaussian([1, 1], [[0.5, 0.3], [0.3, 0.4]])]
    )
    beam = Product(stats.lognorm(0.3), stats.beta(2, 5, loc=1), stats.gamma(12))
    rows = [
        ("pole", lambda X: X[:, 0] ** (-1 / 3), _cube(1), 3 / 2),
        ("quarter circle", lambda X: (1 - X[:, 0] ** 2).sqrt(), _cube(1), pi / 4),
        (
            "spike",
            lambda X: 1 + (40 * (X[:, 0] - c)).cosh() ** -2,
            _cube(1),
            1 + (math.tanh(40 * c) + math.tanh(40 * (1 - c))) / 40,
        ),
        ("staircase", lambda X: (5 * X[:, 0] + c).floor(), _cube(1), 2 + c),
        (
            "chirp",
            lambda X: 2 + (pi / 2 * (a / 2 * X[:, 0]) ** 2).sin(),
            _cube(1),
            2 + 2 * fresnel(a / 2)[0] / a,
        ),
        ("corner root", lambda X: X.sum(-1).sqrt(), _cube(2), 4 / 15 * (2**2.5 - 2)),
        ("cone", lambda X: (X - 0.5).norm(dim=-1), _cube(2), (math.sqrt(2) + math.asinh(1)) / 6),
        (
            "curved jump",
            lambda X: 1 + (X[:, 1] < c * X[:, 0] ** 2 + 0.1).double(),
            _cube(2),
            1.1 + c / 3,
        ),
        ("entropy", lambda X: -torch.xlogy(X, X).prod(-1), _cube(3), 1 / 64),
        ("hinge", lambda X: (X.sum(-1) - 2).relu(), _cube(4), 7 / 30),
        (
            "Rosenbrock",
            lambda X: (100 * (X[:, 1:] - X[:, :-1] ** 2) ** 2 + (1 - X[:, :-1]) ** 2).sum(-1),
            Uniform([-2] * 4, 2),
            1367.0,
        ),
        ("minimum", lambda X: X.amin(-1), _cube(5), 1 / 6),
        ("geometric mean", lambda X: (X ** (1 / 6)).prod(-1), _cube(6), (6 / 7) ** 6),
        (
            "Friedman",
            lambda X: (
                10 * (pi * X[:, 0] * X[:, 1]).sin()
                + 20 * (X[:, 2] - 0.5) ** 2
                + 10 * X[:, 3]
                + 5 * X[:, 4]
            ),
            _cube(10),
            10 * (np.euler_gamma + math.log(pi) - sici(pi)[1]) / pi + 55 / 6,
        ),
        ("larger of two", lambda X: X.amax(-1), _normal(2), 1 / math.sqrt(pi)),
        ("speed", lambda X: X.norm(dim=-1), _normal(3), math.sqrt(8 / pi)),
        (
            "probit",
            lambda X: torch.special.ndtr(c * X.sum(-1)),
            correlated,
            ndtr(0.4 * c / math.sqrt(1 + 8.8 * c**2)),
        ),
        (
            "tail probability",
            lambda X: (X[:, 0] + X[:, 1] > 2 * c).double(),
            _normal(2),
            ndtr(-math.sqrt(2) * c),
        ),
        (
            "cantilever",
            lambda X: X[:, 0] * X[:, 1] ** 3 / X[:, 2],
            beam,
            math.exp(0.045) * stats.beta(2, 5, loc=1).moment(3) / 11,
        ),
        (
            "clusters",
            lambda X: 2 + X.sum(-1).cos(),
            clusters,
            2 + 0.3 * math.cos(1) * math.exp(-0.35) + 0.7 * math.cos(2) * math.exp(-0.75),
        ),
        (
            "counts",
            lambda X: X[:, 1] ** X[:, 0],
            Product(stats.poisson(3), _cube(1)),
            -math.expm1(-3) / 3,
        ),
        (
            "highlight",
            lambda X: (a / 2 * X[:, 1]).exp(),
            UniformSphere(3),
            math.sinh(a / 2) / (a / 2),
        ),
        ("polar cap", lambda X: (X[:, 0] > c).double(), UniformSphere(3), (1 - c) / 2),
    ]
    return [Problem(*row) for row in rows]
