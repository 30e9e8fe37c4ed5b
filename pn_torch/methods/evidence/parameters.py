"""The posterior of the parameters, as a measure."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned
from pn_torch.measures import BATCHES, Empirical, Measure
from pn_torch.measures.empirical import choose
from pn_torch.methods.evidence.warped import Tangent, WarpedGP

# The draws in each batch, and the most nats by which a batch's error may move a draw's weight.
_DRAWS, _MOST_TILT = 2048, 4.0


class Draws(Empirical):
    """Draws from a fitted posterior, whose batches differ by the fit's error as well as by chance.

    An integral against them reads its error from the batches, and so includes both.

    Args:
        points: ``N x d`` draws.
        tilts: ``N`` logarithms of the factors on their weights within a batch.
    """

    def __init__(self, points: Tensor, tilts: Tensor) -> None:
        super().__init__(points, sampling_error=True)
        self.tilts = tilts

    def reweighted(self, rows: slice | Tensor, weights: Tensor) -> Empirical:
        new = super().reweighted(rows, weights)
        vars(new)["tilts"] = self.tilts[rows]
        return new

    def batch(self, index: int) -> Measure:
        points, weights, tilts = (
            t.tensor_split(BATCHES)[index] for t in (self.points, self.weights, self.tilts)
        )
        return Empirical(points, weights * tilts.exp()).named(self.names)


def parameters(model: WarpedGP, tangent: Tangent, prior: Measure, seed: int) -> Measure:
    """Likelihood times prior, normalised: the summed points, resampled by their shares."""
    X, shares = tangent.particles.X, tangent.shares
    if tangent.particles.exact:
        return Empirical(X[shares > 0], shares[shares > 0]).named(prior.names)
    random = np.random.default_rng(seed)
    size = BATCHES * _DRAWS
    X = X[choose(shares, (torch.arange(size).to(X) + 0.5) / size)]
    # A batch stands for an eighth of the draws, so its error is that much larger than theirs.
    errors = [_error(model, part, random) for part in X.tensor_split(BATCHES)]
    tilts = (math.sqrt(BATCHES) * torch.cat(errors)).clamp(-_MOST_TILT, _MOST_TILT)
    return Draws(X, tilts).named(prior.names)


def _error(model: WarpedGP, X: Tensor, random: np.random.Generator) -> Tensor:
    """A plausible error of the log-likelihood: the fit to its own residuals, with random signs."""
    process = model.base.process()
    assert isinstance(process, Conditioned)
    marginal, residuals = process(Evaluation(X)), process.leave_one_out().values
    signs = X.new_tensor(random.choice([-1.0, 1.0], len(residuals)))
    dual = process.solver.fit((signs * residuals).unsqueeze(-1)).dual[:, 0]
    error = model.unwarp(marginal.mean)[1] * (dual @ marginal.observed_cross)
    return error - error.median()
