"""The calibrated belief about a log-likelihood."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Posterior
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.methods.evidence.warped import WarpedGP


class LogLikelihood(Posterior):
    """A warped model's logarithm, with an allowance for the model being wrong.

    The GP's error is scaled up if its leave-one-out residuals are larger than it expects. A
    second error is what the model leaves unexplained at that depth, which has no bound where the
    likelihood may be zero.

    Args:
        model: A model of the likelihood over its best value.
        best: The logarithm of that value.
    """

    def __init__(self, model: WarpedGP, best: Tensor) -> None:
        process = model.base.process()
        assert isinstance(process, Conditioned)
        self.model, self.process, self.best = model, process, best
        self.dim, self.size = process.dim, len(model.train_X)
        self.signed = best.new_zeros(1, dtype=torch.bool)
        residuals, variances = process.leave_one_out()
        self.inflation = (
            TUNING.inflation * (residuals.square() / variances).mean().clamp_min(1).sqrt()
        )

    def at(self, X: Tensor) -> Belief:
        X = X.unsqueeze(-3)
        marginal = self.process(Evaluation(X))
        log, slope = self.model.unwarp(marginal.mean)
        errors = [Error(self.inflation * slope, marginal), Error(self.model.unexplained(X, log))]
        return Belief(self.best + log, errors)
