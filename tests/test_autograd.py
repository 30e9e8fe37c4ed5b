"""Every entry point in each of autograd's modes, and copies of results that have a graph."""

import copy

import pytest
import scipy.stats
import torch
from botorch.models import SingleTaskGP

import pn_torch as pn


def data():
    X = torch.linspace(0, 1, 7, dtype=torch.float64).unsqueeze(-1)
    return X, (3 * X).sin()


def line():
    return pn.Uniform(0, 1)


def asked_and_told():
    study = pn.Study(pn.Evidence(pn.Gaussian(0, 1)), 9)
    while trials := study.ask(3):
        for trial in trials:
            study.tell(trial.id, -(trial.x**2))
    return study.result()


def solved():
    u = pn.solve_pde(-pn.operators.Laplacian(), 1, line(), pn.Dirichlet(0), n_interior=6)
    return pn.integrate_model(u, line())


def designed():
    X = pn.optimal_design(pn.qBPN(pn.FunctionalGP(*data()), line()), line(), 2, maxiter=3)
    return pn.integrate_data(X, X, line())


ENTRY_POINTS = {
    "integrate": lambda: pn.integrate(torch.sin, pn.Product(line(), scipy.stats.expon()), 8),
    "data": lambda: pn.integrate_data(*data(), pn.Gaussian(0.5, 0.1), learn_noise=True),
    "model": lambda: pn.integrate_model(pn.FunctionalGP(*data()), line()),
    "stock model": lambda: pn.integrate_model(SingleTaskGP(*data()), line()),
    "square root": lambda: pn.integrate_model(pn.SquareRootGP(*data()), line()),
    "log": lambda: pn.integrate_model(pn.LogGP(*data(), measure=line()), line()),
    "fidelities": lambda: pn.integrate_multi_fidelity([torch.sin, torch.exp], line(), [1, 2], 15),
    "fidelity data": lambda: pn.integrate_multi_fidelity_data([data(), data()], line()),
    "levels": lambda: pn.integrate_multilevel([data(), data()], line()),
    "evidence": lambda: pn.log_evidence(lambda X: -(X**2), pn.Gaussian(0, 1), 9),
    "study": asked_and_told,
    "pde": solved,
    "design": designed,
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_inference_mode_changes_no_result(name):
    with torch.inference_mode():
        result = ENTRY_POINTS[name]()
        found = result.mean, result.covariance, *result.interval()
        assert torch.is_inference_mode_enabled()
    result = ENTRY_POINTS[name]()
    torch.testing.assert_close(found, (result.mean, result.covariance, *result.interval()))


def test_tensors_from_inference_mode_can_be_used_after_it():
    with torch.inference_mode():
        (X, Y), measure = data(), line()
    assert pn.integrate_data(X, Y, measure).mean.equal(pn.integrate_data(*data(), line()).mean)


def test_a_result_predicts_in_inference_mode_and_after_it():
    result = pn.integrate_data(*data(), line())
    with torch.inference_mode():
        found = result.predict([0.3]).stddev, result.paths([0.3], 2), result.weights
    twin = copy.deepcopy(result)
    for own in (result, twin):
        expected = own.predict([0.3]).stddev, own.paths([0.3], 2), own.weights
        torch.testing.assert_close(found, expected)


def test_the_integrand_runs_in_the_callers_mode():
    with torch.inference_mode():
        calls = torch.zeros(())
        pn.integrate(lambda X: X + 0 * calls.add_(len(X)), line(), 4)
    assert calls == 4


@pytest.mark.parametrize("kind", [pn.FunctionalGP, SingleTaskGP])
def test_a_result_with_a_graph_can_be_copied(kind):
    model = kind(*data())
    result = pn.integrate_model(model, [pn.Uniform(0, 1), pn.Uniform(0, 0.5)])
    mean, twin = result.mean.tolist(), copy.deepcopy(result)
    assert twin.model is not model and twin.covariance.equal(result.covariance)
    result.mean.sum().backward()
    assert all(parameter.grad is None for parameter in twin.model.parameters())
    result.mean.detach().zero_()
    assert twin.mean.tolist() == mean
