"""The default inference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from botorch.fit import fit_gpytorch_mll
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from pn_torch.estimate.distribution import Distribution
from pn_torch.estimate.result import Result
from pn_torch.measures import Measure
from pn_torch.models import FunctionalGP
from pn_torch.tensors import EPS


@dataclass(frozen=True)
class Inference:
    """The options of the default inference."""

    learn_noise: bool = False
    calibration: str = "average"
    degree: int = 0

    def __call__(
        self,
        X: Tensor,
        Y: Tensor,
        measure: Measure,
        Yvar: Tensor | None = None,
        precision: float = EPS,
    ) -> Result:
        """The integrals of checked ``n x m`` values at ``n x d`` nodes."""
        model = FunctionalGP(X, Y, Yvar, learn_noise=self.learn_noise)
        if len(X) > 2:
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        with torch.no_grad():
            return Result.of(model.posterior_of(measure), model, X=X, Y=Y)
