"""Integrals to infinity and over regions: each integrand, its region and its value."""

from math import e, gamma, inf, pi, sqrt

import pn_torch as pn

HALF, LINE = pn.Lebesgue(0, inf), pn.Lebesgue(-inf, inf)
TUNING = {
    "exp(-x)": (lambda x: (-x).exp(), HALF, 1),
    "x^3 exp(-x)": (lambda x: x**3 * (-x).exp(), HALF, 6),
    "x^-1.5 from 1": (lambda x: x**-1.5, pn.Lebesgue(1, inf), 2),
    "exp(-x) / sqrt(x)": (lambda x: (-x).exp() / x.sqrt(), HALF, sqrt(pi)),
    "exp(-x / 50)": (lambda x: (-x / 50).exp(), HALF, 50),
    "exp(-x^2) on the line": (lambda x: (-x * x).exp(), LINE, sqrt(pi)),
    "1 / (1 + x^2) on the line": (lambda x: 1 / (1 + x * x), LINE, pi),
    "exp(-|x|^2 / 2) on the plane": (
        lambda x, y: (-(x * x + y * y) / 2).exp(),
        pn.Lebesgue(-inf, [inf, inf]),
        2 * pi,
    ),
}
OTHERS = {
    "x^3 / (exp(x) - 1)": (lambda x: x**3 / x.expm1(), HALF, pi**4 / 15),
    "exp(-x) cos(x)": (lambda x: (-x).exp() * x.cos(), HALF, 0.5),
    "exp(-30 x)": (lambda x: (-30 * x).exp(), HALF, 1 / 30),
    "exp(-x / 1000)": (lambda x: (-x / 1000).exp(), HALF, 1000),
    "x^-1.2 from 1": (lambda x: x**-1.2, pn.Lebesgue(1, inf), 5),
    "exp(-x) (x - 1)^-0.7 from 1": (
        lambda x: (-x).exp() * (x - 1) ** -0.7,
        pn.Lebesgue(1, inf),
        gamma(0.3) / e,
    ),
    "(sin(x) / x)^2": (lambda x: (x.sin() / x) ** 2, HALF, pi / 2),
    "1 / cosh(x) on the line": (lambda x: 1 / x.cosh(), LINE, pi),
    "exp(-(x - 10)^2 / 8) on the line": (
        lambda x: (-((x - 10) ** 2) / 8).exp(),
        LINE,
        sqrt(8 * pi),
    ),
    "x^2 y, 1 < x < 2, x < y < 2x": (
        lambda x, y: x * x * y,
        pn.Lebesgue([1, lambda x: x], [2, lambda x: 2 * x]),
        9.3,
    ),
    "exp(-x^2 - y^2) on a disc": (
        lambda x, y: (-x * x - y * y).exp(),
        pn.Lebesgue([-1, lambda x: -sqrt(1 - x * x)], [1, lambda x: sqrt(1 - x * x)]),
        pi * (1 - 1 / e),
    ),
    "exp(-x - y), 0 < x < y": (
        lambda x, y: (-x - y).exp(),
        pn.Lebesgue([0, lambda x: x], inf),
        0.5,
    ),
}
