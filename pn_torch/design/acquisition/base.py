"""What every design criterion needs to be a BoTorch acquisition function."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from pn_torch.design.criteria.ensemble import Pooled
from pn_torch.design.criteria.estimate import Estimate
from pn_torch.design.criteria.forecast import Belief, Forecast
from pn_torch.functionals import Functional, as_functional
from pn_torch.gp.conditioned import Observation
from pn_torch.gp.process import Process
from pn_torch.losses import LossLike, SquaredError, as_loss
from pn_torch.measures import MeasureLike
from pn_torch.models.names import inputs_of, read_points
from pn_torch.models.view import as_process, default_observe
from pn_torch.tensors import (
    EPS,
    ArrayLike,
    as_points,
    as_rows,
    as_tensor,
    check_finite,
    map_tensors,
)

# Candidates are scored in batches of about this many numbers, for this typical amount of data.
_BATCH, _DATA = 2**20, 256

# Beyond the logarithm of any float64, so an infinite criterion ranks below every finite one.
LOG_INFINITY = 1500.0


class DesignAcquisition(AcquisitionFunction):
    """A criterion for observing a model at ``X``, as a BoTorch acquisition function.

    ``acqf(X)`` is -log(criterion after ``X`` and ``X_pending``), so larger is better and rescaling
    the problem only shifts it. With a cost model it is log(fall of the criterion) - log(cost).
    The model's hyperparameters and data are read once, here.

    Args:
        model: Any model that :func:`~pn_torch.integrate_model` accepts.
        target: A functional, or a measure for its integral.
        loss: The loss over the target's components; squared error by default.
        observe: Maps ``[batch] x q x d`` points to the functional that is observed there, such as
            ``operator.at``. By default the model's values.
        X_pending: ``n x d`` points whose values are on their way.
        cost_model: A BoTorch cost model, or a function from points to one positive cost each.
        noise: The noise variance of a new observation, or a function from points to
            ``[batch] x q`` variances. By default the model's own.
    """

    _log = True

    #: Whether the criterion is a multiple of the sum of the weighted target's variances.
    is_trace = False

    #: Whether it is a smooth, increasing function of the target's covariance. A user's own loss
    #: or transform may have jumps.
    is_analytic = True

    #: Differences in ``acqf(X)`` below this are not worth a search.
    resolution = 0.0

    _before: Tensor | None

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
    ) -> None:
        super().__init__(model)
        self.loss, self.cost_model, self.noise = as_loss(loss), cost_model, noise
        self.observes_values = observe is None
        self.observe = default_observe(model) if observe is None else observe
        target = as_functional(target).in_order(inputs_of(model))
        process = as_process(model, target.dim)
        process = Pooled(process) if is_ensemble(model) else process
        marginal = process(map_tensors(self._target(process, target), Tensor.detach))
        self._present = Belief(process, marginal, self._root())
        self.batch_shape = np.broadcast_shapes(
            marginal.mean.shape[:-1], self._present.variances.shape[:-1]
        )
        self._sizes: dict[int, int] = {}
        self.set_X_pending(X_pending)

    def _target(self, process: Process, target: Functional) -> Functional:
        """The functional that the criterion is about."""
        return target

    def suggestions(self, count: int, seed: int) -> Tensor | None:
        """``count x d`` points that a search should try first, if the criterion knows of any."""
        return None

    def _root(self) -> Tensor | None:
        """The weights that the criterion applies to the target."""
        if not isinstance(self.loss, SquaredError):
            raise ValueError(
                f"{type(self).__name__} takes only the weights of a SquaredError as its loss. "
                "qBPN and qBayesRisk take any."
            )
        return self.loss.root

    @abstractmethod
    def _log_criterion(self, forecast: Forecast) -> Tensor:
        """``R x [batch]`` logarithms of independent estimates of the criterion."""

    def _draws_held(self) -> int:
        """How many vectors of the target's size one candidate holds in memory."""
        return 1

    @property
    def X_pending(self) -> Tensor | None:
        """``n x d`` points that count as observed, though their values are not yet known."""
        return self._pending

    @X_pending.setter
    def X_pending(self, X: ArrayLike) -> None:
        # BoTorch's wrappers assign this directly.
        pending = None if X is None else self._points(X, "X_pending").detach()
        belief = self._present
        if pending is not None and pending.shape[-2]:
            belief = belief.planning(self.observation(pending))
        self._pending, self.belief, self._before = pending, belief, None

    def set_X_pending(self, X_pending: ArrayLike = None) -> None:
        """Set :attr:`X_pending`."""
        self.X_pending = X_pending

    def _points(self, X: ArrayLike, name: str = "X", checked: bool = True) -> Tensor:
        X = read_points(self.model, X, name)
        points = as_points(X, name) if checked else as_rows(X, name)
        return points.to(self._present.process.noise.device)

    def observation(self, X: Tensor) -> Observation:
        """The planned observation at ``[batch] x q x d`` points."""
        functional = self.observe(X)
        if not isinstance(functional, Functional):
            raise ValueError(
                "observe must map points to a functional, as pn.Evaluation and operator.at do, "
                f"but it returned {type(functional).__name__}."
            )
        if self.noise is None:
            return Observation(functional)
        noise = as_tensor(self.noise(X) if callable(self.noise) else self.noise, "noise").to(X)
        if (check_finite(noise, "noise") < 0).any():
            raise ValueError("noise holds variances, which cannot be negative.")
        size = functional.size(self._present.process.num_outputs)
        if noise.ndim:
            noise = noise.reshape(X.shape[:-1]).repeat_interleave(size // max(X.shape[-2], 1), -1)
        return Observation(functional, None, noise.expand(*noise.shape[:-1], size), False)

    def cost(self, X: Tensor) -> Tensor:
        """The ``[batch] x q`` costs of ``[batch] x q x d`` points."""
        model: Any = self.cost_model
        cost = model.posterior(X).mean if isinstance(model, Model) else model(X)
        if cost.numel() != X.shape[:-1].numel() or not (cost > 0).all():
            raise ValueError("cost_model must give one positive cost for each point.")
        return cost.reshape(X.shape[:-1]).to(X)

    def batch_size(self, X: Tensor) -> int:
        """How many candidates like the ``q x d`` points ``X`` are scored at a time."""
        if (q := self._sizes.get(len(X))) is None:
            q = self._sizes[len(X)] = self.observe(X).size(self._present.process.num_outputs)
        t = self._present.variances.shape[-1]
        return max(1, _BATCH // (t * (q + self._draws_held()) + q * (q + _DATA)))

    def _evaluate(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The finite log criterion, ``R x [batch]``, and ``[batch]`` flags for an infinite one."""
        if not self.batch_shape and X.shape[:-2].numel() > 1:
            flat, shape = X.flatten(end_dim=-3), X.shape[:-2]
            if (step := self.batch_size(flat[0])) < len(flat):
                logs, flags = zip(*map(self._evaluate, flat.split(step)))
                return torch.cat(logs, 1).unflatten(1, shape), torch.cat(flags).view(shape)
        forecast = Forecast(self.belief, self.observation(X))
        values = self._log_criterion(forecast).movedim(0, -1)
        # Fantasies share their covariance, but each is owed a value.
        batch = np.broadcast_shapes(values.shape[:-1], self.batch_shape)
        return values.expand(*batch, -1).movedim(-1, 0), self._improper(forecast).expand(batch)

    def _improper(self, forecast: Forecast) -> Tensor:
        return forecast.improper

    def forward(self, X: ArrayLike) -> Tensor:
        """The ``batch`` values of ``batch x q x d`` candidates. Larger is better."""
        X = self._points(X, checked=False)  # the functional that observes them checks them
        value = self._value(X if X.ndim > 2 else X.unsqueeze(0))
        # BoTorch's optimisers need a graph, even from a loss that has no gradient.
        return value if value.requires_grad else value + 0 * X.sum((-2, -1))

    def _value(self, X: Tensor) -> Tensor:
        logs, improper = self._evaluate(X)
        value = -log_mean(logs)
        if self.cost_model is not None:
            now = self.belief.unchanged
            if self._before is None:
                self._before = log_mean(self._log_criterion(now))
            fall = self._log_fall(self._before, -value)
            value = torch.where(self._improper(now), value, fall) - self.cost(X).sum(-1).log()
        return value - LOG_INFINITY * improper

    def _log_fall(self, before: Tensor, after: Tensor) -> Tensor:
        """The log of what is gained, from the log criterion before and after."""
        return before + (-torch.expm1((after - before).clamp_max(-EPS))).log()

    def estimate(self, X: ArrayLike) -> Estimate:
        """:meth:`criterion` with its Monte Carlo standard error.

        ``acqf.estimate(A) - acqf.estimate(B)`` is the paired comparison of two designs.
        """
        logs, improper = self._evaluate(self._points(X))
        return Estimate(torch.where(improper, torch.inf, logs.exp()))

    def criterion(self, X: ArrayLike) -> Tensor:
        """The ``[batch]`` criterion after ``[batch] x q x d`` points. Smaller is better."""
        return self.estimate(X).mean


def log_mean(logs: Tensor) -> Tensor:
    """The logarithm of the mean of replicates, from their ``R x [batch]`` logarithms."""
    return logs[0] if len(logs) == 1 else logs.logsumexp(0) - math.log(len(logs))
