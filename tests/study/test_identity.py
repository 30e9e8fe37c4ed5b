"""Stored values belong to one function."""

import functools
import itertools
import logging
import math
import os
import shutil
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import pytest
import scipy.interpolate
import scipy.stats
import torch
from averaging import Averaging, Counted, answer, wave
from stored import RUNS

import pn_torch as pn
from pn_torch.study.fingerprint import Fingerprint

TESTS = Path(__file__).parents[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture(params=["journal", "resume", "same study"])
def run(request, path):
    """Runs functions one after another on the same stored values."""
    results, study = [None], pn.Study(Averaging(), 16)

    def run(f, budget=16, **options):
        if request.param == "journal":
            return pn.Study(Averaging(), budget, path).run(f, **options)
        if request.param == "same study" and budget == 16:
            results.append(study.run(f, **options))
        else:
            results.append(pn.Study(Averaging(), budget).run(f, resume=results[-1], **options))
        return results[-1]

    return run


def defined(text, **names):
    exec(text, names)
    return names["f"]


def module_with(**names):
    vars(module := types.ModuleType("settings")).update(names)
    return module


@dataclass(frozen=True, slots=True)
class Slotted:
    c: float

    def __call__(self, X):
        return self.c * X


def layer(c):
    linear = torch.nn.Linear(1, 1, bias=False).double().requires_grad_(False)
    linear.weight.fill_(c)
    return torch.nn.Sequential(linear)


WHERE = {
    "closure": lambda c: lambda X: c * X,
    "constant": lambda c: defined(f"f = lambda X: {c} * X"),
    "default": lambda c: lambda X, c=c: c * X,
    "keyword": lambda c: lambda X, *, c=c: c * X,
    "global": lambda c: defined("f = lambda X: C * X", C=c),
    "nested global": lambda c: defined("f = lambda X: sum(C * X for _ in 'a')", C=c),
    "helper": lambda c: defined(f"g = lambda X: {c} * X\nf = lambda X: g(X)"),
    "module": lambda c: defined("f = lambda X: m.sub.C * X", m=module_with(sub=module_with(C=c))),
    "class": lambda c: defined(f"class A:\n C = {c}\nclass B(A): pass\nf = lambda X: B.C * X"),
    "property": lambda c: defined(f"class A:\n C = property(lambda _: {c})\nf=lambda X: A().C * X"),
    "slots": Slotted,
    "method": lambda c: Slotted(c).__call__,
    "attribute": lambda c: Counted(Slotted(c)),
    "partial": lambda c: functools.partial(torch.mul, other=c),
    "dict": lambda c: defined("f = lambda X: d['a'][1][0] * X", d={"a": {1: [c]}}),
    "array": lambda c: defined("f = lambda X: float(a[5000]) * X", a=np.full(9999, c)),
    "table": lambda c: defined("f = lambda X: t['a'][0] * X", t=pandas.DataFrame({"a": [c]})),
    "network": layer,
    "decorated": lambda c: torch.no_grad()(lambda X: c * X),
    "cached": lambda c: defined("f = lambda X: g() * X", g=functools.cache(lambda: c)),
    "vectorized": lambda c: np.vectorize(lambda x: c * x),
    "distribution": lambda c: scipy.stats.norm(scale=c).pdf,
    "spline": lambda c: scipy.interpolate.CubicSpline([0, 1], [0, c]),
}


@pytest.mark.parametrize("where", WHERE)
def test_a_constant_counts_wherever_it_is(where, run):
    first = run(WHERE[where](1.0))
    again = run(WHERE[where](1.0))
    assert again.Y.equal(first.Y) and not again.flags
    with pytest.raises(pn.JournalError, match="different function.*stored value.*recheck=0"):
        run(WHERE[where](1.0001))
    assert run(WHERE[where](1.0), 20).Y[:16].equal(first.Y)


def test_the_default_inference_never_gets_another_functions_values(path):
    line = pn.Uniform(0, 1)
    first = pn.integrate(torch.exp, line, 8, path=path)
    content = path.read_bytes()
    for options in ({"path": path}, {"resume": first}):
        for f in (torch.sin, lambda X: 1.02 * X.exp(), lambda X: X.exp().repeat(1, 2)):
            with pytest.raises(pn.JournalError, match="different function"):
                pn.integrate(f, line, 8, **options)
    assert path.read_bytes() == content
    with pytest.raises(pn.JournalError, match="different function"):
        pn.integrate(torch.sin, line, 8, resume=first, path=path.with_name("new"))
    assert not len(pn.Study(line, path=path.with_name("new")).X)


def test_a_refusal_names_what_has_changed(run):
    settings = {"scale": 1.0, "calls": 0}

    def f(X):
        settings["calls"] += 1
        return settings["scale"] * X

    run(f)
    settings["scale"] = 2.0
    with pytest.raises(pn.JournalError, match=r"f has changed \(settings\)"):
        run(f)


def test_what_the_first_call_loads_is_no_counter(run):
    class Lazy:
        scale = None

        def __call__(self, X):
            self.scale = self.scale or 1.0
            return self.scale * X

    run(f := Lazy())
    assert not run(f).flags and not run(Lazy()).flags
    f.scale = 2.0
    with pytest.raises(pn.JournalError):
        run(f)


def test_input_files_and_the_environment_count(run, tmp_path, monkeypatch):
    (deck := tmp_path / "deck").write_text("1")
    monkeypatch.setenv("GAIN", "1")

    def f(X):
        return float(deck.read_text()) * float(os.environ["GAIN"]) * X

    run(f)
    for change in (lambda n: deck.write_text(n), lambda n: monkeypatch.setenv("GAIN", n)):
        change("2")
        with pytest.raises(pn.JournalError):
            run(f)
        change("1")
        assert not run(f).flags


def test_what_cannot_be_read_is_compared_by_its_values(run):
    def opaque(c):
        inner = np.frompyfunc(lambda x: c * x, 1, 1)
        return lambda X: inner(X.numpy()).astype(float)

    run(opaque(1))
    assert "cannot be compared" in run(opaque(1)).flags[0]
    with pytest.raises(pn.JournalError):
        run(opaque(2))


IN_PART = {
    "threshold": lambda c: lambda X: (X > 0.4 + c / 10).double(),
    "window": lambda c: lambda X: ((0.3 < X) & (X < 0.6 + c / 10)).double(),
    "cap": lambda c: lambda X: X.exp().clamp_max(3 - c / 2),
    "floor": lambda c: lambda X: X.clamp_min(c / 10),
    "right end": lambda c: lambda X: wave(X) + c * (X[:, 0] > 0.9),
    "left end": lambda c: lambda X: wave(X) + c * (X[:, 0] < 0.1),
    "middle": lambda c: lambda X: X.exp() + c * ((X - 0.5).abs() < 0.15),
}


@pytest.mark.parametrize("name", IN_PART)
def test_a_change_in_part_of_the_domain_is_found(name, run):
    run(IN_PART[name](0.0))
    with pytest.raises(pn.JournalError, match="different function"):
        run(IN_PART[name](1.0))


def test_a_change_that_the_sample_misses_has_a_caution_until_it_is_settled(path):
    def run(f, **options):
        return pn.Study(Averaging(), 64, path).run(f, **options)

    x = run(wave).X[37].item()

    def f(X):
        return wave(X) + (X[:, 0] == x)

    for _ in range(2):
        assert "6 of the 64 values were computed again" in run(f).flags[0]
    with pytest.raises(pn.JournalError, match=f"at x = .{x}"):
        run(f, recheck=64)
    assert not run(wave, recheck=64).flags and not run(wave).flags


def paid(X):
    """Counts where no fingerprint looks."""
    logging.getLogger("paid").handlers[0].count += len(X)
    return wave(X)


@pytest.fixture
def meter():
    handler = logging.NullHandler()
    handler.count = 0
    logging.getLogger("paid").handlers = [handler]
    return handler


STATEFUL = {
    "list": "calls = []\ndef f(X):\n calls.append(X)\n return paid(X)",
    "shared": "c = []\ndef g(X):\n c.append(X)\n return paid(X)\nf = lambda X: g(X) + 0 * len(c)",
    "global": "n = 0\ndef f(X):\n global n\n n += len(X)\n return paid(X)",
    "attribute": "def f(X):\n f.n += 1\n return paid(X)\nf.n = 0",
    "dict": "d = {}\ndef f(X):\n d['n'] = d.get('n', 0) + 1\n return paid(X)",
    "cache": "d = {}\ndef f(X):\n return d.setdefault(tuple(X[:, 0].tolist()), paid(X))",
    "tensor": "n = torch.zeros(())\ndef f(X):\n n.add_(1)\n return paid(X)",
    "last": "def f(X):\n f.last = X\n return paid(X)",
    "lock": "lock, n = threading.Lock(), [0]\ndef f(X):\n with lock: n[0] += 1\n return paid(X)",
    "count": "n = itertools.count()\ndef f(X):\n next(n)\n return paid(X)",
    "mock": "f = mock.Mock(side_effect=paid)",
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_function_that_keeps_records_pays_nothing_twice(name, run, meter):
    def fresh():
        modules = {m.__name__.split(".")[-1]: m for m in (torch, threading, itertools, mock)}
        return defined(STATEFUL[name], paid=paid, **modules)

    run(f := fresh())
    assert not run(f, 20).flags and not run(fresh(), 24).flags and meter.count == 24


def test_a_counter_may_be_reset_or_used_elsewhere(run):
    run(f := Counted())
    f(torch.zeros(3, 1))
    f.calls.clear()
    run(f, 20)
    assert len(f.X) == 4


@pytest.mark.parametrize(
    ("edit", "cost"),
    [
        ('\n\ndef f(x):\n """Words."""\n # More.\n other = paid(x)\n return (\n other)', 0),
        ("def f(X):\n print(end='')\n return paid(X)", 2),
        ("f = lambda X: (paid(X) + 0.1) - 0.1", 6),
    ],
)
def test_a_harmless_edit_costs_a_few_values_once(edit, cost, run, meter):
    first = run(defined("def f(X):\n y = paid(X)\n return y", paid=paid))
    for _ in range(2):
        assert run(defined(edit, paid=paid)).Y.equal(first.Y) and meter.count == 16 + cost


SCRIPT = """
import os, sys
from averaging import Averaging, wave
import pn_torch as pn

path, log = sys.argv[1:]
calls, tags = [], {"a", "b", "c"}

def f(X):
    calls.append(len(tags))
    with open(log, "a") as file:
        file.write("x" * len(X))
    if os.path.getsize(log) == 6:
        os._exit(9)
    import colorsys
    return wave(X)

assert not pn.Study(Averaging(), 12, path).run(f).flags
"""


def test_a_new_process_pays_nothing_twice_after_a_kill(path):
    log = path.with_name("log")
    for seed, status in enumerate([9, 0]):
        paths = os.pathsep.join([str(TESTS), str(Path(pn.__file__).parents[1])])
        env = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", SCRIPT, path, log]
        assert subprocess.run(command, env=env).returncode == status
    assert len(log.read_text()) == 12 + 1  # the call that was killed


def noisy(scale, seed, edited=False):
    rng = np.random.default_rng(seed)

    def f(X):
        return scale * paid(X) + 0.002 * torch.as_tensor(rng.standard_normal(len(X)))

    return (lambda X: f(X)) if edited else f


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_told_from_a_change(run, meter, seed):
    run(noisy(1, seed))
    assert not run(noisy(1, seed + 10)).flags and meter.count == 16
    with pytest.raises(pn.JournalError, match="noise does not explain"):
        run(noisy(1.5, seed + 20))
    assert "agree" in run(noisy(1, seed + 30, edited=True)).flags[0]


def test_each_fidelity_has_its_own_function(path, meter):
    def run(*functions):
        with ThreadPoolExecutor(2) as pool:
            return pn.Study(Averaging(costs=(1.0, 2.0)), 24, path).run(functions, pool)

    run(torch.sin, paid)
    for functions in [(torch.cos, paid), (paid, torch.sin)]:
        with pytest.raises(pn.JournalError, match="Simulator 0 has changed"):
            run(*functions)
    meter.count = 0
    assert "Simulator 0" in run(lambda X: X.sin(), paid).flags[0] and meter.count == 0
    with pytest.raises(pn.JournalError, match="Simulator 1 has changed"):
        run(torch.sin, torch.sin)


@pytest.mark.parametrize("kind", ["integral", "fidelities", "evidence"])
def test_a_journal_of_format_1_is_compared_by_its_values(kind, path):
    call, functions, _ = RUNS[kind]
    shutil.copy(stored := TESTS / "data" / f"journal_v1_{kind}.jsonl", path)
    with pytest.raises(pn.JournalError, match="Nothing says which function"):
        call([*functions[:-1], lambda X: 1.001 * functions[-1](X)], path=path)
    assert path.read_bytes() == stored.read_bytes()


def test_values_that_were_told_in_another_process_are_compared(path):
    study = pn.Study(Averaging(), 12, path)
    for trial in study.ask(8):
        study.tell(trial.id, float(f"{wave(trial.x):.6g}"))
    with pytest.raises(pn.JournalError):
        pn.Study(Averaging(), path=path).run(torch.sin)
    answer(study, study.ask(1))
    assert len(pn.Study(Averaging(), path=path).run(f := Counted()).X) == 12 and len(f.X) == 3 + 2


def test_a_likelihood_of_zero_is_compared_like_any_value(path):
    class OfLogs(Averaging):
        log_values = True

    def run(f):
        return pn.Study(OfLogs(), 16, path).run(f, recheck=16)

    run(lambda X: (-X).where(X < 0.5, -math.inf))
    run(lambda X: (0 - X).where(X < 0.5, -math.inf))
    for edge in (0.4, 0.6):
        with pytest.raises(pn.JournalError, match="-inf"):
            run(lambda X, edge=edge: (-X).where(X < edge, -math.inf))


def test_a_failure_that_is_caught_proves_nothing(run):
    run(wave)
    assert "1 of the 16" in run(Counted(at=1, error=OSError()), catch=OSError).flags[0]
    with pytest.raises(pn.JournalError, match="now fails"):
        run(lambda X: 1 / 0, catch=ZeroDivisionError)


def test_a_variable_that_is_read_by_its_text_counts(run):
    run(defined("f = lambda X: eval('C * X')", C=1))
    with pytest.raises(pn.JournalError):
        run(defined("f = lambda X: eval('C * X')", C=2))


def test_a_fingerprint_of_too_much_gives_up():
    endless = functools.reduce(lambda inner, i: [inner, i], range(100), [])
    for held in (endless, list(range(20_000)), (x for x in "ab")):
        assert Fingerprint(lambda X, held=held: X).summary(()).whole is None


def test_a_table_that_was_saved_with_five_digits_resumes_only_its_own_function():
    square = pn.Uniform([10, 500], [15, 520])
    exact = square.sample(12, seed=0)
    X, Y = (
        [[float(f"{x:.5g}") for x in row] for row in t.tolist()]
        for t in (exact, exact.prod(-1, True))
    )
    earlier = pn.integrate_data(X, Y, square)
    assert len(pn.integrate(lambda X: X.prod(-1), square, 14, resume=earlier).X) == 14
    with pytest.raises(pn.JournalError, match="different function"):
        pn.integrate(lambda X: 1.005 * X.prod(-1), square, 14, resume=earlier)
