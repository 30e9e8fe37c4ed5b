"""The one list of errors, from which every variance, covariance and draw comes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.gp.process import Marginal
from pn_torch.inference.distribution import Bounded, Distribution, half_width_factor, t_factor
from pn_torch.tensors import TINY, root_sum_of_squares


class Error(NamedTuple):
    """One part of the error of ``t`` components: ``scale`` times a Gaussian process.

    Errors of different causes are independent. Those of one cause are correlated across the
    outputs, by the inner products of their loadings.

    Attributes:
        scale: ``[batch] x m x t``, in the user's units.
        marginal: The process, with a batch dimension of 1 for the outputs. ``None`` stands for one
            standard normal variable, whose shape in space is the ``scale``.
        cause: What the diagnostics call it.
        loadings: ``m x r`` rows of length 1, or 0 for an output that it does not touch. ``None``
            stands for independent outputs.
        side: ``[batch] x t`` normal scores of the chance that a point lies on the high side of a
            jump. Errors that share them have a sum with two values, which only draws show.
    """

    scale: Tensor
    marginal: Marginal | None = None
    cause: str = ""
    loadings: Tensor | None = None
    side: Tensor | None = None

    def stddev(self) -> Tensor:
        """``[batch] x m x t``."""
        if self.marginal is None:
            return self.scale.abs()
        return self.scale.abs() * self.marginal.floored.sqrt()

    def times(self, factor: Tensor | float) -> Error:
        return self._replace(scale=factor * self.scale)


@dataclass(frozen=True, eq=False)
class Belief:
    """``t`` values or integrals of ``m`` outputs: a ``[batch] x m x t`` mean, plus errors.

    Attributes:
        weights: For one integral, the ``m x n`` derivatives of its mean in the values, if known.
        method: How that mean was computed.
        limits: For one integral, the ``2 x m`` limits within which it lies, if any.
    """

    mean: Tensor
    errors: Sequence[Error]
    weights: Tensor | None = field(default=None, kw_only=True)
    method: Method = field(default=Method.CLOSED_FORM, kw_only=True)
    limits: Tensor | None = field(default=None, kw_only=True)

    @cached_property
    def scales(self) -> Tensor:
        """Those of all ``E`` errors, ``E x [batch] x m x t``, so that one call serves them all."""
        return torch.stack(torch.broadcast_tensors(*(error.scale for error in self.errors)))

    @cached_property
    def _units(self) -> Tensor:
        """The standard deviations of their processes, which broadcast to that shape."""
        one = self.mean.new_ones([1] * (self.scales.ndim - 1))
        variances = [e.marginal.floored if e.marginal else one for e in self.errors]
        return torch.stack(torch.broadcast_tensors(one, *variances)[1:]).sqrt()

    def plus(self, errors: Sequence[Error]) -> Belief:
        """The belief with further errors."""
        new = replace(self, errors=[*self.errors, *errors])
        added = (error.scale.expand(1, *self.scales.shape[1:]) for error in errors)
        vars(new)["scales"] = torch.cat([self.scales, *added])
        return new

    def times(self, factor: Tensor | float, mean: Tensor | None = None) -> Belief:
        """The belief with each error times a ``factor``, and with any new ``mean``."""
        scales = factor * self.scales
        errors = [Error(scale, *error[1:]) for scale, error in zip(scales.unbind(), self.errors)]
        new = replace(self, mean=self.mean if mean is None else mean, errors=errors)
        vars(new)["scales"] = scales
        return new

    def stddev(self) -> Tensor:
        """``[batch] x m x t``."""
        return self._stddev

    @cached_property
    def _stddev(self) -> Tensor:
        each = self.scales * self._units
        if each.detach().sum().isfinite():
            return root_sum_of_squares(each, 0)
        unknown = ~each.isfinite()
        return root_sum_of_squares(each.masked_fill(unknown, 0), 0).masked_fill(
            unknown.any(0), torch.inf
        )

    def covariance(self, other: Belief, output: int, unit: Tensor | float = 1.0) -> Tensor:
        """``[batch] x t x t'`` for one output. Each side is divided by one or ``t`` units."""
        left, right = (side.scales.select(-2, output).movedim(0, -1) for side in (self, other))
        if isinstance(unit, Tensor) or unit != 1:
            unit = unit[..., None] if isinstance(unit, Tensor) else unit
            left, right = left / unit, right / unit
        shared = [error.marginal is None for error in self.errors]
        shapes = left.new_tensor(shared, dtype=torch.bool)
        total = left.where(shapes, 0.0) @ right.where(shapes, 0.0).mT
        for i, (a, b) in enumerate(zip(self.errors, other.errors)):
            if a.marginal is not None:
                own = left.narrow(-1, i, 1) * a.marginal.cross(b.marginal).squeeze(-3)
                total = total.addcmul(own, right.narrow(-1, i, 1).mT)
        return total

    def shares(self) -> dict[str, Tensor]:
        """For one integral, each cause's ``m`` shares of the variance."""
        stddev, found = self.stddev()[:, 0].clamp_min(TINY), dict[str, Any]()
        for error in self.errors:
            cause, share = error.cause.rpartition(": ")[2], error.scale[:, 0] / stddev
            found[cause] = found.get(cause, 0) + share.nan_to_num(1).square()
        return found

    def correlation(self) -> Tensor:
        """For one integral, the ``m x m`` correlations of the outputs."""
        return self._correlation.clone()

    @cached_property
    def _correlation(self) -> Tensor:
        stddev = self.stddev().clamp_min(TINY)
        roots = by_cause(self.errors, lambda error: (error.scale / stddev).nan_to_num(0))
        zeros = stddev.new_zeros(len(stddev), len(stddev))
        return sum((root @ root.mT for root in roots.values()), zeros).fill_diagonal_(1)

    def distribution(self, dof: float) -> Distribution:
        """For one integral, Student's t with its variance, or if it has none, the width of t_3."""
        stddev = self.stddev()[:, 0]
        known, factor = stddev.isfinite(), half_width_factor(dof) / t_factor(dof)
        spread = torch.where(known, 1.0, torch.inf).to(stddev)
        unit = (factor * stddev).where(known, 1.0)
        found = Distribution(
            self.mean[:, 0], spread, partial(_matrix, self, spread), dof, unit=unit
        )
        return found if self.limits is None else Bounded.of(found, self.limits)


def _matrix(belief: Belief, spread: Tensor) -> Tensor:
    return belief.correlation().diagonal_scatter(spread)


def by_cause(errors: Sequence[Error], factor: Callable[[Error], Any]) -> dict[str, Tensor]:
    """For each cause, the ``m x r`` sum of its errors' loadings, each times a ``factor``."""
    found: dict[str, Any] = {}
    for error in errors:
        if error.loadings is not None:
            found[error.cause] = found.get(error.cause, 0) + factor(error) * error.loadings
    return found
