"""Nodes that follow the values."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pn_torch as pn
from pn_torch.methods.dense import TableFit, strategy

UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], 1)


def step(X):
    return X.exp() * (X > 0.37)


@pytest.fixture(scope="module")
def on_a_step():
    return pn.integrate(step, UNIT, budget=32)


def test_nodes_close_in_on_a_jump(on_a_step):
    fixed = pn.integrate(step, UNIT, budget=32, adaptive=False)
    truth, (lower, upper) = math.e - math.exp(0.37), on_a_step.interval()
    assert lower <= truth <= upper and on_a_step.stddev < fixed.stddev / 10
    assert ((on_a_step.X - 0.37).abs() < 0.03).sum() >= 8


def test_a_share_of_the_nodes_ignores_the_values(on_a_step):
    later = on_a_step.X[8:, 0]
    assert ((later - 0.37).abs() > 0.1).sum() >= 5
    assert on_a_step.X[:, 0].sort().values.diff().max() < 0.11


def test_workers_do_not_change_the_result(on_a_step):
    with ThreadPoolExecutor(3) as pool:
        result = pn.integrate(step, UNIT, budget=32, executor=pool)
    assert result.X.equal(on_a_step.X) and result.mean.equal(on_a_step.mean)


def test_a_study_hands_out_its_budget_while_all_values_are_pending():
    study = pn.Study(SQUARE, budget=24)
    trials = [study.ask(n) for n in (5, 11, 20, 1)]
    assert list(map(len, trials)) == [5, 11, 8, 0]


def test_without_adaptivity_the_nodes_are_the_same_for_any_function():
    first, second = (pn.integrate(f, UNIT, 16, adaptive=False) for f in (step, torch.cos))
    assert first.X.equal(second.X)


def test_nodes_find_a_jump_in_the_plane():
    def f(X):
        return (X[:, 0] + 2 * X[:, 1] > 1.3) + X[:, 0] / 4

    result, truth = pn.integrate(f, SQUARE, budget=64), 0.6 + 0.125
    lower, upper = result.interval()
    assert lower <= truth <= upper < lower + 0.015
    assert ((result.X[16:, 0] + 2 * result.X[16:, 1] - 1.3).abs() < 0.1).sum() >= 20


def test_each_output_gets_nodes():
    result = pn.integrate(lambda X: torch.cat([step(X), step(1 - X)], -1), UNIT, budget=32)
    assert all(((result.X - place).abs() < 0.03).sum() >= 4 for place in (0.37, 0.63))


@pytest.mark.parametrize("acquisition", [pn.qBPN, pn.qUncertaintySampling])
def test_an_acquisition_function_uses_the_same_posterior(acquisition):
    result = pn.integrate(step, UNIT, budget=24, acquisition=acquisition)
    lower, upper = result.interval()
    assert len(result.X.unique()) >= 22 and lower <= math.e - math.exp(0.37) <= upper
    assert ((result.X - 0.37).abs() < 0.04).sum() >= 6


def test_in_many_inputs_each_slice_of_each_input_has_a_node():
    X = torch.stack([trial.x for trial in pn.Study(pn.Uniform([0] * 16, 2), 24).ask(24)])
    assert (12 * X).long().sort(0).values.equal(torch.arange(24)[:, None].expand(-1, 16))


@pytest.mark.parametrize("jump, sizes", [(0, [32, 64]), (5, [32, 48, 64])])
def test_a_fit_serves_the_next_stage_if_it_foresees_the_values(jump, sizes, monkeypatch):
    fitted, cube = [], pn.Uniform([0] * 5, 1)
    monkeypatch.setattr(
        strategy, "TableFit", lambda *given: fitted.append(len(given[1].X)) or TableFit(*given)
    )
    study = pn.Study(cube, budget=64)
    while len(trials := study.ask(16)):
        X = torch.stack([trial.x for trial in trials])
        for trial, y in zip(trials, X.sum(-1).sin() + jump * (len(study.X) == 32)):
            study.tell(trial.id, y)
    study.result()
    assert fitted == sizes


def test_few_values_end_a_run_only_far_within_its_tolerance():
    def f(X):
        return (X - 0.4).abs().sum(-1)

    first = pn.integrate(f, SQUARE, 64, atol=100)
    half_width = (first.interval()[1] - first.mean).item()
    assert len(first.X) == 16 < len(pn.integrate(f, SQUARE, 64, atol=2 * half_width).X)
