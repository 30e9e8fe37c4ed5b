"""One calibrated belief about a function, which every other answer is a question to."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate, Curvature, Hypothesis
from pn_torch.inference.data import Data
from pn_torch.inference.distribution import Band, Distribution
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.paths import draw
from pn_torch.inference.warps import Logarithm
from pn_torch.measures import Measure
from pn_torch.tensors import EPS, TINY, as_count, sum_of

#: Points are predicted in chunks of about this many numbers, for each of their nodes or outputs.
CHUNK = 2**20

# A mean needs no solve, and is quickest in chunks that stay in the processor's cache.
_CACHED = 2**16

# A logarithm that has risen as far may always pass its largest value by this much.
_HEADROOM = 1.5

#: A joint draw is exact at this many of its points, and at the others has the right variance.
ANCHORS = 1024


class HeldOut(NamedTuple):
    """``n x m`` values, each as the others predict it, and whether they are noisy."""

    values: Tensor
    predictions: Tensor
    noisy: bool

    def mapped(self, function: Callable[[Tensor], Tensor]) -> HeldOut:
        """That of a function of the outputs."""
        return HeldOut(function(self.values), function(self.predictions), self.noisy)


class Posterior(ABC):
    """A belief about a function with ``m`` outputs, including the doubt about its own model.

    Attributes:
        dim: The number of inputs.
        signed: ``m`` flags for outputs that keep one sign, and are normal in their logarithm.
        size: The number of observations behind it, which the cost of a point grows with.
        held_out: Its own values with their predictions, if it has any.
    """

    dim: int
    signed: Tensor
    size: int
    held_out: HeldOut | None = None

    @abstractmethod
    def at(self, X: Tensor) -> Belief:
        """The belief at ``[batch] x t x d`` points, differentiable in them."""

    @property
    def noise(self) -> Tensor:
        """The ``m`` variances of a typical value's noise, in the user's units."""
        return torch.zeros_like(self.signed, dtype=torch.float64)

    def integral(self, measure: Measure) -> Belief | None:
        """That about the integrals against a probability measure, if it has more than a sum."""
        return None

    def peak(self, output: int) -> Tensor | None:
        """Any peak of an output that even points would miss, as in :class:`~.rules.Focus`."""
        return None

    def holder(self, output: int) -> tuple[Posterior, int]:
        """The smallest part that has the whole belief about an output, and its place there."""
        return self, output

    def chunks(self, X: Tensor) -> tuple[Tensor, ...]:
        """``t x d`` points in parts that take little memory."""
        return X.split(max(16, CHUNK // max(self.size, len(self.signed))))

    def mean(self, X: Tensor) -> Tensor:
        """The best guess at ``t x d`` points, ``t x m``. It costs less than :meth:`predict`."""
        return torch.cat([self.at(part).mean.mT for part in self.chunks(X)])

    def median(self, X: Tensor) -> Tensor:
        """The same, but among the values that each output can take."""
        return self.mean(X)

    def predict(self, X: Tensor) -> Distribution:
        """The distribution of each of the ``t x m`` values at ``t x d`` points."""
        parts = [(at.mean.mT, at.stddev().mT) for at in map(self.at, self.chunks(X))]
        center, stddev = map(torch.cat, zip(*parts))
        known = stddev.isfinite()
        spread = torch.where(known, 1.0, torch.inf).to(center)
        return Band(center, spread, unit=stddev.where(known, 1.0), signed=self.signed)

    @torch.no_grad()
    def paths(
        self, X: Tensor, count: int, seed: int = 0, exact: int = ANCHORS, steep: bool = False
    ) -> Tensor:
        """``count x t x m`` joint draws at ``t x d`` points, with up to ``exact`` anchors."""
        chances = X.new_tensor(np.random.default_rng([seed, 1]).exponential(size=len(X)))
        if len(X) > exact:  # half of them follow the error, which may be confined to a small gap
            stddev = self.predict(X).scale
            chances /= 1 + (stddev / stddev.mean(0).clamp_min(TINY)).amax(-1).nan_to_num(0)
        anchors, chunks = self.at(X[chances.argsort()[:exact]]), map(self.at, self.chunks(X))
        return draw(anchors, chunks, self.signed, as_count(count, "count"), seed, steep)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing in it changes


def ceiling(logarithms: Tensor, residuals: Tensor) -> Tensor:
    """The ``k`` largest logarithms that are believed, given ``k x n`` and their residuals.

    An exponential magnifies any overshoot beyond the nodes. So the fit may pass the largest
    value by the less, the worse the others had predicted that one, or all of them on average:
    nodes that crowd at the top say nothing of an overshoot elsewhere.
    """
    largest, rows = logarithms.max(-1, keepdim=True)
    errors = residuals.abs()
    errors = errors.gather(-1, rows).maximum(errors.mean(-1, True))
    return (largest + headroom(errors, largest - logarithms.median(-1, True).values))[:, 0]


def headroom(errors: Tensor, rise: Tensor) -> Tensor:
    """How far logarithms with such errors may pass their largest value.

    It is less if that has only a small ``rise`` over their median, as on a plateau.
    """
    return rise.clamp(EPS, _HEADROOM) * (1 + 1 / errors.clamp_min(TINY))


class Errors(Protocol):
    """How wrong the members' average may be.

    Attributes:
        loadings: ``k x r``, as in :class:`Error`.
    """

    loadings: Tensor

    def of(self, functional: Functional, best: ConditionedMarginal) -> list[Error]:
        """The errors of a functional in latent units, given the best member's marginal of it."""


#: Makes the errors of a fit, once its members are known.
Allowance: TypeAlias = Callable[["Fitted"], Errors]


class Fitted(Posterior):
    """What ``fit`` returns: weighted processes, with an allowance for all of them being wrong.

    f = warp(sum_j share_j mean_j + error). The error is that of the allowance, plus the
    disagreement between the members.

    Attributes:
        members: The processes, the most probable first. They share their warp.
        best: The first one's candidate.
        ranking: Every family that was fitted, with its theta, the highest score first.
        logarithm: Whether that warp is one.
        errors: The allowance.
    """

    def __init__(
        self,
        members: list[Member],
        allowance: Allowance | None,
        ranked: Candidate,
        ranking: list[tuple[ProcessFamily, Tensor]],
    ) -> None:
        self.members, self.best, self._ranked = members, members[0].candidate, ranked
        self.data, self.warp = self.best.hypothesis.data, self.best.hypothesis.warp
        self.dim, self.size = self.data.functional.dim, len(self.data.Y)
        self.signed, self.ranking = self.warp.sign != 0, ranking
        self.logarithm = isinstance(self.warp, Logarithm)
        self.errors: Any = allowance and allowance(self)

    @property
    def curvature(self) -> Curvature:
        """How far the data have fixed the best family's hyperparameters."""
        return self._ranked.curvature

    @property
    def noise(self) -> Tensor:
        slope = self.warp.slope(self.data.Y).abs().median(0).values
        return ((self.best.noise.median() * self.best.scale).sqrt() * slope).square()

    def peak(self, output: int) -> Tensor | None:
        return self.best.focus.peak

    @cached_property
    def guide(self) -> Fitted:
        """The fit by whose errors nodes are chosen. They do not follow directions in doubt."""
        if self.best.focus.along is None:
            return self
        own = copy.copy(self)
        own.errors = self.errors.as_shown()
        return own

    def given(self, data: Data) -> Fitted:
        """The best member at its parameters and with the same kind of allowance, on other data."""
        best = Hypothesis(self.best.family, data).like(self.best.theta)
        members = [Member(best, torch.ones_like(data.Y[0]))]
        return Fitted(members, type(self.errors), self._ranked, self.ranking)

    def values(self, latent: Tensor) -> Tensor:
        """The function's values, for ``... x k`` means of the process."""
        return self.warp.values(latent.minimum(self._ceiling) if self.logarithm else latent)

    @cached_property
    @torch.no_grad()
    def _ceiling(self) -> Tensor:
        return ceiling(self.best.hypothesis.values, self.best.left_out.values)

    def average(self, values: Sequence[Tensor]) -> Tensor:
        """The weighted mean of one ``[batch] x (k or 1) x t`` tensor for each member."""
        return sum_of(m.share.unsqueeze(-1) * value for m, value in zip(self.members, values))

    def mean(self, X: Tensor) -> Tensor:
        def part(points: Evaluation) -> Tensor:
            return self.average([marginal.mean for marginal in self._marginals(points)]).mT

        chunks = X.split(max(_CACHED // max(self.size, len(self.signed)), 256))
        return self.values(torch.cat([part(Evaluation(x)) for x in chunks]))

    def _marginals(self, points: Evaluation) -> list[ConditionedMarginal]:
        """Each member's. Coordinates can be dear, so those of the best serve where they can."""
        marginals = [self.best(points)]
        for own, _ in self.members[1:]:
            same = own.family.shares_coordinates(self.best.family)
            marginals.append(own.process(marginals[0].functional) if same else own(points))
        return marginals

    def at(self, X: Tensor) -> Belief:
        marginals = self._marginals(points := Evaluation(X.unsqueeze(-3)))
        means = torch.stack([marginal.mean for marginal in marginals], -1)
        shares = torch.stack([member.share for member in self.members], -1).unsqueeze(-2)
        latent = (shares * means).sum(-1)
        gaps = (shares.sqrt() * (means - latent.unsqueeze(-1))).unbind(-1)
        errors = self.errors.of(points, marginals[0])
        # A family's own errors count by its weight, and once for all of its smoothnesses.
        kinds = [member.candidate.family.kind for member in self.members]
        for i, ((own, _), gap) in enumerate(zip(self.members, gaps)):
            errors.append(Error(gap, None, f"{i} {own.family.name}: members"))
            if kinds.index(kinds[i]) == i:
                share = sum_of(m.share for m, kind in zip(self.members, kinds) if kind == kinds[i])
                found = own.family.errors(
                    own.theta[: len(own.family.root)], X.unsqueeze(-3), latent
                )
                errors += [
                    e.times(share.sqrt().unsqueeze(-1))._replace(cause=f"{kinds[i]}: {e.cause}")
                    for e in found
                ]
        # A shape in space is linear in the values, so all outputs share its variable.
        loadings, one = self.errors.loadings, torch.ones_like(self.errors.loadings[:, :1])
        at = Belief(latent, [e._replace(loadings=loadings if e.marginal else one) for e in errors])
        if self.logarithm:  # the mean of a log-normal exceeds the median, which is the estimate
            stddev = at.stddev()
            most = stddev.clamp_max(1e3)  # the lesser of the variance and its root, without a kink
            at = at.plus(
                [Error(stddev * most / (1 + most**8) ** 0.125 / 2, None, "logarithm", one)]
            )
        mean = self.values(latent.mT)
        return at.times(self.warp.slope(mean).mT, mean.mT)


class Wrapped(Posterior):
    """A posterior that answers as another, but for what a subclass changes."""

    def __init__(self, inner: Posterior) -> None:
        self.inner, self.dim, self.signed, self.size = inner, inner.dim, inner.signed, inner.size

    @property
    def noise(self) -> Tensor:
        return self.inner.noise

    def peak(self, output: int) -> Tensor | None:
        return self.inner.peak(output)

    def mean(self, X: Tensor) -> Tensor:
        return self.inner.mean(X)

    def at(self, X: Tensor) -> Belief:
        return self.inner.at(X)
