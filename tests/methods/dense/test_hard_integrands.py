"""Poles, heavy tails, narrow peaks and divergent integrals, at the default budget of 64."""

import math

import pytest
import torch
from scipy import stats

import pn_torch as pn

UNIT, JOHNSON = pn.Uniform(0, 1), stats.johnsonsu(-0.01, 1.1)


def normal_density(X, mean, stddev):
    return (-(((X - mean) / stddev) ** 2) / 2).exp() / (stddev * math.sqrt(2 * math.pi))


def fourth_moment(X):
    return ((X - JOHNSON.mean()) / JOHNSON.std()) ** 4


# The integrand, the measure, the integral, and the largest relative half-width.
FINITE = {
    "two poles": (lambda X: (1 - X**2) ** -0.5, pn.Lebesgue(-1, 1), math.pi, 1e-3),
    "log times pole": (lambda X: X.log() / X.sqrt(), UNIT, -4, 1e-3),
    "unequal poles": (
        lambda X: 1 / ((X - 2) * ((1 - X) * (1 + X) ** 3) ** 0.25),
        pn.Lebesgue(-1, 1),
        -math.pi * math.sqrt(2) * 3**-0.75,
        1e-2,
    ),
    "strong pole": (lambda X: X**-0.9, UNIT, 10, 2e-2),
    "t variance": (torch.square, stats.t(3), 3, 1e-3),
    "Pareto mean": (lambda X: X, stats.pareto(1.16), 7.25, 1e-2),
    "Johnson kurtosis": (fourth_moment, JOHNSON, JOHNSON.stats("k") + 3, 1e-3),
    "Zipf moment": (
        lambda X: (X - stats.zipf(6.5).mean()) ** 4,
        stats.zipf(6.5),
        (stats.zipf(6.5).stats("k") + 3) * stats.zipf(6.5).var() ** 2,
        5e-2,
    ),
    "boundary layer": (lambda X: 25 * (-25 * X).exp(), pn.Lebesgue(0, 10), 1, 1e-3),
    "peak past the end": (
        lambda X: normal_density(X, 0.65, 0.19),
        pn.Lebesgue(-100, 0.5),
        stats.norm.cdf(0.5, 0.65, 0.19),
        5e-2,
    ),
}


@pytest.mark.parametrize("name", FINITE)
def test_a_finite_integral_is_covered_by_a_narrow_interval(name):
    f, measure, truth, width = FINITE[name]
    result = pn.integrate(f, measure, seed=3)
    lower, upper = result.interval()
    assert lower <= truth <= upper and upper - lower < 2 * width * abs(truth)
    assert not result.flags


@pytest.mark.parametrize(
    "f, measure, truth",
    [
        (lambda X: 1e-5 / (X**2 + 1e-10), pn.Lebesgue(-100, 100), math.pi),
        (lambda X: X * normal_density(X, 1, 2), pn.Lebesgue(-1001, 1001), 1),
    ],
)
def test_a_peak_that_is_hard_to_find_is_covered(f, measure, truth):
    result = pn.integrate(f, measure, seed=3)
    lower, upper = result.interval()
    assert lower <= truth <= upper and (upper.isfinite() or "peak" in result.flags[0])


@pytest.mark.parametrize(
    "f, measure",
    [
        (torch.reciprocal, UNIT),
        (lambda X: X**-2, UNIT),
        (lambda X: X, stats.cauchy()),
        (lambda X: X, stats.burr(0.95, 4.4)),
        (torch.square, stats.t(2)),
    ],
)
def test_a_divergent_integral_has_an_infinite_interval_and_never_converges(f, measure):
    result = pn.integrate(f, measure, budget=32, rtol=0.5)
    assert result.interval()[1] == math.inf and not result.converged
    assert "divergent" in result.flags[0]


@pytest.mark.parametrize("name, rtol", [("unequal poles", 0.1), ("t variance", 0.02)])
def test_a_run_that_stops_has_met_its_tolerance(name, rtol):
    f, measure, truth, _ = FINITE[name]
    result = pn.integrate(f, measure, rtol=rtol)
    assert result.converged and result.mean.item() == pytest.approx(truth, rel=rtol)


@pytest.mark.parametrize("power, diverges", [(-2.0, True), (-1.5, False)])
def test_a_corner_diverges_from_the_power_of_its_dimension(power, diverges):
    result = pn.integrate(lambda X: X.norm(dim=-1) ** power, pn.Uniform([0, 0], 1))
    assert result.stddev.isinf() == diverges == any("corner" in flag for flag in result.flags)


def test_a_bounded_function_that_is_steep_at_a_corner_does_not_diverge():
    X = pn.Uniform([0, 0], 1).sample(64, 0, "sobol") ** 0.4
    assert pn.integrate_data(X, X.prod(-1) ** 40, pn.Uniform([0, 0], 1)).stddev.isfinite()


def test_a_polynomial_in_several_heavy_tails_is_covered():
    laws = stats.lognorm(0.8), stats.weibull_min(0.7), stats.pareto(3.4)
    truth = sum(law.var() for law in laws) + sum(law.mean() for law in laws) ** 2
    lower, upper = pn.integrate(lambda X: X.sum(-1) ** 2, pn.Product(*laws)).interval()
    assert lower <= truth <= upper < 1.01 * lower


def test_nodes_keep_off_an_end_where_a_bounded_formula_loses_its_digits():
    result = pn.integrate(lambda X: (1 - X.cos()) / X**2 + X.sqrt(), UNIT, budget=32)
    assert result.X.min() > 1e-7


def test_a_heavy_tail_in_two_inputs_is_not_taken_for_an_unresolved_peak():
    inputs = pn.Product(stats.pareto(2.5), stats.gamma(3))
    result = pn.integrate(lambda X: X[:, 0] / X[:, 1], inputs, progress=False)
    assert abs(result.mean - 5 / 6) < 2 * result.stddev < 1e-3


def test_a_front_between_two_plateaus():
    square = pn.Uniform([0, 0], 1)
    result = pn.integrate(
        lambda X: (80 * (X[:, 1] - 0.25 - X[:, 0] ** 2 / 2)).sigmoid(), square, 128
    )
    assert abs(result.mean - 7 / 12) < 2 * result.stddev < 0.01


def test_a_slow_algebraic_decay_to_infinity_is_covered():
    lower, upper = pn.integrate(lambda X: X**-1.2, pn.Lebesgue(1, math.inf)).interval()
    assert 4 < lower < 5 < upper < 6


def test_a_pole_at_a_corner_is_not_taken_for_one_along_a_face():
    square = pn.Uniform([0, 0], 1)
    result = pn.integrate(lambda X: X.norm(dim=-1).reciprocal(), square, 96, progress=False)
    assert abs(result.mean - 2 * math.asinh(1)) < 2 * result.stddev < 0.05


def test_errors_that_are_lost_in_rounding_do_not_stop_a_run():
    # Beside huge values, the correlations of the pending nodes' errors are not consistent.
    result = pn.integrate(torch.square, stats.t(1.8270318436328292), seed=8, progress=False)
    assert len(result.X) == 64 and result.stddev.isinf()


@pytest.mark.parametrize(
    "law", [stats.betanbinom(3, 3, 4), stats.betanbinom(5, 4, 2), stats.betanbinom(5, 9.3, 1)]
)
def test_the_mean_of_a_heavy_tailed_count_on_few_nodes(law):
    kernels = [each for each in pn.families.default() if each is not pn.families.Polynomial]
    for families in (None, kernels):
        lower, upper = pn.integrate(lambda X: X, law, 16, families=families).interval()
        assert lower <= law.mean() <= upper < 1.01 * lower


@pytest.mark.skipif(not hasattr(stats, "dpareto_lognorm"), reason="needs SciPy 1.15")
@pytest.mark.parametrize("adaptive", [True, False])
def test_the_mean_of_a_double_pareto_on_few_nodes(adaptive):
    law = stats.dpareto_lognorm(3, 1.2, 1.5, 2)
    lower, upper = pn.integrate(lambda X: X, law, 16, adaptive=adaptive).interval()
    assert lower <= law.mean() <= upper < 1.5 * lower


def test_the_atoms_that_a_count_leaves_out_are_in_the_interval():
    lower, upper = pn.integrate(lambda X: X**4, stats.zipf(6), seed=3).interval()
    assert lower < 945 / (6 * math.pi**4) < upper < lower + 0.05  # zeta(2) / zeta(6)


@pytest.mark.parametrize(("budget", "seed"), [(64, 0), (64, 1), (32, 2), (32, 3)])
def test_a_run_follows_values_that_rise_from_underflow_to_an_end(budget, seed):
    result = pn.integrate(lambda X: normal_density(X, 1.004, 0.003), UNIT, budget, seed=seed)
    assert abs(result.mean.item() / stats.norm.cdf(1, 1.004, 0.003) - 1) < 0.02


@pytest.mark.parametrize("others", [0, 12])
def test_a_likelihood_whose_top_is_far_above_every_value_gets_no_upper_bound(others):
    inputs = pn.Gaussian([0, 0, 0], 1)
    X = inputs.sample(32, 0, "sobol")
    squares = (X[:, :2] - 0.4).square().sum(-1, True)
    X, squares = X[far := squares[:, 0] > 0.2], squares[far]
    Y = torch.cat([(X[:, :1] * torch.arange(1, others + 1) / 5).sin(), (-200 * squares).exp()], -1)
    result = pn.integrate_data(X, Y, inputs)
    assert result.interval()[1][-1] > math.exp(-64 / 401) / 401
    assert result.stddev[:-1].isfinite().all()
