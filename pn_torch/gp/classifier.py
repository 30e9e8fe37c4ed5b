"""A Gaussian process of which some values are only known to lie within bounds."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import log_ndtr
from torch import Tensor

from pn_torch.gp.solvers.cholesky import host_cholesky
from pn_torch.tensors import Array, on_host

# The most sweeps, their damping, and the relative change in the sites' moments that ends them.
_SWEEPS, _DAMPING, _SETTLED = 40, 0.6, 0.01

# A site takes at least this share of its cavity's variance, and leaves at least as much.
_LEAST = 1e-4

# A bound is followed so many standard deviations out.
_FAR = 30.0


class Sites(NamedTuple):
    """Noisy values of a GP that say about as much as its bounds do.

    Attributes:
        values: ``n`` values.
        noise: Their variances.
        shares: The share of its variance, given the others, that each takes away.
        log_evidence: The log probability of the bounds, up to a constant.
        slope: Its ``n x n`` gradient in the prior covariance.
        score: The log probability of each bound given the others, summed.
    """

    values: Array
    noise: Array
    shares: Array
    log_evidence: float
    slope: Array
    score: float


def _truncated(below: Array, above: Array) -> tuple[Array, Array, Array]:
    """Of a standard normal between -below and above: the log chance, the mean, and 1 - variance."""
    z, width = np.minimum(below, above), np.clip(below + above, _LEAST, _FAR**2)
    near = np.clip(z, -_FAR, _FAR)
    ends = np.stack([near, near - np.where(z > _FAR, _FAR**2, width)])
    logs = log_ndtr(ends)
    inside = np.log1p(-np.exp(logs[1] - logs[0]))
    hazards = np.exp(-ends * ends / 2 - logs[0] - inside) / math.sqrt(2 * math.pi)
    mean = hazards[0] - hazards[1]
    fall = np.clip(mean**2 + ends[0] * hazards[0] - ends[1] * hazards[1], _LEAST, 1 - _LEAST)
    return log_ndtr(z) + inside, np.where(below < above, 1, -1) * (mean + (near - z).clip(0)), fall


def propagate(covariance: Array, lower: Array, upper: Array, start: Sites | None = None) -> Sites:
    """Expectation propagation under a centred ``n x n`` prior, all sites at once.

    Each value lies between its ``lower`` and ``upper`` bound. They may be equal, or one infinite.
    Source: Rasmussen and Williams, *Gaussian Processes for Machine Learning*, Sections 3.6, 5.5.
    """
    prior, open_ = covariance.diagonal(), lower < upper
    inset = np.minimum(np.sqrt(prior), (upper - lower) / 2)
    values, noise = start[:2] if start else (np.clip(0, lower + inset, upper - inset), inset**2)
    for sweep in range(_SWEEPS):
        root = dtrtri(np.tril(host_cholesky(covariance + np.diag(noise))), lower=1)[0]
        dual, precision = root.T @ (root @ values), np.square(root).sum(0)
        # Each cavity is the prediction that leaves its own site out.
        variance = np.maximum(1 / precision - noise, 1e-12 * prior)
        mean, stddev = values - dual / precision, np.sqrt(variance)
        log_chance, shift, fall = _truncated((mean - lower) / stddev, (upper - mean) / stddev)
        shares = variance / (variance + noise)
        changes = np.maximum(abs(fall - shares), abs(shift - shares * (values - mean) / stddev))
        if sweep == _SWEEPS - 1 or changes.max(initial=0, where=open_) < _SETTLED:
            break
        old, new = (1 - _DAMPING) / (noise + ~open_), _DAMPING * fall / (1 - fall) / variance
        target = mean + stddev * shift / fall
        values = np.where(open_, (old * values + new * target) / (old + new), lower)
        noise = open_ / (old + new)
    own = log_chance + (dual**2 / precision - np.log(precision)) / 2
    log_evidence = own[open_].sum() - values @ dual / 2 + np.log(root.diagonal()).sum()
    slope = (np.outer(dual, dual) - root.T @ root) / 2
    return Sites(values, noise, shares, log_evidence, slope, log_chance[open_].sum())


def of_signs(covariance: Tensor, signs: Tensor) -> tuple[Tensor, Tensor, float]:
    """The sites' values, their noise and their score, where only ``n`` signs are known."""
    lower, upper = np.where(on_host(signs) > 0, [[0.0], [np.inf]], [[-np.inf], [0.0]])
    with np.errstate(all="ignore"):
        sites = propagate(on_host(covariance), lower, upper)
    return covariance.new_tensor(sites.values), covariance.new_tensor(sites.noise), sites.score
