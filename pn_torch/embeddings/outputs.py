"""Matrix-valued kernels, as sums of B[i, j] k(x, x')."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gpytorch.kernels import AdditiveKernel, Kernel, LCMKernel, MultitaskKernel, ScaleKernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair, Rule, on_inputs
from pn_torch.embeddings.registry import active_inputs, embed, embed_forward
from pn_torch.kernels import AutoregressiveKernel, SeparableKernel
from pn_torch.kernels.matrix import MatrixKernel


class Component(NamedTuple):
    """One summand B[i, j] k(x, x') of a kernel.

    Attributes:
        task: Maps two index tensors that broadcast to ``[batch] x r x c`` to the entries of B.
        rule: The rule of the scalar kernel k.
    """

    task: Callable[[Tensor, Tensor], Tensor]
    rule: Rule


Structure = Callable[[Any], list[Component]]
_STRUCTURES: dict[type, Structure] = {}


def output_structure(kernel_type: type) -> Callable[[Structure], Structure]:
    """Register ``function(kernel)``, which lists a matrix-valued kernel's components."""

    def register(function: Structure) -> Structure:
        _STRUCTURES[kernel_type] = function
        return function

    return register


def num_outputs(kernel: Kernel) -> int:
    """The size D of the kernel's values; 1 for a scalar kernel."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"A kernel is an instance of a GPyTorch Kernel, but got {kernel!r}.")
    return kernel.num_outputs_per_input(None, None)


def components(kernel: Kernel) -> list[Component]:
    """The summands of ``kernel``. Under a scalar kernel, outputs are independent."""
    if type(kernel) not in _STRUCTURES or _is_scalar(kernel):
        if num_outputs(kernel) > 1:
            raise ValueError(f"The matrix-valued {type(kernel).__name__} is not supported.")
        return [Component(lambda i, j: i == j, partial(embed, kernel))]

    def on_active_inputs(rule: Rule, pair: Pair) -> Tensor:
        return on_inputs(rule, active_inputs(kernel, pair.dim), pair)

    parts = _STRUCTURES[type(kernel)](kernel)
    parts = parts if num_outputs(kernel) > 1 else list(map(_folded, parts))
    return [Component(task, partial(on_active_inputs, rule)) for task, rule in parts]


def _folded(part: Component) -> Component:
    """With one output nobody reads B, so it moves into the rule."""

    def rule(pair: Pair) -> Tensor:
        first = pair.a.X.new_zeros(1, 1).long()
        return part.task(first, first) * part.rule(pair)

    return Component(lambda i, j: i == j, rule)


def _is_scalar(kernel: Kernel) -> bool:
    wrappers = (ScaleKernel, AdditiveKernel)
    return all(type(k) in wrappers or type(k) not in _STRUCTURES for k in kernel.modules())


def entries(matrix: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """``matrix[..., i, j]``, with the batches of the matrix and the indices broadcast."""
    if matrix.ndim == 2:
        return matrix[i, j]
    flat = i * matrix.shape[-1] + j
    batch = np.broadcast_shapes(matrix.shape[:-2], flat.shape[:-2])
    indices = flat.flatten(-2).expand(*batch, -1)
    return matrix.flatten(-2).expand(*batch, -1).gather(-1, indices).unflatten(-1, flat.shape[-2:])


@output_structure(SeparableKernel)
@output_structure(AutoregressiveKernel)
def _own(kernel: MatrixKernel) -> list[Component]:
    return [Component(task, partial(embed, scalar)) for task, scalar in kernel.terms()]


@output_structure(MultitaskKernel)
def _multitask(kernel: MultitaskKernel) -> list[Component]:
    # MultitaskKernel ignores its child's active_dims.
    B = kernel.task_covar_module.covar_matrix.to_dense().double()
    return [Component(partial(entries, B), partial(embed_forward, kernel.data_covar_module))]


@output_structure(LCMKernel)
def _coregionalization(kernel: LCMKernel) -> list[Component]:
    return [part for term in kernel.covar_module_list for part in _multitask(term)]


@output_structure(AdditiveKernel)
def _sum(kernel: AdditiveKernel) -> list[Component]:
    return [part for term in kernel.kernels for part in components(term)]


@output_structure(ScaleKernel)
def _scale(kernel: ScaleKernel) -> list[Component]:
    scale, base = kernel.outputscale[..., None, None], kernel.base_kernel
    if type(base) not in _STRUCTURES:
        raise ValueError(f"The matrix-valued {type(base).__name__} is not supported.")
    parts = _STRUCTURES[type(base)](base)
    return [Component(task, lambda pair, rule=rule: scale * rule(pair)) for task, rule in parts]  # type: ignore[misc]
