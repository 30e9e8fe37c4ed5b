"""Polynomial exactness, to rounding."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import pn_torch as pn
from pn_torch.measures.polynomials import Polynomials


def assert_exact(result, truth, tolerance):
    lower, upper = result.interval()
    assert lower <= truth <= upper and abs(result.mean / truth - 1) < tolerance


@pytest.mark.parametrize(
    "law, rule",
    [
        (pn.Uniform(-1, 1), special.roots_legendre(12)),
        (pn.Gaussian(0, 1), special.roots_hermitenorm(12)),
        (stats.gamma(2.5), special.roots_genlaguerre(12, 1.5)),
        (stats.beta(2, 3, -1, 2), special.roots_jacobi(12, 2, 1)),
    ],
)
def test_they_are_orthonormal_under_a_gauss_rule(law, rule):
    x, weights = map(torch.tensor, rule)
    table = Polynomials(pn.as_measure(law)).table(x.unsqueeze(-1), 6)[:, 0]
    torch.testing.assert_close(table.mT * weights @ table / weights.sum(), torch.eye(7).double())


def test_their_derivatives():
    polynomials, X = Polynomials(pn.Uniform([0, 1], [2, 4])), torch.tensor([[0.3, 2.2]]).double()
    (slopes,) = torch.autograd.grad(
        polynomials.table(X.requires_grad_(), 5)[..., 5].sum(), X, create_graph=True
    )
    (bends,) = torch.autograd.grad(slopes.sum(), X)
    found = polynomials.table(X, 5, (1, 2))[0, :, 5]
    torch.testing.assert_close(found, torch.stack([slopes[0, 0], bends[0, 1]]))


def test_no_degree_whose_mean_is_infinite():
    assert Polynomials(pn.as_measure(stats.pareto(3.5))).degrees.max() < 4


def test_an_analytic_function_on_a_line():
    result = pn.integrate(lambda X: 1 / (1 + 2 * X**2), pn.Uniform(-1, 1), 96, progress=False)
    assert_exact(result, math.atan(2**0.5) / 2**0.5, 1e-13)


def test_a_wave_under_a_normal():
    result = pn.integrate(lambda X: (1.5 * X).cos(), pn.Gaussian(0, 1), 96, progress=False)
    assert_exact(result, math.exp(-(1.5**2) / 2), 1e-12)


def test_a_sparse_polynomial_in_ten_inputs_and_its_other_functionals():
    def f(X):
        return 2 + X[:, 0] * X[:, 3] * X[:, 8] + X[:, 1] ** 4 - 3 * X[:, 2] ** 2 * X[:, 9] ** 2

    normal = pn.Gaussian([0] * 10, 1)
    X, T = normal.sample(128, 0), normal.sample(3, 1)
    result = pn.integrate_data(X, f(X), normal)
    assert_exact(result, 2.0, 1e-13)
    torch.testing.assert_close(result.predict(T).mean[:, 0], f(T), rtol=1e-11, atol=0)
    moved = pn.integrate_model(result.model, pn.Uniform([0] * 10, 1))
    assert moved.mean.item() == pytest.approx(2 + 1 / 8 + 1 / 5 - 1 / 3, rel=1e-11)


def test_inputs_with_other_densities():
    inputs = pn.Product(stats.gamma(3), stats.beta(2, 5), stats.lognorm(0.3))
    X = inputs.sample(48, 0)
    result = pn.integrate_data(X, X[:, 0] ** 3 * X[:, 1] - 20 * X[:, 2] ** 2, inputs)
    assert_exact(result, 60 * 2 / 7 - 20 * math.exp(0.18), 1e-11)


def test_terms_do_not_single_out_one_value():
    X = torch.cat([pn.Gaussian([0, 0], 1).sample(63, 0), torch.tensor([[0.3, 4.3]]).double()])
    result = pn.integrate_data(X, X.sum(-1) + 20 * (X[:, 1] - 3).relu(), pn.Gaussian([0, 0], 1))
    lower, upper = result.interval()
    assert lower <= 20 * (stats.norm.pdf(3) - 3 * stats.norm.sf(3)) <= upper


def test_an_analytic_function_on_a_square_gets_gauss_nodes():
    square = pn.Uniform([-1, -1], 1)
    result = pn.integrate(lambda X: 1 / (4 + X.sum(-1)), square, 256, progress=False)
    assert_exact(result, (6 * math.log(6) - 8 * math.log(4) + 2 * math.log(2)) / 4, 1e-10)
    assert np.isclose(result.X[:, 1, None], special.roots_legendre(12)[0]).sum() >= 144


@pytest.mark.parametrize("seed", [10, 17])
def test_a_polynomial_that_the_rows_do_not_fix_is_not_used(seed):
    X = np.random.default_rng(seed).normal(size=(2, 32)).T
    result = pn.integrate_data(X, np.tanh(X[:, 0]) + 0.3 * X[:, 1], pn.Gaussian([0, 0], 1))
    truth = (stats.norm.expect(lambda x: np.tanh(x) ** 2) + 0.09) ** 0.5
    assert result.estimate(pn.quantities.StdDev()).mean.item() == pytest.approx(truth, rel=0.01)
    assert result.predict([[4.0, 0.0], [-4.0, 0.0]]).mean.abs().max() < 3
