"""Measures on a box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pn_torch.measures.alignment import by_label
from pn_torch.measures.base import Measure, panel_rule, unit_points
from pn_torch.measures.region import Region, entries, is_region
from pn_torch.tensors import ArrayLike, as_tensor


class Uniform(Measure):
    """The uniform probability measure on a box, so an integral is a mean.

    Args:
        lower: The ``d`` lower bounds. A scalar serves every dimension; two scalars mean d = 1.
        upper: The ``d`` upper bounds. Dicts and series are matched by label, and name the inputs.

    Example:
        >>> pn.Uniform([0, 0], [1, 2]).sample(5, seed=0, method="sobol").shape
        torch.Size([5, 2])
    """

    def __init__(self, lower: ArrayLike, upper: ArrayLike = None) -> None:
        if upper is None:
            kind = type(self).__name__
            raise ValueError(
                f"{kind} takes the lower bounds and then the upper ones, not a pair for each "
                f"input: for x in [0, 1] and y in [2, 3], write pn.{kind}([0, 2], [1, 3])."
            )
        if any(map(callable, [*entries(lower), *entries(upper)])):
            raise ValueError("Only pn.Lebesgue takes functions as limits; pn.Uniform needs a box.")
        self.names, (lower, upper) = by_label(lower=lower, upper=upper)
        lower, upper = torch.atleast_1d(as_tensor(lower, "lower"), as_tensor(upper, "upper"))
        if lower.ndim > 1 or upper.ndim > 1 or not len(lower) or not len(upper):
            raise ValueError("lower and upper must be scalars or vectors that are not empty.")
        if len(lower) != len(upper) and 1 not in (len(lower), len(upper)):
            raise ValueError(
                f"The dimensions of the bounds differ: lower has {len(lower)}, upper {len(upper)}."
            )
        lower, upper = torch.broadcast_tensors(lower, upper.to(lower.device))
        for i, (a, b) in enumerate(zip(lower.tolist(), upper.tolist())):
            if not 0 < b - a < torch.inf:
                fault = "reversed" if a > b else "empty" if a == b else "not finite"
                raise ValueError(
                    f"The bounds ({a}, {b}) of {self.label(i)} are {fault}: "
                    "lower and upper must be finite, with lower < upper."
                    + " For an integral to infinity, use pn.Lebesgue."
                    * (b - a == torch.inf)
                )
        self.lower, self.upper, self.dim = lower, upper, len(lower)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.lower.tolist()}, {self.upper.tolist()})"

    @property
    def bounds(self) -> Tensor:
        return torch.stack([self.lower, self.upper])

    def from_unit(self, U: Tensor) -> Tensor:
        return torch.addcmul(self.lower, self.upper - self.lower, U).clamp_(self.lower, self.upper)

    def sample(self, n: int, seed: int | None = None, method: str = "random") -> Tensor:
        if self.bounds.requires_grad:
            return super().sample(n, seed, method)
        # In place, since a second array of a million points takes longer than the arithmetic.
        U = unit_points(n, self.dim, seed, method).to(self.device)
        return torch.addcmul(self.lower, self.upper - self.lower, U, out=U).clamp_(*self.bounds)

    def standard(self) -> Measure:
        return Uniform(torch.zeros_like(self.lower), torch.ones_like(self.upper)).named(self.names)

    def blocks(self) -> list[list[int]]:
        return [[i] for i in range(self.dim)]

    def marginal(self, dims: Sequence[int]) -> Measure:
        # A part of a checked box needs no check, which on a GPU would wait for the host.
        part = Uniform.__new__(Uniform)
        part.lower, part.upper, part.dim = self.lower[list(dims)], self.upper[list(dims)], len(dims)
        return part.named(self.names_of(dims))

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        return Uniform(shift + scale * self.lower, shift + scale * self.upper).named(self.names)

    def moments(self, powers: Tensor) -> Tensor:
        # (b^(p+1) - a^(p+1)) / (b - a), expanded so that a narrow box does not cancel.
        sums = [torch.ones_like(self.lower)]
        for p in range(1, int(powers.max()) + 1):
            sums.append(sums[-1] * self.lower + self.upper**p)
        return (torch.stack(sums).gather(0, powers) / (powers + 1)).prod(-1)

    def knots(self) -> Tensor:
        return torch.cat([self.lower, self.upper])

    def rule(self, cuts: Tensor) -> tuple[Tensor, Tensor]:
        unit = cuts.new_tensor([0.0, 1.0])
        nodes, weights = panel_rule(unit, self.standardize(cuts))
        return self.unstandardize(nodes), weights


class Lebesgue(Uniform):
    """Volume between limits, so the integral is the ordinary one.

    Args:
        lower: The ``d`` lower limits, as for :class:`Uniform`. Each may also be infinite, or a
            function that takes the earlier inputs as its arguments.
        upper: The ``d`` upper limits, likewise.

    Example:
        >>> wedge = pn.Lebesgue([1, lambda x: x], [2, lambda x: 2 * x])
        >>> round(pn.integrate(lambda X: X[:, 0] ** 2 * X[:, 1], wedge, 24).mean.item(), 2)
        9.3
    """

    def __new__(cls, lower: Any = None, upper: Any = None) -> Any:
        if upper is not None and is_region(lower, upper):
            return Region(lower, upper)
        return super().__new__(cls)

    @property
    def mass(self) -> Tensor:
        return (self.upper - self.lower).prod()

    def normalized(self) -> Measure:
        return self.marginal(range(self.dim))
