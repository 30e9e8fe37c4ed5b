"""Refuse to differentiate a coefficient through a jump, where autograd would report no slope."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from pn_torch.methods.pde.problem import Part, neighbours
from pn_torch.operators import Operator, Order

# The points between which a box is searched, and the most segments that are followed up.
_POINTS, _FOLLOWED = 2048, 256

# A change counts as a jump if it exceeds a share of the largest value within a share of the box.
# Each row has the cuts into five that locate it, and those two shares. The first kind is too steep
# for any check to land on; the second is the least that rounding to float32 does not make.
_KINDS = (4, 0.05, 1e-4), (10, 2e-6, 1e-9)


@torch.no_grad()
def refuse_jumps(equation: Part) -> None:
    """Raise a ``ValueError`` with the place of a jump that the equation would differentiate."""
    operator = equation.condition.operator
    if not operator.compositions:
        return
    X = equation.X if equation.box is None else equation.spread(_POINTS, seed=2)
    segments, widths = neighbours(X, 4), X.amax(0) - X.amin(0)
    for outer, inner in operator.compositions:
        try:
            orders = outer.expand(X[:2])
            inner.expand(X[:2])
        except ValueError:  # arrays, which composition refuses unless they are constant
            continue
        # To differentiate in input i, every lower derivative must be continuous along it.
        lower = {g for order in orders for g in product(*(range(p + 1) for p in order))}
        for g in sorted(lower):
            inputs = [i for i in range(len(g)) if (*g[:i], g[i] + 1, *g[i + 1 :]) in lower]
            function = partial(_coefficients, inner, g)
            if inputs and (place := _jump(function, *segments, widths.diag()[inputs])):
                what = "derivative of a coefficient" if any(g) else "coefficient"
                raise ValueError(
                    f"A {what} jumps at {place}, and the operator differentiates it there. One "
                    "smooth prior cannot keep the flux continuous across an interface. Solve each "
                    "material by itself, or spread the change over 1% of the domain's width or "
                    "more, and give a tolerance."
                )


def _coefficients(operator: Operator, order: Order, X: Tensor) -> Tensor:
    """The derivative ``order`` of each coefficient, ``... x c`` at ``... x d`` points."""
    flat = X.flatten(end_dim=-2)
    columns = [c.expand(len(flat), -1) for c in operator.slopes(flat, order)]
    return torch.cat([flat[:, :0], *columns], -1).unflatten(0, X.shape[:-1])


def _jump(
    function: Callable[[Tensor], Tensor], start: Tensor, end: Tensor, directions: Tensor
) -> list[float]:
    """A point on one of the segments at which ``function`` jumps along one of the directions."""
    size = function(start).abs().amax(0)
    if not size.any():
        return []
    size, ticks = size.where(size > 0, 1.0), torch.linspace(0, 1, 6).to(start)[:, None]
    bounds = torch.cat([start, end]).aminmax(dim=0)
    for cuts, least, within in _KINDS:
        for _ in range(cuts):
            # Keep the fifth whose increment is least like the others'.
            points = start[:, None].lerp(end[:, None], ticks)
            steps = (function(points) / size).diff(dim=1)
            odd, part = (steps - steps.median(1, keepdim=True).values).abs().amax(-1).max(-1)
            rows = odd.topk(min(len(odd), _FOLLOWED)).indices
            start, end = points[rows, part[rows]], points[rows, part[rows] + 1]
        # A coefficient may jump along an input in which nothing differentiates it.
        sides = [(start + sign * within * directions[:, None]).clamp(*bounds) for sign in (1, -1)]
        across = ((function(sides[0]) - function(sides[1])) / size).abs().amax((0, -1))
        if across.max() > least:
            return [float(f"{x:.4g}") for x in start[across.argmax()]]
    return []
