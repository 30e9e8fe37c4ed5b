"""A Gaussian process that is given derivatives first, and then values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.families.gradients.kernel import DifferentiableKernel, RoughKernel, rows_beside
from pn_torch.families.gradients.sample import Derivatives, Sample
from pn_torch.functionals import Atom, Functional
from pn_torch.gp.conditioned import Conditioned, ConditionedMarginal, Observation, Residuals
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal, Process, Updated
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.gp.solvers.dense import Fit
from pn_torch.measures import Empirical
from pn_torch.tensors import TINY


def joint_covariance(kernel: DifferentiableKernel, Z: Tensor, seen: Derivatives) -> Tensor:
    """That of the derivatives, followed by the values at ``Z``."""
    cross = kernel.with_derivatives(Z, seen)
    upper = torch.cat([kernel.of_derivatives(seen), cross.mT], -1)
    return torch.cat([upper, torch.cat([cross, kernel.forward(Z, Z)], -1)])


class GivenGradients(Process):
    """``k`` functions with one kernel and unknown constants, given the derivatives ``seen``.

    Attributes:
        factor: The ``N x N`` Cholesky factor of their covariance.
        whitened: Their ``N x k`` values, solved by it.
    """

    num_outputs = 1

    def __init__(
        self, kernel: DifferentiableKernel, sample: Sample, seen: Derivatives, noise: Tensor
    ) -> None:
        self.kernel, self.sample, self.seen = kernel, sample, seen
        self.dim, self.noise = sample.Z.shape[-1], noise
        self.prior = Prior(kernel, PolynomialMean(), self.dim, noise)
        self.factor = cholesky(kernel.of_derivatives(seen))
        self.whitened = solve_triangular(self.factor, seen.of(sample.gradients))

    def __call__(self, functional: Functional) -> _GivenGradientsMarginal:
        return _GivenGradientsMarginal(self, self.prior(functional))

    def innovations(self, noise: Tensor) -> Residuals:
        """Each value but the first, less its prediction from the nodes before it.

        Their product of densities is to this process what the marginal likelihood is to one of
        values alone: it judges predictions at points whose gradient is not known either.

        Args:
            noise: The values' ``n`` further noise variances.
        """
        sample, seen, N = self.sample, self.seen, len(self.factor)
        matrix = joint_covariance(self.kernel, sample.Z, seen)
        scale = matrix.diagonal().clone()
        matrix.diagonal()[N:] += noise + self.noise
        data = torch.cat([seen.of(sample.gradients), sample.values.mT])
        # Differences from the first value are free of the unknown constant.
        first, places = N + sample.order[0], sample.order.argsort()
        for array in (matrix, matrix.mT, data):
            array[N:] -= array[first].clone()
        later = (2 * places[seen.rows] + 1).repeat_interleave(seen.directions.shape[1])
        rows = torch.cat([later, 2 * places]).argsort(stable=True)[1:]
        factor = cholesky(matrix[rows][:, rows], scale[rows])
        pivots, is_value = factor.diagonal(), rows >= N
        errors = solve_triangular(factor, data[rows]).mT * pivots
        return Residuals(errors[:, is_value], pivots[is_value].square())


def _applied(functional: Functional, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Values, or sums of them, of a map from ``t x d`` to ``t x F``, as ``[batch] x t x F``."""

    def of(atom: Atom, _: Tensor) -> Tensor:
        if isinstance(atom.measure, Empirical):
            return (atom.measure.weights @ function(atom.measure.points)).view(1, 1, -1)
        found = function(atom.X.flatten(end_dim=-2))
        return found.unflatten(0, (*atom.X.shape[:-1], 1))

    return functional.apply(of, 1)


def _by_function(values: Tensor) -> Tensor:
    """``[batch] x t x k`` as ``[batch] x t``, where the last of the batch holds the functions."""
    return values.mT if values.ndim == 2 else values.mT.squeeze(-3)


class _GivenGradientsMarginal(Updated):
    process: GivenGradients

    @cached_property
    def with_derivatives(self) -> Tensor:
        """``[batch] x N x t`` prior covariances."""
        kernel, seen = self.process.kernel, self.process.seen
        return _applied(self.functional, lambda Z: kernel.with_derivatives(Z, seen)).mT

    @cached_property
    def explained(self) -> Tensor:
        return solve_triangular(self.process.factor, self.with_derivatives)

    @cached_property
    def mean(self) -> Tensor:
        trend = _applied(self.functional, self.process.sample.trend)
        return _by_function(trend + self.explained.mT @ self.process.whitened)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self.before.cross(None) - self.explained.square().sum(-2)
        assert isinstance(other, _GivenGradientsMarginal)
        return self.before.cross(other.before) - self.explained.mT @ other.explained


class GivenBoth(Conditioned):
    """Such a process, given the values at its sample's nodes too.

    To leave out a value is to leave out its node's derivatives with it. They would otherwise give
    it away, and its residual would say nothing of the error at a new point.

    Args:
        base: The process.
        observation: The values.
        refitted: Residuals for which the metric was found again, in place of its own.
    """

    base: GivenGradients
    observed: _GivenGradientsMarginal

    def __init__(
        self, base: GivenGradients, observation: Observation, refitted: Residuals | None = None
    ) -> None:
        super().__init__(base, observation)
        self.observation, self.refitted = observation, refitted

    @cached_property
    def rough(self) -> Conditioned:
        """A rough process that is given the values alone."""
        prior = Prior(RoughKernel(self.base.kernel.own), PolynomialMean(), self.dim, self.noise)
        return Conditioned(prior, self.observation)

    def update(self, before: Marginal) -> ConditionedMarginal:
        return _GivenBothMarginal(self, before)

    @cached_property
    def regression(self) -> Tensor:
        """The ``N x n`` weights with which the derivatives predict the values."""
        return solve_triangular(self.base.factor, self.observed.explained, transposed=True)

    @cached_property
    def _of_values(self) -> Fit:
        return self.solver.fit(self.residual.unsqueeze(-1))

    @cached_property
    def fit(self) -> Fit:
        """With the scale of the leave-one-out residuals, since predictions are what it is for."""
        residuals, variances = self.leave_one_out()
        squares = (residuals.square() / variances).mean(-1, keepdim=True)
        return self._of_values._replace(quadratic=self.solver.dof * squares)

    @cached_property
    def dual(self) -> Tensor:
        """``(N + n) x k``: the joint precision times the derivatives and the values."""
        base, own = self.base, self._of_values.dual[..., 0].mT
        rest = base.whitened - self.observed.explained @ own
        return torch.cat([solve_triangular(base.factor, rest, transposed=True), own])

    def _root(self) -> Tensor:
        """R, such that R^T R is the joint precision with the constant integrated out."""
        factor, solver = self.base.factor, self.solver
        N, n = self.regression.shape
        eye = torch.eye(n).to(factor)
        own, basis = solver.whiten(eye), torch.nn.functional.normalize(solver.whitened_basis, dim=0)
        own = own - basis @ (basis.mT @ own)
        root = factor.new_zeros(N + n, N + n)
        root[:N, :N] = solve_triangular(factor, torch.eye(N).to(factor))
        root[N:] = own @ torch.cat([-self.regression.mT, eye], -1)
        return root

    @cached_property
    def _owners(self) -> Tensor:
        """The node of each derivative."""
        return self.base.seen.rows.repeat_interleave(self.base.seen.directions.shape[1])

    @cached_property
    @torch.no_grad()
    def _left_out(self) -> Residuals:
        root, sample, seen, N = self._root(), self.base.sample, self.base.seen, len(self._owners)
        # Each node's residual is a . (R y) / |a|^2, where a is the part of its value's column of R
        # that the columns of its derivatives do not span.
        parts = root[:, N:].mT.clone()
        own = torch.linalg.qr(root[:, :N].mT.unflatten(0, (len(seen.rows), -1)).mT)[0]
        parts[seen.rows] -= (own @ (own.mT @ parts[seen.rows].unsqueeze(-1)))[..., 0]
        variances = 1 / parts.square().sum(-1).clamp_min(TINY**0.5)
        weights = variances.unsqueeze(-1) * parts @ root
        data = torch.cat([seen.of(sample.gradients), sample.values.mT])
        # The plane was fitted to the node's gradient too, which in many inputs hides a bias.
        planes = weights @ torch.cat([seen.directions.flatten(0, 1), sample.Z])
        tilts = sample.gradients * ~sample.open / (sample.known.sum(0) - 1).clamp_min(1)
        return Residuals((weights @ data).mT + (tilts * planes).sum(-1), variances)

    def leave_one_out(self) -> Residuals:
        return self.refitted or self._left_out

    def leave_groups_out(self, groups: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        root, N = self._root(), len(self._owners)
        for nodes in groups:
            rows = torch.cat([torch.isin(self._owners, nodes).nonzero()[:, 0], N + nodes])
            block = root[:, rows].mT @ root[:, rows]
            inverse = torch.cholesky_inverse(cholesky(block, tries=MAX_TRIES))[-len(nodes) :]
            yield (inverse @ self.dual[rows]).mT, inverse[:, -len(nodes) :]

    @cached_property
    def _on_slopes(self) -> Tensor:
        """The derivatives' part of :attr:`dual`, as ``n d x k`` factors of partial derivatives."""
        seen, (n, d), k = self.base.seen, self.base.sample.Z.shape, self.dual.shape[-1]
        own = seen.directions.mT @ self.dual[:-n].view(len(seen.rows), -1, k)
        return own.new_zeros(n, d, k).index_copy(0, seen.rows, own).flatten(0, 1)

    def mean_at(self, Z: Tensor) -> Tensor:
        """The ``t x k`` means, in O(n d) each."""
        sample = self.base.sample

        def part(z: Tensor) -> Tensor:
            values, slopes = self.base.kernel.with_slopes(z, sample.Z)
            return values @ self.dual[-len(sample.Z) :] + slopes.flatten(1) @ self._on_slopes

        found = torch.cat([part(z) for z in Z.split(rows_beside(sample.Z))])
        return found + sample.trend(Z) + self._of_values.coefficients[:, 0, 0]


class _GivenBothMarginal(ConditionedMarginal):
    """Only a variance pays for a solve with the derivatives' factor.

    The weights on the values are large, and cancel against those on their own gradients. So they
    do not say what a node stands for, and a jackknife takes those of a rough process instead.
    """

    process: GivenBoth
    before: _GivenGradientsMarginal

    @cached_property
    def mean(self) -> Tensor:
        return _by_function(_applied(self.functional, self.process.mean_at))

    @cached_property
    def linear(self) -> ConditionedMarginal:
        return self.process.rough(self.functional)

    @property
    def weights(self) -> Tensor:
        return self.linear.weights
