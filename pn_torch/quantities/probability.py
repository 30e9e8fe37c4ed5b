"""The probability that the output lies below a limit, above one, or between two."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.atoms import TIES, Atoms
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import Posterior
from pn_torch.quantities.base import Plan
from pn_torch.quantities.levels import HITS, SMOOTHED, Level, binomial_error, nearest_masses
from pn_torch.quantities.output import Output
from pn_torch.quantities.outputs import Outputs, Pass, Summed
from pn_torch.quantities.sample import Sample
from pn_torch.quantities.transformed import Transformed
from pn_torch.tensors import TINY, as_number


@dataclass(frozen=True)
class Probability(Level):
    """P(f(X) < below), or P(f(X) > above). With both, the chance that f(X) lies between them."""

    _: KW_ONLY
    below: float | None = None
    above: float | None = None
    bounds = (0.0, 1.0)
    relative = True
    radius = 4.0

    def __post_init__(self) -> None:
        given = {name: as_number(v, name) for name, v in self._limits.items()}
        vars(self).update(given)
        if not given:
            raise ValueError("Give a limit, as in Probability(below=0) or Probability(above=3).")
        if self._ends[0] >= self._ends[1]:
            raise ValueError(
                f"Nothing is both above {self.above:g} and below {self.below:g}. For the chance of "
                "either, estimate the two probabilities in a list."
            )

    @property
    def _limits(self) -> dict[str, float]:
        sides = {"above": self.above, "below": self.below}
        return {name: limit for name, limit in sides.items() if limit is not None}

    @property
    def _ends(self) -> tuple[float, float]:
        lower = -math.inf if self.above is None else self.above
        return lower, math.inf if self.below is None else self.below

    @property
    def name(self) -> str:
        return "Probability " + " and ".join(f"{k} {v:g}" for k, v in self._limits.items())

    def ends(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return values.new_tensor(self._ends[0]), values.new_tensor(self._ends[1])

    def crossings(self, atoms: Atoms) -> tuple[Tensor, Tensor]:
        """The ends of the event, for the function behind an output's ``atoms``."""
        return atoms.crossing(self._ends[0], 1), atoms.crossing(self._ends[1], -1)

    def hidden_ends(self, output: Output, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if output.atoms is None:
            return self.ends(values, weights)
        # A limit of 0 has no logarithm.
        lower, upper = self.crossings(output.atoms)
        least = output.sign * TINY**0.5
        return lower.where(lower != 0, least), upper.where(upper != 0, least)

    def _is_open(self, atoms: Atoms, signed: Tensor) -> Tensor:
        """``m`` flags for the outputs whose limits neither rule the event out nor make it sure."""
        # An exponential is never 0, unless it is rounded.
        unmet = signed & (atoms.limits == 0) & (atoms.steps[0] == 0) & ~atoms.plateaus
        lower, upper = atoms.limits + unmet * atoms.limits.new_tensor([[TINY], [-TINY]])
        sure = (self._holds(lower) | (lower == self._ends[0]) & lower.isinf()) & (
            self._holds(upper) | (upper == self._ends[1]) & upper.isinf()
        )
        return (self._ends[0] < upper) & (lower < self._ends[1]) & ~sure

    def _by_nearest(
        self, atoms: Atoms, nodes: Tensor, Y: Tensor, sample: Sample, center: Tensor
    ) -> tuple[Tensor, Tensor]:
        """``m`` estimates and one more error of each, if the event ends on an atom that ripples.

        No draw shows how far the atom reaches. So the fit's ``center`` is compared with the answer
        in which each point takes its nearest node's value, of ``n x m``. It is held within that
        answer's binomial error, and errs by as much as the two differed.
        """
        size, extremes = atoms.steps[0] / atoms.steps[1], torch.stack(Y.aminmax(dim=0))
        piled = (Y == extremes.unsqueeze(1)).sum(1) >= TIES
        # Of steps, only the first and the last may hide a limit.
        ends = [
            (own != end).where(size == 0, (piled & ((own - extremes).abs() < size)).any(0))
            for own, end in zip(self.crossings(atoms.of_values), self._ends)
            if math.isfinite(end)
        ]
        if not (moved := torch.stack(ends).any(0) & ~atoms.is_flag).any():
            return center, center[:, None][:, :0]
        other = self.of(Y.mT, nearest_masses(nodes, sample))
        room = binomial_error(other, len(nodes))
        held = center.clamp(other - room, other + room).where(moved, center)
        return held, ((other - center) * moved)[:, None]

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        event = self._holds(values).double()
        # Weights that sum to 1 only on average are exact enough on the rarer side alone.
        inside, outside = event @ weights, (1 - event) @ weights
        return torch.where(inside < outside, inside, 1 - outside)

    def _holds(self, values: Tensor) -> Tensor:
        return (self._ends[0] < values) & (values < self._ends[1])

    def _crosses(self, posterior: Posterior, signs: Tensor) -> bool:
        """Whether it turns on a change of sign. That no run has had one does not rule it out."""
        if isinstance(posterior, Transformed):
            return not torch.equal(*self._holds(posterior.across_zero()))
        ends = [end for end in self._ends if math.isfinite(end)]
        signed = posterior.signed
        if isinstance(posterior, Limited):  # unless a limit does
            signed = signed & (posterior.atoms.limits * signs < 0).any(0)
        return any(bool((signed & (end * signs <= 0)).any()) for end in ends)

    def belief(self, output: Output) -> Output:
        crosses = self._crosses(output.posterior, output.X.new_tensor(output.sign))
        return (output.either_sign if crosses else output).hidden

    def together(self, outputs: Outputs) -> Pass:
        asked = outputs
        if self._crosses(outputs.posterior, outputs.drawn(True).values[:, 0].sign()):
            outputs = outputs.either_sign
        drawn, ends = outputs.drawn(True), list[Any](self._ends)
        is_open: Any = True
        if isinstance(outputs.posterior, Limited):
            atoms = outputs.posterior.atoms.of_values
            ends = [end.unsqueeze(-1) for end in self.crossings(atoms)]
            is_open = self._is_open(atoms, outputs.posterior.signed)

        def depth(values: Tensor) -> Tensor:
            return torch.minimum(values - ends[0], ends[1] - values)

        # So few points may all keep their side, so the step is a ramp across the nearest.
        count = min(2 * SMOOTHED, len(drawn.weights) // 16 + 1)
        width = depth(drawn.values).abs().kthvalue(count, -1, keepdim=True).values + TINY
        exact = len(drawn.weights) == len(outputs.inputs.finite[0]) if outputs.inputs.finite else 0

        def of(values: Tensor) -> Tensor:
            ramp = (
                self._holds(values).double() if exact else (depth(values) / width).clamp_(-1, 1) / 2
            )
            return (ramp @ drawn.weights * is_open).unsqueeze(-1)

        def summed() -> Summed:
            (center, error, *_), sample = outputs.summed(self.of, True, False), outputs.sample(True)
            is_sampled = bool(error.numel())
            if isinstance(whole := outputs.posterior, Limited) and outputs.table:
                (X, Y), inputs = outputs.table, outputs.inputs
                nodes = inputs.coordinates(X.detach()[:, : inputs.dim])
                held, more = self._by_nearest(whole.atoms, nodes, Y.detach(), sample, center[:, 0])
                center, error = held[:, None], torch.cat([error, more.unsqueeze(-2)], -1)
            if not is_sampled:
                return Summed(center, error)
            depths = depth(sample.values)
            gaps, near = depths.abs().topk(min(8, len(sample.weights)), largest=False)
            least = outputs.resolution(sample.weights[near].amax(-1))
            least, hits = least * is_open, (depths > 0).sum(-1)
            hits = hits.minimum(len(sample.weights) - hits)
            # A level that lies beyond the values by a quarter of their range is out of reach.
            reach = 1 - 4 * gaps[:, 0] / (depths.amax(-1) - depths.amin(-1) + TINY)
            need = (hits + reach.relu()) * (hits < HITS) * is_open * (outputs.inputs.finite is None)
            return Summed(center, torch.cat([error, least[:, None, None]], -1), need)

        return Pass(outputs, lambda: self.recalibrated(summed(), asked, drawn), drawn, of, True)

    def plan(self, output: Output) -> Plan:
        if (own := self.belief(output)).atoms and not self._is_open(
            own.atoms, own.posterior.signed
        ):
            sure = self._holds(own.shown(own.drawn.values[:1])).double()
            return Plan(
                own, sure, sure[:, None][:, :0], [own.drawn], lambda y: 0 * y[..., :1], True
            )
        plan = replace(super().plan(output), steep=True)
        is_sampled = bool(plan.error.numel())
        if own.atoms and own.Y is not None:
            known = own.atoms, own.nodes, own.Y[:, None], own.central
            held, more = self._by_nearest(*known, plan.center)
            plan = replace(plan, center=held, error=torch.cat([plan.error, more], 1))
        if not is_sampled:
            return plan
        # Batches that agree, as they do with no point in the event, resolve one point's weight.
        drawn = plan.samples[0]
        near = self.depth(plan.output, drawn).abs().topk(8, largest=False).indices
        least = output.resolution(drawn.weights[near].amin())
        return replace(plan, error=torch.cat([plan.error, least[None, None]], 1))
