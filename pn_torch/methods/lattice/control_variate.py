"""The dense fit as a function that is cheap to evaluate and has a known integral."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional, as_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.measures import Measure
from pn_torch.models import FunctionalGP
from pn_torch.models.view import split_outputs
from pn_torch.tensors import TINY

_CHUNK = 1024
#: A share of the prior variance. Without it, g's integral is rounded as badly as the dense result.
_NUGGET = 1e-11


class ControlVariate:
    """The posterior g of ``m`` outputs. Those with the same kernel share every solve.

    Args:
        model: The default inference's model: a scaled kernel for each output.
        X: ``n x d`` nodes.
        Y: ``n x m`` values, in the user's units less any constant.
        Yvar: ``n x m`` known noise variances.
        unit: The ``m`` units in which to answer.

    Attributes:
        noise: The ``m`` largest noise variances.
    """

    def __init__(self, model: Any, X: Tensor, Y: Tensor, Yvar: Tensor, unit: Tensor) -> None:
        members = split_outputs(model)
        scales = torch.stack([member.covar_module.outputscale for member in members]).sqrt()
        nuggets = torch.cat([member.likelihood.noise * member.learn_noise for member in members])
        Yvar = (Yvar + nuggets) / scales.square().clamp_min(TINY)
        self.scales = scales / unit
        self.noise = Yvar.amax(0) * self.scales**2
        alike: dict[tuple[Any, ...], list[int]] = {}
        for output, member in enumerate(members):
            kernel = member.covar_module.base_kernel
            forms = [(type(part), getattr(part, "nu", None)) for part in kernel.modules()]
            values = [value for part in kernel.parameters() for value in part.flatten().tolist()]
            alike.setdefault((*forms, *values), []).append(output)
        self.groups: list[tuple[list[int], Process]] = []
        for outputs in alike.values():
            batch, first = (Y / scales).mT[outputs, :, None], members[outputs[0]]
            kernel, noise = first.covar_module.base_kernel, Yvar[:, outputs].amax(-1) + _NUGGET
            shared = FunctionalGP(X, batch, noise, kernel, first.mean_module)
            self.groups.append((outputs, shared.process()))

    def _read(self, target: Functional | Measure, read: Callable[[Marginal], Tensor]) -> Tensor:
        """``m x t x ...``, from ``read``, which gives ``(k or 1) x t x ...`` for each group."""
        rows: dict[int, Tensor] = {}
        for outputs, process in self.groups:
            value = read(process(as_functional(target)))
            rows.update(zip(outputs, value.expand(len(outputs), *value.shape[1:])))
        return torch.stack([rows[output] for output in sorted(rows)])

    def __call__(self, X: Tensor) -> Tensor:
        """g at ``t x d`` points, ``t x m``."""
        return torch.cat([self.mean(Evaluation(part)) for part in X.split(_CHUNK)])

    def mean(self, target: Functional | Measure) -> Tensor:
        """``t x m``."""
        return self._read(target, lambda marginal: marginal.mean).mT * self.scales

    def variance(self, target: Functional | Measure) -> Tensor:
        """``t x m``."""
        return self._read(target, lambda marginal: marginal.variance).mT * self.scales**2

    def sampling_variance(self, measure: Measure) -> Tensor:
        """``m``, the part of the integral's variance from draws, given or from a discretisation."""
        errors = self._read(measure, lambda own: own.sampling_error + 0 * own.mean.unsqueeze(-1))
        return errors.square().sum((-2, -1)) * self.scales**2

    def weights(self, target: Functional | Measure) -> Tensor:
        """``m x t x n`` weights, each output's on its own values."""
        return self._read(target, lambda marginal: marginal.weights.unsqueeze(0))
