"""Models beyond plain exact GPs, against brute-force draws from their own posteriors."""

import copy

import gpytorch
import numpy as np
import pytest
import scipy.stats
import torch
from botorch.models import (
    HigherOrderGP,
    ModelListGP,
    MultiTaskGP,
    SingleTaskGP,
    SingleTaskVariationalGP,
)
from botorch.models.deterministic import GenericDeterministicModel
from botorch.models.ensemble import EnsembleModel
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Bilog, Log, Normalize, Standardize, Warp
from botorch.models.transforms.input import AppendFeatures, ChainedInputTransform, Log10
from botorch.models.transforms.outcome import ChainedOutcomeTransform
from botorch.posteriors import TorchPosterior
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from torch.testing import assert_close

import pn_torch as pn

pytestmark = pytest.mark.filterwarnings("ignore")

BOX = pn.Uniform([0.1, -1.0], [4.0, 0.5])
X = BOX.sample(12, seed=0, method="sobol")
Y = torch.stack([(X[:, 0].sin() + X[:, 1]).exp(), 2 + (X[:, 0] * X[:, 1]).cos()], -1)
_nodes, _weights = (torch.tensor(t) / 2 for t in np.polynomial.legendre.leggauss(20))
NODES = BOX.from_unit(torch.cartesian_prod(_nodes, _nodes) + 0.5)
WEIGHTS = torch.outer(_weights, _weights).flatten()


def single(Y=Y[:, :1], **options):
    model = SingleTaskGP(X, Y, **{"input_transform": Normalize(2, bounds=BOX.bounds), **options})
    model.covar_module.lengthscale = 0.4
    return model


def warp():
    transform = Warp(2, [0, 1], bounds=BOX.bounds).double()
    transform.concentration0.data = torch.tensor([0.7, 1.5]).double()
    transform.concentration1.data = torch.tensor([1.3, 0.6]).double()
    return transform


def variational(Y=Y[:, :1], **options):
    model = SingleTaskVariationalGP(X, Y, inducing_points=6, **options)
    model.posterior(X)
    for name, parameter in model.named_parameters():
        if "variational_distribution" in name:
            parameter.data = 0.3 * parameter.data + 0.2 * torch.rand_like(parameter)
    return model.train()  # which empties its caches


class Deep(SingleTaskGP):
    def __init__(self):
        super().__init__(X, Y[:, :1], covar_module=ScaleKernel(RBFKernel(ard_num_dims=3)))
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh()).double()

    def forward(self, x):
        return super().forward(2 * self.net(x))


class PlainDeep(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(X, Y[:, 0], gpytorch.likelihoods.GaussianLikelihood())
        self.trend, self.kernel = gpytorch.means.ConstantMean(), RBFKernel()
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.trend(x), self.kernel(x.sin()))


class Members(EnsembleModel):
    _num_outputs = 1

    def forward(self, X):
        rates = X.new_tensor([1.0, 1.5, 3.0]).view(3, 1, 1)
        return (rates * X.sum(-1, keepdim=True).unsqueeze(-3)).sin()


class OnlyDraws(Model):
    """A line with a heavy-tailed slope, whose posterior has no covariance to read."""

    num_outputs = 1

    def posterior(self, X, **options):
        slope = torch.distributions.StudentT(9.0, X.new_ones(*X.shape[:-2], 1, 1))
        posterior = TorchPosterior(slope)
        posterior.rsample = lambda shape: slope.rsample(shape) * X[..., :1]
        return posterior


def multitask(**options):
    tasks = (torch.arange(12) % 2).unsqueeze(-1)
    return MultiTaskGP(torch.cat([X, tasks], -1), Y.gather(1, tasks), -1, **options)


def saas():
    class Unknown(Normalize):
        pass

    model = EnsembleMapSaasSingleTaskGP(X, Y[:, :1], num_taus=2, input_transform=Unknown(2))
    model.covar_module.base_kernel.lengthscale = (
        torch.tensor([0.6, 1.5]).view(2, 1, 1).expand(2, 1, 2)
    )
    model.covar_module.outputscale = 0.5
    return model


GENERAL = "discretised posterior"
MODELS = {
    "log": (lambda: single(outcome_transform=Log()), GENERAL),
    "log, two outputs": (
        lambda: single(Y, outcome_transform=ChainedOutcomeTransform(a=Log(), b=Standardize(2))),
        GENERAL,
    ),
    "multitask, warp": (
        lambda: multitask(input_transform=Warp(3, [0], bounds=BOX.bounds[:, :1])),
        GENERAL,
    ),
    "ensemble, own transform": (saas, GENERAL),
    "bilog": (lambda: single(Y[:, :1] - 1, outcome_transform=Bilog()), GENERAL),
    "warp": (lambda: single(input_transform=warp()), "1-D rule"),
    "warp, two outputs": (lambda: single(Y, input_transform=warp()), "1-D rule"),
    "warp, radial": (
        lambda: single(input_transform=warp(), covar_module=MaternKernel()),
        "1-D rule",
    ),
    "log10": (
        lambda: single(input_transform=ChainedInputTransform(a=Log10([0]), b=Normalize(2))),
        "1-D rule",
    ),
    "variational": (variational, "closed form"),
    "variational, transforms": (
        lambda: variational(input_transform=Normalize(2), outcome_transform=Standardize(1)),
        "closed form",
    ),
    "variational, two outputs": (lambda: variational(Y), GENERAL),
    "deep kernel": (Deep, GENERAL),
    "plain deep kernel": (PlainDeep, GENERAL),
    "ensemble of networks": (Members, GENERAL),
    "only draws": (OnlyDraws, GENERAL),
    "list": (lambda: ModelListGP(single(outcome_transform=Log()), single()), GENERAL),
}


@torch.no_grad()
def draws(model, points, count=8000):
    """``S x n x m`` draws; an ensemble's members take turns."""
    if isinstance(model, PlainDeep):
        return model.eval()(points).rsample(torch.Size([count])).unsqueeze(-1)
    return model.posterior(points).rsample(torch.Size([count])).flatten(end_dim=-3)


def assert_moments(mean, covariance, samples):
    spread = samples.std(0)
    assert ((mean - samples.mean(0)).abs() < 0.08 * spread).all()
    error = (covariance - torch.atleast_2d(samples.T.cov())) / spread / spread[:, None]
    assert error.abs().max() < 0.12


@pytest.mark.parametrize("name", MODELS)
def test_integrals_are_those_of_draws(name):
    build, method = MODELS[name]
    model = build()
    before, training = copy.deepcopy(model.state_dict()), model.training
    result = pn.integrate_model(model, BOX)
    assert result.method == method and model.training == training
    assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert_moments(result.mean, result.covariance, WEIGHTS @ draws(model, NODES))


@pytest.mark.parametrize(
    "name",
    ["log", "log, two outputs", "warp", "variational", "deep kernel", "ensemble of networks"],
)
def test_partial_integrals_are_those_of_draws(name):
    model, x = MODELS[name][0](), torch.tensor([0.5, 1.0, 3.7]).double()
    expectation = pn.IntegratedModel(model, pn.Uniform(-1, 0.5), [1], dim=2)
    samples = draws(model, torch.cartesian_prod(x, 1.5 * _nodes - 0.25)).unflatten(1, (3, -1))
    joint = expectation.posterior(x[:, None]).distribution
    assert_moments(joint.loc, joint.covariance_matrix, (_weights @ samples).flatten(1))
    alone = expectation.posterior(x[:, None, None])
    assert_close(alone.variance.flatten(), joint.covariance_matrix.diagonal())


@pytest.mark.parametrize("name", ["warp", "log10", "variational"])
def test_exact_rules_are_exact(name):
    model = MODELS[name][0]()
    # Nodes that crowd at the ends, where a warp is singular.
    u, w = (torch.tensor(t) / 2 for t in np.polynomial.legendre.leggauss(40))
    u, w = (1 + (torch.pi * u).sin()) / 2, w * (torch.pi * u).cos() * torch.pi / 2
    own = model.posterior(BOX.from_unit(torch.cartesian_prod(u, u))).distribution
    weights, result = torch.outer(w, w).flatten(), pn.integrate_model(model, BOX)
    assert_close(result.mean[0], weights @ own.mean, rtol=1e-6, atol=0)
    assert_close(result.variance[0], weights @ own.covariance_matrix @ weights, rtol=1e-4, atol=0)


def test_the_error_of_the_points_is_in_the_variance():
    model = GenericDeterministicModel(lambda X: (X[..., :1] > 0.3) * X.exp().prod(-1, True))
    measure = pn.Product(pn.Uniform(0, 1), scipy.stats.norm(0, 0.5))
    result = pn.integrate_model(model, measure)
    truth = (np.e - np.exp(0.3)) * np.exp(0.125)
    assert 0 < abs(result.mean - truth) < 3 * result.stddev < 1e-2
    with pytest.raises(ValueError, match="give its number of inputs"):
        pn.IntegratedModel(model, pn.Uniform(0, 1), [0])
    with pytest.raises(ValueError, match="no derivatives"):
        pn.integrate_model(model, pn.operators.Gradient().at([[0.5, 0.5]]))


def test_features_that_are_appended_at_prediction_are_left_out():
    appended = ChainedInputTransform(a=AppendFeatures(X[:3, 1:]), b=Normalize(2, bounds=BOX.bounds))
    model = single(input_transform=appended)
    assert_close(pn.integrate_model(model, BOX).mean, pn.integrate_model(single(), BOX).mean)
    assert model.posterior(X[:2, :1]).mean.shape == (6, 1)


@pytest.mark.parametrize("name", ["warp", "variational", "deep kernel"])
def test_criteria_foresee_the_variance_after_new_values(name):
    model, new = MODELS[name][0]().eval(), BOX.sample(6, seed=3).view(3, 2, 2)
    acqf = pn.qBayesRisk(model, BOX)
    joint = model.posterior(torch.cat([new, NODES.expand(3, -1, -1)], -2)).distribution
    noisy = model.posterior(new, observation_noise=True).distribution.covariance_matrix
    cross = joint.covariance_matrix[:, :2, 2:] @ WEIGHTS
    fall = (cross * torch.linalg.solve(noisy, cross)).sum(-1)
    before = WEIGHTS @ joint.covariance_matrix[0, 2:, 2:] @ WEIGHTS
    assert_close(acqf.criterion(new), before - fall, rtol=0.02, atol=0)


def test_designs_under_a_log_outcome():
    model = single(outcome_transform=Log())
    acqf = pn.qBPN(model, BOX)
    nodes = pn.optimal_design(acqf, BOX, 1, maxiter=5)
    assert acqf(nodes) >= acqf(BOX.sample(32, seed=1).unsqueeze(-2)).max()
    w = pn.Empirical([-0.8, 0.0, 0.4])
    acqf = pn.qIntegratedKnowledgeGradient(model, w, [1], BOX.bounds[:, :1], num_decisions=16)
    grid = torch.linspace(0.1, 4, 79).double()
    means = model.posterior(torch.cartesian_prod(grid, w.points[:, 0])).mean.view(79, 3).mean(-1)
    assert acqf.best.item() == pytest.approx(grid[means.argmax()].item(), abs=0.05)
    assert acqf(pn.optimal_design(acqf, acqf.space, 1)).isfinite()


@pytest.mark.parametrize("name", ["log", "warp", "variational"])
def test_gradients_in_the_hyperparameters(name):
    model = MODELS[name][0]()
    wanted = "concentration0" if name == "warp" else "raw_lengthscale"
    (raw,) = (p for key, p in model.named_parameters() if key.endswith(wanted))
    line = pn.Integral(pn.Uniform(-1, 0.5), dims=[1], at=[2.0])
    (gradient,) = torch.autograd.grad(pn.integrate_model(model, line).variance, raw)
    values = []
    for step in (1e-5, -2e-5):
        raw.data.view(-1)[1] += step
        values.append(pn.integrate_model(model, line).variance.item())
    assert gradient.view(-1)[1].item() == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-4)


@pytest.mark.parametrize("shape", [(2, 3), (6,)])
def test_a_higher_order_gp_is_integrated_exactly(shape):
    torch.manual_seed(0)
    values = 100 + torch.cat([Y, 2 * Y, Y.square()], -1).view(12, *shape)
    model = HigherOrderGP(X, values, input_transform=Normalize(2, bounds=BOX.bounds)).eval()
    result = pn.integrate_model(model, BOX)
    assert result.method == "closed form"
    with torch.no_grad():
        assert_close(result.mean, WEIGHTS @ model.posterior(NODES).mean.flatten(1))
        # Its own posterior has no covariance between points, so condition its prior here.
        both = model.input_transform(torch.cat([X, NODES]))
        K, n = model.forward(both).covariance_matrix, values.numel()
        rule = torch.kron(WEIGHTS.unsqueeze(0), torch.eye(6).double())
        cross, noisy = rule @ K[n:, :n], K[:n, :n] + model.likelihood.noise * torch.eye(n)
        covariance = rule @ K[n:, n:] @ rule.T - cross @ torch.linalg.solve(noisy, cross.T)
    assert_close(result.covariance, covariance * model.outcome_transform.stdvs**2)
    (slope,) = torch.autograd.grad(result.variance.sum(), model.likelihood.noise_covar.raw_noise)
    assert slope > 0


def test_a_higher_order_gp_without_a_rule_is_refused_with_the_cause():
    values = torch.cat([Y, 2 * Y], -1).view(12, 2, 2)
    with pytest.raises(ValueError, match="The outcome transform Log is not affine"):
        pn.integrate_model(HigherOrderGP(X, values, outcome_transform=Log()), BOX)
    with pytest.raises(ValueError, match="no batch dimension"):
        pn.integrate_model(HigherOrderGP(X.repeat(2, 1, 1), values.repeat(2, 1, 1, 1)), BOX)
