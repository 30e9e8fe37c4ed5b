"""Coordinates that spread out a layer, so that one stationary kernel suits the whole box."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pn_torch.functionals import Atom, Block, Functional, Term
from pn_torch.measures import Empirical, Uniform, discretize
from pn_torch.methods.pde.tuning import STAGES
from pn_torch.operators import Order, Partial
from pn_torch.tensors import product_of, sum_of

# The solution's slope is measured at this many values of an input, on this many lines.
_TICKS, _LINES = 96, 8


@dataclass(frozen=True, eq=False)
class Stretch:
    """Maps a box onto itself, one input at a time, by a multiple of sum_j asinh((x - c_j) / s_j).

    Attributes:
        bounds: The box.
        layers: For each input, ``2 x J`` centres c and thicknesses s. With none it is unchanged.
    """

    bounds: Tensor
    layers: list[Tensor]

    @classmethod
    def of(cls, solution: Callable[[Functional], Tensor], box: Uniform) -> Stretch | None:
        """The stretch around the narrow peaks of a solution's slope, if it has any."""
        ticks = torch.linspace(0, math.pi / 2, _TICKS).to(box.lower).sin().square()
        lines, layers = box.sample(_LINES if box.dim > 1 else 1, 0, "sobol"), []
        for i in range(box.dim):
            X, x = lines.repeat(_TICKS, 1), box.lower[i].lerp(box.upper[i], ticks)
            X[:, i] = x.repeat_interleave(len(lines))
            layers.append(_peaks(x, solution(Partial(i).at(X)).view(_TICKS, -1).norm(dim=-1)))
        return cls(box.bounds, layers) if any(own.numel() for own in layers) else None

    def _derivatives(self, x: Tensor, i: int, order: int) -> list[Tensor]:
        """The new coordinate i and its derivatives up to ``order``."""
        (centres, thicknesses), ends = self.layers[i], self.bounds[:, i]
        if not len(centres):
            return [x, torch.ones_like(x), *[torch.zeros_like(x)] * order]
        t = (x.unsqueeze(-1) - centres) / thicknesses
        y = [t.asinh(), (1 + t * t).rsqrt()]
        for n in range(order - 1):
            y.append(-((2 * n + 1) * t * y[-1] + n * n * y[-2]) / (1 + t * t))
        first, last = ((ends[:, None] - centres) / thicknesses).asinh().sum(-1)
        unit = (ends[1] - ends[0]) / (last - first)
        value, *slopes = (unit * (own / thicknesses**n).sum(-1) for n, own in enumerate(y))
        return [ends[0] + value - unit * first, *slopes]

    def points(self, X: Tensor, inputs: Any = None) -> Tensor:
        """The new coordinates of points whose columns are these ``inputs``; by default all."""
        pairs = zip(X.unbind(-1), inputs or range(X.shape[-1]))
        return torch.stack([self._derivatives(x, i, 0)[0] for x, i in pairs], -1)

    def __call__(self, functional: Functional) -> Functional:
        """The same functional, of the function of the new coordinates. Integrals become sums."""
        return Functional([self._block(block) for block in as_sums(functional).blocks])

    def _block(self, block: Block) -> Block:
        moved = {id(term.atom.X): self.points(term.atom.X) for term in block}
        terms: dict[Any, Term] = {}
        for term in block:
            atom, measure = term.atom, term.atom.measure
            if measure is not None:
                assert isinstance(measure, Empirical)
                measure = Empirical(self.points(measure.points, atom.dims), measure.weights)
            for order, factor in self._chain_rule(atom).items():
                key = id(atom.X), id(atom.measure), id(term.output), order
                coefficient = term.coefficient * factor.unsqueeze(-1)
                if key in terms:
                    coefficient = coefficient + terms[key].coefficient
                new = replace(atom, X=moved[id(atom.X)], order=order, measure=measure)
                terms[key] = Term(new, term.output, coefficient)
        return tuple(terms.values())

    def _chain_rule(self, atom: Atom) -> dict[Order, Tensor]:
        """Faà di Bruno's factors on the derivatives in the new coordinates: Bell's polynomials."""
        inputs = []
        for i, n in enumerate(atom.order):
            slopes = self._derivatives(atom.X[..., i], i, n)
            bell = {(0, 0): torch.ones_like(slopes[0])}
            for m, k in product(range(1, n + 1), repeat=2):
                js = [j for j in range(1, m + 1) if (m - j, k - 1) in bell]
                if js and (k == m or self.layers[i].numel()):
                    bell[m, k] = sum_of(
                        math.comb(m - 1, j - 1) * slopes[j] * bell[m - j, k - 1] for j in js
                    )
            inputs.append([(k, factor) for (m, k), factor in bell.items() if m == n])
        pairs = (tuple(zip(*choice)) for choice in product(*inputs))
        return {order: product_of(factors) for order, factors in pairs}


def as_sums(functional: Functional) -> Functional:
    """``functional`` with a fixed set of points for each measure that is not one already."""
    return functional.with_measures(
        lambda atom: (
            atom.measure if isinstance(atom.measure, Empirical) else discretize(atom.measure)
        )
    )


def _peaks(x: Tensor, slope: Tensor) -> Tensor:
    """``2 x J`` centres and thicknesses of up to two peaks that stand far above the rest."""
    typical, peaks = torch.trapezoid(slope, x) / (x[-1] - x[0]), []
    for _ in range(2):
        height, top = slope.max(0)
        if not height > STAGES.peak * typical:
            break
        distance = (x - x[top]).abs()
        thickness = STAGES.thickness * distance.where(slope < height / 2, x[-1] - x[0]).min()
        peaks.append(torch.stack([x[top], thickness]))
        slope = slope * (distance > 3 * thickness)
    return torch.stack(peaks, -1) if peaks else x.new_zeros(2, 0)
