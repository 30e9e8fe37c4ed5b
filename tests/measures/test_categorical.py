"""Inputs whose values are labels."""

import json
import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import pn_torch as pn
from pn_torch.inference.rules import inner_rule

Q = pn.quantities
WEIGHTS = {"oak": 0.5, "pine": 0.3, "ash": 0.15, "teak": 0.05}
RATES = {"oak": 1.0, "pine": -0.7, "ash": 0.4, "teak": 1.6}
MEAN = sum(w * math.expm1(RATES[wood]) / RATES[wood] for wood, w in WEIGHTS.items())


def inputs(order=WEIGHTS):
    return {"wood": pn.Categorical({wood: WEIGHTS[wood] for wood in order}), "x": pn.Uniform(0, 1)}


def growth(wood, x):
    return math.exp(RATES[wood] * x)


def covers(result, truth):
    lower, upper = result.interval()
    return bool((lower <= truth).all() and (truth <= upper).all() and upper.isfinite().all())


@pytest.fixture(scope="module")
def table():
    x = np.random.default_rng(0).random(24)
    X = {"x": x.tolist(), "wood": [*WEIGHTS] * 6}
    return X, [growth(*point) for point in zip(X["wood"], x)]


@pytest.fixture(scope="module")
def fitted(table):
    return pn.integrate_data(*table, inputs())


def test_the_order_of_the_labels_does_not_change_a_fit(table):
    X, Y = table[0], np.sin(4 * np.array(table[1]))
    first, second = (
        pn.integrate_data(X, Y, inputs(order)).predict({"wood": [*WEIGHTS], "x": [0.0] * 4})
        for order in (WEIGHTS, ["ash", "oak", "teak", "pine"])
    )
    assert ((first.mean - second.mean).abs() < 0.02 * first.stddev).all()


@pytest.mark.parametrize("degree", [0, 1])
def test_a_label_is_not_taken_to_lie_between_its_neighbours(degree):
    labels = [a for a in "abcde" for _ in range(5) if a != "c"]
    x = np.random.default_rng(1).random(len(labels))
    measure = {"k": pn.Categorical(dict(zip("abcde", [1, 1, 0, 1, 1]))), "x": pn.Uniform(0, 1)}
    Y = x + [*map("abcde".index, labels)]
    result = pn.integrate_data({"k": labels, "x": x}, Y, measure, degree=degree)
    assert covers(result, 2.5) and result.stddev < 0.02
    assert result.predict({"k": "c", "x": 0.5}).stddev > 0.3


def test_a_label_that_no_row_has_leaves_the_interval_infinite(table):
    X = pd.DataFrame(table[0])
    kept = X.wood != "teak"
    result = pn.integrate_data(X[kept], np.array(table[1])[kept], inputs())
    assert result.stddev.isinf() and "wood never has the label 'teak'" in result.flags[0]
    band = result.predict({"wood": ["oak", "teak"], "x": [0.5, 0.5]})
    assert band.stddev.isinf().flatten().tolist() == [False, True]


def test_one_row_does_not_vouch_for_the_shape_of_its_label():
    x = np.random.default_rng(0).random(25)
    X = {"wood": ["oak", "pine", "teak"] * 8 + ["ash"], "x": [*x[:-1], 0.1]}
    Y = [3 + 4 * x if wood == "ash" else x + len(wood) / 4 for wood, x in zip(*X.values())]
    result = pn.integrate_data(X, Y, inputs())
    assert covers(result, 0.15 * 5 + 0.5 * 1.25 + 0.35 * 1.5)
    assert result.diagnostics["errors"]["labels"] > 0.5


def test_two_rows_close_together_do_not_vouch_for_each_other():
    measure = pn.Product(pn.Categorical({"a": 0.4, "b": 0.4, "c": 0.2}), pn.Uniform(0, 1))
    X = measure.sample(26, 0)
    X[:, 0], X[:2] = torch.arange(26) % 2, torch.tensor([[2, 0.05], [2, 0.15]])
    Y = (2 * X[:, 1]).sin() + X[:, 0] + (X[:, 0] == 2) * 2 * X[:, 1] ** 2
    assert covers(pn.integrate_data(X, Y, measure), (1 - math.cos(2)) / 2 + 0.8 + 0.4 / 3)


def test_a_rare_label_is_seen_at_once_and_counts_in_every_sum():
    measure = {"k": pn.Categorical({"a": 0.6, "b": 0.4 - 1e-6, "c": 1e-6}), "x": pn.Uniform(0, 1)}
    assert {trial.inputs["k"] for trial in pn.Study(measure, 32).ask(3)} == {"a", "b", "c"}
    scales = {"a": 1, "b": 2, "c": 1e6}
    result = pn.integrate(lambda k, x: scales[k] * math.exp(x), measure, 32, keywords=True)
    assert covers(result, (2.4 - 2e-6) * math.expm1(1)) and result.stddev < 0.05
    points, weights, _ = inner_rule(result.measure, result.X, 1024)
    assert weights[points[:, 0] == 2].sum().item() == pytest.approx(1e-6, rel=0.05)


def test_each_label_gets_evenly_spread_nodes():
    study = pn.Study({"k": pn.Categorical([*"abcd"]), "x": pn.Uniform(0, 1)}, 32, adaptive=False)
    X = torch.stack([trial.x for trial in study.ask(32)])
    for label in range(4):
        assert X[X[:, 0] == label, 1].sort().values.diff().max() < 0.22


def test_labels_alone_are_summed_exactly():
    measure = {"wood": inputs()["wood"], "gears": pn.Categorical({3: 0.999, 8: 0.001})}
    result = pn.integrate(lambda wood, gears: RATES[wood] * gears, measure, keywords=True)
    truth = 3.005 * sum(w * RATES[wood] for wood, w in WEIGHTS.items())
    assert len(result.X.unique(dim=0)) == 8 == len(result.X) - 4  # simple fractions get 4 repeats
    assert result.mean.item() == pytest.approx(truth, rel=1e-6)
    assert set(result.X[:, 1].tolist()) == {3, 8}


@pytest.mark.parametrize(
    "form",
    [
        lambda X: pd.DataFrame(X).astype({"wood": object}),
        lambda X: pd.DataFrame(X).astype({"wood": "string"}),
        lambda X: pd.DataFrame(X).astype({"wood": "category"}),
        pl.DataFrame,
        lambda X: pl.DataFrame(X).cast({"wood": pl.Categorical}),
        lambda X: pd.DataFrame(X).to_dict("records"),
        lambda X: [*zip(X["wood"], X["x"])],
    ],
)
def test_any_table_holds_labels(table, fitted, form):
    study = pn.Study(inputs())
    study.add(form(table[0]), table[1])
    assert study.X[:, 0].tolist() == [0, 1, 2, 3] * 6
    assert fitted.predict(form(table[0])).mean[:, 0].tolist() == pytest.approx(table[1], abs=1e-3)


def test_the_model_reads_labels(fitted):
    mean = fitted.model.posterior(pd.DataFrame({"x": [0.5], "wood": ["ash"]})).mean
    assert mean.item() == pytest.approx(growth("ash", 0.5), rel=1e-2)
    assert covers(pn.integrate_model(fitted.model, inputs()), MEAN)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"wood": ["oak", "elm"], "x": [0, 1]}, "'wood' of X has the unknown label 'elm' in row 1"),
        ({"wood": [0, 1], "x": [0, 1]}, "unknown label 0"),
        ({"wood": ["oak", math.nan], "x": [0, 1]}, "is empty in row 1"),
        (torch.tensor([[0.5, 0.5]]), "0.5 in row 0, which stands for no label of wood"),
    ],
)
def test_what_is_no_label_is_refused(fitted, X, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(X)


@pytest.mark.parametrize("labels", [[], ["a", "a"], [1, "1"], {"a": -1}, [math.nan], "oak", {"a"}])
def test_labels_that_cannot_be_told_apart_or_weighed_are_refused(labels):
    with pytest.raises((ValueError, TypeError), match="label|weights"):
        pn.Categorical(labels)


def test_a_journal_and_a_file_keep_labels_as_text(tmp_path):
    labels, path = ["1", "NA", "nan", "Eiche, süß"], tmp_path / "run.jsonl"

    def study(labels):
        return pn.Study({"k": pn.Categorical(labels), "x": pn.Uniform(0, 1)}, 12, path)

    for trial in (first := study(labels)).ask(12):
        first.tell(trial.id, len(trial.inputs["k"]) * trial.inputs["x"])
    assert {trial.inputs["k"] for trial in study(labels).done} == set(labels)
    assert json.loads(path.read_text().splitlines()[0])["measure"]["labels"] == {"0": labels}
    for others in (labels[::-1], [*labels[:3], "oak"]):
        with pytest.raises(pn.JournalError, match="a measure with the labels"):
            study(others)
    (result := first.result()).save(tmp_path / "result.json")
    loaded, X = pn.load(tmp_path / "result.json"), {"k": [1, "nan"], "x": [0.5, 0.5]}
    assert loaded.measure.factors[0].labels == tuple(labels)
    assert loaded.predict(X).mean.allclose(result.predict(X).mean)


def test_a_run_resumes_with_its_labels_in_another_order(fitted):
    order = ["teak", "ash", "pine", "oak"]
    result = pn.integrate(growth, inputs(order), 24, keywords=True, resume=fitted)
    assert result.X[:, 0].equal(3 - fitted.X[:, 0])


def test_quantities_and_pictures_know_the_labels(fitted):
    means = torch.tensor([math.expm1(rate) / rate for rate in RATES.values()])
    squares = torch.tensor([math.expm1(2 * rate) / (2 * rate) for rate in RATES.values()])
    weights = torch.tensor([*WEIGHTS.values()])
    share = (weights @ means**2 - MEAN**2) / (weights @ squares - MEAN**2)
    row = next(row for row in fitted.summary().rows if row.input == "wood")
    assert covers(fitted, MEAN) and row.lower < share < row.upper < row.lower + 0.05
    figure = pn.plotting.posterior(fitted, inputs())
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == [*WEIGHTS]
    plt.close(figure)


def test_gradients_fidelities_and_related_integrals_take_labels():
    def exact(wood, x):
        return torch.exp(RATES[wood] * x)

    result = pn.integrate(exact, inputs(), 16, keywords=True, gradients=True)
    assert covers(result, MEAN) and not result.flags
    levels = [lambda wood, x: growth(wood, x) + x / 5, growth]
    assert covers(pn.integrate_multi_fidelity(levels, inputs(), [1, 8], 128, keywords=True), MEAN)
    at = {"scale": [1.0, 2.0, 3.0]}
    result = pn.integrate_related(
        lambda wood, x, scale: scale * growth(wood, x), inputs(), at, 32, keywords=True
    )
    assert covers(result, MEAN * torch.tensor(at["scale"]))


def test_a_label_is_not_given_up_after_one_failure():
    first = next(t.inputs["x"] for t in pn.Study(inputs(), 32).ask(4) if t.inputs["wood"] == "ash")

    def f(wood, x):
        return math.nan if wood == "ash" and abs(x - first) < 0.15 else growth(wood, x)

    result = pn.integrate(f, inputs(), 32, keywords=True, catch=ValueError)
    assert covers(result, MEAN) and "with wood = 'ash', x " in result.flags[-1]


def test_a_family_of_your_own_sees_one_column_for_the_labels(table):
    class Known(pn.families.Family):
        def trend(self, X, parameters):
            return (X.new_tensor([*RATES.values()])[X[..., 0].long()] * X[..., 1]).exp()

    result = pn.integrate_data(*table, inputs(), families=[Known])
    assert covers(result, MEAN) and result.stddev < 1e-3


def test_what_would_order_the_labels_is_refused(table):
    with pytest.raises(ValueError, match="log_evidence takes no Categorical"):
        pn.log_evidence(lambda X: 1 / 0, inputs())
    with pytest.raises(ValueError, match="Mixture cannot hold a Categorical"):
        pn.Mixture([1, 1], [inputs(), inputs()])
    with pytest.raises(ValueError, match="Categorical input cannot be part of a functional"):
        pn.integrate_data(*table, [inputs(), inputs()])
