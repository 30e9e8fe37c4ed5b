"""A function on a line that is smooth between a few jumps or kinks.

Each suspected break lies somewhere in a gap between two nodes. A second coordinate counts the
breaks so far, and rises linearly through each such gap. The kernel is the stationary one times
exp(-decay |count - count'|). So the pieces are nearly independent, and in a gap the function is a
rough bridge between them, whose variance draws the next nodes there.
"""

from __future__ import annotations

from functools import cached_property
from dataclasses import dataclass

import numpy as np
import torch
from gpytorch.kernels import Kernel
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed_forward, rule
from pn_torch.kernels.distance import coordinates
from pn_torch.measures import NoExactRule
from pn_torch.methods.dense.families.base import Stationary

# The most nodes through which a polynomial continues each side across a gap.
_STENCIL = 4

# A gap has a break if both sides miss by this many times what is usual in so many gaps each way.
_CONTRAST, _NEIGHBOURS = 20.0, 3

# Misses below this share of the values' range are rounding.
_ROUNDING = 1e-9

# The prior standard deviation of the log of the decay.
_DECAY_WIDTH = 3.0


def breaks(x: Tensor, Y: Tensor) -> Tensor:
    """The ``b x 2`` ends of the gaps between ``n`` nodes across which ``n x k`` values break."""
    order = x.argsort()
    t, y = x[order].cpu().numpy(), Y[order].cpu().numpy()
    with np.errstate(all="ignore"):
        y = y / np.maximum(np.ptp(y, axis=0), 1e-300)
        misses = np.fmin(_misses(t, y), _misses(-t[::-1], y[::-1])[::-1])
    around = sliding_window_view(np.pad(misses, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1)
    usual = np.sort(np.delete(around, _NEIGHBOURS, 1), 1)[:, _NEIGHBOURS]
    found = np.flatnonzero(misses > _CONTRAST * usual + _ROUNDING)
    return x.new_tensor(np.column_stack([t[found], t[found + 1]]))


def _misses(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each gap, the least error with which a polynomial from the left predicts the next node."""
    least, factor = np.full(len(t) - 1, np.inf), np.ones(len(t))
    for order in range(1, _STENCIL + 1):
        # Newton's form: the divided difference, times the distances to the earlier nodes.
        steps = t[order:] - t[:-order]
        y, factor = np.diff(y, axis=0) / steps[:, None], factor[1:] * steps
        least[order - 1 :] = np.fmin(least[order - 1 :], np.abs(y).max(1) * factor)
    return least


class PiecewiseKernel(Kernel):
    """k((x, c), (x', c')) = base(x, x') exp(-decay |c - c'|)."""

    def __init__(self, base_kernel: Kernel, decay: Tensor) -> None:
        super().__init__()
        self.base_kernel, self.decay = base_kernel, decay


@rule(PiecewiseKernel)
def _embed(kernel: PiecewiseKernel, pair: Pair) -> Tensor:
    if not pair.is_value:
        raise NoExactRule("PiecewiseKernel has values only.")
    ((a, b),) = coordinates(pair.a.X[..., 1:], pair.b.X[..., 1:], False)
    return (
        embed_forward(kernel.base_kernel, pair.select([0])) * (-kernel.decay * (a - b).abs()).exp()
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Piecewise(Stationary):
    """The extra parameter is the log of the decay.

    Attributes:
        gaps: The ``b x 2`` ends of the gaps that hold a break.
    """

    gaps: Tensor

    label = "in pieces"
    has_embeddings = False

    def extra_root(self) -> Tensor:
        return self.lengthscale.new_full((1, 1), _DECAY_WIDTH)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return PiecewiseKernel(kernel, extra[0].exp())

    @cached_property
    def _width(self) -> int:
        return 2

    def coordinates(self, X: Tensor) -> Tensor:
        lower, upper = self.gaps.mT
        count = ((X - lower) / (upper - lower)).clamp(0, 1).sum(-1, keepdim=True)
        return torch.cat([self.chart(X), count], -1)
