"""Measures, against exact moments and SciPy's own expectations."""

import math

import numpy as np
import pytest
import torch
import torch.distributions as td
from scipy import stats

import pn_torch as pn

COVARIANCE = [[2.0, -0.6], [-0.6, 0.5]]
POINTS = torch.tensor([[0.0, 1.0], [2.0, -1.0], [5.0, 0.0]]).double()

# Each measure, with the mean and the mean square of its first coordinate.
MEASURES = {
    "uniform": (pn.Uniform([1, -1], [3, 0]), 2, 13 / 3),
    "volume": (pn.Lebesgue(0, 3), 1.5, 3),
    "gaussian": (pn.Gaussian([1, 0], COVARIANCE), 1, 3),
    "sphere": (pn.UniformSphere(3), 0, 1 / 3),
    "hypersphere": (pn.UniformSphere(5), 0, 1 / 5),
    "empirical": (pn.Empirical(POINTS, [2, 1, 1]), 1.75, 7.25),
    "mixture": (pn.Mixture([1, 3], [pn.Uniform(0, 1), pn.Gaussian(2, 1)]), 1.625, 1 / 12 + 3.75),
    "lognormal": (
        pn.Product(td.LogNormal(0.0, 0.5), td.Beta(2.0, 3.0)),
        math.exp(1 / 8),
        math.e**0.5,
    ),
    "beta": (td.Beta(0.5, 0.5), 0.5, 0.375),
    "gamma": (stats.gamma(3, scale=2), 6, 48),
    "truncated": (stats.truncnorm(0, np.inf), math.sqrt(2 / math.pi), 1),
    "poisson": (td.Poisson(3.0), 3, 12),
    "binomial": (stats.binom(4, 0.25), 1, 1.75),
    "batch": (td.Exponential(torch.tensor([2.0, 1.0])), 0.5, 0.5),
    "multivariate": (td.MultivariateNormal(torch.ones(2), torch.tensor(COVARIANCE)), 1, 3),
}


@pytest.mark.parametrize("name", MEASURES)
def test_samples_and_moments(name):
    measure, mean, square = MEASURES[name]
    measure = pn.as_measure(measure).normalized()
    for method, tolerance in [("random", 0.08), ("lhs", 0.04), ("sobol", 0.01)]:
        X = measure.sample(4096, seed=1, method=method)
        assert X.shape == (4096, measure.dim) and X.dtype == torch.float64
        assert X.equal(measure.sample(4096, seed=1, method=method))
        assert X[:, 0].square().mean() == pytest.approx(square, rel=tolerance)
        assert ((measure.bounds[0] <= X) & (X <= measure.bounds[1])).all()
    powers = torch.zeros(2, measure.dim, dtype=torch.long)
    powers[:, 0] = torch.tensor([1, 2])
    assert measure.moments(powers).tolist() == pytest.approx([mean, square], rel=1e-7)
    torch.testing.assert_close(measure.unstandardize(measure.standardize(X)), X)


def test_a_gaussian_has_its_covariance_even_if_singular():
    for covariance in (COVARIANCE, [[1.0, 2.0], [2.0, 4.0]]):
        X = pn.Gaussian([0, 0], covariance).sample(8192, seed=0, method="sobol")
        np.testing.assert_allclose(X.mT.cov(), covariance, atol=0.01)


def test_transforms_that_refer_to_their_inverses():
    law = td.LogNormal(0.0, 0.5)
    law.log_prob(torch.tensor(1.0))  # which caches the inverse
    model = pn.integrate(torch.log, law, budget=12).model
    assert pn.integrate_model(model, law).mean.item() == pytest.approx(0, abs=1e-3)
    log_gamma = td.TransformedDistribution(td.Gamma(3.0, 1.0), td.ExpTransform().inv)
    result = pn.integrate(torch.exp, log_gamma, budget=12)
    assert result.mean.item() == pytest.approx(3, abs=1e-3)


def test_a_latin_hypercube_fills_every_slice():
    X = pn.Uniform([0, 0], 1).sample(20, seed=0, method="lhs")
    assert (20 * X).floor().sort(0).values.equal(torch.arange(20.0).double().expand(2, -1).mT)


def test_fibonacci_nodes_are_even():
    X = pn.UniformSphere(3).sample(200, method="fibonacci")
    assert (X.norm(dim=-1) - 1).abs().max() < 1e-15
    assert torch.pdist(X).min() > 3 / math.sqrt(200) and X.mean(0).norm() < 1e-3


def test_a_seed_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    pn.as_measure(td.Dirichlet(torch.ones(3))).sample(8, seed=0)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: pn.Uniform(1, 0), "reversed"),
        (lambda: pn.Uniform(0, math.inf), "not finite"),
        (lambda: pn.Uniform([0, 1], [1, 1]), "empty"),
        (lambda: pn.Uniform([], []), "empty"),
        (lambda: pn.Uniform([0, 0], [1, 1, 1]), "differ"),
        (lambda: pn.Gaussian([0, 0], [[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: pn.Gaussian(0, -1), "positive semi-definite"),
        (lambda: pn.Gaussian([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: pn.Gaussian([0, 0, 0], np.eye(2)), "differ"),
        (lambda: pn.Gaussian(math.nan, 1), "finite"),
        (lambda: pn.Empirical(POINTS, [1, -1, 1]), "non-negative"),
        (lambda: pn.Mixture([1, 1], [pn.Uniform(0, 1), pn.UniformSphere(3)]), "dimension"),
        (lambda: pn.Product(stats.gamma(-1)), "invalid"),
        (lambda: pn.Uniform(0, 1).sample(4, method="grid"), "method"),
        (lambda: pn.integrate_data(2 * torch.eye(3), [1, 2, 3], pn.UniformSphere(3)), "sphere"),
        (lambda: pn.integrate_data(POINTS, [1, 2, 3], pn.Uniform(0, 1)), "differ"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
