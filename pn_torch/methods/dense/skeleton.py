"""Which of a table's outputs are fitted, and how the others follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.combined import SideBySide
from pn_torch.inference.low_rank import LowRank
from pn_torch.inference.mixing import Related, frame
from pn_torch.inference.posterior import Posterior
from pn_torch.methods.dense.data import SEPARATE, are_signed, groups
from pn_torch.tensors import EPS, TINY

# The outputs in a skeleton: as a rule, and while another has the last share of its spread left.
_USUAL, _MOST, _UNEXPLAINED = 8, 48, 0.25

# A value is outlying from so many times its output's spread.
_OUTLYING = 3.5

# A remainder below this share of an output's spread is not worth another output.
_ENOUGH = 1e-4

# A relation is exact within so many roundings, and needs so many more nodes than it has terms.
_ROUNDINGS, _SPARE = 64, 3

# Among many outputs it must also stand out from a smooth curve's steady decay, by this factor.
_GAP = 1e3

# The most products of two coefficients that exact relations may take.
_AFFORDABLE = 2**23

# The most curves, such as the compartments of an epidemic, whose sum is checked for a constant.
_COMPARTMENTS = 12


class Span(NamedTuple):
    """Some outputs, and the fits that stand for them.

    Attributes:
        outputs: Their indices, in order.
        groups: The fits, each with the ``outputs`` that it holds.
        derive: Makes the belief about all from that about those, given their places.
    """

    outputs: Tensor
    groups: Sequence[Any]
    derive: Callable[..., Posterior] | None = None

    @property
    def fitted(self) -> Tensor:
        """The indices of the outputs that were fitted, in order."""
        return torch.cat([group.outputs for group in self.groups]).sort().values

    def posterior(self, parts: Iterator[Posterior]) -> Posterior:
        """From the next of some beliefs, one for each group."""
        found = [(torch.searchsorted(self.fitted, g.outputs), next(parts)) for g in self.groups]
        inner = found[0][1] if len(found) == 1 else SideBySide(found)
        columns = torch.searchsorted(self.outputs, self.fitted)
        return self.derive(inner, columns=columns) if self.derive else inner


def spans(
    Y: Tensor, errors: Tensor, outputs: Tensor, fit: Callable[[Tensor], Any], has_noise: bool
) -> list[Span]:
    """The fits for the ``outputs`` of ``n x m`` values, with these known ``errors``.

    Args:
        Y: The values.
        errors: Their standard deviations.
        outputs: The indices of those that vary.
        fit: Fits some outputs together.
        has_noise: Whether the errors are more than rounding, so that no relation is exact.
    """
    n, own, totals, related = len(Y), Y[:, outputs], None, False
    if n > _SPARE and len(outputs) > 1 and not has_noise:
        origin, unit = frame(own)
        rounding = (errors[:, outputs] + EPS * own.abs()).amax(0) / unit
        Z, tolerance = (own - origin) / unit, _ROUNDINGS * rounding.clamp_max(1e-6)
        if len(outputs) <= SEPARATE and len(_basis(Z, tolerance)) < min(len(outputs), n - 2):
            found = list(map(fit, groups(Y, errors, outputs, shifted=False)))
            return _best_of(found, Y, outputs, Z, tolerance)
        if len(outputs) > SEPARATE:
            totals, basis = _totals(Y, errors, outputs), _basis(Z, tolerance, _GAP)
            # A skeleton of any size keeps every relation, but on a logarithm only the totals.
            signed = are_signed(own).all()
            most = (0 if signed else _USUAL) if totals is not None else n if signed else _USUAL
            exact = 0 < len(basis) <= min(len(outputs) - 1, n - _SPARE)
            related = exact or totals is not None
            if exact and len(basis) <= most:
                kept = groups(Y, errors, outputs[basis].sort().values, separate=0)
                return [Span(outputs, list(map(fit, kept)), partial(Related, Y=own))]
    if len(outputs) <= SEPARATE:
        return [Span(each, [fit(each)]) for each in groups(Y, errors, outputs)]
    if not related and n > _SPARE and (apart := _are_singular(own)).any():
        parts = outputs[~apart], outputs[apart]
        return [span for part in parts for span in spans(Y, errors, part, fit, has_noise)]
    found = []
    for each in [outputs] if related else groups(Y, errors, outputs):
        columns = skeleton(Y[:, each]) if len(each) > _USUAL and n > _SPARE else None
        if columns is None or len(columns) == len(each) and not related:
            found.append(Span(each, [fit(each)]))
        else:
            derive = partial(LowRank, Y=Y[:, each], totals=totals)
            found.append(Span(each, [fit(each[columns])], derive))
    return found


def skeleton(Y: Tensor) -> Tensor:
    """The columns that best span ``n x m`` values, and their logarithms if they have any.

    This is Gram-Schmidt with pivoting. It starts from the most outlying value, as at a pole.
    """
    signed = are_signed(Y)
    spaces = torch.stack([Y, Y.abs().log()][: 1 + bool(signed.all())])
    Z = torch.stack([(own - (found := frame(own))[0]) / found[1] for own in spaces])
    # If one output changes its sign, the fit must know that no logarithm will do.
    chosen = [(Z[0].abs().amax(0) * (~signed | signed.all())).argmax()]
    while True:
        direction = torch.nn.functional.normalize(Z[..., chosen[-1], None], dim=-2, eps=1e-9)
        Z = Z - direction @ (direction.mT @ Z)
        left = Z.square().mean(-2).sqrt()
        more = len(chosen) < min(_MOST, len(Y) // 2) and left.amin(0).max() > _UNEXPLAINED
        if not (left.max() > _ENOUGH and (len(chosen) < _USUAL or more)):
            return torch.stack(chosen).sort().values
        chosen.append(left.amax(0).argmax())


def _are_singular(Y: Tensor) -> Tensor:
    """``m`` flags for the columns with an outlying value, as at a pole, that others do not explain.

    Only a fit allows for what lies beyond it and sends nodes there, and a shared one suits it ill.
    """
    origin, unit = frame(Y)
    Z = (Y - origin) / unit
    outlying = Z.abs().amax(0) > _OUTLYING
    if outlying.all() or not outlying.any():
        return torch.zeros_like(outlying)
    Q = torch.linalg.qr(Z[:, ~outlying][:, skeleton(Y[:, ~outlying])]).Q
    unexplained = (Z - Q @ (Q.mT @ Z)).abs().amax(0) > _OUTLYING / 2
    return outlying & unexplained


def _basis(Z: Tensor, tolerance: Tensor, gap: float = 1.0, merit: Tensor | float = 1.0) -> Tensor:
    """Columns that span ``n x m`` standardised values within their ``m`` tolerances.

    Those with more ``merit`` come first. There are none if one is within a ``gap`` of the others.
    """
    chosen, tolerance = list[int](), tolerance.maximum(tolerance.median())
    while len(chosen) < min(Z.shape):
        left = Z.square().mean(0).sqrt()
        if not (needed := left > tolerance).any():
            break
        chosen.append(best := int((left * merit * needed).argmax()))
        if left[best] < gap * tolerance[best] or len(chosen) ** 2 * len(left) > _AFFORDABLE:
            return Z.new_zeros(0, dtype=torch.long)
        direction = torch.nn.functional.normalize(Z[:, best, None], dim=0)
        Z = Z - direction @ (direction.mT @ Z)
    return Z.new_tensor(chosen).long()


def _best_of(
    found: list[Any], Y: Tensor, outputs: Tensor, Z: Tensor, tolerance: Tensor
) -> list[Span]:
    """Of a few outputs that were all fitted, those that give the others with the least error."""
    firsts = torch.searchsorted(outputs, torch.stack([group.outputs[0] for group in found]))
    misses = [
        g.fitted.errors.residuals[0] * g.fitted.warp.slope(g.fitted.data.Y)[:, 0] for g in found
    ]
    unit = frame(Y[:, outputs[firsts]])[1]
    merit = 1 / ((torch.stack(misses, -1) / unit).norm(dim=0).nan_to_num(1) + TINY**0.25)
    kept = [found[i] for i in sorted(_basis(Z[:, firsts], tolerance[firsts], merit=merit).tolist())]
    if len(kept) == len(found):  # the relations are those among multiples, which share a fit
        return [Span(group.outputs, [group]) for group in found]
    return [Span(outputs, kept, partial(Related, Y=Y[:, outputs]))]


def _totals(Y: Tensor, errors: Tensor, outputs: Tensor) -> Tensor | None:
    """Labels for the ``outputs`` that add up to a constant: all, or like places of a few curves.

    With more outputs than nodes, the values satisfy many relations by chance. These are looked for.
    """
    m, places = Y.shape[-1], torch.arange(Y.shape[-1], device=Y.device)
    for count in [*(c for c in range(2, _COMPARTMENTS + 1) if not m % c), m]:
        for labels in (places % (m // count), places // count):
            parts = torch.stack([Y - Y[0], errors + EPS * Y.abs()])
            sums, rounding = torch.zeros_like(parts).index_add(-1, labels, parts)
            if (sums.abs() <= _ROUNDINGS * rounding.amax(0)).all():
                return labels[outputs]
    return None
