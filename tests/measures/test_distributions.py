"""Conversions from torch and SciPy give the right values, or are refused with their cause."""

import copy
import math

import gpytorch
import numpy as np
import pytest
import torch
import torch.distributions as td
from distributions import outcome
from gpytorch import priors
from problems import distributions
from scipy import special, stats

import pn_torch as pn
from pn_torch.measures.tabulated import Tabulated

TD, Affine, t = td.TransformedDistribution, td.AffineTransform, torch.tensor
NEW = pytest.mark.skipif(not hasattr(stats, "Mixture"), reason="needs SciPy 1.15")
DATA = np.random.default_rng(0).gamma(2, size=200)
HISTOGRAM = np.histogram(DATA, 60)


def means(distribution, power=1):
    measure = pn.as_measure(distribution)
    return measure.moments(power * torch.eye(measure.dim, dtype=torch.long)).tolist()


def two_modes(weights=(0.3, 0.7)):
    return td.MixtureSameFamily(td.Categorical(t(weights)), td.Normal(t([-3.0, 3.0]), 0.2))


def mixed(components):
    return td.MixtureSameFamily(td.Categorical(t([0.25, 0.75])), components)


def normal_pair(**covariance):
    return td.MultivariateNormal(t([[0.0, 1.0], [4.0, 9.0]]), **covariance)


MEANS = {
    "scaled Poisson": (lambda: TD(td.Poisson(0.5), Affine(0, 2)), [1]),
    "squared Bernoulli": (
        lambda: TD(td.Bernoulli(0.25), [Affine(1, 2), td.PowerTransform(2)]),
        [3],
    ),
    "moved mixture of counts": (lambda: TD(mixed(td.Poisson(t([1.0, 50]))), Affine(1, 2)), [76.5]),
    "two modes": (lambda: TD(two_modes(), Affine(1, 2)), [3.4]),
    "a light mode": (lambda: TD(two_modes((1e-5, 1 - 1e-5)), Affine(0, -1)), [-3 + 6e-5]),
    "two boxes": (lambda: TD(mixed(td.Uniform(t([0.0, 7]), t([1.0, 9]))), Affine(0, 2)), [12.25]),
    "shifted Poisson": (lambda: stats.poisson(3, loc=0.1), [3.1]),
    "shifted by position": (lambda: stats.binom(10, 0.3, -0.7), [2.3]),
    "a large count": (lambda: td.Binomial(10**8, 0.25), [2.5e7]),
    "values": (lambda: stats.rv_discrete(values=([1, 4], [0.25, 0.75])), [3.25]),
    "expanded": (
        lambda: td.Gumbel(t([0.0, 10]), 1).expand([2, 2]),
        np.array([0, 10, 0, 10]) + np.euler_gamma,
    ),
    "a shared transform": (
        lambda: TD(td.Normal(t([[0.0], [1.0]]), 1), Affine(t([0.0, 10]), t([1.0, -2]))),
        [0, 10, 1, 8],
    ),
    "a shared factor": (lambda: mixed(normal_pair(scale_tril=t([[1.0, 0], [2, 1]]))), [3, 7]),
    "a shared covariance": (lambda: normal_pair(covariance_matrix=torch.eye(2)), [0, 1, 4, 9]),
    "shared weights": (lambda: mixed(td.Normal(t([[0.0, 4], [8, 0]]), 1)), [3, 2]),
    "half normal": (lambda: td.HalfNormal(2.0), [math.sqrt(8 / math.pi)]),
    "generalised Pareto": (lambda: td.GeneralizedPareto(1.0, 2.0, -0.25), [2.6]),
    "a GPyTorch prior": (lambda: gpytorch.priors.GammaPrior(3.0, 6.0), [0.5]),
    "a heavy tail": (lambda: stats.pareto(1.16), [7.25]),
    "Zipf": (lambda: stats.zipf(6.5), [special.zeta(5.5) / special.zeta(6.5)]),
    "histogram": (lambda: stats.rv_histogram(HISTOGRAM), [stats.rv_histogram(HISTOGRAM).mean()]),
    "kernel density": (lambda: stats.gaussian_kde([*DATA, 500]), [(DATA.sum() + 500) / 201]),
    "a fixed input": (lambda: pn.Product(stats.expon(), 3, np.float32(0.5), t(2)), [1, 3, 0.5, 2]),
}


@pytest.mark.parametrize("name", MEANS)
def test_means(name):
    if name == "generalised Pareto" and not hasattr(td, "GeneralizedPareto"):
        pytest.skip("this torch has none")
    build, exact = MEANS[name]
    assert means(build()) == pytest.approx(exact, rel=2e-7, abs=1e-9)


@pytest.mark.parametrize(
    "name", ["scaled Poisson", "two modes", "shifted Poisson", "a fixed input"]
)
def test_integrals(name):
    build, exact = MEANS[name]
    result = pn.integrate(lambda X: X.sum(-1), build(), budget=16, progress=False)
    assert abs(result.mean - sum(exact)) < 4 * result.stddev + 1e-6 < 0.05


def test_the_fourth_central_moment_of_zipf():
    atoms = pn.as_measure(stats.zipf(6.5))
    moment = atoms.weights @ (atoms.points[:, 0] - stats.zipf(6.5).mean()) ** 4
    assert moment == pytest.approx(0.07177, abs=1e-4)  # what atoms below 1e-17 would add


def test_a_half_cauchy_has_its_quantiles():
    U = t([[0.1], [0.5], [0.99]]).double()
    X = pn.as_measure(td.HalfCauchy(2.0)).from_unit(U)
    torch.testing.assert_close(X, 2 * (math.pi * U / 2).tan())


@NEW
def test_scipys_random_variables():
    assert pn.as_measure(stats.Normal(mu=1, sigma=2)).matches(pn.Gaussian(1, 4))
    assert means(stats.truncate(stats.Normal(), 0)) == pytest.approx([math.sqrt(2 / math.pi)])
    gamma = stats.make_distribution(stats.gamma)(a=0.7)
    assert means(1 - 2 * gamma) == pytest.approx([-0.4])
    assert pn.as_measure(gamma).score_range == (-25, 25)
    with pytest.raises(ValueError, match="array parameters"):
        pn.as_measure(stats.Normal(mu=[0, 1]))


def test_gpytorchs_normals_keep_each_entry_with_its_variance():
    variances, normals = t([1.0, 2, 3, 4, 5, 6]), gpytorch.distributions
    mean = torch.arange(6.0)
    for given, order in [
        (normals.MultivariateNormal(mean, variances.diag()), range(6)),
        (normals.MultivariateNormal(mean.view(2, 3), variances.view(2, 3).diag_embed()), range(6)),
        (normals.MultitaskMultivariateNormal(mean.view(3, 2), variances.diag()), range(6)),
        (
            normals.MultitaskMultivariateNormal(
                mean.view(3, 2), variances.diag(), interleaved=False
            ),
            [0, 3, 1, 4, 2, 5],
        ),
    ]:
        assert means(given) == pytest.approx(mean.tolist())
        assert means(given, 2) == pytest.approx((mean**2 + variances[list(order)]).tolist())


@pytest.mark.parametrize(
    "distribution, exact",
    [
        (TD(td.MultivariateNormal(torch.zeros(2), torch.eye(2) / 4), td.ExpTransform()), 1.13315),
        (TD(td.Normal(0.0, 1.0), td.AbsTransform()), math.sqrt(2 / math.pi)),
        (stats.dirichlet([1, 2, 3]), 1 / 6),
        (stats.gaussian_kde(DATA.reshape(2, -1)), DATA[:100].mean()),
    ],
)
def test_draws_that_stand_for_a_distribution_bring_their_error(distribution, exact):
    measure = pn.as_measure(distribution)
    assert "draws" in repr(measure)
    X = measure.sample(12, seed=0, method="sobol")
    result = pn.integrate_data(X, X[:, 0], measure)
    assert result.stddev > 0.5 * measure.points[:, 0].std() / math.sqrt(len(measure.points))
    assert abs(result.mean - exact) < 3 * result.stddev


class WrongQuantiles(td.Exponential):
    def icdf(self, value):
        return super().icdf(value) / 2


class WrongSampler(td.Poisson):
    def sample(self, shape=()):
        return 2 * super().sample(shape)


class wrong_ppf(type(stats.expon)):
    def _ppf(self, q):
        return -1.001 * np.log1p(-q)


class lost_atoms(stats.rv_discrete):
    def _pmf(self, k):
        return 0.09 + 0 * k


class Unbounded(pn.Measure):
    dim, bounds = 1, t([[-math.inf], [math.inf]])

    def from_unit(self, U):
        return torch.special.ndtri(U)


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: WrongQuantiles(1.0), "cannot be read"),
        (lambda: WrongSampler(3.0), "differ from those of its draws"),
        (lambda: TD(td.Normal(0.0, 1.0), td.PowerTransform(2)), "cannot be read|no spread"),
        (lambda: wrong_ppf(a=0, name="wrong")(), "differ from its CDF"),
        (lambda: lost_atoms(a=0, b=9)(), "sum to 0.9"),
        (lambda: stats.zipf(1.5), "more than 1,000,000 values"),
        (lambda: stats.gamma, r"needs its parameters: gamma\(a\)"),
        (lambda: pn.Lebesgue([[0, 1], [2, 3]]), r"pn.Lebesgue\(\[0, 2\], \[1, 3\]\)"),
        (lambda: pn.integrate(torch.sin, Unbounded()), "Unbounded.*finite 2 x 1 box"),
        (lambda: pn.Product(stats.expon(), math.nan), "fixed input must be finite"),
    ],
)
def test_what_would_be_misread_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        pn.as_measure(build())


@pytest.mark.parametrize("correlation", [0.5, 0.8, 0.9])
def test_correlated_inputs_are_not_refused_by_chance(correlation):
    covariance = correlation ** (torch.arange(50)[:, None] - torch.arange(50)).abs().double()
    measure = pn.as_measure(td.MultivariateNormal(0 * covariance[0], covariance))
    torch.testing.assert_close(measure.covariance, covariance)


@pytest.mark.parametrize(
    "given",
    [stats.gamma(0.01), stats.beta(0.02, 0.02), stats.loguniform(1e-20, 1e20), td.Beta(0.05, 0.05)],
)
def test_mass_that_rounds_onto_an_end_is_no_cause_for_refusal(given):
    exact = given.mean() if callable(given.mean) else given.mean.item()
    assert means(given) == pytest.approx([exact], rel=1e-4)


# The first draw and the standard deviation that release 0.1 wrote in a journal's header.
RECORDED = [
    (td.Gumbel(0.0, 1.0), 0.5108310974, 1.306562085),
    (td.VonMises(2.0, 8.0), 2.042860178, 0.4009069738),
    (td.Dirichlet(t([1.0, 2])), 0.3276164639, 0.2397453999),
    (td.Geometric(0.3), 2, 2.861338124),
    (stats.skellam(15, 8), 8, 4.842173757),
    (stats.exponnorm(1.5), 1.427501486, 1.836110739),
    (stats.vonmises(80), 0.01373596678, 0.1130975697),
    (TD(mixed(td.Normal(t([-1.0, 1]), 1)), td.TanhTransform()), 0.6499356712, 0.688603836),
]


@pytest.mark.parametrize("given, draw, stddev", RECORDED)
def test_journals_still_know_their_distributions(given, draw, stddev):
    measure = pn.as_measure(given)
    U = np.random.RandomState(0).random_sample((1024, measure.unit_dim))
    X = measure.from_unit(torch.from_numpy(U))[:, 0].numpy()
    assert [X[0], X.std()] == pytest.approx([draw, stddev], abs=1e-7 * stddev)


def test_limits_are_not_taken_for_a_fixed_input_and_a_budget():
    with pytest.raises(TypeError, match=r"pn.Uniform\(0, 1\)"):
        pn.integrate(torch.sin, 0, 1)


def test_conversions_leave_the_generators_alone():
    own = stats.dirichlet([1, 2], seed=0)
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    pn.Product(own, td.Gamma(2.0, 1.0), td.Poisson(2.0), stats.gaussian_kde(DATA.reshape(2, -1)))
    assert torch.get_rng_state().equal(states[0]) and (np.random.get_state()[1] == states[1]).all()
    assert (own.rvs() == stats.dirichlet([1, 2], seed=0).rvs()).all()


@pytest.mark.parametrize(
    "law", [stats.norm(3, 2), stats.t(1.5), stats.gamma(0.7), stats.laplace(1)]
)
def test_a_table_of_the_density_has_both_tails(law):
    table = Tabulated(law.logpdf, law.support(), law.ppf([0.1, 0.4, 0.8]))
    p = special.ndtr(-np.linspace(0, 18, 50))
    np.testing.assert_allclose(law.cdf(table.ppf(p)), p, rtol=1e-8)
    np.testing.assert_allclose(law.sf(table.isf(p)), p, rtol=1e-8)
    np.testing.assert_allclose(table.cdf(table.ppf(p)), p, rtol=1e-11)
    np.testing.assert_allclose(table.sf(table.isf(p)), p, rtol=1e-11)


@pytest.mark.parametrize(
    "build, means",
    [
        (lambda t: priors.NormalPrior(t(0, 1), t(1, 2)), [0, 1]),
        (lambda t: priors.GammaPrior(t(1, 6), t(1, 2)), [1, 3]),
        (lambda t: priors.MultivariateNormalPrior(t([0, 1], [2, 3]), torch.eye(2)), [0, 1, 2, 3]),
    ],
)
def test_a_batch_of_priors_is_independent_inputs(build, means):
    prior = build(lambda *values: torch.tensor(values, dtype=torch.float32))
    state = copy.deepcopy(prior.state_dict())
    measure = pn.as_measure(prior)
    found = measure.moments(torch.eye(len(means), dtype=torch.long))
    assert found.tolist() == pytest.approx(means, abs=1e-8) and len(measure.blocks()) == len(means)
    torch.testing.assert_close(prior.state_dict(), state)


@pytest.mark.parametrize("given", [stats.ksone(200), stats.kstwo(10)])
def test_slow_functions_are_not_called_after_the_conversion(given, monkeypatch):
    u, mean = np.array([0.001, 0.3, 0.999]), given.mean()
    quantiles, measure = given.ppf(u), pn.as_measure(given)
    for name in ("_pdf", "_cdf", "_sf", "_ppf", "_isf"):
        monkeypatch.setattr(given.dist, name, pytest.fail)
    assert measure.from_unit(torch.tensor(u)[:, None])[:, 0].tolist() == pytest.approx(quantiles)
    result = pn.integrate(lambda X: X, measure, 16, progress=False)
    assert result.mean.item() == pytest.approx(mean, rel=1e-3)


@pytest.mark.parametrize(
    "name, shapes", [("dpareto_lognorm", (3, 1.2, 1.5, 2)), ("betanbinom", (5, 4, 2))]
)
def test_a_heavy_tail_keeps_its_share_of_the_mean(name, shapes):
    if not hasattr(stats, name):
        pytest.skip("newer than this SciPy")
    given = getattr(stats, name)(*shapes)
    mean = pn.as_measure(given).moments(torch.tensor([[1]]))
    assert mean.item() == pytest.approx(given.mean(), rel=1e-8)


def test_the_sweep_lists_every_distribution_of_torch():
    kinds = {name: getattr(td, name) for name in td.__all__}
    listed = {n for n, k in kinds.items() if isinstance(k, type) and issubclass(k, td.Distribution)}
    assert listed - set(distributions.TORCH) == {"Distribution", "ExponentialFamily"}


def test_a_sample_of_the_sweep():
    slow = "levy_stable", "studentized_range", "ksone", "kstwo("  # seconds each, in SciPy itself
    cases = {n: make for n, make in distributions.cases().items() if not any(s in n for s in slow)}
    for name in np.random.default_rng(0).choice(list(cases), 100, replace=False):
        verdict, detail = outcome(cases[name])
        assert verdict in ("right", "no finite mean"), (name, detail)


@pytest.mark.parametrize(
    ("frozen", "most"),
    [
        (stats.gamma(2.5), 0.01),
        (stats.beta(1.5, 2), 0.01),
        (stats.t(2), 0.01),
        (stats.gamma(0.05), 1),
        (stats.triang(0.3), 0.1),
        (stats.rv_histogram(([3, 0, 1, 5], [0, 1, 2, 2.5, 4]), density=False)(), 0.3),
    ],
)
def test_many_quantiles_are_interpolated_only_where_that_is_exact(frozen, most, monkeypatch):
    measure, z = pn.as_measure(frozen), torch.tensor(np.random.default_rng(0).normal(size=8192))
    measure.unstandardize(z[:, None])
    asked, quantile = [], measure.law.quantile
    monkeypatch.setattr(measure.law, "quantile", lambda p, **k: asked.extend(p) or quantile(p, **k))
    found = measure.unstandardize(z[:, None])[:, 0]
    assert np.allclose(found, frozen.ppf(special.ndtr(z.numpy())), rtol=1e-10, atol=1e-11)
    assert len(asked) <= most * len(z)
