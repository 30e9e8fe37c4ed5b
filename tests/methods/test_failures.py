"""Regions where runs fail, and failures that have nothing to do with the place."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pn_torch as pn
import pn_torch.plotting
from pn_torch.inference.strategy import Nodes
from pn_torch.methods.failures import learnt
from pn_torch.methods.failures.pattern import p_value

Q = pn.quantities
UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], [1, 1])
CAUGHT = {"catch": ValueError, "progress": False}

# The delay is log-normal with the mean 7.89, and a run is stopped at its 90% quantile.
SIGMA = 1.25
MU = math.log(7.89) - SIGMA**2 / 2
LIMIT = math.exp(MU + SIGMA * stats.norm.ppf(0.9))


def ignition(X):
    delay = (MU + SIGMA * (0.8 * X[:, 0] - 0.48 * X[:, 1] + 0.36 * X[:, 2])).exp()
    return delay.where(delay < LIMIT, math.nan)


def cut(X):
    """x_0 up to 0.8."""
    return X[:, 0].where(X[:, 0] < 0.8, math.nan)


def holds(result, truth):
    (lower, upper), truth = result.interval(), torch.as_tensor(truth, dtype=torch.float64)
    return bool(((lower <= truth) & (truth <= upper)).all())


def half_width(result):
    lower, upper = result.interval()
    return (upper - lower) / 2


@cache
def ignited():
    return pn.integrate(ignition, pn.Gaussian([0, 0, 0], 1), **CAUGHT)


@cache
def on_a_line():
    return pn.integrate(cut, UNIT, 24, **CAUGHT)


def test_an_ignition_delay_past_its_time_limit():
    result = ignited()
    assert len(result.X) >= 48 and holds(result, 7.89) and half_width(result) < 7.89
    given = 7.89 * stats.norm.cdf(stats.norm.ppf(0.9) - SIGMA) / 0.9
    late = Q.Probability(above=10, failed_as=math.inf)
    found = result.estimate([Q.Failure(), Q.Mean(given_success=True), late])
    assert holds(found, [0.1, given, stats.norm.sf((math.log(10) - MU) / SIGMA)])
    assert (half_width(found) < torch.tensor([0.08, half_width(result) / 3, 0.08])).all()
    assert "A run fails with a chance of 0." in str(result)


def test_every_question_admits_that_the_function_may_jump_in_the_region():
    result = on_a_line()  # were f 0 there, its mean would be 0.32
    routes = [result, pn.integrate_model(result.model, UNIT), result.estimate([Q.Mean()] * 2)]
    assert all(holds(route, 0.32) and holds(route, 0.5) for route in routes)
    assert [r.stddev[0].item() for r in routes] == pytest.approx([result.stddev.item()] * 3, 0.15)
    assert holds(result.estimate(Q.Probability(above=0.7)), 0.11)
    assert holds(result.predict([0.9]), 0.0) and result.predict([0.3]).stddev < 0.01
    assert 0.8 < result.paths([0.9], 200).std() / result.predict([0.9]).stddev < 1.2
    assert result.diagnostics["errors"]["failures"] > 0.99


def test_answers_that_need_no_values_in_the_region():
    class Square(Q.Quantity):
        def of(self, values, weights):
            return values.square() @ weights

    exact = [
        (Q.Failure(), 0.2),
        (Q.Mean(given_success=True), 0.4),
        (Q.StdDev(given_success=True), 0.8 / 12**0.5),
        (Q.Quantile(0.75, given_success=True), 0.6),
        (Q.ExpectedShortfall(0.75, given_success=True), 0.7),
        (Q.Probability(above=0.6, given_success=True), 0.25),
        (Square(given_success=True), 0.64 / 3),
        (Q.Mean(given_success=True, transform=lambda Y: 1 - Y[:, 0]), 0.6),
        (Q.Mean(failed_as=-1), 0.12),
        (Q.Probability(below=0.1, failed_as=-math.inf), 0.3),
        (Q.Probability(below=0.1, failed_as=math.inf), 0.1),
        (Q.Quantile(0.5, failed_as=-math.inf), 0.3),
    ]
    X = UNIT.sample(64, 0, "sobol")
    result = pn.integrate_data(X, cut(X), UNIT, nan_is_failure=True)
    found = result.estimate([quantity for quantity, _ in exact])
    assert holds(found, [truth for _, truth in exact]) and half_width(found).median() < 0.08
    assert found.labels[1] == "Mean given success"
    assert result.estimate(Q.Quantile(0.95, failed_as=math.inf)).interval()[0] == math.inf


def test_an_outputs_limits_bound_what_is_not_known():
    X = UNIT.sample(32, 0, "sobol")
    flags = (X[:, 0] < 0.4).double() + 0 * cut(X)
    result = pn.integrate_data(X, flags, UNIT, nan_is_failure=True)
    assert holds(result, 0.4) and holds(result, 0.55) and half_width(result) < 0.25


def test_with_no_failure_the_chance_is_zero_up_to_the_rule_of_three():
    result = pn.integrate(torch.sin, UNIT, 16)
    found = result.estimate([Q.Failure(), Q.Mean(given_success=True)])
    assert found.mean[0] == found.interval()[0][0] == 0 and result.failures is None
    assert found.interval()[1][0] == pytest.approx(1 - 0.05 ** (1 / 16), rel=0.03)
    assert found.mean[1] == pytest.approx(1 - math.cos(1), abs=1e-5)


def test_failures_that_ignore_the_place_cost_no_width():
    calls = itertools.count()

    def f(X):
        if next(calls) % 7 == 3:
            raise ValueError("no licence")
        return (X[:, 0] * X[:, 1]).exp()

    result = pn.integrate(f, SQUARE, 32, **CAUGHT)
    assert holds(result, 1.3179021514544) and half_width(result) < 1e-3
    assert holds(result.estimate(Q.Failure()), 1 / 7) and "not seem to depend" in str(result)
    assert result.estimate(Q.Mean(failed_as=0)).mean == pytest.approx(1.3179, abs=1e-3)


def test_stray_failures_do_not_hide_a_region():
    X = SQUARE.sample(48, 0, "sobol")
    Y = X.sum(-1).masked_fill(X[:, 0] > 0.55, math.nan)
    stray, lost = Y.isfinite().nonzero()[:4, 0], Y.isnan().nonzero()[:2, 0]
    again = torch.cat([stray, lost])
    X, Y = torch.cat([X, X[again]]), torch.cat([Y.index_fill(0, stray, math.nan), Y[again]])
    failures = pn.integrate_data(X, Y, SQUARE, nan_is_failure=True).failures
    assert failures.stray == 4 and failures.mass == pytest.approx(0.45, abs=0.06)


def test_the_test_for_a_pattern_has_its_level_and_sees_a_half_space():
    Z = pn.Gaussian([0] * 3, 1).sample(40, seed=0)
    orders = [pn.Uniform(0, 1).sample(40, seed)[:, 0].argsort() for seed in range(40)]
    found = [p_value(Z[order[5:]], Z[order[:5]], Z[order[5:], :1]) for order in orders]
    assert stats.kstest(found, "uniform").pvalue > 0.01
    order = (Z[:, 1] + Z[:, 2]).argsort()
    assert p_value(Z[order[5:]], Z[order[:5]], Z[order[5:], :1]) < 0.01


def test_a_journal_an_executor_a_file_and_a_resume_keep_the_region(tmp_path):
    first, path = on_a_line(), tmp_path / "run.jsonl"
    with ThreadPoolExecutor(3) as pool:
        threaded = pn.integrate(cut, UNIT, 24, executor=pool, path=path, **CAUGHT)
    asked = first.estimate(Q.Probability(above=0.5, failed_as=math.inf))
    asked.save(tmp_path / "result.json")
    loaded = pn.load(tmp_path / "result.json")
    assert loaded.mean == asked.mean and loaded.flags == asked.flags
    resumed = pn.integrate(cut, UNIT, 24, resume=loaded, **CAUGHT)
    for other in (threaded, pn.Study(UNIT, path=path).result(), resumed):
        assert other.stddev == pytest.approx(first.stddev) and other.flags == first.flags


def test_rows_of_nan_in_a_table_of_curves(tmp_path):
    X, times = UNIT.sample(24, 0, "sobol"), torch.linspace(1, 2, 12, dtype=torch.float64)
    Y = pd.DataFrame((cut(X)[:, None] * times).numpy(), columns=[f"t{i}" for i in range(12)])
    with pytest.raises(ValueError, match="nan_is_failure=True"):
        pn.integrate_data(X, Y, UNIT)
    result = pn.integrate_data(X, Y, UNIT, 1e-12 * Y, nan_is_failure=True)
    assert holds(result, 0.32 * times) and result.covariance[0, 1] > 0.9 * result.variance[0]
    given = result.estimate([Q.Mean(given_success=True), Q.Failure()])
    assert holds(given, [*(0.4 * times), 0.2]) and half_width(given).max() < 0.1
    result.save(tmp_path / "table.json")
    assert pn.load(tmp_path / "table.json").flags == result.flags
    study = pn.Study(UNIT)
    for _ in range(2):
        study.add(X, Y, nan_is_failure=True)
    assert len(study.failed) == Y["t0"].isna().sum() == 24 - len(study.done)


def test_fidelities_related_integrals_and_other_domains_are_not_falsely_narrow():
    X = UNIT.sample(16, 0, "sobol")
    levels = [(X, X.sin()), (X, cut(X))]
    assert holds(pn.integrate_multi_fidelity_data(levels, UNIT, nan_is_failure=True), 0.32)
    rows = pn.integrate_related(lambda X, T: cut(X) + T[:, 0], UNIT, [0, 0.1, 0.2], 24, **CAUGHT)
    assert holds(rows, [0.35, 0.45, 0.55]) and rows.covariance.isfinite().all()
    X = -X.log()
    tail = pn.integrate_data(
        X, (-X).exp().where(X > 0.3, math.nan), pn.Lebesgue(0, math.inf), nan_is_failure=True
    )
    assert holds(tail, 0.8) and holds(tail, 1.0)


def test_propagate_aims_at_the_edge_for_the_chance_of_failure():
    result = pn.propagate(cut, UNIT, Q.Failure(), 24, **CAUGHT)
    assert holds(result, 0.2) and half_width(result) < 0.02
    assert "Chance of failure" in str(result.summary())
    figure = pn.plotting.posterior(result, UNIT)
    assert "failed runs" in figure.axes[0].get_legend_handles_labels()[1]
    plt.close(figure)


@pytest.mark.parametrize(
    ("quantity", "message"),
    [
        (Q.Mean(failed_as=math.inf), "finite failed_as"),
        (Q.Mean(failed_as="zero"), "must be a number"),
        (Q.Quantile(0.5, failed_as=0, given_success=True), "Give one"),
        (Q.SobolIndices(given_success=True), "independent inputs"),
    ],
)
def test_options_without_a_meaning_are_refused_before_any_run(quantity, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pn.propagate(lambda X: pytest.fail("evaluated"), SQUARE, quantity)


def test_the_chance_of_failure_is_saved_with_its_run(tmp_path):
    result = pn.propagate(cut, UNIT, Q.Failure(), 16, **CAUGHT)
    result.save(tmp_path / "result")
    assert pn.load(tmp_path / "result").mean.item() == pytest.approx(result.mean.item())


@pytest.mark.parametrize("nothing", [math.nan, None])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_one_nan_stands_for_all_outputs(nothing, batch_size):
    def f(x):
        return nothing if x > 0.8 else {"a": x, "b": x * x}

    options = {"keywords": True, "batch_size": batch_size, "adaptive": False}
    result = pn.integrate(f, {"x": UNIT}, 10, **options, **CAUGHT)
    assert result.outputs == ("a", "b") and (result.diagnostics["failed"] > 0.8).all()


def test_a_curve_that_stops_early_names_its_node():
    with pytest.raises(ValueError, match=r"That was at x = .*stopped early"):
        pn.integrate(lambda x: x.expand(3 if x < 0.8 else 2), UNIT, 10, pointwise=True, **CAUGHT)


def test_a_label_that_always_fails_leaves_answers_given_success_bounded():
    def f(x, kind):
        return {"a": x, "b": 2 * x, "c": math.nan}[kind]

    inputs = {"x": UNIT, "kind": pn.Categorical(["a", "b", "c"])}
    result = pn.integrate(f, inputs, 32, keywords=True, **CAUGHT)
    assert half_width(result).isinf() and result.flags[0].startswith("Among the runs that succ")
    found = result.estimate([Q.Mean(given_success=True), Q.Mean(failed_as=0)])
    assert holds(found, [0.75, 0.5]) and (half_width(found) < 0.25).all()


def test_a_label_that_was_never_tried_bounds_nothing_given_success():
    inputs = {"x": UNIT, "kind": pn.Categorical(["a", "b"])}
    X = torch.stack([torch.linspace(0, 1, 16), torch.zeros(16)], -1).double()
    result = pn.integrate_data(X, cut(X), inputs, nan_is_failure=True)
    assert half_width(result.estimate(Q.Mean(given_success=True))).isinf()


def test_a_point_of_a_finite_support_is_tried_again():
    luck, inputs = itertools.cycle([math.nan, math.nan, 4.5]), {"k": pn.Categorical([1, 2, 3])}
    result = pn.integrate(lambda k: next(luck) if k > 2 else k / 3, inputs, keywords=True, **CAUGHT)
    assert holds(result, 5.5 / 3) and half_width(result).isfinite()
    assert holds(result.estimate(Q.Failure()), 2 / 9)


def test_a_long_table_knows_its_region_better_than_a_count_does():
    X = SQUARE.sample(1100, seed=0, method="random")
    failed = X.sum(-1) > 1.6
    done, values = Nodes.of(X[~failed]), X[~failed, :1]
    lower, upper = learnt(SQUARE, done, values, Nodes.of(X[failed])).masses[[12, -13]]
    assert lower < 0.08 < upper and upper - lower < 4 * (0.08 * 0.92 / 1100) ** 0.5


def test_stray_failures_and_noise_do_not_hide_a_small_region():
    for seed in range(3):
        random = np.random.default_rng(seed)

        def f(X, random=random):
            failed = (X.sum(-1) > 1.65) | (random.random(len(X)) < 0.1)
            return np.where(failed, np.nan, X[:, 0] + 0.05 * random.normal(size=len(X)))

        result = pn.integrate(f, SQUARE, 48, seed=seed, numpy=True, **CAUGHT)
        assert holds(result, 0.5 - 0.8 * 0.35**2 / 2)  # were f about 0 there
        assert result.failures.chance(SQUARE.bounds)[1] > 0.5


def test_a_run_knows_its_region_better_than_a_count_of_sobol_points_does():
    result = pn.integrate(lambda X: X.where(X < 1.28155, math.nan), pn.Gaussian(0, 1), **CAUGHT)
    found = result.estimate(Q.Failure())
    assert holds(found, 0.1) and half_width(found) < 0.5 / 64 and len(result.X) >= 48


def test_messages_name_the_fidelity():
    options = {"costs": [1, 4], "budget": 40, **CAUGHT}
    result = pn.integrate_multi_fidelity([cut, lambda X: X[:, 0].sin()], UNIT, **options)
    assert "failed, of fidelity 0, " in str(result)
    with pytest.raises(ValueError, match="fidelity 1. All fidelities must return the same outputs"):
        pn.integrate_multi_fidelity([torch.sin, lambda X: X.expand(-1, 2)], UNIT, **options)
