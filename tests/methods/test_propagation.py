"""Nodes that are aimed at a quantity."""

import numpy as np
import pytest
import torch
from botorch.optim import optimize_acqf
from scipy import stats

import pn_torch as pn
from pn_torch.quantities.acquisition import wrong_side

Q = pn.quantities


@pytest.mark.parametrize("score, share", [(0.0, 0.3), (0.8, 0.6), (1.5, 0.95), (1.0, 0.0)])
def test_the_chance_of_the_wrong_side_against_simulation(score, share):
    learnt, own, other = np.random.default_rng(0).standard_normal((3, 400_000))
    mean, rest = score + share**0.5 * learnt, (1 - share) ** 0.5
    for bpn, answer in ((False, mean), (True, mean + rest * other)):
        found = wrong_side(*torch.tensor([score, share], dtype=torch.float64), bpn)
        assert found == pytest.approx(np.mean(answer * (mean + rest * own) < 0), abs=2e-3)


@pytest.fixture(scope="module")
def gappy():
    X = torch.tensor([-2.5, -1.0, -0.6, 0.0, 0.3, 0.7, 2.5], dtype=torch.float64)
    return pn.integrate_data(X, X + (2 * X).sin() / 4, pn.Gaussian(0, 1))


@pytest.mark.parametrize("criterion", ["bayes_risk", "bpn"])
def test_optimize_acqf_goes_to_the_level(gappy, criterion):
    acqf = pn.qQuantityRisk(gappy, Q.Probability(above=1.5), criterion)
    bounds = torch.tensor([[-3.0], [3.0]], dtype=torch.float64)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        X, value = optimize_acqf(acqf, bounds, q=1, num_restarts=2, raw_samples=32)
    assert X.item() == pytest.approx(1.45, abs=0.25)
    assert acqf.criterion(X).log().item() == pytest.approx(-value.item())
    acqf.set_X_pending(X)
    assert acqf(X + 0.3).item() > value.item()


def test_several_quantities_and_their_gradient(gappy):
    quantities, X = [Q.StdDev(), Q.Quantile(0.1)], torch.tensor([[[-1.6], [1.4]]]).double()
    acqf = pn.qQuantityRisk(gappy, quantities)
    own = [pn.qQuantityRisk(gappy, quantity)(X) for quantity in quantities]
    assert acqf(X).item() == pytest.approx(sum(own).item() / 2)
    assert (own[0] - pn.qQuantityRisk(gappy, quantities[0], "bpn")(X)).exp() == pytest.approx(2)
    assert torch.autograd.gradcheck(acqf, X.requires_grad_(), eps=1e-4, atol=1e-2, rtol=1e-2)
    assert pn.optimal_design(acqf, gappy.measure, 2, maxiter=3).shape == (2, 1)


def test_one_in_a_million_behind_a_kink():
    """Near the centre the other branch rules, and gives no hint of this one."""
    edge = stats.norm.isf(1e-6)

    def g(X):
        return torch.minimum(2 * (edge - X[:, 0]), 4 + 0.1 * X[:, 1])

    uppers = []
    for seed in range(3):
        result = pn.propagate(g, pn.Gaussian([0, 0], 1), Q.Probability(below=0), 48, seed=seed)
        lower, upper = result.interval()
        assert result.distribution.quantile(0.5).item() == pytest.approx(1e-6, rel=0.02)
        assert lower < 1e-6 < upper
        uppers.append(upper.item())
    assert sorted(uppers)[1] < 3e-6
    assert (result.Y.abs() < 0.5).sum() >= 6 and len(result.X) == 48
    assert "Probability below 0" in repr(result.summary())


def test_ask_and_tell_give_the_same_run_and_the_journal_resumes(tmp_path):
    def f(X):
        return (X + X.sin()).exp()

    law, quantities = stats.norm(), [Q.Quantile(0.99), Q.StdDev()]
    options = {"budget": 10, "acquisition": pn.qBPN}
    study = pn.Study(law, path=tmp_path / "run", quantity=quantities, **options)
    while trials := study.ask():
        study.tell(trials[0].id, f(trials[0].x))
    result = pn.propagate(f, law, quantities, **options)
    assert result.X.equal(study.X) and result.labels == ("99% quantile", "Standard deviation")
    assert result.mean[0] == pytest.approx(f(torch.tensor(law.ppf(0.99))).item(), rel=0.02)
    assert pn.integrate(f, law, 10, path=tmp_path / "run").X.equal(result.X)


def test_a_tolerance_stops_the_run():
    result = pn.propagate(lambda X: X**2, pn.Uniform(0, 1), Q.Quantile(0.9), rtol=0.01)
    assert result.converged and len(result.X) == 16
    assert result.mean.item() == pytest.approx(0.81, rel=1e-3)


def test_mistakes_cost_no_evaluation():
    with pytest.raises(TypeError, match="Expected a quantity"):
        pn.propagate(None, pn.Uniform(0, 1), None)
    with pytest.raises(ValueError, match="acquisition must be"):
        pn.propagate(None, pn.Uniform(0, 1), Q.StdDev(), acquisition=pn.qDOptimality)
    with pytest.raises(ValueError, match="acquisition must be"):
        pn.Study(
            pn.Uniform(0, 1), 10, costs=[1, 2], quantity=Q.StdDev(), acquisition=pn.qDOptimality
        )


def test_a_minimum_of_margins_in_other_units_loses_no_way_of_failing():
    """Each steeper margin is the least only just before it runs out."""

    def least(X):
        return ((3.2 - X[:, :3]) * X.new_tensor([1, 5, 25])).amin(-1)

    failure, truth = Q.Probability(below=0), 1 - stats.norm.cdf(3.2) ** 3
    result = pn.propagate(least, pn.Gaussian([0] * 10, 1), failure, budget=100, seed=3)
    lower, upper = result.interval()
    assert lower < truth < upper < 3 * truth and (result.X[:, :3] > 3.2).any(0).all()
