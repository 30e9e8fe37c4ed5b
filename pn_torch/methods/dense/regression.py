"""A regression of all rows of a long table, in time and memory linear in their number.

The fit has seen M of the n rows, the centres. What its mean leaves of all n values is regressed on
the kernel's functions at the centres. The integral of the two is a rule with weights w. Source:
Rasmussen and Williams, *Gaussian Processes for Machine Learning*, Section 8.3.1.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.families.nugget import NuggetKernel
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import Conditioned, ConditionedMarginal, Observation
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import ROUNDING_FLOOR
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.inference.candidate import Candidate
from pn_torch.measures import Measure
from pn_torch.tensors import TINY

# Rows at a time, and the points on each side at which the rule's error is measured.
_CHUNK, _PROBES = 512, 512

# The normal equations are symmetric, so only their lower blocks of this size are summed.
_BLOCK = 256

# A few values set apart may be fewer than their mass deserves, so the largest counts so many times
# more. That is about what the upper limit for a Poisson count asks.
_UNLUCKY = 4.0

# This share of the prior variance is too small to tell from rounding in the normal equations.
_NUGGET = 1e-12


class Weights(NamedTuple):
    """The rule for one integral.

    Attributes:
        weights: The ``n`` weights.
        sampling: The ``k`` sums of the squares of weight times residual, which is the variance if
            the residuals are independent, whatever the kernel.
        gain: The variance of this rule under the GP, over that of the centres' own.
        discretization: The ``k`` variances from a measure that has no closed form.
        residuals: What is left of the ``n x k`` values.
        regressed: Whether the weights are the regression's, which those residuals then allow for.
    """

    weights: Tensor
    sampling: Tensor
    gain: Tensor
    discretization: Tensor
    residuals: Tensor
    regressed: bool


class Regression:
    """That of ``n x k`` values, in the latent units of the fit ``plain`` to the centres.

    Args:
        plain: An ordinary GP, given the centres.
        X: All ``n x d`` nodes.
        Y: Their values.
        error: The ``n x k`` known standard deviations of the values.
        centres: A mask of the rows that ``plain`` has seen.
        apart: ``n x k`` flags for values that no kernel follows. Only the integrals take them.

    Attributes:
        noise: The ``n`` noise variances at unit scale, known and learnt.
        process: ``plain``, with any nugget as noise, so that its mean does not leap at a centre.
    """

    @torch.no_grad()
    def __init__(
        self, plain: Candidate, X: Tensor, Y: Tensor, error: Tensor, centres: Tensor, apart: Tensor
    ) -> None:
        self.apart = apart
        self.plain, self.X, self.centres, own = plain, X, centres, plain.hypothesis
        self.values, self.process = own.warp.latent(Y), plain.process
        self.noise = ((error / own.warp.unit).square() / plain.scale).amax(-1) + plain.process.noise
        prior: Any = self.process.base
        self.nugget: Any = 0.0
        if isinstance(kernel := prior.kernel, NuggetKernel):
            self.nugget = kernel.nugget
            seen = Observation(own.observed, own.values, plain.noise + self.nugget, False)
            smooth = Prior(kernel.base_kernel, prior.mean, prior.dim, prior.noise)
            self.process = Conditioned(smooth, seen)

    def at(self, X: Tensor) -> ConditionedMarginal:
        """The fit to the centres, at ``[batch] x t x d`` points."""
        return self.process(self.plain.family.pull(Evaluation(X)))

    def _chunks(self) -> Iterator[tuple[slice, ConditionedMarginal]]:
        for start in range(0, len(self.X), _CHUNK):
            yield (rows := slice(start, start + _CHUNK)), self.at(self.X[rows])

    def misses(self) -> Tensor:
        """What the fit to the centres leaves of the ``n x k`` values."""
        return self.values - torch.cat([at.mean.mT for _, at in self._chunks()])

    def change(self, at: ConditionedMarginal) -> Tensor:
        """What all rows add to its ``[batch] x k x t`` means."""
        added = _both(at).mT @ self._solved[1]
        return added.mT if added.ndim == 2 else added[..., 0, :, :].mT

    def variances(self, at: ConditionedMarginal) -> tuple[Tensor, Tensor]:
        """The regression's own at unit scale, and that of what its functions cannot express."""
        features = self._features(at.observed_cross, at.before.basis)
        gap = at.prior_variance - features[..., : len(self._factor), :].square().sum(-2)
        return solve_triangular(self._solved[0], features).square().sum(-2), gap.relu()

    @cached_property
    def _factor(self) -> Tensor:
        centres = self.process.observed
        return cholesky(centres.cross(centres), noise=_NUGGET * centres.prior_variance)

    @cached_property
    def _probed(self) -> list[int]:
        return np.random.default_rng(0).choice(len(self.X), _PROBES, len(self.X) < _PROBES).tolist()

    @cached_property
    def _gap(self) -> Tensor:
        """The share of a value's prior variance that the centres' functions cannot express."""
        at = self.at(self.X[self._probed])
        explained = solve_triangular(self._factor, at.observed_cross).square().sum(0)
        return (1 - explained / at.prior_variance).mean().clamp_min(_NUGGET)

    @property
    def variance(self) -> Tensor:
        """That which it expects of a residual, at unit scale."""
        prior = self.process.observed.prior_variance.mean()
        return self.noise.mean() + self.nugget + self._gap * prior

    def _variances(self, rows: slice, at: ConditionedMarginal) -> Tensor:
        return self.noise[rows] + self.nugget + self._gap * at.prior_variance

    def _features(self, cross: Tensor, basis: Tensor) -> Tensor:
        """``(M + p) x c`` features, of which the first ``M`` have standard normal coefficients."""
        return torch.cat([solve_triangular(self._factor, cross), basis.mT], -2)

    @cached_property
    @torch.no_grad()
    def _solved(self) -> tuple[Tensor, Tensor]:
        """The root of the normal equations, and the ``(M + p) x k`` coefficients."""
        size, count = len(self._factor), len(self._factor) + self.process.observed.basis.shape[-1]
        matrix = (torch.arange(count).to(self.X) < size).to(self.X).diag()
        moments = matrix.new_zeros(count, self.values.shape[-1])
        for rows, at in self._chunks():
            root = self._variances(rows, at).rsqrt()
            features = self._features(at.observed_cross, at.before.basis).mul_(root)
            for start in range(0, count, _BLOCK):
                stop = start + _BLOCK
                matrix[start:stop, :stop].addmm_(features[start:stop], features[:stop].mT)
            misses = (self.values[rows] - at.mean.mT) * ~self.apart[rows]
            moments.addmm_(features, misses * root.unsqueeze(-1))
        root = cholesky(matrix.tril() + matrix.tril(-1).mT, tries=MAX_TRIES)
        return root, self._coefficients(root, moments)

    def _coefficients(self, root: Tensor, right: Tensor) -> Tensor:
        """The solution of the normal equations, on the kernel's own functions and the basis."""
        solved, size = torch.cholesky_solve(right, root), len(self._factor)
        return torch.cat([solve_triangular(self._factor, solved[:size], True), solved[size:]])

    @torch.no_grad()
    def rule(self, integral: Functional, measure: Measure, given: Tensor | None = None) -> Weights:
        """That for the ``integral`` against a ``measure``, on the family's coordinates.

        ``n`` weights for what the centres' fit leaves may be ``given``, in the regression's place.
        """
        n, own, solver = len(self.X), self.process(integral), self.process.solver
        target, (root, coefficients) = own.before, self._solved
        wanted = self._coefficients(root, self._features(own.observed_cross, target.basis))
        probes = self.at(torch.cat([measure.sample(_PROBES, seed=1), self.X[self._probed]]))
        weights, residuals = self.X.new_zeros(n), self.values.clone()
        # The covariances of the integral less the rule, and its basis.
        cross, basis = own.observed_cross[:, 0], target.basis[0]
        probed = probes.before.cross(target)[:, 0]
        for rows, at in self._chunks():
            fitted = _both(at).mT @ torch.cat([wanted, coefficients], -1)
            w = fitted[:, 0] / self._variances(rows, at) if given is None else given[rows]
            weights[rows] = w
            residuals[rows] -= at.mean.mT + fitted[:, 1:] * (given is None)
            cross, basis = cross - at.observed_cross @ w, basis - w @ at.before.basis
            probed = probed - probes.before.cross(at.before) @ w

        left = solver.project(cross.unsqueeze(-1), basis.unsqueeze(0))
        # The variance is the integral less the rule, applied to its own covariance with f. The
        # exact sum has n^2 terms, so it is sampled, and its standard error is added.
        under_measure, at_rows = (probed - probes.projection.reduction(left)[:, 0]).chunk(2)
        at_rows = n * weights[self._probed] * at_rows
        doubt = ((under_measure.var() + at_rows.var()) / _PROBES).sqrt()
        variance = (under_measure.mean() - at_rows.mean()).clamp_min(0) + doubt
        variance = variance + weights.square() @ (self.noise + self.nugget)
        variance = variance + ROUNDING_FLOOR * target.prior_variance[0] + TINY
        # A centre has a function of its own, which would hide its residual.
        misses = residuals * (n / (n - len(self._factor)))
        misses[self.centres] = self.plain.left_out.values.mT
        squares = (weights.unsqueeze(-1) * misses).square()
        sampling = squares.sum(0) + _UNLUCKY * (squares * self.apart).amax(0)
        weights[self.centres] += solver.weights(left)[0]
        gain = variance / own.model_variance.flatten()[0]
        discretization = own.sampling_error.square().sum(-1)[..., 0]
        return Weights(weights, sampling, gain, discretization, residuals, given is None)


def _both(at: ConditionedMarginal) -> Tensor:
    """The ``[batch] x (M + p) x t`` values of the kernel's functions and of the basis."""
    return torch.cat([at.observed_cross, at.before.basis.mT], -2)
