"""Integrands that smooth models get wrong: poles, heavy tails, jumps, kinks, peaks and fronts.

``gonnet()`` and the sets with ``held_out=True`` are for reporting; they are the last part of this
file. Tune on the rest, and report on other seeds than those that you tuned on.

A reference is exact, or comes from a rule that is told where the trouble lies.
"""

import itertools
from functools import partial, reduce

import numpy as np
from numpy import cos, cosh, exp, log, pi, sin, sqrt, tanh
from scipy import special, stats

import pn_torch as pn
from pn_torch.test_functions import Problem

from .simulators import on_columns


def _problem(name, formula, measure, integral):
    return Problem(name, partial(on_columns, formula), measure, float(integral))


def _sech(x):
    return 2 * exp(-abs(x)) / (1 + exp(-2 * abs(x)))


def _gauss(edges, order):
    """Gauss-Legendre nodes and weights on the panels between the sorted ``... x k`` edges."""
    nodes, weights = special.roots_sh_legendre(order)
    widths, shape = np.diff(edges)[..., None], (*edges.shape[:-1], -1)
    return (edges[..., :-1, None] + widths * nodes).reshape(shape), (widths * weights).reshape(
        shape
    )


def _product_sum(formula, rules):
    """The sum over a product of rules, each a tuple of argument arrays followed by weights."""
    indices = np.ix_(*(np.arange(len(rule[-1])) for rule in rules))
    arguments = [column[index] for rule, index in zip(rules, indices) for column in rule[:-1]]
    return (reduce(np.multiply.outer, [rule[-1] for rule in rules]) * formula(*arguments)).sum()


# One dimension.


def gonnet_like(seed: int = 0) -> list[Problem]:
    """20 integrals of the kinds of :func:`gonnet`, with random parameters, for development."""
    u = np.random.default_rng([seed, 1]).uniform
    (a, b, c), rate, power, wave = np.sort(u(0.1, 0.9, 3)), u(1, 3), u(0.3, 0.7), u(20, 40)
    narrow, fast, steps = u(100, 250), u(150, 300), u(8, 16)
    stairs = sqrt(np.arange(1, steps) / steps)
    # A name, a formula on the unit interval, and the places where it is not smooth.
    rows = [
        ("exponential wave", lambda x: exp(-rate * x) * cos(x + a), []),
        ("rational", lambda x: 1 / (1 + rate * x + x**3), []),
        ("softplus", lambda x: log(1 + exp(rate * (x - b))), []),
        ("arctangent", lambda x: np.arctan(2 * rate * x + a), []),
        ("near poles", lambda x: 1 / (b + 4 * (x - a) ** 2), []),
        ("hyperbolic", lambda x: cosh(2 * rate * (x - b)) - x, []),
        ("root", lambda x: x**power * (1 + a * x), []),
        ("mild root", lambda x: (1 - x) ** (1 + power), []),
        ("pole", lambda x: cos(b * x) * x**-power, []),
        ("logarithm", lambda x: (1 + c * x) * log(x), []),
        ("step", lambda x: np.where(x < b, a, 1 + c), [b]),
        ("staircase", lambda x: np.floor(steps * x**2), stairs),
        ("kink and jump", lambda x: abs(x - a) + (x > c) * b, [a, c]),
        ("periodic", lambda x: exp(sin(wave * x)), []),
        ("modulated wave", lambda x: 0.1 + x * cos(2 * wave * x) * sin(3 * x), []),
        ("fast wave", lambda x: sin(fast * x) ** 2 / (1 + fast * x), []),
        ("boundary layer", lambda x: exp(-narrow * (1 - x)), []),
        ("half peak", lambda x: exp(-((narrow * x / 2) ** 2)), []),
        ("Lorentzian", lambda x: 1 / (1 + (narrow * (x - c)) ** 2), []),
        ("two spikes", lambda x: _sech(wave * (x - a)) + _sech(3 * narrow * (x - c)), []),
    ]
    even, graded = np.linspace(0, 1, 513), 0.5 ** np.arange(10, 200)
    problems = []
    for name, formula, breaks in rows:
        nodes, weights = _gauss(np.unique(np.r_[even, graded, 1 - graded[:20], breaks]), 16)
        problems.append(_problem(name, formula, pn.Lebesgue(0, 1), weights @ formula(nodes)))
    return problems


# Poles at the ends.


def poles(seed: int = 0, held_out: bool = False) -> list[Problem]:
    """Eleven integrals on ``pn.Lebesgue`` with poles on the boundary, three of them in 2-D.

    An exponent reaches 0.9 at an end that is zero and 0.7 at others, where float64 cannot come
    close enough to a stronger pole: at 0.9, 3% of the integral lies within rounding of the end.
    """
    rng = np.random.default_rng([seed, 2, held_out])
    return [_pole(*row) for row in (_held_out_poles if held_out else _development_poles)(rng)]


def _pole(name, formula, *bounds):
    """``formula`` takes each input's distances to its two ends, as shares of the interval."""

    def of_inputs(*x):
        shares = (((v - a) / (b - a), (b - v) / (b - a)) for v, (a, b) in zip(x, bounds))
        with np.errstate(divide="ignore"):
            return formula(*itertools.chain(*shares))

    # The tanh-sinh rule gives both distances without cancellation.
    t, step = np.linspace(-5.3, 5.3, 501, retstep=True)
    left, right = special.expit(pi * np.sinh(t)), special.expit(-pi * np.sinh(t))
    rule = left, right, step * pi * cosh(t) * left * right
    box = pn.Lebesgue(*np.transpose(bounds))
    return _problem(name, of_inputs, box, box.mass * _product_sum(formula, [rule] * len(bounds)))


def _development_poles(rng):
    u = rng.uniform
    strong, (p, q), (a, b), k = u(0.75, 0.9), u(0.3, 0.7, 2), u(0.5, 2, 2), u(3, 7)
    zero, unit, shifted = (0, u(0.5, 5)), (0, 1), (u(-3, -1), u(1, 4))
    return [
        ("strong pole", lambda s, t: s**-strong * exp(-a * s), zero),
        ("pole plus wave", lambda s, t: s**-p + 3 * sin(k * s), unit),
        ("right pole", lambda s, t: t**-q / (1 + b * s), shifted),
        ("two poles", lambda s, t: s**-q * t**-p * (1 + a * s), unit),
        ("pole of changing sign", lambda s, t: s**-p * cos(k * s), zero),
        ("log pole", lambda s, t: log(s) * exp(b * s), zero),
        ("log times pole", lambda s, t: log(s) * s**-q, unit),
        ("opposite poles", lambda s, t: s**-p + a * log(t) / 2, shifted),
        ("edge pole 2-D", lambda s, t, v, w: s**-p * exp(a * s * v), zero, shifted),
        ("two edges 2-D", lambda s, t, v, w: (s * w) ** -q * (2 + cos(k * v * s)), unit, unit),
        ("log edge 2-D", lambda s, t, v, w: log(t) * (1 + b * v**2) - s * v, shifted, zero),
    ]


# Heavy tails.


def tails(seed: int = 0, held_out: bool = False) -> list[Problem]:
    """Eleven finite means of growing functions under heavy tails, three of them in 2-D or 3-D."""
    rng = np.random.default_rng([seed, 3, held_out])
    return [
        _problem(name, formula, _independent(laws), _product_sum(formula, [*map(_tail_rule, laws)]))
        for name, formula, *laws in (_held_out_tails if held_out else _development_tails)(rng)
    ]


def _independent(laws):
    return pn.Product(*laws) if len(laws) > 1 else pn.measures.as_measure(laws[0])


def _tail_rule(law):
    """The exp-sinh rule times the density, from the lower end or else both ways from zero."""
    t, step = np.linspace(-4.5, 4.5, 181, retstep=True)
    x = exp(pi / 2 * np.sinh(t))
    weights, lower = step * pi / 2 * cosh(t) * x, law.support()[0]
    x, weights = (lower + x, weights) if lower > -np.inf else (np.r_[-x, x], np.tile(weights, 2))
    weights = weights * exp(law.logpdf(x))
    return x[weights > 1e-150], weights[weights > 1e-150]


def _development_tails(rng):
    u = rng.uniform
    a, b = u(0.5, 1.5, 2)
    return [
        ("t variance", lambda x: x**2, stats.t(u(3, 4))),
        ("t shifted square", lambda x: (x - a) ** 2 + sin(x) / (1 + x**2) ** 2, stats.t(u(3, 5))),
        ("Pareto mean", lambda x: x, stats.pareto(u(1.5, 2.5))),
        ("log-normal cube", lambda x: x**3, stats.lognorm(u(0.6, 1))),
        ("Burr square", lambda x: x**2 / (1 + a / (1 + x)), stats.burr12(u(2, 3), u(1.5, 2))),
        ("Johnson fourth", lambda x: x**4, stats.johnsonsu(u(-1, 1), u(1.2, 2))),
        ("Weibull square", lambda x: x**2 - b * x, stats.weibull_min(u(0.4, 0.7))),
        ("log-logistic entropy", lambda x: x * log(x), stats.fisk(u(1.8, 3))),
        ("product 2-D", lambda x, y: x**2 * y, stats.t(u(3.5, 5)), stats.lognorm(u(0.5, 1))),
        ("norm 2-D", np.hypot, stats.pareto(u(1.6, 2.5)), stats.fisk(u(2, 3))),
        (
            "sum squared 3-D",
            lambda x, y, z: (x + a * y + b * z) ** 2,
            *(stats.lognorm(u(0.6, 1)), stats.weibull_min(u(0.6, 0.9)), stats.pareto(u(3.2, 4))),
        ),
    ]


def rises(seed: int = 0) -> list[Problem]:
    """Eight smooth functions of 1 to 5 normal inputs, plus a power that begins far out in one tail.

    It begins at 2.4 to 3.6 standard deviations, and is 0.2% to 5% of the integral.
    """
    rng = np.random.default_rng([seed, 5])
    return [_rise(rng, dim, kind % 3) for kind, dim in enumerate((1, 2, 3, 3, 2, 4, 3, 5))]


def _rise(rng, dim, kind):
    start, power, share = rng.uniform(2.4, 3.6), rng.integers(1, 4), 10 ** rng.uniform(-2.7, -1.3)
    slopes, i, side = 0.12 * rng.normal(size=dim), rng.integers(dim), rng.choice([-1, 1])
    slopes[i] = side * rng.uniform(0.1, 0.4)
    name, smooth, mean = [
        ("exponential", exp, exp(slopes @ slopes / 2)),
        ("sine", lambda t: 1 + sin(2 * t), 1.0),
        ("square", lambda t: (1 + t) ** 2, 1 + slopes @ slopes),
    ][kind]
    height = share / stats.norm.expect(lambda z: (z - start) ** power, lb=start)

    def formula(*x):
        return smooth(slopes @ np.array(x)) + height * np.maximum(side * x[i] - start, 0) ** power

    return _problem(f"{name} with a rise", formula, pn.Gaussian([0] * dim, 1), mean + share)


def divergent(seed: int = 0) -> list[Problem]:
    """Ten integrals that do not exist: ``integral`` is infinite, or NaN if both signs diverge."""
    u = np.random.default_rng([seed, 4]).uniform
    p, q, k = u(1.05, 1.5), u(2.1, 2.6), u(0.5, 2)
    line, square = pn.Lebesgue(0, u(0.5, 3)), pn.Lebesgue([0, 0], [1, 1])
    law = pn.measures.as_measure
    rows = [
        ("reciprocal", lambda x: 1 / x + cos(k * x), line, np.inf),
        ("power pole", lambda x: exp(-k * x) * x**-p, line, np.inf),
        ("right pole", lambda x: -((1 - x) ** -p), pn.Lebesgue(-k, 1), -np.inf),
        ("edge pole 2-D", lambda x, y: (1 + k * y) * x**-p, square, np.inf),
        ("corner pole 2-D", lambda x, y: np.hypot(x, y) ** -q, square, np.inf),
        ("Cauchy mean", lambda x: x, law(stats.cauchy(k)), np.nan),
        ("Pareto mean", lambda x: x, law(stats.pareto(u(0.7, 1))), np.inf),
        ("t variance", lambda x: x**2, law(stats.t(u(1.3, 2))), np.inf),
        ("normal growth", lambda x: exp(p * x**2 / 2), pn.Gaussian(0, 1), np.inf),
        ("tail 2-D", lambda x, y: x**2 * (k + y), pn.Product(stats.fisk(p), line), np.inf),
    ]
    return [_problem(*row) for row in rows]


# Local features.


def local_features(seed: int = 0, dim: int = 2) -> list[Problem]:
    """Nine kinds of local feature at random places and angles in the unit square or cube."""
    if dim not in (2, 3):
        raise ValueError(f"dim must be 2 or 3, but is {dim}.")
    rng = np.random.default_rng([seed, 5, dim])
    u, axes = rng.uniform, partial(stats.ortho_group.rvs, dim, random_state=rng)

    def smooth():
        frequencies, phase = u(-3, 3, dim), u(0, 2 * pi)
        return lambda X: cos(X @ frequencies + phase)

    def planar(profile, normal):
        """``profile`` of the signed distance to a plane, and of two smooth functions."""
        offset, g, h = normal @ u(0.3, 0.7, dim), smooth(), smooth()
        return lambda X: profile(X @ normal - offset, g(X), h(X)), _plane_rule(normal, offset)

    def radial(profile, center, radius, stretch=1.0):
        """``profile`` of the stretched distance from a point, and of a smooth function."""
        frame, g = axes() * stretch ** u(-1, 1, dim), smooth()

        def formula(X):
            return profile(np.linalg.norm((X - center) @ frame, axis=-1), g(X))

        return formula, _star_rule(center, radius)

    def jump(s, g, h):
        return np.where(s > 0, 1.5 + g / 2, h / 2)

    ball, front, power = u(0.2, 0.35), u(0.02, 0.05), u(0.25, 0.5) * dim
    # In 3-D a peak is wider, so that it fills about as much of the cube.
    gauss, lorentz = u(0.04, 0.07, 2) * (1 if dim == 2 else 2)
    middle, corner = u(0.2, 0.8, (3, dim)), rng.integers(0, 2, dim)
    kinds = {
        "planar jump": planar(jump, axes()[0]),
        "axis jump": planar(jump, np.eye(dim)[rng.integers(dim)]),
        "ball": radial(lambda r, g: (r < ball) + (1 + g) / 5, u(ball, 1 - ball, dim), ball),
        "planar kink": planar(lambda s, g, h: abs(s) * (3 + g) + h / 5, axes()[0]),
        "cone": radial(lambda r, g: 3 * r + g / 5, middle[0], 0.2, 1.4),
        "Gaussian peak": radial(
            lambda r, g: 5 * exp(-((r / gauss) ** 2) / 2) + 1 + g / 5, middle[1], 0.2, 1.4
        ),
        "Lorentzian peak": radial(lambda r, g: 1 / (1 + (r / lorentz) ** 2), middle[2], 0.2, 1.4),
        "front": planar(lambda s, g, h: 1.5 + tanh(s / front) + h / 5, axes()[0]),
        "corner pole": radial(lambda r, g: r**-power * (1 + g / 5), corner, 0.5),
    }

    def problem(name, formula, rule):
        nodes, weights = rule()
        cube = pn.Uniform([0] * dim, [1] * dim)
        return _problem(name, lambda *x: formula(np.stack(x, -1)), cube, weights @ formula(nodes))

    return [problem(name, *parts) for name, parts in kinds.items()]


def _plane_rule(normal, offset, order=32):
    """Makes nested Gauss rules, each split where the plane meets a corner of the later inputs."""

    def rule():
        X, weights = np.zeros((1, 0)), np.ones(1)
        for i, slope in enumerate(normal):
            corners = [*map(sum, itertools.product(*((0, n) for n in normal[i + 1 :])))]
            cuts = (offset - (X @ normal[:i])[:, None] - corners) / (slope or np.inf)
            edges = np.pad(np.sort(cuts.clip(0, 1)), [(0, 0), (1, 1)], constant_values=(0, 1))
            nodes, shares = _gauss(edges, order)
            rows, columns = shares.nonzero()
            X, weights = np.c_[X[rows], nodes[rows, columns]], weights[rows] * shares[rows, columns]
        return X, weights

    return rule


def _star_rule(center, radius, order=36):
    """Makes a rule along rays from ``center`` to each face, which are split at ``radius``."""

    def rule():
        dim, parts = len(center), []
        nodes, weights = special.roots_sh_legendre(order)
        face = np.array([*itertools.product(nodes, repeat=dim - 1)])
        areas = reduce(np.kron, [weights] * (dim - 1))[:, None]
        for axis, side in itertools.product(range(dim), (0, 1)):
            rays = np.insert(face, axis, side, axis=1) - center
            split = np.minimum(radius / np.linalg.norm(rays, axis=1), 1) ** (1 / 3)
            # Cubing the share of the ray crowds the nodes at the centre.
            t, dt = _gauss(np.c_[0 * split, split, np.ones_like(split)], order)
            volumes = abs(side - center[axis]) * areas * 3 * t ** (3 * dim - 1) * dt
            parts.append(((center + t[..., None] ** 3 * rays[:, None]).reshape(-1, dim), volumes))
        return np.concatenate([X for X, _ in parts]), np.concatenate([w for _, w in parts], None)

    return rule


# The held-out sets. Whoever tunes a method should stop reading here.


def _held_out_poles(rng):
    u = rng.uniform
    strong, (p, q), (a, b), k = u(0.75, 0.9), u(0.2, 0.7, 2), u(0.5, 2, 2), u(4, 9)
    below, above, far = (-u(0.5, 8), 0), (0, u(0.01, 100)), (u(1, 2), u(3, 6))
    return [
        ("strong right pole", lambda s, t: t**-strong * sqrt(1 + a * s), below),
        ("pole of a sine", lambda s, t: sin(1.2 * s) ** -p, above),
        ("Bose pole", lambda s, t: s ** (1 - q) / np.expm1(k * s), above),
        ("Chebyshev weight", lambda s, t: (0.5 + cos(k * s)) / sqrt(s * t), (-1, 1)),
        ("small pole", lambda s, t: exp(b * s) - 0.05 * t**-p, far),
        ("two logs", lambda s, t: log(s * t) * (a + s**2), far),
        ("squared log", lambda s, t: log(t) ** 2 * cos(k * t / 2), below),
        ("two powers", lambda s, t: s**-strong - 2 * a * s ** -(q / 2) + b * t, (0, 1)),
        ("pole and log 2-D", lambda s, t, v, w: t**-q * log(v) / (1 + s * v), below, above),
        ("moving edge 2-D", lambda s, t, v, w: v ** -(p * (1 + s) / 2) - b * s, far, above),
        ("corner 2-D", lambda s, t, v, w: (s + a * v) ** -strong * exp(-v), above, (0, 1)),
    ]


def _held_out_tails(rng):
    u = rng.uniform
    a, b = u(0.5, 1.5, 2)
    return [
        ("t absolute power", lambda x: abs(x) ** (1 + a / 3), stats.t(u(2.3, 3.5))),
        ("t cubic", lambda x: (1 + b * x) ** 3, stats.t(u(4.5, 6))),
        ("Pareto root", lambda x: sqrt(x) * log(1 + a * x), stats.pareto(u(1, 1.5))),
        ("log-normal both ends", lambda x: x**2 + b / x, stats.lognorm(u(1, 1.5), scale=a)),
        ("Burr power", lambda x: (a + x) ** 1.5, stats.burr12(u(1, 1.5), u(2.4, 3))),
        ("Johnson cube", lambda x: x**3 - a * x, stats.johnsonsu(u(0.5, 1.5), u(1, 1.5))),
        ("Weibull growth", lambda x: exp(x ** (1 / 3)), stats.weibull_min(u(0.5, 0.8))),
        ("log-logistic square", lambda x: (x - b) ** 2, stats.fisk(u(3, 4), scale=a)),
        ("ratio 2-D", lambda x, y: x / (a + y), stats.burr12(u(1, 2), 1.8), stats.weibull_min(0.8)),
        (
            "quadratic 2-D",
            lambda x, y: x**2 + a * x * y + y**2,
            *(stats.johnsonsu(u(-1, 1), u(1, 1.5)), stats.t(u(3.2, 5))),
        ),
        (
            "compound 3-D",
            lambda x, y, z: x * sqrt(1 + b * y * z),
            *(stats.fisk(u(1.8, 3)), stats.pareto(u(1.2, 2)), stats.lognorm(u(0.8, 1.4))),
        ),
    ]


def gonnet() -> list[Problem]:
    """The 25 integrals of Gonnet (2010), after Kahaner (1971) and Gander and Gautschi (2000)."""

    def harmonics(x):
        return cos(cos(x) + 3 * sin(x) + 2 * cos(2 * x) + 3 * sin(2 * x) + 3 * cos(3 * x))

    def spikes(x):
        return sum(_sech(20**i * (x - i / 5)) for i in (1, 2, 3))

    sinc_integral = special.sici(100 * pi)[0] / pi
    rows = [
        (exp, 0, 1, np.e - 1),
        (lambda x: 1.0 * (x >= 0.3), 0, 1, 0.7),
        (sqrt, 0, 1, 2 / 3),
        (lambda x: 23 / 25 * cosh(x) - cos(x), -1, 1, 46 / 25 * np.sinh(1) - 2 * sin(1)),
        (lambda x: 1 / (x**4 + x**2 + 0.9), -1, 1, 1.582232963729673),
        (lambda x: x**1.5, 0, 1, 0.4),
        (lambda x: x**-0.5, 0, 1, 2),
        (lambda x: 1 / (1 + x**4), 0, 1, 0.866972987339911),
        (lambda x: 2 / (2 + sin(10 * pi * x)), 0, 1, 2 / sqrt(3)),
        (lambda x: 1 / (1 + x), 0, 1, log(2)),
        (lambda x: 1 / (1 + exp(x)), 0, 1, 1 + log(2 / (1 + np.e))),
        (lambda x: 1 / special.exprel(x), 0, 1, 0.7775046341122483),
        (lambda x: 100 * np.sinc(100 * x), 0, 1, sinc_integral),
        (lambda x: sqrt(50) * exp(-50 * pi * x**2), 0, 10, 0.5),
        (lambda x: 25 * exp(-25 * x), 0, 10, 1),
        (lambda x: 50 / (pi * (2500 * x**2 + 1)), 0, 10, np.arctan(500) / pi),
        (lambda x: 50 * np.sinc(50 * x) ** 2, 0, 1, sinc_integral),
        (harmonics, 0, pi, 0.8386763426944296),
        (log, 0, 1, -1),
        (lambda x: 1 / (x**2 + 1.005), -1, 1, 2 * np.arctan(1.005**-0.5) / sqrt(1.005)),
        (spikes, 0, 1, 0.16349494301863723),
        (lambda x: 4 * pi**2 * x * sin(20 * pi * x) * cos(2 * pi * x), 0, 1, -20 * pi / 99),
        (lambda x: 1 / (1 + (230 * x - 30) ** 2), 0, 1, np.arctan([200, 30]).sum() / 230),
        (lambda x: np.floor(exp(x)), 0, 3, 60 - special.gammaln(21)),
        (lambda x: np.select([x < 1, x <= 3], [x + 1, 3 - x], 2), 0, 5, 7.5),
    ]
    return [
        _problem(f"Gonnet {i}", formula, pn.Lebesgue(lower, upper), integral)
        for i, (formula, lower, upper, integral) in enumerate(rows, 1)
    ]
