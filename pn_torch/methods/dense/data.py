"""A table as the default inference fits it: distinct nodes, and outputs in groups."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.repeats import first_close, first_rows
from pn_torch.inference.data import Data
from pn_torch.inference.table import Table
from pn_torch.tensors import EPS, TINY, root_sum_of_squares

# Up to this many outputs have hyperparameters of their own.
_SEPARATE = 8

# Nodes this close, in lengthscales, say no more than one of them does, if their values agree
# to this share of the values' range.
_CLOSE, _AGREEMENT = 1e-7, 1e-5

# The values' slope, in standard deviations per lengthscale, at which a node's rounding counts.
_SLOPE = 4.0

# An error below this share of the values' standard deviation is lost in the solver's jitter.
_NEGLIGIBLE = 1e-9


def distinct_rows(table: Table, lengthscale: Tensor) -> Tensor:
    """A mask without the exact values that repeat another at practically the same node.

    Such a twin would pass for a perfect prediction, and hide its sibling's residual.
    """
    X, Y, Yvar, precision, _ = table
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


def spread_of(Y: Tensor) -> Tensor:
    """The ``m`` root mean squares of ``n x m`` values around their medians."""
    if not len(Y):
        return Y.new_zeros(Y.shape[-1])
    return root_sum_of_squares(Y - Y.median(0).values, 0) / len(Y) ** 0.5


def known_errors(table: Table, lengthscale: Tensor) -> Tensor:
    """``n x m`` standard deviations from the given noise, and the rounding of values and nodes."""
    X, Y, Yvar, precision, node_precision = table
    moved = (_SLOPE * node_precision * X / lengthscale).norm(dim=-1, keepdim=True)
    moved = moved * (moved > _NEGLIGIBLE) * spread_of(Y)
    rounding = torch.hypot(precision * Y, moved) / 3**0.5
    return rounding if Yvar is None else torch.hypot(rounding, Yvar.sqrt())


def varying(Y: Tensor, Yvar: Tensor | None) -> Tensor:
    """``m`` flags for the outputs whose values differ by more than rounding, or have noise."""
    varies = spread_of(Y) > 4 * EPS * Y.abs().mean(0)
    return varies if Yvar is None else varies | Yvar.any(0)


def groups(Y: Tensor, errors: Tensor, outputs: Tensor, separate: bool) -> Iterator[Tensor]:
    """The ``outputs`` that are fitted together.

    A few are fitted one by one. Many share a fit if their noise is of a similar size, and if they
    either all or none keep one sign over several decades.
    """
    if separate or len(outputs) <= _SEPARATE:
        yield from (column for column in outputs.split(1) if len(column))
        return
    Y, errors = Y[:, outputs], errors[:, outputs]
    levels = (errors.mean(0) / spread_of(Y).clamp_min(TINY)).clamp(_NEGLIGIBLE, 1e9).log2().floor()
    decades = ((Y > 0).all(0) | (Y < 0).all(0)) & (Y.abs().amax(0) > 100 * Y.abs().amin(0))
    labels = 2 * levels + decades
    yield from (outputs[labels == label] for label in labels.unique())


def subset(data: Data, size: int, at_random: bool = False) -> Data:
    """At most ``size`` rows: the extreme values, random rows, and some nearest neighbours.

    The neighbours show the fit what happens at the spacing of the whole set.
    """
    X, Y = data.X, data.Y
    if len(X) <= size:
        return data
    priority = Y.new_tensor(np.random.default_rng(0).random(len(X)))
    if not at_random:
        scores = (Y - Y.median(0).values).abs() / spread_of(Y).clamp_min(TINY)
        priority[scores.amax(-1).topk(4).indices] = 2
        Z = X / X.std(0).clamp_min(TINY**0.5)
        distances = torch.cdist(Z[priority.topk(size // 4).indices] - Z[0], Z - Z[0])
        priority[distances.topk(2, largest=False).indices.flatten()] += 1
    rows = priority.topk(size).indices
    return Data(Evaluation(X[rows]), Y[rows], None if data.error is None else data.error[rows])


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
