"""Outputs with plateaus, steps, two values, or limits that are declared."""

import math

import numpy as np
import pytest
import scipy.stats as st
import torch

import pn_torch as pn
from pn_torch.gp.classifier import propagate
from pn_torch.inference.atoms import declared_atoms, recognised
from pn_torch.inference.censored import expansion
from pn_torch.tensors import EPS

Q = pn.quantities
SQUARE = pn.Uniform([0, 0], 1)


def normal(dim):
    return pn.Gaussian([0] * dim, 1)


def covers(result, truth):
    lower, upper = result.interval()
    truth = torch.as_tensor(truth, dtype=torch.float64)
    return bool(((lower <= truth) & (truth <= upper)).all())


def width(result):
    lower, upper = result.interval()
    return upper - lower


def hinge(X):
    return (X.sum(-1) - 1).relu()


@pytest.fixture(scope="module")
def payoff():
    return pn.integrate(hinge, normal(2), 32)


def test_a_clipped_plane_is_nearly_exact(payoff):
    z = 0.5**0.5
    assert covers(payoff, st.norm.pdf(z) / z - st.norm.sf(z)) and width(payoff) < 1e-3
    asked = [Q.Probability(above=0), Q.Quantile(0.9), Q.Probability(below=0), Q.Quantile(0.5)]
    found = payoff.estimate(asked)
    assert covers(found, [st.norm.sf(z), st.norm.ppf(0.9) / z - 1, 0, 0])
    assert width(found)[0] < 2e-3 and not width(found)[2:].any()
    paid = payoff.estimate(Q.Mean(transform=lambda Y: Y[:, 0] > 0))
    assert paid.mean.item() == pytest.approx(st.norm.sf(z), abs=2e-3)


def test_bands_and_draws_lie_on_the_plateau(payoff, tmp_path):
    X = normal(2).sample(50, seed=3)
    flat, paths = hinge(X) == 0, payoff.paths(X, 8)[..., 0]
    assert not paths[:, flat].any() and paths.allclose(hinge(X), atol=1e-3)
    assert not torch.stack(payoff.predict(X[flat]).interval()).any()
    payoff.save(tmp_path / "payoff.json")
    assert pn.load(tmp_path / "payoff.json").mean.allclose(payoff.mean, rtol=1e-8)


def test_a_sensor_saturates_at_both_ends():
    X = normal(2).sample(32, 0, "sobol")
    result = pn.integrate_data(X, (X[:, 0] + X[:, 1] ** 2 / 4).clamp(-0.5, 1), normal(2))
    z, w = np.polynomial.hermite_e.hermegauss(80)
    truth = [w @ st.norm.cdf(end - z**2 / 4) / w.sum() for end in (1, -0.5)]
    found = result.estimate(
        [Q.Probability(below=1), Q.Probability(above=-0.5), Q.Probability(above=1)]
    )
    assert covers(found, [truth[0], 1 - truth[1], 0]) and width(found).max() < 0.02


def test_above_is_strict_for_a_sum_of_counts():
    inputs = {"a": st.poisson(3), "b": st.binom(10, 0.3)}
    result = pn.integrate(lambda X: X.sum(-1), inputs, 32)
    k = np.arange(11)
    truth = st.binom(10, 0.3).pmf(k) @ st.poisson(3).sf(8 - k)
    found = result.estimate([Q.Probability(above=8), Q.Quantile(0.9)])
    assert covers(found, [truth, 9]) and width(found).max() < 2e-3


def test_a_quantile_of_a_count_is_whole_though_it_is_in_doubt():
    X = normal(2).sample(24, 0, "sobol")
    found = pn.integrate_data(X, (2 * X.sum(-1)).floor(), normal(2)).estimate(Q.Quantile(0.85))
    assert covers(found, 2) and width(found) > 0 and found.mean % 1 == 0


def test_values_that_are_rounded_down_stay_whole():
    X = normal(2).sample(64, 0, "sobol")
    result = pn.integrate_data(X, X.sum(-1).floor(), normal(2))
    found = result.estimate([Q.Probability(above=0), Q.Probability(below=0)])
    assert covers(found, [st.norm.sf(0.5**0.5), 0.5]) and width(found).max() < 0.25
    paths = result.paths(X[:5] + 0.1, 4)
    assert paths.equal(paths.round())


@pytest.mark.parametrize("learn_noise", [False, True])
@pytest.mark.parametrize("pool", [False, True])
def test_an_error_rate_is_no_wider_than_the_binomial_interval(pool, learn_noise):
    points = normal(8).sample(2000, seed=1)
    measure = pn.Empirical(points) if pool else normal(8)
    wrong = (torch.arange(100) < 8).double()
    result = pn.integrate_data(points[:100], wrong, measure, learn_noise=learn_noise)
    exact = st.binomtest(8, 100).proportion_ci()
    assert covers(result, 0.08) and result.interval()[0] > 0.01
    assert 0.07 < width(result) < exact.high - exact.low


def test_a_half_space_in_many_inputs_is_covered():
    for seed, (dim, level) in enumerate([(8, 1.0), (12, 1.5), (20, 1.0)]):
        u = torch.nn.functional.normalize(normal(dim).sample(1, seed)[0], dim=0)
        result = pn.integrate(lambda X, u=u, c=level: X @ u > c, normal(dim), 64, seed=seed)
        assert covers(result, st.norm.sf(level)) and width(result) < 0.2
    X = normal(dim).sample(500, seed=9)
    chance, flags = result.predict(X).mean[:, 0], (X @ u > level).double()
    assert (chance - flags).square().mean() < 0.8 * flags.var() and 0 <= chance.min()
    assert result.paths(X[:20], 4).unique().tolist() == [0, 1]
    assert result.predict(result.X).mean.allclose(result.Y)
    same = result.estimate(Q.Probability(above=0))
    assert same.mean.item() == pytest.approx(result.mean.item(), rel=0.05)


def test_the_mean_of_noisy_flags_is_not_snapped():
    X = SQUARE.sample(128, seed=0)
    flags = torch.tensor(np.random.default_rng(0).random(128)) < X[:, 0]
    result = pn.integrate_data(X, flags, SQUARE, learn_noise=True)
    paths = result.paths([[0.5, 0.5], [0.0, 0.5]], 64)
    assert 0.1 < paths[:, 0].min() < paths[:, 0].max() < 0.9 and paths.min() >= 0


def test_a_curve_with_zeros_has_no_impossible_values():
    X, strikes = normal(2).sample(48, 0, "sobol"), torch.linspace(-1, 1, 12, dtype=torch.float64)
    result = pn.integrate_data(X, (X.sum(-1, keepdim=True) - strikes).relu(), normal(2))
    found = result.estimate([Q.Probability(above=0), Q.Probability(below=0)]).mean
    assert found[:12].tolist() == pytest.approx(st.norm.sf(strikes / 2**0.5), abs=0.1)
    assert not found[12:].any() and result.paths(X + 0.1, 2).min() == 0


@pytest.mark.parametrize(
    "f",
    [
        lambda X: X.sum(-1),
        lambda X: X[:, 0].square(),
        lambda X: (X[:, 0] * X[:, 1] / 7).sin(),
        lambda X: (-40 * (X - 0.1).square().sum(-1)).exp(),
    ],
)
def test_the_ties_of_a_grid_and_an_underflow_are_no_atoms(f):
    X = torch.cartesian_prod(*[torch.arange(-5.0, 6).double()] * 2)
    assert not recognised(X, f(X).unsqueeze(-1), EPS).matter.any()


def test_declared_limits_hold_everywhere(tmp_path):
    X = SQUARE.sample(8, seed=0)
    Y = torch.stack([(12 * X[:, 0] - 6).sigmoid(), X[:, 1] - 3, 0 * X[:, 0]], -1)
    limits = [(0, 1), (None, math.inf), (0, 1)]
    pn.integrate_data(X, Y, SQUARE, output_range=limits).save(tmp_path / "limits.json")
    result, points = pn.load(tmp_path / "limits.json"), SQUARE.sample(64, seed=1)
    parts = *result.predict(points).interval(), result.paths(points, 4), result.rsample(64)
    for values in (*parts, *result.estimate(Q.Quantile(0.99)).interval(), *result.interval()):
        assert 0 <= values[..., 0].min() and values[..., 0].max() <= 1 and values[..., 1].max() < 0
    assert 0.25 < result.interval()[1][2] < 0.9  # no event at 8 nodes


def test_a_positive_output_is_surely_above_its_limit():
    X = normal(1).sample(8, 0, "sobol")
    result = pn.integrate_data(X, (2 * X).exp(), normal(1), output_range=(0, None))
    assert result.estimate(Q.Probability(above=0)).interval()[0] > 1 - 1e-12


def test_an_output_that_never_varies_prints_no_infinity():
    X = SQUARE.sample(8, seed=0)
    assert "inf" not in repr(pn.integrate_data(X, X * X.new_tensor([1, 0]), SQUARE))


def test_fidelities_keep_their_limits():
    X = pn.Uniform(0, 1).sample(8, 0, "sobol")
    levels = [(X, (9 * X - 5).sigmoid()), (X[:3], (12 * X[:3] - 6).sigmoid())]
    result = pn.integrate_multi_fidelity_data(levels, pn.Uniform(0, 1), output_range=(0, 1))
    lower, upper = result.predict(torch.linspace(0, 1, 20)).interval()
    assert lower.min() == 0 and upper.max() <= 1


def test_a_wrong_range_is_refused():
    with pytest.raises(ValueError, match="lies outside output_range"):
        pn.propagate(lambda X: X[:, 0], SQUARE, Q.StdDev(), output_range=(0.5, None))
    with pytest.raises(ValueError, match="limits for 2 outputs, but there are 1"):
        pn.integrate(lambda X: X[:, 0], SQUARE, output_range=([0, 0], 1))
    for wrong in (1, (1, 0), (0, math.nan), "ab", (0, 1, 2), {"a": (0, 1)}):
        with pytest.raises(ValueError, match="output_range"):
            pn.Study(SQUARE, output_range=wrong)
    with pytest.raises(ValueError, match="output_range cannot be used with a region"):
        pn.Study(pn.Lebesgue(0, math.inf), output_range=(0, 1))


@pytest.mark.parametrize(("margin", "step"), [(0, 0), (0.75, 0), (0, 1)])
def test_the_expansion_is_that_of_a_fine_sum(margin, step):
    mean = torch.tensor([-2.0, -0.4, 0.3, 1.2], dtype=torch.float64)
    atoms = declared_atoms(((-0.5,), (1.0,)), mean[:, None])
    atoms = atoms._replace(margins=atoms.margins + margin, steps=mean.new_tensor([[step], [2]]))
    z = torch.linspace(-9, 9, 200001, dtype=torch.float64)
    y, w = atoms((mean[:, None] + 0.8 * z).unsqueeze(-1))[..., 0], (-z * z / 2).softmax(0)
    terms, variance = expansion(atoms, mean, 0.8 + 0 * mean, 3)
    for term, hermite in zip(terms, [z**0, z, (z**2 - 1) / 2**0.5, (z**3 - 3 * z) / 6**0.5]):
        assert term.allclose(y @ (w * hermite), atol=1e-4)
    assert variance.allclose(y.square() @ w - (y @ w).square(), atol=1e-4)


def test_propagation_finds_the_chance_of_an_orthant():
    sites = propagate(np.array([[1, 0.5], [0.5, 1]]), np.zeros(2), np.full(2, np.inf))
    assert math.exp(sites.log_evidence) == pytest.approx(1 / 3, rel=0.01)


def test_the_band_of_a_count_holds_where_its_errors_are_many_steps():
    inputs = pn.Gaussian([0] * 30, 1)
    A = inputs.sample(5, 1).mT / 30**0.5

    def votes(X):
        return (2 * (X @ A).tanh().sum(-1) + 4 * (X @ A[:, 0]).cos() + 20).round()

    X, points = inputs.sample(64, 0, "sobol"), inputs.sample(512, 2)
    lower, upper = pn.integrate_data(X, votes(X), inputs).predict(points).interval()
    assert ((lower[:, 0] <= votes(points)) & (votes(points) <= upper[:, 0])).double().mean() > 0.9


@pytest.mark.parametrize("seed", range(2))
def test_an_accuracy_over_one_feature_is_no_wider_than_the_binomial_interval(seed):
    confidence, chance = pn.Uniform([0, 0], 1).sample(1000, seed).mT
    right = (chance < confidence**0.25).double()
    result = pn.integrate_data(confidence[:64], right[:64], pn.Empirical(confidence))
    lower, upper = result.interval()
    assert lower < right.mean() < upper and upper - lower < 4.2 * right[:64].std() / 8


def test_a_dead_zone_is_neither_above_nor_below_its_value():
    def actuator(X):
        return torch.nn.functional.softshrink(X.sum(-1), 0.7).clamp(-1, 1)

    result = pn.integrate(actuator, normal(2), 48)
    sides = [Q.Probability(above=0), Q.Probability(below=0), Q.Probability(above=1)]
    found, side = result.estimate([*sides, Q.Quantile(0.5)]), st.norm.sf(0.7 / 2**0.5)
    assert covers(found, [side, side, 0, 0]) and found.mean[3] == 0 and width(found)[2] == 0


def test_the_chance_that_a_tank_is_not_yet_empty():
    def level(X):
        rate = 0.16 * (0.25 * X[:, 1:2] + 0.15 * X[:, 2:]).exp()
        return (1.2 + 0.1 * X[:, :1] - rate * torch.linspace(0, 10, 30)).relu().square()

    truth = (level(normal(3).sample(2**15, 0, "sobol")) > 0).double().mean(0)
    result = pn.integrate(level, normal(3), 48, seed=2)
    lower, upper = result.estimate(Q.Probability(above=0)).interval()
    assert ((lower - 1e-4 <= truth) & (truth <= upper + 1e-4)).sum() >= 27


def test_a_long_table_of_flags_knows_its_mean_better_than_a_count_does():
    X = (normal := pn.Gaussian([0] * 3, 1)).sample(1100, 0)
    lower, upper = pn.integrate_data(X, 1.0 * (X.sum(-1) > 3**0.5), normal).interval()
    assert lower < st.norm.sf(1) < upper and upper - lower < 2 * (0.133 / 1100) ** 0.5


@pytest.mark.parametrize("rate", [0.5, 3])
def test_the_mean_of_a_clipped_output_is_that_of_its_own_predictions(rate):
    normal = pn.Gaussian([0, 0], 1)
    result = pn.integrate(lambda X: (2 - (rate * X[:, 0]).exp() - X[:, 1]).relu(), normal, 48)
    sums = result.paths(normal.sample(2048, 0, "sobol"), 128).mean(1)
    assert (sums.mean() - result.mean).abs() < 2 * result.stddev + 1e-3
    assert result.stddev < 0.1 and sums.std() < 2 * result.stddev + 1e-4


def test_a_direction_with_more_parameters_than_values_off_a_plateau_is_not_believed():
    box, slopes = (
        pn.Uniform([-1] * 20, 1),
        normal(20).sample(1, 5)[0] * torch.arange(1.0, 21) ** -0.7,
    )

    def f(X):
        return (3**0.5 * X @ slopes / slopes.norm() - 0.2).clamp(0, 1)

    X, points = box.sample(64, 5), box.sample(300, 99)
    lower, upper = pn.integrate_data(X, f(X), box).predict(points).interval()
    assert ((lower[:, 0] <= f(points)) & (f(points) <= upper[:, 0])).double().mean() > 0.9


@pytest.mark.parametrize("kind", ["flag", "hinge", "count"])
@pytest.mark.parametrize("seed", range(3))
def test_many_outputs_that_one_node_lifts_off_a_plateau_keep_that_nodes_weight(kind, seed):
    X = SQUARE.sample(24, seed, "sobol")
    top, second = X.sum(-1).topk(2).values
    heights = (X.sum(-1, True) - second.lerp(top, torch.linspace(0.1, 0.5, 12).double())).relu()
    Y = {"flag": 1.0 * (heights > 0), "hinge": heights, "count": (heights > 0) * 2.0}[kind]
    result = pn.integrate_data(X, Y, SQUARE)
    assert (result.mean > Y.mean(0) / 3).all() and (result.interval()[1] > 2 * Y.mean(0)).all()


def test_a_map_of_depths_on_a_box_has_no_poles():
    x, y = torch.cartesian_prod(*[torch.linspace(-1, 1, 8).double()] * 2).mT
    box, ground = pn.Uniform([0.5, 0.5, -0.2], [2.5, 1.5, 0.2]), 1.5 * x.abs() + 0.3 * (3 * y).sin()

    def depth(X):
        return ((X[:, :1] * X[:, 1:2]) ** 0.6 + X[:, 2:] * x - ground - 0.3).relu()

    truth = depth(box.sample(2**14, 1, "sobol")).mean(0)
    for seed in range(2):
        result = pn.integrate(depth, box, seed=seed)
        assert (result.mean - truth).abs().max() < 0.02
        assert (width(result)[~result.constant] < 0.2).all()


def test_the_last_step_that_was_seen_is_no_limit():
    X = normal(2).sample(64, 0, "sobol")
    counts = (9.9 * (-X.square().sum(-1, True) / 16).exp()).floor()
    Y = torch.cat([counts, counts / 10], -1)
    assert recognised(X, Y, EPS).limits.tolist() == [[0, 0], [math.inf, 1]]
    assert recognised(X, Y[:, 1:], EPS, ((0,), (2,))).limits.tolist() == [[0], [2]]
    chance = pn.integrate_data(X, counts, normal(2)).estimate(Q.Probability(above=9.5))
    assert covers(chance, 0) and chance.interval()[1] > 0


def test_a_transform_of_many_flags_is_fitted_by_itself():
    levels = torch.linspace(-2, 2, 30).double()

    def share(Y):
        return Y.mean(-1)

    X = normal(3).sample(48, 0, "sobol")
    Y = 1.0 * (X[:, :1] + 0.5 * X[:, 1:2] * levels.sin() + 0.3 * X[:, 2:] > levels).double()
    result, alone = (pn.integrate_data(X, y, normal(3)) for y in (Y, share(Y)))
    found = result.estimate(Q.StdDev(transform=share))
    torch.testing.assert_close(found.interval(), alone.estimate(Q.StdDev()).interval())
    assert covers(result.estimate(Q.Mean(transform=share)), alone.mean)


def test_a_flag_among_many_other_outputs_has_its_own_classifier():
    X = normal(2).sample(32, 0, "sobol")
    flag = (X.sum(-1, True) > 1).double()
    curve = (X[:, :1] * torch.linspace(0.2, 1, 12)).sin() + X[:, 1:]
    among, alone = (
        pn.integrate_data(X, y, normal(2)) for y in (torch.cat([flag, curve], -1), flag)
    )
    torch.testing.assert_close(width(among)[:1], width(alone), rtol=0.05, atol=0)
    assert set(among.paths(X / 2, 4)[..., 0].unique().tolist()) == {0, 1}


def logistic_mean(mean, stddev, of=lambda y: y):
    return st.norm(mean, stddev).expect(lambda h: of(st.logistic.cdf(h)))


@pytest.mark.parametrize(("mean", "stddev"), [(0.3, 0.01), (-2, 1), (9, 4)])
def test_the_moments_of_a_logistic_curve(mean, stddev):
    atoms = declared_atoms(((0.0,), (1.0,)), torch.zeros(1, 1, dtype=torch.float64))
    atoms = atoms._replace(logistic=~atoms.logistic)
    h = torch.tensor([[mean], [stddev]], dtype=torch.float64)
    (first, *terms), variance = expansion(atoms, *h, 1)
    truth = logistic_mean(mean, stddev)
    slope = stddev * logistic_mean(mean, stddev, lambda y: y * (1 - y))  # by Stein's lemma
    expected = truth, slope, logistic_mean(mean, stddev, lambda y: (y - truth) ** 2)
    assert torch.cat([first, *terms, variance]).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_confidence_is_fitted_by_its_logit(dtype):
    w = torch.tensor([3.0, -2, 2, 2, -2, 0], dtype=torch.float64)
    result = pn.integrate(lambda X: (6 + X @ w).to(dtype).sigmoid(), normal(6), budget=48)
    asked = [Q.Probability(above=0.99), Q.Quantile(0.5), Q.Probability(above=1)]
    lower, upper = (found := result.estimate(asked)).interval()
    assert covers(found, [st.norm(6, 5).sf(math.log(99)), st.logistic.cdf(6), 0])
    assert (upper - lower < 0.01).all() and upper[2] == 0
    assert covers(result, logistic_mean(6, 5)) and width(result) < 0.01


def test_each_of_several_tied_outputs_has_its_own_quantiles():
    def shares(X):
        first, second = 0.2 + 0.1 * X[:, 0], 0.05 + 0.05 * X[:, 1] ** 2
        return torch.stack([first, 1 - first - second, second], -1)

    exact = shares(SQUARE.sample(2**16, 1, "sobol")).median(0).values
    for order in ([0, 1, 2], [1, 0, 2], [2, 0, 1]):
        X = SQUARE.sample(16, 0, "sobol")
        result = pn.integrate_data(X, shares(X)[:, order], SQUARE, output_range=(0, 1))
        assert torch.allclose(result.estimate(Q.Quantile(0.5)).mean, exact[order], atol=2e-3)


def test_the_means_of_many_classes_are_not_far_more_in_doubt_than_a_sample_mean():
    random = np.random.default_rng(0)
    W, V = (torch.tensor(random.standard_normal(shape)) for shape in ((8, 12), (12, 10)))

    def chances(X):
        return (2 * (X @ W / 8**0.5).relu() @ V).softmax(-1)

    result = pn.integrate(chances, normal(8), budget=48)
    assert covers(result, chances(normal(8).sample(2**16, 1, "sobol")).mean(0))
    assert result.stddev.max() < 0.2 and not any("diverge" in flag for flag in result.flags)


def test_a_quantile_is_not_sure_to_lie_on_a_plateau_that_three_runs_reached():
    X = normal(8).sample(20, 3)
    h = X.sum(-1, True) + 0.01 * torch.arange(12) * X[:, :1].sin()
    cap = h.topk(3, 0).values[-1].min()
    result = pn.integrate_data(X, h.clamp_max(cap), normal(8))
    level = st.norm(0, 8**0.5).cdf(cap.item()) - 0.01
    lower, upper = result.estimate(Q.Quantile(level)).interval()
    assert (lower < st.norm(0, 8**0.5).ppf(level)).all() and (upper == cap).all()


@pytest.mark.parametrize(("seed", "unit"), [(0, 100), (1, 100), (6, 1)])
def test_a_survival_curve_that_all_but_underflows(seed, unit):
    times = torch.linspace(0.1, 10, 40, dtype=torch.float64)
    inputs = pn.Product(st.lognorm(0.2, scale=2), st.lognorm(0.4, scale=3))

    def survival(X):
        return unit * (-((times / X[:, 1:]) ** X[:, :1])).exp()

    result = pn.integrate(survival, inputs, budget=48, seed=seed)
    exact = survival(inputs.sample(2**16, 1, "sobol"))
    assert torch.allclose(result.mean, exact.mean(0), atol=0.003 * unit)
    assert result.stddev.max() < 0.03 * unit
    assert unit > 1 or result.predict(inputs.sample(512, 0)).interval()[1].max() <= 1
    assert torch.allclose(result.estimate(Q.StdDev()).mean, exact.std(0), atol=0.01 * unit)


def test_a_rare_class_keeps_its_limit_in_a_fit_of_its_own():
    def chances(X):
        return torch.stack([3 * X[:, 0] - 8, X[:, 1], 0 * X[:, 1]], -1).softmax(-1)

    result = pn.integrate(chances, normal(2), budget=32)
    truth = st.norm.expect(lambda x: st.norm.sf((8 + math.log(99) + np.logaddexp(0, x)) / 3))
    assert covers(result.estimate(Q.Probability(above=0.99, transform=lambda Y: Y[:, 0])), truth)


def test_a_plateau_takes_in_no_value_that_the_fit_rules_out():
    inputs, law = pn.Gaussian([0] * 3, 1), st.norm()
    X = inputs.sample(16, seed=0).requires_grad_()
    y = (X.sum(-1) / 3**0.5).clamp(0, 1)
    (slopes,) = torch.autograd.grad(y.sum(), X)
    spread = pn.integrate_data(X.detach(), y.detach(), inputs, gradients=slopes).estimate(
        Q.StdDev()
    )
    first, second = (law.sf(1) + law.expect(power, lb=0, ub=1) for power in (abs, np.square))
    assert spread.mean.item() == pytest.approx((second - first**2) ** 0.5, rel=0.04)


def test_a_skewed_count_is_in_doubt_beyond_its_usual_values():
    load, inputs = st.gamma(2, scale=4 / 3), pn.Product(st.gamma(2, scale=4 / 3), st.lognorm(0.4))
    z, weights = np.polynomial.hermite_e.hermegauss(80)
    truth, covered = load.sf(12 * np.exp(0.4 * z)) @ weights / weights.sum(), 0
    for seed in range(6):
        X = inputs.sample(80, seed)
        result = pn.integrate_data(X, (X[:, 0] / X[:, 1]).ceil(), inputs)
        lower, upper = result.estimate(Q.Probability(above=12)).interval()
        covered += bool(lower < truth < upper)
    assert covered >= 5


def test_a_loss_that_rounds_to_zero_keeps_its_logarithm_and_a_hinge_its_plateau():
    def loss(X):
        margin = 5 * X[:, 0] + 3 * X[:, 1] - 2 * X[:, 2].abs() - 12
        return (1 + margin.float().exp()).log() / 3

    y, held = loss(normal(3).sample(2**16, 1, "sobol")), []
    for seed in range(6):
        X = 1.3 * normal(3).sample(48, seed, "sobol")
        result = pn.integrate_data(X, loss(X), normal(3))
        assert (result.Y == 0).any() and result.posterior.signed
        for level in 0, 0.3:
            found = result.estimate(Q.Probability(above=level))
            held.append(covers(found, (y > level).double().mean()))
    assert sum(held) >= 10  # 95% intervals fall short of that with a chance of 2%
    X[0] = torch.tensor([1.001, 0, 0])
    assert not pn.integrate_data(X, hinge(X).float() ** 3, normal(3)).posterior.signed


def test_values_that_fade_into_a_plateau_are_not_taken_for_a_clip():
    def f(X):
        branches = (2 * X[:, 1] + X[:, 2]).maximum(2 * X[:, 3] - X[:, 4])
        y = torch.nn.functional.softplus(1.6 * (3 * X[:, 0] + branches) - 13)
        return y * (y > 1e-7)

    X, y = 1.3 * normal(5).sample(48, 4, "sobol"), f(normal(5).sample(2**16, 0, "sobol"))
    found = pn.integrate_data(X, f(X), normal(5)).estimate(Q.StdDev())
    assert covers(found, y.std()) and found.mean < 10 * y.std()
