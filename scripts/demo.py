"""Integrate a function with a known integral from 14 evaluations, and plot the result."""

import math
import sys

import pn_torch as pn


def f(X):
    return (-(X**2)).exp() + (3 * X).sin()


truth = 1 / math.sqrt(3)
result = pn.integrate(f, pn.Gaussian(0, 1), budget=14)
print(result)
print(f"True value: {truth:.6f}")
path = sys.argv[1] if len(sys.argv) > 1 else "demo.png"
pn.plotting.posterior(result, pn.Gaussian(0, 1), f=f, truth=truth).savefig(path, dpi=110)
print(f"Saved {path}")
