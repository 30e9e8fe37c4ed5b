"""Markov chains whose distribution and autocorrelation are known."""

import numpy as np
import torch
from scipy import signal


def chain(seed, correlation, shape):
    """``chains x n x d`` standard normal draws, each so correlated with the last."""
    noise = np.random.default_rng(seed).standard_normal(shape)
    noise[:, 1:] *= (1 - correlation**2) ** 0.5
    return torch.tensor(signal.lfilter([1], [1, -correlation], noise, axis=1))


def standard(X):
    """Their log density."""
    return -X.square().sum(-1) / 2


def gaussian(seed, correlation, dim):
    """Four such chains of 1,000 from a narrow, correlated normal, and that distribution."""
    root = 0.15 * (torch.eye(dim) + 0.5 * torch.ones(dim, dim).tril()).double()
    law = torch.distributions.MultivariateNormal(
        torch.linspace(2, 3, dim).double(), scale_tril=root
    )
    return law.mean + chain(seed, correlation, (4, 1000, dim)) @ root.T, law
