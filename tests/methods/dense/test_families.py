"""Each family's closed forms, against a Gauss rule."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.embeddings import covariance
from pn_torch.families import Broken, Family, Stationary, TwoSided, gram
from pn_torch.families.additive import Additive
from pn_torch.families.breaks import find_breaks
from pn_torch.families.growth import Growth
from pn_torch.families.local import Local
from pn_torch.families.nugget import Nugget
from pn_torch.families.setting import Chart, Charts, Setting
from pn_torch.families.sides import Jump
from pn_torch.families.taylor import Taylor
from pn_torch.inference.candidate import Hypothesis, marginal_likelihood
from pn_torch.inference.data import Data
from pn_torch.inference.likelihood import Likelihood

MEASURE = pn.Product(stats.gamma(3), pn.Uniform(0, 2))
NODES, CHARTS = MEASURE.sample(6, seed=0), Charts(MEASURE)


def member(family, nu):
    own = family(Setting(NODES, NODES[:, :1], CHARTS), CHARTS.scores, nu)
    return own, 0.3 * torch.randn(len(own.root), dtype=torch.float64)


@pytest.mark.parametrize("nu", [3.5, np.inf])
@pytest.mark.parametrize("kind", [Stationary, Growth, Additive, Nugget])
def test_kernel_means(kind, nu):
    family, theta = member(kind, nu)
    z, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(60))
    Z, weights = torch.cartesian_prod(z, z), weights.outer(weights).flatten() / (2 * np.pi)
    values = covariance(family.kernel(theta), family.pull(pn.Evaluation(NODES)), pn.Evaluation(Z))
    assert_close(
        pn.kernel_mean(family.module(theta), MEASURE, NODES), values @ weights, rtol=1e-5, atol=0
    )


def is_the_kernels_gram(family):
    """Assert that a closed form has the matrix and the derivatives that autograd gives."""
    theta = 0.4 * torch.randn(len(family.root), dtype=torch.float64)
    observed, n = family.pull(pn.Evaluation(family.setting.X)), len(family.setting.X)
    found = family.gram(observed)(theta.numpy())
    assert found.is_closed
    assert_close(torch.tensor(found.matrix), family.covariance(theta, observed))
    assert np.linalg.eigvalsh(found.matrix)[0] > -1e-13 * found.matrix.max()
    weights, dual = torch.randn(n, n, dtype=torch.float64), torch.randn(n, 2, dtype=torch.float64)
    weights = weights + weights.mT

    def both(theta):
        matrix = family.covariance(theta, observed)
        return (weights * matrix).sum(), matrix @ dual

    gradient, changes = torch.autograd.functional.jacobian(both, theta)
    assert_close(torch.tensor(found.gradient(weights.numpy())), gradient)
    assert_close(torch.tensor(found.changes(dual.numpy())), changes.movedim(-1, 0))


@pytest.mark.parametrize("nu", [0.5, 1.5, 3.5, np.inf])
@pytest.mark.parametrize("learn_noise", [False, True])
@pytest.mark.parametrize(
    "kind, dim",
    [(Stationary, 11), (Additive, 11), (Nugget, 2), (Growth, 2), (Local, 1), (Local, 4)],
)
def test_a_closed_gram_matrix_is_that_of_the_kernel(kind, dim, learn_noise, nu):
    cube = pn.Uniform([0] * dim, 1)
    X, charts = cube.sample(6, 0), Charts(cube)
    is_the_kernels_gram(kind(Setting(X, X, charts, learn_noise=learn_noise), charts.scores, nu))


def test_so_is_that_of_a_table_whose_distances_are_not_kept(monkeypatch):
    monkeypatch.setattr(gram, "_KEPT", 0)
    monkeypatch.setattr(gram, "_CACHED", 1)
    is_the_kernels_gram(member(Additive, 2.5)[0])


@pytest.mark.parametrize("learn_noise", [False, True])
def test_so_is_that_of_a_taylor_series_beside_a_box(learn_noise):
    setting = Setting(NODES, NODES, CHARTS, learn_noise=learn_noise)
    is_the_kernels_gram(Taylor(setting, CHARTS.tails))


@pytest.mark.parametrize("other", [pn.Gaussian(0, 1), pn.Gaussian(0.3, 0.5)])
def test_the_means_of_a_taylor_series(other):
    family, theta = member(Taylor, np.inf)
    z, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(40))
    Z, weights = torch.cartesian_prod(z, z), weights.outer(weights).flatten() / (2 * np.pi)
    measure, kernel = pn.Product(pn.Gaussian(0, 1), other), family.kernel(theta)
    matrix = kernel(measure.unstandardize(Z)).to_dense()
    assert_close(
        pn.kernel_mean(kernel, measure, measure.unstandardize(Z[815:825])),
        matrix[815:825] @ weights,
    )
    whole = covariance(kernel, pn.Integral(measure), pn.Integral(measure))
    assert_close(whole.squeeze(), weights @ matrix @ weights)


def test_a_taylor_series_follows_a_sum_of_log_normals_into_its_tails():
    inputs = pn.Gaussian([0] * 8, 1)
    X = inputs.sample(96, seed=0)
    result = pn.integrate_data(X, (0.7 * X).exp().sum(-1), inputs)
    far = 3.5 * torch.eye(8, dtype=torch.float64)
    assert_close(result.predict(far).mean[:, 0], (0.7 * far).exp().sum(-1), rtol=0.01, atol=0)


def test_so_is_that_of_growth_at_its_limits():
    setting, limits = Setting(NODES, NODES, CHARTS), torch.tensor([[-0.5], [1.0]]).double()
    is_the_kernels_gram(Growth(setting, CHARTS.scores, 2.5, limits=limits))


@pytest.mark.parametrize("kind, dim", [(Broken, 1), (TwoSided, 2)])
def test_so_is_that_of_pieces(kind, dim):
    cube = pn.Uniform([0] * dim, 1)
    X = cube.sample(24, 0, "sobol")
    Y = X[:, :1].sin() + 3 * (X.mean(-1, keepdim=True) > 0.45)
    is_the_kernels_gram(next(kind.variants(Setting(X, Y, Charts(cube)))))


def test_a_subclass_that_changes_the_kernel_inherits_no_closed_form():
    class Squared(Stationary):
        def shaped(self, kernel, extra):
            return kernel * kernel

    family, theta = member(Squared, 2.5)
    observed = family.pull(pn.Evaluation(NODES))
    found = family.gram(observed)(theta.numpy())
    assert not found.is_closed
    assert_close(
        torch.tensor(found.matrix), member(Stationary, 2.5)[0].covariance(theta, observed) ** 2
    )


@pytest.mark.parametrize("noise", ["none", "known", "learnt"])
@pytest.mark.parametrize("kind", [Stationary, Local, Family])
def test_the_likelihood_and_its_gradient_are_those_of_the_process(kind, noise):
    cube = pn.Uniform([0] * 2, 1)
    X = cube.sample(12, 0)
    Y = torch.stack([X.sum(-1).sin(), X[:, 0] ** 2], -1)
    setting = Setting(X, Y, Charts(cube), int(kind is not Local), learn_noise=noise == "learnt")
    error = 0.1 * X if noise == "known" else None
    hypothesis = Hypothesis(kind(setting, Chart(cube), 1.5), Data(pn.Evaluation(X), Y, error))

    def score(theta):
        candidate = hypothesis(theta)
        solver, squares = candidate.process.solver, candidate.process.fit.quadratic[:, 0]
        deviance = solver.log_det + solver.dof * candidate.scale.log() + squares / candidate.scale
        return hypothesis.log_prior(theta) - deviance.mean() / 2

    a, b = 0.3 * torch.randn(2, len(hypothesis.root), dtype=torch.float64)
    change = marginal_likelihood(hypothesis(a)) - marginal_likelihood(hypothesis(b))
    assert_close(change.mean(), score(a) - score(b))
    gradient = torch.tensor(Likelihood(hypothesis.model, a.numpy()).gradient())
    assert_close(gradient, -torch.autograd.functional.jacobian(score, a))


def test_breaks_are_found_at_jumps_and_kinks_and_nowhere_else():
    x = pn.Uniform(0, 1).sample(48, seed=0, method="sobol")
    smooth = (5 * x).sin()
    found = find_breaks(x[:, 0], smooth + (x > 0.3) + 3 * (x - 0.7).abs())
    places = torch.tensor([0.3, 0.7])
    assert (found.lower < places).all() and (places < found.upper).all()
    assert not len(find_breaks(x[:, 0], smooth).lower)


def test_a_kink_next_to_a_node_is_as_large_as_its_pieces_part():
    x = torch.linspace(0, 1, 21).double()
    found = find_breaks(x, (x - 0.4499).relu().unsqueeze(-1))
    assert found.lower.tolist() == [pytest.approx(0.4)] and found.sizes > 0.049
    lower, upper = pn.integrate_data(x, (x - 0.4499).relu(), pn.Uniform(0, 1)).interval()
    assert lower < 0.5501**2 / 2 < upper


def test_a_wide_gap_beside_narrow_ones_is_no_break():
    x = torch.cat([torch.linspace(0, 0.1, 12), torch.linspace(0.17, 0.27, 12)]).double()
    assert not len(find_breaks(x, (5 * x).exp().unsqueeze(-1)).lower)


def test_a_jump_is_told_from_a_slope():
    square = pn.Uniform([0, 0], 1)
    X, chart = square.sample(64, seed=0, method="sobol"), Charts(square).own
    inside, smooth = X[:, 0] + X[:, 1] ** 2 > 0.8, (2 * X[:, 0]).sin() - X[:, 1]
    jump = Jump(chart, X, smooth + 1.5 * inside)
    assert jump.is_clear and jump.upper.equal(inside) and not Jump(chart, X, smooth).is_clear
    wavy = (3 * X[:, 0]).cos() * X[:, 1] + inside  # the two sides' values overlap
    assert Jump(chart, X, wavy).is_clear and Jump(chart, X, wavy).upper.equal(inside)
