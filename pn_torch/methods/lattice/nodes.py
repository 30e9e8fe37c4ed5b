"""The nodes of the lattice path: one sequence that takes turns among four shifted lattices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.measures.lattice import lattice_points, periodize
from pn_torch.tensors import EPS

#: The number of independent shifts, and the size from which each lattice doubles.
SHIFTS, SMALLEST = 4, 64
#: Rows at a time, so that temporaries stay in the processor's cache.
CHUNK = 2**15


class LatticeNodes(NamedTuple):
    """``n x d`` points on the measure's support, and the Jacobian of the periodising transform."""

    X: Tensor
    jacobian: Tensor


def margin(measure: Measure) -> float:
    """How far nodes keep from the unit cube's faces, so that rounding puts none on a bound."""
    bounds = measure.bounds.detach()
    width = bounds[1] - bounds[0]
    offset = torch.where(width > 0, bounds.abs().amax(0) / width, 1.0).max().item()
    return min(2 * EPS * max(offset, 1.0), 1e-3)


def lattice_nodes(measure: Measure, seed: int, n: int) -> LatticeNodes:
    """The first ``n`` nodes. Each lattice in turn doubles, so any ``n`` extends a smaller one."""
    shifts = np.random.default_rng([seed, SHIFTS]).random((SHIFTS, measure.unit_dim))
    size = max(SMALLEST, 2 ** ((n - 1) // SHIFTS).bit_length())
    points = lattice_points(size, torch.as_tensor(shifts, device=measure.device))
    cuts = [2**k for k in range(SMALLEST.bit_length() - 1, size.bit_length() - 1)]
    T = torch.cat([part.flatten(0, 1) for part in points.tensor_split(cuts, dim=1)])[:n]
    parts, edge = [periodize(part) for part in T.split(CHUNK)], margin(measure)
    X = torch.cat([measure.from_unit(U.clamp_(edge, 1 - edge)).detach() for U, _ in parts])
    return LatticeNodes(X, torch.cat([jacobian for _, jacobian in parts]))


def whole_lattices(n: int, device: torch.device) -> list[Tensor]:
    """The indices of the whole lattices among the first ``n`` nodes, largest first.

    There is one for each shift, and the part of a doubling that is under way splits into smaller
    ones by its binary digits. Fewer than ``SMALLEST`` nodes are left over.
    """
    if n < SHIFTS * SMALLEST:
        return []
    indices, size = torch.arange(n, device=device), SMALLEST
    lattices = list(indices[: SHIFTS * size].split(size))
    start, turn = SHIFTS * size, 0
    while start + size <= n:
        lattices[turn] = torch.cat([lattices[turn], indices[start : start + size]])
        start, turn = start + size, (turn + 1) % SHIFTS
        size = len(lattices[turn])
    while (size := size // 2) >= SMALLEST:
        if start + size <= n:
            lattices.append(indices[start : start + size])
            start += size
    return lattices
