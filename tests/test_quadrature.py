"""``integrate`` and ``Study`` with the default nodes and inference."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from averaging import Counted, answer, wave

import pn_torch as pn

UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], 1)


def same(first, second):
    return all(getattr(first, k).equal(getattr(second, k)) for k in ("X", "Y", "mean", "variance"))


def covers(result, truth):
    lower, upper = result.interval(0.99)
    return bool(((lower <= truth) & (truth <= upper)).all())


@pytest.fixture(scope="module")
def plain():
    return pn.integrate(wave, UNIT, 12)


def test_the_seed_fixes_the_result_and_no_global_state_changes(plain):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), list(warnings.filters)
    assert same(plain, pn.integrate(wave, UNIT, 12))
    assert not plain.X.equal(pn.integrate(wave, UNIT, 12, seed=1).X)
    assert before[0].equal(torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()
    assert before[2] == warnings.filters
    assert covers(plain, 1 / 6) and plain.reason == "spent the budget"


def test_every_way_in_gives_the_same_result(plain, tmp_path):
    study = pn.Study(UNIT, 12, tmp_path / "run.jsonl")
    while trials := pn.Study(UNIT, path=tmp_path / "run.jsonl").ask(4):
        answer(study, trials[::-1])
    assert same(plain, study.result())
    assert same(plain, pn.integrate_data(plain.X, plain.Y, UNIT))
    with ThreadPoolExecutor(3) as pool:
        assert same(plain, pn.integrate(wave, UNIT, 12, executor=pool, pointwise=True, numpy=True))


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_a_tiny_budget_is_kept(budget):
    f = Counted()
    result = pn.integrate(f, UNIT, budget, rtol=1e-3)
    assert len(f.X) == budget and not result.converged and covers(result, 1 / 6)


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path):
    options = {"measure": UNIT, "budget": 30, "rtol": 1e-12, "version": "1"}
    f = Counted(lambda X: (X - 0.3).abs(), at=20, error=KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt) as caught:
        pn.integrate(f, path=tmp_path / "run.jsonl", **options)
    assert caught.value.study.result().X.equal(f.X)
    resumed = pn.integrate(f, path=tmp_path / "run.jsonl", **options)
    assert same(resumed, pn.integrate(f.f, **options)) and len(f.X) == 30
    assert resumed.reason == "spent the budget without meeting rtol=1e-12"


def test_a_finished_run_goes_on():
    f = Counted(lambda X: (X - 0.5).abs() ** 1.5)
    short = pn.integrate(f, UNIT, 8, version="1")
    longer = pn.integrate(f, UNIT, 16, resume=short, version="1")
    assert longer.X.equal(f.X) and len(longer.X.unique()) == 16
    assert longer.variance < short.variance and covers(longer, 0.8 * 0.5**2.5)


def test_a_tolerance_is_met_and_a_met_one_costs_nothing_more():
    f = Counted(lambda X: torch.stack([X.sum(-1).exp(), X[:, 0].cos()], -1))
    result = pn.integrate(f, SQUARE, 200, rtol=1e-3)
    truth = torch.tensor([(math.e - 1) ** 2, math.sin(1)], dtype=torch.float64)
    assert result.converged and result.reason == "met rtol=0.001" and len(f.X) < 100
    assert ((result.mean - truth).abs() <= 1e-3 * truth).all()
    assert pn.integrate(f, SQUARE, 200, rtol=1e-3, resume=result, recheck=0).converged
    assert len(f.X) == len(result.X)


def test_equal_values_never_end_a_run():
    result = pn.integrate(lambda X: 2 + (X - 1.5).clamp_min(0), UNIT, 40, rtol=0.1)
    assert len(result.X) == 40 and result.mean.item() == pytest.approx(2) and result.flags


def test_a_small_support_is_checked_for_noise_and_meets_the_tolerance():
    f = Counted(lambda X: X**2)
    result = pn.integrate(f, pn.Empirical([0, 1, 2, 5]), 16, rtol=1e-3)
    assert len(f.X) == 4 + 4 and result.converged and result.mean.item() == pytest.approx(7.5)
    assert not pn.integrate(f, torch.distributions.Bernoulli(0.3)).flags


def test_new_nodes_avoid_pending_and_failed_ones():
    study = pn.Study(SQUARE)
    first = study.ask(16)
    for trial in first[:8]:
        study.fail(trial.id)
    X = torch.stack([trial.x for trial in first + study.ask(8) + study.ask(8)])
    assert torch.pdist(X).min() > 0.02


def test_a_study_without_values_says_that_it_knows_nothing():
    lower, upper = pn.Study(UNIT, 8).result().interval()
    assert lower == -math.inf and upper == math.inf


def test_an_acquisition_function_sees_the_values_so_far():
    seen = []

    class Watched(pn.qBPN):
        def __init__(self, model, *args, **kwargs):
            seen.append(len(model.train_X))
            super().__init__(model, *args, **kwargs)

    result = pn.integrate(lambda X: (X - 0.5).abs(), UNIT, 8, acquisition=Watched)
    assert seen == [4, 6] and len(result.X.unique()) == 8 and covers(result, 1 / 4)


def test_a_budget_that_could_never_be_fitted_is_refused_before_any_evaluation():
    f = Counted()
    with pytest.raises(ValueError, match="too large"):
        pn.integrate(f, UNIT, 10**10)
    assert not f.calls


@pytest.mark.parametrize(
    ("X", "Y", "message"),
    [
        ([0, math.nan], [1, 2], "X must be finite.*row 1"),
        ([0, 1], [math.inf, 2], "Y must be finite.*row 0"),
        ([0, 1], [1, 2, 3], "lengths differ"),
        ([[0, 1]], [1], "dimensions differ"),
        ([0, 1], np.ones((3, 2, 1)), "Y must have one row per point"),
        ([0, 1], np.ones((2, 0)), "at least one column"),
    ],
)
def test_bad_data_are_named(X, Y, message):
    with pytest.raises(ValueError, match=message):
        pn.integrate_data(X, Y, UNIT)
