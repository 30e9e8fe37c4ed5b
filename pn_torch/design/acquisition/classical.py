"""The alphabet criteria, information gain and uncertainty sampling.

All take the arguments of :class:`DesignAcquisition`. Σ is the target's covariance after ``X``,
and the weights Λ come from ``loss=SquaredError(Λ)``. Source: Oates et al., Section 3.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.design.criteria.estimate import Estimate
from pn_torch.design.criteria.forecast import Forecast
from pn_torch.tensors import EPS, ArrayLike, as_tensor, check_finite


class qAOptimality(DesignAcquisition):
    """The A-criterion tr(Λ Σ), which is the Bayes risk under squared loss.

    The arguments are those of :class:`DesignAcquisition`; the weights of ``loss`` are Λ.
    """

    is_trace = True

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        return forecast.variances.sum(-1).log().unsqueeze(0)


class qCOptimality(qAOptimality):
    """The c-criterion c^T Σ c: the variance of one combination of the target's components.

    The other arguments are those of :class:`DesignAcquisition`.

    Args:
        c: ``t`` coefficients, by keyword. They are not needed for a target of one component, or
            with ``loss=SquaredError(c c^T)``.
    """

    def __init__(self, *args: Any, c: ArrayLike = None, **kwargs: Any) -> None:
        self._c = None if c is None else check_finite(as_tensor(c, "c"), "c").reshape(-1, 1)
        super().__init__(*args, **kwargs)
        if self.belief.scale.shape[-1] > 1:
            raise ValueError("The target has several components; give their coefficients as c.")

    def _root(self) -> Tensor | None:
        root = super()._root()
        if self._c is not None and root is not None:
            raise ValueError("Give either c or the weights of the loss, not both.")
        return root if self._c is None else self._c.detach()


class qDOptimality(DesignAcquisition):
    """The D-criterion det(Λ^1/2 Σ Λ^1/2), over the range of Λ if it is singular.

    It is the limit of the Bayes risk under :class:`~pn_torch.losses.ZeroOne` for a small ball.

    The arguments are those of :class:`DesignAcquisition`; the weights of ``loss`` are Λ.
    """

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        return forecast.log_det().unsqueeze(0)


class qEOptimality(DesignAcquisition):
    """The E-criterion: the largest eigenvalue of Λ^1/2 Σ Λ^1/2.

    The arguments are those of :class:`DesignAcquisition`; the weights of ``loss`` are Λ.
    """

    def _draws_held(self) -> int:
        return self.belief.scale.shape[-1]

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        return torch.linalg.eigvalsh(forecast.covariance)[..., -1].log().unsqueeze(0)


class qInformationGain(DesignAcquisition):
    """The expected information gain about the target, (log det Σ_0 - log det Σ) / 2 nats.

    ``acqf(X)`` is the gain from ``X`` and ``X_pending``, and ``criterion(X)`` is minus that, as in
    Equation 7 of Oates et al. With a cost model, ``acqf(X)`` is log(gain from X) - log(cost).
    The arguments are those of :class:`DesignAcquisition`.
    """

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        return ((forecast.log_det() - self._present.unchanged.log_det()) / 2).unsqueeze(0)

    def _log_fall(self, before: Tensor, after: Tensor) -> Tensor:
        return (before - after).clamp_min(EPS).log()

    def estimate(self, X: ArrayLike) -> Estimate:
        logs, improper = self._evaluate(self._points(X))
        return Estimate(torch.where(self._present.unchanged.improper & ~improper, -torch.inf, logs))


class qUncertaintySampling(DesignAcquisition):
    """Observe where the model is least sure. The target plays no part.

    ``acqf(X)`` is the log determinant of the covariance of the new observations: their log
    variance for q = 1. ``criterion(X)`` is the reciprocal of that determinant.
    The arguments are those of :class:`DesignAcquisition`.
    """

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        return -forecast.process.solver.log_det.unsqueeze(0)

    def _improper(self, forecast: Forecast) -> Tensor:
        return torch.tensor(False, device=forecast.process.noise.device)

    def _log_fall(self, before: Tensor, after: Tensor) -> Tensor:
        return -after
