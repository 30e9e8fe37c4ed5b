"""The optimisers: L-BFGS-B, and Newton's method for a loss that knows its curvature."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import scipy.optimize
import torch
from scipy.linalg.blas import dger
from scipy.linalg.lapack import dposv
from torch import Tensor

from pn_torch.tensors import Array, ArrayLike, on_host

# The first limit on each entry of a Newton step, and the most earlier steps that correct the next.
_RADIUS, _SECANTS = 2.0, 4

# A search ends once a step promises less than this share of the way to a known loss.
_HOPELESS = 0.04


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
    memory: int = 30,
) -> tuple[Array, float]:
    """:func:`minimize`, for a function of an array that gives its own gradient.

    ``memory`` is the number of steps from which the curvature is learnt.
    """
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
        options={
            "maxfun": evaluations,
            "maxls": line_search,
            "maxcor": memory,
            "ftol": 0,
            "gtol": 0,
        },
    )
    return best


class Trial(Protocol):
    """A loss at the point ``theta``."""

    theta: Array
    loss: float

    def derivatives(self) -> tuple[Array, Array]:
        """The gradient, and a positive definite matrix that stands for the Hessian."""


T = TypeVar("T", bound=Trial)


def newton(
    at: Callable[[Array], T | None],
    start: T,
    evaluations: int,
    bounds: Sequence[Array],
    tolerance: float,
    known: float = math.inf,
) -> T:
    """Lower a loss by Newton's steps, within a radius that follows how well they do.

    The loss's own stand-in for the Hessian is corrected by the changes of the gradient so far.

    Args:
        at: Maps a point to the loss there, or to ``None`` if it has none.
        start: Where to begin.
        evaluations: The most calls of ``at``.
        bounds: The lower and the upper limits.
        tolerance: Stop once the gradient promises no more than this for the next step.
        known: The least loss found elsewhere. A search far above it stops sooner.
    """
    best, radius, secants = start, _RADIUS, list[tuple[Array, Array]]()
    gradient, hessian = best.derivatives()
    for _ in range(evaluations):
        # An entry at a limit that pushes against it stays out of the step.
        free = best.theta != np.where(gradient > 0, *bounds)
        if not free.all():
            hessian = np.where(free & free[:, None], hessian, np.eye(len(free)))
        *_, step, failed = dposv(hessian, -gradient * free)
        length = np.abs(step).max()
        theta = best.theta + step * (radius / max(length, radius))
        theta = np.minimum(np.maximum(theta, bounds[0]), bounds[1])
        promised = gradient @ (best.theta - theta)
        if failed or not promised > max(tolerance, _HOPELESS * (best.loss - known)):
            break
        trial = at(theta)
        if trial is None or not trial.loss < best.loss:
            radius = min(radius, length) / 3
            continue
        if best.loss - trial.loss > promised / 2:
            radius = 2 * min(radius, _RADIUS)
        before, (gradient, hessian) = gradient, trial.derivatives()
        secants.append((theta - best.theta, gradient - before))
        best, hessian = trial, reduce(_corrected, secants[-_SECANTS:], hessian)
    return best


def _corrected(hessian: Array, secant: tuple[Array, Array]) -> Array:
    """The BFGS update for a step s and a change y of the gradient, with Powell's (1978) damping."""
    (s, y), bent = secant, hessian @ secant[0]
    expected, seen = s.dot(bent), s.dot(y)
    if seen < 0.2 * expected:
        y, seen = y + (bent - y) * ((0.2 * expected - seen) / (expected - seen)), 0.2 * expected
    return dger(-1 / expected, bent, bent, a=dger(1 / seen, y, y, a=hessian), overwrite_a=1)
