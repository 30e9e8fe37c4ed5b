"""Quantities of an output against exact values."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from rare_events import known
from scipy import stats

import pn_torch as pn
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.rules import Rule
from pn_torch.quantities.expansion import Basis, Expansion
from pn_torch.quantities.inputs import Inputs, thinned
from pn_torch.quantities.output import Output

Q = pn.quantities


def fitted(f, measure, n=24, **options):
    X = pn.as_measure(measure).sample(n, seed=1, method="sobol")
    return pn.integrate_data(X, f(X), measure, **options)


def check(result, truth, tolerance):
    """The estimate is near the truth, and its interval holds it without being useless."""
    truth, (lower, upper) = torch.tensor(truth, dtype=torch.float64), result.interval(0.99)
    assert ((result.mean - truth).abs() <= torch.tensor(tolerance)).all(), result
    assert ((lower <= truth) & (truth <= upper)).all(), result
    assert (upper - lower <= 30 * torch.tensor(tolerance)).all(), result


@pytest.fixture(scope="module")
def plane():
    """f is N(1, 25)."""
    return fitted(lambda X: 1 + 3 * X[:, 0] - 4 * X[:, 1], pn.Gaussian([0, 0], 1))


def test_a_normal_output(plane):
    law = stats.norm(1, 5)
    shortfall = 5 * stats.norm.pdf(stats.norm.ppf(0.95)) / 0.05
    cases = {
        Q.Mean(): (1, 1e-3),
        Q.StdDev(): (5, 1e-3),
        Q.Quantile(0.95): (law.ppf(0.95), 3e-3),
        Q.Quantile(1e-4): (law.ppf(1e-4), 2e-2),
        Q.ExpectedShortfall(0.95): (1 + shortfall, 5e-3),
        Q.ExpectedShortfall(0.05): (1 - shortfall, 5e-3),
        Q.Probability(below=0): (law.cdf(0), 3e-4),
        Q.Probability(above=-2, below=3): (law.cdf(3) - law.cdf(-2), 3e-4),
        Q.Probability(above=law.isf(1e-6)): (1e-6, 2e-8),
        Q.Probability(below=law.isf(1e-4)): (1 - 1e-4, 2e-6),
    }
    check(plane.estimate(list(cases)), *zip(*cases.values()))


def test_a_result_is_one_distribution(plane):
    result = plane.estimate([Q.Quantile(0.9), Q.StdDev()])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        draws = result.rsample(20_000)
    assert ((draws.mean(0) - result.mean).abs() < 0.05 * result.stddev).all()
    assert draws.mT.cov().diagonal().allclose(result.variance, rtol=0.15, atol=0)
    assert result.covariance.diagonal().allclose(result.variance, atol=0)
    lower, upper = result.interval(0.8)
    assert ((lower <= draws) & (draws <= upper)).double().mean() == pytest.approx(0.8, abs=0.02)
    assert result.labels == ("90% quantile", "Standard deviation")
    assert pickle.loads(pickle.dumps(result)).mean.equal(result.mean)
    assert result.estimate(Q.Mean()).mean.equal(plane.mean)


def test_sobol_indices_with_an_interaction_a_choice_and_an_idle_input():
    inputs = {"a": stats.norm(), "b": stats.uniform(-1, 2), "c": pn.Empirical([-1, 1])}
    inputs |= {"idle": stats.norm(), "held": 2.0}
    result = fitted(lambda X: X[:, 0] * (1 + 3 * X[:, 1]) + X[:, 2], inputs, 40)
    both = result.estimate([Q.SobolIndices("first"), Q.SobolIndices("total")])
    check(both, [0.2, 0, 0.2, 0, 0, 0.8, 0.6, 0.2, 0, 0], 2e-3)
    assert both.labels[6] == "Total index of b"


def test_what_the_expansion_leaves_is_shared_out_too():
    """Mixtures have no polynomials, so these indices come from the swaps alone."""
    law = pn.Mixture([1, 1], [pn.Uniform(-1, 0), pn.Uniform(0, 1)])
    result = fitted(lambda X: X[:, 0] * (1 + 3 * X[:, 1]), pn.Product(law, law))
    both = result.estimate([Q.SobolIndices("first"), Q.SobolIndices("total")])
    check(both, [0.25, 0, 1, 0.75], 0.03)


def test_the_height_on_a_sphere_is_uniform():
    result = fitted(lambda X: X[:, 2], pn.UniformSphere(3), 20)
    check(result.estimate([Q.StdDev(), Q.Quantile(0.9)]), [3**-0.5, 0.8], [3e-5, 1e-3])


def test_dependent_inputs_count_as_a_group_or_are_refused():
    measure = pn.Gaussian({"a": 0, "b": 0, "c": 0}, [[1, 0, 0.5], [0, 1, 0], [0.5, 0, 1]])
    indices = fitted(lambda X: X.sum(-1), measure).estimate(Q.SobolIndices("first"))
    check(indices, [0.75, 0.25], 1e-3)
    assert indices.labels[0] == "First-order index of a and c"
    copula = pn.GaussianCopula([stats.norm(), stats.expon()], 0.5)
    with pytest.raises(ValueError, match="depend on each other"):
        pn.propagate(None, copula, Q.SobolIndices())


def test_a_log_normal_output_and_its_mirror_image():
    def f(X):
        y = (0.6 * X[:, 0] + 0.8 * X[:, 1]).exp()
        return torch.stack([y, -1e150 * y], -1)

    law = stats.lognorm(1)
    result = fitted(f, pn.Gaussian([0, 0], 1)).estimate([Q.StdDev(), Q.Quantile(0.9)])
    truth = [law.std(), 1e150 * law.std(), law.ppf(0.9), -1e150 * law.ppf(0.1)]
    check(result, truth, np.array([3e-3, 3e147, 3e-3, 3e147]))
    assert result.labels[1] == "Standard deviation (output 1)"


def test_a_quantile_on_the_thin_side_of_a_skewed_output():
    """The points for the variance follow the long tail, and say little about this side."""
    result = fitted(lambda X: (0.3 * X.sum(-1)).exp(), pn.Gaussian([0] * 8, 1), 32)
    check(result.estimate(Q.Quantile(0.05)), [stats.lognorm(0.3 * 8**0.5).ppf(0.05)], 5e-4)


def test_doubt_about_a_logarithm_does_not_blow_up_the_spread():
    class Negligible(Posterior):
        """f = x, except below 0.1, where it is 1e-6 give or take 8 nats."""

        dim, size, signed = 1, 1, torch.tensor([True])

        def at(self, X):
            mean = torch.where(X.mT < 0.1, 1e-6, X.mT)
            return Belief(mean, [Error(mean * torch.where(X.mT < 0.1, 8, 1e-6))])

    X = torch.linspace(0.1, 0.9, 9, dtype=torch.float64)
    result = replace(pn.integrate_data(X, X, pn.Uniform(0, 1)), posterior=Negligible())
    check(result.estimate(Q.StdDev()), [(0.333 - 0.495**2) ** 0.5], 1e-3)


def test_values_of_one_sign_do_not_rule_out_the_other():
    X = torch.linspace(-2, 1.5, 8, dtype=torch.float64)
    result = pn.integrate_data(X, (-2 * X).exp() - 0.01, pn.Gaussian(0, 1))
    assert result.posterior.signed.all()
    assert result.estimate(Q.Probability(below=0)).interval()[1] > stats.norm.sf(math.log(100) / 2)


def test_the_interval_holds_the_doubt_about_the_function():
    def f(X):
        return (7 * X[:, 0]).sin() * (1 + X[:, 1])

    box = pn.Uniform([0, 0], 1)
    y, quantities = f(box.sample(2**16, 0, "sobol")), [Q.StdDev(), Q.Quantile(0.9)]
    truth = torch.stack([y.std(), y.quantile(0.9), (y > 1.5).double().mean()])
    few = fitted(f, box, 10).estimate([*quantities, Q.Probability(above=1.5)])
    lower, upper = few.interval()
    assert ((lower < truth) & (truth < upper)).all() and (upper - lower > 0.02).all()
    assert lower[0] > 0 and lower[2] >= 0


def test_a_finite_measure_is_summed_and_draws_bring_their_error():
    points = torch.arange(1, 11, dtype=torch.float64)
    result = pn.integrate_data(points, points**2, pn.Empirical(points))
    found = result.estimate([Q.Quantile(0.25), Q.Probability(above=50), Q.ExpectedShortfall(0.8)])
    assert found.mean.tolist() == pytest.approx([9, 0.3, 90.5], abs=1e-3)

    draws, X = pn.Gaussian(0, 1).sample(800, seed=0), torch.linspace(-4, 4, 9)
    spread = pn.integrate_data(X, X, pn.Empirical(draws, sampling_error=True)).estimate(Q.StdDev())
    assert 0.5 < spread.stddev.item() * 1600**0.5 < 3


def test_an_unknown_integral_leaves_every_quantity_unknown(plane):
    own = replace(plane.distribution, spread=plane.distribution.spread * math.inf)
    quantities = [Q.StdDev(), Q.Quantile(0.5), Q.Probability(below=0)]
    constant = pn.integrate_data([0.1, 0.5, 0.9], [1.0, 1.0, 1.0], pn.Uniform(0, 1))
    for result in (replace(plane, distribution=own), constant):
        found = result.estimate(quantities)
        lower, upper = found.interval()
        assert lower.tolist() == [0, -math.inf, 0] and upper.tolist() == [math.inf, math.inf, 1]
        assert found.mean.isfinite().all() and "do not bound" in found.flags[-1]


@pytest.mark.parametrize("dof, bounded", [(1, [1, 0, 0]), (1.8, [1, 1, 0])])
def test_heavy_tails_have_quantiles_but_not_every_moment(dof, bounded):
    law = stats.t(dof)
    X = law.ppf(stats.norm.cdf(np.linspace(-4.5, 4.5, 25)))
    found = pn.integrate_data(X, X, law).estimate([Q.Quantile(0.9), Q.Mean(), Q.StdDev()])
    lower, upper = found.interval()
    assert upper.isfinite().tolist() == bounded and "grow" in found.flags[-1]
    assert lower[0] < law.ppf(0.9) < upper[0] < lower[0] + 0.5


def test_fidelities_and_a_measure_with_mass():
    X = torch.linspace(0, 2, 17, dtype=torch.float64)
    result = pn.integrate_multi_fidelity_data([(X, X), (X[::3], 3 * X[::3] + 1)], pn.Lebesgue(0, 2))
    found = result.estimate([Q.Mean(), Q.StdDev(), Q.Quantile(0.25)])
    assert found.mean.tolist() == pytest.approx([4, 3**0.5, 2.5], abs=1e-2)
    assert result.estimate(Q.Mean()).mean.item() == pytest.approx(4, abs=1e-2)


def test_a_quantity_of_ones_own(plane):
    class Moments(Q.Quantity):
        def of(self, values, weights):
            return torch.stack([values**2 @ weights, values.abs() @ weights], -1)

    class Wrong(Q.Quantity):
        def of(self, values, weights):
            return (values * weights).sum()

    check(plane.estimate(Moments()), [26, stats.foldnorm(0.2, scale=5).mean()], [3e-2, 5e-3])
    with pytest.raises(ValueError, match="must reduce the last dimension"):
        plane.estimate(Wrong())


def test_a_step_in_ones_own_quantity_on_a_line():
    class Share(Q.Quantity):
        def of(self, values, weights):
            return (values > 0.37).double() @ weights

    check(fitted(lambda X: X, pn.Uniform(0, 1), 8).estimate(Share()), [0.63], 3e-4)


def test_mistakes_are_named(plane):
    for make, message in [
        (lambda: Q.Quantile(95), "between 0 and 1"),
        (lambda: Q.Probability(), "Give a limit"),
        (lambda: Q.Probability(below=math.nan), "one finite number"),
        (lambda: Q.Probability(below=0, above=1), "Nothing is both"),
        (lambda: Q.SobolIndices("third"), "'total' or 'second'"),
        (lambda: plane.predict([[0, 0]]).estimate(Q.StdDev()), "no function of random inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    for wrong in (Q.StdDev, "stddev", [], [Q.Mean(), 3]):
        with pytest.raises(TypeError, match="Expected a quantity"):
            plane.estimate(wrong)


def test_the_expansion_finds_a_sparse_polynomial():
    inputs = Inputs(pn.Product(pn.Gaussian([0, 0], 1), pn.Uniform(0, 1)))
    rule = inputs.rule(2048, None)
    a, b, u = rule.points.mT
    found = Expansion(Basis(inputs.standard), rule, a + a * b**2 * (2 * u - 1))
    assert found.residual.abs().max() < 1e-8
    assert found.coefficients.square().sum() == pytest.approx(1 + 3 / 3)


def test_thinning_twice_keeps_the_sum(plane):
    output = Output(plane.posterior, plane.X, Inputs(plane.measure), 0)
    rule = Rule(*output.sample[:3])
    rows, weights = thinned(rule.weights, 1 + rule.points[:, 0].abs(), 2000, True)
    again, weights = thinned(weights, 1 + rule.points[rows, 1].square(), 500, True)
    assert 400 < len(again) < 600
    assert (weights @ rule.points[rows[again]].square()).tolist() == pytest.approx([1, 1], abs=0.06)


def test_a_tail_quantile_allows_for_the_roughness_that_the_mean_lacks():
    measure = pn.Gaussian([0] * 30, 1)
    A = measure.sample(12, 0).mT

    def loss(X):
        return (X @ A).square().mean(-1)

    truth = loss(measure.sample(2**15, 1, "sobol")).quantile(0.95)
    lower, upper = pn.integrate(loss, measure).estimate(Q.Quantile(0.95)).interval()
    assert lower < truth < upper


@pytest.mark.parametrize("link", [lambda x: (x > 0.5).double(), lambda x: (1 + 4 * x * x) ** -2])
def test_a_deviation_that_no_polynomial_follows_is_summed_as_it_is(link, dim=3):
    x = torch.linspace(-9, 9, 40000, dtype=torch.float64)
    weights = (-x * x / 2).softmax(0)
    truth = (weights @ (link(x) - weights @ link(x)) ** 2).sqrt().item()
    result = known(lambda Z: link(Z.sum(-1) / dim**0.5), dim).estimate(Q.StdDev())
    check(result, [truth], 0.004 * truth)


def test_a_deviation_on_a_line_resolves_a_kink_between_the_nodes():
    law, (lower, upper) = stats.norm(), (-0.31, 1.17)

    def moment(j):
        ends = lower**j * law.cdf(lower) + upper**j * law.sf(upper)
        return ends + law.expect(lambda x: x**j, lb=lower, ub=upper)

    result = fitted(lambda X: X.clamp(lower, upper), pn.Gaussian(0, 1)).estimate(Q.StdDev())
    check(result, [(moment(2) - moment(1) ** 2) ** 0.5], 3e-6)


def test_errors_at_high_values_share_a_sign_and_those_at_low_values_the_other():
    inputs = pn.Gaussian([0] * 6, 1)
    X, far = inputs.sample(64, seed=0), 3 * torch.eye(3, dtype=torch.float64).repeat(1, 2)
    result = pn.integrate_data(X, (X * X.abs()).sum(-1), inputs, families=[pn.families.Additive])
    correlations = result.paths(torch.cat([far[:2], -far[2:]]), 2000)[..., 0].mT.corrcoef()
    assert correlations[0, 1] > 0.15 and correlations[0, 2] < -0.15
