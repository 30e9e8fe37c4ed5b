"""One output of a result, with the samples of it that several quantities share."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.discrepancy.tail_index import tail_index
from pn_torch.inference.atoms import Atoms
from pn_torch.inference.combined import Constant
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.rules import gathers
from pn_torch.inference.warps import LARGEST_LOG
from pn_torch.quantities.expansion import Basis, Expansion
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.proposal import Proposal
from pn_torch.quantities.sample import Sample, Sums, frame_of, heaviness_of
from pn_torch.quantities.selection import one_output
from pn_torch.quantities.spots import may_hide, spots_of, with_spots
from pn_torch.tensors import EPS, TINY

# A rule in which less than this share of the points count has left the bulk behind.
_CENTRAL = 0.3


# The most steps in tilting a rule's weights.
_NEWTON_STEPS = 20

# A tail's power is read from this rank inwards, if the values rise by this factor; and its doubt.
_TOP, _RISE, _POWER_DOUBT = 12, 3.0, 0.15


class Effort(NamedTuple):
    """How many points an output gets.

    Attributes:
        size: Those of a rule for the posterior mean, where an expansion does most of the work.
        drawn: Those at which the function is drawn, for one quantity.
        screened: The most that the expansion values, in the search for a level.
        cheap: The factor on the points near a level in up to three inputs, where they cost little.
    """

    size: int
    drawn: int
    screened: int
    cheap: int = 1


#: For an estimate, for a summary, and for the choice of nodes.
FULL, QUICK, DESIGN = (
    Effort(8192, 640, 2**17, 4),
    Effort(2048, 256, 2**15),
    Effort(2048, 420, 2**14),
)


class Output(Sums):
    """The belief about f_j(X), for X from a result's measure. Points are ``inputs``' coordinates.

    Args:
        whole: The belief about all outputs.
        X: The nodes behind it. Any further column, such as a fidelity, is left out.
        inputs: The measure.
        index: j.
        effort: How many points to use.
        signed: Whether the output may be taken to keep the sign of its values so far.
        Y: Its ``n`` values at the nodes, which may show what even points would miss.

    Attributes:
        posterior: That output alone.
        varies: Whether anything was fitted.
        noise: The variance of a new value's noise, of length 1.
        shared: What several quantities use, by its class.
        atoms: If this is the function behind an output, the map to that one's values.
        sign: The sign that it keeps if it is normal in its logarithm, and otherwise 0.
    """

    posterior: Any
    atoms: Atoms | None = None

    def __init__(
        self,
        whole: Posterior,
        X: Tensor,
        inputs: Inputs,
        index: int,
        effort: Effort = FULL,
        signed: bool = True,
        Y: Tensor | None = None,
    ) -> None:
        self.Y = Y if Y is None else Y.detach()
        self.whole, self.inputs, self.index, self.effort = whole, inputs, index, effort
        self.posterior, self.X = one_output(whole, index, signed), X.detach()[:, : inputs.dim]
        self.nodes, self.noise = inputs.coordinates(self.X), self.posterior.noise
        self.varies = not isinstance(getattr(self.posterior, "whole", None), Constant)
        self.shared: dict[type, Any] = {}
        self._pilot = self.mean(inputs.even(64).points)
        self.sign = int(self._pilot[0].sign()) if self.posterior.signed[0] else 0

    @cached_property
    def either_sign(self) -> Output:
        """The same output, without the belief that it keeps the sign of its values so far."""
        return Output(self.whole, self.X, self.inputs, self.index, self.effort, False, self.Y)

    @cached_property
    def hidden(self) -> Output:
        """The function behind an output's limits and steps, which has none; or else itself."""
        if not isinstance(self.posterior, Limited):
            return self
        found = Output(self.posterior.latent, self.X, self.inputs, 0, self.effort, Y=self.Y)
        found.atoms = self.posterior.atoms
        return found

    def shown(self, values: Tensor) -> Tensor:
        """The output's values, for those of a :attr:`hidden` function."""
        return values if self.atoms is None else self.atoms(values.unsqueeze(-1))[..., 0]

    @property
    def budget(self) -> int:
        """The points at which to ask the posterior mean about one level."""
        return self.effort.size * max(self.effort.cheap // math.ceil(self.inputs.dim / 3), 1)

    def mean(self, Z: Tensor) -> Tensor:
        """The best guess at ``N x d`` coordinates."""
        return self.posterior.median(self.inputs.points(Z))[:, 0] if len(Z) else Z[:, 0]

    def latent(self, values: Tensor) -> Tensor:
        """The increasing function of ``values`` that is normally distributed."""
        return self.sign * (self.sign * values).clamp_min(0).log() if self.sign else values

    def from_latent(self, latent: Tensor) -> Tensor:
        """The inverse of :meth:`latent`."""
        return (
            self.sign * (self.sign * latent).clamp_max(LARGEST_LOG).exp() if self.sign else latent
        )

    @cached_property
    def _integral(self) -> tuple[Tensor, Tensor] | None:
        """The mean and the standard deviation of E f, but for the error of a measure's draws."""
        if (belief := self.posterior.integral(self.inputs.measure)) is None:
            return None
        errors = [error for error in belief.errors if not error.cause.endswith("draws")]
        stddev = replace(belief, errors=errors).stddev()[0, 0]
        return (belief.mean[0, 0], stddev) if stddev.isfinite() else None

    def tilted(self, values: Tensor, weights: Tensor) -> Tensor:
        """The nearest ``weights``, in entropy, that give ``N`` means their known integral.

        That makes the integral a control variate for any quantity. Source: Deville and Särndal
        (1992), *Calibration Estimators in Survey Sampling*.
        """
        if self._integral is None or self.inputs.standard.has_draws:
            return weights
        gaps, logs = values - self._integral[0], weights.log()
        gaps = gaps / gaps.abs().max().clamp_min(TINY)
        for _ in range(_NEWTON_STEPS if gaps.min() < 0 < gaps.max() else 0):
            weights = logs.softmax(0)
            mean = weights @ gaps
            if mean.abs() < 4 * EPS * (weights @ gaps.abs()):
                break
            logs = logs - gaps * (mean / (weights @ (gaps - mean).square())).clamp(-2, 2)
        return weights

    def summed(self, draws: Tensor) -> Tensor:
        """``S x N`` draws at the ``drawn`` points, moved so that their sums err as E f does.

        So few points add an error of their own to a sum, and may miss what lies at a pole.
        """
        if self._integral is None:
            return draws
        errors, weights = draws - self.drawn.values, self.drawn.weights
        sums, shape = errors @ weights, errors.abs().mean(0)
        shape = shape.minimum(self.drawn.values.abs()) if self.sign else shape
        shape = shape / (shape @ weights) if shape.any() else 1 + shape
        scores = torch.special.ndtri((sums.argsort().argsort().to(sums) + 0.5) / len(sums))
        return draws + (self._integral[1] * scores - sums).unsqueeze(-1) * shape

    def predict(self, Z: Tensor) -> tuple[Tensor, Tensor]:
        """The best guess, and the standard deviation of its :meth:`latent`."""
        band = self.posterior.predict(self.inputs.points(Z))
        values, stddev = band.center[:, 0], band.scale[:, 0]
        return values, (stddev / values.abs() if self.sign else stddev).clamp_min(TINY)

    def _for_variance(self, peak: Tensor | None = None, seed: int = 0) -> Sample:
        middle = self._pilot.median()
        unit = (self._pilot - middle).abs().max().clamp_min(TINY)

        def magnitude(Z: Tensor) -> Tensor:
            # A rare event's flag or excess is the same on all of the pilot, so it has no unit.
            return ((self.mean(Z) - middle) / unit).square().clamp_max(TINY**-0.5)

        rule = self.inputs.rule(self.effort.size, self.nodes, magnitude, peak, seed)
        return Sample(*rule, self.mean(rule.points))

    @cached_property
    def at_peak(self) -> Sample | None:
        """Points around a peak, if it is too narrow for even ones and for an expansion."""
        if (peak := self.posterior.peak(0)) is None or not gathers(self.inputs.standard):
            return None
        return sample if heaviness_of(sample := self._for_variance(peak)) == 1 else None

    @cached_property
    def _even(self) -> Sample:
        return self.at_peak or self._for_variance()

    @cached_property
    def spots(self) -> Proposal | None:
        """Normals around the rows of a long table whose values are unlike any of a rule's."""
        if self.Y is None or not may_hide(self.inputs, self.Y):
            return None
        (origin, unit), nodes = frame_of(self._even.values, self._even.weights), self.nodes
        guess = Expansion(self.polynomials, self._even.rule, (self._even.values - origin) / unit)
        guessed = origin + unit * guess(nodes)

        def miss(rows: Tensor) -> Tensor:
            return (self.mean(nodes[rows]) - guessed[rows]).abs() / unit

        misses = (self.Y - guessed).abs() / unit
        return spots_of(self.inputs, nodes, misses, guess.residual.abs(), miss)

    @cached_property
    def sample(self) -> Sample:
        """A rule for moments, which reaches as far into a tail or a peak as the variance does."""
        return self._with_spots(self._even)

    @property
    def on_line(self) -> bool:
        """Whether that is made of Gauss rules between the nodes."""
        return not self.sample.sampled and self.inputs.finite is None

    def _with_spots(self, sample: Sample, seed: int = 0) -> Sample:
        if self.spots is None:
            return sample
        rule = with_spots(self.inputs, sample.rule, self.spots, seed)
        return Sample(*rule, self.mean(rule.points))

    @cached_property
    def fresh(self) -> Sample:
        """Another such rule. On the first, the terms that the expansion chose look too large.

        On a line it has many more panels.
        """
        if self.on_line:
            edges = torch.cat([self.nodes, self.inputs.even(self.effort.size // 16).points])
            rule = self.inputs.rule(self.effort.size, edges)
            return Sample(*rule, self.mean(rule.points))
        fixed = not self.sample.sampled or self.inputs.standard.has_draws or self.at_peak
        return self.sample if fixed else self._with_spots(self._for_variance(seed=2), 2)

    @cached_property
    def central(self) -> Sample:
        """A rule for the bulk of the distribution: the sample, unless that has followed a tail."""
        if not self.sample.sampled or _effective(self.sample) > _CENTRAL:
            return self.sample
        rule = self.inputs.rule(self.effort.size, self.nodes)
        return Sample(*rule, self.mean(rule.points))

    @cached_property
    def frame(self) -> tuple[Tensor, Tensor]:
        """The sample's mean and its standard deviation, which is never 0."""
        return frame_of(self.sample.values, self.sample.weights)

    def scaled(self, values: Tensor) -> Tensor:
        """``values`` in that frame."""
        return (values - self.frame[0]) / self.frame[1]

    @cached_property
    def heaviness(self) -> float:
        """From 0, for tails that a polynomial can follow, up to 1."""
        return heaviness_of(self.sample)

    def tail_moments(self) -> int:
        """How many of the mean's first two moments look finite, by its largest values."""
        sample, central = self.sample, self.central
        if self.inputs.finite is not None:
            return 2
        sizes, order = (sample.values - central.values.median()).abs().sort(descending=True)
        ranks = (
            (_TOP * 1.4 ** torch.arange(12, device=order.device)).long().clamp_max(len(order) - 1)
        )
        masses = sample.weights[order].cumsum(0)[ranks].clamp_min(TINY)
        if not sizes[ranks[0]] > _RISE * sizes[ranks[-1]] > 0:
            return 2
        spread = (central.values - central.values.median()).abs().median()
        index = tail_index(ranks[0], sizes[ranks], masses.log(), spread)
        # So few points cannot show that a power falls.
        upper = index.power + _POWER_DOUBT
        return int(index._replace(power=upper, inner=upper, outer=upper).moments())

    @cached_property
    def polynomials(self) -> Basis:
        return Basis(self.inputs.standard)

    @cached_property
    def expansion(self) -> Expansion:
        """A polynomial that follows the :meth:`scaled` mean. Points at a peak can fix none."""
        values = self.scaled(self.sample.values)
        return Expansion(self.polynomials, self.sample.rule, values * (self.at_peak is None))

    @cached_property
    def drawn(self) -> Sample:
        """The part of the sample at which to draw the function: where errors would matter."""
        some = self.sample.thinned(1 + self.scaled(self.sample.values).abs(), 2 * self.effort.drawn)
        stddev = self.predict(some.points)[1] * (some.values.abs() if self.sign else 1)
        stddev = stddev / stddev.max().clamp_min(TINY) + TINY
        some = some.thinned(stddev * (1 + self.scaled(some.values).abs()), self.effort.drawn)
        return some._replace(weights=some.weights / some.weights.sum())


def _effective(sample: Sample) -> float:
    """The share of the points that count, with their uneven weights (Kish's)."""
    return 1 / (len(sample.weights) * sample.weights.square().sum().item())
