"""The kernels over (x, t), and between labels."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed, rule
from pn_torch.kernels.distance import coordinates


class RowsKernel(Kernel):
    """k((x, t), (x', t')) = within(x, x') between(t, t') + constants(t, t'); x is ``dim`` long."""

    def __init__(
        self, within: Kernel, between: Kernel, dim: int, constants: Kernel | None = None
    ) -> None:
        super().__init__()
        self.within, self.between, self.dim, self.constants = within, between, dim, constants

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        (a, s), (b, t) = (x.tensor_split([self.dim], -1) for x in (x1, x2))
        own = self.within.forward(a, b, diag=diag) * self.between.forward(s, t, diag=diag)
        return own if self.constants is None else own + self.constants.forward(s, t, diag=diag)


@rule(RowsKernel)
def _embed(kernel: RowsKernel, pair: Pair) -> Tensor:
    x, t = range(kernel.dim), range(kernel.dim, pair.dim)
    own = embed(kernel.within, pair.select(x)) * embed(kernel.between, pair.select(t))
    if kernel.constants is None or pair.differentiates_outside(t):
        return own
    return own + embed(kernel.constants, pair.select(t))


class LabelKernel(Kernel):
    """B(t, t') = level + own [t = t'], or for two of ``L`` ``labels`` the entry of a ``matrix``."""

    def __init__(
        self,
        tolerance: Tensor,
        level: float,
        own: Tensor,
        labels: Tensor | None = None,
        matrix: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.tolerance, self.level, self.own = tolerance, level, own
        self.labels, self.matrix = labels, matrix

    def same(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        gaps = zip(coordinates(x1, x2, diag), self.tolerance)
        return torch.stack([(a - b).abs() <= most for (a, b), most in gaps]).all(0).to(x1)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        others = self.level + self.own * self.same(x1, x2, diag)
        if self.labels is None or self.matrix is None:
            return others
        a, b = (self.same(x, self.labels) for x in (x1, x2))
        if diag:
            return (a @ self.matrix * b).sum(-1) + others * (1 - a.sum(-1))
        return a @ self.matrix @ b.mT + others * (1 - a.sum(-1, keepdim=True))
