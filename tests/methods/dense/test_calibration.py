"""Error, coverage and width on integrands that the defaults were not tuned on, and each term of the
variance. ``.ci/mutations.toml`` removes the terms one by one, and expects a test here to fail."""

import math
import statistics

import pytest
import torch
from scipy import integrate, stats

import pn_torch as pn
from pn_torch.inference.candidate import marginal_likelihood
from pn_torch.inference.inner_sum import Control, sharpened
from pn_torch.inference.rules import inner_rule
from pn_torch.inference.table import Table
from pn_torch.methods.dense import Inference, TableFit

UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], 1)
MIDPOINTS = (torch.arange(32).double().unsqueeze(-1) + 0.5) / 32


def covers(result, truth):
    lower, upper = result.interval()
    return bool(lower <= truth <= upper)


def typical(values):
    return torch.tensor(values).clamp_min(1e-9).log().mean().exp().item()


def quadrature(X, Y, measure, **options):
    fit = TableFit(Inference(**options), Table(X, Y.reshape(len(X), -1), None, 1e-16), measure)
    return fit.beliefs[0].left_out


def test_error_coverage_and_width_on_unseen_integrands():
    covered, gains, widths, bands, band_widths = [], [], [], [], []
    for i, problem in enumerate(pn.test_functions.held_out_suite(seed=11)):
        X, points = (
            problem.measure.sample(48, i, "sobol").unique(dim=0),
            problem.measure.sample(400, 99),
        )
        result = pn.integrate_data(X, problem(X), problem.measure)
        error = abs(result.mean.item() - problem.integral)
        covered.append(covers(result, problem.integral))
        gains.append(abs(problem(X).mean().item() - problem.integral) / error)
        widths.append(result.distribution.half_width.item() / error)
        band, values = result.predict(points), problem(points).unsqueeze(-1)
        lower, upper = band.interval()
        bands.append(((lower <= values) & (values <= upper)).double().mean().item())
        band_widths.append(((upper - lower).mean() / 2 / (band.mean - values).abs().mean()).item())
    assert sum(covered) >= 21 and typical(gains) > 5 and statistics.median(widths) < 10
    assert sum(bands) / len(bands) > 0.93 and min(bands) > 0.75 and typical(band_widths) < 10


def test_the_rough_error_catches_a_singularity_that_the_kernel_misses():
    result = pn.integrate_data(MIDPOINTS, MIDPOINTS.sqrt(), UNIT, degree=1)
    assert abs(result.mean - 2 / 3) > 2 * result.model_variance.sqrt() and covers(result, 2 / 3)
    assert result.diagnostics["allowance"] > 0.5


def test_residuals_of_one_sign_count_as_a_bias():
    found = quadrature(MIDPOINTS, (MIDPOINTS * (1 - MIDPOINTS)) ** -0.5, UNIT, degree=1)
    changes = found.changes
    assert found.parts["allowance"] > 1.3 * found.kappa * changes.square().sum()


def test_a_jump_on_a_line_may_be_anywhere_in_its_gap():
    assert covers(
        pn.integrate_data(MIDPOINTS, MIDPOINTS.exp() + (MIDPOINTS > 0.39), UNIT), math.e - 0.39
    )


def test_a_jump_in_the_plane_may_be_anywhere_between_the_sides():
    X = SQUARE.sample(48, seed=0, method="sobol")
    result = pn.integrate_data(X, (X[:, 0] + 2 * X[:, 1] > 1.3) + X[:, 0] / 4, SQUARE)
    assert "pieces" in next(iter(result.diagnostics["kernels"][0])) and covers(result, 0.725)


def test_a_trend_goes_on_in_a_tail_that_a_stationary_kernel_forgets():
    measure = pn.as_measure(stats.lognorm(1))
    X = measure.sample(32, seed=0, method="sobol")
    result = pn.integrate_data(X, X.square() / (1 + X) - X.sqrt(), measure, degree=1)
    assert result.diagnostics["errors"]["unseen"] > 0.05


def test_a_power_is_only_a_guess_beyond_the_nodes():
    result = pn.integrate_data(MIDPOINTS, MIDPOINTS**-0.62, UNIT)
    assert covers(result, 1 / 0.38) and result.stddev < 0.1
    beyond = 64**-0.38 / 0.38 - 64**0.62 / 64  # the growth past the first node
    errors = result.posterior.integral(UNIT).errors
    stddev = next(error.scale for error in errors if error.cause.endswith("growth"))
    assert stddev.item() / result.posterior.widening == pytest.approx(beyond / 10, rel=0.3)


def test_rounding_is_in_the_interval():
    X = UNIT.sample(24, seed=0, method="sobol")
    found = quadrature(X, X * (1 - X) - 0.2, UNIT, families=pn.families.Stationary)
    assert found.parts["rounding"] > 0.05 * sum(found.parts.values())


def test_the_inner_rule_is_in_the_interval():
    cube = pn.Uniform([0] * 4, 1)
    X = cube.sample(128, seed=0, method="sobol")
    result = pn.integrate_data(X, (6 * (X[:, 0] - X[:, 1]) * (X[:, 2] + X[:, 3])).exp(), cube)
    assert "logarithm" in next(iter(result.diagnostics["kernels"][0]))
    mean, _ = integrate.quad(lambda s: (1 - abs(s - 1)) * (math.sinh(3 * s) / 3 / s) ** 2, 0, 2)
    assert covers(result, mean)


@pytest.mark.parametrize(
    "measure, mean",
    [
        (pn.Uniform([0] * 9, 1), (math.expm1(0.7) / 0.7) ** 9),
        (pn.Gaussian([0] * 9, 0.25), math.exp(9 * 0.35**2 / 2)),
    ],
)
def test_the_inner_rule_does_not_limit_a_product(measure, mean):
    X = measure.sample(48, seed=0, method="sobol")
    Y = (0.7 * X.sum(-1)).exp()
    result, found = pn.integrate_data(X, Y, measure), quadrature(X, Y, measure).quadrature
    alone = found.rule.error((0.7 * found.rule.points.sum(-1)).exp()).norm()
    assert covers(result, mean) and found.inner_variance.sqrt() * found.unit < alone / 100
    assert result.weights.flatten() @ Y == pytest.approx(result.mean.item(), rel=1e-12)


def test_a_control_whose_integral_is_lost_in_rounding_is_not_trusted():
    def function(X):
        return X.sum(-1).exp().unsqueeze(0)

    rule, truth = inner_rule(SQUARE, SQUARE.bounds, 1024), math.expm1(1) ** 2
    # It follows the function exactly, so no batch shows that its integral is off.
    control = Control(function, rule.weights.new_tensor([truth + 0.05]), 0.05)
    found = sharpened(
        function, function(rule.points), rule, [control], None, (0, 0), torch.zeros(1)
    )
    assert abs(found.mean - truth) < 3 * found.variance.sqrt() < 0.01


@pytest.fixture(scope="module")
def few_nodes():
    cube = pn.Uniform([0] * 6, 1)
    X = cube.sample(16, seed=0, method="sobol")
    return quadrature(X, (3 * X[:, 0]).sin() * X[:, 1] - X[:, 2] ** 2 + X[:, 3] / 3, cube)


def test_fitted_hyperparameters_widen_the_errors(few_nodes):
    fitted = few_nodes.fitted
    squares = fitted.errors.standardized.square()
    assert fitted.curvature.parameters > 2
    assert (fitted.errors.scales / fitted.best.scale).mean() > 1.2 * (1 + squares.mean()) / 2


def test_a_lucky_residual_proves_nothing(monkeypatch):
    monkeypatch.setattr("pn_torch.discrepancy.residuals._MUCH_USED", math.inf)  # no other floor
    X = SQUARE.sample(48, seed=0, method="sobol")
    fitted = quadrature(X, (X - 0.4).norm(dim=-1) - 0.3, SQUARE, families=pn.families.Local).fitted
    scales, squares = fitted.errors.scales / fitted.best.scale, fitted.errors.standardized.square()
    assert scales.min() > max(0.5 * squares.median(), 20 * squares.min())


def test_a_smooth_kernel_keeps_half_of_its_own_scale():
    X = SQUARE.sample(48, seed=0, method="sobol")
    fitted = quadrature(X, (4 * X[:, 0] + 3 * X[:, 1] ** 2).sin(), SQUARE, degree=1).fitted
    assert fitted.errors.standardized.abs().min() < 0.1
    assert (fitted.errors.scales >= fitted.best.scale / 2).all()


def test_evidence_is_tempered_and_disagreement_counts(few_nodes):
    first, second = few_nodes.fitted.members[:2]
    evidence = [
        marginal_likelihood(m.candidate) + m.candidate.curvature.log_occam for m in (first, second)
    ]
    assert (first.share / second.share).log().item() == pytest.approx(
        (evidence[0] - evidence[1]).item() / 2
    )
    assert few_nodes.parts["members"] > 0


def test_four_residuals_count_as_one_degree_of_freedom():
    X = SQUARE.sample(21, seed=0)
    belief = TableFit(Inference(), Table(X, (9 * X[:, :1]).sin(), None, 1e-16), SQUARE).beliefs[0]
    result = pn.integrate_data(X, (9 * X[:, :1]).sin(), SQUARE)
    unwidened = belief.integral(SQUARE).stddev().item() / belief.widening
    assert result.distribution.half_width.item() == pytest.approx(stats.t(5).ppf(0.975) * unwidened)


def test_eight_values_of_a_kink_at_any_angle_are_covered():
    normal, held = pn.Gaussian([0] * 4, 1), 0
    for seed in range(20):
        slopes = torch.randn(4, generator=torch.Generator().manual_seed(seed)).double()
        X = normal.sample(8, seed, "sobol")
        result = pn.integrate_data(X, (X @ slopes / slopes.norm() + 0.5).abs(), normal)
        lower, upper = result.interval()
        held += lower < stats.foldnorm(0.5).mean() < upper
    assert held >= 19
