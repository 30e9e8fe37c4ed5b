"""Whether the values bear out the gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.families.gradients.process import GivenBoth
from pn_torch.families.gradients.sample import Sample
from pn_torch.gp.solvers.cholesky import solve_triangular
from pn_torch.tensors import TINY

# The most functions that are tested, and the chance of a false alarm among all tests.
_TESTED, _FALSE_ALARM = 16, 1e-4

# A correction matters from this share of the input's derivatives plus a tenth of the gradient.
_MATTERS = 0.03

# Values hold what gradients do not show if the nugget is so many times the rest of a prediction's
# variance, and this share of the values' own.
_DOMINANT, _VISIBLE = 2.0, 4e-4


# The lead in the score by which a fit overrules another.
_OVERRULED = 6.0


class Agreement(NamedTuple):
    """How the values of one fit depart from what its gradients predict.

    Attributes:
        evidence: Minus the logarithms of the p-values of a mistake in each of the ``d`` inputs'
            derivatives, and then of a factor that all lack.
        factor: The estimate of that factor.
        mistaken: Whether any of those is significant.
        unexplained: Whether most of a prediction's error is a part that the gradients do not show.
        noise: The share of the gradients' variance that is taken for noise.
        score: The log of the values' leave-one-out densities, in the user's units.
    """

    evidence: Tensor
    factor: float
    mistaken: bool
    unexplained: bool
    noise: float
    score: float

    @property
    def is_sound(self) -> bool:
        return not (self.mistaken or self.unexplained)


def disagree(found: Sequence[Agreement], sample: Sample) -> bool:
    """Whether the gradients are wrong, by the fits of several warps and charts.

    One that suits f ill may blame the gradients, so a far better one that does not has the say.
    """
    least = max((each.score for each in found if each.is_sound), default=-math.inf) - _OVERRULED
    if any(each.mistaken and not each.score < least for each in found):
        return True
    # Fewer gradients than inputs cannot tell how a right function varies between its nodes.
    return sample.seen > sample.width and all(each.unexplained for each in found)


@torch.no_grad()
def agreement(process: GivenBoth, log_slope: Tensor) -> Agreement:
    """That of a process whose warp has the ``k`` means ``log_slope`` of ``log |dy/dg|``."""
    base, sample, own = process.base, process.base.sample, process.base.kernel.own
    variances, scale = process.leave_one_out()[1], process.fit.quadratic[:, 0] / process.solver.dof
    score = -variances.log().sum() / 2 - len(variances) * ((scale + TINY).log() / 2 + log_slope)
    dominant = own.nugget > _DOMINANT * (variances.median() - own.nugget)
    visible = own.nugget * scale > _VISIBLE * sample.whole.var(-1)
    noise = own.noise * base.whitened.square().sum(0) / base.seen.real.sum()
    actual = sample.gradients.square().sum((1, 2)) / len(base.seen.rows)
    whole = actual + _VISIBLE * sample.plane.square().sum(-1) + TINY**0.5
    return Agreement(
        *_Tests(process).outcome(),
        bool(dominant & visible.any()),
        (noise / whole).max().item(),
        score.mean().item(),
    )


class _Tests:
    """Tests for common mistakes in the derivatives of ``k`` of a process's functions.

    Attributes:
        varying: The ``k x n x d`` gradients, less their plane.
        given: The ``k x d x n`` gradients as they came, with 0 where they are not known.
        own: The ``k x d x n`` values that each input's derivatives alone predict.
        root: A symmetric root of the values' precision given the gradients. It keeps one node's
            residual mostly in its own row.
        residuals: The ``k x 1 x n`` values, less what the gradients predict, times that root.
    """

    def __init__(self, process: GivenBoth) -> None:
        self.base, self.sample = process.base, process.base.sample
        sample, seen = self.sample, self.base.seen
        self.tested = tested = slice(None, None, math.ceil(len(sample.values) / _TESTED))
        curvature = sample.curvature[tested].view(-1, 1, 1) * sample.unit_quadratic(sample.Z)[1]
        self.varying = sample.gradients[tested] + curvature * sample.known
        self.plane = sample.plane[tested].unsqueeze(-1) * sample.Z.mT
        self.given = (self.varying + sample.plane[tested].unsqueeze(1) * sample.known).mT
        weights = process.regression.unflatten(0, (len(seen.rows), -1)).mT @ seen.directions
        self.own = torch.einsum("gna,kga->kan", weights, self.varying[:, seen.rows]) + self.plane
        values, vectors = torch.linalg.eigh(process.solver.precision())
        self.root = vectors * values.clamp_min(0).sqrt() @ vectors.mT
        self.residuals = (process.residual[tested] @ self.root).unsqueeze(1)

    def outcome(self) -> tuple[Tensor, float, bool]:
        """The first three entries of an :class:`Agreement`, for the function that does worst."""
        evidence, factors = self._regressions()
        evidence[:, :-1] = evidence[:, :-1].maximum(self._signs())
        most, worst = evidence.nan_to_num_(0).amax(-1).max(0)
        significant = most > math.log(evidence.numel() / _FALSE_ALARM)
        return evidence[worst], factors[worst].item(), bool(significant)

    def _regressions(self) -> tuple[Tensor, Tensor]:
        """The ``k x (d + 1)`` evidence against each input and all together, and ``k`` factors.

        A wrong factor on one input's derivatives leaves a multiple of what they alone predict, or
        where the metric has turned with it, of z df/dz. A detached input leaves a function of that
        input, for which a quadratic stands. Each regression on these is judged by its
        leave-one-out sum of squares, so that no single node can speak for it.
        """
        given, (d, n) = self.given, self.given.shape[1:]
        Z = self.sample.Z.mT.expand_as(given)
        # With few nodes, what gradients add to their plane is only as right as the kernel's shape.
        together = (self.plane if self.sample.needs_folds else self.own).sum(1)
        marks = torch.stack([self.own, Z * given, Z, Z.square() / 2], -1)
        together = torch.nn.functional.pad(together[:, None, :, None], (0, marks.shape[-1] - 1))
        marks = self.root @ torch.cat([marks, together], 1)
        norms = marks.norm(dim=-2, keepdim=True).clamp_min(TINY**0.25)
        inverse = torch.linalg.pinv(marks / norms, rtol=1e-8) / norms.mT
        coefficients, leverage = (
            inverse @ self.residuals.unsqueeze(-1),
            (marks * inverse.mT).sum(-1),
        )
        left = (self.residuals - (marks @ coefficients)[..., 0]) / (1 - leverage).clamp_min(1e-6)
        ratios = (self.residuals.square().sum(-1) + TINY) / (left.square().sum(-1) + TINY)

        first, second, constant, slope = coefficients[:, :d].unbind(-2)
        changes = ((first + second) * given + constant + slope * Z) * self.sample.known.mT
        usual = given.norm(dim=-1) + 0.1 * given.norm(dim=(1, 2)).unsqueeze(-1) + TINY**0.25
        excess = coefficients[:, d, 0]
        sizes = torch.cat([changes.norm(dim=-1) / usual, excess.abs()], -1)
        evidence = (n - 1 - marks.shape[-1]) / 2 * ratios.log()
        return evidence.where(sizes > _MATTERS, 0), 1 + excess[:, 0]

    def _signs(self) -> Tensor:
        """Half of the ``k x d`` gains in the joint log likelihood from turning an input's sign.

        Where the derivative has mean 0, the values hardly show that mistake, but the other
        derivatives do: no function has such a gradient. Half, since the model may be wrong.
        """
        seen, whitened = self.base.seen, self.base.whitened[:, self.tested].mT.unsqueeze(-1)
        own = (seen.directions * self.varying[:, seen.rows].unsqueeze(-2)).flatten(1, 2)
        turned = (whitened - 2 * solve_triangular(self.base.factor, own)).square().sum(1)
        turned = turned + (self.residuals + 2 * self.own @ self.root).square().sum(-1)
        now = whitened.square().sum(1) + self.residuals.square().sum(-1)
        return (seen.real.sum() + len(self.root)) / 4 * ((now + TINY) / (turned + TINY)).log()
