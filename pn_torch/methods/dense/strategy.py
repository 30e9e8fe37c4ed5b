"""The strategy behind ``integrate``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pn_torch.design.acquisition import optimal_design, qBayesRisk, qBPN
from pn_torch.families.directions import most_directions
from pn_torch.gp.repeats import first_close, first_equal, is_new
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.result import Result
from pn_torch.inference.rules import is_pool
from pn_torch.inference.stages import (
    ADAPTED,
    EXPLORING,
    FIRST_PER_INPUT,
    early_margin,
    first_stage,
    stage_end,
)
from pn_torch.inference.strategy import RISK, History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Empirical, Measure
from pn_torch.methods.dense.adaptive import candidates, is_even, risk_nodes
from pn_torch.methods.dense.data import support_of
from pn_torch.methods.dense.gauss import gauss_grid
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.dense.options import Inference, check_inputs
from pn_torch.methods.dense.probes import changes_regime, tail_probes
from pn_torch.methods.dense.repeats import (
    ON_SUPPORT,
    is_scattered,
    may_repeat,
    repeats,
    repeats_on_support,
    representative,
    with_repeats,
)
from pn_torch.methods.dense.result import integral_of
from pn_torch.tensors import TINY, map_tensors

# Probes may take the exploring share, or up to half of a stage if that is this share of the budget.
_PROBED = 1 / 8

# The least first stage: under a user's criterion, by default, and if its interval may end the run.
_FEWEST_CHOSEN, _FEWEST, _FEWEST_TRUSTED = 4, 8, 16

# A fit may guide the run until there are so many times its values, unless there are so few
# inputs that each stage resolves much more.
_REUSED, _REFITTED = 2, 2

# A repeat may wait for more nodes to resolve the function: twice the first stage, or so many.
_WAITED = 48

# The evaluations beyond a finite support from which some may be repeats.
_SPARE = 2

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
    _fits: list[TableFit] = field(default_factory=list, init=False, repr=False)
    _guides: list[tuple[Tensor, TableFit]] = field(default_factory=list, init=False, repr=False)

    # Where runs fail, the region's mass rules the integral's error.
    edge_share = 0.5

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
    def tolerated_risk(self) -> float:
        return RISK

    @property
    def takes_gradients(self) -> bool:
        return True

    @property
    def _by_risk(self) -> bool:
        """Whether the nodes minimise the Bayes risk. Under squared loss, BPN is twice that."""
        return self.acquisition in (None, qBPN, qBayesRisk)

    def margin(self, count: int) -> float:
        # An exact sum must wait for its repeats.
        return math.inf if count == support_of(self.measure) else early_margin(count)

    def _is_guided(self, history: History) -> bool:
        """Whether the values decide on the next stage. They do not while most are pending."""
        n, fewest = len(history.taken.X), min(_FEWEST_CHOSEN, support_of(self.measure))
        return self.adapts and n < ADAPTED and 2 * len(history.Y) >= max(n, 2 * fewest)

    def _is_scattered(self, history: History, total: int | None) -> bool:
        """Whether the next nodes should be representative. With noise, a long run asks too."""
        long = self.adapts and 2 * len(history.Y) >= len(history.taken.X) >= ADAPTED
        asks = self._is_guided(history) or (long and self._table(history)[0].learn_noise)
        return self._by_risk and asks and is_scattered(self._guide(history, total))

    def repeats(self, history: History, remaining: float | None) -> Tensor:
        tried, support = torch.cat([history.done.X, history.failed.X]), support_of(self.measure)
        whole = support <= len(tried) and len(history.Y)
        if whole and may_repeat(history) and len(first_equal(tried).unique()) == support:
            return repeats_on_support(self._fit(history))
        if not (self._is_guided(history) and may_repeat(history)):
            return super().repeats(history, remaining)
        n = len(history.taken.X)
        if n < min(_FEWEST, support_of(self.measure)):  # so few values of anything look rough
            return super().repeats(history, remaining)
        total = None if remaining is None else n + int(remaining)
        if total and 0 <= total - support_of(self.measure) < _SPARE:  # an exact sum is worth more
            return super().repeats(history, remaining)
        waited = n >= min(2 * self._stage_end(0, total), _WAITED)
        last = self.staged or waited or self._stage_end(n, total) >= (total or 0)
        fit = self._guide(history, total)
        # A fit of the first rows does not know of the repeats since.
        spent = torch.cat([history.done.X[len(fit.table.X) :], history.failed.X])
        return repeats(fit, spent, last)

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = history.taken.X
        n, most = len(taken), None if remaining is None else int(remaining)
        check_size(n + (most or 0))
        count = max(least, self._stage_end(n, None if most is None else n + most) - n)
        count = count if most is None else min(count, most)
        total = None if most is None else n + most
        planned = self._by_risk and not self.staged
        if self._is_scattered(history, total):
            # Nodes that went after large noisy values would give those less weight.
            fit, end = self._guide(history, total), total if total and planned else n + count
            X = torch.cat([taken, representative(fit.probability, taken, end, self.seed)[:count]])
            return self._revisited(history, self._together(X, n + count, None), count)
        if n >= support_of(self.measure) or not self._is_guided(history):
            return self._revisited(history, self._together(taken, n + count, total), count)
        fit, exploring = self._guide(history, total), int(EXPLORING * count)
        if total and planned and (grid := gauss_grid(fit, n, total)) is not None:
            return Nodes.of(grid[is_new(grid, taken)])
        probes = min(count // 2, max(exploring, int(_PROBED * (total or n))))
        X = torch.cat([taken, tail_probes(fit, taken, probes, self.seed + n, spare=probes)])
        if self._by_risk and not changes_regime(fit) and is_even(fit):
            return Nodes.of(self._together(X, n + count, total)[n:])
        adapted = self._adapted(history, X, count - max(exploring, len(X) - n))
        X, missing = torch.cat([X, adapted]), n + count - len(X) - len(adapted)
        rest = default_nodes(self.measure, X, missing, self.seed, polish=not len(adapted))
        return Nodes.of(torch.cat([X[n:], rest]))

    def _revisited(self, history: History, X: Tensor, count: int) -> Nodes:
        """The new nodes of ``X``. If a finite support has run out, some of its points come again.

        With noise they fill the stage. A run that sees no values looks for noise with a few.
        """
        n, support = len(history.taken.X), support_of(self.measure)
        if len(X) < n + count and math.isfinite(support):
            few = min(int(support) + ON_SUPPORT, n + count) * (not self.adapts)
            if (end := n + count if self._table(history)[0].learn_noise else few) > len(X):
                X = torch.cat([X, self.measure.sample(end, self.seed, "sobol")[len(X) :].detach()])
        return Nodes.of(X[n:])

    def _is_planned(self, total: int) -> bool:
        """Whether all nodes of a budget are placed together at the start, and come in stages."""
        return self.adapts and not self.staged and total <= ADAPTED

    def _together(self, taken: Tensor, end: int, total: int | None) -> Tensor:
        """``taken``, and up to ``end`` nodes that are optimised together, for an even error.

        They continue the plan for the ``total``, unless a stage has left it for more than probes.
        """
        n = len(taken)
        if total is not None and self._is_planned(total):
            if total not in self._plans:
                self._plans[total] = default_nodes(self.measure, taken[:0], total, self.seed)
            plan = self._plans[total]
            # A run may resume on another machine, so nodes are the same up to rounding.
            rounding = _SAME * plan.std(0).nan_to_num(0) + TINY**0.5
            rows = first_close(torch.cat([plan, taken]), rounding)[len(plan) :]
            if len(plan) == total and (rows >= total).sum() <= EXPLORING * n:
                left = plan.new_ones(total, dtype=torch.bool).index_fill(
                    0, rows[rows < total], False
                )
                return torch.cat([taken, plan[left]])[:end]
        return torch.cat([taken, default_nodes(self.measure, taken, end - n, self.seed)])

    def _stage_end(self, n: int, total: int | None) -> int:
        """The number of nodes after the stage that follows the first ``n``."""
        per_input = FIRST_PER_INPUT * self.measure.dim
        if total is None or self.staged:
            first: float = max(_FEWEST_TRUSTED, per_input / 2)
        elif self.adapts and n < ADAPTED:
            first = first_stage(per_input, total)
        else:
            return total
        return stage_end(n, total, first, _FEWEST if self.acquisition is None else _FEWEST_CHOSEN)

    def _adapted(self, history: History, taken: Tensor, count: int) -> Tensor:
        """At most ``count`` nodes beside ``taken`` that depend on the values."""
        fit, pending = self._latest(history), taken[len(history.done.X) :]
        seed = self.seed + len(history.taken.X)
        if self._by_risk:
            return risk_nodes(fit, pending, count, seed)
        assert self.acquisition is not None
        pool = candidates(fit, pending, count, seed)
        if not len(pool):
            return pool
        acqf = self.acquisition(integral_of(fit).model, self.measure, X_pending=pending)
        return optimal_design(acqf, Empirical(pool), min(count, len(pool)), sequential=True)

    def _guide(self, history: History, total: int | None) -> TableFit:
        """The fit that decides on the next stage.

        In many inputs, more values seldom change the verdict that the error is even. So the first
        stage's fit serves again for as long as it foresees them, and they could show no further
        direction.
        """
        if self._guides and self._guides[0][0] is history.Y:
            return self._guides[0][1]
        first, fit = self._stage_end(0, total), None
        planned = self.measure.dim > _REFITTED and self._by_risk and not self.staged
        ranks = {most_directions(n, self.measure.dim) for n in (first, len(history.Y))}
        if planned and first < len(history.Y) <= _REUSED * first and len(ranks) == 1:
            early, later = self._fit(history, first), (history.done.X[first:], history.Y[first:])
            fit = early if early.foresees(*later) and is_even(early) else None
        self._guides[:] = [(history.Y, fit or self._latest(history))]
        return self._guides[0][1]

    def _latest(self, history: History) -> TableFit:
        """The fit of all values. Repeats at the end that agree leave the one before as it was."""
        options, (X, Y, Yvar, *_) = self._table(history)
        if options.learn_noise or Yvar is not None and Yvar.any():
            return self._fit(history)
        return self._fit(history, int(first_equal(torch.cat([X, Y], -1)).max()) + 1)

    def _table(self, history: History) -> tuple[Inference, Table]:
        """The values, and how to fit them in the light of any repeats."""
        table = Table(history.done.X, history.Y, history.Yvar, history.precision)
        options, (table,) = with_repeats(self.inference, table)
        return options, table

    def _fit(self, history: History, rows: int | None = None) -> TableFit:
        """That of the first ``rows`` values. A look at the tolerance and a stage share it."""
        options, table = self._table(history)
        table = Table(*map_tensors((*table[:-1], history.gradients), lambda t: t[:rows]))
        alike = (fit for fit in self._fits if fit.options.learn_noise == options.learn_noise)
        if not (fit := next((fit for fit in alike if _same(fit.table, table)), None)):
            charts = self._fits[-1].charts if self._fits else None
            fit = TableFit(options, table, self.measure, None, charts)
            self._fits[:] = [*self._fits[-1:], fit]
        return fit

    def estimate(self, history: History) -> Result:
        return integral_of(self._fit(history))


def _same(first: Table, second: Table) -> bool:
    """Whether two tables hold equal numbers, with no graph that could tell them apart."""
    return all(
        a.nan_to_num(TINY).equal(b.nan_to_num(TINY)) and not (a.requires_grad or b.requires_grad)
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else type(a) is type(b) and a == b
        for a, b in zip(first, second)
    )
