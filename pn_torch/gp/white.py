"""A process with no correlation between distinct points."""

from __future__ import annotations

from typing import Any

from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal
from pn_torch.kernels.distance import squared_distance


class _White(Kernel):
    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return (squared_distance(x1.detach(), x2.detach(), 1.0, False) == 0).to(x1)


def white(X: Tensor) -> Marginal:
    """Independent standard normal values at ``[batch] x t x d`` points."""
    return Prior(_White(), ZeroMean(), X.shape[-1], X.new_zeros(1))(Evaluation(X.unsqueeze(-3)))
