"""The strategy for large budgets: a dense fit on the first nodes, and a sequence for the rest."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.atoms import check_range
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import RISK, Around, History, Nodes
from pn_torch.measures import BATCHES, Empirical, Measure, Mixture, batch_error
from pn_torch.measures.categorical import evened
from pn_torch.measures.scores import factors_of
from pn_torch.methods.dense import Integration, TableFit, integral_of
from pn_torch.methods.dense.repeats import with_repeats
from pn_torch.methods.lattice.combined import CombinedEstimate
from pn_torch.methods.lattice.matching import find_rows, new_rows
from pn_torch.methods.lattice.sequences import SHIFTS, SMALLEST, Lattices, Net, Sequence, Weighted
from pn_torch.tensors import EPS, tensors_in

#: The number of evaluations after which a run moves to a net or to lattices.
SWITCH = 2048
#: The dense fit takes in up to so many nodes of the sequence that make no whole block.
_SPARE = SHIFTS * SMALLEST
#: The most inputs for lattices, whose Jacobian grows with each, and for designed dense nodes.
_FEW_INPUTS = 4
#: Lattices win if the dense fit's residuals are below this share of the values' spread, away from
#: this outermost share of each input, where their Jacobian damps any pole or tail.
_SMOOTH, _OUTERMOST = 1e-3, 0.02
#: On a line, so many nodes adapt before the sequence begins, which is enough to pin down a jump.
_ADAPTED_ON_A_LINE = 128
#: The most inputs that the dense fit of all its nodes is worth. With more it takes fewer nodes.
_DENSE_INPUTS = 16
#: The most coordinates that a stage may hold: 4 GB.
_MOST_ENTRIES = 2**29
#: On a discrete measure nodes repeat. The sequence may hold this many for each evaluation.
_REPEATS = 16


class WithLattices(Around):
    """``dense`` for the first ``switch`` nodes, and a net or lattices after them, in O(n log n).

    Args:
        dense: The default strategy. If it is staged, the sequence doubles from stage to stage.
        switch: The number of dense nodes.
    """

    def __init__(self, dense: Integration, switch: int = SWITCH) -> None:
        super().__init__(dense, dense.measure)
        self.dense, self.staged, self.switch = dense, dense.staged, switch
        self._last_fit: tuple[Tensor, TableFit, Result] | None = None

    @property
    def tolerated_risk(self) -> float:
        return RISK

    def repeats(self, history: History, remaining: float | None) -> Tensor:
        n = len(history.taken.X)
        if (designed := self._designed(None if remaining is None else n + remaining) - n) <= 0:
            return super().repeats(history, remaining)
        return self.dense.repeats(history, remaining and min(remaining, designed))

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        known = history.taken.X
        if remaining is not None and not self.staged:
            self._check_size(len(known) + int(remaining))
        if (room := self.switch - len(known)) > 0:
            return self._first_nodes(history, min(least, room), room, remaining)
        sequence = self._begun(known) or self._suited(history)
        # A stage ends where the sequence has a length of 2^k.
        used = int((find_rows(sequence.first(len(known)).X, known, self.measure) >= 0).sum())
        count = 2 ** (max(used + max(least, 1), self.switch, _SPARE) - 1).bit_length() - used
        if remaining is not None:
            count = min(count, int(remaining)) if self.staged else int(remaining)
        self._check_size(len(known) + count)
        X = self._rest_of_support(known)
        if X is None or len(X) > count:
            X = self._extended(sequence, known, count)[1][:count]
        return Nodes.of(X)

    def _first_nodes(
        self, history: History, least: int, room: int, remaining: float | None
    ) -> Nodes:
        """The dense nodes. In a large run they begin the net, unless designed ones fit better."""
        known, measure = history.taken.X, self.measure
        total = None if remaining is None else len(known) + remaining
        designed = self._designed(total) - len(known)
        if designed > 0:
            nodes = self.dense.propose(history, least, remaining and min(remaining, designed))
            return Nodes(nodes.X[:designed], nodes.fidelity[:designed])
        room = min(room, max(least, len(known))) if self.staged else room
        pool = Net(measure, self.seed).first(self.switch).X
        return Nodes.of(new_rows(pool, known, measure)[:room])

    def _designed(self, total: float | None) -> int:
        """How many nodes the dense strategy chooses. Each is lost to the net."""
        measure, many = self.measure, self.measure.unit_dim > _FEW_INPUTS
        if self.dense.acquisition:
            return self.switch
        if self.staged or total is None:
            return self.switch // 8 if many else self.switch
        if total < 2 * self.switch and not many:
            return self.switch
        if evened(measure) is not measure:  # the net might never meet a rare label
            return self.switch // 8
        return min(_ADAPTED_ON_A_LINE, self.switch // 2) * (self.adaptive and measure.dim == 1)

    def _begun(self, known: Tensor) -> Sequence | None:
        """The sequence that the nodes after the dense ones belong to."""
        later = known[self.switch : self.switch + SMALLEST]
        for sequence in self._sequences() if len(later) else ():
            nodes = sequence.first(2 * self.switch + _SPARE).X
            if (find_rows(later, nodes, self.measure) >= 0).any():
                return sequence
        return None

    def _sequences(self) -> list[Sequence]:
        """The net, and the lattices if they can beat it."""
        factors = factors_of(self.measure)
        finite = all(isinstance(factor, Empirical) for factor in factors)
        jumps = finite or any(isinstance(factor, Mixture) for factor in factors)
        few = self.measure.unit_dim <= _FEW_INPUTS and not (jumps or self.noisy)
        return [kind(self.measure, self.seed) for kind in (Net, Lattices)[: 1 + few]]

    def _suited(self, history: History) -> Sequence:
        """Lattices if the dense fit shows that every output is smooth, and otherwise the net."""
        sequences, count = self._sequences(), len(history.Y)
        if len(sequences) == 1 or 2 * count < self.switch:
            return sequences[0]
        rows = torch.arange(count, device=history.Y.device) < self.switch
        return sequences[_is_smooth(self._fit(history, rows)[0])]

    def estimate(self, history: History) -> Result:
        done, taken, measure = history.done.X, history.taken.X, self.measure
        if len(done) < self.switch + _SPARE:
            return self.dense.estimate(history)
        first = self.switch * _DENSE_INPUTS // max(measure.dim, _DENSE_INPUTS)
        dense = torch.arange(len(done), device=done.device) < max(first, self.switch // 8)
        if (rest := self._rest_of_support(done)) is not None and not len(rest):
            return _exact_sum(self._fit(history, dense)[1], measure, history)
        sequence = self._begun(done) or Net(measure, self.seed)
        nodes = self._extended(sequence, taken, 0)[0]
        rows = find_rows(nodes.X, done, measure)
        # The blocks reach as far as nine in ten of their nodes have come back.
        back = (rows >= 0) | (find_rows(nodes.X, history.failed.X, measure) >= 0)
        score, end = torch.where(back, 1, -9).cumsum(0).max(0)
        size = sum(map(len, sequence.blocks(int(end) + 1 if score > 0 else 0)))

        dense |= dense.new_ones(len(done)).index_fill_(0, rows[rows >= 0], False)
        spare = rows[size:][rows[size:] >= 0]
        dense[spare[spare >= self.switch][:_SPARE]] = True
        fit, result = self._fit(history, dense)
        if size:
            nodes = Weighted(nodes.X[:size], nodes.jacobian[:size])
            result = CombinedEstimate(
                fit, result, dense, history, sequence, nodes, rows[:size]
            ).result()
        unused = f"The gradients are not used, because {len(done):,} values are too many for that."
        flags = result.flags + (unused,) * (history.gradients is not None)
        return replace(result, X=done, Y=history.Y, flags=flags)

    def _fit(self, history: History, rows: Tensor) -> tuple[TableFit, Result]:
        """The dense fit of some of the values, and its result. Later stages reuse them."""
        check_range(self.dense.inference.output_range, history.done.X, history.Y, history.precision)
        table = history.table.map(lambda t: t[rows])
        key = torch.cat(tensors_in(tuple(table)), dim=-1)
        if self._last_fit is None or not self._last_fit[0].equal(key):
            options = replace(self.dense.inference, for_control=self.measure.dim > 1)
            options, (table,) = with_repeats(options, table)
            fit = TableFit(options, table, self.measure)
            self._last_fit = key, fit, integral_of(fit)
        return self._last_fit[1:]

    def _extended(self, sequence: Sequence, known: Tensor, count: int) -> tuple[Weighted, Tensor]:
        """The sequence, far enough to hold ``count`` new nodes, and those nodes."""
        size = len(known) + count
        while True:
            nodes = sequence.first(size)
            new = new_rows(nodes.X, known, self.measure)
            repeats = len(new_rows(nodes.X, known[:0], self.measure)) < size
            if len(new) > count or not repeats or size >= _REPEATS * (len(known) + count):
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


def _is_smooth(fit: TableFit) -> bool:
    """Whether every output's interior values predict each other almost exactly."""
    lower, upper = fit.X.quantile(fit.X.new_tensor([_OUTERMOST, 1 - _OUTERMOST]), dim=0)
    inside = ((lower <= fit.X) & (fit.X <= upper)).all(-1)

    def resolved(fitted: Any) -> bool:
        values = fitted.best.hypothesis.values[:, inside]
        errors = fitted.errors.residuals[:, inside].square().mean(-1).sqrt()
        return not fitted.errors.breaks.any() and bool((errors < _SMOOTH * values.std(-1)).all())

    return bool(fit.groups) and not fit.noisy and all(resolved(g.fitted) for g in fit.groups)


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
