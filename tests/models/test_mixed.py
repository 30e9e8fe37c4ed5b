"""Values, derivatives, residuals and integrals in one model, as data and as targets."""

import math

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood

import pn_torch as pn
from pn_torch.losses import Norm, SquaredError
from pn_torch.operators import Gradient, Laplacian, Partial

SQUARE = pn.Uniform([0, 0], [1, 1])


def rbf(lengthscale):
    return RBFKernel().double().initialize(lengthscale=torch.tensor(lengthscale).double())


def line(end, n):
    return torch.linspace(0, end, n, dtype=torch.float64)


def f(X):
    return (2 * X[:, 0]).sin() * X[:, 1].exp()


def gradient(X):
    return torch.stack([2 * (2 * X[:, 0]).cos() * X[:, 1].exp(), f(X)], dim=-1)


def integral(x, y):
    """Of f over [0, x] x [0, y]."""
    return math.sin(x) ** 2 * math.expm1(y)


def test_cos_as_a_derivative_gives_sin():
    X, T = line(math.pi, 8), line(math.pi, 50)
    model = pn.FunctionalGP([0], [0], covar_module=rbf(2.0)).condition(Partial(0).at(X), X.cos())
    assert (model.posterior(T).mean[:, 0] - T.sin()).abs().max() < 1e-5


@pytest.mark.parametrize("length, size", [(1, 1), (1e3, 1e-9), (1e-6, 1e12)])
def test_the_default_kernel_takes_its_scales_from_derivatives(length, size):
    X, T = line(3, 8), line(3, 30)
    start = pn.FunctionalGP([0], [0])
    model = start.condition(Partial(0).at(length * X), size / length * X.cos())
    for tolerance in (1e-2, 1e-3):
        belief = model.posterior_of(pn.Evaluation(length * T))
        error = (belief.mean - size * T.sin()).abs()
        assert error.max() < tolerance * size
        assert (error <= 1.96 * belief.stddev).all() and belief.stddev.max() < 0.1 * size
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    start.covar_module.outputscale = 4.0  # a kernel that the user has set stays
    assert start.condition(Partial(0).at(X), X.cos()).covar_module.outputscale.item() == 4


def test_a_derivative_in_only_some_inputs():
    X, edge = SQUARE.sample(64, 0, "sobol"), torch.stack([0 * line(1, 8), line(1, 8)], dim=-1)
    model = pn.FunctionalGP(edge, f(edge), covar_module=rbf(1.0))
    model = model.condition(Gradient(dims=[0]).at(X), gradient(X)[:, :1])
    T = SQUARE.sample(20, 1)
    torch.testing.assert_close(model.posterior(T).mean[:, 0], f(T), rtol=0, atol=1e-4)
    slopes = model.posterior_of(Gradient().at(T)).mean.view(20, 2)
    torch.testing.assert_close(slopes, gradient(T), rtol=0, atol=1e-3)


def test_gradients_sharpen_a_quadrature():
    X = SQUARE.sample(12, 0, "sobol")
    plain = pn.FunctionalGP(X, f(X))
    models = plain, plain.condition(Gradient().at(X), gradient(X))
    errors, widths = [], []
    for model in models:
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        result = pn.integrate_model(model, SQUARE)
        errors.append(abs(result.mean.item() - integral(1, 1)))
        widths.append(1.96 * result.stddev.item())
        assert errors[-1] < widths[-1]
    assert errors[1] < errors[0] and widths[1] < widths[0] / 2


@pytest.mark.parametrize("kernel", [rbf(0.8), pn.kernels.ProductMaternKernel(3.5).double()])
def test_every_kind_of_observation_in_any_order(kernel):
    A, B, C = SQUARE.sample(24, 0, "sobol").split(8)
    data = [
        (Laplacian().at(C), -3 * f(C)),
        (pn.Integral(pn.Lebesgue([0, 0], [0.5, 0.7])), [integral(0.5, 0.7)]),
        (Gradient().at(B), gradient(B)),
        (pn.Evaluation(A), f(A)),
    ]
    means = []
    for order in (data, data[::-1]):
        model = pn.FunctionalGP(A[:0], [], covar_module=kernel)
        for functional, values in order:
            model = model.condition(functional, values)
        for functional, values in data:
            found = model.posterior_of(functional).mean
            assert (found - torch.as_tensor(values).flatten()).abs().max() < 1e-5
        whole = model.posterior_of(SQUARE)
        assert abs(whole.mean - integral(1, 1)) < min(1.96 * whole.stddev, 1e-2)
        means.append(whole.mean)
    torch.testing.assert_close(*means, rtol=0, atol=1e-6)


def oates():
    """The prior exp(-|t - t'|^2) given 16 boundary values, 9 interior nodes and 64 targets."""
    ticks = line(1, 5)
    points = torch.cartesian_prod(ticks, ticks)
    inside, centres = ((points > 0) & (points < 1)).all(-1), (torch.arange(8) + 0.5) / 8
    model = pn.FunctionalGP(points[~inside], torch.zeros(16), None, rbf(0.5**0.5), ZeroMean())
    return model, points[inside], pn.Evaluation(torch.cartesian_prod(centres, centres))


def test_the_criteria_of_the_poisson_problem():
    model, nodes, target = oates()
    for kind, expected in [(pn.qBayesRisk, 4.137033545821395e-06), (pn.qBPN, 8.27406709164279e-06)]:
        acqf = kind(model, target, SquaredError(1 / 64), observe=(-Laplacian()).at)
        assert acqf.criterion(nodes).item() == pytest.approx(expected, rel=1e-5)


def test_bpn_is_root_two_times_the_bayes_risk_for_the_sup_norm():
    model, nodes, target = oates()

    def estimate(kind, seed):
        sampler = SobolQMCNormalSampler(torch.Size([4096]), seed=seed)
        return kind(model, target, Norm(math.inf), Laplacian().at, sampler=sampler).criterion(nodes)

    # The definitions, by plain Monte Carlo on the conditioned model.
    belief = model.condition(Laplacian().at(nodes), torch.zeros(9)).posterior_of(target)
    first, second = belief.rsample([2, 20_000])
    for kind, errors in [(pn.qBPN, first - second), (pn.qBayesRisk, first - belief.mean)]:
        losses = errors.abs().amax(-1)
        assert abs(estimate(kind, 0) - losses.mean()) < 4 * losses.std() / 20_000**0.5
    assert (estimate(pn.qBPN, 1) / estimate(pn.qBayesRisk, 2)).item() == pytest.approx(
        2**0.5, rel=1e-2
    )


@pytest.mark.parametrize("loss", [SquaredError(), Norm(math.inf)])
def test_designed_interior_and_boundary_nodes_beat_sobol_nodes(loss):
    model, _, target = oates()
    acqf = pn.qBPN(model, target, loss, observe=Laplacian().at)
    inside = pn.optimal_design(acqf, SQUARE, 3, maxiter=10)
    assert acqf.criterion(inside) < 0.8 * acqf.criterion(SQUARE.sample(3, 0, "sobol"))

    prior = pn.FunctionalGP(inside[:0], [], None, rbf(0.5**0.5), ZeroMean())
    acqf = pn.qBayesRisk(prior.condition(Laplacian().at(inside), 0.0), target, loss)
    edge = pn.optimal_design(acqf, pn.boundary_of(SQUARE), 4, maxiter=10)
    assert ((edge == 0) | (edge == 1)).any(-1).all()
    assert acqf.criterion(edge) < acqf.criterion(pn.boundary_of(SQUARE).sample(4, 0, "sobol"))


def test_gradient_observations_are_designed_by_optimize_acqf():
    model = pn.FunctionalGP([[0.5, 0.5]], [0.0], covar_module=rbf(0.4))
    acqf = pn.qBayesRisk(model, SQUARE, observe=Gradient().at)
    X, _ = optimize_acqf(acqf, SQUARE.bounds, q=2, num_restarts=2, raw_samples=16)
    after = model.condition(Gradient().at(X), torch.zeros(2, 2)).posterior_of(SQUARE).variance
    assert acqf.criterion(X).item() == pytest.approx(after.item(), rel=1e-8)
    assert after < 0.5 * model.posterior_of(SQUARE).variance
