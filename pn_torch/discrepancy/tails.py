"""What no node has seen, in a tail or on a pole: its error, and which moments exist."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pn_torch.discrepancy.peaks import Peak, peaks, spike, unclimbed
from pn_torch.discrepancy.regimes import are_outer
from pn_torch.discrepancy.tail_index import STEADY, Ends, Lines, unseen
from pn_torch.inference.posterior import Fitted
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.tensors import TINY, root_sum_of_squares

# The standard deviation of the error, as a share of the unseen part. At an end it is so many times
# the share by which the last value is mispredicted, and at most the second number.
_AT_END, _MOST = 5.0, 0.75

# On a peak it rises from 0 to that between these shares. With noise or several inputs, they grow
# with a mass above the last number, as many a bounded function looks like a pole from afar.
_MISSED, _NARROW = (0.01, 0.03), 0.007

# A tail is heavy from this power on.
_HEAVY = 0.27

# A peak's power decides from the second of these spans on. A heavy one counts from the first.
_SHORT, _LONG = 0.55, 1.7

# The least doubt of that power.
_LEAST_DOUBT = 0.04

# A peak lies within this normal score in each unbounded input.
_CENTRAL = 2.0

# A peak lies at a corner if two of its normal scores exceed this.
_AT_CORNER = 1.5


class Tails:
    """Those of a fit's ``k`` outputs under a probability measure."""

    def __init__(self, fitted: Fitted, measure: Measure) -> None:
        self.fitted, self.measure, Y = fitted, measure, fitted.data.Y
        self.ends = Ends.of(measure, fitted.data.X, Y)
        self.lines = Lines(measure, fitted.data.X, Y, fitted.mean)
        if measure.dim > 1 and len(self.ends.inputs):
            self.ends = self.ends.checked(self.lines)
        self.sizes = (Y - Y.median(0).values).abs()
        self.misses = (fitted.errors.unexplained.mT * fitted.warp.slope(Y)).abs()

    @cached_property
    def peaks(self) -> list[tuple[Peak, Tensor]]:
        """Each with the share of its unseen part that is in doubt."""
        X, found = self.fitted.data.X, []
        family: Any = self.fitted.best.family
        rough = X.shape[-1] > 1 or family.setting.noisy
        # Towards an unbounded end, a large value is growth.
        allowed = ~are_outer(self.measure, X, _CENTRAL)
        if X.shape[-1] == 1:
            allowed &= (X[:, 0] > X.min()) & (X[:, 0] < X.max())
        for peak in peaks(self.fitted, self.measure, allowed):
            index, miss = peak.growth, self.misses[peak.high, peak.column].max()
            ratio = index.outer / index.inner.clamp_min(TINY)
            # A bounded peak levels off towards its top. One value alone cannot show that.
            steady = _ramp(ratio, 2 * STEADY - 1, STEADY) if peak.high.sum() > 1 else 1
            miss = (
                miss
                / self.sizes[index.row, peak.column]
                / (index.mass / _NARROW * rough).clamp_min(1)
            )
            doubt = steady * _MOST * _ramp(miss, *_MISSED)
            if index.span > _LONG and not family.follows_tails:
                # Any other fit rounds a pole off, however well it predicts the nodes around it.
                doubt = doubt.maximum(_MOST * _ramp(ratio, STEADY, (1 + STEADY) / 2))
            found += [(peak, doubt)] * bool(
                index.span > (_SHORT if index.power > _HEAVY else _LONG)
            )
        return found

    def stddev(self) -> Tensor:
        """The ``k`` standard deviations of the integrals' errors, in the user's units."""
        index = self.ends.growth
        doubt = _AT_END * self.misses.gather(0, index.row) / index.level.clamp_min(TINY)
        if not len(index.row):
            return torch.zeros_like(self.misses[0])
        beyond, setting = self.ends.unseen(), self.fitted.best.family.setting  # type: ignore[attr-defined]
        if setting.control is not None:  # its own fit answers for the part that it explains
            beyond = beyond.minimum(Ends.of(self.measure, setting.X, setting.unexplained).unseen())
        errors = doubt.clamp_max(_MOST) * beyond
        # A steady power goes on, even if the fit that predicts it so well lets go of it.
        steady = (index.outer > STEADY * index.inner) & (index.inner > _HEAVY) & (beyond > 0)
        steady &= self.ends.stands_out(self.fitted.data.Y)
        if steady.any():
            errors = errors.maximum(
                steady * (STEADY * beyond - self.ends.fitted(self.lines).relu())
            )
        total, flattered = root_sum_of_squares(errors, 0), self.fitted.best.family.optimism**0.5
        for peak, doubt in self.peaks:
            # A fit rounds the whole flank off, so its misses there add to what it leaves out.
            misses = (self.misses / self.sizes)[peak.flank, peak.column].clamp_max(1).mean()
            flank = flattered * misses * peak.volume
            total[peak.column] += doubt * (unseen(peak.growth) + flank)
        return total

    def level(self) -> Tensor:
        """The ``k`` sizes of the lowest end or peak that may hide something; else the largest."""
        ends, Y = self.ends.growth.level, self.fitted.data.Y
        ends = ends.where(self.ends.stands_out(Y) & (self.ends.unseen() > 0), torch.inf)
        least = torch.cat([ends, self.sizes.amax(0, keepdim=True)]).amin(0)
        for peak, doubt in self.peaks:
            if doubt > 0:
                least[peak.column] = least[peak.column].minimum(2 * peak.growth.level)
        return least

    @cached_property
    def _finite_moments(self) -> list[tuple[int, str | int]]:
        X, Y = self.fitted.data.X, self.fitted.data.Y
        found: list[tuple[int, str | int]] = [(2, "")] * Y.shape[-1]
        for peak, doubt in self.peaks:
            # The masses come from the fit, so the power is as unsure as its halves differ.
            index, row = peak.growth, int(peak.growth.row)
            upper = index.power + (index.outer - index.inner).abs() / 2 + _LEAST_DOUBT
            count = int(index._replace(power=upper).moments())
            if peak.growth.span > _LONG and doubt >= _MOST and count < found[peak.column][0]:
                chart = scored(self.measure)
                far = normal_inputs(chart) & (chart.standardize(X[row]).abs() > _AT_CORNER)
                names = [self.measure.label(i) for i in far.nonzero()[:, 0].tolist()]
                found[peak.column] = (
                    count,
                    "a corner of " + " and ".join(names) if names[1:] else row,
                )
        family: Any = self.fitted.best.family
        missed = self.misses > self.sizes / 2
        on_line = family.chart.space.dim == 1 and not family.setting.noisy
        for column, y in enumerate(Y.mT if on_line else ()):
            top = spike(self.measure.standardize(X)[:, 0], y) if found[column][0] else None
            if top is not None and missed[top, column] and not are_outer(self.measure, X)[top]:
                found[column] = 0, top
        for column, top in unclimbed(self.fitted, self.measure):
            found[column] = 0, top
        counts = self.ends.moments(Y, self.measure.dim)
        for end, column in (counts < 2).nonzero().tolist():
            if counts[end, column] <= found[column][0]:
                side, i = "upper" if self.ends.sides[end] > 0 else "lower", self.ends.inputs[end]
                place = f"the {side} end of {self.measure.label(int(i))}"
                found[column] = int(counts[end, column]), place
        return found

    def moments(self, column: int) -> int:
        """How many of an output's first two moments look finite."""
        return self._finite_moments[column][0]

    def place(self, column: int) -> str | int:
        """Where it grows fastest: an end or a corner in words, or the row of an inner peak."""
        return self._finite_moments[column][1]


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return torch.clamp((x - start) / (end - start), 0, 1)
