"""Nearly additive functions that go on growing in the tails of their inputs.

A stationary kernel returns to its mean beyond the nodes, and so falls short in every tail at once.
Here each normal score z has the factor exp(z z' / l^2): a power series whose j-th coefficient has
the variance 1 / (j! l^2j). It carries a polynomial or an exponential on, and its error grows as
they do. Source: Karvonen, Cockayne, Tronarp and Särkkä (2023), *A probabilistic Taylor expansion
with Gaussian processes*.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import rule
from pn_torch.embeddings.separable import Factor, factors_of, multiply, per_input
from pn_torch.families.additive import LOGIT, Additive, WeightedFactor
from pn_torch.families.base import Family
from pn_torch.families.setting import Setting
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import ClosedForm
from pn_torch.measures import Gaussian, Measure
from pn_torch.tensors import Array, on_host, product_of

# The least l. Below it, a draw's variance has no variance of its own under the measure.
_SHORTEST = 2.0

# No exponent exceeds this, which no point with any mass reaches.
_LARGEST = 64.0


class TaylorKernel(Kernel):
    """k = prod_i (1 - w_i + w_i k_i), with the RBF ``base_kernel``'s k_i for the other inputs."""

    def __init__(self, base_kernel: Kernel, weights: Tensor, normal: Tensor) -> None:
        super().__init__()
        self.base_kernel, self.normal = base_kernel, normal.tolist()
        self.register_buffer("weights", weights)

    def factors(self) -> list[Factor]:
        dim = len(self.normal)
        series = map(_Series, per_input(self.base_kernel.lengthscale, dim))
        each = zip(self.normal, series, factors_of(self.base_kernel, dim))
        return [own if normal else other for normal, own, other in each]

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        a, b = (
            (x.unsqueeze(-2) for x in (x1, x2)) if diag else (x1[..., None, :], x2[..., None, :, :])
        )
        each = zip(self.factors(), self.weights, a.unbind(-1), b.unbind(-1))
        matrix = product_of(WeightedFactor(k, w).value(x, y) for k, w, x, y in each)
        return matrix.squeeze(-1) if diag else matrix


class _Series(Factor):
    """exp(x y / l^2)."""

    smooth = True

    def __init__(self, lengthscale: Tensor) -> None:
        self.rate = lengthscale**-2

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.rate * x * y).clamp_max(_LARGEST).exp()

    def scales(self) -> tuple[float, float]:
        return 1.0, math.inf

    def mean(self, x: Tensor, p: int, measure: Measure, pair: Pair) -> Tensor:
        if p or not _is_standard(measure):
            return super().mean(x, p, measure, pair)
        return ((self.rate * x).square() / 2).exp()

    def variance(self, first: Measure, second: Measure, pair: Pair) -> Tensor:
        if not (_is_standard(first) and _is_standard(second)):
            return super().variance(first, second, pair)
        return (1 - self.rate.square()).rsqrt()


def _is_standard(measure: Measure) -> bool:
    return isinstance(measure, Gaussian) and measure.matches(measure.standard())


@rule(TaylorKernel)
def _embed(kernel: TaylorKernel, pair: Pair) -> Tensor:
    if pair.is_value:
        return kernel.forward(pair.a.X, pair.b.X)
    return multiply(list(map(WeightedFactor, kernel.factors(), kernel.weights)), pair)


class Taylor(Additive):
    """The parameters are those of :class:`Additive`."""

    label = "with weighted inputs"
    refines = False  # a logarithm beats a stationary kernel on just the functions that suit this

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        chart = setting.usable(setting.charts.tails)
        independent = 1 < setting.X.shape[-1] == len(chart.space.blocks())
        if independent and chart.label and chart.normal.any() and not setting.plain:
            yield from cls.ladder(setting, chart, nus=[math.inf])

    @property
    def kind(self) -> str:  # type: ignore[override]
        return f"Taylor {self.label} in {self.chart.label}"

    name = kind

    @cached_property
    def bounds(self) -> tuple[Tensor, float]:  # type: ignore[override]
        lower, upper = map(float, ProcessFamily.bounds)
        least = (_SHORTEST / self.lengthscale).log().where(self.chart.normal, lower)
        return torch.nn.functional.pad(least, (0, len(self.root) - len(least)), value=lower), upper

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        return super().starts(best).maximum(self.bounds[0])

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return TaylorKernel(kernel, (LOGIT + extra).sigmoid(), self.chart.normal)

    def roughest(self, theta: Tensor) -> tuple[ProcessFamily, Tensor]:
        return Additive(self.setting, self.chart, 0.5), theta

    def closed_form(self, Z: Array) -> ClosedForm:
        d, U = Z.shape[-1], (Z / on_host(self.lengthscale)).T[:, :, None]
        normal, V = on_host(self.chart.normal)[:, None, None], U.transpose(0, 2, 1)
        products = np.where(normal, U * V, -np.square(U - V) / 2)

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            logs = (products * np.exp(-2 * theta[:d, None, None])).clip(max=_LARGEST)
            w = 1 / (1 + np.exp(-LOGIT - theta[d : 2 * d, None, None]))
            weighted = w * np.exp(logs)
            matrix = (factors := weighted + (1 - w)).prod(0)

            def slopes() -> Iterator[Array]:
                shares = weighted / factors
                yield -2 * logs * shares * matrix
                yield (shares - w) * matrix

            return matrix, slopes()

        return form
