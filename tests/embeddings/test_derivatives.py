"""Covariances of derivatives, against mpmath, GPyTorch's gradient kernels and Gauss rules."""

import math
from itertools import product

import gpytorch.kernels as gk
import mpmath as mp
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.means import LinearMean

import pn_torch as pn
from pn_torch.embeddings import covariance
from pn_torch.kernels import ProductMaternKernel, RadialMaternKernel, StandardizedKernel
from pn_torch.operators import Gradient, Identity, Laplacian, Partial

SCALES = (0.75, 1.5)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def build(kind, *args, **parameters):
    kernel = kind(*args, ard_num_dims=2).double()
    parameters = {"lengthscale": SCALES, **parameters}
    return kernel.initialize(**{name: double(value) for name, value in parameters.items()})


def bessel(nu, r):
    """The Matérn kernel, from the finite series of its Bessel function."""
    p, r, fac = int(nu), mp.sqrt(2 * nu) * r, mp.factorial
    terms = (fac(p + i) / fac(i) / fac(p - i) * (2 * r) ** (p - i) for i in range(p + 1))
    return mp.exp(-r) * fac(p) / fac(2 * p) * sum(terms)


def radius(t):
    return mp.hypot(t[0] / SCALES[0], t[1] / SCALES[1])


def squared_exponential(t):
    return mp.exp(-(radius(t) ** 2) / 2)


def product_matern(nu):
    return lambda t: mp.fprod(bessel(nu, abs(tau) / s) for tau, s in zip(t, SCALES))


def periodic(t):
    return mp.exp(-2 * sum(mp.sin(mp.pi * tau / 2) ** 2 / s for tau, s in zip(t, SCALES)))


def periodic_kernel():
    return build(gk.PeriodicKernel, period_length=(2.0, 2.0))


# A kernel, its formula in x - y, and the highest order to try.
KERNELS = {
    "rbf": (lambda: build(gk.RBFKernel), squared_exponential, 3),
    "product 3/2": (lambda: build(ProductMaternKernel, 1.5), product_matern(1.5), 1),
    "product 5/2": (lambda: build(ProductMaternKernel, 2.5), product_matern(2.5), 2),
    "product 7/2": (lambda: build(ProductMaternKernel, 3.5), product_matern(3.5), 3),
    "radial 3/2": (lambda: build(gk.MaternKernel, 1.5), lambda t: bessel(1.5, radius(t)), 1),
    "radial 5/2": (lambda: build(gk.MaternKernel, 2.5), lambda t: bessel(2.5, radius(t)), 2),
    "radial 9/2": (lambda: build(RadialMaternKernel, 4.5), lambda t: bessel(4.5, radius(t)), 3),
    "radial 13/2": (lambda: build(RadialMaternKernel, 6.5), lambda t: bessel(6.5, radius(t)), 2),
    "product 13/2": (lambda: build(ProductMaternKernel, 6.5), product_matern(6.5), 2),
    "rq": (lambda: build(gk.RQKernel, alpha=2.0), lambda t: (1 + radius(t) ** 2 / 4) ** -2, 2),
    "periodic": (periodic_kernel, periodic, 2),
    "locally periodic": (
        lambda: periodic_kernel() * build(ProductMaternKernel, 2.5),
        lambda t: periodic(t) * product_matern(2.5)(t),
        2,
    ),
    "sum": (
        lambda: build(gk.RBFKernel) + build(ProductMaternKernel, 1.5),
        lambda t: squared_exponential(t) + product_matern(1.5)(t),
        1,
    ),
}


def derivative(inputs):
    return Partial(*inputs) if inputs else Identity()


@pytest.mark.parametrize("name", KERNELS)
def test_derivatives_match_mpmath_also_at_coincident_points(name):
    make, formula, top = KERNELS[name]
    kernel, y = make(), double([[0.25, -0.5]])
    X = y + double([[0.375, -0.625], [0.0, 0.0], [0.0, 0.5], [2.0**-30, 0.0]])
    sides = [s for s in [(), (0,), (1,), (0, 0), (0, 1), (1, 1, 1)] if len(s) <= top]
    known = {}
    for left, right in product(sides, sides):
        order = tuple((left + right).count(i) for i in range(2))
        if order not in known:
            with mp.workdps(30):
                slopes = (mp.diff(lambda *t: formula(t), t, order) for t in (X - y).tolist())
                known[order] = double([float(slope) for slope in slopes])
        found = covariance(kernel, derivative(left).at(X), derivative(right).at(y))
        expected = (-1) ** len(right) * known[order]
        torch.testing.assert_close(found[:, 0], expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("kind", [gk.MaternKernel, ProductMaternKernel])
@pytest.mark.parametrize("dim", [1, 3])
def test_the_slope_of_matern_5_2_has_variance_five_thirds(kind, dim):
    kernel = kind(2.5).double().initialize(lengthscale=double(1.0))
    prior = pn.FunctionalGP(torch.zeros(0, dim), [], covar_module=kernel)
    slope = prior.posterior_of(Partial(0).at(torch.zeros(2, dim)))
    torch.testing.assert_close(slope.covariance, double(5 / 3).expand(2, 2))


@pytest.mark.parametrize(
    "kernel, operator, name",
    [
        (ProductMaternKernel(0.5), Partial(0), "Matérn kernel with nu=0.5"),
        (ProductMaternKernel(1.5), Laplacian(), "Matérn kernel with nu=1.5"),
        (gk.ScaleKernel(ProductMaternKernel(2.5)), Laplacian() ** 2, "Matérn kernel with nu=2.5"),
        (gk.MaternKernel(1.5), Partial(0, 1), "Matérn kernel with nu=1.5"),
        (gk.RBFKernel() * ProductMaternKernel(1.5), Partial(1, 1), "Matérn kernel with nu=1.5"),
        (pn.kernels.BrownianKernel(), Partial(0), "BrownianKernel"),
        (gk.PiecewisePolynomialKernel(), Partial(0), "PiecewisePolynomialKernel"),
    ],
)
def test_an_operator_beyond_the_kernel_is_refused_by_name(kernel, operator, name):
    model = pn.FunctionalGP(torch.rand(3, 2), torch.rand(3), covar_module=kernel)
    with pytest.raises(ValueError, match=name):
        model.condition(operator.at([[0.5, 0.5]]), [1.0])
    with pytest.raises(ValueError, match=name):
        model.posterior_of(operator.at([[0.5, 0.5]])).mean  # noqa: B018


@pytest.mark.parametrize(
    "ours, theirs", [(gk.RBFKernel, gk.RBFKernelGrad), (gk.MaternKernel, gk.Matern52KernelGrad)]
)
def test_gradients_match_gpytorch(ours, theirs):
    X, Y = torch.rand(2, 4, 2, dtype=torch.float64)
    expected = build(theirs)(X, Y).to_dense().view(4, 3, 4, 3)
    found = covariance(build(ours), Gradient().at(X), Gradient().at(Y))
    torch.testing.assert_close(found.view(4, 2, 4, 2), expected[:, 1:, :, 1:])
    found = covariance(build(ours), pn.Evaluation(X), Gradient().at(Y))
    torch.testing.assert_close(found.view(4, 4, 2), expected[:, 0, :, 1:])


def gauss(lower, upper, cut, n=64):
    """A rule for the mean over an interval, with its nodes drawn in towards a cut."""
    nodes, weights = map(double, np.polynomial.legendre.leggauss(n))
    u, cut = (nodes + 1) / 2, min(max(cut, lower), upper)
    points = torch.cat([cut + (end - cut) * u**2 for end in (lower, upper)])
    return points, torch.cat([abs(end - cut) * u * weights for end in (lower, upper)])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("x", [[0.3, 0.6], [0.0, 2.0], [1.5, -1.0]])
@pytest.mark.parametrize("measure", ["box", "gaussian"])
def test_a_derivative_against_an_integral(name, x, measure):
    make, _, top = KERNELS[name]
    kernel, operator = make(), Partial(0) + 0.5 * Partial(*[1] * top)
    if measure == "box":
        measure, ends = pn.Lebesgue([0, -0.5], [1, 2]), [(0, 1), (-0.5, 2)]
    else:
        measure, ends = pn.Gaussian([0.5, 0], [[0.04, 0], [0, 0.09]]), [(-1, 2), (-2.2, 2.2)]
    (s, v), (t, w) = (gauss(*end, cut) for end, cut in zip(ends, x))
    points, weights = torch.cartesian_prod(s, t), torch.outer(v, w).flatten()
    if isinstance(measure, pn.Gaussian):
        law = torch.distributions.MultivariateNormal(measure.mean, measure.covariance)
        weights = weights * law.log_prob(points).exp()
    expected = covariance(kernel, operator.at([x]), pn.Evaluation(points)) @ weights
    found = covariance(kernel, operator.at([x]), pn.Integral(measure))
    torch.testing.assert_close(found[0], expected, rtol=1e-7, atol=1e-8)
    torch.testing.assert_close(covariance(kernel, pn.Integral(measure), operator.at([x])), found)


@pytest.mark.parametrize("name", ["rbf", "product 5/2", "radial 5/2", "rq", "periodic"])
def test_gradients_in_nodes_and_lengthscales(name):
    kernel, operator = KERNELS[name][0](), Laplacian() + Partial(0)
    del kernel.raw_lengthscale

    def gram(X, raw):
        kernel.raw_lengthscale = raw
        moved = covariance(kernel, Partial(0).at(X), pn.Evaluation(start))  # at coincident points
        return covariance(kernel, operator.at(X), operator.at(X)), moved

    start, raw = torch.rand(3, 2, dtype=torch.float64), double([[0.5, 1.0]])
    inputs = start.clone().requires_grad_(), raw.requires_grad_()
    assert torch.autograd.gradcheck(gram, inputs, fast_mode=True)


@pytest.mark.parametrize("kind", [gk.RBFKernel, ProductMaternKernel, gk.MaternKernel, gk.RQKernel])
def test_batches_variances_and_active_dims(kind):
    kernel = kind(batch_shape=torch.Size([2]), ard_num_dims=2, active_dims=(2, 0)).double()
    kernel.lengthscale = 0.5 + torch.rand(2, 1, 2, dtype=torch.float64)
    X = torch.rand(5, 1, 4, 3, dtype=torch.float64)
    found = covariance(kernel, Gradient().at(X), Gradient().at(X))
    torch.testing.assert_close(covariance(kernel, Gradient().at(X)), found.diagonal(0, -2, -1))
    single = kind(ard_num_dims=2).double().initialize(lengthscale=kernel.lengthscale[1])
    own = Gradient().at(X[3, 0][:, [2, 0]])
    found = found[3, 1].view(4, 3, 4, 3)
    torch.testing.assert_close(
        found[:, [2, 0]][..., [2, 0]].reshape(8, 8), covariance(single, own, own)
    )
    assert not found[:, 1].any()


def stencil(function, X, h=1e-4):
    """Central differences in each input of a function of ``n x d`` points: ``n x ... x d``."""
    steps = h * torch.eye(X.shape[-1], dtype=torch.float64)
    return torch.stack([(function(X + e) - function(X - e)) / (2 * h) for e in steps], dim=-1)


@pytest.mark.parametrize(
    "kernel",
    [
        gk.PolynomialKernel(3) + gk.LinearKernel(),
        gk.SpectralMixtureKernel(2, ard_num_dims=2),
        gk.RBFKernel(active_dims=[0]) * gk.MaternKernel(active_dims=[1]),
        StandardizedKernel(gk.RBFKernel(), pn.Gaussian([0, 1], [[1, 0.6], [0.6, 2]])),
        StandardizedKernel(gk.RBFKernel(), pn.Product(*[torch.distributions.Gamma(2.0, 1.0)] * 2)),
    ],
)
def test_other_kernels_by_differences(kernel):
    kernel, (X, Y) = kernel.double(), 0.5 + torch.rand(2, 3, 2, dtype=torch.float64)
    expected = stencil(lambda y: stencil(lambda x: kernel(x, y).to_dense(), X), Y)
    found = covariance(kernel, Gradient().at(X), Gradient().at(Y)).view(3, 2, 3, 2)
    torch.testing.assert_close(found.transpose(1, 2), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("outputs", [1, 2])
def test_derivatives_of_a_users_model_pass_through_its_transforms(outputs):
    bounds = double([[-10, 100], [30, 102]])
    X = pn.Uniform(*bounds).sample(12, seed=0)
    Y = 50 + 7 * torch.randn(12, outputs, dtype=torch.float64)
    mean = LinearMean(2, batch_shape=torch.Size([2] * (outputs - 1)))
    model = SingleTaskGP(X, Y, mean_module=mean, input_transform=Normalize(2, bounds=bounds))
    T, h = pn.Uniform(*bounds).sample(3, seed=1), 5e-3
    expected = stencil(lambda x: model.posterior(x).mean, T)
    found = pn.posterior_of(model, Gradient().at(T, output=[list(range(outputs))]))
    torch.testing.assert_close(found.mean.view(3, 2, outputs), expected.mT, rtol=1e-5, atol=1e-6)
    # The variance of a second derivative, from that of a second difference.
    line = T[0] + double([[0, -1], [0, 0], [0, 1]]) * h
    weights = double([1, -2, 1]) / h**2
    joint = model.posterior(line).distribution.covariance_matrix[:3, :3]
    variance = pn.posterior_of(model, Partial(1, 1).at(T[:1], output=0)).variance.item()
    assert math.isclose(variance, (weights @ joint @ weights).item(), rel_tol=5e-4)


@pytest.mark.parametrize(
    "kernel",
    [
        gk.PolynomialKernel(2.5),
        gk.RBFKernel(active_dims=[0, 0]),
        gk.ScaleKernel(gk.RBFKernel(ard_num_dims=3, active_dims=[1, 0, 1])),
        gk.LinearKernel(active_dims=[0, 0]) * gk.RBFKernel(active_dims=[1]),
    ],
)
def test_no_closed_form_is_claimed_where_it_does_not_hold(kernel):
    square, kernel = pn.Uniform([0, 0], [1, 1]), kernel.double()
    X, dense = square.sample(3, seed=0), square.sample(2**14, seed=0, method="sobol")
    assert pn.embedding_method(kernel, square) == "discretised"
    expected = kernel(X, dense).to_dense().mean(-1)
    torch.testing.assert_close(pn.kernel_mean(kernel, square, X), expected, rtol=3e-4, atol=0)


def test_an_input_that_is_read_twice_is_differentiated_twice():
    twice, once = gk.RBFKernel(active_dims=[0, 0]).double(), gk.RBFKernel(active_dims=[0]).double()
    once.lengthscale = twice.lengthscale / 2**0.5
    X = pn.Uniform([0, 0], [1, 1]).sample(3, seed=0)
    both = pn.Functional.stack(pn.Evaluation(X), Laplacian().at(X))
    torch.testing.assert_close(covariance(twice, both, both), covariance(once, both, both))
