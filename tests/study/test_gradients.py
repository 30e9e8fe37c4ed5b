"""A run's mean has its whole gradient, or a backward pass fails."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
import torch
from averaging import Averaging, Counted, wave

import pn_torch as pn
from pn_torch.methods.dense.strategy import Integration
from pn_torch.methods.lattice import WithLattices

LINE = pn.Uniform(0, 1)


@pytest.fixture
def a():
    return torch.tensor(1.0, dtype=torch.float64, requires_grad=True)


def scaled(a, X):
    return a * wave(X)


def slope(value, a):
    return torch.autograd.grad((value + a**2).sum(), a)[0].item()


def test_the_mean_is_differentiable_through_the_values(a):
    result = pn.integrate(lambda X: a * X**2, pn.Gaussian(0, 1), 32)
    assert slope(result.mean, a) == pytest.approx(3, abs=1e-2) and not result.Y.requires_grad
    result = pn.integrate(lambda X: (a * X).exp(), LINE, 16)
    assert slope(result.mean, a) == pytest.approx(3, abs=1e-4)  # the integral of x exp(x) is 1


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("options", [{}, {"pointwise": True}, {"batch_size": 5}], ids=str)
def test_every_value_in_this_process_counts(a, tmp_path, threads, options):
    study = pn.Study(Averaging(stage=4), 12, tmp_path / "run.jsonl", atol=0)
    with ThreadPoolExecutor(3) as pool:
        result = study.run(partial(scaled, a), pool if threads else None, **options)
    assert slope(result.mean, a) == pytest.approx(2 + result.mean.item())


def test_a_branch_without_a_graph_and_a_failure_leave_the_gradient_whole(a):
    def f(x):
        return torch.nan if x < 0.1 else a * x if x < 0.5 else 7.0

    result = pn.Study(Averaging(), 12).run(f, pointwise=True, catch=OSError)
    assert slope(result.mean, a) == pytest.approx(2 + (result.X * (result.X < 0.5)).mean().item())


def test_told_and_added_values_keep_their_graphs(a):
    study = pn.Study(Averaging(), 4)
    study.add([0.1, 0.2], a * torch.tensor([1.0, 2.0]))
    study.ask(2)
    study.tell(2, 100 * a)
    study.retract(2)
    study.tell(2, 6 * a)
    assert study.result().mean.requires_grad and slope(study.result().mean, a) == pytest.approx(5)
    study.tell(3, 1.0)
    with pytest.raises(RuntimeError, match="graphs are gone"):
        slope(study.result().mean, a)


@pytest.mark.parametrize("budget", [8, 12])
@pytest.mark.parametrize("journal", [False, True])
def test_stored_values_refuse_a_gradient(a, tmp_path, journal, budget):
    f, path = Counted(partial(scaled, a)), tmp_path / "run.jsonl" if journal else None
    first = pn.Study(Averaging(), 8, path).run(f)
    result = pn.Study(Averaging(), budget, path).run(f, resume=None if journal else first)
    assert len(f.X) == budget + 2 and result.mean.detach().item() == result.Y.mean()
    with pytest.raises(RuntimeError, match="stored earlier"):
        slope(result.mean, a)


@pytest.mark.skipif(os.name != "posix", reason="It forks.")
def test_another_process_refuses_a_gradient_only_if_there_is_one(a):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        result = pn.Study(Averaging(), 4).run(partial(scaled, a), pool)
        assert not pn.Study(Averaging(), 4).run(wave, pool).mean.requires_grad
    with pytest.raises(RuntimeError, match="another process"):
        (result.mean + a**2).backward()


def test_no_graph_is_kept_unless_it_is_wanted(a):
    with torch.no_grad(), ThreadPoolExecutor(1) as pool:
        result = pn.Study(Averaging(), 4).run(partial(scaled, a), pool)
    assert not result.mean.requires_grad
    assert not pn.Study(Averaging(), 4).run(lambda X: (a * X).detach()).mean.requires_grad


X = torch.linspace(0, 1, 7, dtype=torch.float64)
PARTIAL = {
    "variance": lambda a: pn.Study(Averaging(), 4).run(partial(scaled, a)).stddev,
    "Lebesgue": lambda a: pn.integrate(wave, pn.Lebesgue(0, a), 6).mean,
    "Gaussian": lambda a: pn.integrate(lambda X: a * X, pn.Gaussian(a, 1), 6).mean,
    "torch": lambda a: pn.integrate(wave, torch.distributions.Gamma(2.0, a), 6).mean,
    "data": lambda a: pn.integrate_data(X, X.exp(), pn.Lebesgue(0, a)).mean,
    "levels": lambda a: pn.integrate_multilevel([(X, X.exp())], pn.Lebesgue(0, a)).mean,
    "fidelity data": lambda a: (
        pn.integrate_multi_fidelity_data([(X, a * X.exp()), (X[::2], X[::2].exp())], LINE).mean
    ),
    "fidelities": lambda a: (
        pn.integrate_multi_fidelity([partial(scaled, a)] * 2, LINE, [1, 2], 12).mean
    ),
    "evidence": lambda a: pn.log_evidence(lambda X: -a * X**2, pn.Gaussian(0, 1), 8).mean,
    "lattices": lambda a: (
        pn.Study(WithLattices(Integration(LINE), 16), 400).run(partial(scaled, a)).mean
    ),
}


@pytest.mark.parametrize("name", PARTIAL)
def test_a_gradient_that_would_be_partial_is_refused(a, name):
    value = PARTIAL[name](a)
    with pytest.raises(RuntimeError, match="no whole gradient"):
        slope(value, a)
    assert slope(value.detach(), a) == 2
