"""A function on a line that is smooth between a few jumps or kinks.

Each suspected break lies somewhere in a gap between two nodes. A second coordinate counts the
breaks so far, and rises linearly through each such gap. Every piece has a stationary process of its
own, and a gap blends the two beside it. Where in the gap the break lies is unknown, and no residual
shows that. So it is an error of its own: a jump at a uniform place has the covariance of a Brownian
bridge, which draws the next nodes into the gap.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed_forward, rule
from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned, ConditionedMarginal, Observation
from pn_torch.gp.prior import Prior
from pn_torch.inference.allowance import LocalAllowance
from pn_torch.inference.posterior import Error, Fitted
from pn_torch.inference.rules import Rule
from pn_torch.kernels import BrownianKernel
from pn_torch.measures import NoExactRule
from pn_torch.methods.dense.families.base import Stationary
from pn_torch.tensors import TINY

# The most nodes through which a polynomial continues each side across a gap.
_STENCIL = 4

# A gap has a break if both sides miss by this many times what is usual in so many gaps each way.
_CONTRAST, _NEIGHBOURS = 20.0, 3

# Misses below this share of the values' range are rounding.
_ROUNDING = 1e-9

# The prior standard deviation of the log of the decay.
_DECAY_WIDTH = 3.0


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
    around = sliding_window_view(np.pad(misses, _NEIGHBOURS, "edge"), 2 * _NEIGHBOURS + 1)
    usual = np.sort(np.delete(around, _NEIGHBOURS, 1), 1)[:, _NEIGHBOURS]
    found = np.flatnonzero(misses > _CONTRAST * usual + _ROUNDING)
    return Breaks(*map(x.new_tensor, (t[found], t[found + 1], both.max(0)[found].T)))


def _misses(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each gap, the least error with which a polynomial from the left predicts the next node."""
    least, factor = np.full_like(y[1:], np.inf), np.ones((len(t), 1))
    for order in range(1, _STENCIL + 1):
        # Newton's form: the divided difference, times the distances to the earlier nodes.
        steps = (t[order:] - t[:-order])[:, None]
        y, factor = np.diff(y, axis=0) / steps, factor[1:] * steps
        least[order - 1 :] = np.fmin(least[order - 1 :], np.abs(y) * factor)
    return least


class PiecewiseKernel(Kernel):
    """k((x, c), (x', c')) = base(x, x') R(c, c'), with R linear between the entries of ``pieces``."""

    def __init__(self, base_kernel: Kernel, pieces: Tensor) -> None:
        super().__init__()
        self.base_kernel, self.pieces = base_kernel, pieces


@rule(PiecewiseKernel)
def _embed(kernel: PiecewiseKernel, pair: Pair) -> Tensor:
    if not pair.is_value:
        raise NoExactRule("PiecewiseKernel has values only.")
    counts = torch.arange(len(kernel.pieces)).to(kernel.pieces)
    a, b = ((1 - (atom.X[..., 1:] - counts).abs()).relu() for atom in (pair.a, pair.b))
    return embed_forward(kernel.base_kernel, pair.select([0])) * (a @ kernel.pieces @ b.mT)


@dataclass(frozen=True, eq=False, kw_only=True)
class Piecewise(Stationary):
    """The extra parameter is the log of the rate at which the pieces' correlation decays."""

    breaks: Breaks

    label = "in pieces"
    has_embeddings = False

    def extra_root(self) -> Tensor:
        return self.lengthscale.new_full((1, 1), _DECAY_WIDTH)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return PiecewiseKernel(
            kernel, (-extra[0].exp() * (self._counts - self._counts.mT).abs()).exp()
        )

    @cached_property
    def _counts(self) -> Tensor:
        return torch.arange(len(self.breaks.lower) + 1).to(self.lengthscale).unsqueeze(-1)

    @cached_property
    def _width(self) -> int:
        return 2

    def _progress(self, X: Tensor) -> Tensor:
        """``... x b`` shares of each gap that lie below the points."""
        return ((X - self.breaks.lower) / (self.breaks.upper - self.breaks.lower)).clamp(0, 1)

    def coordinates(self, X: Tensor) -> Tensor:
        return torch.cat([self.chart(X), self._progress(X).sum(-1, keepdim=True)], -1)

    @cached_property
    def _bridges(self) -> Conditioned:
        motion = Prior(BrownianKernel(), ZeroMean(), 1, self._counts[0])
        return Conditioned(motion, Observation(Evaluation(self._counts[1:])))

    def unseen_errors(self, X: Tensor) -> list[Error]:
        """The bridges at ``[batch] x 1 x t x 1`` points, in the units of ``breaks``."""
        progress = self._progress(X)
        inside = ((progress > 0) & (progress < 1)).to(X)[..., 0, :, :]
        count = Evaluation(progress.sum(-1, keepdim=True))
        return [Error(self.breaks.sizes @ inside.mT, self._bridges(count))]

    def unseen_variance(self, rule: Rule) -> Tensor:
        """The ``k`` variances of their integral: a twelfth of (size x mass)^2 for each gap."""
        progress = self._progress(rule.points)
        masses = rule.weights @ ((progress > 0) & (progress < 1)).to(progress)
        return (masses * self.breaks.sizes).square().sum(-1) / 12


class WithBreaks(LocalAllowance):
    """The usual allowance, and the bridges of the likeliest member that is in pieces."""

    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        families = (member.candidate.family for member in fitted.members)
        self.pieces = next((family for family in families if isinstance(family, Piecewise)), None)
        if self.pieces is not None:
            self.doubt = self.doubt.maximum(self.pieces.breaks.sizes.amax(-1))

    def at(self, points: Evaluation, best: ConditionedMarginal) -> list[Error]:
        X = points.blocks[0][0].atom.X
        return super().at(points, best) + (self.pieces.unseen_errors(X) if self.pieces else [])
