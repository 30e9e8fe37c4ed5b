"""Gradients on their way from a function or a user to the fit, the journal and a file."""

import json
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from averaging import Averaging

import pn_torch as pn
from pn_torch.inference.table import as_table

SQUARE = pn.Uniform([0, 0], 1)
NAMED = pn.as_measure({"a": pn.Uniform(0, 1), "b": pn.Uniform(0, 1)})


class Recording(Averaging):
    """Keeps the last history, and fits nothing."""

    takes_gradients = True

    def estimate(self, history):
        Recording.last = history
        return super().estimate(history)


def pair(X):
    return torch.stack([X[..., 0] * X[..., 1] ** 2, X[..., 0].sin()], -1)


def jacobian(X):
    a, b = torch.as_tensor(X).unbind(-1)
    return torch.stack([b**2, 2 * a * b, a.cos(), 0 * a], -1).unflatten(-1, (2, 2))


def with_adjoint(X):
    X = torch.from_numpy(np.asarray(X))  # which a tensor with a graph refuses
    return pair(X).numpy(), jacobian(X).numpy()


def in_place(X):
    X *= 2
    return pair(X / 2)


def own_backward(X):
    X.requires_grad = True
    return pair(X).detach(), jacobian(X)


def labelled(x):
    (p, q), (dp, dq) = pair(x), jacobian(x)
    return {"p": p, "q": q}, {"q": {"b": dq[1], "a": dq[0]}, "p": dp}


def observed(f, executor=None, measure=SQUARE, path=None, **options):
    pn.Study(Recording(measure), 5, path).run(f, executor, gradients=True, **options)
    return Recording.last


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (pair, {}),
        (pair, {"pointwise": True}),
        (in_place, {}),
        (own_backward, {}),
        (with_adjoint, {}),
        (with_adjoint, {"numpy": True}),
        (with_adjoint, {"numpy": True, "pointwise": True}),
        (lambda X: dict(zip("pq", pair(X).mT)), {}),
        (labelled, {"pointwise": True, "measure": NAMED}),
    ],
)
def test_each_kind_of_function_gives_its_jacobians(f, options):
    history = observed(f, **options)
    torch.testing.assert_close(history.gradients, jacobian(history.done.X))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autograd_works_in_any_mode(mode):
    with mode():
        history = observed(pair)
    torch.testing.assert_close(history.gradients, jacobian(history.done.X))


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_workers_return_gradients(kind):
    with kind(2) as executor:
        history = observed(pair, executor)
    torch.testing.assert_close(history.gradients, jacobian(history.done.X))


def test_a_float32_network_keeps_its_own_gradients_and_refuses_a_partial_one():
    network = torch.nn.Linear(2, 1)
    result = pn.Study(Recording(SQUARE), 5).run(network, gradients=True)
    assert network.weight.grad is None
    expected = network.weight.detach().double().expand(5, 1, 2)
    torch.testing.assert_close(Recording.last.gradients, expected)
    with pytest.raises(RuntimeError, match="no whole gradient"):
        result.mean.sum().backward()
    assert not pn.Study(Recording(SQUARE), 5).run(pair, gradients=True).mean.requires_grad


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda X: X.sum(-1), {"numpy": True}, "must be written in torch"),
        (lambda X: X.numpy().sum(-1), {}, "must be written in torch"),
        (lambda X: (X.sum(-1), X[:, 0]), {}, "must have shape"),
    ],
)
def test_a_function_without_gradients_is_refused_at_its_first_node(f, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        observed(f, **options)
    assert not len(caught.value.study.X)


def test_a_run_that_cannot_use_gradients_refuses_them_before_any_evaluation():
    def never(X):
        raise AssertionError

    with pytest.raises(ValueError, match="takes no gradients"):
        pn.Study(SQUARE, 30, costs=[1, 5]).run([never, never], gradients=True)
    with pytest.raises(ValueError, match="budgets of up to"):
        pn.integrate(never, SQUARE, 5000, gradients=True)
    with pytest.raises(TypeError, match="True or False"):
        pn.integrate(never, SQUARE, gradients=jacobian)


def test_told_gradients_are_kept_completed_and_taken_back(tmp_path):
    path = tmp_path / "journal"
    study = pn.Study(Recording(NAMED), 8, path)
    study.ask(3)
    study.tell(0, 1.0, gradient={"b": 2.0})
    study.tell(1, 2.0)
    study.tell(2, 3.0, gradient=[np.inf, 5.0])
    study.tell(0, 1.0, gradient=pd.Series({"b": 2.0, "a": 1.0}))
    with pytest.raises(ValueError, match="another gradient"):
        study.tell(0, 1.0, gradient=[1.0, 3.0])
    study.retract(2)
    study.tell(2, 3.0)
    study.add([[0.5, 0.25]], [4.0], gradients=[[None, 7.0]])
    study.add(study.X[1:2], [2.0], gradients=[[8.0, 9.0]])
    for line in path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    pn.Study(Recording(NAMED), path=path).result()
    expected = [[1, 2], [8, 9], [np.nan, np.nan], [np.nan, 7]]
    np.testing.assert_array_equal(Recording.last.gradients[:, 0], expected)


def test_a_journal_with_gradients_survives_a_kill(tmp_path):
    path = tmp_path / "journal"
    script = f"""
import os, pn_torch as pn, torch
calls = []
def f(X):
    calls.append(X)
    if len(calls) == 7:
        os._exit(9)
    return X[:, 0] * X[:, 1] ** 2
pn.integrate(f, pn.Uniform([0, 0], 1), 10, path={str(path)!r}, gradients=True, version=1)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    path.write_bytes(path.read_bytes() + b'{"event":"tell","ids":[6],"Y":[[0.1]],"gradients":[[[0.')
    calls = []

    def f(X):
        calls.append(X)
        return X[:, 0] * X[:, 1] ** 2

    resumed = pn.integrate(f, SQUARE, 10, path=path, gradients=True, version=1)
    assert len(calls) == 4
    gradients = torch.tensor(resumed.origin[0]["gradients"], dtype=torch.float64)
    torch.testing.assert_close(gradients, jacobian(resumed.X)[:, :1])


def test_tables_of_gradients_are_matched_by_label():
    X = pd.DataFrame(SQUARE.sample(3, 0).numpy(), columns=["a", "b"], index=[7, 8, 9])
    Y, G = (
        pd.DataFrame(pair(torch.tensor(X.values)).numpy(), X.index, ["p", "q"]),
        jacobian(X.values.copy()),
    )
    frames = {key: pd.DataFrame(G[:, j].numpy(), X.index, X.columns) for j, key in enumerate("pq")}
    cube = xr.DataArray(G.numpy(), {"run": [7, 8, 9], "output": ["p", "q"], "input": ["a", "b"]})
    mixed = {"q": frames["q"].iloc[::-1, ::-1], "p": frames["p"]}
    for given in (mixed, cube[::-1, ::-1, ::-1].transpose("input", "run", "output")):
        torch.testing.assert_close(as_table(NAMED, X[["b", "a"]], Y, gradients=given).gradients, G)
    swapped = as_table(NAMED, X, Y[["q", "p"]], outputs=("p", "q"), gradients=G.flip(1))
    torch.testing.assert_close(swapped.gradients, G)
    some = as_table(NAMED, X, Y, gradients={"p": frames["p"][["b"]]}).gradients
    assert some.isfinite().sum() == 3
    torch.testing.assert_close(some[:, 0, 1], G[:, 0, 1])
    with pytest.raises(ValueError, match="no input 'da'"):
        as_table(NAMED, X, Y["p"], gradients=frames["p"].add_prefix("d"))
    with pytest.raises(ValueError, match="order of gradients is not clear"):
        as_table(NAMED, X[["b", "a"]], Y, gradients=G)
    with pytest.raises(ValueError, match=r"must have shape \(3, 2, 2\)"):
        as_table(NAMED, X, Y, gradients=G[:, 0])
