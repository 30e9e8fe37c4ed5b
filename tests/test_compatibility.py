"""Files that version 0.1 wrote. Every later version must read them, so never write them anew."""

import json
import shutil
from pathlib import Path

import pytest
import scipy.stats
import torch

import pn_torch as pn

DATA = Path(__file__).parent / "data"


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


def test_a_state_dict_gives_the_same_posterior():
    saved = json.loads((DATA / "state_dict_v1.json").read_text())
    model = pn.FunctionalGP(saved["X"], saved["Y"], learn_noise=True)
    state = saved["state_dict"].items()
    model.load_state_dict({key: torch.tensor(value, dtype=torch.float64) for key, value in state})
    result = pn.integrate_model(model, pn.Uniform([0, 0], 1))
    assert result.mean.item() == pytest.approx(saved["mean"], rel=1e-9)
    assert result.variance.item() == pytest.approx(saved["variance"], rel=1e-6)
