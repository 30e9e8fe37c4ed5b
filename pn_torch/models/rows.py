"""The joint distribution at batches of points, whose first rows may be the same in each batch.

A noisy acquisition function puts its baseline in front of every candidate, in every call. Those
rows are computed once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.gp.process import Marginal
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.tensors import EPS, TINY, join

# Means and variances are computed for this many points at a time.
_CHUNK = 4096

# The rounding of a covariance matrix's eigenvalues, as a share of the prior variance.
_ROUNDING = 128 * EPS


def shared_rows(X: Tensor) -> int:
    """How many first rows of ``batch x q x d`` points are constants that the whole batch shares.

    With a graph, a row is a constant if ``torch.cat`` has just taken it from a tensor without one.
    """
    if X.ndim < 3 or not X.numel() or not 1 < X.shape[-2] <= _CHUNK:
        return 0
    plain, count = X.detach(), X.shape[-2] - 1
    if X.requires_grad and torch.is_grad_enabled():
        node = X.grad_fn
        if node is None or node.name() != "CatBackward0" or node.next_functions[0][0] is not None:
            return 0
        first = node(plain)[0]  # type: ignore[operator]
        if first is None or first.ndim != X.ndim or first.shape[-2] > count:
            return 0
        count = first.shape[-2]
    elif X.shape[:-2].numel() == 1:
        return 0
    rows = plain.flatten(end_dim=-3)[:, :count]
    return int((rows == rows[0]).all(-1).all(0).cumprod(0).sum())


class Block:
    """A marginal, whose covariances are positive definite in spite of rounding.

    With a variance v that has the rounding r, each side of a covariance is multiplied by
    sqrt(v / (v + r)). That is a jitter which changes no variance. Unlike one that is added when a
    factorisation fails, it does not jump as the points move.
    """

    def __init__(self, marginal: Marginal) -> None:
        self.marginal = marginal

    @cached_property
    @torch.no_grad()
    def factors(self) -> Tensor:
        """``[batch] x t x 1``."""
        lost = self.marginal.prior_variance / self.marginal.variance.clamp_min(TINY)
        return (1 + _ROUNDING * (1 + lost.nan_to_num(0))).rsqrt().unsqueeze(-1)

    @cached_property
    def covariance(self) -> Tensor:
        """``[batch] x t x t``."""
        variance = self.marginal.variance
        if variance.shape[-1] == 1:
            return variance.unsqueeze(-1)
        shrunk = (self.factors * self.factors.mT).diagonal_scatter(self.factors[..., 0] ** 0, 0, -2, -1)
        return self.marginal.covariance * shrunk

    def cross(self, other: Block) -> Tensor:
        """``[batch] x t x t'``."""
        matrix, error = self.marginal.cross(other.marginal), self.marginal.sampling_error
        if error.shape[-1]:
            matrix = matrix + error @ other.marginal.sampling_error.mT
        return matrix * (self.factors * other.factors.mT)


class Rows:
    """The values at the points of a ``shared`` block, and then at ``[batch] x q x d`` points ``X``.

    Args:
        marginal_at: Maps points to their marginal, with its outputs fastest.
        X: The points.
        shared: The block, if there is one.
    """

    def __init__(
        self, marginal_at: Callable[[Tensor], Marginal], X: Tensor, shared: Block | None = None
    ) -> None:
        self.marginal_at, self.X, self.shared = marginal_at, X, shared

    @cached_property
    def own(self) -> Block:
        """That of ``X``."""
        return Block(self.marginal_at(self.X))

    @property
    def num_outputs(self) -> int:
        """The components for each point."""
        if (q := self.X.shape[-2]) > _CHUNK:
            return self.marginal_at(self.X[..., :1, :]).mean.shape[-1]
        return self.own.marginal.mean.shape[-1] // q if q else self.own.marginal.process.num_outputs

    def read(self, name: str) -> Tensor:
        """A ``[batch] x t`` attribute of the marginal of all rows, in bounded memory."""
        few = self.X.shape[-2] <= _CHUNK
        parts = [self.own.marginal] if few else map(self.marginal_at, self.X.split(_CHUNK, -2))
        first = [getattr(self.shared.marginal, name)] if self.shared else []
        return join([*first, *(getattr(part, name) for part in parts)], -1, 1)

    @cached_property
    def _cross(self) -> Tensor:
        assert self.shared is not None
        return self.own.cross(self.shared)

    def last(self) -> Tensor:
        """The rows of the covariance that belong to ``X``."""
        return join([self._cross, self.own.covariance], -1)

    def covariance(self) -> Tensor:
        """``[batch] x t x t``."""
        if self.shared is None:
            check_size(self.X.shape[-2])
            return self.own.covariance
        return join([join([self.shared.covariance, self._cross.mT], -1), self.last()], -2)
