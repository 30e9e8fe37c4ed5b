"""Many related integrals, against exact values."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from chains import chain, standard
from matplotlib.figure import Figure

import pn_torch as pn
from pn_torch import plotting
from pn_torch.families import Charts, Setting
from pn_torch.functionals import Evaluation
from pn_torch.methods.related import Rows, strategy, windows
from pn_torch.methods.related.families import Coregionalized, Exchangeable, Separable
from pn_torch.methods.related.families.aligned import Aligned
from pn_torch.methods.related.nodes import _best_subset
from pn_torch.methods.related.rule import row_rule

LINE, SPHERE = pn.Uniform(0, 1), pn.UniformSphere()
RATES = torch.linspace(1, 3, 40, dtype=torch.float64)
SINES = (1 - RATES.cos()) / RATES
SMOOTH = {"families": [pn.families.Additive]}  # one family, for tests of anything but the fit
WOODS = {"oak": (1.0, 0.0), "ash": (-2.0, 0.5), "elm": (0.5, 3.0), "fir": (0.0, -1.0)}
WOODS |= {"yew": (2.0, 1.0), "box": (-1.0, -1.0)}
GRAINS = torch.tensor(
    [a * (1 - math.cos(9)) / 9 + b * math.sin(6) / 6 for a, b in WOODS.values()],
    dtype=torch.float64,
)


def sine(X, T):
    return (T * X).sin()


def grain(X, T):
    a, b = X.new_tensor([WOODS[wood] for wood in T]).mT
    return a * (9 * X[:, 0]).sin() + b * (6 * X[:, 0]).cos()


def check(result, truth, error):
    lower, upper = result.interval()
    assert ((lower <= truth) & (truth <= upper)).double().mean() >= 0.9
    assert (result.mean - truth).square().mean().sqrt() < error
    assert (upper - lower).median() < 100 * error


def table(count, seed=0):
    X, u = pn.Uniform([0, 0], 1).sample(count, seed, "sobol").split(1, -1)
    return X, 1 + 2 * u


@pytest.fixture(scope="module")
def sines():
    return pn.integrate_related(sine, LINE, RATES, 24)


@pytest.fixture(scope="module")
def grains():
    return pn.integrate_related(grain, LINE, list(WOODS), 40)


def test_more_integrals_than_evaluations(sines):
    check(sines, SINES, 1e-5)
    assert sines.X.shape == (24, 2) and torch.isin(sines.X[:, 1], RATES).all()
    assert sines.diagnostics["evaluations"].sum() == 24
    assert "40 related integrals" in repr(sines) and "t = 3: 0.6633" in repr(sines)


def test_a_learnt_phase_follows_a_fast_wave():
    X, T = table(64)
    at = 6 * RATES
    result = pn.integrate_related_data(X, 6 * T, (6 * T * X).cos(), LINE, at)
    assert "phase" in next(iter(result.diagnostics["kernels"][0]))
    check(result, at.sin() / at, 1e-3)


def test_a_phase_that_suits_the_first_rows_nodes_does_not_vouch_for_those_rows():
    def factors(X, T):
        absorbed, cleared = (0.4 + 0.25 * X[..., :1]).exp(), (-1.6 + 0.25 * X[..., 1:2]).exp()
        return -(-absorbed * T).expm1(), (-cleared * T).exp(), (-0.2 * X[..., 2:]).exp()

    def concentration(X, T):
        return math.prod(factors(X, T))

    times = torch.linspace(0.1, 16, 200, dtype=torch.float64)
    x, w = map(torch.tensor, np.polynomial.hermite_e.hermegauss(24))
    truth = math.prod(w @ each / w.sum() for each in factors(x[:, None].expand(-1, 3), times))
    result = pn.integrate_related(concentration, pn.Gaussian([0] * 3, 1), times, 96, seed=77)
    lower, upper = result.interval()
    assert "phase" in next(iter(result.diagnostics["kernels"][0]))
    assert ((result.mean - truth).abs() < upper - lower).all()
    assert (upper - lower).median() < 0.02


def test_a_kink_that_moves_with_the_row():
    strikes = RATES - 2
    normal, (U, T) = pn.Gaussian(0, 1), table(96)
    X = 1.3 * normal.from_unit(U)
    result = pn.integrate_related_data(X, T - 2, (X - T + 2).relu(), normal, strikes)
    density = (-strikes.square() / 2).exp() / math.sqrt(2 * math.pi)
    check(result, density - strikes * torch.special.ndtr(-strikes), 5e-3)


def test_a_trend_past_a_rows_last_nodes_is_in_its_interval():
    normal, (U, T), strikes = pn.Gaussian(0, 1), table(96, seed=1), RATES - 2
    X, local = normal.from_unit(U), [pn.families.Local]
    Y = (X - T + 2).abs()
    result = pn.integrate_related_data(X, T - 2, Y, normal, strikes, families=local)
    density = (-strikes.square() / 2).exp() / math.sqrt(2 * math.pi)
    check(result, 2 * density + strikes * torch.erf(strikes / math.sqrt(2)), 0.03)
    assert result.diagnostics["errors"]["unseen"][0] > 0.3


def test_nodes_go_to_the_rows_that_are_in_doubt():
    def f(X, T):
        return (8 * X + T).sin() * (4 * T).exp()

    result = pn.integrate_related(f, LINE, RATES, 48, families=[pn.families.Local])
    assert (result.X[16:, 1] > 2).double().mean() > 0.6


def test_exchanges_mend_a_greedy_choice():
    # The third value is the best alone, but the first two together give the target exactly.
    roots = torch.tensor([[1, 0, 0], [0, 1, 0], [0.6, 0.6, 0.5]], dtype=torch.float64)
    cross, noise = roots[:, :2].sum(-1).unsqueeze(0), roots.new_full((3,), 1e-9)
    assert sorted(_best_subset(roots @ roots.mT, cross, noise, 3, 2).tolist()) == [0, 1]


def test_the_rule_of_a_row_beats_its_points_average():
    square = pn.Uniform([0, 0], 1)
    points, weights, _ = row_rule(square, square.bounds, 128)
    assert weights @ points.sum(-1).exp() == pytest.approx((math.e - 1) ** 2, rel=1e-5)


def test_the_sum_follows_a_learnt_direction():
    normal, along = pn.Gaussian([0] * 12, 1), torch.linspace(0.3, 1, 12, dtype=torch.float64)
    X, T = normal.sample(96, 0, "sobol"), table(96)[1][:, 0]
    result = pn.integrate_related_data(
        X, T, (2 * X @ along / along.norm() + T).cos(), normal, RATES
    )
    check(result, RATES.cos() * math.exp(-2), 1e-3)


def test_rows_under_draws_have_their_scores_and_their_cautions():
    chains, T = chain(1, 0.9, (4, 500, 1)), table(24)[1][:, 0]

    def under(draws):
        X = draws.sample(24, 0, "sobol")
        return pn.integrate_related_data(X, T, X[:, 0] + T, draws, RATES, **SMOOTH)

    check(under(pn.Draws(chains, standard)), RATES, 2e-3)
    stuck = under(pn.Draws(chains + torch.tensor([0, 0, 0, 8])[:, None, None]))
    assert stuck.stddev.isinf().all() and "not converged" in stuck.flags[0]


def test_the_summary_lists_every_row(sines):
    summary = sines.summary(level=0.9)
    assert [row.upper for row in summary.rows] == sines.interval(0.9)[1].tolist()
    assert "t = 3 " in repr(summary) and "90% interval" in repr(summary)
    with pytest.raises(ValueError, match="Related integrals have no quantities"):
        sines.summary(pn.quantities.StdDev())


def test_labels_learn_their_covariance(grains):
    assert "learnt B" in next(iter(grains.diagnostics["kernels"][0]))
    check(grains, GRAINS, 5e-3)
    at = torch.tensor([[0.3], [0.6]], dtype=torch.float64)
    assert grains.predict(at, "elm").mean[:, 0] == pytest.approx(grain(at, ["elm"] * 2), abs=0.05)
    assert "oak: " in repr(grains)


def test_numbers_may_be_mere_labels(grains):
    X, T = grains.X.split(1, -1)
    result = pn.integrate_related_data(X, T.long(), grains.Y, LINE, torch.arange(6))
    assert "learnt B" in next(iter(result.diagnostics["kernels"][0]))
    check(result, GRAINS, 5e-3)


def test_a_label_without_values_is_unknown(grains):
    T = [list(WOODS)[int(i)] for i in grains.X[:12, 1]]
    result = pn.integrate_related_data(grains.X[:12, 0], T, grains.Y[:12], LINE, ["teak", *WOODS])
    assert result.stddev.isinf().tolist() == [True] + [False] * 6
    assert "1 of the 7 labels have no value" in result.flags[0]


@pytest.mark.parametrize(
    ("family", "measure"),
    [(Aligned, LINE), (Separable, LINE), (Separable, SPHERE), (Exchangeable, LINE)]
    + [(Coregionalized, SPHERE)],
)
def test_closed_forms_are_the_kernels(family, measure):
    joint = Rows.of([1.0, 2.0, 4.0], measure.device).joint(measure)
    X = joint.sample(30, 0)
    setting = Setting(X, X.sum(-1, keepdim=True).sin(), Charts(joint), learn_noise=True)
    found = list(family.variants(setting))
    for own in {*found[:2], *found[-2:], found[-1].roughest(found[-1].root[0])[0]}:
        theta = (0.3 * torch.randn(len(own.root), dtype=torch.float64)).requires_grad_()
        observed, weights = own.pull(Evaluation(X)), (X @ X.mT).sin()
        matrix, gram = own.covariance(theta, observed), own.gram(observed)(theta.detach().numpy())
        assert gram.is_closed and gram.matrix == pytest.approx(matrix.detach().numpy(), abs=1e-9)
        (expected,) = torch.autograd.grad(matrix, theta, weights)
        assert gram.gradient(weights.numpy()) == pytest.approx(expected.numpy(), abs=1e-6)


def test_the_covariance_is_that_of_neighbours(sines):
    covariance = sines.covariance
    assert covariance.diagonal() == pytest.approx(sines.variance, rel=1e-9)
    correlation = covariance / sines.stddev / sines.stddev.unsqueeze(-1)
    assert torch.linalg.eigvalsh(correlation)[0] > -1e-9
    assert correlation.diagonal(1).median() > 0.8 > correlation[0, -1].abs()
    assert sines.rsample(3).shape == (3, 40)


def test_several_outputs_with_a_relation_and_a_constant():
    X, T = table(24)
    Y = pd.DataFrame({"a": sine(X, T)[:, 0], "b": X[:, 0] ** 2, "c": 1.0})
    Y["sum"] = Y.a + Y.b
    result = pn.integrate_related_data(X, T, Y, LINE, RATES, **SMOOTH)
    check(result, torch.stack([SINES, 0 * SINES + 1 / 3, 0 * SINES + 1, SINES + 1 / 3], -1), 2e-3)
    assert result.outputs == ("a", "b", "c", "sum") and result.covariance.shape == (160, 160)
    assert result.constant.all(0).tolist() == [False, False, True, False]
    assert result.rsample(2).shape == (2, 40, 4)


def test_tables_are_read_by_their_labels():
    X, T = table(32)
    rows = pd.DataFrame({"phase": T[:, 0].flip(0) / 4, "rate": T[:, 0]})
    Y = (T * X + T.flip(0) / 4).sin()
    at = pd.DataFrame({"rate": [1.5, 2.5], "phase": [0.6, 0.4]})
    result = pn.integrate_related_data(X, rows, Y, {"x": LINE}, at, **SMOOTH)
    truth = (np.cos(at.phase) - np.cos(at.phase + at.rate)) / at.rate
    check(result, torch.tensor(truth.tolist()), 1e-2)
    assert result.names == ("x", "rate", "phase")
    assert result.predict(X[:3], rows[:3]).mean == pytest.approx(Y[:3], abs=1e-4)


def test_rows_over_decades_and_an_infinite_range():
    rates = torch.logspace(-2, 2, 30, dtype=torch.float64)
    result = pn.integrate_related(lambda X, T: (T * X + T).log(), LINE, rates, 24, **SMOOTH)
    check(result, rates.log() + 2 * math.log(2) - 1, 1e-3)
    assert result.predict([0.5], [2.0]).mean.item() == pytest.approx(math.log(3), abs=1e-2)
    half = pn.Lebesgue(0, math.inf)
    check(
        pn.integrate_related(lambda X, T: (-T * X).exp(), half, RATES, 32, **SMOOTH),
        1 / RATES,
        2e-2,
    )


def test_rows_that_share_their_nodes_do_not_vouch_for_each_other():
    X, T = torch.linspace(0.03, 0.97, 6).double().repeat(10), RATES[::4].repeat_interleave(6)
    result = pn.integrate_related_data(X, T, (X - 0.4).abs() * T, LINE, RATES[:37])
    check(result, 0.26 * RATES[:37], 1e-2)


def test_rows_beyond_the_table_and_divergent_ones_are_unknown():
    X = LINE.sample(16, 0, "sobol")
    result = pn.integrate_related_data(X, 2 + 0 * X, X.sin(), LINE, [1.0, 2.0, 3.0], **SMOOTH)
    assert result.stddev.isinf().tolist() == [True, False, True]
    result = pn.integrate_related(lambda X, T: X ** (-T / 2), LINE, RATES, 32)
    assert result.stddev.isinf().all() and "look divergent" in result.flags[-1]


def test_noise_and_gradients():
    X, T = table(48)
    noisy = sine(X, T) + 0.05 * torch.randn_like(X)
    for options in ({"learn_noise": True}, {"Yvar": 0.05**2}):
        check(pn.integrate_related_data(X, T, noisy, LINE, RATES, **options, **SMOOTH), SINES, 0.03)
    given = {"gradients": True, "families": [pn.families.WithGradients], "adaptive": False}
    result = pn.integrate_related(
        lambda X, T: (sine(X, T), T * (T * X).cos()), LINE, RATES, 12, **given
    )
    assert "gradients" in next(iter(result.diagnostics["kernels"][0]))
    check(result, SINES, 5e-3)


@pytest.fixture
def short_windows(monkeypatch):
    for module, name, size in [(strategy, "DENSE", 256), (windows, "WINDOW", 192)]:
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(windows, "_OWN", 128)
    monkeypatch.setattr(windows, "_PILOT", 96)


def test_a_window_allows_for_a_pole(short_windows):
    square, at = pn.Uniform([0, 0], 1), torch.linspace(0, 1, 20, dtype=torch.float64)
    X, T = square.sample(500, 0), LINE.sample(500, 9)[:, 0]
    result = pn.integrate_related_data(
        X, T, X[:, 0] ** (-0.4 - 0.35 * T) * (1 + X[:, 1]), square, at
    )
    check(result, 1.5 / (0.6 - 0.35 * at), 0.6)


def test_a_long_table_on_the_sphere_goes_by_windows(short_windows):
    scene = pn.test_functions.Illumination(torch.ones(64, 128, 1))
    cameras = pn.test_functions.camera_path(64)
    result = pn.integrate_related(scene, SPHERE, cameras, 512)
    truth = torch.full((64,), 1 / (4 * math.pi * math.e))
    check(result, truth, 0.02 * truth[0])
    assert "windows" in result.method and (result.diagnostics["evaluations"] == 8).all()
    assert result.covariance[0, 1] > 0 == result.covariance[0, -1]
    assert torch.linalg.eigvalsh(result.covariance)[0] > -1e-15


def test_a_tolerance_stops_the_run():
    result = pn.integrate_related(sine, LINE, RATES, 200, rtol=0.02, **SMOOTH)
    lower, upper = result.interval()
    assert result.converged and len(result.X) < 64 and (upper - lower < 0.04 * SINES).all()


def test_a_journal_resumes_and_refuses_other_labels(tmp_path):
    calls, path, woods = [], tmp_path / "run.jsonl", ["oak", "ash"]

    def f(x, wood):
        calls.append(wood)
        return np.sin(x[0]) * len(WOODS[wood]) + WOODS[wood][0]

    options = {"path": path, "pointwise": True, "numpy": True, "version": 1}
    with ThreadPoolExecutor(2) as pool:
        first = pn.integrate_related(f, LINE, woods, 8, executor=pool, **options)
    again = pn.integrate_related(f, LINE, woods, 8, **options)
    assert len(calls) == 8 and again.mean.equal(first.mean)
    with pytest.raises(pn.JournalError, match="labels"):
        pn.integrate_related(f, LINE, woods[::-1], 8, **options)
    options["path"] = None
    more = pn.integrate_related(f, LINE, ["elm", *woods[::-1]], 12, resume=first, **options)
    assert len(calls) == 12
    check(more, 2 * (1 - math.cos(1)) + torch.tensor([0.5, -2, 1]), 0.02)


def test_results_are_saved(sines, grains, tmp_path):
    for result, row in ((sines, [2.0]), (grains, "ash")):
        result.save(tmp_path / "result.json")
        loaded = pn.load(tmp_path / "result.json")
        assert repr(loaded) == repr(result)
        assert loaded.predict([0.4], row).mean == pytest.approx(result.predict([0.4], row).mean)


def test_plots(sines, grains):
    ax = plotting.related(sines, truth=SINES, ax=Figure().subplots())
    assert ax.lines[0].get_ydata() == pytest.approx(SINES.numpy(), abs=1e-4)
    ax = plotting.related(grains, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == list(WOODS)


@pytest.mark.parametrize(
    ("T", "at", "message"),
    [
        ([1.0, 2.0], [], "one row of features"),
        ([1.0, 2.0], [1.0, math.nan], "finite"),
        ([1.0], [1.0, 2.0], "lengths differ"),
        ([[1.0, 2.0], [1.0, 2.0]], [1.0, 2.0], "dimensions differ"),
        (["oak", "oak"], ["oak", "oak"], "more than once"),
        (["oak", "teak"], ["oak", "ash"], "no label 'teak'"),
    ],
)
def test_bad_rows_are_refused(T, at, message):
    with pytest.raises(ValueError, match=message):
        pn.integrate_related_data([0.2, 0.7], T, [1.0, 2.0], LINE, at)


def test_a_broad_peak_in_many_inputs_does_not_draw_the_rows_points_together():
    normal, rows = pn.Gaussian([0] * 20, 1), torch.linspace(0.5, 1, 5, dtype=torch.float64)
    rates = 3 * torch.arange(1.0, 21, dtype=torch.float64) ** -0.6

    def f(X, T):
        return (1 + T[:, 0] * ((X - 0.3).square() @ rates)) ** -2

    X, many = normal.sample(125, 0, "sobol"), normal.sample(2**16, 1, "sobol")
    truth = torch.stack([f(many, t.view(1, 1)).mean() for t in rows])
    T = rows.repeat(25)
    result = pn.integrate_related_data(
        X, T, f(X, T[:, None]), normal, rows, families=[pn.families.Peak]
    )
    assert (result.mean.flatten() / truth - 1).abs().max() < 0.01


def test_rows_allow_for_a_corner_that_only_the_nodes_of_other_rows_have_met():
    cube, rows = pn.Uniform([0] * 3, 1), torch.linspace(0, 1, 11, dtype=torch.float64)

    def f(X, T):
        return (X.sum(-1) < 0.9 - 0.5 * T).double() + 0.3 * (X @ X.new_tensor([1, -1, 1])).cos()

    many = cube.sample(2**16, 0, "sobol")
    truth, misses = torch.stack([f(many, t).mean() for t in rows]), []
    for seed in range(4):
        X, T = cube.sample(66, seed), rows.repeat(6)
        if f(X, T).max() <= 0.3:  # no node has met the corner
            continue
        result = pn.integrate_related_data(X, T, f(X, T), cube, rows, families=[pn.families.Peak])
        misses.append(((result.mean - truth) / (result.interval()[1] - result.mean)).abs().max())
    assert len(misses) >= 3 and max(misses) < 1


def test_a_weak_pole_whose_last_node_lies_in_a_low_row():
    rows, box, held = torch.linspace(0, 1, 30, dtype=torch.float64), pn.Uniform([0, 0], 1), []
    for seed in range(10):
        X = box.sample(100, seed)
        t = rows[np.random.default_rng(seed).integers(30, size=100)]
        t[X[:, 0].argmin()] = 0
        Y = X[:, 0] ** -0.2 * (1 + t) + (3 * t).sin() + X[:, 1] - 0.5
        lower, upper = pn.integrate_related_data(X, t, Y, box, at=rows).interval()
        truth = (1 + rows) / 0.8 + (3 * rows).sin()
        held.append(((lower.flatten() < truth) & (truth < upper.flatten())).double().mean())
    assert np.mean(held) > 0.9


def test_rows_of_a_logarithm_from_another_origin_than_zero():
    T = torch.linspace(0, 1, 4, dtype=torch.float64)
    result = pn.integrate_related(lambda X, T: (2 * X + T).exp() - 1, pn.Gaussian(0, 1), T, 32)
    check(result, (2 + T).exp() - 1, 0.02)
