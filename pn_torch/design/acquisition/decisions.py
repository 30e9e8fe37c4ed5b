"""The decisions x that have a chance of the best expectation g(x)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pn_torch.design.acquisition.space import around, candidates, nearest
from pn_torch.design.criteria.knowledge import log_gain
from pn_torch.gp.process import ROUNDING_FLOOR, Marginal
from pn_torch.gp.repeats import is_new
from pn_torch.measures import Empirical, Measure
from pn_torch.optimize import minimize

#: Maps ``n x d`` decisions to the marginal of g there.
Objective = Callable[[Tensor], Marginal]

# Quasi-random decisions, and those near the best one, from which the challengers are drawn.
_SPREAD, _NEAR = 512, 256

# The quasi-random ones reach this far past the bounds, so that some land on them.
_STRETCH = 0.1


# The starts and the evaluations of the search for the best mean.
_STARTS, _EVALUATIONS = 4, 20


@torch.no_grad()
def best_decision(objective: Objective, space: Measure, known: Tensor, seed: int) -> Tensor:
    """The ``1 x d`` decision with the largest mean. The search also tries the ``known`` ones."""
    pool = candidates(space, _SPREAD, seed)
    pool = pool if isinstance(space, Empirical) else torch.cat([pool, nearest(space, known)])
    means = objective(pool).mean
    starts = pool[means.topk(min(_STARTS, len(pool))).indices]
    if isinstance(space, Empirical):
        return starts[:1]

    def decisions(Z: Tensor) -> Tensor:
        return nearest(space, space.unstandardize(Z))

    found = minimize(
        lambda Z: -objective(decisions(Z)).mean.sum(),
        space.standardize(starts),
        _EVALUATIONS,
        bounds=tuple(space.standard().bounds),
        first_step=0.05,
        tolerance=1e-7 * means.std().item(),
    )
    options = torch.cat([decisions(found.point), starts[:1]])
    return options[objective(options).mean.argmax()].unsqueeze(0)


@torch.no_grad()
def challengers(
    objective: Objective, space: Measure, best: Tensor, count: int, seed: int
) -> Tensor:
    """Up to ``count`` other decisions, drawn by the root of E max(g(x) - g(best), 0)."""
    random = np.random.default_rng(seed)
    pool = candidates(space, _SPREAD, seed)
    if not isinstance(space, Empirical):
        pool = nearest(space, torch.cat([stretched(pool), around(space, best, _NEAR, random)]))
    pool = pool[is_new(pool, best)]
    if len(pool) <= count:
        return pool
    others, leader = objective(pool), objective(best)
    variances = others.cross(None) + leader.cross(None) - 2 * others.cross(leader).squeeze(-1)
    spread = torch.maximum(variances, ROUNDING_FLOOR * others.prior_variance).sqrt()
    gains = log_gain((others.mean - leader.mean).clamp_max(0), spread)
    return by_gain(pool, gains, count, random)


def stretched(pool: Tensor) -> Tensor:
    """Even points, moved out so that some pass the bounds."""
    return pool + _STRETCH * (pool - pool.mean(0))


def by_gain(pool: Tensor, logs: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Up to ``count`` of the pool, drawn by the root of the gains that have these logarithms."""
    # Gumbel noise makes the largest scores a draw without replacement.
    noise = pool.new_tensor(random.gumbel(size=len(pool)))
    return pool[(logs / 2 + noise).topk(min(count, len(pool))).indices]
