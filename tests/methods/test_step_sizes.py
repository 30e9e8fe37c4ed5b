"""The limit of step size 0."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from averaging import Counted
from scipy.integrate import quad
from scipy.linalg import solveh_banded
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.methods.fidelities.order import remainder

Q, LINE = pn.quantities, pn.Uniform(0, 1)
GRID = torch.linspace(0, 1, 25, dtype=torch.float64)
STEPS = [0.2, 0.1, 0.05]
EXACT = math.e - 1


def half_width(result):
    lower, upper = result.interval()
    return (upper - lower) / 2


def covers(result, truth):
    lower, upper = result.interval()
    return bool(((lower <= truth) & (truth <= upper)).all())


def limit(error, steps=STEPS, **options):
    """From exp(x) + error(x, h) on nested nodes."""
    nodes = [GRID[::i] for i in (1, 2, 4, 4)]
    levels = [(x, x.exp() + error(x, h)) for x, h in zip(nodes, steps)]
    return pn.integrate_multi_fidelity_data(levels, LINE, step_sizes=steps, **options)


def extrapolated(errors, steps):
    """The error that is left of a sequence, and its half-width, over the last one's error."""
    differences = np.diff(errors)[None]
    found = remainder(steps, differences, 0 * differences)
    width = np.linalg.norm(found.root @ differences[0]) if found.converges else np.inf
    return np.abs([errors[-1] + found.weights @ differences[0], width]) / abs(errors[-1])


@pytest.mark.parametrize("order", [0.5, 1, 4 / 3, 2, 4])
@pytest.mark.parametrize("steps", [[8, 4, 2, 1], [0.3, 0.2, 0.12, 0.05]])
def test_each_level_more_tells_the_order_better(order, steps):
    h = np.array(steps) / steps[0]
    two, three, four = (extrapolated(h[-n:] ** order, steps[-n:]) for n in (2, 3, 4))
    assert all(error < width for error, width in (two, three, four))
    assert three[0] < 0.15 and four[0] < 0.03 and four[1] < min(three[1], 0.3)
    assert three[1] < two[1] < np.inf


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize(
    "error",
    [
        lambda h: h * np.cos(np.pi * np.log2(h)),
        lambda h: h - 3 * h**2,
        lambda h: h**2 / (h**2 + 0.1),
        lambda h: h**2 + h ** (4 / 3) / 4,
    ],
    ids=["alternating", "turning", "unresolved", "singular"],
)
def test_an_irregular_approach_is_covered(error, count):
    h = 0.5 ** np.arange(count)
    left, width = extrapolated(error(h), h.tolist())
    assert left < width


@pytest.mark.parametrize("count", [3, 4, 5])
@pytest.mark.parametrize("error", [np.log, lambda h: h**-0.3, lambda h: 1 / h, lambda h: h**-3])
def test_differences_that_do_not_shrink_have_no_limit(error, count):
    h = 0.5 ** np.arange(count)
    assert extrapolated(error(h), h.tolist()).tolist() == [1, np.inf]


def test_the_limit_is_one_belief():
    result = limit(lambda x, h: 9 * (x - 0.3) * h**1.5, [0.4, *STEPS])
    bias, stddev = 1.8 * 0.05**1.5, ((math.e**2 - 1) / 2 - EXACT**2) ** 0.5
    assert result.diagnostics["finest"].item() == pytest.approx(EXACT + bias, abs=bias / 100)
    assert result.diagnostics["order"].item() == pytest.approx(1.5, abs=0.05)
    assert covers(result, EXACT) and half_width(result) < bias / 3 and not result.flags
    assert result.diagnostics["errors"]["order"] > 0.9

    X = LINE.sample(256, seed=0, method="sobol")
    values, spread = result.predict(X), result.estimate(Q.StdDev())
    assert covers(values, X.exp()) and (values.mean - X.exp()).abs().max() < bias / 5
    assert covers(spread, stddev) and abs(spread.mean - stddev) < bias / 10 < half_width(spread) * 2
    assert_close(result.paths(X, 1000).mean(1).std(0), result.stddev, rtol=0.1, atol=0)
    again = pn.integrate_model(result.model, LINE)
    assert_close([again.mean, again.stddev], [result.mean, result.stddev], rtol=1e-6, atol=0)


def test_two_levels_say_that_they_cannot_tell():
    result = limit(lambda x, h: (1 + x) * h**0.6, STEPS[:2])
    assert covers(result, EXACT) and result.variance.isfinite() and "Two levels" in result.flags[0]
    alone = pn.integrate_multi_fidelity_data([(GRID, GRID), ([], [])], LINE, step_sizes=[2, 1])
    assert alone.variance.isinf() and "Fewer than two" in alone.flags[0]


def test_each_output_has_its_own_order():
    def outputs(x, h):
        errors = [(1 + x) * h, -2 * (1 + x) * h, h**2 + 0 * x, 0 * x, x / h]
        return x.exp().unsqueeze(-1) + torch.stack(errors, -1)

    levels = [(GRID[::i], outputs(GRID[::i], h)) for i, h in zip((2, 4, 6), STEPS)]
    result = pn.integrate_multi_fidelity_data(levels, pn.Lebesgue(0, 1), step_sizes=STEPS)
    assert result.diagnostics["order"][:3].tolist() == [1, 1, 2]
    assert covers(result, EXACT) and (result.mean[:4] - EXACT).abs().max() < 1e-3
    assert half_width(result)[3] < 1e-4 and half_width(result)[:4].isfinite().all()
    assert result.covariance[0, 1] < -0.99 * result.stddev[:2].prod()
    assert result.mean[4].item() == pytest.approx(EXACT + 10, 1e-4)
    assert result.variance[4].isinf() and result.flags[0].startswith("Output 4: The differences")
    assert result.predict([0.5]).stddev.isinf().tolist() == [[False] * 4 + [True]]


def test_nodes_need_not_be_nested_and_a_level_may_be_empty():
    steps, nodes = [0.2, 0.15, 0.1, 0.05], [GRID, GRID[:0], GRID[1::2] - 0.01, GRID[2::4] + 0.02]
    levels = [(x, x.exp() + (1 + x) * h) for x, h in zip(nodes, steps)]
    result = pn.integrate_multi_fidelity_data(levels, LINE, step_sizes=steps)
    assert covers(result, EXACT) and half_width(result) < 0.075 and abs(result.mean - EXACT) < 3e-3


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("size", [0, 3])
def test_noise_is_not_taken_for_divergence(known, size):
    random, levels = torch.Generator().manual_seed(0), []
    for x, h in zip((GRID, GRID[::2], GRID[::2]), STEPS):
        noise = 0.01 * torch.randn(len(x), generator=random, dtype=torch.float64)
        levels.append((x, x.exp() + size * h + noise, 1e-4 if known else None))
    result = pn.integrate_multi_fidelity_data(levels, LINE, step_sizes=STEPS, learn_noise=not known)
    assert covers(result, EXACT) and half_width(result) < 0.1 + size / 10


def compliance(cells, X):
    """The integral of u, for -(x^a u')' = 1 with u(0) = u(1) = 0, by linear finite elements."""
    edges, found = np.linspace(0, 1, cells + 1), []
    for a in X[:, 0].tolist():
        k = np.diff(edges ** (a + 1)) / (a + 1) * cells**2
        found.append(solveh_banded([-k[:-1], k[:-1] + k[1:]], np.ones(cells - 1)).sum() / cells**2)
    return torch.tensor(found, dtype=torch.float64)


def exact_compliance(a):
    return 1 / (3 - a) - (1 - a) / (2 - a) ** 2


CELLS, POWER = [8, 16, 32, 64], pn.Uniform(0.2, 0.4)
SOLVERS = [partial(compliance, n) for n in CELLS]
MESHES = {"costs": [1, 2, 4, 8], "step_sizes": [1 / n for n in CELLS]}


def test_a_singular_finite_element_solver(tmp_path):
    simulators, path = list(map(Counted, SOLVERS)), tmp_path / "run.jsonl"
    run = partial(pn.integrate_multi_fidelity, simulators, POWER, recheck=0, **MESHES)
    result = run(budget=100, path=path, progress=False)
    truth = quad(exact_compliance, 0.2, 0.4)[0] / 0.2
    finest = SOLVERS[-1](POWER.sample(64, 0, "sobol")).mean() - truth
    assert covers(result, truth) and abs(result.mean - truth) < 0.3 * abs(finest)
    assert result.diagnostics["order_interval"][0] < 0.7 < result.diagnostics["order_interval"][1]

    result.save(tmp_path / "limit.json")
    for again in (pn.load(tmp_path / "limit.json"), pn.Study(POWER, path=path, **MESHES).result()):
        assert_close(again.interval(), result.interval())
    longer = run(budget=120, resume=result, progress=False)
    assert sum(len(f.X) for f in simulators) == len(longer.X) > len(result.X)


def test_a_quantity_of_the_limit():
    def margins(h, X):
        return torch.cat([3 - X + 2 * h * (2 + X.sin()), 9 + X + h * X.cos()], -1)

    simulators = [partial(margins, h) for h in STEPS]
    failure = Q.Probability(below=0, transform=lambda Y: Y.amin(-1))
    options = {"costs": [1, 2, 4], "step_sizes": STEPS, "progress": False}
    result = pn.propagate(simulators, pn.Gaussian(0, 1), failure, 56, **options)
    assert covers(result, 1.35e-3) and result.mean.item() == pytest.approx(1.35e-3, 0.05)


def test_tables_are_saved_with_their_steps_and_give_no_gradient(tmp_path):
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    result = limit(lambda x, h: scale * x * h if h == STEPS[-1] else x * h)
    result.save(tmp_path / "limit.json")
    assert_close(pn.load(tmp_path / "limit.json").mean, result.mean.detach())
    with pytest.raises(RuntimeError, match="no whole gradient"):
        result.mean.backward()


def test_on_a_half_line():
    simulators = [lambda X, h=h: (1 + h * h * X) * (-X).exp() for h in STEPS]
    result = pn.integrate_multi_fidelity(
        simulators, pn.Lebesgue(0, math.inf), [1, 2, 4], 70, step_sizes=STEPS, progress=False
    )
    assert covers(result, 1) and abs(result.mean - 1) < 0.3 * 0.05**2


def test_a_tolerance_that_needs_a_finer_mesh_ends_a_run_without_a_budget():
    study = pn.Study(LINE, rtol=1e-6, costs=[1, 2, 4], step_sizes=STEPS)
    result = study.run([lambda X, h=h: (X + h).exp() for h in STEPS], progress=False)
    assert covers(result, EXACT) and not result.converged and len(result.X) < 200


@pytest.mark.parametrize(
    "steps, budget, message",
    [
        ([4, 8, 16], 50, "pass 1 / n"),
        ([2, 1, 1], 50, "must fall"),
        ([2, 1, 0], 50, "3 positive"),
        ([2, 1], 50, "3 positive"),
        (STEPS, 13, "two runs of each"),
    ],
)
def test_bad_steps_are_refused_before_any_evaluation(steps, budget, message):
    with pytest.raises(ValueError, match=message):
        pn.integrate_multi_fidelity([pytest.fail] * 3, LINE, [1, 2, 4], budget, step_sizes=steps)


def test_steps_need_several_levels():
    with pytest.raises(ValueError, match="give their costs"):
        pn.Study(LINE, 10, step_sizes=STEPS)
    with pytest.raises(ValueError, match="at least two"):
        pn.integrate_multi_fidelity_data([(GRID, GRID)], LINE, step_sizes=[1])
