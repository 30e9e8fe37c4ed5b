"""Extensible shifted rank-1 lattices in the unit cube."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pn_torch.tensors import EPS

# From benchmarks/generators.py, for up to 2^20 points: vectors for few inputs, and one for many.
_FEW = {2: [1, 603943], 3: [1, 496909, 422037], 4: [1, 807567, 61231, 487735]}
_GENERATOR = """
1 167197 52815 407221 272243 27011 198391 459671 37415 481699 109159 375233 292079 328375 435537
331707 243283 393735 404373 438719 236399 188405 305803 23247 355457 77285 96621 462761 396685
410169 181605 119281 156649 430525 1441 406107 237641 5731 507151 346481 166085 40627 149637 429729
347271 65235 153051 113605 512679 333829 361425 203809 1927 230383 19129 393945 299819 332161 152833
433071 236855 126641 442107 235955 265471 40671 224093 235449 267933 2311 88413 362701 21601 273919
512779 136921 329679 396889 108619 191839 224357 518801 475381 320881 118037 100917 109371 32935
319631 238951 122067 369977 165203 135003 473519 309325 494563 515511 329059 210997 349063 149277
51925 338971 362659 504909 25413 125227 453301 21003 29855 24441 484343 75859 236451 499729 376035
81815 275577 461701 21411 405129 379771 19705 246475 487931 459547 417037
"""


def generator(dim: int) -> list[int]:
    """The generating vector z. Its components past the 128th are odd numbers drawn once."""
    later = np.random.RandomState(0).randint(2**19, size=dim) * 2 + 1  # a frozen stream
    return _FEW.get(dim) or [*map(int, _GENERATOR.split()), *later.tolist()][:dim]


def bit_reversal(n: int, device: torch.device | None = None) -> Tensor:
    """The permutation that reverses the bits of 0, ..., n - 1, for a power of two."""
    order = torch.zeros(1, dtype=torch.long, device=device)
    while len(order) < n:
        order = torch.cat([2 * order, 2 * order + 1])
    return order


def lattice_points(n: int, shift: Tensor) -> Tensor:
    """The first ``n`` points (phi(i) z + shift) mod 1, for the van der Corput sequence phi.

    The first 2^k points form a shifted lattice, and so does each later block of 2^k.

    Args:
        n: The number of points.
        shift: ``[batch] x d``.

    Returns:
        ``[batch] x n x d``.
    """
    z = shift.new_tensor(generator(shift.shape[-1]))
    points = shift.new_empty(*shift.shape[:-1], n, len(z))
    points[..., :1, :] = shift.unsqueeze(-2)
    for size in (2**k for k in range(max(n - 1, 0).bit_length())):
        added = points[..., size : 2 * size, :]
        torch.add(points[..., : added.shape[-2], :], (z / (2 * size)).frac(), out=added).frac_()
    return points


def lattice_positions(X: Tensor) -> Tensor:
    """The integers k, each of 0, ..., n - 1 once, with X = (X[0] + k z / n) mod 1 for some z.

    Raises:
        ValueError: If the ``n x d`` points are not a whole shifted rank-1 lattice, in any order.
    """
    n, X = len(X), X.detach()
    for column in X.unbind(-1) if n > 1 else ():
        # An input that takes n different values numbers the points.
        steps = (column - column[0]).mul_(n).round_()
        positions = steps.sub_((steps / n).floor_(), alpha=n).long()
        if X.new_zeros(n, dtype=torch.bool).index_fill_(0, positions, True).all():
            # A whole-number combination of the inputs runs through a lattice as each does.
            mixed = X @ torch.arange(1, 2 * X.shape[-1], 2).to(X)
            z = ((mixed[(positions == 1).nonzero()[0, 0]] - mixed[0]) * n).round() % n
            gaps = mixed.sub_(mixed[0].clone()).sub_(steps.mul_(z / n))
            if gaps.sub_(gaps.round()).abs_().max() < 1e-13 * X.shape[-1] ** 2 + 2 * n * EPS:
                return positions
    raise ValueError(
        f"The {n:,} nodes are not a whole rank-1 lattice in the unit cube. Take 2^k of them from "
        "pn.Uniform([0] * d, 1).sample(n, seed, 'lattice'), or use FunctionalGP."
    )


def periodize(T: Tensor) -> tuple[Tensor, Tensor]:
    """Points u(t) in the unit cube and weights J(t) such that f(u(t)) J(t) is periodic in t.

    It has the integral of f. In each input u' = (3 pi / 4) sin^3(pi t), and J is the Jacobian,
    which also damps tails and singularities at the faces. The mean of J^2 grows as 1.73^d.

    Args:
        T: ``n x d`` points in the unit cube.

    Returns:
        ``n x d`` points and ``n`` weights.
    """
    s = (math.pi / 2 * T).sin().square()
    return s * s * (3 - 2 * s), (0.75 * math.pi * (math.pi * T).sin() ** 3).prod(-1)
