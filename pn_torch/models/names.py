"""The names of any model's inputs and outputs. Only this library's models keep any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from botorch.models.model import ModelList
from torch import Tensor

from pn_torch.measures.labels import Names
from pn_torch.measures.reading import read_table
from pn_torch.measures.tables import Labels, point_labels
from pn_torch.models.base import ProcessModel
from pn_torch.tensors import ArrayLike


@dataclass
class Pending:
    """How to make a list of models, and the names that it will then get."""

    build: Callable[[], Any]
    inputs: Names = None
    outputs: Names = None


def _members(model: Any) -> list[Any]:
    if isinstance(model, ModelList):
        return [part for member in model.models for part in _members(member)]
    return [model]


def _named(model: Any) -> ProcessModel | None:
    """The first member that has names. The others get the same points, so must agree with it."""
    named = [m for m in _members(model) if isinstance(m, ProcessModel) and m.input_names]
    for member in named:
        if member.input_names != named[0].input_names:
            raise ValueError(
                f"One model of the list has the inputs {named[0].input_names} and another "
                f"{member.input_names}. Build them from the same columns, in the same order."
            )
    return named[0] if named else None


def inputs_of(model: Any) -> Names:
    """The names of the inputs of the model's function."""
    return None if (named := _named(model)) is None else named.input_names


def outputs_of(model: Any) -> Names:
    """The names of the model's outputs, if each has its own."""
    parts = [m.output_names if isinstance(m, ProcessModel) else None for m in _members(model)]
    names = tuple(name for part in parts for name in part or ())
    return names if all(parts) and len(set(names)) == len(names) else None


def columns_of(model: Any, labels: Labels) -> Labels:
    """The columns that the model reads from a table of points that has ``labels``."""
    reader = _named(model) or model
    return reader.columns(labels) if isinstance(reader, ProcessModel) else None


def read_points(model: Any, X: ArrayLike, name: str = "X") -> ArrayLike:
    """``X`` without any labels, with its columns in the model's order."""
    if isinstance(X, Tensor):
        return X
    return read_table(X, name, columns_of(model, point_labels(X)))


def name_model(model: Any, inputs: Names, outputs: Names) -> None:
    """Give a model that the library has fitted, or a list with one for each output, its names."""
    if isinstance(pending := getattr(model, "pending", None), Pending):
        pending.inputs, pending.outputs = inputs or pending.inputs, outputs or pending.outputs
        return
    members = [member for member in _members(model) if isinstance(member, ProcessModel)]
    for j, member in enumerate(members):
        member.input_names = inputs or member.input_names
        if outputs and len(outputs) == len(members) and member.num_outputs == 1:
            member.output_names = (outputs[j],)
