"""Poles at a face of a box, heavy tails and polynomial growth, by one change of variables.

Let u be the mass below a point, and z = Phi^-1(u) its normal score. A pole at the lower end of a
box and a heavy lower tail both make f grow as u^-p, times a factor that varies slowly in z. So f is
modelled as the envelope u^-p (1 - u)^-q in each input, times a stationary process in the scores.
The envelope carries the Jacobian: with it the scores have a wider density, whose integrals a
trapezoidal rule gives to rounding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.special
import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.special import log_ndtr

from pn_torch.discrepancy.controls import is_mostly_exact
from pn_torch.discrepancy.tail_index import ends
from pn_torch.embeddings.pair import Method, Pair
from pn_torch.embeddings.registry import embed, rule
from pn_torch.families.base import FEATURE_DIM, SMOOTHNESS, Family, shared_and_own
from pn_torch.families.setting import Setting
from pn_torch.functionals import Atom
from pn_torch.inference.atoms import recognised
from pn_torch.inference.errors import Error
from pn_torch.inference.gram import ClosedForm
from pn_torch.measures import Empirical, Gaussian, Measure, NoExactRule
from pn_torch.measures.composite import product
from pn_torch.measures.scores import factors_of
from pn_torch.tensors import EPS, Array, on_host

# The prior standard deviation, in one dimension, of -log(1 - power). It falls as 1 / sqrt(d).
_WIDTH = 1.0

# A power stays between -1.7 and 0.98.
_LEAST, _MOST = -1.0, 4.0

# Past this score, a power may exceed that of the last values by so much.
_FAR_OUT, _LEEWAY = 3.0, 0.15

# Short of it, nodes cannot show that an unbounded input's tail has no variance.
_UNSHOWN = 0.4

# A pole is suspected if a value is so many times the usual distance from the median, at a node
# that is within this share of the nodes from an end.
_OUTLYING, _OUTERMOST = 4.0, 0.03

#: The share of what a fit puts beyond the nodes that may be wrong.
EXTRAPOLATED = 0.1

# The variance of a multiple of the envelope itself, which makes a pure power the simplest case.
_LEVEL = 100.0

# The powers that are tried first.
_STARTS = (0.15, 0.5, 0.85)

# The rule's scores are 4 sinh(t) at so many even steps of t, out to where the largest power's mass
# ends. Those with less than this share of the mass are left out.
_STEPS, _FARTHEST, _NEGLIGIBLE = 481, 50.0, 1e-17

# The envelope stops growing at so many nats, where its square is still a number.
_LARGEST_LOG = 300.0


def _log_envelopes(Z: Tensor, powers: Tensor) -> Tensor:
    """-p log u - q log(1 - u) for ``... x d`` scores and ``2 x d`` powers."""
    return -powers[0] * log_ndtr(Z) - powers[1] * log_ndtr(-Z)


class GrowthKernel(Kernel):
    """k(z, z') = s(z) (level + base(z, z')) s(z'), for the envelope s of ``2 x d`` powers."""

    def __init__(self, base_kernel: Kernel, powers: Tensor) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.register_buffer("powers", powers)

    def envelope(self, Z: Tensor, inputs: Any = slice(None)) -> Tensor:
        """``... x n x 1``, of some of the inputs."""
        logs = _log_envelopes(Z[..., inputs], self.powers[:, inputs]).sum(-1, keepdim=True)
        return logs.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        left, right = self.envelope(x1), self.envelope(x2)
        factor = (left * right)[..., 0] if diag else left * right.mT
        return factor * (_LEVEL + self.base_kernel.forward(x1, x2, diag=diag))


@rule(GrowthKernel)
def _embed(kernel: GrowthKernel, pair: Pair) -> Tensor:
    if any(pair.a.order + pair.b.order):
        raise NoExactRule("GrowthKernel has no exact rule for derivatives.")

    def tilted(atom: Atom) -> tuple[Atom, Tensor]:
        if atom.measure is None:
            return atom, kernel.envelope(atom.X)
        pair.methods.add(Method.LINE_RULE)
        measure, mass = _tilted(atom.measure, kernel.powers[:, list(atom.dims)])
        held = [i for i in range(atom.dim) if i not in atom.dims]
        return replace(atom, measure=measure), mass * kernel.envelope(atom.X, held)

    a, left = tilted(pair.a)
    b, right = (a, left) if pair.b is pair.a else tilted(pair.b)
    return left * (_LEVEL + embed(kernel.base_kernel, replace(pair, a=a, b=b))) * right.mT


def _tilted(measure: Measure, powers: Tensor) -> tuple[Measure, Tensor]:
    """The probability measure that is proportional to s times ``measure``, and the mean of s."""
    end = math.asinh(_FARTHEST / 4)
    t = torch.linspace(-end, end, _STEPS, dtype=powers.dtype, device=powers.device).unsqueeze(-1)
    z, factors = 4 * t.sinh(), factors_of(measure)
    log_weights = (t.cosh().log() - z * z / 2).log_softmax(0)
    parts: list[Measure] = []
    mass = powers.new_ones(())
    for factor, own in zip(factors, powers.split([factor.dim for factor in factors], -1)):
        if not own.any():
            parts.append(factor)
            continue
        if not (isinstance(factor, Gaussian) and factor.matches(factor.standard())):
            raise NoExactRule("GrowthKernel has exact rules for standard normal inputs only.")
        for weights in (log_weights + _log_envelopes(z, own)).exp().mT:
            kept = weights > _NEGLIGIBLE * weights.sum()
            parts.append(Empirical(z[kept], weights[kept]))
            mass = mass * weights.sum()
    return product(parts), mass


def _has_pole(X: Tensor, Y: Tensor) -> bool:
    """Whether an outlying value lies among the outermost nodes of some input."""
    sizes = (Y - Y.median(0).values).abs()
    largest, rows = sizes.max(0)
    ranks = (X[rows].unsqueeze(1) > X).double().mean(1)
    outermost = torch.minimum(ranks, 1 - ranks).amin(-1) <= _OUTERMOST + 1 / len(X)
    return bool((outermost & (largest > _OUTLYING * sizes.quantile(0.75, dim=0))).any())


@dataclass(frozen=True, eq=False, kw_only=True)
class Growth(Family):
    """The extra parameters are -log(1 - power), for the ``d`` lower ends and the ``d`` upper.

    Attributes:
        limits: The largest powers, which broadcast to ``2 x d``.
    """

    limits: Tensor | None = None

    label = "with growth"
    optional = is_local = follows_tails = True

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        X, Y, d = setting.X, setting.Y, setting.X.shape[-1]
        if setting.plain or d > FEATURE_DIM:
            return
        if setting.control and is_mostly_exact(setting.control(X), Y):  # no power is 0 in the bulk
            return
        # On a plateau any envelope would explain the missing residuals, and get huge weights.
        if recognised(X[:, :0], Y, EPS).plateaus.any():
            return
        charts = setting.charts
        ordered = X[:, [i for i in range(d) if i not in charts.measure.categories] or [0]]
        chart = setting.usable(charts.scores if d == 1 or _has_pole(ordered, Y) else charts.tails)
        if not (chart.label and chart.normal.any()):
            return
        Z = chart(X).unsqueeze(1) * X.new_tensor([[-1], [1]])
        far, unbounded = Z.amax(0) > _FAR_OUT, charts.tails.normal
        limits = X.new_tensor(_UNSHOWN).where(unbounded & ~far, 1.0)
        if d == 1:  # values that have levelled off far out rule out a pole, whatever suits the rest
            powers = ends(Z[..., 0], Y).outer.amax(-1, keepdim=True).clamp_min(0) + _LEEWAY
            limits = powers.where(far, limits)
        # Beyond the nodes an RBF kernel returns to 0 too soon.
        yield from cls.ladder(setting, chart, nus=SMOOTHNESS[1:-1], limits=limits)

    def extra_root(self) -> Tensor:
        width = _WIDTH / len(self.lengthscale) ** 0.5
        return shared_and_own(self.lengthscale.repeat(2), width / 4, width)

    def extra_starts(self) -> Tensor:
        """No growth, and growth at every end, at the lower ends, or at the upper."""
        sides = self.lengthscale.new_tensor([[1, 1], [1, 0], [0, 1]])
        sizes = -(1 - sides.new_tensor(_STARTS)).log()
        starts = torch.cat([0 * sides[:1], *(size * sides for size in sizes)])
        return starts.repeat_interleave(len(self.lengthscale), -1)

    def powers(self, extra: Tensor) -> Tensor:
        """``2 x d``."""
        powers = -(-extra.view(2, -1).clamp(_LEAST, _MOST)).expm1() * self.chart.normal
        return powers if self.limits is None else powers.minimum(self.limits)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        return GrowthKernel(kernel, self.powers(extra))

    def closed_form(self, Z: Array) -> ClosedForm:
        stationary, d = super().closed_form(Z), Z.shape[-1]
        tails = -scipy.special.log_ndtr(np.concatenate([Z.T, -Z.T]))
        limits = np.inf if self.limits is None else on_host(self.limits.expand(2, d)).ravel()
        normal = np.tile(on_host(self.chart.normal), 2)

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            (base, of_base), extra = stationary(theta), theta[d : 3 * d]
            powers = on_host(self.powers(self.lengthscale.new_tensor(extra))).ravel()
            logs = powers @ tails
            envelope = np.exp(logs.clip(-_LARGEST_LOG, _LARGEST_LOG))
            factor = envelope[:, None] * envelope
            matrix = factor * (_LEVEL + base)

            def slopes() -> Iterator[Array]:
                yield from (block * factor for block in of_base)
                free = normal & (_LEAST <= extra) & (extra <= _MOST) & (powers < limits)
                rates = ((1 - powers) * free)[:, None] * tails * (np.abs(logs) < _LARGEST_LOG)
                for side in rates.reshape(2, d, -1):
                    yield matrix * (side[:, :, None] + side[:, None])

            return matrix, slopes()

        return form

    def errors(self, theta: Tensor, X: Tensor, mean: Tensor) -> list[Error]:
        """A share of each value's growth beyond the last nodes, which no residual vouches for."""
        powers = self.powers(self.split(theta)[1]).clamp_min(0)
        Z, seen = self.chart(X), self.chart(self.setting.X)
        inside = Z.clamp(seen.amin(0), seen.amax(0))
        logs = (_log_envelopes(inside, powers) - _log_envelopes(Z, powers)).sum(-1)
        return [Error(-EXTRAPOLATED * logs.clamp_max(0).expm1() * mean, cause="growth")]
