"""What every reading of a user's model needs: its raw inputs, its tasks, and private copies."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.transforms.input import ChainedInputTransform
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.tensors import tensors_in

#: The noise of a typical new value is the mean over this many rows of the data.
NOISE_ROWS = 64


def private_copy(model: Any, live: bool = False) -> Any:
    """A copy in eval mode: frozen in float64, or if ``live`` with the model's own parameters."""
    held = [item for module in model.modules() for item in vars(module).values()]
    # By itself deepcopy refuses tensors that have a graph, as a fantasy's data and caches do.
    tensors = tensors_in([*held, *model.buffers()])
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in tensors if not t.is_leaf}
    memo |= {id(m._memoize_cache): {} for m in model.modules() if hasattr(m, "_memoize_cache")}
    new = copy.deepcopy(model, memo | ({id(p): p for p in model.parameters()} if live else {}))
    for step in new.modules():
        # The function is the one that was trained, without what AppendFeatures and its like add.
        if getattr(step, "is_one_to_many", False) and not isinstance(step, ChainedInputTransform):
            step.transform_on_eval = step.transform_on_train
    return new.eval() if live else new.double().requires_grad_(False).eval()


def outputs_are_batched(model: Any) -> bool:
    """Whether the outputs are the members of the kernel's last batch dimension."""
    return isinstance(model, BatchedMultiOutputGPyTorchModel) and model.num_outputs > 1


def raw_inputs(model: Any) -> Tensor | None:
    """The ``[batch] x n x d`` training inputs in the user's units, if the model keeps them."""
    if not (inputs := getattr(model, "train_inputs", None)) or len(inputs) > 1:
        return None
    X = model._original_train_inputs if getattr(model, "_has_transformed_inputs", 0) else inputs[0]
    # Every output and every member of an ensemble holds a copy.
    for has_copies in (outputs_are_batched(model), is_ensemble(model)):
        X = X[..., 0, :, :] if has_copies and X.ndim > 2 else X
    return X.detach().double()


def at_tasks(column: int, tasks: Sequence[int], dim: int, X: Tensor) -> Functional:
    """What points stand for in a ``MultiTaskGP``: one output's value if they have the column."""
    if X.shape[-1] == dim:
        return Evaluation(X)
    matches = X[..., column, None] == X.new_tensor(tasks)
    if not matches.any(-1).all():
        raise ValueError(f"Tasks must be among the output_tasks {tasks}.")
    inputs = torch.cat([X[..., :column], X[..., column + 1 :]], -1)
    return Evaluation(inputs, matches.long().argmax(-1, keepdim=True))


def between_rows(X: Tensor) -> Tensor:
    """A few points among ``[batch] x n x d`` nodes, at which to check the reading of a model."""
    return X[..., :8, :].lerp(X[..., -8:, :].roll(1, dims=-2), 0.37)


def box_around(X: Tensor) -> Tensor:
    """The ``2 x d`` box around ``[batch] x n x d`` points; the unit cube if there are none."""
    X = X.detach().flatten(end_dim=-2)
    if not len(X):
        return torch.stack([X.new_zeros(X.shape[-1]), X.new_ones(X.shape[-1])])
    return torch.stack(tuple(X.aminmax(dim=0)))


def batch_shape_of(model: Any) -> torch.Size:
    """The model's batch shape, if it states one."""
    try:
        return torch.Size(model.batch_shape)
    except (AttributeError, NotImplementedError, TypeError):  # the last for None
        return torch.Size()
