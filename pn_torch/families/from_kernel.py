"""Any GPyTorch kernel as a family."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, PeriodicKernel, ScaleKernel
from torch import Tensor

from pn_torch.embeddings import Method, make_exact
from pn_torch.embeddings.outputs import num_outputs
from pn_torch.embeddings.registry import active_inputs
from pn_torch.families.base import Family
from pn_torch.families.setting import Setting
from pn_torch.families.stationary import Stationary
from pn_torch.functionals import Integral
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.quadrature import points_in

# The prior standard deviation of a parameter that has no prior of its own, in its free coordinate.
_WIDTH = 1.5

# The first values of a parameter, within two standard deviations: the usual number, and that for
# the parameters whose likelihood has many narrow modes.
_COARSE, _FINE, _PERIODS = 4, 256, ("raw_period_length", "raw_mixture_means")

# A mixture of scales would take a double sum over a factor's points for each scale.
_LONG = 256


class _Parameter(NamedTuple):
    """One of a kernel's parameters, as a function of a free coordinate that is 0 at its value.

    That coordinate is a logit between two bounds, a logarithm beside one, and else linear.
    """

    path: str
    name: str
    value: Tensor
    constraint: Any

    def at(self, t: Tensor) -> Tensor:
        lower, upper = (
            getattr(self.constraint, name, t.new_tensor(end)).to(t)
            for name, end in (("lower_bound", -torch.inf), ("upper_bound", torch.inf))
        )
        if lower.isfinite().all() and upper.isfinite().all():
            logit = ((self.value - lower) / (upper - lower)).logit(1e-6)
            return lower + (upper - lower) * (logit + t).sigmoid()
        for bound in (lower, upper):
            if bound.isfinite().all():
                return bound + (self.value - bound) * t.exp()
        return self.value + self.value.abs().clamp_min(1) * t

    def raw(self, t: Tensor) -> Tensor:
        value = self.at(t.view_as(self.value))
        return value if self.constraint is None else self.constraint.inverse_transform(value)


@dataclass(frozen=True, eq=False, kw_only=True)
class FromKernel(Family):
    """The extra parameters are those of the kernel that require a gradient, standardised.

    Attributes:
        given: The kernel, at the values around which to search.
        title: What the diagnostics call it.
    """

    given: Kernel
    title: str

    is_given = True

    @staticmethod
    def checked(kernel: Kernel) -> Kernel:
        """A copy of ``kernel`` in float64, unless it is not one kernel for one output."""
        if num_outputs(kernel) > 1 or kernel.batch_shape:
            raise ValueError(
                f"A family's kernel is for one output, but this {type(kernel).__name__} has "
                "several, or a batch shape. Pass the kernel of the inputs alone."
            )
        return copy.deepcopy(kernel).double()

    @classmethod
    def of(cls, kernel: Kernel, setting: Setting, taken: Set[str]) -> FromKernel:
        """The family of ``kernel``, under a name that is not ``taken``."""
        name = type(kernel).__name__
        titles = (f"{name} {i}" if i > 1 else name for i in count(1))
        given, chart = copy.deepcopy(kernel).to(setting.X), setting.charts.given
        _start_lengthscales(given, chart.lengthscale)
        return cls(setting, chart, given=given, title=next(t for t in titles if t not in taken))

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.title

    name = kind

    @cached_property
    def has_embeddings(self) -> bool:  # type: ignore[override]
        space = self.chart.space
        most = Method.CLOSED_FORM if points_in(space) > _LONG else Method.LINE_RULE
        return make_exact(self.given, Integral(space))[1] <= most

    @property
    def lengthscale(self) -> Tensor:
        return self.chart.lengthscale[:0]

    @cached_property
    def _free(self) -> list[_Parameter]:
        def found() -> Iterator[_Parameter]:
            for full, raw, constraint in self.given.named_parameters_and_constraints():
                value = raw.detach() if constraint is None else constraint.transform(raw.detach())
                if raw.requires_grad:
                    path, _, name = full.rpartition(".")
                    yield _Parameter(path, name, value, constraint)

        return list(found())

    @cached_property
    def _prior(self) -> tuple[Tensor, Tensor]:
        """The means and deviations of the free coordinates, under any priors of the kernel."""
        t = torch.linspace(-10, 10, 2001).to(self.lengthscale)
        moments = [t.new_zeros(2, 0)]
        for own in self._free:
            name = own.name.removeprefix("raw_") + "_prior"
            prior = getattr(self.given.get_submodule(own.path), name, None)
            grid = t.view(-1, *[1] * own.value.ndim)
            logs, values = -((grid / _WIDTH) ** 2) / 2 + 0 * own.value, own.at(grid)
            if prior is not None:
                inside = prior.support.check(values)
                logs = prior.log_prob(values.where(inside, prior.mean)).where(inside, -torch.inf)
                logs = logs + torch.gradient(values, dim=0)[0].abs().log()
            weights = logs.reshape(len(t), -1).softmax(0)
            mean = t @ weights
            moments.append(torch.stack([mean, (t**2 @ weights - mean**2).clamp_min(1e-6).sqrt()]))
        mean, stddev = torch.cat(moments, -1)
        return mean, stddev

    def extra_root(self) -> Tensor:
        return torch.ones_like(self._prior[0]).diag()

    def _raw(self, theta: Tensor) -> Iterator[tuple[_Parameter, Tensor]]:
        free = self._prior[0] + self._prior[1] * self.split(theta)[1]
        parts = free.split([own.value.numel() for own in self._free])
        return ((own, own.raw(t)) for own, t in zip(self._free, parts))

    def kernel(self, theta: Tensor) -> Kernel:
        kernel = _shallow(self.given)
        for own, raw in self._raw(theta):
            module = kernel.get_submodule(own.path)
            delattr(module, own.name)
            setattr(module, own.name, raw)
        return kernel

    @torch.no_grad()
    def module(self, theta: Tensor) -> Kernel:
        kernel = copy.deepcopy(self.given)
        for own, raw in self._raw(theta):
            getattr(kernel.get_submodule(own.path), own.name).copy_(raw)
        return kernel

    def roughest(self, theta: Tensor) -> tuple[ProcessFamily, Tensor]:
        """A Matérn-1/2 kernel with the usual lengthscales, and the same noise."""
        rest = theta[len(self.extra_root()) :]
        zeros = torch.zeros_like(self.chart.lengthscale)
        return Stationary(self.setting, self.chart, 0.5), torch.cat([zeros, rest])

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        """The given values, and each parameter moved by itself; a period in many small steps."""
        given = -self._prior[0] / self._prior[1]
        periods = [own.name in _PERIODS for own in self._free for _ in range(own.value.numel())]
        rows = [given.unsqueeze(0)]
        for step, is_period in zip(torch.eye(len(given)).to(given), periods):
            moves = (3 * torch.linspace(-1, 1, _FINE if is_period else _COARSE)).sinh() / 5
            rows.append(given + moves.to(given).unsqueeze(-1) * step)
        given = torch.cat(rows)
        return torch.nn.functional.pad(given, (0, int(self.setting.learn_noise)))


def _shallow(module: Any) -> Any:
    """A copy with new modules but the same tensors, detached. A deep one would rule a search."""
    new = object.__new__(type(module))  # copy.copy of a kernel would share its very __dict__
    vars(new).update(vars(module))
    new._parameters = {
        name: p if p is None else p.detach() for name, p in module._parameters.items()
    }
    new._modules = {
        name: own if own is None else _shallow(own) for name, own in module._modules.items()
    }
    new._buffers = dict(module._buffers)
    return new


def _start_lengthscales(kernel: Kernel, typical: Tensor) -> None:
    """Set the lengthscales that are still GPyTorch's default, which knows no units, to typical."""
    own = typical[active_inputs(kernel, len(typical))]
    for part in [*kernel.children(), *getattr(kernel, "kernels", ())]:
        if isinstance(part, Kernel):
            # A ScaleKernel shows its child's active_dims as its own.
            _start_lengthscales(part, typical if isinstance(kernel, ScaleKernel) else own)
    raw = getattr(kernel, "raw_lengthscale", None)
    # A periodic kernel's lengthscale has no unit.
    if raw is None or raw.any() or not raw.requires_grad or isinstance(kernel, PeriodicKernel):
        return
    value = own if len(own) == raw.numel() else own.log().mean().exp()
    if kernel.raw_lengthscale_constraint.check(value):
        kernel.lengthscale = value
