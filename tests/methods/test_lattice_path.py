"""``integrate`` at large budgets. Most tests leave the dense nodes early, to be quick."""

import math
import pickle

import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.measures.lattice import lattice_positions
from pn_torch.methods.dense.strategy import Inference, Integration
from pn_torch.methods.lattice import WithLattices
from pn_torch.methods.lattice.sequences import Lattices, Net
from pn_torch.test_functions import genz, keister

LINE, SQUARE = pn.Uniform(0, 1), pn.Uniform([0, 0], 1)
SWITCH = 64


def study(measure, budget, seed=0, path=None, families=None, **tolerance):
    dense = Integration(pn.as_measure(measure), seed, bool(tolerance), Inference(families=families))
    return pn.Study(WithLattices(dense, SWITCH), budget, path, **tolerance)


def integrate(f, measure, budget, **options):
    return study(measure, budget, **options).run(f, progress=False)


def covers(result, truth):
    lower, upper = result.interval(0.95)
    return bool(((lower <= truth) & (truth <= upper)).all())


def smooth(X):
    return X.sum(-1).exp()


def test_defaults_have_no_jump_between_4096_and_4097_and_then_improve():
    problem, earlier, errors = genz("gaussian", 4), None, []
    for budget in (4096, 4097, 2**16):
        earlier = pn.integrate(problem, problem.measure, budget, resume=earlier, progress=False)
        assert len(earlier.X) == budget and covers(earlier, problem.integral)
        errors.append(earlier.stddev.item() / problem.integral)
    assert errors[0] < 1e-7 and 0.3 < errors[1] / errors[0] < 3 and errors[2] < 5e-9


def test_a_budget_is_spent_whole_and_the_result_says_how():
    result = integrate(smooth, pn.Lebesgue([0, 0], 2), 3000)
    assert len(result.X.unique(dim=0)) == 3000
    assert result.diagnostics["lattice_sizes"] == [1024, 512, 512, 512, 256, 64]
    assert result.method == "a dense fit on 120 nodes and 6 lattices of 64 to 1,024"
    assert covers(result, math.expm1(2) ** 2) and result.stddev < 1e-5
    assert result.model_variance <= result.variance


@pytest.mark.parametrize("n", [256, 700, 1472, 2048])
def test_the_parts_of_the_sequence_are_whole_lattices(n, monkeypatch):
    monkeypatch.setattr("pn_torch.methods.lattice.sequences.periodize", lambda T: (T, T[:, 0]))
    X, lattices = Lattices(SQUARE, 0).first(n).X, Lattices(SQUARE, 0).blocks(n)
    assert torch.cat(lattices).sort().values.equal(torch.arange(n // 64 * 64))
    assert all(len(lattice_positions(X[rows])) == len(rows) for rows in lattices)


@pytest.mark.parametrize(
    ("kind", "problem"),
    [(Lattices, genz("discontinuous", 2)), (Lattices, keister(3)), (Net, genz("discontinuous", 2))]
    + [(Net, genz("continuous", 6)), (Net, genz("product peak", 20)), (Net, keister(9))],
)
def test_the_rule_is_honest_and_not_far_too_wide(kind, problem):
    z = []
    for sequence in (kind(problem.measure, seed) for seed in range(8)):
        X, jacobian = sequence.first(1536)
        Y = problem(X).unsqueeze(-1) / problem.integral
        rule = sequence.rule(Y, jacobian, sequence.blocks(1536))
        z.append((rule.mean - 1) / rule.spread.sqrt())
    assert 0.05 < torch.cat(z).square().mean().sqrt() < 1.3


@pytest.mark.parametrize("kind", [Net, Lattices])
def test_on_white_noise_each_estimate_of_the_error_is_unbiased(kind):
    sequence, Y = kind(pn.Uniform([0] * 4, 1), 0), torch.randn(1280, 2000, dtype=torch.float64)
    rule = sequence.rule(Y, torch.ones_like(Y[:, 0]), sequence.blocks(1280))
    actual = rule.mean.square().mean().item()
    assert actual == pytest.approx(1 / 1280, rel=0.25)
    assert rule.scatter.square().sum(0).mean().item() == pytest.approx(actual, rel=0.2)
    if kind is Lattices:
        assert rule.model_error.square().sum(0).mean().item() == pytest.approx(actual, rel=0.4)


def test_the_control_variate_beats_the_net_alone():
    cube, f = pn.Uniform([0] * 6, 1), lambda X: X.sum(-1).sub(3).cos()
    result = pn.Study(WithLattices(Integration(cube), 256), 2048).run(f, progress=False)
    truth = (2 * math.sin(0.5)) ** 6
    sobol = [f(cube.sample(2048, seed, "sobol")).mean().item() - truth for seed in range(8)]
    assert result.diagnostics["control_variate"].all() and covers(result, truth)
    assert abs(result.mean - truth) < torch.tensor(sobol).square().mean().sqrt() / 3


@pytest.mark.parametrize("problem", [genz("discontinuous", 3, 5), genz("continuous", 24, 5)])
def test_jumps_and_many_inputs_get_a_whole_net_and_keep_up_with_sobol(problem):
    result = integrate(problem, problem.measure, 4096)
    assert result.method.endswith("a scrambled net of 4,096") and covers(result, problem.integral)
    means = [problem(problem.measure.sample(4096, seed, "sobol")).mean() for seed in range(16)]
    assert abs(result.mean - problem.integral) < 2.5 * torch.stack(means).std()


def test_steps_that_the_control_variate_has_placed_keep_their_doubt():
    for seed in range(3):
        assert covers(integrate(lambda X: (5 * X + 0.58).floor(), LINE, 512, seed=seed), 2.58)


def test_a_large_budget_still_pins_down_a_jump_on_a_line():
    result = pn.integrate(lambda X: X.exp() * (X > 0.37), LINE, 4096, progress=False)
    assert covers(result, math.e - math.exp(0.37))
    assert result.stddev < 0.1 / 4096  # a net alone places the jump to 1 / 4,096


def test_a_peak_that_the_dense_fit_missed_overrules_it():
    result = integrate(lambda X: X[:, 0] + ((X - 0.4).abs() < 0.02).all(-1), SQUARE, 2080)
    assert (result.Y[:SWITCH] < 1).all() and covers(result, 0.5016)
    assert result.diagnostics["dense_share"] < 0.9


@pytest.mark.parametrize(
    ("f", "measure", "truth", "width"),
    [
        (lambda X: (X - 1000).log(), pn.Uniform(1000, 1001), -1, 1e-6),
        (lambda X: X.sum(-1), pn.Product(scipy.stats.lognorm(1), LINE), 0.5 + math.e**0.5, 1e-3),
        (lambda X: X[:, 2].relu(), pn.UniformSphere(3), 0.25, 1e-3),
        (lambda X: X**2, pn.Mixture([1, 3], [pn.Gaussian(-2, 1), LINE]), 1.5, 0.05),
        (lambda X: X.prod(-1).sqrt() ** 2, pn.Product(*[scipy.stats.poisson(90)] * 2), 8100, 1),
    ],
)
def test_other_measures(f, measure, truth, width):
    result = integrate(f, measure, 1056)
    assert covers(result, truth) and result.stddev < width
    assert len(result.X.unique(dim=0)) == len(result.X) <= 1056


def test_nodes_that_crowd_at_a_singularity_keep_their_own_values():
    run = study(LINE, 2**14, rtol=0)
    result = run.run(lambda X: X ** (-1 / 3), progress=False)
    assert result.mean.item() == pytest.approx(1.5, rel=5e-10) and covers(result, 1.5)


def test_an_empirical_measure_that_fits_in_the_budget_is_summed():
    points, weights = torch.randn(400, 2, dtype=torch.float64), torch.rand(400).double()
    result = integrate(smooth, pn.Empirical(points, weights), 1000)
    assert len(result.X) == 400 and result.stddev < 1e-13
    assert_close(result.mean[0], weights @ smooth(points) / weights.sum())
    assert_close(result.weights @ result.Y.flatten(), result.mean)
    drawn = integrate(lambda X: X[:, 0], pn.Empirical(points, sampling_error=True), 1000)
    assert 0.4 < drawn.stddev / (points[:, 0].std() / 20) < 2.5


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_the_units_of_the_values_do_not_matter(scale, offset):
    def kink(X):
        return (X[:, 0] - 0.3).abs() * X[:, 1]

    plain, other = (
        integrate(lambda X, a=a, b=b: a * kink(X) + b, SQUARE, 544)
        for a, b in ((1, 0), (scale, offset))
    )
    assert_close((other.mean - offset) / scale, plain.mean, rtol=0, atol=0.1 * plain.stddev.item())
    assert_close(other.stddev / scale, plain.stddev, rtol=0.1, atol=0)


def test_several_outputs_have_their_own_errors_and_a_covariance():
    def f(X):
        step = (X.sum(-1) < 1).double()
        return torch.stack([smooth(X), step, -2 * step, torch.ones_like(step)], -1)

    result = pickle.loads(pickle.dumps(integrate(f, SQUARE, 1100)))
    assert covers(result, torch.tensor([(math.e - 1) ** 2, 0.5, -1, 1], dtype=torch.float64))
    assert result.stddev[0] < 1e-5 < result.stddev[1] < 0.05 and result.stddev[3].isinf()
    assert_close(result.covariance.diagonal(), result.variance)
    assert_close(result.covariance[1, 2], -2 * result.variance[1], rtol=0.02, atol=0)
    assert_close(result.weights @ result.Y.flatten(), result.mean)


def test_a_run_stops_at_its_tolerance_and_resumes_from_its_journal(tmp_path):
    path, truth = tmp_path / "run.jsonl", (math.e - 1) ** 2
    # A polynomial would meet the tolerance before any lattice.
    options = {"path": path, "rtol": 1e-9, "families": pn.families.Stationary}
    first = study(SQUARE, 400, **options).run(smooth, batch_size=512)
    assert not first.converged
    result = study(SQUARE, 10**6, **options).run(smooth, batch_size=512)
    assert result.converged and result.X[:400].equal(first.X)
    sizes = result.diagnostics["lattice_sizes"]
    assert sizes == [sizes[0]] * 4 and len(result.X) < 10**5
    assert result.mean.item() == pytest.approx(truth, rel=1e-9)


def test_failed_and_pending_nodes_leave_the_interval_honest():
    run, truth = study(SQUARE, 1056), (math.e - 1) ** 2
    for trial in run.ask(1056)[:900]:
        if trial.x[0] > 0.99:
            run.fail(trial.id)
        else:
            run.tell(trial.id, smooth(trial.x))
    result = run.result()
    assert result.diagnostics["lattice_sizes"] == [512, 256, 128]
    elsewhere = result.variance * (1 - result.diagnostics["errors"]["failures"])
    assert covers(result, truth) and elsewhere.sqrt() < 1e-3 and result.stddev < 0.05
    assert_close(result.weights @ result.Y.flatten(), result.mean)


def test_a_divergent_integral_stays_unknown():
    result = integrate(lambda X: 1 / X, LINE, 1088)
    assert result.stddev.isinf() and any("divergent" in flag for flag in result.flags)


def test_a_rare_event_is_flagged():
    result = integrate(lambda X: (X.sum(-1) > 6.5).double(), pn.Gaussian([0] * 5, 1), 2080)
    assert any("rare event" in flag for flag in result.flags)


def test_a_budget_beyond_memory_is_refused_before_any_evaluation():
    with pytest.raises(ValueError, match="budget is too large"):
        pn.integrate(pytest.fail, SQUARE, 10**9)
