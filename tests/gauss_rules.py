"""Measures on R^2, each with the nodes and weights of a rule that is independent of ours."""

import numpy as np
import scipy.stats
import torch
import torch.distributions as td

import pn_torch as pn


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def product_rule(*rules):
    nodes, weights = zip(*((tensor(x), tensor(w / w.sum())) for x, w in rules))
    return torch.cartesian_prod(*nodes), torch.outer(*weights).flatten()


def legendre(a, b, n=28):
    x, w = np.polynomial.legendre.leggauss(n)
    return a + (b - a) * (x + 1) / 2, w


def box(lower, upper):
    return pn.Uniform(lower, upper), *product_rule(*map(legendre, lower, upper))


def gaussian(mean, covariance):
    z, w = product_rule(*[np.polynomial.hermite_e.hermegauss(36)] * 2)
    return (
        pn.Gaussian(mean, covariance),
        tensor(mean) + z @ torch.linalg.cholesky(tensor(covariance)).mT,
        w,
    )


def beta_and_coin():
    x, w = scipy.special.roots_jacobi(28, -0.5, 1.5)
    nodes, weights = product_rule(((x + 1) / 2, w), (np.array([0.0, 1.0]), np.array([0.75, 0.25])))
    return pn.Product(td.Beta(2.5, 0.5), scipy.stats.bernoulli(0.25)), nodes, weights


def mixture():
    (first, x1, w1), (second, x2, w2) = box([0, 0.5], [1, 2]), box([0.5, 0], [0.8, 1])
    return pn.Mixture([1, 3], [first, second]), torch.cat([x1, x2]), torch.cat([w1 / 4, 3 * w2 / 4])


def empirical():
    points, weights = pn.Uniform([0, 0], 2).sample(700, seed=0), torch.linspace(0, 1, 700).double()
    return pn.Empirical(points, weights), points, weights / weights.sum()


MEASURES = {
    "box": lambda: box([0.2, -0.5], [1.5, 1.0]),
    "gaussian": lambda: gaussian([0.3, 1.0], [[0.09, 0], [0, 0.16]]),
    "correlated": lambda: gaussian([0.3, 1.0], [[0.09, 0.06], [0.06, 0.16]]),
    "product": beta_and_coin,
    "mixture": mixture,
    "empirical": empirical,
}
