"""The Gram matrix of a product kernel, and its derivatives in closed form.

Each pair of nodes is visited once, a few inputs at a time, so nothing of size n x n x d is kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.gp.repeats import first_equal
from pn_torch.inference.gram import Gram, Pullback
from pn_torch.kernels.matern import MATERN_POLYNOMIALS, horner, polynomial_decay

# The most entries, and inputs, at a time. Beyond so many units a factor is 0.
_CACHED, _GROUP, _FAR = 2**16, 8, 700.0


class ProductForm(NamedTuple):
    """prod_i (1 - w_i + w_i k(|x_i - x'_i| / l_i)) + nugget [x = x'], and noise on the diagonal.

    theta holds the logarithms of the fields in this order, up to constants; of the weights, their
    logits. ``None`` stands for weights of 1, and for no nugget or noise.
    """

    lengthscale: Tensor
    weights: Tensor | None = None
    nugget: Tensor | None = None
    noise: Tensor | None = None


class _Group(NamedTuple):
    """Some inputs, with their ``g x pairs`` scaled distances.

    Attributes:
        parts: With weights, w k and 1 - w + w k.
    """

    r: Tensor
    parts: tuple[Tensor, Tensor] | None = None
    weights: Tensor | None = None


class ProductGram(Gram):
    """That of a :class:`ProductForm` at ``n x d`` nodes, for a Matérn or an RBF factor k.

    Args:
        X: The nodes.
        nu: The factor's smoothness.
        form: Maps theta to the parameters.
    """

    def __init__(self, X: Tensor, nu: float, form: Callable[[Tensor], ProductForm]) -> None:
        self.X, self.nu, self.form, n = X, nu, form, len(X)
        # Pair (s, i) is that of the nodes i and i + s mod n.
        rows = torch.arange(n, device=X.device)
        steps = (rows - rows[:, None]) % n
        ahead = steps * n + rows[:, None]
        self.places = torch.where(2 * steps <= n, ahead, ahead.mT)
        self.step = min(max(2 * _CACHED // n**2, 1), _GROUP)
        self._kept = list(self._distances()) if X.shape[-1] <= self.step else None

    def _distances(self) -> Iterator[Tensor]:
        unit, n = math.sqrt(0.5 if math.isinf(self.nu) else 2 * self.nu), len(self.X)
        Z = (self.X - self.X[0]).mT * unit
        ahead = torch.cat([Z, Z[:, : n // 2]], -1).unfold(-1, n, 1)
        for own, others in zip(Z.contiguous().split(self.step), ahead.split(self.step)):
            yield (others - own.unsqueeze(1)).abs_().flatten(1)

    @cached_property
    def _same(self) -> Tensor:
        first = first_equal(self.X)
        return (first == first.unsqueeze(-1)).to(self.X)

    def _groups(self, form: ProductForm) -> Iterator[_Group]:
        rates = form.lengthscale.reciprocal().unsqueeze(-1)
        for i, distances in enumerate(self._kept or self._distances()):
            inputs = slice(i * self.step, (i + 1) * self.step)
            r = (distances * rates[inputs]).clamp_max_(_FAR)
            if form.weights is None:
                yield _Group(r)
                continue
            w = form.weights[inputs, None]
            weighted = _factor(r, self.nu).mul_(w)
            yield _Group(r, (weighted, weighted + (1 - w)), w)

    def _values(self, groups: Iterable[_Group]) -> Tensor:
        """The product at each pair."""
        values = None
        for r, parts, _ in groups:
            if parts is not None:
                part = parts[1].prod(0)
            elif math.isinf(self.nu):
                part = r.square().sum(0).neg_().exp_()
            else:
                part = r.sum(0).neg_().exp_().mul_(horner(MATERN_POLYNOMIALS[self.nu], r).prod(0))
            values = part if values is None else values.mul_(part)
        assert values is not None
        return values

    def _derivatives(self, groups: Iterable[_Group], reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """``reduce`` of the ``g x pairs`` derivatives of log K: the lengthscales', the weights'."""
        of_lengths, of_weights = [], []
        for r, parts, w in groups:
            slopes = _log_slope(r, self.nu)
            if parts is not None and w is not None:
                shares = parts[0] / parts[1]
                slopes.mul_(shares)
                of_weights.append(reduce(shares.sub_(w)))
            of_lengths.append(reduce(slopes))
        return torch.cat(of_lengths + of_weights)

    def matrix(self, theta: Tensor) -> Tensor:
        return self.linearized(theta)[0]

    @torch.no_grad()
    def linearized(self, theta: Tensor) -> tuple[Tensor, Pullback]:
        form = self.form(theta)
        kept = list(self._groups(form)) if self._kept else None
        values = self._values(kept or self._groups(form))
        matrix = values.take(self.places)
        if form.nugget is not None:
            matrix.addcmul_(self._same, form.nugget)
        if form.noise is not None:
            matrix.diagonal().add_(form.noise)

        def pullback(weights: Tensor) -> Tensor:
            paired = torch.zeros_like(values)
            paired.scatter_add_(0, self.places.flatten(), weights.flatten()).mul_(values)
            found = [self._derivatives(kept or self._groups(form), lambda s: s.mv(paired))]
            if form.nugget is not None:
                found.append(form.nugget * (weights * self._same).sum())
            if form.noise is not None:
                found.append(form.noise * weights.trace())
            return torch.cat(found)

        return matrix, pullback

    @torch.no_grad()
    def changes(self, theta: Tensor, dual: Tensor) -> Tensor:
        form = self.form(theta)
        values = self._values(self._groups(form))

        def times_dual(slopes: Tensor) -> Tensor:
            return (slopes * values)[:, self.places] @ dual

        return self._derivatives(self._groups(form), times_dual).movedim(0, -1)


def _factor(r: Tensor, nu: float) -> Tensor:
    if math.isinf(nu):
        return r.square().clamp_max_(_FAR).neg_().exp_()
    return polynomial_decay(MATERN_POLYNOMIALS[nu], r)


def _log_slope(r: Tensor, nu: float) -> Tensor:
    """d log k / d log l."""
    if math.isinf(nu):
        return r.square().mul_(2)
    p = MATERN_POLYNOMIALS[nu]
    change = [p[j] - (j + 1) * c for j, c in enumerate([*p[1:], 0.0])]
    return horner(change, r).mul_(r).div_(horner(p, r))
