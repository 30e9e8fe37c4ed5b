"""The integrated knowledge gradient, against fantasies of the model's own posterior."""

import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete, optimize_acqf_mixed
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import MaternKernel, RBFKernel
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.design.criteria.knowledge import log_rise, log_rise_by_draws

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")

SQUARE, BOUNDS = pn.Uniform([0, 0], [1, 1]), [[0.0], [1.0]]
X = SQUARE.sample(10, seed=0, method="sobol")
LEVELS = pn.Empirical([0.1, 0.5, 0.8], [1, 2, 3])
CANDIDATES = torch.tensor([[0.4, 0.25], [0.7, 0.5], [0.5, 0.7], [0.8, 0.05]]).double()


def f(X):
    """w comes first."""
    return (7 * X[..., 1:]).sin() * X[..., :1] - X[..., :1] ** 2


def stock(kernel=RBFKernel, scale=1.0):
    model = SingleTaskGP(X, scale * f(X), covar_module=kernel(ard_num_dims=2))
    model.covar_module.lengthscale = torch.tensor([0.5, 0.15]).double()
    return model.eval()


def criterion(model=None, w=LEVELS, **options):
    return pn.qIntegratedKnowledgeGradient(model or stock(), w, [0], BOUNDS, **options)


def by_fantasies(model, w, points, noise=None):
    """E max - max of the mean of g, on a fine grid of x, from the model's own joint posterior."""
    rule = w if isinstance(w, pn.Empirical) else pn.Empirical((torch.arange(16) + 0.5) / 16)
    grid = torch.cartesian_prod(torch.linspace(0, 1, 401).double(), rule.points[:, 0]).flip(-1)
    n, by_x = len(points), grid.view(401, -1, 2)
    joint = model.posterior(torch.cat([points.expand(401, -1, -1), by_x], -2)).distribution
    own = model.posterior(points, observation_noise=noise is None).distribution.covariance_matrix
    root = torch.linalg.cholesky(own + (noise or 0) * torch.eye(n))
    mean, cross = (
        joint.mean[:, n:] @ rule.weights,
        joint.covariance_matrix[:, :n, n:] @ rule.weights,
    )
    shifts = torch.linalg.solve_triangular(root, cross.T, upper=False)
    z = pn.Gaussian([0] * n, 1).sample(2**12, seed=0, method="sobol")
    return ((mean + torch.cat([z, -z]) @ shifts).amax(-1).mean() - mean.max()).detach()


def test_the_rise_of_lines_is_exact():
    means, slopes = torch.randn(2, 5, 30, dtype=torch.float64)
    means[0, :10], slopes[0, :10], slopes[1, :10] = means[0, 10:20], slopes[0, 10:20], 0.3
    z = torch.linspace(-9, 9, 60_001, dtype=torch.float64)
    weights = (-z * z / 2).softmax(0)
    expected = (means[:, None] + z[:, None] * slopes[:, None]).amax(-1) @ weights - means.amax(-1)
    assert_close(log_rise(means, slopes).exp(), expected, rtol=1e-6, atol=0)
    normal = pn.Gaussian(0, 1).sample(2**13, seed=0, method="sobol").view(8, -1, 1)
    drawn = log_rise_by_draws(means, slopes[:, None], normal).exp().mean(0)
    assert_close(drawn, expected, rtol=0.01, atol=0)
    assert torch.autograd.gradcheck(log_rise, [t[2:].requires_grad_() for t in (means, slopes)])
    hopeless = log_rise(
        torch.tensor([0.0, -1]).double(), torch.tensor([[0, 1e-9], [0, 0]]).double()
    )
    assert hopeless.isfinite().all() and hopeless[0] > hopeless[1]


@pytest.mark.parametrize(
    ("kernel", "w"),
    [(RBFKernel, LEVELS), (RBFKernel, pn.Uniform(0, 1)), (MaternKernel, pn.Uniform(0, 1))],
)
def test_it_is_the_expected_rise_of_the_best_mean(kernel, w):
    model = stock(kernel)
    acqf = criterion(model, w)
    for designs in (CANDIDATES.unsqueeze(-2), CANDIDATES.view(2, 2, 2)):
        expected = torch.stack([by_fantasies(model, w, points) for points in designs])
        # A finite set of decisions cannot follow the smallest moves of the best one.
        assert_close(acqf(designs).exp(), expected, rtol=0.06, atol=1e-4)
        assert_close(acqf.criterion(designs), -acqf(designs).exp())


def test_pending_points_noise_and_costs():
    model, (a, b) = stock(), CANDIDATES[:2].split(1)
    pair = torch.cat([a, b])
    assert_close(criterion(X_pending=a)(b), criterion()(pair))
    noisy = by_fantasies(model, LEVELS, CANDIDATES[3:], noise=0.02)
    assert criterion(noise=0.02)(CANDIDATES[3:]).exp().item() == pytest.approx(
        noisy.item(), rel=0.06
    )

    def cost(X):
        return 1 + X[..., 0]

    assert_close(criterion(cost_model=cost)(a), criterion()(a) - cost(a).log())
    sampler = SobolQMCNormalSampler(torch.Size([4096]), seed=0)
    added = (by_fantasies(model, LEVELS, pair) - by_fantasies(model, LEVELS, a)) / cost(b)
    priced = criterion(X_pending=a, cost_model=cost, sampler=sampler)
    assert_close(priced(b).exp(), added, rtol=0.06, atol=0)


def test_units_and_direction():
    points, acqf = CANDIDATES.unsqueeze(-2), criterion()
    flipped = criterion(stock(scale=-1e-6), maximize=False)
    assert_close(flipped.best, acqf.best, rtol=1e-4, atol=0)
    assert_close(flipped(points).exp(), 1e-6 * acqf(points).exp(), rtol=1e-2, atol=0)
    grid = torch.linspace(0, 1, 2001).double()[:, None]
    means = pn.IntegratedModel(stock(), LEVELS, [0]).posterior(grid).mean
    assert_close(acqf.best[0], grid[means.argmax()], rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Optimization failed")
def test_every_optimiser_finds_the_best_point():
    acqf = criterion(num_decisions=24)
    grid = torch.cartesian_prod(LEVELS.points[:, 0], torch.linspace(0, 1, 101).double())
    best = acqf(grid.unsqueeze(-2)).max()
    options = {"num_restarts": 3, "raw_samples": 32}
    levels = [{0: w} for w in LEVELS.points[:, 0].tolist()]
    for points in (
        pn.optimal_design(acqf, acqf.space, 1),
        optimize_acqf_discrete(acqf, 1, grid)[0],
        optimize_acqf_mixed(acqf, SQUARE.bounds, 1, fixed_features_list=levels, **options)[0],
    ):
        assert points[0, 0] in LEVELS.points and acqf(points) > best - 0.02
    assert optimize_acqf(acqf, SQUARE.bounds, 1, **options)[1] > best - 0.02
    for batch in (pn.optimal_design(acqf, acqf.space, 3), optimize_acqf_discrete(acqf, 3, grid)[0]):
        assert torch.pdist(batch).min() > 0.01 and acqf(batch) > best + 0.2


def test_a_loop_finds_the_best_expectation():
    nodes, w = X[:5], pn.Uniform(0, 1)
    for seed in range(8):
        kernel = RBFKernel(ard_num_dims=2).double()
        kernel.lengthscale = torch.tensor([1.0, 0.25]).double()
        acqf = criterion(pn.FunctionalGP(nodes, f(nodes), covar_module=kernel), w, seed=seed)
        nodes = torch.cat([nodes, pn.optimal_design(acqf, acqf.space, 1)])
    assert acqf.best.item() == pytest.approx(torch.pi / 14, abs=0.01)


def test_finite_decisions_and_a_cheaper_output():
    rows = torch.cat([X, (torch.arange(10) % 2).unsqueeze(-1)], -1)
    model = pn.MultiOutputGP(rows, f(X), task_covariance=[[1, 0.99], [0.99, 1]])
    options = pn.Empirical([0.1, 0.25, 0.9])
    with pytest.raises(ValueError, match="name one as `output`"):
        criterion(model)
    acqf = pn.qIntegratedKnowledgeGradient(
        model, LEVELS, [0], options, cost_model=lambda X: 1 + 99 * X[..., 2], output=1
    )
    assert acqf.decisions.flatten().sort().values.equal(options.points[:, 0])
    assert pn.optimal_design(acqf, acqf.space, 1)[0, 2] == 0
    with pytest.raises(ValueError, match="dimensions differ"):
        pn.qIntegratedKnowledgeGradient(stock(), LEVELS, [0], SQUARE.bounds)
