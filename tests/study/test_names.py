"""A study matches what is added, told, returned and resumed to the names that it first saw."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from averaging import Counted
from torch.testing import assert_close

import pn_torch as pn

SQUARE = pn.Uniform([0, 0], 1)
INPUTS, REVERSED = SQUARE.named(["u", "v"]), SQUARE.named(["v", "u"])
X = SQUARE.sample(12, seed=0, method="sobol")
Y = X + torch.tensor([0, 10])
NODES, VALUES = (
    pd.DataFrame(X.numpy(), columns=["u", "v"]),
    pd.DataFrame(Y.numpy(), columns=["a", "b"]),
)


def polars(frame):
    return pl.DataFrame(frame.to_dict("list"))


def f(X):
    return {"a": X[..., 0], "b": 10 + X[..., 1]}


def swapped(X):
    return dict(reversed(f(X).items()))


@pytest.mark.parametrize("table", [pd.DataFrame, polars, xr.DataArray, xr.Dataset])
def test_later_tables_follow_the_first_also_after_reopening(table, tmp_path):
    pn.Study(SQUARE, path=tmp_path / "run").add(table(NODES[:6]), table(VALUES[:6]))
    study = pn.Study(SQUARE, path=tmp_path / "run")
    study.add(table(NODES[6:][["v", "u"]]), table(VALUES[6:][["b", "a"]]))
    assert study.X.equal(X) and study.Y.equal(Y)
    result = study.result()
    assert (result.names, result.outputs) == (("u", "v"), ("a", "b"))
    assert result.mean.tolist() == pytest.approx([0.5, 10.5], abs=0.01)
    assert_close(result.model.posterior(NODES[["v", "u"]]).mean, Y, atol=1e-3, rtol=0)


@pytest.mark.parametrize("labels", [[0, 1], [0.5, 1.5], [2020, 2021]])
def test_numbers_label_outputs_too(labels):
    study, values = pn.Study(SQUARE), VALUES.set_axis(labels, axis=1)
    study.add(X[:6], values[:6])
    study.add(X[6:], values[6:].iloc[:, ::-1])
    assert study.Y.equal(Y)


@pytest.mark.parametrize(
    "vector", [dict, pd.Series, pl.DataFrame, lambda row: xr.DataArray(pd.Series(row)), xr.Dataset]
)
def test_told_values_and_their_noise_are_matched(vector):
    study = pn.Study(SQUARE, 8)
    study.ask(4)
    study.tell(0, vector({"a": 1.0, "b": 2.0}), vector({"b": 0.2, "a": 0.1}))
    study.tell(1, vector({"b": 2.0, "a": 1.0}), [0.2, 0.1])
    study.tell(2, [1.0, 2.0], vector({"b": 0.2, "a": 0.1}))
    for id in range(3):
        study.tell(id, [1.0, 2.0], [0.1, 0.2])  # refused unless that is what the trial holds
    with pytest.raises(ValueError, match="no column 'b'; it has 'a', 'c'"):
        study.tell(3, vector({"a": 1.0, "c": 2.0}))
    assert [trial.id for trial in study.pending] == [3]


def test_a_piece_of_a_column_is_told_by_position():
    study, column = pn.Study(SQUARE, 8), pd.Series([1.0, 2.0, 3.0, 4.0], name="y")
    study.ask(2)
    study.tell(0, column[:2])
    study.tell(1, column[2:])
    assert study.Y.tolist() == [[1, 2], [3, 4]]


def test_other_labels_are_refused_and_change_nothing(tmp_path):
    study = pn.Study(SQUARE, path=(path := tmp_path / "run"))
    study.add(NODES[:6], VALUES["a"][:6])
    before = path.read_bytes()
    with pytest.raises(ValueError, match="Y has no column 'a'; it has 'b'"):
        study.add(NODES[6:], VALUES["b"][6:])
    with pytest.raises(ValueError, match="X has no column 'v'"):
        study.add(NODES[6:].rename(columns={"v": "w"}), VALUES["a"][6:])
    assert path.read_bytes() == before


def test_retracting_the_only_value_frees_the_names():
    study = pn.Study(SQUARE, 8)
    study.tell(study.ask()[0].id, {"a": 1.0})
    study.retract(0)
    study.tell(0, {"b": 1.0})
    assert study.result().outputs == ("b",)


def test_rows_that_are_held_already_still_name_the_columns():
    study = pn.Study(SQUARE)
    study.add(X[:6], Y[:6])
    study.add(NODES[:6], VALUES[:6])
    study.add(NODES[6:][["v", "u"]], VALUES[6:][["b", "a"]])
    assert study.X.equal(X) and study.Y.equal(Y)


@pytest.mark.parametrize("other", [REVERSED, {"v": pn.Uniform(0, 2), "u": pn.Uniform(0, 1)}])
def test_a_journal_refuses_its_inputs_in_another_order(other, tmp_path):
    pn.Study(INPUTS, 8, tmp_path / "run").ask(2)
    with pytest.raises(pn.JournalError, match=r"inputs \('u', 'v'\), not \('v', 'u'\)"):
        pn.Study(other, path=tmp_path / "run")


def test_a_journal_without_names_takes_them_with_its_next_value(tmp_path):
    pn.Study(SQUARE, 8, tmp_path / "run").ask(2)
    pn.Study(INPUTS, path=tmp_path / "run").tell(0, 1.0)
    with pytest.raises(pn.JournalError, match="the inputs"):
        pn.Study(REVERSED, path=tmp_path / "run")


@pytest.mark.parametrize("pointwise", [False, True])
def test_what_the_function_returns_is_matched(pointwise):
    def either(X):
        return swapped(X) if X.flatten()[0] < 0.4 else f(X)

    options = {"pointwise": pointwise, "batch_size": 3, "progress": False}
    result = pn.integrate(either, SQUARE, 12, adaptive=False, **options)
    order = [result.outputs.index(name) for name in "ab"]
    assert result.Y[:, order].equal(result.X + torch.tensor([0, 10]))


def test_labelled_values_keep_their_gradient_and_may_fail():
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    calls = iter([f, *[swapped] * 20])
    result = pn.integrate(lambda X: next(calls)(scale * X), SQUARE, 8, progress=False)
    assert torch.autograd.grad(result.mean[0], scale)[0].item() == pytest.approx(0.5, abs=0.02)

    def holed(X):
        return pd.DataFrame(f(X)).where(np.tile(X[:, :1] < 0.8, 2))

    result = pn.integrate(holed, SQUARE, 12, numpy=True, catch=ValueError, progress=False)
    assert result.outputs == ("a", "b") and result.diagnostics["failed"][:, 0].min() >= 0.8


def test_a_journal_goes_on_with_its_outputs_in_another_order(tmp_path):
    options = {"path": tmp_path / "run", "progress": False}
    pn.integrate(f, SQUARE, 6, **options)
    result = pn.integrate(swapped, SQUARE, 10, **options)
    assert result.outputs == ("a", "b") and result.Y.equal(result.X + torch.tensor([0, 10]))
    with pytest.raises(pn.JournalError, match="f has no output 'b'; it has 'a', 'c'"):
        pn.integrate(lambda X: dict(zip("ac", f(X).values())), SQUARE, 12, **options)


def test_a_result_resumes_by_name():
    earlier, counted = pn.integrate_data(X, VALUES, INPUTS), Counted(lambda X: X)
    result = pn.integrate(
        lambda X: swapped(counted(X).flip(-1)), REVERSED, 14, resume=earlier, progress=False
    )
    assert result.X[:12].equal(X.flip(-1)) and result.Y[:12].equal(Y) and len(counted.X) < 12
    assert result.Y.equal(result.X.flip(-1) + torch.tensor([0, 10]))
    with pytest.raises(ValueError, match="The result to resume has no input 'w'"):
        pn.integrate(f, SQUARE.named(["u", "w"]), 14, resume=earlier)


def test_one_output_may_be_called_after_its_fidelity():
    study = pn.Study(INPUTS, costs=[1, 4])
    study.add(NODES[:4], VALUES["a"][:4].rename("coarse"), fidelity=0)
    rows = NODES[4:8].set_axis(list("pqrs"))
    fidelity = pd.Series([1, 1, 1, 0], list("srqp"))
    study.add(rows, rows["u"].rename("fine"), fidelity=fidelity)
    assert [trial.fidelity for trial in study.done] == [0] * 5 + [1] * 3


def test_a_quantity_is_labelled_by_its_output():
    study = pn.Study(INPUTS, quantity=pn.quantities.StdDev())
    study.add(NODES, VALUES)
    assert [label[-3:] for label in study.result().labels] == ["(a)", "(b)"]


def test_a_labelled_log_likelihood_may_be_minus_infinity():
    def logs(X):
        return pd.Series(np.where(X[:, 0] < 0.3, -math.inf, -(X[:, 1] ** 2)), name="fit")

    result = pn.log_evidence(logs, SQUARE, 10, numpy=True, progress=False)
    assert result.Y.isneginf().any() and result.mean.isfinite().all()
