"""Statistical models with 4 to 12 parameters and broad priors, and their reference posteriors.

The data are generated, or come with scikit-learn: the Wisconsin breast-cancer data (Wolberg, Street
and Mangasarian), the wine data (Forina) and the diabetes data (Efron, Hastie, Johnstone and
Tibshirani). Each log-likelihood maps ``n x d`` arrays to ``n`` values.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats
from sklearn import datasets


class Model(NamedTuple):
    """A log-likelihood, and one independent prior for each parameter."""

    log_likelihood: Callable
    priors: list

    def parameters(self, Z):
        """The parameters whose normal scores under the prior are ``Z``."""
        tails = special.ndtr(-np.abs(Z)).clip(1e-300)
        columns = zip(self.priors, Z.T, tails.T)
        return np.column_stack([np.where(z < 0, p.ppf(t), p.isf(t)) for p, z, t in columns])

    def log_joint(self, Z):
        """The log of the likelihood times the density of the normal scores."""
        with np.errstate(all="ignore"):
            values = self.log_likelihood(self.parameters(Z))
        return np.nan_to_num(values, nan=-1e30).clip(-1e30) + stats.norm.logpdf(Z).sum(-1)


def _normal(stddev, count=1, mean=0.0):
    return [stats.norm(mean, stddev)] * count


def _design(table, columns):
    """An intercept, and standardised columns."""
    return np.column_stack([np.ones(len(table)), stats.zscore(table[:, columns])])


def _generated(rng, cases, count):
    """A design with an intercept and correlated columns."""
    table = rng.normal(size=(cases, count - 1)) + 0.7 * rng.normal(size=(cases, 1))
    return _design(table, slice(None))


def _gaussian(residuals, log_scale):
    """The log density of each row of residuals."""
    squares = (residuals**2).sum(-1) * np.exp(-2 * log_scale)
    return -squares / 2 - residuals.shape[-1] * (log_scale + np.log(2 * np.pi) / 2)


def _solve(rate, state, step, count, every):
    """``count`` states, ``every`` Runge-Kutta steps apart, as ``n x count x k``."""
    states = []
    for _ in range(count):
        for _ in range(every):
            a = rate(state)
            b = rate(state + step / 2 * a)
            c = rate(state + step / 2 * b)
            state = state + step / 6 * (a + 2 * b + 2 * c + rate(state + step * c))
        states.append(state.T)
    return np.stack(states, 1)


def _process(inputs, values, correlation):
    """The likelihood of the logarithms of a GP's lengthscales, amplitude and noise."""
    squares = (inputs[:, None] - inputs) ** 2

    def one(theta):
        distances = np.sqrt(squares @ np.exp(-2 * theta[:-2]))
        signal, noise = np.exp(2 * theta[-2:])
        matrix = signal * correlation(distances) + (noise + 1e-10 * signal) * np.eye(len(values))
        root = np.linalg.cholesky(matrix)
        return stats.norm.logpdf(np.linalg.solve(root, values)).sum() - np.log(np.diag(root)).sum()

    return lambda X: np.array([one(theta) for theta in X])


def cancer_logistic():
    table, labels = datasets.load_breast_cancer(return_X_y=True)
    signed = _design(table, [0, 1, 4, 6, 8, 9, 11]) * (2 * labels - 1)[:, None]
    return Model(lambda X: special.log_expit(X @ signed.T).sum(-1), _normal(10, 8))


def poisson():
    rng = np.random.default_rng(1)
    design = _generated(rng, 120, 6)
    counts = rng.poisson(np.exp(design @ rng.normal(0.1, 0.4, 6)))
    constant = special.gammaln(counts + 1).sum()
    return Model(
        lambda X: X @ design.T @ counts - np.exp(X @ design.T).sum(-1) - constant, _normal(2.5, 6)
    )


def student():
    rng = np.random.default_rng(2)
    design = _generated(rng, 80, 5)
    values = design @ rng.normal(0, 2, 5) + rng.standard_t(3, 80)

    def log_likelihood(X):
        return stats.t.logpdf(values, 3, X[:, :-1] @ design.T, np.exp(X[:, -1:])).sum(-1)

    return Model(log_likelihood, _normal(5, 5) + _normal(2))


def diabetes_linear():
    table, values = datasets.load_diabetes(return_X_y=True)
    design, values = _design(table, slice(None)), stats.zscore(values)
    return Model(lambda X: _gaussian(values - X[:, :-1] @ design.T, X[:, -1]), _normal(2, 12))


def gp_rbf():
    rng = np.random.default_rng(3)
    inputs = rng.uniform(-2, 2, (40, 3))
    values = np.sin(inputs @ [1.5, 0.7, 0]) + 0.4 * inputs[:, 2] + 0.15 * rng.normal(size=40)
    return Model(_process(inputs, values, lambda r: np.exp(-r * r / 2)), _normal(2, 5))


def epidemic():
    """Susceptible, infected and recovered: two rates, the first share of cases, and the noise."""

    def log_infected(X):
        infection, recovery, first = np.exp(X[:, :3].T)

        def rate(logs):
            susceptible, infected = np.exp(logs.clip(None, 0))
            return np.stack([-infection * infected, infection * susceptible - recovery])

        return _solve(rate, np.stack([0 * first, np.log(first)]), 0.5, 20, 2)[..., 1]

    seen = log_infected(np.array([[0.1, -1.2, -5.5]]))
    seen = seen + 0.3 * np.random.default_rng(4).normal(size=20)
    priors = _normal(1, 2, -0.5) + _normal(2, 1, -5) + _normal(2)
    return Model(lambda X: _gaussian(seen - log_infected(X), X[:, 3]), priors)


def wine_probit():
    table, labels = datasets.load_wine(return_X_y=True)
    signed = _design(table, [0, 1, 2, 3, 4, 10]) * np.where(labels == 1, 1, -1)[:, None]
    return Model(lambda X: special.log_ndtr(X @ signed.T).sum(-1), _normal(5, 7))


def wine_softmax():
    table, labels = datasets.load_wine(return_X_y=True)
    design = _design(table, [0, 1])

    def log_likelihood(X):
        scores = np.pad(X.reshape(-1, 2, 3) @ design.T, ((0, 0), (1, 0), (0, 0)))
        return special.log_softmax(scores, 1)[:, labels, np.arange(len(labels))].sum(-1)

    return Model(log_likelihood, _normal(10, 6))


def logistic():
    rng = np.random.default_rng(5)
    design = _generated(rng, 400, 12)
    chance = special.expit(design @ rng.normal(0, 0.7, 12))
    signed = design * np.where(rng.random(400) < chance, 1, -1)[:, None]
    return Model(lambda X: special.log_expit(X @ signed.T).sum(-1), _normal(5, 12))


def negative_binomial():
    rng = np.random.default_rng(6)
    design = _generated(rng, 150, 6)
    counts = rng.poisson(np.exp(design @ rng.normal(0.3, 0.4, 6)) * rng.gamma(2, 0.5, 150))

    def log_likelihood(X):
        size, odds = np.exp(X[:, -1:]), X[:, :-1] @ design.T - X[:, -1:]
        ways = -special.betaln(size, counts + 1) - np.log(size + counts)
        return (ways + size * special.log_expit(-odds) + counts * special.log_expit(odds)).sum(-1)

    return Model(log_likelihood, _normal(3, 6) + _normal(2.5))


def weibull_survival():
    rng = np.random.default_rng(7)
    design = _generated(rng, 100, 4)
    times = np.exp(design @ [1, 0.5, -0.6, 0.2]) * rng.weibull(1.6, 100)
    died, logs = times < 5, np.log(times.clip(None, 5))

    def log_likelihood(X):
        scores = (X[:, -1:] * (logs - X[:, :-1] @ design.T)).clip(None, 600)
        return (died * (scores + np.log(X[:, -1:]) - logs) - np.exp(scores)).sum(-1)

    return Model(log_likelihood, _normal(3, 4) + [stats.lognorm(1)])


def diabetes_robust():
    table, values = datasets.load_diabetes(return_X_y=True)
    design, values = _design(table, [0, 1, 2, 3, 4, 6, 8, 9]), stats.zscore(values)

    def log_likelihood(X):
        return stats.t.logpdf(values, 4, X[:, :-1] @ design.T, X[:, -1:]).sum(-1)

    return Model(log_likelihood, _normal(2, 9) + [stats.halfnorm(0, 2)])


def gp_matern():
    rng = np.random.default_rng(8)
    inputs = rng.uniform(-2, 2, (60, 2))
    values = np.sin(2 * inputs[:, 0]) * np.cos(inputs[:, 1]) + 0.2 * rng.normal(size=60)
    return Model(_process(inputs, values, lambda r: (1 + r) * np.exp(-r)), _normal(3, 4))


def gp_friedman():
    inputs, values = datasets.make_friedman1(60, 5, noise=1.0, random_state=9)
    process = _process(inputs, stats.zscore(values), lambda r: np.exp(-r * r / 2))
    return Model(process, _normal(3, 7))


def pharmacokinetics():
    """Absorption from the gut and saturable elimination: four constants and the noise."""

    def concentration(X):
        absorption, volume, fastest, half = np.exp(X[:, :4].T)

        def rate(state):
            time, level = state
            inflow = 10 * absorption * np.exp(-absorption * time) / volume
            return np.stack([1 + 0 * time, inflow - fastest * level / (half + np.abs(level))])

        return _solve(rate, np.zeros((2, len(X))), 0.25, 30, 2)[..., 1]

    seen = concentration(np.array([[0.3, 0.4, 0.1, 0.6]]))
    seen = seen + 0.08 * np.random.default_rng(10).normal(size=30)
    return Model(lambda X: _gaussian(seen - concentration(X), X[:, 4]), _normal(1, 4) + _normal(2))


def growth_curve():
    """Gompertz's curve, under uniform priors."""
    times = np.linspace(0, 20, 40)

    def curve(X):
        return X[:, :1] * np.exp(-np.exp(-X[:, 1:2] * (times - X[:, 2:3])))

    seen = curve(np.array([[31, 0.35, 7]])) + 1.5 * np.random.default_rng(11).normal(size=40)
    priors = [stats.uniform(0, width) for width in (100, 2, 20, 10)]
    return Model(lambda X: _gaussian(seen - curve(X), np.log(X[:, 3])), priors)


#: The models on which the method was developed, and those on which it is reported.
DEVELOPMENT = [cancer_logistic, poisson, student, diabetes_linear, gp_rbf, epidemic]
HELD_OUT = [
    wine_probit,
    wine_softmax,
    logistic,
    negative_binomial,
    weibull_survival,
    diabetes_robust,
    gp_matern,
    gp_friedman,
    pharmacokinetics,
    growth_curve,
]
MODELS = {model.__name__: model for model in DEVELOPMENT + HELD_OUT}


def reference(model, size=2**15):
    """The log evidence, its standard error, and the posterior's means and standard deviations.

    This is importance sampling from a Student-t distribution in the prior's normal scores. It
    starts at the best of several modes, and is fitted to its own weighted draws four times.
    """
    rng, dim = np.random.default_rng(0), len(model.priors)

    def loss(z):
        values = -model.log_joint(z + 1e-6 * np.vstack([np.zeros(dim), np.eye(dim), -np.eye(dim)]))
        return values[0], (values[1 : dim + 1] - values[dim + 1 :]) / 2e-6

    starts = 0.3 * rng.normal(size=(4, dim))
    mode = min((optimize.minimize(loss, z, jac=True) for z in starts), key=lambda end: end.fun)
    center, shape = mode.x, mode.hess_inv
    for count in [size // 16] * 4 + [size]:
        proposal = stats.multivariate_t(center, (shape + shape.T) / 2, 4, seed=rng)
        Z = proposal.rvs(count)
        joint = np.concatenate([model.log_joint(part) for part in np.split(Z, count // 1024)])
        logs = joint - proposal.logpdf(Z)
        weights = special.softmax(logs)
        center, shape = weights @ Z, np.cov(Z.T, aweights=weights)
    X = model.parameters(Z)
    stddev = np.sqrt(weights @ (X - weights @ X) ** 2)
    return {
        "log evidence": special.logsumexp(logs) - np.log(size),
        "error": np.sqrt(weights @ weights - 1 / size),
        "mean": (weights @ X).tolist(),
        "stddev": stddev.tolist(),
        "narrower": np.median(1 / np.sqrt(shape.diagonal())),
    }
