"""Results under a chain's draws: every route has their error and their control variates."""

import math

import pytest
import torch
from chains import chain, gaussian, standard
from scipy import stats

import pn_torch as pn

Q = pn.quantities


def covers(result, truth, most):
    lower, upper = result.interval()
    truth = torch.as_tensor(truth)
    return bool(((lower < truth) & (truth < upper) & (upper - lower < 2 * most)).all())


def wave(X):
    return (X[:, 0] - X[:, 1] / 2).sin()


SAMPLES, LAW = gaussian(0, 0.8, 2)
TURN = torch.tensor([1, -0.5], dtype=torch.float64)
CENTER, SPREAD = (TURN @ LAW.mean).item(), (TURN @ LAW.covariance_matrix @ TURN).item() ** 0.5
TRUTH = math.sin(CENTER) * math.exp(-(SPREAD**2) / 2)


@pytest.fixture(scope="module")
def draws():
    return pn.Draws({"a": SAMPLES[..., 0], "b": SAMPLES[..., 1]}, LAW.log_prob)


@pytest.fixture(scope="module")
def result(draws):
    return pn.integrate(wave, draws, 24)


@pytest.mark.parametrize("logarithm", [False, True])
def test_few_evaluations_beat_all_draws_in_eight_parameters(logarithm):
    samples, law = gaussian(1, 0.7, 8)
    a = torch.linspace(-0.6, 0.9, 8).double()
    center, variance = a @ law.mean, a @ law.covariance_matrix @ a
    g = torch.exp if logarithm else torch.sin
    truth = g(center) * (variance / 2 * (1 if logarithm else -1)).exp()
    found = pn.integrate(lambda X: g(X @ a), pn.Draws(samples, law.log_prob))
    error = g(samples @ a).std() * (1.7 / 0.3 / 4000) ** 0.5
    assert covers(found, truth, error / 4) and (found.mean - truth).abs() < error / 20
    assert (found.X[:, None] == samples.flatten(0, 1)).all(-1).any(-1).all()
    assert found.weights.flatten() @ found.Y.flatten() == pytest.approx(found.mean.item())


def test_without_scores_the_chains_error_rules(result):
    alone = pn.integrate_data(result.X, torch.cat([result.Y, 3 - result.Y], -1), pn.Draws(SAMPLES))
    assert alone.mean[0].item() == pytest.approx(wave(SAMPLES.flatten(0, 1)).mean().item(), 1e-5)
    assert (
        covers(alone, [TRUTH, 3 - TRUTH], 0.03) and alone.diagnostics["errors"]["draws"][0] > 0.99
    )
    assert (alone.covariance[0, 1] / alone.variance[0]).item() == pytest.approx(-1, abs=1e-3)
    assert covers(result, TRUTH, 1e-4) and not result.flags


@pytest.mark.parametrize("seed", range(3))
def test_scores_never_widen_the_interval_of_a_narrow_peak(seed):
    samples = chain(seed, 0.5, (4, 1000, 1))
    X = torch.linspace(-4, 4, 64).double()
    found, alone = (
        pn.integrate_data(X, (-8 * X**2).exp(), pn.Draws(samples, log_prob))
        for log_prob in (standard, None)
    )
    assert covers(found, 17**-0.5, 0.03) and found.stddev < 1.01 * alone.stddev


def test_all_routes_agree(draws, result):
    for other in (
        pn.integrate_data(result.X, result.Y, draws),
        pn.integrate_data(result.X, result.Y, [draws]),
        result.estimate(Q.Mean()),
    ):
        assert other.mean.item() == pytest.approx(result.mean.item(), abs=1e-10)
        assert other.stddev.item() == pytest.approx(result.stddev.item(), rel=1e-3)
    model = pn.integrate_model(result.model, draws)
    assert model.mean.item() == pytest.approx(result.mean.item(), abs=1e-10)
    assert model.stddev.item() == pytest.approx(result.stddev.item(), rel=1e-3)


def test_every_quantity_has_the_control_variates_and_the_error(draws, result):
    X, normal = result.X, stats.norm(CENTER, SPREAD)
    quantities = [Q.Mean(), Q.StdDev(), Q.Quantile(0.9), Q.Probability(above=normal.ppf(0.8))]
    quantities += [Q.ExpectedShortfall(0.9)]
    shortfall = CENTER + SPREAD * stats.norm.pdf(stats.norm.ppf(0.9)) / 0.1
    truth = [CENTER, SPREAD, normal.ppf(0.9), 0.2, shortfall]
    fit = pn.integrate_data(X, X @ TURN, draws)
    found, alone = (
        own.estimate(quantities) for own in (fit, pn.integrate_data(X, X @ TURN, pn.Draws(SAMPLES)))
    )
    assert covers(found, truth, 0.03)
    assert ((alone.mean - torch.tensor(truth)).abs() < 2.5 * alone.stddev).all()
    assert (found.stddev < torch.tensor([0.01, 0.01, 0.8, 0.8, 0.5]) * alone.stddev).all()
    assert fit.estimate(Q.Probability(above=99)).interval()[1] > 1 / draws.effective_size
    with pytest.raises(ValueError, match="beyond what 4,000 draws can show"):
        fit.estimate(Q.Quantile(0.9999))
    assert covers(pn.propagate(lambda X: X @ TURN, draws, Q.Quantile(0.9), 16), truth[2], 0.03)


def test_curves_and_transforms_have_them_too(draws, result):
    X, times = result.X, torch.linspace(1, 2, 12).double()
    Y, normal = (X @ TURN).outer(times) + times**2, stats.norm(CENTER, SPREAD)
    quantities = [Q.StdDev(), Q.Quantile(0.9), Q.Mean(transform=lambda Y: Y[:, 0].square())]
    truth = SPREAD * times, normal.ppf(0.9) * times + times**2, [(CENTER + 1) ** 2 + SPREAD**2]
    truth = torch.cat([torch.as_tensor(part) for part in truth])
    found, alone = (
        pn.integrate_data(X, Y, own).estimate(quantities) for own in (draws, pn.Draws(SAMPLES))
    )
    assert covers(found, truth, 0.05) and ((alone.mean - truth).abs() < 2.5 * alone.stddev).all()
    assert (found.stddev < alone.stddev).all()
    assert (found.stddev < 0.01 * alone.stddev)[[0, 11, 24]].all()


@pytest.mark.parametrize("logarithm", [False, True])
def test_outputs_outside_a_skeleton_have_control_variates_of_their_own(draws, logarithm):
    angles = torch.linspace(0, 6, 30).double()
    A = torch.stack([angles.cos(), angles.sin()], -1)
    A = A / ((A @ LAW.covariance_matrix) * A).sum(-1, keepdim=True).sqrt()
    X, g = draws.points[::40], torch.exp if logarithm else torch.sin
    sizes, phases = 0.5 + angles / 12, 5 * angles * (not logarithm)
    truth = g(phases) * (sizes**2 / 2 * (1 if logarithm else -1)).exp()
    Y = g(sizes * ((X - LAW.mean) @ A.mT) + phases)
    found, alone = (pn.integrate_data(X, Y, own) for own in (draws, pn.Draws(SAMPLES)))
    lower, upper = found.interval()
    assert ((lower < truth) & (truth < upper)).sum() >= 27
    assert (found.stddev < alone.stddev / 10).all()


def test_chains_in_different_modes_bound_nothing(result):
    stuck = pn.Draws(SAMPLES + torch.tensor([0, 0, 0, 2])[:, None, None], LAW.log_prob)
    found = pn.integrate(wave, stuck, 12)
    for own in (found, found.estimate(Q.Quantile(0.5)), pn.integrate_model(found.model, stuck)):
        assert own.interval()[1].isinf().all() and "not converged" in own.flags[0]


def test_values_at_every_draw_are_summed_with_their_error():
    samples = chain(0, 0.5, (2, 60, 2)).repeat_interleave(2, 1)
    draws, X = pn.Draws(samples, standard), samples.flatten(0, 1)
    found = pn.integrate_data(X, torch.stack([X[:, 0].square(), X[:, 0].abs()], -1), draws)
    assert found.mean[0].item() == pytest.approx(1, abs=1e-8)
    assert abs(found.mean[1] - (2 / math.pi) ** 0.5) < 2 * found.stddev[1] < 2 * 0.6 / 60**0.5
    assert pn.integrate_data(X, 0 * X[:, 0], draws).stddev.isinf()


def test_a_product_keeps_the_control_variates(draws):
    measure = pn.Product(draws, {"t": pn.Uniform(0, 1)})
    found = pn.integrate(lambda X: wave(X) * X[:, 2] + X[:, 2], measure, 48)
    assert covers(found, (TRUTH + 1) / 2, 3e-4)
    given = pn.integrate_data(found.X, found.Y, pn.Integral(draws, dims=[0, 1], at=[[0.3], [0.8]]))
    assert covers(given, [0.3 * (TRUTH + 1), 0.8 * (TRUTH + 1)], 2e-3)
    logarithm = pn.integrate_data(found.X, (found.X @ TURN.new_tensor([1, -0.5, 2])).exp(), measure)
    assert covers(logarithm, math.exp(CENTER + SPREAD**2 / 2) * math.expm1(2) / 2, 5e-3)
    shares = pn.integrate_data(found.X, found.X @ TURN.new_tensor([1, -0.5, 1]), measure)
    share = SPREAD**2 / (SPREAD**2 + 1 / 12)
    assert covers(shares.estimate(Q.SobolIndices()), [share, 1 - share], 0.15)


def test_a_users_model_gets_them_too():
    draws = pn.Draws(chain(0, 0.8, (2, 300, 1)), standard)
    X = torch.linspace(-5, 5, 24).double()[:, None]
    found = pn.integrate_model(pn.FunctionalGP(X, X.cos()), draws)
    exact = pn.integrate_model(found.model, pn.Gaussian(0, 1))
    assert (found.mean - exact.mean).abs() < 2 * found.stddev < 0.01


def test_a_study_resumes_and_its_result_is_saved(draws, result, tmp_path):
    study = pn.Study(draws, 24, tmp_path / "run.jsonl")
    for trial in study.ask(5):
        study.tell(trial.id, wave(trial.x[None]))
    resumed = pn.integrate(wave, draws, 24, path=tmp_path / "run.jsonl")
    assert resumed.mean.item() == pytest.approx(result.mean.item(), abs=1e-9)
    resumed.save(tmp_path / "result.pn")
    loaded = pn.load(tmp_path / "result.pn")
    assert loaded.mean.allclose(resumed.mean, rtol=1e-12) and loaded.measure.names == ("a", "b")
    assert loaded.stddev.allclose(resumed.stddev) and loaded.measure.degree == draws.degree
