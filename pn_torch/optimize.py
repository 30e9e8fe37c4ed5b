"""The one optimiser: L-BFGS-B on a function of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from pn_torch.tensors import ArrayLike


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
    best = Minimum(start, math.inf)

    @torch.enable_grad()
    def evaluate(steps: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = (start + first_step * start.new_tensor(steps).view_as(start)).requires_grad_()
        value = loss(point) + 0 * point.sum()  # a graph, even for a loss that has none
        gradient = torch.autograd.grad(value, point)[0].nan_to_num(0, 0, 0).flatten()
        if (number := value.item()) < best.value:
            best = Minimum(point.detach(), number)
        return number, first_step * gradient.cpu().numpy()

    still = np.zeros(start.numel())
    origin, slope = evaluate(still)
    unit = float(np.linalg.norm(slope))
    if not (math.isfinite(origin) and 0 < unit < math.inf):
        return best

    def scaled(steps: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluate(steps) if steps.any() else (origin, slope)
        return (value - origin) / unit if math.isfinite(value) else 1e6, gradient / unit

    history = [origin]

    def stop_when_flat(_: np.ndarray) -> None:
        history.append(best.value)
        if len(history) > 2 and history[-3] - history[-1] < tolerance:
            raise StopIteration

    ends = [(torch.as_tensor(end, dtype=start.dtype).to(start) - start).flatten() for end in bounds]
    limits = scipy.optimize.Bounds(*((end / first_step).cpu().numpy() for end in ends))
    scipy.optimize.minimize(
        scaled,
        still,
        jac=True,
        method="L-BFGS-B",
        bounds=limits,
        callback=stop_when_flat,
        options={"maxfun": evaluations, "maxls": line_search, "maxcor": 30, "ftol": 0, "gtol": 0},
    )
    return best
