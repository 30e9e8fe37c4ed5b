"""The same question has the same answer by every route."""

import math

import pytest
import torch
from gpytorch.kernels import RBFKernel
from problems.compositions import composition
from scipy import stats

import pn_torch as pn

Q = pn.quantities
UNIT, SQUARE, CUBE = (pn.Uniform([0] * dim, 1) for dim in (1, 2, 3))

PROBLEMS = {
    "smooth": (lambda X: (X[:, 0] + 2 * X[:, 1]).sin() * X[:, 2].exp(), CUBE, 48),
    "kink on a line": (lambda X: (X - 0.3).abs(), UNIT, 24),
    "kink": (lambda X: (X[:, 0] - X[:, 1] + 0.2).abs(), SQUARE, 48),
    "inner pole": (lambda X: (X - 0.37).abs() ** -0.6, UNIT, 32),
    "pole at an end": (lambda X: X**-0.5, UNIT, 32),
    "tail": (lambda X: X.sum(-1).relu() ** 3 + X[:, 0], pn.Gaussian([0, 0], 1), 48),
    "outputs": (lambda X: torch.stack([X.sum(-1).sin(), (X[:, 0] - 0.4).abs()], -1), SQUARE, 32),
}


class OwnMean(Q.Quantity):
    moments = 1

    def of(self, values, weights):
        return values @ weights


def half_width(result):
    lower, upper = result.interval()
    return (upper - lower).detach() / 2


def from_table(f, measure, n):
    X = measure.sample(n, seed=1, method="sobol")
    return pn.integrate_data(X, f(X), measure)


def assert_agrees(center, width, result):
    assert ((center - result.mean).abs() < 0.25 * half_width(result)).all()
    assert ((width / half_width(result) - 1).abs() < 0.25).all()


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_route_to_the_mean(name):
    f, measure, n = PROBLEMS[name]
    result, m = from_table(f, measure, n), 1 + (name == "outputs")
    listed = pn.integrate_data(result.X, result.Y, [measure])
    for other in listed, pn.integrate_model(result.model, measure), result.estimate(OwnMean()):
        assert_agrees(other.mean, half_width(other), result)
    both = result.estimate([Q.Mean(), Q.StdDev()])
    assert_agrees(both.mean[:m], half_width(both)[:m], result)

    # A sum over points knows nothing of the measure, so nothing stored could answer for it.
    X = measure.sample(2048, seed=5, method="sobol")
    sums = result.paths(X, 400).mean(1) - result.predict(X).distribution.center.mean(0)
    assert_agrees(result.mean + sums.mean(0), 1.96 * sums.std(0), result)


@pytest.mark.parametrize("name", ["kink", "inner pole", "pole at an end"])
def test_the_parts_of_an_integral_add_up_to_it(name):
    f, measure, n = PROBLEMS[name]
    result, middle = from_table(f, measure, n), [0.6] + [1] * (measure.dim - 1)
    halves = pn.Lebesgue([0] * measure.dim, middle), pn.Lebesgue([0.6, 0][: measure.dim], 1)
    whole = pn.integrate_model(result.model, sum(map(pn.Integral, halves)))
    assert_agrees(whole.mean, half_width(whole), result)


def test_an_inner_pole_is_covered_in_a_list():
    f, measure, n = PROBLEMS["inner pole"]
    X = measure.sample(n, seed=0, method="sobol")
    lower, upper = pn.integrate_data(X, f(X), [measure]).interval()
    assert lower < (0.37**0.4 + 0.63**0.4) / 0.4 < upper


@pytest.mark.parametrize(
    "second, sign", [(lambda y: y - 0.5, 1), (lambda y: y, 1), (torch.neg, -1)]
)
def test_one_function_twice_is_perfectly_correlated(second, sign):
    X, points = SQUARE.sample(24, seed=0, method="sobol"), SQUARE.sample(5, seed=1)
    y = (X[:, 0] - X[:, 1]).abs().exp() - 0.9
    Y = torch.stack([y, second(y)], -1)
    result = pn.integrate_data(X, Y, SQUARE)
    draws = result.paths(points, 50)
    matrices = [torch.cov(draws[:, i].mT) for i in range(len(points))]
    for other in (
        result,
        pn.integrate_data(X, Y, [SQUARE]),
        pn.integrate_model(result.model, SQUARE),
    ):
        matrices.append(other.covariance)
    new = SQUARE.sample(1, seed=2)
    extended = result.model.condition_on_observations(new, result.predict(new).mean)
    for model in result.model, result.model.subset_output([0, 1]), extended:
        joint = model.posterior(points).distribution.covariance_matrix
        matrices += [joint[2 * i : 2 * i + 2, 2 * i : 2 * i + 2] for i in range(len(points))]
    for matrix in matrices:
        assert (matrix[0, 1] / matrix.diagonal().prod().sqrt()).item() == pytest.approx(sign, 1e-4)
    own = result.estimate(OwnMean())
    assert sign * own.covariance[0, 1] > 0.9 * own.stddev.prod()
    gap = pn.Integral(SQUARE, output=0) - sign * pn.Integral(SQUARE, output=1)
    assert pn.integrate_data(X, Y, gap).stddev < 0.01 * result.stddev[0]


def test_outputs_that_are_fitted_apart_are_correlated_alike_by_every_route():
    X = SQUARE.sample(32, seed=1, method="sobol")
    kink = (X[:, 0] - X[:, 1] + 0.2).abs()
    result = pn.integrate_data(X, torch.stack([kink - 0.3, X[:, 0] ** 2 / 4 - kink], -1), SQUARE)
    sums = result.paths(SQUARE.sample(512, seed=1, method="sobol"), 400).mean(1)
    own = result.covariance[0, 1] / result.stddev.prod()
    assert own < -0.3 and torch.corrcoef(sums.mT)[0, 1].item() == pytest.approx(
        own.item(), abs=0.15
    )


def test_draws_of_a_curve_have_its_peak():
    t, inputs = torch.linspace(0, 1, 100).double(), pn.Uniform([1, 0.3], [2, 0.7])

    def curve(X):
        return X[:, :1] / ((t - X[:, 1:]) / 0.1).cosh()

    result, X = pn.integrate(curve, inputs, 12, progress=False), inputs.sample(128, 3, "sobol")
    peaks = result.paths(X, 64).amax(-1).mean(1)
    lower, upper = peaks.quantile(peaks.new_tensor([0.025, 0.975]))
    assert lower < curve(X).amax(-1).mean() < upper


def test_a_run_towards_a_divergent_pole_ends_with_an_infinite_interval():
    result = pn.integrate(torch.reciprocal, UNIT, 128, rtol=0.2, progress=False)
    assert len(result.X) == 128 and result.stddev.isinf() and "divergent" in result.flags[0]


def test_the_shares_of_an_epidemic_are_bounded():
    def infected(X):
        susceptible, ill, days = 1 - X[:, 2], X[:, 2], []
        for _ in range(200):
            new = susceptible * -(-X[:, 0] * ill).expm1()
            susceptible, ill = susceptible - new, ill * (-X[:, 1]).exp() + new
            days.append(ill)
        return torch.stack(days, -1)

    laws = (
        stats.lognorm(0.3, scale=0.3),
        stats.lognorm(0.25, scale=0.1),
        stats.loguniform(1e-5, 1e-3),
    )
    inputs = pn.Product(*laws)
    result = pn.integrate(infected, inputs, progress=False)
    lower, upper = result.interval()
    truth = infected(inputs.sample(2**14, 0, "sobol")).mean(0)
    assert upper.isfinite().all() and ((lower <= truth) & (truth <= upper)).double().mean() > 0.9


WATSON = math.gamma(0.25) ** 4 / (4 * math.pi**3)
POLES = {
    "Watson": (lambda X: 1 / (1 - (math.pi * X).cos().prod(-1)), CUBE, WATSON),
    "1/r": (lambda X: 1 / X.norm(dim=-1), pn.Gaussian([0] * 3, 1), math.sqrt(2 / math.pi)),
    "1/r^2": (lambda X: X.norm(dim=-1) ** -2, pn.Gaussian([0] * 3, 1), 1.0),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", POLES)
def test_poles_in_three_inputs_are_covered(name, seed):
    f, measure, truth = POLES[name]
    lower, upper = pn.integrate(f, measure, seed=seed, progress=False).interval()
    assert lower < truth < upper


@pytest.mark.parametrize("center", [[0.3], [0.4, 0.0], [0.35, 0.6], [0.35, 0.6, 1.0]])
def test_a_pole_that_diverges_as_a_logarithm(center):
    center, cube = torch.tensor(center).double(), pn.Uniform([0] * len(center), 1)
    result = pn.integrate(lambda X: (X - center).norm(dim=-1) ** -len(center), cube, progress=False)
    assert result.stddev.isinf()


def test_a_switch_at_the_lowest_values_is_found():
    # The larger of an exponential and a sine, of which the sine is so on under 1% of the mass.
    problem, *_ = composition(9106)
    for seed in (0, 9106):
        result = pn.integrate(problem, problem.measure, 48, seed=seed, progress=False)
        lower, upper = result.interval()
        assert lower < problem.integral < upper


def test_a_far_point_does_not_change_the_predictions_beside_it():
    X = torch.linspace(-3, 3, 12, dtype=torch.float64)
    result = pn.integrate_data(X, X.sin(), pn.Gaussian(0, 1), families=[RBFKernel()])
    assert result.predict([[-1e30], [1.0]]).mean[1].item() == pytest.approx(math.sin(1), abs=1e-3)
