"""Functions that are about as smooth everywhere."""

from __future__ import annotations

from collections.abc import Iterator

from pn_torch.families.base import Family
from pn_torch.families.setting import Setting


class Stationary(Family):
    """A product Matérn kernel, or RBF, on f and on ``log |f|``."""

    optional = True
    closed_form = Family.closed_form

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        # Whether f is simpler in the user's coordinates or in standard ones is for the data to say.
        for log in () if setting.on_sphere else setting.logarithms:
            for chart in dict.fromkeys([setting.chart, setting.charts.own]):
                yield from cls.ladder(setting, chart, log)
