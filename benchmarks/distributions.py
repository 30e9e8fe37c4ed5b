"""The mean of every distribution that torch and SciPy list, plain, shifted and scaled.

python benchmarks/distributions.py                  # the converted measure's own mean
python benchmarks/distributions.py --integrate      # the interval of pn.integrate
python benchmarks/distributions.py --integrate --sample 40 --seed 1 --part 1/2

Each case is right, refused with a ValueError, or has no finite mean to compare. Anything else is a
failure, and sets the exit status. The seed picks the shifts, the scales, the sample and the nodes.
"""

import argparse
import sys
import time
import warnings
import zlib
from collections import Counter
from functools import partial

import numpy as np
import torch
import torch.distributions as td
from scipy import stats
from scipy.stats._distr_params import distcont, distdiscrete

import pn_torch as pn

# How far a mean by the measure's own rule may be off, relative to the spread.
TOLERANCE = 1e-6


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


def own_mean(measure):
    """An interval from the measure's own moments. Only draws give it a width beyond rounding."""
    powers = torch.eye(measure.dim, dtype=torch.long)[:1]
    mean, draws = measure.moments(powers).item(), measure.sample(256, 0, "lhs")[:, 0]
    width = TOLERANCE * draws.std().item()
    if measure.has_draws:
        means = torch.cat([measure.batch(i).moments(powers) for i in range(8)])
        width += 5 * means.std().item() / 8**0.5
    return mean - width, mean + width


def integrated(measure, budget, seed):
    result = pn.integrate(lambda X: X[:, 0], measure, budget, seed=seed, progress=False)
    return tuple(end.item() for end in result.interval())


def outcome(make, interval=own_mean):
    """What became of a case, and the figures or the message."""
    with warnings.catch_warnings(action="ignore"):
        given, mean, error = make()
    try:
        measure = pn.as_measure(given)
    except ValueError as refusal:
        return "refused", str(refusal)
    lower, upper = interval(measure)
    if not np.isfinite(mean):
        return "no finite mean", f"[{lower:.9g}, {upper:.9g}]"
    error += 1e-12 * abs(mean)
    right = lower - error <= mean <= upper + error
    return "right" if right else "wrong", f"{mean:.9g} for [{lower:.9g}, {upper:.9g}]"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--integrate", action="store_true")
    parser.add_argument("--budget", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, help="run this many cases only")
    parser.add_argument("--part", default="1/1", help="run the k-th of n parts, as k/n")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    options = parser.parse_args()
    chosen = [case for case in cases(options.seed).items() if options.only in case[0]]
    order = np.random.default_rng(options.seed).permutation(len(chosen))[: options.sample]
    part, parts = map(int, options.part.split("/"))
    interval = partial(integrated, budget=options.budget, seed=options.seed)
    counts = Counter()
    for name, make in (chosen[i] for i in sorted(order[part - 1 :: parts])):
        start = time.process_time()
        try:
            verdict, detail = outcome(make, interval if options.integrate else own_mean)
        except Exception as error:
            verdict, detail = "crashed", repr(error)
        counts[verdict] += 1
        if (seconds := time.process_time() - start) > 5 or verdict != "right":
            print(f"{name}: {verdict}, {detail} ({seconds:.1f} s)", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
