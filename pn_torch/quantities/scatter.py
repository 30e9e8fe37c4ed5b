"""Draws of the law of a run's own value: the fitted mean plus noise, matched to the values seen.

A working model gives a run at x the value mu(x) + s(x) z. The scale s is a log-linear fit to the
sizes of the leave-one-out residuals, and z follows their standardised law, with Pareto tails.

No such model is right. So each draw simulates it at the nodes, and maps it by the increasing
function T that takes those simulated values, in order, to the real ones. The draw's law is that of
T(mu(X) + s(X) z). Where mu is flat this is the fiducial distribution of order statistics, which
assumes nothing. Where the noise is small, T is close to the identity. In both cases equal
values make an atom, and T varies from draw to draw by as much as n values leave in doubt.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pn_torch.tensors import TINY

# The prior standard deviations of log s, for the mean's normal score and its square, and for all
# inputs together. The fit takes so many Newton steps.
_BY_MEAN, _BY_PLACE, _STEPS = (0.7, 0.15), 0.4, 8

# The range of the tails' Pareto index, from lighter than a normal's to a log-normal's, and the
# number of excesses that count as much.
_SHAPES, _PRIOR = (-0.3, 0.5), 25

# The standard deviation of the log of T's slope beyond the values, where nothing checks the model.
# It is up to twice this on a side whose size is in doubt.
_SLOPE_DOUBT = 0.4

# Up to this part of their kurtosis, one side's residuals hold all the doubt about their size.
_LIGHT = 1.25

# z has this multiple of its normal score added, so that no two of its values are equal.
_TIE_BREAK = 0.01


def interpolated(x: Tensor, knots: Tensor, levels: Tensor) -> Tensor:
    """At ``[S] x N`` points, the broken line through ``[S] x n`` knots, level beyond its ends."""
    right = torch.searchsorted(knots, x.contiguous()).clamp_(1, len(levels) - 1)
    a, b = (knots.expand(*x.shape[:-1], -1).gather(-1, i) for i in (right - 1, right))
    return levels[right - 1].lerp(levels[right], ((x - a) / (b - a + TINY**0.5)).clamp(0, 1))


class Scatter:
    """``count`` draws of the law of one output.

    Args:
        X: The ``n x d`` nodes.
        y: Their ``n`` values, which are not all equal.
        mean: The ``n`` fitted means there.
        residuals: The ``n`` values less their predictions from the others.
        errors: ``count x n`` draws of the error of the fitted means.
        random: The source of all draws.
    """

    def __init__(
        self,
        X: Tensor,
        y: Tensor,
        mean: Tensor,
        residuals: Tensor,
        errors: Tensor,
        random: np.random.Generator,
    ) -> None:
        (count, n), self.values = errors.shape, y.sort().values
        self.columns = X.mT.sort().values
        self.scores = ndtri(torch.arange(1, n + 1).to(y) / (n + 1))
        features = self._features(X, mean)
        best, root = _log_linear(features, residuals.abs())
        self.coefficients = best + y.new_tensor(random.standard_normal((count, len(best)))) @ root
        self.z = (residuals / (features @ best).exp()).sort().values
        self.z = self.z - self.z.mean()
        # Each tail starts at the k-th value from its end, and has the mean excess of those beyond.
        self.k = k = min(math.isqrt(n) + 1, n // 2)
        excess = torch.stack([self.z[k - 1] - self.z[: k - 1], self.z[n - k + 1 :] - self.z[-k]])
        # Its index moves towards Hosking and Wallis's estimate by moments, as the excesses add up.
        own = (1 - excess.mean(-1).square() / excess.var(-1)).nan_to_num(0).clamp_min(-1) / 2
        shapes, share = y.new_tensor(random.uniform(*_SHAPES, (2, count, 1))), k / (k + _PRIOR)
        self.shapes = shapes.lerp(own.view(2, 1, 1), share)
        doubt = y.new_tensor(random.gamma(k, 1 / k, (2, count, 1)))
        self.widths = excess.mean(-1).view(2, 1, 1) * (1 - self.shapes) / doubt
        noise = self._noise(y.new_tensor(random.standard_normal((count, n))), slice(None))
        noise *= (self.coefficients @ features.mT).exp()
        # A few residuals may make up their variance, and then their side's size is in doubt.
        shares = torch.nn.functional.normalize(residuals, dim=0, eps=TINY).pow(4)
        sides = torch.stack([shares @ (residuals < 0).to(y), shares @ (residuals > 0).to(y)])
        doubts = (sides - _LIGHT / n).relu().sqrt()
        normal = y.new_tensor(random.standard_normal((2, count, 1)))
        noise *= (doubts[(noise > 0).long()] * normal[0]).exp()
        self.simulated = (y - residuals + errors + noise).sort().values
        self.slopes = ((_SLOPE_DOUBT + 2 * doubts).clamp_max(2 * _SLOPE_DOUBT) * normal[1]).exp()

    def _features(self, X: Tensor, mean: Tensor) -> Tensor:
        """Quadratics in the mean's score among the values and in each input's rank."""

        def score(x: Tensor, ordered: Tensor) -> Tensor:
            knots, counts = ordered.unique_consecutive(return_counts=True)
            middles = self.scores[counts.cumsum(0) - (counts + 1) // 2]
            return interpolated(x, knots, middles) if len(knots) > 1 else 0 * x

        level, place = score(mean, self.values), torch.stack(list(map(score, X.mT, self.columns)))
        # An input's rank is bounded, so the scale cannot run away at its few outermost nodes.
        rank = 12**0.5 * (ndtr(place) - 0.5)
        by_mean = torch.stack([1 + 0 * level, _BY_MEAN[0] * level, _BY_MEAN[1] * level.square()])
        by_place = _BY_PLACE / len(rank) ** 0.5 * torch.cat([rank, (rank.square() - 1) / 2])
        return torch.cat([by_mean, by_place]).mT

    def _noise(self, normal: Tensor, draws: slice) -> Tensor:
        """z at ``[S] x N`` normal scores, under some of the draws."""
        k, n = self.k, len(self.z)
        inner = slice(k - 1, n - k + 1)
        z = interpolated(normal.flatten(), self.scores[inner], self.z[inner]).view_as(normal)
        z = z + _TIE_BREAK * normal
        for side, shape, width in zip((-1, 1), self.shapes[:, draws], self.widths[:, draws]):
            depth = (k / (n + 1) / ndtr(-side * normal).clamp_min(TINY)).log().relu()
            z = z + side * width / shape * (shape * depth).expm1()
        return z

    def unmatched(
        self, X: Tensor, mean: Tensor, errors: Tensor, normal: Tensor, draws: slice
    ) -> Tensor:
        """The working model's ``S x N`` values, for ``N`` points and normal scores of the noise."""
        scale = (self.coefficients[draws] @ self._features(X, mean).mT).exp()
        return mean + errors + scale * self._noise(normal, draws)

    def matched(self, model: Tensor, draws: slice, signed: bool = True) -> Tensor:
        """T of those. If ``signed``, values that have all had one sign keep it."""
        knots, y = self.simulated[draws], self.values
        found = interpolated(model, knots, y)
        for side, end in ((-1, 0), (1, -1)):
            beyond = (side * (model - knots[:, end, None])).relu_() * self.slopes[draws, end, None]
            if signed and (room := -side * y[end]) >= 0:
                beyond = -room * (-beyond / room.clamp_min(TINY)).expm1()
            found += side * beyond
        return found


def _log_linear(features: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The coefficients of a Gamma regression of ``sizes``, and a root of their covariance.

    The first feature is a constant. The others have standard normal priors.
    """
    (n, p), unit = features.shape, sizes.mean()
    prior = (torch.arange(p, device=sizes.device) > 0).to(sizes)
    best, factor = 0 * prior, torch.linalg.cholesky(features.mT @ features + prior.diag())
    for _ in range(_STEPS):
        slope = features.mT @ (sizes / unit * (-features @ best).exp() - 1).clamp_max(n**0.5)
        best = best + (slope - prior * best)[:, None].cholesky_solve(factor)[:, 0]
    return best + (1 - prior) * unit.log(), factor.inverse()
