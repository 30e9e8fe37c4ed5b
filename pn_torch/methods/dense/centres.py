"""Which rows of a long table the kernel is fitted to.

A first fit to a few rows predicts all of them. The rows that it misses by far join the final fit,
with their neighbours, unless that spoils it. A bump that no kernel can follow would make the fit
rough everywhere, so its rows are set apart, and only their neighbourhoods are affected.
"""

from __future__ import annotations

from collections.abc import Callable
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

# A fit is spoilt if it misses the other rows by so many times as much, on about so many of them.
_SPOILT, _CHECKED = 2.0, 2048


def outlying(misses: Tensor, errors: Tensor | float = 0.0) -> Tensor:
    """``n x m`` residuals over the size at which one is unforeseen, for values with ``errors``."""
    return misses.abs() / (_FAR * (_usual(misses) + errors) + TINY**0.5)


def _usual(misses: Tensor) -> Tensor:
    return misses.abs().kthvalue(max(int(_USUAL * len(misses)), 1), 0).values


def centres_of(
    table: Table, size: int, charts: Charts, fit: Callable[[Tensor], Any]
) -> tuple[Tensor, Tensor]:
    """A mask of ``size`` rows to fit, and ``n x m`` flags for the values that are set apart.

    ``fit`` maps a mask of rows to their :class:`~pn_torch.methods.dense.TableFit`.
    """
    X, Y, errors = table.X, table.Y, known_errors(table, charts.given.lengthscale)
    Z = charts.own(X) / charts.own.lengthscale
    first = fit(few := spread_rows(Z, size // 4))
    misses, rows = Y - first.posterior.mean(X), few.nonzero()[first.kept]
    for outputs, fitted, _ in first.groups:
        misses[rows, outputs] = fitted.errors.residuals.mT * fitted.warp.unit
    scores, varies = outlying(misses, errors), torch.ones_like(Y[0], dtype=torch.bool)
    varies[first.constant] = False
    if first.options.learn_noise:  # rows that are picked for their residual would misstate it
        scores = scores * ~varies
    joined, apart = _worst(Z, scores, size // 4), scores > 1
    if (flagged := apart[:, varies].any(-1)).any():
        checked = ~(flagged | joined | few)
        checked = checked.nonzero()[:: int(checked.sum()) // _CHECKED + 1, 0]
        fits = fit(few & ~flagged) if (few & flagged).any() else first, fit(few | joined)
        without, within = (_usual(Y[checked] - own.posterior.mean(X[checked])) for own in fits)
        varies &= within > _SPOILT * (without + errors.median(0).values)
        varies[fits[0].constant] = False
        # Only a fit that has seen a pole or a heavy tail allows for what lies beyond it.
        for (outputs, *_), belief in zip(fits[1].groups, fits[1].beliefs):
            if varies[outputs].any():
                bounded = [belief.tails.moments(j) == 2 for j in range(len(outputs))]
                varies[outputs] &= varies.new_tensor(bounded)
        joined = _worst(Z, scores * ~varies, size // 4, (apart & varies).any(-1))
    apart &= varies & ~joined.unsqueeze(-1)
    free = ~(joined | apart.any(-1))
    free = free if free.sum() > size else ~joined
    return joined.masked_scatter(free, spread_rows(Z[free], size - int(joined.sum()))), apart


def _worst(Z: Tensor, scores: Tensor, most: int, barred: Tensor | None = None) -> Tensor:
    """A mask of at ``most`` so many rows: the most outlying, and their neighbours."""
    chosen = torch.zeros_like(Z[:, 0], dtype=torch.bool)
    sizes, rows = scores.amax(-1).topk(most // _BESIDE[0])
    if len(rows := rows[sizes > 1]):
        chosen[Nearest(Z).rows(Z[rows], min(most // len(rows), _BESIDE[1]))] = True
    return (chosen if barred is None else chosen & ~barred).index_fill(0, rows, True)
