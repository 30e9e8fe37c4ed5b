"""What the differences between a few levels say of all finer ones.

The error e(h) at the step size h is taken to follow

    de / dlog h = s h^p (z_0 + z_1 b h^g + z_2 min(b, 0.2) b h^(g + 1)),

with standard normal z, and each level departs from that by a share t of it, independently. Given
the order p, the gap g and the sizes b and t, the differences and the remainder e(0) - e(h_L) are
jointly normal. Those four are integrated out on a grid, and the scale s in closed form. So the
remainder is a mixture of Student-t variables, each centred on a weighted sum of the differences.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax, stdtr

#: The most differences that count. Coarser levels say little more of the limit.
MOST = 4

# An order is whole, or log-normal with this median and spread, or the levels do not converge.
_WHOLE = {1: 0.12, 2: 0.2, 3: 0.03, 4: 0.05}
_MEDIAN, _SPREAD = 1.4, 0.65
_DIVERGENT = dict.fromkeys((-0.01, -0.1, -0.25, -0.55, -1.05, -2.05), 0.002)

# The priors of g, of b at the last level but one, and of t. A gap of 0 stands for that up to the
# next even order, where a solver's regular error joins that of a singularity.
_GAPS = {0.0: 0.35, 0.5: 0.1, 1.0: 0.3, 2.0: 0.25}
_HIGHER = {0.02: 0.35, 0.1: 0.35, 0.5: 0.22, 3.0: 0.08}
_ERRATIC = {0.001: 0.8, 0.02: 0.12, 0.2: 0.04, 2.0: 0.04}

# The chance that the remainder lies outside its interval.
_MISSED = 0.05


class Remainder(NamedTuple):
    """The limit less the finest level, given the ``L`` differences D between levels at a point.

    Attributes:
        weights: ``L`` numbers w. The estimate is w . D.
        root: An ``L x L`` matrix V. The 95% half-width is the norm of V D.
        converges: Whether there is a limit. If not, the weights and the root are 0.
        order: The median of p, and the ends of its 95% interval; NaN with no limit.
    """

    weights: np.ndarray
    root: np.ndarray
    converges: bool
    order: np.ndarray


def remainder(steps: Sequence[float], differences: np.ndarray, noise: np.ndarray) -> Remainder:
    """That after ``L + 1`` falling ``steps``, from ``n x L`` differences and their errors' sizes.

    The rows are at different nodes. They may all be multiples of one, so together they count as
    one observation, with their second moments.
    """
    size = differences.shape[-1]
    orders, prior, joint = _grid(tuple(steps))
    moments, noisy = _moments(differences, noise)
    covariance = joint[:, :-1, :-1] + np.diag(noisy)
    precision = np.linalg.inv(covariance)
    scales = (precision * moments).sum((1, 2)) / size
    shares = softmax(prior - (np.linalg.slogdet(covariance)[1] + size * np.log(scales)) / 2)
    order = orders[np.searchsorted(shares.cumsum(), [0.5, _MISSED / 2, 1 - _MISSED / 2])]
    if (allowed := _MISSED - shares[orders < 0].sum()) <= 0:
        return Remainder(np.zeros(size), np.zeros((size, size)), False, np.full(3, np.nan))

    kept = (orders > 0) & (shares > 1e-5 * shares.max())
    shares, joint, precision, scales = (a[kept] for a in (shares, joint, precision, scales))
    own = np.einsum("gij,gj->gi", precision, joint[:, -1, :-1])
    left = np.maximum(
        joint[:, -1, -1] - (own * joint[:, -1, :-1]).sum(-1), 1e-14 * joint[:, -1, -1]
    )
    # Orders near 0 would rule a mean. Weiszfeld's steps lead to the median.
    pull = shares / np.sqrt(left * scales)
    for _ in range(12):
        weights = pull @ own / pull.sum()
        gaps = own - weights
        squares = np.maximum((gaps @ moments * gaps).sum(-1), 0)
        pull = shares / np.sqrt(squares + left * scales)
    width = _half_width(shares, np.sqrt(squares), np.sqrt(left * scales), size, allowed)
    # Each part of the mixture has the squared error D^T form D, with the scale s that D suggests.
    forms = gaps[:, :, None] * gaps[:, None] + (left / size)[:, None, None] * precision
    values, vectors = np.linalg.eigh(np.tensordot(pull, forms, 1))
    root = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T
    return Remainder(weights, root * width / np.sqrt(np.trace(root @ moments @ root)), True, order)


def _moments(differences: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``L x L`` second moments with a trace of 1, and the ``L`` shares of it that are noise."""
    sizes = np.hypot.reduce(np.hstack([differences, noise]), -1, keepdims=True)
    # No node counts for more than a typical one, so that a probe far out in a tail does not rule.
    unit = np.maximum(sizes, np.quantile(sizes, 0.5, method="higher")) + np.finfo(float).tiny
    rows, noisy = differences / unit, ((noise / unit) ** 2).sum(0) + 1e-40
    moments = rows.T @ rows + np.diag(noisy)
    return moments / moments.trace(), noisy / moments.trace()


def _half_width(
    shares: np.ndarray, centers: np.ndarray, scales: np.ndarray, dof: int, missed: float
) -> float:
    """The distance from 0 beyond which a mixture of Student-t variables has the mass ``missed``."""

    def excess(log_width: float) -> float:
        ends = np.array([[-1], [1]]) * centers - np.exp(log_width)
        return shares @ stdtr(dof, ends / scales).sum(0) - missed

    reach = centers + scales
    return np.exp(
        brentq(excess, np.log(reach.min()) - 9, np.log(reach.max() / missed) + 1, xtol=1e-3)
    )


@lru_cache(8)
def _grid(steps: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ``G`` orders, ascending, their log priors, and their covariances.

    Those are of the ``L`` differences, whose variances add up to 1, and then of the remainder.
    """
    z = np.linspace(-4, 3, 106)
    density = softmax(-(z**2) / 2) * (1 - sum(_WHOLE.values()) - sum(_DIVERGENT.values()))
    smooth = zip(_MEDIAN * np.exp(_SPREAD * z), density)
    orders = dict(sorted([*smooth, *_WHOLE.items(), *_DIVERGENT.items()]))
    axes = orders, _GAPS, _HIGHER, _ERRATIC
    p, gap, b, t = (a.reshape(-1, 1, 1) for a in np.meshgrid(*map(list, axes), indexing="ij"))
    prior = np.log(np.meshgrid(*([*axis.values()] for axis in axes), indexing="ij")).sum(0)

    h, terms = np.array(steps)[:, None] / steps[-2], np.arange(3)
    gap = np.where(gap > 0, gap, 2 * np.ceil(np.maximum(p, 0) / 2 + 0.1) - p)
    powers = p + gap * (terms > 0) + (terms > 1)
    slopes = b ** (terms > 0) * np.minimum(b, 0.2) ** (terms > 1) * h**powers
    errors = slopes / powers
    erratic = t * np.linalg.norm(slopes, axis=-1, keepdims=True) * np.eye(len(h))
    root = np.diff(np.concatenate([errors, erratic], -1), axis=1, append=0)
    root /= np.linalg.norm(root[:, :-1], axis=(1, 2), keepdims=True)
    return p.ravel(), prior.ravel(), root @ root.transpose(0, 2, 1)
