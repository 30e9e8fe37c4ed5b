"""``solve_pde`` where the first nodes cannot follow the solution, and on periodic sides."""

import math
from math import pi

import numpy as np
import pytest
import torch
from scipy import optimize, special

import pn_torch as pn
from pn_torch.methods.pde.symbol import short_wave_gain
from pn_torch.operators import Gradient, Identity, Laplacian, Partial

LINE, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], [1, 1])
dx, dy, ONE, ZERO = Partial(0), Partial(1), Identity(), pn.Dirichlet(0)


def score(model, exact, box=LINE):
    """The largest error, the share of points inside the 95% band, and its median half-width."""
    X = box.sample(256, seed=7, method="sobol")
    band = model.predict(X)
    error, width = (band.mean[:, 0] - exact(X).flatten()).abs(), 1.96 * band.stddev[:, 0]
    return error.max().item(), (error <= width).double().mean().item(), width.median().item()


def at_rest(start):
    return [pn.Initial(start, time=0), pn.Initial(0, time=0, order=1)]


def forced(t):
    return ((2 * pi * t).sin() - pi / 60 * (120 * t).sin()) / (1 - (pi / 60) ** 2)


def helmholtz(k):
    problem = dx @ dx + k**2 * ONE, 0, LINE, pn.Dirichlet([0, 1])
    return problem, lambda x: (k * x).sin() / math.sin(k)


WAVES = {
    "long": ((dx @ dx + ONE, 0, pn.Uniform(0, 200), at_rest(1)), torch.cos),
    "Helmholtz": helmholtz(200),
    "forced": ((dx @ dx / 120**2 + ONE, lambda t: (2 * pi * t).sin(), LINE, at_rest(0)), forced),
}


@pytest.mark.parametrize("name", WAVES)
def test_the_band_holds_waves_that_the_nodes_miss(name):
    problem, exact = WAVES[name]
    model = pn.solve_pde(*problem, 32, nodes="grid")
    error, covered, width = score(model, exact, problem[2])
    assert covered >= 0.95 and width < 3 * error
    assert len(model.interior) == 32 and not model.converged


def test_nodes_are_added_until_they_follow_the_waves():
    problem, exact = WAVES["forced"]
    model = pn.solve_pde(*problem)
    error, covered, width = score(model, exact)
    assert model.converged and error < 1e-2 and covered >= 0.95 and width < 2e-2


def test_the_band_holds_waves_that_the_check_misses_too():
    problem, exact = helmholtz(5000)
    assert score(pn.solve_pde(*problem, 16, nodes="grid"), exact)[1] >= 0.95


@pytest.mark.parametrize("square, expected", [(-(300**2), 1 / 601), (300**2, 1 / (300**2 + 51**2))])
def test_the_gain_of_short_waves(square, expected):
    """That of -u'' + square u: beside the free wave, or at the edge of what is resolved."""
    gain = short_wave_gain(np.array([[2], [0]]), np.array([[-1.0, square]]), 50, [0], [])
    assert gain == pytest.approx(expected)


def narrow(centre, width, background):
    """A source for -u'' with a Gaussian of mass 1, and the solution that is 0 at both ends."""

    def bump(x):
        return (-(((x - centre) / width) ** 2) / 2).exp() / width / math.sqrt(2 * pi)

    def exact(x):
        ramp = (x - centre) * torch.special.ndtr((x - centre) / width) + width**2 * bump(x)
        return background * x * (1 - x) / 2 + x * (1 - centre) - ramp

    return lambda x: background + bump(x), exact


@pytest.mark.parametrize("centre, width, background", [(0.5, 4e-3, 1), (0.25, 2e-4, 0)])
def test_the_band_holds_a_source_that_the_nodes_miss(centre, width, background):
    source, exact = narrow(centre, width, background)
    model = pn.solve_pde(-dx @ dx, source, LINE, ZERO, 16, nodes="grid")
    error, covered, half_width = score(model, exact)
    assert error > 0.1 and covered >= 0.95 and half_width < 3 * error


def test_the_band_has_no_gap_where_the_estimated_error_vanishes():
    (left, _), (right, _) = narrow(0.25, 2e-3, 0), narrow(0.75, 2e-3, 0)
    model = pn.solve_pde(-dx @ dx, lambda x: left(x) - right(x), LINE, ZERO, 16, nodes="grid")
    middle, peak = model.predict([0.5, 0.25]).stddev
    assert middle > 0.2 * peak


def test_nodes_are_added_at_a_narrow_source():
    source, exact = narrow(0.37, 4e-3, 1)
    model = pn.solve_pde(-dx @ dx, source, LINE, ZERO)
    error, covered, width = score(model, exact)
    assert model.converged and error < 1e-3 and covered >= 0.95 and width < 3e-3


def test_a_source_is_checked_between_the_points_of_any_domain():
    (source, exact), X = narrow(0.5, 4e-3, 1), (torch.arange(16) + 0.5) / 16
    model = pn.solve_pde(-dx @ dx, source, X, pn.Dirichlet(0, on=[0.0, 1.0]))
    assert score(model, exact)[1] >= 0.9


def test_a_condition_is_checked_between_its_nodes():
    def exact(X):  # of a dipole just below the lower side
        return 3e-3 * (X[:, 1] + 3e-3) / ((X[:, 0] - 0.5) ** 2 + (X[:, 1] + 3e-3) ** 2)

    conditions = [pn.Dirichlet(exact)]
    model = pn.solve_pde(Laplacian(), 0, SQUARE, conditions, 16, 16, nodes="grid")
    assert score(model, exact, SQUARE)[1] >= 0.95


def test_an_expensive_source_is_asked_at_the_nodes_alone():
    asked = []

    def source(X):
        asked.append(X)
        return 9 * (3 * X).sin()

    model = pn.solve_pde(-dx @ dx, source, LINE, ZERO, 10, nodes="grid", check_values=False)
    assert torch.cat(asked).equal(model.interior)
    assert score(model, lambda x: (3 * x).sin() - x * math.sin(3))[1] >= 0.95


def test_radial_heat_flow_has_a_band_near_its_error():
    def surface(k):
        return k * special.j1(k) - special.j0(k)

    gaps = zip([0, *special.jn_zeros(1, 99)], special.jn_zeros(0, 100))
    k = np.array([optimize.brentq(surface, *gap) for gap in gaps])

    def exact(X):
        r, t = X.numpy().T[..., None]
        terms = 2 * special.j0(k * r) * np.exp(-k * k * t) / (k * k + 1) / special.j0(k)
        return torch.tensor(terms.sum(-1))

    heat = dy - dx @ dx - (lambda X: 1 / X[:, 0]) * dx
    ends = [pn.Neumann(0, on=(0, "lower")), pn.Robin(1, 1, 0, on=(0, "upper"))]
    model = pn.solve_pde(heat, 0, SQUARE, [pn.Initial(1, time=1), *ends], 100, nodes="grid")
    error, covered, width = score(model, exact, SQUARE)
    assert covered >= 0.95 and width < min(5 * error, 0.1)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_periodic_ends(order):
    box, factor = pn.Uniform(1, 1 + 2 * pi), 1 / (2 + 1j**order)
    model = pn.solve_pde(dx**order + 2 * ONE, torch.cos, box, pn.Periodic(-1), 20, nodes="grid")
    error, covered, _ = score(model, lambda x: (factor * (1j * x).exp()).real, box)
    assert error < 1e-6 and covered >= 0.9


def test_a_wave_travels_round_a_ring():
    def exact(X):
        return (2 * pi * (X[:, 0] - X[:, 1] / 2)).sin() * (-0.08 * pi**2 * X[:, 1]).exp()

    conditions = [pn.Periodic(0), pn.Initial(exact, time=1)]
    model = pn.solve_pde(dy + dx / 2 - dx @ dx / 50, 0, SQUARE, conditions, 64, nodes="grid")
    error, covered, _ = score(model, exact, SQUARE)
    assert error < 1e-2 and covered >= 0.95


def never(X):
    raise AssertionError("A bad problem must be refused before any value is asked for.")


@pytest.mark.parametrize(
    "operator, domain, conditions, message",
    [
        (dx @ dx, LINE, pn.Periodic(0), "only up to a constant"),
        (dx @ dx + 4 * pi**2 * ONE, LINE, pn.Periodic(0), "at resonance"),
        (ONE - Laplacian(), SQUARE, pn.Periodic(0), "order 2 in input 1"),
        (ONE - dx @ dx, LINE, [pn.Periodic(0), ZERO], "leave it no side"),
        (ONE - dx @ dx, LINE, pn.Periodic(1), "names input 1"),
        (ONE - dx @ dx, [0.1, 0.5, 0.9], pn.Periodic(0), "needs a box"),
    ],
)
def test_bad_periodic_problems_are_refused(operator, domain, conditions, message):
    with pytest.raises(ValueError, match=message):
        pn.solve_pde(operator, never, domain, conditions)


def solve(operator=-dx @ dx, rhs=never, conditions=ZERO):
    return pn.solve_pde(operator, rhs, LINE, conditions, 4, nodes="grid")


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: solve(-Laplacian() + 10 * Identity() ** 3),
        lambda: solve(dx @ dx + dx @ (torch.exp * ONE - ONE) ** 2),
        lambda: solve(dx @ dx + 6 * ONE @ dx),
        lambda: solve(dx @ dx + ONE * dx),
        lambda: solve(dx @ dx + ONE**0.5),
        lambda: solve(dx @ dx + ONE @ (1 - ONE)),
        lambda: solve(Gradient([0]) * Gradient([0])),
        lambda: solve(conditions=pn.Condition(dx + ONE**4, 1)),
        lambda: solve(lambda u: u),
        lambda: solve(rhs=ONE**2),
        lambda: solve(rhs=lambda X, u: u.exp()),
        lambda: solve(rhs=lambda u: u.exp()),
        lambda: solve(dx @ ((lambda X, u: 1 + u) * dx)),
        lambda: pn.Robin(1, lambda X, u: u, 0),
        lambda: torch.sin(ONE),
        lambda: np.exp(ONE),
        lambda: math.exp(ONE),
        lambda: ONE.exp(),
        lambda: abs(dx),
        lambda: 1 / ONE,
        lambda: dx / ONE,
        lambda: 2**ONE,
    ],
)
def test_what_looks_nonlinear_is_refused(attempt):
    with pytest.raises((TypeError, ValueError, AttributeError), match="must be linear"):
        attempt()


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: solve([dx @ dx, dx]),
        lambda: solve(rhs=[never, never]),
        lambda: solve(rhs=[1.0, 2.0]),
        lambda: solve(rhs=lambda X: X.expand(-1, 2)),
        lambda: solve(rhs=lambda X: (X[:, 0], X[:, 0])),
        lambda: pn.solve_pde(Gradient(), never, SQUARE, ZERO),
    ],
)
def test_what_looks_like_a_system_is_refused(attempt):
    with pytest.raises((TypeError, ValueError), match="systems of equations"):
        attempt()


@pytest.mark.parametrize("rhs", [lambda X: (1j * X).exp(), lambda X: 1j * X.numpy()])
def test_a_complex_source_is_not_told_to_become_a_system(rhs):
    with pytest.raises(ValueError, match="imaginary part in turn"):
        solve(rhs=rhs)


@pytest.mark.parametrize(
    "operator",
    [
        dx**2 + ONE**1,
        dx**0 @ dx(dx(ONE)),
        (torch.exp * ONE) @ Laplacian(),
        dx @ (2 * ONE) @ dx,
        torch.tensor(2.0) * dx @ dx + np.float64(2) * ONE,
        (lambda X, rate=2: rate + X) * dx @ dx,
    ],
)
def test_linear_compositions_are_accepted(operator):
    with pytest.raises(AssertionError, match="before any value"):
        solve(operator)
