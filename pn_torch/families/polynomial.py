"""A sparse polynomial as the unknown mean, with a stationary kernel for what it leaves.

A kernel's solve loses half of the digits to rounding. The mean's coefficients come from a QR
factorisation instead, so the kernel only has to resolve a remainder that is already small.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from pn_torch.families.base import Family
from pn_torch.families.setting import Chart, Setting
from pn_torch.families.terms import chosen_terms
from pn_torch.functionals import Atom, Evaluation, Functional
from pn_torch.gp.means import UnknownMean
from pn_torch.gp.solvers.cholesky import solve_triangular
from pn_torch.inference.data import Data, subset
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.warps import Warp
from pn_torch.measures import Empirical
from pn_torch.measures.polynomials import Polynomials, inputs_of
from pn_torch.measures.scores import to_faces
from pn_torch.tensors import EPS, TINY, on_host

# The most rows from which the terms are chosen.
_ROWS = 512

# The polynomial must leave less than this share of the variance. A kernel alone does that well.
_LEFT = 1e-8

# Terms that the nodes can hardly tell apart are wild beyond them. So that share times their
# leverage under the measure must stay below this.
_OVER_MEASURE = 1e-2

# Across a gap g at a face, degree k grows by 2 k sqrt(g) nats. With more, it would fit a pole too.
_GROWTH = 6.5

# Nodes within this share of a lengthscale are at one level.
_SAME = 1e-6


class ExpansionMean(UnknownMean):
    """The span of products of orthonormal polynomials, in a basis that is orthonormal on the nodes.

    Args:
        polynomials: Those of each input.
        terms: ``p x d`` degrees.
        nodes: ``n x d``.
    """

    def __init__(self, polynomials: Polynomials, terms: Tensor, nodes: Tensor) -> None:
        super().__init__()
        self.polynomials, self.terms, self.degree = polynomials, terms, int(terms.max())
        self.used = terms.any(0).nonzero()[:, 0].tolist()
        self.root = torch.linalg.qr(self._products(Atom(nodes, (0,) * nodes.shape[-1])), "r")[1].mT

    def leverage(self) -> float:
        """The mean variance of a least-squares fit under the measure, for values of variance 1.

        The terms are orthonormal there, so it is the trace of the inverse of their Gram matrix.
        """
        inverse = solve_triangular(self.root, torch.eye(len(self.root)).to(self.root))
        return float(inverse.square().sum())

    def _products(self, atom: Atom) -> Tensor:
        """``[batch] x n x p``."""
        if isinstance(atom.measure, Empirical):
            values = self._products(atom.at(atom.measure.points))
            return atom.measure.rule_weights @ values.unflatten(-2, (atom.X.shape[-2], -1))
        tables = list(self.polynomials.table(atom.X, self.degree, atom.order).unbind(-2))
        for i, line in zip(atom.dims, inputs_of(atom.measure) if atom.measure else ()):
            tables[i] = self.polynomials.means(i, line, self.degree).expand_as(tables[i])
        read = {*self.used, *(i for i, order in enumerate(atom.order) if order)}
        return reduce(torch.mul, (tables[i][..., self.terms[:, i]] for i in read))

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        return solve_triangular(self.root, self._products(atom).mT).mT.unsqueeze(-2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Polynomial(Family):
    """Its terms are chosen from the values, so the score pays for them.

    Attributes:
        expansion: The mean.
        price: Minus the log of the prior probability of its terms.
    """

    expansion: ExpansionMean
    price: float

    label = "beside a polynomial"
    optional = is_exact = True
    optimism = 300.0  # the terms were chosen with the left-out value
    closed_form = Family.closed_form

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        if setting.may_sum and setting.only_values:
            for chart in dict.fromkeys([setting.chart, setting.charts.own]):
                yield from cls._in(setting, chart)

    @classmethod
    def _in(cls, setting: Setting, chart: Chart) -> Iterator[Family]:
        if chart.polynomials is None:
            return
        data = subset(Data(Evaluation(chart(setting.X)), setting.Y), _ROWS)
        # On a grid, any function is a polynomial. So half of each input's levels are left to check.
        ordered = (data.X / chart.lengthscale).sort(0).values
        degrees = np.minimum(
            chart.polynomials.degrees, on_host((ordered.diff(dim=0) > _SAME).sum(0)) // 2
        )
        gaps = to_faces(chart.space, data.X).amin(-1).amax(0)
        degrees = np.minimum(degrees, on_host(_GROWTH / 2 * gaps.rsqrt().nan_to_num(torch.inf)))
        warp, degrees = Warp(data.Y), degrees.astype(int)
        table = on_host(chart.polynomials.table(data.X, degrees.max()))
        rounding = on_host(EPS * (data.Y / warp.unit).norm(dim=0))
        found = chosen_terms(table, on_host(warp.latent(data.Y)), degrees, rounding)
        if found.left < _LEFT:
            mean = ExpansionMean(chart.polynomials, data.X.new_tensor(found.terms).long(), data.X)
            if found.left * mean.leverage() < _OVER_MEASURE:
                fields = {"expansion": mean, "price": found.price}
                yield from cls.ladder(setting, chart, False, (0.5, 2.5, torch.inf), **fields)

    @property
    def mean(self) -> UnknownMean:
        return self.expansion

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        return torch.cat([super().starts(best), super().starts(None)[1:-1]])

    def log_density_of_mean(self, observed: Functional, values: Tensor) -> Tensor:
        """Each coordinate of the values along a term is normal, with about its own size."""
        orthonormal = torch.linalg.qr(self.basis(observed))[0]
        sizes = values @ orthonormal
        rest = (values - sizes @ orthonormal.mT).square().mean(-1, keepdim=True) + TINY
        costs = ((sizes[:, 1:].square() + rest).log() + 1).sum(-1) / 2
        return -costs - self.price / len(values)
