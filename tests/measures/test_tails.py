"""Normal scores far out in both tails, against formulas and mpmath."""

import math

import mpmath
import pytest
import torch
import torch.distributions as td
from scipy import stats

import pn_torch as pn
from pn_torch.measures.tabulated import Tabulated

# Each distribution, its point at the score z with p = Phi(z) below and q above, and its support.
LINE, HALF_LINE = (-math.inf, math.inf), (0, math.inf)
KNOWN = [
    (stats.lognorm(0.5), lambda z, p, q: mpmath.exp(z / 2), HALF_LINE),
    (td.LogNormal(0.0, 0.5), lambda z, p, q: mpmath.exp(z / 2), HALF_LINE),
    (stats.gamma(1), lambda z, p, q: -mpmath.log(q), HALF_LINE),
    (td.Exponential(2.0), lambda z, p, q: -mpmath.log(q) / 2, HALF_LINE),
    (td.Weibull(3.0, 2.0), lambda z, p, q: 3 * mpmath.sqrt(-mpmath.log(q)), HALF_LINE),
    (td.InverseGamma(1.0, 2.0), lambda z, p, q: -2 / mpmath.log(p), HALF_LINE),
    (td.Gumbel(1.0, 2.0), lambda z, p, q: 1 - 2 * mpmath.log(-mpmath.log(p)), LINE),
    (td.HalfNormal(1.0), lambda z, p, q: mpmath.sqrt(2) * mpmath.erfinv(p), HALF_LINE),
    (
        td.TransformedDistribution(td.Exponential(1.0), td.AffineTransform(0.0, -2.0)),
        lambda z, p, q: 2 * mpmath.log(p),
        (-math.inf, 0),
    ),
]


@pytest.mark.parametrize("distribution, point, support", KNOWN)
def test_scores_reach_25_in_both_tails(distribution, point, support):
    measure = pn.as_measure(distribution)
    assert measure.score_range == (-25, 25) and measure.support == support
    scores = [-24.9, -12, -3, 0.3, 2.9, 3.1, 9, 24.9]
    with mpmath.workdps(160):
        exact = [float(point(z, mpmath.ncdf(z), mpmath.ncdf(-z))) for z in scores]
    Z, X = torch.tensor([scores, exact], dtype=torch.float64).unsqueeze(-1)
    torch.testing.assert_close(measure.unstandardize(Z), X, rtol=1e-9, atol=0)
    torch.testing.assert_close(measure.standardize(X), Z, rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    "distribution",
    [
        stats.beta(0.5, 0.5),
        stats.gamma(0.4, loc=5),
        stats.truncnorm(-1, 2),
        stats.dweibull(0.3, loc=7),
        td.Kumaraswamy(2.0, 3.0),
        td.RelaxedBernoulli(torch.tensor(0.5), 0.3),
    ],
)
def test_both_maps_stop_where_rounding_takes_over(distribution):
    measure = pn.as_measure(distribution)
    (lowest, highest), (lower, upper) = measure.score_range, measure.support
    assert lowest < -3.5 and highest > 3.5
    Z = torch.linspace(-40, 40, 1000, dtype=torch.float64).unsqueeze(-1)
    X = measure.unstandardize(Z)
    assert ((lower < X) & (X < upper)).all()
    torch.testing.assert_close(measure.standardize(X), Z.clamp(lowest, highest), rtol=0, atol=1e-3)
    assert measure.standardize(X.new_tensor([lower - 1, upper + 1])).tolist() == [lowest, highest]


def test_a_moved_measure_finds_its_own_range():
    measure = pn.as_measure(stats.expon())
    assert measure.score_range[0] == -25
    moved = measure.affine(*torch.tensor([[3.0], [2.0]], dtype=torch.float64))
    assert moved.support == (3, math.inf) and -8 < moved.score_range[0] < -6


def test_the_maps_have_slopes_far_out():
    measure = pn.as_measure(stats.lognorm(0.5))
    Z = torch.tensor([[-20.0], [1.0], [20.0]], dtype=torch.float64, requires_grad=True)
    X = measure.unstandardize(Z)
    torch.testing.assert_close(torch.autograd.grad(X.sum(), Z)[0], X / 2)
    torch.testing.assert_close(torch.autograd.grad(measure.standardize(X).sum(), X)[0], 2 / X)


def test_a_table_does_not_take_kinks_for_noise():
    given = stats.ksone(1000)  # whose density has one at each multiple of 0.001
    table = Tabulated(given.logpdf, given.support(), given.ppf(stats.norm.cdf(range(-3, 4))))
    assert table.total == pytest.approx(1, abs=1e-8)
