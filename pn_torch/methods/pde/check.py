"""An independent view of the problem: least squares on polynomials, at points between the nodes.

A kernel fit prefers a small solution that nearly satisfies its rows. Where the problem amplifies
(growth, resonance, a missing condition), "nearly" is far from right, and leaving out nodes does not
show it. So the left-hand sides are applied to all polynomials up to a high degree, which needs no
value of the user's data. With the QR factors of that matrix, R^-1 Q^T solves the problem for any
residual, and the singular values of R^-1 are the factors by which it amplifies one.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.methods.pde.cells import Cells
from pn_torch.methods.pde.chebyshev import ChebyshevMean, chebyshev
from pn_torch.methods.pde.conditions import Periodic
from pn_torch.methods.pde.determined import shortfall
from pn_torch.methods.pde.problem import Part
from pn_torch.methods.pde.symbol import short_wave_gain
from pn_torch.methods.pde.tuning import CHECK
from pn_torch.models.hyperparameters import input_spans
from pn_torch.tensors import EPS, map_tensors, on_host

# The symbol is computed at about this many of the equation's points.
_FROZEN = 48


def checked(parts: Sequence[Part], bounds: Tensor, size: int) -> Check:
    """The check of a problem with ``size`` nodes, at a degree that follows the operator.

    Raises:
        ValueError: If the problem leaves the solution undetermined.
    """
    check = Check(parts, list(map(Cells.of, parts)), bounds, _terms(bounds.shape[-1], size))
    while not check.follows and (finer := check.with_terms(4 * check.terms)) is not check:
        check = finer
    check.refuse_if_undetermined()
    return check


class Check:
    """The problem on ``F`` polynomials, at most ``terms``, and ``M`` points.

    Args:
        parts: The conditions, then the equation.
        cells: The points that each offers.
        bounds: A box around them.

    Attributes:
        is_limited: Whether the user's points allow only a lower degree.
        chosen: For each part, a mask of the points that are used.
        points: Those points.
        rows: Its left-hand side there.
        weights: ``M`` factors on the rows.
        even: ``M`` further factors, which undo the crowding of the points at the edges.
        smooth: For each part, an orthonormal basis of the weighted residuals of a low degree.
        Q: ``M x F``.
        inverse: R^-1, ``F x F``.
        amplifier: ``F x F``. It maps Q^T times a residual to a vector as long as the error's root
            mean square.
        gain: The largest root mean square of a function whose weighted rows have the norm 1.
        strongest: The direction of that gain.
        amplified: ``F x k`` directions with a high gain, which ``inverse`` maps to coefficients.
        typical: The direction of a constant source, for a solution with the root mean square 1.
        left: The share of that source which the polynomials leave.
        effects: The ``M`` root mean squares of the errors that each weighted row causes alone.
        short_gain: The gain for waves that the polynomials cannot follow.
    """

    @torch.no_grad()
    def __init__(
        self, parts: Sequence[Part], cells: Sequence[Cells], bounds: Tensor, terms: int
    ) -> None:
        self.parts, self.cells, self.terms = parts, cells, terms
        self.bounds, self.dim = bounds, bounds.shape[-1]
        self.widths = input_spans(bounds)
        self.degree = _degree(self.dim, terms)
        self.chosen = [own.chosen(self._count(part)) for part, own in zip(parts, cells)]
        self.points = [own.X[chosen] for own, chosen in zip(cells, self.chosen)]
        self.rows = [map_tensors(p.at(X), Tensor.detach) for p, X in zip(parts, self.points)]
        resolved = self._resolved()
        self.degree, self.is_limited = min(self.degree, resolved), resolved < self.degree
        # Each part weighs alike, and so does each of its cells.
        roots = [(m / m.sum(1, keepdim=True).to(bounds) / len(m))[m].sqrt() for m in self.chosen]
        units = list(map(self._units, self.rows))
        self.weights = torch.cat(roots) * torch.cat(units)
        volumes = [own.volumes[chosen] for own, chosen in zip(cells, self.chosen)]
        self.even = torch.cat(volumes).sqrt()
        self.smooth = list(map(self._smooth, self.points, roots, volumes))
        self.short_gain = self._short_gain(units[-1], volumes[-1])
        matrix = torch.cat([self._basis(rows) for rows in self.rows]) * self.weights[:, None]
        # With a ridge at the level of rounding, a polynomial that no row sees has a finite gain.
        ridge = (EPS * matrix.norm(dim=0).clamp_min(1)).diag()
        Q, R = torch.linalg.qr(torch.cat([matrix, ridge]))
        self.Q = Q[: len(matrix)]
        self.inverse = torch.linalg.solve_triangular(R, torch.eye(len(R)).to(R), upper=True)
        values = self._basis(Evaluation(self.points[-1])) * roots[-1][:, None]
        self.amplifier = torch.linalg.qr(values, mode="r").R @ self.inverse
        squares, directions = torch.linalg.eigh(self.amplifier.mT @ self.amplifier)
        self.gain, self.strongest = squares[-1].sqrt().item(), directions[:, -1]
        self.effects = (self.Q @ (directions * squares.relu().sqrt())[:, -CHECK.modes :]).norm(
            dim=-1
        )
        source = torch.cat([*(0 * root for root in roots[:-1]), self.weights[-len(roots[-1]) :]])
        seen = self.Q.mT @ source
        self.typical = seen / (self.amplifier @ seen).norm()
        self.left = ((source - self.Q @ seen).norm() / source.norm()).item()
        self.amplified = directions[:, squares > CHECK.amplified**2][:, -CHECK.modes :]

    def evaluated(self, parts: Sequence[Part], call: bool) -> Check:
        """The check with the values between the nodes, and more points where those are rough."""
        cells = [own.evaluated(part, call) for part, own in zip(parts, self.cells)]
        if any(torch.as_tensor(own.rough).any() for own in cells):
            return Check(self.parts, cells, self.bounds, self.terms)
        check = copy.copy(self)
        check.cells = cells
        return check

    def with_terms(self, terms: int) -> Check:
        """The check with up to so many polynomials; itself, if that would not raise the degree."""
        terms = min(terms, CHECK.terms[-1])
        if self.is_limited or _degree(self.dim, terms) <= self.degree:
            return self
        return Check(self.parts, self.cells, self.bounds, terms)

    def ahead_of(self, size: int) -> Check:
        """A check that is still finer than a fit to ``size`` nodes."""
        terms = _terms(self.dim, size)
        return self.with_terms(max(terms, 2 * self.terms)) if terms > self.terms else self

    def _count(self, part: Part) -> int:
        """The fewest points of a part."""
        if part.box is None:
            return min((2 * self.dim + 1) * len(part.X), CHECK.points_per_term * CHECK.terms[-1])
        dim = self.dim - bool(part.sides)
        count = CHECK.points_per_term * math.comb(dim + self.degree, dim)
        return count * len(part.sides) if part.sides else max(count, CHECK.points)

    def _resolved(self) -> int:
        """The highest degree at which no polynomial slips through between the user's points."""
        degree, (cells, each) = self.degree, self.cells[-1].X.shape[:2]
        if self.parts[-1].box is None or each == 1:
            degree = min(_degree(self.dim, cells * min(each, self.dim + 1) / 2), CHECK.scattered)
        if (missing := shortfall(self.parts, self.rows[-1])) and self.dim > 1:
            given = sum(len(part.X) for part in self.parts[:-1] if not part.sides)
            layers = min(missing, max(1, *(sum(t.atom.order) for t in self.rows[-1].terms())))
            degree = min(degree, _degree(self.dim - 1, CHECK.boundary_share * given / layers))
        return degree

    def _coefficients(self, rows: Functional) -> tuple[Tensor, Tensor]:
        """The ``T x d`` orders of the terms, and their ``n x T`` factors on the box [-1, 1]^d."""
        orders = self.widths.new_tensor([term.atom.order for term in rows.terms()])
        factors = [torch.as_tensor(term.coefficient).to(orders).flatten() for term in rows.terms()]
        stacked = torch.stack([factor.expand(rows.size()) for factor in factors], -1)
        return orders, stacked * ((2 / self.widths) ** orders).prod(-1)

    def _units(self, rows: Functional) -> Tensor:
        """One over the size of each row's coefficients.

        A narrow peak of the lower terms, as at a change of material, must not shrink its own
        residual, so their share is capped. The cap lifts at the sides, where 1 / r is harmless.
        """
        orders, factors = self._coefficients(rows)
        size = factors.abs().sum(-1)
        leading = factors[:, orders.sum(-1) == orders.sum(-1).max()].abs().sum(-1)
        leading = leading.maximum(leading.median())
        z = 2 * (next(rows.terms()).atom.X - self.bounds.mean(0)) / self.widths
        cap = CHECK.peak * (size / leading).median() * leading / (1 - z * z).amin(-1).clamp_min(0)
        return (1 / size.fmin(cap)).where(size > 0, 0.0)

    def _smooth(self, X: Tensor, roots: Tensor, volumes: Tensor) -> Tensor:
        """Polynomials times prod_i (1 - z_i^2), since what is left at an edge stays near it."""
        atom = next(Evaluation(X).terms()).atom
        basis = chebyshev(atom, self.bounds, min(self.degree // 4, CHECK.smooth))
        vectors, sizes, _ = torch.linalg.svd(
            (roots * volumes**2)[:, None] * basis, full_matrices=False
        )
        return vectors[:, sizes > EPS**0.5 * sizes[0]]

    def _short_gain(self, units: Tensor, volumes: Tensor) -> float:
        """The root mean square over the domain of the gain at each place."""
        orders, factors = self._coefficients(self.rows[-1])
        some = slice(None, None, 1 + len(units) // _FROZEN)
        frozen = on_host(orders).astype(int), on_host(factors * units[:, None])[some]
        # A wave leaves through a side with no condition, such as the end of time, if there is one.
        closed = {side for part in self.parts for side in part.sides}
        periodic = [p.sides[0].input for p in self.parts if isinstance(p.condition, Periodic)]
        inputs = [i for i in range(self.dim) if i not in periodic]
        exits = [i for i in inputs if ((i, 0) in closed) != ((i, 1) in closed)] or range(self.dim)
        gains = short_wave_gain(*frozen, CHECK.resolution * self.degree, exits, periodic)
        return math.sqrt(np.average(gains**2, weights=on_host(volumes[some])))

    def _basis(self, functional: Functional) -> Tensor:
        """The functional of each polynomial, ``[batch] x t x F``."""
        return functional.apply(
            lambda atom, _: chebyshev(atom, self.bounds, self.degree).unsqueeze(-2), 1
        )

    def size_without(self, sixths: int) -> int:
        """The number of polynomials that are left without so many sixths of the degrees."""
        degree = max(self.degree - sixths * max(self.degree // 6, 2), 0)
        return math.comb(self.dim + degree, self.dim)

    def rises(self) -> tuple[bool, bool]:
        """Whether the last sixth of the degrees raised the gain, and whether the one before did."""
        corners = (self.amplifier[:n, :n] for n in map(self.size_without, (1, 2)))
        lower, lowest = (torch.linalg.eigvalsh(A.mT @ A)[-1].sqrt().item() for A in corners)
        return self.gain > CHECK.rising * lower, lower > CHECK.rising * lowest

    @cached_property
    def follows(self) -> bool:
        """Whether the polynomials follow the free waves and the layers, and the gain is settled."""
        if not self.gain < CHECK.singular:
            return True  # no degree would lower it
        unsettled = self.gain > CHECK.unsettled and self.rises()[0]
        return not (self.short_gain > CHECK.unsettled or self.left > CHECK.left or unsettled)

    def refuse_if_undetermined(self) -> None:
        """A well-posed problem's gain settles as the degree rises; otherwise it has no bound.

        A wave's gain rises once, when the degree first resolves it, and growth's rises steadily.
        """
        if self.gain <= CHECK.amplified:
            return
        last, before = self.rises()
        # Gaps between a user's points make it rise too, and so do waves that are not yet resolved.
        steady = before and not self.is_limited and self.gain > self.short_gain
        if self.gain < CHECK.singular and not (last and (steady or self.gain > CHECK.unbounded)):
            return
        worst = self._basis(Evaluation(self.points[-1])) @ (self.inverse @ self.strongest)
        place = [float(f"{x:.3g}") for x in self.points[-1][worst.abs().argmax()].tolist()]
        raise ValueError(
            f"The problem leaves the solution undetermined: a function that is largest near "
            f"{place} can be added to it, and changes the equation and the conditions by only "
            f"{1 / self.gain:.0e} of its size. A condition is missing or on the wrong side, or the "
            "equation is at resonance, or it grows too fast to be solved in one piece."
        )

    def mean(self, rows: int) -> ChebyshevMean:
        """An unknown polynomial of the highest degree that so many rows can fix.

        The data alone then decide its amplified part, with no pull towards zero. In this basis
        every coefficient moves the rows alike, so that rounding does not hide that part.
        """
        most = _degree(self.dim, min(CHECK.mean_share * rows, rows - CHECK.spare))
        degree = min(self.degree, most, CHECK.scattered)
        size = math.comb(self.dim + degree, degree)
        return ChebyshevMean(degree, self.bounds, self.inverse[:size, :size].clone())


def _terms(dim: int, size: int) -> int:
    """The number of polynomials that checks a fit to ``size`` nodes."""
    on_line, least, most = CHECK.terms
    return min(max(on_line, 2 * size) if dim == 1 else max(least, size), most)


def _degree(dim: int, terms: float) -> int:
    """The largest degree with at most this many polynomials in ``dim`` inputs."""
    return sum(math.comb(dim + p, p) <= terms for p in range(1, int(terms)))
