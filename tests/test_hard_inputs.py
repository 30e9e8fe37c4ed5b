"""Small inputs on which quadrature libraries go wrong. Those on models, designs, derivatives and
studies are in the files of those topics."""

import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel

import pn_torch as pn

UNIT, TRUTH = pn.Uniform(0, 1), 2 + (1 - math.cos(3)) / 3


def midpoints(n):
    return (torch.arange(n).double() + 0.5) / n


def f(u):
    return 2 + (3 * u).sin()


U, Y = midpoints(15), f(midpoints(15))


def half_width(result):
    return (result.interval()[1] - result.mean).item()


def holds(result, truth, within):
    return abs(result.mean.item() - truth) <= half_width(result) < within


@pytest.fixture(scope="module")
def base():
    return pn.integrate_data(U, Y, UNIT)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_scaled_values(base, scale):
    result = pn.integrate_data(U, scale * Y, UNIT)
    assert holds(result, scale * TRUTH, scale * 1e-6)
    assert half_width(result) == pytest.approx(scale * half_width(base), rel=0.2)


def test_shifted_values_include_their_rounding():
    assert holds(pn.integrate_data(U, Y + 1e9, UNIT), TRUTH + 1e9, 1e-5)


@pytest.mark.parametrize("a, b", [(0, 1e-8), (0, 1000), (1e6, 1e6 + 1)])
def test_other_domains(base, a, b):
    result = pn.integrate_data(a + (b - a) * U, Y, pn.Lebesgue(a, b))
    assert holds(result, (b - a) * TRUTH, (b - a) * 1e-6)
    # Far from 0 the nodes themselves are rounded, which the interval must admit.
    rounding = 8 * math.ulp(b)
    assert half_width(result) == pytest.approx((b - a) * half_width(base), rel=0.2, abs=rounding)


@pytest.mark.parametrize("gap", [0, 1e-10])
def test_repeated_nodes(base, gap):
    X = torch.cat([U, U + gap])
    result = pn.integrate_data(X, f(X), UNIT)
    assert result.mean.item() == pytest.approx(base.mean.item(), abs=1e-12)
    assert half_width(result) == pytest.approx(half_width(base))
    assert (result.weights @ f(X)).item() == pytest.approx(result.mean.item())


def test_a_repeated_node_with_different_values():
    X, values = torch.cat([U, U[3:4]]), torch.cat([Y, Y[3:4] + 0.1])
    for call in (lambda: pn.integrate_data(X, values, UNIT), lambda: pn.FunctionalGP(X, values)):
        with pytest.raises(ValueError, match="Rows 3 and 15 .* learn_noise"):
            call()
    assert holds(pn.integrate_data(X, values, UNIT, learn_noise=True), TRUTH, 0.05)


def test_nodes_outside_the_domain():
    X = 3 * midpoints(30) - 1
    assert holds(pn.integrate_data(X, f(X), UNIT), TRUTH, 1e-5)


@pytest.mark.parametrize("n", [200, 800, 801, 2000])
def test_many_nodes(n):
    result = pn.integrate_data(midpoints(n), f(midpoints(n)), UNIT)
    assert abs(result.mean.item() - TRUTH) < 1e-10 and 0 < result.variance.item() < 1e-15


def test_equal_values_leave_the_scale_unknown():
    result = pn.integrate_data(U / 2, (U / 2 - 0.5).relu() + 3, UNIT)
    assert result.mean.item() == 3 and half_width(result) == math.inf
    assert "scale is unknown" in str(result)
    run = pn.integrate(lambda X: 0 * X, UNIT, budget=40, atol=1.0)
    assert len(run.X) == 40 and not run.converged


def test_a_step():
    assert holds(pn.integrate_data(midpoints(30), midpoints(30) > 0.37, UNIT), 0.63, 0.05)


@pytest.mark.parametrize("n", [0, 1])
def test_too_few_nodes_give_an_infinite_interval(n):
    result = pn.integrate_data(U[:n], Y[:n], UNIT)
    assert half_width(result) == math.inf and "too few" in str(result)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_values_that_are_not_finite(bad):
    spoilt = U.index_fill(0, torch.tensor(4), bad)
    with pytest.raises(ValueError, match="X must be finite.*row 4"):
        pn.integrate_data(spoilt, Y, UNIT)
    with pytest.raises(ValueError, match="Y must be finite.*row 4"):
        pn.integrate_data(U, spoilt, UNIT)
    with pytest.raises(ValueError, match="lengths differ"):
        pn.integrate_data(U, Y[1:], UNIT)


def test_masked_values_are_missing():
    with pytest.raises(ValueError, match="Y must be finite.*row 4"):
        pn.integrate_data(U, np.ma.array(Y.numpy(), mask=np.arange(15) == 4), UNIT)


def test_a_kernel_class_or_a_list_of_distributions_is_told_what_to_be():
    with pytest.raises(TypeError, match="instance of a GPyTorch Kernel"):
        pn.FunctionalGP(U, Y, covar_module=MaternKernel)
    with pytest.raises(TypeError, match=r"pn.Product\(a, b\)"):
        pn.integrate(f, [UNIT, UNIT])


@pytest.mark.parametrize("kernel", [MaternKernel(2.5), pn.kernels.ProductMaternKernel(2.5)])
def test_matern_embeddings_outside_the_domain(kernel):
    X = torch.tensor([-3, -0.2, 1.1, 4]).double()
    sums = kernel.double()(X, midpoints(2000)).to_dense().mean(-1)
    torch.testing.assert_close(pn.kernel_mean(kernel, UNIT, X), sums, rtol=1e-6, atol=0)


def test_types_and_shapes(base):
    for X, values in [(U.tolist(), Y.tolist()), (U.numpy()[:, None], Y.numpy()[:, None])]:
        assert pn.integrate_data(X, values, UNIT).mean.equal(base.mean)
    assert holds(pn.integrate_data(U.float(), Y.float(), UNIT), TRUTH, 1e-5)
    assert holds(
        pn.integrate_data(np.arange(11), np.arange(11) ** 2, pn.Uniform(0, 10)), 100 / 3, 1e-2
    )


def test_two_columns_are_two_integrals():
    result = pn.integrate_data(U, torch.stack([Y, U**2], -1), UNIT)
    assert result.mean.tolist() == pytest.approx([TRUTH, 1 / 3], abs=1e-6)


def test_a_pointwise_integrand_given_a_batch():
    def pointwise(x):
        return x @ torch.ones(2, 2).double() @ x

    with pytest.raises(Exception, match="pointwise"):
        pn.integrate(pointwise, pn.Uniform([0, 0], 1), budget=8)


def test_thirty_dimensions():
    cube = pn.Uniform([0] * 30, 1)
    X = cube.sample(64, seed=0)
    assert holds(pn.integrate_data(X, X[:, 0].exp() + X[:, 1], cube), math.e - 0.5, 0.05)


def test_a_dense_problem_that_is_too_large():
    X = midpoints(100_000)
    with pytest.raises(ValueError, match="100,000 .* GB .* subset"):
        pn.integrate_model(pn.FunctionalGP(X, X), UNIT)
