"""Probabilities and quantiles from a density alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from pn_torch.tensors import EPS, TINY

_NODES = legendre.leggauss(16)[0]
_FIT = np.linalg.inv(legendre.legvander(_NODES, 15))

# A jump could hide between a panel's edge and its first node, so the fit is tested there too.
_EDGES = np.array([-1 + 1e-9, 1 - 1e-9])

# A panel's error is at most this share of the tail beyond it, down to tails of this mass.
_TOLERANCE, _LEAST = 1e-9, 1e-142

# Limits on the work: panels that are split in one round, rounds, and splits in all.
_AT_ONCE, _ROUNDS, _SPLITS = 64, 64, 768


class _Panels(NamedTuple):
    """The density on each interval as a Legendre series, and the error of its mass."""

    left: Any
    right: Any
    series: Any
    error: Any

    @property
    def mass(self) -> Any:
        return self.series[:, 0] * (self.right - self.left)

    def rows(self, index: Any) -> _Panels:
        return _Panels(*(field[index] for field in self))


class Tabulated:
    """A density as polynomials on panels, with the functions of a frozen SciPy distribution.

    Each tail is summed from its own end, so it keeps nine digits however small it is. The density
    is not called again once the table is made.

    Args:
        logpdf: The log density of an array of points.
        support: Its ends, which may be infinite.
        seeds: Points from which to start, with some in every mode.

    Attributes:
        total: The mass that was found, by which the density is divided.
    """

    def __init__(self, logpdf: Callable[[Any], Any], support: tuple[float, float], seeds: Any):
        lower, upper = self._support = support
        seeds = np.unique(seeds[(lower < seeds) & (seeds < upper)])
        if len(seeds) < 2:
            raise ValueError("The distribution has no spread or has invalid parameters.")
        with np.errstate(all="ignore"):
            parts = [_fit(logpdf, seeds[:-1], seeds[1:])]
            parts += _tail(logpdf, seeds[0], seeds[0] - seeds[1], lower)
            parts += _tail(logpdf, seeds[-1], seeds[-1] - seeds[-2], upper)
            left, right, series, _ = panels = _refined(logpdf, _joined(parts))
            self.total = float(panels.mass.sum())
            series = series / self.total
        self._lower = _Side(left, right, series)
        self._upper = _Side(-right[::-1], -left[::-1], series[::-1] * (-1) ** np.arange(16))

    def support(self) -> tuple[float, float]:
        return self._support

    def logpdf(self, x: Any) -> Any:
        return np.log(np.maximum(self._lower.density(x), 0))

    def cdf(self, x: Any) -> Any:
        return self._lower.probability(x)

    def sf(self, x: Any) -> Any:
        return self._upper.probability(-x)

    def ppf(self, p: Any) -> Any:
        return self._lower.quantile(p)

    def isf(self, p: Any) -> Any:
        return -self._upper.quantile(p)


class _Side:
    """The mass to the left of a point, and its inverse."""

    def __init__(self, left: Any, right: Any, series: Any) -> None:
        self.left, self.half = left, (right - left) / 2
        self.slopes = series.T * self.half
        self.areas = legendre.legint(self.slopes, lbnd=-1)
        self.before = np.concatenate([[0], np.cumsum(2 * self.slopes[0])])

    def _locate(self, x: Any) -> tuple[Any, Any]:
        k = np.maximum(np.searchsorted(self.left, x, side="right") - 1, 0)
        return k, np.clip((x - self.left[k]) / self.half[k] - 1, -1, 1)

    def density(self, x: Any) -> Any:
        k, t = self._locate(x)
        return legendre.legval(t, self.slopes[:, k], tensor=False) / self.half[k]

    def probability(self, x: Any) -> Any:
        k, t = self._locate(x)
        return np.clip(self.before[k] + legendre.legval(t, self.areas[:, k], tensor=False), 0, 1)

    def quantile(self, p: Any) -> Any:
        """Newton's method within a panel, with bisection where a step leaves the bracket."""
        k = np.clip(np.searchsorted(self.before, np.ravel(p)) - 1, 0, len(self.left) - 1)
        wanted, mass = np.ravel(p) - self.before[k], np.maximum(2 * self.slopes[0, k], TINY)
        t = np.clip(2 * wanted / mass - 1, -1, 1)
        low, high, todo = -np.ones_like(t), np.ones_like(t), np.arange(len(t))
        for _ in range(60):
            now, own = t[todo], k[todo]
            excess = legendre.legval(now, self.areas[:, own], tensor=False) - wanted[todo]
            low[todo], high[todo] = np.where(excess > 0, (low[todo], now), (now, high[todo]))
            step = now - excess / legendre.legval(now, self.slopes[:, own], tensor=False)
            inside = (low[todo] <= step) & (step <= high[todo])
            t[todo] = np.where(inside, step, (low[todo] + high[todo]) / 2)
            todo = todo[np.abs(t[todo] - now) > np.where(inside, 1e-9, EPS)]
            if not len(todo):
                break
        return (self.left[k] + self.half[k] * (t + 1)).reshape(np.shape(p))


def _fit(logpdf: Callable[[Any], Any], left: Any, right: Any) -> _Panels:
    width = right - left
    x = left[:, None] + width[:, None] / 2 * (1 + np.concatenate([_NODES, _EDGES]))
    values = np.nan_to_num(np.exp(logpdf(x.ravel())), posinf=0).reshape(x.shape)
    series = values[:, :16] @ _FIT.T
    misfit = np.abs(legendre.legval(_EDGES, series.T) - values[:, 16:]).max(1)
    unseen = misfit * (1 - _NODES[-1])
    return _Panels(left, right, series, (np.abs(series[:, -2:]).sum(1) + unseen) * width)


def _joined(parts: list[_Panels]) -> _Panels:
    panels = _Panels(*map(np.concatenate, zip(*parts)))
    return panels.rows(np.argsort(panels.left))


def _tail(logpdf: Callable[[Any], Any], start: float, step: float, end: float) -> list[_Panels]:
    """Panels from ``start`` that grow towards an infinite ``end``, or shrink towards another."""
    k = np.arange(1000.0)
    if np.isinf(end):
        edges = start + step * (2**k - 1)
        edges = edges[np.abs(edges) < 1e300]
    else:
        edges = end + (start - end) / 4 ** k[1:490]
        edges = np.concatenate([[start], edges[np.abs(edges - end) > 4 * EPS * abs(end)], [end]])
    parts, first, count = [], 0, 8
    while first < len(edges) - 1:
        some = np.sort(edges[first : first + count + 1])
        parts.append(_fit(logpdf, some[:-1], some[1:]))
        if parts[-1].mass[0 if step < 0 else -1] < _LEAST:
            break
        first, count = first + count, min(2 * count, 32)
    return parts


def _refined(logpdf: Callable[[Any], Any], panels: _Panels) -> _Panels:
    """``panels``, halved until they are accurate or the density's own noise shows."""
    most = len(panels.left) + _SPLITS
    for _ in range(_ROUNDS):
        left, right, _, error = panels
        mass = panels.mass
        below = np.concatenate([[0], np.cumsum(mass[:-1])])
        above = np.concatenate([np.cumsum(mass[:0:-1])[::-1], [0]])
        rounding = 64 * EPS * np.maximum(np.abs(left), np.abs(right)) / (right - left)
        allowed = _TOLERANCE * np.maximum(np.minimum(below, above), _LEAST) + rounding * mass
        (coarse,) = np.nonzero((error > allowed) & (rounding < 1))
        coarse = coarse[np.argsort(-error[coarse])][: min(_AT_ONCE, most - len(left))]
        if not len(coarse):
            break
        middle = (left[coarse] + right[coarse]) / 2
        halves = _fit(logpdf, np.append(left[coarse], middle), np.append(middle, right[coarse]))
        # Halving mends one half at least, unless the error is noise, or each half has a kink. So
        # only an error that is harmless to the whole mass may be left as noise.
        before, after = (error / mass)[coarse], (halves.error / halves.mass).reshape(2, -1).min(0)
        stalled = np.tile((before < 1e-3) & (after > before / 8), 2)
        halves.error[stalled & (halves.error < _TOLERANCE)] = 0
        panels = _joined([panels.rows(np.delete(np.arange(len(left)), coarse)), halves])
    return panels
