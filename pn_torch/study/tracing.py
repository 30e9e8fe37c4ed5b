"""The gradients of a user's function in its points, by autograd."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def jacobians(value: Tensor, points: Tensor, count: int) -> Tensor:
    """The ``count x m x d`` derivatives of each point's ``m`` values, from ``m`` backward passes.

    They are NaN for values that autograd cannot trace back to the points. No ``grad`` changes.
    """
    outputs = value.reshape(count, -1)
    found = points.new_full((count, outputs.shape[-1], points.shape[-1]), math.nan)
    for j, total in enumerate(outputs.sum(0) if value.requires_grad else ()):
        (own,) = torch.autograd.grad(total, points, retain_graph=True, allow_unused=True)
        found[:, j] = math.nan if own is None else own
    return found


def depends_on_more(value: Tensor, points: Tensor) -> bool:
    """Whether the graph of ``value`` leads to any other leaf than ``points``."""
    if value.grad_fn is None:
        return value.requires_grad
    waiting, seen = [value.grad_fn], set[object]()
    while waiting:
        if getattr(node := waiting.pop(), "variable", points) is not points:
            return True
        earlier = {other for other, _ in node.next_functions if other} - seen
        seen |= earlier
        waiting += earlier
    return False
