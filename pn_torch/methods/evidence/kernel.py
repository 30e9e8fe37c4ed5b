"""A kernel for functions that are nearly quadratic around a peak."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.kernels import StandardizedKernel
from pn_torch.kernels.matern import matern
from pn_torch.measures import Measure


class PeakKernel(Kernel):
    """A random quadratic, plus a smooth and a rough departure from it. It has no parameters to fit.

    With u = (x - center) W and r = |(u - u') A|, the kernel is

    a_0^2 (1 + u.u') + a_1^2 |u|^2 |u'|^2 + a_2^2 (u.u')^2
    + a_3^2 RBF(r / l_0) + a_4^2 Matérn-5/2(r / l_1) + b^2 f.f',

    where x is the first ``d`` inputs, and any others are the features f of a trend.

    Args:
        center: The peak's position, of length ``d``.
        whitening: The ``d x d`` matrix W, under which the peak is round and has width 1.
        amplitudes: The five standard deviations a.
        lengths: The two lengthscales l.
        metric: The ``d x d`` matrix A, which lets the departures vary in some directions only.
        trend: The standard deviation b.
    """

    def __init__(
        self,
        center: Tensor,
        whitening: Tensor,
        amplitudes: Tensor,
        lengths: Tensor,
        metric: Tensor,
        trend: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("center", center)
        self.register_buffer("whitening", whitening)
        self.register_buffer("variances", amplitudes.square())
        self.register_buffer("lengths", lengths)
        self.register_buffer("metric", metric)
        self.register_buffer("trend", trend, persistent=False)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        def products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """|a|^2, |b|^2 and a.b, for each pair of rows."""
            left, right = a.square().sum(-1), b.square().sum(-1)
            if diag:
                return left, right, (a * b).sum(-1)
            return left.unsqueeze(-1), right.unsqueeze(-2), a @ b.mT

        d = len(self.center)
        u1, u2 = ((x[..., :d] - self.center) @ self.whitening for x in (x1, x2))
        linear, radial, quadratic, smooth, rough = self.variances.unbind()
        left, right, inner = products(u1, u2)
        total = (linear + quadratic * inner) * inner + (radial * left) * right + linear
        if x1.shape[-1] > d:
            f1, f2 = x1[..., d:], x2[..., d:]
            total = total + self.trend**2 * ((f1 * f2).sum(-1) if diag else f1 @ f2.mT)
        left, right, inner = products(u1 @ self.metric, u2 @ self.metric)
        squares = (left + right).sub(inner, alpha=2).clamp_min(1e-30)
        # Far below this, exp is zero and slow.
        decay = (squares * (-0.5 / self.lengths[0] ** 2)).clamp_min(-200).exp()
        r = (squares.sqrt() * (5**0.5 / self.lengths[1])).clamp_max(200)
        return total.addcmul(smooth, decay).addcmul(rough, matern(2.5, r))


class ChartedKernel(StandardizedKernel):
    """k(x, x') = base(c(x), c(x')), for coordinates c that extend the standard ones of a prior."""

    def __init__(
        self, base_kernel: Kernel, measure: Measure, coordinates: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(base_kernel, measure)
        self.coordinates = coordinates

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return self.base_kernel.forward(*map(self.coordinates, (x1, x2)), diag=diag, **params)
