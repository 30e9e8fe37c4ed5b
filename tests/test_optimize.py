"""The optimiser that every fit and design shares."""

import pytest
import torch
from torch.testing import assert_close

from pn_torch.optimize import minimize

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
