"""How far towards a face or into a tail the next nodes may go.

A simulator may fail far out in a tail, and many formulas lose their digits next to a face. So nodes
move outwards a step at a time, and pass five standard deviations only where the values grow so fast
that the mass out there matters.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.discrepancy.tail_index import Ends
from pn_torch.measures import Gaussian, Measure
from pn_torch.measures.scores import LARGEST_SCORE, factors_of, normal_inputs, scored

# In normal scores: the usual limit, the least, and the usual step beyond the outermost node.
_USUAL, _LEAST, _STEP = 5.0, 3.0, 1.2

# Where the values grow as (the mass beyond)^-power, a stage may go this many times as far.
_LEAP = 1.7

# The least such power: in a Gaussian's tail, where any polynomial has a small one, and elsewhere.
_GAUSSIAN_POWER, _POWER = 0.3, 0.04

# Growth counts only while the integral out there is this share of a typical value.
_MATTERS = 1e-10

# A node keeps this far from a face, relative to the face's own size, or rounding would rule f.
_GAP = 1e-11


def within_reach(measure: Measure, nodes: Tensor, y: Tensor, X: Tensor) -> Tensor:
    """A mask of the ``t x d`` points ``X`` that may follow the ``n`` values ``y`` at ``nodes``."""
    chart, ends = scored(measure), Ends.of(measure, nodes, y.unsqueeze(-1))
    Z, index = chart.standardize(X), ends.growth
    outermost = ends.scores.amax(0)
    gaussian = [isinstance(f, Gaussian) for f in factors_of(chart) for _ in range(f.dim)]
    least = X.new_tensor([_GAUSSIAN_POWER if own else _POWER for own in gaussian])[ends.inputs]
    matters = (index.level * index.mass)[:, 0] > _MATTERS * (y - y.median()).abs().median()
    # Past a clear divergence, nodes are of more use in the bulk.
    settled = (ends.moments(y.unsqueeze(-1), measure.dim)[:, 0] == 0) & (
        outermost > LARGEST_SCORE / 2
    )
    limits = (outermost + _STEP).clamp_min(_LEAST).minimum(outermost.clamp_min(_USUAL))
    leaps = limits.maximum(_LEAP * outermost).clamp_max(LARGEST_SCORE - 0.5)
    limits = leaps.where((index.power[:, 0] > least) & matters, limits).masked_fill(settled, _USUAL)
    allowed = (ends.sides * Z[:, ends.inputs] <= limits).all(-1)
    further = chart.unstandardize(torch.where(normal_inputs(chart), Z + Z.sign(), Z))
    crowded = ((further - X).abs() < _GAP * X.abs()) & (Z.abs() > _LEAST) & normal_inputs(chart)
    return allowed & ~crowded.any(-1)
