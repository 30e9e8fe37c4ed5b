"""Read BoTorch's ``HigherOrderGP``, whose kernel is B k for a Kronecker product B."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean

from pn_torch.functionals import Evaluation
from pn_torch.gp.combination import Combination, Member
from pn_torch.gp.kronecker import Kronecker
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Process
from pn_torch.kernels import SeparableKernel
from pn_torch.models.access import private_copy
from pn_torch.models.transforms import Affine


class HigherOrderModel(Affine):
    """The model's array of outputs as ``m`` outputs, in row-major order.

    Its constructor raises a ``ValueError`` that says what has no exact rule. The model's own
    posterior cannot stand in, because it has no covariance between points.
    """

    def __init__(self, model: Any) -> None:
        self.copy = model = private_copy(model)
        self.X = model.train_inputs[0].detach()
        if self.X.ndim > 2 or not isinstance(model.likelihood, GaussianLikelihood):
            raise ValueError("A HigherOrderGP needs a GaussianLikelihood and no batch dimension.")
        self.Y = model.train_targets.detach().reshape(len(self.X), -1)
        super().__init__(model, self.X[0])

    def process(self, modules: Any = None) -> Process:
        """The posterior in the user's units, at the parameters of ``modules`` or the copy."""
        modules = self.copy if modules is None else modules
        kernel, *axes = modules.covar_modules
        factors = [k(latent).to_dense() for k, latent in zip(axes, modules.latent_parameters)]
        kernel = SeparableKernel(kernel, reduce(torch.kron, (B.contiguous() for B in factors)))
        noise = modules.likelihood.noise.double().expand(kernel.num_tasks)
        prior = Prior(kernel, ZeroMean(), len(self.shift), torch.zeros_like(noise))
        member = Member(Kronecker(prior, self.X, self.Y, noise, 0 * self.Y), self.lift)
        return Combination([member], prior.dim, noise * self.unit**2, self.offset.expand_as(noise))

    @torch.no_grad()
    def check(self, process: Process) -> None:
        """Refuse a model whose own means differ from those of ``process``."""
        probes = self.probes(self.X)
        ours, own = process(Evaluation(probes)), self.copy.posterior(probes).mean.flatten()
        if not ours.mean.allclose(own, rtol=0, atol=1e-3 * ours.prior_variance.max().sqrt().item()):
            raise ValueError("The model does more than a plain HigherOrderGP.")
