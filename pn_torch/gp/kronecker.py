"""A separable process given all of its outputs at shared nodes."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.embeddings import discretized
from pn_torch.embeddings.outputs import components
from pn_torch.embeddings.pair import Pair, in_chunks
from pn_torch.functionals import Atom, Block, Evaluation, Functional, block_shape
from pn_torch.gp.constants import CorrelatedMean
from pn_torch.gp.means import PolynomialMean, UnknownMean
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal, Process, Updated
from pn_torch.gp.solvers.cholesky import MAX_DENSE, check_size
from pn_torch.gp.solvers.kronecker import NoiselessKronecker, NoisyKronecker, Targets
from pn_torch.measures import NoExactRule
from pn_torch.tensors import join


def known_part(prior: Prior) -> Prior:
    """``prior`` without its unknown mean, whose basis would be as wide as there are outputs."""
    mean = ZeroMean() if isinstance(prior.mean, UnknownMean) else prior.mean
    return Prior(prior.kernel, mean, prior.dim, prior.noise)


def check_weights(targets: int, values: int) -> None:
    """Refuse a dense matrix of weights that would exhaust memory."""
    if targets * values > MAX_DENSE**2:
        raise ValueError(
            f"The weights of {targets:,} targets on {values:,} values need "
            f"{8e-9 * targets * values:,.1f} GB. Ask for fewer: pn.Integral(measure, output=0)."
        )


def _scalar_basis(mean: Any, atom: Atom) -> Tensor:
    """``[batch] x n x p``: the basis of the unknown mean that each output has for itself."""
    if not isinstance(mean, PolynomialMean):
        return atom.X[..., :0].detach()
    return mean.basis(atom, atom.X.new_zeros(1, 1, dtype=torch.long), 1).squeeze(-2)


def is_separable(prior: Prior, X: Tensor) -> bool:
    """Whether :class:`Kronecker` can condition ``prior`` on the nodes ``X``."""
    mean = prior.mean
    if X.ndim > 2 or prior.kernel.batch_shape or len(components(prior.kernel)) > 1:
        return False
    if not isinstance(mean, PolynomialMean):
        return isinstance(mean, CorrelatedMean) or not isinstance(mean, UnknownMean)
    basis = _scalar_basis(mean, Atom(X, (0,) * prior.dim))
    return not basis.requires_grad and bool(torch.linalg.matrix_rank(basis) == basis.shape[-1])


class Kronecker(Process):
    """``base``, whose kernel is B k, given the ``[batch] x n x D`` values ``Y`` at the nodes ``X``.

    Attributes:
        variances: The ``D`` noise variances of the values.
        rounding: The ``n x D`` variances of their rounding.
    """

    def __init__(
        self, base: Prior, X: Tensor, Y: Tensor, variances: Tensor, rounding: Tensor
    ) -> None:
        check_size(max(Y.shape[-2:]))
        self.base, self.known, self.dim = base, known_part(base), base.dim
        self.num_outputs, self.noise = base.num_outputs, base.noise
        self.X, self.Y, self.variances, self.rounding = X, Y, variances, rounding
        self.atom, every = Atom(X, (0,) * self.dim), torch.arange(Y.shape[-1], device=X.device)
        ((task, self.rule),) = components(base.kernel)
        K = in_chunks(self.rule, Pair(self.atom, self.atom))
        B, basis = task(every[:, None], every[None]).to(K), _scalar_basis(base.mean, self.atom)
        self.residual = Y - self.known(Evaluation(X)).mean.unflatten(-1, Y.shape[-2:])
        #: With a common unknown constant: its weights on the values, and its variance.
        self.common: tuple[Tensor, Tensor] | None = None
        self.constant = Y.new_zeros(1)
        self.solver: Any
        if not variances.any() and not isinstance(base.mean, CorrelatedMean):
            own = B.detach().diagonal()
            nugget = (rounding / torch.where(own > 0, own, torch.inf)).amax(-1)
            self.solver = NoiselessKronecker(K, basis, B, nugget)
            return
        self.solver = NoisyKronecker(K, basis, B, variances + rounding.amax(0))
        if isinstance(base.mean, CorrelatedMean):
            dual = self.solver.solve(torch.ones_like(rounding))
            self.common = dual / dual.sum(), 1 / dual.sum()
            # A first pass removes a large offset, whose rounding would swamp the variation.
            rough = self.residual.detach().mean((-2, -1), keepdim=True)
            fine = (self.common[0] * (self.residual - rough)).sum((-2, -1), keepdim=True)
            self.residual, self.constant = self.residual - rough - fine, (rough + fine)[..., 0]

    @cached_property
    def fit(self) -> tuple[Tensor, Tensor]:
        """The observed values, solved."""
        return self.solver.fit(self.residual)

    def log_likelihood(self) -> Tensor:
        """The ``[batch]`` log density of the observed values under ``base``."""
        total = self.solver.log_likelihood(self.residual)
        return total if self.common is None else total + (2 * math.pi * self.common[1]).log() / 2

    def __call__(self, functional: Functional) -> Marginal:
        try:
            return _KroneckerMarginal(self, self.known(functional))
        except NoExactRule:  # the mean has none
            return _KroneckerMarginal(self, self.known(discretized(functional)))


class _KroneckerMarginal(Updated):
    process: Kronecker

    def __init__(self, process: Kronecker, before: Marginal) -> None:
        super().__init__(process, before)
        atoms = {term.atom for term in before.functional.terms()}
        self._basis = {atom: _scalar_basis(process.base.mean, atom) for atom in atoms}
        self._cross = {}
        for atom in atoms:
            pair = Pair(process.atom, atom)
            self._cross[atom] = in_chunks(process.rule, pair).expand(pair.shape)

    def _apply(self, function: Any) -> Tensor:
        return self.functional.apply(function, self.process.num_outputs)

    def _predict(self, fit: tuple[Tensor, Tensor]) -> Tensor:
        def at(atom: Atom, outputs: Tensor) -> Tensor:
            every = self._basis[atom] @ fit[0] + self._cross[atom].mT @ fit[1]
            rows = np.broadcast_shapes(every.shape[:-1], outputs.shape[:-1])
            return every.expand(*rows, -1).gather(-1, outputs.expand(*rows, -1)).unsqueeze(-1)

        return self._apply(at).squeeze(-1)

    @cached_property
    def _projections(self) -> dict[Atom, Any]:
        project = self.process.solver.project
        return {atom: project(cross, self._basis[atom]) for atom, cross in self._cross.items()}

    @cached_property
    def _of_one(self) -> Tensor:
        """The functional applied to the constant 1."""
        return self._apply(lambda atom, _: atom.X.new_tensor(float(not any(atom.order))))[..., 0]

    @cached_property
    def _missed(self) -> Tensor:
        """What the weights for a known mean miss of the constant 1."""
        ones = torch.ones_like(self.process.rounding)
        return self._of_one - self._predict(self.process.solver.fit(ones))

    @cached_property
    def mean(self) -> Tensor:
        process = self.process
        return self.before.mean + process.constant * self._of_one + self._predict(process.fit)

    def _reduction(self, a: Block, other: _KroneckerMarginal, b: Block, diagonal: bool) -> Tensor:
        """The fall in the covariance of two blocks, or in the variances of one."""
        m, total = self.process.num_outputs, self.process.X.new_zeros(())
        for s, t in [(s, t) for s in a for t in b]:
            left = Targets(self._projections[s.atom], s.outputs(m))
            right = Targets(other._projections[t.atom], t.outputs(m))
            u, v = (term.coefficient * total.new_ones(1, 1) for term in (s, t))
            scale = u * v if diagonal else u[..., None, None] * v[..., None, None, :, :]
            total = total + scale * self.process.solver.reduction(left, right, diagonal)
        shape = block_shape(a, m)[-2:] + (() if diagonal else block_shape(b, m)[-2:])
        total = total.expand(np.broadcast_shapes(total.shape, shape)).flatten(-2)
        return total if diagonal else total.flatten(-3, -2)

    def cross(self, other: Marginal | None) -> Tensor:
        blocks, common = self.functional.blocks, self.process.common
        if other is None:
            fall = join([self._reduction(a, self, a, True) for a in blocks], -1, event_dims=1)
            variances = self.before.cross(None) - fall
            return variances if common is None else variances + common[1] * self._missed.square()
        assert isinstance(other, _KroneckerMarginal)
        rows = [
            [self._reduction(a, other, b, False) for b in other.functional.blocks] for a in blocks
        ]
        covariance = self.before.cross(other.before) - join([join(row, -1) for row in rows], -2)
        if common is None:
            return covariance
        return covariance + common[1] * self._missed.unsqueeze(-1) * other._missed.unsqueeze(-2)

    @property
    def weights(self) -> Tensor:
        solver, common = self.process.solver, self.process.common
        check_weights(self.prior_variance.numel(), self.process.rounding.numel())
        weights = self._apply(
            lambda atom, i: solver.weights(Targets(self._projections[atom], i)).flatten(-2)
        )
        return (
            weights if common is None else weights + self._missed[..., None] * common[0].flatten()
        )
