"""The convergence rates of the slides' theorems."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel

import pn_torch as pn

UNIT, SIZES = pn.Uniform(0, 1), (32, 64, 128)


def grid(n):
    return torch.linspace(0, 1, n, dtype=torch.float64)


def slope(errors, sizes=SIZES):
    return np.polyfit(np.log(sizes), np.log([error.item() for error in errors]), 1)[0]


def worst_case_error(kernel, measure, X):
    model = pn.FunctionalGP(X, torch.zeros(len(X)), covar_module=kernel)
    return pn.integrate_model(model, measure).worst_case_error


def test_the_rate_on_the_sphere():
    sphere, kernel = pn.UniformSphere(3), pn.kernels.SphereSobolevKernel()
    errors = [worst_case_error(kernel, sphere, sphere.sample(n, method="fibonacci")) for n in SIZES]
    assert slope(errors) == pytest.approx(-0.75, abs=0.02)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_rates_for_one_output_and_several(nu):
    kernel, B = pn.kernels.ProductMaternKernel(nu), [[1, 0.5], [0.5, 4]]
    errors = [worst_case_error(kernel, UNIT, grid(n)) for n in SIZES]
    # The rate is nu + 1/2. The ends of the interval add a term that falls half an order faster.
    assert -nu - 1 < slope(errors) <= -nu - 0.5
    joint = pn.KroneckerGP(grid(32), torch.zeros(32, 2), task_covariance=B, covar_module=kernel)
    assert pn.integrate_model(joint, UNIT).stddev[1].item() == pytest.approx(2 * errors[0].item())


def test_rbf_is_faster_than_any_power():
    kernel = RBFKernel()
    kernel.lengthscale = 0.15
    errors = [worst_case_error(kernel, UNIT, grid(n)) for n in (4, 8, 16)]
    assert slope(errors[1:], (8, 16)) < 1.5 * slope(errors[:2], (4, 8)) < 0


def test_a_kernel_that_is_too_smooth_gives_the_integrands_rate():
    # The error of a kink at a random place falls as n^-2, whatever the kernel's own rate.
    kinks, kernel = UNIT.sample(64, seed=0).mT, pn.kernels.ProductMaternKernel(2.5)
    errors = []
    for n in SIZES:
        model = pn.FunctionalGP(grid(n), grid(n), covar_module=kernel)
        estimates = pn.integrate_model(model, UNIT).weights @ (grid(n)[:, None] - kinks).abs()
        errors.append((estimates - (kinks**2 - kinks + 0.5)).square().mean().sqrt())
    assert slope(errors) == pytest.approx(-2, abs=0.2)
