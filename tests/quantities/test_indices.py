"""Sobol indices of pairs and of groups."""

import matplotlib.pyplot as plt
import pytest
import torch

import pn_torch as pn
from pn_torch.quantities import expansion

Q = pn.quantities
INPUTS = {"a": pn.Gaussian(0, 1), "x": pn.Gaussian([0, 0], 1), "b": pn.Gaussian(0, 1)}

# The terms' variances are 1, 4, 1 and 2.
PAIRS, VARIANCE = [4, 0, 0, 1, 0, 0], 8


def f(X):
    a, x, y, b = X.unbind(-1)
    return a + 2 * a * x + x * y + 2**0.5 * a * x * b


def check(result, truth, width):
    lower, upper = result.interval()
    truth = torch.as_tensor(truth).double() / VARIANCE
    assert ((result.mean - truth).abs() <= (upper - lower) + 1e-9).all()
    assert (upper - lower < 2 * width).all()


@pytest.fixture(scope="module")
def result():
    X = pn.as_measure(INPUTS).sample(48, 0, "sobol")
    return pn.integrate_data(X, f(X), INPUTS)


def test_pairs_come_in_the_order_of_combinations(result):
    found = result.estimate(Q.SobolIndices("second"))
    check(found, PAIRS, 0.02)
    assert found.labels[3] == "Second-order index of x[0] with x[1]"


def test_what_the_expansion_leaves_is_shared_among_pairs(result, monkeypatch):
    monkeypatch.setattr(expansion, "_ROUNDS", 0)
    check(result.estimate(Q.SobolIndices("second")), PAIRS, 0.2)


@pytest.mark.parametrize(
    ("kind", "groups", "truth"),
    [
        ("first", [["a", "x[0]"], "x", [-1]], [5, 1, 0]),
        ("total", {"place": "x", "rest": [3]}, [7, 2]),
        ("second", [[0, 3], "x"], [6]),
    ],
)
def test_groups_go_by_names_or_positions(result, kind, groups, truth, tmp_path):
    check(found := result.estimate(Q.SobolIndices(kind, groups=groups)), truth, 0.02)
    if isinstance(groups, dict):
        found.save(tmp_path / "indices.json")
        assert pn.load(tmp_path / "indices.json").labels[0] == "Total index of place"


def test_many_outputs_have_pairs_and_groups(result):
    many = pn.integrate_data(result.X, result.Y * torch.arange(1, 11), INPUTS)
    found = many.estimate([Q.SobolIndices("second"), Q.SobolIndices("first", [["a", "x"]])])
    check(found, torch.tensor([*PAIRS, 6]).repeat_interleave(10), 0.1)


def test_the_plot_shows_the_largest_pairs(result):
    ax = pn.plotting.sensitivity(result, pairs=2)
    ticks = [tick.get_text() for tick in ax.get_yticklabels()]
    assert ticks[:2] == ["x[0] with x[1]", "a with x[0]"] and ticks[2] == "x[1]"
    plt.close(ax.figure)


@pytest.mark.parametrize(
    ("kind", "groups", "message"),
    [
        ("total", [["a", "c"]], "'c', which is no input"),
        ("total", [[3]], "3, which is no input"),
        ("total", [["x[0]"]], "depend on each other, so a group must have all"),
        ("total", [[]], "must list some inputs"),
        ("second", [["a"], ["a", "x"]], "share no input"),
    ],
)
def test_bad_groups_are_refused_before_any_evaluation(kind, groups, message):
    inputs = {"a": pn.Uniform(0, 1), "x": pn.Gaussian([0, 0], [[1, 0.5], [0.5, 1]])}
    with pytest.raises(ValueError, match=message):
        pn.propagate(lambda X: 1 / 0, inputs, Q.SobolIndices(kind, groups))


def test_a_count_that_is_steep_in_one_corner_keeps_its_small_total_index():
    def f(X):
        return (3 * (2 + X[:, 2]) / (1.5 + X[:, 0] - 0.35 * X[:, 1])).round()

    engine = torch.quasirandom.SobolEngine(6, scramble=True, seed=1)
    A, B = (2 * engine.draw(2**16, dtype=torch.float64) - 1).chunk(2, -1)
    changes = torch.stack([f(B.where(swap, A)) - f(A) for swap in torch.eye(3).bool()])
    truth = changes.square().mean(-1) / 2 / f(A).var()
    X = 2 * torch.rand(60, 3, generator=torch.Generator().manual_seed(0)).double() - 1
    result = pn.integrate_data(X, f(X), pn.Uniform(-torch.ones(3), 1))
    lower, upper = result.estimate(Q.SobolIndices("total")).interval()
    assert ((lower < truth) & (truth < upper)).all()
