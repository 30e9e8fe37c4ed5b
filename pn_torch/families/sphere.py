"""Kernels of the chord, for the sphere in R^3."""

from __future__ import annotations

import math
from typing import Any

from gpytorch.kernels import Kernel, MaternKernel
from torch import Tensor

from pn_torch.families.base import Stationary
from pn_torch.families.nugget import Nugget
from pn_torch.kernels import SphereRBFKernel, SphereSobolevKernel


class Sphere(Stationary):
    """Radial kernels with one lengthscale. The roughest is the Sobolev kernel, which has none."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Sobolev-3/2 {self.kind}".strip() if self.nu == 0.5 else super().name

    @property
    def lengthscale(self) -> Tensor:
        return self.chart.lengthscale.new_ones(1)

    def stationary(self, **options: Any) -> Kernel:
        del options["ard_num_dims"]
        return (
            SphereRBFKernel(**options) if math.isinf(self.nu) else MaternKernel(self.nu, **options)
        )

    def kernel(self, theta: Tensor) -> Kernel:
        return SphereSobolevKernel() if self.nu == 0.5 else super().kernel(theta)

    def module(self, theta: Tensor) -> Kernel:
        return SphereSobolevKernel() if self.nu == 0.5 else super().module(theta)


class SphereNugget(Sphere, Nugget):
    """The same with a nugget."""
