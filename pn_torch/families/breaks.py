"""A function on a line that is smooth between a few jumps or kinks.

Each suspected break lies somewhere in a gap between two nodes, through which the number of the
piece rises linearly. A jump at a uniform place in the gap has the covariance of a Brownian bridge,
which draws the next nodes into it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.means import ZeroMean
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pn_torch.families.base import SMOOTHNESS, Family
from pn_torch.families.pieces import InPieces
from pn_torch.families.setting import Setting
from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.prior import Prior
from pn_torch.inference.errors import Error
from pn_torch.inference.warps import Warp
from pn_torch.kernels import BrownianKernel
from pn_torch.tensors import TINY

# The most nodes through which a polynomial continues each side across a gap.
_STENCIL = 4

# A gap has a break if both sides miss by this many times what is usual in so many gaps each way.
_CONTRAST, _NEIGHBOURS = 20.0, 3

# The largest ratio of two gaps that excuses a miss. Rounding would be magnified by a larger one.
_MOST_WIDER = 10.0

# Misses below this share of the values' range are rounding.
_ROUNDING = 1e-9


class Breaks(NamedTuple):
    """The ends of ``b`` gaps between nodes, and the ``k x b`` sizes of the breaks in them."""

    lower: Tensor
    upper: Tensor
    sizes: Tensor


def find_breaks(x: Tensor, Y: Tensor) -> Breaks:
    """The gaps between ``n`` nodes across which any column of ``n x k`` values breaks."""
    order = x.argsort()
    t, y = x[order].cpu().numpy(), Y[order].cpu().numpy()
    with np.errstate(all="ignore"):
        both = np.stack([_misses(t, y), _misses(-t[::-1], y[::-1])[::-1]])
        misses = (both.min(0) / np.maximum(np.ptp(y, axis=0), TINY)).max(1)
    gaps = np.diff(t)
    around, widths = (
        np.delete(
            sliding_window_view(np.pad(a, _NEIGHBOURS, "edge"), 2 * _NEIGHBOURS + 1), _NEIGHBOURS, 1
        )
        for a in (misses, gaps)
    )
    # A smooth function too is missed by more across a wider gap.
    wider = np.clip(gaps[:, None] / np.maximum(widths, TINY**0.5), 1, _MOST_WIDER) ** (_STENCIL - 1)
    usual = np.sort(around * wider, 1)[:, _NEIGHBOURS]
    found = np.flatnonzero(misses > _CONTRAST * usual + _ROUNDING)
    sizes = np.maximum(both.max(0), _tangent_misses(gaps, y, found))
    return Breaks(*map(x.new_tensor, (t[found], t[found + 1], sizes[found].T)))


def _tangent_misses(gaps: np.ndarray, y: np.ndarray, broken: np.ndarray) -> np.ndarray:
    """For each gap, the larger miss of the lines through the whole gaps beside it.

    If a kink lies next to one end, a constant misses by almost nothing, but the pieces still part.
    """
    with np.errstate(all="ignore"):
        slopes = np.diff(y, axis=0) / gaps[:, None]
        whole = np.pad(slopes, [(1, 1), (0, 0)], constant_values=np.nan)
        whole[broken + 1] = np.nan
        turns = np.fmax(np.abs(whole[:-2] - slopes), np.abs(whole[2:] - slopes))
        return np.nan_to_num(turns * gaps[:, None], posinf=0)


def _misses(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each gap, the least error of a polynomial from the left at the next node."""
    least, factor = np.full_like(y[1:], np.inf), np.ones((len(t), 1))
    for order in range(1, _STENCIL + 1):
        # Newton's form: the divided difference, times the distances to the earlier nodes.
        steps = (t[order:] - t[:-order])[:, None]
        y, factor = np.diff(y, axis=0) / steps, factor[1:] * steps
        least[order - 1 :] = np.fmin(least[order - 1 :], np.abs(y) * factor)
    return least


@dataclass(frozen=True, eq=False, kw_only=True)
class Broken(InPieces):
    """One piece more than there are breaks."""

    breaks: Breaks

    closed_form = InPieces.closed_form

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        X, Y = setting.X, setting.Y
        if setting.chart.space.dim == 1 and cls.may_break(setting) and not setting.noisy:
            breaks = find_breaks(X[:, 0], Warp(Y).latent(setting.unexplained))
            if setting.control is not None and len(breaks.lower):
                # The control's coefficient has taken up a part of each jump.
                control = setting.control(X)
                design = torch.cat([control, X**0, (X > breaks.lower).to(X)], -1)
                rest = Y - control * (design.pinverse() @ Y)[0]
                breaks = find_breaks(X[:, 0], Warp(Y).latent(rest))
            if len(breaks.lower):
                yield from cls.ladder(setting, setting.chart, nus=SMOOTHNESS[1:], breaks=breaks)

    @property
    def pieces(self) -> int:
        return len(self.breaks.lower) + 1

    @property
    def largest_break(self) -> Tensor:  # type: ignore[override]
        return self.breaks.sizes.amax(-1)

    def _progress(self, X: Tensor) -> Tensor:
        """``... x b`` shares of each gap that lie below the points."""
        return ((X - self.breaks.lower) / (self.breaks.upper - self.breaks.lower)).clamp(0, 1)

    def _inside(self, X: Tensor) -> Tensor:
        return ((self.breaks.lower < X) & (X < self.breaks.upper)).to(X)

    def piece(self, X: Tensor) -> Tensor:
        return self._progress(X).sum(-1)

    @cached_property
    def _bridges(self) -> Conditioned:
        ends = torch.arange(1, self.pieces).to(self.lengthscale)
        motion = Prior(BrownianKernel(), ZeroMean(), 1, ends.new_zeros(1))
        return Conditioned(motion, Observation(Evaluation(ends)))

    def errors(self, theta: Tensor, X: Tensor, mean: Tensor) -> list[Error]:
        scale = self.breaks.sizes @ self._inside(X)[..., 0, :, :].mT
        return [Error(scale, self._bridges(Evaluation(self.piece(X).unsqueeze(-1))), "breaks")]
