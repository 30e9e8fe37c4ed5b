"""Poles at a face of a box, heavy tails and polynomial growth, by one change of variables.

In normal scores z, a pole (x - a)^-p and a tail that grows as (the mass beyond x)^-p both become
exp(p z^2 / 2), times a slowly varying factor. So f is modelled as such an envelope times a
stationary process. The envelope carries the Jacobian: it turns the standard normal measure into a
wider one, under which every product kernel has closed forms. With the RBF kernel this is Mehler's,
whose eigenfunctions are the Hermite polynomials.
"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed, rule
from pn_torch.functionals import Atom
from pn_torch.measures import Gaussian, Measure, NoExactRule
from pn_torch.measures.composite import product
from pn_torch.measures.scores import LARGEST_SCORE, factors_of
from pn_torch.methods.dense.families.base import Stationary, shared_and_own

# The prior standard deviation, in one dimension, of -log(1 - p). It falls as 1 / sqrt(d).
_WIDTH = float(os.environ.get("GW", 1.0))

# The values of -log(1 - p) that are tried first: p = 0.1, 0.5 and 0.9.
_STARTS = (0.1, 0.7, 2.3)

# p stays above -3, where the envelope is a narrow bell, and below 0.998.
_LEAST, _MOST = -1.4, 6.0


class GrowthKernel(Kernel):
    """k(z, z') = s(z) base(z, z') s(z'), with s(z) = exp(sum_i power_i z_i^2 / 2) and power < 1."""

    def __init__(self, base_kernel: Kernel, power: Tensor) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.register_buffer("power", power)

    def envelope(self, Z: Tensor) -> Tensor:
        """``... x n x 1``. It stops growing where its square would overflow."""
        exponent = (Z.square() * self.power).sum(-1, keepdim=True) / 2
        return exponent.clamp(-(LARGEST_SCORE**2), LARGEST_SCORE**2).exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        left, right = self.envelope(x1), self.envelope(x2)
        factor = (left * right)[..., 0] if diag else left * right.mT
        return factor * self.base_kernel.forward(x1, x2, diag=diag)


@rule(GrowthKernel)
def _embed(kernel: GrowthKernel, pair: Pair) -> Tensor:
    if any(pair.a.order + pair.b.order):
        raise NoExactRule("GrowthKernel has no exact rule for derivatives.")

    def tilted(atom: Atom) -> tuple[Atom, Tensor]:
        if atom.measure is None:
            return atom, kernel.envelope(atom.X)
        held = atom.X.index_fill(-1, atom.X.new_tensor(atom.dims).long(), 0.0)
        measure, mass = _tilted(atom.measure, kernel.power[list(atom.dims)])
        return replace(atom, measure=measure), mass * kernel.envelope(held)

    a, left = tilted(pair.a)
    b, right = (a, left) if pair.b is pair.a else tilted(pair.b)
    return left * embed(kernel.base_kernel, replace(pair, a=a, b=b)) * right.mT


def _tilted(measure: Measure, power: Tensor) -> tuple[Measure, Tensor]:
    """The probability measure that is proportional to s times ``measure``, and the mean of s."""
    factors, mass = factors_of(measure), power.new_ones(())
    parts = []
    for factor, own in zip(factors, power.split([factor.dim for factor in factors])):
        if isinstance(factor, Gaussian) and len(factor.blocks()) == factor.dim:
            mean, variance = factor.mean, factor.covariance.diagonal()
            if ((rest := 1 - own * variance) <= 0).any():
                raise NoExactRule("The envelope has no integral under so wide a Gaussian.")
            mass = mass * ((own * mean**2 / rest / 2).exp() / rest.sqrt()).prod()
            factor = Gaussian(mean / rest, variance / rest)
        elif own.any():
            raise NoExactRule("GrowthKernel has exact rules for independent normal inputs only.")
        parts.append(factor)
    return product(parts), mass


class Growth(Stationary):
    """An envelope in each normal score. The extra parameters are the values of -log(1 - power)."""

    label = "with growth"
    is_local = True

    def extra_root(self) -> Tensor:
        width = _WIDTH / len(self.lengthscale) ** 0.5
        return shared_and_own(self.lengthscale, width / 2, width)

    def extra_starts(self) -> Tensor:
        d = len(self.lengthscale)
        return (
            self.lengthscale.new_tensor(_STARTS[: 3 if d <= 3 else 1]).unsqueeze(-1).expand(-1, d)
        )

    def power(self, extra: Tensor) -> Tensor:
        """The ``d`` powers p."""
        return -(-extra.clamp(_LEAST, _MOST)).expm1() * self.chart.normal

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return GrowthKernel(kernel, self.power(extra))
