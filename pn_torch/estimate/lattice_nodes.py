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
_CHUNK = 2**15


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
    parts, edge = [periodize(part) for part in T.split(_CHUNK)], margin(measure)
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


def _keys(X: Tensor, measure: Measure) -> tuple[Tensor, Tensor]:
    """One number for each point, different for different points; and the scale of each input."""
    lower, upper = measure.sample(64, seed=0, method="sobol").detach().aminmax(dim=0)
    scale = torch.where(upper > lower, upper - lower, 1.0)
    direction = X.new_tensor(1 + np.random.default_rng(0).random(len(scale)))
    keys = [(part - lower).mul_(direction / scale).sum(-1) for part in X.split(_CHUNK)]
    return torch.cat(keys), scale


def find_rows(X: Tensor, among: Tensor, measure: Measure) -> Tensor:
    """For each row of ``X``, the index of the same point in ``among``, or -1.

    Points match up to rounding, because a run may resume on another machine.
    """
    if not len(among):
        return X.new_full((len(X),), -1, dtype=torch.long)
    (wanted, scale), (keys, order) = _keys(X, measure), _keys(among, measure)[0].sort()
    nearest = order[torch.searchsorted((keys[1:] + keys[:-1]) / 2, wanted)]
    same = [
        ((among[rows] - part).abs_() <= 1e-12 * scale + 4 * EPS * part.abs()).all(-1)
        for rows, part in zip(nearest.split(_CHUNK), X.split(_CHUNK))
    ]
    return torch.where(torch.cat(same), nearest, -1)


def new_rows(X: Tensor, among: Tensor, measure: Measure) -> Tensor:
    """The rows of ``X`` that are not in ``among``, in order and each once."""
    keys, order = _keys(X, measure)[0].sort(stable=True)
    first = torch.ones_like(keys, dtype=torch.bool)
    first[order[1:]] = keys[1:] != keys[:-1]
    X = X[first]
    # Each known point claims only its nearest row: at a singularity, close nodes differ much.
    claimed = find_rows(among, X, measure)
    return X[first.new_ones(len(X)).index_fill_(0, claimed[claimed >= 0], False)]
