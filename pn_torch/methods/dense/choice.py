"""Rank families by their evidence, and judge them by the jackknife of their answer.

The likelihood counts every node alike. It can prefer a family that predicts the negligible values
far better, as in a tail or beside a peak, and those that make up the integral far worse. Or it
prefers a logarithm whose exponential is wild where no node lies. Or it takes noise that is larger
in some places for a peak or a pole there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pn_torch.families.pieces import InPieces
from pn_torch.families.taylor import Taylor
from pn_torch.inference.average import Average, Member
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.jackknife import weights_of_sum
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.measures import Measure
from pn_torch.tensors import TINY, root_sum_of_squares

# Among the families of one warp, a jackknife up to this many times the least is no argument.
_TOLERATED = 3.0

# With learnt noise that factor is the first. A family that learns where f varies could be following
# the noise, so its jackknife counts by the second.
_TOLERATED_NOISY, _FOLLOWING = 1.2, 2.0

# Beyond that, each factor of e costs one nat for each node, up to this many.
_MOST = 6.0

# Each factor of e costs so many nats for each node, over the other warp or the plain average.
_DECISIVE = 3.0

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
    behind = scores.amax(0) - scores
    found: list[Any] = [candidate.family for candidate in candidates]
    noisy = found[0].setting.learn_noise
    credible = behind <= _MOST * len(X) / 2
    if noisy:  # a jump's evidence has paid for its sides, which no jackknife sees
        jumps = credible.new_tensor([isinstance(family, InPieces) for family in found])
        if jumps[scores.mean(-1).argmax()]:
            return average(candidates, scores)
        credible &= ~jumps.unsqueeze(-1)
    rows = credible.any(-1).nonzero()[:, 0].tolist()

    def is_suspect(i: int) -> bool:
        """Whether its weights may be far from even, or it is the average and not far behind."""
        family, near = found[i], behind[i].min()
        uneven = family.is_local or family.is_exact or isinstance(family, Taylor)
        return bool(
            near < len(X) if family.is_floor or family.logarithm else uneven and near < _CLOSE
        )

    if not (noisy or any(map(is_suspect, rows))) or len({found[i].kind for i in rows}) < 2:
        return average(candidates, scores)
    size = min(max(_POINTS[0], 4 * len(X)), _POINTS[1])
    # A logarithm's exponential may run away just beyond the largest value.
    largest = X[candidates[0].hypothesis.data.Y.abs().argmax(0)]
    rule, logs = inner_rule(measure, X, size, past=largest), torch.full_like(scores, torch.inf)
    # The plain average, the linear families and the logarithmic ones compete as three sides. With
    # noise there are no logarithms, and the families that could follow it take their place.
    follow = [noisy and bool(f.is_local or f.is_exact or f.flat.stop) for f in found]
    sides = [0 if f.is_floor else 1 + (f.logarithm or own) for f, own in zip(found, follow)]
    tolerated = math.log(_TOLERATED_NOISY if noisy else _TOLERATED)

    def penalized(some: list[int]) -> Tensor:
        for i in some:
            focus = candidates[i].focus
            points = rule if focus.peak is None else inner_rule(measure, X, size, focus=focus)
            logs[i] = (_FOLLOWING ** follow[i] * _jackknife(candidates[i], points)).log()
        own, bests = torch.empty_like(scores), torch.empty_like(scores)
        for side in set(sides):
            mine = [i for i in range(len(sides)) if sides[i] == side]
            least = logs[mine].where(credible[mine], torch.inf).amin(0) + tolerated
            excess = (logs[mine] - least).nan_to_num(_MOST).clamp(0, _MOST)
            own[mine] = scores[mine] - len(X) * excess
            bests[mine] = (
                logs[mine].where(credible[mine], torch.inf).gather(0, own[mine].argmax(0, True))
            )
        excess = (bests - bests.amin(0)).nan_to_num(_MOST).clamp_max(_MOST)
        return own - _DECISIVE * len(X) * excess

    # The best of each kind come first. The others matter only if they could then be members.
    rows.sort(key=lambda i: scores[i].mean().item())
    leaders = list({found[i].kind: i for i in rows}.values())
    first = penalized(leaders)
    shifts = {found[i].kind: first[i] - scores[i] - first.amax(0) for i in leaders}
    close = [i for i in rows if (scores[i] + shifts[found[i].kind] > -_CLOSE).any()]
    return average(candidates, penalized([i for i in close if i not in leaders]))


def _jackknife(candidate: Candidate, rule: Rule) -> Tensor:
    """The ``k`` root sums of the squared changes in the integral that leaving out a node makes."""
    family: Any = candidate.family
    marginal, warp = candidate.process(family.summands(rule.points)), candidate.hypothesis.warp
    loadings = rule.weights * warp.slope(warp.values(marginal.mean.mT)).mT
    residuals, variances = candidate.left_out
    # On a plateau the residuals vanish, though the family's own scale stays in its errors.
    expected = (family.own_scale * candidate.scale.unsqueeze(-1) * variances).sqrt()
    weights = weights_of_sum([marginal], loadings)
    if family.follows_tails:  # much of its integral may lie beyond the rule's points
        weights = warp.unit.unsqueeze(-1) * candidate.process(family.integral()).weights
    changes = weights * residuals.hypot(expected)
    if family.logarithm:
        # The exponential of a mean logarithm is too low for what is unresolved, such as noise. A
        # value e^r times its prediction shows a bias of e^r - 1 - r times that prediction, and
        # those below their predictions add as much.
        r, masses = residuals.relu(), weights_of_sum([marginal], rule.weights.unsqueeze(0))
        lost = masses * warp.slope(candidate.hypothesis.data.Y).mT * (1 - (-r).exp() * (1 + r))
        # A lone surprise, as beside a pole, is no such habit.
        lost = lost.scatter(-1, lost.abs().argmax(-1, keepdim=True), 0)
        changes = torch.cat([changes, 2 * lost.sum(-1, keepdim=True)], -1)
    return root_sum_of_squares(changes, -1).nan_to_num(torch.inf).clamp(TINY, 1 / TINY)
