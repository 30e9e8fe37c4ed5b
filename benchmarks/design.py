"""How good the designs are, and whether the Monte Carlo standard errors hold.

Run ``python -m benchmarks.design``. The timings against Emukit are in ``benchmarks.speed``.
"""

import argparse
import math

import torch
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from scipy import integrate, stats
from torch.distributions import Bernoulli, Normal

import pn_torch as pn
from pn_torch.losses import Norm, ZeroOne

UNIT = pn.Uniform(0, 1)


def wiener(*ends):
    return pn.FunctionalGP(ends, [0] * len(ends), None, pn.kernels.BrownianKernel(), ZeroMean())


def equal_spacing():
    acqf = pn.qBPN(wiener(0, 1), UNIT)
    for n in (10, 100):
        X = pn.optimal_design(acqf, UNIT, n - 1).flatten().sort().values
        offset = (X - torch.arange(1, n, dtype=torch.float64) / n).abs().max()
        excess = abs(acqf.criterion(X) - 1 / (6 * n * n))
        print(f"Wiener, {n} gaps: nodes within {offset:.0e} of i/n, BPN within {excess:.0e}")


def cube(seeds):
    kernel, box = RBFKernel().double(), pn.Uniform([0] * 3, [1] * 3)
    kernel.lengthscale = 0.2
    acqf = pn.qBayesRisk(pn.FunctionalGP(torch.zeros(0, 3), [], None, kernel, ZeroMean()), box)
    for name, count, design in [
        ("Sobol", seeds, lambda seed: box.sample(128, seed, "sobol")),
        ("one at a time", seeds, lambda seed: pn.optimal_design(acqf, box, 128, True, seed)),
        ("together", 8, lambda seed: pn.optimal_design(acqf, box, 128, seed=seed)),
    ]:
        v = torch.stack([acqf.criterion(design(seed)) for seed in range(count)])
        print(
            f"128 nodes, {name}: variance {v[0]:.2e} at seed 0; over {count} seeds, median "
            f"{v.median():.2e}, from {v.min():.2e} to {v.max():.2e}"
        )


def identities():
    grid, X = pn.Evaluation(torch.arange(1, 9) / 8), [0.3, 0.7]
    sampler = SobolQMCNormalSampler(torch.Size([2**14]), seed=0)
    for p, q in [(2, 2), (2, 1), (1, 3), (math.inf, 1)]:
        loss = Norm(p, q).__call__  # a bare function, of which nothing is assumed
        bpn, risk = (c(wiener(0), grid, loss, sampler=sampler) for c in (pn.qBPN, pn.qBayesRisk))
        ratio = bpn.criterion(X) / risk.criterion(X)
        print(f"BPN / Bayes risk, {p}-norm to the power {q}: {ratio:.3f} for {2 ** (q / 2):.3f}")


def barrier():
    def posterior(y, t):
        gap = (1 - y).clamp_min(0)
        return Bernoulli(1 + torch.expm1(-2 * gap / t) * torch.erf(gap / (2 - 2 * t) ** 0.5))

    problem = pn.SimulatedProblem(
        pn.Gaussian(0, 1), lambda z, t: z * t**0.5, ZeroOne(), posterior=posterior, outer=2**15
    )
    for name in ("bayes_risk", "bpn"):
        acqf = pn.qSimulated(problem, name)
        t = pn.optimal_design(acqf, [0.01, 0.99], 1)
        print(f"Barrier, {name}: t = {t.item():.4f}, {acqf.estimate(t)}")


def standard_errors(seeds):
    def exceedance(of_probability):
        def weighted(y):
            return of_probability(stats.norm.sf(0.5, y, 0.4**0.5)) * stats.norm.pdf(y, 0, 0.6**0.5)

        return integrate.quad(weighted, -6, 6, points=[0.5])[0]

    def gaussian(criterion, **options):
        def estimate(seed):
            sampler = SobolQMCNormalSampler(torch.Size([1024]), seed=seed)
            return criterion(wiener(0), pn.Evaluation([1]), sampler=sampler, **options).estimate(
                [0.6]
            )

        return estimate

    def simulated(name):
        def estimate(seed):
            def likelihood(x, e):
                return Normal(e * x, 1.0)

            prior = pn.Gaussian([0, 0], 1)
            return pn.SimulatedProblem(prior, likelihood, seed=seed).criterion(3.0, name)

        return estimate

    exceeds = {"loss": ZeroOne(), "transform": lambda x: x > 0.5}
    for name, estimate, exact in [
        ("qBPN, exceedance", gaussian(pn.qBPN, **exceeds), exceedance(lambda p: 2 * p * (1 - p))),
        (
            "qBayesRisk, exceedance",
            gaussian(pn.qBayesRisk, **exceeds),
            exceedance(lambda p: min(p, 1 - p)),
        ),
        ("qBayesRisk, square", gaussian(pn.qBayesRisk, transform=torch.square), 1.28),
        ("simulated BPN", simulated("bpn"), 0.4),
        ("simulated Bayes risk", simulated("bayes_risk"), 0.2),
        ("simulated information gain", simulated("information_gain"), -math.log(10)),
    ]:
        estimates = [estimate(seed) for seed in range(seeds)]
        errors = torch.stack([e.mean for e in estimates]) / exact - 1
        stated = torch.stack([e.standard_error for e in estimates]) / abs(exact)
        covered = (errors.abs() <= stats.t(7).ppf(0.975) * stated).double().mean()
        print(
            f"{name}: bias {errors.mean():+.2%}, RMSE {errors.square().mean().sqrt():.2%}, "
            f"standard error {stated.square().mean().sqrt():.2%}, 95% interval covers {covered:.0%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    seeds = parser.parse_args().seeds
    equal_spacing()
    cube(seeds)
    identities()
    barrier()
    standard_errors(seeds)
