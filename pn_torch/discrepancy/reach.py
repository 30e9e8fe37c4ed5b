"""How far towards a face or into a tail the next nodes may go.

A simulator may fail far out in a tail, and many formulas lose their digits next to a face. So nodes
move outwards a step at a time, and pass five standard deviations only where the values grow so fast
that the mass out there matters.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.measures import Gaussian, Measure
from pn_torch.measures.scores import LARGEST_SCORE, factors_of, normal_inputs, scored, tail_mass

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


def growth(z: Tensor, y: Tensor) -> float:
    """The power p in ``|y - its median| ~ P(Z > z)^-p`` at the outer end of ``z``, or 0."""
    size = (y - y.median()).abs()
    order = z.argsort(descending=True)
    last = order[0]
    inner = order[z[order] < z[last] - 0.3][:3]
    if not len(inner) or not size[last] > 0:
        return 0.0
    before = inner[size[inner].argmax()]
    rise = (size[last] / size[before].clamp_min(1e-300)).log()
    return (rise / (tail_mass(z[before]) / tail_mass(z[last])).log()).item()


def within_reach(measure: Measure, nodes: Tensor, y: Tensor, X: Tensor) -> Tensor:
    """A mask of the ``t x d`` points ``X`` that may follow the ``n`` values ``y`` at ``nodes``."""
    chart = scored(measure)
    seen, Z = chart.standardize(nodes), chart.standardize(X)
    sizes = (y - y.median()).abs()
    gaussian = [isinstance(f, Gaussian) for f in factors_of(chart) for _ in range(f.dim)]
    allowed = torch.ones_like(X[:, 0], dtype=torch.bool)
    for i in normal_inputs(chart).nonzero()[:, 0].tolist():
        for side in (-1, 1):
            outermost = (side * seen[:, i]).max().item()
            limit = min(max(outermost + _STEP, _LEAST), max(_USUAL, outermost))
            beyond = sizes[(side * seen[:, i]).argmax()] * tail_mass(y.new_tensor(outermost))
            grows = growth(side * seen[:, i], y) > (_GAUSSIAN_POWER if gaussian[i] else _POWER)
            if grows and beyond > _MATTERS * sizes.median():
                limit = min(max(limit, _LEAP * outermost), LARGEST_SCORE - 0.5)
            allowed &= side * Z[:, i] <= limit
    further = chart.unstandardize(torch.where(normal_inputs(chart), Z + Z.sign(), Z))
    crowded = ((further - X).abs() < _GAP * X.abs()) & (Z.abs() > _LEAST) & normal_inputs(chart)
    return allowed & ~crowded.any(-1)
