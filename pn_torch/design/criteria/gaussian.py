"""BPN and the Bayes risk of a Gaussian target, for any loss."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from botorch.sampling import MCSampler
from torch import Tensor

from pn_torch.design.criteria.draws import Normals
from pn_torch.design.criteria.estimate import REPLICATES
from pn_torch.design.criteria.forecast import Belief, Forecast
from pn_torch.losses import Custom, ErrorLoss, Loss, as_quantity
from pn_torch.tensors import TINY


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
        self._normal = Normals(sampler, default_size=1024)
        #: Draws of the error, and of the future mean, in each replicate.
        self.count = self._normal.count
        self.sets = 2 ** math.ceil(1 + math.log2(self.count) / 2)
        #: The loss, if it is one whose Gaussian Bayes act is known.
        self.of_error = loss if isinstance(loss, ErrorLoss) and transform is None else None
        self._ignores_mean = False

    def probe(self, belief: Belief) -> None:
        """Try a user's function on errors of every size, to see whether it needs the mean."""
        if isinstance(self.loss, Custom) and self.loss.actions is None and self.transform is None:
            now = belief.unchanged
            normal = self._normal(128, now.error_dim, 0, now.variances)
            x, a = now.errors(normal.flatten(0, 1)).chunk(2, dim=-2)
            x = 2 * x + belief.target.mean.unsqueeze(-2)
            a = x + a * torch.logspace(-6, 0.5, a.shape[-2]).to(a).unsqueeze(-1)
            shifted = self.loss(x - a, torch.zeros_like(a))
            self._ignores_mean = self.loss(x, a).allclose(shifted, rtol=1e-6, atol=0)

    def draws_held(self, variances: Tensor) -> int:
        """How many draws of the target one experiment holds in memory."""
        if self.of_error is not None and self.of_error.log_expected(variances) is not None:
            return 1
        return self.count * (REPLICATES if self.of_error or self._ignores_mean else self.sets)

    def __call__(self, forecast: Forecast) -> Tensor:
        """``R x [batch]`` logarithms of independent estimates; R is 1 for a closed form."""
        if self.of_error is not None:
            return self._of_error(self.of_error, forecast)
        if self._ignores_mean:
            values = self._centred(forecast)
        else:
            values = torch.stack([self._nested(forecast, i) for i in range(REPLICATES)])
        if not (values >= 0).all() or values.isinf().any():
            raise ValueError(
                "The expected loss must be finite and not negative, because the acquisition value "
                f"is its logarithm, but it is {values.min().item():.3g}. Add a constant to the "
                "loss, or list the acts that are allowed in pn.losses.Custom(loss, actions)."
            )
        return values.clamp_min(TINY).log()

    def _of_error(self, loss: ErrorLoss, forecast: Forecast) -> Tensor:
        # The difference of two posterior draws has twice the posterior's covariance.
        variances, dim = forecast.variances, forecast.error_dim
        exact = loss.log_expected(2 * variances) if self.bpn else loss.log_risk(variances)
        if exact is not None:
            return exact.unsqueeze(0)
        normal = self._normal(self.count, dim, 0, variances).flatten(0, 1)
        directions = normal * (math.sqrt(1 + self.bpn) / normal.norm(dim=-1, keepdim=True))
        logs = loss.log_along(forecast.errors(directions), dim).unflatten(-1, (REPLICATES, -1))
        return logs.logsumexp(-1).movedim(-1, 0) - math.log(self.count)

    def _errors(self, forecast: Forecast, rows: int | slice) -> list[Tensor]:
        """``[batch] x S x t`` errors of some replicates: two independent sets for BPN."""
        sets = 1 + self.bpn
        normal = self._normal(self.count, sets * forecast.error_dim, 0, forecast.variances)
        return [forecast.errors(normal[rows].flatten(0, -2)[:, i::sets]) for i in range(sets)]

    def _losses(self, draws: Tensor, others: Tensor | None = None) -> Tensor:
        """The loss of each draw, against its partner or else the Bayes act for all of them."""
        if others is None:
            weights = draws.new_full(draws.shape[-2:-1], 1 / draws.shape[-2])
            others = self.loss.bayes_act(draws, weights).unsqueeze(-2)
        return self.loss(draws, others)

    def _centred(self, forecast: Forecast) -> Tensor:
        losses = self._losses(*self._errors(forecast, slice(None)))
        return losses.unflatten(-1, (REPLICATES, -1)).mean(-1).movedim(-1, 0)

    def _nested(self, forecast: Forecast, replicate: int) -> Tensor:
        """The ``[batch]`` average over future means, and over errors around each of them."""
        # A Bayes act needs many errors around one mean. For BPN, each pair has means of its own.
        shifts, own = forecast.shifts, self.count if self.bpn else 1
        outer = self._normal(own * self.sets, max(shifts.shape[-2], 1), 1, shifts)[replicate]
        means = forecast.belief.target.mean.unsqueeze(-2) + outer[:, : shifts.shape[-2]] @ shifts
        means = means.unflatten(-2, (own, self.sets)).transpose(-3, -2)
        draws = (means + errors.unsqueeze(-3) for errors in self._errors(forecast, replicate))
        quantities = (as_quantity(self.transform, values, "transform") for values in draws)
        return self._losses(*quantities).mean((-2, -1))
