"""What a row's integral may miss beyond the last nodes near that row.

The nodes of all rows together reach further into a tail than those of any few. So a fit may be
held at one end of the rows, and let go of a trend at the other. At a face of a box, the last node
of all may lie in a row whose values are too low for a pole to stand out.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pn_torch.discrepancy.tail_index import DIVERGENT
from pn_torch.families.base import FEATURE_DIM
from pn_torch.inference.posterior import Fitted
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored, tail_mass
from pn_torch.methods.related.rows import anchors, crossed, nearest_row, scaled
from pn_torch.tensors import EPS, root_sum_of_squares

# So many rows stand for all, each with this share of the nodes.
_ANCHORS, _NEAR = 32, 0.25

# In normal scores: the step of the differences, and the ends of the panels that follow. They start
# a step before the last node but one, where the fit still holds.
_STEP, _PANELS = 0.5, (0.0, 0.3, 0.6, 0.9, 1.2, 1.6, 2.1, 3.5)

# The fit errs by no more than so many of its own standard deviations.
_MOST = 4.0

# The steps towards a face, each of which at most halves the mass.
_STEPS = 7

# A smooth function's power is -1. From this one on, a power may drift by the second number for each
# nat, times the square of its excess, and still be a pole's.
_SINGULAR, _STEADY = -0.5, 0.25

# The share of what the power puts into the gap that is in doubt, even if the fit agrees.
_UNVOUCHED = 0.1


def tail_errors(fitted: Fitted, measure: Measure, columns: Tensor) -> Tensor:
    """``k x D`` integrals of the distance from the fit to its nearest continuation in each tail.

    A continuation is the constant, the line or the parabola through the last steps, in the latent
    values. ``measure`` is a probability, and only its unbounded inputs have tails.
    """
    (X, T), warp = fitted.data.X.tensor_split([measure.dim], -1), fitted.warp
    if not len(inputs := normal_inputs(measure).nonzero()[:, 0].repeat_interleave(2)):
        return X.new_zeros(len(fitted.signed), len(columns))
    sides = (2 * (torch.arange(len(inputs), device=X.device) % 2) - 1).to(X)
    rows, Z, edges = anchors(columns, _ANCHORS, 0)[0], measure.standardize(X), X.new_tensor(_PANELS)
    distances = torch.cdist(scaled(rows, columns), scaled(T, columns))
    near = distances.argsort(stable=True)[:, : max(int(_NEAR * len(X)), 2)]
    last, places = (each[:, 1] for each in (sides * Z[near][..., inputs]).topk(2, dim=1))
    s = (edges[1:] + 2 * edges[:-1]).unsqueeze(-1) / 3 / _STEP
    steps = _STEP * (torch.cat([X.new_tensor([[0], [-1], [-2]]), s]) - 1)
    axes = sides.unsqueeze(-1) * torch.eye(measure.dim).to(X)[inputs]
    rays = Z[near.gather(1, places)].unsqueeze(-2) + steps * axes.unsqueeze(-2)
    held = rows.repeat_interleave(len(inputs) * len(steps), 0)
    band = fitted.predict(torch.cat([measure.unstandardize(rays.flatten(0, 2)), held], -1))
    values, stddev = (each.view(*rays.shape[:-1], -1) for each in (band.center, band.scale))

    a, b, c = warp.latent(values[..., :3, None, :]).unbind(-3)
    line, bend = a + (a - b) * s, (a - 2 * b + c) * s * (s + 1) / 2
    gaps = warp.values(torch.stack([a + 0 * s, line, line + bend])) - values[..., 3:, :]
    # An exponential that has run away far out says nothing of the function's size.
    largest = (fitted.data.Y.abs().amax(0) * _MOST).where(fitted.signed, torch.inf)
    gaps = gaps.abs().minimum(_MOST * stddev[..., 3:, :]).minimum(largest)
    masses = -tail_mass(last.unsqueeze(-1) - _STEP + edges).diff().unsqueeze(-1)
    each = (gaps * masses).sum(-2).amin(0).nan_to_num(0, 0)
    return root_sum_of_squares(each, 1)[nearest_row(columns, rows)].mT


def face_errors(fitted: Fitted, measure: Measure, columns: Tensor) -> Tensor:
    """``k x D`` distances from the fit to the power that it follows up to the last node at a face.

    A flexible family can match a pole's flank and round it off in the gap. Along a line, c M^-p + b
    rises q^p times more with each step from a mass q M to M, whatever the row's own level b. If the
    last rise is d, then M d p / (1 - q^-p) / (1 - p) lies above the last value (Aitken).
    """
    X, chart = fitted.data.X[:, : measure.dim], scored(measure)
    inputs = (normal_inputs(chart) & ~normal_inputs(measure)).nonzero()[:, 0].repeat_interleave(2)
    if not len(inputs) or measure.dim > FEATURE_DIM:
        return X.new_zeros(len(fitted.signed), len(columns))
    sides = (2 * (torch.arange(len(inputs), device=X.device) % 2) - 1).to(X)
    rows, Z = anchors(columns, _ANCHORS, 0)[0], chart.standardize(X)
    last, places = (sides * Z[:, inputs]).max(0)
    gap = tail_mass(last).clamp(EPS, 1 - EPS).unsqueeze(-1)
    nats = (-gap.log() / (_STEPS + 0.5)).clamp_max(math.log(2))
    masses = gap * (nats * torch.arange(_STEPS + 1).to(X)).exp()
    # The fit's own part, from each of the outer masses to the face.
    steps, weights = map(X.new_tensor, np.polynomial.laguerre.laggauss(4))
    outer = masses[:, :-3]
    every = torch.cat([masses, (outer.unsqueeze(-1) * (-steps).exp()).flatten(1)], -1)
    scores = -sides.unsqueeze(-1) * torch.special.ndtri(every.clamp(EPS, 1 - EPS))
    axes = torch.eye(measure.dim).to(X)[inputs].unsqueeze(1)
    rays = chart.unstandardize(Z[places, None].lerp(scores.unsqueeze(-1), axes).flatten(0, 1))
    values = fitted.mean(crossed(rays, rows).flatten(0, 1)).mT.unflatten(1, (-1, *every.shape))
    seen, beyond = values.tensor_split([_STEPS + 1], -1)
    rises = -seen.diff()
    powers = (rises[..., :-1] / rises[..., 1:]).log() / nats
    p = powers[..., :-1].minimum(powers[..., 1:]).clamp_max(DIVERGENT)
    steady = powers.diff().abs() < nats * _STEADY * (p - _SINGULAR).relu().square()
    excess = rises[..., :-2] * p / (1 - (-p * nats).exp()) / (1 - p)
    gaps = outer * (excess + seen[..., :-3] - beyond.unflatten(-1, (-1, len(steps))) @ weights)
    hidden = outer * excess * (gap / outer) ** (1 - p)
    each = gaps.hypot(_UNVOUCHED * hidden).where(steady, 0).nan_to_num(0)
    each = root_sum_of_squares(each.amax(-1), -1)
    return each[:, nearest_row(columns, rows)]
