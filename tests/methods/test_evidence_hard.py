"""Broad priors, few nodes, further modes, jumps and noise; and each part of the interval."""

import math
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.datasets import load_breast_cancer

import pn_torch as pn
from pn_torch.methods.evidence.errors import _rise
from pn_torch.methods.evidence.search import around, climb, is_reached

log_evidence = partial(pn.log_evidence, progress=False)
LINE, PLANE = pn.Gaussian(0, 1), pn.Gaussian([0, 0], 1)
plt.switch_backend("Agg")


def bump(x, center, width):
    return -(((x - center) / width) ** 2) / 2


def mass(center, width):
    """That of exp(bump) under N(0, 1)."""
    return width * math.sqrt(2 * math.pi) * stats.norm(0, math.hypot(1, width)).pdf(center)


def half_width(result):
    return (result.interval()[1] - result.mean).item()


def check(result, truth, widest):
    assert abs(result.mean.item() - truth) < half_width(result) < widest


def from_data(X, Y, prior, Yvar=None, **options):
    study = pn.Study(pn.Evidence(prior, **options))
    study.add(X, Y, Yvar)
    return study.result()


def test_logistic_regression_under_a_broad_prior():
    table, labels = load_breast_cancer(return_X_y=True)
    design = np.column_stack([np.ones(569), stats.zscore(table[:, [0, 1, 4, 6, 8, 9, 11]])])
    signed = design * (2 * labels - 1)[:, None]
    result = log_evidence(
        lambda X: special.log_expit(X @ signed.T).sum(-1),
        pn.Gaussian([0] * 8, 100),
        150,
        numpy=True,
    )
    check(result, -101.62, 0.4)  # from importance sampling
    assert not result.flags


def test_the_search_reaches_a_narrow_tilted_peak():
    axes = torch.tensor(stats.ortho_group.rvs(5, random_state=0))
    scales = torch.tensor([20, 30, 50, 80, 150]).double()

    def depths(Z):
        return ((Z - 0.4) @ axes * scales).square().sum(-1) / 2

    Z = torch.zeros(1, 5).double()
    Z = torch.cat([Z, around(Z[0])])
    while not is_reached(depth := depths(Z), 5):
        assert len(Z) < 100
        Z = torch.cat([Z, climb(Z, depth, 0 * depth, int(depth.argmin()), 4, len(Z))])
    assert depth.min() < 2


def test_the_search_slides_along_a_wall_of_minus_infinity():
    def depths(Z):
        """The peak of the bowl lies 8 standard deviations behind the wall."""
        depth = (20 * (Z - 0.4)).square().sum(-1) / 2 - 32
        return depth.where(Z[:, 0] < 0, math.inf)

    for start in pn.Uniform([-2] * 4, [0, 2, 2, 2]).sample(4, seed=0):
        Z = torch.cat([start[None], around(start)])
        while not is_reached(depth := depths(Z) - depths(Z).min(), 4) and len(Z) < 70:
            Z = torch.cat([Z, climb(Z, depth, torch.zeros_like(depth), int(depth.argmin()), 4, 0)])
        assert depths(Z).min() < 3


@pytest.mark.parametrize("seed", [0, 1])
def test_nodes_stay_within_the_prior_of_a_gps_hyperparameters(seed):
    inputs = pn.Uniform([-2] * 3, 2).sample(40, seed=0)
    values = (1.5 * inputs[:, 0] + inputs[:, 1]).sin() + 0.1 * LINE.sample(40, seed=1)[:, 0]

    def log_likelihood(X):
        scaled, (signal, noise) = inputs / X[:, None, :3].exp(), (2 * X[:, 3:].mT).exp()
        matrix = (-torch.cdist(scaled, scaled).square() / 2).exp() * signal[:, None, None]
        root = torch.linalg.cholesky(matrix + noise[:, None, None] * torch.eye(40))
        return torch.distributions.MultivariateNormal(0 * values, scale_tril=root).log_prob(values)

    result = log_evidence(log_likelihood, pn.Gaussian([0] * 5, 4), 40, seed)
    assert result.X.abs().max() < 5 * 2


def test_fewer_nodes_than_a_quadratic_needs_give_a_wide_interval():
    result = log_evidence(lambda X: -2 * X.square().sum(-1), pn.Gaussian([0] * 10, 1), 64)
    check(result, -8.0472, 5)
    assert half_width(result) > 0.5
    assert "Too few nodes" in result.flags[0]


@pytest.mark.parametrize(("dim", "budget"), [(1, 64), (10, 250)])
def test_the_default_budget_grows_with_the_dimension(dim, budget):
    assert len(log_evidence(lambda X: 0 * X[:, 0], pn.Gaussian([0] * dim, 1)).X) == budget


def test_a_narrow_second_mode():
    def two(X):
        return torch.logaddexp(bump(X, -0.5, 0.3), bump(X, 1.3, 0.05) + 2.5)

    truth = math.log(mass(-0.5, 0.3) + math.exp(2.5) * mass(1.3, 0.05))
    results = [log_evidence(two, LINE, 32, seed) for seed in range(3)]
    assert all(abs(result.mean - truth) < half_width(result) for result in results)
    assert sorted(map(half_width, results))[1] < 0.4


def test_the_mirror_image_of_a_narrow_peak_is_found():
    result = log_evidence(lambda X: bump(X.abs(), 0.8, 0.05)[:, 0] - 200 * X[:, 1] ** 2, PLANE, 64)
    check(result, math.log(2 * mass(0.8, 0.05) * mass(0, 0.05)), 0.3)


def test_modes_that_are_not_ruled_out_widen_the_interval():
    near, everywhere = 0.1 * torch.linspace(-3, 3, 12).double(), torch.linspace(-3, 3, 40).double()
    few, many = (from_data(X, bump(X, 0, 0.1), LINE) for X in (near, torch.cat([near, everywhere])))
    assert half_width(few) > 0.03
    assert half_width(many) < 0.01


def test_the_flank_of_another_mode_widens_the_interval():
    X = torch.cat([torch.linspace(-0.3, 0.3, 12), torch.tensor([1, 1.3, 1.55, 2, 2.5])]).double()
    result = from_data(X, torch.logaddexp(bump(X, 0, 0.1), bump(X, 1.45, 0.02) + 2), LINE)
    truth = math.log(mass(0, 0.1) + math.exp(2) * mass(1.45, 0.02))
    assert abs(result.mean.item() - truth) < half_width(result)
    assert "another mode" in result.flags[-1]


def test_a_run_that_is_still_climbing_a_ridge_says_so():
    along = torch.linspace(-2, 1, 40).double()
    X = torch.stack([along, 0.1 * LINE.sample(40, seed=0)[:, 0]], -1)
    rough = 1.5 * (300 * X.sum(-1)).sin()
    result = from_data(X, bump(along, 3, 0.7) + bump(X[:, 1], 0, 0.1) + rough, PLANE)
    assert "not reached" in result.flags[0]
    assert half_width(result) > 3


def test_nothing_bounds_a_run_that_has_just_risen_far_and_predicts_badly():
    depth, level = torch.linspace(500, 0, 40).double(), torch.tensor(0.0).double()
    assert _rise(depth, level, level + 100, 2).isinf()
    assert _rise(depth.flip(0), level, level + 100, 2) == 0


def test_a_jump():
    below = stats.norm.cdf(0.2 * 5**0.5)
    truth = math.log((below + (1 - below) * math.exp(-3)) / 5)

    def stepped(X):
        return -2 * X.square().sum(-1) - 3 * (X[:, 0] > 0.2)

    # Rounding alone changes one run's width several times over.
    results = [log_evidence(stepped, PLANE, 48, seed=seed) for seed in range(7)]
    assert all(abs(result.mean.item() - truth) < half_width(result) for result in results)
    assert sorted(map(half_width, results))[3] < 0.3


def test_a_cliff_is_a_boundary_and_no_misfit():
    result = log_evidence(lambda X: -2 * X.square().sum(-1) - 1e3 * (X[:, 0] > 0.2), PLANE, 48)
    check(result, math.log(stats.norm.cdf(0.2 * 5**0.5) / 5), 0.1)


def test_errors_that_do_not_average_away_stay_in_the_interval():
    X = 0.5 * PLANE.sample(128, 1, "sobol")
    result = from_data(X, -4 * X.square().sum(-1) + (300 * X.sum(-1)).sin(), PLANE)
    # A fit that smooths the ripples away is wrong by this, however many nodes it has.
    bias = math.log(special.i0(1))
    check(result, bias - math.log(9), 1)
    assert half_width(result) > bias


def test_leave_one_out_is_the_change_when_each_node_is_left_out():
    X = torch.linspace(-1, 1, 9).double().unsqueeze(-1)
    result = from_data(X, -4 * X**2 + 0.3 * (7 * X).sin(), LINE)
    base, rule = result.model.base, result.model.tangent(LINE).rule

    def estimate(rows):
        data = (t[rows] for t in (base.train_X, base.train_Y, base.train_Yvar))
        return pn.integrate_model(pn.FunctionalGP(*data, base.covar_module, base.mean_module), rule)

    whole = estimate(slice(None)).mean
    changes = torch.cat([estimate(torch.arange(9) != i).mean - whole for i in range(9)])
    assert result.diagnostics["errors"]["leave-one-out"] == pytest.approx(
        changes.norm().item(), rel=0.01
    )


@pytest.mark.parametrize("options", [{"learn_noise": True}, {"Yvar": 0.25}])
def test_noise(options):
    random = np.random.default_rng(0)

    def noisy(X):
        return bump(X, 0.3, 0.05).sum(-1) + 0.5 * random.standard_normal(len(X))

    result = log_evidence(noisy, PLANE, 48, numpy=True, **options)
    check(result, 2 * math.log(mass(0.3, 0.05)), 0.8)


def test_each_value_may_have_its_own_noise():
    X = torch.linspace(-1, 1, 20).double().repeat(2)
    stddev = torch.tensor([0.01, 3.0]).double().repeat_interleave(20)
    Y = bump(X, 0, 0.3) + stddev * LINE.sample(40, seed=0)[:, 0]
    result = from_data(X, Y, LINE, stddev**2)
    check(result, math.log(mass(0, 0.3)), 0.05)


def test_a_run_that_is_still_climbing_a_narrow_ridge_covers():
    x = np.linspace(20, 60, 80)
    y = 3 + 0.2 * x + 0.5 * np.random.default_rng(0).standard_normal(80)
    basis = np.c_[np.ones(80), x]

    def log_likelihood(T):
        return stats.norm.logpdf(y, T[:, :2] @ basis.T, T[:, 2:]).sum(1)

    # The coefficients integrate out exactly, which leaves one dimension.
    sigmas = np.linspace(0.25, 0.9, 60)
    logs = [
        stats.multivariate_normal.logpdf(y, cov=25 * basis @ basis.T + s**2 * np.eye(80))
        for s in sigmas
    ]
    truth = np.log(np.exp(logs - sigmas).sum() * (sigmas[1] - sigmas[0]))
    prior = pn.Product(stats.norm(0, 5), stats.norm(0, 5), stats.expon())
    result = log_evidence(log_likelihood, prior, 30, numpy=True)
    assert result.mean < truth - 10 and truth < result.interval()[1]
    assert "not reached" in result.flags[0]


@pytest.fixture(scope="module")
def counts():
    """Poisson counts and coin tosses, whose posteriors are Gamma(42, 1 / 10.1) and Beta(31, 71)."""
    prior = {"rate": stats.gamma(2, scale=10), "chance": stats.uniform()}

    def log_likelihood(X):
        rate, chance = X.unbind(-1)
        return 40 * rate.log() - 10 * rate + 30 * chance.log() + 70 * (1 - chance).log()

    return log_evidence(log_likelihood, prior, 40)


def test_the_parameters_are_the_posterior(counts):
    posterior = counts.parameters
    assert posterior.names == ("rate", "chance")
    draws = posterior.sample(1000, seed=0)
    assert len(draws.unique(dim=0)) > 900
    laws = stats.gamma(42, scale=1 / 10.1), stats.beta(31, 71)
    for column, whole, law in zip(draws.mT, posterior.points.mT, laws):
        assert stats.kstest(whole, law.cdf).statistic < 0.03
        assert abs(np.corrcoef(column[1:], column[:-1])[0, 1]) < 0.1
    result = pn.integrate(lambda X: X.prod(-1), posterior, 12, progress=False)
    check(result, 42 / 10.1 * 31 / 102, 0.02)


def test_the_parameters_carry_the_error_of_the_fit():
    X = torch.linspace(-1, 1, 16).double()
    Y = bump(X, 0, 0.3) + LINE.sample(16, seed=2)[:, 0]
    posterior = from_data(X, Y, LINE, Yvar=None, learn_noise=True).parameters
    result = pn.integrate_data(X, X, posterior)
    draws_alone = pn.Empirical(posterior.points, sampling_error=True)
    assert result.stddev > 1.5 * pn.integrate_data(X, X, draws_alone).stddev
    check(result, 0, 0.5)


def test_the_corner_plot(counts):
    axes = pn.plotting.corner(counts).axes
    assert [ax.get_xlabel() for ax in axes[2:]] == ["rate", "chance"]
    inner = axes[2].collections[1].get_paths()[0]
    inside = inner.contains_points(counts.parameters.sample(2000, seed=1).numpy())
    assert inside.mean() == pytest.approx(0.5, abs=0.06)
    assert pn.plotting.corner(counts, ["chance"]).axes[0].get_xlabel() == "chance"
    with pytest.raises(ValueError, match="no parameter 'mean'"):
        pn.plotting.corner(counts, ["mean"])
    plt.close("all")
