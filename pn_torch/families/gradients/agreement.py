"""Whether the values bear out the gradients."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.families.gradients.process import GivenBoth
from pn_torch.tensors import TINY

# The most functions that are tested.
_TESTED = 16


class Agreement(NamedTuple):
    """How the values of one fit depart from what its gradients predict.

    Attributes:
        evidence: For each input, and then for all together, minus the log of the p-value of a
            correction to its derivatives.
        sizes: The root mean square of each correction, over that of the derivatives.
        unexplained: The variance of the values that the gradients do not show, over that of the
            error of the part that they do.
        noise: The share of the gradients' variance that is taken for noise.
    """

    evidence: Tensor
    sizes: Tensor
    unexplained: float
    noise: float
    share: float


@torch.no_grad()
def agreement(process: GivenBoth, nugget: float) -> Agreement:
    """Regress what the gradients leave of the values on the marks of common mistakes.

    A wrong factor on one input's derivatives leaves a multiple of what they alone predict. A
    detached input leaves a function of that input, for which a quadratic stands. The fit is judged
    by its leave-one-out sum of squares, so that no single node can speak for it.
    """
    base, sample, seen = process.base, process.base.sample, process.base.seen
    (n, d), tested = sample.Z.shape, slice(None, None, math.ceil(len(sample.values) / _TESTED))
    values, vectors = torch.linalg.eigh(process.solver.precision())
    root = vectors * values.clamp_min(0).sqrt() @ vectors.mT
    residuals = process.residual[tested] @ root
    weights = torch.einsum("grn,gra->nga", process.regression.unflatten(0, (len(seen.rows), -1)), seen.directions)
    own = torch.einsum("nga,kga->kan", weights, sample.gradients[tested][:, seen.rows])
    own = own + sample.plane[tested].unsqueeze(-1) * sample.Z.mT
    Z = sample.Z.mT.expand_as(own)
    marks = torch.stack([own, Z, Z.square() / 2], -1)
    together = torch.nn.functional.pad(own.sum(1, keepdim=True).unsqueeze(-1), (0, 2))
    marks = root @ torch.cat([marks, together], 1)
    norms = marks.norm(dim=-2, keepdim=True).clamp_min(TINY**0.25)
    inverse = torch.linalg.pinv(marks / norms, rtol=1e-8) / norms.mT
    coefficients = inverse @ residuals[:, None, :, None]
    left = residuals.unsqueeze(1) - (marks @ coefficients)[..., 0]
    leverage = (marks * inverse.mT).sum(-1)
    press = (left / (1 - leverage).clamp_min(1e-6)).square().sum(-1)
    total = residuals.square().sum(-1, keepdim=True)
    evidence = max(n - 4, 0) / 2 * ((total + TINY) / (press + TINY)).log()

    given = ((sample.gradients + sample.plane.unsqueeze(1)) * sample.known)[tested].mT
    factor, constant, slope = coefficients[..., :d, :, :].unbind(-2)
    changes = (factor * given + constant + slope * Z) * sample.known.mT
    sizes = changes.norm(dim=-1) / (given.norm(dim=-1) + 0.1 * given.norm(dim=(1, 2)).unsqueeze(-1) + TINY**0.25)
    sizes = torch.cat([sizes, coefficients[:, d, :1, 0].abs()], -1)
    evidence, worst = evidence.max(0)

    variances = process.leave_one_out().variances
    unexplained = nugget / (variances.median() - nugget).clamp_min(TINY).item()
    kernel = base.kernel.own
    scale = base.whitened.square().sum(0) / seen.real.sum()
    actual = sample.gradients.square().sum((1, 2)) / len(seen.rows)
    noise = (kernel.noise * scale / actual.clamp_min(TINY**0.5)).max().item()
    return Agreement(evidence, sizes.gather(0, worst[None])[0], unexplained, noise, (nugget*scale/(sample.values+sample.plane@sample.Z.mT).var(-1)).max().item()**.5)
