"""Reflections and swaps of the parameters under which a likelihood is the same.

One value at the peak's image shows such a symmetry. The model then sees every point folded onto
the peak's side, so that all the modes together cost what one does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.measures import Continuous, Gaussian, Lebesgue, Measure, Uniform
from pn_torch.measures.bijected import Bijected
from pn_torch.measures.scores import factors_of
from pn_torch.methods.evidence.depth import bulk_depth, depths
from pn_torch.methods.evidence.importance import Particles
from pn_torch.tensors import TINY

# The most maps in a group, and the most components of a mixture whose labels are swapped.
_MOST, _COMPONENTS = 384, 4


class Maps(NamedTuple):
    """``G`` maps from x to ``offsets + signs * x[orders]``, each of them ``G x d``."""

    orders: Tensor
    signs: Tensor
    offsets: Tensor

    def __call__(self, X: Tensor) -> Tensor:
        """The ``... x G x d`` images of ``... x d`` points."""
        return self.offsets + self.signs * X[..., self.orders]

    def each(self, X: Tensor, which: Tensor) -> Tensor:
        """Each of ``... x d`` points under its own map."""
        return self.offsets[which] + self.signs[which] * X.gather(-1, self.orders[which])

    def moved(self) -> Tensor:
        """``d`` flags for the inputs that any of them changes."""
        places = torch.arange(self.orders.shape[-1], device=self.orders.device)
        return ((self.orders != places) | (self.signs < 0)).any(0)

    def some(self, rows: Tensor) -> Maps:
        return Maps(*(part[rows] for part in self))


def log_density(measure: Measure, X: Tensor) -> Tensor:
    """That of a prior at ``... x d`` points, up to a constant. Factors without one are left out."""
    flat, factors = X.flatten(end_dim=-2), factors_of(measure)
    total = torch.zeros_like(flat[:, 0])
    for factor, x in zip(factors, flat.split([factor.dim for factor in factors], -1)):
        if isinstance(factor, Gaussian):
            total = total - factor.standardize(x).square().sum(-1) / 2
        elif isinstance(factor, Continuous):
            lower, upper = factor.support
            inside = (lower < x) & (x < upper)
            own = factor.log_density(x.where(inside, factor.knots()[1]))
            total = total + own.where(inside, -math.inf)[:, 0]
        elif isinstance(factor, Bijected):
            total = total + factor.log_density(x)
        elif isinstance(factor, Uniform | Lebesgue):
            total = total.where(((factor.lower <= x) & (x <= factor.upper)).all(-1), -math.inf)
    return total.view(X.shape[:-1])


def _movable(measure: Measure) -> Tensor:
    """``d`` flags for the inputs whose :func:`log_density` is known."""

    def known(factor: Measure) -> bool:
        if isinstance(factor, Gaussian):
            return bool(factor.standard().covariance.diagonal().all())  # type: ignore[attr-defined]
        return isinstance(factor, Continuous | Bijected | Uniform | Lebesgue)

    flags = [known(factor) for factor in factors_of(measure) for _ in range(factor.dim)]
    return torch.tensor(flags, device=measure.device)


def mirrors(prior: Measure) -> Maps:
    """The maps that are worth a try, the likeliest first. Each is its own inverse.

    They are reflections at 0 or at the centre of a symmetric prior, and swaps of parameters that
    the prior does not tell apart: alone, or in blocks as for the components of a mixture.
    """
    X, d, (lower, upper) = prior.sample(4, 0), prior.dim, prior.bounds
    inputs, logs = _movable(prior).nonzero()[:, 0].tolist(), log_density(prior, X)

    def made(changes: list[tuple[list[tuple[int, int]], list[tuple[int, float]]]]) -> Maps:
        orders, signs, offsets = (
            [list(row) for _ in changes] for row in (range(d), [1] * d, [0] * d)
        )
        for k, (swaps, flips) in enumerate(changes):
            for i, j in swaps:
                orders[k][i], orders[k][j] = j, i
            for i, center in flips:
                signs[k][i], offsets[k][i] = -1, 2 * center  # type: ignore[call-overload]
        parts = (X.new_tensor(part).view(-1, d) for part in (orders, signs, offsets))
        return Maps(next(parts).long(), *parts)

    def keeps(maps: Maps) -> list[bool]:
        if not len(maps.orders):
            return []
        return ((log_density(prior, maps(X)) - logs[:, None]).abs() < 1e-7).all(0).tolist()

    centers = ((lower + upper) / 2).tolist()
    zeros = [(i, 0.0) for i in inputs if lower[i] < 0 < upper[i]]
    own = [(i, centers[i]) for i in inputs if abs(centers[i]) > 1e-9 * (upper[i] - lower[i])]
    own = [flip for flip, kept in zip(own, keeps(made([([], [f]) for f in own]))) if kept]
    pairs = [(i, j) for i, j in combinations(inputs, 2) if (X[:, i] != X[:, j]).any()]
    alike = {pair for pair, kept in zip(pairs, keeps(made([([p], []) for p in pairs]))) if kept}
    firsts = [i for i in inputs if not any((j, i) in alike for j in inputs)]
    classes = [[i, *(j for j in inputs if (i, j) in alike)] for i in firsts]
    # With two components, the weight of one goes to that of the other.
    weights = [flip for flip in own if [flip[0]] in classes and lower[flip[0]] >= 0]
    blocks, singles = list(_block_swaps(classes)), [p for own in classes for p in _swaps(own)]
    changes = [
        *(([], [flip]) for flip in zeros),
        *((swaps, [flip]) for swaps in blocks[:2] for flip in weights),
        *((swaps, []) for swaps in blocks),
        *(([], [flip]) for flip in own),
        ([], zeros),
        *(([pair], []) for pair in singles),
        *(([], list(both)) for both in combinations(zeros, 2) if len(zeros) <= _COMPONENTS),
    ]
    distinct = {(frozenset(s), frozenset(f)): (s, f) for s, f in changes if s or f}
    return made(list(distinct.values()))


def _swaps(members: list[int]) -> list[tuple[int, int]]:
    """Every pair of a few, and the neighbours among many."""
    few = len(members) <= _COMPONENTS
    return list(combinations(members, 2) if few else zip(members, members[1:]))


def _block_swaps(classes: list[list[int]]) -> Iterator[list[tuple[int, int]]]:
    """Two neighbours among K components, whose parameters are listed by kind or by component."""
    for count in range(2, _COMPONENTS + 1):
        own = [torch.tensor(members) for members in classes if len(members) % count == 0]
        by_kind = [members.view(-1, count) for members in own]
        for layout in (by_kind, [members.view(count, -1).mT for members in own]) * bool(own):
            for k in range(count - 1):
                yield [(row[k], row[k + 1]) for row in torch.cat(layout).tolist()]


class Symmetry(NamedTuple):
    """A group of maps that keep the likelihood, and the side of them on which it is modelled.

    Attributes:
        group: The maps, with the identity.
        normals: ``G x d``. A point is folded by the map with the largest ``normals @ x + levels``,
            whose image is the nearest to the peak.
    """

    group: Maps
    normals: Tensor
    levels: Tensor

    @classmethod
    def of(cls, prior: Measure, maps: Maps, X: Tensor, Y: Tensor, slack: float) -> Symmetry | None:
        """That of the ``maps`` which take a high node to another with its value, to ``slack``."""
        depth = depths(Y)
        rows = (depth < 4 * bulk_depth(X.shape[-1])).nonzero()[:, 0]
        same = (Y[rows, None] - Y).abs() <= slack * (Y[rows, None].abs() + 1)
        same &= (X[rows, None] != X).any(-1) & (same.sum(-1, keepdim=True) <= len(maps.orders) + 1)
        first, second = same.nonzero().mT
        unit = 1e-9 * (X.amax(0) - X.amin(0) + TINY)
        hits = ((maps(X[rows[first]]) - X[second, None]).abs() <= unit).all(-1)
        # On a plateau any two values are equal.
        explained = torch.zeros_like(same).index_put_((first, second), hits.any(-1))
        hits &= (2 * explained.sum(-1) >= same.sum(-1))[first, None]
        if not hits.any():
            return None
        group, row = _closure(maps.some(hits.any(0))), rows[first[hits.any(-1)][0]]
        images, before = group(X[row]), slice(int(row) + 1)
        # Of a prior that is not symmetric, the side with more room.
        peak = images[(log_density(prior, images[None])[0] - 1e-6 * _radii(prior, images)).argmax()]
        near = depth[before].argsort()[: 2 * X.shape[-1] + 2]
        spread = (X[near] - X[row]).abs().median(0).values + 1e3 * unit
        spread = spread[group.orders].amax(0)
        metric = (spread**-2).where(group.moved(), 0.0)
        # A peak on a mirror would have no side.
        peak = peak + 1e-3 * spread * (1 + torch.arange(len(peak)).to(peak)).sqrt()
        normals = torch.zeros_like(images).scatter(
            -1, group.orders, group.signs * metric * (peak - group.offsets)
        )
        return cls(group, normals, -(metric * (peak - group.offsets).square()).sum(-1) / 2)

    def _folding(self, X: Tensor) -> Tensor:
        return (X.detach() @ self.normals.to(X).mT + self.levels.to(X)).argmax(-1)

    def fold(self, X: Tensor) -> Tensor:
        """The images of ``... x d`` points that lie on the peak's side."""
        return Maps(*(part.to(X.device) for part in self.group)).each(X, self._folding(X))

    def suits(self, measure: Measure) -> bool:
        """Whether a sum over one side can stand for that over ``measure``."""
        return bool(_movable(measure)[self.group.moved()].all())

    def log_ratios(self, measure: Measure, X: Tensor) -> Tensor:
        """``n x G`` densities of the images over that of each point; 0 off the peak's side."""
        group, probes = self.group, measure.sample(4, 0)
        changes = log_density(measure, group(probes)) - log_density(measure, probes)[:, None]
        if (changes.abs() < 1e-7).all():
            logs = X.new_zeros(len(X), len(group.orders))
        else:
            logs = torch.cat([log_density(measure, group(x)) for x in X.split(2048)])
            logs = (logs - logs[:, :1]).nan_to_num(-math.inf, -math.inf, -math.inf)
        return logs.where((self._folding(X) == 0).unsqueeze(-1), -math.inf)

    def unfold(self, measure: Measure, particles: Particles) -> Particles:
        """A rule for all of ``measure``, from one that suits the peak's side."""
        logs = self.log_ratios(measure, particles.X)
        golden = torch.arange(len(logs)).to(logs).unsqueeze(-1) * (5**0.5 - 1) / 2 % 1
        which = (logs.softmax(-1).cumsum(-1)[:, :-1] < golden).sum(-1)
        X, log_weights = self.group.each(particles.X, which), logs.logsumexp(-1)
        return particles._replace(X=X, log_weights=particles.log_weights + log_weights)


def _radii(prior: Measure, X: Tensor) -> Tensor:
    lower, upper = prior.bounds
    return ((X - (lower + upper) / 2) / (upper - lower + TINY)).square().sum(-1).round(decimals=6)


def _closure(maps: Maps) -> Maps:
    """All products of the first so many ``maps`` as make a small group, the identity first."""

    def product(a: tuple, b: tuple) -> tuple:
        return tuple((b[i][0], s * b[i][1], c + s * b[i][2]) for i, s, c in a)

    given = [tuple(zip(*row)) for row in zip(*(part.tolist() for part in maps))]
    group = [tuple((i, 1.0, 0.0) for i in range(maps.orders.shape[-1]))]
    for count in range(1, len(given) + 1):
        found = list(group)
        seen = set(found)
        for known in found:
            new = [own for g in given[:count] if (own := product(g, known)) not in seen]
            found += dict.fromkeys(new)
            seen.update(new)
            if len(found) > _MOST:
                break
        else:
            group = found
            continue
        break
    orders, signs, offsets = maps.signs.new_tensor(group).unbind(-1)
    return Maps(orders.long(), signs, offsets)
