"""What the design problems beyond Gaussian processes have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from torch import Tensor

#: u(e, x, y): how useful the outcome ``y`` of the experiment ``e`` is when the state is ``x``.
Utility: TypeAlias = Callable[[Any, Tensor, Tensor], Tensor]

Value = TypeVar("Value", bound=Any)


class DesignProblem(ABC, Generic[Value]):
    """A prior on states x, a likelihood of outcomes y for each experiment e, and a loss l.

    Source: Oates et al., *Optimality Criteria for Probabilistic Numerical Methods*.
    """

    @abstractmethod
    def bayes_risk(self, experiment: Any) -> Value:
        """E min_a E[l(x, a) | y], the BDT criterion (Equations 3 and 4)."""

    @abstractmethod
    def bpn(self, experiment: Any) -> Value:
        """E l(x, x') for two independent draws from the posterior (Equations 10 and 12)."""

    @abstractmethod
    def information_gain(self, experiment: Any) -> Value:
        """The expected Kullback-Leibler divergence of the posterior from the prior, in nats."""

    @abstractmethod
    def bed(self, experiment: Any, utility: Utility) -> Value:
        """-E u(e, x, y), the general criterion (Equation 7)."""

    def criterion(self, experiment: Any, which: str | Utility) -> Value:
        """Any of the above, so that smaller is better.

        Args:
            experiment: The experiment.
            which: ``"bayes_risk"``, ``"bpn"``, ``"information_gain"`` (negated) or a utility.
        """
        match which:
            case "bayes_risk":
                return self.bayes_risk(experiment)
            case "bpn":
                return self.bpn(experiment)
            case "information_gain":
                return -self.information_gain(experiment)
        if not callable(which) or getattr(which, "__self__", None) is self:
            raise ValueError(
                "The criterion must be 'bayes_risk', 'bpn', 'information_gain' or a utility "
                f"u(e, x, y), but is {which!r}."
            )
        return self.bed(experiment, which)
