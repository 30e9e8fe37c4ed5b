r"""A quantity of one output as a function of the decision, to first order in the output.

With the posterior mean :math:`\mu` and points :math:`w_j` that stand for the measure,

.. math:: \rho(f(x, \cdot)) \approx \rho(\mu(x, \cdot)) + \sum_j a_j(x) (f - \mu)(x, w_j).

The slopes a are averaged over the doubt about each value, since that decides which lie in a tail.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor
from torch.special import log_ndtr

from pn_torch.inference.atoms import Atoms
from pn_torch.inference.errors import Belief
from pn_torch.inference.posterior import Posterior
from pn_torch.measures.scores import tail_mass
from pn_torch.methods.decisions.problem import Goal, Problem
from pn_torch.quantities import ExpectedShortfall, Probability, Quantile
from pn_torch.tensors import EPS, TINY

# A tail with less mass gets points of its own.
_RARE = 0.1

# A finite measure with up to so many points is summed whole.
_WHOLE = 128

# In normal scores, the farthest that points follow a level, and how far they look for it.
_FARTHEST, _USUAL = 6.0, 3.0

# The independent sums behind a score and its error, and how many times smaller the latter are.
_REPLICATES, _COARSER = 4, 4


class Lines(NamedTuple):
    """A score at ``D`` decisions: ``mean``, plus ``D x K`` ``slopes`` times errors at ``points``.

    Attributes:
        nodes: ``D x K x d`` other points on which the score turns, the weightiest first.
    """

    mean: Tensor
    points: Tensor
    slopes: Tensor
    nodes: Tensor

    def rows(self, rows: Tensor | slice) -> Lines:
        return Lines(*(part[rows] for part in self))

    def summed(self, values: Tensor) -> Tensor:
        """From ``... x D K`` values at the points to ``... x D``."""
        return (values.unflatten(-1, self.slopes.shape) * self.slopes).sum(-1)


class Score:
    """What a goal makes of any decision. Larger is better, and a limit is kept above 0.

    A limit on a probability is one on a quantile, which is far more nearly linear in f.

    Args:
        goal: The quantity, and its sign and limit.
        posterior: The belief about its output alone.
        problem: The decisions and the measure.
        seed: Fixes the points.
        atoms: If the belief is about the function behind the output, the map to its values.
    """

    def __init__(
        self,
        goal: Goal,
        posterior: Posterior,
        problem: Problem,
        seed: int,
        atoms: Atoms | None = None,
    ) -> None:
        self.atoms = atoms
        self.goal, self.posterior, self.problem, self.seed = goal, posterior, problem, seed
        self._points: dict[int, Tensor] = {}
        quantity, self.offset = goal.quantity, goal.limit or 0.0
        self.is_event = isinstance(quantity, Probability)
        #: The mass below the quantile on which it turns, if there is one.
        self.level: float | None = None
        if isinstance(quantity, Quantile | ExpectedShortfall):
            self.level = quantity.level
        elif self.is_event and goal.limit is not None:
            self.level, self.offset = 1 - goal.limit, 0.0

    def _depths(self, values: Tensor) -> tuple[Tensor, Tensor | float]:
        """For an event, how far the values lie inside it, and the derivative of that."""
        if not isinstance(event := self.goal.quantity, Probability):
            return values, 1.0
        lower, upper = (
            event.ends(values, values) if self.atoms is None else event.crossings(self.atoms)
        )
        below, above = values - lower, upper - values
        return below.minimum(above), torch.where(below < above, 1.0, -1.0)

    def _is_whole(self, size: int) -> bool:
        finite = self.problem.inputs.finite
        return finite is not None and len(finite.points) <= max(size, _WHOLE)

    def _sample(self, x: Tensor, size: int, doubt: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """About ``size`` points for each decision, their ``D x N`` weights, and the belief there.

        That is ``1 x D x N`` means, and with ``doubt`` a second row of standard deviations.

        For a rare tail, half of the points come from a wide normal. A regression on those gives the
        decision's most probable point in the tail, and the others come from a normal around it.
        """
        inputs = self.problem.inputs

        def at(Z: Tensor) -> tuple[Tensor, Tensor]:
            w = inputs.points(Z.flatten(0, -2)).view(Z.shape)
            X = self.problem.points(x.unsqueeze(-2), w)
            if not doubt:
                return X, self.posterior.mean(X.flatten(0, 1)).view(1, *X.shape[:2])
            band = self.posterior.predict(X.flatten(0, 1))
            return X, torch.stack([band.center, band.scale.nan_to_num(0, 0)]).view(2, *X.shape[:2])

        if inputs.finite is not None and self._is_whole(size):
            X, values = at(inputs.finite.points)
            return X, inputs.finite.weights.expand_as(values[0]), values
        dim, radius = inputs.standard.unit_dim, self._radius()
        if (U := self._points.get(size)) is None:
            U = self._points[size] = inputs.sobol(size, dim, self.seed)
        if not radius:
            X, values = at(inputs.from_unit(U))
            return X, torch.full_like(values[0], 1 / size), values

        def at_scores(scores: Tensor) -> tuple[Tensor, Tensor]:
            U = tail_mass(-scores).clamp(EPS, 1 - EPS).flatten(0, -2)
            return at(inputs.standard.from_unit(U).unflatten(0, scores.shape[:-1]))

        width, (wide, near) = max(1.25, abs(radius) / dim**0.5), torch.special.ndtri(U).chunk(2)
        first, values = at_scores(wide := width * wide)
        basis = torch.cat([wide, torch.ones_like(wide[:, :1])], -1)
        fit = self._depths(values[0])[0] @ torch.linalg.pinv(basis).mT
        steepness = torch.linalg.vector_norm(fit[:, :-1], dim=-1, keepdim=True) + TINY**0.5
        distance = radius if self.level else (-fit[:, -1:] / steepness).clamp(-_FARTHEST, _FARTHEST)
        center = (distance * fit[:, :-1] / steepness).unsqueeze(-2)
        second, others = at_scores(near := center + near)
        scores = torch.cat([wide.expand_as(near), near], -2)
        squares = scores.square().sum(-1)
        ratios = (squares * (1 - width**-2) / 2 - dim * math.log(width)).exp()
        ratios = ratios + ((scores - center / 2) * center).sum(-1).exp()
        return torch.cat([first, second], -2), 2 / (size * ratios), torch.cat([values, others], -1)

    def _radius(self) -> float:
        """The normal score of the tail that needs points of its own, or 0."""
        if self.level is None:
            return _USUAL * self.is_event
        return float(ndtri(self.level)) * (min(self.level, 1 - self.level) < _RARE)

    def _of(self, values: Tensor, weights: Tensor, doubt: Tensor | None) -> tuple[Tensor, Tensor]:
        """The ``D`` quantities; and with the values' standard deviations, ``D x N`` slopes."""
        count, shares = values.shape[-1], weights / weights.sum(-1, keepdim=True)
        if self.level is None and not self.is_event:
            return self._of_any(values, shares[0], doubt is not None)
        exact = self._is_whole(count)
        # The points' own spacing blurs a level too.
        spread = _spread(values, shares) + TINY**0.25
        blur = spread * (1e-2 if exact else count**-0.5 * 2)
        wide = blur if doubt is None else blur.hypot(doubt)
        if self.level is None:
            return _log_odds(values / blur, weights, values / wide, wide / blur, blur)
        side, mass = (1, 1 - self.level) if self.level >= 0.5 else (-1, self.level)
        ordered, order = (side * values).sort(-1, descending=True)
        masses = weights.gather(-1, order).cumsum(-1)

        def between(values: Tensor, start: float, stop: float) -> Tensor:
            edges = masses.clamp(start, stop).index_fill(-1, order.new_tensor([count - 1]), stop)
            own = edges.diff(prepend=torch.full_like(edges[:, :1], start))
            return (values * own).sum(-1) / (stop - start)

        # A quantile is a mean over some points on either side, so that it is smooth in x.
        window = mass * (0.0 if exact else min(0.5, 4 * count**-0.5))
        shift = 1e-8 * mass * side  # the least value with at least the level's mass at or below it
        around = mass - window + shift / 2, mass + window + shift / 2 + abs(shift) / 4
        depths = (side * values - between(ordered, *around).unsqueeze(-1)) / wide
        shown = (
            side * ordered if self.atoms is None else self.atoms(side * ordered[..., None])[..., 0]
        )
        if isinstance(self.goal.quantity, ExpectedShortfall):
            return between(shown, 0, mass), (weights.log() + log_ndtr(depths)).softmax(-1)
        return between(shown, *around), ((weights / wide).log() - depths.square() / 2).softmax(-1)

    def _of_any(self, values: Tensor, weights: Tensor, sloped: bool) -> tuple[Tensor, Tensor]:
        """By autograd. Without a gradient, the mean's slopes stand in."""
        with torch.set_grad_enabled(sloped):
            found = self.goal.quantity.of(values.requires_grad_(sloped), weights)
            found = found.reshape(len(values)).to(values)
            if not (sloped and found.requires_grad):
                return found, weights.expand_as(values)
            slopes = torch.autograd.grad(found.sum(), values)[0].nan_to_num(0, 0, 0)
        return found.detach(), slopes.where(slopes.any(-1, keepdim=True), weights)

    def mean(self, x: Tensor, size: int) -> Tensor:
        """The score of the posterior mean at ``D x d`` decisions, each from ``size`` points."""
        _, weights, (values,) = self._sample(x, size)
        return self.goal.sign * (self._of(self._depths(values)[0], weights, None)[0] - self.offset)

    def lines(self, x: Tensor, size: int, kept: int) -> Lines:
        """The same with its slopes, at the ``kept`` points that stand for all."""
        X, weights, (values, doubt) = self._sample(x, size, doubt=True)
        depths, signs = self._depths(values)
        found, slopes = self._of(depths, weights, doubt)
        rows, thinned = _thinned(signs * slopes, kept)
        # The points that are left out test the sum better than its own.
        last = _thinned((slopes.abs() * doubt + TINY).flip(-1), kept)[0]
        points, nodes = (X.take_along_dim(r[..., None], -2) for r in (rows, X.shape[1] - 1 - last))
        return Lines(
            self.goal.sign * (found - self.offset), points, self.goal.sign * thinned, nodes
        )

    def replicated(self, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The average of several independent :meth:`mean`, and the ``D`` errors of that.

        The errors are those of coarser sums, so that they hold the bias of the blur too.
        """
        seeds = range(self.seed, self.seed + 2 * _REPLICATES)
        copies = [Score(self.goal, self.posterior, self.problem, s, self.atoms) for s in seeds]
        mean = torch.stack([own.mean(x, size) for own in copies[:_REPLICATES]]).mean(0)
        coarse = torch.stack([own.mean(x, size // _COARSER) for own in copies[_REPLICATES:]])
        return mean, (coarse - mean).square().mean(0).sqrt()

    def resolution(self, x: Tensor, size: int) -> Tensor:
        """About the ``D`` errors of :meth:`mean` as a sum, for a quantile or a shortfall."""
        if self.level is None or self._is_whole(size):
            return torch.zeros_like(x[:, 0])
        _, weights, (values,) = self._sample(x, 32)
        return _spread(values, weights / weights.sum(-1, keepdim=True))[:, 0] * 2 * size**-0.75

    def at(self, lines: Lines) -> Belief:
        """The belief at all ``D K`` points."""
        return self.posterior.at(lines.points.flatten(0, 1))

    def variances(self, lines: Lines) -> Tensor:
        """Those of the ``D`` scores."""
        at, slopes = self.posterior.at(lines.points), lines.slopes.unsqueeze(-1)
        found = (slopes.mT @ at.covariance(at, 0) @ slopes)[:, 0, 0]
        return found.nan_to_num(0, 0).maximum((EPS * lines.mean) ** 2 + TINY**0.5)

    def covariance(self, first: Lines, second: Lines) -> Tensor:
        """``D x D'``."""
        matrix = self.at(first).covariance(self.at(second), 0).nan_to_num(0, 0, 0)
        return first.summed(second.summed(matrix).mT).mT

    def quantity(self, scores: Tensor) -> Tensor:
        """The objective's values that have these ``scores``."""
        values = self.goal.sign * scores
        if not self.is_event:
            return values.clamp(*self.goal.quantity.bounds)
        return (values * (values.abs() + (values**2 + 8).sqrt()) / 2).sigmoid()


def _spread(values: Tensor, shares: Tensor) -> Tensor:
    """The ``D x 1`` standard deviations of ``D x N`` values."""
    gaps = values - (shares * values).sum(-1, keepdim=True)
    return (shares * gaps.square()).sum(-1, keepdim=True).sqrt()


def _log_odds(
    depths: Tensor, weights: Tensor, scores: Tensor, widths: Tensor, unit: Tensor
) -> tuple[Tensor, Tensor]:
    """An event's log odds l as l / sqrt(2 + |l|), which is near its normal score, and the slopes.

    The slopes lie where the ``scores`` are small, and add up to that of a common shift.
    """
    with torch.enable_grad():
        shift = torch.zeros_like(unit, requires_grad=True)
        moved = (depths + shift).clamp(-1e6, 1e6)
        inside, outside = ((weights.log() + log_ndtr(s * moved)).logsumexp(-1) for s in (1, -1))
        # Weights that sum to 1 only on average are exact enough on the rarer side alone.
        rarer = inside.minimum(outside).clamp_max(math.log(0.5))
        odds = (rarer - (-rarer.exp()).log1p()) * (outside - inside).sign()
        found = odds / (2 + odds.abs()).sqrt()
        total = torch.autograd.grad(found.sum(), shift)[0].nan_to_num(0, 0, 0) / unit
    places = ((weights / widths).log() - scores.clamp(-1e6, 1e6).square() / 2).softmax(-1)
    return found.detach(), total * places


def _thinned(slopes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``count`` of ``D x N`` points, and slopes that stand for all, by priority sampling.

    Each point's chance is compared with its place in the Sobol sequence, so that the points stay
    even, and near decisions keep the same ones. Source: Duffield, Lund and Thorup (2007).
    """
    places = torch.arange(slopes.shape[-1], device=slopes.device) + 0.5
    priorities, rows = (slopes.abs() / places).topk(min(count + 1, len(places)))
    if len(places) <= count:
        return rows, slopes.gather(-1, rows)
    rows, own = rows[:, :-1], slopes.gather(-1, rows[:, :-1])
    own = own.sign() * own.abs().maximum(len(places) * priorities[:, -1:])
    parts = (
        side * part * (side * slopes).relu().sum(-1, True) / (part.sum(-1, True) + TINY)
        for side, part in ((1, own.relu()), (-1, (-own).relu()))
    )
    return rows, next(parts) + next(parts)
