"""The change of variables that turns a region into a box, one input after another.

With u in (0, 1), an input between the limits a and b is

    a + (b - a) u,    a + s u / (1 - u),    b - s (1 - u) / u,    c + s sinh(logit u),

where both limits are finite, only a is, only b is, and neither is. The Jacobian is the product of
the slopes. A tail like x^-2 becomes smooth, and a heavier one a pole at a face of the box. Any
s and c give the same integral, so they can be moved to where the values show its mass to lie.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.autograd import refusing
from pn_torch.measures.base import Measure
from pn_torch.measures.box import Uniform
from pn_torch.measures.composite import product
from pn_torch.measures.region import Limit, Region, limit_at
from pn_torch.measures.scores import factors_of
from pn_torch.tensors import EPS, TINY, map_tensors

# s is this many times the distance at which the integral has most mass for each decade. That
# distance is taken to be 1 until there are values. Chosen on benchmarks/domains.py.
_SCALE = 2.0

# While the outermost node has this share of the largest mass, the integral may diverge. It then
# stays this many times s away, and most nodes beyond s, so that the method sees a pole at the face.
_UNSETTLED, _OUTERMOST = 0.5, 30.0

#: The box holds CORNER + u. Nodes keep off a face by a share of its own size, and so, as it is not
#: at 0, they stay far enough from a limit for x - a to have digits.
CORNER = 1.0

# The points at which the limits are tried before any evaluation is paid for.
_PROBES = 256

_NO_GRADIENT = "There is no gradient through a limit that is a function."


class _Input(NamedTuple):
    """A column of a region, with its limits."""

    column: int
    first: int  # the column at which its own region starts
    lower: Limit
    upper: Limit


def has_region(measure: Measure) -> bool:
    """Whether ``measure`` is a region, or a product with one."""
    return any(isinstance(factor, Region) for factor in factors_of(measure))


class Substitution:
    """x = T(z), such that the integral of f over ``measure`` is that of f(T(z)) J(z) on ``plain``.

    Attributes:
        measure: A region, or a product with some.
        plain: The same, with a uniform probability measure in the place of each region.
        open: ``2 x d`` flags for the lower and the upper faces that lie at infinity.
        center: The ``d`` values of c.
        scale: Those of s.
        live: Values of the limits that require a gradient.
    """

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self._inputs: list[_Input] = []
        parts: list[Measure] = []
        for factor in factors_of(measure):
            if isinstance(factor, Region):
                first = sum(part.dim for part in parts)
                for i, (lower, upper) in enumerate(zip(factor.lower, factor.upper)):
                    self._inputs.append(_Input(first + i, first, lower, upper))
                corner = torch.full((factor.dim,), CORNER, dtype=torch.float64)
                factor = Uniform(corner, corner + 1).to(measure.device)
            parts.append(map_tensors(factor, Tensor.detach))
        self.plain = product(parts).named(measure.names)
        Z = self.plain.sample(_PROBES, seed=0, method="sobol")
        self.center, self.scale = torch.zeros_like(Z[0]), torch.full_like(Z[0], _SCALE)
        X = self.points(Z)
        self.open = torch.zeros_like(X[:2], dtype=torch.bool)
        self.live: list[Tensor] = []
        for own in self._inputs:
            limits = torch.stack([self._limit(own, limit, X) for limit in (own.lower, own.upper)])
            self.open[:, own.column] = limits.isinf().any(-1)
            self.live += [limits] * limits.requires_grad

    def _limit(self, own: _Input, limit: Limit, X: Tensor) -> Tensor:
        if isinstance(limit, Tensor):
            return limit.to(X.device).expand(len(X))
        if not own.column:
            raise ValueError(
                f"A limit of {self.measure.label(0)} is a function, but no input comes before it. "
                "List the inputs from the outermost integral to the innermost."
            )
        local = own.first < own.column and _takes(limit, own.column - own.first)
        earlier = X[:, own.first if local else 0 : own.column]
        return limit_at(limit, earlier.detach()) if len(X) else X[:, 0]

    def _limits(self, own: _Input, X: Tensor) -> tuple[Tensor, Tensor]:
        """The ``n`` lower and upper limits of an input, given the earlier columns of ``X``."""
        with torch.no_grad():
            a, b = (self._limit(own, limit, X).detach() for limit in (own.lower, own.upper))
        # Limits that meet may cross by their rounding.
        if (bad := ~(b - a >= -4 * EPS * a.abs().clamp(1, 1 / EPS))).any():
            i = int(bad.nonzero()[0])
            raise ValueError(
                f"The limits of {self.measure.label(own.column)} are ({a[i].item()}, "
                f"{b[i].item()}) where the earlier inputs are {X[i, : own.column].tolist()}, but "
                "must be numbers with lower <= upper. Where the region is empty, make them equal."
            )
        if callable(own.lower) or callable(own.upper):
            a = refusing(a, [X], _NO_GRADIENT)
        return a, b.maximum(a)

    @torch.no_grad()
    def points(self, Z: Tensor, line: Callable[..., Tensor] | None = None) -> Tensor:
        """T at ``n x d`` points, or the map ``line``. It keeps off any pole at a limit."""
        X = Z.clone()
        for own in self._inputs:
            a, b = self._limits(own, X)
            u = (Z[:, own.column] - CORNER).clamp(EPS, 1 - EPS)
            x = (line or _from_unit)(u, a, b, self.center[own.column], self.scale[own.column])
            X[:, own.column] = x.clamp(a.nextafter(b), b.nextafter(a))
        return X

    def inverse(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """z and the ``n`` Jacobians at ``n x d`` points. Outside the region the Jacobian is NaN."""
        columns, jacobian = list(X.unbind(-1)), torch.ones_like(X[:, 0])
        for own in self._inputs:
            rows = jacobian.isfinite().nonzero()[:, 0]  # a limit may be undefined for the others
            frame = self.center[own.column], self.scale[own.column]
            u, slope = _to_unit(X[rows, own.column], *self._limits(own, X[rows]), *frame)
            columns[own.column] = CORNER + torch.full_like(jacobian, 0.5).index_copy(0, rows, u)
            jacobian = jacobian * torch.ones_like(jacobian).index_copy(0, rows, slope)
        return torch.stack(columns, -1), jacobian

    @torch.no_grad()
    def fitted(self, X: Tensor, Y: Tensor) -> Substitution:
        """The change of variables whose c and s suit ``n x m`` values at ``n x d`` points."""
        if not self.open.any():
            return self
        inside = self.inverse(X)[1].isfinite()
        X, size = X[inside], Y[inside].abs()
        if not size.any():
            return self
        new, size = copy.copy(self), (size / size.amax(0).clamp_min(TINY)).sum(-1)
        new.center = size.square() @ X / size.square().sum()
        distances = torch.ones_like(X)
        for own in (own for own in self._inputs if self.open[:, own.column].any()):
            (a, b), x = self._limits(own, X), X[:, own.column]
            anchor = _by_case(a, b, a, a, b, new.center[own.column].expand_as(a))
            distances[:, own.column] = (x - anchor).abs()
        logs = distances.clamp_min(TINY).log()
        mass = size.log() + logs.sum(-1)
        peak, (farthest, rows) = (2 * mass).softmax(0) @ logs, distances.max(0)
        unsettled = mass[rows] > mass.max() + math.log(_UNSETTLED)
        most = distances.quantile(0.25, dim=0).minimum(farthest / _OUTERMOST)
        scale = (_SCALE * peak.exp()).minimum(most.where(unsettled, math.inf))
        # The nodes tell of no scale below their own spacing, even if one value dwarfs the rest.
        least = distances.where(distances > 0, math.inf).kthvalue(min(2, len(X)), 0).values
        new.scale = scale.maximum(least).where(least.isfinite(), self.scale)
        return new


def landmarks(measure: Measure, U: Tensor) -> Tensor:
    """``measure.from_unit(U)``, and for a region points that tell its limits.

    Journals record them, so unlike the change of variables they must never change.
    """

    def line(u: Tensor, a: Tensor, b: Tensor, *frame: Tensor) -> Tensor:
        return _by_case(a, b, a + (b - a) * u, a - u.log(), b + u.log(), u.logit())

    if not has_region(measure):
        return measure.from_unit(U)
    change = Substitution(measure)
    return change.points(change.plain.from_unit(U), line)


def _takes(function: Callable[..., Any], count: int) -> bool:
    """Whether ``function`` accepts so many arguments, as far as its signature tells."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in has no signature
        pass
    return True


def _by_case(
    a: Tensor, b: Tensor, both: Tensor, above: Tensor, below: Tensor, line: Tensor
) -> Tensor:
    """The value for two finite limits, a finite ``a``, a finite ``b``, or neither."""
    return torch.where(
        a.isfinite(), both.where(b.isfinite(), above), below.where(b.isfinite(), line)
    )


def _from_unit(u: Tensor, a: Tensor, b: Tensor, c: Tensor, s: Tensor) -> Tensor:
    odds = u / (1 - u)
    above, below = a + s * odds, b - s / odds
    return _by_case(a, b, a + (b - a) * u, above, below, c + s * (odds - 1 / odds) / 2)


def _to_unit(x: Tensor, a: Tensor, b: Tensor, c: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """u and dx/du. Every case stays finite in all rows, or it would spoil the others' gradients."""
    start, end = a.where(a.isfinite(), x.detach()), b.where(b.isfinite(), x.detach())
    slack = 4 * EPS * (start.abs() + end.abs())
    inside = (start - slack <= x) & (x <= end + slack)
    above, below = (x - start).clamp_min(0) + s, (end - x).clamp_min(0) + s
    width, log_odds = end - start, ((x - c) / s).asinh()
    share = ((x - start) / width.where(width > 0, 1.0)).clamp(0, 1).where(width > 0, 0.5)
    u = _by_case(a, b, share, 1 - s / above, s / below, log_odds.sigmoid())
    on_line = 2 * s * log_odds.cosh() * (1 + log_odds.cosh())
    slope = _by_case(a, b, width, above**2 / s, below**2 / s, on_line)
    return u, slope.where(inside, math.nan)
