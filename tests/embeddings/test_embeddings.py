"""Embeddings against high-precision references, Gauss rules and finite differences."""

import json
import math
from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.stats
import torch
import torch.distributions as td
from gauss_rules import MEASURES, box, legendre, tensor
from gpytorch import kernels as gk
from scipy.integrate import quad
from torch.autograd import gradcheck

import pn_torch as pn
from pn_torch.embeddings import registered_kernels
from pn_torch.kernels import (
    BrownianKernel,
    ProductMaternKernel,
    ShiftInvariantKernel,
    SphereRBFKernel,
    SphereSobolevKernel,
    StandardizedKernel,
)
from pn_torch.models.hyperparameters import log_scale

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "embeddings.json").read_text())


def make(kernel, **parameters):
    kernel = kernel.double()
    for name, value in parameters.items():
        setattr(kernel, name, tensor(value))
    return kernel


@pytest.mark.parametrize(
    "row", REFERENCE, ids=lambda r: f"{r['kernel']} {r['lengthscale']} {r['measure']}"
)
def test_reference_values(row):
    d = len(row["lengthscale"])
    if row["kernel"].startswith("matern"):
        kernels = [gk.MaternKernel(int(row["kernel"][6]) / 2, ard_num_dims=d)]
        kernels += [ProductMaternKernel(kernels[0].nu)] * (d == 1)
    else:
        rq = make(gk.RQKernel(ard_num_dims=d), alpha=2.0)
        kernels = [gk.RBFKernel(ard_num_dims=d) if row["kernel"] == "rbf" else rq]
    measure = pn.Gaussian(0, 1) if "normal" in row["measure"] else pn.Uniform([0] * d, 1)
    for kernel in kernels:
        # Softplus loses digits for lengthscales just above 20.
        kernel.register_constraint("raw_lengthscale", log_scale())
        make(kernel, lengthscale=row["lengthscale"])
        mean, variance = (
            pn.kernel_mean(kernel, measure, row["x"]),
            pn.kernel_variance(kernel, measure),
        )
        torch.testing.assert_close(mean, tensor(row["kernel_mean"]), rtol=1e-10, atol=1e-20)
        assert variance.item() == pytest.approx(row["kernel_variance"], rel=1e-10, abs=0)


@pytest.mark.parametrize("lengthscale", [1e-6, 1e-2, 0.4, 1e6])
@pytest.mark.parametrize("gaussian", [False, True])
def test_matern_seven_halves_against_mpmath(lengthscale, gaussian):
    kernel = make(ProductMaternKernel(3.5), lengthscale=lengthscale)
    unit = kernel.lengthscale.item() / math.sqrt(7)
    measure = pn.Gaussian(0.3, 4.0) if gaussian else pn.Uniform(-1, 2)

    def profile(tau):
        r = abs(tau) / unit
        return (1 + r + 2 * r**2 / 5 + r**3 / 15) * mpmath.exp(-r)

    for x in (-1.0, 0.7, 2.0 + min(lengthscale, 1)):
        lower, upper = (-25 - x, 25 - x) if gaussian else (-1 - x, 2 - x)
        cuts = [c for c in unit * np.array([-80, -8, 0, 8, 80]) if lower < c < upper]
        density = (lambda t, x=x: mpmath.npdf(t + x, 0.3, 2)) if gaussian else (lambda t: 1 / 3)
        exact = mpmath.quad(lambda t, p=density: profile(t) * p(t), [lower, *cuts, upper])
        assert pn.kernel_mean(kernel, measure, [x]).item() == pytest.approx(
            float(exact), rel=1e-9, abs=0
        )


def spectral():
    kernel = gk.SpectralMixtureKernel(2, ard_num_dims=2).double()
    kernel.mixture_means = tensor([[[0.3, 0.1]], [[0.7, 0.4]]])
    kernel.mixture_scales = tensor([[[0.1, 0.2]], [[0.3, 0.05]]])
    return kernel


def ard(kernel_type, *args):
    return make(kernel_type(*args, ard_num_dims=2), lengthscale=[0.8, 1.7])


# One kernel on R^2 for each registered class.
KERNELS = {
    "RBFKernel": lambda: ard(gk.RBFKernel),
    "ProductMaternKernel": lambda: ard(ProductMaternKernel, 3.5),
    "MaternKernel": lambda: ard(gk.MaternKernel, 2.5),
    "RadialMaternKernel": lambda: ard(pn.kernels.RadialMaternKernel, 6.5),
    "RQKernel": lambda: make(ard(gk.RQKernel), alpha=0.4),
    "BrownianKernel": BrownianKernel,
    "PeriodicKernel": lambda: make(ard(gk.PeriodicKernel), period_length=[3.0, 4.0]),
    "ShiftInvariantKernel": lambda: make(
        ShiftInvariantKernel(4, ard_num_dims=2), weights=[0.2, 0.1]
    ),
    "SpectralMixtureKernel": spectral,
    "CosineKernel": lambda: make(gk.CosineKernel(active_dims=[1]), period_length=1.3),
    "ConstantKernel": lambda: gk.ConstantKernel().double(),
    "LinearKernel": lambda: make(gk.LinearKernel(ard_num_dims=2), variance=[0.5, 2.0]),
    "PolynomialKernel": lambda: make(gk.PolynomialKernel(3), offset=0.6),
    "ScaleKernel": lambda: make(gk.ScaleKernel(gk.RBFKernel(active_dims=[1])), outputscale=3.0),
    "AdditiveKernel": lambda: ard(gk.RBFKernel) + gk.LinearKernel(active_dims=[0]).double(),
    "ProductKernel": lambda: (
        gk.RQKernel(active_dims=[1]) * gk.PolynomialKernel(2, active_dims=[0]) * gk.ConstantKernel()
    ).double(),
    "locally periodic": lambda: (
        gk.ScaleKernel(ard(gk.RBFKernel)).double() * KERNELS["PeriodicKernel"]()
    ),
}
ELSEWHERE = {SphereRBFKernel, SphereSobolevKernel, StandardizedKernel}
ROUGHNESS = {
    "MaternKernel": 2e-5,
    "ProductMaternKernel": 2e-6,
    "BrownianKernel": 2e-3,
    "ShiftInvariantKernel": 1e-7,
}


POINTS = tensor([[0.4, 0.7], [1.0, 0.0], [1.9, -0.9]])


def test_every_registered_kernel_is_tested():
    ours = {k for k in registered_kernels() if k.__module__.startswith(("gpytorch", "pn_torch"))}
    # The default inference's own kernels are tested with their families.
    ours = {
        k for k in ours if not k.__module__.startswith(("pn_torch.methods", "pn_torch.families"))
    }
    assert {k.__name__ for k in ours - ELSEWHERE} <= set(KERNELS)


@pytest.mark.parametrize("measure_name", MEASURES)
@pytest.mark.parametrize("name", KERNELS)
def test_against_a_gauss_rule(name, measure_name):
    kernel, (measure, nodes, weights) = KERNELS[name](), MEASURES[measure_name]()
    exact = pn.embedding_method(kernel, measure) != "discretised"
    if not exact:
        assert measure_name in ("gaussian", "correlated", "product")
        assert name != "RBFKernel"
    tolerance = ROUGHNESS.get(name, 1e-9) * (1 + 9 * (measure_name in ("gaussian", "correlated")))
    close = {"rtol": tolerance, "atol": tolerance / 10} if exact else {"rtol": 2e-2, "atol": 1e-3}
    with torch.no_grad():
        torch.testing.assert_close(
            pn.kernel_mean(kernel, measure, POINTS), kernel(POINTS, nodes) @ weights, **close
        )
        if exact:
            variance = weights @ kernel(nodes).to_dense() @ weights
            torch.testing.assert_close(pn.kernel_variance(kernel, measure), variance, **close)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("family", [pn.Uniform, pn.Gaussian])
def test_gradients_in_nodes_hyperparameters_and_the_measure(name, family):
    kernel = KERNELS[name]()
    if pn.embedding_method(kernel, family([0.0, 0.0], [1.0, 1.0])) == "discretised":
        pytest.skip("no exact rule")
    # One node is at a corner of the box, which is also the Gaussian's mean.
    first, second = tensor([0.1, 0.2]).requires_grad_(), tensor([0.5, 0.7]).requires_grad_()
    X = tensor([[0.1, 0.2], [0.3, 0.4], [1.2, 0.5]]).requires_grad_()

    def embeddings(X, first, second, *_):
        measure = family(first, second)
        return pn.kernel_mean(kernel, measure, X).sum() + pn.kernel_variance(kernel, measure)

    assert gradcheck(embeddings, (X, first, second, *kernel.parameters()), fast_mode=True)


def test_gradients_in_a_full_covariance_and_in_a_distributions_parameters():
    def embeddings(covariance, concentration, X):
        correlated = pn.Gaussian([0.0, 0.5], covariance)
        skewed = pn.Product(
            td.Gamma(concentration[0], concentration[1]), td.LogNormal(0.0, concentration[1] / 4)
        )
        return (
            pn.kernel_mean(KERNELS["RBFKernel"](), correlated, X),
            pn.kernel_variance(KERNELS["RBFKernel"](), correlated),
            pn.kernel_mean(ard(ProductMaternKernel, 1.5), skewed, X),
        )

    inputs = [torch.eye(2).double(), tensor([3.0, 2.0]), POINTS.clone()]
    assert gradcheck(embeddings, [t.requires_grad_() for t in inputs], fast_mode=True)


DISTRIBUTIONS = [
    (scipy.stats.lognorm(1.0), None),
    (scipy.stats.gamma(0.4, scale=2), None),
    (scipy.stats.truncnorm(-1, 2), None),
    (scipy.stats.triang(0.3), None),
    (scipy.stats.cauchy(), td.Cauchy(0.0, 1.0)),
    (scipy.stats.laplace(0.3), td.Laplace(tensor(0.3), 1.0)),
    (scipy.stats.t(3), td.StudentT(3.0)),
    (scipy.stats.invgamma(3, scale=2), td.InverseGamma(3.0, 2.0)),
    (
        scipy.stats.beta(2, 3, 1, 2),
        td.TransformedDistribution(td.Beta(3.0, 2.0), td.AffineTransform(3.0, -2.0)),
    ),
]


@pytest.mark.parametrize(("reference", "twin"), DISTRIBUTIONS)
def test_the_general_rule_reaches_ten_digits(reference, twin):
    kernel, x = make(ProductMaternKernel(0.5), lengthscale=0.25), float(reference.ppf(0.4))
    measure = reference if twin is None else twin
    assert pn.embedding_method(kernel, measure) == "1-D rule"
    exact = sum(
        quad(lambda u: math.exp(-4 * abs(reference.ppf(u) - x)), *ends, epsabs=1e-13, epsrel=1e-13)[
            0
        ]
        for ends in ((0, 0.3), (0.3, 0.4), (0.4, 0.5), (0.5, 1))
    )
    assert pn.kernel_mean(kernel, measure, [x]).item() == pytest.approx(exact, rel=1e-10)


def test_the_general_rule_for_a_double_integral():
    # The difference of two exponential variables is Laplace, so E exp(-|s - t| / l) = l / (1 + l).
    for lengthscale in (0.01, 5.0):
        kernel = make(gk.MaternKernel(0.5), lengthscale=lengthscale)
        variance = pn.kernel_variance(kernel, td.Exponential(1.0)).item()
        assert variance == pytest.approx(lengthscale / (1 + lengthscale), rel=1e-10)


@pytest.mark.parametrize(
    "kernel",
    [
        SphereSobolevKernel(),
        SphereRBFKernel(),
        gk.MaternKernel(1.5),
        gk.RQKernel(),
        gk.PolynomialKernel(4),
    ],
)
def test_sphere(kernel):
    # The chord to a uniform point has density r / 2 on [0, 2].
    sphere, kernel = pn.UniformSphere(3), kernel.double()
    r, w = map(tensor, legendre(0, 2))
    height = 1 - r**2 / 2
    circle = torch.stack([(1 - height**2).sqrt(), 0 * r, height], -1)
    exact = (kernel(tensor([[0, 0, 1]]), circle) @ (w * r / 2)).item()
    means = pn.kernel_mean(kernel, sphere, sphere.sample(3, seed=0))
    assert [*means.tolist(), pn.kernel_variance(kernel, sphere).item()] == pytest.approx(
        [exact] * 4, rel=1e-10
    )


def test_standardized_kernel():
    measure, nodes, weights = MEASURES["correlated"]()
    kernel = StandardizedKernel(make(ProductMaternKernel(3.5), lengthscale=3.0), measure)
    assert pn.embedding_method(kernel, measure) == "closed form"
    assert pn.embedding_method(kernel, pn.Gaussian([0, 0], 1)) == "discretised"
    expected = kernel(POINTS[:2], nodes) @ weights
    torch.testing.assert_close(
        pn.kernel_mean(kernel, measure, POINTS[:2]), expected, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize(
    "kernel_type", [gk.RBFKernel, gk.MaternKernel, gk.RQKernel, ProductMaternKernel]
)
@pytest.mark.parametrize("name", ["box", "gaussian", "mixture"])
def test_batches_of_kernels_and_points_broadcast(kernel_type, name):
    lengthscales, measure = [[[0.5, 1.0]], [[2.0, 0.3]]], MEASURES[name]()[0]
    batched = make(
        kernel_type(ard_num_dims=2, batch_shape=torch.Size([2])), lengthscale=lengthscales
    )
    X = torch.rand(3, 1, 4, 2).double()
    means, variances = pn.kernel_mean(batched, measure, X), pn.kernel_variance(batched, measure)
    for i, lengthscale in enumerate(lengthscales):
        kernel = make(kernel_type(ard_num_dims=2), lengthscale=lengthscale)
        torch.testing.assert_close(means[:, i], pn.kernel_mean(kernel, measure, X[:, 0]))
        torch.testing.assert_close(variances[i], pn.kernel_variance(kernel, measure))


def test_thirty_dimensions_and_volume():
    lengthscales = torch.linspace(0.5, 3, 30).double()
    kernel = make(gk.RBFKernel(ard_num_dims=30), lengthscale=lengthscales.tolist())
    x, w = map(tensor, legendre(0, 2))
    factors = (-0.5 * ((x[:, None] - 0.3) / lengthscales) ** 2).exp()
    mean = pn.kernel_mean(kernel + kernel, pn.Lebesgue([0] * 30, 2), [[0.3] * 30])
    assert mean.item() == pytest.approx(2 * (w @ factors).prod().item(), rel=1e-10)


def test_matrix_valued_kernels():
    measure, nodes, weights = box([0, 0], [1, 1])
    lcm = gk.LCMKernel([gk.RBFKernel(), gk.LinearKernel()], num_tasks=3).double()
    for kernel in (lcm, lcm.covar_module_list[0], gk.ScaleKernel(lcm).double()):
        rule = torch.kron(weights[:, None], torch.eye(3).double())
        expected = (kernel(POINTS, nodes).to_dense() @ rule).view(3, 3, 3)
        torch.testing.assert_close(pn.kernel_mean(kernel, measure, POINTS), expected)
        torch.testing.assert_close(
            pn.kernel_variance(kernel, measure), rule.mT @ kernel(nodes).to_dense() @ rule
        )


def test_a_users_closed_form_is_found_and_composed():
    class Exponential(gk.Kernel):
        def forward(self, x1, x2, **params):
            return x1.exp() @ x2.exp().mT

    def mass(box):
        return ((box.upper.exp() - box.lower.exp()) / (box.upper - box.lower))[0]

    kernel, volume = Exponential(active_dims=[1]), pn.Lebesgue([0, 0], [2, 1])
    assert pn.embedding_method(kernel, volume) == "discretised"
    pn.register_embedding(
        Exponential,
        pn.Uniform,
        mean=lambda kernel, box, X: X[..., 0].exp() * mass(box),
        variance=lambda kernel, box: mass(box).item() ** 2,
    )
    product = kernel * BrownianKernel(active_dims=[0])
    assert pn.embedding_method(product, volume) == "closed form"
    assert pn.kernel_variance(product, volume).item() == pytest.approx(8 / 3 * (math.e - 1) ** 2)
    assert pn.kernel_mean(product, volume, [[2.0, 0.0]]).item() == pytest.approx(2 * (math.e - 1))


def test_discretisation_is_consistent_and_reports_its_error():
    kernel = (gk.RBFKernel() * gk.MaternKernel(2.5) * gk.LinearKernel()).double()
    measure, nodes, weights = box([0, 0], [1, 1])
    X = measure.sample(150, seed=0)
    model = pn.FunctionalGP(X, X[:, 0] * X[:, 1].exp(), covar_module=kernel)
    result = pn.integrate_model(model, measure)
    error = result.mean - weights @ model.posterior(nodes).mean
    assert result.method == "discretised"
    assert 0 < result.model_variance < result.variance
    assert error.abs() < 3 * result.stddev < 1e-3


def test_draws_of_a_chain_bring_their_own_error():
    X = torch.linspace(-5, 5, 30).double()
    model = pn.FunctionalGP(X, X.sin() + X, covar_module=make(gk.RBFKernel(), lengthscale=1.5))
    covered = []
    for seed in range(40):
        noise = np.random.default_rng(seed).normal(size=400) * math.sqrt(1 - 0.8**2)
        draws = scipy.signal.lfilter([1], [1, -0.8], noise)
        lower, upper = pn.integrate_model(
            model, pn.Empirical(draws, sampling_error=True)
        ).interval()
        covered.append(bool(lower < 0 < upper))
    assert sum(covered) >= 35
    assert pn.integrate_model(model, pn.Empirical(draws)).stddev < 1e-5


@pytest.mark.parametrize("nu", [0.5, 2.5, "rq"])
def test_radial_kernels_are_exact_on_products_of_densities(nu):
    kernel = gk.RQKernel(ard_num_dims=2) if nu == "rq" else gk.MaternKernel(nu, ard_num_dims=2)
    kernel.double().lengthscale = torch.tensor([0.3, 1.1]).double()
    # Densities that are uniform and normal, but do not say so, have the closed forms' values.
    box, normal = scipy.stats.beta(1, 1, scale=2), scipy.stats.gennorm(2, scale=2**0.5)
    hidden, known = pn.Product(box, normal), pn.Product(pn.Uniform(0, 2), pn.Gaussian(0, 1))
    X = torch.tensor([[0.3, 0.2], [2.0, -1.0], [3.0, 4.0]]).double()
    assert pn.embedding_method(kernel, hidden) == "1-D rule"
    with torch.no_grad():
        means = [pn.kernel_mean(kernel, measure, X) for measure in (hidden, known)]
        variances = [pn.kernel_variance(kernel, measure) for measure in (hidden, known)]
    torch.testing.assert_close(*means, rtol=0, atol=1e-10)
    torch.testing.assert_close(*variances, rtol=0, atol=1e-10)
