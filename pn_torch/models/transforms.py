"""Read BoTorch's transforms as affine maps. Any other raises a ``ValueError``."""

from __future__ import annotations

from typing import Any

import torch
from botorch.models.higher_order_gp import FlattenedStandardize
from botorch.models.transforms.input import (
    AffineInputTransform,
    ChainedInputTransform,
    InputStandardize,
    Normalize,
)
from botorch.models.transforms.outcome import (
    ChainedOutcomeTransform,
    Standardize,
    StratifiedStandardize,
)
from torch import Tensor

from pn_torch.functionals import Term
from pn_torch.models.access import between_rows


class Affine:
    """The units of a model: its transforms of inputs ``like``, and of outcomes."""

    def __init__(self, model: Any, like: Tensor) -> None:
        self.shift, self.scale = input_map(getattr(model, "input_transform", None), like)
        outcome = getattr(model, "outcome_transform", None)
        affine = (0.0, 1.0) if outcome is None else outcome_map(outcome, None, None)
        self.offset, self.unit = (like.new_zeros(1) + t for t in affine)

    def lift(self, term: Term) -> Term:
        """A user's term, in the kernel's coordinates."""
        atom, factor = term.atom.affine(self.shift, self.scale)
        return Term(atom, term.output, term.coefficient * factor * self.unit)

    def probes(self, nodes: Tensor) -> Tensor:
        """A few of the user's points, among ``nodes`` in the kernel's coordinates."""
        return (between_rows(nodes) - self.shift) / self.scale


def steps_of(transform: Any) -> list[Any]:
    """An input transform as the list of those that it chains."""
    if isinstance(transform, ChainedInputTransform):
        return [step for part in transform.values() for step in steps_of(part)]
    return [] if transform is None else [transform]


def input_map(transform: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The ``[batch] x d`` shift and scale of ``transform`` in eval mode, on inputs ``like``."""
    shift, scale = torch.zeros_like(like), torch.ones_like(like)
    if type(transform) is ChainedInputTransform:
        for step in transform.values():
            step_shift, step_scale = input_map(step, like)
            shift, scale = step_shift + step_scale * shift, step_scale * scale
    elif transform is not None and transform.transform_on_eval:
        name = type(transform).__name__
        if type(transform) not in (AffineInputTransform, Normalize, InputStandardize):
            raise ValueError(f"The input transform {name} is not affine.")
        offset, coefficient = (
            torch.atleast_2d(tensor).squeeze(-2).to(like)
            for tensor in torch.broadcast_tensors(transform.offset, transform.coefficient)
        )
        if (coefficient <= 0).any():
            raise ValueError(f"The input transform {name} needs positive coefficients.")
        columns = getattr(transform, "indices", slice(None))
        shift, scale = (t.repeat(*offset.shape[:-1], 1) for t in (shift, scale))
        shift[..., columns] = offset if transform.reverse else -offset / coefficient
        scale[..., columns] = coefficient if transform.reverse else 1 / coefficient
    return shift, scale


def outcome_map(
    transform: Any, tasks: Tensor | None, task_feature: int | None
) -> tuple[Tensor, Tensor]:
    """The ``[batch] x (m or 1)`` offset and unit that undo ``transform``.

    Args:
        transform: An outcome transform.
        tasks: For a model with a task column, ``m x d`` inputs that hold each output's label.
        task_feature: That column.
    """
    if type(transform) in (Standardize, FlattenedStandardize):
        return transform.means.squeeze(-2), transform.stdvs.squeeze(-2)
    if type(transform) is StratifiedStandardize and tasks is not None:
        if transform._stratification_idx % tasks.shape[-1] == task_feature:
            means, stdvs, _ = transform._get_per_input_means_stdvs(tasks, include_stdvs_sq=False)
            return means.squeeze(-1), stdvs.squeeze(-1)
    elif type(transform) is ChainedOutcomeTransform:
        offset, unit = torch.tensor(0.0), torch.tensor(1.0)
        for step in transform.values():
            step_offset, step_unit = outcome_map(step, tasks, task_feature)
            offset, unit = offset + unit * step_offset, unit * step_unit
        return offset, unit
    raise ValueError(f"The outcome transform {type(transform).__name__} is not affine.")
