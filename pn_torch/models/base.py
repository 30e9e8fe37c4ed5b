"""What makes a Gaussian process a BoTorch model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.models.utils import fantasize
from botorch.posteriors import Posterior
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional, Term, as_functional
from pn_torch.gp.combination import Combination, Member
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.process import Marginal, Process
from pn_torch.gp.tracked import Tracked
from pn_torch.measures import MeasureLike
from pn_torch.measures.alignment import aligned
from pn_torch.measures.labels import Names
from pn_torch.measures.reading import read_table
from pn_torch.measures.tables import Labels, point_labels
from pn_torch.models.access import box_around
from pn_torch.models.inputs import TakesInputTransform, adds_points, transform_of, transformed
from pn_torch.models.normal import as_posterior, without_floors
from pn_torch.models.rows import Memory, Rows, shared_rows
from pn_torch.tensors import ArrayLike, as_points, as_values, as_variances


class ProcessModel(TakesInputTransform, Model, FantasizeMixin):
    """A BoTorch model of whatever :meth:`process` returns.

    A subclass gives that method. It gets posteriors, conditioning, fantasies, pathwise draws and
    subsets of its outputs, and can be a member of a ``ModelListGP``.

    Attributes:
        input_names: The names of the inputs, or ``None``. Tables of points, and measures that
            have names, are matched to them.
        output_names: Those of the outputs, to which tables of values are matched.
    """

    input_names: Names = None
    output_names: Names = None
    _caches_root = False
    _memory: Memory | None = None

    def __init__(self) -> None:
        super().__init__()
        self.likelihood: Any = None  # BoTorch asks for one, but the noise is the process's

    @abstractmethod
    def process(self) -> Process:
        """The posterior at the present hyperparameters, which it keeps."""

    def live_process(self) -> Process:
        """The posterior with a graph back to the hyperparameters, if the model has any to fit."""
        return self.process()

    @property
    def num_outputs(self) -> int:
        return self.process().num_outputs

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    @property
    def _supports_cache_root(self) -> bool:
        """``qLogNoisyExpectedImprovement`` takes added points only with a cached root."""
        return self._caches_root or (adds_points(self) and self.num_outputs == 1)

    def observe(self, X: Tensor) -> Functional:
        """The functional that rows of ``train_X`` and candidates stand for."""
        return Evaluation(X)

    def columns(self, labels: Labels) -> Labels:
        """The columns that :meth:`observe` takes, from a table of points that has ``labels``."""
        return self.input_names

    def _read_points(self, X: ArrayLike) -> ArrayLike:
        return read_table(X, "X", self.columns(point_labels(X)))

    def _read_data(self, X: ArrayLike, Y: ArrayLike, noise: ArrayLike) -> tuple[Any, Any, Any]:
        X, Y, noise = aligned(self.columns(point_labels(X)), X, Y, noise, outputs=self.output_names)
        return self._observed_points(X), Y, noise

    def _frozen(self, process: Process, *parts: Any) -> FrozenModel:
        """A model of ``process`` that reads tables as this one does."""
        new = FrozenModel(process, *parts)
        new.input_names, new.output_names = self.input_names, self.output_names
        if (transform := transform_of(self)) is not None:
            new.input_transform = transform
        return new

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_memory": None}

    def region(self) -> Tensor:
        """The ``2 x d`` box around the data, within which draws of functions are most exact."""
        if (X := getattr(self, "train_X", None)) is not None:
            return box_around(next(self.observe(X).terms()).atom.X)
        process = self.process()
        return box_around(getattr(process, "nodes", process.noise.new_zeros(0, process.dim)))

    def for_draws(self) -> tuple[Process, int]:
        """The process whose covariance paths follow, and how many values one of its own sums."""
        return self.process(), 1

    def _tracked(self) -> Tracked:
        return Tracked(self.process(), self.live_process, self.parameters())

    def posterior_of(self, functional: Functional | MeasureLike) -> Marginal:
        """The posterior of a functional, or of the integral against a measure.

        Returns:
            A distribution with ``mean`` and ``variance`` (``[batch] x t``), ``covariance``,
            ``rsample`` and ``weights``, differentiable in the data and the hyperparameters.
        """
        return self._tracked()(as_functional(functional).in_order(self.input_names))

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """BoTorch's posterior over the values at ``[batch] x q x d`` points.

        Means and variances take bounded memory for any q. The covariance is built on demand.
        """
        transform, outputs = transform_of(self), output_indices
        count = shared_rows(X) if isinstance(X, Tensor) else 0
        X, process, ensemble = as_points(self._read_points(X)), self._tracked(), self._is_ensemble

        def marginal_at(X: Tensor, process: Process = process.frozen) -> Marginal:
            X = X.unsqueeze(-3) if ensemble else X
            return process(self.observe(X) if outputs is None else Evaluation(X, [outputs]))

        def attach(value: Tensor, name: str) -> Tensor:
            def compute(live: Process) -> Tensor:
                whole = getattr(marginal_at(transformed(transform, X), live), name)
                return whole[..., -value.shape[-2] :, :] if name == "covariance" else whole

            return process.attach(value, lambda live: compute(live).expand_as(value))

        rows = Rows(marginal_at, transformed(transform, X[..., count:, :] if count else X))
        memory = self._memory
        if not (memory and memory.process is process.frozen and memory.outputs == outputs):
            memory = self._memory = Memory(
                process.frozen, outputs, ensemble or bool(self.batch_shape)
            )
        if count:
            first = X.detach().flatten(end_dim=-3)[0, :count].clone()
            memory.share(rows, transformed(transform, first), vars(self).get("train_X"))
        memory.follow(rows, self.region)
        posterior = as_posterior(rows, attach, observation_noise, ensemble)
        if posterior_transform is None:
            return posterior
        return without_floors(posterior_transform(posterior=posterior, X=X))

    def _set_transformed_inputs(self) -> None:
        """The data stay in the user's units, in either mode."""

    def _revert_to_original_inputs(self) -> None:
        pass

    def _observed_points(self, X: ArrayLike) -> ArrayLike:
        """Where new values lie. Only fantasies were drawn at the transformed points."""
        transform = transform_of(self)
        return X if transform is None or fantasize.off() else transformed(transform, as_points(X))

    def fantasize(self, X: Tensor, *args: Any, **kwargs: Any) -> ProcessModel:
        """BoTorch's models after draws of the values at ``X``."""
        return super().fantasize(as_points(self._read_points(X)), *args, **kwargs)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> ProcessModel:
        """A new model that has also observed ``[batch] x q x m`` values ``Y`` at ``X``.

        ``Y`` may have further leading dimensions, as fantasies do. ``noise`` is in its units.
        The new model keeps the present hyperparameters.
        """
        if self._is_ensemble:
            raise NotImplementedError("New values would change the weights of an ensemble.")
        process, (X, Y, noise) = self.process(), self._read_data(X, Y, noise)
        X = as_points(X).to(process.noise.device)
        observed, Y = self.observe(X), as_values(Y, X.shape[-2]).to(X.device)
        if Y.shape[-2:].numel() != observed.size(process.num_outputs):
            raise ValueError(f"Y has {Y.shape[-1]} columns, but the model {self.num_outputs}.")
        variances = 0.0 if noise is None else as_variances(noise, Y, "noise").flatten(-2)
        seen = Observation(observed, Y.flatten(-2), variances, noise is None)
        batch = np.broadcast_shapes(self.batch_shape, X.shape[:-2], Y.shape[:-2])
        return self._frozen(Conditioned(process, seen), batch, self.observe, self.region())

    def get_fantasy_model(
        self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> Model:
        """:meth:`condition_on_observations` as a ``ModelListGP`` calls it: output after output."""
        m = self.num_outputs
        X, *others = inputs.unflatten(-2, (m, -1)).unbind(-3)
        if not all(X.equal(other) for other in others):
            raise ValueError("The outputs of one member of a list must share their new points.")
        Y, Yvar = (t if t is None else t.unflatten(-1, (m, -1)).mT for t in (targets, noise))
        assert Y is not None
        return self.condition_on_observations(X, Y, Yvar)

    def subset_output(self, idcs: Sequence[int]) -> ProcessModel:
        """A model of the outputs ``idcs``, which keeps what the others' values say about them."""
        process, m = self.process(), self.num_outputs
        if not len(idcs) or not all(-m <= i < m for i in idcs):
            raise ValueError(f"idcs must name some of the model's {m} outputs, but is {idcs}.")
        if list(idcs) == list(range(m)):
            return self
        chosen = torch.tensor([i % m for i in idcs], device=process.noise.device)
        member = Member(process, partial(_renumbered, chosen))
        subset = Combination([member], process.dim, process.noise[..., chosen])
        new = self._frozen(subset, self.batch_shape, Evaluation, self.region(), self._is_ensemble)
        new.output_names = self.output_names and tuple(self.output_names[i] for i in idcs)
        return new


def _renumbered(chosen: Tensor, term: Term) -> Term:
    return replace(term, output=chosen[term.outputs(0)])


class FrozenModel(ProcessModel):
    """A process as a BoTorch model, with nothing to fit.

    Args:
        process: The posterior.
        batch_shape: Its batch shape.
        observe: Maps points to the functional that they stand for.
        region: The box around its data.
        ensemble: Whether the last batch dimension holds the members of an equal mixture.
    """

    def __init__(
        self,
        process: Process,
        batch_shape: Sequence[int] = (),
        observe: Callable[[Tensor], Functional] = Evaluation,
        region: Tensor | None = None,
        ensemble: bool = False,
    ) -> None:
        super().__init__()
        self._process, self._batch_shape = process, torch.Size(batch_shape)
        self._observe, self._region, self._is_ensemble = observe, region, ensemble

    def process(self) -> Process:
        return self._process

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch_shape

    def observe(self, X: Tensor) -> Functional:
        return self._observe(X)

    def region(self) -> Tensor:
        return super().region() if self._region is None else self._region
