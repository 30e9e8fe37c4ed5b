"""Half-integer Matérn kernels: products of 1-D ones, and smoother radial ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.kernels.distance import distance
from pn_torch.tensors import Array, sum_of

Numbers = TypeVar("Numbers", Tensor, Array)

#: The coefficients of p in the 1-D Matérn kernel p(r) exp(-r), with r = sqrt(2 nu) |x - x'| / l.
MATERN_POLYNOMIALS: dict[float, tuple[float, ...]] = {
    p + 0.5: tuple(2**j * math.comb(p, j) / math.perm(2 * p, j) for j in range(p + 1))
    for p in range(7)
}

# Beyond so many units the kernel is 0. Then the most entries, and inputs, to compute at a time.
_FAR, _CACHED, _GROUP = 750.0, 2**16, 8


def horner(coefficients: Sequence[float], r: Numbers) -> Numbers:
    """sum_j c_j r^j, in one new tensor or array."""
    if len(coefficients) == 1:
        return torch.full_like(r, coefficients[0])  # type: ignore[arg-type,return-value]
    value = r * coefficients[-1]
    value += coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        value *= r
        value += coefficient
    return value


def decay(r: Tensor, rate: float = 1.0) -> Tensor:
    """exp(-rate r). On some processors torch's base 2 takes a third of the time of its base e."""
    return (r * (-rate / math.log(2))).exp2_()


def polynomial_decay(coefficients: Sequence[float], r: Tensor) -> Tensor:
    """sum_j c_j r^j exp(-r)."""
    return horner(coefficients, r).mul_(decay(r))


def _excess(p: Sequence[float], r: Tensor) -> Tensor:
    """p(r) - 1 = r (1 + p_2 r (1 + p_3 / p_2 r (1 + ...))), for a Matérn kernel's polynomial."""
    value = r
    for j in range(len(p) - 1, 1, -1):
        value = r.addcmul(r, value, value=p[j] / p[j - 1])
    return value


def matern(nu: float, r: Tensor) -> Tensor:
    """The 1-D kernel at r, in fewer passes than :func:`polynomial_decay` takes."""
    value = decay(r)
    return value.addcmul(value, _excess(MATERN_POLYNOMIALS[nu], r)) if nu > 0.5 else value


def rounded_distance(a: Tensor, b: Tensor, width: float) -> Tensor:
    """The mean of ``|a - b + u|`` for u uniform within ``width`` of 0."""
    a, b = torch.broadcast_tensors(a, b)
    return torch.nn.functional.smooth_l1_loss(a, b, reduction="none", beta=width) + width / 2


class _Matern(Kernel):
    has_lengthscale = True

    def __init__(self, nu: float = 2.5, **kwargs: Any) -> None:
        if nu not in MATERN_POLYNOMIALS:
            raise ValueError(f"nu must be one of {list(MATERN_POLYNOMIALS)}, but is {nu}.")
        super().__init__(**kwargs)
        self.nu = nu


class RadialMaternKernel(_Matern):
    """k(x, x') = Matérn_nu(‖(x - x') / l‖): GPyTorch's ``MaternKernel``, for nu up to 6.5.

    An operator of order p needs nu > p. The arguments are those of :class:`ProductMaternKernel`.
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        r = distance(x1, x2, self.lengthscale.to(x1) / math.sqrt(2 * self.nu), diag)
        return matern(self.nu, r)


class ProductMaternKernel(_Matern):
    """k(x, x') = prod_i Matérn_nu(‖x_i - x'_i‖ / l_i).

    GPyTorch's ``MaternKernel`` is radial. This one factors over the inputs, which gives closed
    forms on boxes and faster convergence for integrands with smooth mixed derivatives.

    Args:
        nu: The smoothness: 0.5, 1.5, ... or 6.5.
        **kwargs: As for any GPyTorch kernel, such as ``ard_num_dims`` and ``lengthscale_prior``.
    """

    is_level = True
    #: For nu = 0.5, the lengthscales within which a factor's kink is rounded off.
    blur = 0.0

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        unit = self.lengthscale.to(x1) / math.sqrt(2 * self.nu)
        # Centring first keeps the digits of a small domain that lies far from the origin.
        origin = x2.detach().flatten(end_dim=-2)[0] if x2.numel() else 0.0
        a, b = (x1 - origin) / unit, (x2 - origin) / unit
        a, b = (a, b) if diag else (a.unsqueeze(-2), b.unsqueeze(-3))
        rank = max(a.ndim, b.ndim)
        a, b = (t[(None,) * (rank - t.ndim)].movedim(-1, 0).contiguous() for t in (a, b))
        if self.blur:
            parts = (rounded_distance(x, y, self.blur) for x, y in _groups(a, b))
            return decay(sum_of(map(_summed, parts)))
        return _Product.apply(a, b, MATERN_POLYNOMIALS[self.nu])


class _Product(torch.autograd.Function):
    """prod_i p(r_i) exp(-r_i) for r_i = |a_i - b_i|, with the inputs in the first dimension.

    Several inputs share one exponential, and the gradient keeps no temporary for any input.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, polynomial: tuple[float, ...]) -> Tensor:
        value: Any = None
        far = -math.log(torch.finfo(a.dtype).tiny)
        size = _GROUP if a.element_size() == 8 else 2  # more polynomials could overflow
        for some in zip(a.split(size), b.split(size)):
            total: Any = None
            product: Any = None
            for x, y in _groups(*some):
                r = (x - y).abs_().clamp_max_(far)
                for own in _excess(polynomial, r) if len(polynomial) > 1 else ():
                    product = own + 1 if product is None else product.addcmul_(product, own)
                total = _summed(r) if total is None else total.add_(_summed(r))
            part = decay(total) if product is None else decay(total).mul_(product)
            value = part if value is None else value.mul_(part)
        ctx.save_for_backward(a, b, value)
        ctx.polynomial = polynomial
        return value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, value), p = ctx.saved_tensors, ctx.polynomial
        # (p' - p) / r, a polynomial except for the roughest kernel.
        slope = [(j + 1) * c - p[j] for j, c in enumerate([*p[1:], 0.0])][1:]
        weights, left, right = gradients[0] * value, [], []
        for x, y in _groups(a, b):
            tau = x - y
            if slope:
                r = tau.abs().clamp_max(_FAR)
                change = weights * tau * horner(slope, r) / horner(p, r)
            else:
                change = -weights * tau.sign()
            left.append(change.sum_to_size(x.shape))
            right.append(change.sum_to_size(y.shape))
        return torch.cat(left), -torch.cat(right), None


def _summed(r: Tensor) -> Tensor:
    return r.sum(0) if len(r) > 1 else r[0]


def _groups(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few inputs at a time: few enough to stay in the cache."""
    entries = max(math.prod(map(max, a.shape[1:], b.shape[1:])), 1)
    size = min(max(_CACHED // entries, 1), _GROUP)
    return zip(a.split(size), b.split(size))
