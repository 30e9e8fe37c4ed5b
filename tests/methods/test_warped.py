"""Warped models against dense algebra on a Gauss rule, and in BoTorch's optimiser."""

import math
import pickle

import numpy as np
import pytest
import torch
from botorch.optim import optimize_acqf
from gpytorch.kernels import RBFKernel
from scipy import stats

import pn_torch as pn
from pn_torch.gp.classifier import of_signs
from pn_torch.methods.evidence.depth import TailWarp
from pn_torch.methods.evidence.design import _sign_noise
from pn_torch.methods.evidence.importance import concentrate
from pn_torch.methods.evidence.kernel import PeakKernel
from pn_torch.methods.evidence.tuning import TUNING

NORMAL = pn.Gaussian(0, 1)
X = torch.tensor([-1.5, -0.8, -0.1, 0.4, 1.1, 1.8], dtype=torch.float64).unsqueeze(-1)
BUMP = (-((X - 0.3) ** 2)).exp()


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def approx(expected, **tolerance):
    return pytest.approx(np.asarray(expected), **tolerance)


def kernel():
    result = RBFKernel().double()
    result.lengthscale = tensor(0.5)
    return result


def latent(T, values, noise=0.0):
    """The mean and covariance at T of a zero-mean GP with that kernel."""

    def k(a, b):
        return (-2 * (a - b.mT) ** 2).exp()

    gain = torch.linalg.solve(k(X, X) + noise * torch.eye(len(X)), k(X, T)).mT
    return gain @ values[:, 0], k(T, T) - gain @ k(X, T)


def gauss(lower, upper):
    nodes, weights = map(torch.as_tensor, np.polynomial.legendre.leggauss(200))
    half = (upper - lower) / 2
    return (lower + half * (nodes + 1)).unsqueeze(-1), half * weights


@pytest.mark.parametrize(("side", "bound", "sign"), [("lower", -2.0, 1), ("upper", 3.0, -1)])
def test_square_root_integral_is_wsabi_l(side, bound, sign):
    model = pn.SquareRootGP(X, bound + sign * BUMP, covar_module=kernel(), **{side: bound})
    result = pn.integrate_model(model, pn.Lebesgue(-1, 2))
    T, w = gauss(-1, 2)
    m, C = latent(T, (2 * BUMP).sqrt())
    assert result.mean.item() == approx(3 * bound + sign * w @ m**2 / 2, abs=1e-3)
    assert result.model_variance.item() == approx((w * m) @ C @ (w * m), rel=0.03)
    assert 1 < result.variance.item() / result.model_variance.item() < 1.05


def test_square_root_posterior_with_noise():
    T, G = tensor([[-1.0], [0.0], [0.7]]), (2 * BUMP).sqrt()
    posterior = pn.SquareRootGP(X, BUMP, 1e-8, kernel()).posterior(T)
    m, C = latent(T, G, 1e-8 / G**2)
    torch.testing.assert_close(posterior.mean[:, 0], m**2 / 2)
    torch.testing.assert_close(posterior.distribution.covariance_matrix, m[:, None] * C * m)
    # At a node, the delta method gives the value's own noise back.
    at_nodes = pn.SquareRootGP(X, BUMP, 1e-8, kernel()).posterior(X).variance
    assert at_nodes.flatten().tolist() == approx([1e-8] * 6, rel=0.01)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_fitted_square_root_is_free_of_scale(scale):
    nodes = torch.linspace(-3, 3, 14).double()
    result = pn.integrate_model(pn.SquareRootGP(nodes, scale * (-4 * nodes**2).exp()), NORMAL)
    assert abs(result.mean.item() / scale - 1 / 3) < 3 * result.stddev.item() / scale < 0.01


@pytest.fixture(scope="module")
def rough():
    """A log model of few values of a function that is far from quadratic."""
    return pn.LogGP(X, -1000 - X**2 + 0.5 * (5 * X).sin())


def test_log_integral_is_linearised_in_the_posterior(rough):
    T, w = gauss(-1, 1.5)
    posterior = rough.posterior(T)
    logs = posterior.mean[:, 0] + posterior.variance[:, 0] / 2 + w.log()
    shares, result = logs.softmax(0), pn.integrate_model(rough, pn.Lebesgue(-1, 1.5))
    assert 0.005 < shares @ posterior.variance[:, 0] < 0.5
    assert result.mean.item() == approx(logs.logsumexp(0), abs=1e-3)
    expected = shares @ posterior.distribution.covariance_matrix @ shares
    assert result.model_variance.item() == approx(expected, rel=0.03)
    assert repr(pickle.loads(pickle.dumps(result))).startswith("Log integral: -999.")


def test_vague_predictions_move_from_the_estimate_to_its_error(rough, monkeypatch):
    box = pn.Uniform(-1, 1.5)
    before = pn.integrate_model(rough, box)
    monkeypatch.setattr("pn_torch.methods.evidence.logarithm.TUNING", TUNING._replace(vague=0.05))
    after = pn.integrate_model(rough, box)
    fall = (before.mean - after.mean).item()
    assert fall > 0.1
    assert (after.variance - after.model_variance).item() == approx(fall**2, rel=0.02)


def test_log_posterior_interpolates(rough):
    torch.testing.assert_close(rough.posterior(X).mean, rough.train_Y, atol=1e-3, rtol=0)


@pytest.mark.parametrize("power", [0.4, 1.0, 6.0])
def test_tail_warp_and_its_slopes(power):
    warp, depth = TailWarp(tensor(3.0), tensor(power)), tensor([0.1, 2, 50]).requires_grad_()
    values, slope = warp.forward(depth)
    back, inverse_slope = warp.inverse(values)
    torch.testing.assert_close(back, -depth)
    torch.testing.assert_close(slope, -torch.autograd.grad(values.sum(), depth)[0])
    torch.testing.assert_close(inverse_slope, 1 / slope)
    assert [part.item() for part in warp.inverse(tensor(2.0))] == [2, 1]


def test_peak_kernel():
    center, (W, A), (x, y) = torch.randn(2).double(), *torch.randn(2, 2, 2, 2).double()[:2]
    x, y = x[0], y[0]
    k = PeakKernel(center, W, tensor([1, 2, 3, 4, 5]), tensor([3, 7]), A)
    u, v = (x - center) @ W, (y - center) @ W
    r = ((u - v) @ A).norm()
    s = math.sqrt(5) * r / 7
    expected = 1 + u @ v + 4 * (u @ u) * (v @ v) + 9 * (u @ v) ** 2 + 16 * (-(r**2) / 18).exp()
    expected += 25 * (1 + s + s**2 / 3) * (-s).exp()
    assert k.forward(x[None], y[None]).item() == approx(expected)
    assert k.forward(x[None], y[None], diag=True).item() == approx(expected)


def test_expectation_propagation_matches_rejection_sampling():
    k = PeakKernel(
        tensor([0]), tensor([[1]]), tensor([1, 0, 0, 1, 1]), tensor([1, 1]), tensor([[1]])
    )
    Z, signs = X[[0, 2, 4]], tensor([1, 1, -1])
    K, (values, noise, _) = k.forward(Z, Z), of_signs(k.forward(Z, Z), signs)
    draws = torch.randn(400_000, 3).double() @ torch.linalg.cholesky(K).mT
    draws = draws[(draws * signs > 0).all(-1)]
    gain = K @ (K + torch.diag(noise)).inverse()
    torch.testing.assert_close(gain @ values, draws.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close((K - gain @ K).diagonal(), draws.var(0), atol=0, rtol=0.1)


def test_a_sign_tells_as_much_as_a_value_with_its_noise():
    model, x = pn.SquareRootGP(X, BUMP, covar_module=kernel()).base, tensor([[2.3]])
    posterior = model.posterior(x)
    draws = posterior.rsample(torch.Size([200_000])).flatten()
    explained = torch.corrcoef(torch.stack([draws, draws.sign()]))[0, 1] ** 2
    variance = posterior.variance.item()
    assert variance / (variance + _sign_noise(model, x).item()) == approx(explained, abs=0.01)


def test_the_criterion_is_the_variance_after_a_batch():
    model, new = pn.SquareRootGP(X, BUMP, covar_module=kernel()), tensor([[0.1], [0.8]])
    T, w = gauss(-1, 2)
    m, C = latent(torch.cat([new, T]), (2 * BUMP).sqrt())
    after = C[2:, 2:] - C[2:, :2] @ torch.linalg.solve(C[:2, :2], C[:2, 2:])
    criterion = pn.qBayesRisk(model, pn.Lebesgue(-1, 2)).criterion(new)
    assert criterion.item() == approx((w * m[2:]) @ after @ (w * m[2:]), rel=0.05)


@pytest.mark.parametrize("acquisition", [pn.qBPN, pn.qUncertaintySampling])
@pytest.mark.parametrize("warp", ["log", "square root"])
def test_batches_from_optimize_acqf(warp, acquisition, rough):
    model = rough if warp == "log" else pn.SquareRootGP(X, BUMP, covar_module=kernel())
    box = pn.Uniform(-1.5, 1.8)
    acqf, random = acquisition(model, box), box.sample(60, seed=0).view(20, 3, 1)
    torch.autograd.gradcheck(acqf, random[:1].clone().requires_grad_(), eps=1e-4, atol=1e-3)
    nodes, value = optimize_acqf(acqf, box.bounds, 3, 2, 64, {"maxiter": 30})
    assert acqf(random).shape == (20,)
    assert value > acqf(random).max()
    assert torch.pdist(torch.cat([nodes, X])).min() > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pn.SquareRootGP(X, BUMP - 0.5), "row 0, past the bound 0"),
        (lambda: pn.SquareRootGP(X, BUMP, upper=0.9), "row 3, past the bound 0.9"),
        (lambda: pn.SquareRootGP(X, BUMP, lower=0, upper=1), "one finite bound"),
        (lambda: pn.SquareRootGP(X, 0 * BUMP), "scale is unknown"),
        (lambda: pn.SquareRootGP(X, BUMP[:3]), r"train_Y \(3, 1\)"),
        (lambda: pn.LogGP(X, X.log()), "nan in row 0"),
        (lambda: pn.LogGP(X, X - math.inf), "Every value"),
        (lambda: pn.LogGP([0, 1, 1], [0, -1, -2]), "Rows 1 and 2"),
        (lambda: pn.LogGP(torch.arange(2001), torch.zeros(2001)), "at most 2,000"),
    ],
)
def test_bad_data_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_functionals_that_are_not_values_or_integrals_are_refused(rough):
    values = pn.Evaluation(X)
    for functional in (values + values, -values, pn.operators.Laplacian().at(X)):
        with pytest.raises(ValueError, match="predicts values and integrals"):
            rough.posterior_of(functional)
    with pytest.raises(ValueError, match="dimensions differ"):
        pn.integrate_model(rough, pn.Uniform([0, 0], [1, 1]))


@pytest.mark.parametrize(("center", "width"), [(0.5, 0.3), (-2.0, 1e-5), (15.0, 0.1)])
def test_points_find_a_narrow_or_distant_peak(center, width):
    def log_f(X):
        return torch.distributions.Normal(center, tensor(width)).log_prob(X).sum(-1, keepdim=True)

    particles = concentrate(pn.Product(NORMAL, pn.Gaussian([0, 0], 1)), log_f)
    terms = log_f(particles.X)[:, 0] + particles.log_weights
    error = terms.logsumexp(0) - 3 * stats.norm(0, math.hypot(1, width)).logpdf(center)
    assert abs(error) < 3 * particles.error(terms.softmax(0)).sqrt() < 0.05
