"""A change of regime far out in a tail, where no fit can vouch for the function.

A simulator may change at three or four standard deviations, with values so large that they decide
the integral. A fit takes one such value for a narrow spike. So the gap behind it needs nodes, and
until it has them counts in the interval.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.discrepancy.controls import left_by
from pn_torch.discrepancy.tail_index import ends
from pn_torch.inference.posterior import Fitted
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, tail_mass
from pn_torch.tensors import sum_of

#: The normal score to which tails are probed. A node within the second number of it does as well.
FAR, NEAR_ENOUGH = 4.3, 0.4

# Beyond this score, a value is too rare for the other nodes to vouch for it.
_OUTER = 3.2

# A rise is steep if it outruns this power of its input.
_STEEP = 4

# A probe of several inputs needs no steep rise if it is missed by so many times the usual.
_LONE = 20.0

# Hyperparameters bend to suit a lone steep rise, so its residual may be so many times too small.
_FLATTERED = 20.0

# Far out in a heavy tail any miss exceeds the bulk's spread. One below this share is foreseen.
_FORESEEN = 0.02

# The standard deviation of what such tails add to an integral, as a share of it.
_ACROSS = 0.25

# The gap behind a change is open while it is wider than this.
_OPEN_GAP = 0.5


class RegimeChange(NamedTuple):
    """An outer node towards which the values rise steeply, and more than the others foretell.

    Attributes:
        input: The input in which it is far out.
        gap: The normal scores of the next node on that side, and of its own.
        sizes: The ``k`` amounts by which its values were missed, or 0 for those that were foreseen.
    """

    input: int
    gap: Tensor
    sizes: Tensor

    @property
    def is_open(self) -> bool:
        """Whether the gap is wide, and near enough to have any mass."""
        inner, outer = self.gap.abs().tolist()
        return inner + _OPEN_GAP < outer < FAR + NEAR_ENOUGH


def are_outer(measure: Measure, X: Tensor, score: float = _OUTER) -> Tensor:
    """Flags for the ``n x d`` nodes that lie beyond a normal ``score`` in an unbounded input."""
    return ((measure.standardize(X).abs() > score) & normal_inputs(measure)).any(-1)


def regime_changes(fitted: Fitted, measure: Measure, taken: Tensor) -> Iterator[RegimeChange]:
    """Those among a fit's values. Their gaps end at any of the nodes ``taken``."""
    X, Y, latent = fitted.data.X, fitted.data.Y, fitted.best.hypothesis.values
    outer = are_outer(measure, X)
    if not outer.any() or outer.all():
        return
    if control := fitted.best.family.setting.control:  # type: ignore[attr-defined]
        Y = left_by(control(X), Y)
        latent = Y.mT / fitted.warp.unit.unsqueeze(-1)
    Z, others = (measure.standardize(nodes) * normal_inputs(measure) for nodes in (X, taken))
    bulk = latent[:, ~outer]
    spread = (bulk - bulk.median(-1, keepdim=True).values).abs().quantile(0.9, -1)
    slopes, sizes = fitted.warp.slope(Y).abs(), (Y - Y.median(0).values).abs()
    misses = _FLATTERED * (residuals := fitted.errors.residuals.mT.abs())
    missed = outer.unsqueeze(-1) & (misses > spread.maximum(_FORESEEN * sizes / slopes))
    for row in missed.any(-1).nonzero()[:, 0].tolist():
        # A probe may be far out in several inputs, any one of which may be the cause.
        far = (Z[row].abs() > Z[row].abs().max() - NEAR_ENOUGH / 2).nonzero()[:, 0].tolist()
        size = sizes[row].minimum(misses[row] * slopes[row]) * missed[row] / len(far)
        # Among many inputs, the others' own effects hide how steep a rise is.
        lone = (residuals[row] > spread.maximum(_LONE * residuals.median(0).values)) & (
            len(far) > 1
        )
        for i, z in zip(far, Z[row, far]):
            inner = z.sign() * Z[:, i] <= z.abs()
            inputs = torch.stack([X[inner, i] - X[:, i].median(), Z[inner, i]], -1) ** _STEEP
            along = z.sign() * Z[inner, i, None]
            powers = ends(along, torch.cat([inputs, Y[inner]], -1), measure.dim > 1).power[0]
            if (unforeseen := size * (lone | (powers[2:] > powers[:2].max()))).any():
                along = z.sign() * others[:, i]
                gap = torch.stack([z.sign() * along.where(along < z.abs() - 1e-6, 0).max(), z])
                yield RegimeChange(i, gap, unforeseen)


def regime_error(found: list[RegimeChange], outer: Tensor, dim: int) -> Tensor:
    """The ``k`` standard deviations that some changes add to an integral.

    Behind an open gap, the rise may begin halfway. With several inputs, so few nodes cannot show
    how it varies along the others, so a share of the integral's ``outer`` part is in doubt too.
    """
    behind = sum_of(each.is_open * each.sizes * tail_mass(each.gap.mean().abs()) for each in found)
    changed = torch.stack([each.sizes for each in found]).any(0) & (dim > 1)
    return (behind / 2).hypot(_ACROSS * changed * outer)
