"""The table and the pictures of a result, with names in them."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pn_torch as pn

plt.switch_backend("Agg")

NAMES = ["<b>load</b> & co", "cost $ in $\\frac"]


@pytest.fixture(scope="module")
def result():
    """The outputs are N(0, 25) and N(2, 1). The names come from the tables."""
    X = pd.DataFrame(pn.Gaussian([0, 0], 1).sample(16, 0, "sobol").numpy(), columns=NAMES)
    Y = pd.DataFrame({"<i>sag": 3 * X[NAMES[0]] - 4 * X[NAMES[1]], "$x^$": 2 + X[NAMES[0]]})
    return pn.integrate_data(X, Y, pn.Gaussian([0, 0], 1))


def test_names_reach_results(result):
    assert result.names == tuple(NAMES) and result.outputs == ("<i>sag", "$x^$")
    assert "Integral ($x^$): " in repr(result)
    assert "Value 0 (<i>sag): 3.0" in repr(result.predict({NAMES[1]: [0], NAMES[0]: [1.001]}))


def test_summary(result):
    summary = result.summary(pn.quantities.Probability(above=3), level=0.9)
    table = pd.DataFrame(summary.rows).set_index(["output", "quantity", "input"]).estimate
    assert table["<i>sag", "Standard deviation", ""] == pytest.approx(5, abs=0.01)
    assert table["<i>sag", "Total index", NAMES[1]] == pytest.approx(0.64, abs=0.002)
    assert table["$x^$", "95% quantile", ""] == pytest.approx(3.645, abs=0.01)
    assert table["$x^$", "Probability above 3", ""] == pytest.approx(0.1587, abs=0.002)
    text, page = repr(summary), summary._repr_html_()
    assert "Distribution of <i>sag" in text and "90% interval" in text
    assert text.index(NAMES[1]) < text.index(NAMES[0])  # the larger share comes first
    assert "&lt;b&gt;load&lt;/b&gt; &amp; co" in page and "<b>" not in page and "<i>" not in page


def test_dependent_inputs_have_a_summary_without_indices():
    measure = pn.Gaussian([0, 0], [[1, 0.5], [0.5, 1]])
    X = measure.sample(8, seed=0)
    summary = pn.integrate_data(X, X.sum(-1), measure).summary()
    assert len(summary.rows) == 5 and "no Sobol indices" in repr(summary)


def test_plots(result):
    x, below = pn.plotting.distribution(result, "$x^$").lines[0].get_data()
    assert below == pytest.approx(stats.norm.cdf(x, 2), abs=0.005)
    density, edges, _ = pn.plotting.distribution(result, cumulative=False).patches[0].get_data()
    assert density * np.diff(edges) == pytest.approx(
        np.diff(stats.norm.cdf(edges, 0, 5)), abs=0.005
    )
    ax = pn.plotting.sensitivity(result)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([0.36, 0.64] * 2, abs=0.002)
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES
    assert pn.plotting.posterior(result, result.measure).axes[0].get_ylabel() == NAMES[1]
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()  # as mathematics, the names would not parse
    plt.close("all")
    with pytest.raises(ValueError, match="does not exist"):
        pn.plotting.sensitivity(result, "sag")


def test_outputs_of_levels_are_matched_by_label():
    x = np.linspace(0, 1, 6)
    levels = [(x, pd.DataFrame({"b": 2 * x, "a": x})), (x, pd.DataFrame({"a": x, "b": 10 * x}))]
    result = pn.integrate_multilevel(levels, pn.Uniform(0, 1))
    assert result.outputs == ("a", "b") and result.mean.tolist() == pytest.approx([1, 6], abs=0.01)


def test_names_reach_trials_and_messages():
    inputs = {"load": stats.uniform(1, 1), "span": stats.uniform(5, 1)}
    study = pn.Study(inputs, budget=4)
    trial, *others = study.ask(4)
    assert trial.inputs == dict(zip(inputs, trial.x.tolist()))
    study.fail(trial.id)
    with pytest.raises(ValueError, match=r"x = \{'load': 1\.\d+, 'span': 5\."):
        study.run(lambda X: X[:, 0] * np.nan)
    for other in others:
        study.tell(other.id, other.x.sum())
    assert "failed, with load = 1." in study.result().flags[-1]
