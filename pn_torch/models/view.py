"""Any model as a process: ours, the user's own, or a list of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, cast

import torch
from botorch.models import HigherOrderGP
from botorch.models.approximate_gp import ApproximateGPyTorchModel
from botorch.models.model import Model, ModelList
from gpytorch.models import GP, ApproximateGP
from torch import Tensor
from torch.nn import Module

from pn_torch.functionals import Evaluation, Functional, as_functional
from pn_torch.gp.combination import Combination, side_by_side
from pn_torch.gp.joint import Joint
from pn_torch.gp.process import Marginal, Process
from pn_torch.gp.tracked import Tracked
from pn_torch.measures import MeasureLike
from pn_torch.models.access import at_tasks, box_around, private_copy, raw_inputs
from pn_torch.models.higher_order import HigherOrderModel
from pn_torch.models.model_list import ModelListGP
from pn_torch.models.names import inputs_of
from pn_torch.models.queried import Queried
from pn_torch.models.stock import StockModel
from pn_torch.models.variational import VariationalModel


def as_process(model: Any, dim: int | None = None) -> Process:
    """The model's posterior, frozen at its present hyperparameters. The model is not changed.

    Exact and variational GPs are read part by part, which gives exact rules. Any other model, and
    any whose own predictions contradict that reading, is asked for its posterior at points. For an
    ensemble, the last batch dimension holds the members.

    Args:
        model: The model.
        dim: Its number of inputs, which is needed only if it keeps no data.
    """
    if hasattr(model, "process"):
        return model.process()
    if isinstance(model, ModelList):
        return side_by_side([as_process(member, dim) for member in model.models])
    if not isinstance(model, Model | GP):
        raise TypeError(f"Expected a BoTorch or GPyTorch model, but got {type(model).__name__}.")
    try:
        reading = _reading(model)
        process = reading.process()
        reading.check(process)
    except (ValueError, RuntimeError):  # the latter if its parts do not even fit together
        if isinstance(model, HigherOrderGP):
            raise
        return Queried(private_copy(model), _typical_inputs(model, dim))
    return process


def _reading(model: Any) -> StockModel | VariationalModel | HigherOrderModel:
    if isinstance(model, HigherOrderGP):
        return HigherOrderModel(model)
    variational = isinstance(model, ApproximateGP | ApproximateGPyTorchModel)
    return VariationalModel(model) if variational else StockModel(model)


def _typical_inputs(model: Any, dim: int | None) -> Tensor:
    """``n x d`` points at which the model can predict all its outputs; none if it keeps none."""
    if (X := raw_inputs(model)) is not None:
        return _points_of(default_observe(model)(X))
    like = next(chain(model.parameters(), model.buffers()), torch.zeros(())).detach().double()
    for module in model.modules():
        if dim is None and getattr(module, "train_inputs", None):
            dim = module.train_inputs[0].shape[-1]  # these may have been transformed
    if dim is None:
        raise ValueError(
            f"{type(model).__name__} keeps no data, so give its number of inputs, dim."
        )
    return like.new_zeros(0 if hasattr(model, "posterior") else 1, dim)


def _points_of(values: Functional) -> Tensor:
    return next(values.terms()).atom.X.detach().flatten(end_dim=-2)


def _live_process(model: Any, frozen: Process) -> Process:
    """``frozen`` again, with a graph back to the model's parameters."""
    if hasattr(model, "live_process"):
        return model.live_process()
    if isinstance(model, ModelList):
        parts = zip(model.models, cast(Combination, frozen).members)
        return side_by_side([_live_process(member, part.process) for member, part in parts])
    if not isinstance(frozen, Queried):
        return _reading(model).process(model)
    if any(p.requires_grad for p in getattr(model, "input_transform", Module()).parameters()):
        raise RuntimeError(
            f"The posterior of this {type(model).__name__} has only a part of the gradient in the "
            "parameters of its input transform. Call model.input_transform.requires_grad_(False)."
        )
    return Queried(private_copy(model, live=True), _typical_inputs(model, frozen.dim))


def posterior_of(model: Any, functional: Functional | MeasureLike) -> Marginal:
    """The posterior of a functional, or of an integral, under any model.

    Returns:
        A distribution with ``mean``, ``variance``, ``covariance`` and ``rsample``, which is
        differentiable in the hyperparameters.
    """
    functional = as_functional(functional).in_order(inputs_of(model))
    frozen = as_process(model, functional.dim)
    process = Tracked(frozen, partial(_live_process, model, frozen), model.parameters())
    correlation = model.correlation if isinstance(model, ModelListGP) else None
    return (Joint(process, correlation) if correlation else process)(functional)


def join_outputs(models: Sequence[Any], correlation: Callable[[], Tensor] | None = None) -> Any:
    """One model for models of one output each: the only one, or a ``ModelListGP``."""
    if len(models) == 1:
        return models[0]
    joined = ModelListGP(*models)
    joined.correlation = correlation
    return joined


def split_outputs(model: Any) -> list[Any]:
    """The inverse of :func:`join_outputs`."""
    return list(model.models) if isinstance(model, ModelList) else [model]


def default_observe(model: Any) -> Callable[[Tensor], Functional]:
    """The map from candidates to what evaluating them reveals."""
    if hasattr(model, "observe"):
        return model.observe
    if not hasattr(model, "_task_feature"):
        return Evaluation
    return partial(at_tasks, model._task_feature, model._output_tasks, model.num_non_task_features)


def training_data(model: Any) -> tuple[Tensor | None, Tensor | None]:
    """The model's nodes and values in the user's units, if they form one table."""
    if hasattr(model, "process"):
        return getattr(model, "train_X", None), getattr(model, "train_Y", None)
    if not isinstance(model, ModelList):
        try:
            return raw_inputs(model), StockModel(model).training_values()
        except (ValueError, RuntimeError):
            return raw_inputs(model), None
    Xs, Ys = zip(*map(training_data, model.models))
    if all(X is not None and X.equal(Xs[0]) for X in Xs):
        return Xs[0], None if any(Y is None for Y in Ys) else torch.cat(Ys, dim=-1)
    return None, None


def known_noise(model: Any) -> Tensor | None:
    """The variances that a model was given with :func:`training_data`'s values."""
    if hasattr(model, "process"):
        return getattr(model, "train_Yvar", None)
    if not isinstance(model, ModelList):
        try:
            return StockModel(model).training_noise()
        except (ValueError, RuntimeError):
            return None
    given = list(map(known_noise, model.models))
    if all(own is None for own in given):
        return None
    values: list[Any] = [training_data(member)[1] for member in model.models]
    filled = (torch.zeros_like(Y) + (0 if own is None else own) for own, Y in zip(given, values))
    return torch.cat(list(filled), -1)


def region_of(model: Any) -> Tensor | None:
    """The ``2 x d`` box around the model's data, if it has any."""
    if hasattr(model, "region"):
        return model.region()
    if isinstance(model, ModelList):
        boxes = [box for box in map(region_of, model.models) if box is not None]
        return box_around(torch.cat(boxes)) if boxes else None
    X = raw_inputs(model)
    return None if X is None else box_around(_points_of(default_observe(model)(X)))
