"""A function of several inputs that is smooth on each side of one jump.

The values say on which side each node lies, and a classifier carries that to other points as a
probability p. It is the last coordinate, which blends the two pieces. Whether a point lies on the
other side is an error of its own, with the variance (size of the jump)^2 p (1 - p).

Noise alone can be split in two, so a noisy fit pays the classifier's evidence for its sides.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.families.base import FEATURE_DIM, SMOOTHNESS, Family
from pn_torch.families.boundary import Boundary
from pn_torch.families.pieces import InPieces
from pn_torch.families.setting import Chart, Setting
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal
from pn_torch.inference.atoms import recognised
from pn_torch.inference.errors import Error
from pn_torch.inference.warps import Warp
from pn_torch.kernels.distance import distance, squared_distance
from pn_torch.measures.scores import tail_mass
from pn_torch.tensors import EPS, TINY

# Every node must be this many times nearer to its own side's trend than the trends are apart.
# With noise, each side's root mean square of those ratios counts, against the second.
_SEPARATION, _NOISY_SEPARATION = 3.0, 4.0

# The most that a step may leave of the residuals of a trend without one: exact, and noisy.
_LEFT, _NOISY_LEFT = 0.5, 0.65

# The most rounds in which nodes change sides, and the penalty on a trend's squared coefficients.
_ROUNDS, _RIDGE = 8, 0.03

# A cubic trend is tried too, given so many nodes for each of its terms.
_NODES_PER_TERM = 3

# Values jump to a plateau if a kink would leave as wide a gap with less than this chance.
_BY_CHANCE = 0.03

# What the classifier does not explain of a side is correlated over this share of a lengthscale.
_COHERENCE = 0.02

# The boundary need not have the classifier's shape, so its error counts this much.
_MISPLACED = 1.2

# The most nodes for a classifier.
_CLASSIFIED = 512


class _Nearby(Kernel):
    """A Matérn-3/2 kernel with a very short lengthscale."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        r = distance(x1, x2, _COHERENCE / math.sqrt(3), False)
        return (1 + r) * (-r).exp()


class Jump:
    """The split of ``n`` values at ``n x d`` nodes into two sides that each follow a trend.

    Attributes:
        upper: ``n`` flags for the nodes of one side.
        sure: Those for the nodes whose values leave no doubt of it.
        is_clear: Whether the sides are far apart, beside the scatter about their trends, and do
            not meet between the nodes.
    """

    def __init__(self, chart: Chart, X: Tensor, y: Tensor, noisy: bool = False) -> None:
        self.chart, self.X, self.center, self.noisy = chart, X, chart(X).mean(0), noisy
        self.sure = torch.ones_like(y, dtype=torch.bool)
        if (upper := _off_plateau(y)) is not None:
            self.upper, self.is_clear, linear = upper, True, self._linear(X[upper])
            penalty = y.new_tensor([1e-9, *[_RIDGE] * (linear.shape[-1] - 1)])
            self._step = _ridge(linear, y[upper] - y[~upper][0], penalty)
            self.sizes = (y[upper] - y[~upper][0]).abs()
            return
        ordered = y.sort().values
        # The split starts at the widest gap between the values, their middle, or their plane.
        splits = [ordered[ordered.diff().argmax()], (ordered[0] + ordered[-1]) / 2]
        linear = self._linear(X)
        starts = [
            *(y > level for level in splits),
            y > linear @ _ridge(linear, y, torch.full_like(linear[0], 1e-9)),
        ]
        trends = [_monomials(linear, degree) for degree in (2, 3)]
        trends = trends[: 1 + (len(y) >= _NODES_PER_TERM * trends[1].shape[-1])]
        trends += [linear] * noisy  # few noisy values can leave a quadric no need of a step
        found = [(*self._regress(y, upper, each), each) for each in trends for upper in starts]
        scatter, self.upper, self._step, ratios, shared = min(found, key=lambda entry: entry[0])
        most = 1 / (_NOISY_SEPARATION if noisy else _SEPARATION)
        self.is_clear = bool(scatter < most) and not self._sides_meet(y, shared)
        self.sizes, self.sure = (self._linear(X) @ self._step).abs(), ratios < 1 / _SEPARATION

    def scaled(self, X: Tensor) -> Tensor:
        """Points in typical lengthscales from the middle of the nodes."""
        return (self.chart(X) - self.center) / self.chart.lengthscale

    def _linear(self, X: Tensor) -> Tensor:
        return torch.nn.functional.pad(self.scaled(X), (1, 0), value=1.0)

    def _regress(self, y: Tensor, upper: Tensor, shared: Tensor) -> tuple[Any, ...]:
        """Fit the ``shared`` trend plus a linear step, and move each node to the nearer side.

        Returns:
            The scatter, the sides, the step's coefficients, and the residuals over the step there.
        """
        linear, terms = self._linear(self.X), shared.shape[-1]
        # The two constants go free, so the penalty favours a jump over a steep trend.
        penalty = y.new_full((terms + linear.shape[-1],), _RIDGE)
        penalty[[0, terms]] = 1e-9
        for _ in range(_ROUNDS):
            basis = torch.cat([shared, linear * upper.unsqueeze(-1)], -1)
            trend, step = _ridge(basis, y, penalty).tensor_split([terms])
            rest, sizes = y - shared @ trend, linear @ step
            upper, before = (rest - sizes).abs() < rest.abs(), upper
            if upper.equal(before):
                break
        residuals = (rest - sizes * upper).abs()
        smooth = y - shared @ _ridge(shared, y, penalty[:terms])
        ratios = residuals / sizes.abs().clamp_min(TINY)
        # One node apart is an outlier, and a step must explain what a trend alone cannot.
        left = (_NOISY_LEFT if self.noisy else _LEFT) * smooth.norm()
        if not 2 <= upper.sum() <= len(y) - 2 or residuals.norm() > left:
            return math.inf, upper, step, ratios
        if not self.noisy:
            return ratios.max().item(), upper, step, ratios
        # Noise that grows with the values has its few large ones apart, which the step then fits.
        sides = torch.stack([upper, ~upper]).to(y)
        spare = (sides.sum(-1) - linear.shape[-1] - 1).relu()
        return (sides @ ratios.square() / spare).max().sqrt().item(), upper, step, ratios

    def _sides_meet(self, y: Tensor, shared: Tensor) -> bool:
        """Whether the step, with a free slope, passes 0 between the sides, as that of a kink does.

        The classifier would not put the boundary there, and so would make a jump of its own.
        """
        linear = self._linear(self.X)
        basis = torch.cat([shared, linear * self.upper.unsqueeze(-1)], -1)
        steps = linear @ _ridge(basis, y, torch.full_like(basis[0], 1e-6))[shared.shape[-1] :]
        margins = steps.where(self.upper, -steps)
        height = steps[self.upper].abs().min().maximum(steps[~self.upper].abs().min())
        return bool(margins.min().maximum(-margins.max()) > -height / _SEPARATION)

    def size(self, X: Tensor) -> Tensor:
        """The ``... x t`` heights of the jump, were it at these points."""
        return (self._linear(X) @ self._step).abs().clamp(self.sizes.min(), self.sizes.max())

    def rises(self, X: Tensor) -> Tensor:
        """``... x t`` signs: 1 where the values of the upper side are the larger."""
        return (self._linear(X) @ self._step).sign()

    def classifier(self) -> Boundary | None:
        """A GP that is positive on the upper side, which then settles the sides in doubt.

        None if the noise could have chosen the sides: if they follow no boundary, or follow a coin
        as well.
        """
        X, upper = self.X[self.sure], self.upper[self.sure]
        far = X.new_tensor([[-math.inf], [math.inf]])
        found = Boundary(self.chart, X, far.where(torch.stack([~upper, upper]), 0))
        if not self.noisy:
            return found
        self.upper, share = found(self.X).mean > 0, upper.double().mean()
        entropy = len(X) * (torch.special.entr(share) + torch.special.entr(1 - share))
        follows = self.upper[self.sure].equal(upper) and found.sites.log_evidence > -entropy
        return found if follows else None


def _off_plateau(y: Tensor) -> Tensor | None:
    """``n`` flags for the values off a plateau, if they keep their distance from it."""
    atoms = recognised(y.new_zeros(len(y), 0), y[:, None], EPS)
    if atoms.plateaus.sum() != 1:
        return None
    gaps = (y - atoms.limits[atoms.plateaus]).abs()
    own = gaps[gaps > 0]
    return gaps > 0 if (1 - own.min() / own.quantile(0.5)) ** (len(own) // 2) < _BY_CHANCE else None


def _monomials(linear: Tensor, degree: int) -> Tensor:
    """All products of ``degree`` columns, of which the first is constant."""
    columns = combinations_with_replacement(range(linear.shape[-1]), degree)
    return linear[:, list(columns)].prod(-1)


def _ridge(basis: Tensor, y: Tensor, penalty: Tensor) -> Tensor:
    return torch.linalg.solve(basis.mT @ basis + penalty.diag(), basis.mT @ y)


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoSided(InPieces):
    """Two pieces, the jump between them, and its classifier."""

    jump: Jump
    classifier: Boundary

    closed_form = InPieces.closed_form

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        n, d, Y = len(setting.X), setting.chart.space.dim, setting.Y
        if d == 1 and not setting.noisy or n > _CLASSIFIED:
            return
        # A plateau shows the sides, however many inputs there are.
        shown = setting.may_sum and _off_plateau(Y[:, 0]) is not None
        if shown or d <= FEATURE_DIM and cls.may_break(setting):
            # Outputs that are one function in other units have one jump.
            latent = Warp(Y).latent(setting.unexplained)
            if not (latent.abs() - latent[:, :1].abs()).allclose(0 * latent, atol=1e-6):
                return
            jump = Jump(setting.chart, setting.X, latent[:, 0], setting.noisy)
            # Noisy counts step by themselves.
            least = latent[:, 0].unique().diff().min() * setting.noisy
            is_clear = jump.is_clear and jump.sizes.median() > _SEPARATION * least
            if is_clear and (classifier := jump.classifier()) is not None:
                fields = {"jump": jump, "classifier": classifier}
                yield from cls.ladder(setting, setting.chart, False, SMOOTHNESS, **fields)

    def log_density_of_mean(self, observed: Functional, values: Tensor) -> Tensor | float:
        return self.classifier.sites.log_evidence if self.setting.noisy else 0.0

    @property
    def pieces(self) -> int:
        return 2

    @property
    def largest_break(self) -> Tensor:  # type: ignore[override]
        return self.jump.sizes.max().reshape(1)

    def _score(self, X: Tensor) -> tuple[Tensor, Tensor, Marginal]:
        """The ``... x t`` normal scores of p, their units and the classifier. Nodes are sure."""
        marginal = self.classifier(X)
        stddev = (marginal.variance + self.classifier.nugget).sqrt()
        at_node = squared_distance(X.detach(), self.jump.X, 1.0, False) == 0
        known = at_node.to(X) @ (2 * self.jump.upper.to(X) - 1)
        return torch.where(known != 0, 30 * known, marginal.mean / stddev), stddev, marginal

    def piece(self, X: Tensor) -> Tensor:
        return torch.special.ndtr(self._score(X)[0])

    def errors(self, theta: Tensor, X: Tensor, mean: Tensor) -> list[Error]:
        """The part of the side's error that is linear in the classifier, and the rest."""
        (z, stddev, marginal), size = self._score(X), self.jump.size(X)
        density = (-z * z / 2).exp() / math.sqrt(2 * math.pi)
        linear = density / stddev
        rest = (
            (tail_mass(z) * tail_mass(-z) - linear.square() * marginal.variance)
            .clamp_min(TINY)
            .sqrt()
        )
        Z = self.jump.scaled(X)
        field = Prior(_Nearby(), ZeroMean(), Z.shape[-1], X.new_zeros(1))
        side = (z * self.jump.rises(X)).squeeze(-2)
        return [
            Error(_MISPLACED * size * linear * self.jump.rises(X), marginal, "boundary", side=side),
            Error(size * rest, field(Evaluation(Z)), "sides", side=side),
        ]
