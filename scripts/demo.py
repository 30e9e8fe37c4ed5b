"""Integrate across a curved jump from 96 evaluations, and plot where they went."""

import math
import sys

import pn_torch as pn


def f(X):
    x, y = X.unbind(-1)
    return (-x).exp() * (y > 0.25 + 0.5 * x**2)


truth = 1.75 / math.e - 0.25
square = pn.Uniform([0, 0], [1, 1])
result = pn.integrate(f, square, budget=96)
print(result)
print(f"True value: {truth:.6f}")
path = sys.argv[1] if len(sys.argv) > 1 else "demo.png"
pn.plotting.posterior(result, square, truth=truth).savefig(path, dpi=110)
print(f"Saved {path}")
