"""A result's model in BoTorch's acquisition functions."""

import copy
import warnings
from functools import cache

import pytest
import torch
from botorch.acquisition import qKnowledgeGradient, qLogNoisyExpectedImprovement, qSimpleRegret
from botorch.acquisition.objective import GenericMCObjective, ScalarizedPosteriorTransform
from botorch.acquisition.risk_measures import CVaR, Expectation, VaR, WorstCase
from botorch.models.transforms.input import (
    AppendFeatures,
    ChainedInputTransform,
    FilterFeatures,
    InputPerturbation,
    Normalize,
)
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths

import pn_torch as pn

SQUARE = pn.Uniform([0, 0], 1)
W = torch.linspace(0.05, 0.95, 8, dtype=torch.float64).unsqueeze(-1)
FIRST = GenericMCObjective(lambda Y, X=None: Y[..., 0])


def hills(X):
    return (5 * X[..., 0]).sin() * (3 * X[..., 1] - 1).cos() - (X - 0.4).square().sum(-1)


def kink(X):
    return (X[..., 0] - X[..., 1] + 0.2).abs() - 0.3


@cache
def fit(name):
    X = SQUARE.sample(64 if name == "exact" else 24, seed=0, method="sobol")
    noise = 0.1 * pn.Gaussian(0, 1).sample(len(X), seed=0)[:, 0]
    Y = {
        "exact": hills(X),
        "kink": kink(X),
        "noisy": hills(X) + noise,
        "two": torch.stack([hills(X), kink(X)], -1),
    }[name]
    return pn.integrate_data(X, Y, SQUARE, learn_noise=name == "noisy")


def sampler(count=64):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


def optimized(acqf, dim=2, q=1, restarts=4):
    """The candidates, of whose search BoTorch has no complaint."""
    with warnings.catch_warnings(record=True) as caught, torch.random.fork_rng():
        warnings.simplefilter("always")
        torch.manual_seed(0)
        best = optimize_acqf(acqf, SQUARE.bounds[:, :dim], q, restarts, 32)[0]
    assert not [str(w.message) for w in caught if not issubclass(w.category, DeprecationWarning)]
    return best


@pytest.mark.parametrize("name", ["kink", "noisy", "two"])
@pytest.mark.parametrize("at_nodes", [False, True])
def test_a_shared_baseline_changes_no_moment_or_gradient(name, at_nodes):
    result = fit(name)
    baseline = result.X[:3] if at_nodes else SQUARE.sample(3, seed=1)
    new = SQUARE.sample(8, seed=2).view(4, 2, 2).requires_grad_()

    def moments(X):
        normal = result.model.posterior(X).distribution
        return normal.loc, normal.covariance_matrix

    together = moments(torch.cat([baseline.expand(4, -1, -1), new], -2))
    alone = [torch.stack(own) for own in zip(*(moments(torch.cat([baseline, x])) for x in new))]
    for a, b in zip(together, alone):
        assert a.allclose(b, rtol=1e-4, atol=1e-7)
        if name == "two" and at_nodes and a.ndim == 3:
            # Two outputs are coupled through factors, which at a node are those of rounding.
            a, b = (torch.stack([t[:, ::2, ::2], t[:, 1::2, 1::2]]) for t in (a, b))
        slopes = [torch.autograd.grad(t.sum(), new, retain_graph=True)[0] for t in (a, b)]
        assert slopes[0].allclose(slopes[1], rtol=1e-3, atol=1e-6)
    predicted = result.predict(new.detach()[:, 1])
    last = together[1].diagonal(0, -2, -1)[:, -result.Y.shape[-1] :]
    assert last.allclose(predicted.distribution.scale.square().view_as(last))


def test_equal_rows_that_are_variables_keep_their_gradients():
    model, X = fit("kink").model, SQUARE.sample(2, seed=1)
    one, many = X.clone().requires_grad_(), X.repeat(3, 1, 1).requires_grad_()
    (expected,) = torch.autograd.grad(model.posterior(one).mean.sum(), one)
    whole = torch.cat([many[:, :1], many[:, 1:]], -2)
    assert torch.autograd.grad(model.posterior(whole).mean.sum(), many)[0].allclose(expected)


def test_a_baseline_is_computed_once(monkeypatch):
    result, sizes = fit("noisy"), []
    acqf = qLogNoisyExpectedImprovement(result.model, result.X, sampler(), prune_baseline=False)
    X, at = SQUARE.sample(5, seed=1).unsqueeze(1).requires_grad_(), result.posterior.at
    acqf(X), acqf(X)
    monkeypatch.setattr(result.posterior, "at", lambda X: sizes.append(X.numel()) or at(X))
    acqf(X)
    assert sizes == [X.numel()]


def test_cached_roots_give_the_same_values():
    result, X = fit("noisy"), SQUARE.sample(10, seed=1).view(5, 2, 2)
    values = []
    for cached in (True, False):
        options = {"cache_root": cached, "prune_baseline": False, "X_pending": X[0] / 2}
        acqf = qLogNoisyExpectedImprovement(result.model, result.X, sampler(4096), **options)
        assert acqf._cache_root is cached
        values.append(acqf(X).exp())
    assert values[0].allclose(values[1], rtol=0.05, atol=3e-4)


def test_short_steps_of_a_nearly_exact_fit_are_smooth():
    result = fit("exact")
    line = 0.32 + 1e-8 * torch.arange(12.0).double().view(-1, 1, 1, 1).expand(-1, 1, 1, 2)
    computed = result.predict(line[:, 0, 0]).mean.flatten()
    moving = [result.model.posterior(x.clone().requires_grad_()).mean for x in line]
    followed = torch.cat(moving).detach().flatten()
    assert followed[2:].diff(2).abs().max() < 1e-3 * computed.diff(2).abs().max()
    assert (followed - computed).abs().max() < 1e-7
    (slope,) = torch.autograd.grad(
        result.model.posterior(x := line[5].clone().requires_grad_()).mean, x
    )
    assert followed[2:].diff().allclose(1e-8 * slope.sum(), rtol=1e-2, atol=0)


def test_the_variance_has_no_ridge_where_a_point_shares_an_input_with_a_node():
    cube = pn.Uniform([0] * 4, 1)
    X, points = cube.sample(32, seed=0, method="sobol"), cube.sample(32, seed=1)
    Y = (X.sum(-1) - 2).abs() - 0.5
    result = pn.integrate_data(X, Y, cube, families=[pn.families.Stationary])
    points[:, 0] = X[:, 0]
    lines = points + 1e-6 * torch.tensor([-1, 0, 1]).view(3, 1, 1) * torch.eye(4).double()[0]
    scales = result.posterior.at(lines).errors[1].scale[:, 0]
    assert (scales.log().diff(2, 0).abs() < 1e-7).all()


def test_an_expectation_takes_few_points_for_its_variance():
    result, x = fit("kink"), torch.linspace(0, 1, 5).double().unsqueeze(-1)
    w = (torch.arange(256).double() + 0.5) / 256
    dense = result.model.posterior(torch.stack(torch.broadcast_tensors(x, w), -1)).distribution
    found = pn.IntegratedModel(result.model, pn.Uniform(0, 1), dims=[1]).posterior(x[:, None])
    stddev = dense.covariance_matrix.mean((-2, -1)).sqrt()
    assert found.variance.sqrt().flatten().allclose(stddev, rtol=0.1)
    assert ((found.mean.flatten() - dense.mean.mean(-1)).abs() < 0.25 * stddev).all()


@pytest.mark.parametrize("name", ["exact", "noisy"])
def test_a_step_finds_the_top_without_a_warning(name):
    result, grid = fit(name), SQUARE.sample(1024, seed=0, method="sobol")
    acqf = qLogNoisyExpectedImprovement(result.model, result.X, sampler())
    best = optimized(acqf, restarts=8)
    assert acqf(best) >= acqf(grid.unsqueeze(1)).max() and hills(best) > hills(grid).max() - 0.1


def test_a_constraint_on_another_output():
    result = fit("two")
    limit = [lambda Y: Y[..., 1] + 0.2]
    acqf = qLogNoisyExpectedImprovement(result.model, result.X, sampler(), FIRST, constraints=limit)
    assert kink(optimized(acqf)) < -0.17


def test_draws_of_several_outputs_have_the_covariance():
    X, weights = SQUARE.sample(3, seed=1), torch.tensor([1.0, -2.0]).double()
    model = fit("two").model
    matrix = pn.models.posterior_of(model, pn.Evaluation(X)).covariance
    draws = sampler(4096)(model.posterior(X)).flatten(1)
    unit = matrix.diagonal().sqrt()
    assert ((draws.mT.cov() - matrix) / unit / unit[:, None]).abs().max() < 0.02
    assert model.posterior(X).distribution.covariance_matrix.allclose(matrix, atol=1e-10)
    summed = model.posterior(X, posterior_transform=ScalarizedPosteriorTransform(weights))
    assert summed.variance[0].allclose(weights @ matrix[:2, :2] @ weights)


@pytest.mark.parametrize(
    "risk, of",
    [
        (Expectation(8), lambda y: y.mean(-1)),
        (WorstCase(8), lambda y: y.amin(-1)),
        (CVaR(0.75, 8), lambda y: y.sort().values[:, :3].mean(-1)),
        (VaR(0.75, 8), lambda y: y.sort().values[:, 2]),
    ],
)
def test_risk_measures_over_appended_features(risk, of):
    result, x = fit("exact"), torch.linspace(0, 1, 5).double().view(-1, 1, 1)
    model = result.model.with_input_transform(AppendFeatures(W))
    truth = of(hills(torch.cat(torch.broadcast_tensors(x, W), -1)))
    assert qSimpleRegret(model, sampler(), risk)(x).allclose(truth, atol=1e-3)
    assert result.model.posterior(result.X).mean.shape == result.Y.shape


def test_paths_follow_the_transform():
    model = fit("exact").model.with_input_transform(AppendFeatures(W))
    draws = draw_matheron_paths(model, torch.Size([2]))(W[:1])
    assert draws.allclose(hills(torch.cat([W[:1].expand_as(W), W], -1)), atol=1e-3)


@pytest.mark.parametrize("way", ["copy", "attribute", "members", "chain"])
@pytest.mark.parametrize("name", ["kink", "two"])
def test_ways_to_attach_a_transform(name, way):
    result, X, shifts = fit(name), SQUARE.sample(3, seed=1), 0.05 * (W - 0.5).expand(-1, 2)
    transform, model = InputPerturbation(shifts), copy.deepcopy(result.model)
    if way == "chain":
        box = Normalize(2, bounds=3 * SQUARE.bounds - 1)
        transform = ChainedInputTransform(first=transform, second=box)
    if way == "copy":
        model = result.model.with_input_transform(transform)
    for part in (
        getattr(model, "models", [model]) if way == "members" else [model] * (way != "copy")
    ):
        part.input_transform = transform
    found = model.train().eval().posterior(X)
    expected = result.model.posterior((X.unsqueeze(1) + shifts).flatten(0, 1))
    assert found.mean.allclose(expected.mean) and found.variance.allclose(expected.variance)
    assert pn.integrate_model(model, SQUARE).mean.allclose(result.mean)


def test_a_transform_of_the_data_is_refused():
    model = fit("kink").model.with_input_transform(FilterFeatures(torch.tensor([1, 0])))
    with pytest.raises(ValueError, match="FilterFeatures would change the data"):
        model.posterior(SQUARE.sample(2, seed=0))


def test_a_robust_step_under_input_noise():
    result = fit("noisy")
    model = result.model.with_input_transform(InputPerturbation(0.2 * SQUARE.sample(8, 1) - 0.1))
    acqf = qLogNoisyExpectedImprovement(model, result.X, sampler(), Expectation(8))
    assert acqf._cache_root and hills(optimized(acqf, restarts=2)) > 0.8


@pytest.mark.parametrize("own", [False, True])
def test_a_noisy_improvement_of_a_risk_without_cached_roots_by_default(own):
    result, x = fit("two"), torch.linspace(0, 1, 5).double().view(-1, 1, 1)
    model = pn.FunctionalGP(result.X, result.Y[:, 0]) if own else result.model
    model, baseline = model.with_input_transform(AppendFeatures(W)), x[-1]
    risk = CVaR(0.75, 8, preprocessing_function=lambda Y: Y.sum(-1))
    acqf = qLogNoisyExpectedImprovement(model, baseline, sampler(1024), risk)
    draws = risk(sampler(1024)(model.posterior(torch.cat([baseline.expand_as(x), x], -2))))
    assert acqf(x).exp().allclose(draws.diff().relu().mean(0)[:, 0], rtol=0.02, atol=2e-3)


def test_evening_out_the_rounding_keeps_the_correlations():
    model, found = copy.deepcopy(fit("exact").model), []
    for step in range(4):
        X = (0.3 + 0.01 * W.expand(1, -1, 2) + 0.004 * step).requires_grad_()
        found = [model.posterior(X).distribution.covariance_matrix[0].detach()]
    found.append(model.posterior(X.detach()).distribution.covariance_matrix[0])
    followed, plain = (C / C.diagonal().sqrt() / C.diagonal().sqrt()[:, None] for C in found)
    assert not found[0].equal(found[1]) and followed.allclose(plain, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["kink", "two"])
def test_new_values_and_fantasies_keep_the_transform(name):
    result, X = fit(name), SQUARE.sample(2, seed=4)
    model = result.model.with_input_transform(AppendFeatures(X[:, 1:]))
    Y = result.predict(X).mean.view(2, -1) + 0.01
    assert model.condition_on_observations(X, Y).posterior(X[:1, :1]).mean[0].allclose(Y[0])
    fantasies = model.fantasize(X, sampler(4)).posterior(X[:1, :1])
    assert fantasies.mean.shape == (4, 2, Y.shape[-1])
    assert (fantasies.variance[:, 0] < 1e-4 * model.posterior(X[:1, :1]).variance[0]).all()


@pytest.mark.parametrize("name", ["noisy", "two"])
def test_the_knowledge_gradient_has_its_gradient(name):
    options = {"objective": FIRST, "inner_sampler": sampler(8)} if name == "two" else {}
    acqf = qKnowledgeGradient(fit(name).model, 2, sampler(2), X_pending=W[:2].mT, **options)
    X = SQUARE.sample(6, seed=3).view(2, 3, 2).requires_grad_()
    assert torch.autograd.gradcheck(acqf, X, eps=1e-5, atol=1e-4, rtol=1e-3, fast_mode=True)
