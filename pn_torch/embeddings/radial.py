"""Radial Matérn and rational quadratic kernels, as scale mixtures of RBF kernels.

With g ~ Gamma(a, 1), Matérn is E exp(-a r^2 / 2g) for a = nu, and the rational quadratic is
E exp(-g r^2 / 2a) for a = alpha. The trapezoidal rule in log g converges geometrically.
Derivatives at points have closed forms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RQKernel
from numpy.polynomial import Polynomial
from torch import Tensor

from pn_torch.embeddings.matern import check_smoothness, matern_factors
from pn_torch.embeddings.pair import CHUNK, Method, Pair
from pn_torch.embeddings.rbf import rbf
from pn_torch.embeddings.registry import rule
from pn_torch.embeddings.separable import Factor, factors_of, multiply, separable
from pn_torch.kernels import RadialMaternKernel
from pn_torch.kernels.distance import differences, distance, squared_distance
from pn_torch.kernels.matern import MATERN_POLYNOMIALS, matern, polynomial_decay
from pn_torch.measures import Empirical, Gaussian, Measure, Mixture, Product, Uniform
from pn_torch.tensors import sum_of

# With a density, each scale costs a 1-D rule. So scales lie up to this far apart in log g, and
# end at this logarithm of their share. Either leaves about 1e-11 of the prior variance.
_DENSITY_STEP, _DENSITY_TAIL = 0.3, -25.0


def _needs_rule(measure: Measure | None) -> bool:
    """Whether a part of ``measure`` is a 1-D density against which the RBF has no closed form."""
    if isinstance(measure, Product | Mixture):
        parts = measure.factors if isinstance(measure, Product) else measure.components
        return any(map(_needs_rule, parts))
    return not isinstance(measure, Uniform | Gaussian | Empirical | None) and measure.dim == 1


def _has_density(pair: Pair) -> bool:
    return _needs_rule(pair.a.measure) or _needs_rule(pair.b.measure)


def _mixture(
    shape: Tensor, lengthscale: Tensor, sign: int, step: float, left: float, pair: Pair
) -> Tensor:
    """E RBF(lengthscale (g / shape)^(sign / 2)), from log(g / shape) = ``left`` upwards."""
    pair.methods.add(Method.SCALE_MIXTURE)
    smallest = shape.min().item()
    right = math.log(1 + (50 + 12 * math.sqrt(smallest)) / smallest)
    t = step * torch.arange(math.floor(max(left, -160) / step), right / step + 1).to(lengthscale)
    batch = np.broadcast_shapes(pair.shape[:-2], lengthscale.shape[:-2])
    t = t.view(-1, *[1] * len(batch), 1, 1)
    weights = step * (shape * (shape.log() - 1 + t - t.expm1()) - shape.lgamma()).exp()
    if left < -160 or (sign < 0 and _has_density(pair)):
        # Further left the RBF kernel is constant, so the remaining mass can sit on one node.
        weights = torch.cat([1 - weights[1:].sum(0, keepdim=True), weights[1:]])
    count = max(1, 4 * CHUNK // max(math.prod((*batch, *pair.shape[-2:])), 1))
    return sum_of(
        (w * rbf(lengthscale * (sign * logs / 2).exp(), pair)).sum(0)
        for w, logs in zip(weights.split(count), t.split(count))
    )


def _differentiate(kernel: MaternKernel | RQKernel, pair: Pair) -> Tensor:
    """Derivatives at points of g(|tau|^2 / 2), by Faà di Bruno's formula."""
    unit, taus, slope = pair.shared(kernel, _radial_parts)
    orders = [(i, p + q) for i, (p, q) in enumerate(zip(pair.a.order, pair.b.order)) if p + q]
    total: Any = 0.0
    # Of n derivatives in one input, j fall on a tau that another of them has brought down.
    for js in product(*(range(n // 2 + 1) for _, n in orders)):
        term = slope(sum(n for _, n in orders) - sum(js))
        for (i, n), j in zip(orders, js):
            count = math.perm(n, 2 * j) / (math.factorial(j) * 2**j)
            term = term * taus[i] ** (n - 2 * j) * (count / unit[..., i, None] ** n)
        total = total + term
    return -total if sum(pair.b.order) % 2 else total


def _radial_parts(kernel: Any, pair: Pair) -> tuple[Tensor, list[Tensor], Callable[[int], Tensor]]:
    """The unit of tau, its coordinates, and a function that gives each derivative of g."""
    matern = not isinstance(kernel, RQKernel)
    unit = kernel.lengthscale.double() / (math.sqrt(2 * kernel.nu) if matern else 1.0)
    taus = list(differences(pair.a.X, pair.b.X, unit, diag=False))
    squares: Any = sum(tau * tau for tau in taus)

    @cache
    def slope(order: int) -> Tensor:
        if matern:
            # A pole at r = 0 always meets a higher power of tau, so any small floor will do.
            r, (polynomial, pole) = squares.clamp_min(1e-36).sqrt(), _laurent(kernel.nu, order)
            return polynomial_decay(polynomial, r) / r**pole
        alpha = kernel.alpha.double().unsqueeze(-1)
        value = (-(alpha + order) * torch.log1p(squares / (2 * alpha))).exp()
        return value * math.prod(-1 - k / alpha for k in range(order))

    return unit.expand(*unit.shape[:-1], pair.dim), taus, slope


@cache
def _laurent(nu: float, order: int) -> tuple[tuple[float, ...], int]:
    """P and k such that (1/r d/dr)^order of the Matérn kernel is P(r) exp(-r) / r^k."""
    p, pole = Polynomial(MATERN_POLYNOMIALS[nu]), 0
    for _ in range(order):
        p, pole = (p.deriv() - p) * Polynomial([0, 1]) - pole * p, pole + 2
        while pole and abs(p.coef[0]) < 1e-12:
            p, pole = Polynomial(p.coef[1:]), pole - 1
    return tuple(map(float, p.coef)), pole


@separable(RadialMaternKernel)
@separable(MaternKernel)
def _factors(kernel: MaternKernel, dim: int) -> list[Factor] | None:
    return matern_factors(kernel, dim) if dim == 1 else None


@rule(MaternKernel, RadialMaternKernel)
def _matern(kernel: MaternKernel, pair: Pair) -> Tensor:
    nu, lengthscale = kernel.nu, kernel.lengthscale.double()
    if pair.is_value:
        r = distance(pair.a.X, pair.b.X, lengthscale / math.sqrt(2 * nu), diag=False)
        return matern(nu, r)
    if pair.dim == 1:
        return multiply(factors_of(kernel, 1), pair)
    orders = sum(pair.a.order), sum(pair.b.order)
    check_smoothness(nu, max(orders))
    if pair.is_pointwise:
        return _differentiate(kernel, pair)
    # Derivatives, and one more for a gradient, weigh the short scales more heavily.
    decay = max(nu - (sum(orders) + 1) / 2, 0.5)
    step, left = 0.14, -34 / decay - 1
    if _has_density(pair):
        # The integral over a density shrinks a short scale's share by its length.
        step, left = min(_DENSITY_STEP, 0.55 / math.sqrt(nu)), _DENSITY_TAIL / (decay + 0.5) - 1
    return _mixture(lengthscale.new_tensor(nu), lengthscale, 1, step, left, pair)


@rule(RQKernel)
def _rational_quadratic(kernel: RQKernel, pair: Pair) -> Tensor:
    alpha, lengthscale = kernel.alpha.double().unsqueeze(-1), kernel.lengthscale.double()
    if pair.is_value:
        squares = squared_distance(pair.a.X, pair.b.X, lengthscale, diag=False)
        return (-alpha * torch.log1p(squares / (2 * alpha))).exp()
    if pair.is_pointwise:
        return _differentiate(kernel, pair)
    smallest, largest = alpha.min().item(), alpha.max().item()
    step = min(0.25, 0.4 / math.sqrt(largest))
    left = -80 / smallest - 13 / math.sqrt(smallest)
    if _has_density(pair):
        left = max(left, 1.5 * _DENSITY_TAIL / (smallest + 1) - 13 / math.sqrt(smallest + 1))
    return _mixture(alpha, lengthscale, -1, step, left, pair)
