"""A likelihood that is level over much of its prior, where a plain average is hard to beat."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.methods.evidence.depth import depths
from pn_torch.methods.evidence.tuning import TUNING

# With fewer inputs a model of the edge beats an average. Values within so many nats are level.
_INPUTS, _LEVEL = 4, 0.5


def is_flat(Y: Tensor, dim: int) -> bool:
    """Whether a quarter of the values are level with the best: tied, or beside impossible ones."""
    depth = depths(Y)
    top, impossible = depth < _LEVEL, depth > TUNING.cutoff
    edged = impossible.any() and (top | impossible).all()
    return dim >= _INPUTS and bool(4 * top.sum() >= len(Y) and ((depth == 0).sum() > 2 or edged))


def average(Y: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean of exp(Y - max Y) at draws from the prior, and its standard error.

    One more draw of each extreme is imagined, so that a rare hole is not taken to be known.
    """
    ratios, n = (-depths(Y)).exp(), len(Y)
    variance = torch.cat([ratios, ratios.new_tensor([0, 1])]).var(correction=0)
    return ratios.mean().log(), (variance / n).sqrt() / ratios.mean().clamp_min(1 / n)
