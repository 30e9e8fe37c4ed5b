"""What a result believes about its function: bands, joint draws, and the BoTorch model."""

import copy
import math
import pickle

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy import stats
from torch.testing import assert_close

import pn_torch as pn

UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], 1)
MIDPOINTS = (torch.arange(32).double().unsqueeze(-1) + 0.5) / 32


def ridge(X):
    return (X[..., 0] - X[..., 1] + 0.2).abs() - X[..., 1] ** 2


@pytest.fixture(scope="module")
def result():
    X = SQUARE.sample(48, seed=0, method="sobol")
    # Without the family that would find the ridge, the model is wrong along it.
    families = [each for each in pn.families.default() if each is not pn.families.Directions]
    return pn.integrate_data(X, ridge(X), SQUARE, families=families)


def inside(band, values):
    lower, upper = band.interval()
    return ((lower <= values) & (values <= upper)).double().mean().item()


def test_the_band_holds_and_is_widest_where_the_model_is_wrong(result):
    X = SQUARE.sample(2000, seed=1)
    band, near = result.predict(X), (X[:, 0] - X[:, 1] + 0.2).abs()
    assert band.mean.shape == band.stddev.shape == (2000, 1)
    assert inside(band, ridge(X)[:, None]) > 0.9
    assert band.stddev[near < 0.05].median() > 2 * band.stddev[near > 0.5].median()
    assert result.predict(result.X).stddev.max() < 1e-2 * band.stddev.median()


def test_draws_have_the_band_and_the_interval(result):
    X = SQUARE.sample(2048, seed=1, method="sobol")
    draws, band = result.paths(X, 400, seed=2), result.predict(X)
    assert draws.shape == (400, 2048, 1) and draws.equal(result.paths(X, 400, seed=2))
    assert (draws.std(0) / band.stddev).median().item() == pytest.approx(1, abs=0.05)
    assert 0.5 < draws.mean(1).std() / result.stddev < 2


def test_the_model_has_the_same_band(result):
    X = SQUARE.sample(50, seed=1)
    posterior, band = result.model.posterior(X), result.predict(X)
    assert_close(posterior.mean, band.mean)
    assert_close(posterior.variance, band.variance)
    assert_close(posterior.distribution.covariance_matrix.diagonal(), band.variance[:, 0])


def test_the_model_is_as_unsure_of_an_integral_as_the_result():
    result = pn.integrate_data(MIDPOINTS, MIDPOINTS**-0.5, UNIT)
    assert_close(pn.integrate_model(result.model, UNIT).stddev, result.stddev)
    halves = pn.Integral(pn.Lebesgue(0, 0.5)) + pn.Integral(pn.Lebesgue(0.5, 1))
    summed = pn.integrate_model(result.model, halves)
    assert 1 / 3 < summed.stddev / result.stddev < 3 and abs(summed.mean - 2) < 3 * summed.stddev


def test_the_model_serves_botorch_and_design(result):
    model = pickle.loads(pickle.dumps(result)).model
    best, _ = optimize_acqf(LogExpectedImprovement(model, 1.0), SQUARE.bounds, 1, 2, raw_samples=32)
    assert ridge(best) > 1.1
    X = pn.optimal_design(pn.qBPN(model, SQUARE), SQUARE, 4, maxiter=0)
    after = model.condition_on_observations(X, ridge(X)[:, None])
    assert_close(after.posterior(X).mean[:, 0], ridge(X), rtol=0, atol=1e-6)
    assert pn.integrate_model(after, SQUARE).variance < result.variance


def test_the_model_has_derivatives():
    X = SQUARE.sample(32, seed=0, method="sobol")
    model = pn.integrate_data(X, X.sum(-1).exp(), SQUARE).model
    slope = model.posterior_of(pn.operators.Gradient().at([[0.3, 0.4]]))
    assert slope.mean.tolist() == pytest.approx([math.exp(0.7)] * 2, abs=1e-3)


def test_a_model_that_is_refitted_is_an_ordinary_gp(result):
    model = copy.deepcopy(result.model)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    plain = pn.FunctionalGP(result.X, result.Y, None, model.covar_module, model.mean_module)
    assert_close(
        model.posterior(MIDPOINTS.view(-1, 2)).mean, plain.posterior(MIDPOINTS.view(-1, 2)).mean
    )


def test_positive_values_over_decades_stay_positive():
    measure = pn.Product(stats.norm(1000, 80), stats.lognorm(0.5))

    def delay(X):
        return (15_000 / X[:, 0] - 15).exp() / X[:, 1] + (4_000 / X[:, 0] - 7).exp()

    X, points = measure.sample(48, seed=0, method="sobol"), measure.sample(4000, seed=1)
    result = pn.integrate_data(X, delay(X), measure)
    band = result.predict(points)
    assert (band.interval()[0] > 0).all() and (result.model.posterior(points).mean > 0).all()
    assert (result.paths(points[:100], 20) > 0).all()
    assert band.mean.quantile(0.05).item() == pytest.approx(
        delay(points).quantile(0.05).item(), rel=0.02
    )
    assert_close(result.weights @ delay(X), result.mean)


def test_many_points_and_outputs_take_little_memory():
    rates = torch.linspace(1, 4, 12).double()
    result = pn.integrate_data(MIDPOINTS, (rates * MIDPOINTS).sin() - 0.5, UNIT)
    X = UNIT.sample(100_000, seed=0)
    band = result.predict(X)
    assert_close(band.mean, (rates * X).sin() - 0.5, rtol=0, atol=1e-4)
    two = pn.integrate_data(MIDPOINTS, torch.cat([MIDPOINTS.sin(), MIDPOINTS - 1], -1), UNIT)
    assert two.model.posterior(X).variance.shape == (100_000, 2)


def test_fidelities_and_levels_predict_the_best_simulator():
    low, high = pn.test_functions.forrester_pair()
    X, points = MIDPOINTS, UNIT.sample(200, seed=0)
    for result in (
        pn.integrate_multi_fidelity_data([(X, low(X)), (X[1::5], high(X[1::5]))], UNIT),
        pn.integrate_multi_fidelity_data([(X, high(X) - 1), (X[1::20], high(X[1::20]))], UNIT),
        pn.integrate_multilevel([(X, low(X)), (X[::2], (high(X) - low(X))[::2])], UNIT),
    ):
        band = result.predict(points)
        assert (band.mean[:, 0] - high(points)).abs().median() < 0.01
        assert inside(band, high(points)[:, None]) > 0.9


def test_a_models_result_predicts_as_the_model():
    model = SingleTaskGP(MIDPOINTS, torch.cat([MIDPOINTS.sin(), MIDPOINTS**2], -1))
    X = UNIT.sample(5, seed=0)
    band = pn.integrate_model(model, UNIT).predict(X)
    assert_close(band.mean, model.posterior(X).mean)
    assert_close(band.variance, model.posterior(X).variance, rtol=1e-4, atol=0)
    with pytest.raises(ValueError, match="no function"):
        band.predict(X)


def test_one_constant_output_does_not_hold_up_the_others():
    result = pn.integrate(lambda X: torch.cat([X.sin(), 2 + 0 * X], -1), UNIT, rtol=1e-3)
    assert result.converged and result.rsample(3)[:, 1].tolist() == pytest.approx([2] * 3)
    assert result.flags[0].startswith("Output 1") and result.stddev.isinf().tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize("scale", [1e-170, 1e155])
def test_values_whose_squares_are_no_numbers(scale):
    result = pn.integrate_data(MIDPOINTS, scale * (MIDPOINTS - 0.3).abs().sub(0.1), UNIT)
    lower, upper = result.interval()
    assert lower <= 0.19 * scale <= upper < lower + 0.01 * scale
    assert result.predict([0.9]).mean.item() / scale == pytest.approx(0.5, abs=1e-3)
    assert (result.rsample(2) / scale - 0.19).abs().max() < 0.1
