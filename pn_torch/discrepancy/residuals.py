"""The allowance for a wrong model: two error processes, scaled by the residuals nearby.

A fitted kernel gives every place the same scale, and believes its own smoothness. The leave-one-out
residuals r_i show where either is wrong. So the error of the posterior mean is taken to be

    a(x) e(x) + b(x) e_rough(x),

where e is the error process of the most probable member, and e_rough that of the roughest kernel of
its family. At node i, a^2 is the scale under which r_i is of a typical size. b^2 is the scale under
which e_rough explains the part of r_i^2 that the member does not expect. Between the nodes both are
averaged with the rough process's weights, which are local whatever the coordinates and the spacing.
"""

from __future__ import annotations

import copy
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.discrepancy.labels import lone_errors, lone_labels
from pn_torch.discrepancy.lack_of_fit import recurring_share
from pn_torch.functionals import Functional
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.process import Marginal
from pn_torch.gp.white import white
from pn_torch.inference.candidate import Candidate, Hypothesis
from pn_torch.inference.data import Data
from pn_torch.inference.errors import Error
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.posterior import Fitted
from pn_torch.tensors import EPS, TINY

# Shares of the degrees of freedom that fitted hyperparameters use up: from which any family's
# fitted scale has the usual weight, the most that counts, and the least that is left.
_MUCH_USED, _MOST_USED, _LEAST_LEFT = 0.3, 0.5, 0.1

# The weight of the median residual in each node's scale, so that a lucky residual proves nothing.
_TYPICAL = 0.3

# The median of a squared standard normal variable.
_MEDIAN_SQUARE = 0.455

# The most variance that a node's excess gives to a point, as a multiple of its square.
_SPREAD = 4.0

# The size of a weight is rounded off below this share of the weights' norm.
_ROUNDED = 0.02

# The share of the spacing over which weights are averaged. More nodes have too small ridges for it.
_BLUR, _BLURRED_NODES = 1.0, 512

# A residual within this many standard deviations of the noise is no sign of a wrong model.
_NOISE_REACH = 2.0

# A search for directions can bring residuals down to this share of the values, by chance alone.
_BY_CHANCE = 0.02

# Two values count as different if they lie so many typical residuals apart.
_APART = 4.0


def _lined_up(best: Candidate, exact: Tensor) -> Tensor:
    """The ``k x n`` errors that directions may hide, for values that are ``exact`` in part.

    Among many inputs, some direction lines up the few large values of almost any function. So a
    value of leverage h counts as missed by h^2 of its size, or by the mean of h^2 if that is more,
    unless the fit is too good for chance. No fit is, if it can tell few values apart: the
    others, as on a plateau or in a flat tail, only bound the directions.
    """
    assert best.freedom is not None
    values, leverage = best.hypothesis.values, 1 - best.freedom
    sizes = (values - values.quantile(0.5, -1, keepdim=True)).abs()
    shares = best.left_out.values.abs() / sizes.hypot(values.std(-1, keepdim=True) / 2) + TINY
    checks = leverage * best.freedom * exact + TINY
    typical = ((checks * shares.log()).sum(-1) / checks.sum(-1)).exp().unsqueeze(-1)
    spent = leverage.square().clamp_min(leverage.square().mean())
    steps = values.sort().values.diff() / (_APART * typical * values.std(-1, keepdim=True) + TINY)
    few = best.family.is_underdetermined(1 + steps.clamp_max(1).sum(-1).max().item())
    chance = (typical / _BY_CHANCE + few).clamp_max(1)
    return chance.square() * exact * spent * sizes


class LocalAllowance:
    """The errors of a fit to values, in the units of its latent process.

    Args:
        fitted: The fit.

    Attributes:
        residuals: ``k x n`` leave-one-out residuals of the members' average.
        standardized: The same, over the standard deviations that the best member expects.
        unexplained: The same, without the share that is noise.
        loadings: Their directions. The errors of two outputs are as correlated as these.
        breaks: The ``k`` largest jumps of any member.
        doubt: ``k`` measures of how much is left to learn, relative to the values.
        scales: ``k x n`` values of a^2.
        excess: ``k x n`` parts of the residuals that the best member does not expect.
        scatter: ``k x n`` standardised residuals, as far as they pass for noise.
        recurring: The ``k`` shares of a learnt noise that are the function's own.
    """

    def __init__(self, fitted: Fitted) -> None:
        self.best = best = fitted.best
        self._lone = lone_labels(best)
        self.residuals = fitted.average([m.candidate.left_out.values for m in fitted.members])
        jumps = (m.candidate.family.largest_break + 0 * best.doubt for m in fitted.members)
        self.breaks = torch.stack(list(jumps)).amax(0)
        self.doubt = best.doubt.maximum(self.breaks)
        variances, scale = best.left_out.variances, best.scale.unsqueeze(-1)
        self.standardized = self.residuals / (scale * variances).sqrt()

        noisy = (best.noise / variances).clamp_max(1)
        self.unexplained = self.residuals * (1 - noisy)
        self.scatter = self.standardized * noisy.sqrt()
        self.recurring = torch.zeros_like(self.doubt)
        if best.process.noise.any():
            self.recurring = recurring_share(fitted.data.X, self.standardized)
        self.loadings = torch.nn.functional.normalize(self.standardized + TINY**0.25, eps=TINY)
        # Hyperparameters were fitted to the values that are left out, which flatters the residuals.
        # The factor is Akaike's final prediction error, and the fitted scale also counts for more.
        dof = max(float(best.process.solver.dof), 1.0)
        used = min(fitted.curvature.parameters / dof, _MOST_USED)
        # Among as many parameters as values, the fit also chose which to use. That costs as much.
        chosen = min((len(best.theta) - len(best.theta[best.family.flat])) / dof, 1) ** 2
        inflation = best.family.optimism * (1 + used) / max(1 - used * (1 + chosen), _LEAST_LEFT)
        if best.family.is_given:
            # A flexible kernel can tune its residuals away. This is the scale at which a kernel
            # with nothing to tune would have the same evidence.
            inflation = max(inflation, (-2 * fitted.curvature.log_occam / dof).exp().item())
        self._owed = None
        if best.family.is_flexible:
            # It may spend its parameters on a few nodes, and be wrong between them. A node of
            # leverage 1 has one to itself, and owes that one's whole part of the Occam factor.
            leverage = best.leverage().clamp(TINY, 1).unsqueeze(0)
            self._owed = -2 * fitted.curvature.log_occam * leverage.square() / leverage.sum()
        own_scale = max(
            best.family.own_scale, ProcessFamily.own_scale * min(used / _MUCH_USED, 1) ** 2
        )
        squares = self.standardized.square()
        typical = squares.median(-1, keepdim=True).values / _MEDIAN_SQUARE
        local = squares.lerp(typical, _TYPICAL)
        local = local.lerp(torch.ones_like(local), noisy.clamp_min(own_scale))
        self.scales = inflation * scale * local
        unexpected = (squares - 1 - (_NOISE_REACH**2 - 1) * noisy).clamp_min(0)
        self.excess = self._shown = (inflation * unexpected * scale * variances).sqrt()
        if best.focus.along is not None:
            self.excess = self.excess.maximum(_lined_up(best, 1 - noisy))
        self.excess = self.residuals.sign() * self.excess

    def as_shown(self) -> LocalAllowance:
        """The same without what directions may hide, which no residual places."""
        own = copy.copy(self)
        own.excess, own.rough = self.residuals.sign() * self._shown, self.rough
        return own

    def rough_on(self, data: Data) -> Candidate:
        """The roughest kernel of the best family, at the best parameters, given ``data``."""
        family, theta = self.best.family.roughest(self.best.theta)
        return Hypothesis(family, data).like(theta)

    @cached_property
    @torch.no_grad()
    def rough(self) -> Candidate:
        """That kernel given all the data. A large fit pays for it only if a point is predicted."""
        if self.best.family.roughest(self.best.theta)[0] is self.best.family:
            return self.best
        return self.rough_on(self.best.hypothesis.data)

    @cached_property
    @torch.no_grad()
    def _blurred(self) -> Marginal | None:
        """The nodes under the rough kernel without its kinks, if it has any between them.

        A node's weight peaks wherever a point shares one input with it. Those ridges of the
        variance would trap an optimiser, so the weights are averaged over a part of the spacing.
        """
        rough, (n, d) = self.rough, self.rough.hypothesis.data.X.shape
        if d == 1 or n > _BLURRED_NODES or not rough.hypothesis.observed.is_values:
            return None
        # Leaving a node out loses as much correlation as it is lengthscales from the others.
        spacing = (rough.left_out.variances - rough.noise) / rough.process.observed.prior_variance
        family = rough.family.blurred(_BLUR * spacing.quantile(0.25).clamp(EPS, 1).item() / d)
        if family is None:
            return None
        return family.process(rough.theta[: len(family.root)])(rough.hypothesis.observed)

    def of(self, functional: Functional, best: ConditionedMarginal) -> list[Error]:
        same = self.rough.family.shares_coordinates(self.best.family)
        rough = self.rough.process(best.functional) if same else self.rough(functional)
        rough = best if self.rough is self.best else rough
        solver, prior = self.rough.process.solver, self.rough.process.observed.prior_variance
        # The kernel's own weights: those of the unknown mean would reach every node.
        if (nodes := self._blurred) is None:
            explained = rough.projection.explained
        else:
            explained = solver.whiten(nodes.cross(nodes.process(rough.functional)))
        near = solver.whiten(explained.squeeze(-3), transposed=True)
        near = near * prior.sqrt().unsqueeze(-1)
        near = (
            near / (near.detach().abs().amax(-2, keepdim=True) + TINY**0.25)
        ).square() + TINY**0.25
        # An excess may be many decades above the others, and must not leak through a small weight.
        squares = near / near.sum(-2, keepdim=True)
        # Sizes and maxima are rounded off, since an optimiser would stall on their kinks.
        sizes = squares * (squares + _ROUNDED**2).rsqrt()
        own = self.scales @ sizes / sizes.sum(-2, keepdim=True)
        # Nor does an excess between two close nodes say that the whole gap beside them is as rough.
        ratios = (
            rough.cross(None) / _SPREAD / self.rough.left_out.variances.unsqueeze(-1)
        ).square()
        capped = squares * (1 + ratios.square()).rsqrt().sqrt()
        extra = (self.excess.square() / self.rough.left_out.variances) @ capped
        if self._owed is not None:  # averaged as a logarithm, so that it stays near those nodes
            factor = (self._owed @ squares).exp()
            own, extra = factor * own, factor * extra
        errors = [
            Error((own + TINY).sqrt(), best, "model"),
            Error((extra + TINY).sqrt(), rough, "allowance"),
        ]
        X = next(functional.terms()).atom.X
        if self.recurring.any() and functional.is_values:
            variance = self.recurring * self.best.scale * self.best.process.noise
            size = variance.sqrt().unsqueeze(-1).expand_as(own)
            errors.append(Error(size, white(X.squeeze(-3)), "lack of fit"))
        if self._lone:
            errors += lone_errors(self.best, self.residuals, self._lone, X)
        return errors
