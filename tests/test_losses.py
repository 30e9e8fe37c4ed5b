import math

import pytest
import torch
from scipy import integrate, stats

import pn_torch as pn
from pn_torch.losses import Custom, Norm, Pinball, SquaredError, ZeroOne


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("loss", "value"),
    [
        (SquaredError(), 25),
        (SquaredError([2, 0]), 18),
        (SquaredError([[2, 1], [1, 3]]), 18 - 24 + 48),
        (SquaredError([[1, 1], [1, 1]]), 1),
        (Norm(1), 7),
        (Norm(2), 5),
        (Norm(3, power=3), 91),
        (Norm(3, power=3, weight=[2, 1]), 118),
        (Norm(math.inf, power=2), 16),
        (Norm(math.inf, weight=[1, 0]), 3),
        (Norm(2000), 4),
        (ZeroOne(5.1), 0),
        (ZeroOne(4.9), 1),
        (ZeroOne(3.1, [1, 0]), 0),
        (Pinball(0.9), 0.9 * 3 + 0.1 * 4),
    ],
)
def test_values(loss, value):
    assert loss(tensor([4, -3]), tensor([1, 1])).item() == pytest.approx(value, rel=1e-13)


@pytest.mark.parametrize(
    "loss", [SquaredError(), Norm(1), Norm(2, 3.5), ZeroOne(0.5), Pinball(0.8)]
)
def test_gaussian_closed_forms_match_quadrature(loss):
    normal = stats.norm(0, 0.7)

    def expected(act):
        def weighted(x):
            return loss(tensor([x]), tensor([act])).item() * normal.pdf(x)

        return integrate.quad(weighted, -8, 8, points=[-0.5, act, 0.5])[0]

    best = normal.ppf(0.8) if isinstance(loss, Pinball) else 0.0
    assert loss.log_expected(tensor([0.49])).exp().item() == pytest.approx(expected(0.0))
    assert loss.log_risk(tensor([0.49])).exp().item() == pytest.approx(expected(best))


@pytest.mark.parametrize("dim", [1, 3, 50])
def test_the_radius_is_integrated_out(dim):
    error = tensor([0.3, -0.4])
    assert Norm(1, 3).log_along(error, dim).exp() == pytest.approx(
        0.7**3 * stats.chi(dim).moment(3)
    )
    assert ZeroOne(2).log_along(error, dim).exp() == pytest.approx(stats.chi(dim).sf(4))


def test_a_tail_that_underflows_keeps_its_logarithm():
    # With two degrees of freedom the tail is exp(-r^2 / 2).
    assert ZeroOne(100).log_along(tensor([0.6, 0.8]), 2).item() == pytest.approx(-5000)


@pytest.mark.parametrize(
    ("loss", "act"),
    [
        (SquaredError(), 1),
        (Pinball(0.9), math.log(10)),
        (Norm(1), math.log(2)),
        (Custom(lambda x, a: ((x - a) ** 2 / (1 + x)).sum(-1)), 1 / 0.596347 - 1),
        (Custom(lambda x, a: (x - a).abs(), actions=[0, 0.5, 2]), 0.5),
    ],
)
def test_bayes_acts_of_an_exponential(loss, act):
    x = ((torch.arange(20_000, dtype=torch.float64) + 0.5) / 1000).unsqueeze(-1)
    assert loss.bayes_act(x, (-x[:, 0]).softmax(0)).item() == pytest.approx(act, abs=2e-3)


def test_the_bayes_act_of_a_discrete_quantity_is_its_mode():
    weights = (1 + 0.01 * torch.eye(30, dtype=torch.float64)).softmax(-1)
    values = torch.arange(30, dtype=torch.float64).unsqueeze(-1)
    assert ZeroOne().bayes_act(values, weights).equal(values)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Norm(0.5), "p >= 1"),
        (lambda: Pinball(1), "level"),
        (lambda: ZeroOne(-1), "epsilon"),
        (lambda: SquaredError([1, -1]), "not negative"),
        (lambda: SquaredError([[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: SquaredError([1, 2, 3])(tensor([1, 2]), tensor([0, 0])), "3 components"),
        (lambda: pn.losses.as_loss(Norm), "object"),
        (lambda: Custom(lambda x, a: x - a)(tensor([[1, 2]]), tensor([0, 0])), "last dimension"),
    ],
)
def test_bad_losses_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
