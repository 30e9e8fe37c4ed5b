"""What probabilities, quantiles and shortfalls share: points near where f passes a level."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtr

from pn_torch.inference.posterior import HeldOut
from pn_torch.quantities.base import Plan, Target, WithOptions
from pn_torch.quantities.inputs import thinned
from pn_torch.quantities.output import Output
from pn_torch.quantities.outputs import Outputs, Summed
from pn_torch.quantities.rare import DOUBT, toward
from pn_torch.quantities.recalibration import recalibration
from pn_torch.quantities.sample import Sample
from pn_torch.quantities.screen import Screen
from pn_torch.tensors import TINY

#: An event with less probability than this gets points of its own.
RARE = 0.02

# Such an event gets this many times the usual number of points.
_AIMED = 4

# Among the points at which the function is drawn, the nearest so many count as one distance, and
# these weights go to the sample's own density: before the doubt is known, and after.
_NEAREST, _EVEN_BEFORE, _EVEN_AFTER = 16, 4.0, 0.2

#: On a draw of the function, a quantile is the mean of about so many points on either side.
SMOOTHED = 6

#: Among many outputs, one whose event has fewer of the shared points needs points of its own.
HITS = 24

# Noise below this share of the values' spread hides nothing. Else two bands of so many standard
# deviations are compared.
_FAINT, _BANDS = 1e-4, (1.5, 4.5)

# The points that take the values of their nearest nodes.
_BY_NEAREST = 2048


def nearest_masses(nodes: Tensor, sample: Sample) -> Tensor:
    """The shares of a sample that are nearest to each of ``n`` nodes."""
    rows, weights = thinned(sample.weights, 1 + 0 * sample.weights, _BY_NEAREST, sample.sampled)
    nearest = torch.cdist(sample.points[rows], nodes).argmin(-1)
    return weights.new_zeros(len(nodes)).index_add(0, nearest, weights / weights.sum())


def binomial_error(share: Any, count: int) -> Any:
    """The standard error of a share of ``count`` runs, which is not 0 at either end."""
    return ((share * (1 - share) + 1 / count) / count) ** 0.5


class Level(WithOptions):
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
        rare = base.weights @ (depth(base) > 0).double() < RARE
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
        held, index, output = output.whole.held_out, output.index, self.belief(output)
        sample = self.sample(output)
        drawn, scores = self.focus(output, sample)
        values = output.shown(sample.values)
        center = self.of(values, output.weights(sample, smooth=False))
        error = output.error(sample, lambda rows, w: self.of(values[rows], w), smooth=False)

        def of(draws: Tensor) -> Tensor:
            return self.on_draws(drawn, output.shown(draws)).unsqueeze(-1)

        if output.noise.sqrt() > _FAINT * drawn.values.std():
            up, down = of(self._ripples(output, drawn, scores))
            error = torch.cat([error, (up - down).unsqueeze(-1) / 2], -1)
        if held is not None:
            own = held.mapped(lambda Y: Y[:, [index]])
            shown = drawn._replace(values=output.shown(drawn.values))
            move, doubt = self._recalibration(own, shown)
            center, error = center + move, torch.cat([error, doubt.unsqueeze(-1)], -1)
        return Plan(output, center.reshape(1), error, [drawn], of)

    def _recalibration(self, held: HeldOut, drawn: Sample) -> tuple[Tensor, Tensor]:
        return recalibration(held, drawn, self.ends, self.of)

    def recalibrated(self, found: Summed, outputs: Outputs, drawn: Sample) -> Summed:
        """The same correction as in :meth:`plan`, for all outputs."""
        if outputs.posterior.held_out is None:
            return found
        move, doubt = self._recalibration(outputs.posterior.held_out, drawn)
        error = torch.cat([found.error, doubt[:, None, None]], -1)
        return found._replace(center=found.center + move[:, None], error=error)

    def _ripples(self, output: Output, drawn: Sample, scores: Tensor) -> Tensor:
        """``2 x N`` values, moved together to either side as far as f may be flat at the level.

        Noise hides a plateau or a ridge, and no draw has one. It shows as more mass within a narrow
        band than a wider band accounts for, and that excess may all lie on one side.
        """
        values, stddev = output.predict(drawn.points)
        size = stddev.minimum(output.noise.sqrt() / (values.abs() if output.sign else 1))
        narrow, wide = (
            drawn.weights @ (scores.abs() * stddev < b * size).double() / b for b in _BANDS
        )
        share = (narrow - wide).relu() / narrow.clamp_min(TINY) / (1 - _BANDS[0] / _BANDS[1])
        return output.from_latent(output.latent(values) + share * torch.stack([size, -size]))

    def target(self, output: Output) -> Target:
        output = self.belief(output)
        drawn, scores = self.focus(output, self.sample(output))
        if self.weighs_values:
            return Target(output, drawn.points, (drawn.weights * ndtr(scores)).unsqueeze(0))
        return Target(output, drawn.points, drawn.weights, scores.abs())
