"""Finding a peak, however narrow: a trust-region method that works in batches and has no state.

The nodes nearest to the best one give the region's size. So it grows when a long step succeeds,
and shrinks as failures gather around the best node.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import cholesky
from pn_torch.methods.evidence.depth import FLOOR, STEP, Frame, bulk_depth
from pn_torch.methods.evidence.space import limits
from pn_torch.methods.evidence.tuning import TUNING

_SEARCH = TUNING.search


def is_reached(depth: Tensor, dim: int) -> bool:
    """Whether enough nodes lie in the bulk of the best peak to give its shape."""
    return int((depth < bulk_depth(dim)).sum()) >= 2 * dim + 2


def is_quadratic(Z: Tensor, depth: Tensor) -> bool:
    """Whether one quadratic explains every value, so that the model needs no search."""
    Z, depth = Z[depth < FLOOR], depth[depth < FLOOR]
    n, d = Z.shape
    spare = n - (d + 1) * (d + 2) // 2
    if spare < 2:
        return False
    padded = torch.nn.functional.pad(Z, (0, 1), value=1.0)
    i, j = torch.triu_indices(d + 1, d + 1)
    size = (depth + depth.median() + STEP).unsqueeze(-1)
    basis, values = padded[:, i] * padded[:, j] / size, depth.unsqueeze(-1) / size
    residuals = values - basis @ (basis.pinverse() @ values)
    return bool(residuals.norm() < _SEARCH.exact * spare**0.5)


def rival(Z: Tensor, depth: Tensor) -> int | None:
    """The best node that may lie on the flank of another peak, whose top has not been reached.

    It is higher than all its neighbours, and they fall away steeply enough for that top to matter.
    """
    if is_quadratic(Z, depth):
        return None
    # On a ridge, the nodes that count as neighbours lie along it. Two modes can pass for a ridge,
    # so the neighbours in the prior's own coordinates must be lower too.
    U, (n, d) = Z @ Frame.of(Z, depth.where(depth < FLOOR, torch.inf)).whitening, Z.shape
    around, beside = (
        depth[torch.cdist(V, V).topk(min(2 * d + 2, n), largest=False).indices[:, 1:]]
        for V in (U, Z)
    )
    drops = around - depth.unsqueeze(-1)
    drop = drops.where(around < FLOOR, torch.nan).nanmedian(-1).values
    steep = (drop > bulk_depth(d)) & (depth < _SEARCH.promise * drop)
    hints = (drops > 0).all(-1) & (beside[:, :d].amin(-1) > depth) & steep & (depth > 0)
    return int(depth.where(hints, torch.inf).argmin()) if hints.any() else None


def around(best: Tensor) -> Tensor:
    """A step each way along each axis, which gives a first slope and curvature."""
    axes = _SEARCH.first_radius * torch.eye(len(best)).to(best)
    return (best + torch.cat([axes, -axes])).clamp(-limits(best), limits(best))


class _Bowl(NamedTuple):
    """depth = unit (gradient.u + u.hessian.u / 2), for u = (z - best) whitening.

    Attributes:
        U: The nodes in those coordinates, in which the trust region has radius 1.
    """

    whitening: Tensor
    U: Tensor
    unit: Tensor
    gradient: Tensor
    hessian: Tensor

    def step(self, radius: float) -> Tensor:
        """The lowest point within ``radius``, along the path of Levenberg and Marquardt."""
        values, vectors = torch.linalg.eigh(self.hessian)
        slope = self.gradient @ vectors
        damping = torch.logspace(-4, 0, 60).to(slope) * (slope.norm() / radius + 1e-12)
        path = -slope / (values + (-values[0]).relu() + damping.unsqueeze(-1))
        return vectors @ path[int((path[:-1].norm(dim=-1) > radius).sum())]


def climb(Z: Tensor, depth: Tensor, noise: Tensor, start: int, count: int, seed: int) -> Tensor:
    """``count`` points that lead up from node ``start``.

    Two are a long and a short step. The others go from the short one in the directions that the
    nodes nearby have least explored, and far enough to feel the peak's width.

    Args:
        Z: ``n x d`` nodes.
        depth: Their depths.
        noise: Their noise variances.
        start: A node that is higher than its neighbours.
        count: The size of the batch.
        seed: Fixes the directions.
    """
    best, d, random = Z[start], Z.shape[-1], np.random.default_rng(seed)
    lower = depth >= depth[start]
    offsets, depth = Z[lower] - best, (depth[lower] - depth[start]).clamp_max(FLOOR)
    bowl = _fit(offsets, depth, noise[lower], torch.eye(d).to(Z))
    for _ in range(_SEARCH.refits):
        values, vectors = torch.linalg.eigh(bowl.hessian)
        sizes = values.abs() + values.abs().max() / _SEARCH.condition + 1e-12
        stretch = vectors * sizes**_SEARCH.stretch @ vectors.mT
        bowl = _fit(offsets, depth, noise[lower], bowl.whitening @ stretch)
    long = bowl.step(_SEARCH.long)
    short = bowl.step(_SEARCH.short * long.norm().item() + 1e-12)

    nearness = 1 / (1 + bowl.U.norm(dim=-1) ** 4)
    unexplored = torch.linalg.eigh(bowl.U.mT * nearness @ bowl.U)[1].mT
    signs = Z.new_tensor(random.choice([-1.0, 1.0], (d, 1)))
    others = torch.nn.functional.normalize(Z.new_tensor(random.standard_normal((count, d))))
    directions = torch.cat([signs * unexplored, others])
    values, vectors = torch.linalg.eigh(bowl.hessian)
    curvature = bowl.unit * (directions @ vectors).square() @ values.abs()
    width = (2 * _SEARCH.probe_depth * d / curvature).sqrt()
    width = width.clamp_max(_SEARCH.longest_probe[bool(noise.any())])
    length = width.clamp_min(_SEARCH.probe * long.norm()).unsqueeze(-1)
    U = torch.cat([long[None], short[None], _SEARCH.probe_center * short + length * directions])
    return (best + U[:count] @ bowl.whitening.inverse()).clamp(-limits(best), limits(best))


def _fit(offsets: Tensor, depth: Tensor, noise: Tensor, whitening: Tensor) -> _Bowl:
    """A ridge regression on cubics, in which far and deep nodes count less."""
    d = len(whitening)
    radii, order = (offsets @ whitening).norm(dim=-1).sort()
    # Repeats of the best node say nothing about the region's size.
    near = order[radii > 0][: int(_SEARCH.neighbours * d + 1.5)]
    whitening = whitening / ((offsets[near[-1]] @ whitening).norm() if len(near) else 1.0)
    unit = depth[near].where(depth[near] < FLOOR, torch.nan).nanmedian().nan_to_num(1.0) + STEP
    rows = order[: (d + 6) ** 2]
    U, values = (
        offsets[rows] @ whitening,
        _SEARCH.knee * (depth[rows] / unit / _SEARCH.knee).log1p(),
    )

    linear, radial, axial, quadratic, cubic = (size**2 for size in _SEARCH.amplitudes)
    inner, squares = U @ U.mT, U.square()
    radius = squares.sum(-1)
    covariance = linear * (1 + inner) + radial * radius.outer(radius) + axial * squares @ squares.mT
    covariance += inner.square() * (quadratic + cubic * inner)
    misfit = _SEARCH.far**2 * radius**3 + _SEARCH.deep**2 * values**3 + noise[rows] / unit**2
    factor = cholesky(covariance, noise=misfit + 1e-8)
    dual = torch.cholesky_solve(values.unsqueeze(-1), factor)[:, 0]
    diagonal = radial * dual @ radius + axial * dual @ squares
    hessian = 2 * (quadratic * U.mT * dual @ U + diagonal.diag())
    return _Bowl(whitening, U, unit, linear * dual @ U, hessian)
