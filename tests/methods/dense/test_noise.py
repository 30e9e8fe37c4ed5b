"""Runs find noise by repeating a node, and noise never biases their mean."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

import pn_torch as pn
from pn_torch.discrepancy.lack_of_fit import recurring_share
from pn_torch.families.setting import Charts, Setting
from pn_torch.inference import record

SQUARE = pn.Uniform([0.0, 0.0], [1.0, 1.0])
GAMMA_MEAN = math.expm1(2) / 2 * math.expm1(1)


def normals(d):
    return pn.Gaussian([0.0] * d, np.eye(d))


def gamma(seed):
    random = np.random.default_rng(seed)
    return lambda X: (2 * X[:, 0] + X[:, 1]).exp() * X.new_tensor(random.gamma(2, 0.5, len(X)))


def repeated(result):
    return len(result.X) - len(result.X.unique(dim=0))


def is_noisy(result):
    return bool(result.posterior.noise.sqrt() > 0.01 * result.Y.std())


def covers(result, truth):
    lower, upper = result.interval()
    return bool(((lower <= truth) & (truth <= upper)).all())


@pytest.fixture(scope="module")
def noisy():
    return pn.integrate(gamma(0), SQUARE, 32)


def test_one_repeat_within_the_budget_shows_noise(noisy):
    assert len(noisy.X) == 32 and repeated(noisy) == 1 and is_noisy(noisy)
    assert covers(noisy, GAMMA_MEAN)


@pytest.mark.parametrize(
    ("f", "most"),
    [
        (lambda X: (3 * X[:, 0]).sin() / (1 + X[:, 1]), 0),
        (lambda X: (1e3 * X[:, 0] * X[:, 1]).sin(), 1),
        (lambda X: (X.sum(-1) > 0.8).double(), 2),
    ],
)
def test_an_exact_function_pays_little_or_nothing(f, most):
    result = pn.integrate(f, SQUARE, 32)
    assert repeated(result) == most and not is_noisy(result)


def test_a_repeat_that_agrees_costs_no_second_fit(monkeypatch):
    sizes, fit = [], record.fit
    monkeypatch.setattr(record, "fit", lambda *a, **k: sizes.append(len(a[1].Y)) or fit(*a, **k))
    result = pn.integrate(lambda X: (1e3 * X[:, 0] * X[:, 1]).sin(), SQUARE, 32)
    assert repeated(result) == 1 and len(set(sizes)) == len(sizes)


def test_jitter_in_the_last_digits_is_not_noise():
    random = np.random.default_rng(0)

    def f(X):
        return (1 + X[:, 0] + (X[:, 0] > 0.3)) * X.new_tensor(random.normal(1, 1e-6, len(X)))

    result = pn.integrate(f, pn.Uniform(0, 1), 32)
    assert repeated(result) == 1 and covers(result, 2.2) and result.stddev < 1e-3


def test_noise_survives_saving_and_resuming(noisy, tmp_path):
    noisy.save(tmp_path / "noisy.json")
    loaded = pn.load(tmp_path / "noisy.json")
    assert torch.allclose(torch.cat(loaded.interval()), torch.cat(noisy.interval()))
    more = pn.integrate(gamma(1), SQUARE, 40, resume=loaded)
    assert more.Y[:32].equal(noisy.Y) and repeated(more) == 1 and is_noisy(more)


def test_a_journal_keeps_the_repeat_and_a_script_may_add_its_table_again(noisy, tmp_path):
    f, X, Y = gamma(2), noisy.X[:16], noisy.Y[:16]
    for budget in (24, 28):
        study = pn.Study(SQUARE, budget, tmp_path / "run.jsonl")
        study.add(X, Y)
        result = study.run(f)
    assert len(result.X) == 28 and repeated(result) == 1 and is_noisy(result)


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("whole", [False, True])
def test_a_table_answers_the_trial_that_repeats_a_node(noise, whole):
    study, random, X, Y = pn.Study(SQUARE, 16), np.random.default_rng(0), [], []
    while trials := study.ask(4):
        X += [trial.x for trial in trials]
        Y += [(1e3 * t.x.prod()).sin() + noise * random.normal() for t in trials]
        rows = slice(None if whole else -len(trials), None)
        study.add(torch.stack(X[rows]), torch.stack(Y[rows]))
        assert not study.pending
    assert repeated(study) == 1 and len(study.X) == 16


def test_a_table_whose_repeats_disagree_needs_the_flag(noisy):
    with pytest.raises(ValueError, match=r"same node but have different values.*learn_noise=True"):
        pn.integrate_data(noisy.X, noisy.Y, SQUARE)
    with pytest.raises(ValueError, match="learn_noise=True"):
        pn.Study(SQUARE).add(noisy.X, noisy.Y)


def test_a_region_finds_noise_too():
    assert repeated(pn.integrate(gamma(3), pn.Lebesgue([0, 0], [1, lambda x: x]), 24)) == 1


def test_fidelities_find_noise_too():
    result = pn.integrate_multi_fidelity([gamma(3), gamma(4)], SQUARE, [1, 4], 64)
    assert repeated(result) == 1 and covers(result, GAMMA_MEAN)


def test_related_integrals_find_noise_too():
    f, at = gamma(3), torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
    result = pn.integrate_related(lambda X, T: f(torch.cat([X, T], -1)), pn.Uniform(0, 1), at, 24)
    assert result.fits[0].noise > 1 and covers(result, math.expm1(2) / 2 * at.exp())


def queue(X, random):
    """The wait of a customer in an M/M/1 queue at rest, which is often 0."""
    load = 0.3 + 0.5 * X[:, 0]
    return (random.random(len(X)) < load) * random.exponential((1 + X[:, 1]) / (1 - load))


def softplus(X, random):
    return np.logaddexp(0, 3 * X[:, 0] - 1) * (1 + 0.2 * random.normal(size=len(X)))


@pytest.mark.parametrize("name", ["gamma", "queue"])
def test_skewed_noise_does_not_bias_the_mean(name):
    random = np.random.default_rng(0)
    f = gamma(0) if name == "gamma" else lambda X: queue(X.numpy(), random)
    truth = GAMMA_MEAN if name == "gamma" else 1.5 * (2 * math.log(3.5) - 1)
    for seed in range(2):
        result = pn.integrate(f, SQUARE, 48, seed=seed, progress=False)
        # The mean is as even a sum of the values as their average is, and so has no bias.
        weights = result.weights[0]
        assert covers(result, truth) and weights.min() > 0 and 48 * weights.square().sum() < 1.2
        assert abs(result.mean - result.Y.mean()) < 0.7 * result.stddev


def test_noise_that_grows_with_the_value_leaves_the_weights_small():
    for seed in range(4):
        X = normals(6).sample(64, seed)
        Y = softplus(X.numpy(), np.random.default_rng(seed))
        result = pn.integrate_data(X, Y, normals(6), learn_noise=True)
        assert covers(result, 0.951) and result.weights.abs().sum() < 4


def test_a_noisy_table_without_the_flag_is_not_fitted_on_its_logarithm():
    tables = [SQUARE.sample(100, seed, "sobol") for seed in range(4)]
    values = [gamma(seed)(X) for seed, X in enumerate(tables)]
    results = [pn.integrate_data(X, Y, SQUARE) for X, Y in zip(tables, values)]
    assert all(covers(result, GAMMA_MEAN) for result in results)
    assert sum(r.mean - Y.mean() for r, Y in zip(results, values)).abs() < 4 * 0.05 * GAMMA_MEAN


def test_a_classifiers_loss_on_a_pool_is_averaged_over_representative_rows():
    random = np.random.default_rng(2)
    X = torch.tensor(random.normal(size=(2000, 2)))
    logits = 1.5 * X[:, 0] - X[:, 1]
    signs = (torch.tensor(random.random(2000)) < logits.sigmoid()) * 2 - 1
    losses = torch.nn.functional.softplus(-1.2 * signs * logits)
    result = pn.integrate(lambda Z: losses[torch.cdist(Z, X).argmin(-1)], pn.Empirical(X), seed=2)
    assert covers(result, losses.mean()) and abs(result.mean - losses.mean()) < losses.std() / 8


def test_a_noisy_function_of_a_few_points_goes_on_visiting_them():
    random = np.random.default_rng(0)
    points = pn.Empirical(torch.arange(5.0).double()[:, None])
    result = pn.integrate(
        lambda X: X[:, 0] + 3 * random.normal(size=len(X)), points, 32, numpy=True, learn_noise=True
    )
    assert len(result.X) == 32 and covers(result, 2) and 0.3 < result.stddev < 1


@pytest.mark.parametrize("options", [{"budget": 13}, {"budget": 32, "rtol": 0.01}])
def test_an_exact_sum_waits_for_a_repeat(options):
    random, points = np.random.default_rng(0), pn.Empirical(torch.arange(12.0).double()[:, None])
    result = pn.integrate(
        lambda X: X[:, 0] + random.normal(size=len(X)), points, numpy=True, **options
    )
    assert repeated(result) and covers(result, 5.5)


def test_noisy_flags_at_a_few_labels_are_not_taken_for_certain():
    random, labels = np.random.default_rng(0), {"p": pn.Categorical([0.2, 0.4, 0.8])}
    result = pn.integrate(lambda p: random.random() < p, labels, 24, keywords=True)
    assert covers(result, 1.4 / 3) and result.stddev > 0.03


def test_a_share_that_agrees_by_chance_is_repeated_again():
    shares = itertools.cycle([0.25, 0.75, 0.25, 0.5, 1.0])
    result = pn.integrate(lambda x: next(shares), pn.Empirical([0, 1]), 12, pointwise=True)
    assert result.stddev > 0.02


@pytest.mark.parametrize("noise", [0, 1])
def test_fixed_nodes_repeat_some_points_of_a_small_support(noise):
    random, points = np.random.default_rng(0), pn.Empirical([0, 1, 2, 3, 4])
    result = pn.integrate(
        lambda X: X[:, 0] + noise * random.normal(size=len(X)), points, numpy=True, adaptive=False
    )
    assert len(result.X) == 13 and result.mean == pytest.approx(2, abs=1e-9 + noise)
    assert covers(result, 2) and (result.stddev > 0.1 if noise else not result.flags)


def test_a_sum_that_no_repeat_has_checked_says_what_it_assumes():
    points = pn.Empirical([0, 1, 2, 3, 4])
    once, checked = (pn.integrate(torch.cos, points, budget) for budget in (5, 6))
    assert once.stddev < 1e-6 and "if the function is deterministic" in str(once)
    assert checked.mean == once.mean and not checked.flags


def test_noise_of_a_tenth_of_the_spread_is_found_in_two_inputs():
    for seed in range(3):
        random = np.random.default_rng(seed)

        def f(X, random=random):
            gain = 1 / np.hypot(1 - (0.7 + 0.6 * X[:, 0]) ** 2, 0.3 + 0.4 * X[:, 1])
            return gain + 0.08 * random.normal(size=len(X))

        result = pn.integrate(f, SQUARE, seed=seed + 3, numpy=True)
        assert 1 <= repeated(result) <= 3 and is_noisy(result)


def test_the_recurring_share_is_the_posterior_mean_under_dense_normals():
    random = np.random.default_rng(0)
    labels, z = np.array([0, 1, 1, 2, 3, 3, 3, 0]), random.normal(size=(3, 8))
    z[1] = z[1, labels] + 0.3 * z[2]
    shares, chances = np.array([0, 0.5, 0.75, 0.9]), np.array([0.85, 0.05, 0.05, 0.05])
    matrices = [s * (labels == labels[:, None]) + (1 - s) * np.eye(8) for s in shares]
    weights = chances[:, None] * [stats.multivariate_normal(cov=m).pdf(z) for m in matrices]
    found = recurring_share(torch.tensor(1.0 * labels)[:, None], torch.tensor(z))
    assert np.allclose(found, shares @ weights / weights.sum(0))


@pytest.mark.parametrize("learn_noise", [False, True])
@pytest.mark.parametrize("roughness", [0, 0.4])
def test_a_band_holds_the_roughness_that_a_repeat_tells_from_noise(learn_noise, roughness):
    random, X = np.random.default_rng(0), SQUARE.sample(200, seed=1)

    def f(X):
        return 3 * X.sum(-1).sin() + roughness * (300 * X[:, 0] + 200 * X[:, 1] ** 2).sin()

    def run(X):
        return f(X) + (0.02 if roughness else 0.28) * X.new_tensor(random.normal(size=len(X)))

    lower, upper = pn.integrate(run, SQUARE, learn_noise=learn_noise).predict(X).interval()
    assert ((lower[:, 0] < f(X)) & (f(X) < upper[:, 0])).double().mean() > 0.9
    assert roughness or (upper - lower).mean() < 2 * 1.96 * 0.28 * 0.6


def test_a_repeat_that_agrees_by_chance_leaves_many_noisy_flags_their_intervals():
    random, levels = np.random.default_rng(0), torch.linspace(-1, 3, 20)

    def chances(X):
        return (levels - 3 * X[:, :1] + X[:, 1:] * levels.sin()).sigmoid()

    X = SQUARE.sample(64, 0, "sobol")[[*range(64), 0]]
    Y = chances(X) > X.new_tensor(random.random((65, 20)))
    result = pn.integrate_data(X, Y, SQUARE, learn_noise=True)
    (lower, upper), truth = result.interval(), chances(SQUARE.sample(4096, 1, "sobol")).mean(0)
    assert (upper - lower).max() < 0.4 and ((lower < truth) & (truth < upper)).sum() >= 17


def step(X):
    return X[:, 0] + 2.0 * (X[:, 0] + 0.5 * X[:, -1] > 0.9)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_noisy_jump_leaves_no_values_within_it(dim):
    random, box, Q = np.random.default_rng(dim), pn.Uniform([0] * dim, 1), pn.quantities

    def noisy(X):
        return step(X) + 0.15 * X.new_tensor(random.standard_normal(len(X)))

    result, exact = pn.integrate(noisy, box, budget=64), step(box.sample(2**16, 1, "sobol"))
    level = (exact < 1).double().mean().item() + 0.04
    lower, upper = result.estimate([Q.Probability(above=1, below=2), Q.Quantile(level)]).interval()
    assert lower[0] < 1e-6 and upper[0] < 0.03
    assert 2 < lower[1] < exact.quantile(level) < upper[1]


@pytest.mark.parametrize("kind", ["outliers", "flags"])
def test_noise_with_two_modes_is_no_jump(kind):
    X, random = SQUARE.sample(80, 3, "sobol"), np.random.default_rng(0)
    chance = 0.25 + 0 * X[:, 0] if kind == "outliers" else (25 * X[:, 0] - 12).sigmoid()
    Y = (X.new_tensor(random.random(80)) < chance).double()
    Y += (kind == "outliers") * 0.03 * X.new_tensor(random.standard_normal(80))
    (kernels,) = pn.integrate_data(X, Y, SQUARE, learn_noise=True).diagnostics["kernels"]
    assert not any("pieces" in name for name in kernels)


def test_noise_that_grows_with_the_values_is_seldom_split_in_two():
    box, random, offered = pn.Uniform([0] * 3, 1), np.random.default_rng(0), 0
    for seed in range(12):
        X = box.sample(64, seed, "sobol")
        Y = (2 * X.sum(-1, True)).exp() * X.new_tensor(random.gamma(4, 0.25, (64, 1)))
        setting = Setting(X, Y, Charts(box), learn_noise=True, noisy=True)
        offered += any(pn.families.TwoSided.variants(setting))
    assert offered <= 1
