"""Functions that are nearly sums of functions of one input, however wiggly each of those is.

Under a product kernel an input matters little only if its lengthscale is long, which also makes its
effect nearly linear. Here each input has a weight of its own, and an interaction of j inputs has
the product of j weights (Sloan and Woźniakowski, 1998).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import rule
from pn_torch.embeddings.separable import Factor, factors_of, multiply
from pn_torch.families.base import Family, shared_and_own
from pn_torch.families.gram import product_form
from pn_torch.families.setting import Setting
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import ClosedForm
from pn_torch.kernels.matern import decay, matern, rounded_distance
from pn_torch.tensors import Array, on_host

# The weights' logits: their prior median, and the standard deviations of a shared and an own part.
LOGIT, _SHARED, _OWN = -2.0, 2.0, 1.5

# The prior median of a lengthscale, over that in one dimension.
_LONGER = 1.5

# Changes of the log lengthscales and of the logits that are tried first.
_STARTS = ((0.0, -2.0), (0.0, 1.0), (-1.0, -2.0), (-1.0, 1.0))

# Entries computed at a time, so that temporaries stay in the processor's cache.
_CACHED = 2**16


class WeightedKernel(Kernel):
    """k(x, x') = prod_i (1 - w_i + w_i k_i(x_i, x'_i)), for the factors k_i of ``base_kernel``."""

    is_level = True

    def __init__(self, base_kernel: Kernel, weights: Tensor) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.register_buffer("weights", weights)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        nu, blur = getattr(self.base_kernel, "nu", None), getattr(self.base_kernel, "blur", 0.0)
        unit = self.base_kernel.lengthscale.to(x1) / math.sqrt(2 * nu if nu else 0.5)
        origin = x2.detach().flatten(end_dim=-2)[:1].sum(0)
        a, b = (x1 - origin) / unit, (x2 - origin) / unit
        a, b = (t.mT.contiguous().mT for t in (a, b))  # each input is read by itself
        a, b = (a, b) if diag else (a.unsqueeze(-2), b.unsqueeze(-3))
        a, b = (t.movedim(-1, 0) for t in torch.broadcast_tensors(a, b))
        step = max(_CACHED // max(a[0].numel(), 1), 1)

        def group(x: Tensor, y: Tensor, w: Tensor, rest: Tensor) -> Tensor:
            r = rounded_distance(x, y, blur) if blur else (x - y).abs_()
            k = matern(nu, r) if nu else decay(r * r)
            return reduce(torch.mul, (k * w).add_(rest).unbind(0))

        weights = self.weights.view(-1, *[1] * (a.ndim - 1))
        return reduce(torch.mul, map(group, *(t.split(step) for t in (a, b, weights, 1 - weights))))


class WeightedFactor(Factor):
    """1 - w + w k. The measure is a probability, so the constant integrates to itself."""

    def __init__(self, factor: Factor, weight: Tensor) -> None:
        self.factor, self.weight = factor, weight

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        return 1 - self.weight + self.weight * self.factor.value(x, y)

    def scales(self) -> tuple[float, float]:
        return self.factor.scales()

    def __call__(self, pair: Pair) -> Tensor:
        constant = not any(pair.a.order + pair.b.order)
        return constant * (1 - self.weight) + self.weight * self.factor(pair)


@rule(WeightedKernel)
def _embed(kernel: WeightedKernel, pair: Pair) -> Tensor:
    if pair.is_value:
        return kernel.forward(pair.a.X, pair.b.X)
    factors = factors_of(kernel.base_kernel, pair.dim)
    return multiply(list(map(WeightedFactor, factors, kernel.weights)), pair)


class Additive(Family):
    """The extra parameters are the logits of the ``d`` weights."""

    label = "with weighted inputs"
    optional = refines = True

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        independent = 1 < setting.X.shape[-1] == len(setting.chart.space.blocks())
        for log in setting.logarithms if independent else ():
            yield from cls.ladder(setting, setting.chart, log)

    def extra_root(self) -> Tensor:
        return shared_and_own(self.lengthscale, _SHARED, _OWN, self.chart.corners.inputs)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return WeightedKernel(kernel, (LOGIT + extra).sigmoid())

    def closed_form(self, Z: Array) -> ClosedForm:
        return product_form(Z, self.nu, on_host(self.lengthscale), LOGIT)

    @cached_property
    def lengthscale(self) -> Tensor:
        """Those of a function of one input, as the weights take the place of long ones."""
        return _LONGER * self.chart.lengthscale / self.chart.measure.dim**0.5

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        other, theta = best or (None, None)
        if theta is None or not isinstance(other, Family) or other.kind == self.kind:
            return super().starts(best)
        if not len(other.lengthscale):
            return super().starts(None)
        # An input that had a long lengthscale gets a small weight.
        ratios, _, noise = other.split(theta[: len(other.root)])
        logits = -2 * (ratios - ratios.quantile(0.25)).clamp_min(0)
        return torch.stack([torch.cat([0 * ratios + a, logits + b, noise]) for a, b in _STARTS])
