"""An input whose values are labels without an order, and coordinates in which they have none."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.base import Measure
from pn_torch.measures.composite import product
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.labels import Categories, label_text
from pn_torch.measures.scores import factors_of
from pn_torch.measures.tables import as_dict, entry_labels, is_series
from pn_torch.tensors import ArrayLike

# In a sum over points, each of K labels has at least about this share of 1 / K of them.
_LEAST_SHARE = 0.25


class Categorical(Empirical):
    """One input that takes labels with no order, such as the names of materials.

    A tensor of points has one column for it. That holds the label itself if all labels are
    numbers, and otherwise its index in :attr:`labels`. Tables, ``trial.inputs`` and a function
    with ``keywords=True`` have the labels.

    Args:
        labels: A dict from each label to its weight, or a list of equally likely labels. The
            weights are normalised. A series of weights, as from ``value_counts``, counts as a dict.

    Attributes:
        labels: The labels, in the order given.

    Example:
        >>> inputs = {"wood": pn.Categorical({"oak": 0.7, "pine": 0.3}), "size": pn.Uniform(1, 2)}
        >>> density = {"oak": 750, "pine": 500}
        >>> def mass(wood, size):
        ...     return density[wood] * size
        >>> result = pn.integrate(mass, inputs, budget=16, keywords=True)
        >>> round(result.mean.item(), 1)
        1012.5
    """

    def __init__(self, labels: Mapping[Any, float] | Iterable[Any]) -> None:
        weights = None
        if is_series(labels) and entry_labels(labels) not in (None, [*range(len(labels))]):  # type: ignore[arg-type]
            labels = as_dict(labels)
        if isinstance(labels, Mapping):
            weights = list(labels.values())
        elif isinstance(labels, str | bytes | set | frozenset) or not isinstance(labels, Iterable):
            raise TypeError(
                "Categorical takes a list of labels, such as ['oak', 'pine'], or a dict of their "
                f"weights, but got {labels!r}."
            )
        self.labels = tuple(a.item() if isinstance(a, np.generic | Tensor) else a for a in labels)
        numbers = all(isinstance(label, Real) for label in self.labels)
        codes = [float(label) for label in self.labels] if numbers else range(len(self.labels))
        _check(self.labels, codes)
        super().__init__(torch.tensor(codes, dtype=torch.float64), weights)

    def __repr__(self) -> str:
        pairs = (f"{label!r}: {w:.6g}" for label, w in zip(self.labels, self.weights.tolist()))
        return f"Categorical({{{', '.join(pairs)}}})"

    @property
    def categories(self) -> Categories:
        return {0: dict(zip(self.points[:, 0].tolist(), self.labels))}

    def index(self, X: Tensor) -> Tensor:
        """The ``...`` places in :attr:`labels` that are nearest to ``... x 1`` points."""
        return (X.detach() - self.points[:, 0].to(X)).abs().argmin(-1)

    def check_points(self, X: ArrayLike, name: str = "X") -> Tensor:
        X = super().check_points(X, name)
        nearest = self.points.to(X)[self.index(X)]
        # A label that is a number may have been rounded to single precision.
        for place in (~X.isclose(nearest, rtol=2e-7, atol=0)).nonzero().tolist()[:1]:
            raise ValueError(
                f"{name} has {X[tuple(place)].item():g} in row {place[-2]}, which stands for no "
                f"label of {self.names[0] if self.names else 'its categorical input'}. In an array "
                f"the labels are {self.categories[0]}."
            )
        return nearest

    def matches(self, other: Measure) -> bool:
        return super().matches(other) and self.categories == other.categories

    def standard(self) -> Measure:
        return self

    def standardize(self, X: Tensor) -> Tensor:
        return X

    def unstandardize(self, Z: Tensor) -> Tensor:
        return Z

    def marginal(self, dims: Sequence[int]) -> Measure:
        return self if list(dims) == [0] else super().marginal(dims)

    def moved(self, points: Tensor) -> Empirical:
        new = Empirical(self.points, self.weights).named(self.names)
        return new.moved(points)

    def weighted(self, weights: Tensor) -> Categorical:
        """The same labels with other weights."""
        return Categorical(dict(zip(self.labels, weights))).named(self.names).to(self.device)


def _check(labels: Sequence[Any], codes: Sequence[float]) -> None:
    if not labels:
        raise ValueError("Categorical needs at least one label.")
    if any(isinstance(label, Real) and not math.isfinite(label) for label in labels):
        raise ValueError(f"A label must be text or a finite number, but they are {list(labels)}.")
    forms: list[Sequence[Any]] = [labels, list(map(label_text, labels)), codes]
    for kept in forms:
        if repeated := [labels[kept.index(key)] for key, n in Counter(kept).items() if n > 1]:
            raise ValueError(
                f"Categorical has the label {repeated[0]!r} more than once, or another that is "
                "written the same. To weigh labels by their counts, pass Counter(labels)."
            )


class Corners:
    """A measure with each categorical input at the corners of a simplex, all equally far apart.

    Such an input becomes one column of flags for each label, or one in all if it has two labels.
    Whatever treats its columns alike then treats the labels alike.

    Args:
        measure: Any measure. Without labels, nothing changes.
        wanted: If not, nothing changes either.

    Attributes:
        space: The measure in these coordinates.
        inputs: For each of their ``D`` columns, the input that it belongs to.
        flags: ``D`` marks for the columns of labels.
    """

    def __init__(self, measure: Measure, wanted: bool = True) -> None:
        self.factors, categories = factors_of(measure), measure.categories if wanted else {}
        self.space, self.inputs = measure, list(range(measure.dim))
        if categories:
            self.space = product([_at_corners(factor).named(None) for factor in self.factors])
            widths = (_width(len(categories.get(i, ()))) for i in self.inputs)
            self.inputs = [i for i, width in enumerate(widths) for _ in range(width)]
        self.flags = [i in categories for i in self.inputs]

    def __bool__(self) -> bool:
        return any(self.flags)

    def __call__(self, X: Tensor) -> Tensor:
        """``... x D`` coordinates of ``... x d`` points."""
        if not self:
            return X
        parts = zip(self.factors, X.split([factor.dim for factor in self.factors], -1))
        return torch.cat(
            [_corners(f).to(x)[f.index(x)] if isinstance(f, Categorical) else x for f, x in parts],
            -1,
        )

    def back(self, Z: Tensor) -> Tensor:
        """The points that are nearest to ``... x D`` coordinates."""
        if not self:
            return Z
        parts = []
        for factor, z in zip(self.factors, Z.split([f.dim for f in factors_of(self.space)], -1)):
            if isinstance(factor, Categorical):
                gaps = (z.unsqueeze(-2) - _corners(factor).to(z)).square().sum(-1)
                z = factor.points.to(z)[gaps.argmin(-1)]
            parts.append(z)
        return torch.cat(parts, -1)


def _width(labels: int) -> int:
    return labels if labels > 2 else 1


def _corners(factor: Categorical) -> Tensor:
    return torch.eye(count := len(factor.labels)).to(factor.points)[:, -_width(count) :]


def _at_corners(factor: Measure) -> Measure:
    return factor.moved(_corners(factor)) if isinstance(factor, Categorical) else factor


def evened(measure: Measure, share: float = _LEAST_SHARE) -> Measure:
    """``measure`` with rare labels raised to about a ``share`` of even weights, or itself."""

    def even(factor: Measure) -> Measure:
        if not isinstance(factor, Categorical):
            return factor
        weights, least = factor.weights.detach(), share / len(factor.labels)
        if not ((weights > 0) & (weights < least / 2)).any():
            return factor
        return factor.weighted(weights.clamp_min(least) * (weights > 0))

    factors = list(map(even, factors_of(measure)))
    return measure if factors == factors_of(measure) else product(factors)


def label_weights(measure: Measure, X: Tensor) -> Tensor:
    """The ``n`` probabilities of the labels of ``n x d`` points."""
    factors = factors_of(measure)
    parts = zip(factors, X.split([factor.dim for factor in factors], -1))
    own = (f.weights.detach()[f.index(x)] for f, x in parts if isinstance(f, Categorical))
    return math.prod(own, start=torch.ones_like(X[:, 0]))
