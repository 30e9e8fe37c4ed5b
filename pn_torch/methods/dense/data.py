"""A table as the default inference fits it: distinct nodes, and outputs in groups."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pn_torch.gp.repeats import first_close, first_equal, first_rows, is_new
from pn_torch.inference.data import spread_of
from pn_torch.inference.table import Table
from pn_torch.measures import Empirical, Measure
from pn_torch.measures.scores import factors_of
from pn_torch.tensors import EPS, TINY, root_sum_of_squares

#: Up to this many outputs have hyperparameters of their own.
SEPARATE = 8

# Nodes this close, in lengthscales, say no more than one of them does, if their values agree
# to this share of the values' range.
_CLOSE, _AGREEMENT = 1e-7, 1e-5

# The values' slope, in standard deviations per lengthscale, at which a node's rounding counts.
_SLOPE = 4.0

# An error below this share of the values' standard deviation is lost in the solver's jitter.
_NEGLIGIBLE = 1e-9

# Errors below 2 to this power are taken for rounding.
_ROUNDED = -14.0

# Zeros are underflow beside a value below this share of the largest. Their logarithms are taken to
# be within about so many nats of its.
_UNDERFLOW, _LOST_NATS = 1e-30, 1e4

# Zeros may be rounding if the least four other values are multiples of one step, below this share
# of the largest. The least is at most so many steps, and the zeros lie within so many nats of it.
_FINE, _STEPS, _ROUNDED_NATS = 1e-5, 64, 4.0

# The least share of many outputs that gets a fit of its own for the sake of a logarithm.
_FEW = 0.1


def distinct_rows(table: Table, lengthscale: Tensor) -> Tensor:
    """A mask without the exact values that repeat another at practically the same node.

    Such a twin would pass for a perfect prediction, and hide its sibling's residual.
    """
    X, Y, Yvar, precision, *_ = table
    exact = (torch.zeros_like(Y) if Yvar is None else Yvar).sum(-1) == 0
    if not len(X):
        return exact
    first_rows(X, Y, exact, precision)
    first = first_close(X, _CLOSE * lengthscale)
    # Beside a pole the range says nothing of the other values, so it is taken without the extremes.
    lower, upper = Y.sort(0).values[[len(Y) // 4, -1 - len(Y) // 4]]
    tolerance = 2 * _AGREEMENT * (upper - lower) + 4 * precision * Y.abs()
    agree = ((Y - Y[first]).abs() <= tolerance).all(-1) | (X == X[first]).all(-1)
    return (first == torch.arange(len(X), device=X.device)) | ~(agree & exact & exact[first])


def known_errors(table: Table, lengthscale: Tensor) -> Tensor:
    """``n x m`` standard deviations from the given noise, and the rounding of values and nodes."""
    X, Y, Yvar, precision, node_precision, *_ = table
    moved = (_SLOPE * node_precision * X / lengthscale).norm(dim=-1, keepdim=True)
    moved = moved * (moved > _NEGLIGIBLE) * spread_of(Y)
    rounding = torch.hypot(precision * Y, moved) / 3**0.5
    return rounding if Yvar is None else torch.hypot(rounding, Yvar.sqrt())


def without_underflow(Y: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """The values and their errors, where a 0 beside a steep fall is a tiny value of unknown size.

    Such an output keeps its logarithm, as a narrow Gaussian needs.
    """
    sizes = Y.abs()
    zero = sizes < TINY**0.5 * sizes.amax(0)
    least = sizes.masked_fill(zero, torch.inf).amin(0)
    signs = (Y.sign() * ~zero).sum(0)
    lost = zero & (signs.abs() == (~zero).sum(0)) & (least < _UNDERFLOW * sizes.amax(0))
    return Y.where(~lost, signs.sign() * least), errors.where(~lost, _LOST_NATS * least)


def without_rounded_zeros(Y: Tensor, errors: Tensor) -> tuple[Tensor, Tensor] | None:
    """The same for ``n x k`` values that have lost their last digits, as a float32 loss does."""
    if not (zero := Y == 0).any():
        return None
    least = Y.abs().masked_fill(zero, torch.inf).amin(0) * Y.sum(0).sign()
    for sizes in (y.abs().unique()[1:] for y in Y.mT[zero.any(0)]):
        steps = sizes[0] / torch.arange(1, _STEPS + 1).to(Y)
        counts = sizes[:4] / steps[steps < _FINE * sizes[-1], None]
        if len(sizes) < 4 or not ((counts - counts.round()).abs() < 0.02).all(-1).any():
            return None
    tiny = Y.where(~zero, least), errors.where(~zero, _ROUNDED_NATS * least.abs())
    return tiny if are_signed(tiny[0]).all() else None


def varying(Y: Tensor, Yvar: Tensor | None) -> Tensor:
    """``m`` flags for the outputs whose values differ by more than rounding, or have noise."""
    varies = spread_of(Y) > 4 * EPS * Y.abs().mean(0)
    return varies if Yvar is None else varies | Yvar.any(0)


def groups(
    Y: Tensor, errors: Tensor, outputs: Tensor, separate: float = SEPARATE, shifted: bool = True
) -> Iterator[Tensor]:
    """The ``outputs`` that are fitted together.

    Up to ``separate`` are fitted one by one, unless they are multiples of each other, or of each
    other plus a constant if ``shifted``. More share a fit if their noise is of a similar size.
    Those that keep one sign over several decades go by themselves if others have no logarithm.
    """
    Y, errors = Y[:, outputs], errors[:, outputs]
    levels = (errors.mean(0) / spread_of(Y).clamp_min(TINY)).clamp(_NEGLIGIBLE, 1e9).log2()
    if math.isinf(separate) or len(outputs) < 2:
        labels = outputs
    elif len(outputs) <= separate:
        same = are_copies(Y - shifted * Y.mean(0)) & ((levels - levels.unsqueeze(-1)).abs() < 1)
        labels = (same & (len(Y) > 3) | torch.eye(len(outputs)).to(same)).int().argmax(-1)
    else:
        signed, ratios = are_signed(Y), Y.abs().amax(0) / Y.abs().amin(0)
        decades = signed & (ratios > 100)
        # An output that crosses 0 elsewhere may have missed it at every node.
        apart = decades.double().mean() > _FEW and not (signed & (ratios > 2)).all()
        # Errors as small as rounding decide no fit, so they share wider bins.
        levels = levels.where(levels > _ROUNDED, _ROUNDED - (_ROUNDED - levels) / 8)
        labels = 2 * (levels - levels.max()).ceil() + (decades & apart)
    yield from (outputs[labels == label] for label in labels.unique())


def are_signed(Y: Tensor) -> Tensor:
    """``m`` flags for the columns that keep one sign."""
    return (Y > 0).all(0) | (Y < 0).all(0)


def are_copies(Y: Tensor) -> Tensor:
    """``m x m`` flags for the pairs of ``n x m`` columns that are multiples of each other."""
    directions = Y / root_sum_of_squares(Y, 0).clamp_min(TINY)
    return (directions.mT @ directions).abs() > 1 - 32 * EPS


def are_shifted(Y: Tensor) -> bool:
    """Whether a few columns are one function in other units, which differ in their zero."""
    few = 1 < Y.shape[-1] <= SEPARATE
    return few and bool(are_copies(Y - Y.mean(0)).all() and not are_copies(Y).all())


def spread_rows(X: Tensor, size: int) -> Tensor:
    """A mask of ``size`` rows: half at random, and then each the farthest from those so far."""
    Z = ((X - X[0]) / X.std(0).clamp_min(TINY**0.5)).mT.contiguous()
    order = torch.as_tensor(np.random.default_rng(0).permutation(len(X)), device=X.device)
    gaps, norms = torch.full_like(Z[0], torch.inf), Z.square().sum(0)
    for step in range(size):
        row = order[step : step + 1] if 2 * step < size else gaps.argmax(0, keepdim=True)
        squares = torch.addmv(norms + norms[row], Z.mT, Z[:, row][:, 0], alpha=-2).clamp_min_(0)
        gaps = gaps.minimum(squares).index_fill_(0, row, -1)
    return gaps < 0


def by_gradients(gradients: Tensor | None, outputs: Tensor) -> list[Tensor]:
    """The ``outputs``, apart if they have derivatives in different inputs, which a fit shares."""
    if gradients is None or not len(outputs):
        return [outputs]
    labels = first_equal(gradients.isfinite().any(0)[outputs].double())
    return [outputs[labels == label] for label in labels.unique()]


def support_of(measure: Measure) -> float:
    """The number of points that a measure has, which may be infinite."""
    return math.prod(
        int(factor.weights.count_nonzero()) if isinstance(factor, Empirical) else math.inf
        for factor in factors_of(measure)
    )


def exhausts(X: Tensor, measure: Measure) -> bool:
    """Whether the nodes hold all of the measure's mass, up to rounding."""
    factors = factors_of(measure)
    if not len(X) or not all(isinstance(factor, Empirical) for factor in factors):
        return False
    X, mass = X[is_new(X, X[:0])], X.new_ones(1)
    for factor, columns in zip(factors, X.split([factor.dim for factor in factors], -1)):
        assert isinstance(factor, Empirical)
        first = first_equal(torch.cat([factor.points, columns]))
        weights = X.new_zeros(len(first)).index_add(0, first[: len(factor.points)], factor.weights)
        mass = mass * weights[first[len(factor.points) :]]
    return bool(mass.sum() > 1 - 1e-12)
