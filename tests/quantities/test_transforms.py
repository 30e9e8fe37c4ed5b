"""Quantities of a function of all outputs, against exact values."""

import math

import pytest
import torch
from scipy import stats

import pn_torch as pn

Q, PLANE = pn.quantities, pn.Gaussian([0, 0], 1)


def from_table(f, measure, n, **options):
    X = measure.sample(n, seed=1, method="sobol")
    return pn.integrate_data(X, f(X), measure, **options)


def check(result, truth, rtol):
    truth, (lower, upper) = torch.tensor(truth, dtype=torch.float64), result.interval(0.99)
    assert ((lower <= truth) & (truth <= upper)).all(), result
    assert ((result.mean / truth - 1).abs() < rtol).all(), result
    assert (upper - lower < 20 * rtol * truth.abs()).all(), result


def least(Y):
    return Y.amin(-1)


@pytest.fixture(scope="module")
def margins():
    """Two independent margins, of which no value is negative."""
    result = from_table(lambda X: torch.stack([3.5 - X[:, 0], 5 * (3 + X[:, 1])], -1), PLANE, 16)
    assert (result.Y > 0).all()
    return result


def test_any_and_all_of_several_limits(margins):
    a, b = stats.norm.sf([3.5, 3])
    either, both = (
        Q.Probability(below=0, transform=least),
        Q.Probability(below=0, transform=lambda Y: Y.amax(-1)),
    )
    flags = Q.Mean(transform=lambda Y: (Y < 0).any(-1))
    check(margins.estimate([either, both, flags]), [a + b - a * b, a * b, a + b - a * b], 0.04)


def test_a_list_may_mix_them_with_the_outputs_own(margins):
    def gap(Y):
        return Y[:, 1] - Y[:, 0]  # N(11.5, 26)

    found = margins.estimate([Q.StdDev(), Q.StdDev(transform=gap), Q.SobolIndices(transform=gap)])
    check(found, [1, 5, 26**0.5, 1 / 26, 25 / 26], 2e-3)
    assert found.labels[2:4] == ("Standard deviation (gap)", "Total index of input 0 (gap)")


def test_a_ratio_has_quantiles_but_may_have_no_mean():
    def ratio(Y):
        return Y[..., 0] / Y[..., 1]

    found = from_table(lambda X: X, PLANE, 12).estimate(
        [Q.Quantile(0.75, transform=ratio), Q.Mean(transform=ratio)]
    )
    lower, upper = found.interval()
    assert 0.97 < lower[0] < 1 < upper[0] < 1.03  # Cauchy's
    assert upper[1].isinf() and "values of ratio grow too fast" in found.flags[-1]


def test_the_peak_of_a_curve_that_starts_from_a_constant():
    t, inputs = torch.linspace(0, 1, 100).double(), pn.Uniform([1, 0.3], [2, 0.7])

    def curve(X):
        return (t > 0) * X[:, :1] / ((t - X[:, 1:]) / 0.1).cosh()

    peaks, peak = curve(inputs.sample(2**14, 3, "sobol")).amax(-1), lambda Y: Y.amax(-1)
    found = from_table(curve, inputs, 24).estimate(
        [Q.Mean(transform=peak), Q.Quantile(0.9, transform=peak)]
    )
    check(found, [peaks.mean(), peaks.quantile(0.9)], 5e-3)


def test_outputs_with_fits_of_their_own_are_drawn_together():
    def f(X):
        kink = (X[:, 0] - 0.3).abs() + X[:, 1] - 1
        return torch.stack([kink, kink + 1e-3 * X[:, 0] ** 2], -1)

    result = from_table(f, PLANE, 16, families=[pn.families.Stationary])
    gap = result.estimate(Q.Mean(transform=lambda Y: Y[:, 1] - Y[:, 0]))
    lower, upper = gap.interval()
    assert len(result.fits) == 2 and lower < 1e-3 < upper and gap.stddev < 0.3 * result.stddev[0]
    own = result.estimate(Q.Quantile(0.1))
    assert own.covariance[0, 1] > 0.9 * own.stddev.prod()


def test_nodes_follow_it():
    def f(X):
        return torch.stack([(0.5 * X[:, 0]).exp() + X[:, 1].sin(), 2 + X[:, 1].sin()], -1)

    failure = Q.Probability(above=math.exp(1.75) - 2, transform=lambda Y: Y[:, 0] - Y[:, 1])
    result = pn.propagate(f, PLANE, failure, budget=28)
    check(result, [stats.norm.sf(3.5)], 0.05)
    assert ((result.X[16:, 0] - 3.5).abs() < 0.4).sum() >= 6
    X = torch.tensor([[[3.5, 0.3]], [[-1.0, 0.3]]], dtype=torch.float64, requires_grad=True)
    # By the end no point is in doubt, so the criterion is that of the first stage.
    values = pn.qQuantityRisk(pn.integrate_data(result.X[:16], result.Y[:16], PLANE), failure)(X)
    assert values[0] > values[1] and torch.autograd.grad(values.sum(), X)[0].isfinite().all()


def test_a_file_names_it_and_takes_it_again(margins, tmp_path):
    found = margins.estimate(Q.StdDev(transform=least))
    found.save(path := tmp_path / "result.json")
    with pytest.raises(ValueError, match=r"StdDev with a transform, whose code.*quantity=\.\.\."):
        pn.load(path)
    assert pn.load(path, quantity=Q.StdDev(transform=least)).mean.allclose(found.mean)
    with pytest.raises(ValueError, match="gives other numbers"):
        pn.load(path, quantity=Q.StdDev(transform=lambda Y: Y.amax(-1)))


def test_mistakes_are_named(margins):
    with pytest.raises(TypeError, match="transform must be a function"):
        pn.propagate(None, PLANE, Q.Mean(transform="max"))
    for transform, kind, message in [
        (lambda Y: Y.max(-1), TypeError, "write Y.amax"),
        (lambda Y: Y.max(), ValueError, "must map n x m outputs to n numbers"),
        (lambda Y: Y, ValueError, "must map n x m outputs to n numbers"),
        (lambda Y: (-Y[:, 0]).log(), ValueError, "must return finite numbers"),
    ]:
        with pytest.raises(kind, match=message):
            margins.estimate(Q.Mean(transform=transform))


def test_an_event_so_rare_that_the_first_points_are_all_outside_it():
    result, z = from_table(lambda X: 100 * X[:, 0], PLANE, 16), 3.5
    flag = Q.Mean(transform=lambda Y: Y[:, 0] > 100 * z)
    excess = Q.Mean(transform=lambda Y: (Y[:, 0] / 100 - z).relu())
    truth = [stats.norm.sf(z), stats.norm.pdf(z) - z * stats.norm.sf(z)]
    check(result.estimate([flag, excess]), truth, 0.05)
