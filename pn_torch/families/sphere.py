"""Kernels of the chord, for the sphere in R^3."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from gpytorch.kernels import Kernel, MaternKernel
from torch import Tensor

from pn_torch.families.base import Family
from pn_torch.families.nugget import Nugget
from pn_torch.families.setting import Setting
from pn_torch.kernels import SphereRBFKernel, SphereSobolevKernel


class Sphere(Family):
    """Radial kernels with one lengthscale. The roughest is the Sobolev kernel, which has none."""

    optional = True

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        for log in setting.logarithms if setting.on_sphere else ():
            yield from cls.ladder(setting, setting.chart, log, (0.5, 1.5, 2.5, math.inf))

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

    label = Nugget.label

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        if setting.on_sphere and not setting.learn_noise:
            yield from cls.ladder(setting, setting.chart, nus=[math.inf])
