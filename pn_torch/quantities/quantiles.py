"""Quantiles, and the mean beyond one."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from scipy.special import ndtri
from torch import Tensor

from pn_torch.inference.atoms import Atoms
from pn_torch.measures import Draws
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.levels import HITS, RARE, SMOOTHED, Level
from pn_torch.quantities.outputs import Outputs, Pass, Summed
from pn_torch.quantities.sample import Sample
from pn_torch.tensors import as_number


@dataclass(frozen=True)
class _Tail(Level):
    """A quantity of the values beyond a quantile, on the side of it that has less mass."""

    level: float

    def __post_init__(self) -> None:
        if not 0 < (level := as_number(self.level, "level")) < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, but is {level:g}.")
        vars(self).update(level=level)

    @property
    def _upper(self) -> bool:
        return self.level >= 0.5

    @property
    def _mass(self) -> float:
        return min(self.level, 1 - self.level)

    @property
    def radius(self) -> float:  # type: ignore[override]
        return 0.5 - float(ndtri(self._mass))

    def check(self, inputs: Inputs) -> None:
        if isinstance(inputs.standard, Draws):
            inputs.standard.check_tail(self._mass, self.name)

    def _inwards(self, values: Tensor, weights: Tensor, stop: float = 1.0) -> tuple[Tensor, Tensor]:
        """The values from the tail's end in to the mass ``stop`` or more, and the mass to each."""
        if stop < 1 and (weights == weights[0]).all():
            count = min(int(stop / weights[0]) + 2, len(weights))
            ordered = values.topk(count, largest=self._upper).values
            return ordered, weights[:count].cumsum(0).expand_as(ordered)
        ordered, order = values.sort(-1, descending=self._upper)
        return ordered, weights[order].cumsum(-1)

    def _on_few(self, values: Tensor, weights: Tensor) -> Tensor:
        """The quantity on the few points that all outputs share."""
        return self.of(values, weights)

    def together(self, outputs: Outputs) -> Pass:
        wide = self.weighs_values or self._mass < RARE
        drawn = outputs.drawn(wide)

        def summed() -> Summed:
            found, sample = outputs.summed(self.of, wide, False), outputs.sample(wide)
            if self._mass >= RARE or outputs.inputs.finite is not None:
                return found
            beyond = sample.values > found.center if self._upper else sample.values < found.center
            return found._replace(need=(HITS - beyond.sum(-1)).relu().to(found.center))

        def of(values: Tensor) -> Tensor:
            return self._on_few(values, drawn.weights).unsqueeze(-1)

        return Pass(outputs, lambda: self.recalibrated(summed(), outputs, drawn), drawn, of)

    def _between(self, values: Tensor, weights: Tensor, start: float, stop: float) -> Tensor:
        """The mean of the values between two masses from the tail's end."""
        ordered, mass = self._inwards(values, weights, stop)
        shares = mass.clamp(start, stop).diff(prepend=torch.full_like(mass[..., :1], start))
        return (ordered * (shares / shares.sum(-1, keepdim=True))).sum(-1)

    def _quantile(self, values: Tensor, weights: Tensor) -> Tensor:
        ordered, mass = self._inwards(values, weights, self._mass)
        # The least value with at least the level's mass at or below it, whatever the rounding.
        passed = (mass < self._mass * (1 + (1e-9 if self._upper else -1e-9))).sum(-1, keepdim=True)
        return ordered.gather(-1, passed.clamp_max(ordered.shape[-1] - 1))[..., 0]

    def ends(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        end, far = self._quantile(values, weights), values.new_tensor(math.inf)
        return (end, far) if self._upper else (-far, end)


@dataclass(frozen=True)
class Quantile(_Tail):
    """The value that f(X) stays at or below with probability ``level``."""

    @property
    def name(self) -> str:
        return f"{100 * self.level:.10g}% quantile"

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        return self._quantile(values, weights)

    def within(self, draws: Tensor, atoms: Atoms) -> Tensor:
        return atoms.of_values(draws)

    def _on_few(self, values: Tensor, weights: Tensor) -> Tensor:
        width = min(self._mass / 2, SMOOTHED / len(weights))
        return self._between(values, weights, self._mass - width, self._mass + width)

    def on_draws(self, drawn: Sample, values: Tensor) -> Tensor:
        # One point's error would stand for that of the whole level set, whose errors average out.
        gaps = (self._inwards(drawn.values, drawn.weights)[1] - self._mass).abs()
        width = gaps.kthvalue(min(2 * SMOOTHED, len(gaps) // 16 + 1)).values.item()
        if not 0 < width < self._mass / 4:
            return self._quantile(values, drawn.weights)
        return self._between(values, drawn.weights, self._mass - width, self._mass + width)


@dataclass(frozen=True)
class ExpectedShortfall(_Tail):
    """The mean of f(X) beyond its ``level`` quantile, or its conditional value at risk.

    A level of 0.95 gives the mean of the highest 5%, and one of 0.05 that of the lowest 5%.
    """

    weighs_values = True
    moments = 1

    @property
    def name(self) -> str:
        return f"{100 * self.level:.10g}% expected shortfall"

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        return self._between(values, weights, 0.0, self._mass)

    def within(self, draws: Tensor, atoms: Atoms) -> Tensor:
        return atoms.clip(draws)
