"""What a study needs of a method: where to evaluate next, and what the values say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from pn_torch.estimate.result import Result
from pn_torch.measures import Measure


class Nodes(NamedTuple):
    """``n x d`` points, and for each the index of the simulator that evaluates it."""

    X: Tensor
    source: Tensor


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
    """

    done: Nodes
    Y: Tensor
    Yvar: Tensor | None
    pending: Nodes
    failed: Nodes
    precision: float


class Strategy(Protocol):
    """A method that a study can run. Its answers depend only on its settings and the history.

    Attributes:
        measure: What is integrated against.
        costs: The cost of one evaluation of each simulator, in the units of the budget.
    """

    measure: Measure
    costs: tuple[float, ...]

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        """The next stage: nodes that are worth evaluating before the next look at the result.

        Args:
            history: The run so far. No node in it may be proposed again.
            least: How many nodes are wanted now. Fewer come only if the budget or a finite
                support allows no more, and none at all end the run.
            remaining: The budget that is neither spent nor pending, if there is a budget.
        """
        ...

    def estimate(self, history: History) -> Result:
        """The result from the values so far."""
        ...
