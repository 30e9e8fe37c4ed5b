"""Stein control variates, as weights on the draws.

With the score s = grad log p, and factors g_j(z_j) that vanish where the support ends,

    h = sum_j [g_j d^2u/dz_j^2 + (g_j' + g_j s_j) du/dz_j]

has the mean 0 under p for any polynomial u. Regressing f on such functions leaves an intercept that
is linear in f: sum_i w_i f(x_i), with w = H (H^T H)^-1 e_1. These are the zero-variance control
variates of Mira, Solgi and Imparato (2013). The same weights without each batch give the jackknife.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import stdtr

from pn_torch.measures.base import BATCHES
from pn_torch.measures.draws.chains import long_run_variance, principal_axes
from pn_torch.tensors import TINY, Array

# The highest degree, the most terms, the distinct draws that each needs, and the most entries.
_DEGREE, _TERMS, _DRAWS_PER_TERM, _ENTRIES = 8, 1001, 3, 2**25

# After a large gain G, what is left lies past the draws: the error grows by log G / log this,
# clipped to [1, 2].
_TRUSTED = 50.0

# A higher degree must lower the typical error to this share.
_GAIN = 0.9

# The smooth functions on which a degree is judged, and their frequency in standard deviations.
_WAVES, _FREQUENCY = 32, 0.5

# The least and the most of the draws below a step, and the factor by which its error may grow.
_STEPS, _HARMLESS = (0.7, 0.97), 1.1

# Added to the unit diagonal, for terms that repeat others.
_RIDGE = 1e-11

# The chance that a right score is taken for a wrong one.
_FALSE_ALARM = 0.01


class Weights(NamedTuple):
    """``N`` weights, and the ``BATCHES x N`` ones without each batch.

    Attributes:
        degree: That of the polynomials.
        shortfall: The factor by which the jackknife understates their error.
    """

    whole: Array
    without: Array
    degree: int
    shortfall: float = 1.0

    @classmethod
    def equal(cls, batches: Array) -> Weights:
        kept = batches != np.arange(BATCHES)[:, None]
        return cls(np.full(len(batches), 1 / len(batches)), kept / kept.sum(1, keepdims=True), 0)


class Stein:
    """The control variates of ``N x d`` draws and their scores.

    The coordinates z are the bounded parameters, standardised, and then what those leave of the
    others, whitened. So a step in any one of them can reach only its own ends.

    Args:
        X: The draws.
        scores: The gradients of the log density there.
        limits: ``2 x d`` ends of the parameters.
        moves: ``d`` flags for the continuous ones. The others are conditioned on.
    """

    def __init__(self, X: Array, scores: Array, limits: Array, moves: Array) -> None:
        scales, center = principal_axes(X)[0], X.mean(0)
        Z, scores = (X - center) / scales, scores * scales
        held = (np.isfinite(limits).any(0) | ~moves) & (np.ptp(X, 0) > 0)
        slopes = np.linalg.lstsq(Z[:, held], Z, rcond=1e-5)[0]
        rest = Z - Z[:, held] @ slopes
        variances, axes = np.linalg.eigh(rest.T @ rest / len(X))
        roots, axes = np.sqrt(variances[variances > 1e-9]), axes[:, variances > 1e-9]
        # Principal axes would pick out the draws' own accidents, so they are turned back.
        left, _, right = np.linalg.svd(axes[np.argsort(held, kind="stable")[: len(roots)]].T)
        self.Z = np.hstack([Z[:, held], rest @ axes / roots @ left @ right])
        #: The step in the standardised parameters that a step in each coordinate makes.
        self.steps = np.vstack([slopes, (axes * roots @ left @ right).T])
        self.factors, derivatives = np.ones_like(self.Z), np.zeros_like(self.Z)
        for k, j in enumerate(np.flatnonzero(held)):
            # Ends that are tied by a constraint, as on a simplex, leave no direction to move in.
            free = moves[j] and abs(slopes[k, j] - 1) < 1e-6
            ends = (limits[:, j] - center[j]) / scales[j]
            self.factors[:, k], derivatives[:, k] = _factor(Z[:, j], *ends) if free else (0, 0)
        #: The ``N x k`` control variates of degree 1.
        self.first = derivatives + self.factors * (scores @ self.steps.T)

    def misfit(self, chains: int) -> Array | None:
        """``d`` sizes that point at the parameters in which the score fails the draws, if it does.

        The simplest control variates must have the mean 0, within their error along the chains.
        """
        second, d = self.factors + self.Z * self.first, self.steps.shape[1]
        dual, rows = np.linalg.pinv(self.steps).T, np.abs(self.steps)
        tests = [
            (self.first @ dual, np.eye(d)),  # a term of the log density is missing
            (self.first @ self.steps, np.eye(d)),  # it is centred elsewhere
            (_unskewed(second.mean(1, keepdims=True)), np.ones((1, d))),  # it is tempered
            (_unskewed(second), rows),
        ]
        a, b = np.triu_indices(self.Z.shape[1], 1)
        if 0 < len(a) * len(self.Z) <= _ENTRIES // 32:  # it has other correlations
            pairs = self.Z[:, a] * self.first[:, b] + self.Z[:, b] * self.first[:, a]
            tests.append((pairs, rows[a] + rows[b]))
        chances = [_chances(values.reshape(chains, -1, values.shape[1])) for values, _ in tests]
        worst = min(range(len(tests)), key=lambda i: chances[i].min())
        fails = chances[worst].min() * len(tests) < _FALSE_ALARM
        return tests[worst][1][chances[worst].argmin()] if fails else None

    def weights(self, batches: Array, distinct: int) -> tuple[Weights, Weights]:
        """Those of the degrees whose jackknife errors are least on some waves, and on some steps.

        A high degree gives large weights of both signs, so it must at least do no harm on steps.
        The integrand has no say: the average stays linear, and no choice biases its error.
        """
        random, (count, k) = np.random.default_rng(0), self.Z.shape
        turns = random.standard_normal((k, _WAVES))
        turns *= _FREQUENCY / np.linalg.norm(turns, axis=0)
        phases = self.Z @ turns + random.uniform(0, np.pi, _WAVES)
        waves = np.sin(phases)
        ranks = (count * np.linspace(*_STEPS, _WAVES)).astype(int)
        steps = (phases >= np.sort(phases, 0)[ranks, np.arange(_WAVES)]).astype(float)

        def error(own: Weights, values: Array = waves) -> float:
            return float(np.exp(np.log((own.without @ values).std(0) + TINY).mean()))

        best = rough = plain = Weights.equal(batches)
        most = min(_TERMS, distinct / _DRAWS_PER_TERM)
        for degree in range(1, _DEGREE + 1):
            terms = math.comb(k + degree, degree)
            if terms > most or (degree > 1 and terms * count > _ENTRIES):
                break
            found = Weights(*_regression(np.array(list(self._terms(degree))), batches), degree)
            harmless = error(found, steps) < _HARMLESS * error(plain, steps)
            rough = min(rough, found, key=lambda own: error(own, steps))
            if harmless and error(found) < _GAIN * error(best):
                best = found
            elif degree > best.degree + 1:  # by symmetry, one degree alone may add nothing
                break
        # No batch shows what the polynomials do past the outermost draws. The control variates of
        # the waves do, since their true means are known.
        known = np.cos(phases) * (self.first @ turns) - waves * (self.factors @ turns**2)
        ratios = best.whole @ known / ((best.without @ known).std(0) * (BATCHES - 1) ** 0.5 + 1e-12)
        shortfall = max(1.0, float(np.sqrt(np.square(ratios).mean())))
        shortfall *= float(np.clip(math.log(error(plain) / error(best), _TRUSTED), 1, 2))
        return best._replace(shortfall=shortfall if best.degree else 1.0), rough

    def _terms(self, degree: int) -> Iterator[Array]:
        """The constant, and h for each product u of Hermite polynomials up to ``degree``."""
        terms = [(np.ones(len(self.Z)), np.zeros(len(self.Z)), 0)]
        yield terms[0][0]
        for z, factor, first in zip(self.Z.T, self.factors.T, self.first.T):
            u = np.polynomial.hermite_e.hermevander(z, degree).T
            h = [n * (first * u[n - 1] + (n - 1) * factor * u[n - 2]) for n in range(degree + 1)]
            for product, control, used in terms.copy():
                for n in range(1, degree - used + 1):
                    yield (new := control * u[n] + product * h[n])
                    terms += [(product * u[n], new, used + n)] if used + n < degree else []


def _factor(z: Array, lower: float, upper: float) -> tuple[Array, Array]:
    """g and its derivative: the product of the distances to the finite ends, and 0 past them."""
    below, above = (np.where(np.isfinite(gap), gap, 1.0) for gap in (z - lower, upper - z))
    within = (lower <= z) & (z <= upper)
    within = within / (within * below * above).mean()
    return within * below * above, within * (
        np.isfinite(lower) * above - np.isfinite(upper) * below
    )


def _unskewed(values: Array) -> Array:
    """``N x k`` terms like 1 - z^2, whose spread is too small while the tails are unvisited."""
    mean = values.mean(0)
    return mean + (values - mean) / (1 - mean).clip(0.6, 1) ** 1.5


def _chances(values: Array) -> Array:
    """Those of means so far from 0 for ``C x n x k`` values, times k (Bonferroni)."""
    variance, dof = long_run_variance(values)
    sizes = np.abs(values.mean((0, 1))) * np.sqrt(values[..., 0].size / (variance + 1e-20))
    return 2 * values.shape[-1] * stdtr(dof, -sizes)


def _regression(H: Array, batches: Array) -> tuple[Array, Array]:
    """The weights of the first of ``P x N`` terms' coefficient, with all batches and less each."""
    H /= np.linalg.norm(H, axis=1, keepdims=True) + TINY
    masks = batches == np.arange(BATCHES)[:, None]
    grams = [part @ part.T for part in (H[:, mask] for mask in masks)]
    whole = sum(grams) + _RIDGE * np.eye(len(H))
    factors = (cho_factor(whole - gram, check_finite=False) for gram in [0.0, *grams])
    first = np.arange(len(H)) == 0
    weights = np.array([cho_solve(factor, first, check_finite=False) for factor in factors]) @ H
    weights[1:][masks] = 0
    weights /= weights.sum(1, keepdims=True)
    return weights[0], weights[1:]
