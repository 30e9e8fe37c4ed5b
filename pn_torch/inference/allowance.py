"""The allowance for a wrong model, from residuals that the model does not expect."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.inference.data import Data
from pn_torch.inference.rule import Rule


def allowance(rule: Rule, data: Data, kappa: Tensor) -> Tensor:
    """``k`` variances to add to the model's own.

    Leaving out node i changes the estimate by w_i r_i, its weight times its leave-one-out
    residual. The model expects r_i^2 to be s_i^2. The excess e_i = w_i sign(r_i) (r_i^2 - s_i^2)^½
    is put down to a rough part of the integrand that the model lacks, and the allowance is

        max(kappa sum_i e_i^2, kappa (sum_i e_i)^2):

    a jackknife variance or, if the residuals agree in sign, a squared bias. kappa turns
    a jackknife sum into a squared error, as it does for jumps at random places.
    """
    residuals, Y = rule.residuals, data.Y
    size = (residuals.square() - rule.expected).clamp_min(0).sqrt()
    excess = rule.weights.unsqueeze(-1) * residuals.sign() * size
    # A jump is bounded by its neighbours, but a peak at the edge of the data may be a pole.
    edge = ((data.X == data.X.amax(0)) | (data.X == data.X.amin(0))).any(-1, keepdim=True)
    outward = residuals * ((Y == Y.amax(0)).to(Y) - (Y == Y.amin(0)).to(Y))
    factor = torch.maximum(kappa, (edge * outward).clamp_max(1) * (kappa > 0))
    return torch.maximum((factor * excess.square()).sum(0), kappa * excess.sum(0).square())
