"""Constant, linear and polynomial kernels, from the moments of the measure."""

from __future__ import annotations

import math
from functools import cache
from itertools import combinations_with_replacement

import torch
from gpytorch.kernels import ConstantKernel, LinearKernel, PolynomialKernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import rule
from pn_torch.measures import NoExactRule

_MAX_MONOMIALS = 20_000


@cache
def monomial_powers(dim: int, degree: int) -> Tensor:
    """The exponents of all monomials up to ``degree``, ``F x dim``, the constant first."""
    products = combinations_with_replacement(range(-1, dim), degree)
    return torch.tensor([[factors.count(i) for i in range(dim)] for factors in products])


def _features(powers: Tensor, weights: Tensor, pair: Pair) -> Tensor:
    """The covariance under sum_F w_F x^F x'^F, for ``[batch] x 1 x F`` weights."""
    powers = powers.to(weights.device)
    return (pair.a.monomials(powers) * weights) @ pair.b.monomials(powers).mT


@rule(ConstantKernel)
def _constant(kernel: ConstantKernel, pair: Pair) -> Tensor:
    constant = kernel.constant.double().reshape(*kernel.batch_shape, 1, 1)
    return _features(monomial_powers(pair.dim, 0), constant, pair)


@rule(LinearKernel)
def _linear(kernel: LinearKernel, pair: Pair) -> Tensor:
    return _features(monomial_powers(pair.dim, 1)[1:], kernel.variance.double(), pair)


@rule(PolynomialKernel)
def _polynomial(kernel: PolynomialKernel, pair: Pair) -> Tensor:
    offset, power = kernel.offset.double().unsqueeze(-1), float(kernel.power)
    if pair.is_value:
        return (pair.a.X @ pair.b.X.mT + offset) ** power
    if (degree := int(power)) != power or degree < 0:
        raise NoExactRule(f"PolynomialKernel has no exact rule for the power {power}.")
    if math.comb(pair.dim + degree, degree) > _MAX_MONOMIALS:
        raise NoExactRule("PolynomialKernel has too many monomials for an exact rule.")
    # The multinomial theorem, with the offset as one more variable.
    powers = monomial_powers(pair.dim, degree)
    exponents = torch.cat([powers, degree - powers.sum(-1, keepdim=True)], dim=-1).to(offset)
    multinomial = (math.lgamma(degree + 1) - (exponents + 1).lgamma().sum(-1)).exp().round()
    return _features(powers, multinomial * offset ** exponents[:, -1], pair)
