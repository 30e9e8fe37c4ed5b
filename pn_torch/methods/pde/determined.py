"""Count the conditions on a box against the order of the equation."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pn_torch.functionals import Functional
from pn_torch.methods.pde.conditions import ENDS
from pn_torch.methods.pde.problem import Part

# A leading coefficient that falls to this share of its largest may need no condition at that end.
_DEGENERATE = 1e-3

# The fewest points that can stand in for a condition on a side.
_POINTS = 2


def shortfall(parts: Sequence[Part], equation: Functional) -> int:
    """How many conditions on sides are left to the conditions at points.

    An equation of order m in an input needs m conditions on that input's two sides.

    Args:
        parts: The conditions, then the equation.
        equation: Its rows at points that reach the sides.

    Raises:
        ValueError: If there are too few such points.
    """
    if parts[-1].box is None:
        return 2 * equation.dim
    sides = [side for part in parts for side in part.sides]
    total, causes = 0, []
    for i in range(equation.dim):
        order, own = _order_in(equation, i), [side.end for side in sides if side.input == i]
        if len(own) < order:
            total += order - len(own)
            counts = " and ".join(f"{own.count(j)} on {(i, end)}" for j, end in enumerate(ENDS))
            causes.append(
                f"The equation is of order {order} in input {i}, so it needs {order} "
                f"condition{'s' * (order > 1)} on that input's sides, but it has {counts}."
            )
    points = sum(len(part.X) for part in parts[:-1] if not part.sides)
    if points < total * (_POINTS if equation.dim > 1 else 1):
        raise ValueError(f"A condition is missing, so the solution is undetermined. {causes[0]}")
    return total


def surplus(parts: Sequence[Part]) -> str:
    """What a user should know if a box has more conditions than the equation can take."""
    *conditions, equation = parts
    if equation.box is None:
        return ""
    orders = [max(own) for own in zip(*(term.atom.order for term in equation.functional.terms()))]
    counts = [sum(s.input == i for p in conditions for s in p.sides) for i in range(len(orders))]
    for i, (order, count) in enumerate(zip(orders, counts)):
        if count > order:
            return f"the equation is of order {order} in input {i}, but has {count} on its sides"
    points = sum(len(part.X) for part in conditions if not part.sides)
    missing = sum(orders) - sum(counts)
    if points > missing and (len(orders) == 1 or not missing):
        return f"the equation has room for {missing} at points, but has {points}"
    return ""


def _order_in(equation: Functional, i: int) -> int:
    """The highest derivative in input ``i`` alone; 0 if its coefficient vanishes somewhere."""
    pure = [term for term in equation.terms() if term.atom.order[i] == sum(term.atom.order)]
    for term in sorted(pure, key=lambda term: -term.atom.order[i]):
        lower, upper = torch.as_tensor(term.coefficient).aminmax()
        if lower or upper:
            regular = lower > _DEGENERATE * upper > 0 or upper < _DEGENERATE * lower < 0
            return term.atom.order[i] if regular else 0
    return 0
