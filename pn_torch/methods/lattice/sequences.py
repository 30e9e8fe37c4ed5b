"""The nodes of a large run: one scrambled net, or four shifted lattices that take turns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.measures.base import unit_points
from pn_torch.measures.lattice import lattice_points, periodize
from pn_torch.methods.lattice.rule import BlockRule, lattice_rule, net_rule
from pn_torch.tensors import EPS

#: The number of independent shifts, and the size of the smallest block.
SHIFTS, SMALLEST = 4, 64
#: Rows at a time, so that temporaries stay in the processor's cache.
CHUNK = 2**15


class Weighted(NamedTuple):
    """``n x d`` points on the measure's support, and the Jacobian of any transform behind them."""

    X: Tensor
    jacobian: Tensor


def margin(measure: Measure) -> float:
    """How far nodes keep from the unit cube's faces, so that rounding puts none on a bound."""
    bounds = measure.bounds.detach()
    width = bounds[1] - bounds[0]
    offset = torch.where(width > 0, bounds.abs().amax(0) / width, 1.0).max().item()
    return min(2 * EPS * max(offset, 1.0), 1e-3)


@dataclass(frozen=True, eq=False)
class Sequence(ABC):
    """Nodes whose every beginning splits into blocks of 2^k, each of them a rule by itself."""

    measure: Measure
    seed: int
    #: Whether the nodes crowd at the faces of the unit cube.
    reaches_tails: ClassVar[bool] = False

    @abstractmethod
    def first(self, n: int) -> Weighted:
        """The first ``n`` nodes."""

    @abstractmethod
    def blocks(self, n: int) -> list[Tensor]:
        """The indices of the whole blocks among the first ``n`` nodes, largest first."""

    @abstractmethod
    def rule(self, Y: Tensor, jacobian: Tensor, blocks: list[Tensor]) -> BlockRule:
        """The mean of ``n x m`` values of order 1, and its error."""

    @abstractmethod
    def describe(self, sizes: list[int]) -> str:
        """Blocks of these sizes, in words."""

    def _placed(self, parts: list[tuple[Tensor, Tensor]]) -> Weighted:
        edge = margin(self.measure)
        X = [self.measure.from_unit(U.clamp_(edge, 1 - edge)).detach() for U, _ in parts]
        return Weighted(torch.cat(X), torch.cat([jacobian for _, jacobian in parts]))

    def _digits(self, start: int, n: int, size: int) -> list[Tensor]:
        """The rows from ``start`` to ``n`` in blocks below ``size``, by their binary digits."""
        blocks = []
        while (size := size // 2) >= SMALLEST:
            if start + size <= n:
                blocks.append(
                    torch.arange(start, start := start + size, device=self.measure.device)
                )
        return blocks


class Net(Sequence):
    """Scrambled Sobol points: those of ``measure.sample(n, seed, "sobol")``."""

    def first(self, n: int) -> Weighted:
        U = unit_points(n, self.measure.unit_dim, self.seed, "sobol").to(self.measure.device)
        return self._placed([(part, torch.ones_like(part[:, 0])) for part in U.split(CHUNK)])

    def blocks(self, n: int) -> list[Tensor]:
        return self._digits(0, n, 2 ** n.bit_length())

    def rule(self, Y: Tensor, jacobian: Tensor, blocks: list[Tensor]) -> BlockRule:
        return net_rule(Y, blocks)

    def describe(self, sizes: list[int]) -> str:
        return f"a scrambled net of {sum(sizes):,}"


class Lattices(Sequence):
    """Four independently shifted lattices behind a periodising transform. Each in turn doubles."""

    reaches_tails = True

    def first(self, n: int) -> Weighted:
        shifts = np.random.default_rng([self.seed, SHIFTS]).random((SHIFTS, self.measure.unit_dim))
        size = max(SMALLEST, 2 ** ((n - 1) // SHIFTS).bit_length())
        points = lattice_points(size, torch.as_tensor(shifts, device=self.measure.device))
        cuts = [2**k for k in range(SMALLEST.bit_length() - 1, size.bit_length() - 1)]
        T = torch.cat([part.flatten(0, 1) for part in points.tensor_split(cuts, dim=1)])[:n]
        return self._placed([periodize(part) for part in T.split(CHUNK)])

    def blocks(self, n: int) -> list[Tensor]:
        """One lattice for each shift, and smaller ones for a doubling that is under way."""
        if n < SHIFTS * SMALLEST:
            return []
        indices, size = torch.arange(n, device=self.measure.device), SMALLEST
        lattices = list(indices[: SHIFTS * size].split(size))
        start, turn = SHIFTS * size, 0
        while start + size <= n:
            lattices[turn] = torch.cat([lattices[turn], indices[start : start + size]])
            start, turn = start + size, (turn + 1) % SHIFTS
            size = len(lattices[turn])
        return lattices + self._digits(start, n, size)

    def rule(self, Y: Tensor, jacobian: Tensor, blocks: list[Tensor]) -> BlockRule:
        return lattice_rule(Y, jacobian, blocks, self.measure.unit_dim)

    def describe(self, sizes: list[int]) -> str:
        span = " to ".join(f"{size:,}" for size in sorted({sizes[-1], sizes[0]}))
        return f"{len(sizes)} lattices of {span}"
