"""What the nodes say against the posterior mean's values at a level.

A fit rounds off the shoulders of a front, and ripples on what is nearly flat. Its band may hold at
each point, and yet the errors at one level share a sign, which no draw shows. Leave-one-out
predictions p_i of the values y_i do. They give a map g that corrects the mean's values.

- Exact values are a sample of f, so g takes the sorted p to the sorted y. It counts as far as the
  nodes that the two put on different sides of the level lean one way (McNemar, 1947).
- Noisy values are more spread than f, so g adds the mean residual at like predictions. That is the
  goodness-of-link test of Pregibon (1980), without its parametric form.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from pn_torch.inference.posterior import HeldOut
from pn_torch.quantities.sample import Sample

# Residuals are averaged over this times n^(2/3) ranks on either side.
_WINDOW = 0.3

# The values of McNemar's chi-square from which g counts as an error, and moves the estimate too.
_DOUBTED, _REFUTED = 2.0, 6.0


def recalibration(
    held: HeldOut,
    drawn: Sample,
    ends: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    of: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The ``m`` changes to a quantity of a level, and the standard deviations of one more error.

    Args:
        held: The values of ``m`` outputs, and their predictions.
        drawn: Points with the ``m x N`` values of the mean.
        ends: Maps those and their weights to the ends of the event,
        of: and to the quantity.
    """
    Y, (knots, order) = held.values.mT, held.predictions.mT.sort(stable=True)
    values, weights = drawn.values.reshape(len(Y), -1), drawn.weights
    shifts = _running_mean(Y.gather(-1, order) - knots) if held.noisy else Y.sort().values - knots
    above = torch.searchsorted(knots.contiguous(), values.contiguous(), right=True)
    sides = (above - 1).clamp_min(0), above.clamp_max(knots.shape[-1] - 1)
    (start, stop), steps = ([t.gather(-1, side) for side in sides] for t in (knots, shifts))
    share = ((values - start) / (stop - start)).nan_to_num(0).clamp(0, 1)
    change = of(values + steps[0].lerp(steps[1], share), weights) - of(values, weights)
    if held.noisy:
        return 0 * change, change.abs()
    lower, upper = (end.reshape(-1, 1) for end in ends(values, weights))
    seen, foreseen = (((lower < t) & (t < upper)).to(Y) for t in (Y, held.predictions.mT))
    statistic = (seen - foreseen).sum(-1).square() / (seen - foreseen).abs().sum(-1).clamp_min(1)
    doubt, move = ((1 - least / statistic).relu().sqrt() for least in (_DOUBTED, _REFUTED))
    return move * change, (doubt - move / 2) * change.abs()


def _running_mean(residuals: Tensor) -> Tensor:
    """That of ``m x n`` numbers under a normal window, with one more of 0."""
    width = _WINDOW * residuals.shape[-1] ** (2 / 3)
    ranks = torch.arange(-int(3 * width), int(3 * width) + 1).to(residuals)
    window = (-(ranks / width).square() / 2).exp().view(1, 1, -1)
    rows = torch.cat([residuals, torch.ones_like(residuals[:1])]).unsqueeze(1)
    sums = conv1d(rows, window, padding="same")[:, 0]
    return sums[:-1] / (sums[-1] + 1)
