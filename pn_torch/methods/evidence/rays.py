"""Lines from a peak out across the prior, which show whether a likelihood is rugged.

A ray has four nodes, and ends at a draw from the prior. It is straight in the user's coordinates,
where a linear model's log-likelihood is a polynomial. A transect has twelve and is longer, so that
it shows the ripples that an oscillation's phase leaves on a steep slope. Both hold the scales.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.methods.evidence.depth import FLOOR
from pn_torch.methods.evidence.landscape import Landscape
from pn_torch.methods.evidence.tuning import TUNING

_MODES = TUNING.modes


class RayStatistics(NamedTuple):
    """What a ``number`` of rays have shown.

    Attributes:
        valleys: How many fall and then rise again.
        polynomial: Whether the first is a quartic, as for a linear model with random effects.
        fall: How far the peak stands above the higher draws at their ends.
        concave: Whether all fall ever more steeply, as for a generalised linear model.
    """

    number: int = 0
    valleys: int = 0
    polynomial: bool = False
    fall: float = 0.0
    concave: bool = False


class Ripples(NamedTuple):
    """A ``number`` of transects, their ``excess`` of inflections over 2 each, and the next one."""

    number: int
    excess: int
    unasked: Tensor


class Rays:
    """The rays and transects of a run.

    Args:
        nodes: The run so far.
        seed: Fixes their directions.
        used: Whether there are any.
    """

    def __init__(self, nodes: Landscape, seed: int, used: bool) -> None:
        self.nodes, self.seed, self.none = nodes, seed, nodes.raw[:0]
        self.used = used and len(nodes.scales) < nodes.dim

    def _ends(self, count: int, seed: int) -> Tensor:
        return self.nodes.scores.fold(self.nodes.plain.measure.sample(count, seed, "sobol"))

    def _points(self, rows: Tensor, places: tuple[float, ...], count: int) -> Tensor:
        """The raw coordinates at ``places`` on the first ``count`` rays from each of ``rows``."""
        nodes = self.nodes
        origins = nodes.scores.fold(nodes.X[rows])[:, None, None]
        steps = self._ends(count, self.seed + 2).unsqueeze(-2) - origins
        steps[..., [scale.column for scale in nodes.scales]] = 0
        X = origins + steps * steps.new_tensor(places).unsqueeze(-1)
        return nodes.plain(X.flatten(end_dim=-2)).view(*X.shape[:-1], -1)

    @cached_property
    def _origin(self) -> Tensor:
        """The highest node from which a ray has begun, if any has."""
        order = self.nodes.search_depth.argsort(stable=True)
        if not self.used:
            return order[:0]
        firsts = self._points(order, _MODES.places[:1], 1)[:, 0, 0]
        return order[self.nodes.find(firsts) >= 0][:1]

    def missing(self, count: int) -> Tensor:
        """The coordinates that the first ``count`` rays from the best peak still lack."""
        if not (count and self.used):
            return self.none
        depth = self.nodes.search_depth
        origin = self._origin[depth[self._origin] < _MODES.low * self.nodes.bulk]
        origin = origin if len(origin) else depth.argmin(0, keepdim=True)
        Z = self._points(origin, _MODES.places, count).flatten(end_dim=-2)
        check = self._points(origin, (_MODES.check,), 1)[0, 0]
        return self.nodes.values_at(torch.cat([Z, check]))[1]

    def _falls(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the log-likelihood and of the posterior, along lines of rows from the origin."""
        rows = torch.cat([self._origin.expand(len(rows), 1), rows], -1)
        own, prior = (t.view(rows.shape) for t in self.nodes.likelihoods(rows.flatten()))
        falls = own[:, :1] - own.where(own > -FLOOR, torch.nan)
        return falls, falls + prior[:, :1] - prior

    @cached_property
    def seen(self) -> RayStatistics:
        if not len(self._origin):
            return RayStatistics()
        nodes, points = self.nodes, self._points(self._origin, _MODES.places, 2 * _MODES.rays)[0]
        rows = nodes.find(points.flatten(end_dim=-2)).view(len(points), -1)
        rows = rows[((rows >= 0) & (rows < len(nodes.X))).all(-1)]
        if not len(rows):
            return RayStatistics()
        falls, joint = self._falls(rows)
        rises = (falls.cummax(-1).values - falls).minimum(joint.cummax(-1).values - joint)
        end = joint[:, -1].nan_to_num(torch.inf).sort().values[(len(rows) - 1) // 3]
        valleys = int((rises > _MODES.valley + nodes.blur).any(-1).sum())
        slopes = falls.diff() / falls.new_tensor([0, *_MODES.places]).diff()
        concave = not (slopes.diff() < -_MODES.valley - 10 * nodes.blur).any()
        return RayStatistics(len(rows), valleys, self._is_polynomial(rows[0]), end.item(), concave)

    def _is_polynomial(self, rows: Tensor) -> bool:
        """Whether the quartic through the origin and a ray's values predicts one more."""
        nodes, places = self.nodes, (0, *_MODES.places, _MODES.check)
        extra = nodes.values_at(self._points(self._origin, places[-1:], 1)[0, 0])[0]
        if extra is None or not len(extra):
            return False
        values = nodes.Y[torch.cat([self._origin, rows, extra])] - nodes.Y[self._origin]
        powers = values.new_tensor([[t**k for k in range(5)] for t in places])
        guess = powers[-1] @ torch.linalg.solve(powers[:-1], values[:-1])
        return bool((guess - values[-1]).abs() < 1e-7 * values.abs().max())

    def _transect(self, index: int) -> Tensor:
        """Its raw coordinates, as far as they lie within the prior and on the peak's side."""
        nodes, origin = self.nodes, self.nodes.Z[self._origin]
        way = nodes.plain(self._ends(index + 1, self.seed + 3)[-1:]) - origin
        way[:, [scale.axis for scale in nodes.scales]] = 0
        way /= way.norm()
        room = (origin.abs().clamp_min(TUNING.prior_reach - 0.5) - origin * way.sign()) / way.abs()
        length = room.nan_to_num(torch.inf).min().clamp(0.5, _MODES.length)
        Z = origin + length * way * torch.linspace(0, 1, _MODES.nodes + 1).to(way)[1:, None]
        X = nodes.plain.points(Z)
        return Z[(nodes.scores.fold(X) == X).all(-1).cumprod(0).bool()]

    @cached_property
    def ripples(self) -> Ripples:
        """A sequential test on the inflections of the depth's logarithm.

        A curve that steepens and levels off has one or two.
        """
        number = excess = 0
        while self.seen.number and not self.seen.polynomial and number < _MODES.transects:
            rows, unasked = self.nodes.values_at(self._transect(number))
            if rows is None:
                return Ripples(number, excess, unasked)
            falls = self._falls(rows[None])[0][0]
            falls = falls[falls.isfinite()]
            sizes = falls - falls.min() + falls.abs().median() / 10 + 1
            bends, blur = sizes.log().diff(n=2), self.nodes.blur * 6**0.5
            signs = bends[bends.abs() > _MODES.bend + blur / sizes[1:-1]].sign()
            number, excess = number + 1, excess + int((signs.diff() != 0).sum()) - 2
            concave = (falls.diff(n=2) > -_MODES.valley - blur).all() and self.seen.concave
            if abs(excess) >= _MODES.decisive or (concave and excess < 0):
                break
        return Ripples(number, excess, self.none)
