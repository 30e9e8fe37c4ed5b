"""FunctionalGP, against exact values and plain dense algebra, and inside BoTorch."""

import copy
import math
import pickle

import pytest
import torch
from botorch.acquisition.logei import qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

import pn_torch as pn

UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], 1)
X = SQUARE.sample(12, seed=0, method="sobol")
Y = (3 * X[:, :1]).sin() + X[:, 1:]


def matern():
    return pn.kernels.ProductMaternKernel(1.5, ard_num_dims=2).double()


def fit(model):
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mean", [None, ZeroMean()])
def test_the_wiener_prior_gives_the_trapezoidal_rule(seed, mean):
    t = torch.cat([torch.tensor([0.0, 1.0]), UNIT.sample(9, seed)[:, 0]]).sort().values
    y = (5 * t).sin() + (mean is None)
    model = pn.FunctionalGP(t, y, covar_module=pn.kernels.BrownianKernel(), mean_module=mean)
    result = pn.integrate_model(model, UNIT)
    assert_close(result.mean[0], torch.trapezoid(y, t), rtol=0, atol=1e-11)
    assert_close(result.variance[0], (t.diff() ** 3).sum() / 12, rtol=0, atol=1e-11)
    assert_close(result.weights @ y, result.mean)
    assert_close(result.worst_case_error, result.stddev)


@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_an_unknown_constant_is_universal_kriging(noise):
    kernel, one = matern(), torch.ones(12, 1).double()
    K, z = kernel(X).to_dense() + noise * torch.eye(12), pn.kernel_mean(kernel, SQUARE, X)
    system = torch.cat([torch.cat([K, one], 1), torch.cat([one, 0 * one[:1]]).mT])
    w = torch.linalg.solve(system, torch.cat([z, one[0]]))[:12]
    result = pn.integrate_model(pn.FunctionalGP(X, Y, noise, kernel), SQUARE)
    assert_close(result.weights[0], w)
    assert_close(result.mean, w @ Y)
    variance = pn.kernel_variance(kernel, SQUARE) - 2 * w @ z + w @ K @ w
    assert_close(result.variance[0], variance, rtol=1e-6, atol=0)


def test_the_loss_is_the_marginal_likelihood():
    kernel = matern()
    model = pn.FunctionalGP(X, Y, covar_module=kernel, mean_module=ZeroMean())
    normal = torch.distributions.MultivariateNormal(0 * Y[:, 0], kernel(X).to_dense())
    assert_close(model.compute_custom_loss(), -normal.log_prob(Y[:, 0]) / 12)


def test_leave_one_out_residuals_match_refits():
    process = pn.FunctionalGP(X, Y, covar_module=matern()).process()
    precision = process.solver.precision_diagonal()
    left_out = pn.FunctionalGP(X[1:], Y[1:], covar_module=matern()).posterior_of(
        pn.Evaluation(X[:1])
    )
    assert_close(process.fit.dual[0] / precision[0], Y[0] - left_out.mean)
    assert_close(1 / precision[:1], left_out.variance)
    large = pn.FunctionalGP(SQUARE.sample(300, 0), torch.zeros(300), 0.1, matern()).process().solver
    assert_close(large.precision_diagonal(), large.precision().diagonal())


def test_a_polynomial_mean_integrates_polynomials_exactly():
    model = pn.FunctionalGP(X, X[:, 0] * X[:, 1] + X[:, 0] ** 2, mean_module=pn.PolynomialMean(2))
    assert pn.integrate_model(model, SQUARE).mean.item() == pytest.approx(7 / 12, abs=1e-12)


def test_it_interpolates_and_conditions_in_steps():
    whole = pn.FunctionalGP(X, Y, covar_module=matern())
    assert_close(whole.posterior(X).mean, Y, rtol=0, atol=1e-10)
    first = pn.FunctionalGP(X[:7], Y[:7], covar_module=matern())
    for model in (
        first.condition_on_observations(X[7:], Y[7:]),
        first.condition(pn.Evaluation(X[7:]), Y[7:]),
    ):
        for name in ("mean", "variance", "weights"):
            assert_close(*(getattr(m.posterior_of(SQUARE), name) for m in (model, whole)))
    assert len(first.train_X) == 7


def test_no_data_give_the_prior_or_an_infinite_interval():
    proper = pn.FunctionalGP(X[:0], Y[:0], covar_module=matern(), mean_module=ZeroMean())
    assert_close(
        pn.integrate_model(proper, SQUARE).variance[0], pn.kernel_variance(matern(), SQUARE)
    )
    result = pn.integrate_model(pn.FunctionalGP(X[:0], Y[:0]), SQUARE)
    assert result.interval()[1].item() == torch.inf
    with pytest.raises(ValueError, match="infinite"):
        result.rsample(2)


def test_fitting_learns_the_noise_in_any_units():
    x = UNIT.sample(60, seed=0)
    y = (6 * x).sin() + 0.1 * torch.randn(60, 1)
    plain = fit(pn.FunctionalGP(x, y, learn_noise=True))
    scaled = fit(pn.FunctionalGP(1e3 * x, 1e-9 * y, learn_noise=True))
    assert plain.likelihood.noise.item() == pytest.approx(0.01, rel=0.4)
    assert_close(1e18 * scaled.likelihood.noise, plain.likelihood.noise, rtol=0.01, atol=0)


def test_a_changed_hyperparameter_takes_effect():
    model = pn.FunctionalGP(X, Y, covar_module=matern()).eval()
    before = model.posterior_of(SQUARE).variance
    model.covar_module.lengthscale = 0.1
    assert model.posterior_of(SQUARE).variance > 10 * before


def test_copies_agree():
    model = fit(pn.FunctionalGP(X, Y))
    loaded = pn.FunctionalGP(X, Y)
    loaded.load_state_dict(model.state_dict())
    expected = model.posterior_of(SQUARE).variance
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other.posterior_of(SQUARE).variance, expected, rtol=1e-9, atol=0)
    assert_close(model.to(torch.float32).posterior_of(SQUARE).variance, expected, rtol=1e-3, atol=0)


def test_fantasies_and_noisy_expected_improvement():
    model = pn.FunctionalGP(X, Y, covar_module=matern())
    candidates = torch.rand(5, 2, 2).double()
    fantasy = model.fantasize(candidates, SobolQMCNormalSampler(torch.Size([256]), seed=0))
    before, after = model.posterior_of(SQUARE), fantasy.posterior_of(SQUARE)
    assert fantasy.batch_shape == (256, 5)
    total = after.variance.mean(0) + after.mean.var(0)  # the law of total variance
    assert_close(total, before.variance.expand(5, 1), rtol=0.03, atol=0)
    acqf = qLogNoisyExpectedImprovement(model, X)
    best, _ = optimize_acqf(acqf, SQUARE.bounds, q=1, num_restarts=2, raw_samples=32)
    assert best[0, 1] > 0.9 and abs(best[0, 0] - 0.52) < 0.2


def test_gradients_in_nodes_values_and_the_measure():
    def moments(x, y, upper):
        result = pn.integrate_model(
            pn.FunctionalGP(x, y, None, matern()), pn.Lebesgue([0, 0], upper)
        )
        return result.mean, result.stddev

    inputs = [t.clone().requires_grad_() for t in (X[:5], Y[:5], torch.tensor([1.0, 0.8]).double())]
    assert torch.autograd.gradcheck(moments, inputs)


@pytest.mark.parametrize("n", [200, 801, 2000])
def test_many_nodes_of_a_smooth_function(n):
    x = (torch.arange(n).double() + 0.5) / n
    y, truth, kernel = 2 + (3 * x).sin(), 2 + (1 - math.cos(3)) / 3, RBFKernel().double()
    # A long lengthscale amplifies the rounding of the kernel's values, within the variance's floor.
    for kernel.lengthscale, error in [(0.2, 1e-10), (1.0, 1e-8)]:
        result = pn.integrate_model(pn.FunctionalGP(x, y, covar_module=kernel), UNIT)
        assert abs(result.mean.item() - truth) < error < result.stddev < 1e-7


def test_conditioning_refuses_an_exact_value_that_contradicts_another():
    model, node = pn.FunctionalGP(X, torch.cat([Y, -Y], -1)), X[3:4]
    slope = pn.operators.Partial(0).at(node, output=1)
    sloped = model.condition(slope, [1.0]).condition(pn.Evaluation(node, output=1), -Y[3])
    gradient = pn.operators.Gradient().at(node, output=1)
    for functional in (pn.Evaluation(node, output=1), 2 * slope, gradient):
        with pytest.raises(ValueError, match="twice with different values.*learn_noise"):
            sloped.condition(functional, 7.0)
        noisy = sloped.condition(functional, 7.0, noise=0.01)
        assert_close(noisy.posterior_of(slope).mean.item(), 1.0)
    learnt = pn.FunctionalGP(X, Y, learn_noise=True)
    assert learnt.condition(pn.Evaluation(node), [7.0]).posterior(node).mean > Y[3] + 1


def test_gradients_with_a_row_per_input_are_refused():
    with pytest.raises(ValueError, match="12 x 2, one row per point"):
        pn.FunctionalGP(X, Y).condition(pn.operators.Gradient().at(X), X.T)
