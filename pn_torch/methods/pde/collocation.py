"""A PDE as data: one row for each node of each condition and of the equation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.functionals.terms import block_rows
from pn_torch.gp.repeats import first_equal
from pn_torch.inference.data import Data
from pn_torch.methods.pde.problem import Part
from pn_torch.methods.pde.tuning import TUNING
from pn_torch.models.hyperparameters import input_spans
from pn_torch.tensors import EPS, map_tensors


@dataclass(frozen=True, eq=False, kw_only=True)
class Collocation(Data):
    """The ``N x 1`` observed values ``Y`` of ``functional``, whose last block is the equation.

    Attributes:
        bounds: A ``2 x d`` box around the nodes.
        probes: Points that fill the domain evenly.
        kept: A mask of the rows that are here, among those that they were selected from.
        adapted: Whether the nodes crowd where the solution is hard. A stationary kernel's scale and
            likelihood then describe that place alone.
        least: The least unit of the values.
    """

    bounds: Tensor
    probes: Tensor
    kept: Tensor | None = None
    adapted: bool = False
    least: float = 0.0

    @classmethod
    def of(cls, parts: Sequence[Part], bounds: Tensor, probes: Tensor) -> Collocation:
        """The rows of the conditions and the equation, each once."""
        functional = Functional([block for part in parts for block in part.functional.blocks])
        Y = torch.cat([cast(Tensor, part.values) for part in parts]).unsqueeze(-1)
        return cls(functional, Y, bounds=bounds, probes=probes).without_repeats()

    @property
    def values(self) -> Tensor:
        return self.Y[:, 0]

    @property
    def order(self) -> int:
        """The highest order of a derivative in any row."""
        return max(sum(term.atom.order) for term in self.functional.terms())

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each block."""
        return [len(block[0].atom.X) for block in self.functional.blocks]

    @property
    def inflation(self) -> float:
        """The factor on what residuals suggest, which is itself uncertain if they are few."""
        return 1 + TUNING.few / self.sizes[-1]

    @property
    def widths(self) -> Tensor:
        """The box's ``d`` sides; 1 where it is flat."""
        return input_spans(self.bounds)

    @property
    def is_constant(self) -> bool:
        """Whether a constant solution explains every value, up to rounding."""
        ones = coefficients(self.functional, (0,) * self.functional.dim)
        misses = self.values - ones * (self.values @ ones / (ones @ ones))
        return bool((misses.abs() <= 16 * EPS * self.values.abs()).all())

    def lines(self) -> Iterator[list[Tensor]]:
        """For each input along which the equation's nodes form a grid, the rows of each line."""
        X = self.functional.blocks[-1][0].atom.X
        for column in ((X - self.bounds[0]) / self.widths).round(decimals=6).mT:
            _, line, counts = column.unique(return_inverse=True, return_counts=True)
            if 1 < len(counts) <= len(X) // 2:
                yield list((len(self.values) - len(X) + line.argsort()).split(counts.tolist()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Collocation:
        return self  # nothing in it changes, and a graph cannot be copied

    def detached(self) -> Collocation:
        """The same rows with no graph."""
        functional = map_tensors(self.functional, Tensor.detach)
        return replace(self, functional=functional, Y=self.Y.detach())

    def select(self, keep: Tensor) -> Collocation:
        """The rows that the mask ``keep`` flags."""
        parts = zip(self.functional.blocks, keep.split(self.sizes))
        functional = Functional([block_rows(block, rows) for block, rows in parts if rows.any()])
        return replace(self, functional=functional, Y=self.Y[keep], kept=keep)

    def thinned(self, size: int) -> Collocation:
        """About ``size`` rows: a fixed random share of each block, and all of a small one."""
        share, random = size / len(self.values), np.random.default_rng(0)
        if share >= 1:
            return self
        keep = np.concatenate([random.permutation(n) < max(share * n, 8) for n in self.sizes])
        return self.select(torch.as_tensor(keep, device=self.values.device))

    def without_repeats(self) -> Collocation:
        """Each row once, as where two sides share a corner. A repeat would predict itself."""
        X = torch.cat([block[0].atom.X for block in self.functional.blocks])
        orders = {term.atom.order for term in self.functional.terms()}
        keys = torch.column_stack([X, *(coefficients(self.functional, order) for order in orders)])
        # A periodic row's coefficients add up to 0, and it repeats no other.
        own = torch.arange(len(X)).to(X) * (keys[:, X.shape[-1] :] == 0).all(-1)
        keys = torch.column_stack([keys, own])
        first, values = first_equal(keys), self.values.detach()
        # Loose enough for sin(pi) in float32.
        for i in ((values - values[first]).abs() > 1e-6 * values.abs().max()).nonzero()[:1, 0]:
            raise ValueError(
                f"The point {X[i].tolist()} has two different values, {values[first[i]].item()} "
                f"and {values[i].item()}. Where the data jump, as at a corner, leave it out."
            )
        return self.select(first == torch.arange(len(X), device=X.device))


def coefficients(rows: Functional, order: tuple[int, ...]) -> Tensor:
    """The sum of each row's coefficients on the derivative ``order``."""
    found = rows.apply(lambda atom, _: torch.full_like(atom.X[:, :1, None], atom.order == order), 1)
    return found[:, 0].detach()
