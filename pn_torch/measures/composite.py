"""Products and mixtures of measures."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.base import Measure, MeasureLike, NoExactRule, as_measure
from pn_torch.measures.box import Lebesgue, Uniform
from pn_torch.measures.empirical import Empirical, as_weights, choose
from pn_torch.measures.labels import Categories, positions
from pn_torch.tensors import EPS, ArrayLike, as_tensor, check_finite


def as_input(part: MeasureLike) -> Measure:
    """One of several inputs: a measure, or a number at which it is held fixed.

    A number alone is no measure, or ``integrate(f, 0, 1)`` would be taken for one value of f.
    """
    if isinstance(part, Real) or (isinstance(part, Tensor | np.ndarray) and not part.ndim):
        fixed = Empirical(check_finite(as_tensor(part, "A fixed input"), "A fixed input"))
        fixed.may_count = not isinstance(part.item() if hasattr(part, "item") else part, float)
        return fixed
    return as_measure(part)


def _on_one_device(parts: Sequence[MeasureLike]) -> list[Measure]:
    """Parts on the CPU, as SciPy's always are, join any that are on another device."""
    measures = [as_input(part) for part in parts]
    others = [measure.device for measure in measures if measure.device.type != "cpu"]
    return [m.to(others[0]) if others and m.device != others[0] else m for m in measures]


class Product(Measure):
    """Independent inputs: the product of measures, torch or SciPy distributions.

    A number is an input that is held fixed. Where only some inputs have names, the others are
    called "input 0", "input 1" and so on, by their place.

    Example:
        >>> import scipy.stats
        >>> pn.Product(scipy.stats.lognorm(0.5), torch.distributions.Beta(2.0, 5.0)).dim
        2
    """

    def __init__(self, *factors: MeasureLike) -> None:
        if not factors:
            raise ValueError("A Product needs at least one factor.")
        measures = _on_one_device(factors)
        self.factors: list[Measure] = [
            part for m in measures for part in (m.factors if isinstance(m, Product) else [m])
        ]
        self.dim = sum(factor.dim for factor in self.factors)
        if any(factor.names for factor in self.factors):
            given = [name for f in self.factors for name in f.names or [None] * f.dim]
            self.names = tuple(name or f"input {i}" for i, name in enumerate(given))
            counts = Counter(name for f in self.factors for name in set(f.names or ()))
            if repeated := [name for name, count in counts.items() if count > 1]:
                raise ValueError(f"More than one input is named {repeated[0]!r}.")

    def named(self, names: Sequence[str] | None) -> Self:
        new = super().named(names)
        if new is not self:
            columns = self.split(torch.arange(self.dim))
            new.factors = [factor.named(new.names_of(dims.tolist())) for factor, dims in columns]
        return new

    def __repr__(self) -> str:
        return f"Product({', '.join(map(repr, self.factors))})"

    def split(self, X: Tensor) -> Iterator[tuple[Measure, Tensor]]:
        """Each factor with its columns of ``X``."""
        return zip(self.factors, X.split([factor.dim for factor in self.factors], dim=-1))

    @property
    def bounds(self) -> Tensor:
        return torch.cat([factor.bounds for factor in self.factors], dim=-1)

    @property
    def device(self) -> torch.device:
        return self.factors[0].device

    @property
    def unit_dim(self) -> int:
        return sum(factor.unit_dim for factor in self.factors)

    @property
    def mass(self) -> Tensor | float:
        return math.prod(factor.mass for factor in self.factors)

    @property
    def categories(self) -> Categories:
        starts = accumulate((factor.dim for factor in self.factors), initial=0)
        pairs = zip(starts, self.factors)
        return {start + i: own for start, f in pairs for i, own in f.categories.items()}

    def normalized(self) -> Measure:
        return product([factor.normalized().named(factor.names) for factor in self.factors])

    def from_unit(self, U: Tensor) -> Tensor:
        columns = U.split([factor.unit_dim for factor in self.factors], dim=-1)
        return torch.cat([f.from_unit(u) for f, u in zip(self.factors, columns)], dim=-1)

    def check_points(self, X: ArrayLike, name: str = "X") -> Tensor:
        X = super().check_points(X, name)
        return torch.cat([f.check_points(x, name) for f, x in self.split(X)], dim=-1)

    def standard(self) -> Measure:
        return product([factor.standard() for factor in self.factors])

    def standardize(self, X: Tensor) -> Tensor:
        return torch.cat([f.standardize(x) for f, x in self.split(X)], dim=-1)

    def unstandardize(self, Z: Tensor) -> Tensor:
        return torch.cat([f.unstandardize(z) for f, z in self.split(Z)], dim=-1)

    def blocks(self) -> list[list[int]]:
        columns = self.split(torch.arange(self.dim))
        return [dims[block].tolist() for factor, dims in columns for block in factor.blocks()]

    def marginal(self, dims: Sequence[int]) -> Measure:
        owners = [(k, i) for k, factor in enumerate(self.factors) for i in range(factor.dim)]
        runs = [
            (k, [i for _, i in run])
            for k, run in groupby((owners[i] for i in dims), key=lambda owner: owner[0])
        ]
        for k, factor in enumerate(self.factors):
            if any(sum(j == k and bool({*b} & {*r}) for j, r in runs) > 1 for b in factor.blocks()):
                raise NoExactRule("These dimensions interleave dependent inputs with others.")
        return product([self.factors[k].marginal(run) for k, run in runs])

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        return product([f.affine(*both) for f, both in self.split(torch.stack([shift, scale]))])

    def moments(self, powers: Tensor) -> Tensor:
        return torch.stack([f.moments(p) for f, p in self.split(powers)]).prod(0)

    def batch(self, index: int) -> Measure:
        batches = [factor.batch(index) for factor in self.factors]
        return self if batches == self.factors else Product(*batches)


def product(factors: Sequence[Measure]) -> Measure:
    """The product of ``factors``, or the only one."""
    return factors[0] if len(factors) == 1 else Product(*factors)


@as_measure.register(Mapping)
def _from_dict(inputs: Mapping[Any, MeasureLike]) -> Measure:
    """A part with several inputs takes a tuple of names, or numbers them as "x[0]", "x[1]"."""
    parts = []
    for key, value in inputs.items():
        try:
            part = as_input(value)
            parts.append(part.named(_names_for(key, part)))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Input {key!r}: {error}") from error
    joint = Product(*parts)
    if (box := {type(factor) for factor in joint.factors}) in ({Uniform}, {Lebesgue}):
        return box.pop()(*joint.bounds).named(joint.names)
    return product(joint.factors)


def _names_for(key: Any, part: Measure) -> Sequence[str]:
    if isinstance(key, tuple):
        names = [str(name) for name in key]
        if len(set(names)) < len(names) or (part.names and list(part.names) != names):
            raise ValueError(f"The names repeat, or differ from the measure's own, {part.names}.")
        return names
    return [str(key)] if part.dim == 1 else part.names or [f"{key}[{i}]" for i in range(part.dim)]


class Mixture(Measure):
    """The measure sum_k w_k mu_k.

    Args:
        weights: One non-negative weight per component; they are normalised.
        components: Measures or distributions of the same dimension. Named inputs are matched.
    """

    def __init__(self, weights: ArrayLike, components: Sequence[MeasureLike]) -> None:
        self.components = _on_one_device(components)
        dims = {component.dim for component in self.components}
        if len(dims) != 1:
            raise ValueError(f"A Mixture's components need one dimension, but have {sorted(dims)}.")
        if any(component.categories for component in self.components):
            raise ValueError(
                "A Mixture cannot hold a Categorical. Make that an input of its own, and let f "
                "choose among the other inputs by its label."
            )
        self.dim = dims.pop()
        self.names = next((part.names for part in self.components if part.names), None)
        for k, part in enumerate(self.components):
            if self.names and part.names and part.names != self.names:
                order = positions(part.names, self.names, f"Component {k}", "input")
                if part.mass != 1:  # which a marginal would lose
                    raise ValueError(f"Component {k} must list its inputs as {self.names}.")
                self.components[k] = part.marginal(order)
            self.components[k] = self.components[k].named(None)
        self.weights = as_weights(weights, len(self.components)).to(self.components[0].device)

    def __repr__(self) -> str:
        return f"Mixture({self.weights.tolist()}, {self.components})"

    def _masses(self) -> Tensor:
        return torch.stack([w * part.mass for w, part in zip(self.weights, self.components)])

    @property
    def bounds(self) -> Tensor:
        corners = torch.cat([component.bounds for component in self.components])
        return torch.stack([corners.amin(0), corners.amax(0)])

    @property
    def unit_dim(self) -> int:
        return max(component.unit_dim for component in self.components)

    @property
    def mass(self) -> Tensor:
        return self._masses().sum()

    def normalized(self) -> Measure:
        parts = [component.normalized() for component in self.components]
        return Mixture(self._masses(), parts).named(self.names)

    def from_unit(self, U: Tensor) -> Tensor:
        shares = (self._masses() / self.mass).detach()
        chosen = choose(shares, U[..., 0])
        # The first coordinate picks the component, and what is left of it is uniform again.
        rest = (U[..., 0] - (shares.cumsum(0) - shares)[chosen]) / shares[chosen]
        U = torch.cat([rest.clamp(EPS, 1 - EPS).unsqueeze(-1), U[..., 1:]], dim=-1)
        X = U.new_zeros(*U.shape[:-1], self.dim)
        for k, component in enumerate(self.components):
            X[chosen == k] = component.from_unit(U[chosen == k][:, : component.unit_dim])
        return X

    def marginal(self, dims: Sequence[int]) -> Measure:
        parts = [component.marginal(dims) for component in self.components]
        return Mixture(self.weights, parts).named(self.names_of(dims))

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        parts = [component.affine(shift, scale) for component in self.components]
        return Mixture(self.weights, parts).named(self.names)

    def moments(self, powers: Tensor) -> Tensor:
        return self.weights @ torch.stack([part.moments(powers) for part in self.components])

    def batch(self, index: int) -> Measure:
        batches = [component.batch(index) for component in self.components]
        same = batches == self.components
        return self if same else Mixture(self.weights, batches).named(self.names)
