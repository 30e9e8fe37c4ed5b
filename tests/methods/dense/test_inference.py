"""The default inference and nodes, against known integrals."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.inference.table import Table
from pn_torch.methods.dense import Inference, TableFit
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.dense.options import CALIBRATIONS

UNIT, SQUARE, problems = pn.Uniform(0, 1), pn.Uniform([0, 0], 1), pn.test_functions


def covers(result, truth):
    lower, upper = result.interval()
    truth = torch.as_tensor(truth, dtype=torch.float64)
    return bool(((lower <= truth) & (truth <= upper)).all())


def test_the_toy_problem():
    result = pn.integrate(lambda X: X.sin() + 1, pn.Gaussian(0, 1), budget=32)
    assert abs(result.mean.item() - 1) < 1e-5 and covers(result, 1.0)
    assert result.diagnostics["smoothness"].item() == math.inf and not result.flags
    assert_close(pn.integrate_model(result.model, pn.Gaussian(0, 1)).mean, result.mean)


def test_the_problems_have_their_stated_integrals():
    suite = [problems.genz(family, 3, seed=1) for family in problems.GENZ_FAMILIES]
    suite += [problems.borehole(), *problems.development_suite(1), *problems.held_out_suite(1)]
    for problem in suite:
        estimate = problem(problem.measure.sample(2**14, seed=0, method="sobol")).mean()
        assert estimate.item() == pytest.approx(problem.integral, rel=5e-3), problem.name


@pytest.mark.parametrize("power", [0.5, -0.5])
def test_a_singularity_at_an_end_of_given_nodes_is_covered(power):
    X = (torch.arange(32).double() + 0.5) / 32
    result = pn.integrate_data(X, X**power, UNIT)
    assert covers(result, 1 / (1 + power)) and result.stddev < 0.05


@pytest.mark.parametrize("law, power", [(stats.lognorm(1), 1), (stats.t(5), 2)])
def test_moments_of_heavy_tails_are_covered(law, power):
    result = pn.integrate(lambda X: X**power, law, budget=16)
    assert covers(result, law.moment(power)) and result.stddev < 2e-3
    assert covers(pn.integrate_data(result.X, result.Y, law, degree=power), law.moment(power))


@pytest.mark.parametrize("even, kappa", [(True, 1 / 6), (False, 1 / 2)])
def test_kappa_for_even_and_random_nodes(even, kappa):
    X = (
        (torch.arange(400).double().unsqueeze(-1) + 0.5) / 400
        if even
        else UNIT.sample(1000, seed=0)
    )
    options = Inference(families=pn.families.Stationary)
    fit = TableFit(options, Table(X, (3 * X).sin() - 0.5, None, 1e-16), UNIT)
    assert fit.beliefs[0].left_out.kappa.item() == pytest.approx(kappa, rel=0.03 if even else 0.2)


def test_a_fast_wave_does_not_pass_for_a_slow_one():
    result = pn.integrate(lambda X: (2 * math.pi * 29 * X + 1).cos(), UNIT, budget=32)
    assert covers(result, 0.0)


def test_default_nodes_beat_sobol_nodes_and_extend():
    def variance(X):
        kernel = pn.kernels.ProductMaternKernel(1.5)
        return pn.FunctionalGP(X, 0 * X[:, 0], covar_module=kernel).posterior_of(SQUARE).variance

    first = default_nodes(SQUARE, torch.zeros(0, 2).double(), 16, seed=0)
    both = torch.cat([first, default_nodes(SQUARE, first, 16, seed=0)])
    for X in (first, both):
        assert variance(X) < variance(SQUARE.sample(len(X), seed=0, method="sobol")) / 2
        assert X.min() > 0 and X.max() < 1


@pytest.mark.parametrize("calibration", CALIBRATIONS)
def test_calibrations(calibration):
    X = SQUARE.sample(24, seed=0, method="sobol")
    result = pn.integrate_data(X, X.sum(-1).exp(), SQUARE, calibration=calibration)
    assert abs(result.mean - (math.e - 1) ** 2) < 4 * result.stddev < 2e-4
    assert sum(result.diagnostics["kernels"][0].values()) == pytest.approx(1)


def test_a_polynomial_mean_is_exact():
    X = pn.Gaussian([1, 0], 2).sample(16, seed=0)
    result = pn.integrate_data(X, X.square().sum(-1), pn.Gaussian([1, 0], 2), degree=2)
    assert result.mean.item() == pytest.approx(5, abs=1e-10)


@pytest.mark.parametrize("options", [{"Yvar": 0.04}, {"learn_noise": True}])
def test_noisy_values(options):
    X = UNIT.sample(64, seed=0, method="sobol")
    result = pn.integrate_data(X, 5 * X**2 + 0.2 * torch.randn(64, 1), UNIT, **options)
    assert covers(result, 5 / 3) and result.stddev.item() == pytest.approx(0.2 / 8, rel=0.35)


CHAIN = pn.Gaussian([0, 1], 0.25).sample(20_000, seed=0)
OTHER_MEASURES = {
    "log-normal and beta": (pn.Product(stats.lognorm(0.4), stats.beta(2, 2)), math.exp(0.08) / 2),
    "correlated": (pn.Gaussian([1, 1], [[1, 0.5], [0.5, 1]]), 1.5),
    "singular": (pn.Gaussian([0, 0], [[1, 2], [2, 4]]), 2.0),
    "fixed input": (pn.Gaussian([1, 2], [1, 0]), 2.0),
    "mixture": (pn.Mixture([1, 1], [SQUARE, pn.Uniform([2, 2], 3)]), 3.25),
    "discrete": (pn.Product(stats.binom(5, 0.4), UNIT), 1.0),
    "empirical": (pn.Empirical(CHAIN), CHAIN.prod(-1).mean().item()),
    "volume": (pn.Lebesgue([0, 0], [2, 3]), 9.0),
}


@pytest.mark.parametrize("name", OTHER_MEASURES)
def test_other_measures(name):
    measure, truth = OTHER_MEASURES[name]
    result = pn.integrate(lambda X: X.prod(-1), measure, budget=20)
    assert covers(result, truth) and result.stddev < 0.02
    if name == "mixture":
        assert ((result.X <= 1).all(-1) | (result.X >= 2).all(-1)).all()
    if name == "discrete":
        assert result.X[:, 0].equal(result.X[:, 0].round())
    if name == "empirical":
        assert (result.X[:, None] == CHAIN).all(-1).any(-1).all()


def test_a_finite_support_is_summed_exactly():
    result = pn.integrate(lambda X: (7 * X).sin(), stats.randint(0, 6), budget=64)
    # One repeat shows that so rough a function has no noise.
    assert len(result.X.unique()) == 6 and len(result.X) <= 7 and result.stddev < 1e-6
    assert result.mean.item() == pytest.approx(np.sin(7 * np.arange(6)).mean(), abs=1e-12)


def test_draws_bring_their_sampling_error():
    X = SQUARE.sample(16, seed=0)
    result = pn.integrate_data(X, X[:, 0], pn.Empirical(SQUARE.sample(800, 1), sampling_error=True))
    assert 0.6 < result.stddev.item() / math.sqrt(1 / 12 / 800) < 2


@pytest.mark.parametrize("m", [3, 40])
def test_several_outputs(m):
    X, rates = UNIT.sample(12, seed=0, method="sobol"), torch.linspace(1, 6, m).double()
    Y = torch.cat([(rates * X).cos(), -2 * (rates[-1:] * X).cos()], -1)
    result, truth = pn.integrate_data(X, Y, UNIT), rates.sin() / rates
    assert covers(result, torch.cat([truth, -2 * truth[-1:]]))
    assert_close(result.weights @ Y.flatten(), result.mean)
    assert_close(result.covariance.diagonal(), result.variance)
    assert result.covariance[-1, -2] / result.stddev[-2:].prod() == pytest.approx(-1, abs=1e-3)
    assert_close(pn.integrate_model(result.model, UNIT).mean, result.mean, rtol=0, atol=1e-3)


def test_a_result_is_one_distribution():
    X = UNIT.sample(9, seed=0)
    result = pickle.loads(
        pickle.dumps(pn.integrate_data(X, torch.cat([X.sqrt(), X.abs() ** 0.3], -1), UNIT))
    )
    draws, (lower, upper) = result.rsample(200_000), result.interval(0.9)
    assert ((lower < draws) & (draws < upper)).double().mean().item() == pytest.approx(
        0.9, abs=0.005
    )
    assert_close(draws.mT.cov(), result.covariance, rtol=0.05, atol=0)
    assert (result.variance > result.model_variance).all()


def test_the_estimate_is_differentiable_in_the_values():
    X, rate = UNIT.sample(16, seed=0, method="sobol"), torch.tensor(2.0).double().requires_grad_()
    pn.integrate_data(X, (rate * X).exp(), UNIT).mean.backward()
    assert rate.grad.item() == pytest.approx((math.e**2 + 1) / 4, abs=1e-4)
