"""The pictures of results show the numbers of the results."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import pn_torch as pn

plt.switch_backend("Agg")


def run(measure, n):
    X = measure.sample(n, seed=0, method="sobol")
    return pn.integrate_data(X, X[:, 0].exp(), measure)


@pytest.mark.parametrize(
    "measure",
    [pn.Gaussian(0, 1), pn.Uniform([0, 0], 1), pn.UniformSphere(3), pn.Uniform([0] * 4, 1)],
)
def test_posterior(measure):
    result = run(measure, 8)
    x, density = pn.plotting.posterior(result, measure).axes[1].lines[0].get_data()
    assert density.sum() * (x[1] - x[0]) == pytest.approx(1, abs=0.01)
    assert x[density.argmax()] == pytest.approx(result.mean.item(), abs=x[1] - x[0])
    plt.close()


def test_convergence_and_calibration():
    results, truth = [run(pn.Uniform(0, 1), n) for n in (4, 8)], np.e - 1
    errors = pn.plotting.convergence(results, truth).lines[1].get_ydata()
    assert list(errors) == [abs(result.mean.item() - truth) for result in results]
    assert pn.plotting.calibration(results, [truth, 100]).lines[1].get_ydata()[-1] == 0.5
    assert (np.diff(pn.plotting.calibration(results[1]).lines[1].get_ydata()) >= 0).all()
    plt.close("all")
