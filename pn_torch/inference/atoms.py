"""The values that an output can take: its limits, its plateaus and its steps.

An output is y = g(h) for a function h without any of these. g rounds h to the nearest step, and
is flat at each limit and on any dead zone between them. Or it is the logistic curve between them.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.tensors import EPS, Array, on_host

#: The lower and the upper limits: one for all outputs or one for each, with ``None`` for no limit.
Range: TypeAlias = tuple[tuple[float | None, ...], tuple[float | None, ...]]

#: An extreme value is a plateau if so many nodes have it, and this many times more than any other.
TIES, _MORE = 3, 1.5

# A value within this share of the range from a plateau shows that it is only an underflow.
_UNDERFLOW = 1e-10

# Whole numbers are counts if there are so many of them, and they span at most so many steps.
_FEWEST, _MOST_STEPS = 6, 1e5

# Fractions are steps if each value occurs so many times on average.
_REPEATED = 3

# Values saturate at a limit if their median is this many times further from it than this share is.
_SATURATED, _NEAREST = 100.0, 0.05

# More outputs than this are a curve.
_CURVE = 8


class Atoms(NamedTuple):
    """The map g of ``m`` outputs.

    Attributes:
        limits: ``2 x m``, which may be infinite.
        margins: ``2 x m``. g is at a limit from this far inside it.
        steps: ``2 x m`` numerators and denominators of the steps. A numerator of 0 means none.
        plateaus: ``2 x m`` flags for the limits at which nodes lie.
        zones: ``2 x m``. The value of a dead zone or NaN, and how far from it g takes that value.
        logistic: ``1 x m`` flags for the outputs whose h is the logit of their place in the limits.
    """

    limits: Tensor
    margins: Tensor
    steps: Tensor
    plateaus: Tensor
    zones: Tensor
    logistic: Tensor

    def __call__(self, h: Tensor) -> Tensor:
        """g at ``... x m`` values."""
        (lower, upper), (first, last), (size, per) = self.limits, self.edges, self.steps
        y = h
        if size.any():
            y = ((h * per / size.clamp_min(1)).round() * size / per).where(size > 0, h)
        if self.zones[1].any():
            y = self.zones[0].where((h - self.zones[0]).abs() <= self.zones[1], y)
        if self.margins.any():
            y = lower.where(h <= first, upper.where(h > last, y))
        if self.logistic.any():
            ends = self.limits.where(self.logistic, 0)
            y = ends[0].lerp(ends[1], h.sigmoid()).where(self.logistic[0], y)
        return self.clip(y)

    @property
    def of_values(self) -> Atoms:
        """The same for an h in the units of the values."""
        return self._replace(logistic=self.logistic & False)

    def clip(self, y: Tensor) -> Tensor:
        """``... x m`` values, within the limits."""
        return y.clamp(*self.limits)

    def of(self, outputs: Any) -> Atoms:
        """That of some outputs."""
        return Atoms(*(part[:, outputs] for part in self))

    def only_limits(self) -> Atoms:
        """That of the mean of noisy values, which takes any value between them."""
        steps = torch.stack([0 * self.steps[0], self.steps[1]])
        zones = torch.stack([math.nan * self.zones[0], 0 * self.zones[1]])
        margins, plateaus = 0 * self.margins, self.plateaus & False
        return self._replace(margins=margins, steps=steps, plateaus=plateaus, zones=zones)

    @property
    def edges(self) -> Tensor:
        """The ``2 x m`` values of h at which g leaves its limits."""
        return torch.stack([self.limits[0] + self.margins[0], self.limits[1] - self.margins[1]])

    @property
    def is_flag(self) -> Tensor:
        """``m`` flags for the outputs that take two values."""
        return self.margins.sum(0) >= self.limits[1] - self.limits[0]

    @property
    def matter(self) -> Tensor:
        """``m`` flags for the outputs whose g changes anything."""
        return self.limits.isfinite().any(0) | (self.steps[0] > 0) | self.zones[0].isfinite()

    def is_logistic(self, Y: Tensor) -> Tensor:
        """``m`` flags for the outputs whose ``n x m`` values saturate between two limits."""
        smooth = ~self.plateaus.any(0) & (self.steps[0] == 0) & self.limits.isfinite().all(0)
        return smooth & _saturates(Y, self.limits) if smooth.any() else smooth

    def bounds(self, y: Tensor) -> Tensor:
        """For one output's ``n`` values, the ``2 x n`` ends of the h that g maps to them."""
        half = self.steps[0] / self.steps[1] / 2 + self.margins[0] * self.is_flag
        far = y.new_tensor([[-math.inf], [math.inf]])
        return far.where((y == self.limits) & self.plateaus, torch.stack([y - half, y + half]))

    def crossing(self, level: float, side: int) -> Tensor:
        """The ``m`` values of h from which y lies above ``level``, or below it for side -1."""
        size, per = self.steps
        if math.isinf(level):
            return torch.full_like(size, level)
        step = size.clamp_min(1) / per
        halfway = side * ((side * level / step + 1e-9).floor() + 0.5) * step
        value, reach = self.zones
        edge = value + reach * (level - value).sign().where(value != level, side)
        found = edge.where((level - value).abs() <= reach, halfway.where(size > 0, level))
        logit = ((level - self.limits[0]) / self.limits.diff(dim=0)[0]).clamp(0, 1).logit()
        return logit.where(self.logistic[0], found.clamp(*self.edges))


def as_range(given: Any) -> Range | None:
    """A user's ``output_range``, checked."""
    if given is None:
        return None

    def side(own: Any, sign: int) -> tuple[float | None, ...]:
        own = own.tolist() if hasattr(own, "tolist") else own
        entries = own if isinstance(own, list | tuple) else [own]
        if not entries or not all(e is None or isinstance(e, Real) for e in entries):
            raise TypeError
        return tuple(None if e is None or e == sign * math.inf else float(e) for e in entries)

    try:
        pairs = isinstance(given, list) and all(isinstance(pair, tuple) for pair in given)
        first, second = zip(*given, strict=True) if pairs else given
        found = side(first, -1), side(second, 1)
        lower, upper = _limits(found, max(map(len, found)))
    except (TypeError, ValueError):
        raise ValueError(
            "output_range must be (lower, upper), each a number, None, or a list with one for each "
            f"output; or a list with one such tuple for each output. It is {given!r}."
        ) from None
    if not (lower < upper).all():
        raise ValueError(f"Each lower end of output_range must be below its upper: {given!r}.")
    return found


def _limits(declared: Range | None, count: int) -> Array:
    if declared and any(len(side) not in (1, count) for side in declared):
        raise ValueError(
            f"output_range has limits for {max(map(len, declared))} outputs, but there are {count}."
        )
    sides = zip(declared or ((None,), (None,)), (-math.inf, math.inf))
    return np.stack(
        [np.resize([far if e is None else e for e in own], count) for own, far in sides]
    )


def declared_atoms(declared: Range | None, like: Tensor) -> Atoms:
    """No more than the ``declared`` limits, for the outputs of ``n x m`` values."""
    limits = like.new_tensor(_limits(declared, like.shape[-1]))
    zeros = torch.zeros_like(limits)
    steps, zones = zeros + like.new_tensor([[[0], [1]], [[math.nan], [0]]])
    return Atoms(limits, zeros, steps, zeros.bool(), zones, zeros[:1].bool())


def check_range(declared: Range | None, X: Tensor, Y: Tensor, precision: float) -> None:
    """Refuse values that lie outside the ``declared`` limits by more than their rounding."""
    if declared is None or not len(Y):
        return
    atoms, Y = declared_atoms(declared, Y), Y.detach()
    outside = (Y - atoms.clip(Y)).abs() > 16 * precision * Y.abs().amax(0)
    for row, j in outside.nonzero()[:1].tolist():
        raise ValueError(
            f"{f'Output {j} has the' if len(Y.mT) > 1 else 'The'} value {Y[row, j].item():.9g} at "
            f"{X[row].tolist()}{', which' * (len(Y.mT) > 1)} lies outside output_range, "
            f"{tuple(atoms.limits[:, j].tolist())}. Correct the range or the function."
        )


def recognised(
    X: Tensor, Y: Tensor, precision: float, declared: Range | None = None, smooth: Any = ()
) -> Atoms:
    """What ``n x m`` values show, within any ``declared`` limits.

    Args:
        X: The nodes' continuous inputs. Round numbers there explain round values.
        Y: The values.
        precision: Their relative rounding.
        declared: The user's limits.
        smooth: The outputs that a smooth function fits exactly, so that their ties are its own.
    """
    atoms = declared_atoms(declared, Y)
    if len(Y) < TIES + 1:
        return atoms
    limits, margins, steps, plateaus, zones, logistic = _on_host(atoms)
    ordered = np.sort(on_host(Y), 0) + 0.0  # a limit of -0 would print with its sign
    # Fractions that close in on 1 over decades, or that add up to it, are chances or shares.
    shares = np.isinf(limits[1]) & (ordered[0] >= 0) & (ordered[-1] <= 1) & (limits[0] <= 0)
    closing = _saturates(Y, Y.new_ones(1, 1))
    if shares.all():  # the points of a curve are all of one kind
        closing |= (Y.sum(-1) - 1).abs().max() <= 16 * max(precision, EPS)
        closing |= _saturates(Y, Y.new_ones(1, 1), True).any() & (len(shares) > _CURVE)
    shares &= on_host(closing.double()) > 0
    limits[:, shares] = [[0.0], [1.0]]
    ties = ordered[1:] == ordered[:-1]
    whole = (ordered == ordered.round()).all(0) | (ordered[[0, -1]] == limits).any(0)
    for j in np.flatnonzero((ties.any(0) | whole) & ~ties.all(0)):
        levels, counts = np.unique(ordered[:, j], return_counts=True)
        ends, span = levels[[0, -1]], levels[-1] - levels[0]
        gaps = np.array([levels[1] - ends[0], ends[1] - levels[-2]])
        step, inner = _step(levels, len(Y), precision), np.sort(counts[1:-1])
        stands_out = len(inner) >= TIES and inner[-1] >= max(TIES, _MORE * inner[-2])
        if stands_out and not step and not _are_round(on_host(X)):
            zones[0, j], inner = levels[1 + counts[1:-1].argmax()], inner[:-1]
        repeated = counts[[0, -1]] >= max(TIES, _MORE * inner.max(initial=1))
        apart = gaps > _UNDERFLOW * span + 16 * precision * np.abs(ends)
        held = (
            (repeated | (ends == limits[:, j]) & (counts[[0, -1]] > 1)) & apart & (j not in smooth)
        )
        if len(levels) == 2 and held.any() and _is_flag(ends, counts, limits[:, j]):
            limits[:, j], margins[:, j], plateaus[:, j] = ends, span / 2, True
            continue
        if step and not _are_round(on_host(X)):
            # Steps tie anyway, so the last one seen is no limit. Only 0 and a share's 1 are.
            share = step[1] > 1 >= ends[1] and math.isinf(limits[1, j])
            natural = 0 if ends[0] >= 0 else -math.inf, 1 if share else math.inf
            steps[:, j], limits[:, j] = step, limits[:, j].clip(*natural)
            plateaus[:, j] = ends == limits[:, j]
        else:
            limits[:, j], plateaus[:, j] = np.where(held, ends, limits[:, j]), held
            margins[:, j] = held * np.minimum(0.9 * gaps, abs(np.median(levels) - ends) / 2)
    found = Atoms(*map(Y.new_tensor, (limits, margins, steps, plateaus, zones, logistic)))
    return found._replace(plateaus=found.plateaus.bool(), logistic=atoms.logistic)


def _saturates(Y: Tensor, limits: Tensor, pooled: bool = False) -> Tensor:
    """``m`` flags for the outputs whose ``n x m`` values close in on one of ``k x m`` limits."""
    gaps = (Y - limits.unsqueeze(1)).abs().sort(1).values
    near = gaps[:, min(max(TIES, int(_NEAREST * len(Y))), len(Y)) - 1]
    # Values on a limit are a plateau, unless others come as close as rounding would leave them.
    near = near.maximum(gaps.where(gaps > 0, math.inf).amin(1))
    usual = gaps[:, len(Y) // 2].maximum(gaps.mean(1))
    return ((usual.mean(-1, True) if pooled else usual) > _SATURATED * near).any(0)


def _on_host(atoms: Atoms) -> list[Array]:
    return [on_host(part.double()).copy() for part in atoms]


def _is_flag(ends: Array, counts: Array, limits: Array) -> bool:
    """Whether two values are all there are. A lone one may be the first of a payoff's many."""
    return bool(counts.min() > 1 or (ends == [0, 1]).all() or (ends == limits).all())


def _step(levels: Array, count: int, precision: float) -> tuple[float, float] | None:
    """The numerator and the denominator of the step of which ``count`` values are multiples."""
    whole = (levels == levels.round()).all()
    per = 1.0 if whole else np.round(1 / max(np.diff(levels).min(), 1 / _MOST_STEPS))
    numbers = (levels * per).round()
    if count < (_FEWEST if whole else _REPEATED * len(levels)) or not per:
        return None
    exact = np.allclose(levels * per, numbers, 16 * precision, 0)
    if not exact or np.abs(numbers).max() > 1 / precision**0.75:
        return None
    size = float(np.gcd.reduce(numbers.astype(np.int64))) if len(levels) > TIES else 1.0
    return (size, per) if numbers[-1] - numbers[0] <= _MOST_STEPS * size else None


def _are_round(X: Array) -> bool:
    """Whether some input's values are evenly spaced, with or without holes."""
    for x in X.T:
        gaps = np.diff(np.unique(x))
        if len(gaps) and gaps.max() < len(x) * gaps.min():
            multiples = gaps / gaps.min()
            if np.allclose(multiples, multiples.round(), 1e-4):
                return True
    return False
