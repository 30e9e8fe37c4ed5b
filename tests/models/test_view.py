"""Users' own models, against a Gauss rule applied to each model's own joint posterior."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from botorch.acquisition import PosteriorMean, qLogExpectedImprovement
from botorch.models import (
    KroneckerMultiTaskGP,
    ModelListGP,
    MultiTaskGP,
    SingleTaskGP,
)
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.robust_relevance_pursuit_model import RobustRelevancePursuitSingleTaskGP
from botorch.models.transforms import Normalize
from botorch.models.transforms.input import ChainedInputTransform, InputStandardize
from botorch.models.transforms.outcome import StratifiedStandardize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import LinearKernel, MaternKernel, MultitaskKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean, LinearMean, MultitaskMean

import pn_torch as pn
from pn_torch.models.view import as_process, default_observe

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")

BOX = pn.Uniform([2.0, -1.0], [4.0, 0.5])
X = BOX.sample(14, seed=0, method="sobol")
Y = torch.stack([100 + 3 * X[:, 0].sin() + X[:, 1], -50 * (X[:, 0] * X[:, 1]).cos()], -1)
_nodes, _weights = map(torch.tensor, np.polynomial.legendre.leggauss(20))
NODES = BOX.from_unit(torch.cartesian_prod(_nodes, _nodes) / 2 + 0.5)
WEIGHTS = torch.outer(_weights, _weights).flatten() / 4


def perturbed(model):
    """Hyperparameters that differ between outputs, without the cost of a fit."""
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.rand_like(parameter)
    return model


def long_format(labels=(0, 1), column=2):
    task = torch.tensor(labels).double().repeat(7).unsqueeze(-1)
    values = torch.where(task == labels[0], Y[:, :1], Y[:, 1:])
    return torch.cat([X[:, :column], task, X[:, column:]], -1), values, column


def single(Y=Y[:, :1], **options):
    return SingleTaskGP(X, Y, **{"input_transform": Normalize(2), **options})


def robust(**options):
    model = RobustRelevancePursuitSingleTaskGP(X, Y[:, :1], **options)
    model.likelihood.noise_covar.expand_support([3, 8])
    return model


class Plain(gpytorch.models.ExactGP):
    def __init__(self, y, mean, kernel, likelihood):
        super().__init__(X, y, likelihood)
        self.trend, self.kernel = mean, kernel
        self.double()

    def forward(self, x):
        normal = MultivariateNormal if self.train_targets.ndim == 1 else MultitaskMultivariateNormal
        return normal(self.trend(x), self.kernel(x))


BATCH_X, BATCH_Y = torch.stack([X, X.flip(0) * 0.9 + 0.1]), torch.stack([Y, 2 * Y])
MODELS = {
    "default": single,
    "no transforms": lambda: single(input_transform=None, outcome_transform=None),
    "fixed noise": lambda: single(train_Yvar=torch.linspace(0.01, 0.3, 14).double()[:, None]),
    "two outputs": lambda: single(Y),
    "two outputs, fixed noise": lambda: single(Y, train_Yvar=0.01 * Y.abs()),
    "linear mean": lambda: single(mean_module=LinearMean(2)),
    "sum": lambda: single(covar_module=RBFKernel(active_dims=[1]) + ScaleKernel(LinearKernel())),
    "chained": lambda: single(
        input_transform=ChainedInputTransform(a=InputStandardize(2), b=Normalize(2, indices=[1]))
    ),
    "batch": lambda: SingleTaskGP(
        BATCH_X, BATCH_Y, input_transform=Normalize(2, bounds=BOX.bounds)
    ),
    "batch of transforms": lambda: SingleTaskGP(
        BATCH_X, BATCH_Y[..., :1], input_transform=Normalize(2, batch_shape=torch.Size([2]))
    ),
    "multitask": lambda: MultiTaskGP(*long_format(), input_transform=Normalize(3, indices=[0, 1])),
    "multitask, odd labels": lambda: MultiTaskGP(*long_format((1, 2), column=0)),
    "multitask, one output": lambda: MultiTaskGP(*long_format(column=1), output_tasks=[1]),
    "multitask, fixed noise": lambda: MultiTaskGP(*long_format(), train_Yvar=0.1 * Y[:, :1]),
    "multitask, product": lambda: MultiTaskGP(
        *long_format(), covar_module=RBFKernel(active_dims=[0]) * RBFKernel(active_dims=[1])
    ),
    "multitask, kernel of the task": lambda: MultiTaskGP(
        *long_format((3, 7), column=1), covar_module=RBFKernel() * ScaleKernel(RBFKernel())
    ),
    "multitask, linear mean": lambda: MultiTaskGP(
        *long_format(column=1), mean_module=LinearMean(3)
    ),
    "multitask, unobserved": lambda: MultiTaskGP(*long_format(), all_tasks=[0, 1, 2]),
    "robust": robust,
    "robust, fixed noise": lambda: robust(train_Yvar=0.01 * Y[:, :1]),
    "list": lambda: ModelListGP(single(), SingleTaskGP(X[:9], Y[:9, 1:])),
    "plain": lambda: Plain(Y[:, 0], LinearMean(2), ScaleKernel(RBFKernel()), GaussianLikelihood()),
    "plain multitask": lambda: Plain(
        Y,
        MultitaskMean(ConstantMean(), 2),
        MultitaskKernel(RBFKernel(), 2),
        MultitaskGaussianLikelihood(2, rank=1),
    ),
}


def gauss_rule(normal):
    """The mean and covariance of the rule, from a joint normal over the nodes and outputs."""
    several = isinstance(normal, MultitaskMultivariateNormal)
    mean = normal.mean if several else normal.mean.unsqueeze(-1)
    eye = torch.eye(mean.shape[-1]).double()
    by_point = not several or normal._interleaved
    rule = torch.kron(WEIGHTS[None], eye) if by_point else torch.kron(eye, WEIGHTS[None])
    return WEIGHTS @ mean, rule @ normal.covariance_matrix @ rule.mT


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_integral_is_that_of_the_models_own_posterior(name, training):
    model = perturbed(MODELS[name]()).train(training)
    before = copy.deepcopy(model.state_dict())
    result = pn.integrate_model(model, BOX)
    assert model.training == training and result.method in ("closed form", "1-D rule")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)

    model.eval()
    normal = model(NODES) if isinstance(model, Plain) else model.posterior(NODES).distribution
    mean, covariance = gauss_rule(normal)
    torch.testing.assert_close(result.mean, mean, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(result.covariance, covariance, rtol=1e-6, atol=1e-10)


def test_kronecker_multitask_matches_its_dense_twin():
    # Its own posterior exposes only a diagonal covariance.
    model = perturbed(KroneckerMultiTaskGP(X, Y))
    twin = Plain(Y, model.mean_module, model.covar_module, model.likelihood).eval()
    result = pn.integrate_model(model, BOX)
    mean, covariance = gauss_rule(twin(NODES))
    torch.testing.assert_close(result.mean, mean)
    torch.testing.assert_close(result.covariance, covariance)
    torch.testing.assert_close(result.mean, WEIGHTS @ model.posterior(NODES).mean)


def test_stratified_standardize():
    train_X, train_Y, column = long_format()
    transform = StratifiedStandardize(column, torch.tensor([0, 1]), dtype=torch.float64)
    model = perturbed(MultiTaskGP(train_X, train_Y, column, outcome_transform=transform))
    result = pn.integrate_model(model, BOX)
    torch.testing.assert_close(result.Y, train_Y)
    for task in range(2):
        nodes = torch.cat([NODES, torch.full_like(NODES[:, :1], task)], -1)
        mean, covariance = gauss_rule(model.posterior(nodes).distribution)
        torch.testing.assert_close(result.mean[task], mean[0])
        torch.testing.assert_close(result.variance[task], covariance[0, 0])


@pytest.mark.parametrize("draws", [False, True])
def test_an_ensemble_gives_a_mixture(draws):
    lengthscale = torch.tensor([0.3, 0.8, 2.0]).double().view(3, 1, 1).expand(3, 1, 2)
    model = EnsembleMapSaasSingleTaskGP(X, Y[:, :1], num_taus=3, input_transform=Normalize(2))
    model.covar_module.base_kernel.lengthscale = lengthscale
    if draws:
        # SaasFullyBayesianSingleTaskGP's layout: one copy of the data, and a batch of modules.
        model.train_inputs, model.train_targets = (X,), model.train_targets[0]
        model.outcome_transform = single().outcome_transform
    result = pn.integrate_model(model, BOX)
    means, covariances = gauss_rule(model.posterior(NODES).distribution)
    # The Gauss rule converges only algebraically for the Matérn kernel.
    torch.testing.assert_close(result.mean, means.mean(0), rtol=1e-7, atol=0)
    variance = covariances.mean(0)[0] + means.var(0, correction=0)
    torch.testing.assert_close(result.variance, variance, rtol=1e-3, atol=0)
    torch.testing.assert_close(result.Y, Y[:, :1])
    members = torch.distributions.Normal(means.flatten(), covariances.flatten().sqrt())
    assert members.cdf(result.interval(0.9)[1]).mean().item() == pytest.approx(0.95, abs=1e-4)
    assert result.rsample([20_000]).var().item() == pytest.approx(variance.item(), rel=0.1)
    posterior = pn.IntegratedModel(model, pn.Uniform(-1, 0.5), [1]).posterior(X[:5, None, :1])
    assert posterior.mean.shape == (5, 3, 1, 1)


@pytest.mark.parametrize(
    "name",
    ["default", "fixed noise", "two outputs", "two outputs, fixed noise", "robust", "list"]
    + ["multitask", "multitask, unobserved", "multitask, fixed noise"],
)
def test_noise_of_a_new_observation_and_data_are_in_the_users_units(name):
    model = perturbed(MODELS[name]())
    points = X[:1]
    own = (
        model.posterior(points, observation_noise=True).variance - model.posterior(points).variance
    )
    marginal = as_process(model)(default_observe(model)(points))
    torch.testing.assert_close(marginal.noise, own.flatten())


def test_an_outlier_of_a_robust_model_is_not_its_noise():
    x = torch.linspace(0, 1, 100, dtype=torch.float64).unsqueeze(-1)
    y = (40 * x).sin() + 10 * (torch.arange(100) == 30).unsqueeze(-1)
    model = RobustRelevancePursuitSingleTaskGP(x, y)
    model.covar_module.lengthscale = 0.05
    model.likelihood.noise_covar.expand_support([30]).raw_rho.data.fill_(0.99)
    nodes, weights = map(torch.tensor, np.polynomial.legendre.leggauss(100))
    own = weights / 2 @ model.posterior(nodes[:, None] / 2 + 0.5).mean
    torch.testing.assert_close(pn.integrate_model(model, pn.Uniform(0, 1)).mean, own)
    assert as_process(model).noise < 0.02


def test_weights_are_the_derivative_in_the_values():
    model = perturbed(single(Y))
    result = pn.integrate_model(model, BOX)
    torch.testing.assert_close(result.X, X)
    torch.testing.assert_close(result.Y, Y)
    model.train_targets[1, 3] += 1 / model.outcome_transform.stdvs[0, 1]
    change = pn.integrate_model(model, BOX).mean - result.mean
    torch.testing.assert_close(change, result.weights[:, 2 * 3 + 1])


def test_gradient_in_the_users_hyperparameters():
    model = single()
    raw = model.covar_module.raw_lengthscale
    (gradient,) = torch.autograd.grad(pn.integrate_model(model, BOX).variance, raw)
    values = []
    for step in (1e-6, -2e-6):
        raw.data[0, 0] += step
        values.append(pn.integrate_model(model, BOX).variance.item())
    assert gradient[0, 0].item() == pytest.approx((values[0] - values[1]) / 2e-6, rel=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_float32_model_stays_float32():
    model = SingleTaskGP(X.float(), Y[:, :1].float(), input_transform=Normalize(2))
    result = pn.integrate_model(model, BOX)
    assert model.covar_module.raw_lengthscale.dtype == torch.float32
    own = WEIGHTS @ model.posterior(NODES.float()).mean.double()
    torch.testing.assert_close(result.mean, own, rtol=1e-5, atol=0)


def test_a_subclassed_kernel_and_a_custom_mean_are_discretised():
    class Squared(RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(x1, x2, **params) ** 2

    class Wave(gpytorch.means.Mean):
        def forward(self, x):
            return x.sum(-1).sin()

    for model in (single(covar_module=Squared()), single(mean_module=Wave())):
        result = pn.integrate_model(model, BOX)
        mean, covariance = gauss_rule(model.posterior(NODES).distribution)
        assert result.method == "discretised"
        assert 0 < result.variance - result.model_variance < 1e-5
        assert (result.mean - mean).abs() < 4 * (result.variance - result.model_variance).sqrt()
        assert result.variance.item() == pytest.approx(covariance.item(), rel=0.02)


def test_the_difference_of_two_scenarios_has_the_joint_variance():
    model, other = single(), pn.Uniform([2.1, -1.0], [4.0, 0.5])
    joint = pn.integrate_model(model, [BOX, other])
    difference = pn.integrate_model(model, pn.Integral(BOX) - pn.Integral(other))
    signs = torch.tensor([1.0, -1.0]).double()
    torch.testing.assert_close(difference.mean[0], signs @ joint.mean)
    torch.testing.assert_close(difference.variance[0], signs @ joint.covariance @ signs)
    assert difference.variance < 0.2 * joint.variance.sum()


@pytest.mark.parametrize("kernel", [RBFKernel, MaternKernel])
def test_partial_integral_matches_a_gauss_rule(kernel):
    model = single(covar_module=kernel(ard_num_dims=2))
    w, x = 0.75 * _nodes - 0.25, torch.tensor([2.5, 3.7]).double()
    full = model.posterior(torch.cartesian_prod(x, w)).distribution
    rule = torch.kron(torch.eye(2).double(), _weights[None] / 2)
    expectation = pn.IntegratedModel(model, pn.Uniform(-1, 0.5), dims=[1])
    partial = expectation.posterior(x[:, None]).distribution
    torch.testing.assert_close(partial.mean, rule @ full.mean, rtol=1e-7, atol=0)
    covariance = rule @ full.covariance_matrix @ rule.mT
    torch.testing.assert_close(partial.covariance_matrix, covariance, rtol=1e-3, atol=1e-7)
    rest = pn.integrate_model(expectation, pn.Uniform(2, 4))
    torch.testing.assert_close(rest.mean, pn.integrate_model(model, BOX).mean)


def test_an_input_held_fixed():
    nodes = pn.Uniform([0, 1], [1, 3]).sample(12, seed=1)
    kernel = LinearKernel(active_dims=[0]) * LinearKernel(active_dims=[1])
    model = pn.FunctionalGP(nodes, nodes.prod(-1), covar_module=kernel)
    held = pn.Integral(pn.Uniform(0, 1), dims=[0], at=[2.0])
    assert model.posterior_of(held).mean.item() == pytest.approx(1, abs=1e-9)


def test_optimize_acqf_maximises_an_expectation():
    square = pn.Uniform([0, 0], [1, 1])
    nodes = square.sample(40, seed=0, method="sobol")
    model = pn.FunctionalGP(
        nodes, -((nodes[:, 0] - nodes[:, 1] ** 2) ** 2), covar_module=RBFKernel(ard_num_dims=2)
    )
    expectation = pn.IntegratedModel(model, pn.Uniform(0, 1), dims=[1])
    options = {"bounds": square.bounds[:, :1], "q": 1, "num_restarts": 2, "raw_samples": 16}
    for acquisition in (PosteriorMean(expectation), qLogExpectedImprovement(expectation, -0.2)):
        assert optimize_acqf(acquisition, **options)[0].item() == pytest.approx(1 / 3, abs=5e-3)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("noise", [None, 0.01])
def test_fantasies_whose_data_have_a_graph(columns, noise):
    values = Y[:, :columns]
    model = single(values, train_Yvar=noise and noise * values.abs())
    candidates = BOX.sample(2, seed=1).requires_grad_()
    fantasies = model.fantasize(candidates, SobolQMCNormalSampler(torch.Size([3]), seed=0))
    result = pn.integrate_model(fantasies, BOX)
    torch.testing.assert_close(result.mean, WEIGHTS @ fantasies.posterior(NODES).mean)
