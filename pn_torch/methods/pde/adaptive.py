"""Add nodes where they lower the Bayes risk of the solution most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pn_torch.design.acquisition import qBayesRisk
from pn_torch.design.acquisition.greedy import rank_one_greedy
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.repeats import is_new
from pn_torch.inference.candidate import Candidate, Hypothesis
from pn_torch.inference.posterior import Fitted
from pn_torch.methods.pde.allowance import influence
from pn_torch.methods.pde.check import Check
from pn_torch.methods.pde.families import reference
from pn_torch.methods.pde.problem import Part, neighbours
from pn_torch.methods.pde.stretch import Stretch
from pn_torch.methods.pde.tuning import STAGES
from pn_torch.models.base import FrozenModel
from pn_torch.tensors import EPS, TINY, farthest_first, sum_of


@torch.no_grad()
def added_nodes(
    parts: Sequence[Part],
    fitted: Fitted,
    check: Check,
    stretch: Stretch | None,
    count: int,
    seed: int,
) -> list[Tensor]:
    """``count`` new nodes in all, as one tensor for each part.

    They are designed under the reference kernel, in which rounding never decides, with its scale
    at each place set by the best one's residuals: between the nodes, and at left-out ones.
    """
    data: Any = fitted.data
    stable = Hypothesis(reference(data, stretch), data)(data.Y.new_zeros(0))
    sizes, target = [len(part.X) for part in parts], Evaluation(data.probes)
    around = torch.cat([_largest(i, part.X, check, fitted) for i, part in enumerate(parts)])
    squares = fitted.best.left_out.values[0].square().maximum(around[data.kept]) + TINY
    risks = squares.new_zeros(len(data.kept))
    risks[data.kept] = influence(stable, stable(target)).mean(0) * squares
    # A part's share is halfway, in the logarithm, between those of its error and of its nodes.
    pairs = zip(parts, risks.split(sizes))
    shares = torch.stack([(own.sum().sqrt() * len(own)).sqrt() * p.can_grow for p, own in pairs])
    counts = (count * shares.cumsum(0) / shares.sum()).round().diff(prepend=0 * shares[:1])
    # The reference does not see amplification, by which any gap spoils the whole solution.
    even = STAGES.even * bool(check.amplified.numel())
    scales = squares.new_zeros(len(data.kept)).masked_scatter(data.kept, squares).split(sizes)
    added = [part.X[:0] for part in parts]
    for i in counts.nonzero()[:, 0].tolist():
        part, own = parts[i], int(counts[i])
        pool, gaps = _candidates(part, check.cells[i].X, scales[i], own, seed), int(even * own)
        chosen = _by_risk(part, pool, stable, squares, target, own - gaps)
        added[i] = torch.cat([chosen, _in_gaps(part, pool, chosen, gaps)])
    return added


def _largest(i: int, nodes: Tensor, check: Check, fitted: Fitted) -> Tensor:
    """For each node of part ``i``, the largest square of what the fit lacks around it.

    That is the residual, or a single term of the error: those of a missed wave cancel in their sum.
    """
    checked = fitted.errors.checked
    terms = [checked.shapes(Functional([(term,)]))[:, 0] for term in check.rows[i].terms()]
    squares = torch.stack([checked.residuals[i], *terms]).square().amax(0)
    owners = torch.cdist(check.points[i] / check.widths, nodes / check.widths).argmin(-1)
    return nodes.new_zeros(len(nodes)).scatter_reduce(0, owners, squares, "amax")


def _candidates(part: Part, cells: Tensor, squares: Tensor, count: int, seed: int) -> Tensor:
    """Points all over a part, between its nodes, and from the cells near large residuals."""
    assert part.box is not None
    size, unit = max(STAGES.pool, 2 * count), part.box.standardize
    sizes = squares[torch.cdist(unit(cells[:, 0]), unit(part.X)).argmin(-1)].sqrt() + TINY
    ranks = torch.arange(1, cells.shape[1] + 1).to(sizes)
    dense = cells.flatten(0, 1)[(sizes[:, None] / ranks).flatten().argsort(descending=True)[:size]]
    pool = torch.cat([part.spread(size // max(len(part.sides), 1), seed), dense])
    if not part.sides:
        pool = torch.cat([pool, sum_of(neighbours(part.X, 2 * part.X.shape[-1])) / 2])
    return pool[is_new(pool, part.X)]


def _by_risk(
    part: Part, pool: Tensor, stable: Candidate, squares: Tensor, target: Functional, count: int
) -> Tensor:
    pull = stable.family.pull

    def cost(X: Tensor) -> Tensor:
        """The inverse of the local scale, by which a node there lowers the risk."""
        weights = stable(part.at(X)).weights.square()
        scale = (weights @ squares) / (weights @ stable.left_out.variances) + TINY
        return 1 / (scale / scale.max() + EPS**0.5)

    model = FrozenModel(stable.process)
    risk = qBayesRisk(model, pull(target), observe=lambda X: pull(part.at(X)), cost_model=cost)
    return rank_one_greedy(risk, pool, min(count, len(pool)))


def _in_gaps(part: Part, pool: Tensor, chosen: Tensor, count: int) -> Tensor:
    """Each time the candidate that is farthest from all nodes, in Chebyshev's angles."""
    assert part.box is not None
    lower, upper = part.box.bounds
    angles, taken = (
        ((X - lower) / (upper - lower)).clamp(0, 1).sqrt().asin()
        for X in (pool, torch.cat([part.X, chosen]))
    )
    return pool[farthest_first(angles, taken, count)]
