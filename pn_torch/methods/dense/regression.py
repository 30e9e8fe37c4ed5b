"""The integral from a table that is too long to solve, in time and memory linear in its rows.

The fit has seen M of the n rows, the centres. All n values are regressed on the kernel's functions
at the centres, and that regression is integrated: a rule with weights w. Whatever the rule misses,
the centres' own posterior adds. Source: Rasmussen and Williams, *Gaussian Processes for Machine
Learning*, Section 8.3.1.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.process import ROUNDING_FLOOR, Marginal
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.errors import Belief, Error
from pn_torch.tensors import TINY, sum_of

# Rows at a time, and the points on each side at which the rule's error is measured.
_CHUNK, _PROBES = 2048, 512

# This share of the prior variance is too small to tell from rounding in the normal equations.
_NUGGET = 1e-12

# The errors that more rows between the same outermost nodes lower.
_BETWEEN = ("model", "allowance", "members", "bias")

# A regression is not used if its variance is so many times that of its centres' own rule.
_WORSE = 1.5


class _Rows(NamedTuple):
    """``c`` rows: their prior, ``M x c`` covariance with the centres, and ``c x k`` residuals."""

    rows: slice
    prior: Marginal
    cross: Tensor
    residuals: Tensor


class Regression:
    """The rule for ``n x k`` values, in the latent units of the fit ``plain`` to the centres.

    Args:
        plain: An ordinary GP, given the centres.
        X: All ``n x d`` nodes.
        Y: Their values.
        error: The ``n x k`` known standard deviations of the values.
        centres: A mask of the rows that ``plain`` has seen.

    Attributes:
        weights: The ``n`` weights.
        sampling: The ``k`` sums of the squares of weight times residual, which is the variance if
            the residuals are independent, whatever the kernel.
        gain: The variance of this rule under the GP, over that of the centres' own.
        discretization: The ``k`` variances from a measure that has no closed form.
    """

    @torch.no_grad()
    def __init__(self, plain: Candidate, X: Tensor, Y: Tensor, error: Tensor, centres: Tensor):
        self.plain, self.X, warp = plain, X, plain.hypothesis.warp
        family: Any = plain.family
        self.prior, self.centres = plain.process.base, plain.process.observed
        self.values = warp.latent(Y)
        self.noise = ((error / warp.unit).square() / plain.scale).amax(-1) + plain.process.noise
        variances = self.centres.prior_variance
        self.factor = cholesky(self.centres.cross(self.centres), noise=_NUGGET * variances)
        self.target = self.prior(family.over(family.chart.space))
        own = plain.process.update(self.target)
        self.discretization = own.sampling_error.square().sum(-1)[..., 0]

        self.probed = np.random.default_rng(0).choice(len(X), _PROBES, replace=False).tolist()
        draws = family.chart.measure.sample(_PROBES, seed=1)
        self.probes = plain(Evaluation(torch.cat([draws, X[self.probed]])))
        explained = solve_triangular(self.factor, self.probes.observed_cross[:, _PROBES:])
        gaps = 1 - explained.square().sum(0) / self.probes.prior_variance[_PROBES:]
        #: The share of a value's prior variance that the centres' functions cannot express.
        self.gap = gaps.mean().clamp_min(_NUGGET)

        variance = self._apply(self._solve(), centres)
        self.gain = variance / own.model_variance.flatten()[0]

    def _chunks(self) -> Iterator[_Rows]:
        for start in range(0, len(self.X), _CHUNK):
            rows = slice(start, start + _CHUNK)
            at = self.plain(Evaluation(self.X[rows]))
            yield _Rows(rows, at.before, at.observed_cross, self.values[rows] - at.mean.mT)

    def _variances(self, chunk: _Rows) -> Tensor:
        return self.noise[chunk.rows] + self.gap * chunk.prior.prior_variance

    def _features(self, cross: Tensor, basis: Tensor) -> Tensor:
        """``(M + p) x c`` features, of which the first ``M`` have standard normal coefficients."""
        return torch.cat([solve_triangular(self.factor, cross), basis.mT])

    def _solve(self) -> Tensor:
        """Coefficients on the centres and the basis: for the weights, then for each residual."""
        target, size = self.target, len(self.factor)
        wanted = self._features(self.centres.cross(target), target.basis)
        matrix = (torch.arange(len(wanted)).to(wanted) < size).to(wanted).diag()
        moments = wanted.new_zeros(len(wanted), self.values.shape[-1])
        for chunk in self._chunks():
            root = self._variances(chunk).rsqrt()
            features = self._features(chunk.cross, chunk.prior.basis).mul_(root)
            matrix.addmm_(features, features.mT)
            moments.addmm_(features, chunk.residuals * root.unsqueeze(-1))
        solved = torch.cholesky_solve(
            torch.cat([wanted, moments], -1), cholesky(matrix, tries=MAX_TRIES)
        )
        return torch.cat([solve_triangular(self.factor, solved[:size], True), solved[size:]])

    def _apply(self, coefficients: Tensor, centres: Tensor) -> Tensor:
        """Set the weights and the sampling variance, and return the GP's variance of the rule."""
        n, size = len(self.X), len(self.factor)
        self.weights, squares = self.X.new_zeros(n), self.X.new_zeros(self.values.shape[-1])
        # The covariances of the integral less the rule, and its basis.
        cross, basis = self.centres.cross(self.target)[:, 0], self.target.basis[0]
        probed = self.probes.before.cross(self.target)[:, 0]
        for chunk in self._chunks():
            fitted = torch.cat([chunk.cross.mT, chunk.prior.basis], -1) @ coefficients
            w = self.weights[chunk.rows] = fitted[:, 0] / self._variances(chunk)
            squares += w.square() @ (chunk.residuals - fitted[:, 1:]).square()
            cross, basis = cross - chunk.cross @ w, basis - w @ chunk.prior.basis
            probed = probed - self.probes.before.cross(chunk.prior) @ w
        self.sampling = squares * (n / (n - size)) ** 2

        solver = self.plain.process.solver
        left = solver.project(cross.unsqueeze(-1), basis.unsqueeze(0))
        # The variance is the integral less the rule, applied to its own covariance with f. The
        # exact sum has n^2 terms, so it is sampled, and its standard error is added.
        under_measure, at_rows = (probed - self.probes.projection.reduction(left)[:, 0]).chunk(2)
        at_rows = n * self.weights[self.probed] * at_rows
        doubt = ((under_measure.var() + at_rows.var()) / _PROBES).sqrt()
        variance = (under_measure.mean() - at_rows.mean()).clamp_min(0) + doubt
        variance = variance + self.weights.square() @ self.noise
        self.weights[centres] += solver.weights(left)[0]
        return variance + ROUNDING_FLOOR * self.target.prior_variance[0] + TINY


class AllRows:
    """Maps the belief about the integrals from the centres to that from all rows.

    Its arguments are those of :class:`Regression`.
    """

    def __init__(self, plain: Candidate, X: Tensor, Y: Tensor, error: Tensor, centres: Tensor):
        self.arguments = plain, X, Y, error, centres
        self.warp, self.centres = plain.hypothesis.warp, centres

    @cached_property
    def rule(self) -> Regression:
        return Regression(*self.arguments)

    def __call__(self, belief: Belief) -> Belief:
        rule, unit = self.rule, self.warp.unit.unsqueeze(-1)
        if rule.gain > _WORSE:  # it extrapolates far, which the centres alone do better
            weights = unit.new_zeros(len(unit), len(self.centres))
            weights[:, self.centres] = belief.weights  # type: ignore[assignment]
            return Belief(belief.mean, belief.errors, weights=weights)
        errors = [
            e.times(rule.gain.sqrt()) if e.cause.endswith(_BETWEEN) else e for e in belief.errors
        ]
        between = sum_of((e.scale / unit).square() for e in errors if e.cause.endswith(_BETWEEN))
        rest = (rule.sampling - between[:, 0]).relu() + rule.discretization
        errors.append(Error(unit * rest.sqrt().unsqueeze(-1), None, "rows", errors[-1].loadings))
        mean = self.warp.values(rule.weights @ rule.values).unsqueeze(-1)
        return Belief(mean, errors, weights=rule.weights.expand(len(unit), -1))
