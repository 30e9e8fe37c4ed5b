"""What conversions from torch and SciPy share: lists of atoms, and the check of the result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.base import Measure
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.laws import probing

#: The number of draws that stand for a distribution with no quantile function, or check one.
DRAWS = 8192

MAX_ATOMS = 1_000_000

# Atoms with less mass are dropped.
_NEGLIGIBLE = 1e-17

# How far probabilities may be from those of the distribution's CDF, and from those of its draws.
# Chance alone passes the second less than once in 1e9 times (Dvoretzky, Kiefer and Wolfowitz).
_CDF_TOLERANCE, _DRAW_TOLERANCE = 1e-5, 0.045


def integer_atoms(
    name: str, log_mass: Callable[[Any], Any], support: tuple[float, float], center: float
) -> Empirical:
    """A distribution on whole numbers, from ``center`` out to where its tails are negligible."""
    (lowest, highest), reach, total = support, 64, 0.0
    while True:
        start, end = max(lowest, center - reach), min(highest, center + reach)
        if end - start > 2 * MAX_ATOMS:
            break
        points = np.arange(start, end + 1, dtype=float)
        with probing():
            weights = np.exp(log_mass(points))
        total, kept = weights.sum(), weights > _NEGLIGIBLE
        beyond = (start > lowest) * weights[:8].sum() + (end < highest) * weights[-8:].sum()
        whole = (start, end) == (lowest, highest)
        if whole or not (beyond >= _NEGLIGIBLE or total < 1 - _CDF_TOLERANCE):
            if not abs(total - 1) <= _CDF_TOLERANCE:
                raise misread(name, f"its probabilities sum to {total:.6g}")
            if kept.sum() > MAX_ATOMS:
                break
            return Empirical(points[kept], weights[kept])
        reach *= 2
    raise ValueError(
        f"{name} spreads over more than {MAX_ATOMS:,} values; pass draws from it as "
        "pn.Empirical(draws, sampling_error=True)."
    )


def misread(name: str, cause: str) -> ValueError:
    return ValueError(
        f"{name} cannot be read as a measure: {cause}. Pass draws from it instead, as "
        "pn.Empirical(draws, sampling_error=True)."
    )


def check_against_cdf(measure: Measure, name: str, cdf: Callable[[Any], Any]) -> None:
    """Refuse a 1-D measure whose draws or whose rule have other probabilities than ``cdf``."""
    u = (torch.arange(12, dtype=torch.float64, device=measure.device) + 0.4) / 12
    with probing():
        cuts = measure.from_unit(u.unsqueeze(-1)).squeeze(-1)
        if isinstance(measure, Empirical):
            nodes, weights = measure.points[:, 0], measure.weights
        else:
            nodes, weights = measure.rule(cuts)
        below = torch.minimum(u, weights @ (nodes.unsqueeze(-1) < cuts).double())
        up_to = torch.maximum(u, weights @ (nodes.unsqueeze(-1) <= cuts).double())
        gap = _gap(cuts.cpu().numpy(), below.cpu().numpy(), up_to.cpu().numpy(), cdf)
    if not gap <= _CDF_TOLERANCE:
        raise misread(name, f"its density or quantiles differ from its CDF by {gap:.2g}")


def check_against_draws(measure: Measure, name: str, draws: Tensor) -> None:
    """Refuse a measure that has other marginals than the ``n x d`` draws."""
    theirs = np.sort(draws.cpu().numpy().T)
    # A small hypercube is exact for independent inputs, but only as good as draws for others.
    for size in (512, 2 * DRAWS):
        with probing():
            points = np.sort(measure.sample(size, seed=0, method="lhs").cpu().numpy().T)
        gaps = [
            _gap(own, _share(own, own, "left"), _share(own, own), partial(_share, given))
            for own, given in zip(points, theirs, strict=True)
        ]
        if (gap := np.max(gaps)) <= _DRAW_TOLERANCE:
            return
    raise misread(name, f"its probabilities differ from those of its draws by {gap:.2g}")


def _share(ordered: Any, x: Any, side: Any = "right") -> Any:
    return np.searchsorted(ordered, x, side) / len(ordered)


def _gap(x: Any, below: Any, up_to: Any, cdf: Callable[[Any], Any]) -> float:
    """How far the masses below and up to sorted points are from ``cdf``, beyond their rounding."""
    slack = 1e-12 * np.abs(x) + 1e-7 * np.ptp(np.quantile(x, [0.05, 0.95])) + 1e-300
    return np.max([cdf(x - slack) - below, up_to - cdf(x + slack)])
