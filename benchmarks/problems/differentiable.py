"""Differentiable models in 6 to 30 inputs, written in torch."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch.nn.functional import softplus

import pn_torch as pn


class Model(NamedTuple):
    name: str
    f: object
    measure: pn.Measure


def _normal(dim):
    return pn.Gaussian(torch.zeros(dim, dtype=torch.float64), 1.0)


def _box(*bounds):
    return pn.Uniform(*zip(*bounds))


def _random(seed, *shape):
    return torch.as_tensor(np.random.default_rng(seed).normal(size=shape))


def _genz(family, dim):
    problem = pn.test_functions.genz(family, dim)
    return Model(f"Genz {family}", problem.function, problem.measure)


def _network(dim, width, activation, noise, seed):
    """The logistic loss of a network with two hidden layers, at an input with noise."""
    shapes = (dim, width), (width, width), (width,), (width,)
    A, B, c, x = (_random([seed, i], *shape) for i, shape in enumerate(shapes))

    def loss(X):
        hidden = activation(activation(noise * X @ A / dim**0.5 + x / 2) @ B / width**0.5)
        return softplus(3 * hidden @ c / width**0.5)

    return loss


def _diffusion(dim, cells, decay):
    """u(1/2) for -(a u')' = 1 on [0, 1], where log a is a sum of sines."""
    x = (torch.arange(cells, dtype=torch.float64) + 0.5) / cells
    j = torch.arange(1, dim + 1, dtype=torch.float64).unsqueeze(-1)
    modes = (math.pi * j * x).sin() * j**-decay / 2

    def middle(X):
        inverse = (-X @ modes).exp()
        flux = (x * inverse).sum(-1, keepdim=True) / inverse.sum(-1, keepdim=True) - x
        return (flux * inverse)[:, : cells // 2].sum(-1) / cells

    return middle


def _circuit(X):
    b1, b2, feedback, c1, c2, gain = X.unbind(-1)
    load = gain * (c2 + 9)
    driven = (12 * b2 / (b1 + b2) + 0.74) * load + 11.35 * feedback + 0.74 * feedback * load / c1
    return driven / (load + feedback)


def _beam(X):
    """The tip deflection of a cantilever with seven segments, each of its own width and height."""
    arms = torch.arange(7, 0, -1, dtype=X.dtype)
    return ((arms**3 - (arms - 1) ** 3) / (X[:, :7] * X[:, 7:] ** 3)).sum(-1) / 343


def _oscillator(X):
    """The position of a forced Duffing oscillator at time 3."""
    damping, spring, cubic, force, rate, x, v = (0.15 * X).exp().unbind(-1)
    for step in range(20):
        v = v + 0.15 * (
            force * (0.15 * step * rate).cos() - damping * v / 4 - spring * x - cubic * x**3 / 4
        )
        x = x + 0.15 * v
    return x


def _ridges(T):
    return T[:, 0].sin() * (1 + T[:, 1].tanh()) + softplus(T[:, 2] + T[:, 0])


def development():
    """The models on which the method was developed."""
    borehole, w, a = pn.test_functions.borehole(), _random(1, 20), _random(2, 3, 15)
    circuit = _box((50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300))
    return [
        Model("circuit", _circuit, circuit),
        Model("borehole", borehole.function, borehole.measure),
        _genz("gaussian", 10),
        Model("ReLU network", _network(10, 16, torch.relu, 0.7, 3), _normal(10)),
        Model("tanh network", _network(12, 16, torch.tanh, 0.5, 4), _normal(12)),
        Model(
            "sines and a ridge",
            lambda X: (X + a[0]).sin() @ a[1] / 4 + (X @ a[2] / 3).tanh(),
            _normal(15),
        ),
        Model("ridge", lambda X: softplus(3 * X @ w / w.norm() - 2), _normal(20)),
        Model("beam", _beam, _box(*[(0.8, 1.2)] * 14)),
        Model("oscillator", _oscillator, _normal(7)),
        Model("three ridges", lambda X: _ridges(X @ _random(9, 18, 3) / 4), _normal(18)),
        Model(
            "peak",
            lambda X: 1 / (1 + (X @ _random(10, 9, 9) / 9 - 0.1).square().sum(-1)),
            _normal(9),
        ),
        Model("wide network", _network(28, 32, softplus, 1.0, 11), _normal(28)),
        Model("diffusion", _diffusion(24, 32, 1.0), _normal(24)),
    ]


def _epidemic(X):
    """The share that has recovered after 30 days of an SEIR model, in steps of two days."""
    contact, onset, recovery, exposed, immune, decline = X.unbind(-1)
    s, e, i, r = 1 - exposed - immune, exposed, 0 * exposed, 0 * exposed
    for day in range(0, 30, 2):
        new = s * (1 - (-2 * contact * (-decline * day).exp() * i).exp())
        ill, well = e * (1 - (-2 * onset).exp()), i * (1 - (-2 * recovery).exp())
        s, e, i, r = s - new, e + new - ill, i + ill - well, r + well
    return r


def _piston(X):
    mass, area, volume, spring, pressure, ambient, filling = X.unbind(-1)
    force, gas = pressure * area + 19.62 * mass - spring * volume / area, pressure * volume
    gas = gas * ambient / filling
    swept = area / (2 * spring) * ((force**2 + 4 * spring * gas).sqrt() - force)
    return 2 * math.pi * (mass / (spring + area**2 * gas / swept**2)).sqrt()


def _arm(X):
    angles, lengths = X[:, :4].cumsum(-1), X[:, 4:]
    return (lengths * angles.cos()).sum(-1).hypot((lengths * angles.sin()).sum(-1))


def _wing(X):
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = X.unbind(-1)
    cosine = sweep.deg2rad().cos()
    shape = (aspect / cosine**2) ** 0.6 * taper**0.04 * (100 * thickness / cosine) ** -0.3
    sizes = area**0.758 * fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return 0.036 * shape * sizes + area * paint


def _truss(X):
    e1, e2, a1, a2 = X[:, :4].unbind(-1)
    chords, braces = X.new_tensor([[36, 100, 140, 140, 100, 36], [2, 6, 10, 10, 6, 2]])
    return X[:, 4:] @ chords / (e1 * a1) + 2**0.5 * X[:, 4:] @ braces / (e2 * a2)


def _asian(X):
    steps = X.shape[-1]
    paths = (0.03 / steps + 0.2 * X / steps**0.5).cumsum(-1).exp()
    return softplus(20 * (paths.mean(-1) - 1)) / 20


def held_out():
    """Those on which it is reported."""
    a, M, data = _random(5, 3, 15), _random(6, 15, 15) / 15, _random(7, 40, 18)
    epidemic = _box((0.4, 0.8), (0.2, 0.5), (0.1, 0.25), (0.002, 0.01), (0, 0.2), (0, 0.03))
    piston = _box(
        (30, 60), (0.005, 0.02), (0.002, 0.01), (1e3, 5e3), (9e4, 11e4), (290, 296), (340, 360)
    )
    wing = pn.Uniform(
        [150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025],
        [200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08],
    )
    members = (stats.lognorm(0.1, scale=size) for size in (2.1e11, 2.1e11, 2e-3, 1e-3))
    truss = pn.Product(*members, *[stats.gumbel_r(4.66e4, 5850)] * 6)
    return [
        Model("epidemic", _epidemic, epidemic),
        _genz("product peak", 6),
        Model("piston", _piston, piston),
        Model("robot arm", _arm, _box(*[(0, 1.5)] * 4, *[(0.5, 1)] * 4)),
        Model("wing weight", _wing, wing),
        Model("truss", _truss, truss),
        _genz("corner peak", 12),
        Model(
            "waves and a quadratic",
            lambda X: X @ a[0] + X.sin() @ a[1] + X.cos() @ a[2] + 3 * (X @ M * X).sum(-1),
            _normal(15),
        ),
        Model("smoothed Asian option", _asian, _normal(16)),
        Model("logistic loss", lambda X: softplus(1 + 0.15 * X @ data.mT).mean(-1), _normal(18)),
        Model("GELU network", _network(24, 24, torch.nn.functional.gelu, 0.6, 8), _normal(24)),
        Model("rough diffusion", _diffusion(30, 48, 0.6), _normal(30)),
    ]


def wide():
    """A network with 200 inputs."""
    return Model("tanh network", _network(200, 32, torch.tanh, 0.6, 2), _normal(200))
