"""How well Markov chains have mixed, and so how far their batch means can be trusted.

An average's error is read from ``BATCHES`` batches of the draws. That is right if each batch
outlasts the autocorrelation. If a share s of the variance lies between them, they understate the
error by about R = (1 - s)^(-1/2), which is the potential scale reduction of Gelman and Rubin.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import fdtrc, stdtr

from pn_torch.measures.base import BATCHES
from pn_torch.tensors import TINY, Array

# From this R on the batches are nearly one draw each, and from the second a user is told.
_UNCONVERGED, _SLOW = 2.0, 1.15

# The chance that either test takes converged chains for others.
_FALSE_ALARM = 0.002

# This share of the draws at each end is clipped, so that a heavy tail cannot rule a diagnostic.
_CLIPPED = 0.005

# An eigenvalue of the correlations below this is a linear constraint.
_FLAT = 1e-9


class Mixing(NamedTuple):
    """The diagnostics of some chains.

    Attributes:
        widening: The factor on the error that the batches show.
        effective_size: The number of independent draws that the slowest parameter is worth.
        converged: Whether the draws bound an expectation at all.
        caution: What a user should know, or nothing.
    """

    widening: float
    effective_size: float
    converged: bool
    caution: str


def batch_labels(chains: int, length: int) -> Array:
    """The batch of each draw, chain after chain. Chains and their halves both get to differ."""
    groups = BATCHES // 2
    if chains <= groups:
        return np.arange(chains * length) * BATCHES // (chains * length)
    chain, step = np.divmod(np.arange(chains * length), length)
    return 2 * (chain * groups // chains) + 2 * step // length


def principal_axes(X: Array) -> tuple[Array, Array, Array]:
    """The ``d`` scales of ``N x d`` points, and the roots and axes of their correlations.

    A root is 0 along a constraint, and a constant's scale is 1.
    """
    centered = X - X[0]
    centered = centered - centered.mean(0)
    scales = np.abs(centered).max(0)
    scales = np.where(scales > 0, scales * (centered / (scales + TINY)).std(0), 1.0)
    values, axes = np.linalg.eigh((centered / scales).T @ (centered / scales) / len(X))
    return scales, np.sqrt(values * (values > _FLAT)), axes


def long_run_variance(values: Array, pooled: bool = True) -> tuple[Array, Array]:
    """N times the variances of the ``k`` means of ``C x n x k`` values, and their freedom.

    The autocovariances are summed by Geyer's initial monotone sequence. If ``pooled`` they are
    taken about the mean of all chains, and so hold their disagreement too.
    """
    chains, n = values.shape[:2]
    centered = values - values.mean((0, 1) if pooled else 1, keepdims=True)
    size = next_fast_len(2 * n, real=True)
    covariances = irfft((np.abs(rfft(centered, size, 1)) ** 2).mean(0), size, 0)[: n - n % 2] / n
    pairs = np.minimum.accumulate(covariances[::2] + covariances[1::2]).clip(0)
    dof = (chains * n / (4 * (pairs > 0).sum(0) + 1)).clip(1)
    # Antithetic chains can beat independent draws, but the sum is then mostly noise.
    return np.maximum(2 * pairs.sum(0) - covariances[0], covariances[0] / 3) + TINY, dof


def mixing(X: Array, label: Callable[[int], str]) -> Mixing:
    """That of ``C x n x d`` draws, whose parameters have these labels."""
    chains, n, d = X.shape
    values, owners = _summaries(X)
    if not len(owners):
        return Mixing(1.0, 1.0, False, "All draws are equal, so the chain has never moved.")
    variance, _ = long_run_variance(values)
    size = float(min((chains * n * values.var((0, 1)) / variance).min(), chains * n))
    reductions = _scale_reductions(values)
    factor, name = float(reductions.max()), label(owners[reductions.argmax()])
    advice = "Run the sampler for longer."
    if factor > _UNCONVERGED:
        text = (
            f"The draws have not converged: their parts disagree about {name} (R-hat is "
            f"{factor:.3g}), so they bound no expectation. {advice} To average over just these "
            "points, use pn.Empirical."
        )
        return Mixing(factor * (BATCHES - 1) ** 0.5, size, False, text)
    for chances, finding in (
        (_drift(values), "The chains begin away from where they settle in {}. Drop the warm-up."),
        (_disagreement(values), "The chains disagree about {} by more than chance. " + advice),
    ):
        if chances.min() * len(owners) < _FALSE_ALARM:
            # One contrast between the batches is then the error, and not one of seven like it.
            text = finding.format(label(owners[chances.argmin()])) + " The interval allows for it."
            return Mixing((BATCHES - 1) ** 0.5, size, True, text)
    text = (
        f"The chains mix slowly in {name}, and are worth about {size:.0f} independent draws. The "
        f"interval allows for that, but not for a region that they have yet to find. {advice}"
    )
    return Mixing(factor, size, True, text * (factor > _SLOW))


def _summaries(X: Array) -> tuple[Array, Array]:
    """``C x n x k`` functions of the draws to watch, and the parameter that each mostly follows.

    They are the parameters, their principal components, and the distances of both from the middle.
    """
    flat = X.reshape(-1, X.shape[-1])
    scales, roots, axes = principal_axes(flat)
    directions = np.hstack([np.eye(len(scales)), axes[:, roots > 0][:, : len(scales) - 1]])
    values = (X - np.median(flat, 0)) / scales @ directions
    # Where the chains start is no outlier of a tail, and a rare state is all that some have.
    lower, upper = np.quantile(values, [_CLIPPED, 1 - _CLIPPED], (0, 1))
    starts = values[:, 0]
    clipped = values.clip(np.minimum(lower, starts.min(0)), np.maximum(upper, starts.max(0)))
    values = np.where(lower < upper, clipped, values)
    values = np.concatenate([values, np.abs(values - values.mean((0, 1)))], -1)
    varies = np.ptp(values, (0, 1)) > _FLAT
    return values[..., varies], np.tile(np.abs(directions).argmax(0), 2)[varies]


def _scale_reductions(values: Array) -> Array:
    """R for each of ``k`` values, over the batches or, if there are more of them, half chains."""
    count = max(BATCHES, 2 * len(values))
    parts = np.array_split(values.reshape(-1, values.shape[-1]), count)
    within = np.mean([part.var(0, ddof=1) for part in parts], 0)
    between = np.var([part.mean(0) for part in parts], 0, ddof=1) - within / len(parts[0])
    return np.sqrt(1 + between.clip(0) / (within + _FLAT * between.clip(0) + TINY)).clip(1, 1e3)


def _drift(values: Array) -> Array:
    """The chances that the chains' beginnings would lie so far from their later halves (Geweke)."""
    n = values.shape[1]
    first, later = values[:, : max(n // BATCHES, 1)], values[:, n // 2 :]
    variance, dof = long_run_variance(later)
    variance = np.maximum(variance, values.var((0, 1)))
    error = np.sqrt(variance * (1 / first.shape[1] + 1 / later.shape[1]) / len(values))
    return 2 * stdtr(dof, -np.abs(first.mean((0, 1)) - later.mean((0, 1))) / error)


def _disagreement(values: Array) -> Array:
    """The chances that the chains' means would differ so much, given their autocorrelations."""
    chains, n, k = values.shape
    if chains == 1:
        return np.ones(k)
    variance, dof = long_run_variance(values, pooled=False)
    return fdtrc(chains - 1, dof, n * values.mean(1).var(0, ddof=1) / (variance + _FLAT**2))
