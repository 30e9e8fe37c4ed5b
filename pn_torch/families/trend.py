"""A known form that a function may follow, as a part of its kernel.

As a part of the mean, its coefficients would have a flat prior, and the evidence of a family with
a trend could not be compared with that of one without.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpytorch.kernels import Kernel
from linear_operator import to_dense
from linear_operator.utils.errors import NanError
from torch import Tensor

from pn_torch.tensors import TINY


class TrendKernel(Kernel):
    """k(x, x') = base(x, x') + v phi(x) . phi(x'), for functions phi standardised on the nodes.

    Where a function is not defined, as a logarithm in a far tail, it takes its mean on the nodes.

    Args:
        base_kernel: What the trend leaves.
        trend: Maps ``... x d`` points to ``... x p`` functions, or to ``...`` values of one.
        nodes: ``n x d``.
        log_variance: log v.
    """

    def __init__(
        self, base_kernel: Kernel, trend: Callable[..., Any], nodes: Tensor, log_variance: Tensor
    ) -> None:
        super().__init__()
        self.base_kernel, self.trend = base_kernel, trend
        seen = self._functions(nodes)
        if not seen.isfinite().all():
            node = nodes[~seen.isfinite().all(-1)][0].tolist()
            raise NanError(f"The trend is not finite at the node {node}. Restrict its formula.")
        self.origin = seen.mean(0)
        self.factor = (log_variance.exp() / (seen.var(0, correction=0) + TINY**0.5)).sqrt()

    def _functions(self, X: Tensor) -> Tensor:
        values = self.trend(X)
        if not isinstance(values, Tensor):
            raise TypeError(f"A trend must return a torch tensor, not {type(values).__name__}.")
        if X.shape[:-1] not in (values.shape, values.shape[:-1]):
            raise ValueError(
                f"A trend must map points of shape {tuple(X.shape)} to one row for each, "
                f"but gave {tuple(values.shape)}. Index them as X[..., i]."
            )
        return values.reshape(*X.shape[:-1], -1) if values.ndim < X.ndim else values

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        a, b = ((self._functions(x) - self.origin) * self.factor for x in (x1, x2))
        a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
        own = (a * b).sum(-1) if diag else a @ b.mT
        return own + to_dense(self.base_kernel.forward(x1, x2, diag=diag))
