"""Solve, and add nodes until they follow the solution or a tolerance is met."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.inference.posterior import Fitted
from pn_torch.methods.pde.adaptive import added_nodes
from pn_torch.methods.pde.check import Check
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.determined import surplus
from pn_torch.methods.pde.inference import solved
from pn_torch.methods.pde.problem import Part
from pn_torch.methods.pde.solution import PDESolution
from pn_torch.methods.pde.stretch import Stretch
from pn_torch.methods.pde.tuning import STAGES
from pn_torch.tensors import EPS, as_count

#: The most nodes. Time grows with their cube, and memory with their square times the terms.
MAX_NODES = 4000


class Tolerance(NamedTuple):
    """When to stop adding nodes; see :func:`~pn_torch.solve_pde`."""

    rtol: float | None
    atol: float | None
    max_nodes: int | None

    @classmethod
    def of(
        cls, rtol: float | None, atol: float | None, max_nodes: int | None, fitted: bool
    ) -> Tolerance:
        """The checked arguments, for a prior that is ``fitted`` or given."""
        tolerance = cls(rtol, atol, max_nodes)
        if not all(value is None or value >= 0 for value in (rtol, atol)):
            raise ValueError(f"rtol and atol must be 0 or more, but are {rtol} and {atol}.")
        if (tolerance.is_given or max_nodes is not None) and not fitted:
            raise ValueError("Adding nodes needs the default prior, whose band is checked.")
        return tolerance

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def limit(self, first: int, dim: int, is_fixed: bool) -> int:
        """The most nodes, given the number of the first ones; 0 if it ``is_fixed`` at those."""
        if self.max_nodes is None:
            if self.is_given:
                most = min(STAGES.most * first, MAX_NODES)
                return most if is_fixed else max(most, STAGES.default[dim > 1])
            return 0 if is_fixed else max(first, STAGES.default[dim > 1])
        if not first <= as_count(self.max_nodes, "max_nodes") <= MAX_NODES:
            raise ValueError(
                f"max_nodes is {self.max_nodes:,}, but the first solve takes {first:,} nodes and "
                f"the limit is {MAX_NODES:,}."
            )
        return self.max_nodes

    def is_met(self, solution: PDESolution, X: Tensor) -> bool:
        band = solution.predict(X)
        allowed = max((self.rtol or 0.0) * band.mean.abs().max().item(), self.atol or 0.0)
        return (band.interval()[1] - band.mean).max().item() <= allowed


def in_stages(
    parts: list[Part],
    data: Callable[[Sequence[Part]], Collocation],
    check: Check,
    tolerance: Tolerance,
    limit: int,
    seed: int,
) -> tuple[PDESolution, list[Part]]:
    """The solution under the default prior, and the parts with their ``limit`` nodes at most."""
    first, stretch, error = sum(len(part.X) for part in parts), None, math.inf
    growth = STAGES.growth if tolerance.is_given else STAGES.default_growth
    while True:
        size = sum(len(part.X) for part in parts)
        check = check.ahead_of(size)
        solution, fitted = solved(parts, replace(data(parts), adapted=size > first), check, stretch)
        before, error = error, math.inf if fitted is None else _relative_error(fitted)
        if tolerance.is_given:
            inside = torch.cat([check.points[-1], parts[-1].X])
            solution.converged = fitted is not None and tolerance.is_met(solution, inside)
        else:
            solution.converged = error <= STAGES.followed
        if solution.converged:
            solution.reason = "the tolerance was met" if tolerance.is_given else "the check passed"
        elif not tolerance.is_given and check.dim > 1 and before / 2 < error <= STAGES.stalled:
            solution.reason = "twice the nodes did not halve the error"
        elif fitted is None and not tolerance.is_given:
            solution.reason = "every value agrees with a constant solution"
        elif not limit:
            solution.reason = "the number of nodes was given"
        elif not parts[-1].can_grow:
            solution.reason = "nodes can be added only in a box, to an equation without arrays"
        elif size >= limit:
            solution.reason = f"max_nodes, {limit:,}, was reached"
        if solution.reason:
            break
        count = max(round(growth * size), 4)
        count = count if size + 1.5 * count < limit else limit - size
        if fitted is None:  # nothing has been seen that could say where
            added = [*(part.X[:0] for part in parts[:-1]), parts[-1].spread(count, seed + size)]
        else:
            stretch = _stretch(fitted, parts[-1]) or stretch
            added = added_nodes(parts, fitted, check, stretch, count, seed + size)
        parts = [part.evaluated(X) if len(X) else part for part, X in zip(parts, added)]
    if fitted is None:
        warnings.warn(
            "Every value seen agrees with a constant solution, so its scale is unknown and the "
            "band is a guess. If the problem has narrow features, use more nodes.",
            stacklevel=4,
        )
    elif not solution.converged and (cause := surplus(parts)):
        # More conditions than the order are fine if they agree, so they are not refused.
        solution.reason += f", and the conditions may contradict each other: {cause}"
        warnings.warn(f"The solution has not converged: {solution.reason}.", stacklevel=4)
    return solution, parts


def _relative_error(fitted: Fitted) -> float:
    """The error that the check finds, over the solution's standard deviation."""
    data: Any = fitted.data
    mean = fitted.best(Evaluation(data.probes)).mean
    return (fitted.errors.checked.size / (mean.std() + EPS**0.5 * mean.abs().max())).item()


@torch.no_grad()
def _stretch(fitted: Fitted, equation: Part) -> Stretch | None:
    """The stretch for the solution plus the error that the check sees, such as a missed layer."""

    def corrected(functional: Functional) -> Tensor:
        return fitted.best(functional).mean[0] + fitted.errors.checked.shapes(functional)[:, 0]

    assert equation.box is not None
    return Stretch.of(corrected, equation.box)
