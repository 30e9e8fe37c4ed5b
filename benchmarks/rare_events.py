"""The sums behind rare probabilities and extreme quantiles, on functions that are known exactly.

python benchmarks/rare_events.py [--seed 0] [--count 4]

Each shape is drawn ``count`` times: in 2 to 20 standard normal inputs, turned at random, and with a
probability from 1e-3 to 1e-9. The references are closed forms or integrals in one variable.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import torch
from scipy import optimize, stats

import pn_torch as pn
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Posterior

Q, normal = pn.quantities, stats.norm


class Known(Posterior):
    """A belief with no doubt, which counts the points that it is asked at."""

    size, signed = 1, torch.tensor([False])

    def __init__(self, f, dim):
        self.f, self.dim, self.asked = f, dim, 0

    def at(self, X):
        self.asked += len(X)
        mean = self.f(X).unsqueeze(-2)
        return Belief(mean, [Error(torch.full_like(mean, 1e-13))])


def known(f, dim):
    """A result whose belief is ``f`` itself."""
    X = torch.linspace(-2, 2, 9, dtype=torch.float64)
    line, measure = pn.integrate_data(X, X, pn.Gaussian(0, 1)), pn.Gaussian([0] * dim, 1)
    X = measure.sample(9, seed=0)
    return replace(line, posterior=Known(f, dim), measure=measure, X=X, Y=f(X)[:, None])


def plane(dim, random):
    return lambda Z: Z[:, 0], normal.sf


def paraboloid(dim, random, sign=1):
    count, bend = random.integers(dim // 2, dim), random.uniform(0.2, 1) * sign
    radii = np.linspace(0, 16, 8001)[1:]
    masses = stats.chi(count).pdf(radii) * radii[0]
    masses[0] += 1 - masses.sum()
    return (
        lambda Z: Z[:, 0] - bend * Z[:, 1 : 1 + count].square().sum(-1),
        lambda level: masses @ normal.sf(level + bend * radii**2),
    )


def bowl(dim, random):
    return paraboloid(dim, random, -0.2)


def ring(dim, random):
    count = random.integers(2, dim + 1)
    return lambda Z: Z[:, :count].norm(dim=-1), stats.chi(count).sf


def branches(dim, random):
    count = random.integers(2, dim + 1)
    return (
        lambda Z: Z[:, :count].abs().amax(-1),
        lambda level: -np.expm1(count * np.log1p(-2 * normal.sf(max(level, 1e-3)))),
    )


def corner(dim, random):
    count = random.integers(2, min(dim, 6) + 1)
    return lambda Z: Z[:, :count].amin(-1), lambda level: normal.sf(level) ** count


def island(dim, random):
    count, center = random.integers(2, dim + 1), random.uniform(2, 4)
    shift = center * torch.eye(count, dtype=torch.float64)[0]
    return (
        lambda Z: -(Z[:, :count] - shift).norm(dim=-1),
        lambda level: stats.ncx2(count, center**2).cdf(min(level, 0) ** 2),
    )


def sheet(dim, random):
    """Only a thin layer of the paraboloid counts."""
    return paraboloid(dim, random)


SHAPES = plane, paraboloid, bowl, ring, branches, corner, island, sheet


def problem(shape, random):
    """A result, a quantity, and the map from its estimates to their ratios to the truth."""
    dim, chance = int(random.choice([2, 3, 5, 10, 20])), 10 ** -random.uniform(3, 9)
    turn = torch.as_tensor(stats.ortho_group.rvs(dim, random_state=random))
    f, beyond = shape(dim, random)
    wanted = chance * (300 if shape is sheet else 1)
    level = optimize.brentq(lambda t: beyond(t) / wanted - 1, -40, 80)
    result = known(lambda X: f(X @ turn), dim)
    if shape is sheet:
        truth = beyond(level) - beyond(level + 1e-3)
        return result, Q.Probability(above=level, below=level + 1e-3), lambda p: p / truth
    if random.random() < 0.25:
        return result, Q.Quantile(1 - chance), lambda t: beyond(t) / chance
    return result, Q.Probability(above=level), lambda p: p / chance


def main(seed, count, verbose):
    print("| Shape | Median error | Largest | Half-width | Covered | Points | Seconds |")
    for i, shape in enumerate(SHAPES):
        random, rows = np.random.default_rng([seed, i]), []
        for _ in range(count):
            result, quantity, ratio = problem(shape, random)
            start = time.process_time()
            found = result.estimate(quantity, progress=False)
            seconds, error = time.process_time() - start, abs(ratio(found.mean.item()) - 1)
            ends = sorted(ratio(end.item()) for end in found.interval())
            width, covered = (ends[1] - ends[0]) / 2, ends[0] <= 1 <= ends[1]
            rows.append((error, width, covered, result.posterior.asked, seconds))
            if verbose:
                print(" ", result.posterior.dim, found.name, *(f"{x:.3g}" for x in rows[-1]))
        errors, widths, covered, points, seconds = np.array(rows).T
        print(
            f"| {shape.__name__} | {np.median(errors):.2%} | {errors.max():.2%} | "
            f"{np.median(widths):.2%} | {covered.sum():.0f} of {count} | "
            f"{np.median(points):,.0f} | {np.median(seconds):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--verbose", action="store_true")
    main(**vars(parser.parse_args()))
