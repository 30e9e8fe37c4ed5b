"""Every distribution that torch and SciPy list, plain, shifted and scaled, with its mean."""

import zlib
from functools import partial

import numpy as np
import torch
import torch.distributions as td
from scipy import stats
from scipy.stats._distr_params import distcont, distdiscrete


def t(*values):
    return torch.tensor(values, dtype=torch.float64).squeeze(0)


SHARES, COVARIANCE = t(0.2, 0.5, 0.3), t([2.0, -0.6], [-0.6, 0.5])
TORCH = {
    "Bernoulli": (t(0.3),),
    "Beta": (t(0.7), t(2.5)),
    "Binomial": (12, t(0.3)),
    "Categorical": (SHARES,),
    "Cauchy": (t(1), t(2)),
    "Chi2": (t(3),),
    "ContinuousBernoulli": (t(0.2),),
    "Dirichlet": (t(1, 2, 3),),
    "Exponential": (t(2),),
    "FisherSnedecor": (t(5), t(12)),
    "Gamma": (t(0.6), t(2)),
    "GeneralizedPareto": (t(1), t(2), t(0.2)),
    "Geometric": (t(0.3),),
    "Gumbel": (t(1), t(2)),
    "HalfCauchy": (t(2),),
    "HalfNormal": (t(2),),
    "Independent": (td.Gamma(t(2, 3), t(1)), 1),
    "InverseGamma": (t(4), t(2)),
    "Kumaraswamy": (t(2), t(3)),
    "LKJCholesky": (2, t(1.5)),
    "Laplace": (t(1), t(2)),
    "LogNormal": (t(0.2), t(0.5)),
    "LogisticNormal": (t(0, 1), t(1, 0.5)),
    "LowRankMultivariateNormal": (t(1, 2), t([1.0], [0.5]), t(1, 2)),
    "MixtureSameFamily": (td.Categorical(t(0.3, 0.7)), td.Normal(t(-3, 3), t(0.2))),
    "Multinomial": (5, SHARES),
    "MultivariateNormal": (t(1, 2), COVARIANCE),
    "NegativeBinomial": (t(4), t(0.4)),
    "Normal": (t(1), t(2)),
    "OneHotCategorical": (SHARES,),
    "OneHotCategoricalStraightThrough": (SHARES,),
    "Pareto": (t(2), t(3.5)),
    "Poisson": (t(0.5),),
    "RelaxedBernoulli": (t(0.5), t(0.3)),
    "RelaxedOneHotCategorical": (t(0.5), SHARES),
    "StudentT": (t(4), t(1), t(2)),
    "TransformedDistribution": (td.Gamma(t(3), t(1)), td.ExpTransform().inv),
    "Uniform": (t(-1), t(3)),
    "VonMises": (t(0), t(2)),  # whose mean is a direction, and so the plain mean only at 0
    "Weibull": (t(2), t(1.5)),
    "Wishart": (t(4), COVARIANCE),
}

# SciPy's newer random variables. Its tests' list of parameters covers the older ones.
VARIABLES = {
    "Normal": lambda: stats.Normal(mu=1, sigma=2),
    "Uniform": lambda: stats.Uniform(a=-1, b=3),
    "Logistic": lambda: stats.Logistic(),
    "Binomial": lambda: stats.Binomial(n=12, p=0.3),
    "Mixture": lambda: stats.Mixture([stats.Normal(), stats.Uniform(a=5, b=6)], weights=[0.3, 0.7]),
    "truncate": lambda: stats.truncate(stats.Normal(), 0.5, 3),
    "abs": lambda: stats.abs(stats.Normal(mu=1)),
    "exp": lambda: stats.exp(stats.Normal(sigma=0.5)),
    "log": lambda: stats.log(stats.Uniform(a=1, b=4)),
    "order_statistic": lambda: stats.order_statistic(stats.Normal(), r=2, n=5),
    "make_distribution": lambda: stats.make_distribution(stats.gamma)(a=0.7),
}


def torch_case(name, shift, scale):
    """A distribution, the mean of its first coordinate, and the error of that figure."""
    given = getattr(td, name)(*TORCH[name])
    try:
        mean, error = given.mean.flatten()[0].item(), 0.0
    except NotImplementedError:
        mean = np.nan
    if np.isnan(mean) and name != "Cauchy":  # torch gives none, so its sampler must
        with torch.random.fork_rng():
            torch.manual_seed(1)
            draws = given.sample((200_000,)).double().reshape(200_000, -1)[:, 0]
        mean, error = draws.mean().item(), 4 * draws.std().item() / len(draws) ** 0.5
    if (shift, scale) != (0, 1):
        given = td.TransformedDistribution(given, td.AffineTransform(t(shift), t(scale)))
    return given, shift + scale * mean, abs(scale) * error


def frozen_case(name, shapes, shift, scale):
    family = getattr(stats, name)
    if isinstance(family, stats.rv_discrete):
        return family(*shapes, loc=shift), shift + family(*shapes).mean(), 0.0
    given = family(*shapes, loc=shift, scale=abs(scale))
    return given, given.mean(), 0.0


def variable_case(name, shift, scale):
    given = VARIABLES[name]()
    mean = shift + scale * given.mean()
    return given if (shift, scale) == (0, 1) else scale * given + shift, mean, 0.0


def cases(seed=0):
    """The name of each case, with a function that makes it."""
    forms = "plain", "shifted", "scaled"
    makers = [(f"torch.{n}", partial(torch_case, n), forms) for n in TORCH if hasattr(td, n)]
    for listed, own in ((distcont, forms), (distdiscrete, forms[:2])):  # the latter have no scale
        makers += [(f"scipy.{n}{tuple(s)}", partial(frozen_case, n, s), own) for n, s in listed]
    for name in filter(partial(hasattr, stats), VARIABLES):
        own = forms[:1] if name in ("Binomial", "Mixture") else forms  # SciPy cannot move these
        makers.append((f"scipy.{name}", partial(variable_case, name), own))
    found = {}
    for name, make, own in makers:
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        shift, scale = rng.uniform(-10, 10), rng.choice([-1, 1]) * 10 ** rng.uniform(-2, 2)
        moves = {"plain": (0, 1), "shifted": (shift, 1), "scaled": (shift, scale)}
        found |= {f"{name} {form}": partial(make, *moves[form]) for form in own}
    return found
