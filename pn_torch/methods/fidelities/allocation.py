"""How many nodes each level gets. A node is also run at every level below its own."""

from __future__ import annotations

import math

import numpy as np

from pn_torch.gp.solvers.cholesky import check_size

# Beyond this many nodes, a lower fidelity only keeps up with the ones above it.
_MOST = 4096

# The lowest fidelity guides the others' nodes, so it starts with so many, placed together.
FEWEST = 16

# The shares of the cost that go to the best fidelity: at most at the start, and at least later.
_AT_FIRST, _ALWAYS = 3 / 4, 1 / 3


def pilot(costs: np.ndarray, budget: float, dim: int, tails: int) -> np.ndarray:
    """The nodes of each level's own that come before any fit is trusted.

    It leaves room to probe ``tails`` of the best level, with up to a third of that level's nodes.
    """
    top, prices, own = len(costs) - 1, costs.cumsum(), np.zeros(len(costs), dtype=np.int64)
    check_size(int(budget / prices[top]) if budget < math.inf else 0)
    own[top] = np.clip(_AT_FIRST * budget / prices[top], 2, max(8, 4 * dim) + tails)
    probes = min(tails, own[top] // 3) * (own[top] > 5)
    for level in reversed(range(top)):
        wanted = (own.sum() - probes) * np.clip(costs[level + 1] / costs[level] / 4, 1, 8)
        wanted = wanted if level else max(wanted, FEWEST)
        own[level] = min(wanted, _MOST / 16, (budget - own @ prices) / (level + 1) / prices[level])
    own[top] -= probes
    return own


def grown(
    added: np.ndarray,
    counts: np.ndarray,
    costs: np.ndarray,
    errors: np.ndarray,
    rate: float,
    goal: float,
    least: int,
    remaining: float,
) -> np.ndarray:
    """``added``, grown one node at a time where the squared error falls most for the cost.

    A node of level L gains sum_(l <= L) errors_l (n_l^-rate - (n_l + 1)^-rate) and costs
    sum_(l <= L) costs_l.

    Args:
        added: The runs that each level already gets in this stage.
        counts: Those that it had before.
        costs: The cost of one.
        errors: Its part of the squared error after n runs is this times n^-rate.
        rate: That power.
        goal: The cost of the stage.
        least: Its fewest runs.
        remaining: Its largest cost.
    """
    prices, added = costs.cumsum(), added.copy()
    while added @ costs < goal or added.sum() < least:
        n = np.maximum(counts + added, 1.0)
        gains = (errors * (n**-rate - (n + 1) ** -rate)).cumsum() / prices
        if n[-1] * prices[-1] < _ALWAYS * (n @ costs):
            gains[-1] = np.inf
        allowed = added @ costs + prices <= remaining
        allowed[:-1] &= n[:-1] < _MOST
        if not allowed.any():
            break
        added[: np.where(allowed, gains, -1).argmax() + 1] += 1
    return added
