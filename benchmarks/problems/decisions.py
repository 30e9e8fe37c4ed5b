"""Decisions under uncertainty: f(x, w), or f(x + w), whose first output is to be large.

Any further output is a margin, which may be negative with a small probability at most. Each f takes
``... x d`` points. The true values are sums over many Sobol points.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from botorch import test_functions

import pn_torch as pn


class Problem(NamedTuple):
    """``tail`` is the mass of the lowest values whose mean counts; ``chance`` limits failures."""

    f: Callable
    bounds: list
    w: pn.Measure
    tail: float = 1.0
    perturb: bool = False
    chance: float | None = None

    @property
    def box(self):
        return pn.Uniform(*self.bounds)

    def values(self, x, size, seed=12345):
        """``n x size x m`` values at ``n`` decisions."""
        w = self.w.sample(size, seed=seed, method="sobol")
        x, w = x[:, None].expand(-1, size, -1), w.expand(len(x), -1, -1)
        return self.f(x + w if self.perturb else torch.cat([x, w], -1)).reshape(len(x), size, -1)

    def of(self, values):
        """The objective of ``... x N`` equally likely values."""
        return values.topk(round(self.tail * values.shape[-1]), largest=False).values.mean(-1)

    def value(self, x, size=2**16):
        return self.of(self.values(x, size)[..., 0])

    def failure(self, x, size=2**19):
        """``n x (m - 1)`` probabilities."""
        return (self.values(x, size)[..., 1:] < 0).double().mean(1)

    def optimum(self):
        """The best value, the value's standard deviation over the box, and that of its sum."""
        x = self.box.sample(1024, seed=0, method="sobol")
        values = self.value(x, 320)

        def margins(x, size=2**15):
            return self.values(x, size)[..., 1:].quantile(self.chance, 1)

        ranked = values
        if self.chance:
            ranked = values.where((margins(x, 1024) > 0).all(-1), -torch.inf)

        def at(function):
            return lambda u: function(self.box.unstandardize(torch.tensor(u)[None]))[0].numpy()

        ends = [
            scipy.optimize.minimize(
                at(lambda x: -self.value(x, 5120) / values.std()),
                self.box.standardize(start).numpy(),
                method="SLSQP",
                bounds=[(0, 1)] * len(start),
                constraints=[{"type": "ineq", "fun": at(margins)}] if self.chance else (),
                options={"eps": 1e-4, "maxiter": 30},
            ).x
            for start in x[ranked.topk(2 if self.chance else 6).indices]
        ]
        ends = self.box.unstandardize(torch.tensor(np.array(ends)))
        best, row = self.value(ends).max(0, keepdim=True)
        sums = torch.cat([self.of(self.values(ends[row], 2**16, i)[..., 0]) for i in range(8)])
        return best.item(), values.std().item(), sums.std().item()


def cube(dim):
    return [[0.0] * dim, [1.0] * dim]


def normal(dim, stddev=1.0):
    return pn.Gaussian([0.0] * dim, stddev**2 * torch.eye(dim, dtype=torch.float64))


def negated(function):
    """Minus a BoTorch test function, with its box as the unit cube. It goes on outside."""
    lower, upper = function.bounds
    return lambda U: -function._evaluate_true(lower + (upper - lower) * U)


def bump(X, center, width):
    return (-((X - X.new_tensor(center)) / width).square().sum(-1) / 2).exp()


def branin_williams(U):
    """Williams, Santner and Notz (2000)."""
    branin = negated(test_functions.Branin())
    return -branin(U[..., [0, 2]]) * branin(U[..., [3, 1]])


def ripples(X):
    """A slope with ripples whose phase is random."""
    x, w = X[..., :3], X[..., 3:]
    waves = (7 * x[..., 0] + 0.6 * w[..., 0]).sin() * (0.5 + x[..., 1])
    return waves - (x[..., 2] - 0.4 - 0.15 * w[..., 1]).abs() * 3 - 2 * (x[..., 1] - 0.3) ** 2


def chirp(X):
    """Ever narrower and higher peaks (Fröhlich et al., 2020), beside a slope."""
    return (5 * torch.pi * X[..., 0] ** 2).sin() + 0.5 * X[..., 0] - (X[..., 1] - X[..., 0]) ** 2


def tank(X):
    """The metal in a tank, its spare volume and its spare strength."""
    radius, wall, pressure, strength = X[..., 0], X[..., 1], X[..., 2], X[..., 3]
    stress = (1 + 0.15 * pressure) * radius / wall
    margin = 12 * (0.08 * strength).exp() - stress
    return torch.stack([radius**2 - 9 * radius * wall + 0.05 * pressure, margin], -1)


def island(X):
    """A slope, with a wavy coast."""
    coast = 0.3 - (X - 0.45).square().sum(-1) * 2 + 0.08 * (9 * X[..., 0]).sin()
    return torch.stack([X[..., 0] + 0.5 * X[..., 1] ** 2, coast], -1)


def newsvendor(U):
    """The profit from stocks x of two goods. Some unmet demand for one takes the other."""
    stock, demand = U[..., :2], U[..., 2:]
    spill = 0.6 * (demand[..., 0] - stock[..., 0]).relu()
    sold = torch.minimum(stock, demand + torch.stack([0 * spill, spill], -1))
    return sold @ U.new_tensor([9.0, 6.0]) - stock @ U.new_tensor([5.0, 2.0])


def absorber(U):
    """Minus the log amplitude of a mass with a tuned absorber, forced at an uncertain frequency."""
    tuning, damping, r = 0.6 + 0.8 * U[..., 0], 0.02 + 0.38 * U[..., 1], 0.7 + 0.6 * U[..., 2]
    link = torch.complex(tuning**2, 2 * damping * tuning * r)
    stiffness = torch.complex(1 - r**2, 0.1 * r) - 0.1 * r**2 * link / (link - r**2)
    return stiffness.abs().log()


def crops(X):
    """The profit from four crops with falling returns, whose prices share a random factor."""
    area, w = X[..., :4], X[..., 4:]
    spread = X.new_tensor([0.1, 0.25, 0.4, 0.6])
    prices = X.new_tensor([1.0, 1.3, 1.5, 1.7]) * (spread * (0.8 * w + 0.6 * w[..., :1])).exp()
    return (prices * (1 - (-2 * area).exp())).sum(-1) - 0.3 * area.sum(-1) ** 2


def two_peaks(X):
    """A narrow peak that is higher, and a broad one that is better."""
    rest = 0.6 * bump(X, [0.15, 0.85], 0.12)
    return 1.6 * bump(X, [0.8, 0.75], 0.05) + bump(X, [0.35, 0.3], 0.17) + rest


def cliff(X):
    """A ridge with a kink along its crest, which falls steeply on one side."""
    across = X[..., 1] - 0.3 - 0.4 * X[..., 0] ** 2
    return (3 * X[..., 0]).sin() - torch.maximum(6 * across, -across) - (X[..., 2] - 0.7).abs()


def cantilever(X):
    """The area of a beam, and its margins of stress and of deflection (Wu et al., 2001)."""
    w, t = X[..., 0], X[..., 1]
    scales, means = X.new_tensor([100, 100, 2000, 1.45e6]), X.new_tensor([500, 1000, 4e4, 2.9e7])
    side, down, strength, modulus = (means + scales * X[..., 2:]).unbind(-1)
    stress = 600 * (down / (w * t**2) + side / (w**2 * t))
    deflection = 4e6 / (modulus * w * t) * (down / t**2).hypot(side / w**2)
    return torch.stack([-w * t, strength - stress, 2.2535 - deflection], -1)


def three_limits(X):
    """A linear cost with three curved limits (Youn and Choi, 2004)."""
    a, b = X.unbind(-1)
    second = (a + b - 5) ** 2 / 30 + (a - b - 12) ** 2 / 120 - 1
    return torch.stack([-a - b, a**2 * b / 20 - 1, second, 80 / (a**2 + 8 * b + 5) - 1], -1)


def column(X):
    """The area of a short column, and its margin under bending and an axial force."""
    b, h = X[..., 0], X[..., 1]
    force, moment = 500 + 100 * X[..., 2], 2000 + 400 * X[..., 3]
    strength = 5 * (0.1 * X[..., 4]).exp()
    used = 4 * moment / (b * h**2 * strength) + (force / (b * h * strength)) ** 2
    return torch.stack([-b * h, 1 - used], -1)


def reactor(X):
    """The yield of the middle product of two reactions, and the margin of the peak temperature."""
    heat, time, feed, w = X[..., 0], 0.2 + 2 * X[..., 1], 0.5 + X[..., 2], X[..., 3:]
    first = (2 * heat - 0.5 + 0.15 * w[..., 0]).exp()
    second = (3 * heat - 2.5 + 0.2 * w[..., 1]).exp()
    share = -torch.expm1(-first * time) * (-second * time / 2).exp()
    return torch.stack([feed * share, 0.5 - heat - 0.3 * feed * first], -1)


def developed_on():
    """Those on which the defaults were chosen."""
    camel = negated(test_functions.SixHumpCamel())
    return {
        "Branin-Williams": Problem(branin_williams, cube(2), pn.Uniform([0, 0], [1, 1]), 0.25),
        "Ripples": Problem(ripples, cube(3), normal(2), 0.125),
        "Chirp": Problem(chirp, cube(2), normal(2, 0.05), perturb=True),
        "Camel": Problem(camel, [[0.2, 0.2], [0.8, 0.8]], normal(2, 0.04), 0.25, True),
        "Tank": Problem(tank, [[0.5, 0.05], [2.0, 0.4]], normal(2), chance=1e-3),
        "Island": Problem(island, cube(2), normal(2, 0.03), perturb=True, chance=1e-2),
    }


def held_out():
    """Those that were first run for the figures in the docs."""
    hartmann, tang = test_functions.Hartmann, negated(test_functions.StyblinskiTang(4))
    inner = [[0.1] * 4, [0.9] * 4]
    return {
        "Hartmann 6": Problem(
            negated(hartmann(6)), cube(4), pn.Uniform([0.1, 0.4], [0.6, 0.9]), 0.25
        ),
        "Newsvendor": Problem(newsvendor, cube(2), pn.Uniform([0.2, 0.1], [0.9, 0.6]), 0.25),
        "Absorber": Problem(absorber, cube(2), pn.Uniform(0, 1), 0.125),
        "Crops": Problem(crops, cube(4), normal(4), 0.125),
        "Two peaks": Problem(two_peaks, cube(2), normal(2, 0.07), perturb=True),
        "Hartmann 3": Problem(negated(hartmann(3)), cube(3), normal(3, 0.1), perturb=True),
        "Styblinski-Tang": Problem(tang, inner, normal(4, 0.05), perturb=True),
        "Cliff": Problem(cliff, cube(3), normal(3, 0.06), 0.25, True),
        "Cantilever": Problem(cantilever, [[1.5, 2.0], [4.0, 5.0]], normal(4), chance=1e-3),
        "Three limits": Problem(
            three_limits, [[1.5, 1.5], [7.0, 7.0]], normal(2, 0.3), perturb=True, chance=1e-3
        ),
        "Column": Problem(column, [[5.0, 15.0], [15.0, 25.0]], normal(3), chance=1e-3),
        "Reactor": Problem(reactor, cube(3), normal(2), 0.25, chance=0.05),
    }
