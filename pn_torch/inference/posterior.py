"""One calibrated belief about a function, which every other answer is a question to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.process import ROUNDING_FLOOR, Marginal, check_proper
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.distribution import Band, Distribution
from pn_torch.inference.family import Family
from pn_torch.tensors import TINY, as_count, root_sum_of_squares, sum_of

#: Points are predicted in chunks of about this many numbers, for each of their nodes or outputs.
CHUNK = 2**20

# A mean needs no solve, and is quickest in chunks that stay in the processor's cache.
_CACHED = 2**16

# A logarithm may always pass its largest value by this much.
_HEADROOM = 1.5

# A joint draw is exact at this many of its points, and at the others has the right variance.
_ANCHORS = 1024


class Error(NamedTuple):
    """One independent part of the error at ``t`` points: ``scale`` times a Gaussian process.

    Attributes:
        scale: ``[batch] x m x t``, in the user's units.
        marginal: The process at the points, with a batch dimension of 1 for the outputs. ``None``
            stands for one standard normal variable that all points share.
    """

    scale: Tensor
    marginal: Marginal | None = None

    def stddev(self) -> Tensor:
        """``[batch] x m x t``."""
        if self.marginal is None:
            return self.scale.abs()
        least = ROUNDING_FLOOR * self.marginal.prior_variance
        return self.scale.abs() * self.marginal.cross(None).maximum(least).sqrt()


@dataclass(frozen=True, eq=False)
class Pointwise:
    """A posterior at ``t`` points: a ``[batch] x m x t`` mean, plus independent errors."""

    mean: Tensor
    errors: Sequence[Error]

    def stddev(self) -> Tensor:
        """``[batch] x m x t``."""
        return root_sum_of_squares(torch.stack([error.stddev() for error in self.errors]), 0)

    def covariance(self, other: Pointwise, output: int, unit: Tensor | float = 1.0) -> Tensor:
        """``[batch] x t x t'`` for one output. Each side is divided by one or ``t`` units."""
        pairs = [
            (a.scale[..., output, :] / unit, b.scale[..., output, :] / unit, a.marginal, b.marginal)
            for a, b in zip(self.errors, other.errors)
        ]
        shared = [(a, b) for a, b, marginal, _ in pairs if marginal is None]
        total: Any = 0.0
        if shared:
            left, right = (torch.stack(side, -1) for side in zip(*shared))
            total = left @ right.mT
        for a, b, mine, theirs in pairs:
            if mine is not None:
                total = total + a.unsqueeze(-1) * mine.cross(theirs)[..., 0, :, :] * b.unsqueeze(-2)
        return total


class Posterior(ABC):
    """A belief about a function with ``m`` outputs, including the doubt about its own model.

    Attributes:
        dim: The number of inputs.
        signed: ``m`` flags for outputs that keep one sign, and are normal in their logarithm.
        size: The number of observations behind it, which the cost of a point grows with.
    """

    dim: int
    signed: Tensor
    size: int

    @abstractmethod
    def at(self, X: Tensor) -> Pointwise:
        """The belief at ``[batch] x t x d`` points, differentiable in them."""

    def chunks(self, X: Tensor) -> tuple[Tensor, ...]:
        """``t x d`` points in parts that take little memory."""
        return X.split(max(16, CHUNK // max(self.size, len(self.signed))))

    def mean(self, X: Tensor) -> Tensor:
        """The best guess at ``t x d`` points, ``t x m``. It costs less than :meth:`predict`."""
        return torch.cat([self.at(part).mean.mT for part in self.chunks(X)])

    def predict(self, X: Tensor) -> Distribution:
        """The distribution of each of the ``t x m`` values at ``t x d`` points."""
        parts = [(at.mean.mT, at.stddev().mT) for at in map(self.at, self.chunks(X))]
        center, stddev = map(torch.cat, zip(*parts))
        known = stddev.isfinite()
        spread = torch.where(known, 1.0, torch.inf).to(center)
        return Band(center, spread, unit=stddev.where(known, 1.0), signed=self.signed)

    @torch.no_grad()
    def paths(self, X: Tensor, count: int, seed: int = 0, exact: int = _ANCHORS) -> Tensor:
        """``count x t x m`` joint draws of the function at ``t x d`` points.

        Each error is drawn exactly at up to ``exact`` of the points, and carried to the others by
        its conditional mean. What that leaves out is drawn independently, so time and memory
        are linear in ``t``, and every point has its right variance. Outputs are independent.
        """
        random, m = np.random.default_rng(seed), len(self.signed)

        def normal(size: int) -> Tensor:
            return X.new_tensor(random.standard_normal((as_count(count, "count"), m, size)))

        anchors = self.at(X[random.permutation(len(X))[:exact]])
        bases = [None if e.marginal is None else _whitener(e.marginal) for e in anchors.errors]
        shared = [normal(1 if basis is None else basis.shape[-1]) for basis in bases]
        draws = []
        for at in map(self.at, self.chunks(X)):
            check_proper(stddev := at.stddev())
            unit = stddev.clamp_min(TINY)
            total, explained = X.new_zeros(()), X.new_zeros(())
            for error, anchor, basis, z in zip(at.errors, anchors.errors, bases, shared):
                loading = X.new_ones(unit.shape[-1], 1)
                if error.marginal is not None and basis is not None:
                    loading = error.marginal.cross(anchor.marginal)[0] @ basis
                total = total + error.scale / unit * (z @ loading.mT)
                explained = explained + (error.scale / unit * loading.norm(dim=-1)).square()
            total = total + (1 - explained).clamp_min(0).sqrt() * normal(unit.shape[-1])
            total = total / explained.clamp_min(1).sqrt()  # only rounding explains more than all
            band = Band(at.mean.mT, torch.ones_like(unit.mT), unit=unit.mT, signed=self.signed)
            draws.append(band.from_normal(total.mT))
        return torch.cat(draws, 1)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing in it changes


def _whitener(marginal: Marginal) -> Tensor:
    """B with B^T C B = I, for the covariance C, without the directions that rounding decides."""
    unit = marginal.prior_variance[0].sqrt()
    values, vectors = torch.linalg.eigh(marginal.cross(marginal)[0] / unit / unit.unsqueeze(-1))
    kept = values > max(-4 * values[0].item(), len(values) * ROUNDING_FLOOR)
    return vectors[:, kept] * values[kept].rsqrt() / unit.unsqueeze(-1)


class Errors(Protocol):
    """How wrong the members' average may be."""

    def at(self, points: Evaluation, best: ConditionedMarginal) -> list[Error]:
        """The errors at some points, in latent units, given the best member's marginal there."""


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
        errors: The allowance.
    """

    def __init__(
        self,
        members: list[Member],
        allowance: Allowance | None,
        ranked: Candidate,
        ranking: list[tuple[Family, Tensor]],
    ) -> None:
        self.members, self.best, self._ranked = members, members[0].candidate, ranked
        self.data, self.warp = self.best.hypothesis.data, self.best.hypothesis.warp
        self.dim, self.size = self.data.functional.dim, len(self.data.Y)
        self.signed, self.ranking = self.warp.sign != 0, ranking
        self.errors: Any = allowance and allowance(self)

    @property
    def parameters(self) -> float:
        """The effective number of hyperparameters that were fitted to the data."""
        return self._ranked.curvature.parameters

    @property
    def noise(self) -> Tensor:
        """The ``k`` variances of a typical value's noise, in the user's units."""
        slope = self.warp.slope(self.data.Y).abs().median(0).values
        return ((self.best.noise.median() * self.best.scale).sqrt() * slope).square()

    def values(self, latent: Tensor) -> Tensor:
        """The function's values, for ``... x k`` means of the process."""
        return self.warp.values(latent.minimum(self._ceiling) if self.signed.any() else latent)

    @cached_property
    @torch.no_grad()
    def _ceiling(self) -> Tensor:
        """The ``k`` largest logarithms that are believed.

        An exponential magnifies any overshoot beyond the nodes. So the fit may pass the largest
        value by the less, the worse the others had predicted that one.
        """
        largest, rows = self.best.hypothesis.values.max(-1, keepdim=True)
        misses = self.best.left_out.values.gather(-1, rows).abs()
        return (largest + _HEADROOM * (1 + 1 / misses.clamp_min(TINY)))[:, 0]

    def average(self, values: Sequence[Tensor]) -> Tensor:
        """The weighted mean of one ``[batch] x (k or 1) x t`` tensor for each member."""
        return sum_of(m.share.unsqueeze(-1) * value for m, value in zip(self.members, values))

    def mean(self, X: Tensor) -> Tensor:
        def part(points: Evaluation) -> Tensor:
            return self.average([member.candidate(points).mean for member in self.members]).mT

        chunks = X.split(max(_CACHED // max(self.size, len(self.signed)), 256))
        return self.values(torch.cat([part(Evaluation(x)) for x in chunks]))

    def at(self, X: Tensor) -> Pointwise:
        points = Evaluation(X.unsqueeze(-3))
        marginals = [member.candidate(points) for member in self.members]
        latent = self.average([marginal.mean for marginal in marginals])
        errors = self.errors.at(points, marginals[0])
        for member, marginal in zip(self.members, marginals):
            errors.append(Error(member.share.sqrt().unsqueeze(-1) * (marginal.mean - latent)))
        mean = self.values(latent.mT)
        slope = self.warp.slope(mean).mT
        return Pointwise(mean.mT, [error._replace(scale=slope * error.scale) for error in errors])
