"""Half-integer Matérn kernels: products of 1-D ones, and smoother radial ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.kernels.distance import differences, distance

#: The coefficients of p in the 1-D Matérn kernel p(r) exp(-r), with r = sqrt(2 nu) |x - x'| / l.
MATERN_POLYNOMIALS: dict[float, tuple[float, ...]] = {
    p + 0.5: tuple(2**j * math.comb(p, j) / math.perm(2 * p, j) for j in range(p + 1))
    for p in range(7)
}


def horner(coefficients: Sequence[float], r: Tensor) -> Tensor:
    """sum_j c_j r^j."""
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * r + coefficient
    return value


def polynomial_decay(coefficients: Sequence[float], r: Tensor) -> Tensor:
    """sum_j c_j r^j exp(-r)."""
    return horner(coefficients, r) * r.neg().exp_()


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
        return polynomial_decay(MATERN_POLYNOMIALS[self.nu], r)


class ProductMaternKernel(_Matern):
    """k(x, x') = prod_i Matérn_nu(‖x_i - x'_i‖ / l_i).

    GPyTorch's ``MaternKernel`` is radial. This one factors over the inputs, which gives closed
    forms on boxes and faster convergence for integrands with smooth mixed derivatives.

    Args:
        nu: The smoothness: 0.5, 1.5, ... or 6.5.
        **kwargs: As for any GPyTorch kernel, such as ``ard_num_dims`` and ``lengthscale_prior``.
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        taus = differences(x1, x2, self.lengthscale.to(x1) / math.sqrt(2 * self.nu), diag)
        factors = (polynomial_decay(MATERN_POLYNOMIALS[self.nu], tau.abs()) for tau in taus)
        return math.prod(factors, start=next(factors))
