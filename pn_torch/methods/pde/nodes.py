"""Where to collocate in a box."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.design.acquisition import optimal_design, qBayesRisk
from pn_torch.design.acquisition.space import as_space
from pn_torch.functionals import Evaluation, Functional
from pn_torch.measures import Measure, MeasureLike, Mixture, Uniform
from pn_torch.methods.pde.conditions import Dirichlet, Region, Side, sides_of
from pn_torch.methods.pde.problem import on_side
from pn_torch.models import FunctionalGP
from pn_torch.models.hyperparameters import stationary_kernel
from pn_torch.tensors import ArrayLike

METHODS = ("optimal", "grid", "sobol")

# Steps that move all nodes together. Then the most nodes for which that is worth its time, and
# the most for which choosing them one by one is.
_STEPS, _MOVED, _CHOSEN = 30, 256, 1000


def as_box(box: MeasureLike | ArrayLike) -> Uniform:
    """A box, from ``pn.Uniform``, ``pn.Lebesgue`` or ``2 x d`` bounds."""
    space = as_space(box)
    if not isinstance(space, Uniform):
        raise ValueError(
            f"Expected a box with lower < upper, such as pn.Uniform([0, 0], [1, 1]), but got "
            f"{space!r}. For another shape, give points."
        )
    return Uniform(*space.bounds.detach())


def boundary_of(box: MeasureLike | ArrayLike, on: Region = None) -> Measure:
    """The uniform probability measure on a box's sides, as a space for designs or a target.

    Args:
        box: ``pn.Uniform``, ``pn.Lebesgue`` or ``2 x d`` bounds.
        on: A side such as ``(0, "lower")``, or a list of sides; by default all.

    Example:
        >>> pn.boundary_of(pn.Uniform([0, 0], [2, 1]), on=(0, "upper")).sample(3, seed=0)[:, 0]
        tensor([2., 2., 2.], dtype=torch.float64)
    """
    bounds = as_box(box).bounds
    (sides,) = sides_of([Dirichlet(0, on)], bounds.shape[-1])
    faces = [bounds.clone() for _ in sides]
    for face, side in zip(faces, sides):
        face[:, side.input] = bounds[side.end, side.input]
    areas = [1 / bounds[:, side.input].diff().item() for side in sides]
    return Mixture(areas, list(map(as_space, faces)))


def spacing(n: int, dim: int) -> float:
    """The distance between ``n`` even nodes in the unit cube."""
    return max(n, 1) ** (-1 / dim)


def design_kernel(order: int, box: Uniform, n: int) -> Kernel:
    """The prior under which ``n`` nodes are placed, before any value is seen.

    It is smooth enough to draw nodes towards the boundary, as spectral accuracy needs, and rough
    enough to leave no holes. Its lengthscale follows the spacing, so rounding never decides.
    """
    lengthscale = spacing(n, box.dim) * (box.upper - box.lower)
    if order > 6:
        return stationary_kernel(math.inf, 3 * lengthscale)
    return stationary_kernel(6.5, 5 * lengthscale)


def place(
    method: str,
    box: Uniform,
    n: int,
    seed: int,
    kernel: Kernel,
    observe: Callable[[Tensor], Functional] = Evaluation,
    known: Functional | None = None,
) -> Tensor:
    """``n x d`` nodes strictly inside ``box``, where the equation need not agree with its sides.

    Optimal nodes minimise the mean squared error under ``kernel``, once ``known`` is observed
    too. A grid is the largest nearly square one with at most ``n`` nodes.
    """
    if method == "sobol" or (method == "optimal" and n > _CHOSEN):
        return box.sample(n, seed, "sobol")
    if method == "grid":
        k = math.floor(n ** (1 / box.dim) + 1e-9)
        shapes = [[k + 1] * i + [k] * (box.dim - i) for i in range(box.dim)]
        shape = max((shape for shape in shapes if math.prod(shape) <= n), key=math.prod)
        cells = product(*((np.arange(size) + 0.5) / size for size in shape))
        return box.unstandardize(box.lower.new_tensor(list(cells)))
    model = FunctionalGP(box.bounds[:0], [], covar_module=kernel)
    gap, corners = spacing(n, box.dim), box.bounds[:0]
    if known is not None:
        model = model.condition(known, 0.0)  # the values do not change the variance
        # Solutions are often singular in the corners, which a stationary prior cannot foresee.
        if box.dim > 1 and n >= 8 * 2**box.dim:
            near = list(product([gap / 4, 1 - gap / 4], repeat=box.dim))
            corners = box.unstandardize(box.lower.new_tensor(near))
    target = Evaluation(box.sample(max(256, min(2 * n, 512), n), seed, "sobol"))
    margin = 0.05 * gap * (box.upper - box.lower)
    inside = Uniform(box.lower + margin, box.upper - margin)
    steps = _STEPS if n <= _MOVED and _has_gradient(observe, box) else 0
    acqf = qBayesRisk(model, target, observe=observe, X_pending=corners)
    others = optimal_design(acqf, inside, n - len(corners), seed=seed, maxiter=steps)
    return torch.cat([corners, others])


def _has_gradient(observe: Callable[[Tensor], Functional], box: Uniform) -> bool:
    try:
        observe(box.sample(2, seed=0).requires_grad_())
    except RuntimeError:  # a coefficient that is written in NumPy
        return False
    return True


def on_sides(method: str, box: Uniform, sides: list[Side], n: int, seed: int) -> dict[Side, Tensor]:
    """``n`` nodes in all, shared evenly. In 1-D a side is one node.

    No node lies on an edge, where the data of two sides may disagree.
    """
    if box.dim > 1 and n < len(sides):
        raise ValueError(f"n_boundary is {n}, but {len(sides)} sides have a condition.")
    counts = [len(share) for share in np.array_split(range(n), len(sides) or 1)][: len(sides)]
    faces = {count: _on_face(method, box, count, seed) for count in set(counts)}
    return {side: on_side(box, side, faces[count]) for side, count in zip(sides, counts)}


def _on_face(method: str, box: Uniform, n: int, seed: int) -> Tensor:
    """Nodes in the unit cube that has one input less than ``box``."""
    if box.dim == 1:
        return box.lower.new_zeros(1, 0)
    face = Uniform(torch.zeros_like(box.lower[1:]), 1.0)
    if method == "optimal" and face.dim == 1:
        # Gauss nodes suit smooth data, and even ones a jump at a corner. Halfway serves both.
        gauss = face.lower.new_tensor(np.polynomial.legendre.leggauss(n)[0][:, None] + 1) / 2
        return (gauss + _on_face("grid", box, n, seed)) / 2
    return place(method, face, n, seed, design_kernel(0, face, n))
