"""Which rule serves which kernel.

Kernels match by exact type, because a subclass may change the formula.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from pn_torch.embeddings.pair import Pair, by_linearity, on_inputs
from pn_torch.measures import Measure, NoExactRule
from pn_torch.tensors import as_tensor

KernelRule = Callable[[Any, Pair], Tensor]

_RULES: dict[type, KernelRule] = {}
_CLOSED_FORMS: dict[tuple[type, type], tuple[Callable[..., Tensor], Callable[..., Any]]] = {}


def rule(*kernel_types: type) -> Callable[[KernelRule], KernelRule]:
    """Register ``function(kernel, pair)``, which raises ``NoExactRule`` where it has no answer."""

    def register(function: KernelRule) -> KernelRule:
        _RULES.update(dict.fromkeys(kernel_types, function))
        return function

    return register


def register_embedding(
    kernel_type: type,
    measure_type: type,
    mean: Callable[[Any, Any, Tensor], Tensor],
    variance: Callable[[Any, Any], Tensor | float],
) -> None:
    """Give a kernel its closed forms against one class of probability measures.

    Scaling, sums, products, ``active_dims``, mixtures and ``Lebesgue`` then follow.

    Args:
        kernel_type: The kernel's class. Subclasses do not inherit the formulas.
        measure_type: The measure's class, such as ``pn.Uniform``.
        mean: ``(kernel, measure, X) -> E k(x, t)`` over t, from ``[batch] x n x d`` to
            ``[batch] x n``.
        variance: ``(kernel, measure) -> E k(t, t')``, with the kernel's batch shape.
    """
    _CLOSED_FORMS[kernel_type, measure_type] = mean, variance


def registered_kernels() -> set[type]:
    """The kernel classes that have a rule."""
    return set(_RULES) | {kernel_type for kernel_type, _ in _CLOSED_FORMS}


def active_inputs(kernel: Kernel, dim: int) -> list[int]:
    """The kernel's ``active_dims`` among ``dim`` inputs."""
    columns = range(dim) if kernel.active_dims is None else kernel.active_dims.reshape(-1).tolist()
    if any(not -dim <= i < dim for i in columns):
        raise ValueError(f"{type(kernel).__name__} has active_dims {columns}, but d is {dim}.")
    return [i % dim for i in columns]


def embed(kernel: Kernel, pair: Pair) -> Tensor:
    """The covariance under ``kernel(...)``, which honours ``active_dims``."""
    if kernel.active_dims is None:
        return embed_forward(kernel, pair)
    return on_inputs(partial(embed_forward, kernel), active_inputs(kernel, pair.dim), pair)


def embed_forward(kernel: Kernel, pair: Pair) -> Tensor:
    """The covariance under ``kernel.forward(...)``, which ignores ``active_dims``."""
    if kernel.ard_num_dims not in (None, 1, pair.dim):
        raise ValueError(
            f"{type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, but its inputs have "
            f"{pair.dim}: the dimensions differ."
        )
    return by_linearity(lambda part: _dispatch(kernel, part), pair)


def _dispatch(kernel: Kernel, pair: Pair) -> Tensor:
    for oriented in (pair, pair.swapped()):
        a, b = oriented.a, oriented.b
        forms = _CLOSED_FORMS.get((type(kernel), type(b.measure)))
        if forms and (measure := whole_measure(b)):
            if a.is_value:
                mean = forms[0](kernel, measure, a.X).to(a.X)
                return mean.unsqueeze(-1 if oriented is pair else -2)
            if (other := whole_measure(a)) and other.matches(measure):
                variance = as_tensor(forms[1](kernel, measure), "The registered variance")
                return variance.to(a.X)[..., None, None]
    return _RULES.get(type(kernel), plain_values)(kernel, pair)


def whole_measure(atom: Any) -> Measure | None:
    """The atom's measure, in the order of the inputs, if it covers them all."""
    if len(atom.dims) < atom.dim:
        return None
    return atom.measure.marginal([atom.dims.index(i) for i in range(atom.dim)])


def plain_values(kernel: Kernel, pair: Pair) -> Tensor:
    """The kernel's own ``forward``: all that is known without a rule."""
    if not pair.is_value:
        wanted = "derivatives" if any(pair.a.order + pair.b.order) else "this integral"
        raise NoExactRule(f"{type(kernel).__name__} has no exact rule for {wanted}.")
    x1, x2 = (atom.X.expand(*pair.shape[:-2], -1, -1) for atom in (pair.a, pair.b))
    return to_dense(kernel.forward(x1, x2))
