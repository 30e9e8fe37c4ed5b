"""Stored values belong to one function."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
import torch
from averaging import Averaging, Counted, answer, wave
from botorch.models import SingleTaskGP
from stored import RUNS

import pn_torch as pn

PATIENCE = 60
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


def reading_files(folder, how):
    """A function whose factor is in a file that it does not name in full, and how to set that."""
    file = folder / "k.txt"
    file.write_text("1")
    read = {
        "join": lambda: Path(os.path.join(str(folder), "k.txt")).read_text(),
        "slash": lambda: (folder / "k.txt").read_text(),
        "shell": lambda: subprocess.check_output("cat k.txt", shell=True, cwd=folder),
        "handle": lambda handle=file.open("rb", 0): handle.seek(0) or handle.read(),  # noqa: B008
        "edited": lambda: file.write_text(text := file.read_text() + " ") and text,
    }[how]
    return lambda X: float(read()) * X, lambda k: file.write_text(str(k))


def reading_modules(_, how):
    constants = types.ModuleType("wave" if how == "named as a standard one" else "constants")
    constants.K, name = 1, "k"
    f = {
        "argument": lambda X: (lambda module: module.K * X)(constants),
        "getattr": lambda X: getattr(constants, name.upper()) * X,
        "named as a standard one": defined("f = lambda X: wave.K * X", wave=constants),
    }[how]
    return f, functools.partial(setattr, constants, "K")


WHERE = {
    **dict.fromkeys(["join", "slash", "shell", "handle", "edited"], reading_files),
    **dict.fromkeys(["argument", "getattr", "named as a standard one"], reading_modules),
}


@pytest.mark.parametrize("how", WHERE)
def test_a_constant_counts_wherever_it_is(how, run, tmp_path):
    f, change = WHERE[how](tmp_path, how)
    first, again = run(f), run(f)
    assert again.Y.equal(first.Y) and not again.flags
    change(1.0001)
    with pytest.raises(pn.JournalError, match="different function.*stored value.*recheck=0"):
        run(f)
    change(1)
    assert run(f, 20).Y[:16].equal(first.Y)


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


@pytest.mark.parametrize(("stored", "again"), [(1, 1), (4, 2), (12, 4), (200, 6)])
def test_a_few_values_are_computed_again_on_every_resume(run, stored, again):
    run(f := Counted(), stored)
    for resumes in (1, 2):
        assert not run(f, stored).flags and len(f.X) == stored + resumes * again


def test_only_the_users_word_spares_them(run):
    run(wave, version="3")
    for options, count in [
        ({"version": "3"}, 0),
        ({"version": 3, "recheck": 7}, 7),
        ({"version": 3}, 0),
        ({"version": "4"}, 10),
        ({"version": "4"}, 0),
        ({"recheck": 0}, 0),
        ({"version": "4"}, 5),  # the run before might have added another function's values
    ]:
        run(f := Counted(), **options)
        assert f.attempts == count, options
    with pytest.raises(pn.JournalError, match="different function"):
        run(torch.sin, version="5")


@pytest.mark.parametrize("kind", RUNS)
def test_every_entry_point_takes_a_version(kind, path):
    call, functions, _ = RUNS[kind]
    first = call(functions, path=path, version="3")
    # What a result keeps of its functions must survive a file.
    loaded = replace(first, origin=json.loads(json.dumps(first.origin)))
    for options in ({"path": path}, {"resume": loaded}):
        counted = [Counted(f) for f in functions]
        assert call(counted, version="3", **options).Y.equal(first.Y)
        assert not any(f.attempts for f in counted)
    call(counted, path=path, recheck=3)
    assert all(f.attempts == 3 for f in counted)


@pytest.mark.parametrize("version", [1.5, ["a", "b"], {"a": 1}])
def test_a_bad_version_is_refused(version):
    with pytest.raises(ValueError, match="version must be a string"):
        pn.Study(Averaging(), 4).run(pytest.fail, version=version)


def test_a_plain_run_never_looks_inside_the_function(path):
    looks = []

    class Watched:
        def __getattribute__(self, name):
            looks.append(name)
            return object.__getattribute__(self, name)

        def __call__(self, X):
            return wave(X)

    held = Watched()
    result = pn.Study(Averaging(), 8).run(lambda X: held(X))
    assert result.origin == {0: {}}
    pn.Study(Averaging(), 8, path).run(lambda X: held(X))  # a journal reads only f's own code
    assert not looks
    pn.Study(Averaging(), 8).run(held)
    assert set(looks) <= {"__class__"}


def test_a_journal_holds_no_data_of_the_function(path):
    visits = {"patient 4711": 0}

    def f(X):
        visits["patient 4711"] += 1
        return wave(X)

    for budget in (8, 12):
        result = pn.Study(Averaging(), budget, path).run(f)
    assert not any(word in path.read_text() + str(result.origin) for word in ("patient", "visits"))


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
        assert "12 of the 64 values were computed again" in run(f).flags[0]
    with pytest.raises(pn.JournalError, match=f"at x = .{x}"):
        run(f, recheck=64)
    assert not run(wave, recheck=64).flags and not run(wave).flags


@pytest.mark.parametrize(
    ("edit", "again"),
    [
        ('\n\ndef f(x):\n """Words."""\n # More.\n other = paid(x)\n return (\n other)', 5),
        ("def f(X):\n print(end='')\n return paid(X)", 10),
    ],
)
def test_an_edit_of_the_code_doubles_the_check_once(edit, again, path):
    def run(text):
        paid = Counted()
        result = pn.Study(Averaging(), 16, path).run(defined(text, paid=paid))
        return paid.attempts, bool(result.flags)

    run("def f(X):\n y = paid(X)\n return y")
    assert [run(edit), run(edit)] == [(again, again > 5), (5, again > 5)]


SCRIPT = """
import os, sys
from averaging import Averaging, wave
import pn_torch as pn

path, log = sys.argv[1:]

def f(X):
    with open(log, "a") as file:
        file.write("x" * len(X))
    if os.path.getsize(log) == 10 and "a" in {"a", "b", "c", "d"}:
        os._exit(9)
    return wave(X)

assert not pn.Study(Averaging(), 12, path).run(f).flags
"""


def test_a_new_process_sees_no_edit_after_a_kill(path):
    log = path.with_name("log")
    for seed, status in enumerate([9, 0]):
        paths = os.pathsep.join([str(TESTS), str(Path(pn.__file__).parents[1])])
        env = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", SCRIPT, path, log]
        assert subprocess.run(command, env=env).returncode == status
    assert len(log.read_text()) == 12 + 1 + 3  # with the call that was killed, and the check


NOISES = {
    "normal": lambda x, rng: x + 0.1 * rng.normal(size=len(x)),
    "growing": lambda x, rng: np.exp(6 * x) * rng.gamma(2, 0.5, len(x)),
    "heavy": lambda x, rng: rng.standard_cauchy(len(x)),
    "in part": lambda x, rng: x + (x > 0.6) * rng.normal(size=len(x)),
    "counts": lambda x, rng: rng.poisson(3, len(x)),
    "0 or 1": lambda x, rng: rng.random(len(x)) < 0.2,
    "rounded": lambda x, rng: (x + 0.05 * rng.normal(size=len(x))).round(1),
    "in one output": lambda x, rng: np.stack([x, rng.normal(size=len(x))], -1),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_that_was_not_declared_resumes(name):
    rng = np.random.default_rng(0)
    f = Counted(lambda X: NOISES[name](X[:, 0].numpy(), rng))
    for seed in range(20):
        first = pn.Study(Averaging(seed=seed), 64).run(f)
        again = pn.Study(Averaging(seed=seed), 64).run(f, resume=first)
        assert again.Y.equal(first.Y) and not again.flags
    assert len(f.X) <= 20 * (64 + 18)


def test_declared_noise_may_be_too_rare_to_show_again():
    class Noisy(Averaging):
        noisy = True

    first = pn.Study(Noisy(), 16).run(lambda X: X > 0.95)
    assert first.Y.sum() == 1
    assert pn.Study(Noisy(), 16).run(lambda X: 0 * X, resume=first).Y.equal(first.Y)
    with pytest.raises(pn.JournalError, match="different function"):
        pn.Study(Noisy(), 16).run(lambda X: 2 * (X > 0.95), resume=first)


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_told_from_a_change(run, seed):
    rng = np.random.default_rng(seed)

    def noisy(scale):
        return lambda X: scale * wave(X) + 0.002 * torch.as_tensor(rng.standard_normal(len(X)))

    run(noisy(1))
    assert not run(noisy(1)).flags
    with pytest.raises(pn.JournalError, match="noise does not explain"):
        run(noisy(1.5))


def stepped_together(X):
    """The solver's steps, and so its errors, depend on the whole batch."""
    rates = 8 * X[:, 0].numpy()
    return scipy.integrate.solve_ivp(lambda _, y: rates * y, (0, 1), np.ones(len(X))).y[:, -1]


def seeded(X):
    return wave(X) + torch.as_tensor(np.random.default_rng(0).normal(size=len(X)))


@pytest.mark.parametrize("f", [stepped_together, seeded])
def test_values_that_depend_on_their_batch_resume(f, run):
    assert run(f, 64).Y.equal(run(f, 64).Y)


def test_each_fidelity_has_its_own_function(path):
    def run(*functions, **options):
        with ThreadPoolExecutor(2) as pool:
            return pn.Study(Averaging(costs=(1.0, 2.0)), 24, path).run(functions, pool, **options)

    run(torch.sin, wave, version=["a", "b"])
    with pytest.raises(pn.JournalError, match="Simulator 0 gives"):
        run(torch.cos, wave)
    with pytest.raises(pn.JournalError, match="Simulator 1 gives"):
        run(torch.sin, torch.sin)
    result = run(low := Counted(torch.sin), high := Counted(), version=["c", "b"])
    assert "Simulator 0 has changed its version" in result.flags[0]
    assert (low.attempts, high.attempts) == (4, 0)


@pytest.mark.parametrize("source", ["journal", "resume", "resume with a new journal"])
def test_free_workers_start_on_new_nodes_beside_the_check(source, path):
    first = pn.Study(Averaging(), 6, path if source == "journal" else None).run(wave)
    together = threading.Barrier(2 + 4, timeout=PATIENCE)
    study = pn.Study(Averaging(), 10, None if source == "resume" else path)
    before, resume = study.X, None if source == "journal" else first

    def run(scale):
        f = Counted(lambda X: scale * wave(X))

        def meeting(X):
            value = f(X)
            if f.attempts <= 6:
                together.wait()
            return value

        with ThreadPoolExecutor(6) as pool:
            return study.run(meeting, pool, resume=resume, recheck=2), f

    content = path.exists() and path.read_bytes()
    with pytest.raises(pn.JournalError, match="different function"):
        run(2)
    assert study.X.equal(before) and not study.pending
    assert content == (path.exists() and path.read_bytes())
    result, f = run(1)
    assert result.Y.equal(pn.Study(Averaging(), 10).run(wave, resume=first).Y) and len(f.X) == 6


def test_resume_keeps_the_noise_and_the_rounding_of_the_values():
    line, rng = pn.Uniform(0, 1), np.random.default_rng(0)

    def f(X):
        return (X + 0.3 * torch.as_tensor(rng.normal(size=X.shape))).float()

    study = pn.Study(line, 12)
    for trial in study.ask(12):
        study.tell(trial.id, f(trial.x), Yvar=0.09)
    told = study.result()
    for first in (told, pn.integrate_data(told.X, told.Y.float(), line, Yvar=0.09)):
        again = pn.integrate(f, line, 12, resume=first)
        torch.testing.assert_close(again.interval(), told.interval())
        assert again.origin[0]["precision"] == torch.finfo(torch.float32).eps


@pytest.mark.parametrize("outputs", [1, 2])
def test_resume_keeps_the_noise_of_a_list_and_of_a_model(outputs):
    line, rng = pn.Uniform(0, 1), np.random.default_rng(0)

    def f(X):
        return X + 0.3 * torch.as_tensor(rng.normal(size=(len(X), outputs)))

    X = line.sample(12, seed=0)
    told = pn.integrate_data(X, f(X), line, Yvar=0.09)
    stock = SingleTaskGP(X, told.Y, torch.full_like(told.Y, 0.09))
    models = pn.FunctionalGP(X, told.Y, 0.09), told.model, stock
    listed = pn.integrate_data(X, told.Y, [line], Yvar=0.09)
    for first in listed, *(pn.integrate_model(model, line) for model in models):
        again = pn.integrate(f, line, 12, resume=first)
        torch.testing.assert_close(again.interval(), told.interval())


def test_resume_keeps_the_noise_of_each_fidelity():
    X, line = torch.linspace(0, 1, 5, dtype=torch.float64), pn.Uniform(0, 1)
    first = pn.integrate_multi_fidelity_data([(X, X), (X[::2], X[::2], [1, 2, 3])], line)
    study = pn.Study(Averaging(costs=(1.0, 2.0)), 11)
    history = study.run([torch.clone] * 2, resume=first).diagnostics["history"]
    assert history.Yvar.flatten().tolist() == [0] * 5 + [1, 2, 3]


def test_rounded_values_among_whole_ones_are_no_other_function(path):
    study = pn.Study(Averaging(), 12, path)
    study.add([0.0, 1.0], [1.0, 2.718])
    first = study.run(torch.exp)
    assert study.run(torch.exp, recheck=12).Y.equal(first.Y)


@pytest.mark.parametrize("kind", ["integral", "fidelities", "evidence"])
def test_a_journal_of_format_1_is_compared_by_its_values(kind, path):
    call, functions, _ = RUNS[kind]
    shutil.copy(stored := TESTS / "data" / f"journal_v1_{kind}.jsonl", path)
    with pytest.raises(pn.JournalError, match="different function"):
        call([*functions[:-1], lambda X: 1.001 * functions[-1](X)], path=path)
    assert path.read_bytes() == stored.read_bytes()


def test_values_that_were_told_in_another_process_are_compared(path):
    study = pn.Study(Averaging(), 12, path)
    for trial in study.ask(8):
        study.tell(trial.id, float(f"{wave(trial.x):.6g}"))
    with pytest.raises(pn.JournalError):
        pn.Study(Averaging(), path=path).run(torch.sin)
    answer(study, study.ask(1))
    assert len(pn.Study(Averaging(), path=path).run(f := Counted()).X) == 12 and len(f.X) == 3 + 3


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
    assert len(run(Counted(at=1, error=OSError()), catch=OSError).X) == 16
    assert len(run(lambda X: wave(X).where(X[:, 0] > 0.5, math.nan), catch=OSError).X) == 16
    with pytest.raises(pn.JournalError, match="now fails"):
        run(lambda X: 1 / 0, catch=ZeroDivisionError)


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
