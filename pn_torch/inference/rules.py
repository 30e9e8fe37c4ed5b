"""Sums over points that stand for a measure, where a posterior has no closed form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Atom
from pn_torch.measures import BATCHES, Draws, Empirical, Measure, Uniform, batch_error
from pn_torch.measures.categorical import evened, label_weights
from pn_torch.measures.scores import LARGEST_SCORE, normal_inputs, scored, tail_mass
from pn_torch.tensors import EPS, TINY

# Differs from any seed that a user would choose for the nodes.
_SEED = 2**40

# In d normal scores, points are drawn 1 + _WIDENING / d^(3/4) times wider than they are wanted.
_WIDENING = 0.6

# A point that a rule must get past lies at most so many of its standard deviations out.
_PAST = 2.2

# The points of each pass that moves the scores towards a function's mass, and the passes.
_PILOT, _PASSES = 512, 2

# A peak's rule starts with the nearest node at most so many widths away.
_RESOLVED = 4.0

# The order of the Gauss rule on each panel of a line, at most.
_ORDER = 8

# The step of a central difference, as a share of the nodes' range. The rough part of an error has
# no derivative, so this is also the scale on which its slope is measured.
_STEP = 5e-3

# A finite measure with more inputs than this is a pool.
_FEW_FEATURES = 6


def is_same(first: Measure, second: Measure) -> bool:
    """Whether two measures are one. A user's class may hold parameters that are no tensors."""
    if first is second or not first.matches(second):
        return first is second
    return first.sample(4, 0).allclose(second.sample(4, 0), rtol=1e-12, atol=0)


def is_pool(measure: Measure) -> bool:
    """Whether this is a table with many features, whose nodes are a balanced subset of its rows."""
    table = isinstance(measure, Empirical) and not isinstance(measure, Draws)
    return table and measure.dim > _FEW_FEATURES


def gathers(measure: Measure) -> bool:
    """Whether the points of its rules can gather around a peak."""
    return bool(normal_inputs(scored(measure)).all())


class Focus(NamedTuple):
    """Where a function varies.

    Attributes:
        along: Maps ``t x d`` points to the few nearly linear coordinates on which it depends most.
        peak: ``2 x d``: the centre of a peak, and the point one width from it in each input.
    """

    along: Callable[[Tensor], Tensor] | None = None
    peak: Tensor | None = None


class Rule(NamedTuple):
    """``N x d`` points with ``N`` weights that sum to 1.

    Attributes:
        sampled: Whether the points are a Sobol sequence, whose every beginning is a rule too.
    """

    points: Tensor
    weights: Tensor
    sampled: bool

    def first(self, size: int) -> Rule:
        """A coarser rule of ``size`` points, if this one is sampled."""
        weights = self.weights[:size]
        return Rule(self.points[:size], weights / weights.sum(), True) if self.sampled else self

    def error(self, values: Tensor) -> Tensor:
        """A ``... x r`` root of the variance of the rule's sum of ``... x N`` values."""
        if not self.sampled:
            return values[..., :0]
        pairs = zip(values.tensor_split(BATCHES, -1), self.weights.tensor_split(BATCHES))
        return batch_error(torch.stack([part @ w / w.sum() for part, w in pairs], -1), -1)

    def thinned(self, importance: Tensor, size: int) -> Rule:
        """About ``size`` of the points, denser where ``N`` values of ``importance`` are larger.

        Each place keeps a beginning of the sequence, so the points stay even there.
        """
        mass = importance * self.weights
        if len(mass) <= size or not self.sampled:
            kept = mass.topk(min(size, len(mass))).indices.sort().values
            return Rule(self.points[kept], self.weights[kept], False)
        chance = mass * (size / mass.sum().clamp_min(TINY))
        for _ in range(4):  # what is cut off at 1 goes to the others
            chance = chance.clamp_max(1) * (size / chance.clamp_max(1).sum().clamp_min(TINY))
        chance = chance.clamp(size / len(mass) / 16, 1)
        kept = torch.arange(len(mass), device=mass.device) + 0.5 < len(mass) * chance
        return Rule(self.points[kept], (self.weights / chance)[kept], False)

    def as_measure(self) -> Empirical:
        return Empirical(self.points, self.weights)


def inner_rule(
    measure: Measure,
    nodes: Tensor,
    size: int,
    magnitude: Callable[[Tensor], Tensor] | None = None,
    seed: int = 0,
    scrambles: int = 1,
    past: Tensor | None = None,
    focus: Focus = Focus(),  # noqa: B008  (it is immutable)
) -> Rule:
    """A rule of at most about ``size`` points for a function that was fitted at ``nodes``.

    A small finite measure is its own rule. A line gets Gauss rules between the nodes' normal
    scores, which reach any jump or pole that the nodes have. Anything else gets Sobol points.

    Args:
        measure: A probability measure.
        nodes: ``n x d`` points.
        size: The number of points.
        magnitude: Maps ``t x d`` points to ``t`` sizes of the function. Any normal scores of the
            measure are then drawn where most of its integral lies, and weighted back.
        seed: Scrambles the points.
        scrambles: The number of independent sets. Batches of one set can share an error.
        past: ``t x d`` points far out, beyond which the rule should still have some of its own.
        focus: Normal scores are turned along its coordinates, which get the first and best of the
            Sobol points' own. Or the points gather around its peak.
    """

    def sobol(own: Measure) -> Tensor:
        seeds = range(_SEED + seed * scrambles, _SEED + (seed + 1) * scrambles)
        return torch.cat([own.sample(size // scrambles, each, "sobol") for each in seeds])

    if isinstance(measure, Empirical) and len(measure.points) <= size:
        return Rule(measure.points, measure.weights, False)
    if (even := evened(measure)) is not measure:  # a rare label may hold much of an integral
        points, weights, _ = inner_rule(even, nodes, size, magnitude, seed, scrambles, past, focus)
        weights = weights * label_weights(measure, points) / label_weights(even, points)
        return Rule(points, weights / weights.sum(), True)
    if measure.dim == 1 and normal_inputs(line := scored(measure)).all():
        return _line_rule(line, nodes, size)
    if focus.peak is not None and gathers(measure):
        U = sobol(Uniform(0 * nodes[0], 1))
        return _peak_rule(scored(measure), focus.peak, nodes, U, magnitude)
    normal = normal_inputs(measure)
    if not normal.any():
        points = sobol(measure)
        return Rule(points, torch.full_like(points[:, 0], 1 / size), True)

    draws, axes, free = sobol(measure.standard()), None, normal
    if focus.along is not None:
        axes, free = _axes(measure, draws[:_PILOT], normal, focus.along)
    widening = torch.full_like(draws[0], 1 + _WIDENING / float(free.sum()) ** 0.75)
    if past is not None:
        scores = measure.standardize(past)
        widening = widening.maximum(
            (scores if axes is None else scores @ axes).abs().amax(0) / _PAST
        )

    def moved(Z: Tensor, mean: Tensor, stddev: Tensor) -> tuple[Tensor, Rule]:
        there = torch.where(free, mean + widening * stddev * Z, Z)
        weights = ((Z.square() - there.square()).sum(-1) / 2).softmax(0)
        points = measure.unstandardize(there if axes is None else there @ axes.mT)
        return there, Rule(points, weights, True)

    mean, stddev = torch.zeros_like(draws[0]), torch.ones_like(draws[0])
    for _ in range(_PASSES if magnitude else 0):
        assert magnitude is not None
        Z, pilot = moved(draws[:_PILOT], mean, stddev)
        shares = pilot.weights * magnitude(pilot.points) + TINY
        shares = shares / shares.sum()
        trust = 1 / (1 + free.sum() * shares.square().sum())  # few effective points say little
        mean = trust * (shares @ Z)
        stddev = (1 + trust * (shares @ (Z - mean).square() - 1)).clamp_min(1).sqrt()
    return moved(draws, mean, stddev)[1]


def around(center: Tensor, width: Tensor, U: Tensor) -> tuple[Tensor, Tensor]:
    """Points of the unit cube, as many at each scale of distance from its ``center``, and weights.

    Each of the ``N x d`` uniform points ``U`` goes to center + width sinh(t), for a t linear in it.
    """
    width = width.clamp_min(EPS**0.75)
    T = (-center / width).asinh().lerp(((1 - center) / width).asinh(), U)
    return (center + width * T.sinh()).clamp(TINY, 1 - EPS), T.cosh().log().sum(-1).softmax(0)


def _peak_rule(
    chart: Measure,
    peak: Tensor,
    nodes: Tensor,
    U: Tensor,
    magnitude: Callable[[Tensor], Tensor] | None,
) -> Rule:
    """The rule :func:`around` a peak, at the multiple of its width with the least variance."""
    top, beside = tail_mass(-chart.standardize(peak))

    def rule(width: Tensor, U: Tensor) -> tuple[Tensor, Rule]:
        there, weights = around(top, width, U)
        return there, Rule(chart.unstandardize(torch.special.ndtri(there)), weights, True)

    # A fitted width says nothing far below the nodes' own distance, and would starve the bulk.
    width = (beside - top).abs() + EPS
    nearest = ((tail_mass(-chart.standardize(nodes)) - top).abs() / width).amax(-1).min()
    width = (width * (nearest / _RESOLVED).clamp_min(1)).clamp_max(1)
    for _ in range(_PASSES if magnitude else 0):
        assert magnitude is not None
        there, pilot = rule(width, U[:_PILOT])
        widths = width * 2 ** torch.arange(-2, 5).to(width)[:, None, None]
        spans = (top / widths).asinh() + ((1 - top) / widths).asinh()
        inverse_densities = (spans * widths.hypot(there - top)).prod(-1)
        sizes = magnitude(pilot.points)
        width = widths[
            (inverse_densities @ (pilot.weights * (sizes / sizes.max()) ** 2)).argmin(), 0
        ]
    return rule(width, U)[1]


def _axes(
    measure: Measure, Z: Tensor, normal: Tensor, along: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """A ``d x d`` rotation of the ``normal`` scores, and flags for its columns ``along``."""
    t, rows = along(measure.unstandardize(Z)), normal.nonzero()[:, 0]
    slopes = (Z - Z.mean(0)).pinverse() @ t
    axes = torch.eye(len(normal)).to(Z)
    axes[rows.unsqueeze(-1), rows] = torch.linalg.qr(slopes[rows], mode="complete")[0]
    return axes, normal & (normal.cumsum(0) <= t.shape[-1])


def stencil(atom: Atom, nodes: Tensor, rule: Callable[[Measure], Rule]) -> tuple[Tensor, Tensor]:
    """``[batch] x n x N x d`` points and ``N`` weights, whose sums stand for an atom's rows.

    An integral becomes its ``rule``, and a derivative a central difference.
    """
    X, weights = atom.X.unsqueeze(-2), atom.X.new_ones(1)
    if atom.measure is not None:
        points, weights, _ = rule(atom.measure)
        X = atom.at(points).X.unflatten(-2, (-1, len(points)))
    for i, order in enumerate(atom.order):
        for _ in range(order):
            lower, upper = nodes[:, i].aminmax()
            step = torch.zeros_like(nodes[0])
            step[i] = _STEP * (upper - lower if upper > lower else 1.0)
            X = torch.cat([X + step, X - step], -2)
            weights = torch.cat([weights, -weights]) / (2 * step[i])
    return X, weights


def _line_rule(line: Measure, nodes: Tensor, size: int) -> Rule:
    scores = line.standardize(nodes)[:, 0].sort().values
    scores = scores[:: math.ceil(3 * len(scores) / size) or 1]
    steps = torch.arange(-LARGEST_SCORE, LARGEST_SCORE + 1).to(scores)
    edges = torch.cat([scores.clamp(steps[0], steps[-1]), steps]).unique()
    order = min(max(size // len(edges), 2), _ORDER)
    offsets, weights = map(edges.new_tensor, np.polynomial.legendre.leggauss(order))
    half = edges.diff().unsqueeze(-1) / 2
    z = (edges[:-1, None] + half * (1 + offsets)).flatten()
    weights = (half * weights).flatten() * (-z * z / 2).exp()
    return Rule(line.unstandardize(z.unsqueeze(-1)), weights / weights.sum(), False)
