"""Quantiles, and the mean beyond one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from scipy.special import ndtri
from torch import Tensor

from pn_torch.inference.atoms import TIES, Atoms
from pn_torch.inference.limited import Limited
from pn_torch.measures import Draws
from pn_torch.quantities.base import Plan
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.levels import HITS, RARE, SMOOTHED, Level, binomial_error, nearest_masses
from pn_torch.quantities.output import Output
from pn_torch.quantities.outputs import Outputs, Pass, Summed
from pn_torch.quantities.sample import Sample
from pn_torch.tensors import EPS, as_number

# The share of an atom's margin that is rounding.
_ROUNDING = 1e-6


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
        # The fit's ripples were taken in before, so here an atom only takes in rounding.
        margins = atoms.margins.where(atoms.is_flag, _ROUNDING * atoms.margins)
        zones = torch.stack([atoms.zones[0], _ROUNDING * atoms.zones[1]])
        return atoms.of_values._replace(margins=margins, zones=zones)(draws)

    def _off_atom(
        self, atoms: Atoms, nodes: Tensor, Y: Tensor, sample: Sample, center: Tensor
    ) -> Tensor:
        """``m x 1`` errors for the estimates that lie on an atom around which the fit ripples.

        No draw shows how far the atom reaches. So they are as much in doubt as the quantile of the
        ``n x m`` values at the nodes, each of which stands for the points nearest to it.
        """
        ripples = (atoms.margins > 0).any(0) & ~atoms.is_flag | (atoms.zones[1] > 0)
        if not (ripples := ripples & ((Y == atoms.of_values(center)).sum(0) >= TIES)).any():
            return center[:, None][:, :0]
        masses, room = nearest_masses(nodes, sample), 2 * binomial_error(self.level, len(Y))
        levels = (min(max(self.level + step, EPS), 1 - EPS) for step in (-room, room))
        others = torch.stack([Quantile(level).of(Y.mT, masses) for level in levels])
        return ((others - center).abs().amax(0) * ripples / 2).unsqueeze(-1)

    def plan(self, output: Output) -> Plan:
        plan, own = super().plan(output), self.belief(output)
        if own.atoms is None or own.Y is None:
            return plan
        more = self._off_atom(own.atoms, own.nodes, own.Y[:, None], own.central, plan.center)
        return replace(plan, error=torch.cat([plan.error, more], 1))

    def together(self, outputs: Outputs) -> Pass:
        found, whole = super().together(outputs), outputs.posterior
        if not (isinstance(whole, Limited) and outputs.table):
            return found
        X, Y = (t.detach() for t in outputs.table)

        def summed() -> Summed:
            own, nodes = found.summed(), outputs.inputs.coordinates(X[:, : outputs.inputs.dim])
            more = self._off_atom(whole.atoms, nodes, Y, found.drawn, own.center[:, 0])
            return own._replace(error=torch.cat([own.error, more.unsqueeze(-2)], -1))

        return found._replace(summed=summed)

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
