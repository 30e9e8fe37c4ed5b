"""Mixtures of normals for importance sampling, in the normal scores of the unit cube."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.rules import Rule
from pn_torch.measures.empirical import choose, resampled
from pn_torch.measures.scores import tail_mass
from pn_torch.quantities.inputs import Inputs
from pn_torch.tensors import EPS, TINY

# In D scores, the normal that keeps watch is 1 + this / D^0.6 wide.
_WIDER = 2.4

# The points that count for each normal, and the most normals and points.
_PER_NORMAL, _NORMALS, _POINTS = 6, 96, 4096

# The distance within which two normals become one, and the steps that place them.
_MERGED, _STEPS = 1.2, 6

# A fitted variance grows by 1 + this / sqrt(D).
_INFLATION = 0.6

# The share of what is only there in case a fit is wrong.
_SPARE = 0.2

# There, a variance below 1 is raised to this power.
_LONGER = 0.7

# In more scores a normal has one width, since its shape would be dear and poorly known.
_SHAPED = 48


class Normal(NamedTuple):
    """A ``share`` of a mixture, with ``D`` scores as its center.

    ``root`` is the symmetric ``D x D`` root of its covariance, or its ``D`` widths.
    """

    share: float
    center: Tensor
    root: Tensor

    def whiten(self, offsets: Tensor) -> Tensor:
        return offsets / self.root if self.root.ndim == 1 else offsets @ self.root.inverse()

    @property
    def log_height(self) -> Tensor:
        """That of share times density, less the constant of a standard normal."""
        size = self.root.log().sum() if self.root.ndim == 1 else self.root.slogdet()[1]
        return math.log(self.share) - size

    def log_density(self, scores: Tensor) -> Tensor:
        return self.log_height - self.whiten(scores - self.center).square().sum(-1) / 2

    def from_standard(self, Z: Tensor) -> Tensor:
        # An event changes fastest towards its center, so the evenest coordinate is mirrored there.
        unit = torch.nn.functional.normalize
        mirror = unit(unit(self.center, dim=0) - torch.eye(1, len(self.center)).to(Z)[0], dim=0)
        Z = Z.addr(Z @ mirror, mirror, alpha=-2)
        return (Z.mul_(self.root) if self.root.ndim == 1 else Z @ self.root).add_(self.center)


class Proposal(NamedTuple):
    """A mixture, whose shares sum to 1."""

    normals: tuple[Normal, ...]

    @classmethod
    def centered(cls, inputs: Inputs, center: Tensor | float = 0.0) -> Proposal:
        """The measure itself, or moved to a ``center``."""
        ones = inputs.standard.bounds.new_ones(inputs.standard.unit_dim)
        return cls((Normal(1.0, center * ones, ones),))

    @classmethod
    def fitted(cls, scores: Tensor, weights: Tensor) -> Proposal:
        """One that suits ``N x D`` scores with ``N`` weights: one normal, and several."""
        rows, weights = resampled(weights / weights.sum(), _POINTS)
        scores = scores[rows]
        effective = float(1 / weights.square().sum())
        one = _normals(scores, weights.unsqueeze(-1))
        most = min(int(effective / _PER_NORMAL) + 2, _NORMALS)
        own = _clusters(one.normals[0], scores, weights, most)
        if own.shape[-1] == 1:
            return one._with_tails()
        several = _normals(scores, own)
        # Akaike's criterion chooses. Several may have lost a mode, which the one still spans.
        gain = weights @ (several.log_density(scores) - one.log_density(scores))
        better = gain > own.shape[-1] * scores.shape[-1] / effective
        return several._with_tails().mixed(one, 2 * _SPARE) if better else one._with_tails()

    def _with_tails(self) -> Proposal:
        """An event's density falls exponentially behind its edge, which is slower than a fit."""
        longer = []
        for share, center, root in self.normals:
            if root.ndim == 2:
                unit = torch.nn.functional.normalize(center, dim=0)
                values, vectors = torch.linalg.eigh(root @ root + unit.outer(unit))
                values = values.abs().maximum(values.abs() ** _LONGER)
                longer.append(Normal(share, center, vectors * values.sqrt() @ vectors.mT))
        return self.mixed(Proposal(tuple(longer)), _SPARE)

    def mixed(self, other: Proposal | None, share: float) -> Proposal:
        """With a ``share`` for any ``other``."""
        if other is None or not other.normals or not share:
            return self
        parts = (self, 1 - share), (other, share)
        return Proposal(
            tuple(n._replace(share=n.share * own) for part, own in parts for n in part.normals)
        )

    def watching(self, share: float) -> Proposal:
        """With a ``share`` for a wide normal, which keeps watch elsewhere."""
        origin = 0 * self.normals[0].center
        wide = Normal(1.0, origin, origin + 1 + _WIDER / len(origin) ** 0.6)
        return self.mixed(Proposal((wide,)), share)

    def log_density(self, scores: Tensor) -> Tensor:
        """At ``N x D`` scores, less the constant of a standard normal."""
        total = self.normals[0].log_density(scores)
        for normal in self.normals[1:]:
            total = total.logaddexp(normal.log_density(scores))
        return total

    def draw(self, inputs: Inputs, size: int, seed: int, sets: int = 1) -> tuple[Tensor, Rule]:
        """``size x D`` scores, and their coordinates with the weights that undo the proposal.

        They come in independent ``sets``, since the batches of a single one can share an error.
        """
        dim = len(self.normals[0].center)
        U = torch.cat([inputs.sobol(size // sets, dim + 1, seed + i) for i in range(sets)])
        chosen = choose(U.new_tensor([normal.share for normal in self.normals]), U[:, 0])
        scores = torch.special.ndtri(U[:, 1:])
        for i, normal in enumerate(self.normals):
            rows = chosen == i if len(self.normals) > 1 else slice(None)
            scores[rows] = normal.from_standard(scores[rows])
        weights = (-scores.square().sum(-1) / 2 - self.log_density(scores)).exp() / size
        return scores, Rule(from_scores(inputs, scores), weights, True)


def from_scores(inputs: Inputs, scores: Tensor) -> Tensor:
    """The coordinates of ``N x D`` scores."""
    return inputs.from_unit(tail_mass(-scores).clamp(EPS, 1 - EPS))


def _clusters(whole: Normal, scores: Tensor, weights: Tensor, most: int) -> Tensor:
    """The ``N x K`` weights of each of some unit normals, by expectation maximisation."""
    # Unit normals lie apart only where the ``whole`` is wider, and elsewhere a start is noise.
    starts = scores - whole.center
    if whole.root.ndim == 2:
        widths, axes = torch.linalg.eigh(whole.root)
        starts = starts @ (axes * (1 - widths**-2).relu().sqrt() @ axes.mT)
    starts = starts + whole.center
    centers, gaps = starts[weights.argmax()].unsqueeze(0), torch.full_like(weights, math.inf)
    for _ in range(most - 1):  # each starts far from the others, so no mode is left out
        gaps = gaps.minimum((starts - centers[-1]).square().sum(-1))
        centers = torch.cat([centers, starts[(weights.sqrt() * gaps).argmax()].unsqueeze(0)])
    shares = weights.new_ones(len(centers))
    for _ in range(_STEPS):
        own = (shares.log() - torch.cdist(scores, centers).square() / 2).softmax(-1)
        own = own * weights.unsqueeze(-1)
        centers = own.mT @ scores / own.sum(0).clamp_min(TINY).unsqueeze(-1)
        # In many inputs, the error of their means alone keeps centers apart.
        noise = scores.shape[-1] * own.square().sum(0) / own.sum(0).square().clamp_min(TINY)
        least = _MERGED**2 + scores.shape[-1] / 4 + 2 * noise.minimum(noise[:, None])
        near = torch.cdist(centers, centers).square() < least
        own = torch.zeros_like(own).index_add_(1, near.byte().argmax(0), own)
        own = own[:, own.sum(0) > math.sqrt(EPS)]
        shares = own.sum(0)
        centers = own.mT @ scores / shares.unsqueeze(-1)
    return own


def _normals(scores: Tensor, own: Tensor) -> Proposal:
    """The normals with the moments of ``N x K`` weights, as far as so many points fix those."""
    dim, shares = scores.shape[-1], own.sum(0)
    own = (own / shares).mT
    centers, counts = own @ scores, 1 / own.square().sum(-1, keepdim=True)
    variances = (own * torch.cdist(centers, scores).square()).sum(-1, keepdim=True) / dim
    # A few points borrow the width of the others, and a single one that of the measure.
    borrowed = (shares @ variances + counts.sum() ** -4) * (2 / counts).clamp_max(1).square()
    inflation = 1 + _INFLATION / dim**0.5
    if dim > _SHAPED:
        roots = (variances + borrowed).sqrt().expand(-1, dim)
    else:
        offsets = scores - centers.unsqueeze(-2)
        values, vectors = torch.linalg.eigh((offsets * own.unsqueeze(-1)).mT @ offsets)
        values = values.relu() + borrowed
        # Chance alone spreads equal eigenvalues this far (Marchenko and Pastur, 1967).
        reach, ratios = (dim / counts).sqrt(), (values / values.mean(-1, keepdim=True)).sqrt()
        alike = ((ratios - 1).abs() < 1.2 * reach).to(values)
        bulk = (values * alike).sum(-1, keepdim=True) / alike.sum(-1, keepdim=True).clamp_min(1)
        values = inflation * values.lerp(bulk, alike)
        roots = vectors * values.sqrt().unsqueeze(-2) @ vectors.mT
    # A small mode gets more than its share, or its few points would rule the error.
    shares = shares.sqrt() / shares.sqrt().sum()
    return Proposal(tuple(map(Normal, shares.tolist(), centers, roots)))
