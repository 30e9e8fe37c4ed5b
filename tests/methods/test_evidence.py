"""log_evidence against closed forms and 1-D quadrature."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import pn_torch as pn

log_evidence = partial(pn.log_evidence, progress=False)
LINE, PLANE = pn.Gaussian(0, 1), pn.Gaussian([0, 0], 1)


def peak(X, center=0.3, width=0.3):
    return -(((X - center) / width) ** 2).sum(-1) / 2


def skewed(X):
    return (6 * X - 5 * X.exp()).sum(-1)


def exact(log_f, prior=stats.norm, lower=-8, upper=8):
    def density(x):
        return prior.pdf(x) * log_f(torch.tensor([[x]], dtype=torch.float64)).exp().item()

    return math.log(integrate.quad(density, lower, upper, points=[0.25, 0.3, 0.35])[0])


def check(result, truth, half_width):
    lower, upper = (end.item() for end in result.interval(0.99))
    assert lower <= truth <= upper
    assert upper - lower < 2 * half_width


def from_data(log_f, prior, X):
    study = pn.Study(pn.Evidence(prior))
    study.add(X, log_f(X))
    return study.result()


@pytest.fixture(scope="module")
def plain():
    return log_evidence(skewed, PLANE, 22)


def test_a_skewed_peak(plain):
    check(plain, 2 * exact(skewed), 0.1)
    assert plain.X.shape == (22, 2)
    assert plain.Y.equal(skewed(plain.X).unsqueeze(-1))
    assert not plain.flags
    assert repr(plain).startswith("Log evidence")


def test_subtracting_1000_changes_nothing_else(plain):
    lowered = log_evidence(lambda X: skewed(X) - 1000, PLANE, 22)
    assert lowered.X.equal(plain.X)
    assert lowered.variance.equal(plain.variance)
    assert lowered.mean.item() == pytest.approx(plain.mean.item() - 1000, abs=1e-11)


def test_the_result_is_one_distribution(plain):
    draws, errors = plain.rsample(200_000), plain.diagnostics["errors"]
    lower, upper = plain.interval(0.9)
    assert ((lower < draws) & (draws < upper)).double().mean() == pytest.approx(0.9, abs=0.005)
    assert draws.std() == pytest.approx(plain.stddev.item(), rel=0.03)
    assert plain.stddev.item() == pytest.approx(math.hypot(*errors.values()))
    own = pn.integrate_model(plain.model, PLANE)
    torch.testing.assert_close(own.mean, plain.mean)
    torch.testing.assert_close(own.model_variance, plain.model_variance)


def test_predict_describes_the_log_likelihood(plain):
    X = plain.X.mean(0) + 0.4 * PLANE.sample(500, seed=1)
    belief, truth = plain.predict(X), skewed(X).unsqueeze(-1)
    lower, upper = belief.interval()
    assert ((lower < truth) & (truth < upper)).double().mean() > 0.93
    assert (upper - lower).median() < 0.2
    assert (belief.variance > 4 * plain.model.posterior(X).variance).double().mean() > 0.99
    draws = plain.paths(X[:20], 4000)
    torch.testing.assert_close(draws.std(0), belief.stddev[:20], rtol=0.1, atol=0)


def test_a_correlated_gaussian_in_three_dimensions():
    axes = stats.ortho_group.rvs(3, random_state=0)
    mean, covariance = np.array([0.5, -1, 0.2]), axes * [0.25, 0.04, 1e-4] @ axes.T
    likelihood = stats.multivariate_normal(mean, covariance)
    result = log_evidence(
        likelihood.logpdf, pn.Gaussian([0, 0, 0], 1), 29, numpy=True, batch_size=2
    )
    truth = stats.multivariate_normal(cov=covariance + np.eye(3)).logpdf(mean)
    assert result.mean.item() == pytest.approx(truth, abs=0.002)
    check(result, truth, 0.1)  # so few nodes leave room for another thin mode


def test_both_of_two_modes_are_found():
    def two(X):
        return torch.logaddexp(peak(X, 1.5, 0.2), peak(X, -1.5, 0.2) - 1)

    check(log_evidence(two, LINE, 32), exact(two), 0.02)


def test_heavy_tails_are_warped():
    def cauchy(X):
        return -((X[:, 0] - 0.3) / 0.2).square().log1p()

    check(log_evidence(cauchy, LINE, 19), exact(cauchy), 0.01)


def test_the_square_root_warp():
    result = log_evidence(lambda X: peak(X) - 1000, LINE, 19, warp="square root")
    check(result, exact(peak) - 1000, 0.02)


def test_minus_infinity_in_places():
    result = log_evidence(lambda X: peak(X).where(X[:, 0] > 0.2, -math.inf), PLANE, 30)
    assert result.Y.isneginf().any()
    check(result, exact(peak, lower=0.2) + exact(peak), 0.25)


@pytest.mark.parametrize("floor", [-700.0, -1e10, -1e300])
def test_a_floor_counts_as_minus_infinity(floor):
    X = torch.linspace(-1, 1.4, 48).double().unsqueeze(-1)
    result = from_data(lambda X: peak(X).where(X[:, 0] > 0.2, floor), LINE, X)
    check(result, exact(peak, lower=0.2), 0.3)


ATOMS = LINE.sample(500, seed=0)


@pytest.mark.parametrize(
    ("prior", "log_f", "truth"),
    [
        (pn.Lebesgue(0, 4), peak, lambda: exact(peak, stats.uniform(0, 4), 0, 4) + math.log(4)),
        (stats.lognorm(0.5), skewed, lambda: exact(skewed, stats.lognorm(0.5), 0)),
        (pn.UniformSphere(3), lambda X: 10 * X[:, 2], lambda: math.log(math.sinh(10) / 10)),
        (pn.Empirical(ATOMS), skewed, lambda: skewed(ATOMS).exp().mean().log()),
        (
            pn.Mixture([1, 3], [LINE, pn.Uniform(0, 1)]),
            peak,
            lambda: math.log(
                np.exp([exact(peak), exact(peak, stats.uniform, 0, 1)]) @ [0.25, 0.75]
            ),
        ),
        (
            pn.Product(torch.distributions.Bernoulli(0.5), LINE),
            peak,
            lambda: exact(peak) + math.log((math.exp(-1 / 2) + math.exp(-49 / 18)) / 2),
        ),
    ],
    ids=["lebesgue", "scipy", "sphere", "empirical", "mixture", "product"],
)
def test_any_measure_is_a_prior(prior, log_f, truth):
    measure = pn.as_measure(prior)
    check(log_evidence(log_f, prior, 3 * measure.dim + 12), truth(), 0.05)


def test_a_finite_prior_runs_out_of_nodes():
    result = log_evidence(skewed, pn.Empirical(ATOMS[:12]), 20)
    assert len(result.X.unique()) == len(result.X) == 12
    check(result, skewed(ATOMS[:12]).exp().mean().log(), 1e-3)


def test_a_journal_and_an_executor_give_the_same_run(plain, tmp_path):
    calls = []

    def crashing(X):
        calls.append(len(X))
        if len(calls) == 16:
            raise OSError("The node went down.")
        return skewed(X)

    with pytest.raises(OSError, match="went down"):
        log_evidence(crashing, PLANE, 22, path=tmp_path / "run.jsonl", version=1)
    with ThreadPoolExecutor(3) as pool:
        result = log_evidence(crashing, PLANE, 22, 0, pool, path=tmp_path / "run.jsonl", version=1)
    assert sum(calls) == 23
    assert result.X.equal(plain.X)
    assert result.mean.equal(plain.mean)
    with pytest.raises(pn.JournalError, match="different kind"):
        pn.Study(PLANE, path=tmp_path / "run.jsonl")


def test_a_tolerance_stops_the_run():
    result = log_evidence(peak, LINE, 40, atol=0.01)
    assert result.converged
    assert len(result.X) < 40
    check(result, exact(peak), 0.02)


def test_pending_and_failed_nodes_are_not_offered_again(plain):
    study = pn.Study(pn.Evidence(PLANE))
    study.add(plain.X, plain.Y)
    first = study.ask(4)
    study.fail(first[0].id)
    nodes = torch.stack([trial.x for trial in first + study.ask(4)])
    assert torch.pdist(torch.cat([nodes, plain.X])).min() > 1e-3


@pytest.mark.parametrize(("value", "budget"), [(-math.inf, 12), (-3.0, 12), (-3.0, 1)])
def test_equal_values_leave_the_scale_unknown(value, budget):
    result = log_evidence(lambda X: torch.full((len(X),), value), LINE, budget, atol=1)
    assert result.mean.item() == pytest.approx(value)
    assert [end.item() for end in result.interval()] == [-math.inf, math.inf]
    assert len(result.X) == budget
    assert not result.converged
    assert "unknown" in repr(result)


def test_a_peak_that_is_not_reached_widens_the_interval():
    def narrow(X):
        return -300 * (X[:, 0] - 0.3).abs()

    result = from_data(narrow, LINE, torch.linspace(-2, 2, 7).double().unsqueeze(-1))
    assert "raise the budget" in result.flags[0]
    check(result, exact(narrow), 1000)


def test_a_peak_beyond_the_priors_quantiles_is_flagged():
    X = torch.linspace(0, 7.5, 8).double().exp().unsqueeze(-1)
    result = from_data(lambda X: peak(X.log(), 12), stats.lognorm(1), X)
    assert result.variance.isinf()
    assert "prior's tail" in result.flags[-1]


@pytest.mark.parametrize(
    ("log_f", "options", "message"),
    [
        (peak, {"budget": 2001}, "at most 2,000"),
        (peak, {"warp": "cube"}, "warp must be"),
        (peak, {"seed": -1}, "seed"),
        (peak, {"Yvar": [1, 2]}, "one variance"),
        (peak, {"warp": "square root", "learn_noise": True}, "learns noise"),
        (lambda X: peak(X) * math.nan, {}, "nan"),
        (lambda X: peak(X) + math.inf, {}, "inf"),
        (lambda X: X, {}, "1 output"),
    ],
)
def test_bad_input_is_refused(log_f, options, message):
    with pytest.raises(ValueError, match=message):
        log_evidence(log_f, PLANE, **options)
