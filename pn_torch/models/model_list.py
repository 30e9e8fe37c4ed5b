"""A list of this library's models, one for each output."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from botorch import models
from botorch.acquisition.objective import PosteriorTransform
from botorch.posteriors import Posterior
from torch import Tensor

from pn_torch.measures.alignment import aligned
from pn_torch.models.inputs import TakesInputTransform, adds_points
from pn_torch.models.names import Pending, inputs_of, name_model, outputs_of, read_points
from pn_torch.models.normal import correlated, without_floors
from pn_torch.tensors import as_points, as_tensor, join


class ModelListGP(TakesInputTransform, models.ModelListGP):
    """BoTorch's class, which like its members reads tables and puts no floor on a variance.

    Attributes:
        correlation: Computes the ``m x m`` correlations of the members' errors, if they have any.
    """

    # Outside of __dict__, which stays empty until a deferred list is built.
    __slots__ = ("pending",)

    correlation: Callable[[], Tensor] | None

    def __init__(self, *members: Any) -> None:
        super().__init__(*members)
        self.correlation = None

    @classmethod
    def deferred(cls, build: Callable[[], ModelListGP]) -> ModelListGP:
        """The list that ``build`` returns, made on first use. Many members take seconds."""
        new = cls.__new__(cls)
        object.__setattr__(new, "pending", Pending(build))
        return new

    def _build(self) -> None:
        if pending := getattr(self, "pending", None):
            built = pending.build()
            name_model(built, pending.inputs, pending.outputs)
            self.__dict__.update(vars(built))
            object.__setattr__(self, "pending", None)

    def __getattr__(self, name: str) -> Any:
        if name == "pending":
            return None
        if self.pending and not name.startswith("__"):
            self._build()
            return getattr(self, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._build()
        if name == "input_transform":  # BoTorch looks for it on the members
            for member in self.models:
                member.input_transform = value
            return
        if name == "correlation" and value is not None:
            for member in self.models:  # BoTorch's cached roots take outputs to be independent
                member._caches_root = False
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._build()
        return dict(vars(self))

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        X = as_points(read_points(self, X))
        if self.correlation is None or adds_points(self.models[0]):  # which needs cached roots
            found = super().posterior(X, output_indices, observation_noise, posterior_transform)
            return found if posterior_transform is None else without_floors(found)
        outputs = list(range(len(self.models))) if output_indices is None else output_indices
        members = [self.models[j] for j in outputs]
        posteriors, noises = [member.posterior(X) for member in members], None
        if observation_noise is True:
            observation_noise = join([member._tracked().noise for member in members], -1, 1)
            observation_noise = observation_noise.unsqueeze(-2)
        if isinstance(observation_noise, Tensor):
            noises = observation_noise + X.new_zeros(posteriors[0].mean.shape[-2], len(members))
        found = correlated(posteriors, noises, _among(self.correlation, outputs))
        if posterior_transform is None:
            return found
        return without_floors(posterior_transform(posterior=found, X=X))

    def fantasize(self, X: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._like(super().fantasize(as_points(read_points(self, X)), *args, **kwargs))

    def subset_output(self, idcs: list[int]) -> Any:
        found = super().subset_output(idcs)
        if self.correlation is not None and isinstance(found, ModelListGP):
            found.correlation = partial(_among, self.correlation, list(dict.fromkeys(idcs)))
        return found

    def condition_on_observations(self, X: list[Tensor] | Tensor, Y: Tensor, **kwargs: Any) -> Any:
        """The list after ``[batch] x n x m`` values. ``X`` may list each output's own points."""
        X = X if isinstance(X, list | tuple) else [X] * self.num_outputs
        names, outputs = inputs_of(self), outputs_of(self)
        _, values, noise = aligned(names, X[0], Y, kwargs.pop("noise", None), outputs=outputs)
        kwargs |= {} if noise is None else {"noise": as_tensor(noise, "noise")}
        points = [as_points(read_points(self, own)) for own in X]
        values = as_tensor(values, "Y", dtype=None)
        return self._like(super().condition_on_observations(points, values, **kwargs))

    def _like(self, other: Any) -> ModelListGP:
        new = type(self)(*other.models)
        new.correlation = self.correlation
        return new


def _among(correlation: Callable[[], Tensor], outputs: list[int]) -> Tensor:
    return correlation()[outputs][:, outputs]
