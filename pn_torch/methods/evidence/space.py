"""The prior's coordinates, in which peaks are searched for."""

from __future__ import annotations

from torch import Tensor

from pn_torch.design.acquisition.space import nearest
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.methods.evidence.depth import depths
from pn_torch.methods.evidence.tuning import TUNING


class Scores:
    """Coordinates z in which a prior has about mean 0 and variance 1.

    They are normal scores for densities and boxes. Any other input is only rescaled, and one that
    is held fixed is left out.

    Attributes:
        dim: The number of inputs that vary.
        is_normal: Whether z is exactly standard normal, and has every input.
    """

    def __init__(self, measure: Measure) -> None:
        self.measure, self._chart = measure, scored(measure.normalized())
        self._normal = normal_inputs(self._chart)
        draws = self._chart.standardize(measure.sample(256, 0, "sobol"))
        self._origin = draws.mean(0).where(~self._normal, 0.0)
        self._unit = draws.std(0).where(~self._normal, 1.0)
        self._varies = self._unit > 1e-12
        self.dim, self.is_normal = int(self._varies.sum()), bool(self._normal.all())

    def __call__(self, X: Tensor) -> Tensor:
        """The ``n x dim`` coordinates of ``n x d`` points."""
        return ((self._chart.standardize(X) - self._origin) / self._unit)[:, self._varies]

    def points(self, Z: Tensor) -> Tensor:
        """The points of the support that are nearest to ``n x dim`` coordinates."""
        full = Z.new_zeros(len(Z), len(self._unit))
        full[:, self._varies] = Z
        X = self._chart.unstandardize(self._origin + self._unit * full)
        return X if self.is_normal else X.where(self._normal, nearest(self.measure, X))

    def log_density(self, Z: Tensor) -> Tensor:
        """That of the normal scores, up to a constant. The other inputs count as uniform."""
        return -Z[:, self._normal[self._varies]].square().sum(-1) / 2

    def posterior_depths(self, Z: Tensor, log_likelihoods: Tensor) -> Tensor:
        """How far likelihood times prior lies below its largest value, at each of ``n`` nodes."""
        joint = self.log_density(Z) - depths(log_likelihoods)
        return joint.max() - joint


def limits(best: Tensor) -> Tensor:
    """The largest size of each coordinate: within the prior, or not far beyond the best node."""
    return (TUNING.stride * best.abs() + TUNING.stride).clamp_min(TUNING.prior_reach)
