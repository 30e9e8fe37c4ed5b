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
from pn_torch.methods.pde.families import Reference
from pn_torch.methods.pde.problem import Part, neighbours
from pn_torch.methods.pde.stretch import Stretch
from pn_torch.methods.pde.tuning import STAGES
from pn_torch.models.base import FrozenModel
from pn_torch.tensors import EPS, TINY, sum_of


@torch.no_grad()
def added_nodes(
    parts: Sequence[Part], fitted: Fitted, stretch: Stretch | None, count: int, seed: int
) -> list[Tensor]:
    """``count`` new nodes in all, as one tensor for each part.

    They are designed under the reference kernel, in which rounding never decides, with its scale
    at each place set by the leave-one-out residuals of the best one.
    """
    data: Any = fitted.data
    stable = Hypothesis(Reference(data, stretch), data)(data.Y.new_zeros(0))
    squares, target = fitted.best.left_out.values[0].square() + TINY, Evaluation(data.probes)
    risks = squares.new_zeros(len(data.kept))
    risks[data.kept] = influence(stable, stable(target)).mean(0) * squares
    # A part's share is halfway, in the logarithm, between those of its error and of its nodes.
    pairs = zip(parts, risks.split([len(part.X) for part in parts]))
    shares = torch.stack([(own.sum().sqrt() * len(own)).sqrt() * p.can_grow for p, own in pairs])
    counts = (count * shares.cumsum(0) / shares.sum()).round().diff(prepend=0 * shares[:1])
    return [
        _for_part(part, stable, squares, target, int(own), seed) if own else part.X[:0]
        for part, own in zip(parts, counts)
    ]


def _for_part(
    part: Part, stable: Candidate, squares: Tensor, target: Functional, count: int, seed: int
) -> Tensor:
    pool = part.spread(max(STAGES.pool, 4 * count) // max(len(part.sides), 1), seed)
    if not part.sides:
        pool = torch.cat([pool, sum_of(neighbours(part.X, 2 * part.X.shape[-1])) / 2])
    pool, pull = pool[is_new(pool, part.X)], stable.family.pull

    def cost(X: Tensor) -> Tensor:
        """The inverse of the local scale, by which a node there lowers the risk."""
        weights = stable(part.at(X)).weights.square()
        scale = (weights @ squares) / (weights @ stable.left_out.variances) + TINY
        return 1 / (scale / scale.max() + EPS**0.5)

    model = FrozenModel(stable.process)
    risk = qBayesRisk(model, pull(target), observe=lambda X: pull(part.at(X)), cost_model=cost)
    return rank_one_greedy(risk, pool, min(count, len(pool)))
