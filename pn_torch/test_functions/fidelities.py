"""Pairs of a cheap and an expensive simulator."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from pn_torch.measures import Uniform
from pn_torch.test_functions.problem import Problem


def _forrester(weight: float, slope: float, offset: float, jump: float, X: Tensor) -> Tensor:
    x = X[..., 0]
    wave = (6 * x - 2) ** 2 * (12 * x - 4).sin()
    return weight * wave + slope * (x - 0.5) + offset + jump * (x > 0.5).to(x)


def forrester_pair(jump: bool = False) -> tuple[Problem, Problem]:
    """Low and high fidelity on [0, 1], from g(x) = (6x - 2)^2 sin(12x - 4).

    low = g / 2 + 10 (x - 1/2) - 5 and high = 2 low - 20 x + 20, which is g. With ``jump``, past
    x = 1/2 the low fidelity rises by 3, and the high one by a further 4.

    Example:
        >>> [round(problem.integral, 4) for problem in pn.test_functions.forrester_pair(jump=True)]
        [-3.2734, 5.4532]
    """
    ends = [2 * u * math.sin(u) - (u * u - 2) * math.cos(u) for u in (-4, 8)]
    wave = (ends[1] - ends[0]) / 48

    def problem(name: str, weight: float, slope: float, offset: float, rise: float) -> Problem:
        function = partial(_forrester, weight, slope, offset, rise)
        integral = weight * wave + offset + rise / 2
        return Problem(f"Forrester, {name}", function, Uniform(0, 1), integral)

    return problem("low", 0.5, 10, -5, 3 * jump), problem("high", 1, 0, 0, 10 * jump)


def _step(before: float, after: float, X: Tensor) -> Tensor:
    return torch.where(X[..., 0] > 1, after, before).to(X)


def step_pair() -> tuple[Problem, Problem]:
    """Steps at x = 1, uniform on [0, 2]: the low fidelity from 0 to 1, the high from -1 to 2."""
    return (
        Problem("step, low", partial(_step, 0.0, 1.0), Uniform(0, 2), 0.5),
        Problem("step, high", partial(_step, -1.0, 2.0), Uniform(0, 2), 0.5),
    )
