"""Stored values against new ones at the same nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Protocol

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from pn_torch.study.digits import rounding
from pn_torch.study.journal import JournalError, Record
from pn_torch.study.ledger import Values

# A difference below this share of the values' spread is rounding within the function.
_NEGLIGIBLE = 1e-6
# A table is taken to have this many digits or more, and to rise by so many ranges across an input.
_FEWEST_DIGITS, _STEEPEST = 4, 4.0
# The levels of the tests at which a noisy function is looked at again, and is then refused.
_SUSPECT, _FALSE_ALARM = 0.02, 1e-4
# The nodes of the second look, and the neighbours that show how often a value recurs.
_CONFIRMING, _NEIGHBOURS = 6, 12
# The most repeats that wait for noise to show, unless more values than these are at stake.
_PATIENCE = 48
# No noise explains a difference of so many times the largest between repeats.
_BEYOND_NOISE = 1e4
# The most nodes from which to choose.
_CANDIDATES = 1024
# Stands for minus infinity, so that such values have differences.
_LOG_ZERO = -1e100

_WAYS_ON = (
    "No value is lost. For a new function, use a new path and no resume. If it is the same one, "
    "pass recheck=0 to use the values as they are."
)


class Stored(NamedTuple):
    """One function's values at ``n x d`` nodes, its record, where they are, and any failed runs."""

    X: np.ndarray
    values: Values
    record: Record
    where: str
    failed: Sequence[tuple[np.ndarray, str]] = ()


class Evaluate(Protocol):
    def __call__(self, X: np.ndarray, together: bool) -> list[Values | None]:
        """A value for each node, or ``None`` if it failed: from a call each, or in batches."""


class Recheck:
    """A comparison of ``count`` stored values with those of the function called ``name``.

    Attributes:
        rows: The values to compare first, which is all if they agree.
    """

    def __init__(self, stored: Stored, count: int, name: str) -> None:
        self.stored, self.name = stored, name
        self.X, self.Y = stored.X, _finite(stored.values.Y)
        # A function that computes in float32 may still return float64.
        with np.errstate(over="ignore"):
            single = (self.Y.astype(np.float32) == self.Y).all()
        self.precision = max(stored.values.precision, single * float(np.finfo(np.float32).eps))
        order = _telling(self.X, self.Y, 2 * count)
        self.rows, self._spare = order[:count], order[count:]

    def run(self, evaluate: Evaluate, noisy: bool) -> None:
        """Raise ``JournalError`` unless the values agree, up to rounding and any noise.

        Args:
            evaluate: Calls the function.
            noisy: Whether it is known to have noise, even if its repeats show none.
        """
        self._evaluate = evaluate
        noisy |= len(np.unique(np.hstack([self.X, self.Y]), axis=0)) > len(
            np.unique(self.X, axis=0)
        )
        # The largest difference between two new values at one node, for each output.
        self._noise = np.zeros(self.Y.shape[1])
        rows, first = self._again(self.rows)
        if not len(rows):
            rows, first = self._again(self._spare)
        if not len(rows):
            raise JournalError(
                f"{self.name} now fails at the nodes of the values in {self.stored.where}, so they "
                f"may belong to a different function. {_WAYS_ON}"
            )
        if not self._gaps(rows, first).any():
            return
        rows, first, second = self._paired(rows, first)
        self._wait_for_noise(rows, first)
        if self._p_value(rows, first, second, noisy) > _SUSPECT:
            return
        # Those rows were chosen for extreme values, which is where noise was at its largest.
        blind = _spread(self.X, max(len(self.rows), _CONFIRMING))
        rows, first, second = self._paired(*self._again(blind))
        if self._p_value(rows, first, second, noisy) < _FALSE_ALARM:
            worst = self._gaps(rows, first).max(1).argmax()
            self._refuse(rows[worst], first[worst], ", which its noise does not explain")

    def _again(self, rows: np.ndarray, together: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Those of the rows at which the function works, and its values there."""
        kept, Y = [], [self.Y[:0]]
        for row, values in zip(rows, self._evaluate(self.X[rows], together)):
            if values is not None:
                values = self._matched(values)
                if values.Y.shape[1] != self.Y.shape[1] or not (values.Y < np.inf).all():
                    self._refuse(row, values.Y[0])
                self.precision = max(self.precision, values.precision)
                kept.append(row)
                Y.append(_finite(values.Y))
        return np.array(kept, dtype=int), np.vstack(Y)

    def _matched(self, values: Values) -> Values:
        try:
            return values.in_order(self.stored.values.names, self.name)
        except ValueError as error:
            raise JournalError(
                f"The values in {self.stored.where} are those of other outputs: {error}"
            ) from None

    def _paired(self, rows: np.ndarray, first: np.ndarray) -> tuple[np.ndarray, ...]:
        """The rows, their new values, and a second new value for each that does not fail.

        A solver's error may depend on the rest of its batch or on its last call. That counts as
        noise, so the repeats come in a batch and in reverse.
        """
        kept, second = (array[::-1] for array in self._again(rows[::-1], together=True))
        repeats = first.copy()
        repeats[np.isin(rows, kept)] = second
        self._noise = np.maximum(self._noise, np.abs(first - repeats).max(0, initial=0))
        return rows, first, repeats

    def _wait_for_noise(self, rows: np.ndarray, first: np.ndarray) -> None:
        """Repeat the rows that disagree until their values change, or chance cannot explain it.

        Counts and rounded values, which have ties, repeat by chance: half of the time, or as often
        as their neighbours show.
        """
        wrong = (self._gaps(rows, first) > 0) & (self._noise == 0)
        rows, first, wrong = (array[wrong.any(1)] for array in (rows, first, wrong))
        if not len(rows):
            return
        ranks = stats.rankdata(self.X, axis=0)
        near = cdist(ranks[rows], ranks).argsort(1)[:, :_NEIGHBOURS]
        tied = np.array([len(np.unique(column)) < len(column) for column in self.Y.T])
        chances = np.maximum((self.Y[near] == first[:, None]).mean(1), tied / 2)
        chance = np.where(wrong, chances, 1).min(1).prod()
        rounds = math.log(_FALSE_ALARM, chance) if chance else 0
        for _ in range(int(min(rounds, max(len(self.X), _PATIENCE) / len(rows)))):
            if self._noise[wrong.any(0)].all():
                return
            self._paired(rows, first)

    def _p_value(
        self, rows: np.ndarray, first: np.ndarray, second: np.ndarray, noisy: bool
    ) -> float:
        """Fisher's combination of a t test at each node, since noise differs between nodes."""
        gaps = np.minimum(self._gaps(rows, first), self._gaps(rows, second))
        beyond = gaps > _BEYOND_NOISE * self._noise
        if noisy:  # a value that recurs is a count, whose noise may be too rare to have shown
            beyond &= ~(self.Y[:, None] == first).any(0)
        if beyond.any():
            worst = np.where(beyond, gaps, 0).max(1).argmax()
            self._refuse(rows[worst], first[worst])
        if not len(rows):
            return 1.0
        apart = np.abs(first - second)
        p = np.arctan2(math.sqrt(3) / 2 * apart, self._gaps(rows, (first + second) / 2)) * 2 / np.pi
        # Two equal repeats show no scale. Any of three values is the odd one out as often.
        p = np.where(gaps == 0, 1, np.where(apart == 0, 1 / 3, p))
        return float(stats.chi2.sf(-2 * np.log(p).sum(0), 2 * len(rows)).min() * p.shape[1])

    def _gaps(self, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
        """By how much new values differ from the stored, beyond rounding and told noise."""
        Y, Yvar = self.stored.values.Y, self.stored.values.Yvar
        usual = self.Y[np.isfinite(Y).all(1)] if np.isfinite(Y).any() else np.zeros_like(Y)
        center = np.median(usual, 0)
        Y = np.nan_to_num(Y, neginf=0)
        tolerance = 64 * self.precision * (np.abs(Y[rows]) + np.abs(center))
        tolerance += _NEGLIGIBLE * np.median(np.abs(usual - center), 0)
        tolerance += _written(self.X, Y, rows)
        tolerance += 0 if Yvar is None else 6 * np.sqrt(Yvar[rows])
        return np.maximum(np.abs(new - self.Y[rows]) - tolerance, 0)

    def _refuse(self, row: int, new: np.ndarray, why: str = "") -> NoReturn:
        new, old = np.where(new == _LOG_ZERO, -np.inf, new), self.stored.values.Y[row]
        raise JournalError(
            f"The values in {self.stored.where} belong to a different function: at x = "
            f"{self.X[row].tolist()} the stored value is {old.squeeze().tolist()}, but "
            f"{self.name} gives {new.squeeze().tolist()}{why}. {_WAYS_ON}"
        )


def _finite(Y: np.ndarray) -> np.ndarray:
    return np.where(np.isneginf(Y), _LOG_ZERO, Y)


def _written(X: np.ndarray, Y: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How far some values may be off if they, and so their nodes, went through a text file."""

    def rounded(table: np.ndarray) -> np.ndarray:
        """The whole table may have, or only the rows that were added to it."""
        alone = [rounding(table[[row]], _FEWEST_DIGITS) for row in rows]
        return np.maximum(rounding(table, _FEWEST_DIGITS)[rows], np.vstack([table[:0], *alone]))

    own, widths = rounded(Y), np.ptp(X, axis=0)
    moved = (rounded(X) / np.where(widths > 0, widths, np.inf)).sum(1, keepdims=True)
    return own + (own > 0) * _STEEPEST * moved * np.ptp(Y, axis=0)


def _candidates(X: np.ndarray, count: int) -> np.ndarray:
    rows = np.arange(len(X))
    # A node that was copied with few digits may not be quite where its value was computed.
    if len(exact := np.flatnonzero((X.round(10) != X).any(1))) >= count:
        rows = exact
    return rows[:: max(len(rows) // max(_CANDIDATES, count), 1)]


def _spread(X: np.ndarray, count: int) -> np.ndarray:
    """Up to ``count`` rows whose nodes are far apart, whatever their values are."""
    rows = _candidates(X, count)
    return rows[_farthest(stats.rankdata(X[rows], axis=0), [0], count)]


def _telling(X: np.ndarray, Y: np.ndarray, count: int) -> np.ndarray:
    """Up to ``count`` rows, in the order in which they are likely to show another function.

    The largest value shows a factor. The two sides of the steepest step show a threshold that has
    moved. The others are as far as can be from those before, in the ranks of nodes and values.
    """
    rows = _candidates(X, count)
    if count > _CANDIDATES:
        return np.random.RandomState(0).permutation(rows)[:count]
    X, Y = stats.rankdata(X[rows], axis=0), Y[rows]
    places = np.column_stack([X, stats.rankdata(Y[:, 0]) / 2])
    nearest = (cdist(X, X) + np.diag(np.full(len(X), np.inf))).argmin(1)
    steps = (np.abs(Y - Y[nearest]) / np.maximum(np.ptp(Y, axis=0), 1e-300)).max(1)
    chosen = _farthest(places, [int(np.abs(np.where(Y != _LOG_ZERO, Y, 0)).max(1).argmax())], 2)
    chosen += [int(steps.argmax()), int(nearest[steps.argmax()])]
    return rows[_farthest(places, list(dict.fromkeys(chosen)), count)]


def _farthest(places: np.ndarray, chosen: list[int], count: int) -> list[int]:
    """``chosen``, and then each time the place that is farthest from all before."""
    chosen, distance = list(chosen), cdist(places, places[chosen]).min(1)
    while len(chosen) < min(count, len(places)):
        distance[chosen] = -1
        chosen.append(int(distance.argmax()))
        distance = np.minimum(distance, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return chosen[:count]
