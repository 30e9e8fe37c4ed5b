"""A user's function, as the loop calls it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.study.ledger import Values
from pn_torch.tensors import as_tensor, precision_of

#: What a function raises when it is given a shape or a type that it was not written for.
MISMATCHES = (ValueError, TypeError, IndexError, RuntimeError)


class IntegrandError(ValueError, TypeError, IndexError, RuntimeError):
    """The integrand does not take or return what was expected.

    It derives from each error that it may stand in for, so a handler for those still works.
    """


@dataclass(frozen=True)
class Simulator:
    """Maps an ``n x d`` array to values. Only arrays travel to and from a worker.

    Attributes:
        function: The user's function.
        pointwise: Whether it takes one point at a time.
        numpy: Whether it takes NumPy arrays rather than tensors.
        device: Where its tensors go.
        proven: The most points for which it has returned a right shape.
        graphs: Whether the caller wants the values' graphs.
        remote: Whether this is a copy, whose graphs do not lead to the caller's tensors.
    """

    function: Callable[[Any], Any]
    pointwise: bool
    numpy: bool
    device: torch.device
    proven: int = 0
    graphs: bool = False
    remote: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "remote": True}

    def __call__(self, X: np.ndarray, nonce: int = 0) -> Values:
        """The values at ``X``. A new ``nonce`` keeps an executor from answering from its cache."""
        if self.pointwise:
            rows = [self._call(x) for x in X]
            for row in rows:
                if row.squeeze().ndim > 1 or row.numel() != rows[0].numel():
                    raise self.mismatch(X, f"returned shape {tuple(row.shape)}")
            precision = max(map(precision_of, rows))
            Y = torch.stack([row.double().reshape(-1) for row in rows])
        else:
            Y = self._call(X)
            fits = Y.ndim in (1, 2) and len(Y) == len(X)
            if not fits and not (len(X) == 1 and Y.ndim < 2 and self._squeezes(X)):
                raise self.mismatch(X, f"returned shape {tuple(Y.shape)}")
            precision = precision_of(Y)
        Y = Y.double().reshape(len(X), -1)
        values = Values(Y.detach().numpy(), None, precision, "none" if self.graphs else "unknown")
        return values._replace(graph="cut" if self.remote else Y) if Y.requires_grad else values

    def _call(self, X: np.ndarray) -> Tensor:
        # Copies, because the function may change its argument, and write to its value again.
        value = self.function(X.copy() if self.numpy else torch.tensor(X, device=self.device))
        value = as_tensor(value, "The integrand's value", dtype=None)
        return (value if self.graphs else value.detach()).to("cpu", copy=True)

    def _squeezes(self, X: np.ndarray) -> bool:
        """Whether the function is batched, and only dropped the dimension of a batch of one.

        A batch of no points tells that apart from a pointwise function, and costs no evaluation.
        """
        try:
            return self.proven > 0 or self._call(X[:0]).shape[:1] == (0,)
        except MISMATCHES:
            return False

    def mismatch(self, X: np.ndarray, what: str) -> IntegrandError:
        """An error that says what the function did with ``X``, and what it should have done."""
        n, d = X.shape
        expected = "It must map one point to a number, or to m numbers."
        if not self.pointwise:
            expected = (
                f"It must map n x d points to n or n x m values, here ({n},) or ({n}, m). If it "
                f"takes one point of shape ({d},) at a time, pass pointwise=True."
            )
        if not self.numpy:
            expected += " If it needs NumPy arrays, pass numpy=True."
        kind, shape = "an array" if self.numpy else "a tensor", (d,) if self.pointwise else (n, d)
        return IntegrandError(f"Given {kind} of shape {shape}, the integrand {what}. {expected}")
