"""An integrand with its measure and its integral."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.tensors import ArrayLike, as_points


@dataclass(frozen=True, eq=False)
class Problem:
    """A test problem. Call it as the integrand: ``pn.integrate(problem, problem.measure)``.

    Attributes:
        name: A short label.
        function: Maps ``n x d`` points to ``n`` values.
        measure: What it is integrated against.
        integral: The true value.
    """

    name: str
    function: Callable[[Tensor], Tensor]
    measure: Measure
    integral: float

    def __call__(self, X: ArrayLike) -> Tensor:
        return self.function(as_points(X, dim=self.measure.dim))
