"""The prior's coordinates, in which peaks are searched for."""

from __future__ import annotations

import copy
from functools import cached_property

from torch import Tensor

from pn_torch.design.acquisition.space import nearest
from pn_torch.measures import Measure
from pn_torch.measures.bijected import Bijected, with_coordinates
from pn_torch.measures.scores import factors_of, normal_inputs, scored
from pn_torch.methods.evidence.depth import depths
from pn_torch.methods.evidence.symmetry import Maps, Symmetry, mirrors
from pn_torch.methods.evidence.tuning import TUNING


class Scores:
    """Coordinates z in which a prior has about mean 0 and variance 1.

    They are normal scores for densities and boxes, and those of a bijection for a density of
    several inputs. Any other input is only rescaled, and one that is held fixed is left out.

    Attributes:
        measure: The prior, but for the factor that :meth:`log_ratio` gives.
        dim: The number of coordinates.
        is_normal: Whether z is standard normal under ``measure``.
        symmetry: If there is one, points are folded by it first.
    """

    def __init__(self, measure: Measure) -> None:
        self.measure = measure = with_coordinates(measure)
        self._chart = scored(measure.normalized())
        self._normal = normal_inputs(self._chart)
        draws = self._chart.standardize(measure.sample(256, 0, "sobol"))
        self._origin = draws.mean(0).where(~self._normal, 0.0)
        self._unit = draws.std(0).where(~self._normal, 1.0)
        self._varies = self._unit > 1e-12
        self.dim, self.is_normal = int(self._varies.sum()), bool(self._normal[self._varies].all())
        self.symmetry: Symmetry | None = None

    @cached_property
    def mirrors(self) -> Maps:
        """The reflections and swaps that the prior allows."""
        return mirrors(self.measure)

    def folded(self, symmetry: Symmetry | None) -> Scores:
        new = copy.copy(self)
        new.symmetry = symmetry
        return new

    def fold(self, X: Tensor) -> Tensor:
        return X if self.symmetry is None else self.symmetry.fold(X)

    def __call__(self, X: Tensor) -> Tensor:
        """The ``n x dim`` coordinates of ``n x d`` points."""
        Z = self._chart.standardize(self.fold(X))
        return ((Z - self._origin) / self._unit)[:, self._varies]

    def _standard(self, Z: Tensor) -> Tensor:
        full = Z.new_zeros(len(Z), len(self._unit))
        full[:, self._varies] = Z
        return self._origin + self._unit * full

    def points(self, Z: Tensor) -> Tensor:
        """The points of the support that are nearest to ``n x dim`` coordinates."""
        X = self._chart.unstandardize(self._standard(Z))
        return X if self._normal.all() else X.where(self._normal, nearest(self.measure, X))

    def log_ratio(self, Z: Tensor) -> Tensor:
        """The log of the prior's density over that of ``measure``."""
        factors = factors_of(self._chart)
        parts = zip(factors, self._standard(Z).split([factor.dim for factor in factors], -1))
        own = (factor.log_ratio(z) for factor, z in parts if isinstance(factor, Bijected))
        return sum(own, Z.new_zeros(len(Z)))

    def log_density(self, Z: Tensor) -> Tensor:
        """The prior's, up to a constant. The inputs that are only rescaled count as uniform."""
        return self.log_ratio(Z) - Z[:, self._normal[self._varies]].square().sum(-1) / 2

    def posterior_depths(self, Z: Tensor, log_likelihoods: Tensor) -> Tensor:
        """How far likelihood times prior lies below its largest value, at each of ``n`` nodes."""
        joint = self.log_density(Z) - depths(log_likelihoods)
        return joint.max() - joint


@nearest.register
def _bijected(space: Bijected, X: Tensor) -> Tensor:
    return space.unstandardize(space.standardize(X))


def limits(best: Tensor) -> Tensor:
    """The largest size of each coordinate: within the prior, or not far beyond the best node."""
    return (TUNING.stride * best.abs() + TUNING.stride).clamp_min(TUNING.prior_reach)
