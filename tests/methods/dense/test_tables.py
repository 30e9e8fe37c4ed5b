"""Tables that do not cover the measure."""

import math

import pytest
import torch

import pn_torch as pn

SQUARE = pn.Uniform([-1, -1], 1)


def covers(result, truth):
    lower, upper = result.interval()
    return bool(lower <= truth <= upper)


def sweep(center, levels):
    """Each input in turn, with the others at the centre."""
    moves = torch.block_diag(*[levels.double().unsqueeze(-1)] * len(center))
    return (torch.tensor(center) + moves).unique(dim=0)


def test_an_input_that_is_held_fixed_is_named():
    problem = pn.test_functions.borehole()
    names = ["radius", *"abcdefg"]
    measure = {name: pn.Uniform(*ends) for name, ends in zip(names, problem.measure.bounds.mT)}
    X = problem.measure.sample(40, seed=0, method="lhs")
    X[:, 0] = 0.07
    result = pn.integrate_data(X, problem(X), measure)
    assert covers(result, problem.integral) and "radius is held fixed" in result.flags[0]
    band = result.predict(torch.cat([X[:1] * 1.001, problem.measure.bounds[1:]])).stddev
    assert band[0].isfinite() and band[1].isinf()


@pytest.mark.parametrize(
    "f, measure, X, truth",
    [
        (
            lambda X: X.sum(-1) + 9 * X.prod(-1) ** 2,
            SQUARE,
            sweep([0.0, 0.0], torch.linspace(-1, 1, 7)),
            1,
        ),
        (
            lambda X: X.prod(-1),
            pn.Gaussian([10, 10], [[4, 2.8], [2.8, 4]]),
            sweep([10.0, 10.0], torch.linspace(-6, 6, 7)),
            102.8,
        ),
        (lambda X: X.prod(-1), SQUARE, torch.linspace(-1, 1, 20).double().expand(2, -1).mT, 0),
    ],
)
def test_an_interaction_that_is_not_explored_is_named(f, measure, X, truth):
    result = pn.integrate_data(X, f(X), measure)
    assert covers(result, truth) and "input 0 and input 1" in result.flags[0]


@pytest.mark.parametrize("levels", [2, 3, 5])
def test_a_coarse_grid(levels):
    problem = next(p for p in pn.test_functions.development_suite() if p.name == "Ishigami")
    X = torch.cartesian_prod(*[torch.linspace(-math.pi, math.pi, levels, dtype=torch.float64)] * 3)
    result = pn.integrate_data(X, problem(X), problem.measure)
    assert covers(result, 3.5) and result.stddev.isfinite() == (levels > 3)


def test_a_grid_is_checked_by_leaving_out_whole_levels():
    ticks = (torch.arange(6).double() + 0.5) / 3 - 1
    X = torch.cartesian_prod(ticks, ticks, ticks)
    result = pn.integrate_data(X, X.abs().sum(-1) + X[:, 0].exp(), pn.Uniform([-1] * 3, 1))
    assert covers(result, 1.5 + math.sinh(1)) and result.stddev < 0.3
    parts = result.posterior.left_out.parts
    assert parts["grid"] > 10 * parts["model"]


def test_columns_that_sum_to_one():
    cube = pn.Uniform([0] * 4, 1)
    X = cube.sample(30, seed=0)
    X[:, 2] = 1 - X[:, 0] / 2 - X[:, 1] / 2
    result = pn.integrate_data(X, X.sum(-1).sin(), cube)
    assert result.stddev.isinf() and "input 0 and input 1 and input 2 are" in result.flags[0]


def test_what_the_measure_holds_fixed_or_discrete_needs_no_more_rows():
    measure = pn.Product(pn.Uniform(0, 1), torch.distributions.Bernoulli(0.5), 2.0)
    X = measure.sample(20, seed=0, method="sobol")
    result = pn.integrate_data(X, X.sum(-1), measure)
    assert covers(result, 3) and result.stddev < 1e-3 and not result.flags


def test_a_value_that_was_mistyped_is_pointed_out():
    X = SQUARE.sample(48, seed=0, method="sobol")
    Y = X.sum(-1).sin()
    Y[17] += 3
    assert "row 17" in pn.integrate_data(X, Y, SQUARE).flags[0]
