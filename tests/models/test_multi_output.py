"""MultiOutputGP and its kernels, against dense algebra."""

import math

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models.cost import AffineFidelityCostModel
from botorch.optim import optimize_acqf, optimize_acqf_mixed
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.means import ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.gp.constants import CorrelatedMean
from pn_torch.kernels import AutoregressiveKernel, FeatureTaskKernel, SeparableKernel

LINE = pn.Uniform(0, 1)
TIGHT = {"rtol": 1e-9, "atol": 1e-9}
B = torch.tensor([[2, -0.9, 0.5], [-0.9, 1, 0.1], [0.5, 0.1, 1.5]], dtype=torch.float64)


def kernel(nu=1.5, lengthscale=0.3):
    result = pn.kernels.ProductMaternKernel(nu).double()
    result.lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    return result


def rows(D, each, seed=0):
    labels = torch.arange(D).repeat(each).double()
    return torch.stack([LINE.sample(D * each, seed)[:, 0], labels], -1)


def wave(X, D):
    """Outputs that drift in phase, and their integrals."""
    phases = torch.arange(D).double() / D
    values = 2 + (4 * X[:, 0] + phases[X[:, 1].long()]).sin()
    return values, 2 + (phases.cos() - (4 + phases).cos()) / 4


def over_index(D, lengthscale, base=RBFKernel):
    smooth = base().double()
    smooth.lengthscale = torch.tensor(float(lengthscale), dtype=torch.float64)
    return FeatureTaskKernel(smooth, torch.arange(D))


def algebra(terms, X):
    """K, z and c for a sum of B k."""
    x, i = X[:, :1], X[:, 1].long()
    K = sum(k(x).to_dense() * B[i][:, i] for B, k in terms)
    z = sum(pn.kernel_mean(k, LINE, x)[:, None] * B[i] for B, k in terms)
    return K, z, sum(pn.kernel_variance(k, LINE) * B for B, k in terms)


def structures():
    a, b, c = kernel(), kernel(0.5, 1.0), kernel(2.5, 0.2)
    loadings = torch.tensor([[1, 2, -1], [0, 1, -0.5], [0, 0, 1]], dtype=torch.float64)
    steps = [torch.outer(row, row) for row in loadings]
    return {
        "separable": (SeparableKernel(a, B), [(B, a)]),
        "lmc": (SeparableKernel(a, B) + SeparableKernel(b, steps[0]), [(B, a), (steps[0], b)]),
        "autoregressive": (AutoregressiveKernel([a, b, c], [2, -0.5]), list(zip(steps, (a, b, c)))),
    }


@pytest.mark.parametrize("name", structures())
def test_each_structure_matches_dense_algebra(name):
    covar, terms = structures()[name]
    X, Y = rows(3, 4), torch.randn(12, dtype=torch.float64)
    noise = torch.rand(12, dtype=torch.float64) * (torch.arange(12) % 2)
    result = pn.integrate_model(pn.MultiOutputGP(X, Y, -1, noise, None, covar, ZeroMean()), LINE)
    K, z, c = algebra(terms, X)
    weights = torch.linalg.solve(K + noise.diag(), z).T
    assert result.method == "closed form" and not result.flags
    assert_close(result.weights, weights, **TIGHT)
    assert_close(result.mean, weights @ Y, **TIGHT)
    assert_close(result.covariance, c - weights @ z, **TIGHT)
    x = X[:4, :1]
    gram = sum(torch.kron(k(x).to_dense(), B) for B, k in terms)
    assert_close(covar(x).to_dense(), gram, **TIGHT)
    assert_close(covar(x, diag=True), gram.diagonal(), **TIGHT)


@pytest.mark.parametrize("noise", [None, 0.1])
@pytest.mark.parametrize("D", [3, 6])
def test_shared_nodes_give_the_kronecker_model(noise, D):
    x, Y = LINE.sample(5, seed=0), torch.randn(5, D, dtype=torch.float64)
    X = torch.cartesian_prod(x[:, 0], torch.arange(D).double()).flip(-1)
    long = pn.MultiOutputGP(X, Y.flatten(), 0, noise, over_index(D, 1), kernel())
    wide = pn.KroneckerGP(x, Y, noise, over_index(D, 1), kernel())
    found = [pn.integrate_model(model, LINE) for model in (long, wide)]
    assert_close(*([r.mean, r.covariance, r.weights] for r in found), **TIGHT)


def test_the_default_constants_are_correlated_through_b():
    X = rows(8, 3)
    Y, task = wave(X, 8)[0], over_index(8, 2)
    model = pn.MultiOutputGP(X, Y, task_covariance=task, covar_module=kernel())
    matrix, i, ratio = task.covar_matrix, X[:, 1].long(), model.mean_module.log_ratio.exp()
    K, z, c = algebra([(matrix, kernel())], X)
    K, z, c = K + ratio * matrix[i][:, i], z + ratio * matrix[i], c + ratio * matrix
    ones = torch.ones(24, 1, dtype=torch.float64)
    system = torch.cat([torch.cat([K, ones], 1), torch.cat([ones.T, 0 * ones[:1]], 1)])
    weights = torch.linalg.solve(system, torch.cat([z, ones[:8].T]))[:-1].T
    result = pn.integrate_model(model, LINE)
    assert_close(result.mean, weights @ Y, **TIGHT)
    assert_close(result.covariance, c - weights @ z - z.T @ weights.T + weights @ K @ weights.T)


@pytest.mark.parametrize("scale, shift", [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_the_answer_follows_the_scale_of_the_values(scale, shift):
    X = rows(8, 3)
    plain, result = (
        pn.integrate_model(pn.MultiOutputGP(X, Y, task_covariance=over_index(8, 2)), LINE)
        for Y in (wave(X, 8)[0], scale * wave(X, 8)[0] + shift)
    )
    assert_close((result.mean - shift) / scale, plain.mean, rtol=0, atol=1e-4)
    assert_close(result.stddev / scale, plain.stddev, rtol=1e-2, atol=0)


@pytest.mark.parametrize("size", [10.0, 1e3, 1e8])
def test_constants_that_b_does_not_explain_do_no_harm(size):
    X, offsets = rows(12, 8), size * torch.randn(12, dtype=torch.float64)
    Y, truth = wave(X, 12)
    model = pn.MultiOutputGP(X, Y + offsets[X[:, 1].long()], task_covariance=over_index(12, 4))
    result = pn.integrate_model(model, LINE)
    assert ((result.mean - truth - offsets).abs() < 3 * result.stddev).all()
    assert (result.mean - truth - offsets).abs().max() < 0.05


def test_an_output_that_was_never_evaluated_is_integrated():
    X = rows(7, 8)
    X = X[X[:, 1] != 3]
    (Y, truth), task = wave(X, 7), over_index(7, 5)
    result = pn.integrate_model(pn.MultiOutputGP(X, Y, task_covariance=task), LINE)
    assert (result.mean[3] - truth[3]).abs() < 3 * result.stddev[3] < 0.05
    alone = pn.MultiOutputGP(X, Y, task_covariance=task, mean_module=pn.PolynomialMean())
    assert pn.integrate_model(alone, LINE).variance.isinf().tolist() == [i == 3 for i in range(7)]


@pytest.mark.parametrize("options", [{}, {"rank": 1}, {"learn_noise": True}])
def test_a_fit_borrows_from_a_negatively_correlated_output(options):
    x = torch.cat([torch.linspace(0, 1, 16), torch.tensor([0.1, 0.3, 0.55, 0.7, 0.95])]).double()
    labels = (torch.arange(21) >= 16).double()
    Y = (9 * x).sin() * (1 - 301 * labels)
    model = pn.MultiOutputGP(torch.stack([x, labels], -1), Y, **options)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert model.task_covariance[0, 1] < 0
    assert model.posterior_of(LINE).mean[1].item() == pytest.approx(
        -300 * (1 - math.cos(9)) / 9, 0.01
    )


def test_a_fit_finds_rho():
    x = torch.cat([torch.linspace(0, 1, 16), torch.linspace(0.05, 0.95, 6)]).double()
    labels = (torch.arange(22) >= 16).double()
    covar = AutoregressiveKernel([RBFKernel(), RBFKernel()])
    Y = (9 * x).sin() * (1 + 1.5 * labels) + labels * x
    model = pn.MultiOutputGP(torch.stack([x, labels], -1), Y, covar_module=covar)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert covar.rho.item() == pytest.approx(2.5, 0.01)


def test_posteriors_conditioning_and_fantasies():
    X, Y = rows(3, 4), torch.randn(12, 1, dtype=torch.float64)
    whole = pn.MultiOutputGP(X, Y, task_covariance=B, covar_module=kernel())
    first = pn.MultiOutputGP(X[:6], Y[:6], task_covariance=B, covar_module=kernel())
    grown, x = first.condition_on_observations(X[6:], Y[6:]), X[:2, :1] / 2
    every = whole.posterior(x).mean
    assert_close(whole.posterior(X).mean, Y, **TIGHT)
    assert_close(grown.posterior(x).mean, every, **TIGHT)
    assert_close(whole.posterior(x, output_indices=[2]).mean, every[:, 2:])
    assert_close(whole.condition_on_observations(x, every + 1).posterior(x).mean, every + 1)
    for points in (x, torch.cat([x, X[:2, 1:]], -1)):
        fantasy = whole.fantasize(points, SobolQMCNormalSampler(torch.Size([4])))
        assert fantasy.posterior_of(LINE).mean.shape == (4, 3)
    loaded = pn.MultiOutputGP(X, Y, task_covariance=torch.eye(3), covar_module=kernel(1.5, 9.0))
    loaded.load_state_dict(whole.state_dict())
    assert_close(loaded.posterior(x).mean, every)


def test_the_design_chooses_the_output_by_its_cost():
    X = rows(2, 3)
    model = pn.MultiOutputGP(
        X, X[:, 0], task_covariance=[[1, 0.95], [0.95, 1]], covar_module=kernel()
    )
    bounds, chosen = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double(), []
    for price in (1e-3, 100.0):
        costs = AffineFidelityCostModel({1: price}, fixed_cost=1.0)
        acqf = pn.qBPN(model, pn.Integral(LINE, output=1), cost_model=costs)
        node = optimize_acqf_mixed(acqf, bounds, 1, 2, [{1: 0.0}, {1: 1.0}], 16)[0]
        chosen += [node[0, 1].item(), pn.optimal_design(acqf, LINE, 1)[0, 1].item()]
    assert chosen == [1, 1, 0, 0]
    assert optimize_acqf(pn.qBPN(model, LINE), bounds, 2, 2, 16)[0].shape == (2, 2)


def windowed(mean, window, D=12, noise=0.01, base=MaternKernel):
    X = rows(D, 3)
    model = pn.MultiOutputGP(
        X, wave(X, D)[0], -1, noise, over_index(D, 3, base), kernel(), mean, window=window
    )
    return X, model


@pytest.mark.parametrize("mean", [ZeroMean, pn.PolynomialMean, lambda: None])
def test_windows_report_the_true_error_of_their_rule(mean):
    X, model = windowed(mean(), 15)
    result = pn.integrate_model(model, LINE)
    matrix, W, i = model.task_covariance, result.weights, X[:, 1].long()
    K, z, c = algebra([(matrix, kernel())], X)
    if isinstance(model.mean_module, CorrelatedMean):
        level = model.mean_module.log_ratio.exp() * matrix
        K, z, c = K + level[i][:, i], z + level[i], c + level
    error = c - W @ z - z.T @ W.T + W @ (K + 0.01 * torch.eye(36).double()) @ W.T
    assert result.method == "approximate" and "true error" in result.flags[0]
    assert ((W != 0).sum(-1) <= 15).all()
    assert mean is ZeroMean or W.sum(-1).allclose(W.new_ones(()))
    assert_close(result.mean, W @ model.train_Y[:, 0], **TIGHT)
    assert_close(result.covariance, error, **TIGHT)
    exact = windowed(mean(), None)[1].posterior_of(LINE).variance
    alone = windowed(mean(), 3)[1].posterior_of(LINE).variance
    assert (exact <= result.variance + 1e-12).all() and (result.variance < alone).all()
    contrast = model.posterior_of(pn.Integral(LINE, output=0) - 2 * pn.Integral(LINE, output=9))
    assert_close(contrast.variance[0], error[0, 0] - 4 * error[0, 9] + 4 * error[9, 9], **TIGHT)
    assert_close(contrast.weights[0], W[0] - 2 * W[9], **TIGHT)


@pytest.mark.parametrize("mean", [ZeroMean, pn.PolynomialMean, lambda: None])
def test_one_window_is_the_dense_solver(mean):
    points, found = torch.cat([torch.rand(4, 2, 1), torch.randint(12, (4, 2, 1))], -1).double(), []
    for window in (36, None):
        model = windowed(mean(), window)[1]
        loss, posterior = model.compute_custom_loss(), model.posterior(points)
        gradients = torch.autograd.grad(loss + posterior.variance.sum(), list(model.parameters()))
        found.append([loss, posterior.mean, posterior.distribution.covariance_matrix, gradients])
    assert_close(*found, **TIGHT)


def test_neighbours_come_from_b_and_not_from_the_order():
    X, model = windowed(ZeroMean(), 15)
    order = torch.randperm(12)
    relabelled = torch.stack([X[:, 0], order.argsort()[X[:, 1].long()]], -1)
    matrix = model.task_covariance.detach()[order][:, order]
    shuffled = pn.MultiOutputGP(
        relabelled, model.train_Y, -1, 0.01, matrix, kernel(), ZeroMean(), window=15
    )
    used = shuffled.posterior_of(LINE).weights != 0
    gaps = (order[:, None] - X[:, 1]).abs()
    assert used[gaps <= 1].all() and not used[gaps > 4].any()


def test_windows_fit_grow_and_design():
    X, model = windowed(None, 15, noise=None)
    before = model.compute_custom_loss()
    fit_gpytorch_mll(
        ExactMarginalLogLikelihood(model.likelihood, model),
        optimizer_kwargs={"options": {"maxiter": 3}},
    )
    assert model.compute_custom_loss() < before
    acqf = pn.qBayesRisk(model, pn.Integral(LINE, output=4))
    candidates = torch.tensor([[[0.9, 4.0]], [[0.9, 11.0]]], dtype=torch.float64)
    risks, now = acqf.criterion(candidates), model.posterior_of(LINE).variance[4]
    assert risks[0] < risks[1] <= now
    grown = model.condition_on_observations(candidates[0], torch.ones(1, 1))
    assert grown.posterior(candidates[0]).mean.item() == pytest.approx(1)


def test_a_large_problem_moves_to_windows_and_a_batch_shares_them():
    X = rows(1001, 6)
    Y, truth = wave(X, 1001)
    values = torch.stack([Y, 3 * Y]).unsqueeze(-1)
    model = pn.MultiOutputGP(
        X, values, task_covariance=over_index(1001, 1000), covar_module=kernel()
    )
    result = pn.integrate_model(model, pn.Integral(LINE, output=[0, 10]))
    assert result.method == "approximate"
    assert_close(result.mean, torch.stack([truth, 3 * truth])[:, [0, 10]], rtol=1e-3, atol=0)


def test_no_data_give_the_prior():
    model = pn.MultiOutputGP(torch.zeros(0, 2), [], -1, None, B, kernel(), ZeroMean())
    assert_close(model.posterior_of(LINE).covariance, pn.kernel_variance(kernel(), LINE) * B)
    unknown = pn.MultiOutputGP(torch.zeros(0, 2), [], num_outputs=2)
    assert unknown.posterior_of(LINE).variance.isinf().all()


@pytest.mark.parametrize(
    "X, Y, options, message",
    [
        ([[0, 0], [1, 0.5]], [1, 2], {}, "has 0.5 in row 1"),
        ([[0, -1], [1, 0]], [1, 2], {}, "whole numbers from 0"),
        ([[0, 1], [1, 2]], [1, 2], {}, "give num_outputs"),
        ([[0, 0], [1, 3]], [1, 2], {"task_covariance": B}, "names output 3"),
        ([[0, 0], [1, 1]], [[1, 2], [3, 4]], {}, "KroneckerGP"),
        ([0, 1], [1, 2], {}, "task_feature"),
        ([[0, 0], [0, 0]], [1, 2], {}, "Rows 0 and 1"),
        ([[0, 0], [1, 1]], [1, math.nan], {}, "train_Y must be finite"),
    ],
)
def test_bad_input_is_named(X, Y, options, message):
    with pytest.raises(ValueError, match=message):
        pn.MultiOutputGP(X, Y, **options)
