"""What the nodes show of a mean between two limits, whatever the fit. Each stands for its cell."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pn_torch.families.setting import Chart
from pn_torch.inference.distribution import half_width_factor
from pn_torch.inference.errors import Belief
from pn_torch.inference.posterior import Posterior, Wrapped
from pn_torch.inference.rules import is_same
from pn_torch.measures import Measure
from pn_torch.tensors import TINY


def cell_masses(chart: Chart, X: Tensor) -> Tensor:
    """The ``n`` masses that are nearest to each node."""
    draws, nodes = ((Z - chart.draws[0]) / chart.lengthscale for Z in (chart.draws, chart(X)))
    nearest = torch.cdist(draws, nodes).argmin(-1)
    return nearest.bincount(minlength=len(X)).to(X) / len(nearest)


def unmet(chart: Chart, X: Tensor) -> float:
    """The deviation whose 95% interval reaches to 3 / n, the most mass that n nodes may all miss.

    n is their effective number (Kish's).
    """
    if not len(X):
        return torch.inf
    return 3 * cell_masses(chart, X).square().sum().item() / half_width_factor(3)


def capped(posterior: Posterior, chart: Chart, X: Tensor, Y: Tensor, limits: Tensor) -> Posterior:
    """``posterior``, whose means are no more in doubt than their distance from the cells' sums.

    A fit knows of no ``2 x m`` limits, and may allow for a peak or a tail far beyond them.
    """
    if not limits.isfinite().all(0).any() or (own := posterior.integral(chart.measure)) is None:
        return posterior
    mean = (masses := cell_masses(chart, X)) @ Y
    parts = own.mean[:, 0] - mean, (masses[:, None] * (Y - mean)).norm(dim=0)
    most = torch.stack([*parts, limits.diff(dim=0)[0] * unmet(chart, X)]).norm(dim=0)
    errors = [e for e in own.errors if not e.cause.endswith("draws")]
    if not (over := replace(own, errors=errors).stddev() > most[:, None]).any():
        return posterior
    errors = [e._replace(scale=e.scale.nan_to_num(*[TINY**-0.25] * 2)) for e in errors]
    factor = most[:, None] / replace(own, errors=errors).stddev()
    scales = iter(factor * error.scale for error in errors)
    errors = [
        e if e.cause.endswith("draws") else e._replace(scale=next(scales).where(over, e.scale))
        for e in own.errors
    ]
    return _WithIntegral(posterior, chart.measure, replace(own, errors=errors))


class _WithIntegral(Wrapped):
    """A posterior with another ``belief`` about its integral against one ``measure``."""

    def __init__(self, inner: Posterior, measure: Measure, belief: Belief) -> None:
        super().__init__(inner)
        self.measure, self.belief = measure, belief

    def integral(self, measure: Measure) -> Belief | None:
        return self.belief if is_same(self.measure, measure) else self.inner.integral(measure)
