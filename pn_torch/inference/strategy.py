"""What a study needs of a method: where to evaluate next, and what the values say."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.failures import Failures
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.measures import Measure

#: The usual ``tolerated_risk``. Nodes that are bolder find the edge sooner, and lose more runs.
RISK = 0.25


class Nodes(NamedTuple):
    """``n x d`` points, and for each the index of the simulator that evaluates it."""

    X: Tensor
    fidelity: Tensor

    @classmethod
    def of(cls, X: Tensor) -> Nodes:
        """Points for a run with one simulator."""
        return cls(X, X.new_zeros(len(X), dtype=torch.long))

    @classmethod
    def by_level(cls, levels: Sequence[Tensor]) -> Nodes:
        """The points of each simulator in turn."""
        labels = [cls.of(X).fidelity + level for level, X in enumerate(levels)]
        return cls(torch.cat(list(levels)), torch.cat(labels))


@dataclass(frozen=True, eq=False)
class History:
    """The state of a run, in the order in which its nodes were handed out.

    Attributes:
        done: The ``n`` nodes that have values.
        Y: Their ``n x m`` values.
        Yvar: The values' noise variances, if any were given.
        pending: Nodes that are being evaluated.
        failed: Nodes that gave no value.
        precision: The relative rounding of the values as they arrived.
        outputs: The outputs' names, if the values came with any.
        gradients: The ``n x m x d`` derivatives of the values, with NaN for those not known.
        failures: Where runs fail, if any has and the strategy has a ``tolerated_risk``.
    """

    done: Nodes
    Y: Tensor
    Yvar: Tensor | None
    pending: Nodes
    failed: Nodes
    precision: float
    outputs: tuple[str, ...] | None = None
    gradients: Tensor | None = None
    failures: Failures | None = None

    @property
    def taken(self) -> Nodes:
        """Every node so far: the done ones, then the pending and the failed."""
        return Nodes(*map(torch.cat, zip(self.done, self.pending, self.failed)))

    @property
    def table(self) -> Table:
        """The nodes that have values, without their gradients."""
        return Table(self.done.X, self.Y, self.Yvar, self.precision)


class Strategy(ABC):
    """A method that a study can run. Its answers depend only on its settings and the history.

    A journal records ``kind``, ``seed``, the measure and the number of simulators, and refuses
    to resume with others.

    Attributes:
        measure: What is integrated against.
        seed: Fixes every random choice.
        costs: The cost of one evaluation of each simulator, in the units of the budget.
        kind: What the values mean, such as ``"integral"`` or ``"log evidence"``.
        log_values: Whether each value is one logarithm, which may be minus infinity. Otherwise
            it is ``m`` finite numbers.
        edge_share: The most of a stage that may move to the edge of a region where runs fail.
    """

    measure: Measure
    seed: int
    costs: tuple[float, ...]
    kind: ClassVar[str] = "integral"
    log_values: ClassVar[bool] = False
    edge_share: ClassVar[float] = 0.0

    @property
    def adaptive(self) -> bool:
        """Whether :meth:`propose` reads the values.

        If so, a run by default asks for a stage only when no node is pending, and with
        ``least=1``. If not, it is shown every node that has not failed as pending. Either way its
        nodes do not depend on the workers, or on when values arrive.
        """
        return True

    @property
    def noisy(self) -> bool:
        """Whether noise is learnt, so that one node may have different values."""
        return False

    @property
    def takes_gradients(self) -> bool:
        """Whether it reads the history's ``gradients``. If not, a study refuses them."""
        return False

    @property
    def tolerated_risk(self) -> float | None:
        """The largest chance of failing that a new node may have, such as :data:`RISK`.

        With one, a study learns where runs fail, moves the nodes of an adaptive strategy out of
        there, and adds what is not known there to the error of an integral.
        """
        return None

    def margin(self, count: int) -> float:
        """How many times within its tolerance a run must be, to stop at ``count`` values."""
        return 1.0

    def repeats(self, history: History, remaining: float | None) -> Tensor:
        """The rows of ``history.done`` to evaluate again, as a stage before the next proposal."""
        return history.done.fidelity[:0]

    @abstractmethod
    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        """The next stage: nodes that are worth evaluating before the next look at the result.

        Args:
            history: The run so far, in which any node may still be pending. None of its nodes
                may be proposed again.
            least: How many nodes are wanted now, even if none has a value yet. The study asks
                again if fewer come, and none at all end the run.
            remaining: The budget that is neither spent nor pending, if there is a budget.
        """

    @abstractmethod
    def estimate(self, history: History) -> Result:
        """The result from the values so far."""


class Around(Strategy):
    """A strategy that runs another, and has that one's traits."""

    def __init__(self, inner: Strategy, measure: Measure) -> None:
        self.inner, self.measure, self.seed, self.costs = inner, measure, inner.seed, inner.costs

    @property
    def adaptive(self) -> bool:
        return self.inner.adaptive

    @property
    def noisy(self) -> bool:
        return self.inner.noisy

    @property
    def takes_gradients(self) -> bool:
        return self.inner.takes_gradients

    def margin(self, count: int) -> float:
        return self.inner.margin(count)
