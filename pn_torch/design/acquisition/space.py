"""Where nodes may lie: the support of a measure."""

from __future__ import annotations

from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.gp.process import Process
from pn_torch.measures import (
    Empirical,
    Gaussian,
    Measure,
    MeasureLike,
    Mixture,
    NoExactRule,
    Product,
    Uniform,
    UniformSphere,
    as_measure,
)
from pn_torch.measures.labels import input_names, permutation
from pn_torch.measures.tables import Labels
from pn_torch.tensors import ArrayLike, as_tensor, check_finite, distances

# A finite set with more points than this is searched through draws from it.
_MAX_POINTS = 2**16
# The nearest and the farthest of the points around another, in standard coordinates.
_RADII = 3e-3, 0.3


def as_space(space: MeasureLike | ArrayLike) -> Measure:
    """A measure as it is, and ``2 x d`` bounds as a box. Equal bounds hold an input fixed."""
    if not (isinstance(space, list | tuple) or hasattr(space, "shape")):
        return as_measure(space)
    bounds = check_finite(as_tensor(space, "The bounds"), "The bounds").detach()
    if bounds.ndim not in (1, 2) or len(bounds) != 2:
        raise ValueError(
            f"space must be a measure or 2 x d bounds, but has shape {tuple(bounds.shape)}. "
            "For a finite set of candidates, pass pn.Empirical(points)."
        )
    lower, upper = bounds.reshape(2, -1)
    if (lower != upper).all() or (lower > upper).any():
        return Uniform(lower, upper).named(input_names(space))
    factors = (Uniform(a, b) if a < b else Empirical(a) for a, b in zip(lower, upper))
    return Product(*factors).named(input_names(space))


def in_order(space: Measure, names: Labels) -> Measure:
    """``space`` with its inputs in the order of ``names``, if it has as many of its own."""
    if not names or len(names) != space.dim or space.names in (None, tuple(names)):
        return space
    order = permutation(space.names or (), names, "The space", "input")
    try:
        return space.normalized().marginal(order)
    except NoExactRule:
        raise ValueError(
            f"The space has the inputs {space.names}, which depend on each other in a way that "
            f"cannot be put in the model's order, {tuple(names)}."
        ) from None


def with_outputs(space: Measure, model: Any, process: Process) -> Measure:
    """``space`` with the outputs' labels in the task column, if the model has one."""
    column = getattr(model, "task_feature", getattr(model, "_task_feature", None))
    if column is None:
        return space
    labels = getattr(model, "_output_tasks", range(process.num_outputs))
    labels, dim = process.noise.new_tensor(list(labels)), process.dim
    column %= dim + 1
    if space.dim == dim + 1 and isinstance(space, Uniform):  # bounds that span the task column
        labels = labels[(space.lower[column] <= labels) & (labels <= space.upper[column])]
        space = space.marginal([i for i in range(dim + 1) if i != column])
    if space.dim != dim:
        return space
    order = [*range(column), dim, *range(column, dim)]
    if isinstance(space, Empirical):
        points = space.points[space.weights > 0]
        pairs = [points.repeat(len(labels), 1), labels.repeat_interleave(len(points))[:, None]]
        return Empirical(torch.cat(pairs, dim=-1)[:, order])
    return Product(space, Empirical(labels)).marginal(order)


def candidates(space: Measure, count: int, seed: int) -> Tensor:
    """Points that cover the support evenly: ``count`` of them, or all of a finite set."""
    if isinstance(space, Empirical) and len(space.points) <= _MAX_POINTS:
        return space.points[space.weights > 0].detach()
    return space.sample(count, seed, "sobol").detach()


def around(space: Measure, x: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """``count`` points at every distance from the point ``x``, perhaps off the support."""
    steps = np.geomspace(*_RADII, count)[:, None] * random.standard_normal((count, space.dim))
    return space.unstandardize(space.standardize(x) + x.new_tensor(steps))


@singledispatch
def nearest(space: Measure, X: Tensor) -> Tensor:
    """The closest points of the support to ``n x d`` points, with the gradient along it."""
    return X.clamp(*space.bounds)


@nearest.register
def _gaussian(space: Gaussian, X: Tensor) -> Tensor:
    return space.unstandardize(space.standardize(X))  # the covariance may be singular


@nearest.register
def _sphere(space: UniformSphere, X: Tensor) -> Tensor:
    return torch.nn.functional.normalize(X, dim=-1)


@nearest.register
def _finite(space: Empirical, X: Tensor) -> Tensor:
    points = space.points[space.weights > 0]
    return points[distances(space.standardize(X.detach()), space.standardize(points)).argmin(-1)]


@nearest.register
def _product(space: Product, X: Tensor) -> Tensor:
    return torch.cat([nearest(factor, x) for factor, x in space.split(X)], dim=-1)


@nearest.register
def _mixture(space: Mixture, X: Tensor) -> Tensor:
    parts = [part for weight, part in zip(space.weights, space.components) if weight > 0]
    options = torch.stack([nearest(part, X) for part in parts])
    gaps = (space.standardize(options) - space.standardize(X)).detach().square().sum(-1)
    return options.take_along_dim(gaps.argmin(0)[None, :, None], dim=0)[0]
