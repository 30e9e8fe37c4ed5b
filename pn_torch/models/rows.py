"""The joint distribution at batches of points, whose first rows may be the same in each batch.

A noisy acquisition function puts its baseline in front of every candidate, in every call. Those
rows are computed once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.gp.process import Marginal, Process
from pn_torch.models.rounding import Trail
from pn_torch.tensors import EPS, TINY, join

# Means and variances are computed for this many points at a time.
_CHUNK = 4096

# The rounding of a covariance matrix's eigenvalues, as a share of the prior variance.
_ROUNDING = 128 * EPS

# The variance at an exact node is the solver's jitter, which is below this share of it.
_AT_NODE = 1e-11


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

    Attributes:
        is_known: Whether these are exact observations, which have nothing to covary.
    """

    is_known = False

    def __init__(self, marginal: Marginal) -> None:
        self.marginal = marginal

    mean = cached_property(lambda self: self.marginal.mean)
    variance = cached_property(lambda self: self.marginal.variance)
    noise = cached_property(lambda self: self.marginal.noise)

    @cached_property
    def factors(self) -> Tensor:
        """``[batch] x t x 1``."""
        lost = self.marginal.prior_variance.detach() / self.variance.detach().clamp_min(TINY)
        return (1 + _ROUNDING * (1 + lost.nan_to_num(0))).rsqrt().unsqueeze(-1)

    def replace(self, mean: Tensor, variance: Tensor) -> None:
        """Take these moments. The correlations stay, or close points would not be definite."""
        if variance is not self.variance:
            ratios = (variance.detach() / self.variance.detach()).nan_to_num(1)
            self.factors = self.factors * ratios.sqrt().unsqueeze(-1)
        self.mean, self.variance = mean, variance

    @cached_property
    def covariance(self) -> Tensor:
        """``[batch] x t x t``."""
        if self.variance.shape[-1] == 1:
            return self.variance.unsqueeze(-1)
        shrunk = self.marginal.covariance * (self.factors * self.factors.mT)
        return shrunk.diagonal_scatter(self.variance.expand(shrunk.shape[:-1]), 0, -2, -1)

    def cross(self, other: Block) -> Tensor:
        """``[batch] x t x t'``."""
        if other.is_known:
            return self.mean.new_zeros(*self.mean.shape, other.mean.shape[-1])
        matrix, error = self.marginal.cross(other.marginal), self.marginal.sampling_error
        if error.shape[-1]:
            matrix = matrix + error @ other.marginal.sampling_error.mT
        return matrix * (self.factors * other.factors.mT)


class Rows:
    """The values at the points of a ``shared`` block, and then at ``[batch] x q x d`` points ``X``.

    Args:
        marginal_at: Maps points to their marginal, with its outputs fastest.
        X: The points.
    """

    shared: Block | None = None

    def __init__(self, marginal_at: Callable[[Tensor], Marginal], X: Tensor) -> None:
        self.marginal_at, self.X = marginal_at, X

    @cached_property
    def own(self) -> Block:
        """That of ``X``."""
        return Block(self.marginal_at(self.X))

    @property
    def num_outputs(self) -> int:
        """The components for each point."""
        if (q := self.X.shape[-2]) > _CHUNK:
            return self.marginal_at(self.X[..., :1, :]).mean.shape[-1]
        return self.own.mean.shape[-1] // q if q else self.own.marginal.process.num_outputs

    def read(self, name: str) -> Tensor:
        """The ``[batch] x t`` ``mean``, ``variance`` or ``noise`` of all rows, in chunks."""
        few = self.X.shape[-2] <= _CHUNK
        parts = [self.own] if few else map(self.marginal_at, self.X.split(_CHUNK, -2))
        first = [getattr(self.shared, name)] if self.shared else []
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
            return self.own.covariance
        return join([join([self.shared.covariance, self._cross.mT], -1), self.last()], -2)


class Memory:
    """What a model keeps between an optimiser's calls, for one process and choice of outputs."""

    def __init__(self, process: Process, outputs: list[int] | None, batched: bool) -> None:
        self.process, self.outputs, self.batched = process, outputs and list(outputs), batched
        self._is_new = True
        self._shared: tuple[tuple[bool, bool], Tensor, Block] | None = None
        self._trail: Trail | None = None

    def share(self, rows: Rows, X: Tensor, nodes: Tensor | None) -> None:
        """Put the values at ``r x d`` points before the ``rows``. They may be ``nodes``."""
        mode, last = (torch.is_grad_enabled(), torch.is_inference_mode_enabled()), self._shared
        if not (last and last[0] == mode and last[1].equal(X)):
            block = Block(rows.marginal_at(X))
            if nodes is not None and nodes.ndim == 2 and nodes.shape[-1] == X.shape[-1]:
                exact = block.variance <= _AT_NODE * block.marginal.prior_variance
                block.is_known = bool(
                    exact.all() and (X[..., None, :] == nodes).all(-1).any(-1).all()
                )
            last = mode, X, block
            # A graph can be used for one backward pass only.
            self._shared = None if block.mean.requires_grad else last
        rows.shared = last[2]

    def follow(self, rows: Rows, region: Callable[[], Tensor]) -> None:
        """Even out the rounding of the ``rows``, if they may be an optimiser's next candidates.

        Any call without a gradient ends the trail, so each ``optimize_acqf`` starts afresh.
        """
        # A process with a graph is made anew for each call, so a first call says nothing yet.
        X, new, self._is_new = rows.X, self._is_new, False
        if not (X.requires_grad and torch.is_grad_enabled() and 0 < X.shape[:-1].numel() <= _CHUNK):
            if self._trail:
                self._trail.known = []
        elif not (new or self.batched) and X.ndim > 2 and X.shape[-1] == self.process.dim:
            self._trail = self._trail or Trail(rows.marginal_at, X, region())
            rows.own.replace(*self._trail(X, rows.own.marginal))
