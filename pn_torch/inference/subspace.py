"""The directions along which a posterior's mean varies most: its active subspace.

They are the leading eigenvectors of E[g g^T], for the gradient g in units of each input's spread.
Source: Constantine (2015), *Active Subspaces*.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pn_torch.inference.posterior import Posterior
from pn_torch.inference.rules import Focus, inner_rule
from pn_torch.measures import Measure
from pn_torch.tensors import EPS, TINY

# The points that stand for the measure, and the step of a central difference in spreads.
_POINTS, _STEP = 256, 0.05

# A direction is listed if it has this share of the mean squared gradient.
_LEAST_SHARE = 0.02

# A sum is turned along up to so many directions, if they have this share.
_FEW, _NEARLY_ALL = 3, 0.99

# The most inputs that a direction prints.
_PRINTED = 6


@dataclass(frozen=True, eq=False)
class Direction:
    """t = sum_i weight_i (x_i - center_i) / spread_i. Call it on ``n x d`` points for their t.

    Attributes:
        weights: For each input by name, its weight. Their squares add up to 1.
        share: Its share of the mean squared gradient.
        center: The inputs' ``d`` medians.
        spread: Their standard deviations.
    """

    weights: dict[str, float]
    share: float
    center: Tensor = field(repr=False)
    spread: Tensor = field(repr=False)

    def __call__(self, X: Tensor) -> Tensor:
        return (X - self.center) / self.spread @ self.spread.new_tensor([*self.weights.values()])

    def __repr__(self) -> str:
        largest = sorted(self.weights.items(), key=lambda item: -abs(item[1]))
        terms = [f"{weight:+.2f} {name}" for name, weight in largest if abs(weight) >= 0.005]
        return f"{self.share:.0%} along {' '.join(terms[:_PRINTED])}" + " ..." * (
            len(terms) > _PRINTED
        )


@torch.no_grad()
def directions(posterior: Posterior, measure: Measure, output: int) -> list[Direction]:
    """Those of one output, the most important first. The mean rises along each, on average."""
    draws = measure.normalized().sample(16 * _POINTS, 0, "sobol").detach()
    X, center, spread = draws[:_POINTS], draws.median(0).values, draws.std(0) + TINY**0.5
    (lower, upper), steps, roots = draws.aminmax(dim=0), _STEP * spread, X.new_ones(1)
    if (peak := posterior.peak(output)) is not None:  # one of those points would have all the say
        middle = posterior.mean(X)[:, output].median()

        def magnitude(X: Tensor) -> Tensor:
            return (posterior.mean(X)[:, output] - middle).square()

        X, weights, _ = inner_rule(
            measure.normalized(), X, 4 * len(draws), magnitude, focus=Focus(peak=peak)
        )
        narrowest = ((peak[1] - peak[0]).abs() / spread).min().clamp(EPS**0.5, 1)
        steps, roots = steps * narrowest, weights.sqrt()
        lower, upper = torch.cat([draws, X]).aminmax(dim=0)

    def moved(step: Tensor) -> Tensor:
        return posterior.mean((X + step).clamp(lower, upper))[:, output]

    slopes = torch.stack([moved(step) - moved(-step) for step in steps.diag()], -1)
    slopes = slopes * roots.unsqueeze(-1)
    _, sizes, vectors = torch.linalg.svd(slopes / (slopes.abs().max() + TINY), full_matrices=False)
    vectors = vectors * torch.where(
        vectors @ (roots.unsqueeze(-1) * slopes).sum(0) < 0, -1, 1
    ).unsqueeze(-1)
    shares, names = (
        sizes.square() / (sizes.square().sum() + TINY),
        map(measure.label, range(len(center))),
    )
    labels = list(names)
    return [
        Direction(dict(zip(labels, vector.tolist())), share, center, spread)
        for vector, share in zip(vectors, shares.tolist())
        if share >= _LEAST_SHARE
    ]


def active(posterior: Posterior, measure: Measure) -> Focus:
    """The first output's directions, if it has more inputs and hardly varies across them."""
    found = directions(posterior, measure, 0)[:_FEW] if measure.dim > _FEW else []
    if sum(own.share for own in found) < _NEARLY_ALL:
        return Focus()
    return Focus(along=lambda X: torch.stack([own(X) for own in found], -1))
