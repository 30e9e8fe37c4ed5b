"""How far numbers may have moved on their way through a text file."""

from __future__ import annotations

from decimal import Decimal

import numpy as np

# So many rows show how a table was written, and more digits than these lose nothing that matters.
_ROWS, _ALL = 256, 14


def rounding(table: np.ndarray, fewest: int) -> np.ndarray:
    """Half a unit of each entry's last digit, or zeros if the ``n x d`` table has all its digits.

    The table may have been written to a number of significant digits, or of decimals in each
    column. It is taken to have ``fewest`` digits or more, since 0.5 may well mean 0.500000.
    """
    sizes = np.where(np.isfinite(table) & (table != 0), np.abs(table), 0).astype(np.float64)
    written = [
        [Decimal(str(x)).normalize().as_tuple() for x in column[np.isfinite(column)]]
        for column in table[:_ROWS].T
    ]
    digits = max([fewest, *(len(x.digits) for column in written for x in column)])
    if digits > _ALL:
        return np.zeros(table.shape)
    with np.errstate(divide="ignore"):
        leading = np.floor(np.log10(sizes))
    last = [min((int(x.exponent) for x in column), default=0) for column in written]
    decimals = np.minimum(last, leading.max(0) + 1 - fewest)
    return 0.5001 * 10.0 ** np.maximum(leading + 1 - digits, decimals)
