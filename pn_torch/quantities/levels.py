"""Quantities that turn on where the output passes a level: probabilities, quantiles, shortfalls."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from scipy.special import ndtri
from torch import Tensor
from torch.special import ndtr

from pn_torch.inference.atoms import Atoms
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import Posterior
from pn_torch.measures import Draws
from pn_torch.quantities.base import Plan, Quantity, Target
from pn_torch.quantities.inputs import Inputs, thinned
from pn_torch.quantities.output import Output, Sample
from pn_torch.quantities.outputs import Outputs, Pass, Summed
from pn_torch.quantities.rare import DOUBT, toward
from pn_torch.quantities.screen import Screen
from pn_torch.quantities.transformed import Transform, Transformed
from pn_torch.tensors import TINY, as_tensor

# An event with less probability than this gets points of its own.
_RARE = 0.02

# Such an event gets this many times the usual number of points.
_AIMED = 4

# Among the points at which the function is drawn, the nearest so many count as one distance, and
# these weights go to the sample's own density: before the doubt is known, and after.
_NEAREST, _EVEN_BEFORE, _EVEN_AFTER = 16, 4.0, 0.2

# On a draw of the function, a quantile is the mean of about so many points on either side.
_SMOOTHED = 6

# Among many outputs, one whose event has fewer of the shared points needs points of its own.
_HITS = 24

# The points that take the values of their nearest nodes.
_BY_NEAREST = 2048


class Level(Quantity):
    """A quantity of an event, lower < f(X) < upper, whose ends may depend on the distribution."""

    moments = 0

    #: Whether the values within the event count, and not only which points lie in it.
    weighs_values = False

    def ends(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The ends of the event, for ``N`` weighted values."""
        raise NotImplementedError

    def hidden_ends(self, output: Output, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The same for the function behind an output's atoms."""
        return self.ends(values, weights)

    def on_draws(self, drawn: Sample, values: Tensor) -> Tensor:
        """The quantity of ``... x N`` values at a few points."""
        return self.of(values, drawn.weights)

    def depth(self, output: Output, sample: Sample) -> Tensor:
        """How far each point lies inside the event, or its complement if that is the rarer."""
        lower, upper = map(output.latent, self.hidden_ends(output, sample.values, sample.weights))
        latent = output.latent(sample.values)
        depth = torch.minimum(latent - lower, upper - latent)
        inside = sample.weights @ (depth > 0).double()
        return -depth if 2 * inside > sample.weights.sum() else depth

    def sample(self, output: Output) -> Sample:
        """Points that give the quantity of the posterior mean closely."""
        if output.inputs.finite is not None:
            return output.sample
        base, depth = output.central, partial(self.depth, output)
        rare = base.weights @ (depth(base) > 0).double() < _RARE
        if rare or self.weighs_values or output.heaviness == 1:
            return toward(output, depth, partial(self.hidden_ends, output), _AIMED * output.budget)
        if (screen := output.shared.get(Screen)) is None:
            screen = output.shared[Screen] = Screen(output)
        return screen.sample(depth)

    def focus(self, output: Output, sample: Sample) -> tuple[Sample, Tensor]:
        """The few points whose side is most in doubt, and their depths in standard deviations."""
        depth = self.depth(output, sample)
        inside, order = depth > 0, depth.abs().argsort()
        # Each tenfold distance from the level gets as many points, whatever the doubt may be.
        nearer = torch.empty_like(depth).scatter(0, order, sample.weights[order].cumsum(0))
        even = 1 / (len(depth) * sample.weights.clamp_min(TINY))
        importance = 1 / (nearer + sample.weights[order[:_NEAREST]].sum()) + _EVEN_BEFORE * even
        some = sample._replace(values=torch.stack([sample.values, depth], -1))
        some = some.thinned(importance, 2 * output.effort.drawn)
        (values, stddev), depth = output.predict(some.points), some.values[:, 1]
        scores = depth / stddev
        doubt = ndtr((scores if self.weighs_values else -scores.abs()) / DOUBT)
        doubt = doubt / (doubt @ some.weights).clamp_min(TINY)
        doubt = doubt + _EVEN_AFTER / (len(doubt) * some.weights)
        some = some._replace(values=torch.stack([values, scores], -1))
        some = some.thinned(doubt, output.effort.drawn * 2 // 3)
        values, scores = some.values.unbind(-1)
        # The points far from the level are few, so each side is given its right mass again.
        weights = some.weights
        for side, own in ((inside, scores > 0), (~inside, scores <= 0)):
            factor = sample.weights[side].sum() / weights[own].sum().clamp_min(TINY)
            weights = torch.where(own, factor * weights, weights)
        return some._replace(weights=weights, values=values), scores

    def belief(self, output: Output) -> Output:
        """The belief to ask."""
        return output.hidden

    def plan(self, output: Output) -> Plan:
        output = self.belief(output)
        sample = self.sample(output)
        drawn = self.focus(output, sample)[0]
        values = output.shown(sample.values)
        center = self.of(values, output.weights(sample, smooth=False))
        error = output.error(sample, lambda rows, w: self.of(values[rows], w), smooth=False)

        def of(draws: Tensor) -> Tensor:
            return self.on_draws(drawn, output.shown(draws)).unsqueeze(-1)

        return Plan(output, center.reshape(1), error, [drawn], of)

    def target(self, output: Output) -> Target:
        output = self.belief(output)
        drawn, scores = self.focus(output, self.sample(output))
        if self.weighs_values:
            return Target(output, drawn.points, (drawn.weights * ndtr(scores)).unsqueeze(0))
        return Target(output, drawn.points, drawn.weights, scores.abs())


def _number(value: float, name: str) -> float:
    number = as_tensor(value, name)
    if number.numel() != 1 or not number.isfinite().all():
        raise ValueError(f"{name} must be one finite number, but is {value!r}.")
    return number.item()


@dataclass(frozen=True)
class Probability(Level):
    """P(f(X) < below), or P(f(X) > above). With both, the chance that f(X) lies between them."""

    _: KW_ONLY
    below: float | None = None
    above: float | None = None
    transform: Transform | None = field(default=None, repr=False)
    with_noise: bool = field(default=False, repr=False)
    given_success: bool = field(default=False, repr=False)
    failed_as: float | None = field(default=None, repr=False)
    bounds = (0.0, 1.0)
    relative = True
    radius = 4.0

    def __post_init__(self) -> None:
        given = {name: _number(v, name) for name, v in self._limits.items()}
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
        unmet = signed & (atoms.limits == 0) & (atoms.steps[0] == 0)  # an exponential is never 0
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
        ends = zip(self.crossings(atoms), self._ends)
        moved = torch.stack([own != end for own, end in ends if math.isfinite(end)]).any(0)
        if not (moved := moved & ~atoms.is_flag & (atoms.steps[0] == 0)).any():
            return center, center[:, None][:, :0]
        rows, weights = thinned(sample.weights, 1 + 0 * sample.weights, _BY_NEAREST, sample.sampled)
        nearest = torch.cdist(sample.points[rows], nodes).argmin(-1)
        masses = weights.new_zeros(len(nodes)).index_add(0, nearest, weights / weights.sum())
        other = self.of(Y.mT, masses)
        room = ((other * (1 - other) + 1 / len(nodes)) / len(nodes)).sqrt()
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
        if self._crosses(outputs.posterior, outputs.drawn(True).values[:, 0].sign()):
            outputs = outputs.either_sign
        drawn, ends = outputs.drawn(True), list[Any](self._ends)
        is_open: Any = True
        if isinstance(outputs.posterior, Limited):
            ends = [end.unsqueeze(-1) for end in self.crossings(outputs.posterior.atoms)]
            is_open = self._is_open(outputs.posterior.atoms, outputs.posterior.signed)

        def depth(values: Tensor) -> Tensor:
            return torch.minimum(values - ends[0], ends[1] - values)

        # So few points may all keep their side, so the step is a ramp across the nearest.
        count = min(2 * _SMOOTHED, len(drawn.weights) // 16 + 1)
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
            need = (
                (hits + reach.relu()) * (hits < _HITS) * is_open * (outputs.inputs.finite is None)
            )
            return Summed(center, torch.cat([error, least[:, None, None]], -1), need)

        return Pass(outputs, summed, drawn, of, steep=True)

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


@dataclass(frozen=True)
class _Tail(Level):
    """A quantity of the values beyond a quantile, on the side of it that has less mass."""

    level: float
    transform: Transform | None = field(default=None, kw_only=True, repr=False)
    with_noise: bool = field(default=False, kw_only=True, repr=False)
    given_success: bool = field(default=False, kw_only=True, repr=False)
    failed_as: float | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not 0 < (level := _number(self.level, "level")) < 1:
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
        wide = self.weighs_values or self._mass < _RARE
        drawn = outputs.drawn(wide)

        def summed() -> Summed:
            found, sample = outputs.summed(self.of, wide, False), outputs.sample(wide)
            if self._mass >= _RARE or outputs.inputs.finite is not None:
                return found
            beyond = sample.values > found.center if self._upper else sample.values < found.center
            return found._replace(need=(_HITS - beyond.sum(-1)).relu().to(found.center))

        return Pass(outputs, summed, drawn, lambda y: self._on_few(y, drawn.weights).unsqueeze(-1))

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
        return atoms(draws)

    def _on_few(self, values: Tensor, weights: Tensor) -> Tensor:
        width = min(self._mass / 2, _SMOOTHED / len(weights))
        return self._between(values, weights, self._mass - width, self._mass + width)

    def on_draws(self, drawn: Sample, values: Tensor) -> Tensor:
        # One point's error would stand for that of the whole level set, whose errors average out.
        gaps = (self._inwards(drawn.values, drawn.weights)[1] - self._mass).abs()
        width = gaps.kthvalue(min(2 * _SMOOTHED, len(gaps) // 16 + 1)).values.item()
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
