"""The default nodes: optimised together, before any value is seen."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from gpytorch.means import Mean
from scipy.special import chdtri
from torch import Tensor

from pn_torch.design.acquisition import optimal_design, qBayesRisk
from pn_torch.design.acquisition.space import candidates, nearest
from pn_torch.embeddings import Method, make_exact
from pn_torch.families.setting import typical_lengthscale
from pn_torch.functionals import Integral
from pn_torch.gp.repeats import is_new
from pn_torch.inference.quadrature import points_in
from pn_torch.inference.rules import inner_rule, is_pool
from pn_torch.kernels import SphereSobolevKernel
from pn_torch.measures import Draws, Empirical, Gaussian, Measure, Uniform, UniformSphere
from pn_torch.measures.scores import map_parts, normal_inputs, scored
from pn_torch.methods.dense.chain_nodes import chain_nodes
from pn_torch.methods.dense.label_nodes import label_nodes
from pn_torch.methods.dense.plan import Plan, is_separable
from pn_torch.methods.dense.pool import balanced_subset
from pn_torch.models import FunctionalGP
from pn_torch.models.hyperparameters import stationary_kernel
from pn_torch.tensors import TINY, map_tensors, on_host

# The steps in which up to so many nodes are moved together.
_STEPS = (128, 100), (256, 50), (512, 25)

# Nodes settle the sooner the fewer lie along an input. These steps leave a variance within 15%
# of the least.
_STEPS_PER_LAYER, _FEWEST_STEPS = 15, 36

# The most nodes that are chosen one at a time, and the fewest candidates for them.
_GREEDY, _CANDIDATES = 2048, 512

# In a box with more inputs than this, a first design has one node in each slice of each input.
_STRATIFIED = 12

# Each coordinate moves by up to this share of the gap to its neighbour.
_SHAKE = 0.2


def default_nodes(
    measure: Measure,
    taken: Tensor,
    count: int,
    seed: int,
    mean: Mean | None = None,
    polish: bool = True,
) -> Tensor:
    """``count`` nodes beside ``taken``; fewer if a finite support has no more.

    They minimise the integral's variance under a product Matérn-3/2 prior in the measure's
    standard coordinates, or under the Sobolev kernel on the sphere. An unknown ``mean`` in those
    coordinates replaces the constant, and the nodes are then left at its optimum.
    """
    measure = map_tensors(measure, Tensor.detach)
    if measure.categories:
        return label_nodes(measure, taken, count, seed, partial(default_nodes, polish=polish))
    if isinstance(measure, Empirical) and is_pool(measure):
        return balanced_subset(measure, taken, count, seed)
    if isinstance(measure, Draws) and mean is None:
        return chain_nodes(measure, taken, count, seed)
    total = len(taken) + count
    standard = measure.standard()
    # The points of a finite support are found by drawing many.
    pool = candidates(measure, max(0 if is_separable(standard) else 4096, 4 * total), seed)
    pool = pool[is_new(pool, taken)]
    if not count or len(pool) <= count or total > _GREEDY:
        return pool[:count]
    # Integrands tend to grow in a Gaussian's tails, which a stationary prior does not expect.
    # Too few nodes to fit a quadratic act as a plain average, and must stay representative.
    enough = min(1, total / measure.dim**2)
    wider = partial(_widened, factor=1 + 0.3 * enough / measure.dim**0.5)
    space, earlier = map_parts(standard, wider), measure.standardize(taken)
    lengthscale = typical_lengthscale(space)
    steps = next((steps for most, steps in _STEPS if polish and total <= most), 0)
    steps = min(steps, max(int(_STEPS_PER_LAYER * total ** (1 / measure.dim)), _FEWEST_STEPS))
    inside = map_parts(space, partial(_inside, margin=0.25 / total))
    if mean is None and is_separable(space):
        points = candidates(inside, max(_CANDIDATES, 4 * total), seed)
        Z = Plan(space, lengthscale, earlier, total).nodes(points, inside.bounds, count, steps)
    else:
        risk = _risk(space, lengthscale, mean, earlier, total)
        Z = optimal_design(risk, inside, count, seed=seed, maxiter=steps)
    if mean is None:
        Z = nearest(inside, _representative(_shaken(Z, earlier, seed), space, 1 - enough))
    if isinstance(space, Uniform) and space.dim > _STRATIFIED and mean is None and not len(taken):
        Z = _stratified(Z, seed)
    X = nearest(measure, measure.unstandardize(Z))
    # Rounding can merge nodes, or put one back on a point of a finite support that is taken.
    X = torch.cat([X, pool])
    return X[is_new(X, taken)][:count]


def _risk(
    space: Measure, lengthscale: Tensor, mean: Mean | None, taken: Tensor, total: int
) -> qBayesRisk:
    """The integral's variance, for any measure and any mean."""
    on_sphere = isinstance(space, UniformSphere) and space.dim == 3
    kernel = SphereSobolevKernel() if on_sphere else stationary_kernel(1.5, lengthscale)
    target, most = space, max(1024, 2 * total)
    if points_in(space) > most or make_exact(kernel, Integral(space))[1] > Method.SCALE_MIXTURE:
        target = inner_rule(space, space.bounds[:0], most).as_measure()
    prior = FunctionalGP(taken[:0], taken[:0, :1], covar_module=kernel, mean_module=mean)
    return qBayesRisk(prior, target, X_pending=taken)


def _widened(part: Measure, factor: float) -> Measure:
    return Gaussian(part.mean, factor**2 * part.covariance) if isinstance(part, Gaussian) else part


def _inside(part: Measure, margin: float) -> Measure:
    """A box shrinks, because an integrand may be infinite on its faces."""
    if isinstance(part, Uniform):
        return Uniform(*part.bounds.lerp(part.bounds.flip(0), margin))
    return part


def _representative(Z: Tensor, space: Measure, share: float) -> Tensor:
    """``Z``, moved this ``share`` of the way to the radii and the tails that draws would have.

    In many inputs the best nodes all have one radius, and shun each input's tails. No residual
    would then show how f depends on either, as a loss around its minimum does.
    """
    chart = scored(space)
    if not share or not (normal := normal_inputs(chart)).any():
        return Z
    scores = chart.standardize(Z)[:, normal]

    def masses(values: Tensor) -> Tensor:
        return (values.argsort(0).argsort(0).to(values) + 0.5) / len(values)

    # Moving the bulk of each input too would spoil the balance between the inputs.
    outer = torch.special.ndtri(masses(scores))
    scores = scores.lerp(outer, share * (outer.abs() - 1).clamp(0, 1))
    radii = scores.norm(dim=-1, keepdim=True).clamp_min(TINY)
    wanted = Z.new_tensor(chdtri(scores.shape[-1], on_host(1 - masses(radii)))).sqrt()
    scores = scores * radii.lerp(wanted, share) / radii
    return chart.unstandardize(chart.standardize(Z).masked_scatter(normal, scores))


def _stratified(Z: Tensor, seed: int) -> Tensor:
    """A Latin hypercube with the same ranks. What many inputs miss at their ends would add up."""
    offsets = np.random.default_rng(seed).uniform(0.5 - _SHAKE, 0.5 + _SHAKE, Z.shape)
    return (Z.argsort(0).argsort(0) + Z.new_tensor(offsets)) / len(Z)


def _shaken(Z: Tensor, earlier: Tensor, seed: int) -> Tensor:
    """On evenly spaced nodes, a fast oscillation would pass for a slow one."""
    ordered, order = torch.cat([Z, earlier]).sort(0)
    if len(ordered) < 2:
        return Z
    gaps = ordered.diff(dim=0)
    gaps = torch.minimum(torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]]))
    moves = Z.new_tensor(np.random.default_rng(seed).uniform(-_SHAKE, _SHAKE, Z.shape))
    return Z + moves * torch.empty_like(gaps).scatter(0, order, gaps)[: len(Z)]
