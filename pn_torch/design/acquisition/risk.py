"""The two criteria of Oates et al., for any loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from botorch.sampling import MCSampler
from torch import Tensor

from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.design.criteria.forecast import Forecast
from pn_torch.design.criteria.gaussian import Risk
from pn_torch.functionals import Functional
from pn_torch.losses import LossLike, SquaredError, as_loss
from pn_torch.measures import MeasureLike
from pn_torch.tensors import ArrayLike


class _ExpectedLoss(DesignAcquisition):
    _bpn: bool

    def __init__(
        self,
        model: Any,
        target: Functional | MeasureLike,
        loss: LossLike | None = None,
        observe: Callable[[Tensor], Functional] | None = None,
        X_pending: ArrayLike = None,
        cost_model: Callable[[Tensor], Tensor] | None = None,
        *,
        noise: float | Callable[[Tensor], Tensor] | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        sampler: MCSampler | None = None,
    ) -> None:
        self._risk = Risk(as_loss(loss), self._bpn, transform, sampler)
        super().__init__(
            model, target, self._risk.loss, observe, X_pending, cost_model, noise=noise
        )
        self._risk.probe(self._present)
        self.is_trace = isinstance(self._risk.of_error, SquaredError)
        self.is_analytic = self._risk.of_error is not None

    def _root(self) -> Tensor | None:
        return None if self._risk.of_error is None else self._risk.of_error.root

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        return self._risk(forecast)

    def _draws_held(self) -> int:
        return self._risk.draws_held(self.belief.scale)


class qBPN(_ExpectedLoss):
    """The expected loss between two independent draws from the posterior after ``X``.

    BPN = E l(x, x'), averaged over the values not yet seen (Oates et al., *Optimality Criteria
    for Probabilistic Numerical Methods*, Equation 12). It is in closed form where one exists, and
    else an average over fixed quasi-random draws.

    The arguments are those of :class:`DesignAcquisition`, and two more.

    Args:
        transform: Maps ``... x t`` values of the target to the ``...`` or ``... x k`` quantity
            that the loss compares, such as their maximum.
        sampler: A BoTorch sampler, for the kind, number and seed of the draws. The default is
            1,024 scrambled Sobol points.

    Example:
        >>> wiener = pn.FunctionalGP([0, 1], [0, 0], covar_module=pn.kernels.BrownianKernel())
        >>> acqf = pn.qBPN(wiener, pn.Uniform(0, 1))
        >>> round(1 / acqf.criterion([0.5]).item(), 6)  # two gaps h, and the sum of h^3 / 6
        24.0
    """

    _bpn = True


class qBayesRisk(_ExpectedLoss):
    """The expected loss of the best answer after ``X``: the BDT criterion.

    BR = E min_a E[l(x, a) | y], averaged over the values y not yet seen (Oates et al., Equations
    3 and 4). The Bayes act is the posterior mean where symmetry makes it so, and is found by
    optimisation elsewhere. The arguments are those of :class:`qBPN`.

    Example:
        >>> wiener = pn.FunctionalGP([0, 1], [0, 0], covar_module=pn.kernels.BrownianKernel())
        >>> round(1 / pn.qBayesRisk(wiener, pn.Uniform(0, 1)).criterion([0.5]).item(), 6)
        48.0
    """

    _bpn = False
