"""The Brownian kernel on intervals."""

from __future__ import annotations

import math

from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.separable import Factor, separable
from pn_torch.kernels.brownian import BrownianKernel, brownian
from pn_torch.measures import Measure, NoExactRule, Uniform


def _mean_distance(x: Tensor, box: Uniform) -> Tensor:
    """E |x - t| for t uniform on an interval."""
    # Not clamp, whose gradient at a bound differs between versions of torch.
    nearest = x.where(x >= box.lower, box.lower).where(x <= box.upper, box.upper)
    squares = (nearest - box.lower) ** 2 + (box.upper - nearest) ** 2
    return squares / (2 * (box.upper - box.lower)) + (x - nearest).abs()


class BrownianFactor(Factor):
    """min(x, y) = (|x| + |y| - |x - y|) / 2."""

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        return brownian(x, y)

    def scales(self) -> tuple[float, float]:
        return 1e300, math.inf  # piecewise linear

    def derivative(self, x: Tensor, y: Tensor, p: int, q: int) -> Tensor:
        if p or q:
            raise ValueError("A derivative is beyond the smoothness of BrownianKernel.")
        return brownian(x, y)

    def mean(self, x: Tensor, p: int, measure: Measure, pair: Pair) -> Tensor:
        if p or not isinstance(measure, Uniform):
            if not p and measure.knots()[0] < 0:
                raise NoExactRule("The 1-D rule does not split at the Brownian kernel's origin.")
            return super().mean(x, p, measure, pair)
        magnitude = x.where(x >= 0, -x)  # one-sided at 0, where the usual domain starts
        from_origin = _mean_distance(x.new_zeros(()), measure)
        return (magnitude + from_origin - _mean_distance(x, measure)) / 2

    def variance(self, first: Measure, second: Measure, pair: Pair) -> Tensor:
        if not (isinstance(first, Uniform) and isinstance(second, Uniform)):
            return super().variance(first, second, pair)
        origin = first.lower.new_zeros(())
        corners = ((first.bounds - second.bounds.mT).abs() ** 3).diff(dim=-1).diff(dim=-2)
        between = -corners / (6 * (first.upper - first.lower) * (second.upper - second.lower))
        return (_mean_distance(origin, first) + _mean_distance(origin, second) - between) / 2


@separable(BrownianKernel)
def _factors(kernel: BrownianKernel, dim: int) -> list[Factor]:
    return [BrownianFactor()] * dim
