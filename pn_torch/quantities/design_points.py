"""The most probable point of each way of failing, in the normal scores of the unit cube.

In many inputs a fitted mixture loses modes, and its sample cannot show what it lacks. So rays in
all directions find where they enter the event, which does not depend on how steep a margin is.
Each is then turned along the normal there, which leads to a design point. Source:
Rackwitz and Fiessler (1978), *Structural Reliability under Combined Random Load Sequences*.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.special import log_ndtr, ndtri

from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.proposal import Normal, Proposal

# The most rays, the most scores that they have together, and the knots and halvings along each.
_RAYS, _SCORES, _KNOTS = 1024, 2**16, 5

# The turns, the length of a difference, and the most points that stay after each.
_TURNS, _DIFFERENCE, _MOST = 2, 0.01, 128


def design_points(inputs: Inputs, margin: Callable[[Tensor], Tensor], mass: Tensor) -> Proposal:
    """Unit normals at those of an event of about this ``mass``. There may be none.

    ``margin`` maps ``N x D`` scores to ``N`` values, which are positive in the event.
    """
    dim, radius = inputs.standard.unit_dim, -ndtri(mass.clamp(1e-15, 0.01))
    # A ray's cosine with a given direction is seldom much more than 2 / sqrt(D).
    knots = radius * torch.linspace(0, 1 + dim**0.5 / 2, _KNOTS + 1).to(radius)[1:]

    def entries(rays: Tensor) -> Tensor:
        """Where each first enters the event, or else comes nearest to that."""
        rays, step = normalize(rays), knots[0]
        values = torch.stack([margin(rays * knot) for knot in knots], -1).clamp_max(0)
        outer = knots[values.argmax(-1, keepdim=True)]
        for _ in range(_KNOTS):
            inner = outer - (step := step / 2)
            outer = inner.where(margin(rays * inner).unsqueeze(-1) > 0, outer)
        return rays * outer

    points = entries(ndtri(inputs.sobol(min(_RAYS, _SCORES // dim), dim, 0)))
    for _ in range(_TURNS):
        moved = [margin(points + step) for step in _DIFFERENCE * torch.eye(dim).to(points)]
        slopes = (torch.stack(moved, -1) - margin(points).unsqueeze(-1)).nan_to_num(0, 0, 0)
        points = entries(slopes[slopes.any(-1)])
        points = points[points.norm(dim=-1).argsort(stable=True)]
        points = points[margin(points) > 0]
        points = points[~(torch.cdist(points, points) < 1).tril(-1).any(-1)][:_MOST]
    # A small mode gets more than its share, or its few points would rule the error.
    shares = (log_ndtr(-points.norm(dim=-1)) / 2).softmax(0).tolist()
    return Proposal(tuple(Normal(s, z, torch.ones_like(z)) for s, z in zip(shares, points) if s))
