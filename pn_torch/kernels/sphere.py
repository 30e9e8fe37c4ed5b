"""Kernels on the unit sphere in R^3."""

from __future__ import annotations

from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.kernels.distance import distance, squared_distance


class SphereSobolevKernel(Kernel):
    """k(x, x') = 8/3 - ‖x - x'‖, which reproduces the Sobolev space of order 3/2 on the sphere.

    Source: Xi, Briol and Girolami, *Bayesian Quadrature for Multiple Related Integrals*.
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return 8 / 3 - distance(x1, x2, 1.0, diag)


class SphereRBFKernel(Kernel):
    """k(x, x') = exp((x . x' - 1) / l^2) for unit vectors: a kernel for smooth functions.

    It equals the RBF kernel of the chord ‖x - x'‖, and has a single lengthscale.
    """

    has_lengthscale = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(ard_num_dims=None, **kwargs)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return (-0.5 * squared_distance(x1, x2, self.lengthscale.to(x1), diag)).exp()
