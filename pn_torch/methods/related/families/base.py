"""What the families k(x, x') B(t, t') share: the kernel k."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gpytorch.kernels import Kernel, MaternKernel
from scipy.spatial.distance import cdist
from torch import Tensor

from pn_torch.families import Family, Setting
from pn_torch.families.base import SMOOTHNESS
from pn_torch.families.gram import Profile, product_form
from pn_torch.inference.gram import ClosedForm
from pn_torch.kernels import SphereRBFKernel, SphereSobolevKernel
from pn_torch.measures import Measure, UniformSphere
from pn_torch.methods.related.families.kernels import RowsKernel
from pn_torch.methods.related.rows import split
from pn_torch.tensors import Array, on_host


def is_sphere(measure: Measure) -> bool:
    """Whether the kernels on ``measure`` are those of the chord."""
    return isinstance(measure, UniformSphere) and measure.dim == 3


@dataclass(frozen=True, eq=False)
class ByRow(Family):
    """The lengthscales are those of x, and the extra parameters those of B."""

    optional = True

    @cached_property
    def dim(self) -> int:
        return split(self.chart.space)[0].dim

    @cached_property
    def on_sphere(self) -> bool:
        return is_sphere(split(self.chart.measure)[0])

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Sobolev-3/2 {self.kind}" if self.on_sphere and self.nu == 0.5 else super().name

    @property
    def lengthscale(self) -> Tensor:
        own = self.chart.lengthscale[: self.dim]
        return own.new_ones(1) if self.on_sphere else own

    def stationary(self, **options: Any) -> Kernel:
        if not self.on_sphere:
            return super().stationary(**options)
        del options["ard_num_dims"]
        smooth = math.isinf(self.nu)
        return SphereRBFKernel(**options) if smooth else MaternKernel(min(self.nu, 2.5), **options)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        within = SphereSobolevKernel() if self.on_sphere and self.nu == 0.5 else kernel
        between, *constants = self.between(extra)
        return RowsKernel(within, between, self.dim, *constants)

    @abstractmethod
    def between(self, extra: Tensor) -> list[Kernel]:
        """B, and the covariance of the rows' constants if they have any."""

    @abstractmethod
    def times_between(self, T: Array) -> Any:
        """Maps k, ``n x n``, and the extra parameters to B, K and K's derivatives in those."""

    def closed_form(self, Z: Array) -> ClosedForm:
        X, count = Z[:, : self.dim], len(self.lengthscale)
        if self.on_sphere:
            within = _chord_form(X, self.nu)
        else:
            within = product_form(X, self.nu, on_host(self.lengthscale))
        between, end = self.times_between(Z[:, self.dim :]), count + len(self.extra_root())

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            k, of_k = within(theta[:count])
            B, matrix, of_between = between(k, theta[count:end])

            def slopes() -> Iterator[Array]:
                yield from (block * B for block in of_k)
                yield from of_between

            return matrix, slopes()

        return form

    @classmethod
    def ladders(cls, setting: Setting, **fields: Any) -> Iterator[Family]:
        """At each smoothness, on f and on its logarithm."""
        sphere = is_sphere(split(setting.charts.measure)[0])
        nus = fields.pop("nus", [nu for nu in SMOOTHNESS if nu != 3.5 or not sphere])
        for log in setting.logarithms:
            for chart in dict.fromkeys([setting.chart, setting.charts.own]):
                yield from cls.ladder(setting, chart, log, nus, **fields)


def _chord_form(X: Array, nu: float) -> ClosedForm:
    """A kernel of the distance between unit vectors. The Sobolev kernel has no lengthscale."""
    chords = cdist(X, X)

    def form(theta: Array) -> tuple[Array, Iterator[Array]]:
        if nu == 0.5:
            return 8 / 3 - chords, iter([np.zeros((1, *chords.shape))])
        r = chords * np.exp(-theta[0])
        profile = Profile(nu, r * r / 2 if math.isinf(nu) else math.sqrt(2 * nu) * r)
        matrix = profile.values()
        return matrix, ((matrix * profile.log_slopes())[None] for _ in range(1))

    return form
