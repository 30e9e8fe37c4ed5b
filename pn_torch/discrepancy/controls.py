"""What a control variate leaves of the values. A large control hides how that part behaves."""

from __future__ import annotations

import torch
from torch import Tensor

# The slope rests on the pairs among at most so many rows.
_ROWS = 64

# This share of a control stays in the values, or its rounding would pass for a rise or a jump.
_KEPT = 1e-3

# A control that leaves less than this share of a typical value has left only its own rounding.
_EXACT = 1e-5


def _explained(control: Tensor, Y: Tensor) -> Tensor:
    """The multiple of an ``n x 1`` control that most of the ``n x k`` values follow.

    Source: Siegel (1982), *Robust regression using repeated medians*.
    """
    x, y = (t[:: 1 + len(Y) // _ROWS] for t in (control, Y))
    slopes = ((y - y.unsqueeze(1)) / (x - x.unsqueeze(1))).nan_to_num(
        torch.nan, torch.nan, torch.nan
    )
    return control * slopes.nanmedian(0).values.nanmedian(0).values.nan_to_num(0)


def left_by(control: Tensor, Y: Tensor) -> Tensor:
    """The ``n x k`` values, less nearly all of that multiple."""
    return Y - (1 - _KEPT) * _explained(control, Y)


def is_mostly_exact(control: Tensor, Y: Tensor) -> bool:
    """Whether most values are a constant plus one multiple of the control."""
    left, whole = ((y - y.median(0).values).abs().median() for y in (Y - _explained(control, Y), Y))
    return bool(left <= _EXACT * whole)
