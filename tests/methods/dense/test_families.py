"""Each family's closed forms, against a Gauss rule."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.embeddings import covariance
from pn_torch.families import Stationary
from pn_torch.families.additive import Additive
from pn_torch.families.breaks import find_breaks
from pn_torch.families.growth import Growth
from pn_torch.families.local import Local
from pn_torch.families.nugget import Nugget
from pn_torch.families.setting import Chart, Charts, Setting
from pn_torch.families.sides import Jump
from pn_torch.inference.candidate import Hypothesis, marginal_likelihood
from pn_torch.inference.data import Data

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


@pytest.mark.parametrize("nu", [0.5, 2.5, np.inf])
@pytest.mark.parametrize("kind", [Stationary, Growth, Additive, Nugget, Local])
def test_the_gram_matrix_is_definite_and_differentiable(kind, nu):
    family, theta = member(kind, nu)
    observed = family.pull(pn.Evaluation(NODES))
    marginal = family.process(theta)(observed)
    gram, weights = family.gram(observed), torch.randn(6, 6, dtype=torch.float64)
    matrix, pullback = gram.linearized(theta)
    assert_close(matrix, marginal.cross(marginal))
    assert torch.linalg.eigvalsh(matrix)[0] > 0
    weights, steps = weights + weights.mT, 1e-6 * torch.eye(len(theta)).double()
    changes = torch.stack([gram.matrix(theta + h) - gram.matrix(theta - h) for h in steps]) / 2e-6
    assert_close(pullback(weights), (weights * changes).sum((1, 2)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("noise", ["none", "known", "learnt"])
@pytest.mark.parametrize("kind, dim", [(Stationary, 11), (Additive, 11), (Nugget, 2), (Local, 2)])
def test_the_gradient_of_the_likelihood(kind, dim, noise):
    cube = pn.Uniform([0] * dim, 1)
    X = cube.sample(12, 0)
    Y = torch.stack([X.sum(-1).sin(), X[:, 0] ** 2], -1)
    family = kind(Setting(X, Y, Charts(cube), learn_noise=noise == "learnt"), Chart(cube), 1.5)
    error = 0.1 * X[:, :2] if noise == "known" else None
    hypothesis = Hypothesis(family, Data(pn.Evaluation(X), Y, error))
    theta = 0.3 * torch.randn(len(hypothesis.root), dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda t: marginal_likelihood(hypothesis(t)), theta.requires_grad_()
    )


@pytest.mark.parametrize("nu", [0.5, 3.5, np.inf])
@pytest.mark.parametrize("kind", [Stationary, Additive, Nugget])
def test_the_quick_derivatives_are_those_of_the_kernel(kind, nu):
    family, theta = member(kind, nu)
    observed, dual = family.pull(pn.Evaluation(NODES)), torch.randn(6, 3, dtype=torch.float64)
    slow = torch.autograd.functional.jacobian(
        lambda t: covariance(family.kernel(t), observed, observed) @ dual, theta
    )
    quick = family.gram(observed).changes(theta, dual)
    assert quick.shape[-1] >= 2
    assert_close(quick, slow[..., : quick.shape[-1]])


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
