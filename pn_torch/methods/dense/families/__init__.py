"""The families among which the default inference chooses, one file each."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from pn_torch.inference.warps import Warp
from pn_torch.measures import Gaussian, Measure, Uniform, UniformSphere
from pn_torch.measures.scores import factors_of, scored
from pn_torch.methods.dense.families.additive import Additive
from pn_torch.methods.dense.families.base import Chart, Setting, Stationary
from pn_torch.methods.dense.families.growth import Growth
from pn_torch.methods.dense.families.local import Local
from pn_torch.methods.dense.families.nugget import Nugget
from pn_torch.methods.dense.families.piecewise import Piecewise, find_breaks
from pn_torch.methods.dense.families.sphere import Sphere

_SMOOTHNESS = (0.5, 1.5, 2.5, 3.5, math.inf)

# The most nodes for a family whose integral takes a sum over points.
_SUMMED = 2048

# The most inputs for a local lengthscale, and for poles at the faces of a box.
_LOCAL_DIM, _POLE_DIM = 4, 6

# A family is tried with at least so many nodes for each of its extra parameters.
_NODES_PER_EXTRA = 2

# The fewest nodes among which a break stands out.
_FEWEST_IN_PIECES = 8

# A pole is suspected if a value is so many times the usual distance from the median, at a node
# that is within this share of the nodes from an end.
_OUTLYING, _OUTERMOST = 4.0, 0.03

# Values whose sizes differ by less than this factor gain nothing from a logarithm.
_LEAST_RATIO = 1.3


class Catalogue:
    """The families for one probability measure, with the charts that they share."""

    def __init__(self, measure: Measure) -> None:
        self.measure, self.own = measure, Chart(measure)
        factors = factors_of(measure)
        curved = any(
            len(f.blocks()) < f.dim
            if isinstance(f, Gaussian)
            else isinstance(f.standard(), Gaussian)
            for f in factors
        )
        self.standard = Chart(measure, "standard coordinates") if curved else None
        self.scores = self.standard or Chart(measure, "standard coordinates")
        if any(isinstance(f, Uniform) for f in factors) and measure.dim <= _POLE_DIM:
            self.scores = Chart(scored(measure), "normal scores")

    def __call__(self, setting: Setting, Y: Tensor, noisy: bool, sums: bool) -> list[Stationary]:
        """The families for ``n x k`` values, in the order in which to try them.

        Args:
            setting: The nodes and the options.
            Y: The values.
            noisy: Whether they have noise, which a logarithm would turn into a bias.
            sums: Whether families without closed forms may take part.
        """
        n, d = setting.X.shape
        plain = not setting.degree and setting.control is None
        sums = sums and plain and n <= _SUMMED
        size = Y.abs()
        signed = ((Y > 0).all(0) | (Y < 0).all(0)) & (size.amax(0) > _LEAST_RATIO * size.amin(0))
        logarithm = sums and not noisy and bool(signed.all()) and not os.environ.get("NOLOG")

        def ladder(
            family: type[Stationary],
            chart: Chart,
            nus: Sequence[float] = _SMOOTHNESS,
            log: bool = False,
        ) -> list[Stationary]:
            found = [family(setting, chart, nu, log) for nu in nus]
            extra = len(found[0].extra_root())
            return found if not extra or n >= _NODES_PER_EXTRA * (extra + 1) else []

        if isinstance(self.measure, UniformSphere) and d == 3:
            nus = (0.5, 1.5, 2.5, math.inf)
            found = ladder(Sphere, self.own, nus)
            found += ladder(Sphere, self.own, nus, True) if logarithm else []
            return found + (ladder(Local, self.own, (1.5, 2.5)) if sums else [])

        # Whether f is simpler in the user's coordinates or in others is for the data to say.
        standard = (
            self.standard if not setting.degree and self._covers(self.standard, setting.X) else None
        )
        charts = [standard, self.own] if standard else [self.own]
        found = [family for chart in charts for family in ladder(Stationary, chart)]
        if logarithm:
            found += [family for chart in charts for family in ladder(Stationary, chart, log=True)]
        scores = self.scores if d == 1 or _has_pole(setting.X, Y) else self.standard or self.own
        if (
            not setting.degree
            and scores.normal.any()
            and self._covers(scores, setting.X)
            and not os.environ.get("NOGROW")
        ):
            found += ladder(Growth, scores, _SMOOTHNESS[1:])
        if d > 1 and len(charts[0].space.blocks()) == d and not os.environ.get("NOADD"):
            found += ladder(Additive, charts[0])
            found += ladder(Additive, charts[0], log=True) if logarithm else []
        if sums and d == 1 and not noisy and n >= _FEWEST_IN_PIECES:
            breaks = find_breaks(setting.X[:, 0], Warp(Y).latent(Y))
            if len(breaks.lower):
                found += [
                    Piecewise(setting, charts[0], nu, breaks=breaks) for nu in _SMOOTHNESS[1:]
                ]
        if sums and d <= _LOCAL_DIM and not os.environ.get("NOLOCAL"):
            found += ladder(Local, charts[0])
            found += ladder(Local, charts[0], log=True) if logarithm else []
        return found + ([] if setting.learn_noise else ladder(Nugget, charts[0], [2.5]))

    def _covers(self, chart: Chart | None, X: Tensor) -> bool:
        """Whether a chart keeps the nodes apart, as it does strictly inside the support."""
        if chart is None:
            return False
        Z = chart(X)
        close = (chart.measure.unstandardize(Z) - X).abs() <= 1e-3 * self.own.lengthscale
        at_end = Z[:, chart.normal].abs() >= 15.99
        return bool(close.all() and not at_end.any())


def _has_pole(X: Tensor, Y: Tensor) -> bool:
    """Whether an outlying value lies among the outermost nodes of some input."""
    sizes = (Y - Y.median(0).values).abs()
    largest, rows = sizes.max(0)
    ranks = (X[rows].unsqueeze(1) > X).double().mean(1)
    outermost = torch.minimum(ranks, 1 - ranks).amin(-1) <= _OUTERMOST + 1 / len(X)
    return bool((outermost & (largest > _OUTLYING * sizes.quantile(0.75, dim=0))).any())
