"""The strategy for large budgets: a dense fit on the first nodes, and lattices for the rest."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.distribution import Distribution
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import BATCHES, Empirical, Measure, Uniform, batch_error
from pn_torch.methods.dense import Integration, TableFit, integral_of
from pn_torch.methods.lattice.combined import LatticeEstimate
from pn_torch.methods.lattice.matching import find_rows, new_rows
from pn_torch.methods.lattice.nodes import (
    SHIFTS,
    SMALLEST,
    LatticeNodes,
    lattice_nodes,
    whole_lattices,
)
from pn_torch.tensors import EPS

#: The number of evaluations after which a run moves to lattices.
SWITCH = 2048
#: The dense fit takes in up to so many lattice nodes that make no whole lattice.
_SPARE = SHIFTS * SMALLEST
#: The most coordinates that a stage may hold: 4 GB.
_MOST_ENTRIES = 2**29
#: On a discrete measure nodes repeat. The lattices may hold this many for each evaluation.
_REPEATS = 16


class WithLattices(Strategy):
    """``dense`` for the first ``switch`` nodes, and shifted lattices after them, in O(n log n).

    Args:
        dense: The default strategy. If it is staged, the lattices double from stage to stage.
        switch: The number of dense nodes.
    """

    def __init__(self, dense: Integration, switch: int = SWITCH) -> None:
        self.dense, self.staged, self.switch = dense, dense.staged, switch
        self.measure, self.seed, self.costs = dense.measure, dense.seed, dense.costs
        self._last_fit: tuple[Tensor, TableFit, Result] | None = None

    @property
    def adaptive(self) -> bool:
        return self.dense.adaptive

    @property
    def noisy(self) -> bool:
        return self.dense.noisy

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        known = history.taken.X
        if remaining is not None and not self.staged:
            self._check_size(len(known) + int(remaining))
        if (room := self.switch - len(known)) > 0:
            if self._skips_design(remaining):
                pool = self.measure.sample(self.switch, self.seed, "sobol")
                return Nodes.of(new_rows(pool, known, self.measure)[:room])
            nodes = self.dense.propose(
                history, min(least, room), remaining and min(remaining, room)
            )
            return Nodes(nodes.X[:room], nodes.fidelity[:room])
        # A stage ends where all lattices have the same size.
        count = 2 ** (max(max(least, 1) - room, self.switch, _SPARE) - 1).bit_length() + room
        if remaining is not None:
            count = min(count, int(remaining)) if self.staged else int(remaining)
        self._check_size(len(known) + count)
        X = self._rest_of_support(known)
        if X is None or len(X) > count:
            X = self._survey(known, count)[1][:count]
        return Nodes.of(X)

    def _skips_design(self, remaining: float | None) -> bool:
        """On a box, Sobol nodes give as good a control variate, and take no time to choose."""
        large = remaining is not None and remaining >= 2 * self.switch
        return (
            large
            and isinstance(self.measure, Uniform)
            and not (self.staged or self.dense.acquisition)
        )

    def estimate(self, history: History) -> Result:
        done, measure = history.done.X, self.measure
        if len(done) < self.switch + _SPARE:
            return self.dense.estimate(history)
        dense = torch.arange(len(done), device=done.device) < self.switch
        if (rest := self._rest_of_support(done)) is not None and not len(rest):
            return _exact_sum(self._fit(history, dense)[1], measure, history)
        nodes = self._survey(history.taken.X, 0)[0]
        rows = find_rows(nodes.X, done, measure)
        # The lattices reach as far as nine in ten of their nodes have come back.
        back = (rows >= 0) | (find_rows(nodes.X, history.failed.X, measure) >= 0)
        score, end = torch.where(back, 1, -9).cumsum(0).max(0)
        lattices = whole_lattices(int(end) + 1 if score > 0 else 0, done.device)
        size = sum(map(len, lattices))

        dense |= dense.new_ones(len(done)).index_fill_(0, rows[rows >= 0], False)
        spare = rows[size:][rows[size:] >= 0]
        dense[spare[spare >= self.switch][:_SPARE]] = True
        fit, result = self._fit(history, dense)
        if lattices:
            nodes = LatticeNodes(nodes.X[:size], nodes.jacobian[:size])
            result = LatticeEstimate(
                fit, result, dense, history, nodes, rows[:size], lattices
            ).result()
        return replace(result, X=done, Y=history.Y)

    def _fit(self, history: History, rows: Tensor) -> tuple[TableFit, Result]:
        """The dense fit of some of the values, and its result. Later stages reuse them."""
        X, Y = history.done.X[rows], history.Y[rows]
        Yvar = None if history.Yvar is None else history.Yvar[rows]
        key = torch.cat([X, Y] if Yvar is None else [X, Y, Yvar], dim=-1)
        if self._last_fit is None or not self._last_fit[0].equal(key):
            options = replace(self.dense.inference, closed_forms=True)
            fit = TableFit(options, Table(X, Y, Yvar, history.precision), self.measure)
            self._last_fit = key, fit, integral_of(fit)
        return self._last_fit[1:]

    def _survey(self, known: Tensor, count: int) -> tuple[LatticeNodes, Tensor]:
        """The sequence, far enough to hold more than ``count`` new nodes, and those nodes."""
        size = len(known) + count
        while True:
            nodes = lattice_nodes(self.measure, self.seed, size)
            new = new_rows(nodes.X, known, self.measure)
            if len(new) > count or size >= _REPEATS * (len(known) + count):
                return nodes, new
            size *= 2

    def _rest_of_support(self, known: Tensor) -> Tensor | None:
        """The points of an empirical measure that are not ``known``, if one visit is enough."""
        if not isinstance(self.measure, Empirical) or self.noisy:
            return None
        return new_rows(self.measure.points[self.measure.weights > 0], known, self.measure)

    def _check_size(self, n: int) -> None:
        if (entries := n * self.measure.dim) > _MOST_ENTRIES:
            raise ValueError(
                f"The budget is too large: {n:,} nodes in {self.measure.dim} dimensions need "
                f"{8e-9 * entries:,.0f} GB for one copy, and the limit is "
                f"{_MOST_ENTRIES // self.measure.dim:,}. Lower it, or pass rtol or atol."
            )


def _exact_sum(fit: Result, measure: Measure, history: History) -> Result:
    """The result once every point of an empirical measure has a value."""
    X, Y = history.done.X, history.Y

    def rule(part: Any) -> Tensor:
        rows = find_rows(part.points.detach(), X, measure).clamp_min(0)
        return Y.new_zeros(len(Y)).index_add_(0, rows, part.weights.detach())

    weights = rule(measure)
    variance = ((history.precision + 4 * EPS) * weights @ Y.abs()) ** 2
    variance = variance + (0.0 if history.Yvar is None else weights**2 @ history.Yvar)
    error = Y[:0]
    if measure.has_draws:
        error = batch_error(torch.stack([rule(measure.batch(i)) @ Y for i in range(BATCHES)]), 0)
    matrix = partial(torch.addmm, variance.diag(), error.mT, error)
    return replace(
        fit,
        distribution=Distribution(weights @ Y, variance + error.square().sum(0), matrix),
        X=X,
        Y=Y,
        model_variance=torch.zeros_like(variance),
        method="the sum over all points of the measure",
        flags=(),
        rule=partial(torch.kron, weights[None], torch.eye(Y.shape[1]).to(Y)),
    )
