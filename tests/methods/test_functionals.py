"""``integrate_data`` for functionals and lists of measures."""

import math

import pytest
import torch

import pn_torch as pn

UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], [1, 1])
X = SQUARE.sample(24, seed=0, method="sobol")
Y = X[:, 0].exp() * (2 * X[:, 1]).cos()
MEAN_COS = math.sin(2) / 2


def assert_holds(result, truth, width):
    lower, upper = result.interval(0.99)
    assert ((lower <= truth) & (truth <= upper)).all()
    assert (upper - lower).max() < width


def test_conditional_expectations_of_two_outputs_with_a_factor_for_each_point():
    at = torch.linspace(0.1, 0.9, 20, dtype=torch.float64)
    target = at * pn.Integral(pn.Lebesgue(0, 1), dims=[1], at=at)
    result = pn.integrate_data(X, torch.stack([Y, X.prod(-1).exp()], -1), target)
    truth = torch.stack([at * at.exp() * MEAN_COS, at.expm1()], -1).flatten()
    assert_holds(result, truth, 0.02)
    torch.testing.assert_close(result.covariance.diagonal(), result.variance)
    assert result.covariance[0, 2] > 0 and torch.linalg.eigvalsh(result.covariance)[0] > -1e-20
    assert result.rsample(3).shape == (3, 40)
    assert result.X.equal(X) and result.predict(X[:2]).mean.shape == (2, 2)


def test_a_list_and_its_contrast_agree():
    halves = [pn.Lebesgue([0, 0], [0.5, 1]), pn.Lebesgue([0.5, 0], [1, 1])]
    change = pn.Integral(halves[1]) - pn.Integral(halves[0])
    result = pn.integrate_data(X, Y, [*halves, change])
    a, b = (MEAN_COS * math.exp(start) * math.expm1(0.5) for start in (0, 0.5))
    assert_holds(result, X.new_tensor([a, b, b - a]), 0.01)
    signs = X.new_tensor([-1, 1, 0])
    assert 0.3 < signs @ result.covariance @ signs / result.variance[2] < 3


def test_a_table_with_few_levels_tells_only_about_those():
    levels = torch.stack([(2 * X[:, 0]).round() / 2, X[:, 1]], -1)
    values = levels[:, 0].exp() * (2 * levels[:, 1]).cos()
    result = pn.integrate_data(levels, values, pn.Integral(UNIT, dims=[1], at=[0.5, 0.75]))
    assert result.mean[0].item() == pytest.approx(math.exp(0.5) * MEAN_COS, rel=0.01)
    assert result.stddev[0] < 0.01 and result.stddev[1] == math.inf


def test_names_pick_the_columns_and_a_gradient_is_refused():
    named, values = SQUARE.named(["x", "w"]), Y[:8].clone().requires_grad_()
    table = {"w": X[:8, 1], "x": X[:8, 0]}
    result = pn.integrate_data(table, values, [named])
    assert result.X.equal(X[:8])
    with pytest.raises(RuntimeError, match="no whole gradient"):
        result.mean.sum().backward()
    with pytest.raises(ValueError, match="'w' as input 1"):
        pn.integrate_data(table, values, pn.Integral({"w": UNIT}, dims=[1], at=[0.5]))
    both = pn.integrate_data(table, Y[:8], [named, named.marginal([1, 0])])
    assert both.mean[0] == both.mean[1]
    with pytest.raises(ValueError, match="has no input 'w'"):
        pn.integrate_data(table, values, [named, SQUARE.named(["v", "x"])])
