"""A 1-D distribution with a density, and its quadrature rule."""

from __future__ import annotations

import copy
import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pn_torch.measures.base import Measure, panel_rule
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.interpolated import Interpolated
from pn_torch.measures.laws import Law, probing
from pn_torch.measures.scores import tail_mass
from pn_torch.tensors import EPS, on_host

# Mass beyond this many normal standard deviations (1e-15) joins the end panels of the rule.
_TAIL = 7.9

# Normal scores are tried out to here (1e-138), at this spacing, and must come back this closely.
_FARTHEST, _STEP, _ROUND_TRIP = 25, 0.125, 1e-4

# Up to this score the CDF loses under three digits to rounding, and one call serves all points.
_UPPER = 3.0

# From so many points on, those with scores up to this size come from a table.
_MANY, _TABULATED = 512, 6.0


class Continuous(Measure):
    """A 1-D probability measure with a density. :func:`as_measure` makes these.

    Its standard coordinate is the normal score z = Phi^-1(F(x)), which is accurate in both
    tails and clamped to :attr:`score_range`. Its ``bounds`` are the quantiles at z = -5 and 5.
    """

    dim = 1

    def __init__(self, law: Law, device: torch.device | None = None) -> None:
        self.law = law
        self.shift = torch.zeros(1, dtype=torch.float64, device=device)
        self.scale = torch.ones_like(self.shift)
        self._found: dict[str, Any] = {}
        with probing():
            self._knots, self._masses = _panels(law, self.shift)

    def __repr__(self) -> str:
        return repr(self.law)

    @property
    def bounds(self) -> Tensor:
        return self.unstandardize(self.shift.new_tensor([[-5.0], [5.0]]))

    @property
    def device(self) -> torch.device:
        return self.shift.device

    def from_unit(self, U: Tensor) -> Tensor:
        return self.shift + self.scale * self.law.draw(U).clamp(*self._knots[[0, -1]])

    def standard(self) -> Measure:
        return Gaussian.centered(torch.ones_like(self.shift)).named(self.names)

    @property
    def support(self) -> tuple[float, float]:
        """The ends of the interval on which the distribution lives, which may be infinite."""
        lower, upper = (self.shift.item() + self.scale.item() * x for x in self.law.support)
        return lower, upper

    @property
    def score_range(self) -> tuple[float, float]:
        """The normal scores, at most 25 in size, between which the two maps invert each other.

        Their points are finite and strictly inside the support. What ends the range is rounding,
        as next to an end of the support other than 0, or the distribution's own functions.
        """
        return self._ends[0]

    @property
    def _ends(self) -> tuple[tuple[float, float], list[float]]:
        """The :attr:`score_range` and the law's points there, found once for all copies."""
        if "ends" not in self._found:
            scores = self._probe()
            with probing():
                self._found["ends"] = (
                    scores,
                    _point(self.law, self.shift.new_tensor(scores)).tolist(),
                )
        return self._found["ends"]

    def _probe(self) -> tuple[float, float]:
        z = torch.arange(-_FARTHEST, _FARTHEST + _STEP, _STEP, dtype=torch.float64)
        good, (lower, upper) = torch.zeros_like(z, dtype=torch.bool), self.support
        # From the centre outwards, because some functions raise, or are slow, where they fail.
        for near, far in ((-1, 5), (5, 10), (10, 15), (15, _FARTHEST)):
            for side in (z <= 0, z > 0):
                band = side & (near < z.abs()) & (z.abs() <= far)
                if near > 0 and not good[side & (z.abs() == near)]:
                    continue
                with probing() as warned, suppress(ArithmeticError, ValueError, RuntimeError):
                    X = self.shift + self.scale * _point(self.law, z[band].to(self.device))
                    back = _score(self.law, (X - self.shift) / self.scale).cpu()
                    inside = ((lower < X) & (X < upper)).cpu()
                    # SciPy's solvers warn where they give up.
                    if near < 0 or not any(w.category is RuntimeWarning for w in warned):
                        good[band] = inside & ((back - z[band]).abs() <= _ROUND_TRIP)
        return _main_run(z, good, self.law)

    def standardize(self, X: Tensor) -> Tensor:
        x = (X - self.shift) / self.scale
        (lowest, highest), (first, last) = self._ends
        with torch.no_grad():
            inside = x.clamp(first, last)
            z = _score(self.law, inside).clamp(lowest, highest)
            z = z.masked_fill(x <= first, lowest).masked_fill(x >= last, highest)
        return z + self._slope(inside, z) * (x - x.detach()) if x.requires_grad else z

    def unstandardize(self, Z: Tensor) -> Tensor:
        with torch.no_grad():
            z = Z.clamp(*self.score_range)
            x = self._points(z).clamp(*self._ends[1])
        if Z.requires_grad:
            x = x + (Z - Z.detach()) / self._slope(x, z)
        return self.shift + self.scale * x

    def _points(self, z: Tensor) -> Tensor:
        """The law's points at scores. A quantile may take a search, so many are interpolated."""
        if z.numel() < _MANY:
            return _point(self.law, z)
        if "table" not in self._found:
            ends = max(self.score_range[0], -_TABULATED), min(self.score_range[1], _TABULATED)
            with probing():
                table = Interpolated(lambda at: on_host(_point(self.law, z.new_tensor(at))), *ends)
            self._found["table"] = table
        x = self._found["table"](z)
        if (rest := x.isnan()).any():
            x[rest] = _point(self.law, z[rest])
        return x

    def log_density(self, x: Tensor) -> Tensor:
        """The logarithm of the density at each entry of ``x``."""
        lower, upper = self.support
        inside = self.law.log_density((x - self.shift) / self.scale) - self.scale.log()
        return inside.masked_fill((x < lower) | (x > upper), -math.inf)

    def _slope(self, x: Tensor, z: Tensor) -> Tensor:
        """dz/dx, which SciPy's functions do not carry."""
        log_slope = self.law.log_density(x).detach() + z * z / 2
        return log_slope.clamp(-700, 700).exp() * math.sqrt(2 * math.pi)

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        new = copy.copy(self)
        new._found = {}  # rounding differs in the new place
        new.shift, new.scale = shift + scale * self.shift, scale * self.scale
        return new

    def moments(self, powers: Tensor) -> Tensor:
        nodes, weights = self.rule(self.shift[:0])
        values = nodes**powers
        total = values @ weights
        for side, panel in ((0, slice(16)), (-1, slice(-16, None))):
            counted = values[:, panel] @ weights[panel] / weights[panel].sum()
            total = total + self._beyond(powers, side, counted.detach())
        return total

    def _beyond(self, powers: Tensor, side: int, counted: Tensor) -> Tensor:
        """What a heavy tail adds to the values ``counted`` for it by the rule, if finite."""
        end = self.score_range[side]
        if math.isfinite(self.law.support[side]) or abs(end) < _TAIL + 1:
            return self.shift.new_zeros(len(powers))
        z, weights = panel_rule(torch.linspace(_TAIL, abs(end), 7).to(self.shift))
        with torch.no_grad():
            x = self.unstandardize(math.copysign(1, end) * z)
            terms = (x**powers - counted.unsqueeze(-1)) * weights * (-z * z / 2).exp()
        converged = terms[:, -1].abs() < 1e-6 * terms.sum(-1).abs()
        return torch.where(converged, terms.sum(-1), 0) / math.sqrt(2 * math.pi)

    def knots(self) -> Tensor:
        return self.shift + self.scale * self._knots

    def rule(self, cuts: Tensor) -> tuple[Tensor, Tensor]:
        nodes, weights = panel_rule(self._knots, (cuts - self.shift) / self.scale)
        # Rules with different cuts share most of their panels, and a density may be slow.
        panels = nodes.reshape(-1, 16)
        distinct, which = panels[:, 0].unique(return_inverse=True)
        rows = which.new_empty(len(distinct)).scatter_(0, which, torch.arange(len(which)).to(which))
        log_density = self.law.log_density(panels[rows]).clamp(-600, 600)[which].view_as(nodes)
        raw = weights * log_density.detach().exp()
        # Giving each panel its exact mass absorbs the error at a singular end of the density.
        panel = torch.bucketize(nodes, self._knots[1:-1])
        totals = raw.new_zeros(*raw.shape[:-1], len(self._masses)).scatter_add(-1, panel, raw)
        weights = raw * (self._masses / totals.clamp_min(1e-300)).gather(-1, panel)
        return self.shift + self.scale * nodes, weights * (log_density - log_density.detach()).exp()


def _score(law: Law, x: Tensor) -> Tensor:
    z = torch.special.ndtri(law.probability(x).clamp(0, 1))
    if (high := z > _UPPER).any():
        z[high] = -torch.special.ndtri(law.probability(x[high], upper=True).clamp(0, 1))
    return z


def _point(law: Law, z: Tensor) -> Tensor:
    x = law.quantile(tail_mass(-z.clamp_max(_UPPER)))
    if (high := z > _UPPER).any():
        x[high] = law.quantile(tail_mass(z[high]), upper=True)
    return x


def _main_run(z: Tensor, good: Tensor, law: Law) -> tuple[float, float]:
    """The ends of the most probable run of good scores. It may bridge a pole in the bulk."""
    if good.sum() < 2:
        raise ValueError(f"{law} is too narrow for its location: its values round to one another.")
    between = (z[good][0] < z) & (z < z[good][-1])
    good = good | (between & (z.abs() < 2))
    runs = (~good).cumsum(0)
    masses = torch.bincount(runs, weights=good * (-z * z / 2).exp())
    scores = z[good & (runs == masses.argmax())]
    return scores[0].item(), scores[-1].item()


def _panels(law: Law, like: Tensor) -> tuple[Tensor, Tensor]:
    """Knots between which 16 Gauss nodes resolve the density, and the mass of each panel."""
    knots = _point(law, torch.linspace(-_TAIL, _TAIL, 41).to(like))
    spread = knots[23] - knots[17]
    if not spread > 0:
        raise ValueError(f"{law} has no spread or has invalid parameters.")
    knots = torch.cat([knots[knots.isfinite()], like.new_tensor(law.breaks)]).unique()
    # Stay inside the support, where the density is finite, and keep panels wider than rounding.
    knots[0], knots[-1] = knots[0].nextafter(knots[-1]), knots[-1].nextafter(knots[0])
    knots = torch.cat([knots[:1], knots[1:][knots.diff() > 256 * EPS * knots[1:].abs()]])
    for _ in range(40):
        nodes, weights = panel_rule(knots)
        measured = (weights * law.log_density(nodes).exp()).view(len(knots) - 1, -1).sum(-1)
        error = (measured - _masses(law, knots)[1:-1]).abs() * (knots.diff() / spread).clamp_max(1)
        coarse = error > 1e-13
        if not coarse.any() or len(knots) > 200:
            break
        knots = torch.cat([knots, (knots[1:] + knots[:-1])[coarse] / 2]).unique()
    return knots, _masses(law, knots[1:-1])


def _masses(law: Law, cuts: Tensor) -> Tensor:
    """The masses into which sorted points cut the line, each from the nearer tail."""
    zero, one = cuts.new_zeros(1), cuts.new_ones(1)
    below = torch.cat([zero, law.probability(cuts), one])
    above = torch.cat([one, law.probability(cuts, upper=True), zero])
    return torch.where(below[:-1] < 0.5, below.diff(), -above.diff()).clamp_min(0)
