"""The covariance of Brownian motion."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.kernels.distance import coordinates
from pn_torch.tensors import product_of


def brownian(x: Tensor, y: Tensor) -> Tensor:
    """min(x, y) for positive arguments, mirrored for negative ones, and 0 between the two."""
    least = torch.minimum(x, y)
    return least.where(least >= 0, 0.0) + torch.maximum(x, y).neg().relu()


class BrownianKernel(Kernel):
    """k(x, x') = prod_i min(x_i, x'_i): the Wiener process, or the Brownian sheet for d > 1.

    Negative inputs belong to an independent path that also starts at 0.
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return product_of(brownian(a, b) for a, b in coordinates(x1, x2, diag))
