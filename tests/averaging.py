"""A strategy that costs next to nothing, for the tests of the loop and the journal."""

import math
from dataclasses import dataclass, field

import torch

import pn_torch as pn
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.strategy import Nodes, Strategy


@dataclass(frozen=True, eq=False)
class Averaging(Strategy):
    """The mean over a Kronecker sequence, with a half-width of 1.96 / n whatever the values are.

    Attributes:
        stage: The size of a stage. ``None`` is the whole budget.
        seen: The histories that ``propose`` was shown.
        looks: The number of values in each estimate.
    """

    measure: pn.Measure = field(default_factory=lambda: pn.Uniform(0, 1))
    seed: int = 0
    costs: tuple = (1.0,)
    stage: int | None = None
    reads_values: bool = False
    seen: list = field(default_factory=list)
    looks: list = field(default_factory=list)

    @property
    def adaptive(self):
        return self.reads_values

    def propose(self, history, least, remaining):
        self.seen.append(history)
        n = len(history.done.X) + len(history.pending.X) + len(history.failed.X)
        count = max(least, self.stage or int((remaining or 16) / min(self.costs)))
        index = torch.arange(n, n + count)
        steps = torch.tensor([2.0, 3, 5, 7], dtype=torch.float64)[: self.measure.unit_dim].sqrt()
        U = torch.outer(index.double() + 1 + self.seed, steps).frac()
        return Nodes(self.measure.from_unit(U), index % len(self.costs))

    def estimate(self, history):
        self.looks.append(n := len(history.Y))
        mean = history.Y.sum(0) / max(n, 1)
        spread = torch.full_like(mean, n**-2 if n else math.inf)
        return pn.Result(
            Distribution(mean, spread),
            model=None,
            X=history.done.X,
            Y=history.Y,
            model_variance=spread,
            method="average",
            diagnostics={"history": history},
        )


def atol_for(n):
    """The tolerance that ``n`` values meet, and no fewer."""
    return 1.9601 / n


def wave(X):
    """Exact in floating point, so that it does not depend on the size of a batch."""
    return X[..., 0] * (1 - X[..., 0])


class Counted:
    """An integrand that keeps its calls, and raises ``error`` at the one numbered ``at``."""

    def __init__(self, f=wave, at=None, error=None):
        self.f, self.at, self.error, self.calls, self.attempts = f, at, error, [], 0

    def __call__(self, X):
        self.attempts += 1
        if self.attempts == self.at:
            raise self.error
        self.calls.append(X.clone())
        return self.f(X)

    @property
    def X(self):
        return torch.cat(self.calls)


def answer(study, trials):
    for trial in trials:
        study.tell(trial.id, wave(trial.x))
