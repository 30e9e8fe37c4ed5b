"""A curve or a field, from a fit to a few of its outputs.

The standardised values, or their logarithms, are Z = Z_S A^T + R for the columns S of a skeleton
(Cheng, Gimbutas, Martinsson and Rokhlin, 2005, *On the Compression of Low Rank Matrices*). That is
the kernel B k(x, x') with B = A B_S A^T + B_R. The skeleton is made of real outputs, so its fit has
all that a fit has: families, local errors and tails. The remainder R is interpolated by the same
kernels, so no output is truncated, and its leave-one-out residuals are the loadings of its error.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.jackknife import weights_of_sum
from pn_torch.inference.mixing import POOLED, Derived, Mixing, frame, weights_for
from pn_torch.inference.over_draws import Average, over_draws
from pn_torch.inference.paths import tempered
from pn_torch.inference.posterior import CHUNK, Fitted, Posterior, ceiling, headroom
from pn_torch.inference.quadrature import Quadrature, points_in
from pn_torch.inference.rules import Rule, inner_rule, is_same
from pn_torch.inference.warps import Warp
from pn_torch.measures import BATCHES, Measure
from pn_torch.tensors import EPS, TINY, root_sum_of_squares, sum_of

# The ridges, in standard deviations of the regressors: for the values, and for the residuals.
_RIDGE, _RESIDUAL_RIDGE = 1e-5, 0.05

# An output is unknown with one of the skeleton if that has this share of its largest coefficient.
_MATTERS = 0.1

# The points on which the remainder of a logarithm is summed: first, and if that error matters.
_POINTS = 2**11, 2**14

# Directions of the remainder below this share of the largest are not drawn.
_MINOR = 0.01

# The errors of an integral that no residual shows. They follow the values themselves.
_OF_VALUES = "unseen", "inner sum", "rounding"

# Where a logarithm errs by more than a sample mean, a linear fit so many times better replaces it.
_DECISIVE = 3.0

# exp of a larger number would soon overflow.
_LARGEST_LOG = 690.0


class LowRank(Derived):
    """The belief about ``m`` outputs, of which a skeleton of ``r`` was fitted together.

    Args:
        inner: The belief about the skeleton.
        Y: The ``n x m`` values of all.
        columns: The skeleton's places among them.
        totals: ``m`` labels of outputs that add up to a constant, if there are such.

    Attributes:
        residuals: The ``m x n`` leave-one-out residuals of the standardised values or logarithms.
        basis: The fit's processes, given the skeleton and the directions of the remainder.
    """

    inner: Any

    def __init__(
        self, inner: Any, Y: Tensor, columns: Tensor, totals: Tensor | None = None
    ) -> None:
        super().__init__(inner, Y, columns)
        self.fitted: Fitted = inner.fitted
        self.logarithm, self.totals = bool(self.fitted.signed.any()), totals
        self.signed = torch.full_like(self.origin, self.logarithm, dtype=torch.bool)
        self.sign, self.kept = Y[0].sign(), slice(None)
        Z = (Y - self.origin) / self.unit
        self.matrix = _regression(Z, Z[:, columns], _RIDGE)
        self.depends = self.matrix.abs() >= _MATTERS * self.matrix.abs().amax(-1, keepdim=True)
        self.nearest = self.matrix.abs().argmax(-1)
        if totals is not None:
            self.sums = Y.new_zeros(len(Y.mT)).index_add(0, totals, self.origin)

        latent = Y.abs().log() if self.logarithm else Y
        self.center, self.spread = frame(latent)
        self.inner_spread, Z = self.spread[columns], (latent - self.center) / self.spread
        A = _regression(Z, Z[:, columns], _RIDGE) if self.logarithm else self.matrix
        U, S, Vt = torch.linalg.svd(Z - Z[:, columns] @ A.mT, full_matrices=False)
        held, length = S > EPS * len(Y), len(Y) ** 0.5
        basis = torch.cat([Z[:, columns], length * U[:, held]], -1).mT
        self.coefficients = torch.cat([A, (S[held, None] / length * Vt[held]).mT], -1)
        self.members = [
            Member(_given(own, basis), torch.cat([share, share.mean().expand(int(held.sum()))]))
            for own, share in self.fitted.members
        ]
        self.basis = Fitted(self.members, None, self.members[0].candidate, [])
        left_out = sum_of(share[:, None] * own.left_out.values for own, share in self.members)
        self.residuals, self.skeleton = self.coefficients @ left_out, left_out[: len(columns)]
        self.ceiling = ceiling(latent.mT, self.spread[:, None] * self.residuals)
        if self.logarithm and totals is not None:  # an error that all parts share cancels
            own = self.spread[:, None] * self.residuals
            shared = torch.zeros_like(own).index_add(0, totals, (Y / self.sums[totals]).mT * own)
            self.residuals = (own - shared[totals]) / self.spread[:, None]
        scale = self.fitted.best.left_out.variances.rsqrt()
        self.mixing = _mixing(A, self.depends, self.residuals * scale, self.skeleton * scale)
        self._whole = self.mixing  # which a selection keeps
        self.rise = latent.amax(0) - latent.median(0).values
        self.largest = latent.amax(0)
        self._integrals: deque[tuple[Measure, Belief]] = deque(maxlen=4)

    def on(self, inner: Posterior) -> LowRank:
        return LowRank(inner, self.Y, self.columns, self.totals)

    def or_linear(self, measure: Measure) -> LowRank:
        """The same without the logarithm, if an output's mean is far better known so.

        The fit chose by the skeleton alone. Another output's exponential may still run away.
        """

        def worst(own: LowRank) -> Tensor:
            """The largest error, over that of a sample mean."""
            return (own.integral(measure).stddev()[:, 0] / self.unit).max() * len(self.Y) ** 0.5

        if not self.logarithm or worst(self) <= 1:
            return self
        return linear if _DECISIVE * worst(linear := self.on(self.inner.unwarped)) < 1 else self

    def select(self, rows: list[int]) -> Self:
        new = copy.copy(self)
        new.kept, new.signed, new.mixing = rows, self.signed[rows], self.mixing.rows(rows)  # type: ignore[assignment]
        return new

    def _residuals(self, fitted: Tensor) -> Tensor:
        return (self.residuals * self.fitted.best.left_out.variances.rsqrt()).mT

    def left_out(self, fitted: Tensor) -> Tensor:
        misses = self.spread * self.residuals.mT
        return self.Y * (-misses).exp() if self.logarithm else self.Y - misses

    @property
    def noise(self) -> Tensor:
        typical = (self.inner.noise / self.source[1] ** 2).median()
        return (typical * self.unit.square())[self.kept]

    def _normalized(self, values: Tensor) -> Tensor:
        """``... x m`` values of one sign, scaled so that they have their totals."""
        if self.totals is None:
            return values
        sums = torch.zeros_like(values).index_add(-1, self.totals, values)
        return values * (self.sums[self.totals] / sums[..., self.totals])

    def _basis(self, marginals: list[Any]) -> Tensor:
        """The ``[batch] x t x K`` means of the skeleton and the remainder, from each member's."""
        return sum_of(s[:, None] * own.mean for (_, s), own in zip(self.members, marginals)).mT

    def _believed(self, latent: Tensor, X: Tensor, rows: Any) -> Tensor:
        """``[batch] x t x m`` logarithms, which pass the largest value by the less, the less sure.

        An output that spans many decades, or has its errors from others that do, can run away
        beyond the nodes however well its own largest values are predicted.
        """
        latent, largest = latent.minimum(self.ceiling[rows]), self.largest[rows]
        rise = self.rise[rows]
        beyond = (latent > largest + headroom(torch.full_like(largest, torch.inf), rise)).any(-1)
        if not beyond.any():
            return latent
        with torch.no_grad():
            inner = self.inner.at(X[beyond])
            source, unit = self.inner_spread[:, None] * inner.mean, self.spread[rows, None]
            errors = self._whole.rows(rows)(inner.errors, source, unit)
            doubt = Belief(latent[beyond].mT, errors).stddev().mT.nan_to_num(torch.inf)
        return latent.index_put((beyond,), latent[beyond].minimum(largest + headroom(doubt, rise)))

    def _mean(self, basis: Tensor, X: Tensor, rows: Any) -> Tensor:
        """The ``[batch] x t x m`` values at ``X``."""
        own = slice(None) if self.logarithm and self.totals is not None else rows
        latent = self.center[own] + basis @ (self.spread[own, None] * self.coefficients[own]).mT
        if not self.logarithm:
            return latent
        latent = self._believed(latent, X, own).clamp(-_LARGEST_LOG, _LARGEST_LOG)
        values = self.sign[own] * latent.exp()
        return values if self.totals is None else self._normalized(values)[..., rows]

    def _guess(self, X: Tensor) -> Tensor:
        points = Evaluation(X.unsqueeze(-3))
        return self._mean(self._basis([own(points) for own, _ in self.members]), X, self.kept)

    def mean(self, X: Tensor) -> Tensor:
        return torch.cat([self._guess(x) for x in X.split(max(CHUNK // 16 // self.size, 256))])

    def at(self, X: Tensor) -> Belief:
        inner, mean = self.inner.at(X), self._guess(X).mT
        source, unit = self.inner_spread.unsqueeze(-1), self.spread[self.kept].unsqueeze(-1)
        if self.logarithm:
            source, unit = source * inner.mean, unit * mean
        return Belief(mean, self.mixing(inner.errors, source, unit))

    def expander(
        self, X: Tensor, draws: Tensor, seed: int, steep: bool
    ) -> Callable[[slice], Tensor]:
        center, mean, rest = self.inner.mean(X), self.mean(X), self.mixing.rest
        assert rest is not None
        errors = (draws / center).clamp(TINY, 1 / TINY).log() if self.logarithm else draws - center
        errors = errors / self.inner_spread
        # The remainder errs as the skeleton does, so it is a random mixture of such draws.
        U, S, _ = torch.linalg.svd(rest, full_matrices=False)
        rest = (U * S)[:, S > _MINOR * S[0]]
        pool, random = errors[:POOLED].mT.flatten(0, 1), np.random.default_rng([seed, 2])
        normal = random.standard_normal((len(draws), rest.shape[-1], len(pool))) / POOLED**0.5
        factors = self.spread[self.kept, None] * torch.cat([self.mixing.matrix, rest], -1)
        mean, whole = mean.mT.contiguous(), self.kept == slice(None)

        def expand(some: slice) -> Tensor:
            found = factors @ torch.cat([errors[some].mT, pool.new_tensor(normal[some]) @ pool], -2)
            if not self.logarithm:
                return found.add_(mean).mT
            found = found.clamp_max_(_LARGEST_LOG / 2).exp_() if steep else tempered(found)
            return self._normalized(found.mul_(mean).mT) if whole else found.mul_(mean).mT

        return expand

    def integral(self, measure: Measure) -> Belief:
        found = next((belief for known, belief in self._integrals if is_same(known, measure)), None)
        if found is None:
            self._integrals.append((measure, found := self._integrate(measure)))
        errors = [
            e._replace(
                scale=e.scale[self.kept],
                loadings=None if e.loadings is None else e.loadings[self.kept],
            )
            for e in found.errors
        ]
        weights: Any = found.weights
        return Belief(
            found.mean[self.kept], errors, weights=weights[self.kept], method=found.method
        )

    @torch.no_grad()
    def _integrate(self, measure: Measure) -> Belief:
        """The skeleton's integrals, which are the control variates for the others."""
        inner: Any = self.inner.integral(measure)
        mean, unit = self.combined(inner.mean[:, 0]), self.unit.unsqueeze(-1)

        source, left = self.source[1, :, None], self.Y - self.combined(self.Y[:, self.columns])
        plain = Mixing(self.matrix, self.depends, left.mT / unit / (len(left) * len(source)) ** 0.5)

        def errors(slopes: Tensor) -> list[Error]:
            """From the ``m x n`` derivatives of the standardised means in the latent values."""
            changes = slopes * self.residuals, slopes[self.columns] * self.skeleton
            mixing = _mixing(self.matrix, self.depends, *changes)
            seen = [e for e in inner.errors if e.cause not in (*_OF_VALUES, "draws")]
            found = mixing(seen, source, unit)
            return found + plain([e for e in inner.errors if e.cause in _OF_VALUES], source, unit)

        def of_sums(root: Tensor, drawn: Tensor) -> list[Error]:
            """From roots of the errors of the remainder's own sum: for its points, and of draws."""
            own = next(e for e in inner.errors if e.cause == "draws")
            shared = self.matrix @ (own.scale.nan_to_num(posinf=0) / source * own.loadings)
            both = _error(shared + self.inner.draws_factor * drawn, unit, "draws")
            both = both if own.scale.isfinite().all() else both._replace(scale=torch.inf * unit)
            return [_error(root, unit, "remainder: inner sum"), both]

        if not self.logarithm:
            weights = inner.weights.mean(0).expand_as(self.residuals)
            found = errors(weights)
            rest, *roots = self._remainder(measure, Belief(unit, found).stddev() / unit)
            mean, found = mean + self.unit * rest, found + of_sums(*roots)
            weights = weights_for(mean, self.Y, weights)
            return Belief(mean.unsqueeze(-1), found, weights=weights, method=inner.method)

        def magnitude(X: Tensor) -> Tensor:
            return (self.fitted.mean(X) / self.source[1]).abs().mean(-1)

        for size in _POINTS[int(_POINTS[0] < points_in(measure) <= _POINTS[1]) :]:
            rule = inner_rule(measure, self.fitted.data.X, size, magnitude, seed=3)
            rest, root, slopes = self._summed(rule)
            found = errors(slopes / unit * self.spread[:, None])
            ratios = _error(root, unit, "").scale / Belief(unit, found).stddev()
            if measure.has_draws or ratios.nan_to_num(0).mean() < 0.5:
                break
        drawn = unit.new_zeros(len(unit), BATCHES)
        if measure.has_draws:
            (rest, drawn), root = self._over_draws(measure, magnitude), 0 * root
        rest, found = self.unit * rest, found + of_sums(root, drawn)
        # A mean far below the largest values may be lost among the control's errors.
        mean = torch.where((mean + rest) * self.sign > 0, mean + rest, slopes.sum(-1))
        mean = self._normalized(mean)
        found = [self._balanced(error, mean) for error in found]
        weights = slopes / self.Y.mT * (mean / slopes.sum(-1)).unsqueeze(-1)
        weights = weights.nan_to_num(0, 0, 0)  # that of a value which has all but underflowed
        return Belief(mean.unsqueeze(-1), found, weights=weights, method=inner.method)

    def _remainder(self, measure: Measure, stddev: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its ``m`` standardised integrals, and roots of their errors from a sum and from draws.

        The control variates that serve the skeleton say nothing of it, so it gets its own. They go
        by its directions, which keeps relations. The ``m x 1`` other errors are ``stddev``.
        """
        inner = self.inner
        plain, loadings = _given(inner.plain, self.basis.data.Y.mT), self.coefficients.clone()
        loadings[:, : len(self.columns)] = 0
        own = Quadrature(self.basis, measure, plain, is_same(inner.measure, measure))
        own.sharpen((stddev / loadings).square().nan_to_num(torch.inf).amin(0))
        root = inner.widening * loadings * own.inner_variance.sqrt()
        return loadings @ own.mean, root, loadings @ own.draws_error

    def _left(self, basis: Tensor, X: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Some outputs' ``t x m`` values, and what the skeleton leaves of them, standardised."""
        values, latent = self._mean(basis, X, rows), basis[:, : len(self.columns)]
        latent = self.center[self.columns] - self.fitted.warp.origin + self.inner_spread * latent
        known = (self.fitted.values(latent) - self.source[0]) / self.source[1]
        return values, (values - self.origin[rows]) / self.unit[rows] - known @ self.matrix[rows].mT

    def _over_draws(self, measure: Measure, magnitude: Callable[[Tensor], Tensor]) -> Average:
        """The average of what is left, for a few outputs at a time."""

        def function(rows: slice, X: Tensor) -> Tensor:
            parts = X.split(max(CHUNK // len(self.unit), 16))
            return torch.cat([self._left(self.basis.mean(x), x, rows)[1] for x in parts]).mT

        def rule(batch: Measure, seed: int) -> Rule:
            return inner_rule(batch, self.fitted.data.X, _POINTS[1] // BATCHES, magnitude, seed)

        step = max(16 * CHUNK // max(points_in(measure), _POINTS[1]), 1)
        parts = (partial(function, slice(j, j + step)) for j in range(0, len(self.unit), step))
        found = (over_draws(part, measure, rule) for part in parts)
        return Average(*map(torch.cat, zip(*found)))

    def _balanced(self, error: Error, mean: Tensor) -> Error:
        """An error of the integrals, without its part that would change the totals."""
        if self.totals is None or error.loadings is None or not error.scale.isfinite().all():
            return error
        root, shares = error.scale * error.loadings, mean / self.sums[self.totals]
        sums = torch.zeros_like(root).index_add(0, self.totals, root)
        root = root - shares.unsqueeze(-1) * sums[self.totals]
        scale = root_sum_of_squares(root, -1).unsqueeze(-1)
        return error._replace(scale=scale, loadings=root / scale.clamp_min(TINY))

    def _summed(self, rule: Rule) -> tuple[Tensor, Tensor, Tensor]:
        """The standardised sums of what the skeleton leaves, and a root of their variance.

        Last come the ``m x n`` derivatives of the values' own sums in the logarithms at the nodes.
        """
        size, batches, slopes = len(rule.points), [], 0 * self.residuals
        step = max(min(CHUNK // len(self.unit), CHUNK // 8 // self.size), 16)
        rest = self.unit.new_empty(len(self.unit), size, dtype=torch.float32)
        for rows in map(slice, range(0, size, step), range(step, size + step, step)):
            marginals = [own(Evaluation(rule.points[rows])) for own, _ in self.members]
            basis, weights = self._basis(marginals), rule.weights[rows]
            values, own = self._left(basis, rule.points[rows], slice(None))
            rest[:, rows] = own.mT
            batches.append(weights @ own)
            slopes += weights_of_sum(marginals[:1], (values / self.unit).mT * weights)
        root = torch.cat([rule.error(part.double()) for part in rest.split(256)])
        return sum_of(batches), root, self.unit.unsqueeze(-1) * slopes


def _given(candidate: Candidate, values: Tensor) -> Candidate:
    """The same process, given ``k x n`` other latent values."""
    hypothesis = copy.copy(candidate.hypothesis)
    hypothesis.values, hypothesis.warp = values, Warp(values.mT, 0.0)
    hypothesis.data = replace(hypothesis.data, Y=values.mT, error=None)
    new = hypothesis(candidate.theta)
    vars(new)["freedom"] = candidate.freedom
    return new


def _error(root: Tensor, unit: Tensor, cause: str) -> Error:
    """That with an ``m x r`` root, in ``m x 1`` units."""
    loadings = torch.nn.functional.normalize(root, eps=TINY) if root.numel() else None
    return Error(unit * root.norm(dim=-1, keepdim=True), None, cause, loadings)


def _regression(Y: Tensor, X: Tensor, ridge: float) -> Tensor:
    """The ``m x r`` coefficients of ``n x m`` columns on ``n x r`` others."""
    U, S, Vt = torch.linalg.svd(X, full_matrices=False)
    return Y.mT @ (U * S / (S.square() + ridge**2 * S.square().mean() + TINY)) @ Vt


def _mixing(matrix: Tensor, depends: Tensor, residuals: Tensor, skeleton: Tensor) -> Mixing:
    """That which explains ``m x n`` residuals by the ``r x n`` ones of the skeleton.

    It starts from the values' own ``matrix``. What that leaves may still follow the skeleton, as
    its noise does, and would count twice if it were taken for independent.
    """
    rest = residuals - matrix @ skeleton
    change = _regression(rest.mT, skeleton.mT, _RESIDUAL_RIDGE * len(skeleton) ** 0.5)
    rest = (rest - change @ skeleton) / skeleton.norm().clamp_min(TINY**0.5)
    return Mixing(matrix + change, depends, rest)
