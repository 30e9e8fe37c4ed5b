"""``solve_pde`` against exact solutions and finite elements."""

import copy
import pickle
from math import inf, pi

import numpy as np
import pytest
import skfem
import torch
from botorch.acquisition import qLogExpectedImprovement
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from skfem.helpers import dot, grad

import pn_torch as pn
from pn_torch.inference.candidate import Hypothesis
from pn_torch.methods.pde.allowance import Leveraged
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.families import Radial
from pn_torch.operators import Gradient, Identity, Laplacian, Partial

LINE, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], [1, 1])
PROBES = SQUARE.sample(256, seed=7, method="sobol")
POISSON, dx, dy = -Laplacian(), Partial(0), Partial(1)


def xy(function):
    return lambda X: function(*X.unbind(-1))


def score(model, exact, X=PROBES):
    """The largest error, the share of points inside the 95% band, and its typical half-width."""
    belief = model.posterior_of(pn.Evaluation(X))
    error, width = (belief.mean - exact(X)).abs(), 1.96 * belief.stddev
    return error.max().item(), (error <= width).double().mean().item(), width.median().item()


sine = xy(lambda x, y: (pi * x).sin() * (pi * y).sin())


@pytest.fixture(scope="module")
def solved():
    return pn.solve_pde(POISSON, lambda X: 2 * pi**2 * sine(X), SQUARE, pn.Dirichlet(0), 100, 40)


def test_smooth_poisson_from_100_and_40_nodes(solved):
    assert solved.interior.shape == (100, 2) and solved.boundary.shape == (40, 2)
    error, covered, width = score(solved, sine)
    assert error < 1e-6 and covered > 0.95 and width < 1e-5


@pytest.mark.parametrize(
    "u, f",
    [
        (lambda x, y: (x + 2 * y).exp(), lambda x, y: -5 * (x + 2 * y).exp()),
        (lambda x, y: 16 * x * (1 - x) * y * (1 - y), lambda x, y: 32 * (x - x * x + y - y * y)),
        (lambda x, y: (4 * x + 3 * y).cos(), lambda x, y: 25 * (4 * x + 3 * y).cos()),
    ],
)
def test_other_smooth_solutions(solved, u, f):
    model = pn.solve_pde(
        POISSON, xy(f), SQUARE, pn.Dirichlet(xy(u)), 100, 40, nodes=solved.interior
    )
    error, covered, _ = score(model, xy(u))
    assert error < 1e-6 and covered > 0.95


def test_designed_nodes_beat_grid_and_sobol_nodes(solved):
    u = xy(lambda x, y: (-12 * ((x - 0.3) ** 2 + (y - 0.8) ** 2)).exp())

    def f(X):
        return 48 * u(X) * (1 + u(X).log())

    models = [
        pn.solve_pde(POISSON, f, SQUARE, pn.Dirichlet(u), 100, 40, nodes=nodes)
        for nodes in (solved.interior, "grid", "sobol")
    ]
    designed, *others = (score(model, u)[0] for model in models)
    assert designed < min(others) / 2


def test_the_solution_is_a_botorch_model_and_can_be_integrated(solved):
    result = pn.integrate_model(solved, SQUARE)
    assert abs(result.mean - 4 / pi**2) < 1.96 * result.stddev < 1e-5
    flux = solved.posterior_of(dx.at([[0.0, 0.5]]))
    assert abs(flux.mean - pi) < 1.96 * flux.stddev < 1e-3
    values = qLogExpectedImprovement(copy.deepcopy(solved), 0.5)(PROBES[:6].view(3, 2, 2))
    assert values.shape == (3,) and values.isfinite().all()
    more = solved.condition(pn.Evaluation([[2.0, 2.0]]), [1.0])
    assert more.posterior([[2.0, 2.0]]).mean.item() == pytest.approx(1)


def heat():
    u = xy(lambda x, t: (pi * x).sin() * (-(pi**2) * t / 4).exp())
    return dy - dx @ dx / 4, 0, [pn.Dirichlet(0), pn.Initial(u, time=1)], u


def variable_neumann():
    a, u = xy(lambda x, y: 1 + x * x + y), xy(lambda x, y: (2 * x).sin() * y.exp())
    u_x = xy(lambda x, y: 2 * (2 * x).cos() * y.exp())
    conditions = [pn.Dirichlet(u), pn.Neumann(lambda X: -u_x(X), on=(0, "lower"))]

    def f(X):
        return (3 * a(X) - 1) * u(X) - 2 * X[:, 0] * u_x(X)

    return -dx @ (a * dx) - dy @ (a * dy), f, conditions, u


@pytest.mark.parametrize("problem, nodes", [(heat, "optimal"), (variable_neumann, "sobol")])
def test_convergence_inside_the_band(problem, nodes):
    operator, f, conditions, u = problem()
    models = (pn.solve_pde(operator, f, SQUARE, conditions, n, nodes=nodes) for n in (10, 25, 60))
    errors, covered, _ = zip(*(score(model, u) for model in models))
    assert errors[0] > 10 * errors[1] > 100 * errors[2] and errors[2] < 1e-4
    assert min(covered) >= 0.9


def finite_elements(f):
    basis = skfem.Basis(skfem.MeshTri().refined(6), skfem.ElementTriP2(), intorder=8)
    matrix = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v))).assemble(basis)
    load = skfem.LinearForm(lambda v, w: f(*w.x) * v).assemble(basis)
    u = basis.interpolator(skfem.solve(*skfem.condense(matrix, load, D=basis.get_dofs())))
    exact = torch.tensor(u(PROBES.numpy().T))
    return lambda X: exact


@pytest.mark.parametrize(
    "f",
    [lambda x, y: (x > 0.37) * 1.0, lambda x, y: ((x - 0.6) ** 2 + (y - 0.5) ** 2 < 0.09) * 1.0],
    ids=["step", "disc"],
)
def test_a_jump_in_the_source_against_finite_elements(solved, f):
    exact = finite_elements(f)
    size = exact(PROBES).max()
    for nodes, largest, widest in [(solved.interior, 0.08, 0.25), ("grid", 0.15, 0.7)]:
        model = pn.solve_pde(POISSON, xy(f), SQUARE, pn.Dirichlet(0), 100, 40, nodes=nodes)
        error, covered, width = score(model, exact)
        assert error < largest * size and covered >= 0.9 and width < widest * size


def test_the_band_holds_and_is_widest_where_the_boundary_values_jump(solved):
    corner = xy(lambda x, y: torch.atan2(y, x) * 2 / pi)
    model = pn.solve_pde(POISSON, 0, SQUARE, pn.Dirichlet(corner), nodes=solved.interior)
    assert score(model, corner)[1] >= 0.9
    near, far = (score(model, corner, X)[2] for X in (PROBES / 5, 1 - PROBES / 5))
    assert near > 2 * far


def test_the_band_is_widened_where_the_likelihood_is_too_sure():
    kink = xy(lambda x, t: (x - t / 2 - 0.3).abs())
    conditions = [pn.Initial(kink, time=1), pn.Dirichlet(kink, on=(0, "lower"))]
    model = pn.solve_pde(dy + dx / 2, 0, SQUARE, conditions, 50)
    assert score(model, kink)[1] >= 0.95
    model.covar_module.outputscale = model.covar_module.outputscale / model.inflation**2
    assert score(model, kink)[1] < 0.9


def test_other_kernels_reveal_the_corners_that_a_grid_misses():
    def exact(X):
        k = pi * torch.arange(1, 200, 2).double()
        x, y = X[:, :1], X[:, 1:]
        ends = ((-k * y).exp() + (k * (y - 1)).exp()) / (1 + (-k).exp())
        return (4 / k**3 * (k * x).sin() * (1 - ends)).sum(-1)

    model = pn.solve_pde(POISSON, 1, SQUARE, pn.Dirichlet(0), 100, 40, nodes="grid")
    assert score(model, exact)[1] >= 0.95


def test_the_band_holds_for_a_source_that_is_singular_at_an_end():
    model = pn.solve_pde(dx @ dx, lambda x: 0.75 / x.sqrt(), LINE, pn.Dirichlet([0, 1]), 24)
    error, covered, width = score(model, lambda X: X[:, 0] ** 1.5, PROBES[:, :1])
    assert covered >= 0.95 and width < 30 * error


def test_the_band_is_never_narrower_than_the_kernels_own(solved):
    own = copy.deepcopy(solved)
    own.covar_module.outputscale = own.covar_module.outputscale / own.inflation**2 * 0.9
    assert (solved.predict(PROBES).stddev / own.predict(PROBES).stddev).quantile(0.1) > 1


def test_the_jackknife_is_that_of_leaving_nodes_out():
    ticks = torch.tensor([0.2, 0.5, 0.8], dtype=torch.float64)
    edge, grid = pn.boundary_of(SQUARE).sample(12, 0, "sobol"), torch.cartesian_prod(ticks, ticks)
    functional = pn.Functional.stack(pn.Evaluation(edge), POISSON.at(grid))
    values = torch.cat([0 * edge[:, :1], (grid[:, :1] == 0.5).double()])
    data = Collocation(functional, values, bounds=SQUARE.bounds, probes=PROBES)
    family, rows, points = Radial(data, inf), torch.arange(21), pn.Evaluation(PROBES[:4] / 2 + 0.25)

    def given(data):
        return Hypothesis(family, data)(torch.tensor([0.12, 0.3]).double().log())

    def mean(data):
        return given(data)(points).mean[0] * family.warp(data.Y).unit

    def changes(groups):
        return sum((mean(data.select(~torch.isin(rows, out))) - mean(data)) ** 2 for out in groups)

    lines = [[12 + torch.arange(9)[grid[:, i] == tick] for tick in ticks] for i in range(2)]
    expected = torch.stack([changes(rows[:, None]), *(changes(own) / 2 for own in lines)])
    assert expected.argmax(0).any()
    found = Leveraged(given(data)).variance(given(data)(points)) * family.warp(data.Y).unit ** 2
    torch.testing.assert_close(found, expected.amax(0))


def test_predictions_paths_and_the_model_share_one_band():
    def step(X):
        return (X[:, 0] > 0.8).double()

    model, X = pn.solve_pde(POISSON, step, LINE, pn.Dirichlet(0), 16), PROBES[:40, :1]
    band, own = model.predict(X), model.posterior(X)
    assert band.mean.shape == band.stddev.shape == band.interval()[0].shape == (40, 1)
    torch.testing.assert_close((band.mean, band.variance), (own.mean, own.variance))
    z = (model.paths(X, 2000, seed=1) - band.mean) / band.stddev
    assert z.mean(0).abs().max() < 0.1 and (z.std(0) - 1).abs().max() < 0.1
    assert model.predict([0.0, 1.0]).stddev.max() < 1e-3 * band.stddev.max()
    assert pickle.loads(pickle.dumps(model)).predict(X).stddev.equal(band.stddev)
    more = model.condition(pn.Evaluation([0.5]), [0.01]).predict([0.5])
    assert more.mean.item() == pytest.approx(0.01) and more.stddev < 1e-3 * band.stddev.max()
    assert pn.optimal_design(pn.qBPN(model, LINE, observe=POISSON.at), LINE, 2).shape == (2, 1)


def test_own_points_on_a_disc_with_a_robin_condition():
    X = 2 * SQUARE.sample(128, 0, "sobol") - 1
    X, angles = X[X.norm(dim=-1) < 0.97].numpy(), np.linspace(0, 2 * pi, 32, endpoint=False)
    edge = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    # u = exp(x) + y^2, and the normals are given at three times their length.
    (x, y), inner = edge.T, np.exp(X[:, 0])
    g = 2 * (np.exp(x) + y * y) + 0.5 * (x * np.exp(x) + 2 * y * y)
    model = pn.solve_pde(Laplacian(), inner + 2, X, pn.Robin(2, 0.5, g, on=edge, normals=3 * edge))
    error, covered, _ = score(model, xy(lambda x, y: x.exp() + y * y), 1.4 * PROBES - 0.7)
    assert error < 1e-6 and covered > 0.9


def test_a_wave_needs_an_initial_velocity():
    u = xy(lambda t, x: (x - 2 * t).sin())
    velocity = xy(lambda t, x: -2 * (x - 2 * t).cos())
    conditions = [pn.Initial(u, time=0), pn.Initial(velocity, time=0, order=1), pn.Dirichlet(u)]
    model = pn.solve_pde(dx @ dx - 4 * dy @ dy, 0, SQUARE, conditions, 64, nodes="sobol")
    assert score(model, u)[0] < 1e-5 and (model.boundary[:, 0] < 1).all()


def test_a_flux_at_the_lower_end():
    ends = [pn.Neumann(1, on=(0, "lower")), pn.Dirichlet(0)]
    model = pn.solve_pde(POISSON, 2, LINE, ends, 8, nodes="grid")
    assert model.predict([0.0]).mean.item() == pytest.approx(2)  # 2 - x - x^2


def test_a_cantilever():
    ends = [pn.Dirichlet(0, on=(0, "lower")), pn.Neumann(0, on=(0, "lower"))]
    free = [pn.Condition(dx**2, 0), pn.Condition(dx**3, 0)]
    model = pn.solve_pde(dx**4, 24, LINE, ends + free, 16, nodes="grid")
    assert model.posterior([1.0]).mean.item() == pytest.approx(3, abs=1e-6)


@pytest.mark.parametrize("start, length, offset, size", [(0, 1e-8, 0, 1e12), (1e6, 1e3, 1e3, 1e-2)])
def test_units_do_not_matter(start, length, offset, size):
    def solve(start, length, offset, size):
        def f(X):
            return size / length**2 * ((X[:, 0] - start) / length > 0.37).double()

        box = pn.Uniform(start, start + length)
        model = pn.solve_pde(
            POISSON, f, box, pn.Dirichlet([offset, offset + size]), 12, nodes="grid"
        )
        belief = model.posterior(box.unstandardize(PROBES[:9, :1]))
        return (belief.mean - offset) / size, belief.variance / size**2

    torch.testing.assert_close(
        solve(start, length, offset, size), solve(0, 1, 0, 1), rtol=1e-2, atol=0
    )


def test_a_given_kernel_is_used_as_it_is_and_gradients_flow():
    kernel, rate = RBFKernel().double(), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    before, options = (
        kernel.lengthscale.clone(),
        {"covar_module": kernel, "mean_module": ZeroMean()},
    )
    model = pn.solve_pde(rate * POISSON, 8, LINE, pn.Dirichlet(0), 8, **options)
    assert model.inflation == 1 and model.covar_module.lengthscale.equal(before)
    (slope,) = torch.autograd.grad(model.posterior([0.5]).mean.sum(), rate)  # u = 1 / rate there
    assert slope.item() == pytest.approx(-0.25, abs=1e-4)


def test_numpy_functions_are_called_twice_and_repeated_points_count_once():
    calls = []

    def f(X):
        calls.append(len(X))
        return np.ones(len(X))

    operator = POISSON + (lambda X: 0 * np.exp(X.numpy()[:, 0])) * Identity()
    once, twice = (
        pn.solve_pde(operator, f, LINE, pn.Dirichlet(0, on=ends), 8).posterior([0.3])
        for ends in ([0, 1], [0, 1, 1, 0])
    )
    assert calls[::2] == [8, 8] and len(calls) == 4 and once.mean.item() == pytest.approx(0.105)
    assert once.mean.equal(twice.mean) and once.variance.equal(twice.variance)


def test_data_that_show_no_scale_give_no_narrow_band():
    with pytest.warns(UserWarning, match="scale is unknown"):
        model = pn.solve_pde(POISSON, lambda X: 1.0 * (X[:, 0] == 0.123), LINE, pn.Dirichlet(5), 8)
    belief = model.posterior([0.5])
    assert belief.mean.item() == pytest.approx(5) and belief.variance.item() > 1e-6


def test_the_boundary_measure_weighs_sides_by_length():
    X = pn.boundary_of([[0, 0], [3, 1]]).sample(512, 0, "sobol")
    assert ((X[:, 1] == 0) | (X[:, 1] == 1)).double().mean().item() == pytest.approx(0.75, abs=0.01)


def never(X):
    raise AssertionError("A bad problem must be refused before any function is called.")


ZERO, POINTS = pn.Dirichlet(0), PROBES[:5]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"conditions": pn.Neumann(never)}, "only up to a constant"),
        ({"conditions": pn.Dirichlet(0, on=(2, "lower"))}, "input 2, but the domain has 2"),
        ({"conditions": pn.Dirichlet([1, 2])}, "a number or a function"),
        ({"conditions": pn.Dirichlet(0, on=[0.0, 1.0])}, "dimensions differ"),
        (
            {
                "conditions": [ZERO, pn.Dirichlet(1, on=[[0, 0]]), pn.Dirichlet(2, on=[[0, 0]])],
                "rhs": 0,
            },
            r"\[0.0, 0.0\] has two different values",
        ),
        ({"rhs": [1.0, 2.0]}, "rhs must be a number or a function"),
        ({"rhs": lambda X: (X[:, 0] - 0.5).log()}, "rhs must be finite"),
        ({"rhs": lambda x: x[0]}, "gets all points at once"),
        ({"operator": Gradient()}, "one component"),
        ({"domain": pn.Gaussian(0, 1)}, "Expected a box"),
        ({"domain": [[1, 0], [0, 1]]}, "reversed"),
        ({"domain": POINTS, "n_interior": None}, "needs on=points"),
        ({"nodes": POINTS}, "n_interior is 9, but 5 points"),
        ({"nodes": "best"}, "nodes must be one of"),
        ({"n_interior": 10**6}, "limit is 4,000"),
        ({"n_boundary": 3}, "4 sides"),
        ({"covar_module": pn.kernels.ProductMaternKernel(1.5)}, "beyond the smoothness"),
        ({"mean_module": ZeroMean()}, "needs a covar_module"),
    ],
)
def test_bad_problems_are_refused(changes, message):
    problem = {"operator": POISSON, "rhs": never, "domain": SQUARE, "conditions": ZERO}
    with pytest.raises(ValueError, match=message):
        pn.solve_pde(**{**problem, "n_interior": 9, "nodes": "grid", **changes})


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: pn.Dirichlet(0, on="left"), "A side is"),
        (lambda: pn.Dirichlet(0, on=[(0, "lower"), (1, "top")]), "A side is"),
        (lambda: pn.Neumann(0, on=POINTS), "needs `normals`"),
        (lambda: pn.Neumann(0, on=POINTS, normals=[0, 0]), "must not be zero"),
    ],
)
def test_bad_conditions_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_plot_shows_the_mean_the_band_and_the_error(solved):
    figure = pn.plotting.solution(solved, SQUARE, sine)
    mean, width, error = (ax.collections[0].get_array() for ax in figure.axes[:3])
    assert mean.max() == pytest.approx(1, abs=1e-2) and error.max() < width.max() < 1e-5
    curve = pn.plotting.solution(pn.FunctionalGP([0, 1], [3, 3]), LINE).axes[0].lines[0]
    assert curve.get_ydata() == pytest.approx(3)
