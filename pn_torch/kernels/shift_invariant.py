"""Periodic kernels on the unit cube, whose Gram matrices on a lattice are circulant."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor

from pn_torch.kernels.distance import coordinates
from pn_torch.tensors import ArrayLike, as_tensor

# scipy.special.bernoulli has only 12 correct digits.
_BERNOULLI = (1, -1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42, 0, -1 / 30, 0, 5 / 66)


@cache
def _coefficients(order: int, degree: int) -> list[float]:
    scale = (-1) ** (order + 1) * (2 * math.pi) ** (2 * order)
    factorials = (math.factorial(k) * math.factorial(degree - k) for k in range(degree + 1))
    return [scale * number / size for number, size in zip(_BERNOULLI, factorials)]


def bernoulli_wave(tau: Tensor, order: int, derivative: int = 0) -> Tensor:
    """A derivative of sum_{h != 0} exp(2 pi i h tau) / h^(2 order); antiderivatives if negative.

    On [0, 1] the sum is a multiple of the Bernoulli polynomial of degree 2 ``order``.
    """
    t = tau - tau.floor()
    first, second, *rest = _coefficients(order, 2 * order - derivative)
    value = (first * t).add_(second)
    for coefficient in rest:
        value = value.mul_(t).add_(coefficient)
    return value


class ShiftInvariantKernel(Kernel):
    """k(x, x') = prod_i (1 + w_i sum_{h != 0} exp(2 pi i h (x_i - x'_i)) / h^(2 order)).

    It has period 1 in each input, and reproduces the Korobov space of functions with ``order``
    square-integrable mixed derivatives. On lattice nodes, :class:`~pn_torch.LatticeGP` solves it
    by the FFT.

    Args:
        order: The smoothness: 1, 2, 3 or 4.
        weights_prior: A prior on the ``weights`` w, which say how much each input matters.
        weights_constraint: Their constraint; by default they are positive.
        **kwargs: As for any GPyTorch kernel. ``ard_num_dims=d`` gives each input its own weight.

    Example:
        >>> kernel = pn.kernels.ShiftInvariantKernel(order=2)
        >>> pn.kernel_variance(kernel, pn.Uniform([0, 0], [1, 1])).item()
        1.0
    """

    def __init__(
        self,
        order: int = 2,
        weights_prior: Prior | None = None,
        weights_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        if order not in (1, 2, 3, 4):
            raise ValueError(f"order must be 1, 2, 3 or 4, but is {order}.")
        super().__init__(**kwargs)
        self.order = int(order)
        raw = torch.zeros(*self.batch_shape, 1, self.ard_num_dims or 1)
        self.register_parameter("raw_weights", torch.nn.Parameter(raw))
        self.register_constraint("raw_weights", weights_constraint or Positive())
        if weights_prior is not None:
            self.register_prior("weights_prior", weights_prior, "weights")

    @property
    def weights(self) -> Tensor:
        """``[batch] x 1 x (1 or d)``."""
        return self.raw_weights_constraint.transform(self.raw_weights)

    @weights.setter
    def weights(self, value: ArrayLike) -> None:
        value = as_tensor(value, "weights").to(self.raw_weights)
        self.initialize(raw_weights=self.raw_weights_constraint.inverse_transform(value))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        weights = self.weights.to(x1).expand(*self.weights.shape[:-1], x1.shape[-1])
        weights = (weights[..., 0, :] if diag else weights).split(1, dim=-1)
        factors = (
            (weight * bernoulli_wave(a - b, self.order)).add_(1)
            for weight, (a, b) in zip(weights, coordinates(x1, x2, diag))
        )
        return math.prod(factors, start=next(factors))
