"""BPN and the Bayes risk of a Gaussian target, for any loss."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import MCSampler, SobolQMCNormalSampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from pn_torch.criteria.estimate import REPLICATES
from pn_torch.criteria.forecast import Forecast
from pn_torch.losses import ErrorLoss, Loss
from pn_torch.tensors import TINY

# A nested estimate takes one future data set for this many draws of the target.
_DRAWS_PER_DATA_SET = 8


class Risk:
    """The expected loss that an experiment leaves (Oates et al., Equations 3 and 12).

    A loss of the error alone needs only the future covariance: there is a closed form, or else an
    average over Gaussian errors. Any other loss, and any ``transform``, needs draws of the future
    mean too, and for the Bayes risk a Bayes act for each of them.

    Args:
        loss: The loss.
        bpn: Whether the answer is a draw from the posterior (BPN) or the Bayes act.
        transform: Maps ``... x t`` values of the target to the quantity of interest.
        sampler: Gives the kind, the number and the seed of the fixed draws.
    """

    def __init__(
        self,
        loss: Loss,
        bpn: bool,
        transform: Callable[[Tensor], Tensor] | None,
        sampler: MCSampler | None,
    ) -> None:
        self.loss, self.bpn, self.transform = loss, bpn, transform
        self.sampler = sampler or SobolQMCNormalSampler(torch.Size([1024]), seed=0)
        self.count = math.ceil(self.sampler.sample_shape.numel() / REPLICATES)
        #: The loss, if it depends only on the error of the target itself.
        self.of_error = loss if isinstance(loss, ErrorLoss) and transform is None else None
        self._normals: dict[tuple[int, int, int], Tensor] = {}

    def draws_held(self, variances: Tensor) -> int:
        """How many draws of the target one experiment holds in memory."""
        if self.of_error is None:
            return self.count * math.ceil(self.count / _DRAWS_PER_DATA_SET)
        return self.count * REPLICATES if self.of_error.log_expected(variances) is None else 1

    def __call__(self, forecast: Forecast) -> Tensor:
        """``R x [batch]`` logarithms of independent estimates; R is 1 for a closed form."""
        if self.of_error is None:
            values = torch.stack([self._nested(forecast, i) for i in range(REPLICATES)])
        else:
            # The difference of two posterior draws has twice the posterior's covariance.
            loss, variances = self.of_error, forecast.variances
            exact = loss.log_expected(2 * variances) if self.bpn else loss.log_risk(variances)
            if exact is not None:
                return exact.unsqueeze(0)
            normal = self._normal(self.count, forecast.error_dim, 0, variances).flatten(0, 1)
            losses = loss.of_error(forecast.errors(normal * math.sqrt(1 + self.bpn)))
            values = losses.unflatten(-1, (REPLICATES, -1)).mean(-1).movedim(-1, 0)
        if not (values >= 0).all() or values.isinf().any():
            raise ValueError(
                "The expected loss must be finite and not negative, because the acquisition value "
                f"is its logarithm, but it is {values.min().item():.3g}."
            )
        return values.clamp_min(TINY).log()

    def _nested(self, forecast: Forecast, replicate: int) -> Tensor:
        """The ``[batch]`` average over future means, and over errors around each of them."""
        shifts, sets = forecast.shifts, math.ceil(self.count / _DRAWS_PER_DATA_SET)
        outer = self._normal(sets, shifts.shape[-2] + 1, 1, shifts)[replicate, :, 1:]
        means = forecast.belief.target.mean.unsqueeze(-2) + outer @ shifts
        inner = self._normal(self.count, (1 + self.bpn) * forecast.error_dim, 0, shifts)[replicate]

        def quantity(normal: Tensor) -> Tensor:
            draws = means.unsqueeze(-2) + forecast.errors(normal).unsqueeze(-3)
            if self.transform is None:
                return draws
            values = self.transform(draws).to(draws)
            if draws.shape[:-1] not in (values.shape, values.shape[:-1]):
                raise ValueError(
                    "transform must map `... x t` to `...` or `... x k`, but it mapped "
                    f"{tuple(draws.shape)} to {tuple(values.shape)}."
                )
            return values.reshape(*draws.shape[:-1], -1)

        if self.bpn:
            return self.loss(quantity(inner[:, ::2]), quantity(inner[:, 1::2])).mean((-2, -1))
        draws, weights = quantity(inner), torch.full_like(inner[:, 0], 1 / self.count)
        return self.loss.expected(draws, weights, self.loss.bayes_act(draws, weights)).mean(-1)

    def _normal(self, count: int, dim: int, stream: int, like: Tensor) -> Tensor:
        """``R x count x dim`` fixed standard normal draws, from R independently seeded samplers."""
        if (count, dim, stream) not in self._normals:
            ones = like.new_ones(dim)
            standard = GPyTorchPosterior(MultivariateNormal(0 * ones, DiagLinearOperator(ones)))
            first = (2 * self.sampler.seed + stream) * REPLICATES
            samplers = (
                type(self.sampler)(torch.Size([count]), seed=first + i) for i in range(REPLICATES)
            )
            draws = [sampler(standard).squeeze(-1) for sampler in samplers]
            self._normals[count, dim, stream] = torch.stack(draws)
        return self._normals[count, dim, stream]
