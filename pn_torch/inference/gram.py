"""The covariance of fixed observations as a function of theta, which a search needs very often.

Its matrices are small, so they are NumPy arrays on the host.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.tensors import Array, on_host

#: Maps theta to an ``n x n`` matrix, and to its derivatives in ``g x n x n`` blocks, in the order
#: of theta. Those are computed only if they are read.
ClosedForm: TypeAlias = Callable[[Array], tuple[Array, Iterator[Array]]]

# The step in theta of a finite difference. Rounding would spoil a much smaller one.
_STEP = 0.05


class Gram(ABC):
    """Such a covariance K at one theta.

    Attributes:
        matrix: K, ``n x n``, with the prior's own noise.
        is_closed: Whether its changes cost as little as its gradient.
    """

    matrix: Array
    is_closed = False

    @abstractmethod
    def gradient(self, weights: Array) -> Array:
        """That of sum_ij weights_ij K_ij in theta, for symmetric ``n x n`` weights."""

    @abstractmethod
    def changes(self, dual: Array) -> Array:
        """The ``P x n x k`` derivatives of K times ``n x k`` columns."""

    def derivatives(self, weights: Array, dual: Array) -> tuple[Array, Array]:
        """Both :meth:`gradient` and :meth:`changes`."""
        return self.gradient(weights), self.changes(dual)


class AutogradGram(Gram):
    """K = ``function(theta, observed)``, for any differentiable function of tensors."""

    def __init__(
        self, function: Callable[[Tensor, Any], Tensor], observed: Any, like: Tensor, theta: Array
    ) -> None:
        self.function, self.observed = function, observed
        with torch.enable_grad():
            self.theta = like.new_tensor(theta).requires_grad_()
            self.graph = function(self.theta, observed)
        self.matrix = on_host(self.graph)

    def gradient(self, weights: Array) -> Array:
        if not self.graph.requires_grad:
            return np.zeros(len(self.theta))
        seed = self.graph.new_tensor(weights)
        return on_host(torch.autograd.grad(self.graph, self.theta, seed, retain_graph=True)[0])

    @torch.no_grad()
    def changes(self, dual: Array) -> Array:
        moved = self.theta + _STEP * torch.eye(len(self.theta)).to(self.theta)
        products = [on_host(self.function(theta, self.observed)) @ dual for theta in moved]
        return (np.reshape(products, (-1, *dual.shape)) - self.matrix @ dual) / _STEP


class ClosedGram(Gram):
    """K from a closed form."""

    is_closed = True

    def __init__(self, form: ClosedForm, theta: Array) -> None:
        self.form, self.theta = form, theta
        self.matrix, slopes = form(theta)
        self._unread = [slopes]

    def gradient(self, weights: Array) -> Array:
        return self.derivatives(weights, weights[:, :0])[0]

    def changes(self, dual: Array) -> Array:
        return self.derivatives(self.matrix, dual)[1]

    def derivatives(self, weights: Array, dual: Array) -> tuple[Array, Array]:
        flat, gradients, changes = weights.ravel(), [], []
        for block in self._unread.pop() if self._unread else self.form(self.theta)[1]:
            gradients.append(block.reshape(len(block), -1) @ flat)
            changes.append(block @ dual)
        return np.concatenate(gradients), np.concatenate(changes)


def with_noise(matrix: Tensor, noise: Tensor) -> Tensor:
    """``matrix`` plus one or ``n`` variances on its diagonal."""
    return matrix + noise.expand(len(matrix)).diag()
