"""Whether a function is the one that gave some stored values.

A fingerprint that matches settles it for nothing. Otherwise a few values are computed again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from pn_torch.study.digits import rounding
from pn_torch.study.fingerprint import Fingerprint, Place
from pn_torch.study.journal import JournalError, Record
from pn_torch.study.ledger import Values

# How many values are computed again: after any change, and after a new real number or file,
# which is more often meant and may show in only a part of the domain. Noise needs the latter twice.
_FEW, _MORE = 2, 6
# A difference below this share of the values' spread is rounding within the function.
_NEGLIGIBLE = 1e-6
# A table is taken to have this many digits or more, and to rise by so many ranges across an input.
_FEWEST_DIGITS, _STEEPEST = 4, 4.0
# The chance of refusing a noisy function that has not changed.
_FALSE_ALARM = 1e-4
# The most nodes from which to choose, and the most moments of a function that a record keeps.
_CANDIDATES, _MOMENTS = 1024, 8
# Stands for minus infinity, so that such values have differences.
_LOG_ZERO = -1e100


class Stored(NamedTuple):
    """One function's values at ``n x d`` nodes, its record if it has one, and where they are."""

    X: np.ndarray
    values: Values
    record: Record | None
    where: str


class Identity:
    """One function in the course of a run.

    Its counters, lists and log files change as it is called. They are its ``state``, which is
    learnt by watching it and is left out of its fingerprint.

    Args:
        function: The user's function.
        name: What to call it in a message.
    """

    def __init__(self, function: Any, name: str) -> None:
        self.function, self.name = function, name
        self.moments = [Fingerprint(function)]
        self.state: set[Place] = set()
        self.caution: str | None = None
        self._earlier: list[str] = []

    def watch(self) -> None:
        """Look again: after its first value, and when the run ends."""
        # What only the first call changes may be a model that it loads, which is no state.
        kinds = ("file",) if len(self.moments) == 1 else ("file", "number", "list")
        self.moments.append(Fingerprint(self.function))
        self.state |= self.moments[-2].changed(self.moments[-1], kinds)

    def record(self) -> Record:
        """What a journal or a result keeps of it."""
        summaries = [moment.summary(self.state) for moment in self.moments[:1] + self.moments[2:]]
        known = dict.fromkeys([*self._earlier, *(s.whole for s in summaries if s.whole)])
        return {
            "checksums": list(known)[:1] + list(known)[1:][1 - _MOMENTS :],
            "reals": summaries[0].reals,
            "parts": summaries[0].names,
            "state": sorted(map(list, self.state)),
            **({"caution": self.caution} if self.caution else {}),
        }

    def claim(
        self,
        stored: Stored,
        evaluate: Callable[[np.ndarray], list[Values | None]],
        count: int | None,
        noisy: bool,
    ) -> None:
        """Take ``stored`` as this function's values, or raise ``JournalError``.

        Args:
            stored: The values.
            evaluate: Calls the function at each of some nodes, and gives ``None`` where it fails.
            count: How many values to compute again, if the user says so.
            noisy: Whether the function is known to have noise.
        """
        record, total = stored.record, len(stored.X)
        change, wanted = f"Nothing says which function gave the values in {stored.where}", _FEW
        if record is not None:
            state = set(map(tuple, record["state"]))
            own = self.moments[0].summary(state)
            if own.whole in record["checksums"]:
                self.state |= state
                self._earlier += record["checksums"]
                change, wanted = f"{self.name} looks the same as for {stored.where}", 0
            else:
                change = self._change(record["parts"], own.names, stored.where)
                new = own.reals != record["reals"] and own.reals[0] >= record["reals"][0]
                wanted = _MORE if new else _FEW
        if count is None and not wanted:
            self.caution = self.caution or (record or {}).get("caution")
        elif count != 0:
            checked = _Comparison(stored, evaluate, change).run(count or wanted, noisy)
            if count is None and checked < total:
                self.caution = (
                    f"{change}. {checked} of the {total:,} values were computed again and agree, "
                    f"so all are used. If {self.name} may differ elsewhere, pass recheck={total} "
                    "to compare them all; if it is the same, recheck=0 ends this caution."
                )

    def _change(self, old: dict[str, str], new: dict[str, str], where: str) -> str:
        names = [name for name in new if name in old and old[name] != new[name]]
        if not names and old.keys() == new.keys():
            return f"{self.name} holds objects that cannot be compared with those for {where}"
        listed = f" ({', '.join(names[:4])})" if names else ""
        return f"{self.name} has changed{listed} since it gave the values in {where}"


class _Comparison:
    """Stored values against new ones at the same nodes."""

    def __init__(
        self, stored: Stored, evaluate: Callable[[np.ndarray], list[Values | None]], change: str
    ) -> None:
        self.X, self.values, self.evaluate, self.change = stored.X, stored.values, evaluate, change
        self.Y = self._finite(stored.values.Y)
        self.precision = stored.values.precision

    @staticmethod
    def _finite(Y: np.ndarray) -> np.ndarray:
        return np.where(np.isneginf(Y), _LOG_ZERO, Y)

    def run(self, count: int, noisy: bool) -> int:
        """Compare about ``count`` values. Returns how many were, and raises if they differ."""
        order = _telling(self.X, self.Y, max(count, _MORE))
        rows, new = self._again(order[:count])
        excess = (np.abs(new - self.Y[rows]) - self._tolerance(rows)).max(1)
        if (excess <= 0).all():
            return len(rows)
        worst = excess.argmax()  # NaN first
        # A function that repeats its new value has no noise that could explain the old one.
        if np.isnan(excess[worst]) or (
            not noisy and (self._again(rows[[worst]])[1] == new[worst]).all()
        ):
            self._refuse(rows[worst], new[worst])
        return self._run_noisy(order)

    def _run_noisy(self, rows: np.ndarray) -> int:
        """An F test of the differences from the stored values against those between two new."""
        rows, first = self._again(rows)
        kept, second = self._again(rows)
        rows, first = kept, first[np.isin(rows, kept)]
        mean = (first + second) / 2
        gaps = np.maximum(np.abs(mean - self.Y[rows]) - self._tolerance(rows), 0) ** 2 / 1.5
        noise = ((first - second) ** 2 / 2).sum(0)
        limit = stats.f.isf(_FALSE_ALARM / len(noise), len(rows), len(rows))
        if not (gaps.sum(0) <= limit * noise).all():
            worst = gaps.max(1).argmax()
            self._refuse(rows[worst], mean[worst], ", which its noise does not explain")
        return len(rows)

    def _again(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the rows at which the function works, and its values there."""
        found = [(row, v) for row, v in zip(rows, self.evaluate(self.X[rows])) if v is not None]
        if not found:
            raise JournalError(f"{self.change}, and it now fails at their nodes. {_WAYS_ON}")
        for row, values in found:
            self.precision = max(self.precision, values.precision)
            if values.Y.shape[1] != self.Y.shape[1]:
                self._refuse(row, values.Y[0])
        return np.array([r for r, _ in found]), self._finite(np.vstack([v.Y for _, v in found]))

    def _tolerance(self, rows: np.ndarray) -> np.ndarray:
        Y, Yvar = self.values.Y, self.values.Yvar
        usual = self.Y[np.isfinite(Y).all(1)] if np.isfinite(Y).any() else np.zeros_like(Y)
        center = np.median(usual, 0)
        own = np.abs(np.nan_to_num(Y[rows], neginf=0))
        tolerance = 64 * self.precision * (own + np.abs(center))
        tolerance += np.maximum(rounding(Y[rows], 6), self._written()[rows])
        tolerance += _NEGLIGIBLE * np.median(np.abs(usual - center), 0)
        return tolerance if Yvar is None else tolerance + 6 * np.sqrt(Yvar[rows])

    def _written(self) -> np.ndarray:
        """How far the values may be off if they, and so their nodes, went through a text file."""
        Y = np.where(np.isfinite(self.values.Y), self.values.Y, 0)
        own = rounding(Y, _FEWEST_DIGITS)
        if len(Y) < 2 or not own.any():
            return own
        moved = rounding(self.X, _FEWEST_DIGITS) / np.maximum(np.ptp(self.X, axis=0), 1e-300)
        moved = np.where(np.ptp(self.X, axis=0) > 0, moved, 0).sum(1, keepdims=True)
        return own + _STEEPEST * moved * np.ptp(Y, axis=0)

    def _refuse(self, row: int, new: np.ndarray, why: str = "") -> NoReturn:
        new = np.where(new == _LOG_ZERO, -np.inf, new)
        raise JournalError(
            f"{self.change}, and they belong to a different function: at x = "
            f"{self.X[row].tolist()} the stored value is {self.values.Y[row].squeeze().tolist()}, "
            f"but this one gives {new.squeeze().tolist()}{why}. {_WAYS_ON}"
        )


_WAYS_ON = (
    "No value is lost. For a new function, use a new path and no resume. If it is the same one, "
    "pass recheck=0 to use the values as they are."
)


def _telling(X: np.ndarray, Y: np.ndarray, count: int) -> np.ndarray:
    """Up to ``count`` rows, in the order in which they are likely to show another function.

    The largest value shows a factor. The two sides of the steepest step show a threshold that has
    moved. The others are as far as can be from those before, in the ranks of nodes and values.
    """
    rows = np.arange(len(X))
    if count >= len(X) > _CANDIDATES:
        return rows
    # A node that was copied with few digits may not be quite where its value was computed.
    if len(exact := np.flatnonzero((X.round(10) != X).any(1))) >= count:
        rows = exact
    rows = rows[:: max(len(rows) // max(_CANDIDATES, count), 1)]
    X, Y = stats.rankdata(X[rows], axis=0), Y[rows]
    places = np.column_stack([X, stats.rankdata(Y[:, 0]) / 2])
    steep: list[int] = []
    if count <= _CANDIDATES:
        apart = cdist(X, X) + np.diag(np.full(len(X), np.inf))
        nearest = apart.argmin(1)
        steps = (np.abs(Y - Y[nearest]) / np.maximum(np.ptp(Y, axis=0), 1e-300)).max(1)
        steep = [int(steps.argmax()), int(nearest[steps.argmax()])]
    chosen = [int(np.abs(np.where(Y != _LOG_ZERO, Y, 0)).max(1).argmax())]
    distance = np.full(len(rows), np.inf)
    while len(chosen) < min(count, len(rows)):
        distance = np.minimum(distance, np.linalg.norm(places - places[chosen[-1]], axis=1))
        distance[chosen[-1]] = -1
        steep = [row for row in steep if row not in chosen]
        chosen.append(steep[0] if steep and len(chosen) >= _FEW else int(distance.argmax()))
    return rows[chosen]
