"""The shift-invariant kernel on intervals."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import rule, whole_measure
from pn_torch.embeddings.separable import Factor, factors_of, multiply, per_input, separable
from pn_torch.kernels.shift_invariant import ShiftInvariantKernel, bernoulli_wave
from pn_torch.measures import Measure, NoExactRule, Uniform


class ShiftInvariantFactor(Factor):
    """1 + w B(x - y), whose derivatives and antiderivatives are Bernoulli polynomials as B is."""

    def __init__(self, weight: Tensor, order: int) -> None:
        self.weight, self.order = weight, order

    def _wave(self, tau: Tensor, derivative: int) -> Tensor:
        return self.weight * bernoulli_wave(tau, self.order, derivative)

    def _check_order(self, order: int) -> None:
        if order >= self.order:
            raise ValueError(
                f"A derivative of order {order} is beyond the smoothness of ShiftInvariantKernel "
                f"with order={self.order}."
            )

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        return self._wave(x - y, 0).add_(1)

    def scales(self) -> tuple[float, float]:
        raise NoExactRule("The 1-D rule does not split at the kink in every period.")

    def derivative(self, x: Tensor, y: Tensor, p: int, q: int) -> Tensor:
        self._check_order(max(p, q))
        return (-1) ** q * self._wave(x - y, p + q) if p + q else self.value(x, y)

    def mean(self, x: Tensor, p: int, measure: Measure, pair: Pair) -> Tensor:
        self._check_order(p)
        if not isinstance(measure, Uniform):
            return super().mean(x, p, measure, pair)
        width = measure.upper - measure.lower
        return float(not p) - self._wave(x - measure.bounds.mT, p - 1).diff() / width

    def variance(self, first: Measure, second: Measure, pair: Pair) -> Tensor:
        if not (isinstance(first, Uniform) and isinstance(second, Uniform)):
            return super().variance(first, second, pair)
        corners = self._wave(first.bounds - second.bounds.mT, -2).diff(dim=-1).diff(dim=-2)
        return 1 - corners / math.prod(box.upper - box.lower for box in (first, second))


@separable(ShiftInvariantKernel)
def _factors(kernel: ShiftInvariantKernel, dim: int) -> list[Factor]:
    return [ShiftInvariantFactor(w, kernel.order) for w in per_input(kernel.weights, dim)]


@rule(ShiftInvariantKernel)
def _shift_invariant(kernel: ShiftInvariantKernel, pair: Pair) -> Tensor:
    if pair.is_value:
        return kernel.forward(pair.a.X, pair.b.X)
    box = whole_measure(pair.b)
    if pair.a.is_value and isinstance(box, Uniform):
        width = box.upper - box.lower
        if not width.requires_grad and not width.frac().any():  # whole periods cancel
            one = 1 + 0 * kernel.weights.double()[..., :1]
            return one.expand(np.broadcast_shapes(one.shape, pair.shape))
    return multiply(factors_of(kernel, pair.dim), pair)
