"""The quadrature rule of one kernel, with its variance and its leave-one-out residuals."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings import Method, covariance, make_exact
from pn_torch.functionals import Evaluation, Functional, Integral
from pn_torch.gp.process import ROUNDING_FLOOR
from pn_torch.gp.solvers.dense import Projection
from pn_torch.inference.candidate import Candidate, Solution
from pn_torch.inference.data import Data
from pn_torch.inference.families import Family
from pn_torch.inference.tails import tail_variance
from pn_torch.measures import BATCHES, Empirical, Measure, Mixture, Product, batch_error, discretize
from pn_torch.tensors import TINY

# The most points in a double sum over a measure: at one lengthscale, and at a batch of them.
_POINTS, _POINTS_IN_BATCH = 2048, 256

# The most nodes on which kappa is computed.
_REFERENCE_NODES = 1024


class Rule(NamedTuple):
    """What one kernel says of ``k`` standardised outputs.

    Attributes:
        weights: ``n`` quadrature weights.
        variance: ``k`` posterior variances of the integrals.
        sampling: ``k`` variances from draws that stand for the measure.
        tails: ``k`` allowances for the tails beyond the nodes.
        residuals: ``n x k`` leave-one-out residuals.
        expected: ``n x k`` variances that the model gives them.
        scale: ``k`` output scales.
        nugget: The variance of the nugget, over the scale.
        method: How the embeddings were computed.
        coefficients: ``p x k`` coefficients of the mean.
    """

    weights: Tensor
    variance: Tensor
    sampling: Tensor
    tails: Tensor
    residuals: Tensor
    expected: Tensor
    scale: Tensor
    nugget: Tensor
    method: Method
    coefficients: Tensor


def _points_in(measure: Measure) -> int:
    """The length of the longest sum that integrating against ``measure`` takes."""
    if isinstance(measure, Product):
        return max(map(_points_in, measure.factors))
    if isinstance(measure, Mixture):
        return sum(map(_points_in, measure.components))
    return len(measure.points) if isinstance(measure, Empirical) else 1


def affordable(
    kernel: Kernel, measure: Measure, points: int, worst: Method = Method.LINE_RULE
) -> Measure:
    """``measure``, or if its double integral is costly, ``points`` quasi-random draws from it."""
    if _points_in(measure) <= points and make_exact(kernel, Integral(measure))[1] <= worst:
        return measure
    # The seed differs with the size, and from any that a user would choose for the nodes.
    return Empirical(measure.sample(points, seed=2**40 + points, method="sobol"))


def _project(
    candidate: Candidate, solution: Solution, kernel: Kernel, integral: Functional
) -> Projection:
    cross = covariance(kernel, candidate.nodes, integral)
    return solution.solver.project(cross, candidate.basis_of(integral))


def _variance(kernel: Kernel, integral: Functional, projection: Projection) -> Tensor:
    """``[batch] x 1`` posterior variances at unit scale."""
    prior = covariance(kernel, integral)
    return torch.maximum(prior - projection.reduction(), ROUNDING_FLOOR * prior)


def rule(candidate: Candidate, theta: Tensor) -> Rule:
    """The rule at the hyperparameters ``theta``, from one factorisation."""
    family, (n, _) = candidate.family, candidate.data.X.shape
    solver, fit, nugget, scale = solution = candidate.solve(theta)
    kernel, measure = family.kernel(theta[: candidate.count]), family.measure
    method = make_exact(kernel, Integral(measure))[1]
    rough = affordable(kernel, measure, max(_POINTS, n))
    if method is Method.DISCRETIZED:
        measure = discretize(measure, 2**15 if n <= 256 else 2**13)
    projection = _project(candidate, solution, kernel, Integral(measure))
    weights = solver.weights(projection)[0]
    if rough is not measure:
        projection = _project(candidate, solution, kernel, Integral(rough))
    # With known noise the scale is a parameter, which the residuals may contradict.
    scale = torch.maximum(scale, fit.quadratic / solver.dof)
    variance = scale * _variance(kernel, Integral(rough), projection)

    sampling = torch.zeros_like(variance)
    if measure.has_draws:
        batches = Functional.stack(*(Integral(measure.batch(i)) for i in range(BATCHES)))
        means = solver.weights(_project(candidate, solution, kernel, batches)) @ candidate.data.Y
        sampling = batch_error(means, 0).square().sum(0)

    def predict(X: Tensor) -> Tensor:
        trend = candidate.basis_of(points := Evaluation(X)) @ fit.coefficients
        return trend + covariance(kernel, points, candidate.nodes) @ fit.dual

    tails = tail_variance(predict, family.measure, family.coordinates(candidate.data.X))
    precision = solver.precision_diagonal().clamp_min(TINY**0.5).unsqueeze(-1)
    residuals, expected = fit.dual / precision, scale / precision
    fields = weights, variance, sampling, tails, residuals, expected, scale, nugget
    return Rule(*fields, method, fit.coefficients)


def inflation(candidate: Candidate, mode: Tensor, root: Tensor) -> Tensor:
    """The ``k`` factors by which uncertainty about theta raises the squared error at ``mode``.

    By importance sampling from the Laplace approximation, with truncated weights.
    """
    if not len(mode):
        return mode.new_ones(())
    family, count = candidate.family, candidate.count
    kernel = family.kernel(mode[:count])
    integral = Integral(affordable(kernel, family.measure, _POINTS_IN_BATCH, Method.SCALE_MIXTURE))
    theta, log_proposal = candidate.draws(mode, root, 16)
    solution, kernel = candidate.solve(theta), family.kernel(theta[:, :count])
    projection = _project(candidate, solution, kernel, integral)
    means = solution.solver.weights(projection)[:, 0] @ candidate.data.Y
    errors = solution.scale * _variance(kernel, integral, projection) + (means - means[0]).square()
    weights = (candidate.log_posterior(theta, solution).mean(-1) - log_proposal).softmax(0)
    weights = weights.clamp_max(len(theta) ** -0.5)
    return (weights @ errors / weights.sum() / errors[0]).clamp_min(1)


def kappa(rough: Family, X: Tensor) -> Tensor:
    """The squared error over the expected jackknife sum, under ``rough`` at distinct nodes.

    It is 1/6 for even nodes on a line, 1/2 for random ones, and 0 if they exhaust a finite support.
    """
    X = X[np.random.default_rng(0).permutation(len(X))[:_REFERENCE_NODES]]
    candidate = Candidate(rough, Data(X, torch.zeros_like(X[:, :1]), None, 0))
    solution, kernel = candidate.solve(X.new_zeros(candidate.count)), rough.kernel()
    integral = Integral(affordable(kernel, rough.measure, _POINTS))
    projection = _project(candidate, solution, kernel, integral)
    error, weights = _variance(kernel, integral, projection)[0], solution.solver.weights(projection)
    jackknife = (weights.square() / solution.solver.precision_diagonal().clamp_min(TINY)).sum()
    return torch.where(error > 1e-12, error / jackknife, 0.0)
