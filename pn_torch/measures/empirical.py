"""Measures on finitely many points."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from pn_torch.measures.base import BATCHES, Measure
from pn_torch.measures.labels import as_names
from pn_torch.measures.reading import read_table, read_values
from pn_torch.measures.tables import column_labels, row_labels, series_name
from pn_torch.tensors import ArrayLike, as_points, as_tensor, check_finite


class Empirical(Measure):
    """The probability measure sum_i w_i delta(x_i).

    Args:
        points: ``N x d`` points. The columns of a table name the inputs.
        weights: ``N`` non-negative weights, which are normalised. Equal by default.
        sampling_error: Whether the points are draws that stand for a distribution, in the order
            drawn. A result's variance then includes the draws' own error, estimated from the
            means of 8 consecutive batches. For a Markov chain, use :class:`Draws`.
    """

    # Whether whole numbers are counts, which a function with keywords gets as integers.
    may_count = True

    def __init__(
        self, points: ArrayLike, weights: ArrayLike = None, sampling_error: bool = False
    ) -> None:
        self.names = as_names(column_labels(points) or [series_name(points)])
        weights = read_values(weights, row_labels(points), "weights", "points")
        self.points = as_points(read_table(points, "points", self.names), "points")
        count, self.dim = self.points.shape[-2:]
        if self.points.ndim > 2 or not count:
            raise ValueError(f"points must be N x d and not empty: {tuple(self.points.shape)}.")
        self.weights = as_weights(weights, count).to(self.points.device)
        self.sampling_error = sampling_error
        if sampling_error and not all(w.sum() > 0 for w in self.weights.tensor_split(BATCHES)):
            raise ValueError(f"sampling_error needs weight in each of {BATCHES} batches of draws.")

    def __repr__(self) -> str:
        kind = "draws" if self.sampling_error else "points"
        return f"Empirical({len(self.points)} {kind} in {self.dim}-D)"

    @property
    def bounds(self) -> Tensor:
        return torch.stack([self.points.amin(0), self.points.amax(0)])

    @property
    def device(self) -> torch.device:
        return self.points.device

    @property
    def rule_weights(self) -> Tensor:
        """The weights of an integral's sum. Control variates make them differ from ``weights``."""
        return self.weights

    @property
    def unit_dim(self) -> int:
        return 1

    def from_unit(self, U: Tensor) -> Tensor:
        # Sorting lets stratified U give stratified draws.
        order = self.points[:, 0].argsort(stable=True)
        return self.points[order[choose(self.weights[order], U[..., 0])]]

    def moved(self, points: Tensor) -> Empirical:
        """The same weights on other points: the law of a function of a draw."""
        new = copy.copy(self)
        new.points, new.dim = points, points.shape[-1]
        return new

    def reweighted(self, rows: slice | Tensor, weights: Tensor) -> Empirical:
        """Some of the points, with ``weights`` that are neither checked nor normalised."""
        new = self.moved(self.points[rows])
        new.weights = weights
        return new

    def marginal(self, dims: Sequence[int]) -> Measure:
        return self.moved(self.points[:, list(dims)]).named(self.names_of(dims))

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        return self.moved(shift + scale * self.points)

    def moments(self, powers: Tensor) -> Tensor:
        return torch.stack([self.rule_weights @ (self.points**row).prod(-1) for row in powers])

    def batch(self, index: int) -> Measure:
        if not self.sampling_error:
            return self
        points, weights = (t.tensor_split(BATCHES)[index] for t in (self.points, self.weights))
        return Empirical(points, weights).named(self.names)

    def batch_factors(self) -> Tensor:
        """``(1 + BATCHES) x N`` factors on the weights: for the whole sum, and for each batch's."""
        parts = self.weights.detach().tensor_split(BATCHES)
        factors = torch.block_diag(*(torch.ones_like(part) / part.sum() for part in parts))
        return torch.cat([torch.ones_like(factors[:1]), factors])


def discretize(measure: Measure, size: int = 4096) -> Empirical:
    """A fixed stand-in for the normalised ``measure``: 8 independently scrambled Sobol sets.

    The spread between the sets estimates the error of the stand-in.
    """
    # The seeds differ from any that a user would choose for the nodes.
    sets = [measure.sample(size // BATCHES, 2**41 + i, "sobol") for i in range(BATCHES)]
    return Empirical(torch.cat(sets), sampling_error=True).named(measure.names)


def as_weights(weights: ArrayLike, count: int) -> Tensor:
    """``count`` non-negative weights that sum to 1; equal ones for ``None``."""
    weights = as_tensor(torch.ones(count) if weights is None else weights, "weights")
    if weights.shape != (count,):
        raise ValueError(f"weights must have length {count}, but has shape {tuple(weights.shape)}.")
    if (check_finite(weights, "weights") < 0).any() or weights.sum() <= 0:
        raise ValueError("weights must be non-negative, and not all zero.")
    return weights / weights.sum()


def resampled(weights: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """At most ``size`` rows and new weights for them, by systematic resampling."""
    positions = (torch.arange(size).to(weights) + 0.5) / size
    rows, counts = choose(weights.abs(), positions).unique(return_counts=True)
    return rows, weights[rows].sign() * weights.abs().sum() * counts / size


def choose(weights: Tensor, u: Tensor) -> Tensor:
    """The quantile function of a categorical distribution."""
    cumulative = weights.detach().cumsum(0)
    return torch.searchsorted(cumulative / cumulative[-1], u.contiguous())
