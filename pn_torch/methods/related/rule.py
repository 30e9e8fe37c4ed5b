"""The sum that stands for the measure in each row. It is paid for in every row, so it is short."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.families.setting import typical_lengthscale
from pn_torch.functionals import Evaluation, Integral
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.prior import Prior
from pn_torch.inference.quadrature import points_in
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.measures import Measure
from pn_torch.models.hyperparameters import stationary_kernel
from pn_torch.tensors import EPS

# On a line there are so many points for each panel between nodes, and so many more for the tails.
_PER_PANEL, _TAILS = 8, 64


@torch.no_grad()
def row_rule(measure: Measure, nodes: Tensor, size: int, seed: int = 0) -> Rule:
    """About ``size`` points of a probability measure, for a function fitted at ``n x d`` nodes.

    A line gets Gauss rules. Sobol points get the weights of Bayesian quadrature under a Matérn-5/2
    kernel, which on a fit's smooth mean are worth many times more points.
    """
    if measure.dim == 1:
        ranks = torch.linspace(0, len(nodes) - 1, size // _PER_PANEL, device=nodes.device)
        edges = nodes.sort(0).values[ranks.round().long()] if len(nodes) else nodes
        rule = inner_rule(measure, edges, size + _TAILS, seed=seed)
        kept = rule.weights.abs() > EPS**1.5
        return Rule(rule.points[kept], rule.weights[kept], rule.sampled)
    rule, space = inner_rule(measure, nodes, size, seed=seed), measure.standard()
    if rule.sampled and points_in(space) == 1:
        kernel = stationary_kernel(2.5, typical_lengthscale(space))
        prior = Prior(kernel, PolynomialMean(), measure.dim, nodes.new_zeros(1))
        if (integral := prior(Integral(space))).method < Method.DISCRETIZED:
            seen = Observation(Evaluation(measure.standardize(rule.points)), noise=1e-10)
            return rule._replace(weights=Conditioned(prior, seen).update(integral).weights[0])
    return rule
