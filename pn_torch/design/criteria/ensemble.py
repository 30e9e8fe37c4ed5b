"""An ensemble of processes as one Gaussian process."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from pn_torch.functionals import Functional, Term
from pn_torch.gp.process import Marginal, Process


class Pooled(Process):
    """The Gaussian process with the mean and covariance of an equal mixture of processes.

    The members' disagreement counts as variance, so a design seeks to settle it. Under squared
    loss the result is the mixture's exact risk for the best rule that is linear in the new values.

    Args:
        members: A process whose last batch dimension holds the members.
    """

    def __init__(self, members: Process) -> None:
        self.members, self.dim, self.num_outputs = members, members.dim, members.num_outputs
        self.noise = _average(members.noise, 1)

    def __call__(self, functional: Functional) -> Marginal:
        return _PooledMarginal(self, functional)


class _PooledMarginal(Marginal):
    def __init__(self, process: Pooled, functional: Functional) -> None:
        self.members = process.members(functional.map(_for_each_member))
        super().__init__(process, functional, self.members.method)

    @cached_property
    def mean(self) -> Tensor:
        return self.members.mean.mean(-2)

    @cached_property
    def _spread(self) -> Tensor:
        means = self.members.mean
        return (means - self.mean.unsqueeze(-2)) / means.shape[-2] ** 0.5

    @property
    def basis(self) -> Tensor:
        return _average(self.members.basis, 2)

    @property
    def prior_variance(self) -> Tensor:
        return _average(self.members.prior_variance, 1)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return _average(self.members.cross(None), 1) + self._spread.square().sum(-2)
        assert isinstance(other, _PooledMarginal)
        return _average(self.members.cross(other.members), 2) + self._spread.mT @ other._spread


def _average(values: Tensor, event_dims: int) -> Tensor:
    """The mean over the members, unless they share ``values``."""
    return values.mean(-1 - event_dims) if values.ndim > event_dims else values


def _for_each_member(term: Term) -> Term:
    def spaced(value: Any) -> Any:
        return value.unsqueeze(-3) if isinstance(value, Tensor) and value.ndim > 2 else value

    atom = replace(term.atom, X=spaced(term.atom.X))
    return Term(atom, spaced(term.output), spaced(term.coefficient))
