"""A kernel in the standard coordinates of a measure."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.measures import MeasureLike, as_measure
from pn_torch.measures.categorical import Corners
from pn_torch.tensors import map_tensors


class StandardizedKernel(Kernel):
    """k(x, x') = base(T x, T x'), where T is ``measure.standardize``.

    T maps a box to the unit cube, and a Gaussian or any other density to independent standard
    normals. Integrals against ``measure`` then have the closed forms of that simpler measure.

    Args:
        base_kernel: Any kernel, on the standard coordinates.
        measure: A measure or a distribution.
    """

    def __init__(self, base_kernel: Kernel, measure: MeasureLike) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.measure = map_tensors(as_measure(measure).normalized(), Tensor.detach)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StandardizedKernel:
        self.measure = map_tensors(self.measure, lambda tensor: tensor.to(fn(tensor).device))
        return super()._apply(fn, recurse)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        z1, z2 = (self.measure.standardize(x.double()).to(x) for x in (x1, x2))
        return self.base_kernel(z1, z2, diag=diag, **params)


class CornersKernel(Kernel):
    """k(x, x') = base(C x, C x'), where C moves labels to the ``corners`` of a simplex."""

    def __init__(self, base_kernel: Kernel, corners: Corners) -> None:
        super().__init__()
        self.base_kernel, self.corners = base_kernel, corners

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return self.base_kernel(self.corners(x1), self.corners(x2), diag=diag, **params)
