"""Problems of structural reliability from the literature: the probability that g(X) < 0.

Tune on ``development()`` and report on ``held_out()``. The comments name the papers to which each
is usually credited. The probabilities are computed here, by importance sampling of the formula
itself, and stored in ``reliability.json``: to do it again, run
``python -m benchmarks.problems.reliability``.
"""

import json
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from numpy import cos, exp, pi, sin, sqrt
from scipy import special, stats

import pn_torch as pn

from .simulators import gumbel, lognormal, normal, on_columns, uniform

REFERENCES = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class LimitState:
    """A formula with one NumPy array for each input, which is negative where the system fails."""

    name: str
    formula: object
    inputs: list

    def __call__(self, X):
        return on_columns(self.formula, X)

    @property
    def measure(self):
        return pn.Product(*self.inputs)

    @property
    def probability(self):
        return json.loads(REFERENCES.read_text())[self.name][0]


def standard(dim):
    return [normal()] * dim


def least(*branches):
    return reduce(np.minimum, branches)


def _four_branches(x, y, k=6.0, c=3.0):
    bend, along, across = c + 0.1 * (x - y) ** 2, (x + y) / sqrt(2), x - y
    return least(bend - along, bend + along, across + k / sqrt(2), k / sqrt(2) - across)


def _shaft(strength, diameter, force, span, torque):
    return strength - 32 / (pi * diameter**3) * sqrt(force**2 * span**2 / 16 + torque**2)


def _two_masses(mp, ms, kp, ks, zp, zs, capacity, intensity):
    wp, ws = sqrt(kp / mp), sqrt(ks / ms)
    wa, za, ratio = (wp + ws) / 2, (zp + zs) / 2, ms / mp
    tuning = za * zs / (zp * zs * (4 * za**2 + ((wp - ws) / wa) ** 2) + ratio * za**2)
    square = pi * intensity / (4 * zs * ws**3) * tuning * (zp * wp**3 + zs * ws**3) * wp
    return capacity - 3 * ks * sqrt(square / (4 * za * wa**4))


def development() -> list[LimitState]:
    """The problems to tune on."""
    shaft = [uniform(70, 80), normal(39, 0.1), gumbel(1500, 350), normal(400, 0.1)]
    masses = [(1.5, 0.1), (0.01, 0.1), (1, 0.2), (0.01, 0.2), (0.05, 0.4), (0.02, 0.5)]
    return [
        # Waarts (2000); Schueremans and Van Gemert (2005).
        LimitState("four branches", _four_branches, standard(2)),
        # Schöbi, Sudret and Marelli (2017).
        LimitState(
            "hat", lambda x, y: 20 - (x - y) ** 2 - 8 * (x + y - 4) ** 3, [normal(0.25)] * 2
        ),
        # Problem 14 of the black-box reliability challenge of TNO (Rozsas and Slobbe, 2019).
        LimitState("shaft", _shaft, [*shaft, normal(250000, 35000)]),
        # De Stefano and Der Kiureghian (1990).
        LimitState(
            "two masses",
            _two_masses,
            [lognormal(*pair) for pair in (*masses, (15, 0.1), (100, 0.1))],
        ),
        # Der Kiureghian and Dakessian (1998): two design points.
        LimitState("parabola", lambda x, y: 5 - y - 0.5 * (x - 0.1) ** 2, standard(2)),
        # Engelund and Rackwitz (1993).
        LimitState("plane", lambda *x: 4.75 * sqrt(10) - sum(x), standard(10)),
        # Grandhi and Wang (1999).
        LimitState("cubic", lambda x, y: x**3 + y**3 - 18, [normal(10, 5), normal(9.9, 5)]),
        # TNO's problem 35: a second mode that the first one hides.
        LimitState(
            "hidden mode",
            lambda x, y: least(2 - y + exp(-0.1 * x**2) + (0.2 * x) ** 4, 4.5 - x * y),
            standard(2),
        ),
    ]


def _oscillator(mass, c1, c2, limit, force, duration):
    w = sqrt(abs((c1 + c2) / mass))
    return 3 * limit - abs(2 * force / (mass * w**2) * sin(w * duration / 2))


def _roof_truss(load, length, steel, concrete, e_steel, e_concrete):
    return 0.03 - load * length**2 / 2 * (3.81 / (concrete * e_concrete) + 1.13 / (steel * e_steel))


def _tube(t, d, l1, l2, f1, f2, p, torque, strength):
    a1, a2, inner = np.radians(5), np.radians(10), d - 2 * t
    area, inertia = pi / 4 * (d**2 - inner**2), pi / 64 * (d**4 - inner**4)
    moment = f1 * l1 * cos(a1) + f2 * l2 * cos(a2)
    stress = (p + f1 * sin(a1) + f2 * sin(a2)) / area + moment * d / (2 * inertia)
    return strength - sqrt(stress**2 + 3 * (torque * d / (4 * inertia)) ** 2)


def _frame(m1, m2, m3, m4, horizontal, vertical):
    return m1 + 2 * m2 + 2 * m3 + m4 - 5 * horizontal - 5 * vertical


def held_out() -> list[LimitState]:
    """The problems to report on."""

    def normals(*pairs):
        return [normal(*pair) for pair in pairs]

    spring = normals((1, 0.05), (1, 0.1), (0.1, 0.01), (0.5, 0.05))
    roof = (2e4, 1400), (12, 0.12), (9.82e-4, 5.9852e-5), (0.04, 0.0048), (1e11, 6e9), (2e10, 1.2e9)
    tube = [*normals((5, 0.1), (42, 0.5)), uniform(119.75, 120.25), uniform(59.75, 60.25)]
    tube += [
        *normals((3000, 300), (3000, 300)),
        gumbel(12000, 1200),
        *normals((9e4, 9e3), (220, 22)),
    ]
    return [
        # Rajashekhar and Ellingwood (1993); with the smaller force, Echard et al. (2013).
        LimitState("oscillator, rare", _oscillator, [*spring, *normals((0.6, 0.1), (1, 0.2))]),
        LimitState(
            "cantilever",
            lambda load, depth: 18.46154 - 7.476923e10 * load / depth**3,
            normals((1e-3, 2e-4), (250, 37.5)),
        ),
        # Song, Lu and Qiao (2009).
        LimitState("roof truss", _roof_truss, normals(*roof)),
        # Du (2008).
        LimitState("tube", _tube, tube),
        # Der Kiureghian, Lin and Hwang (1987); TNO's problem 8.
        LimitState(
            "frame", _frame, [lognormal(120, 0.1)] * 4 + [lognormal(50, 0.2), lognormal(40, 0.2)]
        ),
        # Borri and Speranzini (1997); TNO's problem 22.
        LimitState(
            "convex", lambda x, y: 2.5 - (x + y) / sqrt(2) + 0.1 * (x - y) ** 2, standard(2)
        ),
        # Grooteman (2008); TNO's problem 24.
        LimitState(
            "quartic",
            lambda x, y: 2.5 - 0.2357 * (x - y) + 0.00463 * (x + y - 20) ** 4,
            [normal(10, 3)] * 2,
        ),
        # Grooteman (2008); TNO's problem 75.
        LimitState("saddle", lambda x, y: 3 - x * y, standard(2)),
        # Grooteman (2008); TNO's problem 33: a series system.
        LimitState(
            "two planes", lambda x, y, z: least(3 * sqrt(3) - x - y - z, 3 - z), standard(3)
        ),
        # Lelièvre et al. (2018): the four branches, further out.
        LimitState("four branches, rare", lambda x, y: _four_branches(x, y, 10, 5), standard(2)),
        # Rackwitz (2001), in 10 inputs.
        LimitState(
            "sum of log-normals", lambda *x: 10 + 0.6 * sqrt(10) - sum(x), [lognormal(1, 0.2)] * 10
        ),
    ]


def reference(problem, size=2**20):
    """The probability and its standard error, from normals around failures that a search found."""
    dim, random = len(problem.inputs), np.random.default_rng(0)

    def fails(Z):
        tails = [law.isf(special.ndtr(-abs(z))) for law, z in zip(problem.inputs, Z.T)]
        columns = [
            np.where(z > 0, tail, law.ppf(special.ndtr(-abs(z))))
            for law, z, tail in zip(problem.inputs, Z.T, tails)
        ]
        return problem.formula(*columns) < 0

    centers, width = np.zeros((1, dim)), 2.5
    for count in (2**17, 2**16, size):
        Z = centers[np.arange(count) % len(centers)] + width * random.standard_normal((count, dim))
        Z = Z[failed := fails(Z)]
        parts = torch.from_numpy(Z).split(2**8)
        squares = (torch.cdist(z, torch.from_numpy(centers)).square() for z in parts)
        density = torch.cat([(-s / (2 * width**2)).exp().mean(-1) for s in squares]).numpy()
        weights = np.zeros(count)
        weights[failed] = exp(-(Z**2).sum(-1) / 2) * width**dim / density
        centers = Z[random.choice(len(Z), 256, p=weights[failed] / weights.sum())]
        width = 1.0
    return [weights.mean(), stats.sem(weights)]


def main():
    references = {}
    for problem in development() + held_out():
        probability, error = references[problem.name] = reference(problem)
        print(f"{problem.name:22}{probability:11.4e} ± {error / probability:.2%}", flush=True)
    rows = (f"{json.dumps(name)}: {json.dumps(pair)}" for name, pair in references.items())
    REFERENCES.write_text("{\n  " + ",\n  ".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
