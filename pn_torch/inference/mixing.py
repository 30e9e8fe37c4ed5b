"""Outputs that are linear combinations of those that were fitted, and their errors."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pn_torch.inference.combined import SideBySide
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import ANCHORS, Posterior
from pn_torch.measures import Measure
from pn_torch.tensors import EPS, TINY, root_sum_of_squares, sum_of

# Draws come so many numbers at a time.
_AT_ONCE = 2**20

#: The least number of draws of the fitted outputs, from which those of a remainder are mixed.
POOLED = 16


class Mixing(NamedTuple):
    """The error of output j is sum_c matrix_jc (that of fitted output c), plus a remainder.

    Attributes:
        matrix: ``m x r``.
        depends: ``m x r`` flags for the fitted outputs whose infinite errors carry over.
        rest: ``m x n`` loadings of the remainder. It errs as the fitted outputs do together, in
            the root sum of their squares, times the length of its row.
    """

    matrix: Tensor
    depends: Tensor
    rest: Tensor | None = None

    def rows(self, kept: Any) -> Mixing:
        return Mixing(*(None if part is None else part[kept] for part in self))  # type: ignore[arg-type]

    def __call__(self, errors: Sequence[Error], source: Tensor, unit: Tensor) -> list[Error]:
        """The ``m`` outputs' errors times ``unit``, from the fitted ones over ``source``."""
        causes, found = defaultdict(list), []
        for i, error in enumerate(errors):
            own = error._replace(scale=error.scale / source)
            causes[i if error.loadings is None else error.cause].append(own)
        for parts in causes.values():
            if all(part.marginal is None for part in parts):
                parts = [merged(parts)]
            mixed = list(map(self._mixed, parts))
            if len(parts) > 1:  # different processes, which are as correlated as their loadings
                each = [e._replace(scale=e.stddev().copysign(e.scale)) for e in parts]
                apart = sum_of(error.stddev().square() for error in mixed) + TINY
                factor = self._mixed(merged(each)).scale.abs() / apart.sqrt()
                mixed = [error.times(factor.nan_to_num(1, 1)) for error in mixed]
            found += [error.times(unit) for error in mixed]
        return found

    def _mixed(self, error: Error) -> Error:
        matrix, unknown = self.matrix, ~error.scale.isfinite()
        scale, loadings = error.scale.masked_fill(unknown, 0), error.loadings
        if loadings is not None and loadings.shape[-1] == 1:  # one variable, with a signed shape
            mixed, loadings = matrix @ (loadings * scale), torch.ones_like(matrix[:, :1])
        elif loadings is None:
            rest = 0 if self.rest is None else self.rest.square().sum(-1, keepdim=True)
            mixed = ((matrix.square() + rest) @ scale.square() + TINY).sqrt()
        else:
            flat = scale.detach().transpose(-2, 0).flatten(1)
            typical = flat.square().mean(-1).sqrt().copysign(flat.sum(-1))
            root = matrix * typical @ loadings
            squares = _variances(matrix, loadings, scale)
            apart: Tensor | float = 0.0
            if self.rest is not None:
                apart = self.rest.square().sum(-1, keepdim=True) * scale.square().sum(-2, True)
            squares = squares + apart
            if self.rest is not None and self.rest.shape[-1] == root.shape[-1]:
                root, apart = root + self.rest * typical.norm(), 0.0
            if scale.shape == (len(scale), 1) and not scale.requires_grad:
                squares = root.square().sum(-1, True) + apart  # so a relation has no variance
            mixed = (squares + TINY).sqrt()
            loadings = torch.nn.functional.normalize(root, eps=TINY)
        if unknown.any():
            mixed = mixed.masked_fill(self.depends.to(scale) @ unknown.to(scale) > 0, torch.inf)
        return Error(mixed, error.marginal, error.cause, loadings)


def _variances(matrix: Tensor, loadings: Tensor, scale: Tensor) -> Tensor:
    """|sum_c matrix_jc scale_ct loadings_c|^2, as ``[batch] x m x t``."""
    # A sum of r^2 terms would lose half of the digits where they cancel, so those are added back.
    squares = matrix.square() @ scale.square()
    if not len(rows := ((matrix != 0).sum(-1) > 1).nonzero()[:, 0]):
        return squares
    own = matrix[rows]
    if len(rows) < matrix.shape[-1]:
        root = torch.linalg.qr(loadings.mT).R.mT
        found = ((own.unsqueeze(-2) * scale.mT.unsqueeze(-3)) @ root).square().sum(-1)
    else:
        pairs = (own.unsqueeze(-1) * own.unsqueeze(-2) * (loadings @ loadings.mT)).flatten(-2)
        found = (pairs @ (scale.unsqueeze(-2) * scale.unsqueeze(-3)).flatten(-3, -2)).relu()
    found = found if len(rows) == len(matrix) else squares.index_copy(-2, rows, found)
    return found + EPS * squares


def merged(errors: Sequence[Error]) -> Error:
    """One variable for the errors of one cause, each of which touches outputs of its own."""
    loadings = None if errors[0].loadings is None else sum_of(e.loadings for e in errors)  # type: ignore[misc]
    return Error(sum_of(error.scale for error in errors), None, errors[0].cause, loadings)


def weights_for(mean: Tensor, Y: Tensor, weights: Tensor) -> Tensor:
    """The least change of ``m x n`` weights that keeps their sums, and gives ``n x m`` values
    these ``m`` means."""
    unit = root_sum_of_squares(Y - Y.mean(0), 0).clamp_min(TINY)
    change = (mean - (weights * Y.mT).sum(-1)) / unit
    return weights + ((Y - Y.mean(0)) / unit * change).mT


class Derived(Posterior):
    """A belief about ``m`` outputs, from that about ``r`` of them.

    Attributes:
        inner: The belief about those.
        Y: The ``n x m`` values.
        origin: Their ``m`` means.
        unit: Their ``m`` standard deviations.
        source: The same two for the fitted outputs, as ``2 x r``.
        matrix: The ``m x r`` coefficients of the standardised outputs on the fitted ones.
        depends: ``m x r`` flags for the coefficients that matter.
        nearest: For each output, the fitted one with the largest coefficient.
    """

    matrix: Tensor
    depends: Tensor
    nearest: Tensor

    def __init__(self, inner: Posterior, Y: Tensor, columns: Tensor) -> None:
        self.inner, self.dim, self.size = inner, inner.dim, inner.size
        self.Y, self.columns = Y, columns
        self.origin, self.unit = frame(Y)
        self.source = torch.stack([self.origin, self.unit])[:, columns]

    @property
    def noise(self) -> Tensor:
        return self.unit.square() * (
            self.matrix.square() @ (self.inner.noise / self.source[1] ** 2)
        )

    def combined(self, values: Tensor) -> Tensor:
        """From ``... x r`` values of the fitted outputs to their ``... x m`` combinations."""
        return self.origin + self.unit * (
            (values - self.source[0]) / self.source[1] @ self.matrix.mT
        )

    def select(self, rows: list[int]) -> Self:
        """Some of the outputs, at a cost that does not grow with the number of the others."""
        raise NotImplementedError

    def standardized(self, fitted: Tensor) -> Tensor:
        """``n x m`` standardised leave-one-out residuals, given the ``n x r`` fitted ones."""
        own = torch.nn.functional.normalize(self._residuals(fitted), dim=0, eps=TINY)
        return own * fitted.norm(dim=0)[self.nearest]

    def _residuals(self, fitted: Tensor) -> Tensor:
        return fitted @ self.matrix.mT

    def left_out(self, fitted: Tensor) -> Tensor:
        """The ``n x m`` values as predicted from the others, given the ``n x r`` fitted ones."""
        return self.combined(fitted)

    def expander(
        self, X: Tensor, draws: Tensor, seed: int, steep: bool
    ) -> Callable[[slice], Tensor]:
        """Maps some of ``S x t x r`` draws of the fitted outputs at ``X`` to draws of all."""
        raise NotImplementedError

    @torch.no_grad()
    def paths(
        self, X: Tensor, count: int, seed: int = 0, exact: int = ANCHORS, steep: bool = False
    ) -> Tensor:
        return _whole(paths_in_parts(self, X, count, seed, exact, steep), count)

    def on(self, inner: Posterior) -> Derived:
        """The same outputs, from another belief about the fitted ones."""
        raise NotImplementedError


class Related(Derived):
    """Outputs that are exactly linear combinations of the fitted ones, plus constants.

    Args:
        inner: The belief about ``r`` outputs.
        Y: The ``n x m`` values of all.
        columns: The places of the fitted ones among them.
    """

    def __init__(self, inner: Posterior, Y: Tensor, columns: Tensor) -> None:
        super().__init__(inner, Y, columns)
        Z = (Y - self.origin) / self.unit
        # Multiples that share a fit are all among the columns, and the first stands for them.
        cosines = (Z[:, columns].mT @ Z[:, columns]).abs().triu(1) / len(Z)
        first = (cosines < 1 - 32 * EPS).all(0)
        Q, R = torch.linalg.qr(Z[:, columns[first]])
        matrix = Z.new_zeros(len(Z.mT), len(columns))
        matrix[:, first] = torch.linalg.solve_triangular(R, Q.mT @ Z, upper=True).mT
        matrix[columns] = torch.eye(len(columns)).to(matrix)
        misfit = (Z - Z[:, columns] @ matrix.mT).abs().amax(0, keepdim=True).mT + 64 * EPS
        self.depends = (matrix.abs() > 16 * misfit) | (matrix.abs() == matrix.abs().amax(-1, True))
        self.matrix = matrix * self.depends
        # A multiple keeps its sign if the other does, and its digits where both are small.
        self.nearest = matrix.abs().argmax(-1)
        self.factor = self.matrix.sum(-1) * self.unit / self.source[1, self.nearest]
        offset = (self.origin - self.factor * self.source[0, self.nearest]).abs() / self.unit
        self.multiple = (self.depends.sum(-1) == 1) & (offset < 16 * misfit[:, 0])
        self.signed = inner.signed[self.nearest] & self.multiple
        misfit = (Y - self.combined(Y[:, columns])).abs().amax(0)
        self.rounding = misfit + 2 * EPS * self.origin.abs() * ~self.multiple

    def select(self, rows: list[int]) -> Self:
        new = copy.copy(self)
        new.Y = self.Y[:, rows]
        of_outputs = "origin", "unit", "matrix", "depends", "signed", "nearest", "factor"
        for name in (*of_outputs, "multiple", "rounding"):
            setattr(new, name, getattr(self, name)[rows])
        return new

    def on(self, inner: Posterior) -> Related:
        return Related(inner, self.Y, self.columns)

    def combined(self, values: Tensor) -> Tensor:
        return (self.factor * values[..., self.nearest]).where(
            self.multiple, super().combined(values)
        )

    def mean(self, X: Tensor) -> Tensor:
        return self.combined(self.inner.mean(X))

    def _belief(self, inner: Belief) -> Belief:
        mean, mixing = self.combined(inner.mean.mT).mT, Mixing(self.matrix, self.depends)
        errors = mixing(inner.errors, self.source[1, :, None], self.unit.unsqueeze(-1))
        errors.append(
            Error(self.rounding.unsqueeze(-1).expand_as(mean), cause="relation: rounding")
        )
        return Belief(mean, errors, method=inner.method)

    def at(self, X: Tensor) -> Belief:
        return self._belief(self.inner.at(X))

    def integral(self, measure: Measure) -> Belief | None:
        if (inner := self.inner.integral(measure)) is None:
            return None
        found, weights = self._belief(inner), inner.weights
        if weights is not None:
            shares = self.matrix.abs() / self.matrix.abs().sum(-1, keepdim=True)
            weights = weights_for(found.mean[:, 0], self.Y, shares @ weights)
        return Belief(found.mean, found.errors, weights=weights, method=found.method)

    def expander(
        self, X: Tensor, draws: Tensor, seed: int, steep: bool
    ) -> Callable[[slice], Tensor]:
        return lambda some: self.combined(draws[some])


class Joined(SideBySide):
    """Posteriors side by side, whose draws come from joint draws of all that was fitted."""

    @torch.no_grad()
    def paths(
        self, X: Tensor, count: int, seed: int = 0, exact: int = ANCHORS, steep: bool = False
    ) -> Tensor:
        return _whole(paths_in_parts(self, X, count, seed, exact, steep), count)


def paths_in_parts(
    posterior: Posterior, X: Tensor, count: int, seed: int, exact: int, steep: bool
) -> Iterator[Tensor]:
    """:meth:`Posterior.paths`, a few draws at a time, so that many outputs take little memory."""
    if isinstance(posterior, Limited):
        for draws in paths_in_parts(posterior.latent, X, count, seed, exact, steep):
            yield posterior.atoms(draws)
        return
    step = max(_AT_ONCE // max(len(X) * len(posterior.signed), 1), 1)
    parts = posterior.parts if isinstance(posterior, SideBySide) else [posterior]
    if not any(isinstance(part, Derived) for part in parts):
        step = max(8 * step, POOLED)
        for start in range(0, max(count, 1), step):
            own = seed + (start << 32), exact, steep
            draw = (
                partial(Posterior.paths, posterior)
                if isinstance(posterior, Joined)
                else posterior.paths
            )
            yield draw(X, min(step, count - start), *own)
        return
    fitted = [part.inner if isinstance(part, Derived) else part for part in parts]
    sizes = [len(part.signed) for part in fitted]
    places = torch.arange(sum(sizes), device=X.device).split(sizes)
    inner = SideBySide(list(zip(places, fitted))) if len(parts) > 1 else fitted[0]
    draws = inner.paths(X, max(count, POOLED), seed, exact, steep).split(sizes, -1)
    expanders = [
        part.expander(X, own, seed + i, steep) if isinstance(part, Derived) else own.__getitem__
        for i, (part, own) in enumerate(zip(parts, draws))
    ]
    for start in range(0, max(count, 1), step):
        found = [expand(slice(start, min(start + step, count))) for expand in expanders]
        yield (
            torch.cat(found, -1)[..., posterior.order]
            if isinstance(posterior, SideBySide)
            else found[0]
        )


def _whole(parts: Iterator[Tensor], count: int) -> Tensor:
    """The ``count`` draws of the ``parts``, which are never held twice."""
    first = next(parts)
    whole, start = first.new_empty(count, *first.shape[1:]), 0
    for part in chain([first], parts):
        whole[start : (start := start + len(part))] = part
    return whole


def frame(Y: Tensor) -> tuple[Tensor, Tensor]:
    """The ``m`` means and standard deviations of ``n x m`` values. The latter are never 0."""
    origin = Y.mean(0)
    return origin, (root_sum_of_squares(Y - origin, 0) / len(Y) ** 0.5).clamp_min(TINY**0.95)
