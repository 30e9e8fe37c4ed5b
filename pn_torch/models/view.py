"""Any supported model as a process: ours, the user's own exact GP, or a list of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from botorch.models import ModelListGP
from botorch.models.model import ModelList
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional, as_functional
from pn_torch.gp.combination import side_by_side
from pn_torch.gp.process import Marginal, Process
from pn_torch.gp.tracked import Tracked
from pn_torch.measures import MeasureLike
from pn_torch.models.stock import StockModel


def as_process(model: Any) -> Process:
    """The model's posterior, frozen at its present hyperparameters. The model is not changed.

    For an ensemble, the last batch dimension holds the members.
    """
    if hasattr(model, "process"):
        return model.process()
    if isinstance(model, ModelList):
        return side_by_side([as_process(member) for member in model.models])
    stock = StockModel(model)
    process = stock.process()
    stock.check(process)
    return process


def _live_process(model: Any) -> Process:
    if hasattr(model, "live_process"):
        return model.live_process()
    if isinstance(model, ModelList):
        return side_by_side([_live_process(member) for member in model.models])
    return StockModel(model).process(model)


def posterior_of(model: Any, functional: Functional | MeasureLike) -> Marginal:
    """The posterior of a functional, or of an integral, under any supported model.

    Returns:
        A distribution with ``mean``, ``variance``, ``covariance`` and ``rsample``, which is
        differentiable in the hyperparameters.
    """
    process = Tracked(as_process(model), partial(_live_process, model), model.parameters())
    return process(as_functional(functional))


def join_outputs(models: Sequence[Any]) -> Any:
    """One model for models of one output each: the only one, or a ``ModelListGP``."""
    return models[0] if len(models) == 1 else ModelListGP(*models)


def split_outputs(model: Any) -> list[Any]:
    """The inverse of :func:`join_outputs`."""
    return list(model.models) if isinstance(model, ModelList) else [model]


def default_observe(model: Any) -> Callable[[Tensor], Functional]:
    """The map from candidates to what evaluating them reveals."""
    if hasattr(model, "observe"):
        return model.observe
    return StockModel(model).observe if hasattr(model, "_task_feature") else Evaluation


def training_data(model: Any) -> tuple[Tensor | None, Tensor | None]:
    """The model's nodes and values in the user's units, if they form one table."""
    if hasattr(model, "process"):
        return getattr(model, "train_X", None), getattr(model, "train_Y", None)
    if not isinstance(model, ModelList):
        stock = StockModel(model)
        return stock.X, stock.training_values()
    Xs, Ys = zip(*map(training_data, model.models))
    if all(X is not None and X.equal(Xs[0]) for X in Xs):
        return Xs[0], torch.cat(Ys, dim=-1)
    return None, None
