"""Turn what users pass into checked float64 tensors."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.transforms import _InverseTransform

#: A tensor, a NumPy array, a number or a nested list of them.
ArrayLike: TypeAlias = Any

#: A NumPy array. On a few thousand numbers its calls cost a third of what torch's do.
Array: TypeAlias = np.ndarray

EPS = torch.finfo(torch.float64).eps
TINY = torch.finfo(torch.float64).tiny
T = TypeVar("T")


def as_tensor(value: ArrayLike, name: str, dtype: torch.dtype | None = torch.float64) -> Tensor:
    """``value`` as a real tensor, with its device and graph. ``dtype=None`` keeps its precision."""
    if isinstance(value, list | tuple) and value and all(isinstance(v, Tensor) for v in value):
        value = torch.stack(list(value))
    if not isinstance(value, Tensor):
        if np.ma.is_masked(value):  # what lies under a mask is no value
            value = np.where(value.mask, np.nan, value.data)
        try:
            value = torch.as_tensor(_native(np.array(value)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of real numbers.") from error
    if value.is_complex():
        raise ValueError(f"{name} is complex; give its real and imaginary parts as two columns.")
    return value if dtype is None else value.to(dtype)


def _native(array: np.ndarray) -> np.ndarray:
    """The same numbers in a type that torch has, and in this machine's byte order."""
    boxed = array.dtype == object and all(isinstance(item, Number) for item in array.flat)
    if boxed or array.dtype.type is np.longdouble:
        return array.astype(np.float64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def check_finite(value: Tensor, name: str) -> Tensor:
    """``value``, or a ``ValueError`` that names its first row with NaN or infinity."""
    if value.detach().sum().isfinite():  # settles the usual case without a copy
        return value
    bad = ~value.isfinite()
    if bad.any():
        index = bad.nonzero()[0].tolist()
        where = f" in row {index[max(value.ndim - 2, 0)]}" if index else ""
        raise ValueError(f"{name} must be finite, but has {value[tuple(index)].item()}{where}.")
    return value


def as_points(X: ArrayLike, name: str = "X", dim: int | None = None) -> Tensor:
    """Finite points as ``[batch] x n x d``. A vector is ``n`` points in one dimension."""
    return check_finite(as_rows(X, name, dim), name)


def as_rows(X: ArrayLike, name: str = "X", dim: int | None = None) -> Tensor:
    """As :func:`as_points`, without the look at the numbers, which on a GPU is a wait."""
    points = as_tensor(X, name)
    if points.ndim < 2:
        points = points.reshape(-1, 1) if points.numel() else points.reshape(0, dim or 1)
    if dim is not None and points.shape[-1] != dim:
        raise ValueError(
            f"{name} must be n x {dim}, one row per point, but has shape {tuple(points.shape)}: "
            "the dimensions differ."
        )
    return points


def as_values(Y: ArrayLike, n: int, name: str = "Y", finite: bool = True) -> Tensor:
    """Values at ``n`` points as ``[batch] x n x m``. A vector is one output."""
    values = as_tensor(Y, name)
    if values.ndim < 2:
        values = values.reshape(-1, 1)
    if values.shape[-2] != n:
        raise ValueError(
            f"{name} has {values.shape[-2]} rows, but there are {n} points: the lengths differ."
        )
    return check_finite(values, name) if finite else values


def as_variances(Yvar: ArrayLike, Y: Tensor, name: str = "Yvar") -> Tensor:
    """Noise variances for ``[batch] x n x m`` values: one in all, one per row or one per value."""
    noise = check_finite(as_tensor(Yvar, name), name).to(Y.device)
    if noise.ndim == 1 and len(noise) == Y.shape[-2]:
        noise = noise.unsqueeze(-1)
    if any(size not in (1, full) for size, full in zip(noise.shape[::-1], Y.shape[::-1])):
        raise ValueError(
            f"{name} has shape {tuple(noise.shape)}, but the values have shape {tuple(Y.shape)}."
        )
    if (noise < 0).any():
        raise ValueError(f"{name} holds variances, which cannot be negative.")
    return noise.expand(*noise.shape[:-2], *Y.shape[-2:])


def as_covariance(matrix: ArrayLike, name: str) -> Tensor:
    """A symmetric matrix that is positive semi-definite, up to the rounding of its entries."""
    tolerance = 64 * precision_of(matrix) + 1e-10
    matrix = check_finite(as_tensor(matrix, name), name)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be a square matrix, but has shape {tuple(matrix.shape)}.")
    variances = matrix.detach().diagonal().abs().clamp_min(TINY)
    # One matrix serves both checks and the result, since a fresh one costs half a factorisation.
    plain = matrix.detach()
    work = torch.sub(plain, plain.mT, out=plain.new_empty(plain.shape)).div_(variances.sqrt())
    # Loose enough for a finite-difference step in one entry. Each gap is positive on one side.
    if (work.amax(-1) > 1e-3 * variances.sqrt()).any():
        raise ValueError(f"{name} must be symmetric.")
    torch.add(plain, plain.mT, out=work).diagonal().add_(2 * tolerance * len(work) * variances)
    if torch.linalg.cholesky_ex(work.mT, out=(work.mT, work.new_empty((), dtype=torch.int32)))[1]:
        smallest = torch.linalg.eigvalsh(plain)[0].item()
        raise ValueError(f"{name} is not positive semi-definite: an eigenvalue is {smallest:.3g}.")
    return work.copy_(matrix).add_(matrix.mT).div_(2)


def as_count(value: Any, name: str, least: int = 0) -> int:
    """A whole number that is ``least`` or more."""
    if isinstance(value, bool | str) or value is None or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def as_number(value: float, name: str) -> float:
    """One finite number."""
    number = as_tensor(value, name)
    if number.numel() != 1 or not number.isfinite().all():
        raise ValueError(f"{name} must be one finite number, but is {value!r}.")
    return number.item()


def precision_of(value: ArrayLike) -> float:
    """The relative spacing of the floating-point type in which ``value`` arrived."""
    dtype = as_tensor(value, "The array", dtype=None).dtype
    return torch.finfo(dtype).eps if dtype.is_floating_point else EPS


def rounding_variance(values: Tensor, precision: float) -> Tensor:
    """The variance of the rounding of ``[batch] x n x m`` values, as ``n x m``.

    It is the largest in the batch, so that fantasies share one factor.
    """
    squares = (precision * values.detach()).square_().div_(3)
    return squares.flatten(end_dim=-3).amax(0) if values.ndim > 2 else squares


def join(tensors: list[Tensor], dim: int, event_dims: int = 2) -> Tensor:
    """``torch.cat`` along the negative ``dim``, broadcasting all but the last ``event_dims``."""
    if len(tensors) == 1:
        return tensors[0]
    batch = np.broadcast_shapes(*(t.shape[:-event_dims] for t in tensors))
    return torch.cat([t.expand(*batch, *t.shape[-event_dims:]) for t in tensors], dim=dim)


def root_sum_of_squares(values: Tensor, dim: int) -> Tensor:
    """The Euclidean norm along ``dim``, also of numbers whose squares overflow or underflow."""
    largest = values.detach().abs().amax(dim, keepdim=True).clamp(TINY, 1 / TINY)
    return torch.linalg.vector_norm(values / largest, dim=dim) * largest.squeeze(dim)


def smooth_step(x: Tensor) -> Tensor:
    """0 below 0, 1 above 1, and 3 x^2 - 2 x^3 between them, so that it has no kink."""
    x = x.clamp(0, 1)
    return x.square() * (3 - 2 * x)


def on_host(tensor: Tensor) -> Array:
    """The numbers of ``tensor``, from any device and without its graph. They may be shared."""
    return tensor.detach().cpu().numpy()


def sum_of(terms: Iterable[Tensor]) -> Tensor:
    """``sum``, whose own type allows for the 0 of an empty sum."""
    return cast(Tensor, sum(terms))


def product_of(factors: Iterable[Tensor]) -> Tensor:
    """``math.prod``, likewise."""
    return cast(Tensor, math.prod(factors))


class TensorTree:
    """An object that holds tensors, which can move between devices."""

    def to(self: T, device: torch.device | str) -> T:
        """A copy with every tensor on ``device``."""
        return map_tensors(self, lambda tensor: tensor.to(device))


def map_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of ``tree`` with ``function`` applied to each tensor in it."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(item, function) for item in tree)
    if isinstance(tree, _InverseTransform):  # a copy would forget what it inverts
        return map_tensors(tree.inv, function).inv
    if isinstance(tree, TensorTree | Distribution | Transform):
        tree = copy.copy(tree)
        vars(tree).update({key: map_tensors(item, function) for key, item in vars(tree).items()})
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    """Every tensor that :func:`map_tensors` would reach."""
    tree = tree.inv if isinstance(tree, _InverseTransform) else tree
    if isinstance(tree, TensorTree | Distribution | Transform):
        # A transform caches its inverse, which points back at it.
        tree = [item for key, item in vars(tree).items() if key != "_inv"]
    if type(tree) in (list, tuple):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return [tree] if isinstance(tree, Tensor) else []


def distances(A: Tensor, B: Tensor) -> Tensor:
    """Those between the rows of two matrices, from differences: equal rows have exactly 0."""
    return torch.cdist(A, B, compute_mode="donot_use_mm_for_euclid_dist")


def farthest_first(X: Tensor, taken: Tensor, count: int) -> list[int]:
    """Up to ``count`` rows of ``X``, each the farthest from ``taken`` and from those before it."""
    gaps, rows = distances(X, taken).amin(-1), list[int]()
    while len(rows) < count and gaps.any():
        rows.append(int(gaps.argmax()))
        gaps = gaps.minimum((X - X[rows[-1]]).norm(dim=-1))
    return rows
