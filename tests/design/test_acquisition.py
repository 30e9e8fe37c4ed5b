"""The acquisition functions against explicit conditioning, and inside BoTorch's optimisers."""

import copy

import pytest
import torch
from botorch.models import KroneckerMultiTaskGP, ModelListGP, MultiTaskGP, SingleTaskGP
from botorch.models.cost import AffineFidelityCostModel
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf, optimize_acqf_discrete, optimize_acqf_mixed
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean

import pn_torch as pn
from pn_torch.losses import Norm, SquaredError

SQUARE = pn.Uniform([0, 0], [1, 1])
X = SQUARE.sample(7, seed=0, method="sobol")
Y = (3 * X).sin().sum(-1, keepdim=True)
NEW = SQUARE.sample(3, seed=1)
GRID = pn.Evaluation(SQUARE.sample(4, seed=2))
CRITERIA = [
    pn.qBPN,
    pn.qBayesRisk,
    pn.qAOptimality,
    pn.qCOptimality,
    pn.qDOptimality,
    pn.qEOptimality,
    pn.qInformationGain,
    pn.qUncertaintySampling,
]


def rbf(lengthscale=0.4):
    kernel = RBFKernel().double()
    kernel.lengthscale = lengthscale
    return kernel


def own(n=7, **options):
    return pn.FunctionalGP(X[:n], Y[:n], covar_module=rbf(), **options)


def close(actual, expected, rtol=1e-7):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0)


def classical(before, after, weight, c):
    """(class, its keywords, its criterion) from the covariances before and after."""
    root, loss = torch.linalg.cholesky(weight), {"loss": SquaredError(weight)}
    weighted = root.mT @ after @ root
    return [
        (pn.qBPN, loss, 2 * weighted.trace()),
        (pn.qBayesRisk, loss, weighted.trace()),
        (pn.qAOptimality, loss, weighted.trace()),
        (pn.qCOptimality, {"c": c}, c @ after @ c),
        (pn.qCOptimality, {"loss": SquaredError(c.outer(c))}, c @ after @ c),
        (pn.qDOptimality, loss, weighted.det()),
        (pn.qEOptimality, loss, torch.linalg.eigvalsh(weighted)[-1]),
        (pn.qInformationGain, {}, (after.logdet() - before.logdet()) / 2),
    ]


def positive_definite(n):
    root = torch.randn(n, n, dtype=torch.float64)
    return root @ root.mT + torch.eye(n)


@pytest.mark.parametrize("n", [0, 7], ids=["unknown constant", "data"])
def test_criteria_are_those_of_the_conditioned_model(n):
    model, c = own(n), torch.randn(4, dtype=torch.float64)
    before = model.posterior_of(GRID).covariance.detach()
    after = model.condition(pn.Evaluation(NEW), [1, 2, 3]).posterior_of(GRID).covariance.detach()
    for criterion, options, value in classical(before, after, positive_definite(4), c):
        if n or criterion is not pn.qInformationGain:
            close(criterion(model, GRID, **options).criterion(NEW), value)
            close(criterion(model, GRID, X_pending=NEW[:2], **options).criterion(NEW[2:]), value)


def test_linear_regression_has_the_papers_posterior():
    def features(x):
        return x ** torch.arange(3)

    mean, prior, c = (
        torch.tensor([1.0, 2, 3]).double(),
        positive_definite(3),
        torch.ones(3).double(),
    )
    model = pn.LinearRegression(X[:2, 0], Y[:2], 0.3, pn.Gaussian(mean, prior), features)
    A, B = features(X[:2, :1]), features(NEW[:, :1])
    before = (A.mT @ A / 0.3 + prior.inverse()).inverse()
    fitted = before @ (A.mT @ Y[:2, 0] / 0.3 + prior.inverse() @ mean)
    close(model.posterior_of(model.coefficients).mean, fitted)
    close(model.posterior(NEW[:, :1]).mean[:, 0], B @ fitted)
    after = (B.mT @ B / 0.3 + before.inverse()).inverse()
    for criterion, options, value in classical(before, after, positive_definite(3), c):
        close(criterion(model, model.coefficients, **options).criterion(NEW[:, :1]), value)
    spread = (B @ before @ B.mT + 0.3 * torch.eye(3).double()).logdet()
    close(pn.qUncertaintySampling(model, model.coefficients)(NEW[:, :1])[0], spread)

    noise = positive_definite(3)  # correlated noise is white after a linear map
    whiten = torch.linalg.cholesky(noise).inverse()
    acqf = pn.qAOptimality(
        model, model.coefficients, observe=lambda x: pn.Evaluation(whiten @ features(x)), noise=1
    )
    close(
        acqf.criterion(NEW[:, :1]),
        (B.mT @ noise.inverse() @ B + before.inverse()).inverse().trace(),
    )


def test_information_about_a_singular_grid_is_that_about_the_whole_function():
    line = torch.linspace(0, 1, 100, dtype=torch.float64)
    model = pn.FunctionalGP([0.5], [0], 0.01, rbf(0.3), ZeroMean())
    x = line[::9, None, None] + 0.001 * (line[::9, None, None] < 1)
    gain = (1 + model.posterior(x).variance.flatten() / 0.01).log() / 2
    close(pn.qInformationGain(model, pn.Evaluation(line))(x), gain.detach(), rtol=1e-5)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_shapes_and_gradients(criterion):
    cube = pn.Uniform([0] * 3, [1] * 3)
    acqf = criterion(pn.FunctionalGP(cube.sample(5, 0), torch.rand(5)), cube, X_pending=[[0] * 3])
    candidates = cube.sample(10, 1).view(5, 2, 3)
    assert acqf(candidates).shape == acqf.criterion(candidates).shape == (5,)
    close(acqf(candidates), torch.cat([acqf(x) for x in candidates]))
    assert acqf(candidates.expand(4, 5, 2, 3).float()).shape == (4, 5)
    assert torch.autograd.gradcheck(acqf, candidates[:1].requires_grad_(), atol=1e-4)
    assert acqf(torch.cat([acqf.model.train_X[:1]] * 2)).isfinite().all()
    close(copy.deepcopy(acqf)(candidates), acqf(candidates))


def test_many_candidates_are_scored_in_batches():
    acqf, candidates = pn.qBPN(own(), GRID, Norm(2)), SQUARE.sample(600, 0).view(2, 300, 1, 2)
    assert acqf.batch_size(candidates[0, 0]) < 300
    close(acqf(candidates)[1, -3:], acqf(candidates[1, -3:]))


def test_derivatives_and_noise_are_observed():
    operator = pn.operators.Gradient()

    def noise(x):
        return 0.1 + x[..., 0]

    acqf = pn.qBayesRisk(own(), SQUARE, observe=operator.at, noise=noise)
    after = own().condition(operator.at(NEW), torch.zeros(6), noise(NEW).repeat_interleave(2))
    close(acqf.criterion(NEW), after.posterior_of(SQUARE).variance[0])


def test_cost_divides_the_fall_of_the_criterion():
    cost = AffineFidelityCostModel({1: 2.0}, fixed_cost=1.0)
    plain = pn.qBPN(own(), SQUARE)
    fall = plain.criterion(NEW[:1]) - plain.criterion(NEW)
    acqf = pn.qBPN(own(), SQUARE, X_pending=NEW[:1], cost_model=cost)
    close(acqf(NEW[1:])[0], (fall / (1 + 2 * NEW[1:, 1]).sum()).log())
    acqf.set_X_pending(NEW[:2])
    fall = plain.criterion(NEW[:2]) - plain.criterion(NEW)
    close(acqf(NEW[2:])[0], (fall / (1 + 2 * NEW[2, 1])).log())
    improper = pn.qBPN(own(0), SQUARE, cost_model=cost)
    close(improper(NEW)[0], -(improper.criterion(NEW) * (1 + 2 * NEW[:, 1]).sum()).log())


def test_an_infinite_criterion_ranks_last_and_stays_finite():
    def observe(x):  # a derivative says nothing of the unknown constant
        return x[..., 0] * pn.Evaluation(x) + pn.operators.Partial(0).at(x)

    acqf, x = pn.qBPN(own(0), SQUARE, observe=observe), [[[0, 0.5]], [[1e-3, 0.5]]]
    assert acqf.criterion(x).isinf().tolist() == [True, False]
    assert -torch.inf < acqf(x)[0] < acqf(x)[1]


def long_format():
    return torch.cat([X, torch.arange(7).unsqueeze(-1) % 2], -1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SingleTaskGP(X, 100 * Y, input_transform=Normalize(2)),
        lambda: SingleTaskGP(X, torch.cat([Y, 5 * Y**2], -1)),
        lambda: ModelListGP(SingleTaskGP(X, Y), SingleTaskGP(X[:4], Y[:4] ** 2)),
        lambda: MultiTaskGP(long_format(), Y, task_feature=-1),
    ],
)
def test_users_models_match_the_schur_complement_of_their_own_posterior(build):
    model, points = build(), GRID.blocks[0][0].atom.X
    both = torch.cat([points, NEW])
    clean, noisy = (
        model.posterior(both, observation_noise=flag).distribution for flag in (False, True)
    )
    m = model.num_outputs
    wanted = (torch.arange(7) < 4).repeat(m)  # these posteriors run output by output
    C, S = clean.covariance_matrix[wanted], noisy.covariance_matrix[~wanted][:, ~wanted]
    after = C[:, wanted] - C[:, ~wanted] @ S.inverse() @ C[:, ~wanted].mT
    close(pn.qBayesRisk(model, GRID).criterion(NEW), after.trace().detach(), rtol=1e-6)


def test_kronecker_and_batched_models():
    model = KroneckerMultiTaskGP(X, torch.cat([Y, Y**2], -1))
    now = pn.integrate_model(model, SQUARE).variance.sum().detach()
    close(pn.qBayesRisk(model, SQUARE).criterion(NEW[:0]), now)
    assert pn.qBayesRisk(model, SQUARE).criterion(NEW) < now
    fantasies = own().fantasize(NEW[:2], SobolQMCNormalSampler(torch.Size([4])))
    close(pn.qBPN(fantasies, SQUARE)(NEW[2:]), pn.qBPN(own(), SQUARE)(NEW).expand(4))
    batched = pn.qBPN(SingleTaskGP(X.expand(2, 7, 2), torch.stack([Y, 3 * Y])), SQUARE)
    values = batched.criterion(NEW.view(3, 1, 1, 2))
    close(values[:, 1], 9 * pn.qBPN(SingleTaskGP(X, Y), SQUARE).criterion(NEW.view(3, 1, 2)))


def test_an_ensemble_counts_the_disagreement_of_its_members():
    model = EnsembleMapSaasSingleTaskGP(X, Y, num_taus=3)
    model.covar_module.base_kernel.lengthscale = 0.2 + torch.rand(3, 1, 2, dtype=torch.float64)
    target = pn.Evaluation(NEW[:1])
    acqf, posterior = pn.qBayesRisk(model, target, noise=0.0), model.posterior(NEW[:2])
    mixture = posterior.distribution.covariance_matrix.mean(0) + posterior.mean[..., 0].mT.cov(
        correction=0
    )
    close(acqf.criterion(NEW[:0]), mixture[0, 0].detach(), rtol=1e-6)
    close(acqf.criterion(NEW[1:2]), (mixture.det() / mixture[1, 1]).detach(), rtol=1e-6)
    assert pn.qBPN(model, SQUARE, X_pending=NEW)(torch.rand(5, 2, 2)).shape == (5,)
    assert pn.optimal_design(pn.qBPN(model, SQUARE), SQUARE, 3, maxiter=5).shape == (3, 2)


@pytest.mark.parametrize("build", [pn.FunctionalGP, SingleTaskGP])
def test_optimize_acqf_finds_the_same_nodes_at_any_scale(build):
    def nodes(scale):
        torch.manual_seed(0)
        acqf = pn.qBPN(build(X, scale * Y), SQUARE, X_pending=NEW[:1])
        return optimize_acqf(acqf, SQUARE.bounds, q=2, num_restarts=2, raw_samples=32)[0]

    # Standardize gives up below a spread of 1e-8.
    for scale in (1e-12, 1e12) if build is pn.FunctionalGP else (1e-7,):
        torch.testing.assert_close(nodes(scale), nodes(1.0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("criterion", [pn.qBPN, pn.qDOptimality, pn.qInformationGain])
def test_discrete_and_mixed_optimisers(criterion):
    acqf, choices = criterion(own(), GRID), SQUARE.sample(40, 3)
    chosen = optimize_acqf_discrete(acqf, 3, choices)[0]
    assert chosen.equal(pn.optimal_design(acqf, pn.Empirical(choices), 3, sequential=True))
    levels = [{1: 0.0}, {1: 0.5}]
    found, _ = optimize_acqf_mixed(acqf, SQUARE.bounds, 2, 2, levels, raw_samples=32)
    grid = torch.cartesian_prod(torch.linspace(0, 1, 21), torch.tensor([0, 0.5])).unsqueeze(1)
    assert acqf(found[:1]) >= acqf(grid).max() - 1e-6 and acqf.X_pending is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pn.qBPN(own(), pn.Uniform(0, 1)), "dimensions differ"),
        (lambda: pn.qBPN(own(), SQUARE)(torch.rand(4, 1, 3)), "dimensions differ"),
        (lambda: pn.qBPN(own(), SQUARE, X_pending=[[0, torch.nan]]), "X_pending must be finite"),
        (lambda: pn.qBPN(own(), SQUARE, observe=lambda x: x)(NEW), "functional"),
        (lambda: pn.qBPN(own(), SQUARE, noise=-1)(NEW), "negative"),
        (lambda: pn.qBPN(own(), SQUARE, cost_model=lambda x: -x[..., 0])(NEW), "positive cost"),
        (lambda: pn.qDOptimality(own(), GRID, Norm(1)), "SquaredError"),
        (lambda: pn.qCOptimality(own(), GRID), "coefficients"),
        (lambda: pn.LinearRegression(X, Y, 1, pn.Gaussian([0] * 3, 1)), "dimensions differ"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
