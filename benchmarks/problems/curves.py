"""Models whose output is a curve in t, with their input laws."""

import math

import torch
from scipy import stats

import pn_torch as pn


def doses(X, t):
    """The concentration of a drug that is absorbed, and then cleared in two phases."""
    absorbed, fast, slow, share, volume = X.unsqueeze(-1).unbind(-2)
    t = 0.2 + 24 * t
    phases = share * (-fast * t).exp() + (1 - share) * (-slow * t).exp()
    return -(-absorbed * t).expm1() * phases / volume


def resonance(X, t):
    """The gain of a resonant circuit, in decibels."""
    ratio = (0.3 + 1.5 * t) / X[:, :1]
    return 20 * (X[:, 2:] / (1 - ratio**2).hypot(2 * X[:, 1:2] * ratio)).log10()


def plume(X, t):
    """A pollutant on the ground, on a grid of 10 distances."""
    x, y = 1 + 4 * (10 * t).floor() / 10, 4 * ((10 * t) % 1) - 2
    rate, wind, angle, spread = X.unsqueeze(-1).unbind(-2)
    width = spread * x**0.8
    return rate / (wind * width**2) * (-((y - angle * x) ** 2 + 0.25) / (2 * width**2)).exp()


def calls(X, t):
    """The payoffs of Asian options with strikes from 70 to 130."""
    steps = torch.arange(1, 9) / 8
    return (
        (100 * (0.3 * X.cumsum(-1) / 8**0.5 - 0.045 * steps).exp()).mean(-1, True) - 70 - 60 * t
    ).relu()


def front(X, t):
    """A travelling front of uncertain speed, width and height."""
    return X[:, :1] * ((X[:, 1:2] - t) / X[:, 2:]).tanh()


def beam(X, t):
    """The sag of a beam under loads at ten places, of which the last input scales all."""
    places, t = (torch.arange(9) + 0.5).double().unsqueeze(-1) / 9, 0.01 + 0.98 * t
    near, far = places.minimum(t), 1 - places.maximum(t)
    return X[:, :9] @ (near * far * (1 - near**2 - far**2)) / X[:, 9:]


def cooling(X, t):
    """The middle of a slab, by six terms of its Fourier series."""
    k = 2 * torch.arange(6).double()[:, None, None] + 1
    terms = (k * math.pi / 2).sin() / k * (-(k**2) * X[:, :1] * (0.05 + 3 * t)).exp()
    return X[:, 2:] + (X[:, 1:2] - X[:, 2:]) * 4 / math.pi * terms.sum(0)


def _logs(*medians, spread=0.25):
    return [stats.lognorm(spread, scale=median) for median in medians]


PROBLEMS = {
    doses: pn.Product(*_logs(1.2, 0.6, 0.08), stats.beta(6, 4), *_logs(30)),
    resonance: pn.Uniform([0.9, 0.08, 0.8], [1.1, 0.2, 1.2]),
    plume: pn.Product(*_logs(1, 3), stats.norm(0, 0.1), *_logs(0.5, spread=0.15)),
    calls: pn.Gaussian([0] * 8, 1),
    front: pn.Uniform([0.8, 0.3, 0.05], [1.2, 0.7, 0.1]),
    beam: pn.Product(*[stats.gamma(8)] * 9, *_logs(10, spread=0.15)),
    cooling: pn.Product(*_logs(1), stats.norm(90, 5), stats.norm(20, 3)),
}
