"""Files that releases wrote. Every later version must read them, so never write them anew."""

import json
import shutil
from pathlib import Path

import pytest
import scipy.stats
import torch
from averaging import Counted
from ax.api.client import Client
from stored import MODELS, RUNS, STUDIES, contents, posterior

import pn_torch as pn
from pn_torch.ax import integrate_experiment

DATA = Path(__file__).parent / "data"
STATES = json.loads((DATA / "state_dicts_v1.json").read_text())


def test_a_journal_of_format_1_resumes(tmp_path):
    def f(X):
        return torch.stack([X[:, 0] + X[:, 1], X[:, 2] * X[:, 3]], -1)

    path = shutil.copy(DATA / "journal_v1.jsonl", tmp_path)
    gaussian = pn.Gaussian([0, 1], [[1, 0.5], [0.5, 2]])
    measure = pn.Product(gaussian, scipy.stats.lognorm(0.5), pn.Lebesgue(0, 2))
    study = pn.Study(measure, path=path)
    assert repr(study) == "Study(4 done, 2 pending, 1 failed, budget=8)"
    assert [trial.id for trial in study.pending] == [4, 6]
    assert study.X[0].tolist() == [0, 1, 1, 1] and study.Y.allclose(f(study.X), rtol=1e-7)
    study.tell(1, study.Y[1], Yvar=[1e-4, 0])  # refused unless the noise was read too
    planned = json.loads((DATA / "journal_v1.jsonl").read_text().splitlines()[3])["X"]
    result = study.run(f)
    assert result.X[1:].tolist() == [planned[0], *planned[2:]]
    assert result.diagnostics["failure_reasons"] == ["diverged"]
    assert Path(path).read_bytes().startswith((DATA / "journal_v1.jsonl").read_bytes())


@pytest.mark.parametrize("kind", ["integral", "fidelities", "evidence"])
def test_a_half_finished_run_of_each_kind_goes_on(kind, tmp_path):
    call, functions, truth = RUNS[kind]
    content = (DATA / f"journal_v1_{kind}.jsonl").read_bytes()
    (path := tmp_path / "run.jsonl").write_bytes(content)
    records = [json.loads(line) for line in content.splitlines()]
    nodes = [x for record in records for x in record.get("X", [])]
    told = {(*nodes[r["ids"][0]], *r["Y"][0]) for r in records if r["event"] == "tell"}
    counted = [Counted(f) for f in functions]
    result = call(counted, path=path)
    held = {tuple(row) for row in torch.cat([result.X[:, :2], result.Y], -1).tolist()}
    assert len(told) >= 12 and told < held and {tuple(x) for x in nodes} <= {r[:2] for r in held}
    # A few stored values of each function may be computed again, to see that it is the same one.
    assert sum(len(f.X) for f in counted) <= len(result.X) - len(told) + 6 * len(functions)
    assert result.mean.item() == pytest.approx(truth, abs=0.03)
    assert path.read_bytes().startswith(content)


@pytest.mark.parametrize("kind", RUNS)
def test_a_journal_of_format_2_opens_whole_and_goes_on(kind, tmp_path):
    call, functions, truth = RUNS[kind]
    content = (DATA / f"journal_v2_{kind}.jsonl").read_bytes()
    assert b'"event":"function"' in content and b'"event":"retract"' in content
    (path := tmp_path / "run.jsonl").write_bytes(content)
    before = json.loads((DATA / "journals_v2.json").read_text())[kind]
    assert contents(STUDIES[kind](path)) == before

    with pytest.raises(pn.JournalError, match="different function"):
        call([*functions[:-1], lambda X: 1.001 * functions[-1](X)], path=path)
    assert path.read_bytes() == content

    counted = [Counted(f) for f in functions]
    result = call(counted, path=path)
    after = contents(STUDIES[kind](path))
    held = list(zip(after["done"], after["Y"]))
    assert all(pair in held for pair in zip(before["done"], before["Y"]))
    assert all(trial in after["done"] for trial in before["pending"])
    assert after["failed"] == before["failed"] and not after["pending"]
    new = len(after["done"]) - len(before["done"])
    assert new <= sum(len(f.X) for f in counted) <= new + 6 * len(functions)
    assert result.mean.item() == pytest.approx(truth, abs=0.03)
    assert any("computed again" in flag for flag in result.flags) == (b'"caution"' in content)
    assert path.read_bytes().startswith(content)


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_of_each_model_gives_the_same_posterior(name):
    saved, model = STATES[name], MODELS[name]()
    state = {
        key: torch.tensor(entry["value"], dtype=getattr(torch, entry["dtype"]))
        for key, entry in saved["state_dict"].items()
    }
    model.load_state_dict(state)
    torch.testing.assert_close({key: model.state_dict()[key] for key in state}, state)
    mean, variance = posterior(model)
    if name == "LogGP":  # its constructor fits the latent values and their noise as well
        assert mean == pytest.approx(saved["mean"], abs=0.02)
    else:
        assert mean == pytest.approx(saved["mean"], rel=1e-8)
        assert variance == pytest.approx(saved["variance"], rel=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ax.*")
def test_a_saved_ax_client_goes_on():
    client = Client.load_from_json_file(str(DATA / "ax_client_v1.json"))
    trials = client.summarize()
    assert list(trials["trial_status"]) == ["COMPLETED"] * 7 + ["RUNNING"]
    assert list(trials["flux"][:7]) == pytest.approx(list((trials["a"] ** 2 + trials["b"])[:7]))
    for index, x in ({7: trials.iloc[7]} | client.get_next_trials(1)).items():
        client.complete_trial(index, {"flux": x["a"] ** 2 + x["b"]})
    assert list(client.summarize()["generation_node"]) == ["Sobol"] * 6 + ["qBPN"] * 3
    measure = pn.Product(scipy.stats.beta(2, 2), scipy.stats.beta(2, 3))
    assert integrate_experiment(client, measure).mean.item() == pytest.approx(0.7, abs=0.02)


def test_a_state_dict_gives_the_same_posterior():
    saved = json.loads((DATA / "state_dict_v1.json").read_text())
    model = pn.FunctionalGP(saved["X"], saved["Y"], learn_noise=True)
    state = saved["state_dict"].items()
    model.load_state_dict({key: torch.tensor(value, dtype=torch.float64) for key, value in state})
    result = pn.integrate_model(model, pn.Uniform([0, 0], 1))
    assert result.mean.item() == pytest.approx(saved["mean"], rel=1e-9)
    assert result.variance.item() == pytest.approx(saved["variance"], rel=1e-6)
