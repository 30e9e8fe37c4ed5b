"""Conditional expectations, a contrast and a list of integrals, with exact values."""

from math import exp, pi

import scipy.stats
import torch

import pn_torch as pn

AT = torch.linspace(0.05, 0.95, 19, dtype=torch.float64)
UNIT, SQUARE, NORMAL = pn.Uniform(0, 1), pn.Uniform([0, 0], [1, 1]), pn.Gaussian(0, 1)
LOGNORMAL, EDGES = scipy.stats.lognorm(0.5), torch.linspace(0, 1, 5, dtype=torch.float64)

# The function, where its 60 random nodes come from, the target, its value, and the noise.
PROBLEMS = {
    "E sin(3x + w), normal w": (
        lambda x, w: (3 * x + w).sin(),
        pn.Product(UNIT, NORMAL),
        pn.Integral(NORMAL, dims=[1], at=AT),
        (3 * AT).sin() * exp(-0.5),
        0.0,
    ),
    "The same with noise of 0.1": (
        lambda x, w: (3 * x + w).sin(),
        pn.Product(UNIT, NORMAL),
        pn.Integral(NORMAL, dims=[1], at=AT),
        (3 * AT).sin() * exp(-0.5),
        0.1,
    ),
    "E abs(x - w), uniform w": (
        lambda x, w: (x - w).abs(),
        SQUARE,
        pn.Integral(UNIT, dims=[1], at=AT),
        AT**2 - AT + 0.5,
        0.0,
    ),
    "E w^(2x), log-normal w": (
        lambda x, w: w ** (2 * x),
        pn.Product(UNIT, LOGNORMAL),
        pn.Integral(LOGNORMAL, dims=[1], at=AT),
        (AT**2 / 2).exp(),
        0.0,
    ),
    "E exp(x v + w / 2), normal v and w": (
        lambda x, v, w: (x * v + w / 2).exp(),
        pn.Product(UNIT, NORMAL, NORMAL),
        pn.Integral(pn.Gaussian([0, 0], 1), dims=[1, 2], at=AT),
        (AT**2 / 2 + 1 / 8).exp(),
        0.0,
    ),
    "A contrast of two normals": (
        lambda x, y: x.cos() + x * y,
        pn.Gaussian([0, 0], 1.5),
        pn.Integral(pn.Gaussian([0.5, 0.5], 1)) - pn.Integral(pn.Gaussian([0, 0], 1)),
        (AT.new_tensor([0.5]).cos() - 1) * exp(-0.5) + 0.25,
        0.0,
    ),
    "Four strips of sqrt(x) sin(pi y)": (
        lambda x, y: x.sqrt() * (pi * y).sin(),
        SQUARE,
        [pn.Lebesgue([a, 0], [a + 0.25, 1]) for a in EDGES[:-1].tolist()],
        (EDGES**1.5).diff() * 4 / (3 * pi),
        0.0,
    ),
}
