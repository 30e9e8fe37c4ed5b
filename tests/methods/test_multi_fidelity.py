"""Multi-fidelity and multilevel quadrature, and their test problems."""

import math
import pickle

import pytest
import torch
from averaging import Counted
from scipy import stats
from scipy.integrate import quad
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.test_functions import Illumination, camera_path, forrester_pair, step_pair

LINE = pn.Uniform(0, 1)
GRID = torch.linspace(0, 1, 25, dtype=torch.float64)
WAVE = (1 - math.cos(9)) / 9


def half_width(result):
    return result.interval()[1] - result.mean


def covers(result, truth):
    return bool(((result.mean - truth).abs() <= half_width(result)).all())


@pytest.mark.parametrize("problem", [*forrester_pair(), *forrester_pair(True), *step_pair()])
def test_the_pairs_have_the_integrals_that_they_state(problem):
    width = problem.measure.bounds[1].item()
    found = quad(lambda x: problem([x]).item(), 0, width, points=[width / 2])[0] / width
    assert problem.integral == pytest.approx(found, abs=1e-10)


def test_illumination_follows_the_maps_conventions():
    environment = torch.zeros(4, 8, 1)
    environment[1, 2] = 1  # polar angles 45 to 90 degrees, azimuths 90 to 135
    scene, cameras = Illumination(environment), camera_path(2, (60, 90), (110, 290))
    assert scene.radiance(cameras).flatten().tolist() == [1, 0]
    X = scene.measure.sample(2**14, method="fibonacci")
    for each in (scene, Illumination()):
        average = each(X, cameras.unsqueeze(1)).mean(1)
        assert_close(each.integrals(cameras), average, rtol=0.01, atol=0)
    assert_close(scene.task_covariance(cameras).covar_matrix, (cameras @ cameras.T - 1).exp())


def test_multilevel_is_the_sum_of_its_levels():
    levels = [
        (GRID, (9 * GRID).sin()),
        (GRID[::3], GRID[::3].sqrt() / 100),
        (GRID[::6], GRID[::6] ** 3 / 500),
    ]
    box = pn.Lebesgue(0, 1)
    result, parts = (
        pn.integrate_multilevel(levels, box),
        [pn.integrate_data(*level, box) for level in levels],
    )
    assert_close(result.mean, sum(part.mean for part in parts))
    assert_close(
        half_width(result) ** 2, sum(half_width(part) ** 2 for part in parts), rtol=1e-6, atol=0
    )
    assert_close(result.weights @ result.Y.flatten(), result.mean)
    assert_close(result.covariance[0], result.variance)
    assert covers(result, WAVE + 2 / 300 + 1 / 2000)
    lower, upper = result.interval()
    draws = pickle.loads(pickle.dumps(result)).rsample(4000)
    assert ((lower < draws) & (draws < upper)).double().mean() == pytest.approx(0.95, abs=0.015)


def test_a_level_without_a_scale_makes_the_interval_infinite():
    for n, finite in ((1, False), (2, True)):
        result = pn.integrate_multilevel([(GRID, GRID**2), (GRID[:n], GRID[:n])], LINE)
        assert result.variance.isfinite() == finite and result.mean.isfinite()
        assert finite or "Level 1" in result.flags[0]


def test_three_fidelities_and_two_outputs():
    def fidelity(level, x):
        f = (9 * x).sin()
        for step, rho in enumerate((2.0, -3.0)[:level]):
            f = rho * f + x ** (step + 1)
        return torch.stack([f, 100 + level * f + x], -1)

    nodes = GRID, GRID[::2], GRID[::4]
    levels = [(x, fidelity(i, x)) for i, x in enumerate(nodes)]
    result = pn.integrate_multi_fidelity_data(levels, pn.Lebesgue(0, 1))
    truth = -3 * (2 * WAVE + 0.5) + 1 / 3
    truth = torch.tensor([truth, 100.5 + 2 * truth], dtype=torch.float64)
    assert_close(
        result.diagnostics["rho"][:, 0], torch.tensor([2.0, -3.0]).double(), rtol=1e-3, atol=0
    )
    assert covers(result, truth) and (result.mean - truth).abs().max() < 1e-3
    lowest = half_width(result.diagnostics["levels"][0])[0]
    assert_close(result.diagnostics["half_widths"][0, 0], 6 * lowest, rtol=1e-3, atol=0)
    assert_close(result.covariance.diagonal(), result.variance)
    joint = pn.integrate_model(result.model.models[0], LINE)
    assert_close(joint.mean[-1], result.mean[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("pair", [step_pair(), forrester_pair(jump=True)])
def test_the_slides_jump_problems(pair):
    low, high = pair
    X = torch.linspace(*high.measure.bounds[:, 0], 20, dtype=torch.float64)
    best = torch.isin(torch.arange(1, 21), torch.tensor([4, 10, 11, 14, 17]))
    levels = [(X[~best], low(X[~best])), (X[best], high(X[best]))]
    result = pn.integrate_multi_fidelity_data(levels, high.measure)
    assert covers(result, high.integral) and (result.mean - high.integral).abs() < 2.856


def test_the_answer_follows_the_units():
    def run(scale, shift, width):
        x = GRID[::4]
        levels = [
            (width * GRID, (9 * GRID).sin()),
            (width * x, shift + scale * ((9 * x).sin() + x.exp())),
        ]
        result = pn.integrate_multi_fidelity_data(levels, pn.Lebesgue(0, width))
        return (result.mean / width - shift) / scale, half_width(result) / width / scale

    plain = run(1, 0, 1)
    for units in ((1e-12, 0, 1000), (1e12, 1e14, 1e-8)):
        mean, width = run(*units)
        assert abs(mean - plain[0]) < plain[1] / 10 and width / plain[1] == pytest.approx(1, 0.2)


def test_useless_or_missing_fidelities_do_no_harm():
    top, alone = (GRID[::2], GRID[::2].exp()), pn.integrate_data(GRID[::2], GRID[::2].exp(), LINE)
    for low in ((GRID, 0 * GRID + 3), ([], [])):
        result = pn.integrate_multi_fidelity_data([low, top], LINE)
        assert_close([result.mean, *result.interval()], [alone.mean, *alone.interval()])
    unseen = pn.integrate_multi_fidelity_data([top, ([], [])], LINE)
    assert unseen.variance.isinf() and unseen.mean.allclose(alone.mean)


def test_noisy_fidelities():
    x = torch.linspace(0, 1, 60, dtype=torch.float64)
    low, high = (
        (9 * x).sin() + 0.05 * torch.randn(60),
        2 * (9 * x[::6]).sin() + 0.01 * torch.randn(10),
    )
    result = pn.integrate_multi_fidelity_data([(x, low, 0.05**2), (x[::6], high, 1e-4)], LINE)
    assert covers(result, 2 * WAVE) and 0.01 < half_width(result) < 0.1


def test_the_cost_aware_call_beats_high_fidelity_alone():
    low, high = forrester_pair()
    result = pn.integrate_multi_fidelity([low, high], LINE, [1, 8], 48, progress=False)
    alone = pn.integrate(high, LINE, 6)
    assert (result.mean - high.integral).abs() < (alone.mean - high.integral).abs() / 10
    assert covers(result, high.integral) and half_width(result) < half_width(alone) / 3
    assert result.diagnostics["cost"] == (1 + 7 * result.X[:, 1]).sum() == 48
    assert torch.isin(*(result.X[result.X[:, 1] == i, 0] for i in (1, 0))).all()


def test_the_budget_goes_where_the_error_is():
    rough, shares = (GRID - 0.3).abs().sqrt(), []
    for low, high in ((rough, rough + GRID), (GRID.sin(), GRID.sin() + rough)):
        study = pn.Study(LINE, 10, costs=[0.1, 0.4])
        study.add(GRID, low, fidelity=0)
        study.add(GRID[::3], high[::3], fidelity=1)
        fidelities = [trial.fidelity for trial in study.ask(1) + study.ask(100)]
        shares.append(sum(fidelities))
        assert 3.4 < 0.1 * len(fidelities) + 0.3 * sum(fidelities) <= 3.9 + 1e-9
    assert shares[0] == 0 and shares[1] >= 7


def test_a_small_budget_goes_to_the_best_simulator():
    result = pn.integrate_multi_fidelity([torch.sin, torch.exp], stats.uniform(), [4, 5], 15)
    assert result.diagnostics["evaluations"] == [0, 3] and covers(result, math.e - 1)
    spread = pn.propagate([torch.sin, torch.exp], LINE, pn.quantities.StdDev(), 19, costs=[4, 6])
    assert spread.diagnostics["evaluations"] == [0, 3]


def test_a_study_with_costs_resumes_and_meets_a_tolerance(tmp_path):
    simulators, path = [torch.sin, lambda X: X.sin() + X.exp() / 10], tmp_path / "run.jsonl"
    study = pn.Study(LINE, 1000, path, costs=[1, 5], rtol=1e-3)
    assert study.result().variance.isinf()
    for trial in study.ask(5)[:3]:
        study.tell(trial.id, simulators[trial.fidelity](trial.x))
    result = pn.Study(LINE, path=path, costs=[1, 5], rtol=1e-3).run(simulators, progress=False)
    assert result.converged and result.diagnostics["cost"] < 200
    assert result.mean.item() == pytest.approx(1 - math.cos(1) + (math.e - 1) / 10, 1e-3)


@pytest.mark.parametrize(
    "costs, budget, message",
    [
        ([8, 1], 48, "from the cheapest to the best"),
        ([0, 1], 48, "positive"),
        ([1, 2, 3], 48, "3 function"),
        ([1, 8], 7, "best simulator"),
        ([1, 8], 1e9, "too large"),
    ],
)
def test_bad_costs_are_refused_before_any_evaluation(costs, budget, message):
    with pytest.raises(ValueError, match=message):
        pn.integrate_multi_fidelity([pytest.fail, pytest.fail], LINE, costs, budget)


@pytest.mark.parametrize(
    "levels, message",
    [
        ([], "empty"),
        ((GRID, GRID), "Level 0 must be"),
        ([(GRID, GRID), (GRID, GRID[1:])], "Y of level 1 has 24 rows"),
        ([(GRID, GRID), (GRID, GRID.log())], "Y of level 1 must be finite"),
        ([(GRID, GRID), (GRID, GRID[:, None].repeat(1, 2))], "n x 1 values"),
    ],
)
def test_bad_levels_are_named(levels, message):
    with pytest.raises(ValueError, match=message):
        pn.integrate_multilevel(levels, LINE)


def test_a_finished_run_is_resumed_without_evaluating_anything_again():
    low, high = forrester_pair()
    simulators = [Counted(low), Counted(high)]
    first = pn.integrate_multi_fidelity(simulators, LINE, [1, 4], 24)
    longer = pn.integrate_multi_fidelity(simulators, LINE, [1, 4], 48, resume=first, recheck=0)
    assert sum(len(X) for f in simulators for X in f.calls) == len(longer.X) > len(first.X)
    assert longer.diagnostics["cost"] <= 48 and covers(longer, high.integral)


PLANE = pn.Gaussian([0.0, 0.0], torch.eye(2, dtype=torch.float64))


def test_the_best_simulators_tails_are_probed():
    simulators = [lambda X: X.sum(-1), lambda X: X.sum(-1) + 5 * (X[:, 0] - 2).relu()]
    results = [
        pn.integrate_multi_fidelity(simulators, PLANE, [1, 10], 200, seed=seed, progress=False)
        for seed in range(4)
    ]
    truth = 5 * (stats.norm.pdf(2) - 2 * stats.norm.sf(2))
    assert all(covers(result, truth) and result.diagnostics["cost"] <= 200 for result in results)
    assert sorted(abs(result.mean - truth) for result in results)[2] < 0.6 * truth


@pytest.mark.parametrize("level", [0, 1])
def test_the_nodes_go_to_a_jump_on_the_level_that_has_it(level):
    def simulator(i):
        return lambda X: (1 + i) * X.exp() + (i >= level) * (X > 0.37)

    adaptive, fixed = (
        pn.integrate_multi_fidelity(
            [simulator(0), simulator(1)], LINE, [1, 3], 140, adaptive=adapts, progress=False
        )
        for adapts in (True, False)
    )
    truth = 2 * (math.e - 1) + 0.63
    assert covers(adaptive, truth) and half_width(adaptive) < half_width(fixed) / 3
    assert (adaptive.X[adaptive.X[:, 1] == level, 0] - 0.37).abs().min() < 2e-3


def test_propagate_aims_at_the_best_simulators_failures(tmp_path):
    def high(X):
        return 3 - X[:, 0] - X[:, 1] ** 2 / 5

    simulators = [lambda X: 1.2 * high(X) + 1 + (X[:, 1] / 2).sin() / 2, high]
    failure, options = pn.quantities.Probability(below=0), {"costs": [1, 5], "progress": False}
    result = pn.propagate(simulators, PLANE, failure, 120, **options)
    truth = quad(lambda z: stats.norm.pdf(z) * stats.norm.sf(3 - z**2 / 5), -9, 9)[0]
    assert covers(result, truth) and half_width(result) < truth / 10
    assert result.diagnostics["cost"] <= 120 and "Probability" in repr(result)
    assert (result.Y[result.X[:, 2] == 1].abs() < 0.2).sum() >= 3
    result.save(tmp_path / "failure.json")
    assert_close(pn.load(tmp_path / "failure.json").interval(), result.interval())


def test_the_lowest_level_may_use_up_a_finite_support():
    atoms = pn.Empirical(torch.linspace(0, 1, 6, dtype=torch.float64).unsqueeze(-1))
    result = pn.integrate_multi_fidelity([torch.sin, torch.exp], atoms, [1, 4], 60, progress=False)
    assert result.mean.item() == pytest.approx(atoms.points.exp().mean().item())


def test_the_levels_above_share_one_prediction_of_the_lowest(monkeypatch):
    X = torch.linspace(0, 1, 17, dtype=torch.float64)
    waves = [(5 * X).sin() + ((7 + i) * X).cos() / 2**i for i in range(4)]
    levels = [(X, torch.stack([wave, (wave - 0.3).abs(), X], -1)) for wave in waves]
    posterior, calls = pn.integrate_multi_fidelity_data(levels, LINE).posterior, []
    points, mean = X[:5, None] + 0.01, posterior.parts[0].mean
    expected = posterior.mean(points), posterior.mean(points / 2)
    monkeypatch.setattr(posterior.parts[0], "mean", lambda X: calls.append(X) or mean(X))
    with torch.no_grad():
        assert posterior.mean(points).equal(expected[0]) and len(calls) == 1
        assert posterior.mean(points / 2).equal(expected[1])


def test_a_shared_plateau_vouches_for_nothing_beyond_its_edge():
    """The levels agree on the plateau, and the best one's other runs lie far from its edge."""
    inputs, law = pn.Gaussian([0, 0], 1), stats.norm()
    X, t = inputs.sample(128, 0, "sobol"), lambda X: X.sum(-1) / 2**0.5
    few = torch.cat([X[t(X) < 0.3][:9], X[t(X).topk(4).indices]])
    tables = [(X, (t(X) - 0.6).relu()), (few, (t(few) - 0.5).relu())]
    result = pn.integrate_multi_fidelity_data(tables, inputs)
    lower, upper = result.interval()
    assert lower < law.pdf(0.5) - 0.5 * law.sf(0.5) < upper
    lower, upper = result.estimate(pn.quantities.Probability(above=0)).interval()
    assert lower < law.sf(0.5) < upper


def test_a_few_rows_give_a_difference_no_tail_without_a_variance():
    inputs = pn.Product(stats.lognorm(0.6), stats.weibull_min(1.5))
    X, truth = inputs.sample(100, 0), 4 * (inputs.sample(2**16, 1, "sobol").prod(-1) / 4).tanh()
    tables = [(X, X.prod(-1)), (X[:12], 4 * (X[:12].prod(-1) / 4).tanh())]
    spread = pn.integrate_multi_fidelity_data(tables, inputs).estimate(pn.quantities.StdDev())
    lower, upper = spread.interval()
    assert lower < truth.std() < upper < 10
