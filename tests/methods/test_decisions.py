"""Decisions under uncertainty, against optima that are known in closed form."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel
from scipy.stats import norm

import pn_torch as pn
from pn_torch.inference.model import ModelPosterior
from pn_torch.methods.decisions.problem import Goal, Problem
from pn_torch.methods.decisions.score import Score

Q = pn.quantities
LINE, UNIT, NORMAL = [[0.0], [1.0]], pn.Uniform(0, 1), pn.Gaussian(0, 1)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def covers(result, truth, slack=0.0):
    lower, upper = result.interval()
    return lower.item() - slack <= truth <= upper.item() + slack


def portfolio(X):
    x, w = X.unbind(-1)
    return x + x**2 * w


def beam(size, load):
    return {"cost": size**2, "margin": size - math.exp(0.2 * load)}


class Exact(ModelPosterior):
    """A known function, with a little doubt."""

    def __init__(self, f, dim):
        X = pn.Uniform([0] * dim, 1).sample(2, 0)
        super().__init__(pn.FunctionalGP(X, X[:, 0] * 1e-6))
        self.f = f

    def mean(self, X):
        return self.f(X)[:, None]


@pytest.mark.parametrize("chance", [1e-2, 1e-6])
def test_a_rare_limit_is_summed_in_its_tail(chance):
    w = pn.Gaussian([0.0] * 6, 1.0)
    problem = Problem.of(LINE, w, Goal(Q.Mean(), 0, 1), (), False)
    margin = Exact(lambda X: 5 * X[:, 0] - (X[:, 1:].sum(-1) / 6**0.5 / 4).exp(), 7)
    score = Score(Goal(Q.Probability(below=0), 0, -1, chance), margin, problem, 0)
    limits = 5 * tensor([0.2, 0.9]) - score.mean(tensor([[0.2], [0.9]]), 1024)
    assert norm.sf(4 * limits.log()) == pytest.approx([chance] * 2, rel=0.25)


def test_a_shortfall_and_further_estimates_at_its_optimum():
    factor = norm.pdf(norm.ppf(0.05)) / 0.05
    result = pn.maximize(portfolio, LINE, NORMAL, Q.ExpectedShortfall(0.05), budget=16)
    x = result.best.item()
    assert x == pytest.approx(1 / (2 * factor), abs=0.01)
    assert covers(result, x - factor * x**2) and result.stddev < 0.01
    assert result.estimate(Q.StdDev()).mean.item() == pytest.approx(x**2, rel=0.01)
    assert covers(result.estimate(Q.Mean()), x, 1e-9)
    assert result.at([0.5, 0.8]).mean.tolist() == pytest.approx(
        [t - factor * t**2 for t in (0.5, 0.8)], abs=0.02
    )
    assert result.predict([[0.5, 1.0]]).mean.item() == pytest.approx(0.75, abs=0.01)
    assert str(result).startswith("Best decision: [0.2")
    with pytest.raises(ValueError, match="pn.maximize"):
        result.save("decision.json")


def test_a_chance_constraint_holds_and_is_tight():
    rare = pn.Constraint(Q.Probability(below=0), "margin", at_most=1e-3)
    result = pn.minimize(
        beam, {"size": (1, 3)}, {"load": NORMAL}, budget=16, constraints=rare, keywords=True
    )
    chance = norm.sf(math.log(result.decision["size"]) / 0.2)
    assert result.feasible and 5e-4 < chance <= 1e-3 and covers(result.constraints[0], chance, 1e-5)
    assert "Probability below 0 (margin) at most 0.001: " in str(result)


def test_where_nothing_is_feasible_the_result_says_so():
    limit = pn.Constraint(Q.Mean(), 1, at_least=2)
    f = lambda X: torch.stack([-X[:, 0], X[:, 0] + X[:, 1]], -1)  # noqa: E731
    result = pn.maximize(f, LINE, UNIT, budget=10, constraints=[limit], adaptive=False)
    assert not result.feasible and result.best.item() == pytest.approx(1, abs=0.05)
    assert "No decision was found" in str(result)


def test_input_noise_prefers_the_broad_peak():
    def f(X):
        return 1.5 * (-(((X - 0.2) / 0.03) ** 2) / 2).exp() + (-(((X - 0.7) / 0.15) ** 2) / 2).exp()

    result = pn.maximize(f, LINE, pn.Gaussian(0, 0.08**2), budget=20, perturb=True)
    assert result.best.item() == pytest.approx(0.7, abs=0.01)
    w = pn.Gaussian(0, 0.08**2).sample(2**14, 0, "sobol")
    assert covers(result, f(result.best + w).mean().item(), 1e-5)


class Spread(Q.Quantity):
    def of(self, values, weights):
        return (values - (values @ weights)[..., None]).abs() @ weights


@pytest.mark.parametrize(
    ("quantity", "best"),
    [
        (Q.StdDev(), 0.6),
        (Spread(), 0.6),
        (Q.Probability(above=1.5), 0.55),
        (Q.Quantile(0.9), 0.6 - 0.5 / norm.ppf(0.9) / 8),
        (Q.Mean(transform=lambda Y: (Y[:, 0] - 0.5 * Y[:, 1]).square()), None),
    ],
)
def test_any_quantity_is_minimised(quantity, best):
    def f(X):
        x, w = X.unbind(-1)
        return torch.stack([0.5 * x + (0.5 + 4 * (x - 0.6) ** 2) * w, x + 0 * w], -1)

    x = torch.linspace(0, 1, 1001, dtype=torch.float64)
    if isinstance(quantity, Q.Probability):
        best = x[((1.5 - 0.5 * x) / (0.5 + 4 * (x - 0.6) ** 2)).argmax()].item()
    result = pn.minimize(f, LINE, NORMAL, quantity, budget=24, adaptive=False)
    assert result.best.item() == pytest.approx(best or 0.6, abs=0.02)


def test_a_label_and_a_corner_are_found_and_chosen_values_are_allowed_for():
    def f(wood, size, w):
        return {"oak": 1.0, "pine": 0.0, "ash": 2.0}[wood] + size * w

    bounds = {"wood": pn.Categorical(["oak", "ash", "pine"]), "size": (0, 1)}
    result = pn.maximize(f, bounds, {"w": UNIT}, budget=18, keywords=True)
    assert result.decision == {"wood": "ash", "size": pytest.approx(1)} and covers(result, 2.5)


def test_the_best_of_equal_noisy_options_is_not_taken_at_its_word():
    random = torch.Generator().manual_seed(1)
    study = pn.DecisionStudy(LINE, UNIT, budget=40)
    X = pn.Uniform([0, 0], 1).sample(40, 0, "sobol")
    Y = (40 * X[:, 0]).sin() + 0.5 * torch.randn(40, generator=random, dtype=torch.float64)
    study.add(X, Y, 0.25)
    result = study.result()
    median, (lower, upper) = result.distribution.quantile(0.5), result.interval()
    assert result.diagnostics["optimism"] > 0.3 and median - lower > 1.1 * (upper - median)


def test_a_decision_keeps_away_from_failing_runs():
    def f(X):
        return (X[:, 0] + 0.1 * X[:, 1]).where(X[:, 0] < 0.7, math.nan)

    result = pn.maximize(f, LINE, UNIT, budget=20, catch=ValueError)
    assert 0.55 < result.best.item() < 0.7 and covers(result, result.best.item() + 0.05, 1e-6)
    assert covers(result.estimate(Q.Failure()), 0.0)
    assert result.failures.mass < 0.2 and result.failures.chance(tensor([[0.9, 0.5]])) > 0.9
    assert f"at this decision fails with a chance of {result.failures.mass:.2g}," in str(result)


def test_a_limit_on_failures_that_so_few_runs_cannot_show_leaves_the_best_decision():
    limit, f = pn.Constraint(Q.Failure(), at_most=0.05), lambda X: (X[:, 0] - X[:, 1]).square()
    result = pn.minimize(f, LINE, UNIT, budget=12, constraints=limit, adaptive=False)
    assert not result.feasible and result.best.item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("edge", [1.0, 0.8])
def test_failures_that_no_decision_avoids_do_not_choose_it_unannounced(edge):
    study = pn.DecisionStudy([[0, 0], [1, 1]], UNIT, maximize=False)
    X = pn.Uniform([0, 0, 0], 1).sample(40, 1, "sobol")
    Y = (X[:, :2] - 0.4).square().sum(-1) + 0.1 * X[:, 2]
    study.add(X, Y.where((X[:, 2] < 0.7) & (X[:, 0] < edge), math.nan), nan_is_failure=True)
    result = study.result()
    assert ("for the fewest failures" in str(result)) == (edge < 1)
    assert edge < 1 or result.best.tolist() == pytest.approx([0.4, 0.4], abs=0.05)


@pytest.mark.parametrize(
    ("quantity", "exact"),
    [
        (Q.Quantile(0.9), lambda x: x + x**2 * norm.ppf(0.9)),
        (Q.ExpectedShortfall(0.05), lambda x: x - x**2 * norm.pdf(norm.ppf(0.05)) / 0.05),
        (Q.Probability(below=0), lambda x: torch.special.ndtr(-1 / x)),
        (Q.StdDev(), lambda x: x**2),
    ],
)
def test_the_band_of_an_exact_fit_has_the_error_of_its_sums(quantity, exact):
    result = pn.maximize(portfolio, LINE, NORMAL, quantity, budget=20, adaptive=False)
    x = torch.linspace(0.3, 1, 8, dtype=torch.float64)
    lower, upper = result.at(x).interval()
    assert ((lower <= exact(x)) & (exact(x) <= upper)).all() and (upper - lower).max() < 0.1


def test_a_limit_on_an_output_that_is_mostly_zero():
    def f(X):
        return torch.stack([X[:, 0], (X[:, 0] + 0.5 * X[:, 1] - 0.9).relu()], -1)

    limit = pn.Constraint(Q.Probability(above=0), 1, at_most=0.1)
    result = pn.maximize(f, LINE, UNIT, budget=20, constraints=limit, q=10, output_range=(0, None))
    assert result.feasible and 0.4 < result.best.item() <= 0.45


def test_a_journal_resumes_and_refuses_another_problem(tmp_path):
    path, calls = tmp_path / "run.jsonl", []

    def f(X):
        calls.append(len(X))
        return -(X[:, 0] - X[:, 1]).square()

    with ThreadPoolExecutor(2) as pool:
        first = pn.maximize(f, LINE, UNIT, budget=12, executor=pool, path=path, q=6, version="1")
    calls.clear()
    again = pn.maximize(f, LINE, UNIT, budget=12, path=path, version="1")
    assert not calls and again.best.equal(first.best)
    for call in (
        lambda: pn.minimize(f, LINE, UNIT, budget=12, path=path),
        lambda: pn.maximize(f, LINE, UNIT, Q.StdDev(), budget=12, path=path),
        lambda: pn.maximize(f, [[0], [2]], UNIT, budget=12, path=path),
        lambda: pn.integrate(f, pn.Uniform([0, 0], 1), budget=12, path=path),
    ):
        with pytest.raises(pn.JournalError):
            call()
    more = pn.maximize(f, LINE, UNIT, budget=14, resume=first, version="1")
    assert sum(calls) == 2 and more.X[:12].equal(first.X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtol": 0.1}, "no rtol"),
        ({"costs": [1, 2]}, "no costs"),
        ({"quantity": Q.SobolIndices()}, "one number"),
        ({"quantity": Q.Failure()}, "not its objective"),
        ({"quantity": Q.Mean(given_success=True)}, "given_success"),
        ({"bounds": [[0.5], [0.5]]}, "only one decision"),
        ({"bounds": [[0, 0], [1, 1]], "perturb": True}, "needs 2 inputs"),
        ({"bounds": {"wood": pn.Categorical(["a", "b"])}, "perturb": True}, "Categorical"),
        ({"bounds": [(-5, 10), (0, 15)]}, "as in SciPy"),
        ({"bounds": {"x": (0, 1, 2)}}, "must be a pair"),
        ({"measure": pn.Lebesgue(0, math.inf)}, "region"),
    ],
)
def test_bad_input_is_refused_before_any_evaluation(options, message):
    with pytest.raises(ValueError, match=message):
        pn.maximize(**{"f": pytest.fail, "bounds": LINE, "measure": UNIT} | options)


def test_a_function_of_the_decision_alone_is_shown_the_way():
    with pytest.raises(TypeError, match=r"perturb=True.*pn.Product\(0, 0\)"):
        pn.maximize(pytest.fail, [[0, 0], [1, 1]], None)
    f = lambda X: (X - 0.3).square().sum(-1)  # noqa: E731
    result = pn.minimize(f, [(0, 0), (1, 1)], pn.Product(0, 0), budget=12, perturb=True, q=12)
    assert result.best.tolist() == pytest.approx([0.3, 0.3], abs=0.02)


def test_a_constraint_needs_a_possible_limit():
    for limits in ({}, {"at_most": 2}, {"at_most": 0.1, "at_least": 0.2}):
        with pytest.raises(ValueError, match="at_most"):
            pn.Constraint(Q.Probability(below=0), **limits)


def fitted(outputs=1):
    X = pn.Uniform([0, 0], 1).sample(8, 0, "sobol")
    Y = torch.stack([(5 * X[:, 0]).sin() * X[:, 1], 0.9 - X.sum(-1) * X[:, 0]], -1)
    return SingleTaskGP(X, Y[:, :outputs], torch.full_like(Y[:, :outputs], 1e-3)).eval()


@pytest.mark.parametrize("q", [1, 2])
def test_the_criterion_is_the_rise_on_botorchs_fantasies(q):
    model, w = fitted(), pn.Empirical([0.1, 0.5, 0.8], [1, 2, 1])
    options = pn.Empirical(torch.linspace(0, 1, 9))
    sampler = SobolQMCNormalSampler(torch.Size([2048]), seed=0)
    acqf = pn.qQuantityKnowledgeGradient(model, w, options, noise=1e-3, sampler=sampler)
    X, pairs = (
        tensor([[0.3, 0.6], [0.5, 0.3]])[:q],
        torch.cartesian_prod(options.points[:, 0], w.points[:, 0]),
    )
    with torch.no_grad():
        now = (model.posterior(pairs).mean.view(9, 3) @ w.weights).max()
        noise = torch.full_like(X[:, :1], 1e-3) / model.outcome_transform.stdvs**2
        fantasy = model.fantasize(X, sampler, observation_noise=noise)
        after = (fantasy.posterior(pairs).mean.view(-1, 9, 3) @ w.weights).amax(-1).mean()
    assert acqf(X).exp().item() == pytest.approx((after - now).item(), rel=0.05)


def test_the_criterion_has_gradients_and_suits_botorchs_optimiser():
    limit = pn.Constraint(Q.Probability(below=0), 1, at_most=0.05)
    acqf = pn.qQuantityKnowledgeGradient(
        fitted(2), UNIT, LINE, Q.ExpectedShortfall(0.2), constraints=limit, num_decisions=12
    )
    X = tensor([[[0.3, 0.2], [0.45, 0.9]]]).requires_grad_()
    assert torch.autograd.gradcheck(acqf, X, atol=1e-4)
    both = acqf(X).item()
    found, value = optimize_acqf(acqf, acqf.space.bounds, 2, 1, 8, options={"maxiter": 8})
    assert found.shape == (2, 2) and value > acqf(tensor([[0.99, 0.5], [0.98, 0.4]]))
    acqf.set_X_pending(X[0, :1])
    assert acqf(X[:, 1:]).item() == pytest.approx(both)


def test_a_value_that_decides_a_constraint_is_worth_most():
    X = tensor([[0.0, 0.5], [0.3, 0.5], [1.0, 0.5]])
    kernel = RBFKernel(active_dims=[0]).double()
    kernel.lengthscale = tensor(0.15)
    margin = pn.FunctionalGP(X, tensor([1.0, 1.0, -1.0]), covar_module=kernel)
    square = pn.Uniform([0, 0], 1).sample(24, 0, "sobol")
    model = pn.models.ModelListGP(pn.FunctionalGP(square, square[:, 0]), margin)
    limit, options = pn.Constraint(Q.Mean(), 1, at_least=0), pn.Empirical([0.0, 0.3, 0.8])
    acqf = pn.qQuantityKnowledgeGradient(model, UNIT, options, constraints=limit)
    at = margin.posterior(tensor([[0.8, 0.5]]))
    chance = norm.cdf((at.mean / at.variance.sqrt()).item())
    assert acqf.best.item() == pytest.approx(0.3)
    # The last option is worth 0.5 more, if it turns out to be feasible.
    assert acqf(tensor([[0.8, 0.5]])).exp().item() == pytest.approx(0.5 * chance, rel=0.25)


def test_an_integrated_model_with_input_noise():
    X = pn.Uniform([-1, -1], 2).sample(64, 0, "sobol")
    model = pn.FunctionalGP(X, X[:, 0] ** 2 + X[:, 1].sin(), covar_module=RBFKernel().double())
    w = pn.Empirical([[-0.2, 0.1], [0.3, 0.0]], [3, 1])
    smooth, x = pn.IntegratedModel(model, w, perturb=True), tensor([[0.2, 0.4], [0.5, 1.9]])
    whole, sums = (
        model.posterior((x[:, None] + w.points).flatten(0, 1)),
        torch.block_diag(*[w.weights] * 2),
    )
    own = smooth.posterior(x)
    assert torch.allclose(own.mean, sums @ whole.mean)
    covariance = sums @ whole.distribution.covariance_matrix @ sums.mT
    assert torch.allclose(own.distribution.covariance_matrix, covariance, rtol=1e-3, atol=1e-12)
    smooth = pn.IntegratedModel(model, pn.Product(pn.Gaussian(0, 0.04), 0), perturb=True)
    assert smooth.posterior(x[:1]).mean.item() == pytest.approx(0.08 + math.sin(0.4), abs=2e-3)
    seen = smooth.condition_on_observations(tensor([[3.0, 3.0]]), tensor([[9.0]]))
    assert seen.perturb and seen.posterior(tensor([[3.0, 3.0]])).variance > 1e-6
    for acqf in (qLogExpectedImprovement(smooth, 1.0), PathwiseThompsonSampling(smooth)):
        assert acqf(x[:, None].requires_grad_()).isfinite().all()
