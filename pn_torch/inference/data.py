"""What a fit is given."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.tensors import TINY, root_sum_of_squares


@dataclass(frozen=True, eq=False)
class Data:
    """``n`` observations of each of ``k`` functions, which will share their hyperparameters.

    Attributes:
        functional: What was observed, with ``n`` components.
        Y: The ``n x k`` values, in the user's units.
        error: Their ``n x k`` known standard deviations, from noise or from rounding.
    """

    functional: Functional
    Y: Tensor
    error: Tensor | None = None

    @property
    def X(self) -> Tensor:
        """The ``n x d`` nodes, if the observations are values."""
        return self.functional.blocks[0][0].atom.X


def spread_of(Y: Tensor) -> Tensor:
    """The ``m`` root mean squares of ``n x m`` values around their medians."""
    if not len(Y):
        return Y.new_zeros(Y.shape[-1])
    return root_sum_of_squares(Y - Y.median(0).values, 0) / len(Y) ** 0.5


def subset(data: Data, size: int, at_random: bool = False) -> Data:
    """At most ``size`` rows: the extreme values, random rows, and some nearest neighbours.

    The neighbours show the fit what happens at the spacing of the whole set.
    """
    X, Y = data.X, data.Y
    if len(X) <= size:
        return data
    priority = Y.new_tensor(np.random.default_rng(0).random(len(X)))
    if not at_random:
        scores = (Y - Y.median(0).values).abs() / spread_of(Y).clamp_min(TINY)
        priority[scores.amax(-1).topk(4).indices] = 2
        Z = X / X.std(0).clamp_min(TINY**0.5)
        distances = torch.cdist(Z[priority.topk(size // 4).indices] - Z[0], Z - Z[0])
        priority[distances.topk(2, largest=False).indices.flatten()] += 1
    rows = priority.topk(size).indices
    return Data(Evaluation(X[rows]), Y[rows], None if data.error is None else data.error[rows])
