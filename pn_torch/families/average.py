"""The plain average of the values, as a Gaussian process that is nearly all nugget."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.families.base import Family
from pn_torch.families.nugget import NuggetKernel
from pn_torch.families.setting import Setting
from pn_torch.gp.repeats import is_new
from pn_torch.inference.family import ProcessFamily

# The nugget, over the variance of the smooth part.
_NUGGET = 1e6

# Nodes follow the measure while their energy distance from it is at most so many times that which
# random draws have on average. So many draws stand for the measure, and at most as many nodes.
_FOLLOWS, _DRAWS = 3.0, 512


class Average(Family):
    """It takes part wherever the nodes could be draws from the measure. No fit may do worse."""

    label = "plain average"
    optional = is_floor = True
    bounds = 0.0, 0.0

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        # On a line the roughest kernel is the trapezoidal rule, which does no worse.
        X, applies = setting.X, setting.may_sum and setting.only_values and setting.X.shape[-1] > 1
        # A noisy repeat would refute a nugget, or prove it by chance.
        if applies and (not setting.learn_noise or is_new(X, X[:0]).all()) and follows(setting):
            yield cls(setting, setting.chart, 0.5)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return NuggetKernel(kernel, extra.new_tensor(_NUGGET))

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        return ProcessFamily.starts(self, best)


def follows(setting: Setting) -> bool:
    """Székely's test: E ‖x - y‖ twice, less E ‖x - x'‖ and E ‖y - y'‖, against the last over n."""
    chart = setting.chart
    nodes, draws = chart(setting.X)[:: len(setting.X) // _DRAWS + 1], chart.draws
    nodes, draws = ((Z - draws[0]) / chart.lengthscale for Z in (nodes, draws))
    across, own = (torch.cdist(nodes, other).mean() for other in (draws, nodes))
    theirs = chart.mean_distance
    return bool(2 * across - own - theirs < _FOLLOWS * theirs / len(nodes))
