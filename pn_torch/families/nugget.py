"""Exact values that also vary on scales below the spacing of the nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed, rule
from pn_torch.families.base import LOG_NOISE, NOISE_WIDTH, Family
from pn_torch.families.gram import plus
from pn_torch.families.setting import Setting
from pn_torch.gp.repeats import first_equal
from pn_torch.inference.gram import ClosedForm
from pn_torch.kernels.distance import coordinates
from pn_torch.tensors import Array


class NuggetKernel(Kernel):
    """k(x, x') = base(x, x') + nugget [x = x']. The nugget has no integral and no derivative."""

    is_level = True

    def __init__(self, base_kernel: Kernel, nugget: Tensor) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.register_buffer("nugget", nugget)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return self.base_kernel.forward(x1, x2, diag=diag) + self.nugget * _same(x1, x2, diag)


def _same(x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
    same: Any = True
    for a, b in coordinates(x1, x2, diag):
        same = (a == b) & same
        if same.is_cpu and not same.any():  # on a device, the look would be a wait
            break
    return same


@rule(NuggetKernel)
def _embed(kernel: NuggetKernel, pair: Pair) -> Tensor:
    value = embed(kernel.base_kernel, pair)
    return value + kernel.nugget * _same(pair.a.X, pair.b.X, False) if pair.is_value else value


class Nugget(Family):
    """A stationary kernel plus a nugget, whose logarithm is the extra parameter."""

    label = "with a nugget"
    optional = refines = True

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        if not (setting.learn_noise or setting.on_sphere):
            yield from cls.ladder(setting, setting.chart, nus=[2.5])

    def extra_root(self) -> Tensor:
        return self.lengthscale.new_full((1, 1), NOISE_WIDTH)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return NuggetKernel(kernel, (LOG_NOISE + extra[0]).exp())

    def closed_form(self, Z: Array) -> ClosedForm:
        first = first_equal(torch.from_numpy(Z)).numpy()
        return plus(super().closed_form(Z), first == first[:, None], self.width, LOG_NOISE)
