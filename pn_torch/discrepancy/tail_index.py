"""The tail index: the power p by which values grow as the mass M beyond them falls, y ~ M^-p.

Moment j of the output exists if j p < 1. Beyond the largest value y, on its mass M, lies a further
y M p / (1 - p) of the integral. The index is the slope of log(y - origin) against -log M, for the
origin that makes them straightest. Its doubt is its drift: a pole keeps its power, while that of a
bounded or a log-normal output falls. Source: de Haan and Ferreira (2006), *Extreme Value Theory*.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.measures.scores import LARGEST_SCORE, normal_inputs, scored
from pn_torch.tensors import EPS, TINY

#: A power from this on cannot be told from 1.
DIVERGENT = 0.95

#: A power is steady if its outer part keeps this share of its inner one.
STEADY = 0.88

# With less mass beyond it, a node's own power is proof enough.
_VERY_DEEP = 1e-10

# Otherwise, with several inputs, the mass beyond the last of n nodes must be below this over n.
_DEEP = 0.05

# The values at normal scores up to this stand for the distribution.
_ORDINARY = 3.2

# The largest excess that is extrapolated, which is that of the power 0.9.
_MOST = 9.0

# Two nodes whose values are compared have masses at least so many times apart, and this share of
# their logarithm.
_APART, _FURTHER = 2.5, 0.15

# A pure power of 1 has its origin so many spreads below its median. Moving it by one more costs the
# second number, in squared nats of misfit for each level.
_ORIGIN, _PULL = 2.25, 5e-5


# A value lies at a face if it is among this share of the outermost nodes.
_OUTERMOST = 0.04


class TailIndex(NamedTuple):
    """The growth of each of ``k`` outputs towards each of ``P`` places. All fields are ``P x k``.

    Attributes:
        row: The outermost node.
        level: Its distance from the median value.
        mass: The mass beyond it.
        power: p.
        outer: The same on the outer half of the levels,
        inner: and on the inner half.
        span: The log of the ratio of the masses at those two halves.
    """

    row: Tensor
    level: Tensor
    mass: Tensor
    power: Tensor
    outer: Tensor
    inner: Tensor
    span: Tensor

    def excess(self, moment: int = 1) -> Tensor:
        """What lies above the level in a moment, over level^moment x mass. It may be infinite.

        With t = -log M, a power that falls as p - c t leaves the integral of
        exp((p - 1) t - c t^2 / 2), less 1, which is p / (1 - p) for c = 0.
        """
        fall = (STEADY * self.inner - self.outer).relu() / self.span.clamp_min(EPS)
        root = (2 * moment * fall).clamp_min(EPS).sqrt()
        power = moment * self.power.where(fall == 0, self.outer)
        excess = math.sqrt(math.pi) / root * torch.special.erfcx((1 - power) / root) - 1
        return excess.relu().masked_fill(excess > DIVERGENT / (1 - DIVERGENT), math.inf)

    def moments(self) -> Tensor:
        """How many of the first two moments look finite."""
        return self.excess(1).isfinite().long() + self.excess(2).isfinite().long()


def tail_index(row: Tensor, sizes: Tensor, log_masses: Tensor, spread: Tensor) -> TailIndex:
    """From ``... x L`` levels above the median, outermost first, and their masses' logarithms.

    ``spread`` is the ``...`` distance from the median to the lower decile.
    """
    level, sizes = sizes[..., 0], sizes.cummin(-1).values
    steps = torch.linspace(0, 2 * _ORIGIN, 49).to(sizes).unsqueeze(-1)
    lifted = sizes - sizes[..., -1:].clamp_max(0)
    heights = lifted.unsqueeze(-2) + steps * spread[..., None, None]
    logs = heights.where(heights > 0, EPS * lifted[..., None, :1]).clamp_min(TINY).log()
    t = -log_masses.unsqueeze(-2)
    gaps = logs - _slope(t, logs).unsqueeze(-1) * t
    pull = _PULL * (steps[:, 0] - _ORIGIN).square()
    misfit = (gaps - gaps.mean(-1, keepdim=True)).square().mean(-1) + pull
    logs, t = logs.take_along_dim(misfit.argmin(-1)[..., None, None], -2)[..., 0, :], t[..., 0, :]
    outer, inner = map(_slope, t.chunk(2, -1), logs.chunk(2, -1))
    first, second = (half.mean(-1) for half in t.chunk(2, -1))
    mass = log_masses[..., 0].exp()
    return TailIndex(row, level, mass, _slope(t, logs), outer, inner, first - second)


def _slope(x: Tensor, y: Tensor) -> Tensor:
    x = x - x.mean(-1, keepdim=True)
    return (x * (y - y[..., -1:])).sum(-1) / x.square().sum(-1).clamp_min(EPS)


def bulk_of(Z: Tensor, Y: Tensor) -> Tensor:
    """The rows of ``Y`` with ordinary normal scores. A run may have most of its nodes far out."""
    ordinary = (Z.abs() < _ORDINARY).all(-1)
    return Y[ordinary] if ordinary.any() else Y


def ends(Z: Tensor, Y: Tensor, blurred: bool = False) -> TailIndex:
    """Towards the upper end of each column of ``n x P`` normal scores, for ``n x k`` values.

    The levels are the values at four nodes. Where other inputs have ``blurred`` the growth, each
    inner one is the largest of three.
    """
    log_masses, order = torch.special.log_ndtr(-Z.mT).sort()
    bulk = bulk_of(Z, Y)
    sizes = Y - bulk.median(0).values
    signs = torch.where(sizes[order[:, 0]] < 0, -1.0, 1.0)
    rungs, window = [order[:, :1] * 0], torch.arange(3 if blurred else 1, device=Z.device)
    for _ in range(3):
        last = log_masses.gather(1, rungs[-1][:, -1:])
        further = last + (-_FURTHER * last).clamp_min(math.log(_APART))
        first = torch.searchsorted(log_masses.contiguous(), further)
        rungs.append((first + window).clamp_max(len(Z) - 1))
    found = [(signs.unsqueeze(1) * sizes[order.gather(1, rung)]).max(1) for rung in rungs]
    masses = [log_masses.gather(1, rung.gather(1, own.indices)) for rung, own in zip(rungs, found)]
    levels, rows = torch.stack([own.values for own in found], -1), order[:, :1].expand_as(signs)
    index = tail_index(rows, levels, torch.stack(masses, -1), spread_below(bulk, signs))
    return index._replace(power=index.outer)


def spread_below(Y: Tensor, signs: Tensor) -> Tensor:
    """From the medians of ``n x k`` values to their deciles, against ``... x k`` signs.

    A plateau hides that side, and the median distance of the other values stands for it.
    """
    sizes = Y - Y.median(0).values
    lower, upper = sizes.sort(0).values[[len(Y) // 10, -1 - len(Y) // 10]]
    spread, others = upper.where(signs < 0, -lower), sizes.abs().where(sizes != 0, torch.nan)
    return spread.where(spread > 0, others.nanquantile(0.5, 0).nan_to_num(0))


class Lines(NamedTuple):
    """A measure, a table, and its fit from ``t x d`` points to ``t x k`` values."""

    measure: Measure
    X: Tensor
    Y: Tensor
    fit: Callable[[Tensor], Tensor]


class Ends(NamedTuple):
    """The lower and the upper end of each input that has a normal score, a box's faces included.

    Attributes:
        inputs: The ``P`` inputs.
        sides: -1 or 1 for each.
        scores: The nodes' ``n x P`` normal scores towards each end.
        growth: The growth there.
        through: For each, the node on whose line a fit is asked about it.
    """

    inputs: Tensor
    sides: Tensor
    scores: Tensor
    growth: TailIndex
    through: Tensor

    @classmethod
    def of(cls, measure: Measure, X: Tensor, Y: Tensor) -> Ends:
        chart = scored(measure)
        inputs = normal_inputs(chart).nonzero()[:, 0].repeat_interleave(2)
        sides = (2 * (torch.arange(len(inputs), device=X.device) % 2) - 1).to(X)
        scores = sides * chart.standardize(X)[:, inputs]
        # The strength of a pole may vary along a face, so the largest value near it counts most.
        outer = scores.topk(1 + int(_OUTERMOST * len(X)), 0).indices
        largest = (Y - Y.median(0).values).abs().amax(-1).argmax()
        face = ~normal_inputs(measure)[inputs] & (outer == largest).any(0)
        return cls(
            inputs, sides, scores, ends(scores, Y, measure.dim > 1), largest.where(face, outer[0])
        )

    def _along(self, lines: Lines, steps: Tensor) -> tuple[Tensor, Tensor]:
        """A fit on each end's line, at masses ``L`` ``steps`` of nats above that of its last node.

        Returns:
            The ``P x k x L`` sizes, and the ``P x 1 x L`` logarithms of those masses.
        """
        measure, X, Y, fit = lines
        chart, last, rows = scored(measure), self.scores.amax(0), self.through
        log_masses = torch.special.log_ndtr(-last).unsqueeze(-1) + steps
        scores = -torch.special.ndtri(log_masses.exp().clamp(TINY, 0.9))
        start = self.scores.gather(0, rows[None]).mT
        moves = (scores.clamp_max(LARGEST_SCORE) - start).unsqueeze(-1)
        along = self.sides[:, None] * torch.eye(measure.dim).to(X)[self.inputs]
        Z = chart.standardize(X[rows]).unsqueeze(1) + moves * along.unsqueeze(1)
        middle = bulk_of(self.scores, Y).median(0).values
        sizes = (fit(chart.unstandardize(Z.flatten(0, 1))) - middle).view(*moves.shape[:2], -1).mT
        return sizes.where((Y[rows] >= middle).unsqueeze(-1), -sizes), log_masses.unsqueeze(1)

    def checked(self, lines: Lines) -> Ends:
        """With the fit's growth along the line, where that is the slower.

        Other inputs can make values grow that would not along a line.
        """
        Y, own = lines.Y, self.growth
        bulk = bulk_of(self.scores, Y)
        spread = spread_below(bulk, Y.gather(0, own.row) - bulk.median(0).values)
        line = tail_index(
            own.row, *self._along(lines, math.log(_APART) * torch.arange(4).to(Y)), spread
        )
        moved = (self.through.unsqueeze(-1) != own.row) & (line.outer > own.power)
        line = line._replace(level=line.level.where(moved, own.level), power=line.outer)
        # A fit may be wrong very far out, and there only another extreme input could deceive.
        alone = (self.scores[own.row] > _ORDINARY).sum(-1) == 1
        slower = (line.excess() < own.excess()) & ~(alone & (own.mass < _VERY_DEEP))
        chosen = (a.where(slower | moved, b) for a, b in zip(line, own))
        return self._replace(growth=TailIndex(*chosen))

    def fitted(self, lines: Lines) -> Tensor:
        """``P x k`` parts of the integrals that the fit itself puts above the last values."""
        steps, weights = map(lines.Y.new_tensor, np.polynomial.laguerre.laggauss(8))
        return (self._along(lines, -steps)[0] @ weights - self.growth.level) * self.growth.mass

    def unseen(self) -> Tensor:
        """``P x k`` parts of the integrals that growth puts beyond the last nodes."""
        # A node owes its size to the input in which it is farthest out.
        outermost, rows = self.scores.max(0)
        own = outermost >= self.scores[rows].amax(-1) if len(rows) else outermost
        return own.unsqueeze(-1) * unseen(self.growth)

    def stands_out(self, Y: Tensor) -> Tensor:
        """``P x k`` flags for the last values that are far larger than most."""
        bulk = bulk_of(self.scores, Y)
        usual = (bulk - bulk.median(0).values).abs().sort(0).values[3 * len(bulk) // 4]
        return self.growth.level > 2 * usual

    def moments(self, Y: Tensor, dim: int) -> Tensor:
        """``P x k`` counts of finite moments, or 2 where the nodes are too shallow to tell."""
        index, deep = self.growth, self.growth.mass < _VERY_DEEP
        # So deep, a power that has fallen to 1 still leaves most of the integral unseen.
        power = index.outer.maximum(deep * (index.outer + index.inner) / 2)
        counts = index._replace(inner=index.inner.where(~deep, 0), power=power).moments()
        shown = ((index.inner > index.outer / 2) | deep) & self.stands_out(Y)
        return counts.where(shown & (index.mass < (_DEEP / len(Y) if dim > 1 else 1)), 2)


def unseen(index: TailIndex) -> Tensor:
    """The part of the integral that lies above the level."""
    return index.level * index.mass * index.excess().clamp_max(_MOST)
