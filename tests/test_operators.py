"""The algebra of operators, applied to polynomials whose derivatives are known."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from gpytorch.kernels import MultitaskKernel, RBFKernel

import pn_torch as pn
from pn_torch.operators import Directional, Gradient, Identity, Laplacian, Partial

X = torch.tensor([[0.5, 2.0], [-1.5, 0.25], [1.0, -3.0]], dtype=torch.float64)
x, y = X.unbind(-1)
dx, dy = Partial(0), Partial(1)


def apply(operator, points=X):
    """The operator applied to u = x^4 y^3."""
    powers = torch.tensor([[4, 3]])
    return operator.at(points).apply(lambda atom, _: atom.monomials(powers)[..., None], 1)[..., 0]


def wave(points):
    return (points[:, 0] * points[:, 1]).sin()


u, u_x, u_y = x**4 * y**3, 4 * x**3 * y**3, 3 * x**4 * y**2
u_xx, u_xy, u_yy = 12 * x**2 * y**3, 12 * x**3 * y**2, 6 * x**4 * y
s, c = (x * y).sin(), (x * y).cos()


@pytest.mark.parametrize(
    "operator, expected",
    [
        (Identity(), u),
        (Partial(-1), u_y),
        (Partial(0, 1), u_xy),
        (Partial(0, order=2), u_xx),
        (-Laplacian(), -u_xx - u_yy),
        (Laplacian(dims=[1]) / 4 - 2 * dx, u_yy / 4 - 2 * u_x),
        (sum([dx, dy, dx]), 2 * u_x + u_y),
        (Laplacian() ** 2, 24 * y**3 + 2 * 72 * x**2 * y),
        (dx(dy), u_xy),
        (Directional([3, -4]), 3 * u_x - 4 * u_y),
        (Directional(X), 7 * u),
        (Directional(lambda p: p.flip(-1)), y * u_x + x * u_y),
        (np.array([1.0, 2.0, 3.0]) * dx, torch.arange(1, 4) * u_x),
        (wave * dx @ dy, s * u_xy),
        (dx @ (wave * dy), y * c * u_y + s * u_xy),
        (Partial(0, 0) @ (wave * Identity()), -(y**2) * s * u + 2 * y * c * u_x + s * u_xx),
        (dx @ (dx @ (wave * Identity())), -(y**2) * s * u + 2 * y * c * u_x + s * u_xx),
        (Directional(lambda p: p) ** 2, 49 * u),
        (Gradient(), torch.stack([u_x, u_y], -1)),
        (Gradient([1, 0]), torch.stack([u_y, u_x], -1)),
        (
            Gradient() @ (wave * Identity()),
            torch.stack([y * c * u + s * u_x, x * c * u + s * u_y], -1),
        ),
    ],
)
def test_operators_on_a_polynomial(operator, expected):
    torch.testing.assert_close(apply(operator), expected.flatten())
    assert not apply(operator).requires_grad
    with torch.no_grad():
        torch.testing.assert_close(apply(copy.deepcopy(operator)), expected.flatten())


def test_batches_of_points_and_gradients_in_points_and_coefficients():
    def result(points, rate):
        return apply(dx @ ((lambda p: (rate * p[:, 0]).exp()) * dx) + rate * dy, points)

    points, rate = torch.rand(2, 3, 2, dtype=torch.float64), torch.tensor(0.5, dtype=torch.float64)
    torch.testing.assert_close(result(points, rate)[1], result(points[1], rate))
    assert torch.autograd.gradcheck(lambda r: result(points, r), rate.requires_grad_())
    assert torch.autograd.gradcheck(result, (points.requires_grad_(), rate))


def test_operators_pickle():
    operator = dx @ (wave * dx) - Laplacian()
    torch.testing.assert_close(apply(pickle.loads(pickle.dumps(operator))), apply(operator))


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: Partial(2), ValueError, "input 2, but the points have 2"),
        (lambda: Partial(), ValueError, "index of an input"),
        (lambda: Laplacian([0, -2]), ValueError, "different inputs"),
        (lambda: Directional([1, 2, 3]), ValueError, "direction must have 2"),
        (lambda: (lambda p: p) * dx, ValueError, r"shape \(3, 2\)"),
        (lambda: (lambda p: p[:, 0].log()) * dx, ValueError, "finite, but has nan in row 1"),
        (lambda: dx @ (x * dx), ValueError, "autograd"),
        (lambda: dx @ ((lambda p: (p[:, 0] > 0) + 1.0) * dx), ValueError, "autograd"),
        (lambda: dx @ ((lambda p: np.exp(p.numpy()[:, 0])) * dx), ValueError, "autograd"),
        (lambda: Gradient() + dx, ValueError, "2 and 1 components"),
        (lambda: Gradient() @ Gradient(), ValueError, "several components"),
        (lambda: dx * dy, TypeError, "A @ B"),
        (lambda: dx + 1, TypeError, "Identity"),
        (lambda: dx(X), TypeError, r"at\(X\)"),
    ],
)
def test_bad_operators_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make().at(X)


def test_a_gradient_of_several_outputs_names_them():
    nodes = torch.rand(30, 2, dtype=torch.float64)
    values = nodes @ torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float64)
    model = pn.FunctionalGP(nodes, values, covar_module=MultitaskKernel(RBFKernel(), 2))
    with pytest.raises(ValueError, match="name the outputs"):
        model.posterior_of(Gradient().at(nodes[:1]))
    found = model.posterior_of(Gradient().at([[0.5, 0.5]], output=[[0, 1]])).mean
    assert found.tolist() == pytest.approx([1, 2, 3, 4], abs=1e-2)
    divergence = dx.at([[0.5, 0.5]], output=0) + dy.at([[0.5, 0.5]], output=1)
    assert math.isclose(model.posterior_of(divergence).mean.item(), 5, abs_tol=1e-2)
