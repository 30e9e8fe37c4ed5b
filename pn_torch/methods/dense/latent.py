"""The function behind an output with a plateau, with few values, or that saturates.

A value on a plateau only bounds that function. Expectation propagation turns each bound into a
noisy value, which the ordinary fit takes with the values off the plateau.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.discrepancy.posterior import WithDiscrepancy
from pn_torch.families.boundary import Boundary
from pn_torch.families.setting import Chart, Setting
from pn_torch.functionals import Evaluation
from pn_torch.gp.classifier import Sites, propagate
from pn_torch.gp.white import white
from pn_torch.inference.atoms import Atoms
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate, Hypothesis
from pn_torch.inference.censored import Censored, Latent
from pn_torch.inference.data import Data
from pn_torch.inference.distribution import half_width_factor, t_factor
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Fitted, Posterior, Wrapped
from pn_torch.inference.rules import Focus
from pn_torch.measures import Measure
from pn_torch.methods.dense.data import support_of
from pn_torch.tensors import EPS, TINY, on_host

# A bound that takes less than this share of its node's variance is left out of the fit.
_ACTIVE = 0.02

# The most nodes for a latent function, and the most steps.
_NODES, _LEVELS = 1024, 40

# A latent function may give the integral so many times the ordinary fit's error.
_WIDER = 3.0

# If the lower quartile of the gaps to a plateau is below this share of their top decile, the values
# fade or were aimed at a kink. Only the latter lets a latent function cut the error to this share.
_FADING, _DECISIVE = 1e-3, 0.03

# Families are chosen for a clipped function from so many exact values for each input, and two more.
_PER_INPUT = 1.5

#: Chooses among the families, for data and their setting: the outputs, the fit and an ordinary GP.
Refit: TypeAlias = Callable[..., tuple[Tensor, Fitted, Candidate]]

# A classifier's kernel is mostly a quadric, so it may miss this share of a value's distance beyond
# the outer deciles.
_STRETCH = 0.15

# Fewer nodes that differ from both neighbours may each have hit a narrow interval.
_LONE = 3

# Of more flags, so many of each kind show which say most. Each is chosen in proportion to its
# variance plus the second number.
_GUIDING, _ANYWHERE = 128, 0.005


def has_latent(
    measure: Measure, X: Tensor, y: Tensor, atoms: Atoms, noisy: bool, gradients: bool, sides: bool
) -> bool:
    """Whether the function behind one output's ``n`` values is worth a fit.

    Args:
        measure: The probability measure.
        X: The nodes.
        y: The values.
        atoms: What they show.
        noisy: Whether they have noise,
        gradients: and whether they come with gradients.
        sides: Whether the user's families include a function with two sides.
    """
    if not (atoms.plateaus.any() or atoms.steps[0].any()):
        return len(X) <= _NODES and not (noisy or gradients) and bool(atoms.is_logistic(y[:, None]))
    if len(X) > _NODES and (noisy or not atoms.is_flag.all()):
        return False
    # A classifier takes a node's value for certain, which a noisy one of much mass is not.
    if noisy and support_of(measure) <= 2 * len(X):
        return False
    if atoms.is_flag.all():  # on a line, breaks that the nodes resolve are the better model
        return sides and (noisy or measure.dim > 1 or _flickers(X[:, 0], y))
    if atoms.steps[0].any():
        few = (y.max() - y.min()) * atoms.steps[1] <= _LEVELS * atoms.steps[0]
        return bool(few) and sides and measure.dim > 1 > noisy
    return not (noisy or gradients)


def latent_belief(ordinary: WithDiscrepancy, atoms: Atoms, fit: Refit) -> Censored | None:
    """The belief about one output from its latent function, if that beats the ``ordinary``."""
    own, X = _censored(ordinary, atoms, fit), ordinary.measure.sample(256, 1, "sobol")
    # Whichever is taken answers every question.
    most = 1 if ordinary.size > _NODES else math.inf if own.is_flag else _WIDER
    most = _DECISIVE if own.clips and _fades(ordinary.fitted.data.Y[:, 0], atoms) else most
    integrals = (belief.integral(ordinary.measure).stddev() for belief in (own, ordinary))
    if math.isfinite(most) and next(integrals) > most * next(integrals):
        return None
    # Only a latent function puts a clip's edge in its place, but a jump is no clip.
    if own.is_flag or own.clips and not ordinary.fitted.errors.breaks.any():
        return own
    # Errors above a step are not those of rounding, and need the ordinary fit's allowance. A
    # classifier has one scale everywhere, so that fit may show them too, if it knows anything.
    step = math.inf if own.clips else float(own.atoms.steps[0] / own.atoms.steps[1])
    error, other = (belief.predict(X).scale.mean() for belief in (own, ordinary))
    Y = ordinary.fitted.data.Y
    return own if error < other.clamp_max(step) and not step < other < Y.max() - Y.min() else None


def _fades(y: Tensor, atoms: Atoms) -> bool:
    """Whether ``n`` values close in on a plateau over decades, and do not meet it at a kink."""
    gaps = (y - atoms.limits).abs().amin(0)
    low, high = gaps[gaps > 0].quantile(y.new_tensor([0.25, 0.9]))
    return bool(atoms.plateaus.any() and low < _FADING * high)


def _censored(ordinary: WithDiscrepancy, atoms: Atoms, fit: Refit) -> Censored:
    fitted, measure = ordinary.fitted, ordinary.measure
    setting: Setting = fitted.best.family.setting  # type: ignore[attr-defined]
    stepped = atoms.is_flag.all() or atoms.steps[0].any()
    atoms = atoms if stepped else atoms._replace(margins=0 * atoms.margins)
    if not (stepped or atoms.plateaus.any()):
        return _logistic(ordinary, atoms._replace(logistic=~atoms.logistic), setting, fit)
    exact = atoms.bounds(fitted.data.Y[:, 0]).isfinite().all(0)
    if stepped or exact.sum() < _PER_INPUT * (measure.dim + 2):
        inner: Posterior = Classified(setting.chart, fitted.data, atoms)
        return Censored(Latent(inner, fitted, atoms), atoms, ordinary, fitted, Focus())
    own = Setting(fitted.data.X[exact], fitted.data.Y[exact], setting.charts, linear=True)
    latent, plain = _censored_fit(setting.chart, fitted.data, atoms, partial(fit, setting=own))
    inner = WithDiscrepancy(latent, measure, plain, int(exact.sum()) - 1, ordinary.precision, [])
    # A plane needs no direction, but the sum across its edge does.
    focus = latent.best.focus
    focus = focus._replace(along=focus.along or fitted.best.focus.along)
    return Censored(Latent(inner, fitted, atoms), atoms, ordinary, fitted, focus)


def _logistic(ordinary: WithDiscrepancy, atoms: Atoms, setting: Setting, fit: Refit) -> Censored:
    """From a fit to the logits, which are noisy where rounding has taken their digits."""
    fitted, (X, Y) = ordinary.fitted, (ordinary.fitted.data.X, ordinary.fitted.data.Y)
    gaps, rounding = (Y - atoms.limits.unsqueeze(1)).abs(), max(ordinary.precision, EPS) * Y.abs()
    gaps = gaps.maximum(gaps.where(gaps > 0, math.inf).amin(1, keepdim=True) / 2)
    logits = -gaps.log().diff(dim=0)[0]
    data = Data(fitted.data.functional, logits, (rounding / gaps).sum(0).clamp_max(1))
    _, latent, plain = fit(data, setting=Setting(X, logits, setting.charts, linear=True))
    inner = WithDiscrepancy(latent, ordinary.measure, plain, len(X) - 1, ordinary.precision, [])
    return Censored(Latent(inner, fitted, atoms), atoms, ordinary, fitted, latent.best.focus)


def _flickers(x: Tensor, flags: Tensor) -> bool:
    """Whether ``n`` flags on a line change faster than their nodes resolve, as labels do."""
    changes = flags[x.argsort()].diff() != 0
    return bool((changes[1:] & changes[:-1]).sum() >= _LONE)


def telling(chart: Chart, X: Tensor, flags: Tensor) -> Tensor:
    """As many rows of ``n`` flags as a classifier takes, mostly where a first one is unsure.

    They are chosen by their places and not by their flags, which leaves the likelihood as it is.
    """
    if len(X) <= _NODES:
        return torch.arange(len(X), device=X.device)
    chances = X.new_tensor(1 - np.random.default_rng(0).random(len(X)))
    order = chances.argsort()
    few = torch.cat([order[side[order]][:_GUIDING] for side in (flags, ~flags)])
    sides = X.new_tensor([[-torch.inf, 0], [0, torch.inf]])
    first = Boundary(chart, X[few], sides[:, flags[few].long()])
    scores = [at.mean / (at.floored + first.nugget).sqrt() for at in map(first, X.split(4096))]
    chance = torch.special.ndtr(torch.cat(scores))
    priority = (chance * (1 - chance) + _ANYWHERE) / chances
    return priority.index_fill(0, few[[0, -1]], torch.inf).topk(_NODES).indices.sort().values


class Classified(Posterior):
    """The function behind a flag, a count, or a plateau that hardly any value leaves."""

    def __init__(self, chart: Chart, data: Data, atoms: Atoms) -> None:
        bounds = atoms.bounds(y := data.Y[:, 0])
        self.middle, self.unit = bounds[bounds.isfinite()].mean(), (y.max() - y.min()) / 3
        rows = telling(chart, data.X, y > self.middle)
        self.boundary = Boundary(chart, data.X[rows], (bounds[:, rows] - self.middle) / self.unit)
        self.dim, self.size, self.signed = len(data.X.mT), len(rows), atoms.is_flag & False
        self.deciles = None if atoms.is_flag.all() else y.quantile(y.new_tensor([0.1, 0.9]))

    def mean(self, X: Tensor) -> Tensor:
        means = [self.boundary(part).mean for part in self.chunks(X)]
        return self.middle + self.unit * torch.cat(means).unsqueeze(-1)

    def at(self, X: Tensor) -> Belief:
        marginal = self.boundary(X.unsqueeze(-3))
        scale = self.unit.expand_as(marginal.mean)
        unexplained = Error(scale * self.boundary.nugget.sqrt(), white(X), "nugget")
        mean = self.middle + scale * marginal.mean
        errors = [Error(scale, marginal, "model"), unexplained]
        if self.deciles is not None:
            stretch = _STRETCH * (mean - mean.clamp(*self.deciles))
            errors.append(Error(stretch, None, "stretch", mean.new_ones(1, 1)))
        return Belief(mean, errors)


class NoisyFlag(Wrapped):
    """The mean of noisy flags, which is smooth. Only its integral is the ``classified`` one."""

    def __init__(self, inner: Posterior, classified: Posterior) -> None:
        super().__init__(inner)
        self.classified = classified

    def integral(self, measure: Measure) -> Belief | None:
        # A result with noise has light tails, so its half-width is more of its deviations.
        found = self.classified.integral(measure)
        return found and found.times(half_width_factor(3) / t_factor(torch.inf))


def _censored_fit(chart: Chart, data: Data, atoms: Atoms, fit: Refit) -> tuple[Fitted, Candidate]:
    """The ``fit`` of the function that one output clips, and an ordinary GP beside it.

    The bounds are first read under the boundary's kernel, which needs few exact values. The family
    that wins with those noisy values then reads them again.
    """
    bounds, origin = atoms.bounds(data.Y[:, 0]), atoms.limits[atoms.plateaus].mean()
    flat = bounds[0] < bounds[1]
    unit, rows = (data.Y[~flat] - origin).abs().mean(), flat.nonzero()[:, 0].tolist()
    sites = Boundary(chart, data.X, (bounds - origin) / unit).sites
    first = _with_sites(data, flat, origin, unit, *(part[rows] for part in sites[:3]))
    _, fitted, plain = fit(first)

    exact = _moved(fitted.best, _rows(data, ~flat))
    marginal, warp = exact(Evaluation(data.X[flat])), exact.hypothesis.warp
    mean, unit = warp.values(marginal.mean.mT)[:, 0], _deviation(fitted.best)
    sites = _propagated(marginal.cross(marginal), (bounds[:, flat] - mean) / unit)
    second = _with_sites(data, flat, mean, unit, *sites[:3])
    members = [Member(_moved(own, second), share) for own, share in fitted.members]
    return Fitted(members, type(fitted.errors), members[0].candidate, fitted.ranking), plain


def _propagated(covariance: Tensor, bounds: Tensor) -> Sites:
    """``propagate``, for a covariance that may be no more than rounding."""
    values, vectors = np.linalg.eigh(on_host(covariance.reshape(len(bounds.mT), -1)))
    values = values.clip(max(-2 * values[0], 1e-10 * values[-1], 1e-16))
    with np.errstate(all="ignore"):
        return propagate(vectors * values @ vectors.T, *on_host(bounds))


def _rows(data: Data, rows: Tensor) -> Data:
    assert data.error is not None
    return Data(Evaluation(data.X[rows]), data.Y[rows], data.error[rows])


def _with_sites(data: Data, flat: Tensor, origin: Tensor, unit: Tensor, *sites: np.ndarray) -> Data:
    """``data`` with noisy values in place of its bounds, and without those that say nothing."""
    assert data.error is not None
    (values, noise, shares), rows = map(unit.new_tensor, sites), flat.nonzero()[:, 0]
    Y = data.Y.index_copy(0, rows, (origin + unit * values).unsqueeze(-1))
    error = data.error.index_copy(0, rows, (unit * noise.sqrt()).unsqueeze(-1))
    return _rows(Data(data.functional, Y, error), (~flat).index_copy(0, rows, shares > _ACTIVE))


def _deviation(candidate: Candidate) -> Tensor:
    """That of its process, in the user's units."""
    return (candidate.scale.sqrt() * candidate.hypothesis.warp.unit)[0].clamp_min(TINY)


def _moved(candidate: Candidate, data: Data) -> Candidate:
    """The same process, given other data."""
    hypothesis = Hypothesis(candidate.family, data)
    theta = candidate.theta[: len(candidate.family.root)]
    log_scale = 2 * (_deviation(candidate) / hypothesis.warp.unit).log()
    return hypothesis(theta if hypothesis.noise is None else torch.cat([theta, log_scale]))
