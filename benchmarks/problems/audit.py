"""Problems that cross every factor of the audit, each with a brute-force reference.

A problem is a function of standardised inputs t, which have mean 0 and variance 1 under any
measure. Its outputs differ by a position s in [0, 1] that moves the function's features.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import signal, special, stats

import pn_torch as pn

#: The levels of each factor. A level that stands twice is drawn twice as often.
FACTORS = {
    "structure": ["additive", "product", "ridge", "peak", "kink", "jump", "plateau", "tail"]
    + ["count", "flag"],
    "inputs": [1, 1, 2, 2, 3, 3, 5, 10, 20, 50],
    "measure": ["box", "normal", "correlated", "skewed", "mixed"],
    "labels": ["none"] * 5 + ["one input"],
    "outputs": [1] * 6 + [3, 3, 20, 200],
    "range": ["unknown"] * 3 + ["declared"],
    "noise": ["none"] * 8 + ["known", "learnt", "undeclared", "skewed"],
    "failures": ["none"] * 10 + ["region", "stray"],
    "budget": [16, 32, 64, 64, 128] * 5 + [9000],
    "entry": ["integrate", "integrate", "keywords", "study", "propagate", "propagate", "related"]
    + ["data"] * 3,
    "question": ["mean"] * 3
    + ["list", "model", "paths", "own mean", "band", "deviation", "quantile", "probability"]
    + ["with noise", "failure", "given success", "group index", "pair index"],
    "families": ["default"] * 5 + ["with a kernel"],
    "gradients": ["none"] * 7 + ["right", "right", "wrong"],
    "draws": ["none"] * 10 + ["chains", "with scores"],
    "saved": ["no"] * 3 + ["yes"],
}

#: Questions that are asked of many outputs too.
OF_CURVES = ("mean", "paths", "band", "failure")

#: The least and the largest value of the structures that have either.
RANGES = {"peak": (0, 1), "plateau": (0, None), "flag": (0, 1), "product": (0, None)}

# The mass of a region where runs fail.
_FAILING = 0.1

# The reference: independent scrambles, and the points in each.
_SCRAMBLES, _POINTS = 8, 2**15


def levels(seed, count):
    """``count`` rows of levels. Each factor is balanced, and shuffled by itself."""
    rng = np.random.default_rng([seed, 1])
    columns = {
        name: [own[i % len(own)] for i in rng.permutation(count) + rng.integers(len(own))]
        for name, own in FACTORS.items()
    }
    rows = [dict(zip(columns, row)) for row in zip(*columns.values())]
    for row in rows:
        _reconcile(row)
    return rows


def _reconcile(row):
    """Change the levels that have no meaning beside the others."""
    question = row["question"]
    if question.endswith("index"):  # of independent inputs
        row["inputs"], row["draws"] = max(row["inputs"], 2), "none"
        row["measure"] = row["measure"].replace("correlated", "normal")
    if question in ("failure", "given success"):
        row["failures"] = "region"
    if question == "with noise" and row["noise"] in ("none", "known"):
        row["noise"] = "skewed"
    if question not in OF_CURVES:
        row["outputs"] = min(row["outputs"], 3)
    if row["draws"] != "none":
        row["measure"], row["inputs"] = "correlated", min(row["inputs"], 10)
    if row["budget"] > 128:
        row["entry"], row["inputs"], row["gradients"] = "data", min(row["inputs"], 5), "none"
        row["outputs"] = min(row["outputs"], 3)
    if question == "list":
        row["entry"] = "data"
    if row["noise"] == "known" and row["entry"] != "data":
        row["entry"] = "study"  # only there can a variance be told
    if row["entry"] == "related":
        row["question"], row["outputs"], row["saved"] = "mean", 20, "no"
    if (
        row["entry"] == "data"
        and row["noise"] in ("undeclared", "skewed")
        and row["draws"] != "none"
    ):
        row["noise"] = "learnt"  # a table with repeated rows must say so
    if row["structure"] not in RANGES or row["noise"] != "none":
        row["range"] = "unknown"


def _inputs(rng, kind, dim):
    """The measure, its map from independent normal scores, and its means and deviations."""
    u = rng.uniform
    if kind == "correlated":
        root = np.eye(dim) + 0.6 * rng.normal(size=(dim, dim)) / dim**0.5
        mean, covariance = rng.normal(size=dim), root @ root.T
        measure = pn.Gaussian(mean, covariance)
        return measure, lambda Z: mean + Z @ root.T, mean, np.diag(covariance) ** 0.5
    box, normal = (
        lambda: stats.uniform(u(-1, 1), u(0.5, 3)),
        lambda: stats.norm(u(-2, 2), u(0.3, 2)),
    )
    skewed = [lambda: stats.lognorm(u(0.2, 0.6)), lambda: stats.weibull_min(u(1.3, 3))]
    kinds = {"box": [box], "normal": [normal], "skewed": skewed, "mixed": [box, normal, *skewed]}
    laws = [rng.choice(kinds[kind])() for _ in range(dim)]

    def from_scores(Z):
        masses = special.ndtr(-np.abs(Z))
        return np.stack(
            [np.where(z < 0, law.ppf(p), law.isf(p)) for law, z, p in zip(laws, Z.T, masses.T)], -1
        )

    measure = pn.Product(*laws) if dim > 1 else pn.as_measure(laws[0])
    return measure, from_scores, *np.transpose([(law.mean(), law.std()) for law in laws])


def _chains(rng, normal, with_scores):
    """Four autoregressive chains of 1,000 draws from a normal measure."""
    correlation, noise = rng.uniform(0.2, 0.9), rng.normal(size=(4, 1000, normal.dim))
    noise[:, 1:] *= (1 - correlation**2) ** 0.5
    scores = torch.tensor(signal.lfilter([1], [1, -correlation], noise, axis=1))
    law = torch.distributions.MultivariateNormal(normal.mean, normal.covariance)
    return pn.Draws(normal.unstandardize(scores), law.log_prob if with_scores else None)


def _formula(rng, structure, dim, s):
    """Maps ``n x d`` standardised inputs to ``n x m`` values, for ``m`` positions ``s``."""
    u = rng.uniform

    def direction():
        slopes = rng.normal(size=dim) * rng.permutation(np.arange(1.0, dim + 1)) ** -u(0.3, 1.5)
        return slopes / np.linalg.norm(slopes)

    a, b, phases, rates = direction(), direction(), u(0, 6, dim), u(0.5, 1.8, dim)
    shift, c, width = u(-0.7, 0.7) + 0.5 * s, u(0.5, 1.5), u(0.4, 1.2)
    link = rng.choice([np.tanh, np.sin, lambda t: np.logaddexp(0, 2 * t)])

    def along(T):
        return (T @ a)[:, None] - shift

    def smooth(T):
        return 0.3 * np.cos(T @ b)[:, None]

    def additive(T):
        return (np.sin(rates * T + phases) @ a)[:, None] + (s - 0.3) * (T * T @ b**2)[:, None]

    def product(T):
        return (1 + 0.7 * a * np.sin(rates * T + phases)).prod(-1)[:, None] ** (1 + s)

    def peak(T):
        squares = ((T - 0.5 * np.sin(phases)) ** 2 @ a**2)[:, None]
        return 1 / (1 + squares * (1 + s) / width**2) ** (1 + c)

    def tail(T):
        t = along(T)
        return np.logaddexp(0, 2 * t - 2) ** (1 + c) + smooth(T)

    return {
        "additive": additive,
        "product": product,
        "ridge": lambda T: link(c * along(T)),
        "peak": peak,
        "kink": lambda T: np.abs(along(T)) + smooth(T),
        "jump": lambda T: (along(T) > 0) + smooth(T),
        "plateau": lambda T: np.clip(along(T), 0, 2 * width),
        "tail": tail,
        "count": lambda T: np.floor(np.logaddexp(0, 2 * c * along(T) + 1) + smooth(T) + 0.3),
        "flag": lambda T: 1.0 * (along(T) + smooth(T) > 0.5),
    }[structure]


@dataclass
class Problem:
    """A function with its measure, and the values on which the references rest.

    Attributes:
        gradient: Maps ``n x d`` points to ``n x m x d`` central differences.
        fails: Maps them to ``n`` flags for a region where runs may be made to fail.
        failing: Those ``scrambles x N`` flags for the reference's points.
        values: ``scrambles x N x m``.
        weights: ``scrambles x N``, each row of which sums to 1.
    """

    f: object
    gradient: object
    fails: object
    measure: pn.Measure
    failing: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    def reference(self, of):
        """The ``m`` values of ``of(values, weights)``, and their standard errors."""
        found = np.array([*map(of, self.values, self.weights)])
        return found.mean(0), found.std(0, ddof=1) / len(found) ** 0.5


def problem(row, seed):
    """The problem with these levels. ``seed`` is a list of whole numbers."""
    rng, dim, m = np.random.default_rng(seed), row["inputs"], row["outputs"]
    measure, from_scores, mean, stddev = _inputs(rng, row["measure"], dim)
    if row["draws"] != "none":
        measure = _chains(rng, measure, row["draws"] == "with scores")
    # The labels stand for values of one more input, in no order.
    count = rng.integers(2, 7) * (row["labels"] != "none")
    chances, places = rng.dirichlet([3] * count), rng.normal(size=count)
    if count:
        measure = pn.Product(measure, pn.Categorical(dict(zip("uvwxyz", chances))))

    def standardized(X):
        X = np.asarray(X)
        return np.c_[(X[:, :dim] - mean) / stddev, places[X[:, dim:].astype(int)]]

    formula = _formula(rng, row["structure"], measure.dim, np.linspace(0, 1, m))
    # The scores are drawn wider and weighted back, which keeps a growing tail from slowing the sum.
    wider = 1 + 0.6 / dim
    engines = (stats.qmc.Sobol(dim + 1, seed=rng) for _ in range(_SCRAMBLES))
    points, weights = [], []
    for U in (engine.random(_POINTS).clip(1e-12, 1 - 1e-12) for engine in engines):
        Z, labels = wider * special.ndtri(U[:, :dim]), np.searchsorted(chances.cumsum(), U[:, dim:])
        weights.append(special.softmax((Z * Z).sum(-1) * (wider**-2 - 1) / 2))
        points.append(standardized(np.c_[from_scores(Z), labels][:, : measure.dim]))
    normal, bend = rng.normal(size=dim) / dim**0.5, rng.choice([0, 0.3])

    def depth(T):
        return T[:, :dim] @ normal + bend * T[:, 0] ** 2

    order = depth(points[0]).argsort()
    edge = depth(points[0])[order[np.searchsorted(weights[0][order].cumsum(), 1 - _FAILING)]]

    def f(X):
        return torch.as_tensor(formula(standardized(X)))

    def gradient(X):
        T, steps = standardized(X), 1e-5 * np.eye(dim, measure.dim)
        slopes = np.stack([(formula(T + step) - formula(T - step)) / 2e-5 for step in steps], -1)
        return torch.nn.functional.pad(torch.as_tensor(slopes / stddev), (0, measure.dim - dim))

    def fails(X):
        return depth(standardized(X)) > edge

    failing, values = (np.array([*map(g, points)]) for g in (lambda T: depth(T) > edge, formula))
    return Problem(f, gradient, fails, measure, failing, values, np.array(weights))
