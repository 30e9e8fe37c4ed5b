"""Many outputs: their low-rank fit, their relations, and their quantities in one pass."""

import copy
import math
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.quantities import joint

plt.switch_backend("Agg")

Q, PLANE, SQUARE = pn.quantities, pn.Gaussian([0, 0], 1), pn.Uniform([0, 0], 1)
T, KERNELS = torch.linspace(0, 1, 200, dtype=torch.float64), [pn.families.Stationary]


def from_table(f, measure, n, **options):
    X = measure.sample(n, seed=1, method="sobol")
    return pn.integrate_data(X, f(X), measure, **options)


def covered(result, truth):
    lower, upper = result.interval()
    return ((lower <= truth) & (truth <= upper)).double().mean()


def growth(X):
    """Log-normal at each t, with the log-mean t and the log-spread SPREAD."""
    return (T + 0.6 * T * X[:, :1] + 0.4 * (1 - T) * X[:, 1:]).exp()


def wave(X, t=T):
    return ((1 + 6 * t) * X[:, :1]).sin() + t * X[:, 1:]


def mean_of_wave(t=T):
    return (1 - (1 + 6 * t).cos()) / (1 + 6 * t) + t / 2


SPREAD = (0.6 * T).hypot(0.4 * (1 - T))


@pytest.fixture(scope="module")
def grown():
    return from_table(growth, PLANE, 24)


def test_a_few_outputs_stand_for_a_curve():
    result, X = from_table(wave, SQUARE, 24, families=KERNELS), SQUARE.sample(64, seed=2)
    assert [fit.data.Y.shape[-1] <= 8 for fit in result.fits] == [True]
    assert covered(result, mean_of_wave()) > 0.9 and covered(result.predict(X), wave(X)) > 0.9
    assert (result.mean - mean_of_wave()).abs().max() < 3e-3 > result.stddev.median()
    assert_close(result.weights @ result.Y.flatten(), result.mean)
    ratios = result.paths(X, 400).std(0) / result.predict(X).stddev
    assert ratios.median() == pytest.approx(1, abs=0.1)


def test_logarithms_are_combined_where_the_data_prefer_them(grown):
    X = 2 * PLANE.sample(16, seed=2)
    assert grown.posterior.signed.all() and covered(grown, (T + SPREAD**2 / 2).exp()) > 0.9
    assert_close(grown.predict(X).mean, growth(X), rtol=3e-3, atol=0)


def test_what_the_skeleton_leaves_is_in_the_errors():
    """Each output has a wave of its own, which no other output shows."""
    rates = 8 + 30 * torch.rand(2, 200, generator=torch.Generator().manual_seed(0)).double()

    def f(X):
        return X[:, :1] + T * X[:, 1:] + 0.03 * (X @ rates).sin()

    result, X = from_table(f, SQUARE, 48), SQUARE.sample(64, seed=2)
    assert covered(result, f(SQUARE.sample(2**13, 0, "sobol")).mean(0)) > 0.9
    assert covered(result.predict(X), f(X)) > 0.9
    assert (result.paths(X, 200).std(0) / result.predict(X).stddev).median() == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("m", [3, 200])
def test_softmax_outputs_add_up_to_one(m):
    slopes = torch.randn(2, m, generator=torch.Generator().manual_seed(m)).double()
    result, X = from_table(lambda X: (X @ slopes).softmax(-1), PLANE, 20), PLANE.sample(8, seed=2)
    for values in result.mean, result.predict(X).distribution.center, result.paths(X, 4):
        assert (values.sum(-1) - 1).abs().max() < 1e-12
    assert result.covariance.sum() < 1e-6 * result.variance.sum()
    assert covered(result, (PLANE.sample(2**13, 0, "sobol") @ slopes).softmax(-1).mean(0)) > 0.9


def test_a_relation_holds_though_there_are_more_outputs_than_nodes():
    def f(X):
        Y = ((1 + 3 * T) * X[:, :1] - X[:, 1:]).abs() - 0.5
        return torch.cat([Y, Y @ T.cos()[:, None]], -1)

    result = from_table(f, SQUARE, 20)
    for values in result.mean, result.paths(SQUARE.sample(4, seed=2), 4):
        assert_close(values[..., :-1] @ T.cos(), values[..., -1], rtol=0, atol=1e-9)


def test_a_shifted_copy_keeps_the_logarithm():
    def f(X):
        return (X.sum(-1, keepdim=True)).exp() - torch.tensor([0.5, 0])

    result = from_table(f, PLANE, 20)
    assert_close(result.mean, np.e - torch.tensor([0.5, 0]).double(), rtol=0, atol=1e-3)
    assert result.mean.diff().item() == pytest.approx(0.5, abs=1e-12)


def test_a_divergent_output_leaves_the_others_their_intervals():
    X = torch.special.ndtr(torch.linspace(-5, 3, 24).double()).unsqueeze(-1)
    result = pn.integrate_data(
        X, torch.cat([(3 * T[1:40] * X).sin() + X * T[1:40], 1 / X], -1), pn.Uniform(0, 1)
    )
    assert result.stddev.isinf().tolist() == [False] * 39 + [True]
    assert result.flags[0].startswith("Output 39: The integral looks divergent")


def test_thousands_of_outputs_make_no_model_until_one_is_asked_for():
    t = torch.linspace(0, 1, 3000).double()
    result = from_table(lambda X: wave(X, t), SQUARE, 24)
    assert covered(result, mean_of_wave(t)) > 0.9 and not vars(result.model)


def test_the_model_and_a_file_give_the_same_answer(tmp_path):
    result = from_table(lambda X: wave(X, T[::20]), SQUARE, 16)
    result.save(tmp_path / "curve.json")
    for other in (
        pn.load(tmp_path / "curve.json"),
        pickle.loads(pickle.dumps(result)),
        copy.deepcopy(result),
    ):
        found = pn.integrate_model(other.model, SQUARE)
        assert_close((found.mean, found.stddev), (result.mean, result.stddev), rtol=1e-4, atol=0)


def test_quantities_of_all_outputs_come_in_one_pass(grown, monkeypatch, capsys):
    monkeypatch.setattr(joint, "_alone", None)
    monkeypatch.setattr(joint, "_BAR_DELAY", 0)
    law, variances = stats.lognorm(SPREAD, scale=T.exp()), (0.6 * T) ** 2
    shortfall = law.mean() * stats.norm.cdf(SPREAD - stats.norm.ppf(0.9)) / 0.1
    cases = {
        Q.Quantile(0.05): law.ppf(0.05),
        Q.Quantile(0.95): law.ppf(0.95),
        Q.Mean(): law.mean(),
        Q.StdDev(): law.std(),
        Q.ExpectedShortfall(0.9): shortfall,
        Q.Probability(above=1.5): law.sf(1.5),
        Q.SobolIndices("first"): torch.cat([variances, SPREAD**2 - variances]).expm1()
        / SPREAD.square().expm1().repeat(2),
    }
    found, truth = (
        grown.estimate(list(cases)),
        torch.as_tensor(np.concatenate(list(cases.values()))),
    )
    assert_close(found.mean, truth, rtol=0.02, atol=0.02)
    assert covered(found, truth) > 0.9 and "Quantities" in capsys.readouterr().err
    grown.estimate(Q.StdDev(), progress=False)
    assert not capsys.readouterr().err


def test_the_pass_holds_the_doubt_about_the_function():
    result, Y = from_table(wave, SQUARE, 10), wave(SQUARE.sample(2**12, 0, "sobol"))
    found = result.estimate([Q.Quantile(0.9), Q.StdDev(), Q.Probability(above=0.6)])
    assert (
        covered(found, torch.cat([Y.quantile(0.9, 0), Y.std(0), (Y > 0.6).double().mean(0)])) > 0.9
    )
    assert found.covariance[350, 351] > 0.9 * found.stddev[350:352].prod()


def test_a_mean_of_ones_own_is_as_unsure_as_the_integral():
    """The error lies in the tails, beyond the nodes and beyond most points of the pass."""

    class OwnMean(Q.Quantity):
        moments = 1

        def of(self, values, weights):
            return values @ weights

    result = from_table(lambda X: (1.5 * X).sin() + T[::10] * X**2, pn.Gaussian(0, 1), 48)
    assert (result.estimate(OwnMean()).stddev > 0.8 * result.stddev).all()


def test_a_table_that_holds_an_input_fixed_bounds_no_quantity():
    X = SQUARE.sample(12, seed=0) * torch.tensor([1, 0])
    result = pn.integrate_data(X, wave(X, T[::20]), SQUARE)
    assert (
        result.estimate([Q.Quantile(0.9), Q.StdDev(transform=lambda Y: Y[:, 0])])
        .stddev.isinf()
        .all()
    )


def test_an_event_too_rare_for_the_pass_gets_points_of_its_own():
    shifts = torch.tensor([7.0, *torch.linspace(0, 2, 11)]).double()
    found = from_table(lambda X: X[:, :1] - shifts, PLANE, 12).estimate(Q.Probability(above=0))
    assert_close(found.mean, torch.special.ndtr(-shifts), rtol=0.2, atol=0)


def test_summary_and_plots(grown):
    summary = grown.summary()
    assert len(summary.rows) == 200 * 9 and len(repr(summary).splitlines()) < 45
    assert "16 of 200 outputs" in repr(summary) and "output 199" in summary._repr_html_()
    mean, _, upper = pn.plotting.curve(grown, T).lines
    assert mean.get_ydata() == pytest.approx((T + SPREAD**2 / 2).exp().numpy(), rel=1e-3)
    assert upper.get_ydata() == pytest.approx((T + 1.645 * SPREAD).exp().numpy(), rel=0.01)
    ends = [
        line.get_ydata()[[0, -1]].round(1).tolist()
        for line in pn.plotting.sensitivities(grown).lines
    ]
    assert sorted(ends) == [[0, 1], [1, 0]]
    plt.close("all")
    with pytest.raises(ValueError, match="one place for each of the 100 outputs"):
        pn.plotting.curve(grown, T, slice(100))


def test_a_put_keeps_its_width_at_nodes_in_the_tail_of_a_call():
    inputs = pn.Product(*[stats.lognorm(0.5, scale=90)] * 3)

    def payoffs(X):
        return ((X.mean(-1, keepdim=True) - 100) * X.new_tensor([1, -1])).relu()

    result = pn.integrate(payoffs, inputs, 32, progress=False)
    # Black's formula in one asset, and Gauss rules in the others.
    z, weights = map(torch.tensor, special.roots_hermitenorm(200))
    others, forward = 90 * (z / 2).exp(), 90 * math.exp(1 / 8)
    strikes = (300 - others - others[:, None]).clamp_min(1e-9)
    d = 2 * (90 / strikes).log()
    puts = strikes * torch.special.ndtr(-d) - forward * torch.special.ndtr(-d - 0.5)
    put = weights @ puts @ weights / weights.sum() ** 2 / 3
    assert covered(result, torch.stack([put + forward - 100, put])) == 1
    assert result.stddev[1] < 5


def test_a_plateau_does_not_run_away_with_the_logarithms_of_its_front():
    def front(X):
        speed, spread, height = X.unsqueeze(-1).unbind(-2)
        return height / 2 * ((2 - speed * t) / (4 * spread * t).sqrt()).erfc()

    t = torch.linspace(0.2, 6, 40, dtype=torch.float64)
    inputs = pn.Product(stats.lognorm(0.3), stats.lognorm(0.5, scale=0.05), stats.uniform(0.8, 0.4))
    result = pn.integrate(front, inputs, budget=48, progress=False)
    truth = front(result.measure.sample(2**15, seed=1, method="sobol")).std(0)
    found = result.estimate(Q.StdDev(), progress=False)
    assert result.posterior.signed.all() and covered(found, truth) > 0.9
    assert (found.mean / truth - 1)[8:].abs().max() < 0.1


def test_poles_among_hundreds_of_unrelated_outputs_are_each_allowed_for():
    rates = 1 + 8 * torch.rand(4, 300, generator=torch.Generator().manual_seed(0)).double()
    X = pn.Uniform([0] * 4, 1).sample(64, seed=1, method="sobol")
    X[[0, 1, 2], [0, 1, 2]] = X.new_tensor([1e-5, 2e-4, 3e-4])
    X[[3, 4, 5], [0, 1, 2]] = X.new_tensor([1e-3, 2e-3, 3e-3])
    Y = torch.cat([(X @ rates).sin(), X[:, :3] ** -X.new_tensor([0.6, 1.1, 1.2])], -1)
    result = pn.integrate_data(X, Y, pn.Uniform([0] * 4, 1))
    assert result.stddev.isinf().nonzero()[:, 0].tolist() == [301, 302]
    assert abs(result.mean[300] - 2.5) < 2 * result.stddev[300] < 0.25
