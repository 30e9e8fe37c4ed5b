"""Lattices, the shift-invariant kernel and the FFT solver, against series and the dense solver."""

import copy
import math

import pytest
import torch
from botorch import fit_gpytorch_mll
from gpytorch import ExactMarginalLogLikelihood
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean, ZeroMean
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.kernels import ShiftInvariantKernel
from pn_torch.measures.lattice import generator, periodize

SQUARE = pn.Uniform([0, 0], 1)


def kernel(order=2):
    base = ShiftInvariantKernel(order, ard_num_dims=2).double()
    base.weights = [0.7, 0.2]
    return ScaleKernel(base).double()


def constant():
    mean = ConstantMean().double()
    mean.constant = 1.5
    return mean


def lattice(n):
    """A shifted lattice of any size, shuffled."""
    k = torch.randperm(n).double()
    return (torch.stack([k * 5, k], -1) / n + torch.tensor([0.3, 0.85])) % 1


def twins(n=32, outputs=1, mean=lambda: None, Yvar=None):
    X, Y = lattice(n), 2 + torch.randn(n, outputs, dtype=torch.float64)
    return [gp(X, Y, Yvar, kernel(), mean()) for gp in (pn.LatticeGP, pn.FunctionalGP)]


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_kernel_is_its_fourier_series(order):
    X, h = 3 * SQUARE.sample(5, seed=0) - 1, torch.arange(1, 20_001).double()
    waves = 2 * (2 * math.pi * (X[:2, None] - X[2:])[..., None] * h).cos() @ h ** (-2 * order)
    series = (1 + X.new_tensor([0.7, 0.2]) * waves).prod(-1)
    assert_close(kernel(order).base_kernel(X[:2], X[2:]).to_dense(), series, rtol=0, atol=1e-6)


def test_derivatives_of_the_kernel_against_differences():
    X, step = SQUARE.sample(3, seed=1), torch.tensor([[1e-5, 0]], dtype=torch.float64)
    prior = pn.FunctionalGP(X[:0], X[:0, 0], covar_module=kernel(3), mean_module=ZeroMean())
    slopes = (
        pn.operators.Partial(0).at(X),
        (pn.Evaluation(X + step) - pn.Evaluation(X - step)) / 2e-5,
    )
    box = pn.Integral(pn.Uniform([0.1, 0.2], [0.5, 1.4]))
    exact, rough = (prior.posterior_of(pn.Functional.stack(f, box)).covariance for f in slopes)
    assert_close(exact, rough, rtol=1e-4, atol=1e-4)


def test_each_power_of_two_is_a_lattice_that_extends_the_last():
    X = pn.Uniform([0] * 5, 1).sample(256, seed=3, method="lattice")
    assert X[:100].equal(pn.Uniform([0] * 5, 1).sample(100, seed=3, method="lattice"))
    for n in (2, 16, 256):
        steps = ((X[:n] - X[0]) * n).round().long() % n
        expected = {tuple(k * z % n for z in generator(5)) for k in range(n)}
        assert set(map(tuple, steps.tolist())) == expected


@pytest.mark.parametrize("dim", [2, 3, 4, 10])
def test_the_generator_beats_a_typical_random_one(dim):
    own, k = ShiftInvariantKernel(1).double(), torch.arange(4096).double()
    own.weights = 0.1
    vectors = torch.cat([torch.tensor([generator(dim)]), 2 * torch.randint(2048, (20, dim)) + 1])
    points = vectors[:, None] * k[:, None] / 4096 % 1
    errors = own.forward(points, points[:, :1], diag=True).mean(-1) - 1
    assert errors[0] < errors[1:].median()


@pytest.mark.parametrize("dim", [1, 3])
def test_the_periodising_transform_keeps_the_integral(dim):
    U, jacobian = periodize(pn.Uniform([0] * dim, 1).sample(2**14, seed=0, method="lattice"))
    mean = (jacobian * (U / dim).sum(-1).exp()).mean().item()
    exact = (dim * math.expm1(1 / dim)) ** dim
    assert mean == pytest.approx(exact, rel=1e-7)


@pytest.mark.parametrize(
    ("n", "outputs", "mean", "Yvar"),
    [
        (32, 1, lambda: None, None),
        (31, 3, lambda: None, 0.1),
        (30, 2, constant, None),
        (2, 1, ZeroMean, 0.5),
        (33, 2, lambda: pn.PolynomialMean(2), None),
    ],
)
def test_against_the_dense_solver(n, outputs, mean, Yvar):
    X = torch.rand(2, 3, 2, dtype=torch.float64)
    contrast = pn.Evaluation(X[0], output=0) - 2 * pn.Evaluation(X[1], output=outputs - 1)
    functionals = [
        pn.Integral(SQUARE),
        pn.Evaluation(X),
        pn.Functional.stack(pn.Integral(pn.Lebesgue([0.1, 0], [0.4, 2])), contrast),
        pn.operators.Partial(1).at(X[0]),
    ]
    fast, dense = twins(n, outputs, mean, Yvar)
    for functional in functionals:
        a, b = fast.posterior_of(functional), dense.posterior_of(functional)
        for name in ("mean", "variance", "covariance", "weights"):
            assert_close(getattr(a, name), getattr(b, name), rtol=1e-6, atol=1e-8)
    assert_close(fast.compute_custom_loss(), dense.compute_custom_loss(), rtol=1e-7, atol=0)


def test_leave_one_out_precisions_against_the_dense_solver():
    fast, dense = (model.process().solver for model in twins(Yvar=0.1))
    assert_close(fast.precision(), dense.precision())
    assert_close(fast.precision_diagonal(), dense.precision().diagonal())


def test_conditioning_further_and_its_gradients_against_the_dense_solver():
    X, Y = torch.rand(2, 2, dtype=torch.float64), torch.randn(2, 2, dtype=torch.float64)
    found = []
    for model in twins(outputs=2):
        model = copy.deepcopy(model.condition_on_observations(X, Y))
        x = torch.full((1, 2), 0.4, dtype=torch.float64, requires_grad=True)
        posterior, loss = model.posterior(x), model.compute_custom_loss()
        total = posterior.mean.sum() + posterior.variance.log().sum() + loss
        found.append([total, *torch.autograd.grad(total, [x, *model.parameters()])])
    assert_close(*found, rtol=1e-5, atol=1e-8)


def test_fitting_finds_the_input_that_matters():
    X = SQUARE.sample(1024, seed=0, method="lattice")
    model = pn.LatticeGP(X, (X[:, 0] - 0.5).square() * (1 + 0.01 * (2 * math.pi * X[:, 1]).sin()))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    first, second = model.covar_module.base_kernel.weights[0]
    assert first > 100 * second
    lower, upper = pn.integrate_model(model, SQUARE).interval(0.999)
    assert lower < 1 / 12 < upper < lower + 1e-3


def test_many_nodes_and_outputs():
    X, levels = SQUARE.sample(2**15, seed=0, method="lattice"), torch.arange(50).double()
    Y = (math.pi * X).sin().square().prod(-1, keepdim=True) * levels
    assert_close(pn.integrate_model(pn.LatticeGP(X, Y), SQUARE).mean, levels / 4)


def test_refusals_name_their_cause():
    X, y = SQUARE.sample(2**15, seed=0, method="lattice"), torch.zeros(2**15)
    moved = X[:64].clone()
    moved[40, 1] += 1e-6
    for nodes in (X[:48], moved, X[:1], SQUARE.sample(64, seed=0, method="sobol")):
        with pytest.raises(ValueError, match="not a whole rank-1 lattice"):
            pn.LatticeGP(nodes, y[: len(nodes)])
    with pytest.raises(ValueError, match="same for all values"):
        pn.LatticeGP(X, y, X[:, 0])
    with pytest.raises(ValueError, match="RBFKernel is not one"):
        pn.LatticeGP(X, y, covar_module=RBFKernel()).posterior_of(SQUARE)
    with pytest.raises(ValueError, match="at a time"):
        pn.LatticeGP(X, y).posterior(X)
