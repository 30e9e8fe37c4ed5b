"""A quick stand-in for a smooth increasing function that is dear, as a quantile function is."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from torch import Tensor

from pn_torch.tensors import EPS, Array

# The panels in a unit of the argument, and the degree on each.
_PER_UNIT, _DEGREE = 8, 8

# A panel is used if it errs at its ends by less than this change in the argument would make.
_TOLERANCE = 1e-12


class Interpolated:
    """Polynomials on panels between two ends. They give NaN beyond those, and where they fail."""

    def __init__(self, function: Callable[[Array], Array], lower: float, upper: float) -> None:
        self.lower = lower
        t = np.r_[-1, np.polynomial.chebyshev.chebpts1(_DEGREE + 1), 1]
        z = lower + (np.arange(int((upper - lower) * _PER_UNIT)) + (1 + t[:, None]) / 2) / _PER_UNIT
        x, powers = function(z), np.vander(t, _DEGREE + 1)
        with np.errstate(all="ignore"):
            series = np.linalg.solve(powers[1:-1], x[1:-1] - (middle := x[len(t) // 2]))
            series[-1] += middle
            slopes = (np.diff(x, axis=0) / np.diff(z, axis=0)).min(0)
            good = np.abs(powers @ series - x) <= _TOLERANCE * slopes + 4 * EPS * np.abs(x)
        # A panel of NaN stands for each side beyond the ends too.
        series = np.where(good.all(0), series, np.nan)
        self.series: Array = np.pad(series, [(0, 0), (1, 1)], constant_values=np.nan)

    def __call__(self, z: Tensor) -> Tensor:
        series, place = z.new_tensor(self.series), (z - self.lower) * _PER_UNIT + 1
        panel = place.nan_to_num(0).clamp(0, series.shape[-1] - 1).long()
        t, x = 2 * (place - panel) - 1, series[0].take(panel)
        for coefficients in series[1:]:
            x = coefficients.take(panel).addcmul_(x, t)
        return x
