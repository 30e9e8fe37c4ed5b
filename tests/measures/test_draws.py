"""Draws as a measure: how they are read, their error, and their control variates."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributions as td
import xarray as xr
from chains import chain, gaussian, standard
from scipy import stats

import pn_torch as pn
from pn_torch.measures.stored import decode, encode


def average(draws, f):
    """The estimate of E f from its values at all draws, and the 95% half-width."""
    values = f(draws.points)
    half_width = 2 * draws.error_of(lambda weights: weights @ values).norm()
    return (draws.rule_weights @ values).item(), half_width.item()


def first(X):
    return X[:, 0]


def test_arrays_and_tables_are_read():
    X = chain(0, 0.5, (2, 40, 3))
    for samples in (X, X.numpy(), list(X), X.float()):
        draws = pn.Draws(samples)
        assert draws.chains == 2 and draws.points.allclose(X.flatten(0, 1), atol=1e-6)
    assert pn.Draws(X[0]).chains == 1 and pn.Draws(X[0, :, 0]).dim == 1
    assert pn.Draws(X[..., 0], group_by_chain=True).points.equal(X[..., :1].flatten(0, 1))
    assert pn.Draws(pd.DataFrame(X[0].numpy(), columns=list("abc"))).names == ("a", "b", "c")


def test_sites_keep_their_shapes_with_chains_or_without():
    X = chain(0, 0.5, (2, 40, 7))
    grouped = {"W": X[..., :4].unflatten(-1, (2, 2)), "s": X[..., 4], "b": X[..., 5:].numpy()}
    flat = {key: value.reshape(80, *value.shape[2:]) for key, value in grouped.items()}
    for samples, chains in ((grouped, 2), (flat, 1)):
        draws = pn.Draws(samples)
        assert draws.names == ("W[0,0]", "W[0,1]", "W[1,0]", "W[1,1]", "s", "b[0]", "b[1]")
        assert draws.chains == chains and draws.points.equal(X.flatten(0, 1))
        assert draws.sites(draws.points)["W"].equal(flat["W"])
    # One site of two dimensions: the longer one counts the draws.
    assert pn.Draws({"b": X[0]}).dim == 7 and pn.Draws({"s": X[..., 0]}).chains == 2
    assert pn.Draws({"s": X[0]}, group_by_chain=True).dim == 1
    posterior = xr.Dataset({"s": (("draw", "chain"), X[..., 0].T.numpy())})
    assert pn.Draws(posterior).points.equal(X[..., :1].flatten(0, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.randn(4, 100),), "group_by_chain"),
        ((torch.zeros(2, 3, 4, 5),), "chains x n x d"),
        (([torch.zeros(40, 2), torch.zeros(50, 2)],), "one length"),
        (({"a": torch.zeros(40), "b": torch.zeros(50)},), "same number of draws"),
        ((torch.full((40, 2), math.nan),), "finite"),
        ((chain(0, 0, (1, 64, 2)), lambda X: X[..., 0].log()), "not the density of these draws"),
        ((chain(0, 0, (1, 64, 2)), lambda X: X), "return 1 number"),
        ((chain(0, 0, (1, 64, 2)), lambda x: -x.square().sum() / 2), "pointwise=True"),
        ((chain(0, 0, (1, 64, 2)), lambda X: standard(X - X.mean(0))), "depends on the others"),
        (({"a": chain(0, 0, (64, 1, 1))[:, 0, 0]}, lambda p: p["b"]), "KeyError: 'b'"),
        ((chain(0, 0, (1, 64, 2)), None, torch.zeros(64, 3)), "3 columns"),
        ((chain(0, 0, (1, 64, 2)), None, torch.zeros(60, 2)), "shape"),
        ((chain(0, 0, (1, 64, 2)), standard, lambda X: X), "not the gradient"),
        ((chain(0, 0, (1, 64, 2)), lambda X: standard(X.detach().float())), "pass its gradient"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pn.Draws(*arguments)


def test_every_form_of_the_density_gives_the_same_weights():
    X = chain(1, 0.3, (2, 100, 3))
    sites, single = {"b": X[..., :2], "s": X[..., 2]}, torch.eye(3, dtype=torch.float32)
    wanted = pn.Draws(X, standard)
    assert wanted.degree > 1
    for samples, given in [
        (X, {"score": -X}),
        (X, {"score": -X.flatten(0, 1).numpy()}),
        (X, {"score": torch.neg}),
        (X, {"log_prob": lambda x: -x @ x / 2, "pointwise": True}),
        (X, {"log_prob": lambda X: -np.sum(X**2, axis=1) / 2, "numpy": True}),
        (X, {"log_prob": stats.multivariate_normal(np.zeros(3)).logpdf}),
        (X, {"log_prob": lambda X: -(X * X.detach()).sum(-1) / 2}),  # autograd gives half
        (X, {"log_prob": lambda X: standard(X @ single)}),
        (sites, {"log_prob": standard}),
        (sites, {"log_prob": lambda p: standard(p["b"]) - p["s"] ** 2 / 2}),
        (sites, {"log_prob": lambda p: -(p["b"] @ p["b"] + p["s"] ** 2) / 2, "pointwise": True}),
        (sites, {"score": lambda p: {"s": -p["s"], "b": -p["b"]}}),
        (sites, {"score": {"s": -sites["s"], "b": -sites["b"]}}),
    ]:
        assert pn.Draws(samples, **given).rule_weights.allclose(wanted.rule_weights, atol=1e-6)
    with torch.inference_mode():
        assert pn.Draws(X.clone(), standard).rule_weights.allclose(wanted.rule_weights)


def test_a_normal_has_its_exact_moments_in_any_units():
    scales = torch.tensor([1e-6, 1.0, 1e5], dtype=torch.float64)
    samples, law = gaussian(2, 0.8, 3)
    draws = pn.Draws(samples * scales, lambda X: law.log_prob(X / scales))
    X = draws.points / scales - law.mean
    assert (draws.rule_weights @ X).abs().max() < 1e-8
    assert (X.mT * draws.rule_weights @ X).allclose(law.covariance_matrix, atol=1e-8)
    Z = draws.standard().points
    assert Z.T.cov(correction=0).allclose(torch.eye(3).double(), atol=1e-9)
    assert draws.unstandardize(Z).allclose(draws.points, rtol=1e-9, atol=0)


@pytest.mark.parametrize(("chains", "correlation"), [(4, 0), (4, 0.9), (1, 0.99), (16, 0.9)])
def test_the_error_is_that_of_the_autocorrelation(chains, correlation):
    shape = chains, 4000 // chains, 1
    found = np.array([average(pn.Draws(chain(s, correlation, shape)), first) for s in range(100)])
    exact = 1.96 * ((1 + correlation) / (1 - correlation) / 4000) ** 0.5
    assert (np.abs(found[:, 0]) < found[:, 1]).mean() >= 0.91
    assert 1 < np.median(found[:, 1]) / exact < 1.6


@pytest.mark.parametrize("chains", [2, 4, 12])
def test_chains_that_disagree_or_start_far_off_widen_the_interval(chains):
    for seed in range(10):
        X = chain(seed, 0.5, (chains, 1000, 2))
        apart = pn.Draws(X + 0.5 * (torch.arange(chains) < chains / 2)[:, None, None])
        early = pn.Draws(X + 20 * 0.9 ** torch.arange(1000)[:, None])
        for draws, caution in ((apart, "disagree"), (early, "warm-up")):
            mean, half_width = average(draws, first)
            assert abs(mean) < half_width and caution in draws.cautions[0]


def test_chains_that_are_stuck_have_not_converged():
    X = chain(0, 0.5, (4, 500, 2))
    modes = X + torch.tensor([4, 4, 4, -4])[:, None, None]
    for samples in (modes, modes.flatten(0, 1), X[0].cumsum(0), torch.ones(100, 2)):
        draws = pn.Draws(samples, standard)
        assert not draws.converged and not draws.degree and draws.cautions
    assert pn.Draws(X).converged and not pn.Draws(X).cautions


def test_repeated_states_count_once():
    X = chain(3, 0, (4, 100, 2))
    once, often = pn.Draws(X, standard), pn.Draws(X.repeat_interleave(10, 1), standard)
    assert often.effective_size == pytest.approx(once.effective_size, rel=0.3)
    found = [average(draws, lambda X: X[:, 0].abs()) for draws in (once, often)]
    assert found[1] == pytest.approx(found[0], rel=0.1)


@pytest.mark.parametrize(
    ("law", "log_density"),
    [
        (stats.halfnorm(), lambda x: -x * x / 2),
        (stats.expon(), torch.neg),
        (stats.gamma(0.5), lambda x: -x - x.log() / 2),
        (stats.beta(1, 3), lambda x: 2 * (-x).log1p()),
        (stats.uniform(0.37, 1.9), lambda x: 0 * x),
        (stats.truncnorm(-2.2, np.inf), lambda x: -x * x / 2),
        # No draw shows this end. The density does.
        (stats.truncnorm(-3.2, np.inf), lambda x: (-x * x / 2).where(x > -3.2, -math.inf)),
        (stats.t(3), lambda x: -2 * (x * x / 3).log1p()),
    ],
)
def test_bounded_and_heavy_parameters_are_covered(law, log_density):
    found = []
    for seed in range(6):
        X = chain(seed, 0.5, (4, 1000, 2))
        X[..., 0] = torch.tensor(law.ppf(stats.norm.cdf(X[..., 0])))
        X[..., 1] += X[..., 0]
        draws = pn.Draws(X, lambda X: log_density(X[:, 0]) - X.diff()[:, 0].square() / 2)
        found.append(average(draws, lambda X: X.sum(-1)))
    errors, half_widths = np.abs(np.array(found) - [2 * law.mean(), 0]).T
    alone = 1.96 * (3 * (4 * law.var() + 1) / 4000) ** 0.5
    assert (errors < half_widths + 1e-8).sum() >= 5 and np.median(half_widths) < alone / 3


def test_a_bug_beside_the_draws_is_no_end_of_the_support():
    X = chain(0, 0, (2, 200, 1))
    table = -torch.ones(int(2 * X.abs().max()) + 1, dtype=torch.float64)
    with pytest.raises(IndexError, match="asked beside the draws"):
        pn.Draws(X, lambda X: table[(2 * X[:, 0].abs()).long()] * X[:, 0] ** 2 / 2)
    half = pn.Draws(X.abs(), lambda X: td.HalfNormal(1.0, validate_args=True).log_prob(X))
    assert average(half, first)[0] == pytest.approx((2 / math.pi) ** 0.5, abs=1e-3)


def test_an_end_that_may_be_a_missed_tail_widens_the_interval():
    draws = pn.Draws(chain(69, 0.95, (4, 500, 1)), standard)  # the one such case in 150
    mean, half_width = average(draws, first)
    assert draws.degree and 0.05 < abs(mean) < half_width


def test_an_oblique_boundary_leaves_the_scores_unused():
    ordered = chain(0, 0, (4, 500, 2)).sort().values
    draws = pn.Draws(ordered, lambda X: standard(X).where(X[:, 0] < X[:, 1], -math.inf))
    assert not draws.degree and "several parameters" in draws.cautions[0]
    assert not pn.Draws(ordered, score=-ordered).degree


@pytest.mark.parametrize("counts", [(30.0, 50.0, 40.0), (1.0, 1.0, 4.0)])
def test_shares_that_sum_to_one_are_covered(counts):
    law = td.Dirichlet(torch.tensor(counts, dtype=torch.float64))
    X = np.random.default_rng(0).dirichlet(counts, (4, 500))
    for given in ({"log_prob": law.log_prob}, {"score": (np.array(counts) - 1) / X}):
        mean, half_width = average(pn.Draws(X, **given), first)
        assert abs(mean - law.mean[0]) < half_width + 1e-9
        assert half_width < (1e-5 if counts[0] > 1 else 0.02)


def test_discrete_and_constant_parameters_are_conditioned_on():
    X = chain(0, 0, (4, 500, 3))
    X[..., 1], X[..., 2] = (X[..., 1] > 0).double(), 0.3
    X[..., 0] += X[..., 1]
    draws = pn.Draws(X, lambda X: -(X[:, 0] - X[:, 1]).square() / 2)
    assert average(draws, lambda X: X[:, 0] - X[:, 1])[0] == pytest.approx(0, abs=1e-8)
    mean, half_width = average(draws, first)
    assert abs(mean - 0.5) < half_width and 0.01 < half_width < 0.05


@pytest.mark.parametrize(
    "wrong",
    [
        lambda X: -standard(X),
        lambda X: 1.2 * standard(X),
        lambda X: standard(X) - 0.2 * X[:, 1],  # a Jacobian is missing
        lambda X: standard(X.sinh()),
        lambda X: standard(X) + 0.2 * X[:, 0] * X[:, 1],
        lambda X: standard(X[:, :2]),
    ],
)
def test_a_score_that_does_not_fit_is_not_used(wrong):
    for seed in range(3):
        X = chain(seed, 0.5, (4, 1000, 3))
        draws = pn.Draws(X, wrong)
        assert "does not fit" in draws.cautions[0]
        assert average(draws, first) == average(pn.Draws(X), first)


def test_a_right_score_is_used_in_many_parameters():
    found = [pn.Draws(chain(seed, 0.5, (2, 300, 20)), score=torch.neg) for seed in range(20)]
    assert sum(draws.degree > 0 for draws in found) >= 19


def test_the_jackknife_of_a_high_degree_is_widened_until_it_covers():
    found = [pn.Draws(chain(seed, 0.98, (4, 500, 2)), standard) for seed in range(30)]
    means, half_widths = np.array([average(d, lambda X: (X[:, 0] / 2).exp()) for d in found]).T
    assert (np.abs(means - math.exp(1 / 8)) < half_widths).sum() >= 27
    assert np.median(half_widths) < 1e-3


def test_it_is_stored_without_its_density():
    X = chain(0, 0.5, (2, 100, 3))
    draws = pn.Draws({"b": X}, lambda p: standard(p["b"]))
    for other in (decode(encode(draws)), pickle.loads(pickle.dumps(draws))):
        assert other.matches(draws) and other.names == draws.names and repr(other) == repr(draws)
        assert average(other, first) == average(draws, first)
        assert other.sites(X)["b"].equal(X)
    assert not draws.matches(pn.Draws(X))


def test_points_may_be_given_as_sites():
    X = chain(0, 0.5, (1, 40, 7))[0]
    draws = pn.Draws({"W": X[:, :4].unflatten(-1, (2, 2)), "s": X[:, 4], "b": X[:, 5:]})
    assert draws.check_points(draws.sites(X[:3])).equal(X[:3])
    with pytest.raises(ValueError, match=r"no column 'b\[1\]'"):
        draws.check_points(draws.sites(X) | {"b": X[:, :1]})
