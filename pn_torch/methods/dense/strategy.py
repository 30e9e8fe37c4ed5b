"""The strategy behind ``integrate``."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pn_torch.design.acquisition import optimal_design
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.methods.dense.adaptive import risk_nodes
from pn_torch.methods.dense.inference import Inference, TableFit
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.dense.result import integral_of

# The share of each later stage that does not depend on the values.
_BLIND = float(os.environ.get("BLIND", 0.25))

# Beyond this many nodes, none depends on the values.
_ADAPTED = 512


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

    @property
    def adaptive(self) -> bool:
        return self.adapts

    @property
    def noisy(self) -> bool:
        return self.inference.learn_noise

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = history.taken.X
        n, most = len(taken), None if remaining is None else int(remaining)
        check_size(n + (most or 0))
        count = max(least, self._stage_end(n, None if most is None else n + most) - n)
        count = count if most is None else min(count, most)
        X = taken[:0]
        if self.adapts and n < _ADAPTED and len(history.Y) > 2:
            X = self._adapted(history, count - int(_BLIND * count))
        if len(X) < count:
            blind = default_nodes(
                self.measure, torch.cat([taken, X]), count - len(X), self.seed, polish=not len(X)
            )
            X = torch.cat([X, blind])
        return Nodes.of(X)

    def _stage_end(self, n: int, total: int | None) -> int:
        """The number of nodes at the end of the stage that follows the first ``n``."""
        d, open_ended = self.measure.dim, self.staged or total is None
        if not open_ended and (not self.adapts or n >= _ADAPTED):
            assert total is not None
            return total
        # Too few values can all miss a feature, so no interval is trusted before this many.
        first = max(16, 4 * d)
        if total is not None and not open_ended:
            first = min(
                max(total * float(os.environ.get("FIRST", 0.25)), 4 * d), total / 2, _ADAPTED / 4
            )
        end = 8
        while end < first or end < 1.15 * n + 1:
            end = end * 3 // 2 if end.bit_count() == 1 else end * 4 // 3
        return total if total is not None and total < 1.15 * end else end

    def _adapted(self, history: History, count: int) -> Tensor:
        """At most ``count`` nodes that depend on the values."""
        taken, fit = history.taken.X, self._fit(history)
        pending, X = taken[len(history.done.X) :], taken[:0]
        if not fit.groups:
            return X
        if self.acquisition is not None:
            acqf = self.acquisition(integral_of(fit).model, self.measure, X_pending=pending)
            X = optimal_design(acqf, self.measure, count, seed=self.seed, maxiter=50)
            return X[is_new(X, taken)]
        return risk_nodes(fit, pending, count, self.seed + len(taken))

    def _fit(self, history: History) -> TableFit:
        table = Table(history.done.X, history.Y, history.Yvar, history.precision)
        return TableFit(self.inference, table, self.measure)

    def estimate(self, history: History) -> Result:
        return integral_of(self._fit(history))
