"""Our models meet BoTorch's contract, alone and in a list."""

import pytest
import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths, get_matheron_path_model
from gpytorch.kernels import RBFKernel
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.models.base import FrozenModel

SQUARE = pn.Uniform([0, 0], [1, 1])
X, NEW, PROBES = SQUARE.sample(18, seed=0, method="sobol").split([12, 2, 4])


def f(X):
    return torch.stack([X.sum(-1).sin(), X.prod(-1), X[..., 0].exp()], -1)


def gp(X, Y, Yvar=None):
    kernel = RBFKernel().double()
    kernel.lengthscale = 0.3
    return pn.FunctionalGP(X, Y, Yvar, kernel)


def listed(X, Y, Yvar=None):
    """A list whose second member has two outputs, and the one model that it amounts to."""
    return ModelListGP(gp(X, Y[:, :1], Yvar), gp(X, Y[:, 1:], Yvar)), gp(X, Y, Yvar)


def assert_same(first, second):
    assert_close(first.mean, second.mean)
    assert_close(first.variance, second.variance, rtol=1e-6, atol=0)


@pytest.mark.parametrize("noise", [None, 0.01])
def test_a_list_is_conditioned_as_if_it_had_the_data_from_the_start(noise):
    options = {} if noise is None else {"noise": torch.full_like(f(NEW), noise)}
    model = listed(X, f(X), noise)[0].condition_on_observations([NEW] * 3, f(NEW), **options)
    every = torch.cat([X, NEW])
    assert_same(model.posterior(PROBES), gp(every, f(every), noise).posterior(PROBES))


@pytest.mark.parametrize("points", [PROBES, PROBES.unsqueeze(-2)])
def test_a_transformed_list_has_no_floor(points):
    model = pn.integrate_data(X, f(X), SQUARE).model
    assert type(model) is pn.models.ModelListGP and isinstance(model, ModelListGP)
    weights = 1e-8 * torch.tensor([2.0, -1.0, 3.0]).double()
    summed = model.posterior(points, posterior_transform=ScalarizedPosteriorTransform(weights))
    joint = model.posterior(points).distribution.covariance_matrix
    each = joint.unflatten(-1, (-1, 3)).unflatten(-3, (-1, 3)).diagonal(0, -4, -2).movedim(-1, -3)
    assert_close(summed.variance.squeeze(-1), each @ weights @ weights, rtol=1e-9, atol=0)


def test_a_list_fantasizes():
    model = ModelListGP(gp(X, f(X)[:, 0]), FrozenModel(gp(X, f(X)[:, 1]).process()))
    fantasies = model.fantasize(NEW, SobolQMCNormalSampler(torch.Size([256]), seed=0))
    before, after = model.posterior(PROBES), fantasies.posterior(PROBES)
    assert after.mean.shape == (256, 4, 2) and (after.variance < before.variance).all()
    assert_close(after.variance[0] + after.mean.var(0), before.variance, rtol=0.05, atol=0)
    assert after.rsample(torch.Size([3])).shape == (3, 256, 4, 2)


def test_a_list_has_its_members_covariances():
    model, single = listed(X, f(X))
    joint = single.posterior(PROBES).distribution.covariance_matrix.view(4, 3, 4, 3)
    by_output = joint.permute(1, 0, 3, 2).reshape(12, 12)
    assert_close(model.posterior(PROBES).distribution.covariance_matrix, by_output)


@pytest.mark.parametrize("columns", [2, 3])
def test_a_list_predicts_at_100_000_points(columns):
    model, single = listed(X, f(X)[:, :columns])
    points = SQUARE.sample(100_000, seed=1)
    posterior, few = model.posterior(points), single.posterior(points[::5000])
    assert_close(posterior.mean[::5000], few.mean)
    assert_close(posterior.variance[::5000], few.variance)


def test_tiny_variances_meet_no_floor():
    Y = 1e-7 * f(X)
    models = [pn.FunctionalGP(X, column) for column in Y.T]
    exact = torch.cat([model.posterior(PROBES).variance for model in models], -1)
    assert exact.max() < 1e-15
    variance = ModelListGP(*models).posterior(PROBES).variance
    assert type(variance) is torch.Tensor
    assert_close(variance, exact, rtol=1e-9, atol=0)
    stock = SingleTaskGP(X, f(X)[:, :1])
    mixed = ModelListGP(models[0], stock).posterior(PROBES).variance
    assert_close(
        mixed, torch.cat([exact[:, :1], stock.posterior(PROBES).variance], -1), rtol=1e-9, atol=0
    )

    for weights in (torch.tensor([2.0]).double(), torch.tensor([2.0, -1.0, 3.0]).double()):
        model = pn.FunctionalGP(X, Y[:, : len(weights)])
        for points in (PROBES, PROBES.unsqueeze(-2)):
            summed = model.posterior(
                points, posterior_transform=ScalarizedPosteriorTransform(weights)
            )
            each = model.posterior(points.reshape(-1, 1, 2)).distribution.covariance_matrix
            expected = (each @ weights @ weights).view(points.shape[:-1])
            assert_close(summed.variance.squeeze(-1), expected, rtol=1e-9, atol=0)
            assert_close(
                summed.rsample(torch.Size([4000])).var(0), summed.variance, rtol=0.2, atol=0
            )


def test_a_subset_of_the_outputs_keeps_what_the_others_say():
    B = [[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]]
    model = pn.KroneckerGP(X, f(X), 0.01, B)
    subset = model.subset_output([2, 0])
    assert subset.num_outputs == 2
    assert_same(subset.posterior(PROBES, None, True), model.posterior(PROBES, [2, 0], True))
    assert_close(
        pn.integrate_model(subset, SQUARE).mean, pn.integrate_model(model, SQUARE).mean[[2, 0]]
    )
    model, single = listed(X, f(X))
    assert_same(model.subset_output([0, 2]).posterior(PROBES), single.posterior(PROBES, [0, 2]))
    with pytest.raises(ValueError, match="3 outputs"):
        single.subset_output([3])


def expectation(model):
    return pn.IntegratedModel(model, pn.Uniform(0, 1), [1])


def test_an_expectation_learns_from_values_of_f_and_of_itself():
    model, every, x = expectation(gp(X, f(X)[:, 0])), torch.cat([X, NEW]), PROBES[:, :1]
    direct = expectation(gp(every, f(every)[:, 0]))
    assert_same(
        model.condition_on_observations(NEW, f(NEW)[:, :1]).posterior(x), direct.posterior(x)
    )
    told = model.condition_on_observations(x[:1], torch.ones(1, 1)).posterior(x)
    assert told.mean[0].item() == pytest.approx(1) and told.variance[0] < 1e-12
    before, sampler = model.posterior(x), SobolQMCNormalSampler(torch.Size([256]), seed=0)
    for points in (NEW, NEW[:, :1]):
        after = model.fantasize(points, sampler).posterior(x)
        assert after.mean.shape == (256, 4, 1) and (after.variance < before.variance).all()
        assert_close(after.variance[0] + after.mean.var(0), before.variance, rtol=0.05, atol=0)


@pytest.mark.filterwarnings("ignore:Optimization failed")
def test_botorchs_own_policies_maximise_an_expectation():
    nodes, line = SQUARE.sample(40, seed=0, method="sobol"), SQUARE.bounds[:, :1]
    model = expectation(gp(nodes, -((nodes[:, 0] - nodes[:, 1] ** 2) ** 2)))
    options = {"num_restarts": 2, "raw_samples": 16, "options": {"maxiter": 20}}
    pair, _ = optimize_acqf(PathwiseThompsonSampling(model), line, 2, **options)
    chosen = MaxPosteriorSampling(model)(torch.linspace(0, 1, 51).double()[:, None], 3)
    assert (torch.cat([pair, chosen]) - 1 / 3).abs().max() < 0.1 and pair[0] != pair[1]
    _, value = optimize_acqf(qKnowledgeGradient(model, 4), line, 1, **options)
    assert value.item() == pytest.approx(-4 / 45, abs=5e-3)


def rough(dim):
    nodes = pn.Uniform([0] * dim, 1).sample(20, seed=0)
    kernel = pn.kernels.ProductMaternKernel(1.5).double()
    kernel.lengthscale = 0.6
    return pn.FunctionalGP(nodes, nodes.sum(-1), covar_module=kernel)


@pytest.mark.parametrize(
    ("build", "dim"),
    [
        (lambda: gp(X, f(X)[:, 0]), 2),
        (lambda: expectation(SingleTaskGP(X, f(X)[:, :1])), 1),
        (lambda: pn.KroneckerGP(X, f(X)[:, :2], 0.01, [[1, 0.9], [0.9, 1]]), 2),
        (lambda: ModelListGP(gp(X, f(X)[:, 0]), gp(X, f(X)[:, 1])), 2),
        (lambda: pn.integrate_data(X, f(X)[:, 0], SQUARE).model, 2),
        (lambda: expectation(pn.integrate_data(X, (9 * X).sin().sum(-1), SQUARE).model), 1),
        (lambda: rough(8), 8),
    ],
)
def test_paths_have_the_posteriors_mean_and_covariance(build, dim):
    model, points = build(), pn.Uniform([0] * dim, 1).sample(3, seed=5)
    points = torch.cat([points, points + 0.05, points[:1] + 1])
    paths = get_matheron_path_model(model, torch.Size([4000]))
    draws, posterior = paths(points), model.posterior(points)
    assert draws.shape == (4000, *posterior.mean.shape) and draws.equal(paths(points))
    spread = posterior.variance.sqrt()
    exact = ((posterior.rsample(torch.Size([4000])) - posterior.mean) / spread).flatten(1)
    draws = ((draws - posterior.mean) / spread).flatten(1)
    assert draws.mean(0).abs().max() < 0.07 and (draws.var(0) - 1).abs().max() < 0.1
    assert (draws.T.cov() - exact.T.cov()).abs().max() < 0.2


def test_paths_pass_through_the_data_and_have_gradients():
    path = draw_matheron_paths(gp(X, f(X)[:, 0]), torch.Size([3]))
    assert_close(path(X), f(X)[:, 0].expand(3, -1), rtol=0, atol=1e-5)
    assert torch.autograd.gradcheck(path, PROBES.clone().requires_grad_(), eps=1e-4, atol=1e-2)
    fantasies = gp(X, f(X)[:, 0]).fantasize(NEW, SobolQMCNormalSampler(torch.Size([5]), seed=0))
    values = draw_matheron_paths(fantasies, torch.Size([3]))(NEW)
    assert_close(values, fantasies.posterior(NEW).mean[..., 0].expand(3, -1, -1), rtol=0, atol=1e-5)
