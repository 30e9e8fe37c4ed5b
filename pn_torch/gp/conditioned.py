"""A process given observed functionals."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.gp.process import Marginal, Process, Updated
from pn_torch.gp.solvers.cholesky import MAX_TRIES, check_size, cholesky
from pn_torch.gp.solvers.dense import DenseSolver, Fit, Projection
from pn_torch.tensors import TensorTree, join

# A row whose precision is below this share of its prior precision only fixes the mean.
_NO_PREDICTION = 1e-10


@dataclass(frozen=True, eq=False)
class Observation(TensorTree):
    """Values of a functional's ``n`` components.

    Attributes:
        functional: What was observed.
        values: ``[batch] x n``. ``None`` stands for values not yet seen, which leave the mean
            as it is and shrink the covariance as real ones would.
        noise: ``[batch] x n`` noise variances.
        process_noise: Whether the process's own noise is added to ``noise``.
        noise_covariance: ``[batch] x n x n``, for noise that is correlated.
    """

    functional: Functional
    values: Tensor | None = None
    noise: Tensor | float = 0.0
    process_noise: bool = True
    noise_covariance: Tensor | None = None


class Residuals(NamedTuple):
    """``[batch] x n`` observed values less their predictions from others, and their variances."""

    values: Tensor
    variances: Tensor


class Conditioned(Process):
    """``base`` given an observation, by a dense solve. The base may be any process.

    Attributes:
        base: The process before the observations.
        observed: Their marginal under ``base``.
        solver: The factorisation of their covariance, with the noise.
    """

    def __init__(self, base: Process, observation: Observation) -> None:
        self.base, self.dim = base, base.dim
        self.num_outputs, self.noise = base.num_outputs, base.noise
        self.observed = base(observation.functional)
        covariance, noise, self.residual = _system(self.observed, observation)
        factor = cholesky(covariance, self.observed.prior_variance + noise, noise=noise)
        self.solver = DenseSolver(factor, self.observed.basis)

    def extend(self, observation: Observation) -> Conditioned:
        """The process given ``q`` more components, in O(n^2 q)."""
        added = self.base(observation.functional)
        covariance, noise, residual = _system(added, observation, self.residual.shape[-1])
        new = copy.copy(self)
        vars(new).pop("fit", None)
        new.observed = self.base(Functional.stack(self.observed.functional, added.functional))
        new.residual = join([self.residual, residual], dim=-1, event_dims=1)
        cross, scale = self.observed.cross(added), added.prior_variance + noise
        new.solver = self.solver.extend(cross, covariance, added.basis, scale, noise)
        return new

    @cached_property
    def fit(self) -> Fit:
        """The observed values, solved."""
        return self.solver.fit(self.residual.unsqueeze(-1))

    def log_likelihood(self) -> Tensor:
        """The ``[batch]`` log density of the observed values, with any that ``base`` has seen."""
        earlier = self.base.log_likelihood() if hasattr(self.base, "log_likelihood") else 0.0
        return earlier + self.solver.log_likelihood(self.fit)

    def leave_one_out(self) -> Residuals:
        """What predicting each observation from the others gets wrong, from the one factor.

        With the precision P and a = P y, leaving out the rows g gives the residuals P_gg^-1 a_g
        with the covariance P_gg^-1 (Dubrule, 1983). A row that the unknown mean cannot do without
        has no prediction: its residual is 0 and its variance very large.
        """
        dual, least = self.fit.dual[..., 0], _NO_PREDICTION / self._own_variance()
        precision = self.solver.precision_diagonal()
        variances = 1 / precision.maximum(least)
        return Residuals(dual * variances * (precision > least), variances)

    def leave_groups_out(self, groups: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each group of rows, the residuals of :meth:`leave_one_out` and their covariance."""
        matrix, least = self.solver.precision(), _NO_PREDICTION / self._own_variance()
        for rows in groups:
            block = matrix[..., rows, :][..., rows]
            inverse = torch.cholesky_inverse(cholesky(block, noise=least[rows], tries=MAX_TRIES))
            yield (inverse @ self.fit.dual[..., rows, :])[..., 0], inverse

    def _own_variance(self) -> Tensor:
        """``[batch] x n`` variances of the observations, with their noise."""
        return torch.linalg.vector_norm(self.solver.factor, dim=-1).square()

    def __call__(self, functional: Functional) -> ConditionedMarginal:
        return self.update(self.base(functional))

    def update(self, before: Marginal) -> ConditionedMarginal:
        """The posterior of a marginal of ``base``, which keeps what it has already computed."""
        return ConditionedMarginal(self, before)


def condition(process: Process, observation: Observation) -> Process:
    """``process`` given ``observation``, reusing its factorisation if it has a dense one."""
    if not observation.functional.size(process.num_outputs):
        return process
    if isinstance(process, Conditioned):
        return process.extend(observation)
    return Conditioned(process, observation)


def _system(marginal: Marginal, seen: Observation, earlier: int = 0) -> tuple[Tensor, ...]:
    """An observation's covariance, its noise variances, and its values less their mean."""
    check_size(earlier + marginal.mean.shape[-1], marginal.basis.shape[:-2])
    covariance = marginal.cross(marginal)
    if seen.noise_covariance is not None:
        covariance = covariance + seen.noise_covariance
    noise = marginal.sampling_error.square().sum(-1) + seen.noise
    noise = noise + marginal.noise if seen.process_noise else noise
    batch = np.broadcast_shapes(covariance.shape[:-2], noise.shape[:-1])
    residual = (
        noise.new_zeros(noise.shape[-1]) if seen.values is None else seen.values - marginal.mean
    )
    return covariance.expand(*batch, -1, -1), noise, residual


class ConditionedMarginal(Updated):
    """A functional under a :class:`Conditioned` process."""

    process: Conditioned

    def __init__(self, process: Conditioned, before: Marginal) -> None:
        super().__init__(process, before, max(before.method, process.observed.method))

    @property
    def linear(self) -> ConditionedMarginal:
        """The marginal whose weights say how much each observation stands for."""
        return self

    @cached_property
    def observed_cross(self) -> Tensor:
        """``[batch] x n x t``, the covariance with the observations before they were made."""
        return self.process.observed.cross(self.before)

    @cached_property
    def projection(self) -> Projection:
        """What the observations explain of this functional."""
        return self.process.solver.project(self.observed_cross, self.before.basis)

    @cached_property
    def mean(self) -> Tensor:
        fit = self.process.fit
        if self.observed_cross.ndim > 3 and fit.dual.shape[:-2].numel() == 1:  # fewer calls
            update = (fit.dual.mT @ self.observed_cross).squeeze(-2)
        else:
            update = torch.einsum("...nt,...n->...t", self.observed_cross, fit.dual.squeeze(-1))
        return self.before.mean + (self.before.basis @ fit.coefficients).squeeze(-1) + update

    @property
    def basis(self) -> Tensor:
        return self.process.solver.undetermined(self.before.basis)

    @property
    def noise(self) -> Tensor:
        return self.before.noise

    @cached_property
    def _variances(self) -> Tensor:
        return self.before.cross(None) - self.projection.reduction()

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self._variances
        if other is self and self.projection.explained.shape[-1] == 1:
            return self.cross(None).unsqueeze(-1)  # a batch of 1 x n x 1 products is slow
        assert isinstance(other, ConditionedMarginal)
        return self.before.cross(other.before) - self.projection.reduction(other.projection)

    @property
    def weights(self) -> Tensor:
        new = self.process.solver.weights(self.projection)
        earlier = self.process.observed.weights
        if not earlier.shape[-1]:
            return new
        return join([self.before.weights - new @ earlier, new], dim=-1)
