"""Gauss nodes, for a function that looks analytic: Legendre's on a box, else Hermite's in scores.

Scattered nodes fix a polynomial with as many terms. A product of Gauss rules of order m integrates
degree 2m - 1 in each input, which in two or three inputs is far more.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor

from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.methods.dense.inference import TableFit

# Values look analytic if their best plain kernel is RBF, and misses none by this share.
_RESOLVED = 0.05

# The share of the budget that is kept for whatever the grid finds.
_KEPT = 1 / 8

# The most inputs, and the highest order of Hermite's whose nodes keep within 5 standard deviations.
_MOST, _HERMITE = 3, 10


def gauss_grid(fit: TableFit, taken: int, total: int) -> Tensor | None:
    """A grid of most of the nodes that are left of a ``total``, if that is their best use."""
    measure, d, room = fit.probability, fit.measure.dim, total - taken - int(_KEPT * total)
    chart, tailed = scored(measure), normal_inputs(measure).tolist()
    continuous = normal_inputs(chart).all()
    if not (continuous and 1 < d <= _MOST and room > taken and fit.groups) or fit.noisy:
        return None
    if any(plain.family.nu < math.inf or plain.doubt.max() > _RESOLVED for *_, plain in fit.groups):
        return None
    orders = np.full(d, int(room ** (1 / d) + 1e-9))
    # Scattered nodes would fix that degree too, but not a high one that grows along the tails.
    fixed = math.comb(2 * orders[0] - 1 + d, d) < total
    if fixed and not (any(tailed) and orders[0] >= _HERMITE):
        return None
    for i in range(d):
        orders[i] += orders.prod() // orders[i] * (orders[i] + 1) <= room
    scores = (
        special.roots_hermitenorm(min(m, _HERMITE))[0]
        if own
        else special.ndtri((1 + special.roots_legendre(m)[0]) / 2)
        for m, own in zip(orders, tailed)
    )
    return chart.unstandardize(torch.cartesian_prod(*map(fit.X.new_tensor, scores)))
