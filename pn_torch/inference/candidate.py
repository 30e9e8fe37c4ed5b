"""One family's posterior over its hyperparameters."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pn_torch.embeddings import covariance
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.solvers.cholesky import cholesky
from pn_torch.gp.solvers.dense import DenseSolver, Fit
from pn_torch.inference.data import Data
from pn_torch.inference.families import Family
from pn_torch.measures import Gaussian
from pn_torch.tensors import EPS

# Prior standard deviations of the logarithms. Lengthscales share one factor and each has its own.
_SHARED, _OWN, _NUGGET, _SCALE = 1.0, 1.0, 4.0, 8.0
_LOG_NUGGET = -5.0
_BOUND = 25.0
_METROPOLIS_STEPS = 60


class Solution(NamedTuple):
    """The data, solved under K = scale (R + nugget I) + noise, for a correlation matrix R."""

    solver: DenseSolver
    fit: Fit
    nugget: Tensor
    scale: Tensor


class Candidate:
    """The posterior of theta under one family, with the mean and the scale integrated out.

    theta holds the logarithms of the lengthscales (over their prior medians), of a nugget if the
    family has one, and of the scale if the noise is known, since it is not conjugate then.
    """

    def __init__(self, family: Family, data: Data) -> None:
        self.family, self.data = family, data
        self.nodes = Evaluation(Z := family.coordinates(data.X))
        self.mean = PolynomialMean(data.degree, torch.stack([Z.amin(0), Z.amax(0)]))
        self.basis = self.basis_of(self.nodes)
        if data.control is not None:
            self.basis[:, -1:] = data.control
        self.count = d = len(family.lengthscale)
        others = Z.new_tensor([_NUGGET] * family.nugget + [_SCALE] * (data.noise is not None))
        lengthscales = _SHARED**2 + _OWN**2 * torch.eye(d).to(Z)
        self.prior_root = torch.block_diag(torch.linalg.cholesky(lengthscales), others.diag())
        self.whitener = self.prior_root.inverse().mT

    def basis_of(self, functional: Functional) -> Tensor:
        """``functional`` applied to the monomials of the mean, then 0 for a control's integral."""
        basis = functional.apply(lambda atom, outputs: self.mean.basis(atom, outputs, 1), 1)
        return basis if self.data.control is None else torch.nn.functional.pad(basis, (0, 1))

    def solve(self, theta: Tensor) -> Solution:
        """Factorise at ``[batch] x P`` hyperparameters."""
        data = self.data
        matrix = covariance(self.family.kernel(theta[..., : self.count]), self.nodes, self.nodes)
        noise = nugget = theta.new_zeros(*theta.shape[:-1], 1)
        if self.family.nugget:
            noise = nugget = (_LOG_NUGGET + theta[..., self.count, None]).exp()
        if data.noise is not None:
            noise = nugget + data.noise / theta[..., -1:].exp()
        factor = cholesky(matrix.expand(*theta.shape[:-1], -1, -1), noise=noise)
        solver = DenseSolver(factor, self.basis)
        fit = solver.fit(data.Y)
        scale = fit.quadratic / solver.dof + EPS**2
        return Solution(solver, fit, nugget, scale if data.noise is None else theta[..., -1:].exp())

    def log_prior(self, theta: Tensor) -> Tensor:
        """``[batch] x 1``, up to a constant."""
        return -0.5 * (theta @ self.whitener).square().sum(-1, keepdim=True)

    def log_posterior(self, theta: Tensor, solution: Solution | None = None) -> Tensor:
        """``[batch] x k``: the log of marginal likelihood times prior, for each output."""
        solver, fit, _, scale = solution or self.solve(theta)
        misfit = solver.log_det.unsqueeze(-1) + solver.dof * scale.log() + fit.quadratic / scale
        return self.log_prior(theta) - 0.5 * misfit

    def cross_validation(self, theta: Tensor) -> Tensor:
        """``[batch] x k``: the log of the leave-one-out predictive densities times the prior."""
        solver, fit, _, scale = self.solve(theta)
        precision = solver.precision_diagonal().clamp_min(EPS).unsqueeze(-1)
        squares = fit.dual.square() / precision
        scale = (squares.mean(-2) + EPS**2 if self.data.noise is None else scale).unsqueeze(-2)
        return self.log_prior(theta) - 0.5 * (squares / scale + (scale / precision).log()).sum(-2)

    def optimize(self, hint: Tensor | None, cross_validate: bool = False) -> Tensor:
        """The mode, by L-BFGS-B from a coarse scan around the prior's and around ``hint``."""
        density = self.cross_validation if cross_validate else self.log_posterior
        size = len(self.prior_root)
        if not size:
            return self.prior_root.new_zeros(0)
        scan = self.prior_root.new_zeros(8, size)
        scan[:, : self.count] = scan.new_tensor([0, -1, -2, -3.5, 1, 0, -0.5, -1]).unsqueeze(-1)
        if hint is not None and len(hint) == self.count:
            scan[5:, : self.count] += hint
        for _ in range(2 * (self.data.noise is not None)):
            solver, fit, *_ = self.solve(scan)
            scan[:, -1] = (fit.quadratic.mean(-1) / solver.dof).log().clamp(-_BOUND, _BOUND)
        values = density(scan).mean(-1).nan_to_num(-math.inf)
        best = [0.0, scan[values.argmax()]]
        # Scaled so that the first step is of order 1, and offset so that ftol acts on differences.
        weight, origin = len(self.data.X) ** -0.5, values.max()

        @torch.enable_grad()
        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            theta = scan.new_tensor(flat).requires_grad_()
            value = weight * (origin - density(theta).mean())
            best[:] = min(best, [value.item(), theta.detach()], key=lambda pair: pair[0])
            return value.item(), torch.autograd.grad(value, theta)[0].cpu().numpy()

        options = {"maxfun": 40, "maxls": 6, "ftol": 1e-2 * weight, "gtol": 0.03 * weight}
        start, bounds = scan[values.argmax()].cpu().numpy(), [(-_BOUND, _BOUND)] * size
        minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return torch.as_tensor(best[1])

    def laplace(self, mode: Tensor) -> tuple[Tensor, Tensor]:
        """A root of the posterior covariance near ``mode``, and the log of the Occam factor.

        The curvature comes from gradients a finite step apart, which rounding cannot spoil, and
        is never taken to be below the prior's.
        """
        if not len(mode):
            return self.prior_root, mode.new_zeros(())

        @torch.enable_grad()
        def gradient(theta: Tensor) -> Tensor:
            theta = theta.clone().requires_grad_()
            return torch.autograd.grad(self.log_posterior(theta).mean(-1).sum(), theta)[0]

        steps = 0.1 * torch.eye(len(mode)).to(mode)
        thetas = torch.cat([mode + steps, mode[None]]).split(self.batch_size)
        gradients = torch.cat([gradient(theta) for theta in thetas])
        curvature = self.prior_root.mT @ (gradients[-1] - gradients[:-1]) @ self.prior_root / 0.1
        values, vectors = torch.linalg.eigh((curvature + curvature.mT) / 2)
        values = values.clamp_min(1)
        return self.prior_root @ vectors * values.rsqrt(), -0.5 * values.log().sum()

    @property
    def batch_size(self) -> int:
        """How many hyperparameter vectors to differentiate at once, in bounded memory."""
        return max(1, 2**20 // (len(self.data.X) * self.data.X.numel()))

    def draws(self, mode: Tensor, root: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The mode and ``count`` antithetic draws from N(mode, root root^T), with log densities."""
        z = Gaussian(torch.zeros_like(mode), 1.0).sample(count // 2, seed=0, method="sobol")
        z = torch.cat([torch.zeros_like(z[:1]), z, -z])
        return (mode + z @ root.mT).clamp(-_BOUND, _BOUND), -0.5 * z.square().sum(-1)

    def sample(self, mode: Tensor, root: Tensor, count: int) -> Tensor:
        """Posterior draws: the ends of ``count`` Metropolis chains that start from ``draws``."""
        random = np.random.default_rng(0)
        theta = self.draws(mode, root, 2 * count)[0][1 : count + 1]
        density = self.log_posterior(theta).mean(-1)
        for _ in range(_METROPOLIS_STEPS):
            moves = theta.new_tensor(random.standard_normal(theta.shape)) @ root.mT
            proposal = (theta + 2 * moves / len(mode) ** 0.5).clamp(-_BOUND, _BOUND)
            proposed = self.log_posterior(proposal).mean(-1)
            accept = proposed - density > theta.new_tensor(random.random(count)).log()
            theta, density = proposal.where(accept[:, None], theta), proposed.where(accept, density)
        return theta
