"""The Gram matrix of a product kernel at fixed nodes, which a search needs thousands of times.

Each pair of nodes is visited once. The gradient is in the parameters alone, and is recomputed a few
inputs at a time, so nothing of size n x n x d is kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.gp.repeats import first_equal
from pn_torch.kernels.matern import MATERN_POLYNOMIALS

# The most entries, and inputs, at a time. Beyond so many units a factor is 0.
_CACHED, _GROUP, _FAR = 2**16, 8, 700.0


class ProductForm(NamedTuple):
    """prod_i (1 - w_i + w_i k(|x_i - x'_i| / l_i)) + nugget [x = x'], for a Matérn or RBF k.

    ``None`` stands for weights of 1, and for no nugget.
    """

    nu: float
    lengthscale: Tensor
    weights: Tensor | None = None
    nugget: Tensor | None = None

    @property
    def _log_rates(self) -> Tensor:
        return math.log(0.5 if math.isinf(self.nu) else 2 * self.nu) / 2 - self.lengthscale.log()

    def gram(self, X: Tensor) -> Tensor:
        """The matrix at ``n x d`` nodes."""
        values = _Pairs.apply((X - X[0]).mT, self._log_rates, self.weights, self.nu)
        matrix = values.flatten()[_places(X)]
        if self.nugget is None:
            return matrix
        first = first_equal(X)
        return matrix + self.nugget * (first == first.unsqueeze(-1))

    @torch.no_grad()
    def changes(self, X: Tensor, dual: Tensor) -> Tensor:
        """The derivatives of the matrix times ``n x k`` vectors, in a last dimension.

        They are in the ``d`` log lengthscales, and then in the logits of any weights.
        """
        Z, places = (X - X[0]).mT, _places(X)
        value = _Pairs.apply(Z, self._log_rates, self.weights, self.nu).flatten()
        of_lengths, of_logits = [], []
        for inputs, of_rate, of_weight in _log_slopes(Z, self._log_rates, self.weights, self.nu):
            of_lengths.append(-(of_rate * value)[:, places] @ dual)
            if self.weights is not None:
                w = self.weights[inputs, None]
                of_logits.append((of_weight * value * w * (1 - w))[:, places] @ dual)
        return torch.cat(of_lengths + of_logits).movedim(0, -1)


def _places(X: Tensor) -> Tensor:
    """``n x n`` indices into the pairs, whose entry (s, i) is for the nodes i and i + s mod n."""
    n, rows = len(X), torch.arange(len(X), device=X.device)
    steps = (rows - rows[:, None]) % n
    ahead = steps * n + rows[:, None]
    return torch.where(2 * steps <= n, ahead, ahead.mT)


def _distances(Z: Tensor, log_rates: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some inputs at a time, with their ``g x (n / 2 + 1) x n`` scaled distances."""
    (d, n), scaled = Z.shape, Z * log_rates.exp().unsqueeze(-1)
    ahead = torch.cat([scaled, scaled[:, : n // 2]], -1).unfold(-1, n, 1)
    step = min(max(2 * _CACHED // n**2, 1), _GROUP)
    for inputs in (slice(i, i + step) for i in range(0, d, step)):
        yield inputs, (ahead[inputs] - scaled[inputs, None]).abs_().clamp_max_(_FAR)


def _horner(coefficients: Sequence[float], r: Tensor) -> Tensor:
    """sum_j c_j r^j, in one new tensor."""
    if len(coefficients) == 1:
        return torch.full_like(r, coefficients[0])
    value = torch.mul(r, coefficients[-1]).add_(coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        value.mul_(r).add_(coefficient)
    return value


def _factor(r: Tensor, nu: float) -> Tensor:
    if math.isinf(nu):
        return r.square().clamp_max_(_FAR).neg_().exp_()
    return r.neg().exp_().mul_(_horner(MATERN_POLYNOMIALS[nu], r))


def _log_slope(r: Tensor, nu: float) -> Tensor:
    """d log k / d log r."""
    if math.isinf(nu):
        return r.square().mul_(-2)
    p = MATERN_POLYNOMIALS[nu]
    change = [(j + 1) * c - p[j] for j, c in enumerate([*p[1:], 0.0])]
    return _horner(change, r).mul_(r).div_(_horner(p, r))


def _log_slopes(
    Z: Tensor, log_rates: Tensor, weights: Tensor | None, nu: float
) -> Iterator[tuple[slice, Tensor, Any]]:
    """Some inputs at a time, with each pair's derivatives of log K in their log rate and weight."""
    for inputs, r in _distances(Z, log_rates):
        slopes = _log_slope(r, nu).flatten(1)
        if weights is None:
            yield inputs, slopes, None
            continue
        w, k = weights[inputs, None], _factor(r, nu).flatten(1)
        inverse = torch.addcmul(1 - w, w, k).reciprocal_()
        yield inputs, slopes.mul_(k.mul_(inverse)).mul_(w), k.sub_(inverse)


class _Pairs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, Z: Tensor, log_rates: Tensor, weights: Any, nu: float) -> Tensor:
        value = Z.new_ones(Z.shape[-1] // 2 + 1, Z.shape[-1])
        for inputs, r in _distances(Z, log_rates):
            if weights is not None:
                w = weights[inputs, None, None]
                value.mul_(_factor(r, nu).mul_(w).add_(1 - w).prod(0))
            elif math.isinf(nu):
                value.mul_(r.square_().sum(0).neg_().exp_())
            else:
                value.mul_(r.sum(0).neg_().exp_()).mul_(_horner(MATERN_POLYNOMIALS[nu], r).prod(0))
        ctx.save_for_backward(Z, log_rates, weights, value)
        ctx.nu = nu
        return value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (Z, log_rates, weights, value), nu = ctx.saved_tensors, ctx.nu
        of_log = (gradients[0] * value).flatten()
        of_rates, of_weights = torch.empty_like(log_rates), torch.empty_like(log_rates)
        for inputs, of_rate, of_weight in _log_slopes(Z, log_rates, weights, nu):
            of_rates[inputs] = of_rate @ of_log
            if weights is not None:
                of_weights[inputs] = of_weight @ of_log
        return None, of_rates, None if weights is None else of_weights, None
