"""The strategy behind ``integrate``."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pn_torch.design.acquisition import optimal_design, qBayesRisk, qBPN
from pn_torch.gp.repeats import first_close
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Empirical, Measure
from pn_torch.methods.dense.adaptive import candidates, risk_nodes, stretch_if_even
from pn_torch.methods.dense.inference import Inference, TableFit, check_inputs
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.dense.pool import is_pool
from pn_torch.methods.dense.result import integral_of
from pn_torch.tensors import TINY

# The share of each later stage that ignores the values, so that no model chooses its own test.
_BLIND = 0.25

# Beyond this many nodes, none depends on the values.
_ADAPTED = 512

# The first stage is this share of the budget, or so many nodes for each input, but at most half.
_FIRST_SHARE, _FIRST_PER_INPUT = 0.25, 8

# The least first stage: under a user's criterion, by default, and if its interval may end the run.
_FEWEST_CHOSEN, _FEWEST, _FEWEST_TRUSTED = 4, 8, 16

# A stage that would add less than this share of the nodes joins its neighbour.
_SMALL = 0.15

# An input hardly matters if its lengthscale is stretched so many times.
_INERT = 4.0

# Nodes are the same within this share of their spread.
_SAME = 1e-9


@dataclass(frozen=True, eq=False)
class Integration(Strategy):
    """A first design, and then stages that minimise the Bayes risk under the fitted posterior.

    Attributes:
        measure: What is integrated against.
        seed: Fixes the nodes.
        staged: Whether the run may stop early, so that even fixed nodes come in growing stages.
        inference: The options of the fit.
        acquisition: A class such as ``qBPN``, to choose the adaptive nodes with the result's model.
        adapts: Whether any node depends on the values.
    """

    measure: Measure
    seed: int = 0
    staged: bool = False
    inference: Inference = field(default_factory=Inference)
    acquisition: type | None = None
    adapts: bool = True
    costs: tuple[float, ...] = (1.0,)
    _plans: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)
    _last: list[TableFit] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        check_inputs(self.measure)
        if is_pool(self.measure) and self.acquisition is None:
            object.__setattr__(self, "adapts", False)

    @property
    def adaptive(self) -> bool:
        return self.adapts

    @property
    def noisy(self) -> bool:
        return self.inference.learn_noise

    @property
    def _by_risk(self) -> bool:
        """Whether the nodes minimise the Bayes risk. Under squared loss, BPN is twice that."""
        return self.acquisition in (None, qBPN, qBayesRisk)

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = history.taken.X
        n, most = len(taken), None if remaining is None else int(remaining)
        check_size(n + (most or 0))
        count = max(least, self._stage_end(n, None if most is None else n + most) - n)
        count = count if most is None else min(count, most)
        stretch: Tensor | None = taken.new_ones(self.measure.dim)
        # While most values are pending, the few that have come are no guide.
        if self.adapts and n < _ADAPTED and 2 * len(history.Y) >= max(n, 2 * _FEWEST_CHOSEN):
            stretch = stretch_if_even(self._fit(history)) if self._by_risk else None
        if stretch is not None:
            return Nodes.of(self._together(taken, count, most, stretch))
        X = self._adapted(history, count - int(_BLIND * count))
        taken, missing = torch.cat([taken, X]), count - len(X)
        blind = default_nodes(self.measure, taken, missing, self.seed, polish=not len(X))
        return Nodes.of(torch.cat([X, blind]))

    def _together(self, taken: Tensor, count: int, most: int | None, stretch: Tensor) -> Tensor:
        """At least ``count`` nodes that are optimised together, for an error that is even.

        The whole budget is planned at the start, and the stages follow that plan until the values
        give a reason to leave it: a place that is harder, or that most inputs hardly matter.
        """
        n, inert = len(taken), stretch.median() >= _INERT
        if most is not None and not self.staged and n + most <= _ADAPTED and self.adapts:
            if inert and n >= most:
                count = most
            elif len(rest := self._rest_of_plan(taken, n + most)) == most:
                return rest[:count]
        return default_nodes(
            self.measure, taken, count, self.seed, stretch=stretch if inert else None
        )

    def _rest_of_plan(self, taken: Tensor, total: int) -> Tensor:
        """The nodes of the best design for ``total`` that are not yet taken, up to rounding."""
        if total not in self._plans:
            self._plans[total] = default_nodes(self.measure, taken[:0], total, self.seed)
        plan = self._plans[total]
        # A run may resume on another machine.
        first = first_close(torch.cat([taken, plan]), _SAME * plan.std(0).nan_to_num(0) + TINY**0.5)
        return plan[first[len(taken) :] >= len(taken)]

    def _stage_end(self, n: int, total: int | None) -> int:
        """The number of nodes after the stage that follows the first ``n``.

        Stages end at 16, 24, 32, 48, 64 and so on, which keeps 8 workers busy.
        """
        per_input = _FIRST_PER_INPUT * self.measure.dim
        if total is None or self.staged:
            first: float = max(_FEWEST_TRUSTED, per_input / 2)
        elif self.adapts and n < _ADAPTED:
            first = min(
                max(_FIRST_SHARE * min(total, _ADAPTED), per_input), total / 2, _ADAPTED / 2
            )
        else:
            return total
        end = _FEWEST if self.acquisition is None else _FEWEST_CHOSEN
        while end < first or end <= (1 + _SMALL) * n:
            end = end * 3 // 2 if end.bit_count() == 1 else end * 4 // 3
        return total if total is not None and total < (1 + _SMALL) * end else end

    def _adapted(self, history: History, count: int) -> Tensor:
        """At most ``count`` nodes that depend on the values."""
        taken, fit = history.taken.X, self._fit(history)
        pending, seed = taken[len(history.done.X) :], self.seed + len(taken)
        if self._by_risk:
            return risk_nodes(fit, pending, count, seed)
        assert self.acquisition is not None
        pool = candidates(fit, pending, count, seed)
        if not len(pool):
            return pool
        acqf = self.acquisition(integral_of(fit).model, self.measure, X_pending=pending)
        return optimal_design(acqf, Empirical(pool), min(count, len(pool)), sequential=True)

    def _fit(self, history: History) -> TableFit:
        """The fit of the values so far. A look at the tolerance and the next stage share it."""
        table = Table(history.done.X, history.Y, history.Yvar, history.precision)
        if not self._last or not _same(self._last[0].table, table):
            self._last[:] = [TableFit(self.inference, table, self.measure)]
        return self._last[0]

    def estimate(self, history: History) -> Result:
        return integral_of(self._fit(history))


def _same(first: Table, second: Table) -> bool:
    """Whether two tables hold equal numbers, with no graph that could tell them apart."""
    return all(
        a.equal(b) and not (a.requires_grad or b.requires_grad)
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else type(a) is type(b) and a == b
        for a, b in zip(first, second)
    )
