"""Joint draws of a function, from a list of errors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

from pn_torch.gp.process import Marginal, check_proper, whitener
from pn_torch.inference.distribution import Band
from pn_torch.inference.errors import Belief, by_cause
from pn_torch.tensors import TINY, sum_of

# A draw follows the exponential of its logarithm's error up to so many nats, and then its tangent.
_KNEE = 0.5

# A jump's errors are widened, which two values can only show by changing sides more often.
_MISPLACED = 1.4


def draw(
    anchors: Belief, chunks: Iterable[Belief], signed: Tensor, count: int, seed: int, steep: bool
) -> Tensor:
    """``count x t x m`` draws at the ``t`` points of the ``chunks``.

    Each error is drawn exactly at the ``anchors``, and carried to the other points by its
    conditional mean. What that leaves out is drawn independently, so time and memory are linear
    in ``t``, and every point has its right variance. Outputs with different processes are coupled
    through the symmetric roots of their covariances.
    ``steep`` keeps a log-normal's upper tail whole.
    """
    random, (m, size) = np.random.default_rng(seed), anchors.mean.shape
    roots = {cause: _few_columns(own) for cause, own in by_cause(anchors.errors, _one).items()}

    def normal(root: Tensor | None, size: int) -> Tensor:
        rank = m if root is None else root.shape[-1]
        z = anchors.mean.new_tensor(random.standard_normal((count, rank, size)))
        return z if root is None else root @ z

    bases, shared, common = [], [], dict[object, Tensor]()
    for i, error in enumerate(anchors.errors):
        key = i if error.loadings is None else error.cause
        if key not in common:
            common[key] = normal(roots.get(error.cause), 1 if error.marginal is None else size)
        vectors, basis = (None, None) if error.marginal is None else _whitener(error.marginal)
        bases.append(basis)
        shared.append(common[key] if vectors is None else common[key] @ vectors)
    first, draws = roots.get(anchors.errors[0].cause), []
    for at in chunks:
        check_proper(stddev := at.stddev())
        unit = stddev.clamp_min(TINY)
        total, explained = unit.new_zeros(()), unit.new_zeros(())
        jumps = defaultdict(list)
        for error, anchor, basis, z in zip(at.errors, anchors.errors, bases, shared):
            loading = unit.new_ones(unit.shape[-1], 1)
            if error.marginal is not None and basis is not None:
                loading = error.marginal.cross(anchor.marginal)[0] @ basis
            own = error.scale / unit * (z @ loading.mT)
            variance = (error.scale / unit * loading.norm(dim=-1)).square()
            if error.side is None:
                total, explained = total + own, explained + variance
            else:
                jumps[error.side].append((own, variance, (error.stddev() / unit).square()))
        for side, parts in jumps.items():
            own, variance, whole = map(sum_of, zip(*parts))
            own = own + (whole - variance).relu().sqrt() * normal(first, unit.shape[-1])
            total, explained = total + _two_valued(own, whole.sqrt(), side), explained + whole
        total = total + (1 - explained).clamp_min(0).sqrt() * normal(first, unit.shape[-1])
        total = total / explained.clamp_min(1).sqrt()  # only rounding explains more than all
        band = Band(at.mean.mT, torch.ones_like(unit.mT), unit=unit.mT, signed=signed)
        values = band.from_normal(total.mT)
        if signed.any() and not steep:
            values = (band.center * tempered((values / band.center).log())).where(signed, values)
        draws.append(values)
    return torch.cat(draws, 1)


def _two_valued(errors: Tensor, stddev: Tensor, side: Tensor) -> Tensor:
    """Normal ``errors`` as the two values that have this ``stddev`` at a chance Phi(side)."""
    side = side.clamp(-8, 8)  # no draw goes further, and the odds would overflow
    odds = (log_ndtr(side) - log_ndtr(-side)) / 2
    return stddev * torch.where(_MISPLACED * errors > -side * stddev, (-odds).exp(), -odds.exp())


def tempered(logs: Tensor) -> Tensor:
    """The factors for errors in a logarithm: their exponential, and from a knee on its tangent.

    Where an output is negligible, its logarithm may be in doubt by many nats. The exponential of
    that would rule every sum, though the integral counts it to first order.
    """
    return logs.clamp_max(_KNEE).exp_().add_((logs - _KNEE).relu_(), alpha=math.exp(_KNEE))


def _one(_: object) -> float:
    return 1.0


def _few_columns(loadings: Tensor) -> Tensor:
    """Loadings with the same inner products, and no more columns than rows."""
    return torch.linalg.qr(loadings.mT).R.mT


def _whitener(marginal: Marginal) -> tuple[Tensor, Tensor]:
    """The columns of :func:`whitener` that rounding leaves."""
    vectors, basis = (own[0] for own in whitener(marginal))
    return vectors[:, (kept := basis.any(0))], basis[:, kept]
