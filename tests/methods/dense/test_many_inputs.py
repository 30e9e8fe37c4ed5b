"""Learnt directions, peaks, and a default that does not lose to the plain average."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, special, stats

import pn_torch as pn
from pn_torch.families import Average, Directions, Peak, Stationary
from pn_torch.families.setting import Charts, Setting
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data, subset
from pn_torch.inference.distribution import Band
from pn_torch.inference.fit import Effort, fit
from pn_torch.inference.gram import AutogradGram
from pn_torch.inference.likelihood import Likelihood
from pn_torch.inference.rules import Focus, inner_rule

softplus = torch.nn.functional.softplus


def normal(dim):
    return pn.Gaussian([0] * dim, 1)


def covers(result, truth):
    lower, upper = result.interval()
    return bool(lower <= truth <= upper)


def ramp(X):
    return softplus(3 * X.sum(-1) / X.shape[-1] ** 0.5 - 2)


RAMP = stats.norm.expect(lambda t: np.logaddexp(0, 3 * t - 2))


@pytest.mark.parametrize("kind, index", [(Directions, 1), (Directions, 7), (Peak, 2), (Peak, 5)])
def test_the_closed_derivatives_are_those_of_the_kernel(kind, index):
    X, random = normal(4).sample(40, 0), np.random.default_rng(0)
    Y = (1 + X.square().sum(-1, keepdim=True)) ** -3
    family = list(kind.variants(Setting(X, Y, Charts(normal(4)), 0, True, noisy=True)))[index]
    theta, observed = random.normal(size=len(family.root)) / 2, family.pull(pn.Evaluation(X))
    own = family.gram(observed)(theta)
    auto = AutogradGram(family.covariance, observed, family.root, theta)
    left, right = random.normal(size=(2, 40, 1))
    weights = (left @ right.T + right @ left.T) / 2
    np.testing.assert_allclose(own.matrix, auto.matrix, atol=1e-10)
    np.testing.assert_allclose(own.gradient(weights), auto.gradient(weights), atol=1e-8)
    np.testing.assert_allclose(
        own.changes(right)[..., 0] @ left[:, 0], auto.gradient(weights), atol=1e-8
    )


def test_left_out_residuals_are_those_of_fitting_the_direction_again():
    X = normal(16).sample(48, 0)
    Y = X.sum(-1, keepdim=True).div(4).tanh() + 0.03 * normal(1).sample(48, 2)
    family = list(Directions.variants(Setting(X, Y, Charts(normal(16)), 0, True, noisy=True)))[3]
    best = fit([family], Data(pn.Evaluation(X), Y)).best
    rows, refitted = best.left_out.values[0].abs().topk(4).indices, []
    for row in rows.tolist():
        kept = torch.arange(48) != row
        hypothesis = Hypothesis(family, Data(pn.Evaluation(X[kept]), Y[kept]))

        def loss(own, model=hypothesis.model):
            theta = best.theta.numpy().copy()
            theta[family.flat] = own
            found = Likelihood(model, theta)
            return found.loss, found.gradient()[family.flat]

        theta = best.theta.clone()
        theta[family.flat] = torch.tensor(optimize.minimize(loss, theta[family.flat], jac=True).x)
        mean = hypothesis(theta)(pn.Evaluation(X[row, None])).mean
        refitted.append((Y[row] - hypothesis.warp.values(mean)) / best.hypothesis.warp.unit)
    refitted = torch.cat(refitted).norm().item()
    assert best.left_out.values[0, rows].norm().item() == pytest.approx(refitted, rel=0.15)
    assert best.jackknife.left_out.values[0, rows].norm() < 0.7 * refitted


def rms_error(results):
    return np.sqrt(np.mean([(result.mean.item() - RAMP) ** 2 for result in results]))


def test_a_link_of_one_direction_at_random_rows():
    tables = (normal(20).sample(64, seed) for seed in range(3))
    results = [pn.integrate_data(X, ramp(X), normal(20)) for X in tables]
    # The plain average's root mean square error is 0.145.
    assert all(covers(result, RAMP) for result in results) and rms_error(results) < 0.005


@pytest.fixture(scope="module")
def ridge():
    return pn.integrate(ramp, {f"x{i}": pn.Gaussian(0, 1) for i in range(20)}, progress=False)


def test_a_run_on_that_link(ridge):
    results = [ridge, *(pn.integrate(ramp, normal(20), seed=seed) for seed in range(1, 8))]
    assert all(covers(result, RAMP) for result in results)
    assert rms_error(results) < 0.063 / 25  # Sobol's is 0.063


def test_the_direction_is_reported_by_name_and_survives_saving(ridge, tmp_path):
    (direction,) = ridge.directions()
    assert direction.weights == pytest.approx({f"x{i}": 20**-0.5 for i in range(20)}, abs=0.005)
    ridge.save(tmp_path / "ridge.json")
    torch.testing.assert_close(pn.load(tmp_path / "ridge.json").interval(), ridge.interval())
    with pytest.raises(ValueError, match="Output 1 does not exist"):
        ridge.directions(1)


def test_the_plot_has_the_values_along_the_direction(ridge):
    top, bottom = pn.plotting.directions(ridge).axes
    t, values = top.lines[1].get_data()
    np.testing.assert_allclose(np.logaddexp(0, 3 * t - 2), values, atol=0.1, rtol=0.05)
    assert bottom.get_yticklabels()[0].get_text().startswith("x")


def test_an_output_is_chosen_by_its_name():
    X = normal(3).sample(16, 0)
    result = pn.integrate_data(X, {"loss": X[:, 0], "gain": X[:, 2]}, normal(3))
    assert result.directions("gain")[0].weights["input 2"] == pytest.approx(1)
    assert pn.plotting.directions(result, "gain").axes[0].get_ylabel() == "gain"
    with pytest.raises(ValueError, match=r"'cost' does not exist.*'loss', 'gain'"):
        result.directions("cost")


def test_the_spread_and_the_directions_of_a_narrow_peak():
    def moment(power):  # of one input's factor
        rate = power / 0.3**2
        return math.exp(-rate / (1 + rate) / 8) / (1 + rate) ** 0.5

    def peak(X):
        return (-((X - 0.5) / 0.3).square().sum(-1) / 2).exp()

    result = pn.integrate(peak, normal(8), 96, progress=False)
    spread, truth = result.estimate(pn.quantities.StdDev()), moment(2) ** 4
    assert covers(spread, truth) and abs(spread.mean / truth - 1) < 0.15
    lower, upper = result.estimate(pn.quantities.SobolIndices()).interval()
    total = 1 - moment(1) ** 2 / moment(2)
    assert (lower < total).all() and (total < upper).all()
    # It is round, so each direction has an eighth.
    assert [each.share for each in result.directions()] == pytest.approx([1 / 8] * 8, abs=0.06)


def test_two_directions_on_a_box():
    a, b = normal(8).sample(2, 5) / 3
    box = pn.Uniform([-1] * 8, 1)
    truth = math.cos(1) * (a.sin() / a).prod() + (b.sinh() / b).prod()
    result = pn.integrate(lambda X: (X @ a + 1).cos() + (X @ b).exp(), box, 96, progress=False)
    assert covers(result, truth) and abs(result.mean - truth) < 2e-4
    found = torch.tensor([[*each.weights.values()] for each in result.directions()]).double()
    assert (found @ b).norm() > 0.999 * b.norm() and len(found) == 2


def test_a_kink_along_a_direction():
    def hinge(X):
        return (X.sum(-1) / 10**0.5 - 1).relu()

    result = pn.integrate(hinge, normal(10), 96, seed=1, progress=False)
    truth = stats.norm.pdf(1) - stats.norm.sf(1)
    assert covers(result, truth) and abs(result.mean - truth) < 2e-4


def test_the_loss_of_a_trained_network_is_no_worse_than_its_average():
    first, teacher = normal(16).sample(20, 0) / 20**0.5, normal(20).sample(1, 1)[0] / 20**0.5
    first, train = first + teacher[:, None], normal(20).sample(512, 2)
    last = (train @ first).tanh().pinverse() @ (3 * train @ teacher)

    def loss(X):
        return softplus(-(X @ first).tanh() @ last)

    truth = loss(normal(20).sample(2**16, 0, "sobol")).mean()
    tables = [normal(20).sample(64, seed, "sobol") for seed in range(1, 65)]
    ours = torch.cat([pn.integrate_data(X, loss(X), normal(20)).mean for X in tables[:6]])
    averages = torch.stack([loss(X).mean() for X in tables])
    assert (ours - truth).square().mean() < (averages - truth).square().mean()


def test_the_plain_average_takes_over_from_a_fit_that_does_not_help():
    class Wild(pn.families.Family):
        def trend(self, X, parameters):
            return (8 * X).exp()

    X = normal(3).sample(24, 3)
    Y = (40 * X).sin().sum(-1) + 8.0 * (X[:, 0] == X[:, 0].max())
    alone = pn.integrate_data(X, Y, normal(3), families=[Wild])
    beside = pn.integrate_data(X, Y, normal(3), families=[Wild, Average])
    assert abs(alone.mean) > 100
    assert beside.mean.item() == pytest.approx(Y.mean().item(), abs=1e-4)


def test_there_is_no_plain_average_of_nodes_that_do_not_follow_the_measure():
    X = normal(3).sample(64, 0)
    for shift, count in ((0.0, 1), (0.7, 0)):
        assert len([*Average.variants(Setting(X + shift, X[:, :1], Charts(normal(3))))]) == count


@pytest.mark.parametrize("dim, seed", [(8, 0), (8, 1), (24, 2)])
def test_every_tail_is_probed(dim, seed):
    def f(X):
        return X.sum(-1) + 20 * (X[:, 7] - 2.8).relu()

    result = pn.integrate(f, normal(dim), seed=seed, progress=False)
    assert result.X.amax(0).min() > 3.9 and result.X.amin(0).max() < -3.9
    assert covers(result, 20 * (stats.norm.pdf(2.8) - 2.8 * stats.norm.sf(2.8)))


def test_a_narrow_peak_in_five_inputs_is_climbed():
    center, width = torch.tensor([0.3, 0.55, 0.7, 0.4, 0.62]).double(), 0.08 / (2**0.25 - 1) ** 0.5

    def weighted(s):
        """(1 + r^2)^-4 is a mixture of Gaussians, whose integrals are products."""
        root = s**0.5 / width
        sides = special.erf(root * center.numpy()) + special.erf(root * (1 - center.numpy()))
        return stats.gamma.pdf(s, 4) * (sides * math.pi**0.5 / 2 / root).prod()

    def f(X):
        return (1 + ((X - center) / width).square().sum(-1)) ** -4

    result = pn.integrate(f, pn.Uniform([0] * 5, 1), 96, progress=False)
    truth = integrate.quad(weighted, 0, np.inf)[0]
    assert covers(result, truth) and abs(result.mean / truth - 1) < 5e-3 and result.Y.max() > 0.8


def test_parameters_that_were_searched_on_some_rows_go_on_with_all():
    square = pn.Uniform([0, 0], 1)
    X = square.sample(200, 0)
    data = Data(pn.Evaluation(X), (25 * X[:, :1]).sin() + X[:, 1:])
    setting = Setting(X, data.Y, Charts(square))
    families, subsets = [Stationary(setting, setting.chart, 2.5)], (subset(data, 10), data)
    before, after = (
        fit(families, data, subsets=subsets, effort=Effort(refined=count)).best.doubt
        for count in (0, 1)
    )
    assert after < before / 3


def test_the_deviation_of_a_bounded_peak_is_not_that_of_its_expansions_tails():
    result = pn.integrate(lambda X: (1 + (X - 0.4).square().sum(-1)) ** -2, normal(2), seed=1)
    law = stats.ncx2(2, 0.32)
    first, second = (law.expect(lambda s, p=p: (1 + s) ** -p) for p in (2, 4))
    assert covers(result.estimate(pn.quantities.StdDev()), (second - first**2) ** 0.5)


def test_a_peak_that_is_fitted_outside_the_box_does_not_starve_the_sum():
    box = pn.Uniform([0] * 8, 1)
    focus = Focus(peak=torch.tensor([[1.5], [1.4]]).double().expand(2, 8))
    rule = inner_rule(box, box.sample(64, 0), 4096, focus=focus)
    assert (rule.weights @ rule.points - 0.5).abs().max() < 0.02


def bell(X, center, width):
    return (-(X - center).square().sum(-1) / (2 * width**2)).exp()


def test_bands_hold_for_a_function_of_the_radius():
    X, held = normal(30).sample(500, 5), []
    for seed in range(3):
        result = pn.integrate(lambda X: X.norm(dim=-1), normal(30), 32, seed=seed)
        lower, upper = result.predict(X).interval()
        held.append((lower[:, 0] < X.norm(dim=-1)) & (X.norm(dim=-1) < upper[:, 0]))
    assert torch.cat(held).double().mean() > 0.88


def test_the_flank_of_a_second_peak_is_in_the_interval():
    def mass(center, width):
        law = stats.norm(center, width)
        return (width * math.sqrt(2 * math.pi) * (law.cdf(1) - law.cdf(0))) ** 6

    box = pn.Uniform([0] * 6, 1)
    result = pn.integrate(lambda X: bell(X, 0.3, 0.12) + 5 * bell(X, 0.7, 0.08), box, 128)
    assert covers(result, mass(0.3, 0.12) + 5 * mass(0.7, 0.08))


def test_a_peak_that_underflows_keeps_its_logarithm_and_its_spread():
    covariance = 0.5 * np.eye(4) + 0.5

    def mean(width):
        density = stats.multivariate_normal(cov=covariance + width**2 * np.eye(4)).pdf([0.6] * 4)
        return (2 * math.pi * width**2) ** 2 * density

    result = pn.integrate(
        lambda X: bell(X, 0.6, 0.12), pn.Gaussian([0] * 4, covariance), 80, seed=1
    )
    assert (result.Y == 0).any()
    assert result.mean.item() == pytest.approx(mean(0.12), rel=0.02)
    spread = result.estimate(pn.quantities.StdDev())
    assert covers(spread, math.sqrt(mean(0.12 / 2**0.5) - mean(0.12) ** 2))


def test_the_length_of_a_direction_does_not_change_its_evidence():
    X = normal(12).sample(40, 0)
    Y = ramp(X)[:, None] + X[:, :1].sin()
    family = list(Directions.variants(Setting(X, Y, Charts(normal(12)))))[2]
    best = fit([family], Data(pn.Evaluation(X), Y)).best
    longer = best.theta.clone()
    longer[family.flat] *= 3
    torch.testing.assert_close(best.hypothesis(longer).log_flat, best.log_flat)
    torch.testing.assert_close(best.hypothesis(longer).freedom, best.freedom)


def test_a_loss_around_its_minimum_has_no_direction():
    random, points = np.random.default_rng(0), normal(24).sample(256, 9)
    A = torch.as_tensor(random.normal(size=(24, 12)))

    def loss(X):
        return (X @ A).square().mean(-1)

    for seed in range(4):
        X = normal(24).sample(64, seed, "sobol")
        result = pn.integrate_data(X, loss(X), normal(24))
        lower, upper = result.predict(points).interval()
        assert ((lower[:, 0] < loss(points)) & (loss(points) < upper[:, 0])).double().mean() > 0.87
        assert not any("direction" in name for name in result.diagnostics["kernels"][0])


@pytest.mark.parametrize("seed", range(3))
def test_a_peak_is_climbed_from_a_trace_that_a_slope_hides(seed):
    volume = 1000 * (0.07 * math.sqrt(2 * math.pi)) ** 5
    result = pn.integrate(
        lambda X: 1000 * bell(X, 0.4, 0.07) + 3 * X[:, 0], pn.Uniform([0] * 5, 1), 128, seed=seed
    )
    assert result.Y.max() > 300 and covers(result, 1.5 + volume)


def test_a_lone_trace_over_a_slope_widens_a_table():
    box, volume = pn.Uniform([0] * 5, 1), 100 * (0.07 * math.sqrt(2 * math.pi)) ** 5
    X = box.sample(400, 0, "sobol")
    X = X[100 * bell(X, 0.4, 0.07) < 0.05]
    X = X[[*range(63), int(bell(X[63:], 0.4, 0.07).argmax()) + 63]]
    assert covers(pn.integrate_data(X, 100 * bell(X, 0.4, 0.07) + X[:, 0], box), 0.5 + volume)


@pytest.mark.parametrize("side", [1, -1])
def test_a_pole_has_a_logarithm_wherever_the_zero_of_its_unit_lies(side):
    def pole(X):
        return side * (X.norm(dim=-1) ** -1.8 - 3)

    # Each face of the cube is the base of a pyramid, along whose rays the power has a closed form.
    x, w = np.polynomial.legendre.leggauss(24)
    truth = side * (3 / 1.2 * w @ (1 + x[:, None] ** 2 + x**2) ** -0.9 @ w / 4 - 3)
    result = pn.integrate(pole, pn.Uniform([-1] * 3, 1), 64)
    assert covers(result, truth) and result.mean.item() == pytest.approx(truth, abs=0.05)
    assert all("logarithm" in name for name in result.diagnostics["kernels"][0])
    assert (result.predict([[0.9, 0.9, 0.9]]).mean * side < 0).all()
    X = pn.Uniform([-1] * 3, 1).sample(400, 0, "sobol")[:64]
    table = pn.integrate_data(X, Y := pole(X).requires_grad_(), pn.Uniform([-1] * 3, 1))
    (weights,) = torch.autograd.grad(table.mean.sum(), Y)
    assert weights.sum().item() == pytest.approx(1) and covers(table, truth)


def test_more_nodes_do_not_starve_the_inner_sum():
    box, slopes = pn.Uniform([-1] * 12, 1), torch.linspace(0.2, 0.7, 12, dtype=torch.float64)
    X = box.sample(600, 0)
    result = pn.integrate_data(X, (X @ slopes).cos(), box, families=[Directions])
    assert abs(result.mean - (slopes.sin() / slopes).prod()) < 5e-5


def test_a_direction_that_only_lines_up_the_largest_values_does_not_vouch_for_them():
    def link(T):
        return softplus(2 * T[:, 0] - 2.5 + 0.6 * (T[:, 1].abs() - T[:, 2].abs()))

    values, Q, missed = link(normal(3).sample(2**17, 0, "sobol")), pn.quantities, 0
    truth = torch.stack([values.std(), values.quantile(0.95), (values > 0.7).double().mean()])
    for seed in range(6):
        turn, X = torch.linalg.qr(normal(3).sample(20, seed))[0], normal(20).sample(64, seed)
        result = pn.integrate_data(X, link(X @ turn), normal(20))
        found = result.estimate([Q.StdDev(), Q.Quantile(0.95), Q.Probability(above=0.7)])
        lower, upper = found.interval()
        missed += int(((truth < lower) | (upper < truth)).sum())
    assert missed <= 2


def test_a_long_sum_turns_along_directions_that_the_family_did_not_learn():
    turn, X = torch.linalg.qr(normal(2).sample(12, 0))[0], normal(12).sample(256, 0, "sobol")
    Y = (-2 * (X @ turn - 0.5).square().sum(-1)).exp()
    result = pn.integrate_data(X, Y, normal(12), families=[Stationary])
    assert covers(result, math.exp(-0.2) / 5) and abs(result.mean - math.exp(-0.2) / 5) < 3e-5


def test_an_analytic_function_of_two_normals_gets_hermites_nodes():
    result = pn.integrate(lambda X: (X[:, 0] + 0.7 * X[:, 1]).cos() + X[:, 0] ** 2, normal(2), 256)
    on_grid = torch.cdist(
        result.X.view(-1, 1), torch.tensor(special.roots_hermitenorm(10)[0])[:, None]
    )
    assert (on_grid.amin(-1) < 1e-6).view(-1, 2).all(-1).sum() == 100
    assert covers(result, 1 + math.exp(-1.49 / 2))


def test_a_band_on_the_logarithm_has_a_mean_near_its_median():
    ones, signed = torch.ones(3, 1, dtype=torch.float64), torch.tensor([True])
    band = Band(ones, ones, unit=ones * torch.tensor([[0.2], [1], [6]]), signed=signed)
    assert band.mean()[:, 0].tolist() == pytest.approx(np.exp([0.02, 0.5, 0.5]))


@pytest.mark.parametrize("seed", [0, 2])
def test_a_flat_tail_does_not_vouch_for_the_direction_of_a_few_large_values(seed):
    def f(X):
        y = softplus(6 * X[:, 0] + 3 * X[:, 1] + 0.2 * X[:, 2].abs() - 9) + 1e-3 * X[:, 4].sin()
        return torch.stack([y, y + 1], -1)  # two zeros, so neither has a logarithm

    X, points = normal(5).sample(48, seed, "sobol"), normal(5).sample(4096, 0, "sobol")
    band = pn.integrate_data(X, f(X), normal(5), families=[Directions]).predict(points)
    (lower, upper), Y = band.interval(), f(points)
    assert ((lower < Y) & (Y < upper))[band.mean[:, 0] > 0.3].double().mean() > 0.9
