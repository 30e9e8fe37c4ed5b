"""Working in any of autograd's modes, and refusing a gradient that would be partial."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pn_torch.tensors import map_tensors, tensors_in

P = ParamSpec("P")
T = TypeVar("T")


def any_grad_mode(function: Callable[P, T]) -> Callable[P, T]:
    """Let ``function`` use autograd under ``torch.inference_mode``, and on tensors made there.

    It runs as under ``torch.no_grad`` instead, on ordinary copies of such arguments.
    """

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        enabled = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(enabled):
            return function(*_ordinary(args), **_ordinary(kwargs))

    return wrapped


def _ordinary(value: Any) -> Any:
    """``value`` itself, or a copy if it holds tensors that autograd refuses."""
    if type(value) in (int, float):  # a list may hold millions
        return value
    if type(value) in (list, tuple):
        items = [_ordinary(item) for item in value]
        return value if all(a is b for a, b in zip(items, value)) else type(value)(items)
    if type(value) is dict:
        old = list(value.values())
        return value if (new := _ordinary(old)) is old else dict(zip(value, new))
    if isinstance(value, torch.nn.Module) and vars(value):  # `self` is empty in `__init__`
        held = [*value.parameters(), *value.buffers()]
        held += tensors_in([list(vars(module).values()) for module in value.modules()])
        return detached_copy(value) if any(t.is_inference() for t in held) else value
    if any(t.is_inference() for t in tensors_in(value)):
        return map_tensors(value, lambda t: t.clone() if t.is_inference() else t)
    if dataclasses.is_dataclass(value) and not callable(value):
        fields = getattr(value, "__dict__", {})
        if (changed := _ordinary(fields)) is not fields:
            value = copy.copy(value)
            vars(value).update(changed)
    return value


def detached_copy(value: T, memo: dict[int, Any] | None = None) -> T:
    """``copy.deepcopy``, in which a tensor that has a graph becomes a constant."""
    with _Detaching():
        return copy.deepcopy(value, memo)


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def refusing(value: Tensor, inputs: Iterable[Tensor], message: str) -> Tensor:
    """``value``, from which a backward pass that needs ``inputs`` raises ``message``.

    Leaving a path out of the graph would instead count its derivative as zero.
    """
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not (inputs and torch.is_grad_enabled()):
        return value
    return value + _Refusal.apply(message, *inputs).to(value)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, *inputs: Tensor) -> Tensor:
        ctx.message = message
        return torch.zeros((), dtype=torch.float64, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)
