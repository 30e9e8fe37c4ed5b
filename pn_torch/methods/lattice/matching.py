"""Which of millions of points are the same, up to rounding, in O(n log n)."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.methods.lattice.sequences import CHUNK
from pn_torch.tensors import EPS


def _keys(X: Tensor, measure: Measure) -> tuple[Tensor, Tensor]:
    """One number for each point, different for different points; and the scale of each input."""
    lower, upper = measure.sample(64, seed=0, method="sobol").detach().aminmax(dim=0)
    scale = torch.where(upper > lower, upper - lower, 1.0)
    direction = X.new_tensor(1 + np.random.default_rng(0).random(len(scale)))
    keys = [(part - lower).mul_(direction / scale).sum(-1) for part in X.split(CHUNK)]
    return torch.cat(keys), scale


def find_rows(X: Tensor, among: Tensor, measure: Measure) -> Tensor:
    """For each row of ``X``, the index of the same point in ``among``, or -1.

    Points match up to rounding, because a run may resume on another machine.
    """
    if not len(among):
        return X.new_full((len(X),), -1, dtype=torch.long)
    (wanted, scale), (keys, order) = _keys(X, measure), _keys(among, measure)[0].sort()
    nearest = order[torch.searchsorted((keys[1:] + keys[:-1]) / 2, wanted)]
    same = [
        ((among[rows] - part).abs_() <= 1e-12 * scale + 4 * EPS * part.abs()).all(-1)
        for rows, part in zip(nearest.split(CHUNK), X.split(CHUNK))
    ]
    return torch.where(torch.cat(same), nearest, -1)


def new_rows(X: Tensor, among: Tensor, measure: Measure) -> Tensor:
    """The rows of ``X`` that are not in ``among``, in order and each once."""
    keys, order = _keys(X, measure)[0].sort(stable=True)
    first = torch.ones_like(keys, dtype=torch.bool)
    first[order[1:]] = keys[1:] != keys[:-1]
    X = X[first]
    # Each known point claims only its nearest row: at a singularity, close nodes differ much.
    claimed = find_rows(among, X, measure)
    return X[first.new_ones(len(X)).index_fill_(0, claimed[claimed >= 0], False)]
