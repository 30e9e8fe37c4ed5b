"""Nodes far out, which look for a way of failing of which the values give no hint.

The least of several margins follows one of them, and shows another only where that has nearly run
out. Such a way of failing is roughly a half-space u . z > b in the normal scores. Nodes z_i rule it
out up to b = max_i u . z_i, so the mass that it may still have is Phi(-max_i u . z_i). These nodes
greedily minimise the mean of that over the directions u.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pn_torch.measures.scores import tail_mass

# The random directions, and the candidates of each kind.
_DIRECTIONS, _CANDIDATES = 1024, 512

# The weight of the inputs' own axes among the directions, since one input often decides.
_ON_AXES = 0.5


def far_scores(taken: Tensor, count: int, reach: float, radius: float, seed: int) -> Tensor:
    """At most ``count`` normal scores beside the ``n x D`` that are ``taken``.

    They lie within a ``radius``, and no input passes ``reach``. There are fewer once every
    direction is covered nearly that far.
    """
    dim, random = taken.shape[-1], np.random.default_rng([seed, len(taken)])
    axes, normal = torch.eye(dim).to(taken), np.random.default_rng(seed).standard_normal
    directions = torch.cat([axes, -axes, normalize(taken.new_tensor(normal((_DIRECTIONS, dim))))])
    weights = torch.full_like(directions[:, 0], (1 - _ON_AXES) / _DIRECTIONS)
    weights[: 2 * dim] = _ON_AXES / (2 * dim)
    seen = torch.cat([taken, 0 * axes[:1]]) @ directions.mT
    # A margin shows itself a little before it runs out, and nothing beyond that matters.
    floor = tail_mass(taken.new_tensor(reach - 0.5))
    hidden, chosen = tail_mass(seen.amax(0)).maximum(floor), [taken[:0]]
    for _ in range(count):
        # Candidates go along a direction that is open, or along as many open axes as they can.
        priority = taken.new_tensor(random.exponential(size=(_CANDIDATES, 2 * dim)))
        ends = (
            (hidden[: 2 * dim] / priority)
            .topk(max(min(int((radius / reach) ** 2 + 0.5), dim), 1))
            .indices
        )
        rays = directions[2 * dim :][hidden[2 * dim :].topk(_CANDIDATES).indices]
        Z = (radius * normalize(torch.cat([directions[ends].sum(1), rays]))).clamp(-reach, reach)
        left = tail_mass(Z @ directions.mT).maximum(floor).minimum(hidden)
        risk, best = (left @ weights).min(0)
        if not risk < 0.99 * (hidden @ weights):
            break
        hidden, chosen = left[best], [*chosen, Z[best, None]]
    return torch.cat(chosen)
