"""Values that may lie on the flank of a peak which no node has climbed.

They can be small beside the others, and show only against what those predict: in the logarithm
beside a higher peak, or over a smooth background. The peak gets probes, and until they reach its
top, a place in the interval.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from pn_torch.discrepancy.peaks import crowd
from pn_torch.discrepancy.regimes import are_outer
from pn_torch.functionals import Evaluation
from pn_torch.inference.average import best_only
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.data import Data
from pn_torch.inference.fit import fit
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.stages import ADAPTED
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.tensors import EPS

# The flank of a second peak lies so many nats below the top. Any higher one is a peak of its own.
_FLANK = 2.0, 14.0

# A residual of more standard deviations is not chance, nor is one of so many times the median.
_UNFORESEEN, _SUSPECT = 4.0, 8.0

# The background is fitted to at most so many of the first rows, without this share of them.
_ROWS, _TRIMMED = 96, 1 / 8

# The top of a flank is so many times the background's usual error, and its foot the second number.
_TOWERING, _FOOT = 50.0, 8.0

# Beyond this normal score in any input, a value is taken for a rise towards an end.
_CENTRAL = 2.0

# In normal scores: the radius of the first probes, and the longest step towards a top.
_NEAR, _STEP = 0.1, 0.8

# The ridge on the differences between a peak's curvatures along the inputs.
_ROUNDNESS = 0.02


class Flank(NamedTuple):
    """A peak that may be there.

    Attributes:
        center: Its ``d`` likely normal scores.
        radius: The distance from there at which probes would show the most.
        size: Its likely integral, or ``None`` for one like that of the known peak.
    """

    center: Tensor
    radius: Tensor | float
    size: Tensor | None


def flank(fitted: Fitted, plain: Candidate, measure: Measure, column: int) -> Flank | None:
    """That of one output of a fit, given an ordinary GP on the same data."""
    chart, X, Y = scored(measure), fitted.data.X, fitted.data.Y
    if not normal_inputs(chart).any():  # a finite support has no place between its points
        return None
    if found := _beside_peak(fitted, measure, column):
        return found
    if (heights := _over_background(fitted, plain, measure)) is None:
        return None
    Z, usual, top = chart.standardize(X), (Y - Y.median()).abs().quantile(0.75), heights.max()
    rows = heights.topk(min(int(heights.count_nonzero()), 2 * crowd(measure.dim))).indices
    if len(rows) < measure.dim + 2:
        return Flank(Z[rows[0]], _NEAR, top.minimum(usual))
    found = _gaussian(Z, rows, heights[rows].log(), normal_inputs(chart))
    return found and found._replace(size=top.maximum(usual).clamp_max(cast(Tensor, found.size)))


def _beside_peak(fitted: Fitted, measure: Measure, column: int) -> Flank | None:
    """That of values which a valley parts from the top, or whose logarithm is unforeseen."""
    X, logs, errors = fitted.data.X, fitted.best.hypothesis.values[column], fitted.errors
    depth, top = logs.max() - logs, X[logs.argmax()]
    if not fitted.logarithm or depth.quantile(0.75) < _FLANK[1] / 2 or are_outer(measure, top):
        return None
    ways = X.lerp(top, X.new_tensor([0.25, 0.5])[:, None, None]).flatten(0, 1)
    valleys = fitted.warp.latent(fitted.mean(ways))[:, column].view(2, -1).amin(0)
    unforeseen = (errors.residuals[column] > 1) & (errors.standardized[column] > _UNFORESEEN)
    parted, chart = ((valleys < logs - 1) | unforeseen) & (depth > 0), scored(measure)
    least, rows = depth.where(parted, torch.inf).sort()
    Z, rows = chart.standardize(X), rows[least < _FLANK[1]][: 2 * crowd(measure.dim)]
    if not len(rows):
        return None
    # The rows of one flank lie nearer to its highest than to the top.
    rows = rows[(Z[rows] - Z[rows[0]]).norm(dim=-1) <= (Z[rows] - Z[logs.argmax()]).norm(dim=-1)]
    if found := _gaussian(Z, rows, logs[rows], normal_inputs(chart)):
        return found._replace(size=None)
    lone = least[0] > _FLANK[0] and len(rows) < measure.dim + 2
    return Flank(Z[rows[0]], _NEAR, None) if lone else None


def _over_background(fitted: Fitted, plain: Candidate, measure: Measure) -> Tensor | None:
    """``n`` heights over a stationary fit without the worst rows. Off the flank they are 0."""
    X, Y, error, chart = fitted.data.X, fitted.data.Y, fitted.data.error, scored(measure)
    families: list[Any] = [family for family, _ in fitted.ranking]
    simple = [family for family in families if not (family.label or family.logarithm)]
    exact = simple and not simple[0].setting.noisy and plain.hypothesis.data is fitted.data
    if not exact or Y.shape[-1] > 1 or measure.dim == 1:
        return None
    misses = plain.left_out.values[0].abs() * plain.hypothesis.warp.unit
    own = (fitted.errors.residuals[0] * fitted.warp.slope(Y)[:, 0]).abs()
    Z, first = chart.standardize(X), slice(_ROWS)
    spacing = torch.cdist(Z[first], Z[first]).topk(2, largest=False).values[:, 1].quantile(0.75)
    # Probes on a flank vouch for each other, so a crowd of them is suspect too.
    probes = (torch.cdist(Z, Z[:ADAPTED]) < (spacing / 4).clamp_max(_NEAR)).sum(-1) - 1
    doubts = (misses / misses.median() / _SUSPECT).maximum(probes / (measure.dim + 1) * 2)
    doubt, suspect = (doubts * ~are_outer(measure, X)).max(0)
    explained = misses[suspect] > _TOWERING * own[suspect]
    if not doubt > 1 or explained or are_outer(chart, X[suspect], _CENTRAL):
        return None
    distances = (Z - Z[suspect]).norm(dim=-1) / spacing
    kept = ((distances > 1) & (misses <= misses.quantile(1 - _TRIMMED))).nonzero()[first, 0]
    if len(kept) < crowd(measure.dim):
        return None
    data = Data(Evaluation(X[kept]), Y[kept], None if error is None else error[kept])
    smooth = fit([replace(simple[0], nu=nu) for nu in (2.5, math.inf)], data, average=best_only)
    best, unit = smooth.best, smooth.warp.unit[0]
    # The error grows away from the rows that are kept, and a fitted scale may flatter it.
    spread = (best.left_out.values[0] * best.left_out.variances.rsqrt()).abs().quantile(0.75)
    errors = unit * spread * best(Evaluation(X)).variance[0].clamp_min(EPS).sqrt()
    heights = (Y - smooth.mean(X))[:, 0] * (distances < 2)
    heights = heights * heights[row := heights.abs().argmax()].sign()
    if heights[row] <= _TOWERING * errors[row] or are_outer(chart, X[row], _CENTRAL):
        return None
    return heights.where(heights > _FOOT * errors, 0)


def _gaussian(Z: Tensor, rows: Tensor, logs: Tensor, free: Tensor) -> Flank | None:
    """The bell through the log heights at some ``rows``, if its top is twice as high as any node's.

    That is h exp(-sum_i (z_i - c_i)^2 / 2 w_i^2), with nearly equal w_i, in the ``free`` scores.
    A pole or a plateau tops its own bell.
    """
    top = Z[rows][logs.argmax()]
    U, d = (Z[rows] - top)[:, free], int(free.sum())
    if len(U) < d + 2:
        return None
    unit = U.norm(dim=-1).median() + EPS
    U, weights = U / unit, 1 / (1 + (logs.max() - logs) / 4).unsqueeze(-1)
    squares = U.square()
    basis = weights * torch.cat([squares, U, squares.sum(-1, True), U[:, :1] * 0 + 1], -1)
    ridge = _ROUNDNESS * torch.eye(d, 2 * d + 2).to(U)
    values = torch.cat([weights[:, 0] * (logs - logs.max()), U.new_zeros(d)])
    own, slope, (shared, level) = (torch.cat([basis, ridge]).pinverse() @ values).split([d, d, 2])
    # Where the values show no curvature, they rise for as long a step as is allowed.
    rates = (-2 * (own + shared)).maximum(slope.norm() * unit / _STEP)
    rise = level + (slope.square() / rates).sum() / 2
    center, widths = top.masked_scatter(free, top[free] + unit * slope / rates), unit / rates.sqrt()
    highest = rise - ((Z - center)[:, free] / widths).square().sum(-1).min() / 2
    if not rise > math.log(2) > highest:
        return None
    shrunk = 1 + widths.square()
    mass = (widths.log() - shrunk.log() / 2 - center[free].square() / shrunk / 2).sum()
    radius = widths.mean() * rise.sqrt().clamp_max(2)
    return Flank(center, radius, (logs.max() + rise + mass).exp())
