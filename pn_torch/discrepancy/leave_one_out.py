"""The variance of an integral that the nodes themselves show, as each is left out."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pn_torch.discrepancy.faces import at_faces
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.process import ROUNDING_FLOOR
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.data import subset
from pn_torch.inference.jackknife import Jackknife
from pn_torch.inference.quadrature import Quadrature, points_in
from pn_torch.tensors import sum_of

# The least and the most points on each side of a double sum. Between them there are 4 for a node.
_DOUBLE = 512, 4096

# The most nodes on which the rough kernel's ratio is computed.
_REFERENCE_NODES = 1024

# The rough process's ratio at even nodes on a line, and the most nodes for a grid's own check.
_EVEN_KAPPA, _GRID_NODES = 1 / 6, 4096


class LeftOut:
    """The jackknife of a ``quadrature``'s ``k`` integrals. Variances are in the square of its unit.

    An error process whose scale varies slowly gives an integral the variance kappa sum (w_i r_i)^2,
    where kappa is the process's own variance of the integral over its expected sum. That is 1/6 for
    a rough process at even nodes on a line, 1/2 at random ones, and large if the nodes leave a part
    of the measure empty. Residuals of one sign add up to a bias, kappa (sum w_i r_i)^2, which
    counts for the rough process if it is the larger.

    Args:
        quadrature: The integrals.
        grids: For each input that has few levels, the rows of each level.

    Attributes:
        model_variance: The best member's own, with its fitted scale.
        kappa: The rough process's ratio.
        changes: The ``k x n`` changes that the best member does not expect.
        parts: The ``k`` variances, by their cause.
        variance: Their sum.
    """

    def __init__(self, quadrature: Quadrature, grids: list[list[Tensor]]) -> None:
        self.quadrature, self.fitted = quadrature, quadrature.fitted
        fitted, best, slopes = self.fitted, self.fitted.best, quadrature.slopes
        errors, exact = fitted.errors, quadrature.exact[0]
        expected, kappa = slopes[0].square() * best.left_out.variances, self._kappa(best, exact)
        self.model_variance = kappa * expected.sum(-1) * best.scale

        few = subset(fitted.data, _REFERENCE_NODES, at_random=True)
        rough = errors.rough if few is fitted.data else errors.rough_on(few)
        self.kappa = kappa if rough is best else self._kappa(rough, quadrature.closed_form(rough))
        # A member may give a huge weight to a node that it alone predicts exactly. So each
        # member's weights go with its own residuals.
        own = [s * m.candidate.left_out.values for s, m in zip(slopes, fitted.members)]
        slope = (fitted.average(own) / errors.residuals).nan_to_num(0, 0, 0)
        self.changes = slope * errors.excess
        squares = self.changes.square().sum(-1).maximum(self.changes.sum(-1).square())

        values = (member.candidate.hypothesis.values for member in fitted.members)
        means = [(slope * own).sum(-1, keepdim=True) for slope, own in zip(slopes, values)]
        means = [mean + offset for mean, offset in zip(means, quadrature.offsets)]
        center = fitted.average(means)
        common = (slope * errors.unexplained).sum(-1)
        self.parts = {
            "model": kappa * (expected * errors.scales).sum(-1).maximum(common.square()),
            "allowance": self.kappa * squares,
            "members": fitted.average([(mean - center).square() for mean in means])[:, 0],
        }
        if exact is not None:
            long = points_in(quadrature.measure) > 2 * _DOUBLE[0]  # then a bound is cheaper
            prior = exact.process.observed.prior_variance.mean() if long else exact.prior_variance
            self.parts["rounding"] = ROUNDING_FLOOR * prior * best.scale
        if grids and fitted.size <= _GRID_NODES:
            groups = Jackknife(best.process, grids).by_groups(slopes[0])
            self.parts["grid"] = _EVEN_KAPPA * sum_of(s for own in groups for s, _ in own)
        if fitted.size <= _GRID_NODES:
            self.parts |= at_faces(best, quadrature.measure, fitted.data.X, slopes[0])
        self.variance = sum_of(self.parts.values())

    def _kappa(self, candidate: Candidate, exact: ConditionedMarginal | None) -> Tensor:
        """The candidate's variance of the integral, over its expected jackknife sum."""
        family: Any = candidate.family
        size = min(max(_DOUBLE[0], 4 * len(candidate.hypothesis.data.Y)), _DOUBLE[1])
        if exact is None or points_in(self.quadrature.measure) > 4 * size:
            rule = self.quadrature.rule.first(size)
            weights = rule.weights
            if self.fitted.logarithm:
                shape = (self.quadrature.values - self.quadrature.base)[:, : len(weights)].abs()
                weights = weights * (shape / shape.amax(-1, keepdim=True)).mean(0)
            kept = weights.topk(min(2 * size, len(weights))).indices
            exact = candidate.process(family.sum_over(rule.points[kept], weights[kept]))
        return exact.model_variance[0] / (exact.weights[0].square() @ candidate.left_out.variances)
