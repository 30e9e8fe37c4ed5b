"""Infinite limits, and limits that depend on earlier inputs."""

import copy
import math
from math import inf

import numpy as np
import pytest
import scipy.stats
import torch

import pn_torch as pn
from pn_torch.measures.substitution import Substitution
from pn_torch.methods.dense import Integration
from pn_torch.methods.lattice import WithLattices
from pn_torch.methods.regions import on_region
from pn_torch.operators import Laplacian
from pn_torch.study.journal import JournalError

HALF = pn.Lebesgue(0, inf)
WEDGE = pn.Lebesgue([1, lambda x: x], [2, lambda x: 2 * x])


def moment(X):
    return X[:, 0] ** 2 * X[:, 1]


def assert_close(result, truth, rtol):
    lower, upper = result.interval(0.99)
    assert lower.item() <= truth <= upper.item()
    assert (upper - lower).item() < 2 * rtol * abs(truth)


def wedge_points(n, seed=0):
    x, share = pn.Uniform([1, 1], [2, 2]).sample(n, seed, "sobol").T
    return torch.stack([x, x * share], -1)


@pytest.fixture(scope="module")
def wedge():
    return pn.integrate(moment, WEDGE, budget=20, adaptive=False)


def test_the_jacobian_is_that_of_the_map_and_the_inverse_undoes_it():
    region = pn.Lebesgue(
        [-inf, 1, -inf, lambda x, y, z: z, lambda *x: x[0]],
        [inf, inf, lambda x, y: x * y, lambda x, y, z: z + y, lambda *x: inf if x[0] > 0 else 1],
    )
    change = Substitution(region)
    change.center, change.scale = change.center + 3, change.scale * torch.arange(1, 6)
    Z = pn.Uniform([1.1] * 5, 1.9).sample(30, seed=0)
    back, jacobian = change.inverse(change.points(Z))
    steps = 1e-6 * torch.eye(5, dtype=torch.float64)
    slopes = [(change.points(Z + h) - change.points(Z - h)) / 2e-6 for h in steps]
    torch.testing.assert_close(back, Z)
    torch.testing.assert_close(jacobian, torch.stack(slopes, -1).det(), rtol=1e-6, atol=0)


def test_a_formula_that_overflows_far_out_is_not_asked_there():
    def planck(x):
        return x[0] ** 3 / (math.exp(x[0]) - 1)

    assert_close(pn.integrate(planck, HALF, budget=32, pointwise=True), math.pi**4 / 15, 0.01)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_table_in_any_units(unit):
    x = unit * torch.linspace(0, 7, 24, dtype=torch.float64).square()
    result = pn.integrate_data(5 - x, (-x / unit).exp(), pn.Lebesgue(-inf, 5))
    assert_close(result, unit, 0.01)


def test_the_result_is_in_the_users_coordinates(wedge):
    assert_close(wedge, 9.3, 0.01)
    x, y = wedge.X.T
    assert ((1 < x) & (x < 2) & (x < y) & (y < 2 * x)).all()
    assert wedge.Y[:, 0].equal(moment(wedge.X))
    torch.testing.assert_close(wedge.weights @ wedge.Y.flatten(), wedge.mean)
    X = wedge_points(5)
    band, model = wedge.predict(X), copy.deepcopy(wedge).model.posterior(X)
    torch.testing.assert_close(band.mean[:, 0], moment(X), rtol=0.01, atol=0)
    torch.testing.assert_close(model.mean, band.mean, rtol=1e-4, atol=0)
    torch.testing.assert_close(model.variance.sqrt(), band.stddev, rtol=0.01, atol=0)
    torch.testing.assert_close(wedge.paths(X, 2000).std(0), band.stddev, rtol=0.1, atol=1e-15)
    assert wedge.predict([[1.5, 1.0], [3.0, 4.0]]).mean.isnan().all()
    with pytest.raises(ValueError, match="does not hold"):
        pn.integrate_model(wedge.model, pn.Uniform([1, 1], [2, 2]))


def test_a_result_gives_no_quantity_of_the_box(wedge):
    for call in (wedge.summary, lambda: wedge.estimate(pn.quantities.Mean())):
        with pytest.raises(ValueError, match="neither a box nor a distribution"):
            call()


def test_a_divergent_tail_gets_an_infinite_interval():
    x = torch.logspace(-1, 6, 30, dtype=torch.float64)
    result = pn.integrate_data(x, 1 / (1 + x), HALF)
    assert result.stddev.item() == inf and "divergent" in result.flags[0]


def test_cautions_name_the_users_points():
    x = torch.linspace(-2, 9, 23, dtype=torch.float64)
    result = pn.integrate_data(x, (x - 3.001) ** -2, HALF)
    assert "near [3.0] (row 10)" in result.flags[0]


def test_rows_outside_get_no_weight_and_the_gradient_is_the_weights():
    X = torch.cat([torch.tensor([[1.5, 0.0], [9.0, 10.0]]), wedge_points(16)])
    Y = torch.stack([moment(X), X[:, 0]], -1).requires_grad_()
    result = pn.integrate_data(X, Y, WEDGE)
    assert result.mean.tolist() == pytest.approx([9.3, 7 / 3], rel=0.01)
    assert result.X.equal(X) and "2 of the 18" in result.flags[-1]
    assert not result.weights[:, :4].any()
    torch.testing.assert_close(result.weights @ Y.flatten(), result.mean)
    gradient = torch.autograd.grad(result.mean[0], Y)[0]
    torch.testing.assert_close(gradient.flatten(), result.weights[0])
    assert result.model.posterior(X[2:]).mean.shape == (16, 2)


def test_a_run_follows_the_values_and_refuses_a_gradient_in_a_limit():
    a = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    result = pn.integrate(lambda X: a / (1 + X) ** 3, HALF, budget=8, adaptive=False)
    assert torch.autograd.grad(result.mean, a)[0].item() == pytest.approx(0.5, rel=0.01)
    X = wedge_points(4)
    for region in (
        pn.Lebesgue([1, 0], [2, lambda x: a * torch.as_tensor(x)]),
        pn.Lebesgue([1, 0], [a, inf]),
    ):
        with pytest.raises(RuntimeError, match="no whole gradient"):
            pn.integrate_data(X, moment(X), region).mean.backward()


@pytest.mark.parametrize(
    "limit",
    [
        lambda x: math.sqrt(x),
        np.sqrt,
        torch.sqrt,
        lambda x: x.sqrt() if x > 0 else 0,
        lambda x: np.max([x**0.5, 0 * x]),
    ],
)
def test_a_limit_may_be_written_in_any_way(limit):
    change = Substitution(pn.Lebesgue(0, [1, limit]))
    X = wedge_points(6) / 8
    torch.testing.assert_close(change.inverse(X)[1], X[:, 0].sqrt())


def test_a_limit_in_a_dict_sees_the_inputs_before_it():
    inputs = {"x": scipy.stats.uniform(0, 3), "y": pn.Lebesgue(0, lambda x: x)}
    result = pn.integrate(lambda X: X[:, 1], inputs, budget=16, adaptive=False)
    assert_close(result, 1.5, 0.02)
    assert result.predict({"y": [1.0], "x": [2.0]}).mean.item() == pytest.approx(1, rel=0.02)
    named = pn.Lebesgue({"x": 1, "y": lambda x: x}, {"y": inf, "x": 2})
    assert named.names == ("x", "y") and repr(named) == "Lebesgue([1.0, <lambda>], [2.0, inf])"


def test_a_journal_and_resume_keep_the_users_points(tmp_path, wedge):
    path = tmp_path / "run.jsonl"
    study = pn.Study(WEDGE, 20, path)
    study.add(wedge.X[:3], wedge.Y[:3])
    again = pn.Lebesgue([1, lambda t: 1.0 * t], [2, lambda t: t + t])
    assert pn.Study(again, path=path).X.equal(wedge.X[:3])
    for other in (pn.Lebesgue([1, lambda x: x], [2, lambda x: 2.01 * x]), pn.Lebesgue(1, [2, inf])):
        with pytest.raises(JournalError, match="different measure"):
            pn.Study(other, path=path)
    longer = pn.integrate(moment, WEDGE, budget=22, resume=wedge)
    assert len(longer.X) == 22 and longer.X[:20].equal(wedge.X)


def test_lattices_know_their_nodes_after_the_way_there_and_back():
    dense = Integration(pn.Lebesgue([0, lambda x: x], inf))
    study = pn.Study(on_region(WithLattices(dense, switch=32)), 32 + 2048)
    result = study.run(lambda X: (-X.sum(-1)).exp())
    assert sum(result.diagnostics["lattice_sizes"]) == 2048
    assert_close(result, 0.5, 0.02)
    torch.testing.assert_close(result.weights @ result.Y.flatten(), result.mean)


def test_fidelities_and_levels():
    X = wedge_points(20)
    low, rest = 0.9 * moment(X), 0.1 * moment(X[:10])
    summed = pn.integrate_multilevel([(X, low), (X[:10], rest)], WEDGE)
    assert_close(summed, 9.3, 0.05)
    assert summed.diagnostics["levels"][1].X.equal(X[:10])
    torch.testing.assert_close(summed.weights @ summed.Y.flatten(), summed.mean)
    simulators = [lambda X: 1 / (1 + X) ** 3, lambda X: 2 / (1 + X) ** 3 + 1 / (1 + X) ** 2]
    result = pn.integrate_multi_fidelity(simulators, HALF, [1, 4], budget=40)
    assert result.mean.item() == pytest.approx(2, rel=0.02)
    best = result.X[:, 1] == 1
    assert result.Y[best].equal(simulators[1](result.X[best, :1]))


@pytest.mark.parametrize("measure", [HALF, pn.Product(pn.Gaussian(0, 1), HALF), WEDGE])
def test_whatever_needs_a_box_or_a_distribution_refuses(measure):
    X = wedge_points(4)[:, : measure.dim]
    model = pn.FunctionalGP(X, X[:, 0])
    for call in (
        lambda: measure.sample(4),
        lambda: pn.Integral(measure),
        lambda: pn.integrate_model(model, measure),
        lambda: pn.kernel_mean(model.covar_module, measure, X),
        lambda: pn.optimal_design(pn.qBayesRisk(model, pn.Evaluation(X)), measure, 2),
        lambda: pn.log_evidence(lambda X: -X.sum(-1), measure, budget=8),
        lambda: pn.propagate(moment, measure, pn.quantities.StdDev(), budget=8),
        lambda: pn.solve_pde(Laplacian(), 1.0, measure, pn.Dirichlet(0)),
        lambda: pn.integrate(moment, pn.Mixture([1, 1], [measure, measure])),
    ):
        with pytest.raises(ValueError, match="neither a box nor a distribution|Expected a box"):
            call()


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ((inf, 0), "lower < upper"),
        ((math.nan, inf), "lower < upper"),
        (([0, 0, 0], [1, inf]), "dimensions"),
        ((0, lambda x: x), "no input comes before"),
        (([0, lambda x: x], [2, 1]), "lower <= upper"),
        (([-1, 0], [1, np.sqrt]), "must be numbers"),
        ((0, [1, lambda X: X[:, 0]]), "separate arguments"),
    ],
)
def test_bad_limits_are_refused_before_any_evaluation(limits, cause):
    with pytest.raises(ValueError, match=cause):
        pn.Study(pn.Lebesgue(*limits), 8)


def test_a_uniform_distribution_needs_a_box():
    for upper in (inf, [1, lambda x: x]):
        with pytest.raises(ValueError, match="pn.Lebesgue"):
            pn.Uniform(0, upper)
