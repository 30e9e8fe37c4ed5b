"""Statistical models with 2 to 12 parameters and broad priors, and their reference posteriors.

Data are generated unless a model names them. Three sets come with scikit-learn: the Wisconsin
breast-cancer data (Wolberg, Street and Mangasarian), the wine data (Forina) and the diabetes data
(Efron, Hastie, Johnstone and Tibshirani). Each log-likelihood maps ``n x d`` arrays to ``n``
values.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats
from sklearn import datasets, mixture


class Model(NamedTuple):
    """A log-likelihood, independent priors, and a point on each mode that is hard to find."""

    log_likelihood: Callable
    priors: list
    modes: tuple = ()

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


def _lognormal(medians, spreads):
    return [stats.lognorm(s, scale=m) for m, s in np.broadcast(medians, spreads)]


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
    priors, mode = _normal(1, 4) + _normal(2), [0.3, 0.4, 0.1, 0.6, -2.5]
    return Model(lambda X: _gaussian(seen - concentration(X), X[:, 4]), priors, (mode,))


def growth_curve():
    """Gompertz's curve, under uniform priors."""
    times = np.linspace(0, 20, 40)

    def curve(X):
        return X[:, :1] * np.exp(-np.exp(-X[:, 1:2] * (times - X[:, 2:3])))

    seen = curve(np.array([[31, 0.35, 7]])) + 1.5 * np.random.default_rng(11).normal(size=40)
    priors = [stats.uniform(0, width) for width in (100, 2, 20, 10)]
    return Model(lambda X: _gaussian(seen - curve(X), np.log(X[:, 3])), priors)


def lynx_and_hare():
    """Lotka and Volterra's equations, on the Hudson's Bay Company's pelts for 1900 to 1920."""
    hares = [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1, 40.3, 57, 76.6, 52.3]
    lynxes = [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4, 8, 12.3, 19.5, 45.7, 51.1]
    seen = np.log(
        [hares + [19.5, 11.2, 7.6, 14.6, 16.2, 24.7], lynxes + [29.7, 15.8, 9.7, 10.1, 8.6]]
    )

    def log_likelihood(X):
        growth, meeting, first = (
            X.T[[0, 2]] * [[1], [-1]],
            X.T[[1, 3]] * [[-1], [1]],
            np.log(X[:, 4:6]),
        )
        logs = _solve(
            lambda y: growth + meeting * np.exp(np.minimum(y[::-1], 9)), first.T, 0.2, 20, 5
        )
        residuals = np.concatenate([first[:, None], logs], 1) - seen.T
        return _gaussian(residuals.reshape(len(X), -1), np.log(X[:, 6]))

    priors = _lognormal([1, 0.05, 1, 0.05, 10, 10, np.exp(-1)], [0.5, 0.7, 0.5, 0.7, 1, 1, 1])
    return Model(log_likelihood, priors, ([0.55, 0.028, 0.8, 0.024, 34, 5.9, 0.24],))


def five_groups():
    """Normal groups of ten, each with its own mean and spread."""
    rng = np.random.default_rng(12)
    values = rng.normal(0, 10, (5, 1)) + np.c_[[0.5, 1, 2, 4, 6]] * rng.normal(size=(5, 10))

    def log_likelihood(X):
        return _gaussian(values - X[:, :5, None], np.log(X[:, 5:])).sum(-1)

    priors = _normal(100, 5) + [stats.halfcauchy(0, 5)] * 5
    return Model(log_likelihood, priors, ([*values.mean(1), *values.std(1)],))


def funnel():
    def log_likelihood(X):
        return -((X[:, 1] * np.exp(-X[:, 0])) ** 2) / 2 - X[:, 0] - (X[:, 1] - 0.3) ** 2 / 2

    return Model(log_likelihood, _normal(1.5) + _normal(5))


def eight_schools():
    """Rubin's coaching effects, with standardised effects as the parameters."""
    effects, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])

    def log_likelihood(X):
        return stats.norm.logpdf(effects, X[:, :1] + X[:, 1:2] * X[:, 2:], errors).sum(-1)

    return Model(log_likelihood, _normal(5) + [stats.halfcauchy(0, 5)] + _normal(1, 8))


def binomial_groups():
    """Six proportions whose log odds are normal."""
    rng = np.random.default_rng(13)
    hits = rng.binomial(25, special.expit(rng.normal(-0.5, 0.8, 6)))

    def log_likelihood(X):
        odds = X[:, :1] + X[:, 1:2] * X[:, 2:]
        return special.log_expit(odds) @ hits + special.log_expit(-odds) @ (25 - hits)

    return Model(log_likelihood, _normal(2) + [stats.halfnorm(0, 1)] + _normal(1, 6))


def uncentred_line():
    inputs = np.linspace(20, 60, 80)
    seen = 3 + 0.2 * inputs + 0.5 * np.random.default_rng(0).standard_normal(80)
    return Model(
        lambda X: _gaussian(seen - X[:, :1] - X[:, 1:2] * inputs, np.log(X[:, 2])),
        _normal(5, 2) + [stats.expon()],
    )


def damped_wave():
    """A decaying cosine, whose frequency has many side lobes."""
    times, truth = np.linspace(0, 10, 40), [2.0, 0.12, 3.1, 0.4, 0.25]

    def curve(X):
        return X[:, :1] * np.exp(-X[:, 1:2] * times) * np.cos(X[:, 2:3] * times + X[:, 3:4])

    seen = curve(np.array([truth])) + 0.25 * np.random.default_rng(14).normal(size=40)
    priors = _lognormal([1, 0.2, 2], [1, 1, 0.5]) + _normal(1) + [stats.halfnorm(0, 1)]
    return Model(lambda X: _gaussian(seen - curve(X), np.log(X[:, 4])), priors, (truth,))


def reactions():
    """A turns into B, and B into C and back. A and B are measured, each with its own noise."""

    def amounts(X):
        def rate(y):
            first, second = X[:, 0] * y[0] * np.abs(y[0]), X[:, 1] * y[1] - X[:, 2] * y[2]
            return np.stack([-first, first - second, second]).clip(-5, 5)

        return _solve(rate, np.outer([1, 0, 0], X[:, 3]), 0.25, 16, 2)[..., :2].swapaxes(1, 2)

    truth = [0.9, 0.5, 0.15, 1.2, 0.02, 0.04]
    seen = amounts(np.array([truth])) + [[0.02], [0.04]] * np.random.default_rng(15).normal(
        size=(2, 16)
    )
    priors = _lognormal([0.5, 0.5, 0.5, 1], [0.8, 0.8, 0.8, 0.5]) + [stats.halfnorm(0, 0.3)] * 2
    return Model(lambda X: _gaussian(seen - amounts(X), np.log(X[:, 4:])).sum(-1), priors, (truth,))


def school_influenza():
    """An epidemic's equations, on the boys in bed at an English boarding school in 1978."""
    ill = np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4])

    def log_likelihood(X):
        def rate(logs):
            susceptible, infected = np.exp(np.minimum(logs, 0))
            return np.stack([-X[:, 0] * infected, X[:, 0] * susceptible - X[:, 1]])

        first = np.log(X[:, 2] / 763)
        odds = _solve(rate, np.stack([0 * first, first]), 0.25, 14, 4)[..., 1] + np.log(
            763 * X[:, 3:]
        )
        size = 1 / X[:, 3:]
        ways = -special.betaln(size, ill + 1) - np.log(size + ill)
        return (ways + size * special.log_expit(-odds) + ill * special.log_expit(odds)).sum(-1)

    priors = _lognormal([1, 0.4, 1], [0.7, 0.7, 1]) + [stats.expon(scale=0.2)]
    return Model(log_likelihood, priors, ([1.8, 0.5, 0.8, 0.1],))


def _calibration(solution, truth, priors, seed):
    """A model of a solution with normal noise, whose standard deviation is the last parameter."""
    exact = solution(np.array([truth]))
    seen = exact + truth[-1] * np.random.default_rng(seed).normal(size=exact.shape)

    def log_likelihood(X):
        return _gaussian((seen - solution(X)).reshape(len(X), -1), np.log(X[:, -1]))

    return Model(log_likelihood, priors, (truth,))


def monod():
    """Cells grow on a substrate that runs out, and die."""

    def solution(X):
        def rate(y):
            uptake = X[:, 0] * y[0] * y[1].clip(0) / (X[:, 1] + y[1].clip(0))
            return np.stack([X[:, 2] * uptake - X[:, 3] * y[0], -uptake])

        return _solve(rate, np.outer([0.3, 10], np.ones(len(X))), 0.25, 15, 4)

    priors = _lognormal([1, 2, 0.5, 0.05], [0.6, 0.8, 0.5, 0.8]) + [stats.halfnorm(0, 1)]
    return _calibration(solution, [1.3, 3.0, 0.6, 0.08, 0.2], priors, 16)


def fitzhugh_nagumo():
    """A spiking neuron, over two of its periods."""

    def solution(X):
        def rate(y):
            v, w = y.clip(-4, 4)
            return np.stack([X[:, 2] * (v - v**3 / 3 + w), (X[:, 0] - v - X[:, 1] * w) / X[:, 2]])

        return _solve(rate, np.outer([-1, 1], np.ones(len(X))), 0.125, 20, 8)

    priors = _lognormal([0.3, 0.3, 2, 0.5], [0.7, 0.7, 0.4, 1])
    return _calibration(solution, [0.2, 0.2, 3.0, 0.3], priors, 17)


def repressed_gene():
    """A protein that represses its own messenger."""

    def solution(X):
        def rate(y):
            made = X[:, 0] / (1 + (y[1] / X[:, 1]) ** 2)
            return np.stack([made - X[:, 2] * y[0], X[:, 3] * y[0] - X[:, 4] * y[1]])

        return _solve(rate, np.zeros((2, len(X))), 0.25, 20, 2)

    priors = _lognormal([2, 1, 0.5, 0.5, 0.3], 0.7) + [stats.expon(scale=0.5)]
    return _calibration(solution, [3.0, 1.5, 0.8, 0.6, 0.25, 0.1], priors, 18)


def pumps():
    """The failures of ten pumps at a power plant, whose rates are log-normal."""
    failures = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
    hours = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])

    def log_likelihood(X):
        logs = (X[:, :1] + X[:, 1:2] * X[:, 2:] + np.log(hours)).clip(None, 50)
        return logs @ failures - np.exp(logs).sum(-1) - special.gammaln(failures + 1).sum()

    return Model(log_likelihood, _normal(2) + [stats.halfnorm(0, 1)] + _normal(1, 10))


def dyestuff():
    """Five yields from each of six batches, with a variance between batches and one within."""
    yields = [
        [1545, 1440, 1440, 1520, 1580],
        [1540, 1555, 1490, 1560, 1495],
        [1595, 1550, 1605, 1510, 1560],
        [1445, 1440, 1595, 1465, 1545],
        [1595, 1630, 1515, 1635, 1625],
        [1520, 1455, 1450, 1480, 1445],
    ]

    def log_likelihood(X):
        residuals = yields - (X[:, :1] + X[:, 1:2] * X[:, 3:])[..., None]
        return _gaussian(residuals.reshape(len(X), -1), np.log(X[:, 2]))

    return Model(
        log_likelihood, _normal(200, 1, 1500) + [stats.halfnorm(0, 100)] * 2 + _normal(1, 6)
    )


def puromycin():
    """Michaelis and Menten's curve, on the rates of an enzyme in treated cells."""
    substrate = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    rates = np.array([76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])

    def log_likelihood(X):
        return _gaussian(rates - X[:, :1] * substrate / (X[:, 1:2] + substrate), np.log(X[:, 2]))

    return Model(log_likelihood, _lognormal([100, 0.3], [1, 1.5]) + [stats.halfcauchy(0, 20)])


def two_normals():
    """An even mixture, whose two means and two spreads can be swapped together."""
    rng = np.random.default_rng(19)
    values = np.r_[rng.normal(-1.5, 0.6, 40), rng.normal(2, 1.1, 40)][:, None, None]

    def log_likelihood(X):
        return (
            special.logsumexp(stats.norm.logpdf(values, X[:, :2], X[:, 2:]), -1) - np.log(2)
        ).sum(0)

    modes = [-1.5, 2, 0.6, 1.1], [2, -1.5, 1.1, 0.6]
    return Model(log_likelihood, _normal(5, 2) + _lognormal([1, 1], 1), modes)


def volatility():
    """GARCH(1, 1), by its mean, long-run variance and persistence, and the last shock's share."""
    rng, variance, returns = np.random.default_rng(20), 1.0, []
    for _ in range(200):
        returns.append(variance**0.5 * rng.normal())
        variance = 0.15 + 0.3 * returns[-1] ** 2 + 0.55 * variance

    def log_likelihood(X):
        mean, level, persistence, share = X.T
        variance, total = level, 0.0
        for value in returns:
            square = (value - mean) ** 2
            total = total - (square / variance + np.log(2 * np.pi * variance)) / 2
            variance = level + persistence * (share * square + (1 - share) * variance - level)
        return total

    return Model(log_likelihood, _normal(1) + _lognormal([1], 1.5) + [stats.uniform()] * 2)


def wine_ordinal():
    """The three cultivars as ordered classes, with two cut points and four slopes."""
    table, labels = datasets.load_wine(return_X_y=True)
    design = stats.zscore(table[:, [0, 3, 5, 10]])

    def log_likelihood(X):
        cuts = np.column_stack([X[:, 0] - 1e3, X[:, 0], X[:, 0] + X[:, 1], X[:, 0] + X[:, 1] + 1e3])
        lower, upper = (cuts[:, labels + k] - X[:, 2:] @ design.T for k in (0, 1))
        logs = (
            special.log_expit(upper) + special.log_expit(-lower) + np.log(-np.expm1(lower - upper))
        )
        return logs.sum(-1)

    return Model(log_likelihood, _normal(5) + [stats.gamma(2, scale=2)] + _normal(3, 4))


#: The models on which the method was developed, and those on which it is reported.
DEVELOPMENT = [
    *(cancer_logistic, poisson, student, diabetes_linear, gp_rbf, epidemic, wine_probit),
    *(wine_softmax, logistic, negative_binomial, weibull_survival, diabetes_robust, gp_matern),
    *(gp_friedman, pharmacokinetics, growth_curve, lynx_and_hare, five_groups, funnel),
    *(eight_schools, binomial_groups, uncentred_line, damped_wave, reactions),
]
HELD_OUT = [
    *(school_influenza, monod, fitzhugh_nagumo, repressed_gene, pumps, dyestuff, puromycin),
    *(two_normals, volatility, wine_ordinal),
]
MODELS = {model.__name__: model for model in DEVELOPMENT + HELD_OUT}


def reference(model, size=2**16):
    """The log evidence, its standard error, the posterior's moments, and draws from it.

    This is importance sampling in the prior's normal scores. It starts from each mode, and a
    mixture of Student-t distributions is fitted to its own weighted draws four times.
    """
    rng, dim = np.random.default_rng(0), len(model.priors)

    def loss(z):
        values = -model.log_joint(z + 1e-6 * np.vstack([np.zeros(dim), np.eye(dim), -np.eye(dim)]))
        return values[0], (values[1 : dim + 1] - values[dim + 1 :]) / 2e-6

    starts = [special.ndtri([p.cdf(x) for p, x in zip(model.priors, mode)]) for mode in model.modes]
    ends = [optimize.minimize(loss, z, jac=True, tol=1e-2) for z in starts or [np.full(dim, 0.01)]]
    parts = [(1 / len(ends), end.x, (end.hess_inv + end.hess_inv.T) / 2) for end in ends]
    for count in [size // 16] * 4 + [size]:
        laws = [(round(count * w), stats.multivariate_t(m, c, 4, seed=rng)) for w, m, c in parts]
        Z = np.concatenate([law.rvs(k).reshape(k, dim) for k, law in laws])
        joint = np.concatenate([model.log_joint(part) for part in np.array_split(Z, count // 2048)])
        logs = joint - special.logsumexp([np.log(k) + law.logpdf(Z) for k, law in laws if k], 0)
        weights = special.softmax(logs)
        draws = Z[rng.choice(len(Z), 2000, p=weights)]
        fit = mixture.GaussianMixture(4, reg_covar=1e-9, tol=0.05, random_state=0).fit(draws)
        pooled = np.average(fit.covariances_, 0, fit.weights_)
        parts = list(zip(fit.weights_, fit.means_, 0.8 * fit.covariances_ + 0.2 * pooled))
    X = model.parameters(Z[weights > 0])
    mean = weights[weights > 0] @ X
    squares = (X - mean) ** 2
    return {
        "log evidence": special.logsumexp(logs),
        "error": np.sqrt(weights @ weights - 1 / size),
        "mean": mean.tolist(),
        "mean error": np.sqrt(weights[weights > 0] ** 2 @ squares).tolist(),
        "stddev": np.sqrt(weights[weights > 0] @ squares).tolist(),
        "narrower": np.median(1 / draws.std(0)),
        "draws": model.parameters(draws).tolist(),
    }
