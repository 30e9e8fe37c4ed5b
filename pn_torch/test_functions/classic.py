"""Genz's six families, and other standard integrands."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import torch
from scipy.integrate import quad
from scipy.special import erf, exprel, hyp1f1
from torch import Tensor

from pn_torch.measures import Gaussian, Uniform
from pn_torch.test_functions.problem import Problem

#: Genz's families, each with the sum of its difficulty vector.
GENZ_FAMILIES = {
    "oscillatory": 9.0,
    "product peak": 7.25,
    "corner peak": 1.85,
    "gaussian": 7.03,
    "continuous": 20.4,
    "discontinuous": 4.3,
}


def _genz_values(family: str, difficulty: np.ndarray, shift: np.ndarray, X: Tensor) -> Tensor:
    a, u = X.new_tensor(difficulty), X.new_tensor(shift)
    match family:
        case "oscillatory":
            return (2 * math.pi * u[0] + X @ a).cos()
        case "product peak":
            return (1 / (a**-2 + (X - u) ** 2)).prod(-1)
        case "corner peak":
            return (1 + X @ a) ** -(len(a) + 1)
        case "gaussian":
            return (-((a * (X - u)) ** 2).sum(-1)).exp()
        case "continuous":
            return (-(X - u).abs() @ a).exp()
    return (X @ a).exp() * (X <= u)[..., :2].all(-1)


def _genz_integral(family: str, a: np.ndarray, u: np.ndarray) -> float:
    match family:
        case "oscillatory":
            return math.cos(2 * math.pi * u[0] + a.sum() / 2) * np.sinc(a / (2 * math.pi)).prod()
        case "product peak":
            return (a * (np.arctan(a * u) + np.arctan(a * (1 - u)))).prod()
        case "corner peak":
            # As a gamma mixture of exponentials. The usual sum over corners cancels.
            def mixed(t: float) -> float:
                return (
                    math.exp(len(a) * math.log(t) - t - math.lgamma(len(a) + 1))
                    * exprel(-a * t).prod()
                )

            return quad(mixed, 0, 80 + 4 * len(a), epsabs=0, epsrel=1e-13, limit=200)[0]
        case "gaussian":
            return (math.sqrt(math.pi) / (2 * a) * (erf(a * u) + erf(a * (1 - u)))).prod()
        case "continuous":
            return (u * exprel(-a * u) + (1 - u) * exprel(-a * (1 - u))).prod()
    ends = np.where(np.arange(len(a)) < 2, u, 1.0)
    return (ends * exprel(a * ends)).prod()


def genz(family: str, dim: int, seed: int = 0) -> Problem:
    """A random member of one of ``GENZ_FAMILIES`` on the unit cube.

    Source: Genz (1984), *Testing multidimensional integration routines*.
    """
    if family not in GENZ_FAMILIES:
        raise ValueError(f"family must be one of {list(GENZ_FAMILIES)}, but is {family!r}.")
    a, u = np.random.default_rng([seed, dim, list(GENZ_FAMILIES).index(family)]).random((2, dim))
    a *= GENZ_FAMILIES[family] / a.sum()
    function, cube = partial(_genz_values, family, a, u), Uniform([0] * dim, 1)
    return Problem(family, function, cube, float(_genz_integral(family, a, u)))


def _water_flow(X: Tensor) -> Tensor:
    rw, r, Tu, Hu, Tl, Hl, L, Kw = X.unbind(-1)
    log_ratio = (r / rw).log()
    return 2 * math.pi * Tu * (Hu - Hl) / (log_ratio * (1 + Tu / Tl) + 2 * L * Tu / (rw**2 * Kw))


def borehole() -> Problem:
    """The flow of water through a borehole, with eight uniform inputs. Known to 8 digits."""
    lower = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855]
    upper = [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045]
    return Problem("borehole", _water_flow, Uniform(lower, upper), 77.651316)


def _keister_values(X: Tensor) -> Tensor:
    return math.pi ** (X.shape[-1] / 2) * X.norm(dim=-1).cos()


def keister(dim: int) -> Problem:
    """The integral of cos(‖x‖) exp(-‖x‖^2) over R^dim, as an expectation under N(0, I / 2)."""
    integral = math.pi ** (dim / 2) * hyp1f1(dim / 2, 0.5, -0.25)
    return Problem("Keister", _keister_values, Gaussian(torch.zeros(dim), 0.5), float(integral))
