"""An independent view of the problem: least squares on polynomials, at points between the nodes.

A kernel fit prefers a small solution that nearly satisfies its rows. Where the problem amplifies
(growth, resonance, a missing condition), "nearly" is far from right, and leaving out nodes does not
show it. So the left-hand sides are applied to all polynomials up to a high degree, which needs no
value of the user's data. With the QR factors of that matrix, R^-1 Q^T solves the problem for any
residual, and the singular values of R^-1 are the factors by which it amplifies one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.methods.pde.chebyshev import ChebyshevMean, chebyshev
from pn_torch.methods.pde.determined import shortfall
from pn_torch.methods.pde.problem import Part, neighbours
from pn_torch.methods.pde.tuning import CHECK
from pn_torch.tensors import EPS, map_tensors, sum_of


def checked(parts: Sequence[Part], bounds: Tensor, size: int) -> Check:
    """The check of a problem with ``size`` nodes, at a degree that settles its gain if any does.

    Raises:
        ValueError: If the problem leaves the solution undetermined.
    """
    least, most = CHECK.terms
    check = Check(parts, bounds, min(max(least, size // 2), most))
    higher = not check.is_limited and check.degree < _degree(check.dim, most)
    if higher and CHECK.unsettled < check.gain < CHECK.singular and check.rises()[0]:
        check = Check(parts, bounds, most)
    check.refuse_if_undetermined()
    return check


class Check:
    """The problem on ``F`` polynomials, at most ``terms``, and ``M`` points.

    Args:
        parts: The conditions, then the equation.
        bounds: A box around them.

    Attributes:
        is_limited: Whether the user's points allow only a lower degree.
        points: Each part's points.
        rows: Its left-hand side there.
        weights: ``M`` factors on the rows.
        spikes: Those for a mean over the rows whose lower terms stand out too sharply for the
            polynomials, as at a steep change of material. They are 0 elsewhere.
        strongest: The direction of the highest gain.
        Q: ``M x F``.
        inverse: R^-1, ``F x F``.
        gain: The largest root mean square of a function whose weighted rows have the norm 1.
        amplified: ``F x k`` directions with a high gain, which ``inverse`` maps to coefficients.
    """

    @torch.no_grad()
    def __init__(self, parts: Sequence[Part], bounds: Tensor, terms: int) -> None:
        self.bounds, self.dim = bounds, bounds.shape[-1]
        self.widths = bounds.diff(dim=0)[0].where(bounds[1] > bounds[0], 1.0)
        self.degree = _degree(self.dim, terms)
        self.points, self.rows = zip(*map(self._between, parts))
        resolved = self._resolved(parts)
        self.degree, self.is_limited = min(self.degree, resolved), resolved < self.degree
        self.weights, self.spikes = map(torch.cat, zip(*map(self._weights, self.rows)))
        matrix = torch.cat([self._basis(rows) for rows in self.rows]) * self.weights[:, None]
        # With a ridge at the level of rounding, a polynomial that no row sees has a finite gain.
        ridge = (EPS * matrix.norm(dim=0).clamp_min(1)).diag()
        Q, R = torch.linalg.qr(torch.cat([matrix, ridge]))
        self.Q = Q[: len(matrix)]
        self.inverse = torch.linalg.solve_triangular(R, torch.eye(len(R)).to(R), upper=True)
        values = self._basis(Evaluation(self.points[-1])) / len(self.points[-1]) ** 0.5
        self._amplifier = torch.linalg.qr(values, mode="r").R @ self.inverse
        _, gains, directions = torch.linalg.svd(self._amplifier)
        self.gain, self.strongest = gains[0].item(), directions[0]
        self.amplified = directions[gains > CHECK.amplified][: CHECK.modes].mT

    def _resolved(self, parts: Sequence[Part]) -> int:
        """The highest degree at which no polynomial slips through between the user's points."""
        degree = _degree(self.dim, len(self.points[-1]) / 2)
        if (missing := shortfall(parts, self.rows[-1])) and self.dim > 1:
            given = sum(len(part.X) for part in parts[:-1] if not part.sides)
            layers = min(missing, max(1, *(sum(t.atom.order) for t in self.rows[-1].terms())))
            degree = min(degree, _degree(self.dim - 1, CHECK.boundary_share * given / layers))
        return degree

    def _between(self, part: Part) -> tuple[Tensor, Functional]:
        """Points of a part other than its nodes, if its coefficients allow, and its rows there."""
        X, functional = part.X, part.functional
        if part.is_movable and part.box is not None:
            dim = self.dim - bool(part.sides)
            count = CHECK.points_per_term * math.comb(dim + self.degree, dim)
            X = part.spread(count if part.sides else max(count, CHECK.points), seed=1)
            functional = part.at(X)
        elif part.is_movable:
            more = torch.cat([X, sum_of(neighbours(X, 2 * self.dim)) / 2])
            more = more[:: 1 + len(more) // (CHECK.points_per_term * CHECK.terms[1])]
            with suppress(ValueError):  # a midpoint may lie outside, where a coefficient fails
                X, functional = more, part.at(more)
        return X, map_tensors(functional, Tensor.detach)

    def _weights(self, rows: Functional) -> tuple[Tensor, Tensor]:
        """Factors that free the rows of their units and weigh each part alike; and ``spikes``."""
        orders = self.widths.new_tensor([term.atom.order for term in rows.terms()])
        factors = [torch.as_tensor(term.coefficient).to(orders).flatten() for term in rows.terms()]
        sizes = torch.stack([factor.abs().expand(rows.size()) for factor in factors], -1)
        sizes = sizes * ((2 / self.widths) ** orders).prod(-1)
        size, leading = sizes.sum(-1), sizes[:, orders.sum(-1) == orders.sum(-1).max()].sum(-1)
        leading = leading.maximum(leading.median())
        is_spike = (size / leading > CHECK.spike * (size / leading).median()) & (leading > 0)
        weights = (1 / size).where(size > 0, 0.0) / len(size) ** 0.5
        return weights, (1 / leading).where(is_spike, 0.0) / len(size)

    def _basis(self, functional: Functional) -> Tensor:
        """The functional of each polynomial, ``[batch] x t x F``."""
        return functional.apply(
            lambda atom, _: chebyshev(atom, self.bounds, self.degree).unsqueeze(-2), 1
        )

    def rises(self) -> tuple[bool, bool]:
        """Whether the last sixth of the degrees raised the gain, and whether the one before did."""
        step = max(self.degree // 6, 2)
        sizes = (math.comb(self.dim + max(self.degree - k * step, 0), self.dim) for k in (1, 2))
        lower, lowest = (torch.linalg.matrix_norm(self._amplifier[:n, :n], 2).item() for n in sizes)
        return self.gain > CHECK.rising * lower, lower > CHECK.rising * lowest

    def refuse_if_undetermined(self) -> None:
        """A well-posed problem's gain settles as the degree rises; otherwise it has no bound.

        A wave's gain rises once, when the degree first resolves it, and growth's rises steadily.
        """
        if self.gain <= CHECK.amplified:
            return
        last, before = self.rises()
        steady = before and not self.is_limited  # gaps between a user's points make it rise too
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
        degree = min(
            self.degree, _degree(self.dim, min(CHECK.mean_share * rows, rows - CHECK.spare))
        )
        size = math.comb(self.dim + degree, degree)
        return ChebyshevMean(degree, self.bounds, self.inverse[:size, :size])


def _degree(dim: int, terms: float) -> int:
    """The largest degree with at most this many polynomials in ``dim`` inputs."""
    return sum(math.comb(dim + p, p) <= terms for p in range(1, CHECK.degree + 1))
