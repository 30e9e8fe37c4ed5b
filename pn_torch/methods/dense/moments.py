"""How many moments an output seems to have, which decides what can be said of its distribution."""

from __future__ import annotations

from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.methods.dense.divergence import diverging_end
from pn_torch.tensors import TINY

# Any steep corner looks like a pole once it is squared, unless a node lies within this share of the
# usual mass for one.
_DEEP_CORNER = 0.01


def finite_moments(
    measure: Measure, X: Tensor, Y: Tensor, explored: bool, fitted: list[int], output: int
) -> int:
    """0 if the values grow too fast for a mean, 1 if they do for a variance, and otherwise 2.

    Nodes that have not ``explored`` the measure never give 0, which would pass for the only reason
    why the mean is unknown. ``fitted`` has the fit's own count for each output.
    """
    if len(X) < 4:
        return 2
    if fitted[output] < 2:
        return max(fitted[output], int(not explored))
    y = Y[:, output] - Y[:, output].median()
    y = y / y.abs().max().clamp_min(TINY)
    heavy = diverging_end(measure, X, y.square(), corner=_DEEP_CORNER / len(X))
    return 1 if heavy else 2
