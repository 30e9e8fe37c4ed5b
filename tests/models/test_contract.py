"""Our models meet BoTorch's contract, alone and in a list."""

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelListGP, SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler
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
            expected = model.posterior(points).variance @ weights.square()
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
