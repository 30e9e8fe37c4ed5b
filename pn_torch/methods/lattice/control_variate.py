"""The dense fit as a function that is cheap to evaluate and has a known integral."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.process import Marginal
from pn_torch.measures import Empirical
from pn_torch.methods.dense import TableFit

_CHUNK = 1024
#: A share of the prior variance. Without it, g's integral is rounded as badly as the dense result.
_NUGGET = 1e-11

#: ``t x d`` points, an ``Empirical`` measure, or ``None`` for the fit's own measure.
Target = Tensor | Empirical | None


class ControlVariate:
    """The most probable ordinary GP g of a fit's ``m`` outputs.

    Args:
        fit: The dense fit.
        origin: ``m`` constants to take from g.
        unit: The ``m`` units in which to answer.

    Attributes:
        noise: The ``m`` largest noise variances.
    """

    def __init__(self, fit: TableFit, origin: Tensor, unit: Tensor) -> None:
        self.size, self.groups = len(fit.X), []
        self.offset = (fit.Y.median(0).values - origin) / unit
        self.units, self.scales, self.noise = (torch.zeros_like(unit) for _ in range(3))
        for outputs, _, plain in fit.groups:
            hypothesis, process = plain.hypothesis, plain.process
            noise = plain.noise - process.noise + _NUGGET * process.observed.prior_variance
            seen = Observation(hypothesis.observed, hypothesis.values, noise)
            self.groups.append((outputs, plain.family, Conditioned(process.base, seen)))
            self.offset[outputs] = (hypothesis.warp.origin - origin[outputs]) / unit[outputs]
            self.units[outputs] = hypothesis.warp.unit / unit[outputs]
            self.scales[outputs] = plain.scale * self.units[outputs] ** 2
            self.noise[outputs] = plain.noise.max() * self.scales[outputs]

    def _read(self, target: Target, read: Callable[[Marginal], Tensor], *shape: int) -> Tensor:
        """``m x t x shape``, from ``read``, which gives ``[k] x t x shape`` for each group."""
        t = len(target) if isinstance(target, Tensor) else 1
        found = self.units.new_zeros(len(self.units), t, *shape)
        for outputs, family, process in self.groups:
            found[outputs] = read(process(_functional(family, target)))
        return found

    def __call__(self, X: Tensor) -> Tensor:
        """g at ``t x d`` points, ``t x m``."""
        return torch.cat([self.mean(part) for part in X.split(_CHUNK)])

    def mean(self, target: Target) -> Tensor:
        """``t x m``."""
        return self.offset + self._read(target, lambda marginal: marginal.mean).mT * self.units

    def variance(self, target: Target) -> Tensor:
        """``t x m``."""
        return self._read(target, lambda marginal: marginal.model_variance).mT * self.scales

    def sampling_variance(self) -> Tensor:
        """``m``, the part of the integral's variance from draws, given or from a discretisation."""
        squares = self._read(None, lambda marginal: marginal.sampling_error.square().sum(-1))
        return squares[:, 0] * self.units**2

    def weights(self, target: Target) -> Tensor:
        """``m x t x n`` weights, each output's on its own values."""
        return self._read(target, lambda marginal: marginal.weights, self.size)


def _functional(family: Any, target: Target) -> Any:
    if isinstance(target, Tensor):
        return family.pull(Evaluation(target))
    if target is None:
        return family.over(family.chart.space)
    return family.sum_over(target.points, target.weights)
