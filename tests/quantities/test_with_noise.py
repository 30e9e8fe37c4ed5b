"""Quantities of a run's own value, against exact laws."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import pn_torch as pn

Q = pn.quantities
LINE, NORMAL = pn.Uniform(0, 1), pn.Gaussian(0, 1)
OWN = {"with_noise": True}


def table(f, measure, n=96, **options):
    X, families = measure.sample(n, 0, "sobol"), [pn.families.Stationary]
    Y = f(X[:, 0].numpy(), np.random.default_rng(0))
    return pn.integrate_data(X, Y, measure, families=families, **{"learn_noise": True} | options)


def check(estimate, truths, widths):
    lower, upper = estimate.interval()
    truths, widths = lower.new_tensor(truths), lower.new_tensor(widths)
    assert (upper - lower <= widths).all()
    lower, upper = estimate.interval(1 - 0.05 / len(lower))  # all of them at once
    assert ((lower <= truths) & (truths <= upper)).all()


@pytest.fixture(scope="module")
def normal():
    """N(0, 0.6^2) plus noise N(0, 0.8^2) is a standard normal."""
    return table(lambda x, random: 0.6 * x + 0.8 * random.normal(size=len(x)), NORMAL, 256)


def test_normal_noise_on_a_normal_mean(normal):
    class MeanAbsolute(Q.Quantity):
        def of(self, values, weights):
            return values.abs() @ weights

    own = [Q.StdDev(**OWN), Q.Quantile(0.95, **OWN), Q.Probability(above=1, **OWN)]
    own += [Q.ExpectedShortfall(0.1, **OWN), MeanAbsolute(**OWN)]
    found = normal.estimate([*own, Q.StdDev()])
    z = stats.norm
    truths = [1, z.ppf(0.95), z.sf(1), -z.pdf(z.ppf(0.1)) / 0.1, (2 / math.pi) ** 0.5, 0.6]
    check(found, truths, [0.3, 0.7, 0.12, 0.7, 0.25, 0.4])
    assert found.labels[0] == "Standard deviation with noise"


def test_counts_stay_counts():
    result = table(lambda x, random: random.poisson(1 + 4 * x), LINE)
    levels = [Q.Quantile(level, **OWN) for level in (0.02, 0.7)]
    found = result.estimate([*levels, Q.Probability(below=1, **OWN), Q.Probability(below=0, **OWN)])
    check(found, [0, 4, (math.exp(-1) - math.exp(-5)) / 4, 0], [0, 2, 0.15, 0])
    assert found.mean[:2].frac().eq(0).all()


def test_a_positive_value_stays_positive_unless_the_question_is_its_sign():
    result = table(lambda x, random: random.exponential(1 + 0 * x), LINE)
    found = result.estimate([Q.Quantile(0.001, **OWN), Q.Probability(below=0, **OWN)])
    check(found, [0.001, 0], [0.06, 0.03])
    assert found.interval()[0][0] >= 0 and found.interval()[1][1] > 0


def test_a_declared_range_holds_the_tail():
    result = table(lambda x, random: random.beta(5, 2 + x), LINE, 32, output_range=(0, 1))
    assert result.estimate(Q.Quantile(0.9999, **OWN)).interval()[1] == 1


def test_noise_that_depends_on_the_place_is_followed_where_the_nodes_are_few():
    X, random = LINE.sample(256, 0, "sobol").square(), np.random.default_rng(0)
    Y = X[:, 0] * torch.tensor(random.normal(size=256))
    result = pn.integrate_data(X, Y, LINE, learn_noise=True, families=[pn.families.Stationary])
    found = result.estimate(Q.StdDev(**OWN))
    check(found, [3**-0.5], [0.5])
    assert found.mean > 1.1 * Y.std()


def test_a_transform_sees_the_noise_of_all_outputs_together():
    def f(x, random):
        shared = random.normal(size=len(x))
        return np.stack([x + shared, shared + 0.5 * random.normal(size=len(x))], -1)

    difference = Q.StdDev(transform=lambda Y: Y[:, 0] - Y[:, 1], **OWN)
    found = table(f, LINE).estimate([difference, Q.StdDev(**OWN)])
    check(found, [(1 / 12 + 0.25) ** 0.5, (13 / 12) ** 0.5, 1.25**0.5], [0.35, 0.7, 0.7])


def test_exact_values_are_unchanged():
    result = table(lambda x, _: np.abs(x - 0.3), LINE, 16, learn_noise=False)
    plain, own = (result.estimate(Q.Quantile(0.9, with_noise=flag)) for flag in (False, True))
    assert torch.cat(plain.interval()).equal(torch.cat(own.interval()))


def test_propagate_finds_the_noise_and_the_result_is_saved(tmp_path):
    random, quantity = np.random.default_rng(0), Q.Quantile(0.9, **OWN)

    def f(X):
        return 0.6 * X[:, 0] + 0.8 * random.normal(size=len(X))

    result = pn.propagate(f, NORMAL, quantity, 32, numpy=True, progress=False)
    check(result, [stats.norm.ppf(0.9)], [2.5])
    result.save(tmp_path / "result.json")
    assert pn.load(tmp_path / "result.json").mean.allclose(result.mean)


def test_a_decision_refuses_it_before_any_run():
    with pytest.raises(ValueError, match=r"decision.*with_noise"):
        pn.maximize(pytest.fail, [[0.0], [1.0]], LINE, quantity=Q.Quantile(0.1, **OWN))


def test_noise_may_hide_a_plateau_just_below_a_level():
    asked, held = [Q.Probability(above=1e-4), Q.Probability(above=0.15)], 0
    for noise in 0.02 * np.random.default_rng(1).normal(size=(4, 96)):
        found = table(lambda x, _, noise=noise: (x - 0.7).clip(0) + noise, LINE).estimate(asked)
        lower, upper = found.interval()
        held += bool(lower[0] < 0.3 < upper[0])
        assert upper[1] - lower[1] < 0.1  # a level on the slope stays sharp
    assert held >= 3


def test_steps_that_pass_for_noise_may_be_an_interaction():
    square = pn.Uniform([0, 0], 1)
    X = square.sample(64, 0, "sobol")
    Y = (2 * X.sum(-1)).floor() + 0.05 * pn.Gaussian(0, 1).sample(64, 1)[:, 0]
    result = pn.integrate_data(X, Y, square, learn_noise=True)
    check(result.estimate(Q.SobolIndices("second")), [1 / 9], [0.3])
    with pytest.raises(ValueError, match="takes no with_noise"):
        result.estimate(Q.SobolIndices(**OWN))


def test_counts_stay_whole_given_success():
    def f(x, random):
        return np.where(x < 0.8, random.poisson(10 * x), np.nan)

    result = table(f, LINE, 48, nan_is_failure=True)
    found = result.estimate([Q.Quantile(p, given_success=True, **OWN) for p in (0.5, 0.9)])
    assert (torch.cat([found.mean, *found.interval()]) % 1 == 0).all()


def test_outputs_outside_the_skeleton_have_their_own_left_out_residuals():
    random, square = np.random.default_rng(0), pn.Uniform([0, 0], 1)
    X = square.sample(32, 0, "sobol")
    noise = 0.1 * X.new_tensor(random.normal(size=(32, 60)))
    Y = (X[:, :1] * torch.linspace(1, 3, 60)).sin() + X[:, 1:] + noise
    scatter = pn.integrate_data(X, Y, square, learn_noise=True).diagnostics["scatter"]
    ratios = scatter.norm(dim=0) / noise.norm(dim=0)
    assert ratios.min() > 0.8 and 1 < ratios.median() < 1.3
