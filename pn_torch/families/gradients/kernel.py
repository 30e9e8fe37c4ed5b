"""A kernel for functions of a few directions and of many inputs at once, with its derivatives."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.families.gradients.sample import SPAN, Derivatives
from pn_torch.kernels.distance import distance

# Entries computed at a time, so that temporaries stay in the processor's cache.
_CACHED = 2**17


class Parameters(NamedTuple):
    """Those of a :class:`DifferentiableKernel`, with its symbols."""

    radial: Tensor  # A
    metric: Tensor  # M, d x d
    alpha: Tensor
    product: Tensor  # B
    odds: Tensor  # w, d
    rates: Tensor  # rho, d
    linear: Tensor  # v, d
    nugget: Tensor  # nu
    noise: Tensor  # the variance of a derivative's noise, over the derivative's own


class DifferentiableKernel(Kernel):
    r"""With :math:`h = x - y`, the sum of a radial kernel, a product, a linear one and a nugget:

    .. math:: A \Big(1 + \frac{h^T M h}{2 \alpha}\Big)^{-\alpha}
        + B \frac{\prod_i \big(1 + w_i / (1 + \rho_i h_i^2 / 2)\big) - 1}{\prod_i (1 + w_i)}
        + \sum_i v_i x_i y_i + \nu [x = y]

    The first suits functions of the directions in which M is large. The second suits those whose
    inputs interact little. The nugget has no derivative.
    """

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self.own = parameters

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if diag:
            return _Pairs(self.own, x1.unsqueeze(-2), x2.unsqueeze(-2)).values()[..., 0, 0]
        parts = x1.split(rows_beside(x2), -2)
        return torch.cat([_Pairs(self.own, x, x2).values() for x in parts], -2)

    def with_slopes(self, X: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The ``t x n`` covariances of f(X) with f(nodes), and ``t x n x d`` with its gradients."""
        pairs = _Pairs(self.own, X, nodes)
        return pairs.values(), pairs.slopes()

    def with_derivatives(self, X: Tensor, seen: Derivatives) -> Tensor:
        """The ``t x N`` covariances of f(X) with the derivatives."""
        slopes = (
            _Pairs(self.own, x, seen.nodes).slopes() for x in X.split(rows_beside(seen.nodes))
        )
        return torch.cat(
            [torch.einsum("tja,jqa->tjq", s, seen.directions) for s in slopes]
        ).flatten(1)

    def of_derivatives(self, seen: Derivatives) -> Tensor:
        """Their ``N x N`` covariance, with their noise. A direction of zeros has variance 1."""
        nodes, U = seen.nodes, seen.directions
        size = max(16 * _CACHED // U.numel(), 1)
        parts = zip(nodes.split(size), U.split(size), torch.eye(len(U)).to(U).split(size))
        blocks = [
            _Pairs(self.own, x, nodes).curvatures(own, U, 1 + self.own.noise * same)
            for x, own, same in parts
        ]
        matrix = (torch.cat(blocks) if len(blocks) > 1 else blocks[0]).flatten(2).flatten(0, 1)
        return matrix if seen.real.all() else matrix + (~seen.real).diag()


class RoughKernel(Kernel):
    """A radial Matérn-1/2, whose metric is the covariance of the gradient under ``parameters``."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        diagonal = parameters.product * parameters.rates * parameters.odds / (1 + parameters.odds)
        matrix = parameters.radial * parameters.metric + diagonal.diag()
        values, vectors = torch.linalg.eigh(matrix / matrix.trace())
        self.turn = vectors * values.clamp_min(0).sqrt()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return (-distance(x1 @ self.turn, x2 @ self.turn, SPAN, diag)).exp()


def rows_beside(nodes: Tensor) -> int:
    """How many points to pair with ``nodes`` at a time."""
    return max(_CACHED // max(nodes.numel(), 1), 1)


class _Pairs:
    """The kernel between ``... x t x d`` points x and ``... x n x d`` points y."""

    def __init__(self, own: Parameters, x: Tensor, y: Tensor) -> None:
        self.own, self.x, self.y = own, x.unsqueeze(-2), y.unsqueeze(-3)
        self.h = self.x - self.y
        self.turned = (x @ own.metric).unsqueeze(-2) - (y @ own.metric).unsqueeze(-3)
        self.squares = torch.linalg.vecdot(self.h, self.turned).clamp_min(0)
        self.base = 1 + self.squares / (2 * own.alpha)
        self.radial = own.radial * (-own.alpha * (self.squares / (2 * own.alpha)).log1p()).exp()
        self.stretched = own.rates * self.h
        self.cauchy = torch.addcmul(x.new_ones(()), self.stretched, self.h, value=0.5).reciprocal()
        self.terms = own.odds * self.cauchy
        self.logarithm = self.terms.log1p().sum(-1)
        self.product = own.product * (self.logarithm - own.odds.log1p().sum()).exp()

    def values(self) -> Tensor:
        linear = (self.x[..., 0, :] * self.own.linear) @ self.y[..., 0, :, :].mT
        product = -self.product * (-self.logarithm).expm1()  # with its digits, for a sum of inputs
        return self.radial + product + linear + self.own.nugget * (self.squares == 0)

    def _decay(self) -> Tensor:
        """Each factor's log-derivative in y, over rho h."""
        return self.cauchy * self.terms / (1 + self.terms)

    def slopes(self) -> Tensor:
        """The ``t x n x d`` derivatives in y."""
        found = torch.addcmul(
            self.x * self.own.linear, (self.radial / self.base).unsqueeze(-1), self.turned
        )
        return found.addcmul(self.product.unsqueeze(-1), self._decay() * self.stretched)

    def curvatures(self, U: Tensor, V: Tensor, factor: Tensor) -> Tensor:
        """``t x r x n x r`` derivatives along ``U`` in x and ``V`` in y, times ``t x n`` factors.

        For each pair of points, the ``d x d`` matrix is a multiple of M, a diagonal and two outer
        products.
        """
        own, decay = self.own, self._decay()
        slopes, product = decay * self.stretched, factor * self.product
        radial = factor * self.radial / self.base
        bends = slopes.square() + decay * own.rates * (4 * self.cauchy - 3)
        diagonal = product.unsqueeze(-1) * bends + own.linear

        def last(tensor: Tensor, dim: int) -> Tensor:
            """With the n points last, since elementwise work along r or d would be slow."""
            return tensor.movedim(dim, -1).contiguous()

        # Everything that multiplies U is gathered first, as t x d x r x n.
        right = last(diagonal, 1).unsqueeze(2) * last(V.mT, 0)
        right = right.addcmul(radial[:, None, None], last((V @ own.metric).mT, 0))
        found = (U @ right.flatten(2)).unflatten(2, right.shape[2:])
        outer = (slopes, product), (self.turned, (1 + 1 / own.alpha) * radial / self.base)
        for vector, size in outer:
            first, second = U @ vector.mT * -size.unsqueeze(1), vector.transpose(0, 1) @ V.mT
            found = found.addcmul(first.unsqueeze(2), last(second, 0).unsqueeze(1))
        return found.mT
