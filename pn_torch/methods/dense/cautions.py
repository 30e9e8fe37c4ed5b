"""What a user should know about a result, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor

from pn_torch.inference.posterior import Fitted
from pn_torch.methods.dense.divergence import diverging_end, unresolved_peak
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.integral import Quadrature
from pn_torch.methods.dense.scouts import are_outer
from pn_torch.tensors import sum_of

# The share of the values' variance above which their residuals mean that nothing is resolved.
_UNEXPLAINED = 0.7

# The rough process's ratio kappa above which the nodes leave much of the measure empty.
_EXTRAPOLATING = 5.0

# A caution about the width is given only if the standard deviation is this share of the values'.
_WIDE = 0.01

# A peak is no surprise if the other values predict it to this share.
_FORESEEN = 2e-3

# The function is known between the nodes if three values in four are predicted to this share.
_KNOWN = 0.05

# The most outputs that a message lists.
_LISTED = 8

_EQUAL = (
    "All values are equal, so the integrand's scale is unknown. If it is not constant, add nodes "
    "where it differs, or integrate over that region."
)


class Caution(NamedTuple):
    """A message, whether the interval must be infinite, and whether the integral may be."""

    message: str
    unknown: bool = False
    divergent: bool = False


class Verdict(NamedTuple):
    """What is amiss with a fit of ``m`` outputs.

    Attributes:
        flags: The result's messages.
        unknown: ``m`` flags for the outputs of which the values tell too little.
        moments: For each output, the most of its first two moments that the fit lets be finite.
    """

    flags: tuple[str, ...]
    unknown: Tensor
    moments: list[int]


def cautions(fit: TableFit, quadratures: Sequence[Quadrature]) -> Verdict:
    """The verdict on a fit and its groups' integrals."""
    m = fit.Y.shape[-1]
    moments = [2] * m
    found: dict[Caution, list[int]] = defaultdict(list)
    for caution in _of_table(fit):
        found[caution] = list(range(m))
    for output in fit.constant.tolist() if fit.groups and not fit.exhausted else ():
        found[Caution(_EQUAL, True)].append(output)
    for (outputs, *_), quadrature in zip(fit.groups, quadratures):
        for column, output in enumerate(outputs.tolist() if not fit.exhausted else ()):
            if column in quadrature.poles:
                moments[output] = max(quadrature.poles[column].moments, 1)
            for caution in _of_output(fit, quadrature, column):
                found[caution].append(output)
                moments[output] *= not caution.divergent
    unknown, flags = fit.Y.new_zeros(m, dtype=torch.bool), []
    for caution, outputs_ in found.items():
        unknown[outputs_] |= caution.unknown
        listed = ", ".join(map(str, outputs_[:_LISTED])) + ", ..." * (len(outputs_) > _LISTED)
        flags.append(f"Output {listed}: " * (len(outputs_) < m) + caution.message)
    return Verdict(tuple(flags), unknown, moments)


def _of_table(fit: TableFit) -> Iterator[Caution]:
    if fit.exhausted:
        return
    if fit.thinned:
        yield Caution(
            f"This is approximate: the fit, and so any prediction, rests on {len(fit.X):,} of the "
            f"{len(fit.table.X):,} rows. The interval allows for that."
        )
    if fit.dof < 1:
        yield Caution("There are too few values to learn the integrand's scale. Add more.", True)
    elif not fit.groups:
        yield Caution(_EQUAL, True)
    yield from (Caution(message, True) for message in fit.coverage.messages())


def _of_output(fit: TableFit, quadrature: Quadrature, column: int) -> Iterator[Caution]:
    fitted, measure = quadrature.fitted, fit.probability
    y, rows = fitted.data.Y[:, column], fit.kept.nonzero()[:, 0]
    misses = (fitted.errors.residuals[column] * fitted.warp.slope(fitted.data.Y)[:, column]).abs()
    is_known = measure.dim > 1 and (misses < _KNOWN * y.abs()).double().mean() > 0.75
    known = (lambda X: fitted.mean(X)[:, column]) if is_known else None
    if (end := diverging_end(measure, fit.X, y, known)) is not None:
        yield Caution(
            f"The integral looks divergent: towards {end}, the values grow faster than the mass "
            "falls. If it does exist, more nodes further out will show that.",
            unknown=True,
            divergent=True,
        )
        return
    row = None if fit.noisy else unresolved_peak(measure, fit.X, y)
    # Far out in a tail, a large value is growth.
    if row is not None and (are_outer(measure, fit.X)[row] or _is_foreseen(fitted, column, row)):
        row = None
    if (pole := quadrature.poles.get(column)) and not pole.moments:
        row = pole.row
    if row is not None:
        yield Caution(
            f"The values rise to a peak near {fit.X[row].tolist()} (row {int(rows[row])}) that the "
            "nodes do not resolve, so the integral may be of any size, or diverge. Raise the "
            "budget, or split the domain there. If that value is a mistake, remove it.",
            unknown=True,
            divergent=True,
        )
        return
    if fit.coverage.gaps or fit.thinned or sum_of(quadrature.parts.values())[column] < _WIDE**2:
        return
    errors = fitted.errors
    latent = fitted.best.hypothesis.values[column]
    size, row_ = errors.standardized[column].abs().max(0)
    if not fit.noisy and errors.residuals[column].square().mean() > _UNEXPLAINED * latent.var():
        yield Caution(
            "The values hardly predict each other, so the estimate is little better than their "
            "average. If they are noisy, pass learn_noise=True. Otherwise add nodes."
        )
    elif size > -ndtri(0.001 / len(y)) and quadrature.share_of(int(row_))[column] > 0.5:
        yield Caution(
            f"The value in row {int(rows[row_])} is far from what the others predict, and makes "
            "the interval wide. If it is a mistake, remove it. Otherwise add nodes near it."
        )
    if quadrature.kappa > _EXTRAPOLATING:
        yield Caution(
            "Much of the integral lies where there are no nodes, so this extrapolates. Add nodes "
            "there, as pn.integrate(f, measure, resume=result) does."
        )


def _is_foreseen(fitted: Fitted, column: int, row: int) -> bool:
    """Whether the other values predict this one almost exactly, as far out in a heavy tail."""
    Y = fitted.data.Y
    residual = fitted.errors.residuals[column, row] * fitted.warp.slope(Y)[row, column]
    return bool(residual.abs() < _FORESEEN * (Y[row, column] - Y[:, column].median()).abs())
