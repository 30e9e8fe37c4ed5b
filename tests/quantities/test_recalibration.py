"""The nodes' own values correct what a fit makes of a level."""

import numpy as np
import scipy.stats as st
import torch

import pn_torch as pn
from pn_torch.inference.posterior import HeldOut
from pn_torch.quantities.recalibration import recalibration
from pn_torch.quantities.sample import Sample

Q = pn.quantities


def median_corrected(values, predictions, noisy):
    grid = torch.linspace(0, 1, 1001, dtype=torch.float64)
    drawn, median = Sample(grid, 0 * grid + 1 / 1001, False, grid), Q.Quantile(0.5)
    held = HeldOut(values[:, None], predictions[:, None], noisy)
    return torch.cat(recalibration(held, drawn, median.ends, median.of))


def test_only_errors_that_share_a_sign_count():
    p = torch.linspace(0, 1, 400, dtype=torch.float64)
    scatter = 0.1 * (-1.0) ** torch.arange(400)
    assert not median_corrected(p + scatter, p, False).any()
    assert median_corrected(p + scatter, p, True).abs().max() < 1e-3
    move, doubt = median_corrected(p + 0.2, p, False)
    assert 0.19 < move < 0.2 < move + doubt
    move, doubt = median_corrected(p + scatter + 0.2, p, True)
    assert move == 0 and 0.19 < doubt < 0.2


def test_a_level_just_below_an_unknown_ceiling():
    w, inputs = torch.tensor([3.0, -2, 2, 2, -2, 1]).double(), pn.Gaussian([0] * 6, 1)

    def f(X):
        return 7.3 * (8 + X @ w - 2 * X[:, :3].abs().sum(-1) + 3).sigmoid()

    truth, held = (f(inputs.sample(2**16, 1, "sobol")) > 7.27).double().mean(), 0
    for seed in range(4):
        result = pn.integrate(f, inputs, budget=64, seed=seed)
        lower, upper = result.estimate(Q.Probability(above=7.27)).interval()
        held += bool(lower < truth < upper)
    assert held >= 3


def test_the_low_quantiles_of_a_curve_of_counts():
    times, box = torch.linspace(0, 1, 24, dtype=torch.float64), pn.Uniform([0, 0], 1)

    def rates(X):
        return 0.4 + 200 * (-(((times - X[:, :1]) / (0.1 + 0.1 * X[:, 1:])) ** 2)).exp()

    X, random = box.sample(64, 0, "sobol"), np.random.default_rng(0)
    Y = st.poisson(rates(X).numpy()).rvs(random_state=random)
    result = pn.integrate_data(X, Y, box, learn_noise=True)
    lower, upper = result.estimate(Q.Quantile(0.1)).interval()
    truth = rates(box.sample(2**14, 1, "sobol")).quantile(0.1, 0)
    assert ((lower <= truth) & (truth <= upper)).double().mean() > 0.8
