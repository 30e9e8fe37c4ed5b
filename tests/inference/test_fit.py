"""The one fit, and the algebra under it."""

import math

import pytest
import torch
from gpytorch.kernels import PeriodicKernel, RBFKernel
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.discrepancy.residuals import LocalAllowance
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.prior import Prior
from pn_torch.gp.solvers.likelihood import Misfit, column_space
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.fit import fit
from pn_torch.inference.likelihood import Likelihood

X = pn.Uniform(0, 3).sample(20, seed=0, method="sobol")
Y = (2 * math.pi * X / 0.8).sin().exp()


def conditioned(rows):
    prior = Prior(pn.kernels.ProductMaternKernel(1.5), pn.PolynomialMean(1), 1, X.new_zeros(1))
    return Conditioned(prior, Observation(pn.Evaluation(X[rows]), Y[rows, 0], 0.01))


@pytest.mark.parametrize("group", [[4], [2, 7, 11]])
def test_leaving_out_is_predicting_from_the_rest(group):
    process = conditioned(slice(None))
    residuals, variances = (own[group] for own in process.leave_one_out())
    if len(group) > 1:
        ((residuals, covariance),) = process.leave_groups_out([torch.tensor(group)])
        variances = covariance.diagonal()
    rest = conditioned([i for i in range(len(X)) if i not in group])(pn.Evaluation(X[group]))
    assert_close(residuals, Y[group, 0] - rest.mean)
    assert_close(variances, rest.variance + 0.01)


def test_the_quick_likelihood_is_the_solvers():
    process = conditioned(slice(None))
    matrix = process.observed.cross(process.observed).detach() + 0.01 * torch.eye(len(X))
    misfit = Misfit(matrix.numpy(), process.observed.basis.numpy(), Y.numpy())
    assert_close(torch.tensor(misfit.log_det), process.solver.log_det, rtol=1e-6, atol=0)
    assert_close(torch.tensor(misfit.squares), process.fit.quadratic, rtol=1e-6, atol=0)
    whitener = torch.tensor(misfit.whitener())
    assert_close(whitener.mT @ whitener, process.solver.precision(), rtol=1e-5, atol=1e-5)
    assert column_space(torch.cat([X, 2 * X, X**0], -1)).shape == (20, 2)


class Smooth(ProcessFamily):
    name = kind = "smooth"
    root = torch.eye(1).double()

    def kernel(self, theta):
        kernel = RBFKernel()
        del kernel.raw_lengthscale
        kernel.raw_lengthscale = theta[None] - 1
        return kernel

    def process(self, theta):
        return Prior(self.kernel(theta), pn.PolynomialMean(), 1, theta.new_zeros(1))


class Periodic(Smooth):
    name = kind = "periodic"

    def kernel(self, theta):
        kernel = PeriodicKernel().double().requires_grad_(False)
        del kernel.raw_period_length
        kernel.raw_period_length = 0.21 + theta[None] / 20
        return kernel


def test_a_family_with_any_parameters_is_fitted_and_chosen():
    posterior = fit([Smooth(), Periodic()], Data(pn.Evaluation(X), Y, 0.01 + 0 * Y), LocalAllowance)
    best = posterior.best
    assert best.family.name == "periodic"
    assert best.family.kernel(best.theta[:1]).period_length.item() == pytest.approx(0.8, abs=1e-3)
    beyond = torch.tensor([[4.2]]).double()
    assert posterior.predict(beyond).mean().item() == pytest.approx(math.e, abs=0.02)


def test_the_curvature_is_that_of_the_likelihood():
    data = Data(pn.Evaluation(X), (X - 1).abs() + 0.05 * torch.randn_like(X), 0.05 + 0 * X)
    best = fit([Smooth()], data).best
    hypothesis = Hypothesis(Smooth(), data)

    def gradient(theta):
        return -torch.tensor(Likelihood(hypothesis.model, theta.numpy()).gradient())

    steps = 1e-4 * torch.eye(2).double()
    hessian = (
        torch.stack([gradient(best.theta - s) - gradient(best.theta + s) for s in steps]) / 2e-4
    )
    ratios = (best.curvature.root @ best.curvature.root.mT @ hessian).diagonal()
    assert ((0.4 < ratios) & (ratios < 2.5)).all()
