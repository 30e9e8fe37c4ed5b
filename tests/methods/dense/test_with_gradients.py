"""The fit to values and gradients."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import pn_torch as pn
from pn_torch.families import Setting, WithGradients
from pn_torch.families.gradients import tuning
from pn_torch.families.gradients.process import GivenBoth, GivenGradients, joint_covariance
from pn_torch.families.gradients.sample import Sample
from pn_torch.families.setting import Charts
from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Observation
from pn_torch.inference.table import Table
from pn_torch.measures.substitution import Substitution
from pn_torch.methods.regions import _plain_table

NORMAL = pn.Gaussian(torch.zeros(5, dtype=torch.float64), 1.0)
SLOPES = torch.tensor([0.5, -0.4, 0.3, 0.2, 0.4], dtype=torch.float64)
MEAN = math.sin(1) * math.exp(-SLOPES.square().sum() / 2) + 0.3 * math.exp(-0.5)


def smooth(X):
    return (X @ SLOPES + 1).sin() + 0.3 * X[:, 1].cos() + 0.2 * X[:, 2] * X[:, 3].tanh()


def observe(f, X):
    X = X.clone().requires_grad_()
    Y = f(X)
    return Y.detach(), torch.autograd.grad(Y.sum(), X)[0]


def half_width(result):
    return (result.interval()[1] - result.mean).item()


def covers(result, truth):
    lower, upper = result.interval()
    return bool(((lower <= truth) & (truth <= upper)).all())


X = NORMAL.sample(30, 0, "sobol")
Y, G = observe(smooth, X)


@pytest.fixture(scope="module")
def plain():
    return pn.integrate_data(X, Y, NORMAL)


@pytest.fixture(scope="module")
def informed():
    return pn.integrate_data(X, Y, NORMAL, gradients=G)


def small_process(rows=slice(None), most=100):
    """Three inputs, a node and an entry that lack derivatives, and a kernel of all parts."""
    random = torch.Generator().manual_seed(0)
    Z, values, gradients, theta = (
        torch.randn(*shape, generator=random, dtype=torch.float64)
        for shape in [(8, 3), (2, 8), (2, 8, 3), (17,)]
    )
    gradients[:, 2] = gradients[:, 4, 1] = math.nan
    whole = Sample.of(Z, values, gradients)
    kernel = tuning.kernel_at(theta / 2, whole.spread, ~whole.open)
    sample = Sample.of(Z[rows], values[:, rows], gradients[:, rows])
    given = GivenGradients(kernel, sample, sample.derivatives(most, whole.spread), Z.new_zeros(1))
    return GivenBoth(given, Observation(Evaluation(sample.Z), sample.whole))


@pytest.mark.parametrize("most", [100, 14])
def test_the_covariances_of_derivatives_are_those_of_autograd(most):
    base = small_process(most=most).base
    kernel, seen, Z = base.kernel, base.seen, base.sample.Z
    flat = [(z, u) for z, own in zip(seen.nodes, seen.directions) for u in own]
    nodes, directions = (torch.stack(each) for each in zip(*flat))
    s, t = (torch.zeros(len(nodes), 1, dtype=torch.float64, requires_grad=True) for _ in "st")
    matrix = kernel.forward(nodes + s * directions, nodes + t * directions)
    expected = []
    for i, row in enumerate(matrix):
        ones = torch.ones_like(row, requires_grad=True)
        slope = torch.autograd.grad(row, s, ones, create_graph=True)[0][i, 0]
        expected.append(torch.autograd.grad(slope, t, retain_graph=True)[0][:, 0])
    same = (nodes.unsqueeze(1) == nodes).all(-1)
    expected = torch.stack(expected)
    linear = directions * kernel.own.linear @ directions.mT
    expected = expected + kernel.own.noise * same * (expected - linear) + (~seen.real).diag()
    found = joint_covariance(kernel, Z, seen)
    torch.testing.assert_close(found[: len(nodes), : len(nodes)], expected)
    slopes = [
        torch.autograd.grad(row.sum(), t, retain_graph=True)[0][:, 0]
        for row in kernel.forward(Z, nodes + t * directions)
    ]
    torch.testing.assert_close(found[len(nodes) :, : len(nodes)], torch.stack(slopes))


def test_a_left_out_value_takes_its_gradient_with_it():
    whole = small_process()
    residuals, variances = whole.leave_one_out()
    for i in (0, 2, 4):
        rest = small_process([j for j in range(8) if j != i])
        predicted = rest(Evaluation(whole.base.sample.Z[[i]]))
        torch.testing.assert_close(
            residuals[:, i], whole.base.sample.whole[:, i] - predicted.mean[:, 0]
        )
        torch.testing.assert_close(variances[i], predicted.model_variance[0])


def test_the_score_predicts_each_value_from_the_nodes_before_it():
    base = small_process().base
    errors, variances = base.innovations(torch.zeros(8, dtype=torch.float64))
    order = base.sample.order
    first = base.sample.rows(order[:5])
    given = GivenGradients(base.kernel, first, first.derivatives(100, first.spread), base.noise)
    process = GivenBoth(given, Observation(Evaluation(first.Z), first.whole))
    predicted = process(Evaluation(base.sample.Z[order[5:6]]))
    torch.testing.assert_close(errors[:, 4], base.sample.whole[:, order[5]] - predicted.mean[:, 0])
    torch.testing.assert_close(variances[4], predicted.model_variance[0])


def test_gradients_sharpen_the_mean_and_the_predictions(plain, informed):
    assert covers(informed, MEAN)
    assert not informed.flags
    assert half_width(informed) < half_width(plain) / 2
    T = NORMAL.sample(256, 1)
    errors = [(r.predict(T).mean[:, 0] - smooth(T)).norm() for r in (informed, plain)]
    assert errors[0] < errors[1] / 3
    with pytest.raises(ValueError, match="not a weighted sum"):
        informed.weights  # noqa: B018


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (G * torch.tensor([1, 1, -1, 1, 1]), "to lie with input 2"),
        (G * torch.tensor([1.3, 1, 1, 1, 1]), "to lie with input 0"),
        (G * torch.tensor([1, 1, 1, 1, 0]), "to lie with input 4"),
        (G / 2, "need about 2"),
        (observe(lambda X: smooth(X) - 0.4 * (X[:, 0] * X[:, 4]).tanh(), X)[1], "disagree"),
        (G * math.nan, "none is known"),
    ],
)
def test_wrong_gradients_are_named_and_change_nothing(plain, wrong, words):
    result = pn.integrate_data(X, Y, NORMAL, gradients=wrong)
    assert any(words in flag for flag in result.flags)
    assert half_width(result) > 0.9 * half_width(plain)
    assert covers(result, MEAN)


def test_kinks_make_the_gradients_doubted():
    A = torch.as_tensor(np.random.default_rng(0).normal(size=(5, 12)))
    values, gradients = observe(lambda X: (X @ A).abs().sum(-1), X)
    result = pn.integrate_data(X, values, NORMAL, gradients=gradients)
    assert any("kinks" in flag for flag in result.flags)
    assert covers(result, A.norm(dim=0).sum() * math.sqrt(2 / math.pi))


def test_some_rows_and_inputs_may_lack_derivatives(plain):
    partial = G.clone()
    partial[::5] = partial[:, 3] = math.nan
    result = pn.integrate_data(X, Y, NORMAL, gradients=partial)
    assert covers(result, MEAN)
    assert half_width(result) < half_width(plain)
    assert not result.flags


def test_a_convex_function_of_more_inputs_than_nodes_is_not_underrated():
    # Under a metric from its own gradient, each node would seem well predicted.
    scales = torch.logspace(-1, 0, 40, dtype=torch.float64)
    A = torch.as_tensor(np.random.default_rng(0).normal(size=(40, 40))) * scales.unsqueeze(-1)
    measure = pn.Gaussian(torch.zeros(40, dtype=torch.float64), 1.0)
    nodes = measure.sample(12, 0)
    values, gradients = observe(lambda X: (X @ A).square().sum(-1) - 300, nodes)
    setting = Setting(nodes, values[:, None], Charts(measure), gradients=gradients[:, None])
    with torch.no_grad():
        family = next(WithGradients.variants(setting))
        seen = Observation(family.pull(Evaluation(nodes)), family.sample.whole)
        process, T = family.conditioned(family.root, seen), measure.sample(256, 1)
        truth = family.warp(values).latent((T @ A).square().sum(-1, keepdim=True) - 300)
        error = (process(family.pull(Evaluation(T))).mean - truth.mT).square().mean().sqrt()
    assert process.leave_one_out().values.square().mean().sqrt() > 0.6 * error


def test_gradients_follow_a_chart_and_missing_ones_stay_missing():
    covariance = [[1.0, 0.6], [0.6, 2.0]]
    measure = pn.Product(stats.lognorm(0.5), pn.Gaussian([0.0, 1.0], covariance))
    nodes, chart = measure.sample(4, 0), Charts(measure).standard
    gradients = observe(lambda X: X.prod(-1), nodes)[1].unsqueeze(1)
    gradients[0, 0, 2] = math.nan
    found = Setting(nodes, nodes[:, :1], Charts(measure), gradients=gradients).gradients_in(chart)
    steps = 1e-6 * torch.eye(3, dtype=torch.float64)
    above, below = (
        measure.unstandardize(chart(nodes)[:, None] + s).prod(-1) for s in (steps, -steps)
    )
    torch.testing.assert_close(found[1:, 0], (above - below)[1:] / 2e-6, rtol=1e-6, atol=1e-7)
    assert found[0, 0].isnan().tolist() == [False, True, True]


def test_gradients_follow_a_region_with_a_dependent_limit():
    change = Substitution(pn.Lebesgue([0, 0], [1, lambda x: x**2]))
    nodes = change.points(change.plain.sample(5, 0))
    values, gradients = observe(lambda X: (X[:, 0] + 2 * X[:, 1]).sin(), nodes)
    table = Table(nodes, values[:, None], None, 1e-16, gradients=gradients[:, None])
    plain = _plain_table(table, change)[0]
    expected = observe(
        lambda U: (U[:, 0] + 2 * U[:, 0] ** 2 * U[:, 1]).sin() * U[:, 0] ** 2, plain.X - 1
    )
    torch.testing.assert_close(plain.Y[:, 0], expected[0])
    torch.testing.assert_close(plain.gradients[:, 0], expected[1], rtol=1e-6, atol=1e-8)


def test_the_logarithm_takes_gradients_too():
    cube = pn.Uniform([0] * 4, 1)
    nodes = cube.sample(10, 0, "sobol")
    values, gradients = observe(lambda X: (3 * X.square().sum(-1) + X[:, 0] * X[:, 1]).exp(), nodes)
    result, T = pn.integrate_data(nodes, values, cube, gradients=gradients), cube.sample(32, 1)
    expected = (3 * T.square().sum(-1) + T[:, 0] * T[:, 1]).exp()
    torch.testing.assert_close(result.predict(T).mean[:, 0], expected, rtol=1e-2, atol=0)


def test_a_saved_result_loads_without_a_search_and_resumes(informed, tmp_path, monkeypatch):
    informed.save(tmp_path / "result.json")
    with monkeypatch.context() as patch:
        patch.delattr(tuning, "descend")
        loaded = pn.load(tmp_path / "result.json")
    assert not loaded.flags
    torch.testing.assert_close(loaded.interval(), informed.interval())
    resumed = pn.integrate(smooth, NORMAL, 30, resume=loaded, recheck=0)
    torch.testing.assert_close(resumed.mean, informed.mean)


def test_refuted_gradients_keep_their_caution_without_a_search(tmp_path, monkeypatch):
    (result := pn.integrate_data(X, Y, NORMAL, gradients=-G)).save(tmp_path / "result.json")
    monkeypatch.delattr(tuning, "descend")
    assert pn.load(tmp_path / "result.json").flags == result.flags != ()


def test_a_few_gradients_show_the_direction():
    measure = pn.Gaussian(torch.zeros(12, dtype=torch.float64), 1.0)
    nodes, slopes = measure.sample(8, 0), torch.linspace(-0.3, 0.6, 12, dtype=torch.float64)
    values, gradients = observe(lambda X: (X @ slopes).tanh(), nodes)
    found = pn.integrate_data(nodes, values, measure, gradients=gradients).directions()[0]
    weights = slopes.new_tensor([*found.weights.values()])
    torch.testing.assert_close(weights, slopes / slopes.norm(), rtol=0, atol=0.02)


def test_gradients_count_in_the_choice_of_nodes():
    runs = [
        pn.integrate(lambda X: (4 * X).tanh() * X.cos(), pn.Uniform(-2, 3), 16, gradients=flag)
        for flag in (False, True)
    ]
    assert runs[0].X[:8].equal(runs[1].X[:8])
    assert not runs[0].X[8:].equal(runs[1].X[8:])
