"""Radial Matérn and rational quadratic kernels, as scale mixtures of RBF kernels.

With g ~ Gamma(a, 1), Matérn is E exp(-a r^2 / 2g) for a = nu, and the rational quadratic is
E exp(-g r^2 / 2a) for a = alpha. The trapezoidal rule in log g converges geometrically.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RQKernel
from torch import Tensor

from pn_torch.embeddings.matern import check_smoothness, matern_factors
from pn_torch.embeddings.pair import CHUNK, Method, Pair
from pn_torch.embeddings.rbf import rbf
from pn_torch.embeddings.registry import rule
from pn_torch.embeddings.separable import Factor, multiply, separable
from pn_torch.kernels.distance import distance, squared_distance
from pn_torch.kernels.matern import MATERN_POLYNOMIALS, polynomial_decay
from pn_torch.measures import Continuous, NoExactRule


def _mixture(
    shape: Tensor, lengthscale: Tensor, sign: int, step: float, left: float, pair: Pair
) -> Tensor:
    """E RBF(lengthscale (g / shape)^(sign / 2)), from log(g / shape) = ``left`` upwards."""
    for measure in (pair.a.measure, pair.b.measure):
        if any(isinstance(m, Continuous) for m in getattr(measure, "factors", [measure])):
            raise NoExactRule("A 1-D rule for each scale of a radial kernel would be too slow.")
    pair.methods.add(Method.SCALE_MIXTURE)
    smallest = shape.min().item()
    right = math.log(1 + (50 + 12 * math.sqrt(smallest)) / smallest)
    t = step * torch.arange(math.floor(max(left, -160) / step), right / step + 1).to(lengthscale)
    batch = np.broadcast_shapes(pair.shape[:-2], lengthscale.shape[:-2])
    t = t.view(-1, *[1] * len(batch), 1, 1)
    weights = step * (shape * (shape.log() - 1 + t - t.expm1()) - shape.lgamma()).exp()
    if left < -160:
        # Further left the RBF kernel is constant, so the remaining mass can sit on one node.
        weights = torch.cat([1 - weights[1:].sum(0, keepdim=True), weights[1:]])
    count = max(1, 4 * CHUNK // max(math.prod((*batch, *pair.shape[-2:])), 1))
    return sum(  # type: ignore[return-value]
        (w * rbf(lengthscale * (sign * logs / 2).exp(), pair)).sum(0)
        for w, logs in zip(weights.split(count), t.split(count))
    )


@separable(MaternKernel)
def _factors(kernel: MaternKernel, dim: int) -> list[Factor] | None:
    return matern_factors(kernel, dim) if dim == 1 else None


@rule(MaternKernel)
def _matern(kernel: MaternKernel, pair: Pair) -> Tensor:
    nu, lengthscale = kernel.nu, kernel.lengthscale.double()
    if pair.is_value:
        r = distance(pair.a.X, pair.b.X, lengthscale / math.sqrt(2 * nu), diag=False)
        return polynomial_decay(MATERN_POLYNOMIALS[nu], r)
    if pair.dim == 1:
        return multiply(matern_factors(kernel, 1), pair)
    orders = sum(pair.a.order), sum(pair.b.order)
    check_smoothness(nu, max(orders))
    # Derivatives, and one more for a gradient, weigh the short scales more heavily.
    decay = max(nu - (sum(orders) + 1) / 2, 0.5)
    return _mixture(lengthscale.new_tensor(nu), lengthscale, 1, 0.14, -34 / decay - 1, pair)


@rule(RQKernel)
def _rational_quadratic(kernel: RQKernel, pair: Pair) -> Tensor:
    alpha, lengthscale = kernel.alpha.double().unsqueeze(-1), kernel.lengthscale.double()
    if pair.is_value:
        squares = squared_distance(pair.a.X, pair.b.X, lengthscale, diag=False)
        return (-alpha * torch.log1p(squares / (2 * alpha))).exp()
    smallest, largest = alpha.min().item(), alpha.max().item()
    step = min(0.25, 0.4 / math.sqrt(largest))
    return _mixture(alpha, lengthscale, -1, step, -80 / smallest - 13 / math.sqrt(smallest), pair)
