"""Random log-likelihoods whose evidence is known from closed forms or dense quadrature.

The prior is N(0, I) throughout.
"""

import numpy as np
from scipy import optimize, special, stats


def _shape(rng, dim, narrower=(2, 5)):
    """A centre and a covariance whose axes, in random directions, are narrower than the prior."""
    axes = stats.ortho_group.rvs(dim, random_state=rng) if dim > 1 else np.ones((1, 1))
    return rng.uniform(-1, 1, dim), axes / rng.uniform(*narrower, dim) ** 2 @ axes.T


def _normal(mean, covariance):
    """A Gaussian log density and the logarithm of its mean under the prior."""
    log_z = stats.multivariate_normal(mean, covariance + np.eye(len(mean))).logpdf(0 * mean)
    density = stats.multivariate_normal(mean, covariance)
    return lambda X: np.atleast_1d(density.logpdf(X)), log_z


def gaussian(rng, dim):
    return _normal(*_shape(rng, dim))


def banana(rng, dim):
    """A Gaussian that is bent along a parabola, in a random plane."""
    axes = stats.ortho_group.rvs(dim, random_state=rng)
    center, bend = rng.uniform(-0.6, 0.6, dim), rng.uniform(0.5, 1.5)
    widths = np.r_[rng.uniform(0.4, 0.8), rng.uniform(0.1, 0.25), rng.uniform(0.2, 0.5, dim - 2)]

    def plane(a, b):
        a, b = a - center[0], b - center[1]
        return -((a / widths[0]) ** 2) / 2 - ((b - bend * a**2) / widths[1]) ** 2 / 2

    def log_likelihood(X):
        V = X @ axes
        return plane(V[:, 0], V[:, 1]) + stats.norm.logpdf(V, center, widths)[:, 2:].sum(-1)

    grid, step = np.linspace(-8, 8, 801, retstep=True)
    prior = stats.norm.logpdf(grid) + np.log(step)
    log_z = special.logsumexp(plane(grid[:, None], grid) + prior[:, None] + prior)
    return log_likelihood, log_z + stats.norm.logpdf(center, 0, np.hypot(1, widths))[2:].sum()


def two_modes(rng, dim):
    """Two Gaussians of different shapes, 1.5 to 2.5 prior standard deviations apart."""
    direction = rng.normal(size=dim)
    half = direction / np.linalg.norm(direction) * rng.uniform(0.75, 1.25)
    middle, share = rng.uniform(-0.3, 0.3, dim), rng.uniform(0.3, 0.7)
    (f, log_f), (g, log_g) = (_normal(middle + s * half, _shape(rng, dim)[1]) for s in (1, -1))

    def mix(a, b):
        return np.logaddexp(np.log(share) + a, np.log(1 - share) + b)

    return lambda X: mix(f(X), g(X)), mix(log_f, log_g)


def heavy_tails(rng, dim):
    """Student's t with 1 to 5 degrees of freedom, which is a scale mixture of Gaussians."""
    (mean, shape), dof = _shape(rng, dim, (3, 7)), rng.uniform(1, 5)
    grid, step = np.linspace(-25, 5, 301, retstep=True)
    mixing = stats.gamma(dof / 2, scale=2 / dof).logpdf(np.exp(grid)) + grid + np.log(step)
    log_z = special.logsumexp(mixing + [_normal(mean, shape / np.exp(g))[1] for g in grid])
    density = stats.multivariate_t(mean, shape, dof)
    return lambda X: np.atleast_1d(density.logpdf(X)), log_z


def logistic(rng, dim):
    """Logistic regression on 30 to 100 cases. The reference is a product Gauss-Hermite rule."""
    inputs = 1.5 * rng.normal(size=(rng.integers(30, 101), dim))
    chance = special.expit(inputs @ rng.normal(size=dim))
    signed = inputs * np.where(rng.random(len(inputs)) < chance, 1, -1)[:, None]

    def log_likelihood(X):
        return special.log_expit(X @ signed.T).sum(-1)

    def log_joint(X):
        return log_likelihood(X) + stats.norm.logpdf(X).sum(-1)

    mode = optimize.minimize(lambda x: -log_joint(x), np.zeros(dim)).x
    p = special.expit(signed @ mode)
    root = np.linalg.cholesky(np.linalg.inv(signed.T * p * (1 - p) @ signed + np.eye(dim)))
    nodes, weights = special.roots_hermitenorm(min(int(2e5 ** (1 / dim)), 40))
    index = np.indices([len(nodes)] * dim).reshape(dim, -1).T
    log_weights = (np.log(weights) + nodes**2 / 2)[index].sum(-1) + np.log(root.diagonal()).sum()
    return log_likelihood, special.logsumexp(log_joint(mode + nodes[index] @ root.T) + log_weights)


def boundary(rng, dim):
    """A Gaussian that is impossible beyond a plane through its bulk."""
    mean, covariance = _shape(rng, dim)
    f, log_z = _normal(mean, covariance)
    posterior = np.linalg.inv(np.linalg.inv(covariance) + np.eye(dim))
    normal, score = rng.normal(size=dim), rng.uniform(-0.5, 1.5)
    edge = normal @ posterior @ np.linalg.solve(covariance, mean)
    edge += score * np.sqrt(normal @ posterior @ normal)
    return lambda X: np.where(X @ normal < edge, f(X), -np.inf), log_z + special.log_ndtr(score)


def sharp(rng, dim):
    """A skewed peak 30 to 300 times narrower than the prior: it falls by millions of nats."""
    axes = stats.ortho_group.rvs(dim, random_state=rng)
    center, widths = rng.uniform(-1, 1, dim), 1 / rng.uniform(30, 300, dim)

    def parts(V):
        return -((np.expm1(V - center) / widths) ** 2) / 2

    grid, step = np.linspace(-12, 12, 481, retstep=True)
    V = center + widths * grid[:, None]
    log_z = special.logsumexp(parts(V) + stats.norm.logpdf(V) + np.log(step * widths), axis=0)
    return lambda X: parts(X @ axes).sum(-1), log_z.sum()


FAMILIES = {
    f.__name__: f for f in (gaussian, banana, two_modes, heavy_tails, logistic, boundary, sharp)
}


def problem(family, dim, seed):
    """A log-likelihood from ``n x dim`` arrays to ``n`` values, and its log evidence."""
    return FAMILIES[family](np.random.default_rng([seed, dim]), dim)
