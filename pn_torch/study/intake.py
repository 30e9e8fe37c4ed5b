"""Values as a user tells or adds them: read, matched to the study by name, and recorded."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.gradient_tables import as_gradients
from pn_torch.inference.table import of_successes
from pn_torch.measures import aligned
from pn_torch.measures.alignment import as_row
from pn_torch.measures.labels import Names, input_names, output_names, with_categories
from pn_torch.measures.tables import is_series
from pn_torch.study.earlier import add
from pn_torch.study.ledger import DONE, Values
from pn_torch.study.schedule import Schedule
from pn_torch.tensors import ArrayLike, as_tensor, as_variances, precision_of


def tell(
    schedule: Schedule, id: int, value: ArrayLike, Yvar: ArrayLike, gradient: ArrayLike
) -> None:
    """Record one trial's value, as :meth:`Study.tell` describes."""
    ledger = schedule.ledger
    names = ledger.output_names
    value, Yvar = as_row(value, names), as_row(Yvar, names)
    _, Y, Yvar = aligned(None, None, value, Yvar, outputs=names, finite=False)
    Y = as_tensor(Y, "value", dtype=None)
    if Y.squeeze().ndim > 1:
        raise ValueError(f"value must be a number or m numbers, not shape {tuple(Y.shape)}.")
    values = _values(schedule, Y.reshape(1, -1), Yvar, names or output_names(value))
    values = _with_gradients(schedule, values, gradient, None, value, "gradient")
    if not schedule.acceptable(values).all():
        raise ValueError(
            f"The value of trial {id} must be finite, but is {Y.tolist()}. "
            f"If the evaluation failed, call fail({id})."
        )
    noise = 0.0 if values.Yvar is None else values.Yvar
    if ledger.status[id] == DONE and (
        (ledger.Y[id] != values.Y).any() or (ledger.Yvar[id] != noise).any()
    ):
        raise ValueError(
            f"Trial {id} already has a different value or noise: {ledger.Y[id].tolist()} "
            f"with variance {ledger.Yvar[id].tolist()}. To replace it, call retract({id})."
        )
    held = ledger.gradients.get(id)
    if held is not None and gradient is not None and (abs(held - values.gradients) > 0).any():
        raise ValueError(
            f"Trial {id} already has another gradient. To replace it, call retract({id})."
        )
    schedule.save(np.array([id]), values)


def add_table(
    schedule: Schedule,
    X: ArrayLike,
    Y: ArrayLike,
    Yvar: ArrayLike,
    fidelity: ArrayLike,
    gradients: ArrayLike,
    nan_is_failure: bool,
) -> None:
    """Record earlier values, as :meth:`Study.add` describes."""
    strategy, outputs = schedule.strategy, schedule.ledger.output_names
    inputs = with_categories(schedule.input_names, strategy.measure.categories)
    labels, given = (input_names(X), outputs or output_names(Y, X)), (X, Y)
    fidelity = aligned(inputs, X, fidelity)[1] if is_series(fidelity) else fidelity
    X, Y, Yvar = aligned(
        inputs, X, Y, Yvar, "", outputs, finite=not (strategy.log_values or nan_is_failure)
    )
    single = precision_of(X) == torch.finfo(torch.float32).eps
    X = strategy.measure.check_points(X).detach().cpu()
    Y = as_tensor(Y, "Y", dtype=None)
    Y = Y.reshape(-1, 1) if Y.ndim < 2 else Y
    if X.ndim != 2 or Y.ndim != 2 or len(X) != len(Y):
        raise ValueError(
            f"X must be n x d and Y n x m, but their shapes are {tuple(X.shape)} and "
            f"{tuple(Y.shape)}: the lengths differ."
        )
    if len(X):
        Yvar = of_successes(Yvar, Y) if nan_is_failure and Yvar is not None else Yvar
        values = _values(schedule, Y, Yvar, labels[1])
        values = _with_gradients(schedule, values, gradients, *given, "gradients")
        add(schedule, (X.float() if single else X).numpy(), values, fidelity, nan_is_failure)
        schedule.keep_names(values.names, labels[0])


def _values(schedule: Schedule, Y: Tensor, Yvar: ArrayLike, names: Names) -> Values:
    """``n x m`` values in the precision in which they came, and in the study's order."""
    noise = None if Yvar is None else as_variances(Yvar, Y).detach().cpu().numpy()
    if noise is not None and noise.ndim > 2:
        raise ValueError(f"Yvar has shape {noise.shape}, but the values {tuple(Y.shape)}.")
    values = Values(Y.detach().double().cpu().numpy(), noise, precision_of(Y), names=names)
    live = Y.requires_grad and torch.is_grad_enabled()
    values = values._replace(graph=Y.to("cpu", torch.float64, copy=True)) if live else values
    return schedule.matched(values, "Y")


def _with_gradients(
    schedule: Schedule, values: Values, gradients: ArrayLike, X: ArrayLike, Y: ArrayLike, name: str
) -> Values:
    """``values`` with their gradients, whose order follows ``X`` and ``Y`` as given."""
    if gradients is None:
        return values
    schedule.check_gradients()
    shape = len(values.Y), values.Y.shape[1], schedule.strategy.measure.dim
    inputs = schedule.input_names or input_names(X)
    found = as_gradients(gradients, shape, inputs, X, Y, values.names, name)
    return values._replace(gradients=found.cpu().numpy())
