"""The strategy behind ``integrate``."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from pn_torch.estimate.inference import Inference
from pn_torch.estimate.result import Result
from pn_torch.estimate.strategy import History, Nodes, Strategy
from pn_torch.measures import Measure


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
        n = len(history.done.X) + len(history.pending.X) + len(history.failed.X)
        count = max(least, 16, n // 2) if self.staged or remaining is None else int(remaining)
        count = count if remaining is None else min(count, int(remaining))
        X = self.measure.sample(n + count, self.seed, "sobol")[n:]
        return Nodes(X, torch.zeros(len(X), dtype=torch.long, device=X.device))

    def estimate(self, history: History) -> Result:
        return self.inference(
            history.done.X, history.Y, self.measure, history.Yvar, history.precision
        )
