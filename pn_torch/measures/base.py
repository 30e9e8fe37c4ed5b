"""The interface of a measure."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache, singledispatch
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from pn_torch.measures.labels import Categories, Names, with_categories
from pn_torch.measures.lattice import lattice_points
from pn_torch.measures.reading import read_table
from pn_torch.tensors import EPS, ArrayLike, TensorTree, as_count, as_points, join, tensors_in

#: A :class:`Measure`, a torch or SciPy distribution, or a dict of them that names the inputs.
MeasureLike: TypeAlias = Any

#: Draws that stand for a distribution are cut into this many batches to estimate their error.
BATCHES = 8

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)


class NoExactRule(ValueError):
    """No exact rule covers this case. Callers fall back on :func:`discretize`."""


class Measure(TensorTree, ABC):
    """A finite measure on a subset of R^d.

    A subclass sets ``dim`` and gives :attr:`bounds` and :meth:`from_unit`. That is enough for
    every feature, through discretisation; the other methods open the exact paths.

    Attributes:
        dim: The number of inputs.
        names: Their names, or ``None``. Tables are matched to them by label.
    """

    dim: int
    names: tuple[str, ...] | None = None

    @property
    @abstractmethod
    def bounds(self) -> Tensor:
        """The box in which to search for nodes, ``2 x d``."""

    @abstractmethod
    def from_unit(self, U: Tensor) -> Tensor:
        """Map uniform points ``... x unit_dim`` in the open unit cube to draws ``... x d``."""

    @property
    def unit_dim(self) -> int:
        """The number of uniform variables that one draw takes."""
        return self.dim

    @property
    def device(self) -> torch.device:
        """The device of the measure's parameters."""
        return self.bounds.device

    @property
    def mass(self) -> Tensor | float:
        """The integral of 1."""
        return 1.0

    @property
    def categories(self) -> Categories:
        """For each :class:`Categorical` input by its column, the label of each number there."""
        return {}

    @property
    def columns(self) -> Names:
        """:attr:`names`, as the reader of tables needs them to know labels."""
        return with_categories(self.names, self.categories)

    def named(self, names: Sequence[str] | None) -> Self:
        """The same measure with these names for its inputs, or with none."""
        if names is None and self.names is None:
            return self
        if names is not None and len(names) != self.dim:
            raise ValueError(f"{self.dim} inputs cannot have the {len(names)} names {names}.")
        new = copy.copy(self)
        new.names = None if names is None else tuple(names)
        return new

    def names_of(self, dims: Sequence[int]) -> list[str] | None:
        """The names of the inputs ``dims``, if they have any."""
        return None if self.names is None else [self.names[i] for i in dims]

    def label(self, i: int) -> str:
        """What to call an input in a message: its name, or "input i"."""
        return f"input {i}" if self.names is None else self.names[i]

    def by_name(self, point: Sequence[float]) -> Any:
        """A point as a dict of the inputs' names, or as a list, with labels for their numbers."""
        categories = self.categories
        point = [categories[i].get(x, x) if i in categories else x for i, x in enumerate(point)]
        return point if self.names is None else dict(zip(self.names, point))

    def normalized(self) -> Measure:
        """The probability measure that is proportional to this one."""
        return self

    def sample(self, n: int, seed: int | None = None, method: str = "random") -> Tensor:
        """``n x d`` points from the normalised measure.

        Args:
            n: The number of points.
            seed: Makes the points reproducible. Without it, torch's generator supplies one.
            method: ``"random"``, ``"sobol"`` (scrambled), ``"lhs"`` (Latin hypercube) or
                ``"lattice"`` (shifted; whole if n is 2^k). The sphere also has ``"fibonacci"``.
        """
        return self.from_unit(unit_points(n, self.unit_dim, seed, method).to(self.device))

    def check_points(self, X: ArrayLike, name: str = "X") -> Tensor:
        """``X`` as ``n x d`` finite points of the space on which the measure lives.

        A table with labelled columns is matched to :attr:`names`. Without names, and for an
        array, the columns are the inputs in order.
        """
        return as_points(read_table(X, name, self.columns), name, self.dim)

    def matches(self, other: Measure) -> bool:
        """Whether ``other`` has the same class and the same parameters."""
        if other is self or type(other) is not type(self):
            return other is self
        own, others = tensors_in(self), tensors_in(other)
        return [t.shape for t in own] == [t.shape for t in others] and all(
            a.allclose(b, rtol=1e-13, atol=0) for a, b in zip(own, others)
        )

    def standard(self) -> Measure:
        """The law of :meth:`standardize` of a draw: a probability measure free of units."""
        lower, width = self._frame()
        return self.normalized().affine(-lower / width, 1 / width).named(self.names)

    def standardize(self, X: Tensor) -> Tensor:
        """Map points ``... x d`` to the coordinates of :meth:`standard`."""
        lower, width = self._frame()
        return (X - lower) / width

    def unstandardize(self, Z: Tensor) -> Tensor:
        """The inverse of :meth:`standardize`."""
        lower, width = self._frame()
        return lower + width * Z

    def _frame(self) -> tuple[Tensor, Tensor]:
        lower, upper = self.bounds
        return lower, torch.where(upper > lower, upper - lower, 1.0)

    # The methods below describe the normalised measure to the embeddings.

    def blocks(self) -> list[list[int]]:
        """The coordinates, in groups that are independent of each other."""
        return [list(range(self.dim))]

    def marginal(self, dims: Sequence[int]) -> Measure:
        """The law of the coordinates ``dims``, in that order."""
        if list(dims) != list(range(self.dim)):
            raise NoExactRule(f"{type(self).__name__} has no marginals.")
        return self

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        """The law of ``shift + scale * x``, for ``d`` shifts and ``d`` positive scales."""
        return _Affine(self, shift, scale)

    def moments(self, powers: Tensor) -> Tensor:
        """E[prod_i x_i^p_i] for each row p of the ``F x d`` integers ``powers``."""
        if powers.any():
            raise NoExactRule(f"{type(self).__name__} has no moments.")
        return torch.ones(len(powers), dtype=torch.float64, device=powers.device)

    def knots(self) -> Tensor:
        """In 1-D, sorted points that enclose the mass and between which the density is smooth."""
        raise NoExactRule(f"{type(self).__name__} has no 1-D rule.")

    def rule(self, cuts: Tensor) -> tuple[Tensor, Tensor]:
        """In 1-D, nodes and weights ``... x M`` of a rule that is split at ``... x c`` cuts."""
        raise NoExactRule(f"{type(self).__name__} has no 1-D rule.")

    def batch(self, index: int) -> Measure:
        """This measure with the draws that stand for a distribution cut to one of ``BATCHES``."""
        return self

    @property
    def has_draws(self) -> bool:
        """Whether any part is draws that stand for a distribution, and so brings an error."""
        return self.batch(0) is not self


def batch_error(means: Tensor, dim: int) -> Tensor:
    """A root of the error covariance of an average over draws, from its ``BATCHES`` batch means.

    The squares along ``dim`` sum to the variance of Student's t, because the batches are few.
    """
    return (means - means.mean(dim, keepdim=True)) / (BATCHES * (BATCHES - 3)) ** 0.5


class _Affine(Measure):
    """A shifted and scaled measure whose class does not say what that is."""

    def __init__(self, base: Measure, shift: Tensor, scale: Tensor) -> None:
        self.base, self.shift, self.scale, self.dim = base, shift, scale, base.dim
        self.names = base.names

    @property
    def bounds(self) -> Tensor:
        return self.shift + self.scale * self.base.bounds

    @property
    def unit_dim(self) -> int:
        return self.base.unit_dim

    def from_unit(self, U: Tensor) -> Tensor:
        return self.shift + self.scale * self.base.from_unit(U)


@singledispatch
def as_measure(measure: MeasureLike) -> Measure:
    """``measure`` as a :class:`Measure`; torch and SciPy distributions are converted.

    A dict of them is their product, with its keys as the inputs' names. Each conversion is checked
    against the distribution's own CDF or draws, and refused if it differs.
    """
    if not isinstance(measure, Measure):
        raise TypeError(
            "Expected a measure such as pn.Uniform(0, 1), a torch distribution or a frozen "
            f"scipy.stats distribution, but got {type(measure).__name__}. For several "
            "independent inputs, write pn.Product(a, b) or a dict of them. For an integral from a "
            "to b, write pn.Lebesgue(a, b)."
        )
    # Our own classes check their parameters, and on a GPU this would wait for the host.
    if not type(measure).__module__.startswith("pn_torch."):
        bounds = measure.bounds
        if bounds.shape != (2, measure.dim) or not bounds.isfinite().all():
            raise ValueError(
                f"The bounds of {type(measure).__name__} are {bounds.tolist()}, but must be a "
                f"finite 2 x {measure.dim} box in which to search for nodes. For an unbounded "
                "measure, give one that holds nearly all the mass, such as [[-5.0], [5.0]] for a "
                "standard normal."
            )
    return measure


@lru_cache(maxsize=64)
def _sobol(dim: int, seed: int) -> qmc.Sobol:
    """A scrambled engine, to be copied. Scrambling costs more than thousands of points."""
    return qmc.Sobol(dim, bits=52, seed=seed)


def unit_points(n: int, dim: int, seed: int | None, method: str) -> Tensor:
    """``n x dim`` points in the open unit cube, on the CPU."""
    n = as_count(n, "n")
    seed = int(torch.randint(2**62, ())) if seed is None else as_count(seed, "seed")
    if method == "random":
        U = np.random.default_rng(seed).random((n, dim))
    elif method == "lhs":
        U = qmc.LatinHypercube(dim, seed=seed).random(n)
    elif method == "sobol":
        U = copy.deepcopy(_sobol(dim, seed)).random_base2(max(n - 1, 0).bit_length())[:n]
    elif method == "lattice":
        U = lattice_points(n, torch.from_numpy(np.random.default_rng(seed).random(dim))).numpy()
    else:
        raise ValueError(
            "method must be 'random', 'sobol', 'lhs', 'lattice' or, on the sphere, 'fibonacci', "
            f"but is {method!r}."
        )
    return torch.from_numpy(U).clamp_(EPS, 1 - EPS)


def panel_rule(knots: Tensor, cuts: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """16-point Gauss-Legendre nodes and weights on each panel between ``knots`` and ``cuts``."""
    edges = knots.detach()
    if cuts is not None:
        inside = cuts.detach().clamp(edges[0], edges[-1])
        edges = join([edges, inside], dim=-1, event_dims=1).sort().values
    half = edges.diff().unsqueeze(-1) / 2
    nodes = edges[..., :-1, None] + half * (1 + edges.new_tensor(_NODES))
    return nodes.flatten(-2), (half * edges.new_tensor(_WEIGHTS)).flatten(-2)
