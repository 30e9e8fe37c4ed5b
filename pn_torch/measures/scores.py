"""Normal scores for boxes, in which a face lies at infinity as a density's tail does."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pn_torch.measures.base import Measure
from pn_torch.measures.box import Uniform
from pn_torch.measures.composite import Mixture, Product
from pn_torch.measures.gaussian import Gaussian

#: No score is larger. The mass beyond it is 1e-57, and exp(z^2) is still a number.
LARGEST_SCORE = 16.0


class ScoredBox(Uniform):
    """A uniform measure whose standard coordinates are z = Phi^-1((x - lower) / (upper - lower))."""

    def standard(self) -> Measure:
        return Gaussian(torch.zeros_like(self.lower), 1.0)

    def standardize(self, X: Tensor) -> Tensor:
        # Measured from the nearer face, which keeps the digits next to it.
        below, above = X - self.lower, self.upper - X
        share = torch.minimum(below, above) / (self.upper - self.lower)
        z = torch.special.ndtri(share.clamp_min(tail_mass(share.new_tensor(LARGEST_SCORE))))
        return torch.where(below < above, z, -z)

    def unstandardize(self, Z: Tensor) -> Tensor:
        gap = (self.upper - self.lower) * tail_mass(Z.abs().clamp_max(LARGEST_SCORE))
        return torch.where(Z < 0, self.lower + gap, self.upper - gap)


def tail_mass(z: Tensor) -> Tensor:
    """P(Z > z) for a standard normal Z, with all its digits."""
    return torch.erfc(z / math.sqrt(2)) / 2


def factors_of(measure: Measure) -> list[Measure]:
    """The factors of a product, or the measure itself."""
    return measure.factors if isinstance(measure, Product) else [measure]


def map_parts(measure: Measure, function: Callable[[Measure], Measure]) -> Measure:
    """``measure`` with ``function`` applied to each factor of a product and part of a mixture."""
    if isinstance(measure, Product):
        return Product(*(map_parts(factor, function) for factor in measure.factors))
    if isinstance(measure, Mixture):
        return Mixture(measure.weights, [map_parts(part, function) for part in measure.components])
    return function(measure)


def scored(measure: Measure) -> Measure:
    """The same probability measure, with normal scores as the standard coordinates of its boxes."""
    parts = [
        ScoredBox(*f.bounds).named(f.names) if isinstance(f, Uniform) else f
        for f in factors_of(measure)
    ]
    return Product(*parts) if isinstance(measure, Product) else parts[0]


def normal_inputs(measure: Measure) -> Tensor:
    """``d`` flags for the standard coordinates that are standard normal."""
    flags = [
        part.covariance.diagonal() > 0
        if isinstance(part, Gaussian)
        else torch.zeros(part.dim, dtype=torch.bool, device=measure.device)
        for part in factors_of(measure.standard())
    ]
    return torch.cat(flags)
