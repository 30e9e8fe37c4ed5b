"""Runs find noise by repeating a node, and noise never biases their mean."""

import math

import numpy as np
import pytest
import torch

import pn_torch as pn

SQUARE = pn.Uniform([0.0, 0.0], [1.0, 1.0])
GAMMA_MEAN = math.expm1(2) / 2 * math.expm1(1)


def normals(d):
    return pn.Gaussian([0.0] * d, np.eye(d))


def gamma(seed):
    random = np.random.default_rng(seed)
    return lambda X: (2 * X[:, 0] + X[:, 1]).exp() * X.new_tensor(random.gamma(2, 0.5, len(X)))


def repeated(result):
    return len(result.X) - len(result.X.unique(dim=0))


def is_noisy(result):
    return bool(result.posterior.noise.sqrt() > 0.01 * result.Y.std())


def covers(result, truth):
    lower, upper = result.interval()
    return bool(((lower <= truth) & (truth <= upper)).all())


@pytest.fixture(scope="module")
def noisy():
    return pn.integrate(gamma(0), SQUARE, 32)


def test_one_repeat_within_the_budget_shows_noise(noisy):
    assert len(noisy.X) == 32 and repeated(noisy) == 1 and is_noisy(noisy)
    assert covers(noisy, GAMMA_MEAN)


@pytest.mark.parametrize(
    ("f", "most"),
    [
        (lambda X: (3 * X[:, 0]).sin() / (1 + X[:, 1]), 0),
        (lambda X: (1e3 * X[:, 0] * X[:, 1]).sin(), 1),
        (lambda X: (X.sum(-1) > 0.8).double(), 2),
    ],
)
def test_an_exact_function_pays_little_or_nothing(f, most):
    result = pn.integrate(f, SQUARE, 32)
    assert repeated(result) == most and not is_noisy(result)


def test_jitter_in_the_last_digits_is_not_noise():
    random = np.random.default_rng(0)

    def f(X):
        return (1 + X[:, 0] + (X[:, 0] > 0.3)) * X.new_tensor(random.normal(1, 1e-6, len(X)))

    result = pn.integrate(f, pn.Uniform(0, 1), 32)
    assert repeated(result) == 1 and covers(result, 2.2) and result.stddev < 1e-3


def test_noise_survives_saving_and_resuming(noisy, tmp_path):
    noisy.save(tmp_path / "noisy.json")
    loaded = pn.load(tmp_path / "noisy.json")
    assert torch.allclose(torch.cat(loaded.interval()), torch.cat(noisy.interval()))
    more = pn.integrate(gamma(1), SQUARE, 40, resume=loaded)
    assert more.Y[:32].equal(noisy.Y) and repeated(more) == 1 and is_noisy(more)


def test_a_journal_keeps_the_repeat_and_a_script_may_add_its_table_again(noisy, tmp_path):
    f, X, Y = gamma(2), noisy.X[:16], noisy.Y[:16]
    for budget in (24, 28):
        study = pn.Study(SQUARE, budget, tmp_path / "run.jsonl")
        study.add(X, Y)
        result = study.run(f)
    assert len(result.X) == 28 and repeated(result) == 1 and is_noisy(result)


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("whole", [False, True])
def test_a_table_answers_the_trial_that_repeats_a_node(noise, whole):
    study, random, X, Y = pn.Study(SQUARE, 16), np.random.default_rng(0), [], []
    while trials := study.ask(4):
        X += [trial.x for trial in trials]
        Y += [(1e3 * t.x.prod()).sin() + noise * random.normal() for t in trials]
        rows = slice(None if whole else -len(trials), None)
        study.add(torch.stack(X[rows]), torch.stack(Y[rows]))
        assert not study.pending
    assert repeated(study) == 1 and len(study.X) == 16


def test_a_table_whose_repeats_disagree_needs_the_flag(noisy):
    with pytest.raises(ValueError, match=r"same node but have different values.*learn_noise=True"):
        pn.integrate_data(noisy.X, noisy.Y, SQUARE)
    with pytest.raises(ValueError, match="learn_noise=True"):
        pn.Study(SQUARE).add(noisy.X, noisy.Y)


def test_a_region_finds_noise_too():
    assert repeated(pn.integrate(gamma(3), pn.Lebesgue([0, 0], [1, lambda x: x]), 24)) == 1


def test_fidelities_find_noise_too():
    result = pn.integrate_multi_fidelity([gamma(3), gamma(4)], SQUARE, [1, 4], 64)
    assert repeated(result) == 1 and covers(result, GAMMA_MEAN)


def test_related_integrals_find_noise_too():
    f, at = gamma(3), torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
    result = pn.integrate_related(lambda X, T: f(torch.cat([X, T], -1)), pn.Uniform(0, 1), at, 24)
    assert result.fits[0].noise > 1 and covers(result, math.expm1(2) / 2 * at.exp())
