"""Cached factorisations whose gradients in the hyperparameters are still right.

Values come from a process with frozen hyperparameters, which is fast and can be cached. If a
gradient in the hyperparameters is then asked for, the backward pass repeats the computation with
the live ones. Gradients in anything else, such as candidates, never pay for that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.gp.process import Marginal, Process


class _Deferred(torch.autograd.Function):
    """Zeros that have the gradient of ``compute()`` in ``parameters``."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], like: Tensor, *parameters: Any) -> Tensor:
        ctx.compute = compute
        ctx.save_for_backward(*parameters)
        return like.new_zeros(()).expand_as(like)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        parameters, again = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            value = ctx.compute()
        if not value.requires_grad:
            return (None,) * (2 + len(parameters))
        gradients = torch.autograd.grad(
            value, parameters, upstream, retain_graph=True, create_graph=again, allow_unused=True
        )
        return None, None, *gradients


class Tracked(Process):
    """The ``frozen`` process, with the gradients of ``live()`` in ``parameters``."""

    def __init__(
        self, frozen: Process, live: Callable[[], Process], parameters: Iterable[Tensor]
    ) -> None:
        self.frozen, self.live = frozen, live
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.dim, self.num_outputs = frozen.dim, frozen.num_outputs
        self.noise = self.attach(frozen.noise, lambda process: process.noise)

    def attach(self, value: Tensor, compute: Callable[[Process], Tensor]) -> Tensor:
        """``value``, which is ``compute(frozen)``, with the gradient of ``compute(live())``."""
        if not (self.parameters and torch.is_grad_enabled()):
            return value
        live = self.live
        return value + _Deferred.apply(lambda: compute(live()), value.detach(), *self.parameters)

    def __call__(self, functional: Functional) -> Marginal:
        return _TrackedMarginal(self, functional)


class _TrackedMarginal(Marginal):
    process: Tracked

    def __init__(self, process: Tracked, functional: Functional) -> None:
        self.inner = process.frozen(functional)
        super().__init__(process, functional, self.inner.method)

    def _read(self, name: str) -> Tensor:
        f = self.functional
        return self.process.attach(getattr(self.inner, name), lambda live: getattr(live(f), name))

    @cached_property
    def mean(self) -> Tensor:
        return self._read("mean")

    @property
    def basis(self) -> Tensor:
        return self.inner.basis

    @property
    def prior_variance(self) -> Tensor:
        return self.inner.prior_variance

    @property
    def weights(self) -> Tensor:
        return self._read("weights")

    @cached_property
    def sampling_error(self) -> Tensor:
        error = self.inner.sampling_error
        return self._read("sampling_error") if error.shape[-1] else error

    def cross(self, other: Marginal | None) -> Tensor:
        f = self.functional
        if other is None:
            return self.process.attach(self.inner.cross(None), lambda live: live(f).cross(None))
        assert isinstance(other, _TrackedMarginal)
        g, value = other.functional, self.inner.cross(other.inner)
        return self.process.attach(value, lambda live: live(f).cross(live(g)))
