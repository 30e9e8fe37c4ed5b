"""The optimisers that fits and designs share."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pn_torch.optimize import minimize, newton

START = torch.tensor([[-1.2, 1.0]], dtype=torch.float64)


def rosenbrock(x):
    return (100 * (x[:, 1] - x[:, 0] ** 2) ** 2 + (1 - x[:, 0]) ** 2).sum()


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_scale_of_the_loss_does_not_matter(scale):
    found = minimize(lambda x: scale * rosenbrock(x), START, 200, tolerance=1e-14 * scale)
    assert_close(found.point, torch.ones_like(START), rtol=0, atol=1e-5)


def test_bounds_hold():
    found = minimize(rosenbrock, START, 200, bounds=(-2, [0.5, 2]), first_step=0.1)
    assert found.point[0].tolist() == pytest.approx([0.5, 0.25], abs=1e-4)


def test_the_search_steps_back_from_nan():
    found = minimize(lambda x: (x - x.log()).sum(), START.abs() * 3, 60, first_step=10)
    assert found.value == pytest.approx(2, abs=1e-6)


def test_a_loss_without_a_gradient_stays_at_its_start():
    assert minimize(lambda x: x.detach().sum(), START, 10).point.equal(START)


@dataclass
class Bowl:
    """x^T A x / 2 - x_0, whose stand-in for the Hessian A is wrong by a factor."""

    theta: np.ndarray
    factor: float = 1.0
    A = np.array([[2.0, 1.5], [1.5, 2.0]])

    @property
    def loss(self):
        return self.theta @ self.A @ self.theta / 2 - self.theta[0]

    def derivatives(self):
        return self.A @ self.theta - [1, 0], self.factor * self.A


FREE = [np.full(2, -np.inf), np.full(2, np.inf)]


@pytest.mark.parametrize("factor", [0.02, 1.0, 50.0])
def test_newton_corrects_a_wrong_curvature(factor):
    found = newton(lambda x: Bowl(x, factor), Bowl(np.array([5.0, 4.0]), factor), 20, FREE, 1e-9)
    np.testing.assert_allclose(found.theta, np.linalg.solve(Bowl.A, [1, 0]), atol=1e-2)


def test_newton_moves_along_a_limit():
    found = newton(Bowl, Bowl(np.array([3.0, 1.0])), 20, [np.array([-9.0, 0.0]), FREE[1]], 1e-12)
    np.testing.assert_allclose(found.theta, [0.5, 0.0], atol=1e-3)


def test_newton_steps_back_from_where_there_is_no_loss():
    found = newton(lambda x: Bowl(x) if x[0] < 0.5 else None, Bowl(np.zeros(2)), 20, FREE, 1e-3)
    assert 0.4 < found.theta[0] < 0.5
