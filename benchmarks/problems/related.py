"""Families of about 200 related integrals, with references from tensor Gauss rules.

The method was developed on ``DEVELOPMENT``. The docs report ``HELD_OUT``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import softplus

import pn_torch as pn

# The points along each input of a reference, by the number of inputs.
POINTS = {1: 4000, 2: 128, 3: 24, 4: 9, 5: 8}


class Problem(NamedTuple):
    f: Callable
    dim: int
    normal: bool
    at: torch.Tensor

    @property
    def measure(self):
        return (pn.Gaussian if self.normal else pn.Uniform)([0.0] * self.dim, 1.0)

    def truth(self):
        count = POINTS[self.dim]
        if self.dim == 1:  # the midpoint rule, which a kink does not trouble
            x = (np.arange(count) + 0.5) / count
            x = 18 * x - 9 if self.normal else x
            w = np.exp(-x * x / 2 * self.normal)
            if not self.normal:
                offsets, w = np.polynomial.legendre.leggauss(4)
                x, w = (x[:, None] + offsets / count / 2).ravel(), np.tile(w, count)
        elif self.normal:
            x, w = np.polynomial.hermite_e.hermegauss(count)
        else:
            x, w = np.polynomial.legendre.leggauss(count)
            x = (x + 1) / 2
        X, W = (grid(*[torch.tensor(v)] * self.dim) for v in (x, w / w.sum()))
        return torch.stack([W.prod(-1) @ self.f(X, t.expand(len(X), -1)) for t in self.at])


def line(first, last, count=200):
    return torch.linspace(first, last, count, dtype=torch.float64)


def grid(*axes):
    return torch.cartesian_prod(*axes).view(-1, len(axes))


def resonance(X, T):
    stiffness, damping, w = 0.8 + 0.4 * X[:, 0], 0.15 + 0.1 * X[:, 1], T[:, 0]
    return ((stiffness - w**2) ** 2 + (2 * damping * w) ** 2).rsqrt()


def transform(X, T):
    return (T[:, 0] * (X[:, 0] + 0.3 * X[:, 1] ** 2)).cos() * (-X[:, 1]).exp()


def plume(X, T):
    speed, width = 1 + 2 * X[:, 0], 0.3 * T[:, 0] ** 0.8
    return (-((T[:, 1] - 0.4 * (X[:, 1] - 0.5) * T[:, 0]) ** 2) / (2 * width**2)).exp() / (
        speed * width
    )


def calls(X, T):
    price = (0.3 * T[:, 1].sqrt() * X[:, 0] - 0.045 * T[:, 1]).exp()
    return (price - T[:, 0]).relu()


def survival(X, T):
    return (-T[:, 0] * (0.6 * X[:, 0] + 0.3 * X[:, 1]).exp()).exp()


def wave(X, T):
    return (T[:, 0] + X @ X.new_tensor([2.0, 1.2, 0.8, 0.5]) * (1 + 0.1 * T[:, 0])).sin()


DEVELOPMENT = {
    "resonance": Problem(resonance, 2, False, grid(line(0.3, 1.8))),
    "transform": Problem(transform, 2, False, grid(line(0, 12))),
    "plume": Problem(plume, 2, False, grid(line(1, 4, 15), line(-1, 1, 15))),
    "calls": Problem(calls, 1, True, grid(line(0.7, 1.4, 15), line(0.25, 2, 10))),
    "survival": Problem(survival, 2, True, grid(10 ** line(-2, 1))),
    "wave": Problem(wave, 4, False, grid(line(0, 5))),
}


def spring(X, T):
    w, decay = 2 + 0.6 * X[:, 0], 0.1 + 0.3 * X[:, 1]
    return (-decay * T[:, 0]).exp() * (w * T[:, 0]).cos()


def dose(X, T):
    absorbed, cleared = (0.4 + 0.25 * X[:, 0]).exp(), (-1.6 + 0.25 * X[:, 1]).exp()
    curve = (-cleared * T[:, 0]).exp() * -(-absorbed * T[:, 0]).expm1()
    return curve * (-0.2 * X[:, 2]).exp()


def potential(X, T):
    return (1 + X[:, 0] * X[:, 1]) * ((X - T).square().sum(-1) + 0.25).rsqrt()


def bessel(X, T):
    return (T[:, 0] * (math.pi * X[:, 0]).sin() - math.pi * X[:, 0]).cos()


def shortage(X, T):
    demand = 10 * (0.35 * X[:, 0]).exp()
    return 4 * (demand - T[:, 0]).relu() + (T[:, 0] - demand).relu()


def response(X, T):
    return torch.sigmoid((1.5 + 0.3 * X[:, 1]) * (T[:, 0] - 0.7 * X[:, 0]) + T[:, 1] * X[:, 2] / 2)


def heat(X, T):
    spread = 4 * (0.05 + 0.1 * X[:, 0]) * T[:, 1]
    return (-((T[:, 0] - 0.4 * X[:, 1]) ** 2) / spread).exp() / spread.sqrt()


def loss(X, T):
    return softplus(X @ X.new_tensor([0.8, 0.6, 0.4, 0.3, 0.2]) - T[:, 0]) + 0.1 * X[:, 0] * X[:, 1]


def fermi(X, T):
    energy = 6 * X[:, 0]
    return energy.sqrt() * torch.sigmoid((T[:, 0] - energy) / T[:, 1])


def gap(X, T):
    return ((X[:, 0] - T[:, 0]).square() + (X[:, 1] - T[:, 0] ** 2).square()).sqrt()


def epidemic(X, T):
    """The infected share at day t, by 40 steps of the midpoint method on the SIR equations."""
    contact, recovery, step = 0.35 + 0.2 * X[:, 0], 0.1 + 0.05 * X[:, 1], T[:, 0] / 40

    def slopes(s, i):
        return -contact * s * i, contact * s * i - recovery * i

    s, i = 0.99, 0.005 + 0.01 * X[:, 2]
    for _ in range(40):
        ds, di = slopes(s, i)
        ds, di = slopes(s + step * ds / 2, i + step * di / 2)
        s, i = s + step * ds, i + step * di
    return i


def pendulum(X, T):
    """The angle at time t, by 40 leapfrog steps."""
    angle, speed, step = 0.8 + 0.6 * X[:, 0], 0.0, T[:, 0] / 40
    for _ in range(40):
        angle = angle + step * speed / 2
        speed = speed - step * ((1 + 0.5 * X[:, 1]) * angle.sin() + 0.3 * X[:, 2] * speed)
        angle = angle + step * speed / 2
    return angle


def conduction(X, T):
    """The temperature at t of a heated rod whose log conductivity has four random modes."""
    points, weights = (X.new_tensor(v) / 2 for v in np.polynomial.legendre.leggauss(12))
    modes = X.new_tensor([1.0, 2.0, 3.0, 4.0])

    def moments(end):
        s = end.unsqueeze(-1) * (points + 0.5)
        field = sum(0.6 * x[:, None] * (math.pi * k * s).sin() / k for k, x in zip(modes, X.T))
        return [end * ((-field).exp() * s**power @ weights) for power in (0, 1)]

    (a, b), (c, d) = moments(T[:, 0]), moments(torch.ones_like(T[:, 0]))
    return a * d / c - b


HELD_OUT = {
    "epidemic": Problem(epidemic, 3, False, grid(line(1, 60))),
    "pendulum": Problem(pendulum, 3, False, grid(line(0.1, 10))),
    "heated rod": Problem(conduction, 4, True, grid(line(0.02, 0.98))),
    "damped spring": Problem(spring, 2, False, grid(line(0, 6))),
    "drug concentration": Problem(dose, 3, True, grid(line(0.1, 16))),
    "softened potential": Problem(potential, 2, False, grid(line(-0.5, 1.5, 14), line(0, 1, 14))),
    "Bessel function": Problem(bessel, 1, False, grid(line(0, 20))),
    "newsvendor's cost": Problem(shortage, 1, True, grid(line(4, 22))),
    "logistic response": Problem(response, 3, True, grid(line(-3, 3, 20), line(0, 1, 10))),
    "heat kernel": Problem(heat, 2, False, grid(line(-1, 1.5, 20), line(0.3, 2, 10))),
    "smooth excess loss": Problem(loss, 5, True, grid(line(-2, 3))),
    "Fermi integral": Problem(fermi, 1, False, grid(line(0, 5, 20), line(0.2, 1, 10))),
    "mean distance": Problem(gap, 2, False, grid(line(0, 1))),
}
