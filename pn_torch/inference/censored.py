"""The belief about y = g(h) for a normal h, where g clips h, is logistic or has a few steps.

In Hermite's orthonormal polynomials, y(x) = sum_k a_k(x) He_k(z(x)) / sqrt(k!) for h's normal score
z. So a_0 is the mean, and two values have the covariance sum_k a_k(x) a_k(x') rho(x, x')^k. The
first term is linear in the errors of h, which thereby become those of y.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.gp.repeats import first_equal
from pn_torch.gp.white import white
from pn_torch.inference.atoms import Atoms
from pn_torch.inference.distribution import half_width_factor, t_factor
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.inner_sum import Sum, sharpened
from pn_torch.inference.mixing import weights_for
from pn_torch.inference.over_draws import over_draws
from pn_torch.inference.posterior import Fitted, Posterior, Wrapped
from pn_torch.inference.rules import Focus, Rule, inner_rule, is_same
from pn_torch.measures import Empirical, Measure, draws_in
from pn_torch.measures.scores import tail_mass
from pn_torch.tensors import TINY

# The terms of the expansion that count between two points.
_TERMS = 8

# Steps count within so many standard deviations, but no more than so many on each side.
_REACH, _THRESHOLDS = 4.0, 12

# The normal scores of the trapezoidal rule for a logistic g. It errs by exp(-79 / h's deviation).
_SCORES = np.linspace(-7, 7, 57)

# The points of the sum for the mean, of a finite measure that is summed whole, and of a double sum.
_POINTS, _FINITE, _DOUBLE = 2**12, 2**14, 640

# The most points in a finer sum, and its most work, in entries of a kernel times their inputs.
_FINEST, _AFFORDABLE = 2**17, 2**26

# A value that a node has shown keeps this share of its errors.
_SEEN = 1e-12

# An allowance widens h's band beyond its typical error. This share of the band enters y's mean.
_TYPICAL = 0.5

# The factor on the deviation of an integral whose latent kernel was fitted, with no allowance:
# for a flag, and for values that fix the kernel's scale too.
_OF_FLAG, _OPTIMISM = 1.25, 2.0


class Latent(Wrapped):
    """A belief about h that knows, at each node, the bounds within which it lies.

    Args:
        inner: The belief.
        fitted: The ordinary fit to the same output. Its errors' loadings tie it to the others.
        atoms: g.
    """

    def __init__(self, inner: Posterior, fitted: Fitted, atoms: Atoms) -> None:
        super().__init__(inner)
        self.loadings, y = fitted.errors.loadings, fitted.data.Y[:, 0]
        bounds, inset = atoms.bounds(y), _SEEN**0.5 * y.std() * y.new_tensor([[1], [-1]])
        rows = bounds[0] < bounds[1]
        self.X, self.bounds = fitted.data.X[rows], bounds[:, rows] + inset

    def _seen(self, X: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """``[batch] x 1 x t`` means with those at nodes in their bounds, and flags for these."""
        if not len(self.X):
            return mean, torch.zeros_like(mean, dtype=torch.bool)
        rows = first_equal(torch.cat([self.X, X.flatten(0, -2)]))[len(self.X) :].view_as(mean)
        seen, rows = rows < len(self.X), rows.clamp_max(len(self.X) - 1)
        return mean.clamp(*self.bounds[:, rows]).where(seen, mean), seen

    def tied(self, error: Error) -> Error:
        """An error of h, with a loading for each of the table's rows."""
        own = error.loadings is not None and error.loadings.shape[-1] == 1
        return error if own else error._replace(loadings=self.loadings)

    def mean(self, X: Tensor) -> Tensor:
        return self._seen(X, self.inner.mean(X).mT.contiguous())[0].mT

    def at(self, X: Tensor) -> Belief:
        at = self.inner.at(X)
        mean, seen = self._seen(X, at.mean.contiguous())
        return Belief(mean, [self.tied(e).times(1 - seen.to(X) + _SEEN) for e in at.errors])


def expansion(
    atoms: Atoms, mean: Tensor, stddev: Tensor, terms: int
) -> tuple[list[Tensor], Tensor]:
    """a_0 to a_terms, and the variance, of g(h) for one output and normal values h."""
    (lower, upper), stddev = atoms.limits[:, 0], stddev.clamp(TINY**0.5, TINY**-0.25)

    def of_step(u: Tensor) -> list[Tensor]:
        """The coefficients of [z > u]."""
        found, before, now = [tail_mass(u)], 0 * u, (-u * u / 2).exp() / math.sqrt(2 * math.pi)
        for k in range(1, terms + 1):
            found.append(now / k**0.5)
            before, now = now, (u * now - (k - 1) ** 0.5 * before) / k**0.5
        return found

    if atoms.logistic.all():
        z, masses = mean.new_tensor(_SCORES), mean.new_tensor(-(_SCORES**2) / 2).softmax(0)
        # Changes keep their digits on the lower half of the curve, so the upper is mirrored.
        side = torch.where(mean > 0, -1.0, 1.0).to(mean).unsqueeze(-1)
        low = side * mean.unsqueeze(-1)
        moved = (low + side * stddev.unsqueeze(-1) * z).sigmoid()
        changes = side * (upper - lower) * (moved - low.sigmoid())
        found, before, now = [], 0 * z, z**0
        for k in range(1, terms + 2):
            found.append(changes @ (masses * now))
            before, now = now, (z * now - (k - 1) ** 0.5 * before) / k**0.5
        variance = (changes - found[0].unsqueeze(-1)).square() @ masses
        return [atoms(mean.unsqueeze(-1))[..., 0] + found[0], *found[1:]], variance
    if atoms.is_flag[0]:
        u = ((atoms.edges[0, 0] - mean) / stddev).clamp(-37, 37)
        first, *rest = ((upper - lower) * each for each in of_step(u))
        return [lower + first, *rest], first * (upper - lower) * tail_mass(-u)
    if atoms.steps[0, 0]:
        # The thresholds around the mean. Those beyond them count as passed, or as not.
        size, reach = atoms.steps[0, 0] / atoms.steps[1, 0], _REACH * stddev.detach().max()
        count = int((reach / size).clamp(1, _THRESHOLDS).ceil())
        middle, places = atoms(mean.detach().unsqueeze(-1)), torch.arange(-count, count).to(mean)
        edges, sides = middle + size * (places + 0.5), (places + 0.5).sign()
        u = ((edges - mean.unsqueeze(-1)) / stddev.unsqueeze(-1)).clamp(-37, 37)
        heights = size * ((lower < edges) & (edges < upper))
        passed = heights * tail_mass(sides * u)
        first, rest = passed @ sides, [(heights * each).sum(-1) for each in of_step(u)[1:]]
        square = size * passed @ (2 * places + 1).abs()
        return [middle[..., 0] + first, *rest], (square - first.square()).relu()
    # The clipped value is the clipped mean, plus a hinge max(side z - u, 0) for each limit.
    inside = ((lower <= mean) & (mean <= upper)).to(mean)
    found, square = [0 * mean, inside, *[0 * mean] * (terms - 1)], inside
    for limit, sign in ((lower, 1), (upper, -1)):
        if limit.isfinite():
            side = torch.where(mean >= limit if sign > 0 else mean > limit, -1.0, 1.0).to(mean)
            u = ((limit - mean).abs() / stddev).clamp_max(37)
            step, offset = of_step(u), (atoms.clip(mean[..., None])[..., 0] - limit) / stddev
            hinge = [step[1] - u * step[0], *(each / k**0.5 for k, each in enumerate(step[:-1], 1))]
            found = [a + sign * side**k * each for k, (a, each) in enumerate(zip(found, hinge))]
            second = step[0] - u * hinge[0]
            square = square + sign * (side * second - 2 * offset.clamp(-37, 37) * hinge[0])
    variance = stddev.square() * (square - found[0].square()).relu()
    first, *rest = (stddev * each for each in found)
    return [atoms.clip(mean[..., None])[..., 0] + first, *rest], variance


class Censored(Posterior):
    """The belief about one output y = g(h).

    Args:
        latent: That about h.
        atoms: g.
        ordinary: The ordinary belief about y, whose weights stand in for an integral's derivatives.
        fitted: Its fit.
        focus: Where h varies.
    """

    def __init__(
        self, latent: Latent, atoms: Atoms, ordinary: Posterior, fitted: Fitted, focus: Focus
    ) -> None:
        self.latent, self.atoms, self.ordinary, self.fitted = latent, atoms, ordinary, fitted
        self.dim, self.size, self.signed = ordinary.dim, ordinary.size, latent.signed
        self.focus = focus
        self.is_flag, self.clips = bool(atoms.is_flag), not (atoms.is_flag | (atoms.steps[0] > 0))
        self._has_allowance = isinstance(latent.inner, Wrapped)
        self._integrals: deque[tuple[Measure, Belief]] = deque(maxlen=8)

    def _mean(self, mean: Tensor, stddev: Tensor) -> Tensor:
        stddev = stddev * _TYPICAL if self._has_allowance else stddev
        return expansion(self.atoms, mean, stddev, 1)[0][0]

    def at(self, X: Tensor) -> Belief:
        at = self.latent.at(X)
        stddev = at.stddev().clamp_min(TINY**0.5)
        (_, linear), variance = expansion(self.atoms, at.mean, stddev, 1)
        rest = ((variance - linear.square()).relu() + TINY).sqrt()
        errors = [error.times(linear / stddev) for error in at.errors]
        errors.append(Error(rest, white(X), "sides", self.latent.loadings))
        return Belief(self._mean(at.mean, stddev), errors)

    def integral(self, measure: Measure) -> Belief:
        for known, belief in self._integrals:
            if is_same(known, measure):
                return belief
        found, ordinary = self._integrate(measure), cast(Belief, self.ordinary.integral(measure))
        weights = weights_for(found.mean[:, 0], self.fitted.data.Y, cast(Tensor, ordinary.weights))
        found = replace(found, weights=weights)
        self._integrals.append((measure, found))
        return found

    def _rule(self, measure: Measure, size: int, edges: Tensor | None = None) -> Rule:
        X = self.fitted.data.X if edges is None else torch.cat([self.fitted.data.X[:256], edges])
        whole = isinstance(measure, Empirical) and len(measure.points) <= _FINITE
        return inner_rule(measure, X, _FINITE if whole else size, focus=self.focus)

    @torch.no_grad()
    def _integrate(self, measure: Measure) -> Belief:
        rule, loadings, Y = self._rule(measure, _POINTS), self.latent.loadings, self.fitted.data.Y
        moved = Y.new_zeros(())
        if not (rule.sampled or isinstance(measure, Empirical) or self.atoms.logistic):
            rule, moved = self._across_edges(measure, rule)
        band = self.latent.predict(rule.points)
        mean, stddev = band.center[:, 0], band.scale[:, 0]
        errors = self._errors(rule, expansion(self.atoms, mean, stddev, 1)[1].sqrt())
        values, origin, unit = self._mean(mean, stddev), Y.median(), (Y - Y.median()).abs().max()
        if not self._has_allowance:
            errors = [self._widened(errors[0], values @ rule.weights)]
        rest = (Belief(Y[:1], errors).stddev()[0] / unit).square()
        total = Sum.of((values[None] - origin) / unit, rule)
        if measure.has_draws:
            total, drawn = self._over_draws(measure, origin, unit)
            errors.append(Error(drawn, None, "draws", loadings))
        elif rule.sampled and total.variance > rest / 16:

            def best(X: Tensor) -> Tensor:
                return (self.atoms(self.latent.mean(X)).mT - origin) / unit

            # Finer sums need no variances, so they leave out the little that those add.
            own = (self.atoms(band.center).mT - origin) / unit
            added = Sum.of((values - origin) / unit - own, rule)
            if added.variance < total.variance / 2:
                most = min(_AFFORDABLE / (self.latent.size * (self.dim + 4)), _FINEST)
                sizes = 4 * _POINTS, 2 ** int(math.log2(most))
                fine = sharpened(best, own, rule, (), lambda n: self._rule(measure, n), sizes, rest)
                total = total.or_better(Sum(fine.mean + added.mean, fine.variance + added.variance))
        center = (origin + unit * total.mean)[None]
        inner = (unit * total.variance.sqrt()).hypot(moved)[None] * _to_half_width(7)
        errors.append(Error(inner, None, "inner sum", loadings))
        errors.append(Error(1e-10 * center.abs(), None, "rounding", loadings))
        return Belief(center, errors, method=Method.DISCRETIZED)

    def _over_draws(self, measure: Measure, origin: Tensor, unit: Tensor) -> tuple[Sum, Tensor]:
        """The sum under a measure of draws, and their error, which holds that of the sum."""

        def function(X: Tensor) -> Tensor:
            band = self.latent.predict(X)
            return (self._mean(band.center, band.scale).mT - origin) / unit

        def rule(batch: Measure, seed: int) -> Rule:
            return inner_rule(batch, self.fitted.data.X, _POINTS // 2, seed=seed)

        mean, root = over_draws(function, measure, rule)
        size = unit * root.norm(dim=-1, keepdim=True) * _to_half_width(self.size - 1)
        converged = all(part.converged for part in draws_in(measure))
        return Sum(mean, 0 * mean), size if converged else size + math.inf

    def _across_edges(self, line: Measure, rule: Rule) -> tuple[Rule, Tensor]:
        """Gauss rules whose panels end where h passes an edge, and how far that last moved y's."""
        sums, edges = [], rule.points[:0]
        for _ in range(3):
            x, h = rule.points, self.latent.mean(rule.points)
            sums.append(self.atoms(h)[:, 0] @ rule.weights)
            gaps = (h - self.atoms.edges[:, 0]).nan_to_num(1, 1, 1)
            rows, side = (gaps[:-1].sign() != gaps[1:].sign()).nonzero().mT
            shares = gaps[rows, side] / (gaps[rows, side] - gaps[rows + 1, side])
            edges = torch.cat([edges, x[rows].lerp(x[rows + 1], shares[:, None])[:256]])
            rule = self._rule(line, _POINTS, edges)
        return rule, (sums[-1] - sums[-2]).abs()

    def _errors(self, rule: Rule, stddev: Tensor) -> list[Error]:
        """Those of the rule's sum, from fewer points that follow y's ``N`` deviations."""
        rows = torch.arange(len(stddev), device=stddev.device)
        if not rule.sampled:
            rows = rows[np.random.default_rng(0).permutation(len(rows)).tolist()]
        importance = stddev[rows] / stddev.max().clamp_min(TINY) + TINY**0.25
        size = min(max(_DOUBLE, 2 * self.size), _POINTS // 2)
        rows, weights, _ = Rule(rows, rule.weights[rows], True).thinned(importance, size)
        at = self.latent.at(rule.points[rows])
        unit = at.stddev()[0].clamp_min(TINY**0.5)
        (_, *terms), variance = expansion(self.atoms, at.mean[0], unit, _TERMS)
        errors, slopes = [], weights * terms[0] / unit
        # The first term is an integral of h, whose belief may know more than its points do.
        mass, inner = slopes.sum(), self.latent.inner
        weighted = Empirical(rule.points[rows], slopes.relu() / mass) if mass > 0 else None
        if linear := weighted and inner.integral(weighted):
            own = [e for e in linear.errors if e.cause not in ("draws", "inner sum", "rounding")]
            errors = [self.latent.tied(error).times(mass) for error in own]
            terms[0], variance = 0 * terms[0], (variance - terms[0].square()).relu()
        rho = at.covariance(at, 0, unit).nan_to_num(0).clamp(-1, 1).fill_diagonal_(0)
        total, power = (weights * rule.weights[rows]) @ variance, rho
        for term in terms:
            total, power = total + (weights * term) @ power @ (weights * term), power * rho
        return [Error(total.relu().sqrt().view(1, 1), None, "sides", self.latent.loadings), *errors]

    def _widened(self, error: Error, mean: Tensor) -> Error:
        """An error that allows for the fitted kernel; a flag's, as far as the binomial error."""
        lower, upper = self.atoms.limits[:, 0]
        binomial = ((mean - lower) * (upper - mean) / self.size).nan_to_num(math.inf).relu().sqrt()
        factor = _OF_FLAG if self.is_flag else _OPTIMISM
        size = (factor * error.scale).minimum(error.scale.maximum(binomial))
        return error._replace(scale=size * _to_half_width(math.inf))


def _to_half_width(dof: float) -> float:
    """The factor on a deviation that a result, with its heavy tails, turns into t's half-width."""
    return t_factor(dof) / half_width_factor(3)
