"""Rank families by their evidence, unless that misleads about the integral.

The likelihood counts every node alike. It can prefer a family that predicts the negligible values
far better, as in a tail or beside a peak, and those that make up the integral far worse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.average import Average, Member
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.jackknife import weights_of_sum
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.measures import Measure
from pn_torch.tensors import TINY, root_sum_of_squares

# A jackknife up to this many times the least is no argument against a family.
_TOLERATED = 3.0

# Beyond that, each factor of e costs one nat for each node, up to this many.
_MOST = 6.0

# A candidate that trails by more nats has no weight.
_CLOSE = 14.0

# The least and the most points of the rule that gives each family's weights.
_POINTS = 512, 2048


def checked(
    candidates: Sequence[Candidate], scores: Tensor, measure: Measure, average: Average
) -> list[Member]:
    """``average``, after a penalty on the candidates whose integral is far more in doubt."""
    X = candidates[0].hypothesis.data.X
    # A family that is far behind may fit so little that it has no residual where it matters.
    credible = scores >= scores.amax(0) - _MOST * len(X) / 2
    rows = credible.any(-1).nonzero()[:, 0].tolist()
    found: list[Any] = [candidates[i].family for i in rows]
    # Only a family whose scale varies from place to place can neglect what matters.
    contenders = (scores[rows] > scores.amax(0) - _CLOSE).any(-1).tolist()
    worth = any(near and (f.is_local or f.logarithm) for near, f in zip(contenders, found))
    if worth and len({family.kind for family in found}) > 1:
        size = min(max(_POINTS[0], 4 * len(X)), _POINTS[1])
        # A logarithm's exponential may run away just beyond the largest value.
        largest = X[candidates[0].hypothesis.data.Y.abs().argmax(0)]
        rule, logs = inner_rule(measure, X, size, past=largest), torch.full_like(scores, torch.inf)

        def penalized(some: list[int]) -> Tensor:
            for i in some:
                logs[i] = _jackknife(candidates[i], rule).log()
            least = logs.where(credible, torch.inf).amin(0)
            return scores - len(X) * (logs - least - math.log(_TOLERATED)).clamp(0, _MOST)

        # The best of each kind come first. The others matter only if they could then be members.
        rows.sort(key=lambda i: scores[i].mean().item())
        leaders = list({candidates[i].family.kind: i for i in rows}.values())
        close = (scores > penalized(leaders).amax(0) - _CLOSE).any(-1).tolist()
        scores = penalized([i for i in rows if close[i] and i not in leaders])
    return average(candidates, scores)


def _jackknife(candidate: Candidate, rule: Rule) -> Tensor:
    """The ``k`` root sums of the squared changes in the integral that leaving out a node makes."""
    family: Any = candidate.family
    marginal, warp = candidate.process(family.summands(rule.points)), candidate.hypothesis.warp
    loadings = rule.weights * warp.slope(warp.values(marginal.mean.mT)).mT
    changes = candidate.jackknife.changes(weights_of_sum([marginal], loadings))
    return root_sum_of_squares(changes, -1).nan_to_num(torch.inf).clamp(TINY, 1 / TINY)
