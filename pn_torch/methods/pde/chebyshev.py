"""Polynomials of high degree on a box, in a basis that rounding does not spoil."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebder, chebint
from torch import Tensor

from pn_torch.embeddings.covariance import discretized
from pn_torch.embeddings.polynomial import monomial_powers
from pn_torch.functionals import Atom, Functional
from pn_torch.gp.means import PolynomialMean
from pn_torch.measures import Empirical, NoExactRule, Uniform
from pn_torch.tensors import product_of


def chebyshev(atom: Atom, bounds: Tensor, degree: int) -> Tensor:
    """The atom applied to each product of Chebyshev polynomials, by rising total degree."""
    measure = atom.measure
    if isinstance(measure, Empirical):
        values = chebyshev(atom.at(measure.points), bounds, degree)
        return measure.weights @ values.unflatten(-2, (atom.X.shape[-2], -1))
    if measure is not None and not isinstance(measure, Uniform):
        raise NoExactRule("Chebyshev polynomials are integrated exactly over boxes only.")
    center, half = bounds.mean(0), bounds.diff(dim=0)[0] / 2
    half, powers = half.where(half > 0, 1.0), monomial_powers(atom.dim, degree).to(bounds.device)

    def derivative(x: Tensor, i: int, order: int) -> Tensor:
        z = (x - center[i]) / half[i]
        values = torch.stack([torch.ones_like(z), z], -1)
        while values.shape[-1] < degree + 2:  # T_(m + k) = 2 T_m T_k - T_(m - k)
            more = 2 * values[..., -1:] * values[..., 1:] - values[..., :-1].flip(-1)
            values = torch.cat([values, more], -1)
        if not order:
            return values[..., : degree + 1]
        return (
            values[..., : degree + 2] @ z.new_tensor(_derivative(degree, order)) / half[i] ** order
        )

    def factor(i: int) -> Tensor:
        if measure is None or i not in atom.dims:
            return derivative(atom.X[..., i], i, atom.order[i])
        ends = measure.bounds[:, atom.dims.index(i)]
        mean = derivative(ends, i, atom.order[i] - 1).diff(dim=0) / ends.diff()
        return mean.expand(*atom.X.shape[:-1], -1)

    return product_of(factor(i)[..., powers[:, i]] for i in range(atom.dim))


@lru_cache(32)
def _derivative(degree: int, order: int) -> np.ndarray:
    """Column k holds the ``degree + 2`` coefficients of T_k's derivative; order -1 integrates."""
    matrix = chebint(np.eye(degree + 1)) if order < 0 else chebder(np.eye(degree + 1), order)
    return np.pad(matrix, [(0, degree + 2 - len(matrix)), (0, 0)])


class ChebyshevMean(PolynomialMean):
    """An unknown polynomial in the basis ``chebyshev @ mixing``, for an ``F x F`` matrix."""

    mixing: Tensor

    def __init__(self, degree: int, bounds: Tensor, mixing: Tensor) -> None:
        super().__init__(degree, bounds)
        self.register_buffer("mixing", mixing, persistent=False)  # it follows from the problem

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        return (chebyshev(atom, self.bounds, self.degree) @ self.mixing).unsqueeze(-2)


class Polynomials(NamedTuple):
    """``k`` polynomials with ``F x k`` coefficients. Beyond the box they keep their last values."""

    coefficients: Tensor
    bounds: Tensor
    degree: int

    def __call__(self, functional: Functional) -> Tensor:
        """Its ``[batch] x t x k`` values."""

        def of(atom: Atom, _: Tensor) -> Tensor:
            inside = replace(atom, X=atom.X.clamp(*self.bounds))
            return (chebyshev(inside, self.bounds, self.degree) @ self.coefficients).unsqueeze(-2)

        with suppress(NoExactRule):
            return functional.apply(of, 1)
        return discretized(functional).apply(of, 1)
