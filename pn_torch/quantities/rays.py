"""Importance sampling of directions, with an event's mass along each ray summed exactly.

A point z from the proposal q gives the direction u. A few values along its ray show the radii A(u)
that lie in the event. They get one point of their own, with the weight P(|z| in A(u)) p(u) / q(u),
and z itself counts only outside them. So the sum is unbiased even where A(u) is wrong, and where it
is right, only the direction is left to chance. Source: Bjerager (1988), *Probability Integration by
Directional Simulation*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from scipy.special import gammainccinv
from torch import Tensor

from pn_torch.inference.rules import Rule
from pn_torch.measures import BATCHES
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.proposal import Normal, Proposal, from_scores
from pn_torch.tensors import TINY, Array, on_host

# The values along a ray, and the standard deviations of the proposal's radius that they span.
_KNOTS, _SPAN = 7, 4.0

# The cells in which their polynomial's crossings are sought, and the secant steps from each.
_CELLS, _STEPS = 128, 3

# The last of those steps is shorter than this share of the span.
_SETTLED = 2e-3


def along_rays(
    inputs: Inputs,
    proposal: Proposal,
    latent: Callable[[Tensor], Tensor],
    ends: Sequence[float],
    inside: bool,
    count: int,
) -> tuple[Tensor, Rule]:
    """Two points on each of ``count`` rays, as :meth:`Proposal.draw` gives them.

    Args:
        inputs: The measure.
        proposal: Its last normal keeps watch, and says nothing of where the event lies.
        latent: Maps ``N x d`` coordinates to ``N`` values.
        ends: The event is that these lie between the two, or beyond them if not ``inside``.
        inside: Which of the two.
        count: The number of rays.
    """
    # On the scrambles that it was fitted to, a proposal is too dense, and the sum comes out low.
    scores, plain = proposal.draw(inputs, count, count, BATCHES)
    radii, dim = scores.norm(dim=-1, keepdim=True), scores.shape[-1]
    rays = scores / radii
    logs, means, squares = torch.stack([_along(normal, rays) for normal in proposal.normals], -1)
    shares = logs[:, :-1].softmax(-1)
    middle = (shares * means[:, :-1]).sum(-1, keepdim=True)
    reach = _SPAN * ((shares * squares[:, :-1]).sum(-1, keepdim=True) - middle**2).relu().sqrt()
    start, stop = (middle - reach).relu(), middle + reach

    def at(rows: Tensor | slice, places: Tensor) -> Tensor:
        """The values at ``places`` from 0 to 1."""
        return latent(from_scores(inputs, rays[rows] * start.lerp(stop, places)[rows]))

    knots = (1 - torch.linspace(0, math.pi, _KNOTS).to(rays).cos()) / 2
    grid = torch.linspace(0, 1, _CELLS + 1).to(rays)
    values = torch.stack([at(slice(None), knot) for knot in knots], -1)
    curves = values @ (torch.vander(grid, _KNOTS) @ torch.vander(knots).inverse()).mT
    breaks = [_crossings(curves - end, at, end) for end in ends if math.isfinite(end)]
    found = ~torch.cat(breaks, -1).isnan().any(-1, keepdim=True)
    # Each crossing enters or leaves the event. Those that do not exist lie at infinity.
    places = torch.cat([0 * start, *breaks, start + math.inf], -1).where(found, 0).sort(-1).values
    edges = start + (stop - start + TINY) * places
    first = ((ends[0] < curves[:, :1]) & (curves[:, :1] < ends[1])) == inside
    held = first ^ (torch.arange(edges.shape[-1] - 1, device=rays.device) % 2 == 1)
    beyond = torch.special.gammaincc(edges.new_tensor(dim / 2), edges.clamp_max(1e3).square() / 2)
    masses = (-beyond.diff()).relu() * held

    total, summed = masses.sum(-1, keepdim=True), masses.cumsum(-1)
    wanted = total * total.new_tensor(np.random.default_rng(0).random((count, 1)))
    chosen = (summed < wanted).sum(-1, keepdim=True).clamp_max(masses.shape[-1] - 1)
    tail = (beyond[:, 1:] + summed - wanted).gather(-1, chosen).clamp(1e-300, 1)
    own = rays * rays.new_tensor(np.sqrt(2 * gammainccinv(dim / 2, on_host(tail))))
    even = math.lgamma(dim / 2) + (dim / 2 - 1) * math.log(2)
    weights = total[:, 0] * (even - logs.logsumexp(-1)).exp() / count
    elsewhere = ~(held & (edges[:, :-1] <= radii) & (radii < edges[:, 1:])).any(-1)
    scores = torch.stack([own, scores], 1).flatten(0, 1)
    weights = torch.stack([weights, plain.weights * elsewhere], 1).flatten()
    return scores, Rule(from_scores(inputs, scores), weights, True)


def _along(normal: Normal, rays: Tensor) -> Tensor:
    """``3 x N``: the log of its integral times r^(D - 1) on each ray, and about E r and E r^2."""
    dim, u, center = rays.shape[-1], normal.whiten(rays), normal.whiten(normal.center)
    rate = u.norm(dim=-1)
    nearest = u @ center / rate
    mode = ((nearest + (nearest**2 + 4 * dim).sqrt()) / 2).clamp_min(TINY)
    curvature = mode**2 + dim
    laplace = dim * (mode / rate).log() - curvature.log() / 2
    laplace = laplace - (center.square().sum() + mode * (mode - 2 * nearest)) / 2
    rest = rays.new_tensor(np.interp(on_host(dim / curvature), *_corrections(dim)))
    radius = mode / rate
    return torch.stack(
        [normal.log_height + laplace + rest, radius, radius**2 * (1 + 1 / curvature)]
    )


@cache
def _corrections(dim: int) -> tuple[Array, Array]:
    """What Laplace's method in log r leaves of that logarithm, by ``dim`` over the curvature."""
    shares, step = np.linspace(1e-6, 1, 256)[:, None], 0.1
    steps, square = np.arange(-5, 3, step), dim / shares - dim
    logs = np.sinh(steps) * np.sqrt(shares / dim)
    terms = np.exp(dim * (logs - np.expm1(logs)) - square * np.expm1(logs) ** 2 / 2)
    return shares[:, 0], np.log(step * terms @ np.cosh(steps))


def _crossings(gaps: Tensor, at: Callable[[Tensor, Tensor], Tensor], end: float) -> Tensor:
    """``N x 2``: where ``N x (C + 1)`` gaps from an ``end`` first change sign, and change back.

    A place is infinite if there is none, and NaN if the values do not bear it out.
    """
    counts, found = (gaps > 0).diff().cumsum(-1), []
    for which in (1, 2):
        rows, cell = counts[:, -1] >= which, (counts < which).sum(-1, keepdim=True)
        cell = cell.clamp_max(_CELLS - 1)
        slope, last = (_CELLS * gaps.diff()).gather(-1, cell), None
        place = (cell / _CELLS - gaps.gather(-1, cell) / slope).nan_to_num(0).clamp(0, 1)
        step = 0 * place
        for _ in range(_STEPS if rows.any() else 0):
            gap = torch.zeros_like(place).masked_scatter(rows[:, None], at(rows, place) - end)
            if last is not None:
                secant = (gap - last[1]) / (place - last[0])
                slope = secant.where(secant.isfinite() & (secant * slope > 0), slope)
            last, step = (place, gap), (gap / slope).nan_to_num(0).clamp(-0.2, 0.2)
            place = (place - step).relu()
        place = place.where(step.abs() < _SETTLED, math.nan)
        found.append(place.masked_fill(~rows[:, None], math.inf))
    return torch.cat(found, -1)
