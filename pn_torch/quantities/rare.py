"""Importance sampling around an event, however rare, in the normal scores of the unit cube.

Passes of the cross-entropy method move a mixture of normals to the event, and give them its shape.
An event that the points have not yet reached is blurred until enough of them count. Normals at the
design points join it if it has lost a mode. While the sum's own error matters, each sample trains
the next, which is summed along rays. Source:
Papaioannou, Geyer and Straub (2019), *Improved Cross Entropy-Based Importance Sampling with a
Flexible Mixture Model*.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import log_ndtr, ndtr

from pn_torch.inference.rules import Rule
from pn_torch.quantities.design_points import design_points
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.output import FULL, Output
from pn_torch.quantities.proposal import Proposal, from_scores
from pn_torch.quantities.rays import along_rays
from pn_torch.quantities.sample import Sample
from pn_torch.tensors import TINY

# The points of a pass, the most passes, and the share of the points that must count in each.
_POINTS, _PASSES, _EFFECTIVE = 1024, 14, 0.08

# After so many passes they have so many times the points, unless the mass in doubt is so many times
# the event's.
_SMALL_PASSES, _MORE, _UNKNOWN = 7, 8, 0.5

# The least and the largest blur, over the depths' spread, and the powers of the weights.
_BLURS, _POWERS = (1e-3, 3.0), (1.0, 0.85, 0.7, 0.55)

# The share of the wide normal during the search and after it, and that of a table's spots.
_WATCHING, _LEFT_WATCHING, _SPOTS = 0.3, 0.12, 0.2

# So many rays are taken in turn, while the sum errs by more than this share of the event's mass
# plus that share of the mass in doubt.
_RAYS, _TOLERANCE, _OF_DOUBT = (2**13, 2**15), 0.007, 0.1

# The parts of a sample whose scatter shows that error.
_PARTS = 64

# The share of the last mixture in the next.
_KEPT = 0.3

# The shares that the design points may get.
_SHARES = 0.0, 0.1, 0.3, 0.6, 0.9

#: A point is in doubt within about this many of its standard deviations from the level.
DOUBT = 1.5

Depth = Callable[[Sample], Tensor]


def toward(
    output: Output, depth: Depth, ends: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], size: int
) -> Sample:
    """About ``size`` points, most of them in or near an event, or where it is in doubt.

    Args:
        output: The belief.
        depth: Maps a sample to how far each point lies inside the event, in latent units.
        ends: Maps values and weights to the two levels that bound the event or its complement.
        size: The number of points. Their weights sum to 1 only on average.
    """
    inputs, (proposal, doubt) = output.inputs, _search(output, depth)
    whole = _whole(output, proposal, _LEFT_WATCHING)
    scores, rule = whole.draw(inputs, size, 0)
    best, depths, least = _summed(output, rule, depth)
    # Where each batch has its own draws of the measure, a ray has no one function.
    if output.effort.size < FULL.size or inputs.standard.has_draws:
        return best

    def event(sample: Sample) -> tuple[tuple[float, float], bool]:
        """Its latent ends, and whether it lies between them."""
        lower, upper = (float(output.latent(end)) for end in ends(sample.values, sample.weights))
        latent = output.latent(sample.values)
        between = ((lower < latent) & (latent < upper)) == (depth(sample) > 0)
        return (lower, upper), bool(between.double().mean() > 0.5)

    def latent(Z: Tensor) -> Tensor:
        return output.latent(output.mean(Z))

    (lower, upper), between = event(best)

    def margin(scores: Tensor) -> Tensor:
        values = latent(from_scores(inputs, scores)) if len(scores) else scores[:, 0]
        return (values - lower).minimum(upper - values) * (2 * between - 1)

    modes = design_points(inputs, margin, rule.weights @ (depths > 0).double())
    if share := _needed(inputs, whole, modes, margin):
        whole = _whole(output, proposal.mixed(modes, share), _LEFT_WATCHING)
        scores, rule = whole.draw(inputs, size, 0)
        best, depths, least = _summed(output, rule, depth)
    for count in _RAYS:
        if least <= _TOLERANCE + _OF_DOUBT * doubt:
            break
        shares = _blurred(rule.weights, depths, _EFFECTIVE * _MORE * _POINTS).shares
        # Only the search has aimed at what is in doubt, so some of its mixture stays.
        kept = _KEPT * (_OF_DOUBT * doubt > _TOLERANCE)
        proposal = Proposal.fitted(scores, shares).mixed(proposal, kept)
        share = _needed(inputs, _whole(output, proposal, _LEFT_WATCHING), modes, margin)
        whole = _whole(output, proposal.mixed(modes, share), _LEFT_WATCHING)
        scores, rule = along_rays(inputs, whole, latent, *event(best), count)
        sample, depths, error = _summed(output, rule, depth)
        best, least = (sample, error) if error < least else (best, least)
    return best


def _needed(
    inputs: Inputs, proposal: Proposal, modes: Proposal, margin: Callable[[Tensor], Tensor]
) -> float:
    """The share of the ``modes`` in q that minimises the event's integral of p^2 / q.

    It is 0 unless it halves that, since the proposal also serves what is in doubt.
    """
    if not modes.normals:
        return 0.0
    scores, rule = proposal.mixed(modes, 0.5).draw(inputs, _MORE * _POINTS // 2, _PASSES + 1)
    inside, shares = margin(scores) > 0, scores.new_tensor(_SHARES).unsqueeze(-1)
    own, theirs = (
        (q.log_density(scores[inside]) + scores[inside].square().sum(-1) / 2).exp()
        for q in (proposal, modes)
    )
    moments = own.lerp(theirs, shares).reciprocal() @ rule.weights[inside]
    return _SHARES[int(moments.argmin())] if 2 * moments.min() < moments[0] else 0.0


def _whole(output: Output, proposal: Proposal, watching: float) -> Proposal:
    return proposal.mixed(output.spots, _SPOTS).watching(watching)


def _summed(output: Output, rule: Rule, depth: Depth) -> tuple[Sample, Tensor, float]:
    """The sample, its depths, and the relative error of the event's mass."""
    sample = Sample(*rule, output.mean(rule.points))
    depths = depth(sample)
    # The batches that report the error must not choose the sample, or they would understate it.
    sums = torch.stack([part.sum() for part in (rule.weights * (depths > 0)).tensor_split(_PARTS)])
    return sample, depths, float((sums.std() / sums.mean() / _PARTS**0.5).nan_to_num(math.inf))


def _search(output: Output, depth: Depth) -> tuple[Proposal, float]:
    """A mixture for the event and for what may be in it, and the mass in doubt over its own."""
    proposal, reached, doubt = Proposal.centered(output.inputs), 0, 0.0
    # A large fit's standard deviations cost far more than its means.
    some = _POINTS if output.posterior.size <= _POINTS // 2 else _POINTS // 4
    for step in range(_PASSES):
        if step >= _SMALL_PASSES and (output.effort.size < FULL.size or doubt > _UNKNOWN):
            break
        size = _POINTS * (1 if step < _SMALL_PASSES else _MORE)
        scores, rule = _whole(output, proposal, _WATCHING).draw(output.inputs, size, step + 1)
        values, stddev = output.predict(rule.points[:some])
        depths = depth(Sample(*rule, torch.cat([values, output.mean(rule.points[some:])])))
        inside = _blurred(rule.weights, depths, _EFFECTIVE * size)
        weights, depths = rule.weights[:some], depths[:some]
        logs = inside.power * weights.clamp_min(TINY).log()
        possible = (logs + log_ndtr(depths / (inside.blur + DOUBT * stddev))).softmax(-1)
        unsure = weights @ ndtr(-depths.abs() / stddev).nan_to_num(0)
        doubt = float(unsure / (weights @ ndtr(depths / inside.blur).nan_to_num(0) + TINY))
        possible = pad(possible.nan_to_num(0), (0, size - some)) * (some / size)
        proposal = Proposal.fitted(scores, inside.shares + possible)
        reached += inside.sharp and (inside.power == 1 or size > _POINTS)
        if reached == 2:
            break
    return proposal, doubt


class _Event(NamedTuple):
    """The ``N`` shares of points in an event with a ``blur``, for their weights to a ``power``."""

    shares: Tensor
    blur: float
    power: float
    sharp: bool


def _blurred(weights: Tensor, depths: Tensor, effective: float) -> _Event:
    """The least blur, and then the largest power, that leave so many points which count.

    A power below 1 moves a poor proposal only part of the way, so that it keeps its modes.
    """

    def first(logs: Tensor) -> tuple[Tensor, int]:
        shares = logs.softmax(-1).nan_to_num(1 / len(weights))
        index = int(shares.square().sum(-1).reciprocal().clamp_max(effective).argmax())
        return shares[index], index

    spread = float(depths.quantile(0.9) - depths.quantile(0.1)) + TINY**0.5
    logs, blurs = weights.clamp_min(TINY).log(), [spread * factor for factor in _BLURS]
    for _ in range(4):  # the event's log mass goes as 1 / blur^2, so the steps must be fine
        grid = torch.logspace(math.log10(blurs[0]), math.log10(blurs[1]), 5).to(depths)
        inside = log_ndtr(depths / grid.unsqueeze(-1))
        least = first(_POWERS[-1] * logs + inside)[1]
        blurs = grid[[max(least - 1, 0), least]].tolist()
        if not least:
            break
    shares, index = first(logs.new_tensor(_POWERS).unsqueeze(-1) * logs + inside[least])
    return _Event(shares, blurs[1], _POWERS[index], blurs[1] < 1.01 * spread * _BLURS[0])
