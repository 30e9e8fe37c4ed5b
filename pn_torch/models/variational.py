"""Read a user's sparse variational GP, whose integrals are as exact as an exact GP's."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.variational import VariationalStrategy
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.combination import Combination, Member
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal, Process, Updated
from pn_torch.gp.solvers.cholesky import cholesky, solve_triangular
from pn_torch.models.access import private_copy
from pn_torch.models.queried import Queried
from pn_torch.models.transforms import Affine
from pn_torch.seeding import seeded


class VariationalModel(Affine):
    """A GP of one output under GPyTorch's whitened ``VariationalStrategy``, with affine transforms.

    Its constructor raises a ``ValueError`` for any other.
    """

    def __init__(self, model: Any) -> None:
        self.copy = private_copy(model)
        gp = _inner(self.copy)
        if type(gp.variational_strategy) is not VariationalStrategy:
            raise ValueError("Only the whitened strategy has an exact rule.")
        nodes = gp.variational_strategy.inducing_points
        with seeded(0, nodes.device):
            gp(nodes[..., :1, :])  # the first call sets up the distribution, with random draws
        super().__init__(self.copy, nodes[0].detach())
        parts = [getattr(gp, name, None) for name in ("covar_module", "mean_module")]
        if self.shift.ndim > 1 or self.unit.shape != (1,) or any(part is None for part in parts):
            raise ValueError("Only one GP with a covar_module and a mean_module has an exact rule.")

    def process(self, modules: Any = None) -> Process:
        """The posterior in the user's units, at the parameters of ``modules`` or the copy."""
        modules = self.copy if modules is None else modules
        gp, zero = _inner(modules), torch.zeros_like(self.unit)
        prior = Prior(gp.covar_module, gp.mean_module, len(self.shift), zero)
        likelihood: Any = getattr(modules, "likelihood", None)
        noise = likelihood.noise.double() if type(likelihood) is GaussianLikelihood else zero
        member = Member(_Induced(prior, gp.variational_strategy), self.lift)
        return Combination([member], prior.dim, noise * self.unit**2, self.offset)

    @torch.no_grad()
    def check(self, process: Process) -> None:
        """Refuse a model whose own predictions differ from those of ``process``."""
        probes = self.probes(_inner(self.copy).variational_strategy.inducing_points)
        values = Evaluation(probes)
        ours, own = process(values), Queried(self.copy, probes)(values)
        # GPyTorch adds its jitter to the variances at points, where it is no part of the function.
        jitter = _inner(self.copy).variational_strategy.jitter_val * self.unit**2
        scale = ours.prior_variance.max()
        if not (
            ours.mean.shape == own.mean.shape
            and (ours.mean - own.mean).abs().max() <= 1e-6 * (scale.sqrt() + own.mean.abs().max())
            and (ours.cross(ours) - own.cross(own)).abs().max() <= 1e-6 * scale + 2 * jitter
        ):
            raise ValueError("The model does more than a plain variational GP.")


def _inner(model: Any) -> Any:
    """The GPyTorch model, which BoTorch's wraps."""
    return model if hasattr(model, "variational_strategy") else model.model


class _Induced(Process):
    """``prior``, where the whitened values v at the inducing points follow N(m, S), not N(0, I).

    With A = L^-1 Cov(values there, a functional), the mean moves by A^T m and the covariance by
    A^T (S - I) A (Hensman, Matthews and Ghahramani, 2015).
    """

    def __init__(self, prior: Prior, strategy: Any) -> None:
        self.prior, self.dim, self.num_outputs, self.noise = prior, prior.dim, 1, prior.noise
        self.nodes = prior(Evaluation(strategy.inducing_points))
        self.factor = cholesky(self.nodes.cross(self.nodes), noise=strategy.jitter_val)
        whitened = strategy._variational_distribution()
        self.center = whitened.mean.double()
        spread = whitened.covariance_matrix.double() if hasattr(whitened, "loc") else 0.0
        self.change = spread - torch.eye(self.center.shape[-1]).to(self.center)

    def __call__(self, functional: Functional) -> Marginal:
        return _InducedMarginal(self, self.prior(functional))


class _InducedMarginal(Updated):
    process: _Induced

    @cached_property
    def _loadings(self) -> Tensor:
        return solve_triangular(self.process.factor, self.process.nodes.cross(self.before))

    @property
    def mean(self) -> Tensor:
        return self.before.mean + self.process.center @ self._loadings

    @property
    def weights(self) -> Tensor:
        raise ValueError("A variational GP's estimate is not a weighted sum of the values.")

    def cross(self, other: Marginal | None) -> Tensor:
        moved = self.process.change @ self._loadings
        if other is None:
            return self.before.cross(None) + (moved * self._loadings).sum(-2)
        assert isinstance(other, _InducedMarginal)
        return self.before.cross(other.before) + moved.mT @ other._loadings
