"""The BoTorch model that conditions on any linear functional."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from botorch.fit import DEFAULT_WARNING_HANDLER, _fit_fallback
from botorch.models.gpytorch import GPyTorchModel
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import GP
from torch import Tensor

from pn_torch import embeddings
from pn_torch.functionals import Functional, as_functional, block_shape
from pn_torch.gp.conditioned import Observation, condition
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Process
from pn_torch.gp.repeats import check_agreement, first_rows
from pn_torch.measures import MeasureLike
from pn_torch.measures.alignment import aligned, as_row, read_data
from pn_torch.models.base import ProcessModel
from pn_torch.models.hyperparameters import (
    NoiseLikelihood,
    default_kernel,
    default_kernel_of,
    output_variances,
)
from pn_torch.tensors import (
    ArrayLike,
    as_points,
    as_tensor,
    as_values,
    as_variances,
    check_finite,
    join,
    map_tensors,
    precision_of,
    rounding_variance,
    tensors_in,
)


class _Cache(NamedTuple):
    """The frozen process after the first ``length`` observations, for hyperparameters ``key``."""

    key: tuple[list[type], Tensor]
    process: Process
    length: int


class FunctionalGP(ProcessModel, GPyTorchModel, GP):
    """A Gaussian process that observes and predicts values, derivatives and integrals.

    It conditions in float64 with a jitter at the level of rounding, so it interpolates.
    Everything is in the user's units; there are no input or outcome transforms. The labels of
    tables name the inputs and the outputs, and later tables and measures are matched to them.

    Args:
        train_X: ``[batch] x n x d`` nodes. With ``n = 0`` the model is the prior.
        train_Y: ``[batch] x n x m`` values. Under a scalar kernel the outputs are independent.
        train_Yvar: Their noise variances. ``None`` means no noise.
        covar_module: A kernel, used as given until it is fitted. The default is a scaled product
            Matérn-5/2 kernel with priors centred on the scales of the data. If the values show no
            scale, it takes that of the first derivatives that :meth:`condition` is given.
        mean_module: A mean. The default is an unknown constant, which is integrated out.
        learn_noise: Whether to fit one noise variance per output, on top of ``train_Yvar``.

    Example:
        >>> X = torch.linspace(0, 1, 12, dtype=torch.float64)
        >>> model = pn.FunctionalGP(X, 3 * X**2)
        >>> round(model.posterior_of(pn.Integral(pn.Uniform(0, 1))).mean.item(), 3)
        1.0
    """

    #: The state of a default kernel for which the data have not yet shown a scale.
    _placeholder: Tensor | None = None
    _nodes_may_repeat = True

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        learn_noise: bool = False,
    ) -> None:
        super().__init__()
        train_X, train_Y, train_Yvar, names = read_data(train_X, train_Y, train_Yvar)
        self.input_names, self.output_names = names
        X = as_points(train_X, "train_X")
        Y = as_values(train_Y, X.shape[-2], "train_Y").to(X.device)
        Yvar = None if train_Yvar is None else as_variances(train_Yvar, Y, "train_Yvar")
        self.covar_module = default_kernel(X, Y) if covar_module is None else covar_module
        self.mean_module = PolynomialMean() if mean_module is None else mean_module
        nowhere = self.observe(X[..., :0, :])
        num_outputs = embeddings.num_outputs(self.covar_module)
        columns = block_shape(nowhere.blocks[0], num_outputs)[-1]
        if num_outputs == 1:
            num_outputs = Y.shape[-1]
        elif Y.shape[-1] != columns:
            if X.shape[-2]:
                raise ValueError(f"train_Y has {Y.shape[-1]} columns, but the kernel {columns}.")
            Y = Y.new_zeros(0, columns)
        self.dim, self._num_outputs, self.learn_noise = nowhere.dim, num_outputs, learn_noise
        self._take_data(X, Y, Yvar, precision_of(train_Y))
        if covar_module is None and (Y[..., :1, :] == Y).all():
            self._placeholder = _state(self.covar_module)

    def _take_data(self, X: Tensor, Y: Tensor, Yvar: Tensor | None, precision: float) -> None:
        """Set the first observation, and the noise that later ones are taken to have."""
        num_outputs, learn_noise = self.num_outputs, self.learn_noise
        self.train_X, self.train_Y, self.train_Yvar = X, Y, Yvar
        self._cache: _Cache | None = None
        if self._nodes_may_repeat and not learn_noise and X.ndim == Y.ndim == 2:
            exact = (torch.zeros_like(Y) if Yvar is None else Yvar).sum(-1) == 0
            keep = first_rows(X, Y, exact, precision, "train_X")
            X, Y, Yvar = X[keep], Y[keep], None if Yvar is None else Yvar[keep]
        noise = rounding_variance(Y, precision) + (0.0 if Yvar is None else Yvar)
        functional = self.observe(X)
        self.observations = [Observation(functional, Y.flatten(-2), noise.flatten(-2), learn_noise)]
        if learn_noise:
            variances = 1e-2 * output_variances(Y).expand(num_outputs).clone()
        else:
            variances = X.new_zeros(num_outputs)
            if Yvar is not None:
                outputs, given = torch.broadcast_tensors(
                    functional.outputs(num_outputs), Yvar.detach().flatten(-2)
                )
                variances.scatter_reduce_(
                    0, outputs.flatten(), given.flatten(), "mean", include_self=False
                )
        self.likelihood = NoiseLikelihood(variances, learn_noise)
        self.to(X)

    @classmethod
    def construct_inputs(cls, training_data: Any, **options: Any) -> dict[str, Any]:
        """The constructor's arguments for a BoTorch dataset, as Ax asks for them."""
        return super().construct_inputs(training_data) | options

    @property
    def num_outputs(self) -> int:
        return self._num_outputs

    @property
    def batch_shape(self) -> torch.Size:
        shapes = [seen.values.shape[:-1] for seen in self.observations if seen.values is not None]
        shapes += [t.atom.X.shape[:-2] for s in self.observations for t in s.functional.terms()]
        return torch.Size(np.broadcast_shapes(self.covar_module.batch_shape, *shapes))

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """``(train_X,)``, as GPyTorch names it."""
        return (self.train_X,)

    @property
    def train_targets(self) -> Tensor:
        """``train_Y``, as GPyTorch names it: without its last dimension for one output."""
        return self.train_Y.squeeze(-1)

    def _prior(self) -> Process:
        return Prior(self.covar_module, self.mean_module, self.dim, self.likelihood.noise.double())

    def _condition(self, process: Process, observation: Observation) -> Process:
        """One step of conditioning. A model with structure picks its solver here."""
        return condition(process, observation)

    def live_process(self) -> Process:
        """The posterior, computed afresh with a graph back to the hyperparameters."""
        process = self._prior()
        for observation in self.observations:
            process = self._condition(process, observation)
        return process

    def process(self) -> Process:
        """The posterior at the present hyperparameters, which it keeps. Its factor is cached."""
        modules = list(self.modules())
        key = [type(module) for module in modules], _state(self, modules)
        cache = self._cache
        if cache is None or cache.key[0] != key[0] or not cache.key[1].equal(key[1]):
            cache = _Cache(key, self._clone().double().requires_grad_(False)._prior(), 0)
        process = cache.process
        for count, observation in enumerate(self.observations[cache.length :], cache.length):
            process = self._condition(process, observation)
            # A graph can be used for one backward pass only, so it is never cached.
            fixed = not any(t.requires_grad for t in (*tensors_in(observation), *self.buffers()))
            if count == cache.length and fixed:
                cache = _Cache(key, process, count + 1)
        self._cache = cache
        return process

    def forward(self, X: Tensor) -> MultivariateNormal:
        """The posterior distribution at ``X``, in eval mode."""
        if self.training:
            raise RuntimeError(
                "Call model.posterior(X) to predict. To train, use fit_gpytorch_mll or minimise "
                "model.compute_custom_loss()."
            )
        return self.posterior(X).distribution

    def condition(
        self, functional: Functional | MeasureLike, values: ArrayLike, noise: ArrayLike = None
    ) -> Self:
        """A new model that has also observed ``functional``. The factorisation is extended.

        Args:
            functional: What was observed, with ``t`` components.
            values: ``[batch] x t``, or ``[batch] x n x k`` with ``n k = t``.
            noise: Variances in the user's units. ``None`` means the model's own noise.
        """
        functional = as_functional(functional).in_order(self.input_names).to(self.train_X.device)
        size = functional.size(self.num_outputs)
        n, k = block_shape(functional.blocks[0], self.num_outputs)[-2:]
        if self.num_outputs > 1 and all(term.output is None for term in functional.terms()):
            names = self.output_names
            values, noise = (as_row(given, names) if n == 1 else given for given in (values, noise))
            _, values, noise = aligned(None, None, values, noise, outputs=names)

        def flat(array: ArrayLike, name: str) -> Tensor:
            tensor = check_finite(as_tensor(array, name), name).to(self.train_X.device)
            if tensor.ndim > 1 and tensor.shape[-2:].numel() == size:
                if tensor.shape[-2:] == (k, n) and n != k and min(n, k) > 1:
                    raise ValueError(f"{name} must be {n} x {k}, one row per point: transpose it.")
                tensor = tensor.flatten(-2)
            if tensor.ndim and tensor.shape[-1] != size:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, but the functional has {size} "
                    "components: the lengths differ."
                )
            return tensor.expand(*tensor.shape[:-1], size)

        observed = flat(values, "values")
        variances = observed.new_zeros(()) if noise is None else flat(noise, "noise")
        if (variances < 0).any():
            raise ValueError("noise holds variances, which cannot be negative.")
        variances = variances + rounding_variance(
            observed.unsqueeze(-1), precision_of(values)
        ).squeeze(-1)
        new = self._with(Observation(functional, observed, variances, noise is None))
        check_agreement(new.observations, self.likelihood.noise.double(), precision_of(values))
        if new._placeholder is not None and new._placeholder.equal(_state(new.covar_module)):
            new._take_scales()
        return new

    def _take_scales(self) -> None:
        """Centre the default kernel on derivatives, which the constructor could not be given."""
        functional = Functional.stack(*(seen.functional for seen in self.observations))
        if any(any(term.atom.order) for term in functional.terms()):
            values = [seen.values for seen in self.observations if seen.values is not None]
            kernel = default_kernel_of(functional, join(values, -1, 1), self.num_outputs)
            if kernel is not None:
                self.covar_module, self._placeholder = kernel, None

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """A new model that has also observed ``[batch] x q x m`` values ``Y`` at ``X``.

        ``Y`` may have further leading dimensions, as fantasies do. ``noise`` is in its units.
        """
        X, Y, noise = self._read_data(X, Y, noise)
        X = as_points(X, "X", self.train_X.shape[-1]).to(self.train_X.device)
        precision, Y = precision_of(Y), as_values(Y, X.shape[-2]).to(X.device)
        if Y.shape[-1] != self.train_Y.shape[-1]:
            raise ValueError(f"Y has {Y.shape[-1]} columns, but train_Y {self.train_Y.shape[-1]}.")
        given = 0.0 if noise is None else as_variances(noise, Y, "noise")
        variances = (given + rounding_variance(Y, precision)).flatten(-2)
        new = self._with(Observation(self.observe(X), Y.flatten(-2), variances, noise is None))
        new.train_X, new.train_Y = join([self.train_X, X], -2), join([self.train_Y, Y], -2)
        exact = noise is None and self.train_Yvar is None and not self.learn_noise
        if exact and new.train_X.ndim == new.train_Y.ndim == 2:
            rows = torch.ones_like(new.train_X[:, 0], dtype=torch.bool)
            first_rows(new.train_X, new.train_Y, rows, precision, "the data")
        elif noise is not None or self.train_Yvar is not None:
            earlier = torch.zeros_like(self.train_Y) if self.train_Yvar is None else self.train_Yvar
            added = self.likelihood.noise.detach().mean() if noise is None else given
            new.train_Yvar = join([earlier, added + Y.new_zeros(Y.shape[-2:])], -2)
        return new

    def _with(self, observation: Observation) -> Self:
        self.process()  # caches the factor that the new model will extend
        self._prior()(observation.functional).prior_variance  # noqa: B018  (refuses it now, if at all)
        new = self._clone()
        new.observations, new._cache = [*self.observations, observation], self._cache
        return new

    def _clone(self) -> Self:
        """A copy with its own modules and the same data."""
        data = [self.train_X, self.train_Y, self.train_Yvar, *self.observations]
        data += [buffer for buffer in self.buffers() if buffer.requires_grad]
        return copy.deepcopy(self, {id(item): item for item in data if item is not None})

    def compute_custom_loss(self, mll: Any = None) -> Tensor:
        """Minus the log of likelihood times priors, per observation. ``fit_gpytorch_mll`` calls it.

        An unknown mean is integrated out of the likelihood.
        """
        process: Any = self.live_process()
        count = sum(seen.functional.size(self.num_outputs) for seen in self.observations)
        total = process.log_likelihood().sum() if count else self.train_X.new_zeros(())
        for _, module, prior, closure, _ in self.named_priors():
            total = total + prior.log_prob(closure(module)).sum()
        return -total / max(count, 1)

    def custom_fit(self, mll: Any, **options: Any) -> Any:
        """BoTorch's own fit, except that a line search that stalls has converged.

        Without noise, rounding roughens the loss near its minimum, so a retry would stall too.
        """

        def resolved(warning: Any) -> bool:
            return "ABNORMAL" in str(warning.message) or DEFAULT_WARNING_HANDLER(warning)

        return _fit_fallback(mll, **{"warning_handler": resolved, **options})

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load hyperparameters. As in BoTorch, the data come from the constructor."""
        return GP.load_state_dict(self, state_dict, strict=strict, assign=assign)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The data follow the device, but stay in float64.
        device = fn(self.train_X.detach()[..., :0, :]).device
        if device != self.train_X.device:
            for name in ("train_X", "train_Y", "train_Yvar", "observations"):
                setattr(self, name, map_tensors(getattr(self, name), lambda t: t.to(device)))
            self._cache = None
            self._placeholder = map_tensors(self._placeholder, lambda t: t.to(device))
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None}


def _state(module: torch.nn.Module, parts: list[torch.nn.Module] | None = None) -> Tensor:
    """A copy of every parameter and buffer, as one vector. Its ``parts`` save two more walks."""
    held = (
        (*part._parameters.values(), *part._buffers.values()) for part in parts or module.modules()
    )
    tensors = [tensor for own in held for tensor in own if tensor is not None]
    return torch.cat([t.detach().flatten() for t in tensors]) if tensors else torch.zeros(0)
