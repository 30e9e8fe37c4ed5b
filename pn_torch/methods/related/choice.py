"""How far rows share their values, judged by the integrals and not by the likelihood.

For an integrand that is rough in x, the likelihood explains a few large residuals by rows that
differ more than they do, or by a smooth kernel of short reach. Both waste the neighbours' values.
The jackknife of the rows' integrals shows that.
"""

from __future__ import annotations

import math
from typing import cast

import torch
from torch import Tensor

from pn_torch.discrepancy.residuals import LocalAllowance
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate, Hypothesis
from pn_torch.inference.data import Data, subset
from pn_torch.inference.posterior import Fitted
from pn_torch.measures import Measure
from pn_torch.methods.dense.group import Group
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.related.families import Separable
from pn_torch.methods.related.integrals import closed_form
from pn_torch.methods.related.rows import split
from pn_torch.tensors import TINY

# The most values and rows that judge.
_VALUES, _ROWS = 1024, 64

# The lengthscales between rows double, at most so often, while the variance falls by this factor.
_DOUBLINGS, _GAIN = 3, 0.94

# The share of the fit that the likelihood chose.
_LIKELIEST = 0.25


class RowsFit(TableFit):
    """The default inference over (x, t). Each output is fitted, since each needs its jackknife."""

    derives = has_limits = False

    def _fit(self, outputs: Tensor, data: Data) -> Group:
        return _by_jackknife(super()._fit(outputs, data), self.probability)


def _by_jackknife(group: Group, joint: Measure) -> Group:
    """``group``, or with a separable fit under which its integrals vary less."""
    fitted, (measure, columns) = group.fitted, split(joint)
    best, data = fitted.best, subset(fitted.data, _VALUES, at_random=True)
    if not isinstance(best.family, Separable) or best.family.logarithm or best.family.nu > 2.5:
        return group
    rows = columns[:: math.ceil(len(columns) / _ROWS)]

    def jackknife(family: Separable, theta: Tensor) -> tuple[float, Candidate]:
        candidate = Hypothesis(family, data).like(theta)
        if (marginal := closed_form(candidate, measure, rows)) is None:
            return math.inf, candidate
        variances = candidate.left_out.values.square() @ marginal.weights.square().mT
        return (variances.sum(-1) + TINY).log().mean().item(), candidate

    alike = [pair for pair in fitted.ranking if pair[0].kind == best.family.kind]
    roughest = min(alike, key=lambda pair: pair[0].nu)
    tried = {family: theta for family, theta in (roughest, (best.family, best.theta))}
    least, chosen = min((jackknife(*pair) for pair in tried.items()), key=lambda found: found[0])  # type: ignore[arg-type]
    family, step = cast(Separable, chosen.family), torch.zeros_like(tried[chosen.family])
    family.split(step[: len(family.root)])[1].fill_(math.log(2))
    theta = tried[family]
    for _ in range(_DOUBLINGS):
        if not (longer := jackknife(family, theta + step)[0]) < least + math.log(_GAIN):
            break
        least, theta = longer, theta + step
    if theta is best.theta or math.isinf(least):
        return group
    candidate = Hypothesis(family, fitted.data).like(theta)
    # The likeliest keeps a share, so that the bias of sharing too much shows as a disagreement.
    share = torch.full_like(fitted.members[0].share, _LIKELIEST)
    members = [Member(candidate, 1 - share), Member(best, share)]
    new = Fitted(members, LocalAllowance, chosen, fitted.ranking)
    return group._replace(fitted=new, plain=candidate)
