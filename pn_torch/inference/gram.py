"""The covariance of fixed observations as a function of theta, which a search needs very often."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

#: Maps symmetric ``n x n`` weights to the gradient in theta of a matrix's weighted sum.
Pullback: TypeAlias = Callable[[Tensor], Tensor]


class Gram(ABC):
    """Such a covariance. Autograd differentiates it, unless a subclass has closed forms."""

    @abstractmethod
    def matrix(self, theta: Tensor) -> Tensor:
        """``n x n``, with the prior's own noise."""

    def linearized(self, theta: Tensor) -> tuple[Tensor, Pullback]:
        """The matrix without a graph, and its pullback."""
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            matrix = self.matrix(theta)

        def pullback(weights: Tensor) -> Tensor:
            if not matrix.requires_grad:
                return torch.zeros_like(theta)
            return torch.autograd.grad(matrix, theta, weights, retain_graph=True)[0]

        return matrix.detach(), pullback

    def changes(self, theta: Tensor, dual: Tensor) -> Tensor:
        """``n x k x q`` derivatives of the matrix times ``dual``, in the first ``q`` of theta.

        The others take a finite difference each, so a family with many parameters gives theirs.
        """
        return dual.unsqueeze(-1)[..., :0]


class GramOf(Gram):
    """The covariance ``function(theta, observed)``."""

    def __init__(self, function: Callable[[Tensor, Any], Tensor], observed: Any) -> None:
        self.function, self.observed = function, observed

    def matrix(self, theta: Tensor) -> Tensor:
        return self.function(theta, self.observed)


def with_noise(matrix: Tensor, noise: Tensor) -> Tensor:
    """``matrix`` plus one or ``n`` variances on its diagonal."""
    return matrix + noise.expand(len(matrix)).diag()
