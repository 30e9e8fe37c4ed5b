"""``solve_pde`` on equations that amplify, jump or lack a condition, and with added nodes."""

import math
from math import pi

import numpy as np
import pytest
import torch

import pn_torch as pn
from pn_torch.methods.pde import inference
from pn_torch.methods.pde.chebyshev import chebyshev
from pn_torch.methods.pde.stretch import Stretch
from pn_torch.operators import Identity, Laplacian, Partial

LINE, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], [1, 1])
CUBE = pn.Uniform([0, 0, 0], [1, 1, 1])
T = torch.linspace(0.003, 0.997, 200, dtype=torch.float64)
PROBES = SQUARE.sample(256, seed=7, method="sobol")
dx, dy, ONE = Partial(0), Partial(1), Identity()
ZERO, START = pn.Dirichlet(0), pn.Dirichlet(1, on=(0, "lower"))


def never(X):
    raise AssertionError("A bad problem must be refused before any value is asked for.")


def errors(model, X, exact):
    """The absolute errors, and the share of them that lie inside the 95% band."""
    band = model.predict(X)
    error = (band.mean[:, 0] - exact).abs()
    return error, (error <= 1.96 * band.stddev[:, 0]).double().mean().item()


@pytest.mark.parametrize("rate", [-12, 8, 10, 12])
def test_growth_and_decay_are_solved(rate):
    exact = (rate * T).exp()
    error, covered = errors(pn.solve_pde(dx - rate * ONE, 0, LINE, START), T, exact)
    assert (error / exact).max() < 1e-3 and covered >= 0.95


def test_faster_growth_is_in_doubt():
    model = pn.solve_pde(dx - 20 * ONE, 0, LINE, START, 12, nodes="grid")
    assert errors(model, T, (20 * T).exp())[1] >= 0.95


@pytest.fixture
def fits(monkeypatch):
    """The fits that the solves of a test have made."""
    found, fit = [], inference.fit
    monkeypatch.setattr(inference, "fit", lambda *a, **k: found.append(fit(*a, **k)) or found[-1])
    return found


def test_the_residual_between_the_nodes_tells_the_error(fits):
    model = pn.solve_pde(dx - 6 * ONE, 0, LINE, START, 6, nodes="grid")
    error = (6 * T).exp() - model.predict(T).mean[:, 0]
    told = fits[-1].errors.checked.shapes(pn.Evaluation(T[:, None]))[:, 0] * fits[-1].warp.unit
    assert (told - error).norm() < 0.05 * error.norm()


def test_the_band_follows_the_jackknife_and_other_kernels(fits):
    corner = pn.Dirichlet(lambda X: torch.atan2(X[:, 1], X[:, 0]))
    pn.solve_pde(-Laplacian(), 1, SQUARE, corner, 36, 24, nodes="grid", check_values=False)
    fitted, points = fits[-1], pn.Evaluation(PROBES.unsqueeze(0))
    best, doubt = fitted.best(points), fitted.errors
    parts = [part.stddev().flatten() for part in doubt.of(points, best)]
    assert (parts[0] ** 2 >= doubt.jackknife.variance(best).flatten()).all()
    weight, other = doubt.alternatives[-1]
    gap = weight.sqrt() * (other(points).mean - best.mean).abs().flatten()
    assert gap.max() > 0 and torch.allclose(parts[-1], gap, atol=0)


@pytest.mark.parametrize("call", [True, False])
def test_growth_that_the_nodes_miss_is_in_doubt(call):
    """The source is small and varies, so its residual cannot be told from interpolation."""

    def u(x):
        return (5 * x).sin() + 1e-4 * (14 * x).exp() - 1e-4

    def f(X):
        return 5 * (5 * X).cos() - 14 * (5 * X).sin() + 14e-4

    problem = dx - 14 * ONE, f, LINE, pn.Initial(0, time=0), 8
    model = pn.solve_pde(*problem, nodes="grid", check_values=call)
    assert errors(model, T, u(T))[1] >= 0.9


def test_near_resonance():
    k = math.sqrt(9.87)
    exact = ((k * (T - 0.5)).cos() / math.cos(k / 2) - 1) / k**2
    model = pn.solve_pde(-dx @ dx - 9.87 * ONE, 1, LINE, ZERO)
    error, covered = errors(model, T, exact)
    assert error.max() < 1e-4 and covered >= 0.95
    total = pn.integrate_model(model, LINE)
    assert total.mean.item() == pytest.approx((2 * math.tan(k / 2) / k - 1) / k**2, rel=1e-8)


def test_near_resonance_on_a_square():
    def mode(X):
        return (pi * X).sin().prod(-1)

    model = pn.solve_pde(-Laplacian() - 19.739 * ONE, mode, SQUARE, ZERO, 80, nodes="sobol")
    exact = mode(PROBES) / (2 * pi**2 - 19.739)
    error, covered = errors(model, PROBES, exact)
    assert error.max() < 1e-2 * exact.max() and covered >= 0.95


def test_a_change_of_material_between_the_nodes_widens_the_band():
    def a(x):
        return 5.5 + 4.5 * ((x - 0.5) / 0.003).tanh()

    fine = torch.linspace(0, 1, 10**5 + 1, dtype=torch.float64)
    exact = (1 / a(fine)).cumsum(0)
    model = pn.solve_pde(dx @ (a * dx), 0, LINE, pn.Dirichlet([0, 1]), 8, nodes="grid")
    assert errors(model, T, exact[(T * 1e5).long()] / exact[-1])[1] >= 0.9


@pytest.mark.parametrize(
    "operator, domain, message",
    [
        (dx @ ((lambda x: (1 + x) * (1 + 9 * (x > 0.5))) * dx), LINE, r"jumps at \[0.5\]"),
        (dx @ ((lambda x: torch.where(x > 0.31, 1.001, 1.0)) * dx), LINE, r"jumps at \[0.31\]"),
        (dx**2 @ ((lambda x: 1 + (x - 0.7).abs()) * dx**2), LINE, r"derivative of a .* \[0.7\]"),
        (
            dx @ dx + dy @ ((lambda X: X[:, 0] + 1 + ((X - 0.6).norm(dim=-1) < 0.05)) * dy),
            SQUARE,
            r"jumps at \[0\.[56]\d*, 0\.[56]\d*\]",
        ),
    ],
)
def test_a_jump_is_never_differentiated(operator, domain, message):
    with pytest.raises(ValueError, match=message):
        pn.solve_pde(operator, never, domain, pn.Dirichlet(never))


@pytest.mark.parametrize(
    "operator",
    [
        (lambda X: 1.0 + (X[:, 0] > 0.5)) * Laplacian(),
        dx @ ((lambda X: 1 + X[:, 0] + (X[:, 1] > 0.5)) * dx) + dy @ dy,
        dx @ ((lambda X: 1 + (X[:, 0] - 0.5).abs()) * dx) + dy @ dy,
    ],
    ids=["not differentiated", "along another input", "a kink"],
)
def test_other_rough_coefficients_are_accepted(operator):
    with pytest.raises(AssertionError, match="before any value"):
        pn.solve_pde(operator, never, SQUARE, ZERO, 9, nodes="grid")


COLD = pn.Initial(never, time=-1)


@pytest.mark.parametrize(
    "operator, domain, conditions, message",
    [
        (dx**4, LINE, ZERO, "order 4 in input 0, so it needs 4 conditions"),
        (dy - dx @ dx, SQUARE, [COLD, START], r"0 on \(0, 'upper'\)"),
        (dy @ dy - dx @ dx, SQUARE, [COLD, ZERO], "order 2 in input 1"),
        (dy + dx / 10, SQUARE, [COLD, pn.Dirichlet(0, on=(0, "upper"))], "on the wrong side"),
        (-dx @ dx - pi**2 * ONE, LINE, ZERO, r"largest near \[0.5\].* at resonance"),
        (dx - 40 * ONE, LINE, START, "grows too fast"),
        (Partial(2) - Laplacian([0, 1]) / 10 - 16 * ONE, CUBE, [COLD, ZERO], "grows too fast"),
        (dx**4, T[::10], pn.Dirichlet(0, on=[0.0, 1.0]), "undetermined"),
    ],
)
def test_an_undetermined_solution_is_refused(operator, domain, conditions, message):
    with pytest.raises(ValueError, match=message):
        pn.solve_pde(operator, never, domain, conditions)


@pytest.mark.parametrize(
    ("operator", "conditions", "message"),
    [
        (dx + ONE, pn.Dirichlet(2), "order 1 in input 0, but has 2"),
        (dx @ dx, [pn.Neumann(0), pn.Dirichlet(0, on=[0.5])], "room for 0 at points"),
    ],
)
def test_conditions_that_contradict_each_other_are_named(operator, conditions, message):
    with pytest.warns(UserWarning, match=message):
        model = pn.solve_pde(operator, 1, LINE, conditions, 12, nodes="grid")
    assert not model.converged and "contradict" in model.reason


def test_a_further_condition_that_agrees_is_accepted():
    ends = pn.Dirichlet(lambda X: X[:, 0].exp())
    assert pn.solve_pde(dx - ONE, 0, LINE, ends, 12, nodes="grid").reason == "the check passed"


def test_a_degenerate_end_needs_no_condition():
    bessel = (lambda x: x) * (dx @ dx + ONE) + dx
    model = pn.solve_pde(bessel, 0, LINE, pn.Dirichlet(1, on=(0, "upper")), 16, nodes="grid")
    exact = torch.special.bessel_j0(T) / torch.special.bessel_j0(T.new_ones(()))
    assert errors(model, T, exact)[0].max() < 1e-7


def test_an_exact_solution_still_has_its_rounding_in_the_band():
    model = pn.solve_pde(-dx @ dx, 2, LINE, pn.Dirichlet(1000), 10, nodes="grid")
    error, covered = errors(model, T, 1000 + T * (1 - T))
    assert error.max() < 1e-9 and covered >= 0.95


@pytest.mark.parametrize(
    "operator, u, f",
    [
        (200 * dx - dx @ dx, lambda x: (200 * (x - 1)).exp(), 0),
        (dx @ dx, lambda x: (0.02**2 + (x - 0.7) ** 2).sqrt(), None),
    ],
    ids=["layer", "local source"],
)
def test_added_nodes_beat_fixed_ones(operator, u, f):
    f = (lambda x: 0.02**2 / u(x) ** 3) if f is None else f
    problem = operator, f, LINE, pn.Dirichlet(u)
    fixed = pn.solve_pde(*problem, 40, nodes="grid")
    added = pn.solve_pde(*problem, 22, nodes="grid", rtol=0, max_nodes=42)
    assert len(added.interior) == 40 and not added.converged and "max_nodes" in added.reason
    error, covered = errors(added, T, u(T))
    assert 5 * error.max() < errors(fixed, T, u(T))[0].max() and covered >= 0.9

    nodes, weights = map(torch.tensor, np.polynomial.legendre.leggauss(400))
    total = pn.integrate_model(added, LINE)
    assert abs(total.mean - weights @ u((nodes + 1) / 2) / 2) < 3 * total.stddev < 1e-2


def test_a_tolerance_stops_the_stages_and_no_node_is_asked_for_twice():
    asked = []

    def f(X):
        asked.append(X)
        return 1e-3 / (1e-3 + (X - 0.4) ** 2) ** 1.5

    def u(x):
        return (1e-3 + (x - 0.4) ** 2).sqrt()

    model = pn.solve_pde(dx @ dx, f, LINE, pn.Dirichlet(u), 24, nodes="grid", atol=3e-3)
    del asked[1]  # the check's
    assert model.converged and len(asked) > 1 and torch.cat(asked).equal(model.interior)
    assert len(model.interior.unique()) == len(model.interior) < 90
    assert errors(model, T, u(T))[0].max() < 1.96 * model.predict(T).stddev.max() <= 3e-3


def test_nodes_are_added_on_the_sides_that_need_them():
    def u(X):
        return ((X[:, 0] + 0.05) ** 2 + (X[:, 1] - 0.5) ** 2).log()

    model = pn.solve_pde(
        Laplacian(), 0, SQUARE, pn.Dirichlet(u), 25, 20, nodes="grid", rtol=0, max_nodes=60
    )
    added = model.boundary[20:]
    assert len(added) + len(model.interior) == 40 and (added[:, 0] < 0.3).double().mean() > 0.5
    assert errors(model, PROBES, u(PROBES))[1] >= 0.9


def test_arrays_are_solved_once_whatever_the_tolerance():
    X = T[5::10]
    model = pn.solve_pde((1 + X) * dx @ dx, (X > 0.5).double(), LINE, ZERO, nodes=X, atol=1e-9)
    assert len(model.interior) == len(X) and not model.converged and "arrays" in model.reason


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_nodes": 50, "covar_module": pn.kernels.RadialMaternKernel()}, "default prior"),
        ({"rtol": -1}, "0 or more"),
        ({"rtol": 0.1, "max_nodes": 20}, "first solve takes 34"),
        ({"rtol": 0.1, "covar_module": pn.kernels.RadialMaternKernel()}, "default prior"),
    ],
)
def test_bad_tolerances_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pn.solve_pde(dx @ dx, never, LINE, ZERO, **options)


def test_gradients_flow_through_the_default_fit():
    rate = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    model = pn.solve_pde(-rate * dx @ dx, 8, LINE, ZERO, 8, nodes="grid")
    (slope,) = torch.autograd.grad(model.posterior([0.5]).mean.sum(), rate)  # u = 1 / rate there
    assert slope.item() == pytest.approx(-0.25, abs=1e-6)


def test_chebyshev_functionals_against_numpy():
    bounds, series = T.new_tensor([[1.0], [4.0]]), np.polynomial.Chebyshev(range(13), [1, 4])
    coefficients = T.new_tensor(series.coef)
    slopes = chebyshev(next((dx**3).at(1 + T).terms()).atom, bounds, 12) @ coefficients
    assert slopes.numpy() == pytest.approx(series.deriv(3)(1 + T.numpy()))
    mean = chebyshev(next(pn.Integral(pn.Uniform(2, 4)).terms()).atom, bounds, 12) @ coefficients
    assert mean.item() == pytest.approx(series.integ(lbnd=2)(4) / 2)


def test_a_stretch_follows_the_chain_rule():
    layers = [T.new_tensor([[0.1, 1.0], [0.2, 0.3]]), T.new_zeros(2, 0)]
    stretch, X = Stretch(SQUARE.bounds, layers), PROBES[:5].clone().requires_grad_()
    torch.testing.assert_close(stretch.points(SQUARE.bounds), SQUARE.bounds)

    def exponential(atom, _):  # of 2 z_0 + 3 z_1
        return (2 ** atom.order[0] * 3 ** atom.order[1] * (atom.X @ rates).exp())[:, None, None]

    rates = T.new_tensor([2, 3])
    expected = (stretch.points(X) @ rates).exp()
    for i in (0, 0, 0, 0, 1):
        expected = torch.autograd.grad(expected.sum(), X, create_graph=True)[0][:, i]
    found = stretch(Partial(0, 0, 0, 0, 1).at(X)).apply(exponential, 1)[:, 0]
    torch.testing.assert_close(found, expected)
