"""The posterior of the parameters, as a table."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.distribution import Distribution
from pn_torch.inference.result import Result, rounded
from pn_torch.measures import BATCHES
from pn_torch.quantities import Mean, Quantile, Quantity, StdDev
from pn_torch.quantities.base import as_quantities
from pn_torch.quantities.summary import Row, Summary

_READING = (
    "The standard deviation and the quantiles describe the posterior.",
    "The interval says how well its mean is known, and `rows` has those of the other numbers.",
)


_USUAL = Mean(), StdDev(), Quantile(0.05), Quantile(0.5), Quantile(0.95)


class ParameterSummary(Summary):
    """One line for each parameter, whose name is the ``output`` of its ``rows``."""

    def _tables(self) -> Iterator[list[list[str]]]:
        each = [list(rows) for _, rows in groupby(self.rows, lambda row: row.output)]
        names = [row.quantity for row in each[0]]
        table = [["Parameter", names[0], f"Its {100 * self.level:g}% interval", *names[1:]]]
        for mean, spread, *others in each:
            unit = spread.estimate or 1.0
            center, lower, upper = (
                _shown(x, min(unit, 10 * (mean.upper - mean.lower))) for x in mean[3:]
            )
            numbers = [_shown(row.estimate, unit) for row in others[:3]]
            numbers += [_shown(row.estimate, row.upper - row.lower) for row in others[3:]]
            table.append(
                [
                    mean.output,
                    center,
                    f"[{lower}, {upper}]",
                    _shown(spread.estimate, unit),
                    *numbers,
                ]
            )
        yield table


def _shown(x: float, width: float) -> str:
    """With enough digits to show two of ``width``."""
    return rounded(x, x - width / 2, x + width / 2)[0]


@torch.no_grad()
def summarize(result: Result, others: Sequence[Quantity], level: float) -> Summary:
    """The usual quantities of each parameter and the ``others``, each with its interval."""
    (lower,), (upper,) = result.interval(level)
    draws: Any = result.parameters
    rows, quantities = [], [*_USUAL, *(as_quantities(list(others)) if others else ())]
    for i, values in enumerate(draws.points.mT.contiguous()):
        for quantity in quantities:
            of = partial(_statistic, quantity, values)
            center, size = of(draws.weights), draws.error_of(of).norm(dim=-1)
            spread = size.square() * (1 - 2 / (BATCHES - 1)) + (0 if draws.converged else math.inf)
            belief = Distribution(center, spread, dof=BATCHES - 1)
            ends = (belief.quantile((1 + side * level) / 2) for side in (-1, 1))
            numbers = zip(center.tolist(), *(end.clamp(*quantity.bounds).tolist() for end in ends))
            rows += [Row(draws.label(i), quantity.name, "", *own) for own in numbers]
    mean, *limits = rounded(result.mean.item(), lower.item(), upper.item())
    assert result.X is not None
    first = f"Log evidence {mean} [{', '.join(limits)}], from {len(result.X):,} evaluations."
    notes = first, *_READING, *(f"Caution: {flag}" for flag in result.flags)
    return ParameterSummary(rows, level, notes)


def _statistic(quantity: Quantity, values: Tensor, weights: Tensor) -> Tensor:
    if type(quantity).of is Quantity.of:
        raise ValueError(f"{quantity.name} is no quantity of one parameter.")
    return quantity.of(values, weights).reshape(-1)
