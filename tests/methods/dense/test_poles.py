"""Poles inside the domain, at a corner and along an edge, against exact integrals."""

import math

import pytest
import torch

import pn_torch as pn
from pn_torch.inference.table import Table
from pn_torch.methods.dense import Inference, TableFit
from pn_torch.methods.dense.adaptive import risk_nodes

LINE, SQUARE, CUBE = (pn.Uniform([0] * dim, 1) for dim in (1, 2, 3))


def corner_integral(power, dim):
    """That of (x_1 + ... + x_dim)^-power over the unit cube, a finite difference."""
    terms = ((-1) ** (dim - k) * math.comb(dim, k) * k ** (dim - power) for k in range(1, dim + 1))
    return sum(terms) / math.prod(k - power for k in range(1, dim + 1))


@pytest.mark.parametrize(
    "f, measure, truth",
    [
        (lambda X: X.sum(-1) ** -1.5, SQUARE, corner_integral(1.5, 2)),
        (lambda X: -(X.sum(-1) ** -2.25), CUBE, -corner_integral(2.25, 3)),
        (lambda X: X[:, :2].sum(-1) ** -1.3 + X[:, 2], CUBE, corner_integral(1.3, 2) + 0.5),
    ],
    ids=["corner", "negative", "edge"],
)
def test_what_a_strong_pole_holds_beyond_its_nearest_node_is_in_the_interval(f, measure, truth):
    runs = (pn.integrate(f, measure, seed=seed, progress=False) for seed in range(2))
    lower, upper = map(torch.cat, zip(*(result.interval() for result in runs)))
    assert ((lower < truth) & (truth < upper)).all() and (upper - lower).mean() < abs(truth)


def test_a_logarithmic_divergence_at_a_corner_in_three_inputs():
    result = pn.integrate(lambda X: X.sum(-1) ** -3, CUBE, progress=False)
    assert result.stddev.isinf()
    # Its median exists all the same.
    lower, upper = result.estimate(pn.quantities.Quantile(0.5)).interval()
    assert lower < 1.5**-3 < upper < 1.2 * lower


def test_a_pole_inside_a_line_has_a_mean_but_no_variance():
    offsets = 0.25 * 0.7 ** torch.arange(20).double()
    X = torch.cat([0.3 - offsets, 0.3 + 1.1 * offsets, torch.linspace(0.65, 0.98, 5).double()])
    result = pn.integrate_data(X, (X - 0.3).abs() ** -0.7, LINE)
    lower, upper = result.interval()
    assert lower < (0.3**0.3 + 0.7**0.3) / 0.3 < upper < 1.5 * lower
    assert result.estimate(pn.quantities.StdDev()).stddev.isinf()


def test_a_bounded_peak_is_no_pole():
    def peak(X):
        return 1 + 5 * (-(X - 0.4).square().sum(-1) / 0.005).exp()

    results = [pn.integrate(peak, SQUARE, seed=seed, progress=False) for seed in range(9)]
    widths = torch.cat([2 * r.stddev for r in results])
    errors = torch.cat([r.mean - 1 - 0.025 * math.pi for r in results]).abs()
    assert widths.isfinite().all() and widths.median() < 0.02 and (errors < widths).sum() >= 8


def test_a_steep_exponential_has_a_variance():
    result = pn.integrate(lambda X: (8 * X.sum(-1)).exp(), SQUARE, progress=False)
    lower, upper = result.estimate(pn.quantities.StdDev()).interval()
    assert lower < math.sqrt((math.expm1(16) / 16) ** 2 - (math.expm1(8) / 8) ** 4) < upper
    assert upper < 1.01 * lower


def test_each_output_has_its_own_pole():
    X = LINE.sample(64, seed=1, method="sobol")
    X = torch.cat([X, 0.3 + X.new_tensor([[-1e-3], [1.2e-3]])])
    Y = torch.cat([X.sin(), (X - 0.3).abs() ** -0.7], -1)
    result = pn.integrate_data(X, Y, LINE)
    lower, upper = result.interval()
    assert result.stddev[0] < 1e-5 and lower[1] < (0.3**0.3 + 0.7**0.3) / 0.3 < upper[1]


def test_a_node_goes_inside_a_ring_of_high_values():
    X = SQUARE.sample(40, seed=0, method="sobol")
    angles = torch.arange(5).double() * (2 * math.pi / 5)
    ring = 0.5 + 0.04 * torch.stack([angles.cos(), angles.sin()], -1)
    X = torch.cat([X[(X - 0.5).norm(dim=-1) > 0.12], ring])
    Y = 1 / (X - 0.5).norm(dim=-1, keepdim=True)
    # A family of peaks would know this one already.
    options = Inference(families=[pn.families.Stationary, pn.families.Local])
    fit = TableFit(options, Table(X, Y, None, 0.0), SQUARE)
    nodes = risk_nodes(fit, X[:0], 2, seed=0)
    assert (nodes[0] - 0.5).norm() < 0.04 * math.cos(math.pi / 5)


def test_a_pole_is_not_rounded_off_where_random_nodes_keep_away_from_its_face():
    square, misses = pn.Uniform([0, 0], 1), []
    for seed in range(12):
        X = square.sample(n := (48, 100)[seed % 2], seed)
        X[:, 0] = (2 / n + X[:, 0]) / (1 + 2 / n)
        result = pn.integrate_data(X, X[:, 0] ** -0.3 * (0.5 + X[:, 1]), square)
        misses.append((result.mean - 1 / 0.7).abs() / result.distribution.half_width)
    assert (torch.cat(misses) > 1).sum() <= 2 and max(misses) < 3
