"""The closed-form plan, against the general Bayes risk."""

import pytest
import torch
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.families.setting import typical_lengthscale
from pn_torch.methods.dense import plan
from pn_torch.methods.dense.plan import Plan, is_separable
from pn_torch.models.hyperparameters import stationary_kernel

SPACES = [
    pn.Uniform(0, 1),
    pn.Gaussian([0, 0], [1.3, 1.3]),
    pn.Product(pn.Uniform([0, 0], 1), pn.Gaussian(0, 1)),
]


def both(space, taken, total):
    lengthscale = typical_lengthscale(space) * torch.linspace(0.7, 1.4, space.dim)
    kernel = stationary_kernel(1.5, lengthscale)
    prior = pn.FunctionalGP(taken[:0], taken[:0, :1], covar_module=kernel)
    return Plan(space, lengthscale, taken, total), pn.qBayesRisk(prior, space, X_pending=taken)


@pytest.mark.parametrize("cached", [1, 2**16])
@pytest.mark.parametrize("taken", [0, 5])
@pytest.mark.parametrize("space", SPACES)
def test_the_variance_and_its_gradient_are_the_bayes_risks(space, taken, cached, monkeypatch):
    monkeypatch.setattr(plan, "_CACHED", cached)
    X = space.sample(16, 0, "sobol")
    own, risk = both(space, X[:taken], len(X))
    value, gradient = own.log_variance(X[taken:].numpy())
    expected = -risk(new := X[None, taken:].clone().requires_grad_())[0]
    assert value == pytest.approx(expected.item(), abs=1e-3)
    slope = torch.autograd.grad(expected, new)[0][0]
    assert_close(torch.tensor(gradient), slope, rtol=0, atol=1e-2 * slope.abs().max())


@pytest.mark.parametrize("space", SPACES)
def test_its_nodes_are_as_good_as_the_general_designs(space):
    taken, pool = space.sample(4, 0), space.sample(512, 1, "sobol")
    own, risk = both(space, taken, 24)
    greedy = pn.optimal_design(risk, pn.Empirical(pool), 20, sequential=True)
    assert risk(own.nodes(pool, space.bounds, 20, 0)[None]) > risk(greedy[None]) - 0.1
    joint = pn.optimal_design(risk, space, 20)
    assert risk(own.nodes(pool, space.bounds, 20, 100)[None]) > risk(joint[None]) - 0.2


def test_only_independent_intervals_and_normals_are_separable():
    assert all(map(is_separable, SPACES))
    fixed, linked = pn.Gaussian([0, 0], [1, 0]), pn.Gaussian([0, 0], [[1, 0.5], [0.5, 1]])
    others = fixed, linked, pn.UniformSphere(3), pn.Product(pn.Uniform(0, 1), pn.Empirical([0, 1]))
    assert not any(map(is_separable, others))
