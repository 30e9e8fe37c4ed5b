"""The Gaussian copula, against log-normal formulas and rank correlations."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from scipy import stats

import pn_torch as pn

MARGINALS = {"a": stats.lognorm(0.3), "b": pn.Uniform(1, 2), "c": stats.lognorm(0.4), "d": 2.0}
CORRELATION = pd.DataFrame(
    [[1, 0.6, 0], [0.6, 1, 0], [0, 0, 1]], index=list("cab"), columns=list("cab")
)
COPULA = pn.GaussianCopula(MARGINALS, CORRELATION)
EXACT = 3 * math.exp((0.3**2 + 0.4**2) / 2 + 0.6 * 0.3 * 0.4)  # of the product of the inputs


def product(X):
    return X.prod(-1)


def test_draws_have_the_marginals_and_the_rank_correlation():
    modes = pn.Mixture([1, 3], [pn.Gaussian(-2, 0.25), pn.Uniform(1, 2)])
    copula = pn.GaussianCopula([stats.gamma(2), pn.Gaussian(1, 4), modes], -0.3)
    X = copula.sample(4096, seed=0, method="sobol").numpy()
    mixed = lambda x: (stats.norm(-2, 0.5).cdf(x) + 3 * stats.uniform(1).cdf(x)) / 4  # noqa: E731
    for x, cdf in zip(X.T, (stats.gamma(2).cdf, stats.norm(1, 2).cdf, mixed)):
        assert stats.kstest(x, cdf).statistic < 0.01
    ranks = stats.spearmanr(X).statistic[np.triu_indices(3, 1)]
    assert ranks == pytest.approx(6 / math.pi * math.asin(-0.15), abs=0.005)


def test_standard_coordinates_are_independent_normal_scores():
    assert COPULA.blocks() == [[0, 2], [1], [3]]
    assert COPULA.standard().matches(pn.Gaussian(0, [1, 1, 1, 0]))
    X = COPULA.sample(4096, seed=0, method="sobol")
    Z = COPULA.standardize(X)
    np.testing.assert_allclose(Z.mT.cov(), np.diag([1, 1, 1, 0]), atol=0.005)
    torch.testing.assert_close(Z[:, 2], (X[:, 2].log() / 0.4 - 0.6 * X[:, 0].log() / 0.3) / 0.8)
    torch.testing.assert_close(COPULA.unstandardize(Z), X)
    assert torch.autograd.gradcheck(COPULA.standardize, X[:2].requires_grad_())


def test_marginals_and_moments():
    pair = COPULA.marginal([2, 0])
    assert pair.names == ("c", "a") and pair.correlation.tolist() == [[1, 0.6], [0.6, 1]]
    moments = COPULA.moments(torch.tensor([[2, 1, 0, 1], [0, 0, 1, 0]]))
    assert moments.tolist() == pytest.approx([3 * math.exp(0.18), math.exp(0.08)])


def test_the_standardized_kernel_has_closed_forms():
    kernel = pn.kernels.StandardizedKernel(RBFKernel(), COPULA).double()
    assert pn.embedding_method(kernel, COPULA) == "closed form"
    X, draws = COPULA.sample(3, seed=1), COPULA.sample(2**13, seed=2, method="sobol")
    average = kernel(X, draws).to_dense().mean(-1)
    torch.testing.assert_close(pn.kernel_mean(kernel, COPULA, X), average, rtol=5e-3, atol=0)


def test_integrals_and_journals(tmp_path):
    options = {"budget": 24, "path": tmp_path / "run.jsonl", "progress": False}
    result = pn.integrate(product, COPULA, **options)
    assert abs(result.mean - EXACT) < 3 * result.stddev < 0.2
    again = pn.integrate(product, pn.GaussianCopula(MARGINALS, CORRELATION[::-1]), **options)
    assert again.X.equal(result.X)
    with pytest.raises(pn.JournalError, match="different measure"):
        pn.integrate(product, pn.GaussianCopula(MARGINALS, 0.1), **options)
    table = pd.DataFrame(COPULA.sample(32, 0, "lhs").numpy(), columns=COPULA.names).iloc[:, ::-1]
    result = pn.integrate_data(table, table.prod(axis=1), COPULA)
    assert abs(result.mean - EXACT) < 3 * result.stddev < 0.3


def test_a_design_lowers_the_risk_and_stays_in_the_support():
    X = COPULA.sample(6, seed=0)
    kernel = pn.kernels.StandardizedKernel(RBFKernel(), COPULA)
    risk = pn.qBayesRisk(pn.FunctionalGP(X, product(X), covar_module=kernel), COPULA)
    nodes = pn.optimal_design(risk, COPULA, 3, seed=0, maxiter=10)
    assert (nodes[:, 3] == 2).all() and (
        (COPULA.bounds[0] <= nodes) & (nodes <= COPULA.bounds[1])
    ).all()
    assert risk(nodes[None]) > risk(COPULA.sample(60, seed=1).view(20, 3, 4)).max()


@pytest.mark.parametrize(
    "marginals, correlation, cause",
    [
        (MARGINALS, CORRELATION.drop(columns="b"), "no column 'b'"),
        (MARGINALS, np.eye(2), "must be 4 x 4"),
        (MARGINALS, 4 * CORRELATION, "1 on its diagonal"),
        (MARGINALS, -0.9, "not positive semi-definite"),
        (MARGINALS, 1, "singular"),
        ({"n": stats.poisson(3), "x": stats.norm()}, 0.5, "n is discrete"),
        ([pn.UniformSphere(3)], 0.5, "one input each"),
    ],
)
def test_bad_input_is_refused_with_its_cause(marginals, correlation, cause):
    with pytest.raises(ValueError, match=cause):
        pn.GaussianCopula(marginals, correlation)
