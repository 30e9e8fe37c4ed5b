"""Single nodes far out in the tails, where no fit can vouch for the function.

A simulator may change its regime at three or four standard deviations, with values so large that
they decide the integral. Nothing in the bulk foretells that, so the Bayes risk never asks for a
node there. A scout goes anyway. If its value is a surprise, a fit would take it for a narrow spike,
so the gap behind it gets nodes too, and until then counts in the interval.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.design.acquisition.space import nearest
from pn_torch.discrepancy.reach import growth
from pn_torch.gp.repeats import is_new
from pn_torch.inference.posterior import Fitted
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, tail_mass
from pn_torch.methods.dense.inference import TableFit
from pn_torch.tensors import TINY, sum_of

# A scout's normal score. A node within the second number of it does as well.
_FAR, _NEAR_ENOUGH = 4.3, 0.4

# Beyond this score, a value is too rare for the other nodes to vouch for it.
_OUTER = 3.2

# A scout must pass the outermost node by this share of its input's usual range.
_FURTHER = 0.1

# An input that has kept one sign may have to. A scout keeps this share of its least size so far.
_KEPT = 0.25

# The scores of a scout's other inputs are this share of a draw's.
_OTHERS = 0.5

# What hides in a tail is taken to be so many times the input's effect, which is at least this share
# of the values' spread.
_HIDDEN, _LEAST_EFFECT = 4.0, 0.1

# A rise is steep if it outruns this power of its input.
_STEEP = 4.0

# Hyperparameters bend to suit a lone steep rise, so its residual may be so many times too small.
_FLATTERED = 20.0

# Far out in a heavy tail any miss exceeds the bulk's spread. One below this share is no surprise.
_FORESEEN = 0.02

# The standard deviation of what surprising tails add to an integral, as a share of it.
_ACROSS = 0.25

# The gap behind a surprise is open while it is wider than this, and gets nodes at these shares.
_OPEN_GAP, _INSIDE = 0.5, (0.35, 0.7)


class Surprise(NamedTuple):
    """An outer node towards which the values rise steeply, and more than the others foretell.

    Attributes:
        input: The input in which it is far out.
        gap: The normal scores of the next node on that side, and of its own.
        sizes: The ``k`` amounts by which its values surprised, or 0 for those that were foreseen.
    """

    input: int
    gap: Tensor
    sizes: Tensor

    @property
    def is_open(self) -> bool:
        """Whether the gap is wide, and near enough to have any mass."""
        inner, outer = self.gap.abs().tolist()
        return inner + _OPEN_GAP < outer < _FAR + _NEAR_ENOUGH


def are_outer(measure: Measure, X: Tensor) -> Tensor:
    """Flags for the ``n x d`` nodes that lie far out in a tail."""
    return ((measure.standardize(X).abs() > _OUTER) & normal_inputs(measure)).any(-1)


def surprises(fitted: Fitted, measure: Measure, taken: Tensor) -> Iterator[Surprise]:
    """Those among a fit's values. Their gaps end at any of the nodes ``taken``."""
    X, Y, latent = fitted.data.X, fitted.data.Y, fitted.best.hypothesis.values
    outer = are_outer(measure, X)
    if not (rows := outer.nonzero()[:, 0].tolist()) or outer.all():
        return
    Z, others = (measure.standardize(nodes) * normal_inputs(measure) for nodes in (X, taken))
    bulk = latent[:, ~outer]
    spread = (bulk - bulk.median(-1, keepdim=True).values).abs().quantile(0.9, -1)
    slopes, sizes = fitted.warp.slope(Y).abs(), (Y - Y.median(0).values).abs()
    for row in rows:
        z = Z[row, i := int(Z[row].abs().argmax())]
        along = z.sign() * Z[:, i]
        inner = along <= z.abs()
        own = max(growth(along[inner], x[inner]) for x in (X[:, i], along))
        steep = z.new_tensor([growth(along[inner], y) for y in Y[inner].mT]) > _STEEP * own
        misses = _FLATTERED * fitted.errors.residuals[:, row].abs()
        least = spread.maximum(_FORESEEN * sizes[row] / slopes[row])
        if (unforeseen := steep & (misses > least)).any():
            along = z.sign() * others[:, i]
            gap = torch.stack([z.sign() * along.where(along < z.abs() - 1e-6, 0).max(), z])
            yield Surprise(i, gap, sizes[row].minimum(misses * slopes[row]) * unforeseen)


def is_surprised(fit: TableFit) -> bool:
    """Whether the function is of another kind far out than in the bulk."""
    return any(next(surprises(g.fitted, fit.probability, fit.X), None) for g in fit.groups)


def surprise_error(found: Sequence[Surprise], outer: Tensor, dim: int) -> Tensor:
    """The ``k`` standard deviations that some surprises add to an integral.

    Behind an open gap, the rise may begin halfway. With several inputs, so few nodes cannot show
    how it varies along the others, so a share of the integral's ``outer`` part is in doubt too.
    """
    behind = sum_of(each.is_open * each.sizes * tail_mass(each.gap.mean().abs()) for each in found)
    surprised = torch.stack([each.sizes for each in found]).any(0) & (dim > 1)
    return (behind / 2).hypot(_ACROSS * surprised * outer)


@torch.no_grad()
def scouts(fit: TableFit, taken: Tensor, count: int, seed: int) -> Tensor:
    """At most ``count`` nodes: behind the surprises, and then in the tails that could hide most."""
    measure, X = fit.probability, taken
    for group in fit.groups:
        found = surprises(group.fitted, measure, X)
        for i, gap, _ in [surprise for surprise in found if surprise.is_open]:
            # Nodes on one line would vouch for each other, and say nothing of what lies beside it.
            Z = measure.standard().sample(len(_INSIDE), seed + len(X), "sobol")
            Z[:, i] = gap[0].lerp(gap[1], gap.new_tensor(_INSIDE))
            X = torch.cat([X, measure.unstandardize(Z)])
    X = nearest(measure, torch.cat([X[len(taken) :], _in_tails(fit, X, seed)]))
    return X[is_new(X, taken)][:count]


def _in_tails(fit: TableFit, taken: Tensor, seed: int) -> Tensor:
    """A scout for each tail whose stake exceeds the integral's error, the largest stake first.

    The stake is the mass beyond the last node, times what may hide there.
    """
    measure, normal = fit.probability, normal_inputs(fit.probability)
    if not len(inputs := normal.nonzero()[:, 0].repeat_interleave(2)):
        return taken[:0]
    ends = torch.arange(len(inputs), device=inputs.device)
    sides = (2 * (ends % 2) - 1).to(taken)
    outermost, rows = (sides * measure.standardize(taken)[:, inputs]).max(0)
    Z = measure.standard().sample(len(inputs), seed, "sobol")
    Z = Z.where(~normal, _OTHERS * Z)
    inner = measure.unstandardize(Z.index_put((ends, inputs), 0 * sides))
    X = measure.unstandardize(Z.index_put((ends, inputs), _FAR * sides))
    lower, upper = taken.aminmax(dim=0)
    X = X.maximum((_KEPT * lower).where(lower > 0, -torch.inf))
    X = X.minimum((_KEPT * upper).where(upper < 0, torch.inf))

    steps = sides * (X[ends, inputs] - taken[rows, inputs])
    ranges = 2 * fit.charts.own.lengthscale[inputs] / measure.dim**0.5
    is_open = (outermost < _FAR - _NEAR_ENOUGH) & (steps > _FURTHER * ranges)
    stakes, order = (_HIDDEN * tail_mass(outermost) * _effects(fit, X, inner) * is_open).sort()
    return X[order[stakes > 1].flip(0)]


def _effects(fit: TableFit, X: Tensor, inner: Tensor) -> Tensor:
    """The predicted change from ``inner`` to ``X`` over the integral's error: the largest."""
    effects = torch.full_like(X[:, 0], 0.0 if fit.groups else 1 / TINY**0.5)
    for _, fitted, _ in fit.groups:
        Y = fitted.data.Y
        residuals = fitted.errors.residuals.mT * fitted.warp.slope(Y)
        error = residuals.abs().quantile(0.75, 0) / len(Y) ** 0.5 + TINY
        changes = (fitted.mean(X) - fitted.mean(inner)).abs() + _LEAST_EFFECT * Y.std(0)
        effects = effects.maximum((changes / error).nan_to_num(0).amax(-1))
    return effects
