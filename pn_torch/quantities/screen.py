"""Finding a level among very many points, with the expansion as a cheap first look."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pn_torch.quantities.expansion import Expansion
from pn_torch.quantities.output import Output
from pn_torch.quantities.proposal import Proposal
from pn_torch.quantities.sample import Sample, frame_of
from pn_torch.tensors import EPS, TINY

# The points that show the trend, and the least at which the posterior mean is asked.
_PILOT, _LEAST = 1024, 64

# A center this near the origin only gives a direction.
_NUDGE = 1e-9

# A screened point is safely on one side beyond this many of the expansion's typical errors.
_SAFE = 3.5

# That band is never narrower than this, in standard deviations, or rounding would rule it.
_NARROWEST = 1e-4

# A point with less than this share of the usual weight does not move a level.
_NEGLIGIBLE = 0.05


class Screen:
    """Very many points that the expansion values, and the posterior mean only near a level."""

    def __init__(self, output: Output) -> None:
        self.output, base = output, output.central
        latent = output.latent(base.values)
        self.origin, self.unit = frame_of(latent, base.weights)
        self.expansion = (
            Expansion(output.polynomials, base.rule, (latent - self.origin) / self.unit)
            if output.sign or base is not output.sample
            else output.expansion
        )
        self.points = base._replace(values=base.values[:0])
        self.exact = latent.new_full((max(output.effort.screened, output.budget),), math.nan)
        # Sobol points are evenest in their first coordinate, which is turned along the trend.
        scores, pilot = Proposal.centered(output.inputs).draw(output.inputs, _PILOT, 1)
        trend = torch.nn.functional.normalize(self.expansion(pilot.points) @ scores, dim=0)
        self.proposal = Proposal.centered(output.inputs, _NUDGE * trend)

    def sample(self, depth: Callable[[Sample], Tensor]) -> Sample:
        """Points whose values are the posterior mean's own wherever their ``depth`` is small."""
        output, base = self.output, self.output.central
        distance = depth(base).abs() / self.unit
        near = distance.topk(max(len(distance) // 16, 1), largest=False).indices
        weights = base.weights[near] / base.weights[near].sum().clamp_min(TINY)
        width = _SAFE * (self.expansion.residual[near].square() @ weights).sqrt()
        # Elsewhere the errors may be larger, so the width takes in all that could cross the level.
        errors = self.expansion.residual.abs()
        crossing = (errors > distance) & (base.weights > _NEGLIGIBLE / len(errors))
        width = width.maximum((errors * crossing).max()) + _NARROWEST
        share = float(base.weights @ (distance <= width).double()) + EPS
        budget = output.budget
        size = min(2 ** int(math.log2(budget / min(share, 1))), output.effort.screened)
        sample = self._guessed(budget if output.inputs.standard.has_draws else size)
        distance = depth(sample).abs() / self.unit
        count = len(distance) if len(distance) <= budget else int((distance <= width).sum())
        rows = distance.topk(min(max(count, _LEAST), 2 * budget), largest=False).indices
        found = self._with_exact(sample, rows)
        errors = (output.latent(found.values[rows]) - output.latent(sample.values[rows])).abs()
        if len(rows) == len(distance) or errors.quantile(0.95) <= self.unit * width:
            return found
        # The expansion is worse than it seemed, so none of its values stay.
        return self._with_exact(self._guessed(budget), torch.arange(budget, device=rows.device))

    def _with_exact(self, sample: Sample, rows: Tensor) -> Sample:
        """``sample`` with the posterior mean's own values in ``rows``."""
        new = rows[self.exact[rows].isnan()]
        self.exact[new] = self.output.mean(sample.points[new])
        return sample._replace(values=sample.values.index_copy(0, rows, self.exact[rows]))

    def _guessed(self, size: int) -> Sample:
        """The first ``size`` points, with the expansion's values."""
        if len(self.points.values) < size:
            rule = self.proposal.draw(self.output.inputs, size, 0)[1]
            latent = self.origin + self.unit * self.expansion(rule.points)
            self.points = Sample(*rule, self.output.from_latent(latent))
        return Sample(*self.points.rule.first(size), self.points.values[:size])
