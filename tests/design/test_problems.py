"""The criteria beyond Gaussian processes: finite problems and simulated ones."""

import itertools
import math

import numpy as np
import pytest
import torch
from botorch.optim import optimize_acqf
from scipy import stats
from torch import distributions as td

import pn_torch as pn
from pn_torch.losses import Norm, ZeroOne

PRIOR = [1 / 5, 3 / 10, 1 / 2]
TABLES = {"A": [[1, 0], [1, 0], [0, 1]], "B": [[1, 0], [0, 1], [1, 0]]}
COSTLY = [[0, 1.1, 1], [1.1, 0, 1], [1, 1, 0]]

# (best time, its value, the value at 1/2) for the question whether a Wiener path reaches 1.
BARRIER = {"bayes_risk": (0.8755, 0.1014208, 0.1471048), "bpn": (0.8514, 0.1478536, 0.2067434)}


def exactly(value):
    return pytest.approx(value, rel=1e-14, abs=1e-16)


@pytest.mark.parametrize(
    ("loss", "A", "B", "bdt"),
    [
        (None, (1 / 5, 6 / 25), (1 / 5, 2 / 7), ["A", "B"]),
        (COSTLY, (11 / 50, 33 / 125), (1 / 5, 2 / 7), ["B"]),
    ],
)
def test_the_criteria_can_disagree(loss, A, B, bdt):
    problem = pn.FiniteProblem(PRIOR, TABLES, loss)
    for name, values in [("A", A), ("B", B)]:
        assert (problem.bayes_risk(name).item(), problem.bpn(name).item()) == exactly(values)
    assert problem.optimal_experiments("bayes_risk") == bdt
    assert problem.optimal_experiments("bpn") == ["A"]


def test_in_the_papers_own_example_they_agree():
    loss = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]  # only state 2 against the rest matters
    problem = pn.FiniteProblem(PRIOR, [TABLES["B"], TABLES["A"]], loss)
    values = [f(e).item() for e in (0, 1) for f in (problem.bayes_risk, problem.bpn)]
    assert values == exactly([0, 0, 1 / 5, 6 / 25])
    assert problem.optimal_experiments("bpn") == problem.optimal_experiments("bayes_risk") == [0]


@pytest.mark.parametrize("seed", range(5))
def test_finite_problems_match_enumeration(seed):
    random = np.random.default_rng(seed)
    prior, table = random.dirichlet([1] * 4), random.dirichlet([1] * 3, size=4)
    loss = random.integers(-2, 5, (4, 3))[:, [0, 1, 2, 0]]  # a repeated act makes ties
    problem, joint = pn.FiniteProblem(prior, [table], loss), prior[:, None] * table
    risks = {r: (joint * loss[:, r]).sum() for r in itertools.product(range(4), repeat=3)}
    least = min(risks.values())
    assert problem.bayes_risk(0).item() == pytest.approx(least)
    assert set(problem.bayes_rules(0)) == {r for r, risk in risks.items() if risk < least + 1e-12}
    assert problem.risk(0, [2, 0, 1]).item() == pytest.approx(risks[2, 0, 1])
    bpn = np.einsum("xy,zy,xz,y->", joint, joint, loss, 1 / joint.sum(0))
    assert problem.bpn(0).item() == pytest.approx(bpn)
    gain = stats.entropy(prior) + stats.entropy(joint.sum(0)) - stats.entropy(joint.ravel())
    assert problem.information_gain(0).item() == pytest.approx(gain)

    def concentration(e, x, y):  # Equation 9
        return -(problem.posterior(e)[y] * problem.loss[x]).sum(-1)

    assert problem.bed(0, concentration).item() == pytest.approx(bpn)


def test_impossible_states_and_outcomes():
    problem = pn.FiniteProblem([0.5, 0.5, 0], {"see": torch.eye(3), "blind": [[1]] * 3})
    assert problem.bayes_acts("see") == [[0], [1], [0, 1, 2]]
    assert problem.bayes_acts("blind") == [[0, 1]]
    assert problem.information_gain("see").item() == exactly(math.log(2))
    assert problem.optimal_experiments("information_gain") == ["see"]
    assert problem.optimal_experiments(lambda e, x, y: -1.0 * y) == ["blind"]


def reaches(y, t):
    """The probability that a Wiener path reaches 1 by time 1, given W(t) = y."""
    gap = (1 - y).clamp_min(0)
    return 1 + torch.expm1(-2 * gap / t) * torch.erf(gap / (2 * (1 - t)) ** 0.5)


@pytest.mark.parametrize("criterion", BARRIER)
def test_barrier_as_a_finite_problem(criterion):
    y, tables = torch.linspace(-7, 7, 7001, dtype=torch.float64), {}
    best, least, middle = BARRIER[criterion]
    for t in [0.5, *(best + np.arange(-3, 4) / 1000)]:
        joint = torch.stack([1 - reaches(y, t), reaches(y, t)]) * (-y * y / (2 * t)).softmax(0)
        tables[t] = joint / joint.sum(-1, keepdim=True)
    problem = pn.FiniteProblem([math.erf(0.5**0.5), math.erfc(0.5**0.5)], tables)
    assert problem.optimal_experiments(criterion) == [best]
    assert problem.criterion(best, criterion).item() == pytest.approx(least, abs=2e-6)
    assert problem.criterion(0.5, criterion).item() == pytest.approx(middle, abs=2e-6)


def test_barrier_by_monte_carlo_tells_the_two_times_apart():
    problem = pn.SimulatedProblem(
        pn.Gaussian(0, 1),
        lambda z, t: z * t**0.5,
        ZeroOne(),
        posterior=lambda y, t: td.Bernoulli(reaches(y, t)),
    )
    for (criterion, (best, least, _)), other in zip(BARRIER.items(), (0.8514, 0.8755)):
        acqf = pn.qSimulated(problem, criterion)
        t = pn.optimal_design(acqf, [0.01, 0.99], 1)
        assert t.item() == pytest.approx(best, abs=4e-3)
        assert acqf.criterion(t).item() == pytest.approx(least, rel=2e-3)
        loss = acqf.estimate([other]) - acqf.estimate([best])
        assert loss.mean > 4 * loss.standard_error


def agrees(estimate, value, within=0.03):
    error = estimate.standard_error.item()
    return abs(estimate.mean.item() - value) <= 4.5 * error + 1e-7 and error < within * abs(value)


def linear(x, e):
    return td.Normal(x @ torch.as_tensor(e, dtype=torch.float64).mT, 1.0)


@pytest.mark.parametrize(
    "prior",
    [
        pn.Gaussian([0, 0], 1),
        td.MultivariateNormal(torch.zeros(2), torch.eye(2)),
        lambda n: np.random.randn(n, 2),
    ],
)
def test_simulated_linear_regression_has_the_closed_forms(prior):
    A = torch.tensor([[1, 0], [1, 2], [0, -1]], dtype=torch.float64)
    covariance = (A.mT @ A + torch.eye(2)).inverse()
    problem, states = (
        pn.SimulatedProblem(prior, linear),
        (torch.get_rng_state(), np.random.get_state()),
    )
    assert agrees(problem.bayes_risk(A), covariance.trace().item())
    assert agrees(problem.bpn(A), 2 * covariance.trace().item())
    assert agrees(problem.information_gain(A), -covariance.logdet().item() / 2)
    assert agrees(problem.bed(A, lambda e, x, y: x[:, 1] * y[:, 1]), -2, within=0.06)
    assert (
        torch.get_rng_state().equal(states[0]) and (np.random.get_state()[1] == states[1][1]).all()
    )


def test_a_narrow_posterior_gets_more_draws():
    problem = pn.SimulatedProblem(lambda n: torch.randn(n, 1), linear, outer=512, inner=128)
    assert agrees(problem.bayes_risk([[15.0]]), 1 / 226)


def test_extrapolation_removes_the_bias_of_finitely_many_draws():
    # Two draws from a continuous posterior never agree, but two of n draws do, once in n times.
    problem = pn.SimulatedProblem(pn.Gaussian(0, 1), linear, ZeroOne(), outer=64, inner=32)
    assert problem.bpn([[0.0]]).mean.item() == pytest.approx(1, abs=1e-12)


def test_a_quantity_a_loss_and_a_known_posterior():
    def posterior(y, e):
        return td.Normal(3 * y / 2, 3 / 2**0.5)

    absolute, sizes = 3 / math.pi**0.5, {"outer": 256, "inner": 256}
    for options in [{"quantity": lambda x: 3 * x[..., 0]}, {"posterior": posterior}]:
        problem = pn.SimulatedProblem(stats.norm(), linear, Norm(1), **options, **sizes)
        assert problem.bayes_risk([[1.0]]).mean.item() == pytest.approx(absolute, rel=0.015)
        assert agrees(problem.bpn([[1.0]]), 2**0.5 * absolute)


def test_discrete_models_by_monte_carlo():
    coin = pn.SimulatedProblem(stats.beta(2, 3), lambda p, n: td.Binomial(n, p))
    assert agrees(coin.bayes_risk(7), stats.beta(2, 3).var() * 5 / 12)
    states = td.Categorical(torch.tensor(PRIOR))
    exact = pn.SimulatedProblem(states, lambda x, e: x == e, ZeroOne(), outer=1024)
    assert agrees(exact.bayes_risk(1), 1 / 5) and agrees(exact.bpn(1), 2 / 7)


def test_simulated_criteria_are_optimised():
    def wave(x, t):
        return td.Normal(x * t.mT.sin(), 1.0)

    problem, bounds = (
        pn.SimulatedProblem(pn.Gaussian(0, 1), wave, outer=128, inner=64),
        [[0.0], [3.0]],
    )
    acqf = pn.qSimulated(problem, "bayes_risk", X_pending=[1.0])
    t, _ = optimize_acqf(acqf, torch.tensor(bounds).double(), 1, num_restarts=1, raw_samples=4)
    assert t.item() == pytest.approx(math.pi / 2, abs=0.01)
    assert acqf.criterion(t).item() == pytest.approx(1 / (2 + math.sin(1) ** 2), rel=0.03)
    t = pn.optimal_design(pn.qSimulated(problem, "information_gain"), bounds, 1)
    assert t.item() == pytest.approx(math.pi / 2, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pn.FiniteProblem([0.5, 0.6, 0], TABLES), "sum to 1"),
        (lambda: pn.FiniteProblem(PRIOR, {"A": [[1, 1, 0], [0, 0, 1]]}), "'A'.*sum to 1"),
        (lambda: pn.FiniteProblem([0.5, 0.5], TABLES), "one row for each"),
        (lambda: pn.FiniteProblem(PRIOR, TABLES).bpn("C"), "not 'C'"),
        (lambda: pn.FiniteProblem(PRIOR, TABLES, torch.ones(3, 2)).bpn("A"), "square"),
        (lambda: pn.FiniteProblem(PRIOR, TABLES).risk("A", [0, 3]), "one of 3 acts"),
        (lambda: pn.FiniteProblem(PRIOR, TABLES).optimal_experiments("best"), "must be"),
        (lambda: pn.SimulatedProblem(stats.norm(), lambda x, e: td.Normal(0, 1)).bpn(1), "one row"),
        (lambda: pn.SimulatedProblem(stats.norm(), lambda x, e: x, outer=8).bpn(1), "too narrow"),
    ],
)
def test_bad_problems_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
