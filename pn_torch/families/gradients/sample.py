"""Values and gradients as the family sees them, and which derivatives it can afford."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.tensors import TINY

#: Half of the usual range of a coordinate, whose unit is then about a standard deviation.
SPAN = 1.75

# The mean of fewer derivatives is no slope for the whole function.
_FEWEST = 4

# With so many gradients for each direction, their covariance hardly depends on any one of them.
_AMPLE = 4

# An isotropic curvature is taken out if it explains this share of the gradients' variance.
_ROUND = 0.3

# No variance of the gradients is taken to be below this share of their sum.
_FLOOR = 1e-12

# Below this share, the gradients do not vary in a direction.
_FLAT = 1e-10


class Derivatives(NamedTuple):
    """``N = g r`` directional derivatives: ``r`` at each of ``g`` nodes.

    Attributes:
        rows: The nodes' rows in the sample.
        nodes: ``g x d``.
        directions: ``g x r x d``. Zeros stand for a derivative that is not known.
    """

    rows: Tensor
    nodes: Tensor
    directions: Tensor

    @property
    def real(self) -> Tensor:
        """``N`` flags for those that are known."""
        return self.directions.any(-1).flatten()

    def of(self, gradients: Tensor) -> Tensor:
        """Their ``N x k`` values, from a sample's ``k x n x d`` gradients."""
        return (self.directions @ gradients[:, self.rows].permute(1, 2, 0)).flatten(0, 1)


class Spread(NamedTuple):
    """The covariance of the gradients, scaled to a trace of 1.

    Attributes:
        shares: Its ``d`` diagonal entries, with their mean for an input that has none.
        values: Its eigenvalues, the largest first.
        vectors: ``d x len(values)`` eigenvectors, which are 0 at such an input.
        unseen: ``d`` flags for those inputs.
    """

    shares: Tensor
    values: Tensor
    vectors: Tensor
    unseen: Tensor


@dataclass(frozen=True, eq=False)
class Sample:
    """``k`` functions at ``n`` nodes, less the planes that have their mean gradients.

    Attributes:
        Z: The ``n x d`` nodes.
        values: ``k x n``.
        gradients: ``k x n x d``, with 0 where they are not known.
        known: ``n x d`` flags.
        plane: The ``k x d`` slopes that were taken out.
        open: ``d`` flags for the inputs that have too few derivatives for one.
        rank: The number of directions in which the gradients may vary. Zeros in the others would
            pass for proof of a tiny scale, so they are not observed.
        curvature: The ``k`` multiples of :meth:`unit_quadratic` that were taken out too.
    """

    Z: Tensor
    values: Tensor
    gradients: Tensor
    known: Tensor
    plane: Tensor
    open: Tensor
    rank: int
    curvature: Tensor

    @classmethod
    def of(cls, Z: Tensor, values: Tensor, gradients: Tensor) -> Sample:
        """From ``k x n`` values, and ``k x n x d`` gradients that are NaN where not known."""
        known = gradients.isfinite().all(0)
        counts = known.sum(0)
        plane = gradients.where(known, 0).sum(1) / counts.clamp_min(1) * (counts >= _FEWEST)
        rest = values - plane @ Z.mT, (gradients - plane.unsqueeze(1)).where(known, 0)
        return cls(
            Z, *rest, known, plane, counts < _FEWEST, Z.shape[-1], 0 * values[:, 0]
        )._ranked()

    def _ranked(self) -> Sample:
        rank = int((self.spread.values > _FLAT).sum())
        return replace(self, rank=rank) if 0 < rank <= self.seen - _FEWEST else self

    def flattened(self) -> Sample:
        """Without a curvature that explains much of few gradients. It would swamp their metric."""
        if not self.needs_folds:
            return self
        unit = (self.unit_quadratic(self.Z)[1] * self.known).flatten()
        gradients, size = self.gradients.flatten(1), unit.square().sum() + TINY
        curvature = gradients @ unit / size
        return self.without(
            curvature * (curvature.square() * size > _ROUND * gradients.square().sum(-1))
        )._ranked()

    def unit_quadratic(self, Z: Tensor) -> tuple[Tensor, Tensor]:
        """``|z|^2 / 2`` over the inputs that have a plane, and its gradient."""
        gradient = Z * ~self.open
        return gradient.square().sum(-1) / 2, gradient

    def without(self, curvature: Tensor) -> Sample:
        """The sample less ``k`` multiples of that."""
        value, gradient = self.unit_quadratic(self.Z)
        values = self.values - curvature.unsqueeze(-1) * value
        gradients = self.gradients - curvature.view(-1, 1, 1) * gradient * self.known
        return replace(
            self, values=values, gradients=gradients, curvature=self.curvature + curvature
        )

    def trend(self, Z: Tensor) -> Tensor:
        """All that was taken out, at ``t x d`` points: ``t x k``."""
        return Z @ self.plane.mT + self.unit_quadratic(Z)[0].unsqueeze(-1) * self.curvature

    @property
    def whole(self) -> Tensor:
        """The ``k x n`` values as they were given."""
        return self.values + self.trend(self.Z).mT

    @property
    def seen(self) -> int:
        """The number of nodes that have any derivative."""
        return int(self.known.any(-1).sum())

    @property
    def width(self) -> int:
        """The most derivatives that one node has to give."""
        return min(int(self.known.sum(-1).max()), self.rank)

    @property
    def needs_folds(self) -> bool:
        """Whether the metric must be judged on other nodes than its own, and there are any."""
        return _FEWEST <= self.seen < _AMPLE * self.width

    def rows(self, rows: Tensor) -> Sample:
        values, gradients = self.values[:, rows], self.gradients[:, rows]
        return replace(
            self, Z=self.Z[rows], values=values, gradients=gradients, known=self.known[rows]
        )

    @cached_property
    def order(self) -> Tensor:
        """The rows in an order that looks random, whatever the order of the table."""
        return (97 * self.Z.sum(-1) + 89 * self.Z.square().sum(-1)).remainder(1).argsort()

    @property
    def seen_first(self) -> Tensor:
        """The same, with those that have no derivative last."""
        return self.order[(~self.known[self.order].any(-1)).int().argsort(stable=True)]

    @cached_property
    def spread(self) -> Spread:
        counts = self.known.sum(0)
        seen = counts > 0
        G = (self.gradients / counts.clamp_min(1).sqrt())[..., seen]
        G = (G / G.norm(dim=(1, 2), keepdim=True).clamp_min(TINY**0.25)).flatten(0, 1)
        matrix = G.mT @ G / len(self.values) + _FLOOR * torch.eye(G.shape[-1]).to(G)
        matrix = matrix / matrix.trace()
        values, vectors = torch.linalg.eigh(matrix)
        shares = G.new_full(seen.shape, 1 / max(len(matrix), 1))
        shares[seen] = matrix.diagonal()
        whole = G.new_zeros(len(seen), len(values))
        whole[seen] = vectors.flip(-1)
        return Spread(shares, values.flip(0).clamp_min(_FLOOR), whole, ~seen)

    def derivatives(self, most: int, spread: Spread, turned: bool = True) -> Derivatives:
        """All, or about ``most``: in the directions, or else the inputs, where they vary most."""
        rows = self.known.any(-1).nonzero()[:, 0]
        known, d = self.known[rows], self.Z.shape[-1]
        count = min(self.width, max(most // len(rows), 1))
        axes = (spread.shares * known).topk(count).indices
        directions = torch.eye(d).to(self.Z)[axes] * known.unsqueeze(1)
        if count < len(spread.values) and (turned or count == self.rank):
            whole = (known | spread.unseen).all(-1)
            directions[whole] = spread.vectors[:, :count].mT
        return Derivatives(rows, self.Z[rows], directions)
