"""Simulators that draw random numbers. Each maps ``n x d`` inputs and a generator to values."""

import numpy as np

import pn_torch as pn


def cube(d):
    return pn.Uniform([0.0] * d, [1.0] * d)


def normals(d):
    return pn.Gaussian([0.0] * d, np.eye(d))


def gamma(X, random):
    return np.exp(2 * X[:, 0] + X[:, 1]) * random.gamma(2, 0.5, len(X))


def softplus(X, random):
    return np.logaddexp(0, 3 * X[:, 0] - 1) * (1 + 0.2 * random.normal(size=len(X)))


def queue(X, random):
    """The mean wait of 50 customers at one server, by Lindley's recursion."""
    wait = total = np.zeros(len(X))
    for _ in range(50):
        service, gap = random.exponential([0.6 + 0.4 * X[:, 1], 1 / (0.5 + 0.5 * X[:, 0])])
        wait = np.maximum(wait + service - gap, 0)
        total = total + wait
    return total / 50


def coin(X, random):
    return 1.0 * (random.logistic(size=len(X)) < 1.5 * X[:, 0] + X[:, 1] - 1)


def counts(X, random):
    return 1.0 * random.poisson(np.exp(0.5 + 0.6 * X[:, 0] - 0.3 * X[:, 2]))


def payoff(X, random):
    return np.maximum(X[:, 0] + X[:, 1] - 0.5 + 0.5 * random.normal(size=len(X)), 0)


def faint(X, random):
    return np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.05 * random.normal(size=len(X))


def by_place(X, random):
    return 2 * X[:, 0] + (0.05 + X[:, 1] ** 2) * random.normal(size=len(X))


def epidemic(X, random):
    """The final size of a Reed-Frost epidemic among 200 people. It may die out at once."""
    contact, susceptible = (1.5 * np.exp(0.3 * X[:, 0])) / 200, 200 - np.full(len(X), 2)
    infected = 2 + 0 * susceptible
    susceptible = random.binomial(susceptible, 1 / (1 + np.exp(X[:, 1] / 2 - 2)))
    total = infected
    while infected.any():
        infected = random.binomial(susceptible, -np.expm1(-contact * infected))
        susceptible, total = susceptible - infected, total + infected
    return 1.0 * total


def inventory(X, random):
    """The daily cost of an (s, S) policy over 30 days, with Poisson demand and late deliveries."""
    demand, low, late, penalty = 4 + 8 * X[:, 0], 5 + 15 * X[:, 1], 0.5 * X[:, 2], 2 + 8 * X[:, 3]
    stock, cost = np.full(len(X), 40.0), np.zeros(len(X))
    for _ in range(30):
        ordered = (stock < low) & (random.random(len(X)) > late)
        stock = np.where(ordered, 40, stock) - random.poisson(demand)
        cost += 10 * ordered + 0.1 * np.maximum(stock, 0) + penalty * np.maximum(-stock, 0)
    return cost / 30


def training(X, random):
    """The excess loss after 40 steps of SGD on least squares, by its rate, momentum and labels."""
    rate, momentum, spread = 0.02 * np.exp(0.5 * X[:, :1]), 0.5 + 0.1 * X[:, 1:2], X[:, 2:] / 4
    error = random.normal(size=(len(X), 3))
    velocity = 0 * error
    for _ in range(40):
        x = random.uniform(-1.7, 1.7, error.shape)
        miss = (x * error).sum(-1, keepdims=True) + np.exp(spread) * random.normal(size=rate.shape)
        velocity = momentum * velocity - rate * np.clip(miss, -3, 3) * x
        error = error + velocity
    return np.square(error).sum(-1)


def blocking(X, random):
    """The customers of 100 whom three servers with no waiting room turn away."""
    free, lost, rows = np.zeros((len(X), 3)), np.zeros(len(X)), np.arange(len(X))
    for _ in range(100):
        free = free - random.exponential(1 / (0.3 + 2 * X[:, :1]))
        server, busy = free.argmin(-1), free.min(-1) > 0
        service = random.lognormal(X[:, 1] - 1, 0.3 + X[:, 2])
        free[rows, server] = np.where(busy, free[rows, server], service)
        lost += busy
    return lost


def claims(X, random):
    """A year's insurance claims above a deductible. Many years have none."""
    number = random.poisson(np.exp(0.7 + 0.4 * X[:, 0] + 0.1 * X[:, 2:].sum(-1)))
    sizes = random.lognormal(0.3 * X[:, 1:2], 0.6, (len(X), 40))
    return (np.maximum(sizes - 0.7, 0) * (np.arange(40) < number[:, None])).sum(-1)


def readout(X, random):
    """A damped oscillator's amplitude at resonance, averaged over 25 noisy readings."""
    gain = 1 / np.hypot(1 - (0.7 + 0.6 * X[:, 0]) ** 2, 0.3 + 0.4 * X[:, 1])
    return np.hypot(gain + 0.4 * random.normal(size=(25, len(X))), 0.3).mean(0)


#: Those on which the method was developed.
DEVELOPED = {
    gamma: cube(2),
    softplus: normals(6),
    queue: cube(2),
    coin: normals(2),
    counts: normals(3),
    payoff: normals(2),
    faint: cube(3),
    by_place: cube(2),
}

#: Those that were only measured.
HELD_OUT = {
    epidemic: normals(2),
    inventory: cube(4),
    training: normals(3),
    blocking: cube(3),
    claims: normals(5),
    readout: cube(2),
}
