"""optimal_design, against designs that are known to be optimal and against exhaustive search."""

import itertools
import math

import pytest
import torch
from botorch.acquisition import FixedFeatureAcquisitionFunction, qNegIntegratedPosteriorVariance
from botorch.acquisition.penalized import PenalizedAcquisitionFunction
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.optim import optimize_acqf_discrete
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from matplotlib.figure import Figure
from scipy import stats

import pn_torch as pn
from pn_torch.losses import Norm, ZeroOne

UNIT, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], [1, 1])


def prior(dim, lengthscale=0.5, kernel=None, mean=None):
    kernel = (kernel or pn.kernels.ProductMaternKernel(1.5)).double()
    if kernel.has_lengthscale:
        kernel.lengthscale = lengthscale
    return pn.FunctionalGP(torch.zeros(0, dim), [], covar_module=kernel, mean_module=mean)


def wiener(ends=(0, 1)):
    return pn.FunctionalGP(ends, [0] * len(ends), None, pn.kernels.BrownianKernel(), ZeroMean())


def near(X, expected, atol):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(X.flatten().sort().values, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("n", [2, 5, 21])
@pytest.mark.parametrize("criterion", [pn.qBPN, pn.qDOptimality, pn.qInformationGain])
def test_wiener_nodes_are_equally_spaced(criterion, n):
    X = pn.optimal_design(criterion(wiener(), UNIT), [0, 1], n - 1)
    near(X, torch.arange(1, n) / n, 1e-4)
    assert pn.qBPN(wiener(), UNIT).criterion(X).item() == pytest.approx(1 / (6 * n * n), abs=1e-9)


def test_one_at_a_time_bisects():
    X = pn.optimal_design(pn.qBPN(wiener(), UNIT), UNIT, 3, sequential=True)
    near(X[:1], [0.5], 1e-5)
    near(X[1:], [0.25, 0.75], 1e-5)


def test_128_nodes_in_a_cube():
    cube = pn.Uniform([0] * 3, [1] * 3)
    acqf = pn.qBayesRisk(prior(3, 0.2, RBFKernel(), ZeroMean()), cube)
    assert acqf.criterion(pn.optimal_design(acqf, cube, 128, sequential=True)) < 4e-5
    assert acqf.criterion(pn.optimal_design(acqf, cube, 128)) < 1e-6


@pytest.mark.parametrize("cost", [None, lambda x: 1 + 9 * x[..., 0]])
@pytest.mark.parametrize("noise", [None, 0.05])
def test_rank_one_updates_choose_as_rescoring_does(noise, cost):
    pool, target = SQUARE.sample(60, 0), [SQUARE, pn.Evaluation([[0.2, 0.3], [0.9, 0.9]])]
    loss = pn.losses.SquaredError([[9, 1, 0], [1, 1, 0], [0, 0, 2]])
    acqf = pn.qBPN(prior(2), target, loss, cost_model=cost, noise=noise)
    X = pn.optimal_design(acqf, pn.Empirical(pool), 10, sequential=True, maxiter=0)
    for i, x in enumerate(X):
        acqf.set_X_pending(X[:i])
        best = acqf(pool.unsqueeze(1)).argmax()
        assert pool[best].equal(x)
        pool = torch.cat([pool[:best], pool[best + 1 :]])


def test_exchanges_improve_on_greedy_in_a_finite_set():
    points, acqf = torch.arange(1, 12, dtype=torch.float64) / 12, pn.qBPN(wiener(), UNIT)
    pairs = torch.tensor(list(itertools.combinations(points.tolist(), 2)), dtype=torch.float64)
    best = pairs[acqf(pairs.unsqueeze(-1)).argmax()]
    near(pn.optimal_design(acqf, pn.Empirical(points), 2), best, 0)


@pytest.mark.parametrize(
    ("measure", "inside"),
    [
        (pn.Gaussian([1, 1], [[1, 0.5], [0.5, 1]]), lambda X: X.isfinite()),
        (pn.Product(stats.expon(), stats.poisson(2)), lambda X: (X >= 0) & (X[:, 1:] % 1 == 0)),
        (
            pn.Mixture([1, 1], [pn.Uniform(0, 1), pn.Uniform(2, 3)]),
            lambda X: ((X - 1.5).abs() - 1).abs() <= 0.5,
        ),
    ],
)
def test_nodes_stay_on_the_support_and_beat_sobol(measure, inside):
    acqf = pn.qBPN(prior(measure.dim, 1.0, RBFKernel()), measure)
    X = pn.optimal_design(acqf, measure, 6, maxiter=30)
    assert inside(X).all() and len(X.unique(dim=0)) == 6
    assert acqf.criterion(X) < acqf.criterion(measure.sample(6, 0, "sobol"))


def test_four_nodes_on_the_sphere_are_a_tetrahedron():
    sphere = pn.UniformSphere(3)
    X = pn.optimal_design(
        pn.qBPN(prior(3, kernel=pn.kernels.SphereSobolevKernel()), sphere), sphere, 4
    )
    torch.testing.assert_close(X @ X.mT, (4 * torch.eye(4).double() - 1) / 3, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("lower", "width"), [(0, 1e-8), (0, 1000), (1e6, 1)])
def test_the_design_is_free_of_units(lower, width):
    def design(lower, width):
        box = pn.Uniform(lower, lower + width)
        model = prior(1, torch.tensor(width / 2, dtype=torch.float64))
        return (pn.optimal_design(pn.qBPN(model, box), box, 5) - lower) / width

    near(design(lower, width), design(0, 1).flatten().sort().values, 1e-3)


def test_nodes_are_new_even_when_nothing_is_left_to_learn():
    model = pn.FunctionalGP([0.2, 0.8], [1, 2], covar_module=RBFKernel().double())
    acqf = pn.qBPN(model, UNIT, X_pending=[0.5])
    X = pn.optimal_design(acqf, UNIT, 40)
    assert len(torch.cat([X, model.train_X, acqf.X_pending]).unique()) == 43


def test_a_seed_fixes_the_design_and_nothing_else_changes():
    acqf, state = pn.qBPN(prior(2), SQUARE, X_pending=[[0.5, 0.5]]), torch.get_rng_state()
    first, again, other = (pn.optimal_design(acqf, SQUARE, 4, seed=s, maxiter=5) for s in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)
    assert acqf.X_pending.tolist() == [[0.5, 0.5]] and torch.get_rng_state().equal(state)
    assert pn.optimal_design(acqf, SQUARE, 0).shape == (0, 2)
    assert (pn.optimal_design(acqf, [[0, 0.3], [1, 0.3]], 2)[:, 1] == 0.3).all()


def test_d_optimal_quadratic_regression_takes_the_ends_and_the_middle():
    vague = pn.Gaussian([0, 0, 0], 1e4)
    model = pn.LinearRegression([], [], 1.0, vague, lambda x: x ** torch.arange(3))
    X = pn.optimal_design(pn.qDOptimality(model, model.coefficients), [-1, 1], 6)
    near(X, [-1, -1, 0, 0, 1, 1], 2e-3)


@pytest.mark.parametrize(
    "loss",
    [
        ZeroOne(0.2),
        Norm(math.inf),
        lambda x, a: (x - a).abs().amax(-1) > 0.1,
        lambda x, a: ((x - a).abs().amax(-1) > 0.1) + 1e-3 * (x - a)[..., 0] ** 2,
    ],
    ids=["ball", "sup norm", "jumps", "misleading gradient"],
)
def test_any_loss_is_optimised(loss):
    halves = [pn.Lebesgue(0, 0.5), pn.Lebesgue(0.5, 1)]
    acqf = pn.qBPN(wiener(), halves, loss)
    X = pn.optimal_design(acqf, UNIT, 2)
    pairs = torch.combinations(torch.arange(1, 20, dtype=torch.float64) / 20).unsqueeze(-1)
    assert acqf.criterion(X) <= 1.03 * acqf.criterion(pairs).min()


def test_a_residual_is_placed_where_a_grid_search_puts_it():
    edge = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1], [0.5, 0]])
    model = prior(2, 0.5, RBFKernel(), ZeroMean()).condition(pn.Evaluation(edge), torch.zeros(5))
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 9, dtype=torch.float64)] * 2)
    acqf = pn.qBPN(model, pn.Evaluation(grid), observe=pn.operators.Laplacian().at)
    assert acqf(pn.optimal_design(acqf, SQUARE, 1)) >= acqf(grid.unsqueeze(1)).max()


@pytest.mark.parametrize("space", [UNIT, [[0, 3], [1, 7]], pn.Empirical([0.2, 0.4, 0.6, 0.8])])
def test_the_output_is_chosen_per_unit_cost(space):
    X = torch.tensor([[0.1, 3], [0.5, 3], [0.3, 7], [0.9, 7]], dtype=torch.float64)
    model = MultiTaskGP(X, X[:, :1].sin(), -1, train_Yvar=torch.full_like(X[:, :1], 1e-4))
    for cheap in (3, 7):
        acqf = pn.qBPN(model, UNIT, cost_model=lambda x, c=cheap: 1 + 1e4 * (x[..., 1] != c))
        assert pn.optimal_design(acqf, space, 2)[:, 1].tolist() == [cheap] * 2


def test_a_cheap_output_stands_in_for_a_correlated_one():
    def design(correlation):
        X, B = [[0.5, 0], [0.5, 1]], [[1, correlation], [correlation, 1]]
        model = pn.MultiOutputGP(X, [0, 0], task_covariance=B, covar_module=prior(1).covar_module)
        acqf = pn.qBPN(model, pn.Integral(UNIT, output=1), cost_model=lambda x: 1 + 9 * x[..., 1])
        return pn.optimal_design(acqf, UNIT, 2)[:, 1].tolist()

    assert design(0.95) == [0, 0] and design(0.1) == [1, 1]


@pytest.mark.parametrize("point", [0.2, 0.9])
def test_integrate_chooses_nodes_with_the_acquisition_function(point):
    def at_a_point(model, measure, X_pending):
        return pn.qDOptimality(model, pn.Evaluation([point]), X_pending=X_pending)

    result = pn.integrate(lambda X: (9 * X).sin(), UNIT, budget=6, acquisition=at_a_point)
    # The first four nodes are fixed, and the next comes from a pool of candidates.
    assert result.X[4].item() == pytest.approx(point, abs=0.01)


def test_botorchs_own_acquisition_functions_work_too():
    model = SingleTaskGP(UNIT.sample(2, 0) / 10, torch.tensor([[0.0], [1.0]]).double())
    acqf = qNegIntegratedPosteriorVariance(model, UNIT.sample(8, 0, "sobol"))
    grid = torch.linspace(0, 1, 11, dtype=torch.float64).view(-1, 1, 1)
    assert acqf(pn.optimal_design(acqf, UNIT, 1).unsqueeze(0)) >= acqf(grid).max()


@pytest.mark.parametrize(
    ("space", "n", "message"),
    [
        ([1, 0], 1, "reversed"),
        ([0, math.inf], 1, "finite"),
        ([0.1, 0.2, 0.3], 1, "Empirical"),
        (SQUARE, 1, "dimensions differ"),
        (UNIT, -1, "whole number"),
        (pn.Empirical([0, 0.5, 0.5, 1]), 2, "only 1"),
        (UNIT, 10**6, "too large"),
    ],
)
def test_bad_input_is_refused(space, n, message):
    with pytest.raises(ValueError, match=message):
        pn.optimal_design(pn.qBPN(wiener(), UNIT), space, n)


def test_the_plot_shows_the_criterion_of_the_last_node():
    acqf = pn.qBPN(wiener(), UNIT)
    t, values = (
        pn.plotting.criterion(acqf, UNIT, [0.5, 0.25], Figure().subplots()).lines[0].get_data()
    )
    gaps = abs(t - 0.5)
    assert values.data == pytest.approx((0.5**3 + gaps**3 + (0.5 - gaps) ** 3) / 6)
    assert acqf.X_pending is None


@pytest.mark.parametrize(
    "space", [SQUARE, pn.UniformSphere(3), pn.Gaussian([0] * 3, 1), pn.Empirical(torch.eye(3))]
)
def test_the_plot_marks_the_nodes_in_any_space(space):
    acqf = pn.qBPN(prior(space.dim, 1.0, RBFKernel()), space)
    ax = pn.plotting.criterion(acqf, space, space.sample(3, 0), Figure().subplots(), resolution=8)
    assert [len(dots.get_offsets()) for dots in ax.collections[-2:]] == [2, 1]


def _wrapped_bpn():
    X = pn.Uniform([0, 0], [1, 1]).sample(6, seed=0, method="sobol")
    acqf = pn.qBPN(pn.FunctionalGP(X, X.sum(-1).sin()), pn.Uniform([0, 0], [1, 1]))
    acqf.set_X_pending([[0.5, 0.5]])
    return acqf, FixedFeatureAcquisitionFunction(acqf, 2, [1], torch.tensor([0.5]).double())


def test_a_wrapper_that_assigns_pending_points_is_heard():
    acqf, fixed = _wrapped_bpn()
    acqf.X_pending = None
    choices = torch.linspace(0, 1, 21, dtype=torch.float64).unsqueeze(-1)
    X, values = optimize_acqf_discrete(fixed, 3, choices, unique=False)
    assert len(X.unique()) == 3 and acqf.X_pending is None
    torch.testing.assert_close(values[-1], fixed(X.unsqueeze(0))[0])


def test_a_design_under_a_wrapper_leaves_the_users_function_alone():
    acqf, fixed = _wrapped_bpn()
    square, probe = pn.Uniform([0, 0], [1, 1]), torch.tensor([[[0.3, 0.8]]]).double()
    before = acqf(probe)
    penalised = PenalizedAcquisitionFunction(acqf, lambda X: X.sum((-2, -1)), 0.0)
    designs = [pn.optimal_design(f, square, 3) for f in (penalised, acqf)]
    assert acqf(designs[0]) > acqf(designs[1]) - 0.05
    # The pending point lies on this line, so it is not chosen again.
    line = pn.optimal_design(fixed, pn.Empirical([0.1, 0.5, 0.7, 0.9]), 3)
    assert sorted(line.flatten().tolist()) == [0.1, 0.7, 0.9]
    assert len(pn.optimal_design(fixed, pn.Uniform(0, 1), 3, sequential=True).unique()) == 3
    assert acqf.X_pending.tolist() == [[0.5, 0.5]] and acqf(probe) == before
