"""Finding a peak, however narrow: a trust-region method that works in batches and has no state.

The nodes nearest to the best one give the region's size. So it grows when a long step succeeds,
and shrinks as failures gather around the best node. Its shape follows the curvature that the
earlier batches saw, so that it can lie along a narrow ridge.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import cho_solve, null_space
from scipy.optimize import nnls
from torch import Tensor

from pn_torch.gp.solvers.cholesky import host_cholesky
from pn_torch.methods.evidence.depth import FLOOR, STEP, Frame, bulk_depth
from pn_torch.methods.evidence.space import limits
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import TINY, Array, on_host

_SEARCH = TUNING.search


def batch_size(dim: int) -> int:
    """The number of points in a step, unless workers want more."""
    return max(4, dim // 2)


def is_reached(depth: Tensor, dim: int) -> bool:
    """Whether enough nodes lie in the bulk of the best peak, and the last few gained little."""
    # The first steps from a start may all lie in the bulk, and say nothing about the way up.
    if len(depth) < 4 * dim + 4 or int((depth < bulk_depth(dim)).sum()) < 2 * dim + 2:
        return False
    return bool(depth[: -max(dim + 2, 3 * dim // 2 + 1)].min() < _SEARCH.settled)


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


def local_maximum(Z: Tensor, depth: Tensor, deepest: float = FLOOR) -> int | None:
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
    hints = (drops > 0).all(-1) & (beside[:, :d].amin(-1) > depth) & steep
    hints &= (depth > 0) & (depth < deepest)
    return int(depth.where(hints, torch.inf).argmin()) if hints.any() else None


def around(best: Tensor) -> Tensor:
    """A step each way along each axis, which gives a first slope and curvature."""
    axes = _SEARCH.first_radius * torch.eye(len(best)).to(best)
    return (best + torch.cat([axes, -axes])).clamp(-limits(best), limits(best))


class _Quadratic(NamedTuple):
    """depth = unit (gradient.u + u.hessian.u / 2), for u = (z - best) whitening.

    Attributes:
        U: The nodes in those coordinates, in which the trust region has radius 1.
    """

    whitening: Array
    U: Array
    unit: float
    gradient: Array
    hessian: Array

    def step(self, radius: float) -> Array:
        """The lowest point within ``radius``, along the path of Levenberg and Marquardt."""
        values, vectors = np.linalg.eigh(self.hessian)
        slope = self.gradient @ vectors
        damping = np.logspace(-4, 0, 60)[:, None] * (np.linalg.norm(slope) / radius + 1e-12)
        path = -slope / (values + max(-values[0], 0) + damping)
        return vectors @ path[(np.linalg.norm(path[:-1], axis=-1) > radius).sum()]

    def step_within(self, radius: float, normal: Array, limit: float) -> Array:
        """The same among the points with ``normal @ u <= limit``."""
        if normal @ (free := self.step(radius)) <= limit:
            return free
        foot, plane = normal * limit / (normal @ normal), null_space(normal[None])
        if not plane.size:
            return foot
        gradient, hessian = (
            (self.gradient + self.hessian @ foot) @ plane,
            plane.T @ self.hessian @ plane,
        )
        along = self._replace(gradient=gradient, hessian=hessian)
        return foot + plane @ along.step(max(radius**2 - foot @ foot, 1e-24) ** 0.5)

    def rounder(self) -> Array:
        """A whitening that goes part of the way to making the model round."""
        values, vectors = np.linalg.eigh(self.hessian)
        sizes = np.abs(values) + np.abs(values).max() / _SEARCH.condition + 1e-12
        return self.whitening @ (vectors * sizes**_SEARCH.stretch @ vectors.T)


def climb(Z: Tensor, depth: Tensor, noise: Tensor, start: int, count: int, seed: int) -> Tensor:
    """``count`` points that lead up from node ``start``.

    Two are a long and a short step. The others go from the short one in the directions that the
    nodes nearby have least explored, and far enough to feel the peak's width. If a plane parts
    the impossible nodes from the others, the long step goes halfway to them at most, which bisects
    the gap, and the rest keep to the known side.

    Args:
        Z: ``n x d`` nodes, in the order in which they were made.
        depth: Their depths.
        noise: Their noise variances.
        start: A node that is higher than its neighbours.
        count: The size of the batch.
        seed: Fixes the directions.
    """
    best, d, random = Z[start], Z.shape[-1], np.random.default_rng(seed)
    lower = depth >= depth[start]
    below = (depth - depth[start]).clamp_max(FLOOR)
    nodes = on_host((Z - best)[lower]), on_host(below[lower]), on_host(noise[lower])
    wall = _separating_plane(on_host(Z - best), on_host(depth) < FLOOR)
    if wall is not None and (possible := nodes[1] < FLOOR).sum() > d:
        # The wall explains the impossible nodes, so they do not shrink the region.
        nodes = nodes[0][possible], nodes[1][possible], nodes[2][possible]
    model = _fit(*nodes, _whitening(*nodes))
    back = np.linalg.inv(model.whitening)
    normal, near, far = (back @ wall[0], *wall[1:]) if wall else (0 * back[0], 1.0, 1.0)
    long = model.step_within(_SEARCH.long, normal, (near + far) / 2)
    short = model.step_within(_SEARCH.short * float(np.linalg.norm(long)) + 1e-12, normal, near)

    nearness = 1 / (1 + np.square(model.U).sum(-1) ** 2)
    unexplored = np.linalg.eigh(model.U.T * nearness @ model.U)[1].T
    # The sign of an eigenvector differs between machines.
    unexplored *= np.where(unexplored @ random.standard_normal(d) < 0, -1, 1)[:, None]
    others = random.standard_normal((count, d))
    directions = np.vstack([unexplored, others / np.linalg.norm(others, axis=-1, keepdims=True)])
    values, vectors = np.linalg.eigh(model.hessian)
    curvature = model.unit * np.square(directions @ vectors) @ np.abs(values) + TINY**0.5
    width = np.sqrt(2 * _SEARCH.probe_depth * d / curvature)
    width = np.minimum(width, _SEARCH.longest_probe[bool(noise.any())])
    length = np.maximum(width, _SEARCH.probe * np.linalg.norm(long))[:, None]
    U = np.vstack([long, short, _SEARCH.probe_center * short + length * directions])
    # A probe that would cross the wall is reflected in it.
    U[2:] -= np.outer(2 * (U[2:] @ normal - near).clip(0), normal) / (normal @ normal + TINY)
    return (best + best.new_tensor(U[:count] @ back)).clamp(-limits(best), limits(best))


def _separating_plane(Z: Array, possible: Array) -> tuple[Array, float, float] | None:
    """n, a and b > a, with n.z <= a at the possible nodes and n.z >= b at the others, if any do.

    n is an axis, as for a bound on one parameter, if that parts them and d impossible nodes show
    it. Otherwise it has the widest margin: it joins the nearest points of the two convex hulls.
    """
    if possible.all():
        return None
    d, signed = Z.shape[-1], Z.T * np.where(possible, -1, 1) / np.abs(Z).max()
    # The heavy rows make each hull's shares sum to 1.
    system = np.vstack([signed, 1e3 * np.stack([possible, ~possible])])
    shares = nnls(system, np.r_[np.zeros(d), 1e3, 1e3], maxiter=100 * len(Z))[0]
    axes = np.vstack([np.eye(d), -np.eye(d)]) * ((~possible).sum() >= d)
    for normals in (axes, (signed @ shares)[None]):
        near, far = (Z[possible] @ normals.T).max(0), (Z[~possible] @ normals.T).min(0)
        if far[i := (far - near).argmax()] > near[i]:
            return normals[i], near[i], far[i]
    return None


def _whitening(Z: Array, depth: Array, noise: Array) -> Array:
    """The region's shape, as the batches so far have stretched it one after another."""
    (n, d), whitening = Z.shape, None
    ends = range(n, min(n, 2 * d + 1) - 1, -batch_size(d))[: _SEARCH.memory]
    for end in reversed(ends):
        best = depth[:end].argmin()
        own = Z[:end] - Z[best], depth[:end] - depth[best], noise[:end]
        if whitening is None:
            sizes = np.abs(_fit(*own, np.eye(d)).hessian.diagonal())
            whitening = np.diag((sizes + 1e-4 * sizes.max() + 1e-12) ** _SEARCH.first_stretch)
        # The floor keeps a region that is stretched again and again from going flat.
        vectors, sizes, _ = np.linalg.svd(_fit(*own, whitening).rounder())
        whitening = vectors * np.maximum(sizes / sizes[0], _SEARCH.flattest) @ vectors.T
    assert whitening is not None
    return whitening


def _fit(offsets: Array, depth: Array, noise: Array, whitening: Array) -> _Quadratic:
    """A ridge regression on cubics, in which far and deep nodes count less."""
    d, U = len(whitening), offsets @ whitening
    radii = np.linalg.norm(U, axis=-1)
    order = radii.argsort(kind="stable")
    # Repeats of the best node say nothing about the region's size.
    near = order[radii[order] > 1e-12 * radii.max()][: int(_SEARCH.neighbours * d + 1.5)]
    size, edge = radii[near[-1]] if len(near) else 1.0, np.sort(depth[near][depth[near] < FLOOR])
    unit = (edge[(len(edge) - 1) // 2] if len(edge) else 1.0) + STEP
    rows = order[: (d + 6) ** 2]
    U, values = U[rows] / size, _SEARCH.knee * np.log1p(depth[rows] / unit / _SEARCH.knee)

    linear, radial, axial, quadratic, cubic = np.square(_SEARCH.amplitudes)
    inner, squares = U @ U.T, np.square(U)
    radius = squares.sum(-1)
    covariance = linear * (1 + inner) + radial * np.outer(radius, radius)
    covariance += axial * squares @ squares.T + np.square(inner) * (quadratic + cubic * inner)
    misfit = _SEARCH.far**2 * radius**3 + _SEARCH.deep**2 * values**3 + noise[rows] / unit**2
    factor = host_cholesky(covariance + np.diag(misfit + 1e-8))
    dual = cho_solve((factor, True), values, check_finite=False)
    diagonal = radial * dual @ radius + axial * dual @ squares
    hessian = 2 * (quadratic * U.T * dual @ U + np.diag(diagonal))
    return _Quadratic(whitening / size, U, unit, linear * dual @ U, hessian)
