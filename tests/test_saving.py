"""``result.save`` and ``pn.load``."""

import copy
import errno
import json
import math
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from averaging import Averaging
from gpytorch.kernels import PeriodicKernel, RBFKernel
from torch.testing import assert_close

import pn_torch as pn
from pn_torch import quantities as Q
from pn_torch.methods.dense import Integration
from pn_torch.methods.lattice import WithLattices
from pn_torch.saving.file import read, write

LINE, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], 1)
SAMPLE = Path(__file__).parent / "data" / "result_v1.json"
T = torch.linspace(0.02, 0.98, 14, dtype=torch.float64)
NODES = SQUARE.sample(20, 0, "sobol")


def wave(X):
    return (3 * X.sum(-1)).sin() + 2


def noise(*shape):
    return 0.01 * torch.randn(*shape, dtype=torch.float64)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.json"


@pytest.fixture
def again(path):
    """Saves a result and loads it, with any search an error."""

    def search(*args, **options):
        raise AssertionError("The parameters were searched for again.")

    def loaded(result, **passed):
        result.save(path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pn_torch.inference.record.fit", search)
            return pn.load(path, **passed)

    return loaded


def check_same(loaded, result):
    def numbers(own):
        found = [own.mean, *own.interval(0.9), own.covariance, own.X, own.Y]
        if own.posterior is not None and len(own.X):
            X = result.X[:3, : own.posterior.dim].lerp(result.X[1:4, : own.posterior.dim], 0.4)
            found += [own.predict(X).mean, own.predict(X).stddev]
        return [t.detach() for t in found]

    assert_close(numbers(loaded), numbers(result), rtol=1e-7, atol=1e-13, equal_nan=True)
    assert repr(loaded) == repr(result)
    for key in ("names", "outputs", "labels", "flags", "converged", "reason", "origin"):
        assert getattr(loaded, key) == getattr(result, key), key
    assert loaded.diagnostics.get("kernels") == result.diagnostics.get("kernels")
    assert {*result.diagnostics, "saved"} == {*loaded.diagnostics}


def on_sequence(f, measure):
    return pn.Study(WithLattices(Integration(measure, 3), 64), 600).run(f, progress=False)


def unfinished():
    study = pn.Study(SQUARE, 16)
    first, _, *rest = study.ask(10)
    study.fail(first.id, "The mesh broke.")
    for trial in rest:
        study.tell(trial.id, wave(trial.x).float(), Yvar=1e-6)
    return study.result()


def labelled():
    X = pd.DataFrame(NODES.numpy(), columns=["Größe", "温度"])
    Y = pd.DataFrame({"array": wave(NODES), "__type": NODES[:, 0].exp(), "same \ud83d": 1.0})
    return pn.integrate_data(X, Y, SQUARE)


RESULTS = {
    "a jump": lambda: pn.integrate(lambda X: X + (X > 0.3), LINE, 24),
    "a tolerance": lambda: pn.integrate(wave, LINE, 64, rtol=1e-3, version="2"),
    "a tail": lambda: pn.integrate(lambda X: X**1.5, scipy.stats.lognorm(0.5), 16),
    "a peak": lambda: pn.integrate_data(NODES, (-9 * NODES.square().sum(-1)).exp(), SQUARE),
    "lattices": lambda: on_sequence(wave, SQUARE),
    "a net": lambda: on_sequence(lambda X: (X - 0.4).abs().sum(-1), SQUARE),
    "infinite limits": lambda: pn.integrate(lambda X: (-X).exp(), pn.Lebesgue(0, math.inf), 16),
    "pending and failed trials": unfinished,
    "no values": lambda: pn.Study(LINE, 8).result(),
    "names and a constant": labelled,
    "many outputs": lambda: pn.integrate_data(T, torch.outer(T, torch.arange(40.0)).sin(), LINE),
    "noise": lambda: pn.integrate_data(T, T.exp() + noise(14), LINE, 1e-5, learn_noise=np.True_),
    "full Bayes": lambda: pn.integrate_data(T, T.sqrt(), LINE, calibration="full_bayes", degree=1),
    "a gradient": lambda: pn.integrate(lambda X: X * torch.ones(1).requires_grad_(), LINE, 8),
    "functionals": lambda: pn.integrate_data(
        NODES,
        torch.stack([wave(NODES), NODES[:, 0].exp()], -1),
        [SQUARE, pn.Integral(LINE, 1, [0], [0.2, 0.7]) - 2 * pn.Evaluation([[0.5, 0.5]], 0)],
    ),
    "propagate": lambda: pn.propagate(wave, {"x": LINE}, Q.Probability(below=2.5), 12),
    "quantities": lambda: pn.integrate_data(T, T**2, LINE).estimate([Q.StdDev(), Q.Quantile(0.9)]),
    "the mean": lambda: pn.propagate(wave, pn.Lebesgue(0, 2), Q.StdDev(), 8).estimate(Q.Mean()),
    "fidelities": lambda: pn.integrate_multi_fidelity(
        [wave, lambda X: 2 * wave(X) + X[:, 0]], LINE, [1, 4], 40
    ),
    "tables of fidelities": lambda: pn.integrate_multi_fidelity_data(
        [(T, T.exp()), (T[::3], 2 * T[::3].exp() + T[::3] ** 2), (T[:2], T[:2])], LINE
    ),
    "levels": lambda: pn.integrate_multilevel([(T, T.exp()), (T, T.sin() / 9)], LINE),
    "evidence": lambda: pn.log_evidence(
        lambda X: (-4 * X**2).masked_fill(X > 0.4, -math.inf), pn.Gaussian(0, 1), 20
    ),
    "WSABI": lambda: pn.log_evidence(lambda X: -(X**2), LINE, 10, warp="square root"),
}


@pytest.mark.parametrize("case", RESULTS)
def test_a_loaded_result_is_the_first(case, again):
    result = RESULTS[case]()
    check_same(again(result), result)


def test_a_long_table_is_thinned_as_it_was(again, monkeypatch):
    sizes = {"group._FITTED": 24, "group._RANKED": 48, "inference._CENTRES": 96}
    sizes["inference._SOLVED"] = 512
    for name, size in sizes.items():
        monkeypatch.setattr(f"pn_torch.methods.dense.{name}", size)
    X = LINE.sample(1100, 0)
    result = pn.integrate_data(X, wave(X) + noise(1100), LINE, 1e-4)
    assert "regression" in result.method
    check_same(again(result), result)


@pytest.fixture(scope="module")
def run():
    return pn.integrate(lambda X: wave(X).float(), {"a": LINE, "b": LINE}, 16, version="1")


def test_it_estimates_draws_and_designs_as_the_first(run, again):
    def answers(result):
        acqf = pn.qBPN(result.model, result.measure)
        quantile = result.estimate(Q.Quantile(0.9))
        return [*quantile.interval(), result.paths(NODES, 3), result.weights, acqf(NODES[:, None])]

    assert_close(answers(again(run)), answers(run))


def test_it_resumes_as_the_first(run, again):
    def resumed(result):
        seen = []
        more = pn.integrate(
            lambda X: seen.append(len(X)) or wave(X).float(), SQUARE, 20, resume=result, version="1"
        )
        assert sum(seen) == 4
        return more.X, more.mean, more.stddev

    assert_close(resumed(again(run)), resumed(run))


def test_a_loaded_or_copied_result_is_saved_again(run, again):
    for twin in (again(run), copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
        check_same(again(twin), run)
    with torch.inference_mode():
        assert_close(again(run).mean, run.mean)


class Triangle(pn.Measure):
    dim, bounds = 1, torch.tensor([[0.0], [1.0]], dtype=torch.float64)

    def __init__(self, power=0.5):
        self.power = power

    def from_unit(self, U):
        return U**self.power


def test_a_measure_of_the_users_is_passed_and_checked(again, path):
    result = pn.integrate_data(T, T.exp(), {"x": Triangle()})
    check_same(again(result, measure=Triangle()), result)
    with pytest.raises(ValueError, match=r"the measure .*Triangle.*load\(path, measure=\.\.\.\)"):
        pn.load(path)
    with pytest.raises(ValueError, match="made with the measure .*Triangle.*, but measure= is"):
        pn.load(path, measure=Triangle(0.6))
    with pytest.raises(ValueError, match=r"on \('x',\), but measure= is on \('y',\)"):
        pn.load(path, measure={"y": Triangle()})


def test_limits_that_are_functions_are_passed_and_checked(again, path):
    wedge = pn.Lebesgue([0, 0], [1, lambda x: x])
    result = pn.integrate(wave, wedge, 16)
    check_same(again(result, measure=wedge), result)
    with pytest.raises(ValueError, match=r"Lebesgue\(.*<lambda>.*measure=\.\.\."):
        pn.load(path)
    with pytest.raises(ValueError, match="with other draws or mass"):
        pn.load(path, measure=pn.Lebesgue([0, 0], [1, lambda x: x**2]))


def test_a_list_with_a_measure_of_the_users_is_passed(again, path):
    wanted = [LINE, pn.Evaluation([0.5]), Triangle()]
    result = pn.integrate_data(T, T.exp(), wanted)
    check_same(again(result, measure=wanted), result)
    with pytest.raises(ValueError, match=r"in 2 integral\(s\), but measure= is in 1"):
        pn.load(path, measure=Triangle())


def periodic(period):
    kernel = PeriodicKernel()
    kernel.period_length = period
    return kernel


def test_a_kernel_is_passed_and_checked(again, path):
    families = [pn.families.Nugget, periodic(0.5)]
    result = pn.integrate_data(T, (4 * math.pi * T).sin(), LINE, families=families)
    assert "PeriodicKernel" in result.diagnostics["kernels"][0]
    for given in (families, periodic(0.5)):
        check_same(again(result, families=given), result)
    with pytest.raises(ValueError, match=r"families PeriodicKernel.*load\(path, families=\.\.\.\)"):
        pn.load(path)
    with pytest.raises(ValueError, match="PeriodicKernel, but families= is RBFKernel"):
        pn.load(path, families=[RBFKernel()])
    with pytest.raises(ValueError, match="'PeriodicKernel' is missing or has another covariance"):
        pn.load(path, families=[periodic(0.7)])


def decay(rate):
    class Decay(pn.families.Family):
        parameters = 1

        def trend(self, X, parameters):
            return (-rate * parameters[0].exp() * X).exp()

    return Decay


def test_a_family_is_passed_and_checked(again, path):
    result = pn.integrate_data(T, (-8 * T).exp() + T**2, LINE, families=[decay(3)])
    check_same(again(result, families=[decay(3)]), result)
    with pytest.raises(ValueError, match="with Decay' is missing or has another covariance"):
        pn.load(path, families=[decay(4)])


class Moment(Q.Quantity):
    def __init__(self, power):
        self.power = power

    def of(self, values, weights):
        return values**self.power @ weights


def test_a_quantity_is_passed_and_checked(again, path):
    result = pn.integrate_data(T, T.exp(), LINE).estimate([Q.StdDev(), Moment(3)])
    check_same(again(result, quantity=Moment(3)), result)
    with pytest.raises(ValueError, match=r"quantity Moment.*load\(path, quantity=\.\.\.\)"):
        pn.load(path)
    with pytest.raises(ValueError, match="Moment, but quantity= is one that gives other numbers"):
        pn.load(path, quantity=Moment(4))
    with pytest.raises(ValueError, match="but quantity= is 90% quantile"):
        pn.load(path, quantity=[Q.Quantile(0.9), Moment(3)])


def test_what_was_not_part_of_a_result_is_refused(run, path):
    run.save(path)
    for passed in ({"measure": pn.Uniform([0, 0], 2)}, {"families": [RBFKernel()]}):
        with pytest.raises(ValueError, match=f"but {next(iter(passed))}= is"):
            pn.load(path, **passed)


def test_what_cannot_be_saved_says_what_to_do(run, path):
    refused = {
        "state_dict": pn.integrate_model(pn.FunctionalGP(T, T), LINE),
        "Save the result that made it": run.predict(NODES),
        "Save the whole result": RESULTS["levels"]().diagnostics["levels"][0],
        "the study's journal": pn.Study(Averaging(), 4).run(wave),
    }
    for advice, result in refused.items():
        with pytest.raises(ValueError, match=advice):
            result.save(path)
    assert not list(path.parent.iterdir())


def test_the_file_of_version_1_opens():
    result = pn.load(SAMPLE)
    saved, truth = result.diagnostics["saved"], math.exp(1 / 8) * (1 - math.cos(2)) / 2
    assert saved["mean"].tolist() == [0.8023532998221324]
    assert (result.names, result.outputs) == (("Höhe", "angle"), ("lift",))
    assert result.X.shape == (24, 2) and result.reason == "spent the budget"
    assert result.Y[:, 0].allclose(result.X[:, 0] * result.X[:, 1].sin())
    assert result.origin[0]["version"] == "1"
    assert result.mean.item() == pytest.approx(truth, rel=0.02)
    assert result.predict([[1.0, 1.0]]).mean.item() == pytest.approx(math.sin(1), rel=0.02)


@pytest.mark.parametrize(
    ("kind", "truth"),
    [
        ("functionals", [math.e - 1, 2 * math.exp(0.5)]),
        ("fidelities", [2 * math.exp(0.9) + 0.9, 0.5]),
        ("evidence", [-math.log(3)]),
    ],
)
def test_other_kinds_of_version_1_open(kind, truth):
    result = pn.load(SAMPLE.with_stem(f"result_v1_{kind}"))
    for mean in (result.mean, result.diagnostics["saved"]["mean"]):
        assert mean.tolist() == pytest.approx(truth, rel=0.03)


def test_what_a_newer_release_added_asks_for_an_upgrade(path):
    content = read(SAMPLE)
    write(path, content | {"release": "9.0", "measures": [{"form": {"kind": "Torus"}}]})
    with pytest.raises(ValueError, match="saved by pn_torch 9.0.*Torus.*upgrade"):
        pn.load(path)


def test_a_kernel_that_another_release_read_otherwise_is_searched_anew(path):
    result = pn.integrate_data(T, T.exp(), LINE, families=[RBFKernel()])
    result.save(path)
    content = read(path)
    content["fits"][0]["ranking"][0]["covariances"] *= 2
    write(path, content | {"release": "0.0"})
    assert_close(pn.load(path, families=[RBFKernel()]).mean, result.mean)


@pytest.mark.parametrize("change", ["name", "theta"])
def test_families_that_a_release_no_longer_has_are_searched_anew(run, path, change):
    run.save(path)
    content = read(path)
    for entry in content["fits"][0]["ranking"] + content["fits"][0]["members"]:
        entry.update({"name": "Gone"} if change == "name" else {"theta": entry["theta"] - 3})
    write(path, content)
    loaded = pn.load(path)
    assert not loaded.flags[len(run.flags) :]
    assert (loaded.mean - run.mean).abs() < run.stddev / 10


def test_other_numbers_than_those_saved_bring_a_caution(run, path):
    own = run.distribution
    replace(run, distribution=replace(own, center=own.center + 1)).save(path)
    loaded = pn.load(path)
    assert_close([loaded.mean, loaded.diagnostics["saved"]["mean"]], [run.mean, run.mean + 1])
    assert f"pn_torch {pn.__version__} saved {f'{run.mean.item() + 1}'[:3]}" in loaded.flags[-1]


def test_a_failed_save_leaves_the_file_that_was_there(run, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left.*result.json"):
        run.save(path)
    assert path.read_text() == "earlier" and list(path.parent.iterdir()) == [path]
    with pytest.raises(FileNotFoundError, match="missing.result.json"):
        run.save(path.parent / "missing" / "result.json")


def test_a_link_and_permissions_stay_and_a_folder_is_refused(run, path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    run.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_close(pn.load(path).mean, run.mean)
    with pytest.raises(OSError, match="is not a file"):
        run.save(path.parent)


def test_a_journal_is_neither_loaded_nor_overwritten(run, path):
    pn.Study(LINE, 8, path)
    journal = path.read_bytes()
    with pytest.raises(ValueError, match=r"is a study's journal.*pn\.Study"):
        pn.load(path)
    with pytest.raises(ValueError, match="is a study's journal, which was left"):
        run.save(path)
    assert path.read_bytes() == journal


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_files_are_refused_unread(path):
    mark = path.with_name("mark")
    for content in (b"", b"x,y\n1,2\n", b'{"mean": 1}', pickle.dumps(Marks(mark))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="was not written by result.save"):
            pn.load(path)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged: it is cut short"),
        (lambda text: text.replace('"seed": 0', '"seed": 1'), "damaged: its checksum is wrong"),
        (lambda text: text.replace('"checksum"', '"check"'), "damaged: it lacks 'checksum'"),
        (lambda text: text.replace('"result": ', '"result": ' + "[" * 10**5), "damaged"),
        (lambda text: text.replace('"version": 1,', '"version": 2,'), "version 2.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(path, edit, message):
    path.write_text(edit(SAMPLE.read_text()))
    with pytest.raises(ValueError, match=message):
        pn.load(path)


def test_a_file_is_strict_json_whose_layout_is_free(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON.")

    labelled().save(path)
    whole = json.loads(path.read_bytes(), parse_constant=refuse)
    assert whole["result"]["answers"][0]["numbers"]["upper"]["array"][-1] == "inf"
    moved = {key: whole[key] for key in reversed(whole)}
    moved["result"] = dict(sorted(whole["result"].items()))
    path.write_text(json.dumps(moved, indent=2), "utf-16", newline="\r\n")
    assert pn.load(path).names == ("Größe", "温度")
