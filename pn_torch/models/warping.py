"""Input transforms that bend each coordinate by itself, such as ``Warp`` and ``Log10``.

They take a product of measures to another, so a product kernel keeps its exact 1-D rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from botorch.models.transforms.input import Log10, Warp
from torch import Tensor

from pn_torch.functionals import Atom
from pn_torch.measures import Empirical, Measure, Mixture, Product
from pn_torch.models.transforms import input_map, steps_of
from pn_torch.tensors import join

# The maps can be singular at the ends, so the panels there shrink fourfold this many times.
_GRADING = 12


def bends(transform: Any) -> bool:
    """Whether ``transform`` has a step that is ``Warp`` or ``Log10``."""
    return any(type(step) in (Warp, Log10) for step in _steps(transform))


def _steps(transform: Any) -> list[Any]:
    """The transforms that apply in eval mode, in their order."""
    return [step for step in steps_of(transform) if step.transform_on_eval]


@dataclass(frozen=True, eq=False)
class Warping:
    """An increasing map of each input.

    Attributes:
        transform: The BoTorch transform, in eval mode.
        row: One valid input, which fills the columns that are not in question.
        columns: The inputs that are.
    """

    transform: Any
    row: Tensor
    columns: Sequence[int]

    @classmethod
    def of(cls, transform: Any, row: Tensor) -> Warping:
        """The map of all inputs, or a ``ValueError`` if ``transform`` is not of this kind."""
        for step in _steps(transform):
            if type(step) not in (Warp, Log10):
                input_map(step, row)
        if transform(row.unsqueeze(0)).shape != (1, len(row)):
            raise ValueError("A batch of input transforms that bend has no exact rule.")
        return cls(transform, row, range(len(row)))

    def _rows(self, values: Tensor, row: Tensor) -> Tensor:
        X = row.repeat(values.shape[:-1].numel(), 1)
        X[:, list(self.columns)] = values.reshape(-1, len(self.columns))
        return X

    def forward(self, X: Tensor) -> Tensor:
        """The images of ``... x len(columns)`` points."""
        return self.transform(self._rows(X, self.row))[:, list(self.columns)].view_as(X)

    def backward(self, Z: Tensor) -> Tensor:
        """The inverse of :meth:`forward`."""
        X = self._rows(Z, self.transform(self.row.unsqueeze(0))[0])
        for step in reversed(_steps(self.transform)):
            X = step.untransform(X)
        return X[:, list(self.columns)].view_as(Z)

    def image(self, measure: Measure) -> Measure:
        """The law of the image of a draw."""
        if isinstance(measure, Empirical):
            return measure.moved(self.forward(measure.points)).named(None)
        if isinstance(measure, Mixture):
            return Mixture(measure.weights, [self.image(part) for part in measure.components])
        blocks = measure.blocks()
        if len(blocks) == 1 or [i for block in blocks for i in block] != [*range(measure.dim)]:
            return _Image(measure, self)
        parts = (replace(self, columns=[self.columns[i] for i in block]) for block in blocks)
        return Product(*(part.image(measure.marginal(block)) for part, block in zip(parts, blocks)))

    def __call__(self, atom: Atom) -> Atom:
        """The atom on g, for f(x) = g(map(x))."""
        if any(atom.order):
            raise ValueError("A model whose inputs are warped has no rule for derivatives.")
        held = atom.X.clone()
        held[..., list(atom.dims)] = self.row[list(atom.dims)]
        measure = atom.measure and replace(self, columns=atom.dims).image(atom.measure)
        return replace(atom, X=self.forward(held), measure=measure)


class _Image(Measure):
    def __init__(self, base: Measure, warping: Warping) -> None:
        self.base, self.warping, self.dim = base, warping, base.dim

    @property
    def bounds(self) -> Tensor:
        return self.warping.forward(self.base.bounds)

    @property
    def unit_dim(self) -> int:
        return self.base.unit_dim

    def from_unit(self, U: Tensor) -> Tensor:
        return self.warping.forward(self.base.from_unit(U))

    def knots(self) -> Tensor:
        return self.warping.forward(self.base.knots().unsqueeze(-1)).squeeze(-1)

    def rule(self, cuts: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            ends = self.knots()[[0, -1]]
            ends, cuts = (
                self.warping.backward(t[..., None])[..., 0] for t in (ends, cuts.clamp(*ends))
            )
            steps = (ends[1] - ends[0]) / 4.0 ** torch.arange(1, _GRADING + 1).to(ends)
            cuts = join([cuts, ends, ends[0] + steps, ends[1] - steps], -1, 1)
        nodes, weights = self.base.rule(cuts)
        return self.warping.forward(nodes.unsqueeze(-1)).squeeze(-1), weights
