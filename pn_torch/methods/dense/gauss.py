"""Gauss nodes, for a function on a box that looks analytic.

Scattered nodes fix a polynomial with as many terms. A product of Gauss rules of order m integrates
degree 2m - 1 in each input, which in two or three inputs is far more.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Uniform
from pn_torch.measures.scores import factors_of
from pn_torch.methods.dense.inference import TableFit

# Values look analytic if their best plain kernel is RBF, and misses none by this share.
_RESOLVED = 0.05

# The share of the budget that is kept for whatever the grid finds.
_KEPT = 1 / 8

# The most inputs.
_MOST = 3


def gauss_grid(fit: TableFit, taken: int, total: int) -> Tensor | None:
    """A grid of most of the nodes that are left of a ``total``, if that is their best use."""
    measure, d, room = fit.probability, fit.measure.dim, total - taken - int(_KEPT * total)
    boxed = all(isinstance(factor, Uniform) for factor in factors_of(measure))
    if not (boxed and 1 < d <= _MOST and room > taken and fit.groups) or fit.noisy:
        return None
    if any(plain.family.nu < math.inf or plain.doubt.max() > _RESOLVED for *_, plain in fit.groups):
        return None
    orders = np.full(d, int(room ** (1 / d) + 1e-9))
    if math.comb(2 * orders[0] - 1 + d, d) < total:  # scattered nodes would fix that degree too
        return None
    for i in range(d):
        orders[i] += orders.prod() // orders[i] * (orders[i] + 1) <= room
    lines = (fit.X.new_tensor(np.polynomial.legendre.leggauss(m)[0]) for m in orders)
    return measure.bounds[0].lerp(measure.bounds[1], (1 + torch.cartesian_prod(*lines)) / 2)
