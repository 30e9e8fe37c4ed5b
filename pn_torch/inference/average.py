"""How much each fitted family counts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.candidate import Candidate, marginal_likelihood

# A family is dropped below this probability.
_LEAST_PROBABILITY = 0.01

# The number of draws of theta over all families, and the Metropolis steps from one to the next.
_DRAWS, _THINNING = 32, 8


class Member(NamedTuple):
    """A candidate, and its weight for each of the ``k`` functions."""

    candidate: Candidate
    share: Tensor


#: Maps ``F`` candidates and their ``F x k`` scores to members, the most probable first.
Average: TypeAlias = Callable[[Sequence[Candidate], Tensor], list[Member]]


def best_only(candidates: Sequence[Candidate], scores: Tensor) -> list[Member]:
    """The candidate with the highest score."""
    return [Member(candidates[int(scores.mean(-1).argmax())], torch.ones_like(scores[0]))]


def by_evidence(
    candidates: Sequence[Candidate], scores: Tensor, power: float = 1.0, most: int = 4
) -> list[Member]:
    """At most ``most`` candidates, weighted by their evidence (Laplace's) to this ``power``."""
    # The curvature is measured only for those that could matter.
    rows = _likely(power * scores, _LEAST_PROBABILITY / 10, len(scores))
    occam = torch.stack([candidates[i].curvature.log_occam for i in rows])
    evidence = power * (scores[rows] + occam.unsqueeze(-1))
    kept = _likely(evidence, _LEAST_PROBABILITY, most)
    return [Member(candidates[rows[i]], s) for i, s in zip(kept, evidence[kept].softmax(0))]


def by_sampling(candidates: Sequence[Candidate], scores: Tensor) -> list[Member]:
    """Draws from the posterior of the family and of theta, after the mode, which has no weight."""
    modes = by_evidence(candidates, scores)
    members = [Member(modes[0].candidate, 0 * modes[0].share)]
    for mode, share in modes:
        count = max(2, round(_DRAWS * share.mean().item())) if len(mode.theta) else 1
        members += [Member(draw, share / count) for draw in _metropolis(mode, count)]
    return members


def _likely(log_weights: Tensor, least: float, most: int) -> list[int]:
    """The rows with probability ``least`` in some column.

    The first gives every column its error, so it is the best for all of them together.
    """
    shares = log_weights.softmax(0)
    order = shares.mean(-1).argsort(descending=True).tolist()
    kept = [i for i in order if shares[i].max() >= least][:most]
    return sorted(kept, key=lambda i: -float(log_weights[i].mean()))


def _metropolis(mode: Candidate, count: int) -> list[Candidate]:
    """``count`` states of a random walk whose steps follow the curvature at the mode."""
    random, size = np.random.default_rng(0), len(mode.theta)
    state, density, states = mode, marginal_likelihood(mode).mean(), []
    for _ in range(_THINNING * (count + 1)):
        move = mode.curvature.root @ mode.theta.new_tensor(random.standard_normal(size))
        proposal = mode.hypothesis(state.theta + 2 * move / max(size, 1) ** 0.5)
        proposed = marginal_likelihood(proposal).mean()
        if proposed - density > np.log(random.random()):
            state, density = proposal, proposed
        states.append(state)
    return states[2 * _THINNING - 1 :: _THINNING]
