"""BPN and the Bayes risk of Gaussian targets, by closed forms and by Monte Carlo."""

import math

import pytest
import torch
from botorch.sampling import IIDNormalSampler, SobolQMCNormalSampler
from gpytorch.means import ZeroMean
from scipy import integrate, stats

import pn_torch as pn
from pn_torch.losses import Custom, Norm, Pinball, SquaredError, ZeroOne

UNIT = pn.Uniform(0, 1)
GRID = pn.Evaluation([0.1, 0.35, 0.6, 0.9])
NODES = torch.tensor([[0.25], [0.7]], dtype=torch.float64)


def wiener():
    return pn.FunctionalGP([0], [0], None, pn.kernels.BrownianKernel(), ZeroMean())


def matern(X=(0.0, 0.5, 1.0)):
    kernel = pn.kernels.ProductMaternKernel(1.5).double()
    kernel.lengthscale = 0.4
    return pn.FunctionalGP(X, torch.tensor(X).cos(), covar_module=kernel)


def agrees(estimate, value, within):
    """The value lies within the stated error, and that error is small."""
    error = estimate.standard_error.item()
    return abs(estimate.mean.item() - value) <= 4.5 * error and 0 < error < within * abs(value)


def test_wiener_criteria_are_sums_of_cubed_gaps():
    model = wiener().condition(pn.Evaluation([1.0]), [0.3])
    X = torch.rand(6, 5, 1, dtype=torch.float64)
    ends = torch.ones(6, 1)
    cubes = torch.cat([0 * ends, X[..., 0], ends], -1).sort().values.diff().pow(3).sum(-1)
    torch.testing.assert_close(pn.qBPN(model, UNIT).criterion(X), cubes / 6, rtol=1e-9, atol=0)
    risk = pn.qBayesRisk(model, UNIT)
    torch.testing.assert_close(risk(X), -(cubes / 12).log(), rtol=1e-9, atol=0)
    assert not risk.estimate(X).standard_error.any()


@pytest.mark.parametrize(("p", "q"), [(2, 2), (2, 1), (1, 3), (math.inf, 1)])
def test_bpn_is_a_power_of_two_times_the_risk_by_estimators_that_do_not_assume_it(p, q):
    def loss(x, a):  # a bare function: BPN pairs two draws, and the Bayes act is searched for
        return torch.linalg.vector_norm(x - a, p, dim=-1) ** q

    sampler = SobolQMCNormalSampler(torch.Size([8192]), seed=1)
    bpn, risk = (c(matern(), GRID, loss, sampler=sampler) for c in (pn.qBPN, pn.qBayesRisk))
    ratio = bpn.criterion(NODES) / risk.criterion(NODES)
    assert ratio.item() == pytest.approx(2 ** (q / 2), rel=0.015)
    for own, acqf in [(pn.qBPN, bpn), (pn.qBayesRisk, risk)]:
        known = own(matern(), GRID, Norm(p, q), sampler=sampler).criterion(NODES)
        assert known.item() == pytest.approx(acqf.criterion(NODES).item(), rel=0.015)


@pytest.mark.parametrize("X", [(0.0, 0.5, 1.0), ()], ids=["data", "unknown constant"])
@pytest.mark.parametrize("loss", [Norm(math.inf), Norm(3, 2, [1, 2, 3, 4]), ZeroOne(0.6)])
def test_monte_carlo_matches_draws_from_the_conditioned_model(loss, X):
    after = matern(X).condition(pn.Evaluation(NODES), [0.0, 1.0]).posterior_of(GRID)
    first, second = after.rsample((2, 200_000)).detach()
    for criterion, answer in [(pn.qBPN, second), (pn.qBayesRisk, after.mean.detach())]:
        sampler = SobolQMCNormalSampler(torch.Size([8192]), seed=0)
        value = criterion(matern(X), GRID, loss, sampler=sampler).criterion(NODES)
        assert value.item() == pytest.approx(loss(first, answer).mean().item(), rel=0.025)


def test_an_asymmetric_function_finds_its_own_bayes_act():
    exact = pn.qBayesRisk(matern(), GRID, Pinball(0.9)).criterion(NODES).item()
    searched = pn.qBayesRisk(matern(), GRID, lambda x, a: Pinball(0.9)(x, a))
    assert searched.criterion(NODES).item() == pytest.approx(exact, rel=0.005)


def test_a_loss_that_depends_on_the_truth_averages_over_future_means():
    # W(1) given W(t) = y is N(y, 1 - t), and E (x^2 - x'^2)^2 is twice the variance of x^2.
    t, exact = 0.4, 2 * (4 * 0.4 * 0.6 + 2 * 0.6**2)
    acqf = pn.qBPN(wiener(), pn.Evaluation([1.0]), lambda x, a: (x**2 - a**2) ** 2)
    assert agrees(acqf.estimate([t]), exact, 0.06)
    risk = pn.qBayesRisk(wiener(), pn.Evaluation([1.0]), transform=torch.square)
    assert agrees(risk.estimate([t]), exact / 2, 0.06)


def test_a_relative_tolerance_is_not_taken_for_a_loss_of_the_error():
    model = wiener().condition(pn.Evaluation([0.5]), [100.0])
    acqf = pn.qBayesRisk(model, pn.Evaluation([1.0]), lambda x, a: (x - a).abs() > 1e-4 * x.abs())
    assert acqf.criterion([1 - 1e-4]).item() == pytest.approx(2 * stats.norm.sf(1), abs=0.03)


@pytest.mark.parametrize("pending", [None, [0.2]])
def test_an_exceedance_matches_quadrature(pending):
    def average(of_probability, t=0.6):
        def weighted(y):
            return of_probability(stats.norm.sf(0.5, y, (1 - t) ** 0.5)) * stats.norm.pdf(
                y, 0, t**0.5
            )

        return integrate.quad(weighted, -6, 6, points=[0.5])[0]

    options = {"X_pending": pending, "transform": lambda x: x[..., 0] > 0.5}
    alarm = Custom(lambda x, a: 4 * x * (1 - a) + (1 - x) * a, actions=[0, 1])
    for criterion, loss, of_probability in [
        (pn.qBPN, ZeroOne(), lambda p: 2 * p * (1 - p)),
        (pn.qBayesRisk, ZeroOne(), lambda p: min(p, 1 - p)),
        (pn.qBayesRisk, alarm, lambda p: min(4 * p, 1 - p)),
    ]:
        acqf = criterion(wiener(), pn.Evaluation([1.0]), loss, **options)
        assert agrees(acqf.estimate([0.6]), average(of_probability), 0.02)


def test_the_standard_error_is_the_spread_over_seeds_and_pairing_shrinks_it():
    def build(seed):
        sampler = IIDNormalSampler(torch.Size([256]), seed=seed)
        return pn.qBPN(model, GRID, Norm(math.inf), sampler=sampler)

    model = matern()
    estimates = [build(seed).estimate(NODES) for seed in range(40)]
    spread = torch.stack([e.mean for e in estimates]).std()
    stated = torch.stack([e.standard_error for e in estimates]).square().mean().sqrt()
    assert 0.7 < stated / spread < 1.4
    acqf = build(0)
    paired = acqf.estimate(NODES) - acqf.estimate(NODES + 0.003)
    assert paired.standard_error < stated / 10
    assert paired.mean == pytest.approx(acqf.criterion(NODES) - acqf.criterion(NODES + 0.003))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": SquaredError([1, 2, 3, 4])},
        {"loss": Norm(3)},
        {"loss": ZeroOne(0.3)},
        {"loss": lambda x, a: (x - a).pow(4).sum(-1)},
        {"transform": lambda x: x.logsumexp(-1)},
    ],
)
@pytest.mark.parametrize("criterion", [pn.qBPN, pn.qBayesRisk])
def test_gradients(criterion, options):
    acqf = criterion(
        matern(), GRID, sampler=SobolQMCNormalSampler(torch.Size([64]), seed=0), **options
    )
    assert torch.autograd.gradcheck(acqf, NODES.clone().requires_grad_(), atol=1e-3, rtol=1e-3)


def test_monte_carlo_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    pn.qBPN(matern(), GRID, transform=lambda x: x.amax(-1))(NODES)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (matern(), {"loss": lambda x, a: -(x - a).square().sum(-1)}, "not negative"),
        (matern(), {"transform": lambda x: x.max()}, "transform must map"),
        (matern(), {"transform": lambda x: x.max(-1)}, "transform must map"),
        (matern(()), {"transform": lambda x: x.amax(-1)}, "unknown mean"),
    ],
)
def test_what_has_no_value_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        pn.qBPN(model, GRID, **options)(NODES)
