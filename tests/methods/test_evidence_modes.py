"""Starts, mirror images and rugged likelihoods; scales, funnels and flat ones; the posterior."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributions as td
from problems import statistical_models
from scipy import integrate, special, stats

import pn_torch as pn
from pn_torch.measures.bijected import _Covariance

log_evidence = partial(pn.log_evidence, progress=False)
Q, LINE = pn.quantities, pn.Gaussian(0, 1)


def covers(result, truth, widest=math.inf):
    lower, upper = (end.item() for end in result.interval())
    return lower <= truth <= upper and upper - lower <= 2 * widest


def mean_of(result, column):
    """The row of the summary."""
    return [row for row in result.summary().rows if row.quantity == "Mean"][column]


def has_mean(result, column, truth, widest):
    row = mean_of(result, column)
    return abs(row.estimate - truth) < row.upper - row.lower < 2 * widest


def lynx_and_hare(**options):
    """Lotka and Volterra's equations on the pelts of 1900 to 1920. Sampling gives -16.668."""
    hares = "30 47.2 70.2 77.4 36.3 20.6 18.1 21.4 22 25.4 27.1 40.3 57 76.6 52.3 19.5 11.2 7.6"
    lynxes = "4 6.1 9.8 35.2 59.4 41.7 19 13 8.3 9.1 7.4 8 12.3 19.5 45.7 51.1 29.7 15.8 9.7 10.1"
    seen = np.log(np.array([f"{hares} 14.6 16.2 24.7".split(), f"{lynxes} 8.6".split()], float))

    def log_likelihood(x):
        def rate(y, _):
            return x[0] - x[1] * math.exp(min(y[1], 20)), x[3] * math.exp(min(y[0], 20)) - x[2]

        logs = integrate.odeint(rate, np.log(x[4:6]), range(21), mxstep=100_000)
        return stats.norm.logpdf(seen.T, logs, x[6]).sum()

    medians, spreads = [1, 0.05, 1, 0.05, 10, 10, 1 / math.e], [0.5, 0.7, 0.5, 0.7, 1, 1, 1]
    prior = pn.Product(*(stats.lognorm(s, scale=m) for m, s in zip(medians, spreads)))
    return log_evidence(log_likelihood, prior, numpy=True, pointwise=True, **options)


def from_data(X, Y, prior):
    study = pn.Study(pn.Evidence(prior))
    study.add(X, Y)
    return study.result()


def log_integral(log_f, lower, upper):
    grid, step = np.linspace(lower, upper, 20_001, retstep=True)
    return special.logsumexp(log_f(grid)) + math.log(step)


def test_the_lynx_and_the_hare_from_a_start():
    result = lynx_and_hare(start=[0.55, 0.028, 0.8, 0.024, 34, 5.9, 0.24])
    assert covers(result, -16.668, 0.3) and not result.flags
    assert result.mean.item() == pytest.approx(-16.668, abs=0.1)


def test_the_lynx_and_the_hare_without_one():
    result = lynx_and_hare()
    assert covers(result, -16.668) and (result.flags or covers(result, -16.668, 0.5))


@pytest.mark.parametrize("seed", [11, 21])
def test_a_smooth_local_peak_of_theirs_does_not_pass_for_the_highest(seed):
    """With a known noise, only the transects can tell. Sampling gives -14.55."""
    model = statistical_models.lynx_and_hare()

    def log_likelihood(X):
        with np.errstate(all="ignore"):
            return model.log_likelihood(np.c_[X, np.full(len(X), 0.25)])

    prior = pn.Product(*model.priors[:6])
    assert covers(log_evidence(log_likelihood, prior, seed=seed, numpy=True), -14.55)


def test_a_low_peak_of_a_rugged_likelihood_is_only_a_lower_bound():
    times = torch.linspace(0, 10, 40).double()

    def wave(X):
        curves = X[:, :1] * (X[:, 1:2] * times).cos()
        return td.Normal(curves, X[:, 2:]).log_prob(2 * (9 * times).cos()).sum(-1)

    prior = pn.Product(stats.lognorm(1), stats.lognorm(0.5, scale=2), stats.lognorm(1))
    result = log_evidence(wave, prior, 64)
    lower, upper = (end.item() for end in result.interval())
    assert -math.inf < lower < result.mean < upper == math.inf
    assert "may be elsewhere" in result.flags[-1] and mean_of(result, 0).upper == math.inf


def frequency_fit(span):
    """A sine's log-likelihood in its frequency, and the log evidence under U(0, 20)."""
    random = np.random.default_rng(span)
    times = np.sort(random.uniform(0, span, 40))
    values = 1.2 * np.sin(7.3 * times) + 0.4 * random.standard_normal(40)

    def log_f(w):
        return -((values - 1.2 * np.sin(w.reshape(-1, 1) * times)) ** 2).sum(-1) / 0.32

    return log_f, log_integral(log_f, 7, 7.6) - math.log(20)


def test_a_rugged_line_with_gaps_is_only_a_lower_bound():
    log_f, truth = frequency_fit(100)
    result = log_evidence(log_f, pn.Uniform(0, 20), numpy=True)
    assert covers(result, truth) and "may be elsewhere" in result.flags[-1]


def test_a_rugged_line_is_settled_once_its_gaps_are_filled():
    log_f, truth = frequency_fit(10)
    result = log_evidence(log_f, pn.Uniform(0, 20), 200, numpy=True)
    assert covers(result, truth, 0.2) and not result.flags


def test_a_flank_with_no_room_for_transects_is_only_a_lower_bound():
    random = np.random.default_rng(77)
    times = np.sort(random.uniform(0, 40, 40))
    values = 1.2 * np.sin(7.3 * times) + 0.4 * random.standard_normal(40)

    def log_f(X):
        return -((values - X[:, 1:] * np.sin(X[:, :1] * times)) ** 2).sum(-1) / 0.32

    # A grid gives the truth.
    assert covers(log_evidence(log_f, pn.Uniform([0, 0], [20, 3]), numpy=True), -26.34)


def test_a_second_start_on_another_mode_is_climbed():
    centers = torch.tensor([[1.0, 0.4], [-0.3, -1.2]]).double()

    def two(X):
        return (-(X[:, None] - centers).square().sum(-1) / (2 * 0.1**2)).logsumexp(-1)

    prior = {"a": LINE, "b": LINE}
    result = log_evidence(two, prior, 64, start=[{"b": 0.45, "a": 1}, {"b": -1.4, "a": 0}])
    assert result.X[:2].tolist() == [[1, 0.45], [0, -1.4]]
    masses = stats.multivariate_normal([0, 0], 1.01).pdf(centers) * 2 * math.pi * 0.01
    assert covers(result, math.log(masses.sum()), 0.5)


@pytest.mark.parametrize(
    ("start", "message"),
    [([0.5], "start"), ([0.5, math.nan], "finite"), ([0.5, 2], "rules out"), ({"a": 0.5}, "'b'")],
)
def test_a_bad_start_is_refused(start, message):
    with pytest.raises(ValueError, match=message):
        pn.Evidence({"a": LINE, "b": pn.Uniform(0, 1)}, start=start)


@pytest.mark.parametrize("center", [0.0, 3.0])
def test_an_even_likelihood_has_both_of_its_modes(center):
    def even(x):
        return -(((x**2 - 4) / 0.4) ** 2) / 2

    def log_likelihood(X):
        return even(X[:, 0]) - ((X[:, 1:] - 1) / 0.3).square().sum(-1) / 2

    result = log_evidence(log_likelihood, pn.Gaussian([center, 0, 0, 0], 25), 64)
    sides = [
        log_integral(lambda x: even(x) + stats.norm.logpdf(x, center, 5), *ends)
        for ends in ((-4, 0), (0, 4))
    ]
    others = 3 * math.log(0.3 * math.sqrt(2 * math.pi) * stats.norm.pdf(1, 0, math.hypot(5, 0.3)))
    assert covers(result, special.logsumexp(sides) + others, 0.1)
    assert has_mean(result, 0, 1.99 * math.tanh((sides[1] - sides[0]) / 2), 0.1)


def test_the_labels_of_a_mixture_are_swapped():
    def bump(X, mean, spread):
        return -(((X[:, 0] - mean) / 0.1) ** 2 + ((X[:, 1].log() - spread) / 0.1) ** 2) / 2

    def log_likelihood(X):
        first, second = X[:, :2], X[:, 2:]
        one = bump(first, -1, 0.5) + bump(second, 0.5, -0.5)
        return one.logaddexp(bump(second, -1, 0.5) + bump(first, 0.5, -0.5))

    prior = pn.Product(LINE, stats.lognorm(1), LINE, stats.lognorm(1))
    result = log_evidence(log_likelihood, prior, 72, start=[-1, 1.6, 0.5, 0.6])
    each = stats.norm.pdf([-1, 0.5, 0.5, -0.5], 0, 1.01**0.5) * 0.1 * math.sqrt(2 * math.pi)
    assert covers(result, math.log(2 * each.prod()), 0.05)
    assert has_mean(result, 0, -0.25 / 1.01, 0.05)


def test_a_funnel():
    def funnel(X):
        return -((X[:, 1] / X[:, 0].exp()) ** 2 + (X[:, 1] - 0.3) ** 2) / 2 - X[:, 0]

    result = log_evidence(funnel, pn.Gaussian([0, 0], [2.25, 25]))
    assert covers(result, -2.107, 0.05) and has_mean(result, 0, -0.708, 0.1)


def test_means_with_unknown_spreads():
    noise = np.random.default_rng(1).standard_normal((10, 5))
    values, truth = [-7, 20, 3, 0, 12] + noise * [0.5, 1, 2, 4, 6], 0.0

    def log_likelihood(X):
        return stats.norm.logpdf(values, X[:, None, :5], X[:, None, 5:]).sum((1, 2))

    # Given its spread, each group's mean integrates out.
    for mean, spread in zip(values.mean(0), values.std(0)):

        def log_f(s, mean=mean, spread=spread):
            fit = -9 * np.log(s * math.sqrt(2 * math.pi)) - 5 * (spread / s) ** 2 - math.log(10) / 2
            prior = stats.norm.logpdf(mean, 0, np.hypot(100, s / 10**0.5))
            return fit + prior + stats.halfcauchy.logpdf(s, 0, 5)

        truth += log_integral(log_f, spread / 10, 20 * spread)
    prior = pn.Product(*[stats.norm(0, 100)] * 5, *[stats.halfcauchy(0, 5)] * 5)
    result = log_evidence(log_likelihood, prior, numpy=True)
    assert covers(result, truth, 0.3) and not result.flags


def test_the_noise_of_a_line_is_not_searched_for():
    x = np.linspace(20, 60, 80)
    y = 3 + 0.2 * x + 0.5 * np.random.default_rng(0).standard_normal(80)
    prior = pn.Product(stats.norm(0, 5), stats.norm(0, 5), stats.expon())
    study = pn.Study(pn.Evidence(prior), 200)
    while len(study.Y) < 44:
        for trial in study.ask(1):
            a, b, s = trial.x.tolist()
            study.tell(trial.id, stats.norm.logpdf(y, a + b * x, s).sum())
    best = stats.norm.logpdf(
        residuals := y - np.polyval(np.polyfit(x, y, 1), x), 0, residuals.std()
    )
    assert study.Y.max() > best.sum() - 3


def test_a_flat_likelihood_with_a_hole_is_no_worse_than_an_average():
    def hole(X):
        return torch.zeros(len(X)).masked_fill(X.square().sum(-1) < 3.5, -math.inf)

    chance, result = stats.chi2.sf(3.5, 6), log_evidence(hole, pn.Gaussian([0] * 6, 1))
    assert covers(result, math.log(chance), 1.1 * 1.96 * ((1 - chance) / chance / 150) ** 0.5)


def test_the_posterior_stops_at_the_boundary():
    result = log_evidence(lambda X: (-8 * X.log()).where(X > 4.2, -math.inf), pn.Uniform(0, 100))
    assert covers(result, math.log(4.2**-7 / 700), 0.06)
    assert (result.parameters.points <= 4.2).double().mean() < 0.02
    assert covers(pn.integrate(lambda X: X, result.parameters, 8, progress=False), 4.9, 0.1)


def test_the_caution_of_a_run_carries_over_to_its_parameters():
    X = torch.linspace(-2, 2, 7).double()
    result = from_data(X, -300 * (X - 0.3).abs(), LINE)
    posterior, T = result.parameters, torch.linspace(-1, 1, 6).double()
    plain = pn.integrate_data(T, T, posterior)
    joint = pn.Product(posterior, pn.Uniform(0, 1))
    for each in (
        plain,
        plain.estimate(Q.Quantile(0.5)),
        pn.integrate_data(T, T, [posterior]),
        pn.integrate_data(nodes := joint.sample(8, 0), nodes.sum(-1), joint),
        pn.integrate_model(pn.FunctionalGP(T, T), posterior),
        log_evidence(lambda X: -(X**2), posterior, 6),
    ):
        assert each.interval()[1].isinf().all()
        assert any(result.flags[0] in flag for flag in each.flags)


@pytest.fixture(scope="module")
def shares():
    counts = torch.tensor([300.0, 120, 500, 80]).double()
    prior = {"share": td.Dirichlet(torch.ones(4))}
    return log_evidence(lambda X: X.log() @ counts, prior, 48, start=[0.3, 0.1, 0.5, 0.1])


def test_a_dirichlet_prior_has_coordinates_of_its_own(shares, tmp_path):
    truth = special.gammaln([301, 121, 501, 81]).sum() - special.gammaln(1004) + math.log(6)
    assert covers(shares, truth, 0.1) and has_mean(shares, 3, 81 / 1004, 0.001)
    assert len(shares.parameters.points.unique(dim=0)) > 10_000
    shares.save(tmp_path / "shares.json")
    torch.testing.assert_close(pn.load(tmp_path / "shares.json").interval(), shares.interval())


def test_the_summary_is_a_table_of_the_parameters(shares):
    summary, law = shares.summary(Q.Probability(above=0.09)), stats.beta(81, 923)
    truths = law.mean(), law.std(), *law.ppf([0.05, 0.5, 0.95]), law.sf(0.09)
    rows = [row for row in summary.rows if row.output == "share[3]"]
    for row, truth in zip(rows, truths, strict=True):
        assert abs(row.estimate - truth) < row.upper - row.lower < 0.15 * truth
    assert [line.split()[0] for line in repr(summary).splitlines()[:2]] == ["Parameter", "share[0]"]
    assert summary._repr_html_().count("<tr>") == 5
    with pytest.raises(ValueError, match="no function of random inputs"):
        shares.estimate(Q.Mean())


def test_an_lkj_prior():
    def log_f(r):
        return -(((r - 0.6) / 0.05) ** 2) / 2

    # Each correlation of three variables is 2 Beta(eta + 1/2, eta + 1/2) - 1.
    truth = log_integral(lambda r: log_f(r) + stats.beta.logpdf(r, 2.5, 2.5, -1, 2), 0, 0.99)
    result = log_evidence(lambda X: log_f(X[:, 3]), td.LKJCholesky(3, 2.0), 56)
    assert covers(result, truth, 0.1)


def test_the_jacobian_of_a_covariances_coordinates():
    transform, y = _Covariance(3), torch.linspace(-0.5, 0.9, 6).double()
    rows, columns = torch.tril_indices(3, 3)
    jacobian = torch.autograd.functional.jacobian(lambda y: transform(y)[rows, columns], y)
    torch.testing.assert_close(transform.log_abs_det_jacobian(y, None), jacobian.logdet())


def test_a_wishart_prior():
    prior = td.Wishart(torch.tensor(4.0), torch.eye(2))
    X = pn.as_measure(prior).sample(40, seed=0)
    # E det(W)^k exp(-tr W / 2) is a ratio of two of its normalising constants.
    result = from_data(X, X.view(-1, 2, 2).logdet() - (X[:, 0] + X[:, 3]) / 2, prior)
    truth = special.multigammaln(3, 2) - special.multigammaln(2, 2) - 4 * math.log(2)
    assert covers(result, truth, 0.2)
