"""Problems in many inputs, and analytic ones, drawn from a seed. Each knows its own reference."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import special, stats

import pn_torch as pn

LINKS = {
    "tanh": lambda t: np.tanh(1.5 * t - 0.5),
    "sine": lambda t: np.sin(1.5 * t + 1),
    "softplus": lambda t: np.logaddexp(0, 3 * t - 2),
    "logistic": lambda t: special.expit(3 * t - 1.5),
    "exponential": lambda t: np.exp(0.8 * t),
    "bump": lambda t: np.exp(-((t - 0.6) ** 2)),
    "cubic": lambda t: t + 0.5 * t**2 + 0.15 * t**3,
    "hinge": lambda t: np.maximum(t - 0.3, 0),
}


@dataclass
class Wide:
    """``formula`` of ``n x dim`` arrays, under standard normals or uniforms on [-1, 1].

    Attributes:
        exact: The integral, if it is known. Otherwise it is a sum over Sobol points.
        doubt: The relative standard error of ``exact``.
        turn: Orthogonal rows, of which the first matter most. They make that sum more accurate.
    """

    name: str
    formula: object
    dim: int
    normal: bool = True
    exact: float | None = None
    turn: np.ndarray | None = None
    doubt: float = 0.0

    @cached_property
    def measure(self):
        return pn.Gaussian([0] * self.dim, 1) if self.normal else pn.Uniform([-1] * self.dim, 1)

    def __call__(self, X):
        return torch.as_tensor(self.formula(X.numpy()))

    def sobol(self, size, seed):
        """The values at scrambled Sobol points."""
        return self.formula(self._points(size, seed))

    def _points(self, size, seed):
        U = stats.qmc.Sobol(self.dim, seed=seed).random(size).clip(1e-12, 1 - 1e-12)
        return special.ndtri(U) if self.normal else 2 * U - 1

    @cached_property
    def reference(self):
        """The integral, its standard error, and the output's standard deviation."""
        if self.exact is not None:
            return self.exact, self.doubt * self.exact, self.sobol(4096, 0).std()
        turn = self.turn if self.normal and self.turn is not None else np.eye(self.dim)
        values = np.array([self.formula(self._points(2**16, seed) @ turn) for seed in range(4)])
        return values.mean(), values.mean(1).std(ddof=1) / 2, values.std()


def _completed(directions):
    return np.linalg.qr(np.atleast_2d(directions).T, "complete")[0].T


def _of_directions(rng, rank, link=None, normal=None):
    dim, names = int(rng.integers(10, 31)), rng.choice(list(LINKS), rank, replace=False)
    names[0], normal = link or names[0], rng.random() < 0.7 if normal is None else normal
    A = rng.normal(size=(rank, dim))
    A *= (1 if normal else 3**0.5) / np.linalg.norm(A, axis=1, keepdims=True)
    sizes, coupling = [1, *rng.uniform(0.3, 0.8, rank - 1)], rng.choice([0, 0.3])

    def formula(X):
        parts = [size * LINKS[name](X @ a) for size, name, a in zip(sizes, names, A)]
        return sum(parts) + coupling * parts[0] * sum(parts[1:])

    return Wide("+".join(names), formula, dim, normal, turn=_completed(A))


def directions(seed):
    """Sums and products of link functions of 1 to 3 directions, in 10 to 30 inputs."""
    rng = np.random.default_rng([seed, 0])
    return [_of_directions(rng, rank) for rank in (1, 2, 3) * 4]


def links(seed):
    """Each link function of one direction."""
    rng = np.random.default_rng([seed, 1])
    return [_of_directions(rng, 1, link, True) for link in LINKS]


def _network(rng, activation, loss):
    """A classifier's loss or probability near one input. Its last layer is fitted."""
    dim = int(rng.integers(6, 31))
    teacher = rng.normal(size=(dim, 3)) / dim**0.5
    first = 0.6 * rng.normal(size=(dim, 32)) / dim**0.5 + teacher @ rng.normal(size=(3, 32)) / 2
    second, bias = rng.normal(size=(32, 32)) / 32**0.5, rng.normal(size=32) / 2

    def features(X):
        return activation(activation(X @ first + bias) @ second)

    train, x = rng.normal(size=(2000, dim)), rng.normal(size=dim) / 2
    targets = 3 * np.tanh(train @ teacher) @ [1, 0.5, 0.3]
    last = np.linalg.lstsq(features(train), targets)[0]

    def formula(X):
        logits = features(x + 0.5 * X) @ last
        return np.logaddexp(0, -logits) if loss else special.expit(logits)

    return Wide("network's " + ("loss" if loss else "probability"), formula, dim)


def _epidemic(rng):
    """The final size, when the contact rate is uncertain in each of several periods."""
    periods, spread = int(rng.integers(5, 20)), rng.uniform(0.2, 0.4)

    def formula(X):
        well, ill, recovery = 1.0, 0.01, 0.2 * np.exp(0.15 * X[:, 0])
        for contact in (0.35 * np.exp(spread * X[:, 1:].T))[np.arange(40) * periods // 40]:
            new = -well * np.expm1(-contact * ill)
            well, ill = well - new, ill * np.exp(-recovery) + new
        return 1 - well

    return Wide("epidemic", formula, periods + 1)


def _oscillator(rng):
    """The last energy of a Duffing oscillator under a random force."""
    dim, cubic = int(rng.integers(6, 21)), rng.uniform(0.2, 1)
    modes = np.cos(np.outer(np.linspace(0, np.pi, 24), np.arange(dim))) / (1 + np.arange(dim) / 3)

    def formula(X):
        u, v = 1.0, 0.0
        for force in 0.3 * modes @ X.T:
            v = v + 0.25 * (force - u - cubic * u * u * u - 0.2 * v)
            u = u + 0.25 * v
        return u * u + v * v

    return Wide("oscillator", formula, dim, False)


def _field(rng, flux):
    """Diffusion on a line with a log-normal conductivity: the flux, or the middle's level."""
    dim, x = int(rng.integers(8, 31)), (np.arange(32) + 0.5) / 32
    k = np.arange(1, dim + 1)[:, None]
    modes = rng.uniform(0.6, 1.2) * np.cos(np.pi * k * x + k) * k ** -rng.uniform(0.8, 1.5)

    def formula(X):
        resistance = np.exp(-X @ modes)
        total = resistance.mean(1)
        constant = resistance @ x / 32 / total
        return 1 / total if flux else (resistance * (constant[:, None] - x))[:, :16].sum(1) / 32

    return Wide("field's " + ("flux" if flux else "level"), formula, dim)


def _option(rng, asian):
    dim, strike, sigma = int(rng.integers(8, 31)), rng.uniform(0.9, 1.15), rng.uniform(0.2, 0.4)
    if asian:
        root = np.tril(np.ones((dim, dim))) * sigma / dim**0.5
    else:
        root = sigma * np.linalg.cholesky(0.4 + 0.6 * np.eye(dim))

    def formula(X):
        return np.maximum(np.exp(X @ root.T - (root**2).sum(1) / 2).mean(1) - strike, 0)

    name = "Asian option" if asian else "basket option"
    return Wide(name, formula, dim, turn=np.linalg.svd(root)[2])


def models(seed):
    """Networks, ODEs, random fields and options in 6 to 30 inputs."""
    rng = np.random.default_rng([seed, 2])
    return [
        _network(rng, np.tanh, True),
        _network(rng, lambda t: np.maximum(t, 0), True),
        _network(rng, np.tanh, False),
        _epidemic(rng),
        _oscillator(rng),
        _field(rng, True),
        _field(rng, False),
        _option(rng, True),
        _option(rng, False),
    ]


def _by_gauss(name, formula, dim, normal, order=120):
    x, w = (special.roots_hermitenorm if normal else special.roots_legendre)(order)
    grid, weights = (np.stack(np.meshgrid(*[t] * dim), -1).reshape(-1, dim) for t in (x, w))
    return Wide(name, formula, dim, normal, np.average(formula(grid), weights=weights.prod(1)))


def _polynomial(rng, name, powers, normal):
    factors = rng.normal(size=len(powers))
    moments = special.factorial2(np.maximum(powers - 1, 1)) if normal else 1 / (powers + 1)
    exact = 3 + factors @ (moments * (powers % 2 == 0)).prod(1)

    def formula(X):
        return 3 + sum(c * (X[:, p > 0] ** p[p > 0]).prod(1) for c, p in zip(factors, powers))

    return Wide(name, formula, powers.shape[1], normal, exact)


def analytic(seed):
    """Analytic functions of 1 and 2 inputs, and sparse polynomials of 10."""
    rng = np.random.default_rng([seed, 3])
    a, b, c = rng.uniform(1, 2, 3)
    centers = rng.uniform(-0.6, 0.6, (3, 2))

    def hills(X):
        return sum(np.exp(-rate * ((X - m) ** 2).sum(1)) for rate, m in zip((a, 2 * b, 4), centers))

    def sparse(normal):
        powers = np.array([rng.multinomial(rng.integers(1, 6), [0.1] * 10) for _ in range(12)])
        return _polynomial(rng, "sparse polynomial", powers, normal)

    return [
        _by_gauss("damped wave", lambda X: np.exp(X[:, 0]) * np.cos(5 * a * X[:, 0]) + 1, 1, False),
        _by_gauss("Runge's", lambda X: 1 / (1 + 2 * b * (X[:, 0] - 0.2) ** 2), 1, False),
        _by_gauss("wave", lambda X: np.cos(a * X[:, 0] + b) + np.exp(X[:, 0] / 2), 1, True),
        _by_gauss("hills", hills, 2, False),
        _by_gauss("wave", lambda X: 1 + np.cos(X @ [a, b] / 1.5 + c) + X[:, 0] ** 2, 2, True),
        _by_gauss("ratio", lambda X: np.sin(c * X[:, 0] + 1) / (3 + X @ [0.7, a / 2]), 2, False),
        sparse(False),
        sparse(True),
    ]


def peaks(seed):
    """Peaks in 5 inputs, whose half-height radius is about 0.08 of the box."""
    rng = np.random.default_rng([seed, 4])
    profiles = {
        "Gaussian": lambda s: 2.0**-s,
        "Student's": lambda s: (1 + s * (2 ** (1 / 4) - 1)) ** -4,
        "Lorentzian": lambda s: 1 / (1 + s),
        "squared Lorentzian": lambda s: (1 + s * (2**0.5 - 1)) ** -2,
        "Gaussian on a slope": lambda s: 2.0**-s,
    }

    def one(name, profile):
        center, radii = rng.uniform(-0.5, 0.5, 5), 0.16 * rng.uniform(0.8, 1.25, 5)
        slope = 1e-4 * ("slope" in name)

        def formula(X):
            return profile((((X - center) / radii) ** 2).sum(1)) + slope * (2 + X[:, 0])

        # In these coordinates each scale of distance from the peak gets as many points.
        lower, upper = np.arcsinh((np.array([[-1], [1]]) - center) / radii)
        T = lower + (upper - lower) * stats.qmc.Sobol(5, seed=0).random(2**18)
        jacobians = (radii * np.cosh(T) * (upper - lower) / 2).prod(1)
        return Wide(
            name,
            formula,
            5,
            False,
            (formula(center + radii * np.sinh(T)) * jacobians).mean(),
            doubt=1e-4,
        )

    return [one(*entry) for entry in profiles.items()]


def race(seed):
    """One of each kind on which sparse grids and other classical rules are at their best."""
    rng = np.random.default_rng([seed, 5])
    a, smooth = rng.uniform(0.3, 0.9, 4), analytic(seed)
    quartic = rng.normal(size=(4, 10)) / 3

    def borehole(X):
        lower = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
        upper = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
        rw, r, tu, hu, tl, hl, length, kw = (lower + (upper - lower) * (X + 1) / 2).T
        log = np.log(r / rw)
        return (
            2
            * math.pi
            * tu
            * (hu - hl)
            / log
            / (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl)
        )

    def dense(X):
        return (
            sum((1 + X @ row) ** (j + 1) for j, row in enumerate(quartic)) + (X * X).sum(1) ** 2 / 9
        )

    k = np.arange(1, 21)
    modes = np.sin(np.pi * np.outer(k, (np.arange(16) + 0.5) / 16)) / k[:, None] ** 2 * 2 * a[0]
    # The field's mean is a sum of products of the means of exponentials.
    field = (np.sinh(modes) / modes).prod(0).mean()
    squares = (quartic**2).sum(1) / 3
    fourth = 3 * squares[3] ** 2 - 2 / 15 * (quartic[3] ** 4).sum()
    exact = 4 + squares[1:] @ [1, 3, 6] + fourth + (10 / 5 + 90 / 9) / 9
    return [
        smooth[0],
        smooth[3],
        smooth[4],
        _by_gauss(
            "analytic", lambda X: np.cos(X @ a) * np.exp(X[:, 0] * X[:, 1] / 2), 4, False, 16
        ),
        Wide("borehole", borehole, 8, False, pn.test_functions.borehole().integral),
        Wide("field", lambda X: np.exp(X @ modes).mean(1), 20, False, field),
        smooth[6],
        Wide("dense quartic", dense, 10, False, exact),
        _of_directions(rng, 1, "logistic", True),
        _option(rng, True),
        peaks(seed)[3],
    ]
