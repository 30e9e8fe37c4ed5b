"""The strategy behind ``integrate``."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pn_torch.design.acquisition import optimal_design
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference import Inference
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.methods.dense.nodes import default_nodes


@dataclass(frozen=True, eq=False)
class Integration(Strategy):
    """Nodes optimised together, and the default inference.

    Attributes:
        measure: What is integrated against.
        seed: Fixes the nodes.
        staged: Whether the run may stop early, so that nodes come in growing stages.
        inference: The options of the fit.
        acquisition: A class such as ``qBPN``, to choose nodes adaptively with the fitted model.
    """

    measure: Measure
    seed: int = 0
    staged: bool = False
    inference: Inference = field(default_factory=Inference)
    acquisition: type | None = None
    costs: tuple[float, ...] = (1.0,)

    @property
    def adaptive(self) -> bool:
        return self.acquisition is not None

    @property
    def noisy(self) -> bool:
        return self.inference.learn_noise

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = history.taken.X
        n, most = len(taken), None if remaining is None else int(remaining)
        check_size(n + (most or 0))
        # Too few values can all miss a feature, so no interval is trusted before this many.
        first = max(16, 4 * self.measure.dim)
        if self.adaptive:
            count = max(least, min(first, (most or 2 * first) // 2) if not n else n // 8, 1)
        elif self.staged or most is None:
            count = max(least, first - n, n // 2)
        else:
            count = most
        count = count if most is None else min(count, most)
        X = default_nodes(self.measure, taken, count, self.seed) if count else taken[:0]
        if self.adaptive and len(X) and len(history.done.X) > 2:
            X = self._adapted(history, taken, X)
        return Nodes.of(X)

    def _adapted(self, history: History, taken: Tensor, default: Tensor) -> Tensor:
        """As many nodes as ``default``, from the acquisition function of the fitted model."""
        assert self.acquisition is not None
        pending = taken[len(history.done.X) :]
        acqf = self.acquisition(self.estimate(history).model, self.measure, X_pending=pending)
        X = optimal_design(acqf, self.measure, len(default), seed=self.seed, maxiter=50)
        X = torch.cat([X, default])
        return X[is_new(X, taken)][: len(default)]

    def estimate(self, history: History) -> Result:
        table = Table(history.done.X, history.Y, history.Yvar, history.precision)
        return self.inference(table, self.measure)
