"""Any strategy's nodes, kept out of the region where runs fail."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pn_torch.design.acquisition.space import nearest
from pn_torch.families.setting import typical_lengthscale
from pn_torch.gp.repeats import first_equal, is_new
from pn_torch.inference.failures import Failures
from pn_torch.inference.stages import ADAPTED
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.measures import Measure
from pn_torch.methods.dense.data import support_of
from pn_torch.methods.dense.repeats import ON_SUPPORT
from pn_torch.methods.failures.learning import REPEAT, distances, learnt
from pn_torch.tensors import TINY, map_tensors

# A strategy seeks what is extreme, so its nodes fail more often than their chance says. The risk
# falls, down to the second share of itself, once the runs that are lost pass the first.
_USED, _LEAST = 0.75, 1 / 3

# The steps on the way from a success to a node, and the draws among which others are chosen.
_STEPS, _POOL = 16, 1024

# A node is not worth a run within this share of the usual distance between neighbours.
_CROWDED = 0.5

# A label is given up only after so many runs, with their repeats, have all failed.
_TRIES = 6


def propose(strategy: Strategy, history: History, least: int, remaining: float | None) -> Nodes:
    """Repeats of runs that may have failed by chance, or else the strategy's next stage.

    While few runs are lost, its riskiest nodes go to the region's edge. Any other that is more
    likely to fail than the strategy tolerates moves towards the nearest success until it is not.
    """
    risk, taken = strategy.tolerated_risk, history.taken
    if risk is None or not (strategy.adaptive and len(history.Y) and len(taken.X) < ADAPTED):
        return strategy.propose(history, least, remaining)
    failures = learnt(strategy.measure, history.done, history.Y, history.failed)
    if failures is None:
        return strategy.propose(history, least, remaining)
    measure = map_tensors(strategy.measure, Tensor.detach).normalized()
    if len(again := _repeats(failures, measure, history)):
        return Nodes(again, Nodes.of(again).fidelity + failures.fidelity)
    X, fidelity = strategy.propose(replace(history, failures=failures), least, remaining)
    if not len(X) and len(again := _on_support(measure, history)):
        return Nodes.of(again)
    if failures.region is None or not 0 < len(X) <= ADAPTED:
        return Nodes(X, fidelity)
    spare = _USED * risk * (len(taken.X) + len(X)) - len(history.failed.X) + failures.stray
    # Every other node at the edge fails.
    edges = max(int(min(2 * spare, strategy.edge_share * len(X))), 0)
    risk = min(max((spare - edges / 2) / len(X), _LEAST * risk), risk)
    with torch.no_grad():
        # Simulators that share a node go on sharing it.
        rows, copies = first_equal(X).unique(return_inverse=True)
        return Nodes(_kept_out(failures, measure, X[rows], taken.X, risk, edges)[copies], fidelity)


def at_edge(failures: Failures, measure: Measure, taken: Tensor, count: int) -> Tensor:
    """At most ``count`` nodes, apart from those ``taken``, where the side is most in doubt."""
    pool = measure.sample(_POOL, len(taken), "sobol")
    chance = failures.chance(pool)
    return _spread(pool, chance * (1 - chance), taken, count, typical_lengthscale(measure))


def _repeats(failures: Failures, measure: Measure, history: History) -> Tensor:
    """Practically the nodes of the doubtful failures, unless some repeat is still pending."""
    X, failed, unit = failures.doubtful, history.failed.X, typical_lengthscale(measure)
    if X is None or (distances(failed, history.pending.X, unit) < 2 * REPEAT).any():
        return failed[:0]
    towards, tries = (
        failures.succeeded.mean(0) - X,
        (distances(X, failed, unit) < 2 * REPEAT).sum(-1),
    )
    X = nearest(
        measure, X + REPEAT * towards / ((towards / unit).norm(dim=-1) * tries + TINY)[:, None]
    )
    return X[is_new(X, history.taken.X)]


def _on_support(measure: Measure, history: History) -> Tensor:
    """A node without a value to try again, if the measure has no other points beside it."""
    X = history.failed.X[is_new(history.failed.X, history.done.X)]
    if math.isinf(support_of(measure)) or len(history.pending.X) or history.taken.fidelity.any():
        return X[:0]
    tries = (X[:, None] == history.failed.X).all(-1).sum(-1)
    return X[tries.argsort(stable=True)[: int((tries - 1).sum() < ON_SUPPORT)]]


def _kept_out(
    failures: Failures, measure: Measure, X: Tensor, taken: Tensor, risk: float, edges: int
) -> Tensor:
    """``X``, with the riskiest at the edge, and any other that is too likely to fail replaced."""
    chance = failures.chance(X)
    for i in measure.categories:  # a label without a success leaves the integral unknown
        tries = (X[:, i, None] == taken[:, i]).sum(-1)
        chance[~torch.isin(X[:, i], failures.succeeded[:, i]) & (tries < _TRIES)] = -1
    order = chance.argsort(descending=True, stable=True)
    new = at_edge(failures, measure, torch.cat([taken, X]), min(edges, int((chance >= 0).sum())))
    X, risky = X.index_copy(0, order[: len(new)], new), chance > risk
    if not risky.index_fill_(0, order[: len(new)], False).any():
        return X
    unit, safe = typical_lengthscale(measure), failures.succeeded
    starts = safe[distances(X[risky], safe, unit).argmin(-1)]
    steps = torch.linspace(0, 1, _STEPS + 1).to(X)[:, None]
    ways = starts[:, None] + steps * (X[risky] - starts)[:, None]
    ways = nearest(measure, ways.flatten(0, 1)).view_as(ways)
    ends = (failures.chance(ways[:, 1:]) <= risk).cumprod(-1).sum(-1)
    spacing = distances(safe, safe, unit).fill_diagonal_(torch.inf).amin(-1).median()
    pool, known = measure.sample(_POOL, len(taken), "sobol"), torch.cat([taken, X[~risky]])
    allowed = (failures.chance(pool) <= risk).to(X)
    for row, way, end in zip(risky.nonzero()[:, 0].tolist(), ways, ends.tolist()):
        x = way[end, None]
        if distances(x, known, unit).min() <= _CROWDED * spacing:
            x = torch.cat([_spread(pool, allowed, known, 1, unit), X[row, None]])[:1]
        X[row], known = x[0], torch.cat([known, x])
    return X


def _spread(pool: Tensor, worth: Tensor, taken: Tensor, count: int, unit: Tensor) -> Tensor:
    """At most ``count`` points, each with the largest ``worth`` times distance from the others."""
    gaps, chosen = distances(pool, taken, unit).amin(-1), [pool[:0]]
    for _ in range(count):
        value, best = (worth * gaps).max(0, keepdim=True)
        if not value > 0:
            break
        chosen.append(pool[best])
        gaps = gaps.minimum(distances(pool, pool[best], unit)[:, 0])
    return torch.cat(chosen)
