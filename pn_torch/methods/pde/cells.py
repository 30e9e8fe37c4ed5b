"""Points between the nodes, in small cells, and the user's values there."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from pn_torch.embeddings.polynomial import monomial_powers
from pn_torch.measures import Uniform
from pn_torch.methods.pde.problem import Part, nearest
from pn_torch.methods.pde.tuning import CHECK
from pn_torch.operators import field_at
from pn_torch.tensors import EPS, TINY


@dataclass(frozen=True, eq=False)
class Cells:
    """A stratified sample of the place where the equation or one condition holds.

    A residual is dear, and is computed at the first few points of each cell. A value is cheap, and
    is asked for at them all. Where that shows a narrow feature, all of a cell's points count.

    Attributes:
        X: ``C x K x d`` points.
        volumes: The ``C x K`` volumes that they stand for, about 1 on average.
        values: The ``C x K`` values there, if they are known.
        rough: ``C`` flags for the cells with a narrow feature.
    """

    X: Tensor
    volumes: Tensor
    values: Tensor | None = None
    rough: Tensor | bool = False

    @classmethod
    def of(cls, part: Part) -> Cells:
        """Its cells, which are the nodes alone if its left-hand side is known nowhere else."""
        if part.is_movable and part.box is not None:
            return cls(*_in_box(part))
        if part.is_movable:
            X = _around(part.X)
            with suppress(ValueError):  # a point may lie outside, where a coefficient fails
                part.at(X.flatten(0, 1))
                return cls(X, torch.ones_like(X[..., 0]))
        return cls(part.X.unsqueeze(1), torch.ones_like(part.X[:, :1]))

    def evaluated(self, part: Part, call: bool) -> Cells:
        """The cells with their values, if those are at hand or ``call`` allows asking for them."""
        assert part.values is not None
        field, shape = part.condition.values, self.X.shape[:2]
        if shape[1] == 1:
            return replace(self, values=part.values.detach().unsqueeze(1))
        if not part.has_values or (callable(field) and not call):
            return self
        try:
            values = field_at(field, self.X.flatten(0, 1).clone(), part.name).detach()
        except ValueError as error:
            if part.box is None:  # as above
                return self
            error.add_note(
                "That was between the nodes. check_values=False asks at the nodes alone."
            )
            raise
        values = values.expand(shape.numel()).reshape(shape)
        return replace(self, values=values, rough=_rough(self.X, values))

    def chosen(self, count: int) -> Tensor:
        """A ``C x K`` mask of ``count`` or more points, and of all those in the rough cells."""
        cells, each = self.X.shape[:2]
        first = torch.arange(each, device=self.X.device).expand(cells, -1) * cells < count
        return first | torch.as_tensor(self.rough, device=self.X.device).reshape(-1, 1)


def _in_box(part: Part) -> tuple[Tensor, Tensor]:
    """A grid of cells in the box or on each side, each with the same points at a random shift."""
    like, free = part.X, part.X.shape[-1] - bool(part.sides)
    most = CHECK.cells / (2 * len(like.mT) if part.sides else 1)
    ticks = max(int(most ** (1 / free) + 1e-9), 1)
    corners = like.new_tensor(list(product(range(ticks), repeat=free))).unsqueeze(1)
    each = CHECK.per_cell * max(int(most / len(corners)), 1)
    pattern = Uniform(like.new_zeros(free), 1.0).sample(each, 1, "sobol")
    shifts = like.new_tensor(np.random.default_rng(0).random(corners.shape))
    unit = (corners + (pattern + shifts) % 1) / ticks
    volumes = (torch.pi / 2 * (torch.pi * unit).sin()).prod(-1).repeat(len(part.sides) or 1, 1)
    return part.from_unit(unit.flatten(0, 1)).unflatten(0, (-1, each)), volumes


def _around(X: Tensor) -> Tensor:
    """Each point, a third of the way to each of its neighbours, and random places among them."""
    near = X[nearest(X, 2 * X.shape[-1])]
    count = min(CHECK.per_cell, CHECK.per_cell * CHECK.cells // len(X)) - near.shape[1]
    shares = np.random.default_rng(0).dirichlet([0.5] * near.shape[1], (len(X), max(count, 1)))
    return torch.cat([X.unsqueeze(1).lerp(near, 1 / 3), X.new_tensor(shares) @ near], 1)


def _rough(X: Tensor, values: Tensor) -> Tensor:
    """The few cells in which a quadratic misses the values by far more than it does on average."""
    spans = X.amax(1, keepdim=True) - X.amin(1, keepdim=True)
    spans = spans.where(spans > 0, 1.0)
    powers = monomial_powers(X.shape[-1], 2)[: X.shape[1] // 2].to(X)
    basis = (((X - X[:, :1]) / spans).unsqueeze(-2) ** powers).prod(-1)
    changes = ((values - values[:, :1]) / (values.abs().max() + TINY)).unsqueeze(-1)
    gram = basis.mT @ basis + EPS**0.75 * torch.eye(len(powers)).to(X)
    misses = (changes - basis @ torch.linalg.solve(gram, basis.mT @ changes)).abs().mean((1, 2))
    least = misses.topk(min(CHECK.refined, len(X))).values[-1]
    return (misses >= least) & (misses > CHECK.rough * misses.mean() + EPS**0.75)
