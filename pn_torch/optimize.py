"""The one optimiser: L-BFGS-B on a function of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from pn_torch.tensors import Array, ArrayLike, on_host


class Minimum(NamedTuple):
    """The best point that a search has seen, and the loss there."""

    point: Tensor
    value: float


def minimize(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    evaluations: int,
    *,
    bounds: tuple[ArrayLike, ArrayLike] = (-math.inf, math.inf),
    first_step: float = 1.0,
    tolerance: float = 1e-9,
    line_search: int = 20,
) -> Minimum:
    """Lower a differentiable ``loss`` from ``start``, which may have any shape.

    The loss is measured from its first value and in units of its first gradient, so neither its
    level nor its scale changes the search. Rounding makes the likelihood of a smooth kernel rough
    near its optimum, so the answer is the best point seen and not the last.

    Args:
        loss: Maps a tensor like ``start`` to a number. NaN counts as worse than any other value.
        start: Where to begin.
        evaluations: About the most calls of ``loss``.
        bounds: The lower and the upper limits, which broadcast to ``start``.
        first_step: The length of the first step.
        tolerance: Stop once two steps gain less than this, in the units of the loss.
        line_search: The most calls for one step.
    """
    start = start.detach()

    @torch.enable_grad()
    def evaluate(array: Array) -> tuple[float, Array]:
        point = start.new_tensor(array).requires_grad_()
        value = loss(point) + 0 * point.sum()  # a graph, even for a loss that has none
        return value.item(), on_host(torch.autograd.grad(value, point)[0].nan_to_num(0, 0, 0))

    ends = [on_host(torch.as_tensor(end, dtype=start.dtype)) for end in bounds]
    point, value = descend(
        evaluate, on_host(start), evaluations, ends, first_step, tolerance, line_search
    )
    return Minimum(start.new_tensor(point), value)


def descend(
    evaluate: Callable[[Array], tuple[float, Array]],
    start: Array,
    evaluations: int,
    bounds: Sequence[Array],
    first_step: float,
    tolerance: float,
    line_search: int = 20,
) -> tuple[Array, float]:
    """:func:`minimize`, for a function of an array that gives its own gradient."""
    best = start, math.inf

    def at(steps: Array) -> tuple[float, Array]:
        nonlocal best
        point = start + first_step * steps.reshape(start.shape)
        value, gradient = evaluate(point)
        best = (point, value) if value < best[1] else best
        return value, first_step * gradient.ravel()

    still = np.zeros(start.size)
    origin, slope = at(still)
    unit = float(np.linalg.norm(slope))
    if not (math.isfinite(origin) and 0 < unit < math.inf):
        return best

    def scaled(steps: Array) -> tuple[float, Array]:
        value, gradient = at(steps) if steps.any() else (origin, slope)
        return (value - origin) / unit if math.isfinite(value) else 1e6, gradient / unit

    history = [origin]

    def stop_when_flat(_: Array) -> None:
        history.append(best[1])
        if len(history) > 2 and history[-3] - history[-1] < tolerance:
            raise StopIteration

    scipy.optimize.minimize(
        scaled,
        still,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(*((end - start).ravel() / first_step for end in bounds)),
        callback=stop_when_flat,
        options={"maxfun": evaluations, "maxls": line_search, "maxcor": 30, "ftol": 0, "gtol": 0},
    )
    return best
