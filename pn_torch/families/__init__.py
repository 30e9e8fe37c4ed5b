"""The families among which the default inference chooses, one file each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pn_torch.families.additive import Additive
from pn_torch.families.base import Chart, Setting, Stationary
from pn_torch.families.breaks import Broken, find_breaks
from pn_torch.families.growth import Growth, largest_powers
from pn_torch.families.local import Local
from pn_torch.families.nugget import Nugget
from pn_torch.families.sides import Jump, TwoSided
from pn_torch.families.sphere import Sphere, SphereNugget
from pn_torch.inference.rules import is_pool
from pn_torch.inference.warps import Warp
from pn_torch.measures import Gaussian, Measure, Uniform, UniformSphere
from pn_torch.measures.scores import factors_of, scored

_SMOOTHNESS = (0.5, 1.5, 2.5, 3.5, math.inf)

# The most nodes for a family whose integral takes a sum over points, and for a classifier.
_SUMMED, _CLASSIFIED = 2048, 512

#: The most inputs for a local lengthscale, and for a jump, a pole or a heavy tail.
LOCAL_DIM, _FEATURE_DIM = 4, 6

# A family with extra parameters needs this many nodes for each of them, and for one more.
_NODES_PER_EXTRA = 2

# A break or a jump stands out only among so many nodes for each input.
_NODES_PER_INPUT = 8

# A pole is suspected if a value is so many times the usual distance from the median, at a node
# that is within this share of the nodes from an end.
_OUTLYING, _OUTERMOST = 4.0, 0.03

# Values whose sizes differ by less than this factor gain nothing from a logarithm.
_LEAST_RATIO = 1.3


class Charts:
    """The coordinates in which families may see a probability measure.

    Attributes:
        own: The user's.
        standard: Independent normal scores, if there are densities or correlated Gaussians.
        tails: The same, and Gaussians in their standard deviations.
        scores: Normal scores for boxes too.
    """

    def __init__(self, measure: Measure) -> None:
        self.own, factors = Chart(measure), factors_of(measure)
        curved = any(map(_is_curved, factors))
        self.standard = Chart(measure, "standard coordinates") if curved else self.own
        self.tails = self.scores = (
            self.standard if curved else Chart(measure, "standard coordinates")
        )
        if any(isinstance(f, Uniform) for f in factors) and measure.dim <= _FEATURE_DIM:
            self.scores = Chart(scored(measure), "normal scores")


def families(charts: Charts, setting: Setting, Y: Tensor, plain: bool) -> list[Stationary]:
    """The families for ``n x k`` values, in the order in which to try them.

    Args:
        charts: The measure's coordinates.
        setting: The nodes and the options.
        Y: The values.
        plain: Whether to keep to bounded families with closed forms.
    """
    X, own, (n, d) = setting.X, charts.own, setting.X.shape
    sums = not plain and not setting.degree and setting.control is None and n <= _SUMMED
    # A logarithm would turn noise into a bias, and so what a pool's features leave unexplained.
    exact = not (setting.noisy or is_pool(own.measure))
    warps = [False, True] if sums and exact and _keeps_sign(Y) else [False]

    def ladder(
        family: type[Stationary],
        chart: Chart,
        log: bool = False,
        nus: Sequence[float] = _SMOOTHNESS,
        **fields: Any,
    ) -> Iterator[Stationary]:
        rungs = [family(setting, chart, nu, log, **fields) for nu in nus]
        extra = len(rungs[0].extra_root())
        yield from rungs if not extra or n >= _NODES_PER_EXTRA * (extra + 1) else ()

    def usable(chart: Chart) -> Chart:
        return chart if not setting.degree and _keeps_apart(chart, own, X) else own

    found: list[Stationary] = []
    growing: list[Stationary] = []
    main, on_sphere = usable(charts.standard), isinstance(own.measure, UniformSphere) and d == 3
    # Whether f is simpler in the user's coordinates or in standard ones is for the data to say.
    for log in warps:
        for chart in dict.fromkeys([main, own]):
            found += (
                ladder(Sphere, chart, log, (0.5, 1.5, 2.5, math.inf))
                if on_sphere
                else ladder(Stationary, chart, log)
            )
    if sums and not setting.noisy and _NODES_PER_INPUT * d <= n:
        latent = Warp(Y).latent(Y)
        if d == 1 and len((breaks := find_breaks(X[:, 0], latent)).lower):
            found += ladder(Broken, main, nus=_SMOOTHNESS[1:], breaks=breaks)
        elif (
            1 < d <= _FEATURE_DIM
            and n <= _CLASSIFIED
            and Y.shape[-1] == 1
            and (jump := Jump(main, X, latent[:, 0])).is_clear
        ):
            found += ladder(TwoSided, main, jump=jump, classifier=jump.classifier())
    scores = usable(charts.scores if d == 1 or _has_pole(X, Y) else charts.tails)
    if not plain and scores.label and scores.normal.any() and d <= _FEATURE_DIM:
        # Beyond the nodes an RBF kernel returns to 0 too soon.
        growing += ladder(
            Growth, scores, nus=_SMOOTHNESS[1:-1], limits=largest_powers(scores(X), Y)
        )
    found += growing if d == 1 else ()
    for log in warps if d > 1 and len(main.space.blocks()) == d else ():
        found += ladder(Additive, main, log)
    # On the sphere a local lengthscale is likelier for any rough field, yet integrates it worse.
    for log in warps if sums and d <= LOCAL_DIM and not on_sphere else ():
        found += ladder(Local, main, log)
    # A pole at a corner can pass for one along a face, and would keep the above from a try.
    found += growing if d > 1 else ()
    if not setting.learn_noise:
        kind, nu = (SphereNugget, math.inf) if on_sphere else (Nugget, 2.5)
        found += ladder(kind, main, nus=[nu])
    return found


def _is_curved(factor: Measure) -> bool:
    if isinstance(factor, Gaussian):
        return len(factor.blocks()) < factor.dim
    return isinstance(factor.standard(), Gaussian)


def _keeps_sign(Y: Tensor) -> bool:
    signed, sizes = (Y > 0).all(0) | (Y < 0).all(0), Y.abs()
    return bool((signed & (sizes.amax(0) > _LEAST_RATIO * sizes.amin(0))).all())


def _keeps_apart(chart: Chart, own: Chart, X: Tensor) -> bool:
    """Whether the nodes stay distinct in a chart, as they do strictly inside the support."""
    if not chart.label:
        return True
    Z = chart(X)
    close = (chart.measure.unstandardize(Z) - X).abs() <= 1e-3 * (
        own.lengthscale + (X - X.median(0).values).abs()
    )
    at_end = (chart(chart.measure.unstandardize(Z + Z.sign())) - Z).abs() < 1e-3
    return bool(close.all() and not (at_end & (Z != 0))[:, chart.normal].any())


def _has_pole(X: Tensor, Y: Tensor) -> bool:
    """Whether an outlying value lies among the outermost nodes of some input."""
    sizes = (Y - Y.median(0).values).abs()
    largest, rows = sizes.max(0)
    ranks = (X[rows].unsqueeze(1) > X).double().mean(1)
    outermost = torch.minimum(ranks, 1 - ranks).amin(-1) <= _OUTERMOST + 1 / len(X)
    return bool((outermost & (largest > _OUTLYING * sizes.quantile(0.75, dim=0))).any())
