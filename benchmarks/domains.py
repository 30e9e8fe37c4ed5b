"""Integrals to infinity and over regions, at the default budget and without a hint of scale.

    python benchmarks/domains.py [--tuning] [--seeds N]

The change of variables was chosen on the ``--tuning`` problems, and is reported on the others.
"""

import argparse
import time
from math import e, gamma, inf, pi, sqrt

import torch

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    print("| Integrand | Error | Half-width | Covered | Farthest node | CPU s |")
    for name, (f, region, truth) in (TUNING if options.tuning else OTHERS).items():
        start, rows = time.process_time(), []
        for seed in range(options.seeds):
            result = pn.integrate(lambda X, f=f: f(*X.T), region, seed=seed, progress=False)
            error, width = abs(result.mean - truth), result.interval()[1] - result.mean
            rows.append([error.item() / truth, width.item() / truth, result.X.abs().max().item()])
        errors, widths, farthest = torch.tensor(rows).T
        print(
            f"| {name} | {errors.median():.0e} | {widths.median():.0e} | "
            f"{(errors <= widths).sum()}/{options.seeds} | {farthest.max():.0e} | "
            f"{(time.process_time() - start) / options.seeds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
