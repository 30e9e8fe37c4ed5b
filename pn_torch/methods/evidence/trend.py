"""A trend for peaks in which one parameter sets the width of others, as a scale does in a funnel.

With y the prior's coordinates, and t the parameters or, if they are positive, their logarithms,

    v_i = (y_i - m_i) exp(B_i.t),    depth = quadratic(v) + sum_i (a_i y_i + b_i y_i^2) + c.e(t),

where e holds t and exp(k t) for k = -2, -1, 1 and 2. That is exact for means with unknown
scales, and for standardised effects times their spread. Most coefficients are zero in any one
model, so each has a prior variance of its own. Source: Tipping (2001), *Sparse Bayesian Learning
and the Relevance Vector Machine*. A cubic and a quartic in each slope of the quadratic then allow
for skewed groups, as of counts.

The GP takes the derivatives in the coefficients that are left as features. So it fits them again,
and their uncertainty is in its variance and in its leave-one-out residuals.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dtrtri
from torch import Tensor

from pn_torch.gp.solvers.cholesky import host_cholesky
from pn_torch.methods.evidence.depth import Frame
from pn_torch.tensors import TINY, Array, on_host

# The most inputs and nodes, and the most frame depths down to which nodes are used.
_INPUTS, _NODES, _DEEPEST = 20, 500, 10.0

# The steps of a fit that only chooses nodes, and of one that gives the result.
_STEPS = 28, 44

# No logarithm of a factor on a width is larger, and a prior variance below the last counts as 0.
_STRETCH, _PRUNED = 12.0, 1e-9

# A skew has this prior variance, and grows out to so many standard deviations. Each curvature
# counts as at least the last.
_SKEW, _SKEWED, _SOFT = 3e-3, 6.0, 0.05


class _Start(NamedTuple):
    """Whether m starts at the prior's centre, B's width, and how the variances are first held."""

    centered: bool
    width: float
    held: int
    noise: float
    rate: float


# The second suits standardised effects, which a spread multiplies around their prior's centre.
_STARTS = _Start(False, 0.05, 8, 0.01, 10.0), _Start(True, 0.2, 2, 1.0, 2.0)


@dataclass(frozen=True, eq=False)
class Trend:
    """Maps ``... x d`` coordinates and the ``... x k`` points to the features of a fitted trend.

    Attributes:
        frame: ``2 x d`` origins and units of y.
        natural: ``4 x k`` origins, units and limits of t.
        positive: ``k`` flags for the parameters whose logarithms are taken.
        theta: The coefficients.
        pairs: ``2 x P`` columns of :meth:`_Terms.columns`, whose products are the features.
        widths: Their ``P`` prior standard deviations.
    """

    terms: _Terms
    frame: Tensor
    natural: Tensor
    positive: Tensor
    theta: Tensor
    pairs: Tensor
    widths: Tensor

    def __call__(self, Z: Tensor, X: Tensor) -> Tensor:
        frame, natural, theta, widths = (
            t.to(Z) for t in (self.frame, self.natural, self.theta, self.widths)
        )
        inputs = _inputs(Z, X, frame, natural, self.positive.to(Z.device))
        left, right = self.pairs.to(Z.device)
        columns = self.terms.columns(torch, *inputs, theta).movedim(-1, 0).contiguous()
        return (columns[left] * columns[right]).movedim(0, -1) * widths


def _natural(X: Tensor, positive: Tensor) -> Tensor:
    return X.clamp_min(TINY).log().where(positive, X)


def _inputs(
    Z: Tensor, X: Tensor, frame: Tensor, natural: Tensor, positive: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """y, t in units of its spread, and e."""
    T = _natural(X, positive).clamp(natural[2], natural[3]) - natural[0]
    logs = T[..., positive].clamp(-_STRETCH, _STRETCH)
    E = torch.cat([logs, *((k * logs).exp() for k in (-2, -1, 1, 2))], -1)
    return (Z - frame[0]) / frame[1], T / natural[1], E


class _Terms:
    """The layout of theta: the coefficients of ``linear`` products of columns, then B, then m."""

    def __init__(self, d: int, k: int, e: int) -> None:
        sizes = [d, d, e, d, k, d, d, d, d]
        V, Y, E, pulls, T, shifts, squares, odd, even = np.split(
            1 + np.arange(sum(sizes)), np.cumsum(sizes[:-1])
        )
        self.d, self.k, (i, j) = d, k, np.triu_indices(d)
        single = np.concatenate([V, Y, E, [0]])
        left = [V[i], single, Y, squares, squares, np.repeat(pulls, k), shifts]
        right = [V[j], 0 * single, Y, odd, even, np.tile(T, d), 0 * V]
        self.pairs = np.stack([np.concatenate(left), np.concatenate(right)])
        self.quadratic, self.linear = len(i), len(i) + len(single) + 3 * d
        self._places = np.zeros((d, d), int)
        self._places[i, j] = self._places[j, i] = np.arange(len(i))

    def columns(self, xp: Any, Y: Any, T: Any, E: Any, theta: Any) -> Any:
        """In NumPy or torch. Products of ``pairs`` of them are the derivatives in theta."""
        d, B = self.d, theta[self.linear : -self.d].reshape(self.d, self.k)
        factors = xp.exp((T @ B.T).clip(-_STRETCH, _STRETCH))
        V, H = (Y - theta[-d:]) * factors, theta[self._places.ravel().tolist()].reshape(d, d)
        slopes = V @ H + V * H.diagonal() + theta[self.quadratic : self.quadratic + d]
        # The distance of each v from its best value given the others, in standard deviations.
        S = slopes / (2 * abs(H.diagonal()) + _SOFT) ** 0.5
        odd = S / (1 + (S / _SKEWED) ** 2) ** 0.5
        first = [0 * Y[..., :1] + 1, V, Y, E, slopes * V, T, -slopes * factors]
        return xp.concatenate([*first, S * S, odd, odd * odd], -1)


def fit_trend(
    Z: Tensor, X: Tensor, positive: Tensor, depth: Tensor, frame: Frame, thorough: bool
) -> Trend | None:
    """The trend of ``n`` depths at the points X with the coordinates Z, if they are enough."""
    d, rows = Z.shape[-1], depth.argsort(stable=True)[:_NODES]
    rows = rows[depth[rows] < _DEEPEST * frame.depth]
    if d > _INPUTS or len(rows) < (d + 1) * (d + 2) // 2 + 2 * d + 4:
        return None
    Z, X, depth = Z[rows], X[rows], depth[rows]
    T, bulk = _natural(X, positive), depth <= frame.depth
    origin, unit = T[bulk].mean(0), T[bulk].std(0, correction=0)
    center, spread = Z[bulk].mean(0), Z[bulk].std(0, correction=0)
    if not (spread > 1e-9 * Z.std(0)).all() or not spread.all():
        return None
    # Beyond the nodes a width stays as it is, so that the trend cannot run away.
    ends = (
        (T.amin(0) - unit).minimum(origin - 4 * unit),
        (T.amax(0) + unit).maximum(origin + 4 * unit),
    )
    natural = torch.stack([origin, unit.where(unit > 1e-12 * origin.abs(), 1.0), *ends])
    radii = ((Z - frame.center) @ frame.whitening).square().sum(-1)
    sizes = on_host((1 + radii.maximum(2 * depth / frame.depth)) ** 1.5)
    correlation = torch.atleast_2d(Z[bulk].mT.corrcoef()) + 1e-6 * torch.eye(d).to(Z)

    found, steps = [], _STEPS[thorough]
    for start in _STARTS[: 1 + thorough]:
        near = start.centered & (center.abs() < 4 * spread)
        own = torch.stack([center.where(~near, 0.0), spread])
        Y, T, E = _inputs(Z, X, own, natural, positive)
        inputs, terms = (on_host(Y), on_host(T), on_host(E)), _Terms(d, T.shape[-1], E.shape[-1])
        variances = _first_variances(terms, on_host(correlation.inverse()), start.width)
        found.append((*_fit(terms, inputs, on_host(depth), sizes, variances, start, steps), own))
    _, theta, variances, own = min(found, key=lambda each: each[0])
    # The skews follow the quadratic, which would not settle with them. The GP alone fits them.
    variances[terms.linear - 2 * d : terms.linear] = np.repeat([_SKEW, _SKEW / 30], d)
    kept = variances > _PRUNED
    pairs, widths = torch.as_tensor(terms.pairs[:, kept]), Z.new_tensor(variances[kept] ** 0.5)
    return Trend(terms, own, natural, positive, Z.new_tensor(theta), pairs, widths)


def _first_variances(terms: _Terms, precision: Array, width: float) -> Array:
    """A quadratic of about the nodes' own shape, and little else."""
    d, (i, j) = terms.d, np.triu_indices(terms.d)
    others = terms.linear - terms.quadratic - 5 * d - 1
    counts = [2 * d, others, 1, d, 2 * d, d * terms.k, d]
    sizes = np.repeat([25, 0.01, 1e4, 0.01, _PRUNED, width**2, 1], counts)
    return np.concatenate([np.where(i == j, 25, 1) + 4 * precision[i, j] ** 2, sizes])


@np.errstate(all="ignore")
def _fit(
    terms: _Terms,
    inputs: tuple[Array, Array, Array],
    depth: Array,
    sizes: Array,
    variances: Array,
    start: _Start,
    steps: int,
) -> tuple[float, Array, Array]:
    """Minus twice the log evidence, theta, and its prior variances.

    Each step of Gauss and Newton is followed by MacKay's update of the variances.
    """
    (left, right), linear, n = terms.pairs, terms.linear, len(depth)
    places = np.arange(len(variances))
    free = (places < len(places) - terms.d) & (left > 0)
    most = np.where(places < linear, np.maximum(variances, 1e6), 1.0)

    def at(theta: Array) -> tuple[Array, Array]:
        columns = terms.columns(np, *inputs, theta)
        fitted = columns[:, left[:linear]] * columns[:, right[:linear]] @ theta[:linear]
        return columns, (depth - fitted) / sizes

    theta, noise, loss = np.zeros(len(places)), start.noise, math.inf
    columns, residuals = at(theta)
    for step in range(steps):
        on = variances > _PRUNED
        widths, theta = np.sqrt(variances[on]), theta * on
        A = columns[:, left[on]] * columns[:, right[on]] * widths / (sizes * noise**0.5)[:, None]
        factor = np.tril(host_cholesky(A.T @ A + np.eye(len(widths))))
        root, change = dtrtri(factor, lower=1)[0], np.zeros_like(theta)
        gradient = A.T @ residuals / noise**0.5 - theta[on] / widths
        change[on] = widths * (root.T @ (root @ gradient))
        goal = theta + change
        before = residuals @ residuals / noise + theta @ (theta / variances)
        for share in (1, 0.5, 0.25, 0.1, 0.03, 0):
            trial = theta + share * change
            columns, residuals = at(trial)
            if (after := residuals @ residuals / noise + trial @ (trial / variances)) <= before:
                break
        theta, loss = trial, after + n * np.log(noise) + 2 * np.log(factor.diagonal()).sum()
        if step < start.held:
            continue
        # The share of each coefficient that the data have fixed.
        fixed = np.zeros_like(theta)
        fixed[on] = 1 - np.square(root).sum(0)
        noise = max(residuals @ residuals / max(n - fixed.sum(), 1), 1e-10)
        wanted = np.maximum(theta**2, goal**2) / fixed.clip(1e-6)
        wanted = wanted.clip(variances / start.rate, variances * start.rate).clip(
            _PRUNED / 10, most
        )
        variances = np.where(free & on, wanted, variances)
    return loss, theta, variances
