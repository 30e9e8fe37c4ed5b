"""The Gram matrix of a product kernel, and its derivatives in closed form.

The inputs are visited a few at a time, and those of a large table are not kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from pn_torch.inference.gram import ClosedForm
from pn_torch.kernels.matern import MATERN_POLYNOMIALS, horner
from pn_torch.tensors import Array

# The most entries, and inputs, at a time, and the most entries that are kept.
_CACHED, _GROUP, _KEPT = 2**15, 8, 2**21

# Beyond so many units a factor is 0.
_FAR = 700.0


class Profile:
    """A Matérn factor p(r) exp(-r), or an RBF one exp(-r), at distances in lengthscales.

    Args:
        nu: The smoothness.
        r: The distances times sqrt(2 nu), or for RBF half of their squares. It is overwritten.
    """

    def __init__(self, nu: float, r: Array) -> None:
        self.p, self.r = MATERN_POLYNOMIALS.get(nu), r
        if not r.max(initial=0) < _FAR:  # a fifth of the cost of the clamp
            np.minimum(r, _FAR, out=r)
        self.polynomial = horner(self.p, r) if self.p and len(self.p) > 1 else None

    def values(self) -> Array:
        """k."""
        values = np.negative(self.r)
        np.exp(values, out=values)
        return values if self.polynomial is None else np.multiply(values, self.polynomial, values)

    def product(self) -> Array:
        """The product of k over the first dimension, with one exponential."""
        values = np.exp(-self.r.sum(0))
        return values if self.polynomial is None else values * self.polynomial.prod(0)

    def log_slopes(self) -> Array:
        """d log k / d log l."""
        if self.p is None or self.polynomial is None:
            return self.r * (1 if self.p else 2)
        change = [self.p[j] - (j + 1) * c for j, c in enumerate([*self.p[1:], 0.0])]
        slopes = horner(change, self.r)
        slopes *= self.r
        slopes /= self.polynomial
        return slopes


class _Group(NamedTuple):
    """Some inputs. With weights, ``weighted`` is w k and ``factors`` is 1 - w + w k."""

    profile: Profile
    w: Array | None = None
    weighted: Array | None = None
    factors: Array | None = None


def product_form(X: Array, nu: float, lengthscale: Array, logit: float | None = None) -> ClosedForm:
    """prod_i (1 - w_i + w_i k(|x_i - x'_i| / l_i)) at ``n x d`` nodes.

    theta starts with the logarithms of the l_i over ``lengthscale``. If there is a ``logit``, the
    next ``d`` entries add to it to give those of the w_i. Otherwise the w_i are 1.
    """
    (n, d), power = X.shape, 2 if math.isinf(nu) else 1
    Z = np.ascontiguousarray(((X - X[0]) / lengthscale).T) * math.sqrt(0.5 if power > 1 else 2 * nu)
    step = min(max(_CACHED // n**2, 1), _GROUP)
    parts = [slice(i, min(i + step, d)) for i in range(0, d, step)]

    def distances(inputs: slice) -> Array:
        gaps = Z[inputs, :, None] - Z[inputs, None]
        return np.square(gaps, gaps) if power > 1 else np.abs(gaps, gaps)

    kept = list(map(distances, parts)) if d * n * n <= _KEPT else None

    def groups(theta: Array) -> Iterator[_Group]:
        rates = np.exp(-power * theta[:d, None, None])
        for inputs, own in zip(parts, kept or map(distances, parts)):
            profile = Profile(nu, own * rates[inputs])
            if logit is None:
                yield _Group(profile)
                continue
            w = 1 / (1 + np.exp(-logit - theta[d:][inputs, None, None]))
            weighted = profile.values()
            weighted *= w
            yield _Group(profile, w, weighted, weighted + (1 - w))

    def form(theta: Array) -> tuple[Array, Iterator[Array]]:
        stored = list(groups(theta)) if kept else []
        each = (
            profile.product() if factors is None else factors.prod(0)
            for profile, _, _, factors in stored or groups(theta)
        )
        matrix = math.prod(each, start=next(each))

        def slopes() -> Iterator[Array]:
            for profile, _, weighted, factors in stored or groups(theta):
                block = profile.log_slopes()
                if weighted is not None:
                    block *= weighted
                    block /= factors
                yield np.multiply(block, matrix, block)
            for _, w, weighted, factors in () if logit is None else stored or groups(theta):
                assert weighted is not None
                block = weighted / factors
                block -= w
                yield np.multiply(block, matrix, block)

        return matrix, slopes()

    return form


def plus(form: ClosedForm, pattern: Array, index: int, median: float) -> ClosedForm:
    """``form`` plus exp(median + theta_index) times an ``n x n`` pattern."""

    def total(theta: Array) -> tuple[Array, Iterator[Array]]:
        (matrix, slopes), added = form(theta), np.exp(median + theta[index]) * pattern
        return matrix + added, chain(slopes, [added[None]])

    return total
