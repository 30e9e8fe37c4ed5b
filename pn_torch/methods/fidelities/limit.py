"""The limit of step size 0, from the differences between meshes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.gp.repeats import first_equal
from pn_torch.inference.atoms import declared_atoms
from pn_torch.inference.combined import Combined, Sum
from pn_torch.inference.data import spread_of
from pn_torch.inference.distribution import half_width_factor
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.model import frozen_model
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.methods.dense import Inference
from pn_torch.methods.fidelities.autoregression import Fidelity, combination
from pn_torch.methods.fidelities.levels import weighted_sum
from pn_torch.methods.fidelities.order import MOST, Remainder, remainder
from pn_torch.tensors import as_tensor, map_tensors, sum_of

# A solver's rounding may reach this share of its values, and says nothing of convergence.
_SOLVED = 1e-11

# The values' rounding counts as noise in their differences, from this share of those's spread on.
_VISIBLE = 1e-6

# Too few differences to learn their ratio to the last ones are taken to fall at this order.
_USUAL_ORDER = 2

_FEW_LEVELS = {
    1: "Fewer than two levels have values, so nothing shows how far they are from the limit.",
    2: "Two levels cannot show the order of convergence, or that there is any. The interval allows "
    "for orders from 1/2 up. Add a third level, which may be a coarser one.",
}
_DIVERGENT = (
    "The differences between the levels do not shrink clearly with the step size, so the limit is "
    "unknown or does not exist. The estimate is that of the finest level. Add a finer one."
)


def as_steps(given: Any, count: int) -> tuple[float, ...] | None:
    """The step sizes of ``count`` levels, checked."""
    if given is None:
        return None
    steps = as_tensor(given, "step_sizes")
    if steps.shape != (count,) or not ((steps > 0) & steps.isfinite()).all():
        raise ValueError(f"step_sizes must be {count} positive numbers, one per level: {given}.")
    if count < 2:
        raise ValueError("step_sizes needs at least two levels, and three to learn the order.")
    if (steps.diff() >= 0).any():
        raise ValueError(
            f"step_sizes must fall from the coarsest to the finest, but are {steps.tolist()}. "
            "For n cells along a side, pass 1 / n."
        )
    return tuple(steps.tolist())


class Limit:
    """f = f_0 + D_1 + ... + D_L + w . D, where D_l = f_l - f_(l-1) and w extrapolates.

    The differences are fitted as fidelities are. Each is nearly a multiple of the last, so a few
    runs on the finest mesh give its difference closely.

    Args:
        levels: The values on each mesh. One without any is passed over.
        steps: Their step sizes, which fall.
        measure: What is integrated against.
        inference: The options of each fit.

    Attributes:
        fits: Those of f_0 and of the differences.
        remainders: For each output, what the differences say of the rest.
        finest: The belief about the finest level.
        fitted: That about the limit, with the errors of the fits alone.
        posterior: The same, with the uncertainty of w.
    """

    @torch.no_grad()
    def __init__(
        self,
        levels: Sequence[Table],
        steps: Sequence[float],
        measure: Measure,
        inference: Inference,
    ) -> None:
        self.levels = levels = [level.map(Tensor.detach) for level in levels]
        self.measure, self.fits, self.used = measure, list[Fidelity](), list[int]()
        for i, level in enumerate(levels):
            below, guess = self.fits[self.used[-1]] if self.used else None, 0.0
            if self.used and len(level.X):
                level = _difference(level, levels[self.used[-1]], self._sum())
            if len(self.used) > 1:
                falls = np.diff([steps[j] ** _USUAL_ORDER for j in [*self.used[-2:], i]])
                guess = float(falls[1] / falls[0])
            self.fits.append(Fidelity(level, below, measure, inference, guess))
            self.used += [i] * bool(len(level.X))

        rows, self.finest = self.used[1:][-MOST:], self._sum()
        self.remainders = self._remainders(rows, [steps[i] for i in self.used[-MOST - 1 :]])
        weights, like = self._ones(), levels[0].Y
        roots = like.new_zeros(max(len(rows), 1), *weights.shape)
        for j, own in enumerate(self.remainders if rows else ()):
            weights[rows, j] += like.new_tensor(own.weights)
            roots[:, rows, j] = like.new_tensor(own.root) / half_width_factor(3)
        self.fitted = combination(self.fits, weights)
        unknown = like.new_tensor([not own.converges for own in self.remainders]).bool()
        shapes = [combination(self.fits, root) for root in roots]
        self.posterior = Extrapolated(self.fitted, shapes, unknown)

    def _ones(self) -> Tensor:
        """``L x m`` weights that add the fits so far up to the finest level among them."""
        like = self.levels[0].Y
        ones = like.new_zeros(len(self.fits), like.shape[-1])
        ones[self.used or [0]] = 1
        return ones

    def _sum(self) -> Sum:
        return combination(self.fits, self._ones())

    def _remainders(self, rows: list[int], steps: list[float]) -> list[Remainder]:
        """From the differences ``rows`` at the finest level's nodes, where all are best known."""
        if not rows:
            nothing = Remainder(np.zeros(0), np.zeros((0, 0)), False, np.full(3, math.nan))
            return [nothing] * self.levels[0].Y.shape[-1]
        top = self.levels[rows[-1]]
        values, noise = map(torch.stack, zip(*(_at(self.fits[i], top.X) for i in rows)))
        noise = noise.nan_to_num(0, 0).hypot(_SOLVED * top.Y)
        pairs = zip(*(t.permute(2, 1, 0).cpu().numpy() for t in (values, noise)))
        return [remainder(steps, *pair) for pair in pairs]

    def result(self) -> Result:
        """The integral of the limit."""
        parts, mass = [fit.part for fit in self.fits], map_tensors(self.measure.mass, Tensor.detach)
        belief: Any = self.posterior.integral(self.fits[0].fit.probability)
        finest: Any = self.finest.integral(self.fits[0].fit.probability)
        X, Y = torch.cat([t.X for t in self.levels]), torch.cat([t.Y for t in self.levels])
        noise = self.fits[self.used[-1] if self.used else 0].fit.posterior.noise
        orders = Y.new_tensor(np.stack([own.order for own in self.remainders], -1))
        result = weighted_sum(
            mass * belief.mean[:, 0],
            parts,
            self.posterior.fitted.errors,
            self.posterior,
            frozen_model(self.posterior, X, noise, belief.correlation),
            "Fidelity",
            declared_atoms(self.fits[0].fit.options.output_range, Y),
            Y=Y,
            diagnostics={
                "rho": torch.stack([fit.rho for fit in self.fits[1:]]),
                "order": orders[0],
                "order_interval": orders[1:],
                "finest": mass * finest.mean[:, 0],
                "errors": belief.shares(),
            },
        )
        method = f"{result.method}, extrapolated to step size 0"
        return replace(result, method=method, flags=(*self._cautions(), *result.flags))

    def _cautions(self) -> list[str]:
        if few := _FEW_LEVELS.get(max(len(self.used), 1)):
            return [few]
        some = [str(j) for j, own in enumerate(self.remainders) if not own.converges]
        listed = f"Output {', '.join(some)}: " * (len(some) < len(self.remainders))
        return [listed + _DIVERGENT] * bool(some)


class Extrapolated(Combined):
    """A sum of fits whose factors are uncertain.

    Args:
        fitted: The sum.
        shapes: Other sums of the same fits. The error is each one times a standard normal variable.
        unknown: ``m`` flags for the outputs whose error is infinite.
    """

    def __init__(self, fitted: Sum, shapes: Sequence[Sum], unknown: Tensor) -> None:
        self.parts, self.shapes, self.unknown = fitted.parts, shapes, unknown.unsqueeze(-1)
        self.dim, self.size, self.signed = fitted.dim, fitted.size, fitted.signed
        # The fits' errors are in the shapes too, so that uncertainty multiplies them.
        errors = sum_of(each.errors.square() for each in [fitted, *shapes]).sqrt()
        self.fitted = Sum(self.parts, fitted.means, errors.copysign(fitted.errors), fitted.offset)

    def mean(self, X: Tensor) -> Tensor:
        return self.fitted.mean(X)

    def combine(self, beliefs: list[Belief]) -> Belief:
        means, total = [Belief(own.mean, []) for own in beliefs], self.fitted.combine(beliefs)
        # A shape is linear in the values, so all outputs share its variable.
        loadings = torch.ones_like(self.unknown, dtype=total.mean.dtype)
        scales = [
            own.combine(means).mean.masked_fill(self.unknown, math.inf) for own in self.shapes
        ]
        errors = [
            Error(scale, None, f"shape {i}: order", loadings) for i, scale in enumerate(scales)
        ]
        return Belief(total.mean, [*total.errors, *errors])


def _rows_in(table: Table, X: Tensor) -> tuple[Tensor, Tensor]:
    """For ``n x d`` points, their rows in a table, and ``n x 1`` flags for those that it has."""
    rows = first_equal(torch.cat([table.X, X]))[len(table.X) :]
    return rows.clamp_max(len(table.X) - 1), (rows < len(table.X)).unsqueeze(-1)


def _difference(level: Table, below: Table, fitted: Sum) -> Table:
    """A level less the one below. Where that has no value, its fit stands in as a noisy one."""
    rows, shared = _rows_in(below, level.X)
    lower, noise = below.Y[rows], 0 * level.Y if below.Yvar is None else below.Yvar[rows]
    if not shared.all():
        band = fitted.predict(level.X)
        lower = lower.where(shared, band.center)
        noise = noise.where(shared, band.scale.nan_to_num(0, 0).square())
    Y, rounding = level.Y - lower, (level.precision * level.Y).hypot(below.precision * lower)
    noise = noise + rounding.square() * (rounding.amax(0) > _VISIBLE * spread_of(Y))
    # Equal values would have no scale. That of their rounding is known.
    signs = 1 - 2 * (torch.arange(len(Y), device=Y.device) % 2).unsqueeze(-1)
    Y = Y + signs * rounding * (spread_of(Y) == 0)
    Yvar = noise if level.Yvar is None else noise + level.Yvar
    return Table(level.X, Y, Yvar if Yvar.any() else None, level.precision, level.node_precision)


def _at(fit: Fidelity, X: Tensor) -> tuple[Tensor, Tensor]:
    """A difference's ``n x m`` values at points, and their errors' standard deviations."""
    rows, shared = _rows_in(fit.level, X)
    values = fit.level.Y[rows]
    if shared.all() and not fit.fit.noisy:
        return values, torch.zeros_like(values)
    band = fit.posterior.predict(X)
    if fit.fit.options.learn_noise:
        return band.center, band.scale
    own = 0 * values if fit.level.Yvar is None else fit.level.Yvar[rows].sqrt()
    better = shared & (own <= band.scale)
    return values.where(better, band.center), own.where(better, band.scale)
