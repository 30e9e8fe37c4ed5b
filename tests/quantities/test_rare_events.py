"""The sums behind rare probabilities, against closed forms and integrals in one variable."""

import numpy as np
import pytest
import torch
from rare_events import known
from scipy import integrate, stats

import pn_torch as pn
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.proposal import Normal, Proposal
from pn_torch.quantities.rays import along_rays

Q, normal = pn.quantities, stats.norm


def paraboloid(X):
    return X[:, 0] - X[:, 1:].square().sum(-1)


def beyond(level, dim):
    density = stats.chi2(dim - 1).pdf
    return integrate.quad(lambda s: density(s) * normal.sf(level + s), 0, 30, epsabs=0)[0]


def check(result, truth, tolerance=0.015):
    lower, upper = result.interval(0.99)
    assert lower <= truth <= upper and result.stddev < tolerance * truth
    assert result.mean.item() == pytest.approx(truth, rel=tolerance)


def test_a_fitted_paraboloid():
    measure = pn.Gaussian([0] * 5, 1)
    X = 2 * measure.sample(48, seed=0, method="sobol")
    result = pn.integrate_data(X, paraboloid(X), measure)
    check(result.estimate(Q.Probability(above=3.5)), beyond(3.5, 5))


@pytest.mark.parametrize(
    ("f", "dim", "limits", "truth"),
    [
        (paraboloid, 12, (2.5, None), beyond(2.5, 12)),
        (paraboloid, 5, (3.5, 3.501), beyond(3.5, 5) - beyond(3.501, 5)),
        (lambda X: X.norm(dim=-1), 20, (9, None), stats.chi(20).sf(9)),
        (lambda X: X[:, :4].abs().amax(-1), 8, (5.5, None), 8 * normal.sf(5.5)),
    ],
    ids=["curved", "thin", "ring", "branches"],
)
def test_a_shape(f, dim, limits, truth):
    check(known(f, dim).estimate(Q.Probability(above=limits[0], below=limits[1])), truth)


def test_no_way_of_failing_is_lost_among_dozens():
    turn = torch.as_tensor(stats.ortho_group.rvs(32, random_state=0))[:, :24]
    slopes = torch.logspace(0, 1.5, 24).double()
    result = known(lambda X: (slopes * ((X @ turn).abs() - 5)).amax(-1), 32)
    check(result.estimate(Q.Probability(above=0)), 48 * normal.sf(5))


def test_an_extreme_quantile_and_shortfall_of_a_ring():
    law, result = stats.chi2(6), known(lambda X: X.square().sum(-1), 6)
    check(result.estimate(Q.Quantile(1 - 1e-8)), level := law.isf(1e-8), 1e-3)
    check(result.estimate(Q.ExpectedShortfall(1 - 1e-8)), 6e8 * stats.chi2(8).sf(level), 2e-3)


@pytest.mark.parametrize("guide", [1.0, 0.9])
def test_rays_are_unbiased_even_if_their_guide_is_wrong(guide):
    inputs, center = Inputs(pn.Gaussian([0] * 3, 1)), torch.tensor([3.0, 0, 0]).double()
    root = torch.tensor([[0.6, 0.1, 0], [0.1, 1.2, 0], [0, 0, 1]]).double()
    proposal = Proposal((Normal(1.0, center, root),)).watching(0.2)
    _, rule = along_rays(inputs, proposal, lambda Z: guide * Z[:, 0], (3, np.inf), True, 4096)
    mass = rule.weights @ (rule.points[:, 0] > 3).double()
    assert mass.item() == pytest.approx(normal.sf(3), rel=0.003 if guide == 1 else 0.04)
