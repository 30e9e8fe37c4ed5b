"""The loop that evaluates a function, in this process."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from averaging import Averaging, Counted, answer, atol_for, wave
from torch import nn

import pn_torch as pn
from pn_torch.study import IntegrandError, loop


def study_in(dim=1, budget=20, **options):
    return pn.Study(Averaging(pn.Uniform([0] * dim, 1)), budget, **options)


@pytest.mark.parametrize("budget", [1, 2, 7, 64, 333])
@pytest.mark.parametrize("stage", [None, 5])
def test_a_run_spends_its_budget_exactly(budget, stage):
    f = Counted()
    result = pn.Study(Averaging(stage=stage), budget).run(f)
    assert f.X.equal(result.X) and len(f.X.unique()) == budget
    assert result.Y[:, 0].equal(wave(f.X))
    assert not result.converged and result.reason == "spent the budget"


def test_a_run_equals_ask_and_tell():
    asked, run = (pn.Study(Averaging(stage=8), 100, atol=atol_for(20)) for _ in range(2))
    while trials := asked.ask(4):
        answer(asked, trials)
    assert run.run(wave).X.equal(asked.result().X) and len(run.X) == 24


@pytest.mark.parametrize(
    ("tolerance", "count", "reason"),
    [
        ({"atol": 0.1}, 20, "met atol=0.1"),
        # The smaller of the two means is 2, and each must meet the tolerance.
        ({"rtol": 0.033}, 30, "met rtol=0.033"),
        ({"rtol": 0.032}, 40, "met rtol=0.032"),
        ({"rtol": 1e-9, "atol": 0.1}, 20, "met rtol=1e-09 or atol=0.1"),
        ({"atol": atol_for(45)}, 45, "met atol=0.0435578"),
        ({"rtol": 1e-9}, 45, "spent the budget without meeting rtol=1e-09"),
    ],
)
def test_a_run_stops_at_its_tolerance_and_says_why(tolerance, count, reason):
    f = Counted(lambda X: torch.tensor([-2.0, 50.0]).expand(len(X), 2))
    result = pn.Study(Averaging(stage=10), 45, **tolerance).run(f)
    assert (len(f.X), result.reason, result.converged) == (count, reason, reason.startswith("met"))


def test_a_run_needs_an_end():
    with pytest.raises(ValueError, match="budget or a tolerance"):
        pn.Study(Averaging()).run(wave)


def test_each_fidelity_has_its_function():
    functions = [Counted(lambda X: 0 * X), Counted(lambda X: 0 * X + 1)]
    study = pn.Study(Averaging(costs=(1.0, 4.0)), budget=17.5)
    with pytest.raises(ValueError, match="2 function"):
        study.run(wave)
    result = study.run(functions)
    assert result.Y.flatten().tolist() == [0, 1, 0, 1, 0, 1, 0]
    assert result.reason == "ran out of nodes within the budget"


def test_a_million_nodes_take_few_calls():
    f = Counted()
    assert len(pn.Study(Averaging(), 2**20).run(f).X) == 2**20 and len(f.calls) < 250


def test_batch_size_sets_the_calls():
    f = Counted()
    study_in().run(f, batch_size=8)
    assert [len(X) for X in f.calls] == [8, 8, 4]


SAME_FUNCTION = {
    "column": (lambda X: X[:, :1] * X[:, 1:], {}),
    "squeezed": (lambda X: (X[:, :1] * X[:, 1:]).squeeze(), {}),
    "list": (lambda X: [float(a * b) for a, b in X], {}),
    "list of tensors": (lambda X: [a * b for a, b in X], {}),
    "in place": (lambda X: X[:, 0].mul_(X[:, 1]), {}),
    "with a graph": (lambda X: X.requires_grad_().prod(-1), {}),
    "numpy": (lambda X: X.astype(float).prod(axis=1), {"numpy": True}),
    "pointwise": (lambda x: x[0] * x[1], {"pointwise": True}),
    "floats": (lambda x: math.prod(x.tolist()), {"pointwise": True, "numpy": True}),
}


@pytest.mark.parametrize("name", SAME_FUNCTION)
@pytest.mark.parametrize("journal", [False, True])
def test_every_way_to_write_a_function_gives_the_same_values(name, journal, tmp_path):
    f, options = SAME_FUNCTION[name]
    result = study_in(2, path=tmp_path / "run.jsonl" if journal else None).run(f, **options)
    assert result.X.equal(study_in(2).run(wave).X)
    assert result.Y.equal(result.X.prod(-1, keepdim=True))


def test_a_pointwise_function_may_have_several_outputs():
    result = study_in(2).run(lambda x: [x[1], x[0], x[0]], pointwise=True)
    assert result.Y.equal(result.X[:, [1, 0, 0]])


@pytest.mark.parametrize("pointwise", [False, True])
@pytest.mark.parametrize("buffer", [torch.zeros(4, dtype=torch.float64), np.zeros(4)])
def test_a_function_may_return_the_same_buffer_each_time(buffer, pointwise):
    def f(X):
        buffer[: len(X)] = X.reshape(-1) ** 2
        return buffer[: len(X)]

    result = study_in(budget=16).run(f, pointwise=pointwise, batch_size=4)
    assert result.Y.equal(result.X**2)


NETWORKS = {
    "module": (nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), nn.Module.__call__),
    "within a function": (nn.Linear(2, 1), lambda net, X: net(2 * X).exp()),
    "convolution": (nn.Conv1d(1, 1, 2), lambda net, X: net(X[:, None])[:, 0]),
    "recurrent": (nn.LSTM(2, 1), lambda net, X: net(X[None])[0][0]),
    "normalised": (nn.LayerNorm(2), nn.Module.__call__),
    "matrix": (torch.ones(2, 1), lambda matrix, X: (X @ matrix).double()),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("options", [{}, {"catch": Exception}], ids=str)
def test_a_float32_network_gets_float32_points(name, options):
    weights, call = NETWORKS[name]
    net = partial(call, weights)
    result = study_in(2).run(f := Counted(net), **options)
    assert [X.dtype for X in f.calls].count(torch.float64) == 1 and len(result.X) == 20
    torch.testing.assert_close(result.Y.float(), net(result.X.float()).float())
    assert result.diagnostics["history"].precision == torch.finfo(torch.float32).eps
    assert study_in(2).run(net, resume=result).Y.equal(result.Y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_network_keeps_its_type_and_its_rounding_is_in_the_interval(dtype):
    net = nn.Linear(2, 1).to(dtype)
    result = pn.integrate(net, pn.Uniform([0, 0], 1), 12)
    lower, upper = result.interval()
    assert lower < net.weight.double().sum() / 2 + net.bias.double() < upper
    assert upper - lower < 1000 * torch.finfo(dtype).eps and net.weight.dtype == dtype


FOR_ONE_POINT = [
    (1, lambda x: math.sin(x)),
    (1, lambda x: x[0] ** 2),
    (1, lambda x: x if x > 0.5 else -x),
    (2, lambda x: x[0] * x[1]),
    (2, lambda x: x[0] ** 2),
    (2, lambda x: x[1:].sum()),
    (2, lambda x: torch.eye(2, dtype=x.dtype) @ x),
    (2, lambda x: torch.stack([x.sum(), x.prod()])),
    (3, lambda x: x.sum(0)),
]


@pytest.mark.parametrize(("dim", "f"), FOR_ONE_POINT)
@pytest.mark.parametrize("earlier", [0, 4])
def test_a_function_of_one_point_is_told_the_keyword(dim, f, earlier):
    study = study_in(dim)
    study.add(torch.rand(earlier, dim), torch.zeros(earlier))
    with pytest.raises(IntegrandError, match=r"n x d points to n or n x m(.|\n)*pointwise=True"):
        study.run(f)


def test_a_batch_of_d_points_does_not_pass_for_one_point():
    with pytest.raises(IntegrandError, match="pointwise=True"):
        study_in(2).run(lambda x: x[0] * x[1], batch_size=2)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError("gone"), RuntimeError("diverged")])
@pytest.mark.parametrize("at", [1, 2, 6])
def test_values_survive_an_exception(error, at):
    f = Counted(at=at, error=error)
    with pytest.raises(type(error), match=str(error) or None) as caught:
        study_in().run(f)
    study = caught.value.study
    assert len(study.X) == sum(map(len, f.calls)) and study.Y[:, 0].equal(wave(study.X))
    assert study.run(f, recheck=0).X.equal(study_in().run(wave).X) and len(f.X) == 20


def holed(X):
    return torch.where(X[:, 0] < 0.1, torch.nan, wave(X))


def test_nan_stops_a_run_and_keeps_the_rest_of_its_batch():
    with pytest.raises(ValueError, match=r"returned nan at x = \[0.0710.*trial 4") as caught:
        study_in().run(holed, batch_size=8)
    assert len(caught.value.study.X) == 7 and caught.value.study.Y.isfinite().all()


def test_caught_errors_and_nan_fail_their_trials():
    f = Counted(holed, at=3, error=OSError("gone"))
    result = study_in().run(f, catch=OSError)
    reasons = result.diagnostics["failure_reasons"]
    assert reasons == ["OSError('gone')"] + ["The value was not finite."] * 2
    assert f.attempts == 20 and len(result.X) == 17 and "3 of 20" in result.flags[0]
    with pytest.raises(KeyError):
        study_in().run(Counted(at=3, error=KeyError()), catch=OSError)
    with pytest.raises(IntegrandError):
        study_in(2).run(lambda x: x[0], catch=Exception)


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"workers": 0}, {"catch": True}, {"executor": 4}], ids=str
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        study_in().run(wave, **options)


def test_only_a_run_that_lasts_shows_a_bar(capsys, monkeypatch):
    study_in().run(wave)
    monkeypatch.setattr(loop, "_BAR_DELAY", 0)
    study_in().run(wave, progress=False)
    assert capsys.readouterr().err == ""
    study = study_in()
    study.add(np.linspace(0, 1, 5), np.zeros(5))
    study.run(wave)
    assert "5/20" in capsys.readouterr().err
