"""Importance sampling around an event, however rare, in the normal scores of the unit cube.

The proposal is a mixture of unit normals, which passes of the cross-entropy method move to the
event, and of one wide normal that keeps watch elsewhere. An event that the points have not yet
reached is blurred until enough of them count. Source: Papaioannou, Geyer and Straub (2019),
*Improved Cross Entropy-Based Importance Sampling with a Flexible Mixture Model*.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr

from pn_torch.inference.rules import Rule
from pn_torch.measures.empirical import choose
from pn_torch.measures.scores import tail_mass
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.output import Output, Sample
from pn_torch.tensors import EPS, TINY

# The points of a pass, the most passes, and how many points must count in each.
_POINTS, _PASSES, _EFFECTIVE = 1024, 7, 48

# The most unit normals, the distance within which two become one, and the steps that place them.
_CENTERS, _MERGED, _STEPS = 10, 1.2, 8

# The share of the wide normal, during the search and after it.
_WATCHING, _LEFT_WATCHING = 0.4, 0.15

# In D scores it is 1 + this / D^0.6 wide.
_WIDER = 2.4

#: A point is in doubt within about this many of its standard deviations from the level.
DOUBT = 1.5


class Proposal(NamedTuple):
    """Unit normals at ``K x D`` centers, with their ``K`` shares."""

    centers: Tensor
    shares: Tensor

    @classmethod
    def centered(cls, inputs: Inputs) -> Proposal:
        """The measure itself."""
        origin = inputs.standard.bounds.new_zeros(1, inputs.standard.unit_dim)
        return cls(origin, origin.new_ones(1))

    def draw(self, inputs: Inputs, size: int, watching: float, seed: int) -> tuple[Tensor, Rule]:
        """``size x D`` scores, and their coordinates with the weights that undo the proposal."""
        dim = self.centers.shape[-1]
        centers = torch.cat([self.centers, 0 * self.centers[:1]])
        shares = torch.cat([self.shares * (1 - watching), self.shares.new_tensor([watching])])
        widths = shares.new_tensor([1.0] * len(self.shares) + [1 + _WIDER / dim**0.6])
        U = inputs.sobol(size, dim + 1, seed)
        chosen, normal = choose(shares, U[:, 0]), torch.special.ndtri(U[:, 1:])
        # An event changes fastest towards its center, so the evenest coordinate is mirrored there.
        unit = torch.nn.functional.normalize
        mirrors = unit(unit(centers) - torch.eye(1, dim).to(centers))[chosen]
        normal = normal - 2 * mirrors * (normal * mirrors).sum(-1, keepdim=True)
        scores = centers[chosen] + widths[chosen, None] * normal
        squares = torch.cdist(scores, centers).square() / widths.square()
        density = (shares.log() - dim * widths.log() - squares / 2).logsumexp(-1)
        weights = (-scores.square().sum(-1) / 2 - density).exp() / size
        Z = inputs.from_unit(tail_mass(-scores).clamp(EPS, 1 - EPS))
        return scores, Rule(Z, weights, True)


def toward(output: Output, depth: Callable[[Sample], Tensor], size: int) -> Sample:
    """``size`` points, most of them in or near an event, or where it is in doubt.

    Args:
        output: The belief.
        depth: Maps a sample to how far each point lies inside the event, in latent units.
        size: The number of points. Their weights sum to 1 only on average.
    """
    proposal, reached = Proposal.centered(output.inputs), 0
    for step in range(_PASSES):
        scores, rule = proposal.draw(output.inputs, _POINTS, _WATCHING, step + 1)
        values, stddev = output.predict(rule.points)
        depths, logs = depth(Sample(*rule, values)), rule.weights.clamp_min(TINY).log()
        spread = depths.quantile(0.9) - depths.quantile(0.1) + TINY**0.5
        blurs = spread * torch.logspace(-3, 0.5, 15).to(depths).unsqueeze(-1)
        inside = (logs + log_ndtr(depths / blurs)).softmax(-1).nan_to_num(1 / _POINTS)
        effective = inside.square().sum(-1).reciprocal()
        least = int(effective.clamp_max(_EFFECTIVE).argmax())
        possible = (logs + log_ndtr(depths / (blurs[least] + DOUBT * stddev))).softmax(-1)
        proposal = _fitted(scores, (inside[least] + possible.nan_to_num(1 / _POINTS)) / 2)
        if (reached := reached + (least == 0)) == 2:
            break
    rule = proposal.draw(output.inputs, size, _LEFT_WATCHING, 0)[1]
    return Sample(*rule, output.mean(rule.points))


def _fitted(scores: Tensor, weights: Tensor) -> Proposal:
    """The unit normals that suit weighted scores, by expectation maximisation."""
    centers = scores[weights.argmax()].unsqueeze(0)
    for _ in range(_CENTERS - 1):  # each starts far from the others, so no mode is left out
        gaps = torch.cdist(scores, centers).amin(-1)
        centers = torch.cat([centers, scores[(weights.sqrt() * gaps**2).argmax()].unsqueeze(0)])
    shares = weights.new_ones(len(centers))
    for _ in range(_STEPS):
        own = (shares.log() - torch.cdist(scores, centers).square() / 2).softmax(-1)
        own = own * weights.unsqueeze(-1)
        centers = own.mT @ scores / own.sum(0).clamp_min(TINY).unsqueeze(-1)
        # In many inputs, the error of their means alone keeps centers apart.
        noise = scores.shape[-1] * own.square().sum(0) / own.sum(0).square().clamp_min(TINY)
        near = torch.cdist(centers, centers).square() < _MERGED**2 + noise.minimum(noise[:, None])
        own = torch.zeros_like(own).index_add_(1, near.byte().argmax(0), own)
        own = own[:, own.sum(0) > math.sqrt(EPS)]
        shares = own.sum(0)
        centers = own.mT @ scores / shares.unsqueeze(-1)
    # A small mode gets more than its share, or its few points would rule the error.
    return Proposal(centers, shares.sqrt() / shares.sqrt().sum())
