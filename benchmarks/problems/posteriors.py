"""Posteriors with a prediction to average, samplers for them, and references."""

# ruff: noqa: E731

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import loggamma
from scipy.stats import qmc
from torch.nn.functional import logsigmoid, softplus
from torch.special import log_ndtr, ndtr, ndtri


class Problem(NamedTuple):
    name: str
    dim: int
    log_prob: Callable
    f: Callable
    exact: float | None = None


def problem(kind, d, seed):
    """A model of this kind with d parameters, on data that the seed fixes."""
    random = np.random.default_rng([seed, d, *map(ord, kind)])
    n = int(random.integers(8, 16)) * d + 20

    def normal(*shape):
        return torch.tensor(random.standard_normal(shape))

    def design(k):
        A = normal(n + 3, k) + 0.7 * normal(n + 3, 1)
        A[:, 0] = 1
        return A[:n], A[n:], normal(k) / k**0.5

    def prior(T):
        return -T.square().sum(-1) / 8

    if kind == "rates":  # mixtures of Poisson log rates, and waves whose means are known
        counts, mixing = 5 + 20 * torch.tensor(random.random(d)), torch.eye(d) + 0.2 * normal(d, d)
        turns, phases = normal(d, 2) * (0.4 * counts / d).sqrt()[:, None], normal(2)
        shapes = counts.numpy()[:, None]
        logs = loggamma(shapes + 1j * turns.numpy()) - loggamma(shapes)
        logs = (logs - 1j * turns.numpy() * np.log(shapes)).sum(0) + 1j * phases.numpy()
        log_prob = lambda T: (T @ mixing - (T @ mixing).exp()) @ counts
        f = lambda T: (T @ mixing @ turns + phases).cos().sum(-1)
        return Problem(f"{kind} {d}", d, log_prob, f, np.exp(logs).real.sum())

    extra = {"linear": 1, "robust": 1, "weibull": 1, "counts": 1, "saturating": 2}.get(kind, 0)
    A, new, true = design(d - extra)
    eta, k = A @ true, d - extra
    if kind in ("logistic", "probit"):
        link, log_link = (torch.sigmoid, logsigmoid) if kind == "logistic" else (ndtr, log_ndtr)
        signs = 2.0 * (torch.tensor(random.random(n)) < link(eta)) - 1
        likelihood = lambda T: log_link(T @ A.T * signs).sum(-1)
        f = lambda T: link(T @ new.T).mean(-1) if seed % 2 else link(T @ new[0])
    elif kind == "poisson":
        y = torch.tensor(random.poisson((eta / 2).exp().numpy()), dtype=torch.float64)
        likelihood = lambda T: T @ (y @ A) - (T @ A.T).exp().sum(-1)
        f = lambda T: (T @ new.T).exp().sum(-1) if seed % 2 else (-(T @ new[0]).exp()).exp()
    elif kind == "linear":  # the chance that a new value exceeds a limit
        y = eta + normal(n)
        likelihood = lambda T: (
            -((y - T[:, :k] @ A.T).square().sum(-1) * (-2 * T[:, k]).exp()) / 2 - n * T[:, k]
        )
        f = lambda T: ndtr(((T[:, :k] - true) @ new[0] - 1) / T[:, k].exp())
    elif kind == "robust":  # Student's t errors, and the expected excess over a limit
        y = eta + torch.tensor(random.standard_t(4, n))
        likelihood = lambda T: (
            -2.5 * (((y - T[:, :k] @ A.T) / T[:, k:].exp()).square() / 4).log1p().sum(-1)
            - n * T[:, k]
        )
        f = lambda T: T[:, k].exp() * softplus((T[:, :k] - true) @ new[0] / T[:, k].exp())
    elif kind == "weibull":  # censored lifetimes, and the chance to survive
        t = eta + torch.tensor(random.exponential(size=n)).log() / 1.5
        t, died = t.clamp_max(t.quantile(0.8)), (t < t.quantile(0.8)).double()

        def likelihood(T):
            z = (t - T[:, :k] @ A.T) * T[:, k:].exp()
            return (z + T[:, k:]) @ died - z.exp().sum(-1)

        f = lambda T: (-(((true - T[:, :k]) @ new[0] - 0.3) * T[:, k].exp()).exp()).exp()
    elif kind == "counts":  # a gamma regression, and a prediction's mean plus its spread
        y = (eta / 2).exp() * torch.tensor(random.gamma(3, 1 / 3, n))

        def likelihood(T):
            shape, z = T[:, k].exp(), y.log() - T[:, :k] @ A.T
            return shape * (z - z.exp()).sum(-1) + n * (shape * T[:, k] - shape.lgamma())

        f = lambda T: (T[:, :k] @ new[0]).exp() * (1 + 2 * (-T[:, k] / 2).exp())
    elif kind == "saturating":  # a dose response, and the area under a predicted curve
        dose, grid = torch.tensor(random.uniform(0, 4, n)), torch.linspace(0, 6, 13).double()

        def curve(T, A, dose):
            return (T[:, :k] @ A.T).exp() * (1 - (-T[:, k : k + 1].exp() * dose).exp())

        y = (eta / 2).exp() * (1 - (-dose).exp()) + 0.25 * normal(n)
        likelihood = lambda T: (
            -((y - curve(T, A, dose)).square().sum(-1) * (-2 * T[:, -1]).exp()) / 2 - n * T[:, -1]
        )
        f = lambda T: curve(T, new[:1], grid).mean(-1)
    elif kind == "groups":  # log rates that share a normal prior, and the largest rate, smoothed
        exposure = torch.tensor(random.uniform(5, 30, d - 2))
        y = torch.tensor(random.poisson((exposure * (0.7 * normal(d - 2)).exp()).numpy())).double()

        def likelihood(T):
            rates, mean, scale = T[:, 2:], T[:, :1], T[:, 1]
            pooled = -(rates - mean).square().sum(-1) * (-2 * scale).exp() / 2 - (d - 2) * scale
            return rates @ y - rates.exp() @ exposure + pooled - 4 * (scale + 0.4).square()

        f = lambda T: (2 * T[:, 2:]).logsumexp(-1) / 2 + T[:, 1].exp()
    return Problem(f"{kind} {d}", d, lambda T: likelihood(T) + prior(T), f)


def laplace(problem):
    """The mode, and a root of the covariance there."""
    x = torch.zeros(problem.dim, dtype=torch.float64, requires_grad=True)
    search = torch.optim.LBFGS([x], max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        search.zero_grad()
        (value := -problem.log_prob(x[None])[0] / 20).backward()
        return value

    search.step(loss)
    hessian = torch.autograd.functional.hessian(lambda x: -problem.log_prob(x[None])[0], x.detach())
    return x.detach(), torch.linalg.cholesky(hessian.inverse())


def sample(problem, sampler, seed, chains=4, length=1000, warmup=150):
    """``chains x length x d`` draws by a random walk, Langevin or Hamiltonian Monte Carlo."""
    (mode, root), d = laplace(problem), problem.dim
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(warmup + length + 1, chains, d, generator=generator, dtype=torch.float64)
    U = torch.rand(2, warmup + length, chains, 1, generator=generator, dtype=torch.float64)
    leaps, target = {"walk": (0, 0.28), "langevin": (1, 0.6), "hamiltonian": (2, 0.8)}[sampler]

    def at(Z):
        if not leaps:
            return problem.log_prob(mode + Z @ root.T)[:, None], 0 * Z
        value = problem.log_prob(mode + (Z := Z.clone().requires_grad_()) @ root.T)
        return value.detach()[:, None], torch.autograd.grad(value.sum(), Z)[0]

    Z, size, states = noise[-1], 0.7, []
    value, slope = at(Z)
    for i, (p, u, jitter) in enumerate(zip(noise, *U)):
        step, new, q, force = size * (0.7 + 0.6 * jitter), Z, p, slope
        for _ in range(max(leaps, 1)):
            q = q + step / 2 * force
            proposed, force = at(new := new + step * q)
            q = q + step / 2 * force
        taken = u.log() < proposed - value + (p.square() - q.square()).sum(-1, keepdim=True) / 2
        Z, value, slope = (
            new.where(taken, Z),
            proposed.where(taken, value),
            force.where(taken, slope),
        )
        if i < warmup:
            size *= np.exp((taken.double().mean().item() - target) / (3 + i / 8))
        states.append(Z)
    return mode + torch.stack(states[warmup:], 1) @ root.T


def reference(problem, draws, size=2**15, sets=8):
    """E f, its standard error and the standard deviation of f, by importance sampling.

    The proposal is the draws' Gaussian with heavier tails, at scrambled Sobol points.
    """
    X = draws.flatten(0, 1)
    if problem.exact is not None:
        return float(problem.exact), 0.0, problem.f(X).std().item()
    mean, root, found = X.mean(0), torch.linalg.cholesky(X.T.cov()), []
    for seed in range(sets):
        Z = ndtri(torch.tensor(qmc.Sobol(problem.dim, bits=52, seed=seed).random(size)))
        T = mean + (1.03 * Z + 0.02 * Z**3) @ root.T
        logs = torch.cat([problem.log_prob(part) for part in T.split(512)])
        logs = logs + (Z.square() / 2 + (1.03 + 0.06 * Z.square()).log()).sum(-1)
        weights, y = logs.nan_to_num(-torch.inf).softmax(0), problem.f(T).nan_to_num(0, 0, 0)
        found.append([weights @ y, weights @ (y - weights @ y).square()])
    means, variances = torch.tensor(found).T
    return means.mean().item(), means.std().item() / sets**0.5, variances.mean().sqrt().item()
