"""Half-integer Matérn factors p(r) exp(-r) on intervals and Gaussians."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import rule
from pn_torch.embeddings.separable import (
    Factor,
    Stationary,
    differentiate,
    factors_of,
    multiply,
    per_input,
    separable,
)
from pn_torch.kernels import ProductMaternKernel
from pn_torch.kernels.matern import MATERN_POLYNOMIALS, horner, polynomial_decay
from pn_torch.tensors import sum_of

_LAGUERRE = np.polynomial.laguerre.laggauss(32)


@cache
def _polynomial(nu: float, order: int) -> tuple[float, ...]:
    """The polynomial of the derivative ``order`` of p(r) exp(-r); of its tail integral for -1."""
    p = Polynomial(MATERN_POLYNOMIALS[nu])
    if order < 0:
        p = sum((p.deriv(k) for k in range(1, len(p))), p)
    for _ in range(order):
        p = p.deriv() - p
    return tuple(0.0 if abs(c) < 1e-12 else c for c in map(float, p.coef))


def check_smoothness(nu: float, order: int) -> None:
    """Refuse derivatives of order ``nu`` or more, which a Matérn process does not have."""
    if order >= nu:
        raise ValueError(
            f"A derivative of order {order} is beyond the smoothness of a Matérn kernel with "
            f"nu={nu}, which allows order {math.ceil(nu) - 1}. Use a larger nu or an RBF kernel."
        )


class MaternFactor(Stationary):
    """p(|tau|) exp(-|tau|), with tau in units of l / sqrt(2 nu)."""

    def __init__(self, nu: float, lengthscale: Tensor) -> None:
        self.nu, self.unit = nu, lengthscale / math.sqrt(2 * nu)

    def scales(self) -> tuple[float, float]:
        return 10 * self.unit.min().item(), 50 * self.unit.max().item()

    def check_order(self, order: int) -> None:
        check_smoothness(self.nu, order)

    def profile(self, tau: Tensor, order: int) -> Tensor:
        if order % 2 == 0:
            return polynomial_decay(_polynomial(self.nu, order), tau.abs())
        sign = torch.where(tau < 0, -1.0, 1.0)  # one-sided, so the gradient is right at 0
        return sign * polynomial_decay(_polynomial(self.nu, order), sign * tau)

    def ratio(self, tau: Tensor, order: int) -> Tensor:
        r, polynomial = tau.abs(), _polynomial(self.nu, order)
        # An odd derivative that exists is 0 at 0, so tau can be factored out of it.
        top = tau * horner(polynomial[1:], r) if order % 2 else horner(polynomial, r)
        return top / horner(_polynomial(self.nu, 0), r)

    def head(self, r: Tensor) -> Tensor:
        total, *rest = _polynomial(self.nu, -1)
        return -total * torch.expm1(-r) - polynomial_decay([0.0, *rest], r)

    def tail(self, r: Tensor) -> Tensor:
        return polynomial_decay(_polynomial(self.nu, -1), r)

    def moment(self, r: Tensor) -> Tensor:
        return sum_of(
            c * math.factorial(j + 1) * torch.special.gammainc(r.new_tensor(j + 2), r)
            for j, c in enumerate(_polynomial(self.nu, 0))
        )

    def blurred(self, tau: Tensor, stddev: Tensor, order: int) -> Tensor:
        polynomial = _polynomial(self.nu, order)
        right, left = _half_line(polynomial, torch.stack([tau, -tau]), stddev)
        return right + (-1) ** order * left


def _half_line(polynomial: tuple[float, ...], m: Tensor, s: Tensor) -> Tensor:
    """The integral over r > 0 of sum_j c_j r^j exp(-r) N(r; m, s^2)."""
    z = s - m / s
    density = (-0.5 * (m / s).clamp(-40, 40) ** 2).exp() / math.sqrt(2 * math.pi)
    near = z < 4

    # Partial moments by recurrence, which is stable while the tilted mean m - s^2 is not far left.
    tilted = m - s * s
    exponent = torch.where(near, s * s / 2 - m, 0)
    before, current = s * density, exponent.exp() * torch.erfc(z / math.sqrt(2)) / 2
    recurred = polynomial[0] * current
    for j, coefficient in enumerate(polynomial[1:]):
        before, current = (j + 1) * s * s * current, before + torch.where(near, tilted, 0) * current
        recurred = recurred + coefficient * current

    # Otherwise the integrand is nearly exponential, and a Gauss-Laguerre rule is exact to rounding.
    nodes, weights = (m.new_tensor(array) for array in _LAGUERRE)
    z = z.clamp_min(4)
    kernel = weights * (-0.5 * (nodes / z.unsqueeze(-1)) ** 2).exp()
    summed = sum(c * (s / z) ** j * (kernel @ nodes**j) for j, c in enumerate(polynomial))
    return torch.where(near, recurred, density / z * summed)


@separable(ProductMaternKernel)
def matern_factors(kernel: ProductMaternKernel, dim: int) -> list[Factor]:
    """One factor per input."""
    return [MaternFactor(kernel.nu, unit) for unit in per_input(kernel.lengthscale, dim)]


@rule(ProductMaternKernel)
def _product_matern(kernel: ProductMaternKernel, pair: Pair) -> Tensor:
    if pair.is_value:
        return kernel.forward(pair.a.X, pair.b.X)
    if pair.is_pointwise:
        return differentiate(kernel, pair)
    return multiply(factors_of(kernel, pair.dim), pair)
