"""Results stay on the device of the inputs, and equal those on the CPU.

The CUDA cases skip without CUDA. The others run on a simulated device, which finds tensors on the
wrong device but says nothing about a GPU's arithmetic or speed.
"""

import contextlib
import os
from unittest import mock

import pytest
import scipy.stats
import torch
import torch.distributions as td
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Normalize
from elsewhere import elsewhere
from gpytorch import kernels as gk

import pn_torch as pn
from pn_torch.methods.dense.strategy import Integration
from pn_torch.methods.lattice import WithLattices


def square(t):
    return pn.Uniform(t([0, 0]), t([1, 1]))


def wave(X):
    return (3 * X.sum(-1)).sin() + (X[..., 0] - 0.4).abs()


def data(t, n=12):
    X = square(t).sample(n, 0, "sobol")
    return X, wave(X)


def everything(result):
    assert result.rsample(2).device == result.mean.device
    return result.mean, result.covariance, *result.interval(), result.weights


def embeddings(t):
    X, found = data(t, 3)[0], []
    measures = [
        square(t),
        pn.Gaussian(t([0, 1]), t([[1, 0.3], [0.3, 1]])),
        pn.Product(td.Gamma(t(3), t(2)), td.Bernoulli(t(0.3))),
        pn.Mixture([1, 2], [square(t), pn.Empirical(X)]),
    ]
    kernels = [gk.RBFKernel() + gk.PolynomialKernel(2), pn.kernels.ProductMaternKernel(2.5)]
    pairs = [(kernels[0], m) for m in measures] + [(kernels[1], m) for m in measures[::2]]
    pairs += [(k, square(t)) for k in (gk.MaternKernel(), gk.PeriodicKernel())]
    for kernel, measure in pairs:
        kernel = kernel.to(X)
        found += [pn.kernel_mean(kernel, measure, X), pn.kernel_variance(kernel, measure)]
    return found


def distributions(t):
    parts = td.LogNormal(t(0), t(0.5)), td.Poisson(t(2)), scipy.stats.beta(2, 3)
    copula = pn.GaussianCopula([parts[0], square(t).marginal([0]), parts[2], 3], 0.4)
    angle = pn.as_measure(td.VonMises(t(0), t(2)))
    X = copula.sample(4, seed=0)
    return [pn.Product(*parts).sample(4, seed=0), X, copula.standardize(X), angle.bounds]


def model(t):
    X, y = data(t)
    gp = pn.FunctionalGP(X, y).condition(pn.operators.Laplacian().at(X[:2]), [0.0, 1.0])
    gradients = torch.autograd.grad(gp.compute_custom_loss(), list(gp.parameters()))
    return *everything(pn.integrate_model(gp, square(t))), gp.posterior(X / 2).variance, *gradients


def moved_model(t):
    X, y = data(t)
    return everything(pn.integrate_model(pn.FunctionalGP(X.cpu(), y.cpu()).to(X), square(t)))


def moved_result(t):
    X, y = data(t)
    model = pn.integrate_data(X.cpu(), y.cpu(), square(t).to("cpu")).model.to(X)
    points = (X[:2] / 2).requires_grad_()
    variance = model.condition_on_observations(X[:1] / 3, y[:1]).posterior(points).variance
    slopes = torch.autograd.grad(variance.log().sum(), points)[0]
    return variance.log(), slopes, pn.integrate_model(model, square(t)).variance.log()


def outputs(t):
    X, y = data(t)
    B, long = [[1, 0.5], [0.5, 1]], torch.cat([X, (X[:, :1] > 0.5).double()], -1)
    models = [pn.KroneckerGP(X, X * y[:, None], noise, B) for noise in (None, 0.01)]
    models.append(pn.MultiOutputGP(long, y, task_covariance=B))
    return [part for gp in models for part in everything(pn.integrate_model(gp, square(t)))]


def lattice_model(t):
    X = square(t).sample(32, 0, "lattice")
    gp = pn.LatticeGP(X, wave(X))
    return *everything(pn.integrate_model(gp, square(t))), gp.posterior(X[:2] / 2).mean


def design(t):
    criterion = pn.qBPN(pn.FunctionalGP(*data(t)), square(t))
    return [pn.optimal_design(criterion, square(t), 3, s, maxiter=3) for s in (True, False)]


def expectation(t):
    (X, y), w = data(t), pn.Empirical(t([0.2, 0.7]))
    model = SingleTaskGP(X, y.exp().unsqueeze(-1), outcome_transform=Log())
    acqf = pn.qIntegratedKnowledgeGradient(model, w, [1], t([[0], [1]]), num_decisions=8)
    return acqf.best, acqf(0.9 * X[:2, None]), acqf(0.9 * X[:2])


def default_inference(t):
    result, X = pn.integrate_data(*data(t), square(t)), square(t).sample(3, 1)
    return *everything(result), result.predict(X).stddev, result.model.posterior(X).variance


def curves(t):
    X, Q = square(t).sample(10, 0, "sobol"), pn.quantities
    Y = (X[:, :1] * torch.arange(12).to(X)).sin() + X[:, 1:]
    shares, related = (
        pn.integrate_data(X, y, square(t))
        for y in (Y.softmax(-1), Y[:, [1, 1, 2]] + Y[:, :3].mean(0))
    )
    found = shares.estimate(
        [Q.Quantile(0.9), Q.SobolIndices(), Q.Mean(transform=lambda Y: Y.amax(-1))]
    )
    return shares.mean, related.mean, related.paths(X / 2, 2).shape[0] + found.mean


def chain_draws(t):
    samples = pn.Gaussian(t([0, 0]), t(1)).sample(128, 0)
    draws = pn.Draws(samples, lambda X: -X.square().sum(-1) / 2)
    result = pn.integrate(lambda X: X.sum(-1).sin(), draws, 8, adaptive=False)
    return result.mean, result.stddev


def observed_gradients(t):
    X = square(t).sample(8, 0, "sobol")
    slopes = X.sum(-1, keepdim=True).cos() + X.flip(-1)
    result = pn.integrate_data(X, X.sum(-1).sin() + X.prod(-1) - 1, square(t), gradients=slopes)
    return result.mean, result.predict(X / 2).mean


def adaptive_nodes(t):
    line = pn.Uniform(t(0), t(1))
    return [pn.integrate(lambda X: X**-0.5 + (X > 0.4), line, 12, progress=False).X]


def lattice_path(t):
    strategy = WithLattices(Integration(square(t)), switch=8)
    return everything(pn.Study(strategy, 8 + 256).run(wave, progress=False))


def other_measures(t):
    sphere = pn.UniformSphere(3, t(0).device)
    measures = sphere, pn.Gaussian(t([0, 1]), t([[1, 0.3], [0.3, 1]])), td.LogNormal(t(0), t(0.5))
    results = [pn.integrate(lambda X: X.sum(-1).cos(), m, 8, progress=False) for m in measures]
    return [part for result in results for part in everything(result)[:3]]


def stock_model(t):
    X, y = data(t)
    gp = SingleTaskGP(X, y[:, None], input_transform=Normalize(2))
    expectation = pn.IntegratedModel(gp, pn.Uniform(t(0), t(1)), dims=[1])
    return *everything(pn.integrate_model(gp, square(t))), expectation.posterior(X[:2, :1]).mean


def criteria(t):
    gp, X = pn.FunctionalGP(*data(t)), square(t).sample(6, 1).view(3, 2, 2).requires_grad_()
    target = pn.Evaluation(square(t).sample(3, 2))
    losses = pn.losses.SquaredError(), pn.losses.Norm(3), pn.losses.Norm(torch.inf)
    functions = [pn.qBPN(gp, target, loss) for loss in losses]
    functions += [pn.qDOptimality(gp, target), pn.qInformationGain(gp, target)]
    values = [function(X) for function in functions]
    return *values, torch.autograd.grad(sum(values).sum(), X)[0]


def levels(t):
    X, y = data(t)
    pairs = [(X, y), (X[:6], 2 * y[:6] + X[:6, 0] ** 2)]
    both = pn.integrate_multilevel, pn.integrate_multi_fidelity_data
    limit = both[1](pairs, square(t), step_sizes=[2, 1])
    return [limit.mean, *(function(pairs, square(t)).mean for function in both)]


def pde(t):
    line = pn.Uniform(t(0), t(1))
    solution = pn.solve_pde(-pn.operators.Laplacian(), 2, line, pn.Dirichlet(0), 6)
    return [solution.posterior(t([[0.5]])).mean]


def evidence(t):
    prior = pn.Gaussian(t(0), t(1))
    return [pn.log_evidence(lambda X: -4 * X**2, prior, budget=10, progress=False).mean]


def quantities(t):
    Q, measure = pn.quantities, pn.Gaussian(t([0, 0]), t([1, 1]))
    X = measure.sample(10, 0, "sobol")
    result = pn.integrate_data(X, X.sum(-1), measure)
    asked = [Q.StdDev(), Q.Quantile(0.9), Q.Probability(above=5), Q.SobolIndices()]
    found = result.estimate(asked)
    return found.mean, *found.interval(), pn.qQuantityRisk(result, asked[1])(X[:1] + 1).sign()


def long_table(t):
    Q, X = pn.quantities, square(t).sample(1100, 0)
    Y = X.sum(-1) + 100 * ((X - 0.6).norm(dim=-1) < 0.04)
    with mock.patch.multiple("pn_torch.methods.dense.inference", _SOLVED=512, _CENTRES=64):
        result = pn.integrate_data(X, Y, square(t))
    thin = result.estimate(Q.Probability(above=0.3, below=0.3001))
    return result.mean, result.predict(X[:2] / 2).mean, thin.mean


def related(t):
    def f(X, T):
        return wave(X * (T if torch.is_tensor(T) else 2))

    results = [pn.integrate_related(f, square(t), at, 8) for at in (t([1, 2, 3]), ["a", "b"])]
    return [part for r in results for part in (r.mean, r.covariance, *r.interval())]


def labels(t):
    inputs = {"k": pn.Categorical({"a": 0.6, "b": 0.39, "c": 0.01}), "x": pn.Uniform(t(0), t(1))}
    result = pn.integrate(wave, inputs, 5, adaptive=False)
    return *everything(result), result.estimate(pn.quantities.SobolIndices("second")).mean


def decisions(t):
    def f(X):
        return torch.stack([-((X[:, 0] - 0.9) ** 2), 1 - X[:, 0] - X[:, 1] / 2], -1)

    limit = pn.Constraint(pn.quantities.Probability(below=0), 1, at_most=0.01)
    result = pn.maximize(
        f, t([[0], [1]]), pn.Uniform(t(0), t(1)), budget=12, constraints=limit, q=6
    )
    return result.best.round(decimals=1), result.at(t([0.5])).mean.round(decimals=2)


QUICK = distributions, model, moved_model, moved_result, outputs, lattice_model, criteria
SLOW = embeddings, stock_model, design, default_inference, lattice_path, other_measures
SLOW += chain_draws, adaptive_nodes, levels, pde, evidence, expectation, quantities
SLOW += long_table, related, observed_gradients, curves, labels
SLOW += (decisions,)


@pytest.fixture(params=["cuda", "simulated"])
def device(request, case):
    if request.param == "simulated":
        if case in SLOW and not os.environ.get("PN_SIMULATE_ALL"):
            pytest.skip("slow on the simulated device; set PN_SIMULATE_ALL=1")
        return elsewhere()
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return contextlib.nullcontext(torch.device("cuda", 0))


@pytest.mark.parametrize("case", QUICK + SLOW)
def test_results_follow_the_inputs(case, device):
    def tensors_on(place):
        return lambda values: torch.tensor(values, dtype=torch.float64).to(place)

    with device as place:
        found = case(tensors_on(place))
        assert all(tensor.device == place for tensor in found)
        found = [tensor.detach().cpu() for tensor in found]
    for ours, expected in zip(found, case(tensors_on("cpu")), strict=True):
        # Optimisers magnify differences in rounding.
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_keeps_the_belief_of_a_results_model(dtype):
    def t(values):
        return torch.tensor(values, dtype=torch.float64)

    result = pn.integrate_data(*data(t), square(t))
    found = pn.integrate_model(result.model.to(dtype), square(t))
    torch.testing.assert_close(found.stddev, result.stddev, rtol=1e-4, atol=0)


def test_the_simulated_device_refuses_what_cuda_refuses():
    with elsewhere() as place:
        there = torch.ones(2, device=place)
        assert (there * torch.tensor(2.0)).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(2)
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()
