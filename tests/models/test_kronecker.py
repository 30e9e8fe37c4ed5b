"""KroneckerGP against dense algebra."""

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.optim import optimize_acqf
from gpytorch.kernels import IndexKernel, MultitaskKernel, RBFKernel
from gpytorch.means import ConstantMean, MultitaskMean, ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.gp.conditioned import Conditioned
from pn_torch.gp.constants import CorrelatedMean
from pn_torch.gp.kronecker import Kronecker

SQUARE = pn.Uniform([0, 0], [1, 1])
LINE = pn.Uniform(0, 1)
TIGHT = {"rtol": 1e-9, "atol": 1e-9}
NOISES = {
    "none": None,
    "one": 0.05,
    "per output": [[0.3, 0.01, 0.1, 0.02, 0.2]],
    "some exact": [[0.3, 0.0, 0.1, 0.0, 0.2]],
}


def kernel(nu=1.5, lengthscale=0.4):
    result = pn.kernels.ProductMaternKernel(nu).double()
    result.lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    return result


def data(n=7, D=5):
    root = torch.randn(D, D, dtype=torch.float64)
    Y = torch.randn(n, D, dtype=torch.float64) + torch.arange(D)
    return SQUARE.sample(n, seed=1), Y, root @ root.T / D + 0.2 * torch.eye(D)


def known_constants():
    mean = MultitaskMean(ConstantMean(), 5).double()
    for i, part in enumerate(mean.base_means):
        part.constant = torch.tensor(i / 2, dtype=torch.float64)
    return mean


def dense_twin(model):
    """The same model, conditioned by the dense solver."""
    twin = model._clone()
    twin._condition = lambda process, seen: pn.FunctionalGP._condition(twin, process, seen)
    return twin


def mixed_target():
    X = SQUARE.sample(3, seed=5)
    return pn.Functional.stack(
        pn.Integral(SQUARE),
        pn.Integral(pn.Lebesgue([0, 0], [2, 1]), output=1) - 0.5 * pn.Evaluation(X[:1], output=3),
        torch.tensor([1.0, -2.0, 3.0]) * pn.Evaluation(X, output=[0, 4, 2]),
        pn.operators.Partial(0).at(X[:2]),
    )


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_integrals_match_the_slides_formula(noise):
    X, Y, B = data()
    model = pn.KroneckerGP(X, Y, noise, B, kernel(), ZeroMean())
    result = pn.integrate_model(model, SQUARE)
    K = torch.kron(kernel()(X).to_dense(), B)
    K = K + torch.tensor(noise or 0.0, dtype=torch.float64).expand(7, 5).flatten().diag()
    z = torch.kron(pn.kernel_mean(kernel(), SQUARE, X)[:, None], B)
    weights = torch.linalg.solve(K, z).T
    assert isinstance(model.process(), Kronecker)
    assert_close(result.weights, weights, **TIGHT)
    assert_close(result.mean, weights @ Y.flatten(), **TIGHT)
    assert_close(result.covariance, pn.kernel_variance(kernel(), SQUARE) * B - weights @ z, **TIGHT)
    density = torch.distributions.MultivariateNormal(torch.zeros(35).double(), K)
    assert_close(model.process().log_likelihood(), density.log_prob(Y.flatten()), **TIGHT)


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
@pytest.mark.parametrize(
    "mean", [lambda: None, known_constants, pn.PolynomialMean, lambda: pn.PolynomialMean(1)]
)
def test_any_functional_and_its_gradients_match_the_dense_solver(noise, mean):
    X, Y, B = data()
    B.requires_grad_(), Y.requires_grad_()
    model = pn.KroneckerGP(X, Y, noise, B, kernel(), mean())
    target, probe, found = mixed_target(), torch.randn(19, 19, dtype=torch.float64), []
    for each in (model, dense_twin(model)):
        posterior = each.posterior_of(target)
        values = [posterior.mean, posterior.variance, posterior.covariance, posterior.weights]
        values.append(each.compute_custom_loss())
        inputs = [B, Y, each.covar_module.data_kernel.raw_lengthscale]
        for value in (
            values[0] @ probe[0],
            values[1] @ probe[1],
            (values[2] * probe).sum(),
            values[4],
        ):
            values += torch.autograd.grad(value, inputs, retain_graph=True, materialize_grads=True)
        found.append(values)
    assert isinstance(model.process(), Kronecker)
    assert isinstance(dense_twin(model).process(), Conditioned)
    assert_close(found[0][:5], found[1][:5], **TIGHT)
    assert_close(found[0][5:], found[1][5:], rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("noise", [None, 0.1])
def test_gradients_are_right_at_the_identity(noise):
    X, Y, _ = data(5, 3)

    def outcome(B):
        model = pn.KroneckerGP(X, Y, noise, B, kernel())
        posterior = model.posterior_of(SQUARE)
        return model.compute_custom_loss(), posterior.mean, posterior.covariance

    identity = torch.eye(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(outcome, identity, fast_mode=True)


def test_without_noise_the_means_are_those_of_independent_quadrature():
    X, Y, _ = data()
    alone = pn.FunctionalGP(X, Y, covar_module=kernel()).posterior_of(SQUARE).mean
    for B in (torch.ones(5, 5), torch.eye(5), None):
        joint = pn.KroneckerGP(X, Y, None, B, kernel()).posterior_of(SQUARE)
        assert_close(joint.mean, alone, **TIGHT)


def test_with_noise_sharing_helps_under_the_default_mean():
    X, angles = LINE.sample(16, seed=0, method="sobol"), torch.linspace(0, 1, 64).double()
    Y = 5 + (3 * X + angles).sin() + 0.3 * torch.randn(16, 64)
    truth = 5 + (angles.cos() - (3 + angles).cos()) / 3
    B = pn.kernels.FeatureTaskKernel(RBFKernel(), angles)
    joint = pn.KroneckerGP(X, Y, 0.09, B, kernel(2.5, 0.7))
    alone = pn.FunctionalGP(X, Y, 0.09, kernel(2.5, 0.7))
    errors = [(m.posterior_of(LINE).mean - truth).norm() for m in (joint, alone)]
    assert isinstance(joint.mean_module, CorrelatedMean) and errors[0] < errors[1] / 2.5


@pytest.mark.parametrize("noise", [None, 0.01])
@pytest.mark.parametrize("scale, shift", [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_the_answer_follows_the_scale_of_the_values(noise, scale, shift):
    X, Y, B = data()
    plain = pn.integrate_model(pn.KroneckerGP(X, Y, noise, B), SQUARE)
    model = pn.KroneckerGP(X, scale * Y + shift, noise and noise * scale**2, B)
    result = pn.integrate_model(model, SQUARE)
    assert_close((result.mean - shift) / scale, plain.mean, rtol=0, atol=1e-5)
    assert_close(result.stddev / scale, plain.stddev, rtol=1e-4, atol=0)


@pytest.mark.parametrize("noise", [None, 0.1])
def test_a_singular_task_covariance_is_accepted(noise):
    angles = torch.linspace(0, 0.8, 64, dtype=torch.float64)
    B, X = ((angles[:, None] - angles).cos() - 1).exp(), LINE.sample(6, seed=0)
    assert torch.linalg.cholesky_ex(B).info
    model = pn.KroneckerGP(X, (X + angles).cos(), noise, B, kernel(), ZeroMean())
    result, dense = pn.integrate_model(model, LINE), dense_twin(model).posterior_of(LINE)
    assert_close(result.mean, dense.mean, rtol=0, atol=1e-7)
    assert_close(result.covariance, dense.covariance, **TIGHT)
    assert result.rsample(3).isfinite().all() and model.compute_custom_loss().isfinite()


def test_noise_that_differs_between_nodes_falls_to_the_dense_solver():
    X, Y, B = data()
    Yvar = torch.rand(7, 5, dtype=torch.float64)
    model = pn.KroneckerGP(X, Y, Yvar, B, kernel(), ZeroMean())
    K = torch.kron(kernel()(X).to_dense(), B) + Yvar.flatten().diag()
    z = torch.kron(pn.kernel_mean(kernel(), SQUARE, X)[:, None], B)
    assert_close(model.posterior_of(SQUARE).mean, z.T @ K.inverse() @ Y.flatten(), **TIGHT)


@pytest.mark.parametrize("noise", [None, 0.1])
def test_conditioning_keeps_the_structure_where_it_can(noise):
    X, Y, B = data()
    whole = pn.KroneckerGP(X, Y, noise, B, kernel(), pn.PolynomialMean())
    for n in (0, 4):
        first = pn.KroneckerGP(X[:n], Y[:n], noise, B, kernel(), pn.PolynomialMean())
        grown = first.condition_on_observations(X[n:], Y[n:], noise=noise)
        assert isinstance(grown.process(), Kronecker)
        assert_close(grown.posterior(X / 2).mean, whole.posterior(X / 2).mean, **TIGHT)
    one_more = whole.condition(pn.Evaluation([[0.5, 0.5]], output=2), [1.0])
    found = [
        (m.posterior_of(SQUARE), m.compute_custom_loss()) for m in (one_more, dense_twin(one_more))
    ]
    assert_close(*([p.mean, p.covariance, p.weights, loss] for p, loss in found), **TIGHT)


@pytest.mark.parametrize("noise", [None, 0.1])
def test_batches_of_values_and_of_test_points(noise):
    X, Y, B = data()
    model = pn.KroneckerGP(X, torch.stack([Y, -2 * Y]), noise, B, kernel())
    points = torch.rand(4, 1, 3, 2, dtype=torch.float64)
    own, dense = model.posterior(points), dense_twin(model).posterior(points)
    assert isinstance(model.process(), Kronecker) and own.mean.shape == (4, 2, 3, 5)
    assert_close(own.mean, dense.mean, **TIGHT)
    assert_close(own.distribution.covariance_matrix, dense.distribution.covariance_matrix, **TIGHT)


@pytest.mark.parametrize("options", [{}, {"rank": 1}, {"learn_noise": True}])
def test_a_fit_finds_negative_correlation(options):
    X = LINE.sample(14, seed=0, method="sobol")
    f = (5 * X).sin()
    model = pn.KroneckerGP(
        X, torch.cat([f, 0.02 * (7 * X).cos() - 3 * f, 2 * f + X / 50], -1), **options
    )
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 30}})
    B = model.task_covariance
    correlation = B / torch.outer(B.diagonal(), B.diagonal()).sqrt()
    assert correlation[0, 1] < -0.9 and correlation[0, 2] > 0.9


def test_optimize_acqf_chooses_the_scalar_models_node():
    X, Y, B = data()
    nodes = []
    for model in (pn.KroneckerGP(X, Y, None, B, kernel()), pn.FunctionalGP(X, Y, None, kernel())):
        torch.manual_seed(0)
        nodes.append(optimize_acqf(pn.qBPN(model, SQUARE), SQUARE.bounds, 1, 2, 32)[0])
    assert_close(*nodes, rtol=0, atol=1e-3)


def test_gpytorch_modules_serve_as_b_or_as_the_whole_kernel():
    X, Y, _ = data()
    index, whole = IndexKernel(5, rank=2).double(), MultitaskKernel(kernel(), 5, rank=2).double()
    whole.task_covar_module = index
    expected = pn.KroneckerGP(X, Y, 0.1, index.covar_matrix.to_dense().detach(), kernel())
    for model in (
        pn.KroneckerGP(X, Y, 0.1, index, kernel()),
        pn.KroneckerGP(X, Y, 0.1, None, whole),
    ):
        assert isinstance(model.process(), Kronecker)
        assert_close(
            model.posterior_of(SQUARE).covariance, expected.posterior_of(SQUARE).covariance
        )


def test_one_output_keeps_its_b():
    X, Y, _ = data(D=1)
    plain = pn.FunctionalGP(X, Y, covar_module=kernel()).posterior_of(SQUARE).variance
    model = pn.KroneckerGP(X, Y, None, [[3.0]], kernel())
    assert_close(model.posterior_of(SQUARE).variance, 3 * plain, **TIGHT)


@pytest.mark.parametrize("noise", [None, 0.01])
def test_a_size_that_no_dense_solver_takes(noise):
    X, angles = LINE.sample(128, seed=0, method="sobol"), torch.linspace(0, 3, 400).double()
    B = pn.kernels.FeatureTaskKernel(RBFKernel(), angles)
    model = pn.KroneckerGP(X, (X + angles).cos(), noise, B, kernel(2.5, 2.0))
    result = pn.integrate_model(model, LINE)
    assert_close(result.mean, (1 + angles).sin() - angles.sin(), rtol=0, atol=2e-3)
    assert result.covariance.shape == (400, 400) and (model.posterior(X).variance > 0).all()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"task_covariance": torch.eye(4)}, "5 columns, but there are 4"),
        ({"task_covariance": 1 - torch.eye(5)}, "not positive semi-definite"),
        ({"task_covariance": torch.eye(5), "rank": 2}, "only one of"),
        ({"task_covariance": torch.nn.Linear(1, 1)}, "must be a matrix"),
        ({"rank": 0}, "rank must be"),
        ({"train_Yvar": -1.0}, "cannot be negative"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        pn.KroneckerGP(*data()[:2], **options)
