"""The posterior of the parameters, as a measure."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned
from pn_torch.measures import BATCHES, Draws, Measure
from pn_torch.measures.empirical import choose
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.methods.evidence.warped import Linearization, WarpedGP

# The draws in each batch, and the most nats by which an error may move a draw's weight.
_DRAWS, _MOST_TILT = 2048, 4.0

# The points at which a draw of the GP's own error is exact.
_ANCHORS = 128

_CARRIED = "The posterior comes from a log evidence with this caution, and bounds nothing: {}"


class Parameters(Draws):
    """Draws from a fitted posterior, whose batches differ by the fit's error as well as by chance.

    Every result under them reads its error from the batches, and so includes both.
    """

    errors: Tensor

    @classmethod
    def of(cls, points: Tensor, errors: Tensor, cautions: tuple[str, ...]) -> Parameters:
        """From ``N x d`` draws and ``BATCHES x N`` plausible errors of their log-likelihood."""
        size = len(points)
        own = torch.eye(BATCHES).to(points).repeat_interleave(size // BATCHES, -1)
        # The jackknife multiplies the changes that it sees by (B - 1) / sqrt(B).
        without = (1 - own) * _factors(errors * math.sqrt(BATCHES) / (BATCHES - 1))
        rules = torch.cat([torch.ones_like(own[:1]), without])
        numbers = {"chains": 1, "widening": 1.0, "shortfall": 1.0, "degree": 0}
        new: Any = cls.restored(
            points,
            [],
            [_CARRIED.format(text) for text in cautions],
            **numbers,
            effective_size=float(size),
            converged=not cautions,
            rules=(rules / rules.sum(-1, keepdim=True)).expand(2, -1, -1),
        )
        new.errors = errors
        return new

    def __repr__(self) -> str:
        return f"Parameters({len(self.points)} draws in {self.dim}-D)"

    def batch(self, index: int) -> Measure:
        new: Any = super().batch(index)
        if new is not self:  # it stands for an eighth of the draws, so its error is larger
            weights = new.weights * _factors(math.sqrt(BATCHES) * self.errors[index])
            new.weights = weights / weights.sum()
        return new


def _factors(errors: Tensor) -> Tensor:
    return errors.clamp(-_MOST_TILT, _MOST_TILT).exp()


def parameters(
    model: WarpedGP, tangent: Linearization, prior: Measure, cautions: tuple[str, ...], seed: int
) -> Parameters:
    """Likelihood times prior, normalised: the summed points, resampled by their shares."""
    X, shares, size = tangent.particles.X, tangent.shares, BATCHES * _DRAWS
    # The draws stop where the likelihood is as likely to be zero as not.
    chances = torch.cat([model.log_possible(x) + 0 * x[:, 0] for x in X.split(_DRAWS)]).exp()
    inside = (shares / chances).where(chances > 0.5, 0.0)
    rows = choose(inside if inside.any() else shares, (torch.arange(size).to(X) + 0.5) / size)
    rows = rows.view(-1, BATCHES).mT.flatten() if tangent.particles.exact else rows
    random = np.random.default_rng(seed)
    # The boundary may lie as far out as in, and no draw shows that side.
    edge = 2 * (chances[rows] * (1 - chances[rows])).sqrt()
    signs = X.new_tensor([1.0, -1.0]).repeat(BATCHES // 2).unsqueeze(-1)
    errors = _errors(model, X[rows], random) + signs * edge
    return Parameters.of(X[rows], errors, cautions).named(prior.names)


def _errors(model: WarpedGP, X: Tensor, random: np.random.Generator) -> Tensor:
    """Plausible errors of the log-likelihood at ``N`` points, one for each batch.

    Each is the fit to the residuals with random signs, plus a draw of the GP's own error.
    """
    process = model.base.process()
    assert isinstance(process, Conditioned)
    residuals = process.leave_one_out().values.unsqueeze(-1)
    signs = X.new_tensor(random.choice([-1.0, 1.0], (len(residuals), BATCHES)))
    dual = process.solver.fit(signs * residuals).dual
    anchors = process(Evaluation(X[:: len(X) // _ANCHORS]))
    values, vectors = torch.linalg.eigh(anchors.cross(anchors))
    roots = values.rsqrt().where(values > 1e-6 * values[-1].abs(), 0.0)
    weights = vectors * roots @ X.new_tensor(random.standard_normal((len(values), BATCHES)))
    parts = []
    for marginal in (process(Evaluation(x)) for x in X.split(_DRAWS)):
        own = dual.mT @ marginal.observed_cross + weights.mT @ anchors.cross(marginal)
        parts.append(model.unwarp(marginal.mean)[1] * own)
    errors = TUNING.tilt * torch.cat(parts, -1)
    return errors - errors.median(-1, keepdim=True).values
