"""Whether the values bear out the gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.families.gradients.process import GivenBoth
from pn_torch.families.gradients.sample import Sample
from pn_torch.tensors import TINY

# The most functions that are tested, and the chance of a false alarm among all tests.
_TESTED, _FALSE_ALARM = 16, 1e-4

# A correction matters from this share of the input's derivatives plus a tenth of the gradient.
_MATTERS = 0.03

# Values hold what gradients do not show if the nugget is so many times the rest of a prediction's
# variance, and this share of the values' own.
_DOMINANT, _VISIBLE = 2.0, 4e-4


# The lead in the score by which a fit overrules another.
_OVERRULED = 6.0


class Mistake(NamedTuple):
    """What seems wrong: one ``input``'s derivatives, a ``factor`` that all lack, or neither.

    Attributes:
        evidence: Minus the log of the test's p-value.
    """

    evidence: float = 0.0
    input: int | None = None
    factor: float | None = None


class Agreement(NamedTuple):
    """How the values of one fit depart from what its gradients predict.

    Attributes:
        mistake: One that accounts for much of that, if there is any.
        unexplained: Whether most of a prediction's error is a part that the gradients do not show.
        noise: The share of the gradients' variance that is taken for noise.
        score: The log of the values' leave-one-out densities, in the user's units.
    """

    mistake: Mistake | None
    unexplained: bool
    noise: float
    score: float


def verdict(found: Sequence[Agreement], sample: Sample) -> Mistake | None:
    """What is wrong, by the fits of several warps and charts.

    One that suits f ill may blame the gradients, so a far better one that does not has the say.
    """
    sound = [each.score for each in found if not (each.mistake or each.unexplained)]
    least = max(sound, default=-math.inf) - _OVERRULED
    if mistakes := [each.mistake for each in found if each.mistake and each.score >= least]:
        return max(mistakes, key=lambda mistake: mistake.evidence)
    # Fewer gradients than inputs cannot tell how a right function varies between its nodes.
    telling = sample.seen > sample.width
    return Mistake() if telling and all(each.unexplained for each in found) else None


@torch.no_grad()
def agreement(process: GivenBoth, log_slope: Tensor) -> Agreement:
    """That of a process whose warp has the ``k`` means ``log_slope`` of ``log |dy/dg|``."""
    base, sample, own = process.base, process.base.sample, process.base.kernel.own
    variances, scale = process.leave_one_out()[1], process.fit.quadratic[:, 0] / process.solver.dof
    score = -variances.log().sum() / 2 - len(variances) * ((scale + TINY).log() / 2 + log_slope)
    dominant = own.nugget > _DOMINANT * (variances.median() - own.nugget)
    visible = own.nugget * scale > _VISIBLE * sample.whole.var(-1)
    noise = own.noise * base.whitened.square().sum(0) / base.seen.real.sum()
    actual = sample.gradients.square().sum((1, 2)) / len(base.seen.rows)
    whole = actual + _VISIBLE * sample.plane.square().sum(-1) + TINY**0.5
    return Agreement(
        _mistake(process),
        bool(dominant & visible.any()),
        (noise / whole).max().item(),
        score.mean().item(),
    )


def _mistake(process: GivenBoth) -> Mistake | None:
    """Regress what the gradients leave of the values on the marks of common mistakes.

    A wrong factor on one input's derivatives leaves a multiple of what they alone predict. A
    detached input leaves a function of that input, for which a quadratic stands. Each regression is
    judged by its leave-one-out sum of squares, so that no single node can speak for it.
    """
    sample, seen = process.base.sample, process.base.seen
    (n, d), tested = sample.Z.shape, slice(None, None, math.ceil(len(sample.values) / _TESTED))
    gradients, plane = sample.gradients[tested], sample.plane[tested]
    weights = process.regression.unflatten(0, (len(seen.rows), -1)).mT @ seen.directions
    own = torch.einsum("gna,kga->kan", weights, gradients[:, seen.rows])
    own, Z = torch.broadcast_tensors(own + plane.unsqueeze(-1) * sample.Z.mT, sample.Z.mT)
    # With few nodes, what the gradients add to their plane is only as right as the kernel's shape.
    together = plane @ sample.Z.mT if sample.needs_folds else own.sum(1)
    together = torch.nn.functional.pad(together[:, None, :, None], (0, 2))
    marks = torch.cat([torch.stack([own, Z, Z.square() / 2], -1), together], 1)

    # A symmetric root keeps one node's surprise mostly in its own row.
    values, vectors = torch.linalg.eigh(process.solver.precision())
    root = vectors * values.clamp_min(0).sqrt() @ vectors.mT
    marks, residuals = root @ marks, (process.residual[tested] @ root).unsqueeze(1)
    norms = marks.norm(dim=-2, keepdim=True).clamp_min(TINY**0.25)
    inverse = torch.linalg.pinv(marks / norms, rtol=1e-8) / norms.mT
    coefficients, leverage = inverse @ residuals.unsqueeze(-1), (marks * inverse.mT).sum(-1)
    left = (residuals - (marks @ coefficients)[..., 0]) / (1 - leverage).clamp_min(1e-6)
    ratios = (residuals.square().sum(-1) + TINY) / (left.square().sum(-1) + TINY)
    evidence = (n - 4) / 2 * ratios.log()

    bowl = sample.bowl[tested].view(-1, 1, 1) * sample.unit_bowl(sample.Z)[1]
    given = ((gradients + plane.unsqueeze(1) + bowl) * sample.known).mT
    multiple, constant, slope = coefficients[:, :d].unbind(-2)
    changes = ((multiple * given + constant + slope * Z) * sample.known.mT).norm(dim=-1)
    usual = given.norm(dim=-1) + 0.1 * given.norm(dim=(1, 2)).unsqueeze(-1) + TINY**0.25
    sizes = torch.cat([changes / usual, coefficients[:, d, :1, 0].abs()], -1)
    most, place = evidence.where(sizes > _MATTERS, 0).flatten().max(0)
    if not most > math.log(evidence.numel() / _FALSE_ALARM):
        return None
    output, i = divmod(int(place), d + 1)
    if i < d:
        return Mistake(most.item(), input=i)
    return Mistake(most.item(), factor=1 + coefficients[output, d, 0].item())
