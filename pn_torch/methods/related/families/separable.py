"""Rows that are related by a kernel on their features."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.families import Family, Setting
from pn_torch.families.base import SMOOTHNESS, shared_and_own
from pn_torch.families.gram import product_form
from pn_torch.inference.family import ProcessFamily
from pn_torch.methods.related.families.base import ByRow, is_sphere
from pn_torch.methods.related.rows import split
from pn_torch.models.hyperparameters import log_scale
from pn_torch.tensors import Array, on_host


@dataclass(frozen=True, eq=False)
class Separable(ByRow):
    """B is a product kernel on the features, with a smoothness of its own.

    An integrand may be rough in x and smooth from row to row, or the other way round.

    Attributes:
        across: That smoothness.
    """

    across: float = math.inf

    closed_form = ByRow.closed_form

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        if is_sphere(split(setting.charts.measure)[0]):  # where no joint family applies
            for across in (math.inf, 1.5):
                yield from cls.ladders(setting, across=across)
            return
        yield from cls.ladders(setting, nus=SMOOTHNESS[:-2])
        yield from cls.ladders(setting, nus=[math.inf], across=1.5)

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        across = "RBF" if math.isinf(self.across) else f"Matérn-{int(2 * self.across)}/2"
        return f"times {across} between rows {super().kind}".strip()

    @property
    def _medians(self) -> Tensor:
        return self.chart.lengthscale[self.dim :]

    def extra_root(self) -> Tensor:
        return shared_and_own(self._medians, 1.0, 1.0)

    def between(self, extra: Tensor) -> list[Kernel]:
        options = {"ard_num_dims": len(extra), "lengthscale_constraint": log_scale()}
        kernel = Family(self.setting, self.chart, self.across).stationary(**options)
        del kernel.raw_lengthscale
        kernel.raw_lengthscale = (self._medians.log() + extra).unsqueeze(0)
        return [kernel]

    def times_between(self, T: Array) -> Any:
        form = product_form(T, self.across, on_host(self._medians))

        def times(k: Array, extra: Array) -> tuple[Array, Array, Iterator[Array]]:
            B, slopes = form(extra)
            return B, k * B, (block * k for block in slopes)

        return times

    def extra_starts(self) -> Tensor:
        return self._medians.new_tensor([[0.0], [-1.0], [1.0]]).expand(-1, len(self._medians))

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        """With the lengthscales of the best family, if it has one for each column."""
        other, theta = best or (None, None)
        own = super().starts(best)
        if isinstance(other, Family) and theta is not None:
            ratios, extra, noise = other.split(theta[: len(other.root)])
            ratios = torch.cat([ratios, extra]) if isinstance(other, Separable) else ratios
            if len(ratios) + len(noise) == len(self.root):
                return torch.cat([own, torch.cat([ratios, noise]).unsqueeze(0)])
        return own

    def roughest(self, theta: Tensor) -> tuple[ProcessFamily, Tensor]:
        return (self if self.nu == 0.5 else replace(self, nu=0.5, across=0.5)), theta
