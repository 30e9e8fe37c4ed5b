"""A posterior as a BoTorch model, and a model as a posterior."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import Observation, condition
from pn_torch.gp.process import Marginal, Process
from pn_torch.inference.calibrated import Calibrated
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Posterior
from pn_torch.models import FunctionalGP, as_process
from pn_torch.models.base import FrozenModel
from pn_torch.models.view import join_outputs


class CalibratedGP(FunctionalGP):
    """The model that a result hands out: one output of its posterior, allowance included.

    ``covar_module`` and ``mean_module`` are those of the most probable ordinary GP. Changing or
    refitting them makes this model that GP, with no allowance. Moving or casting them does not.
    """

    _belief: Callable[[Tensor, Process], Process] | None = None

    def calibrate(self, posterior: Posterior, output: int) -> None:
        """Stand for ``posterior`` while the hyperparameters keep their present values."""
        self.stand_for(partial(Calibrated, posterior, output, self.train_X, quick=True))
        self._caches_root = True

    def stand_for(self, belief: Callable[[Tensor, Process], Process]) -> None:
        """Likewise for any ``belief``, made from the noise and the GP on the data so far."""
        self._belief, self._last, self._cache = belief, len(self.observations) - 1, None
        self._fitted, self._home = self._hyperparameters(), self.train_X.device

    def _hyperparameters(self) -> Tensor:
        own = (p for name, p in self.named_parameters() if not name.startswith("input_transform."))
        values = [p.detach().flatten().double().cpu() for p in own]
        return torch.cat(values) if values else torch.zeros(0)

    def _is_calibrated(self) -> bool:
        if self._belief is None:
            return False
        fitted, now = self._fitted, self._hyperparameters()
        return fitted.shape == now.shape and fitted.allclose(now, rtol=1e-6, atol=1e-6)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        calibrated = self._is_calibrated()
        super()._apply(fn, recurse)
        if calibrated:  # a cast may have rounded them
            self._fitted = self._hyperparameters()
        return self

    def _condition(self, process: Process, observation: Observation) -> Process:
        process, belief = condition(process, observation), self._belief
        if not belief or self.training or observation is not self.observations[self._last]:
            return process
        if not self._is_calibrated():
            return process
        if self.train_X.device == self._home:
            return belief(process.noise, process)
        plain = _Moved(process, self._home)
        return _Moved(belief(plain.noise, plain), self.train_X.device)


class _Moved(Process):
    """A process that computes on its own device, and answers on another."""

    def __init__(self, inner: Process, device: torch.device) -> None:
        self.inner, self.noise = inner, inner.noise.to(device)
        self.dim, self.num_outputs = inner.dim, inner.num_outputs

    def __call__(self, functional: Functional) -> Marginal:
        return _MovedMarginal(self, self.inner(functional.to(self.inner.noise.device)))


def _moved(name: str) -> Any:
    return property(lambda self: getattr(self.inner, name).to(self.process.noise.device))


class _MovedMarginal(Marginal):
    mean, basis, prior_variance = _moved("mean"), _moved("basis"), _moved("prior_variance")
    weights, sampling_error = _moved("weights"), _moved("sampling_error")

    def __init__(self, process: _Moved, inner: Marginal) -> None:
        super().__init__(process, inner.functional.to(process.noise.device), inner.method)
        self.inner = inner

    def cross(self, other: Any) -> Tensor:
        return self.inner.cross(other and other.inner).to(self.process.noise.device)


class ModelPosterior(Posterior):
    """A model's own posterior, with no allowance."""

    def __init__(self, model: Any) -> None:
        self.process, self.mixture = as_process(model), is_ensemble(model)
        self.dim, self.size = self.process.dim, 256
        self.signed = self.process.noise.new_zeros(self.process.num_outputs, dtype=torch.bool)

    def predict(self, X: Tensor) -> Distribution:
        def moments(part: Tensor) -> list[Tensor]:
            marginal = self.process(Evaluation(part))
            both = torch.broadcast_tensors(marginal.mean, marginal.variance)
            return [moment.unflatten(-1, (len(part), -1)) for moment in both]

        mean, variance = (torch.cat(t, -2) for t in zip(*map(moments, self.chunks(X))))
        if self.mixture:
            return Distribution(mean.transpose(-3, -2), variance.transpose(-3, -2), mixture=True)
        return Distribution(mean, variance)

    def at(self, X: Tensor) -> Belief:
        marginals = [self.process(Evaluation(X.unsqueeze(-3), j)) for j in range(len(self.signed))]
        mean = torch.cat([marginal.mean for marginal in marginals], -2)
        if self.mixture or mean.shape[:-1] != (*X.shape[:-2], len(marginals)):
            raise ValueError("Joint draws need one model, not a batch or an ensemble of them.")
        own = torch.eye(len(marginals)).to(mean).unsqueeze(-1)
        return Belief(mean, [Error(j.expand_as(mean), part) for j, part in zip(own, marginals)])


def frozen_model(posterior: Posterior, X: Tensor, noise: Tensor, correlation: Any = None) -> Any:
    """A posterior with the nodes ``X`` and ``m`` noise variances, as a BoTorch model."""
    parts = (Calibrated(posterior, j, X.detach(), own) for j, own in enumerate(noise.split(1)))
    return join_outputs(list(map(FrozenModel, parts)), correlation)
