"""Functions with named arguments."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.stats as st
import torch

import pn_torch as pn

INPUTS = {"a": pn.Uniform(0, 1), "b": pn.Uniform(1, 2)}


def product(a, b, scale=1.0):
    return {"area": scale * a * b, "sides": [a, b]}


def test_arguments_are_python_numbers_and_arrays():
    seen = []

    def f(count, x, fixed, *, rate):
        seen.append((type(count), type(x), x.shape, repr(fixed), type(rate)))
        return sum(range(count)) * 0 + rate + x.sum()

    inputs = {"rate": pn.Uniform(0, 1), "x": pn.Uniform([0, 0], 1), "count": st.poisson(3)}
    result = pn.integrate(f, inputs | {"fixed": 2.0}, 12, keywords=True, adaptive=False)
    assert set(seen) == {(int, np.ndarray, (2,), "2.0", float)}
    assert result.Y[:, 0].allclose(result.X[:, :3].sum(-1))


def test_a_dict_names_the_outputs_on_a_process_pool_and_in_a_journal(tmp_path):
    options = {"keywords": True, "path": tmp_path / "run.jsonl", "adaptive": False}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        result = pn.integrate(partial(product, scale=2), INPUTS, 12, executor=pool, **options)
    assert result.outputs == ("area", "sides[0]", "sides[1]")
    assert result.mean.tolist() == pytest.approx([1.5, 0.5, 1.5], abs=1e-3)
    with pytest.raises(pn.JournalError):
        pn.integrate(product, INPUTS, 12, **options)


@pytest.mark.parametrize(
    ("f", "measure", "message"),
    [
        (lambda a, c: 1 / 0, INPUTS, "takes no keyword 'b' and no input gives its argument 'c'"),
        (lambda a, /, b: 1 / 0, INPUTS, "no input gives its argument 'a'"),
        (lambda **point: 1 / 0, pn.Uniform(0, 1), "every input needs a name"),
        (lambda **point: 1 / 0, {"x[1]": pn.Uniform(0, 1)}, "do not fill one"),
    ],
)
def test_other_names_are_refused_before_any_evaluation(f, measure, message):
    with pytest.raises(ValueError, match=message):
        pn.integrate(f, measure, keywords=True, catch=Exception)


def test_a_failure_is_caught_or_shows_its_keywords():
    def f(a, b):
        return math.sqrt(a - 0.2) + b

    result = pn.integrate(f, INPUTS, 12, keywords=True, catch=ValueError, adaptive=False)
    assert (result.diagnostics["failed"][:, 0] < 0.2).all()
    with pytest.raises(ValueError, match="Given the keywords {'a': "):
        pn.integrate(lambda a, b: math.sqrt(-b), INPUTS, keywords=True)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, x: a * torch.exp(x).sum(),
        lambda a, x: (a * np.exp(x).sum(), {"x": a * np.exp(x), "a": np.exp(x).sum()}),
    ],
)
def test_gradients_come_from_autograd_or_by_name(f):
    inputs = {"a": pn.Uniform(0, 1), "x": pn.Uniform([0, 0], 1)}
    result = pn.integrate(f, inputs, 4, keywords=True, gradients=True)
    a, powers = result.X[:, :1], result.X[:, 1:].exp()
    found = a.new_tensor(result.origin[0]["gradients"])[:, 0]
    assert found.allclose(torch.cat([powers.sum(-1, keepdim=True), a * powers], -1))


def test_no_part_of_a_gradient_is_lost_in_the_math_module():
    with pytest.raises(ValueError, match="With gradients=True"):
        pn.integrate(lambda a, b: a * math.exp(b), INPUTS, keywords=True, gradients=True)


def test_the_other_entry_points_take_keywords():
    line, options = {"x": pn.Uniform(0, 1)}, {"keywords": True, "adaptive": False}
    spread = pn.propagate(lambda x: 2 * x, line, pn.quantities.StdDev(), 8, **options)
    assert spread.mean.item() == pytest.approx(3**-0.5, rel=1e-3)
    levels = [lambda x: x * x, lambda x: x * x + x]
    best = pn.integrate_multi_fidelity(levels, line, [1, 4], 40, **options)
    assert best.mean.item() == pytest.approx(5 / 6, rel=1e-3)
    evidence = pn.log_evidence(lambda m: -4 * m * m, {"m": pn.Gaussian(0, 1)}, 16, keywords=True)
    assert evidence.mean.item() == pytest.approx(-math.log(3), abs=1e-2)
    at, slopes = {"kind": ["flat", "steep"]}, {"flat": 1, "steep": 4}
    rows = pn.integrate_related(lambda kind, x: slopes[kind] * x, line, at, 16, **options)
    assert rows.mean.tolist() == pytest.approx([0.5, 2], abs=1e-2)
    with pytest.raises(ValueError, match="columns of at need names"):
        pn.integrate_related(lambda x, t: x, line, [1.0, 2.0], **options)
