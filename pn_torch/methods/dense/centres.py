"""Which rows of a long table the kernel is fitted to.

A first fit to a few rows predicts all of them. The rows that it misses by far join the final fit,
with their neighbours, unless that spoils it. A bump that no kernel can follow would make the fit
rough everywhere, so its rows are set apart, and only their neighbourhoods are affected.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pn_torch.families.setting import Charts
from pn_torch.inference.table import Table
from pn_torch.methods.dense.data import known_errors, spread_rows
from pn_torch.methods.dense.neighbours import Nearest
from pn_torch.tensors import TINY

# A row is unforeseen if it is missed by so many times what this share of the rows stay within.
_FAR, _USUAL = 5.0, 0.9

# Such a row comes with at least and at most so many of its nearest, which show how far it reaches.
_BESIDE = 4, 16

# Values are sheer if all others are missed by so many times less, or, if they lie together,
# by the second number.
_SHEER = 20.0, 3.0

# A fit is spoilt if it misses the other rows by so many times as much, on about so many of them.
_SPOILT, _CHECKED = 2.0, 2048


def outlying(misses: Tensor, errors: Tensor | float = 0.0) -> Tensor:
    """``n x m`` residuals over the size at which one is unforeseen, for values with ``errors``."""
    return misses.abs() / (_FAR * (_usual(misses) + errors) + TINY**0.5)


def _usual(misses: Tensor) -> Tensor:
    return misses.abs().kthvalue(max(int(_USUAL * len(misses)), 1), 0).values


class Screening:
    """The rows of a ``table`` that a fit to a few of them does not foresee.

    Args:
        table: Its distinct rows.
        size: The number of rows for the final fit.
        charts: The measure's coordinates.
        fit: Maps a mask of rows to their :class:`~pn_torch.methods.dense.TableFit`.

    Attributes:
        sheer: ``n x m`` flags for the values that are missed by far more than any other, with none
            between. A pole or a heavy tail would have a flank.
    """

    def __init__(
        self, table: Table, size: int, charts: Charts, fit: Callable[[Tensor], Any]
    ) -> None:
        self.X, self.Y, self.size, self.fit = table.X, table.Y, size, fit
        self.Z = charts.own(table.X) / charts.own.lengthscale
        self.errors = known_errors(table, charts.given.lengthscale)
        self.few = spread_rows(self.Z, size // 4)
        self.first, self.scores = self._scores(self.few)
        # One such row among the few would blur the picture of the others.
        self.varies = torch.ones_like(self.Y[0], dtype=torch.bool)
        self.varies[self.first.constant] = False
        if (flagged := (self.scores > 1)[:, self.varies].any(-1) & self.few).any():
            self.first, self.scores = self._scores(self.few & ~flagged)
            self.varies[self.first.constant] = False
        self.sheer = torch.zeros_like(self.scores, dtype=torch.bool)
        for output in self.varies.nonzero()[:, 0].tolist():
            self.sheer[self._sheer(self.scores[:, output]), output] = True
        if self.first.options.learn_noise:  # rows picked for their residual would misstate it
            self.scores = self.scores * (self.sheer | ~self.varies)

    @cached_property
    def _nearest(self) -> Nearest:
        return Nearest(self.Z)

    def _sheer(self, scores: Tensor) -> Tensor:
        """The rows above the widest gap in one output's scores, if it is wide enough."""
        top, rows = scores.topk(max(int((1 - _USUAL) * len(scores)), 2))
        gap, last = (top[:-1] / top[1:].clamp_min(1)).max(0)
        rows, learnt = rows[: int(last) + 1], self.first.options.learn_noise
        if gap < _SHEER[1] or gap > _SHEER[0] and not learnt:
            return rows if gap > _SHEER[0] else rows[:0]
        # Rare noise would not lie together.
        beside = self._nearest.rows(self.Z[rows], _BESIDE[1] // 2)[:, 1:]
        together = torch.isin(beside, rows).any(-1).double().mean() > 0.5
        return rows if together and len(rows) > 2 else rows[:0]

    def _scores(self, rows: Tensor) -> tuple[Any, Tensor]:
        own = self.fit(rows)
        misses, seen = self.Y - own.posterior.mean(self.X), rows.nonzero()[own.kept]
        for outputs, fitted, _ in own.groups:
            misses[seen, outputs] = fitted.errors.residuals.mT * fitted.warp.unit
        return own, outlying(misses, self.errors)

    def centres(self, parting: bool) -> tuple[Tensor, Tensor]:
        """A mask of the rows to fit, and ``n x m`` flags for any values that are set apart."""
        apart = self.sheer & parting
        joined = self._worst(apart)
        if parting and ((self.scores > 1) & ~apart & self.varies).any():
            joined = self._worst(apart := apart | (self.scores > 1) & self._spoilt(joined))
        apart = apart & ~joined.unsqueeze(-1)
        free = ~(joined | apart.any(-1))
        free = free if free.sum() > self.size else ~joined
        others = spread_rows(self.Z[free], self.size - int(joined.sum()))
        return joined.masked_scatter(free, others), apart

    def _spoilt(self, joined: Tensor) -> Tensor:
        """``m`` flags for the outputs whose fit gets worse with the ``joined`` rows."""
        rows = ~((self.scores > 1).any(-1) | joined | self.few)
        rows = rows.nonzero()[:: int(rows.sum()) // _CHECKED + 1, 0]
        if not len(rows):
            return self.varies & False
        fits = self.first, self.fit(self.few & ~self.sheer.any(-1) | joined)
        without, within = (_usual(self.Y[rows] - own.posterior.mean(self.X[rows])) for own in fits)
        spoilt = self.varies & (within > _SPOILT * (without + self.errors.median(0).values))
        # Only a fit that has seen a pole or a heavy tail allows for what lies beyond it.
        for (outputs, *_), belief in zip(fits[1].groups, fits[1].beliefs):
            if spoilt[outputs].any():
                bounded = [belief.tails.moments(j) == 2 for j in range(len(outputs))]
                spoilt[outputs] &= spoilt.new_tensor(bounded)
        return spoilt

    def _worst(self, apart: Tensor) -> Tensor:
        """A mask of the most outlying rows whose values are not ``apart``, and their neighbours."""
        chosen, most = torch.zeros_like(self.few), self.size // 4
        sizes, rows = (self.scores * ~apart).amax(-1).topk(most // _BESIDE[0])
        if len(rows := rows[sizes > 1]):
            chosen[self._nearest.rows(self.Z[rows], min(most // len(rows), _BESIDE[1]))] = True
        return (chosen & ~apart.any(-1)).index_fill(0, rows, True)
