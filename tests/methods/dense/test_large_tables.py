"""Tables that are too long to solve, and pools with many features. Most tests thin early."""

import math

import pytest
import torch
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.embeddings import covariance
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.table import Table
from pn_torch.methods.dense import Inference, TableFit, integral_of
from pn_torch.methods.dense.pool import balanced_subset
from pn_torch.methods.dense.regression import Regression

Q = pn.quantities
SQUARE = pn.Uniform([0, 0], 1)


@pytest.fixture
def early(monkeypatch):
    monkeypatch.setattr("pn_torch.methods.dense.inference._SOLVED", 512)
    monkeypatch.setattr("pn_torch.methods.dense.inference._CENTRES", 64)


def covers(result, truth):
    lower, upper = result.interval()
    return bool(((lower <= truth) & (truth <= upper)).all())


def test_a_table_past_the_dense_limit_uses_every_row_and_says_so(early):
    X = SQUARE.sample(30_000, seed=0)
    Y = (X[:, 0] - X[:, 1]).abs().requires_grad_()
    result = pn.integrate_data(X, Y, SQUARE)
    assert "approximate" in result.method and "64 of the 30,000 rows" in result.flags[0]
    assert covers(result, 1 / 3) and result.stddev < Y.std() / math.sqrt(len(X)) / 2
    assert_close(result.weights @ Y, result.mean)
    assert_close(torch.autograd.grad(result.mean, Y)[0], result.weights[0])


@pytest.mark.parametrize("options", [{"Yvar": 0.25}, {"learn_noise": True}])
def test_noise_averages_out_over_all_rows(early, options):
    X = SQUARE.sample(10_000, seed=1)
    Y = X.prod(-1) + 0.5 * pn.Gaussian(0, 1).sample(len(X), seed=2)[:, 0]
    result = pn.integrate_data(X, Y, SQUARE, **options)
    assert covers(result, 0.25) and result.stddev.item() == pytest.approx(0.005, rel=0.5)


def test_rows_from_another_distribution_are_reweighted(early):
    X = SQUARE.sample(8000, seed=3) ** 2
    Y = torch.stack([(X - 0.4).abs().sum(-1), X.sum(-1).exp()], -1)
    result = pn.integrate_data(X, Y, SQUARE)
    assert covers(result, torch.tensor([0.52, math.expm1(1) ** 2], dtype=torch.float64))
    assert (result.stddev < 2e-3).all()


@pytest.mark.parametrize("reach", [1.0, 0.8])
def test_the_sampled_variance_is_that_of_the_rule(early, reach):
    X = reach * SQUARE.sample(2000, seed=4)
    Y = (X.sum(-1, keepdim=True) > 0.9).double()
    fit = TableFit(Inference(), Table(X, Y, None, 1e-16), SQUARE)
    plain = fit.groups[0].plain
    regression = Regression(plain, X, Y, 0 * Y, fit.kept, Y > 1)
    rule = regression.rule(pn.Integral(SQUARE), SQUARE)
    kernel, integral, nodes = plain.process.base.kernel, pn.Integral(SQUARE), pn.Evaluation(X)
    w = rule.weights
    exact = covariance(kernel, integral)[0] + w @ covariance(kernel, nodes, nodes) @ w
    exact = exact - 2 * w @ covariance(kernel, nodes, integral)[:, 0]
    assert 0.8 < rule.gain * plain.process(integral).model_variance[0] / exact < 2


def with_bump(X, radius=0.015):
    return X.sum(-1) + 100 * ((X - 0.6).norm(dim=-1) < radius)


def bump_truths(radius):
    """Its mass, the mean and the standard deviation."""
    mass = math.pi * radius**2
    variance = 1 / 6 + 1e4 * mass * (1 - mass) + 200 * 0.2 * mass
    return torch.tensor([mass, 1 + 100 * mass, variance**0.5], dtype=torch.float64)


def test_every_answer_has_seen_a_bump_that_few_rows_show(early):
    X = SQUARE.sample(9000, seed=0)
    Y, (mass, mean, stddev) = with_bump(X), bump_truths(0.015)
    result, rows = pn.integrate_data(X, Y, SQUARE), Y > 50
    assert covers(result, mean) and result.stddev < 0.04
    found = result.estimate([Q.Probability(above=50), Q.StdDev()])
    assert covers(found, torch.stack([mass, stddev])) and (found.interval()[0] > 0).all()
    assert (found.stddev < 0.5 * found.mean).all()
    assert_close(result.predict(X[rows]).mean[:, 0], Y[rows])
    assert_close(result.paths(X[rows], 2)[1, :, 0], Y[rows], rtol=1e-5, atol=0)
    assert_close(result.model.posterior(X[rows]).mean[:, 0], Y[rows])
    # Elsewhere the fit is as good as without the bump.
    assert result.predict(0.5 * X[:50]).stddev.max() < 1e-4
    box = pn.Uniform([0.5, 0.5], 0.7)
    within = pn.integrate_model(result.model, box)
    assert covers(within, 1.2 + 100 * mass / 0.04) and within.mean > 2


def test_points_gather_at_a_bump_that_even_ones_would_miss(early):
    X = SQUARE.sample(50_000, seed=1)
    result = pn.integrate_data(X, with_bump(X, 0.005), SQUARE)
    assert abs(result.estimate(Q.StdDev()).mean / bump_truths(0.005)[2] - 1) < 0.3


def test_rows_that_the_fit_does_not_foresee_join_it(early):
    X = SQUARE.sample(3000, seed=2)
    Y = ((X - 0.3).norm(dim=-1, keepdim=True) < 0.025).double()
    fit = TableFit(Inference(), Table(X, Y, None, 1e-16), SQUARE)
    assert fit.Y.sum() > 2 and covers(integral_of(fit), math.pi * 0.025**2)


@pytest.mark.parametrize("options", [{"Yvar": 0.25}, {"learn_noise": True}])
def test_predictions_average_the_noise_of_all_rows(early, options):
    X, new = SQUARE.sample(6000, seed=1), SQUARE.sample(200, seed=3)
    Y = X.prod(-1) + 0.5 * pn.Gaussian(0, 1).sample(len(X), seed=2)[:, 0]
    band = pn.integrate_data(X, Y, SQUARE, **options).predict(new)
    errors = (band.mean[:, 0] - new.prod(-1)).abs()
    # The 64 centres alone leave 0.24.
    assert errors.mean() < 0.05 and band.stddev.mean() < 0.1
    assert (errors < 2 * band.stddev[:, 0]).double().mean() > 0.9


def test_rows_on_a_part_of_the_measure_still_count(early):
    X = SQUARE.sample(4000, seed=4) * torch.tensor([0.7, 1])
    Y = torch.stack([with_bump(X, 0.02), (3 * X[:, 0]).sin()], -1)
    result = pn.integrate_data(X, Y, SQUARE)
    truth = torch.tensor([bump_truths(0.02)[1], (1 - math.cos(3)) / 3])
    assert covers(result, truth) and result.mean[0] > 1.05
    assert_close(result.predict(X[Y[:, 0] > 50]).mean, Y[Y[:, 0] > 50])


def test_a_table_that_could_be_solved_sets_a_bump_apart_too(early):
    X = SQUARE.sample(500, seed=5)
    result = pn.integrate_data(X, with_bump(X, 0.04), SQUARE)
    assert covers(result, bump_truths(0.04)[1]) and result.stddev < 1.5
    assert result.predict(0.4 * X[:50]).stddev.max() < 1e-3
    assert "regression" not in pn.integrate_data(X, X.sum(-1).sin(), SQUARE).method


def test_learnt_noise_does_not_swallow_large_values_that_lie_together(early):
    X = SQUARE.sample(3000, seed=2)
    noise, rows = 0.3 * pn.Gaussian(0, 1).sample(len(X), seed=3)[:, 0], with_bump(X, 0.03) > 50
    result = pn.integrate_data(X, with_bump(X, 0.03) + noise, SQUARE, learn_noise=True)
    assert (result.predict(X[rows]).mean > 99).all()
    scattered = X.sum(-1) + noise + 100 * rows.roll(1)
    result = pn.integrate_data(X, scattered, SQUARE, learn_noise=True)
    assert result.predict(X[rows.roll(1)]).mean.median() < 10


def test_many_outputs_share_points_at_a_bump(early):
    X, factors = SQUARE.sample(30_000, seed=1), torch.arange(1, 11).double()
    result = pn.integrate_data(X, with_bump(X, 0.007)[:, None] * factors, SQUARE)
    found = result.estimate(Q.StdDev())
    assert covers(found, bump_truths(0.007)[2] * factors) and (found.stddev < found.mean / 2).all()


def test_a_large_budget_predicts_from_all_of_its_values(early):
    result = pn.integrate(lambda X: with_bump(X), SQUARE, 2**12, adaptive=False, progress=False)
    rows = result.Y[:, 0] > 50
    assert rows[2048:].any()
    assert_close(result.predict(result.X[rows]).mean, result.Y[rows])
    assert_close(result.model.posterior(result.X[rows]).mean, result.Y[rows])
    assert_close(pn.integrate_model(result.model, SQUARE).mean, result.mean)


def test_a_balanced_subset_is_unbiased_and_beats_a_random_one():
    points = pn.Gaussian([0] * 12, 1).sample(600, seed=0)
    pool = pn.Empirical(points, points[:, 0].sigmoid())
    values = points[:, :2].sum(-1) + points.square().mean(-1)
    rows = [
        torch.cdist(balanced_subset(pool, points[:0], 16, seed), points).argmin(-1)
        for seed in range(100)
    ]
    assert len({tuple(chosen.sort().values.tolist()) for chosen in rows}) == 100
    errors = torch.stack([values[chosen].mean() for chosen in rows]) - pool.weights @ values
    assert errors.mean().abs() < 0.1 and errors.std() < 0.7 * values.std() / 4


def test_features_that_are_nearly_always_zero_are_no_gap():
    dense = pn.Gaussian([0] * 20, 1).sample(1000, seed=0)
    points = torch.cat([dense[:, :4], (dense[:, 4:] - 1.7).relu()], -1)
    result = pn.integrate(lambda X: X.sum(-1).tanh(), pn.Empirical(points), 32, progress=False)
    assert covers(result, points.sum(-1).tanh().mean()) and result.stddev < 0.2


def test_too_many_inputs_are_refused_before_any_evaluation():
    with pytest.raises(ValueError, match="too many inputs: 1,000, and the limit is 512"):
        pn.integrate(pytest.fail, pn.Uniform([0] * 1000, 1))


def test_a_long_table_with_labels_predicts_and_has_quantities(early):
    inputs = pn.Product(pn.Uniform(0, 1), pn.Categorical(["a", "b", "c"]))
    X, offsets = inputs.sample(1000, seed=0), torch.tensor([0.0, 2.0, 1.0])
    result = pn.integrate_data(X, X[:, 0] + offsets[X[:, 1].long()], inputs)
    assert result.predict([[0.5, 1]]).mean.item() == pytest.approx(2.5, abs=1e-3)
    assert result.estimate(Q.Quantile(0.5)).mean.item() == pytest.approx(1.5, abs=0.02)


def test_a_level_allows_for_what_smoothing_takes_from_a_peak(early):
    def f(X):
        return (-4 * (X - 0.5).abs().sum(-1)).exp()

    X = (cube := pn.Uniform([0] * 3, 1)).sample(2000, seed=2)
    Y = f(X) + 0.05 * pn.Gaussian(0, 1).sample(len(X), seed=11)[:, 0]
    result, level = pn.integrate_data(X, Y, cube, Yvar=0.05**2), math.exp(-4 * 0.0075 ** (1 / 3))
    assert covers(result.estimate(Q.Probability(above=level)), 0.01)  # an octahedron's volume


def test_a_long_table_gives_a_runs_own_quantile_though_no_noise_was_declared(early):
    X, law = SQUARE.sample(1500, seed=0), torch.distributions.Exponential(torch.ones(()).double())
    Y = (1 + X[:, 0]) * law.icdf(pn.Uniform(0, 1).sample(len(X), seed=5)[:, 0])
    found = pn.integrate_data(X, Y, SQUARE).estimate(Q.Quantile(0.1, with_noise=True))
    scales = torch.linspace(1, 2, 1001, dtype=torch.float64)
    lower, upper = (law.cdf(end / scales).mean() for end in found.interval())
    assert 0.05 < lower < 0.1 < upper < 0.15


def test_a_long_solved_table_is_asked_for_its_error_at_fewer_points_than_it_has_rows(monkeypatch):
    generator, asked, at = torch.Generator().manual_seed(0), [], Fitted.at
    X, noise = torch.randn(2, 2100, 1, generator=generator).double()
    result = pn.integrate_data(X, X + X.sin() / 2 + noise / 10, pn.Gaussian(0, 1))

    def counted(fitted, points):
        asked.append(len(points) * (fitted.size == len(X)))  # each costs solves with all rows
        return at(fitted, points)

    monkeypatch.setattr(Fitted, "at", counted)
    points = torch.linspace(-2, 2, 9).double()
    lower, upper = (end.flatten() for end in result.predict(points[:, None]).interval())
    truth = points + points.sin() / 2
    assert ((lower < truth) & (truth < upper)).all() and 0 < sum(asked) < len(X)
