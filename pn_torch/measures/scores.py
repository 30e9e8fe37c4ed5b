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
from pn_torch.tensors import EPS

#: No score is larger. The mass beyond it is 1e-57, and exp(z^2) is still a number.
LARGEST_SCORE = 16.0


class ScoredBox(Uniform):
    """A uniform measure whose standard coordinates are z = Phi^-1((x - lower) / width)."""

    def standard(self) -> Measure:
        return Gaussian(torch.zeros_like(self.lower), 1.0)

    def _least(self, face: Tensor) -> Tensor:
        """The least share of the width that can be told from a face."""
        share = EPS * face.abs() / (self.upper - self.lower)
        return share.clamp(tail_mass(face.new_tensor(LARGEST_SCORE)), face.new_tensor(1e-3))

    def standardize(self, X: Tensor) -> Tensor:
        # Measured from the nearer face, which keeps the digits next to it.
        width = self.upper - self.lower
        below = ((X - self.lower) / width).maximum(self._least(self.lower))
        above = ((self.upper - X) / width).maximum(self._least(self.upper))
        z = torch.special.ndtri(torch.minimum(below, above))
        return torch.where(below < above, z, -z)

    def unstandardize(self, Z: Tensor) -> Tensor:
        width, share = self.upper - self.lower, tail_mass(Z.abs())
        below = self.lower + width * share.maximum(self._least(self.lower))
        above = self.upper - width * share.maximum(self._least(self.upper))
        return torch.where(Z < 0, below, above)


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


def to_faces(measure: Measure, X: Tensor) -> Tensor:
    """The ``2 x d x n`` masses between points and each face of a box; 0 in any other input."""
    chart = scored(measure)
    if not (bounded := normal_inputs(chart) & ~normal_inputs(measure)).any():
        return X.new_zeros(2, *X.mT.shape)
    Z = chart.standardize(X).mT
    return tail_mass(torch.stack([-Z, Z])).where(bounded.unsqueeze(-1), 0)
