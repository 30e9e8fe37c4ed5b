"""A peak of any profile, in many inputs too: a function of the distance from a learnt centre."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pn_torch.discrepancy.faces import strips
from pn_torch.discrepancy.regimes import are_outer
from pn_torch.families.base import Family
from pn_torch.families.growth import EXTRAPOLATED
from pn_torch.families.reduced import SMOOTHNESS, Reduced
from pn_torch.families.setting import Setting
from pn_torch.inference.errors import Error
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.rules import Focus
from pn_torch.tensors import TINY, Array, smooth_step

# The largest value lies so many times further from the median than the upper quartile of them.
_OUTLYING = 3.0

# Of more nodes than twice this, the first quarter show the usual values.
_USUAL = 64

# A gap at a face counts from this mass, over the number of nodes.
_GAP = 0.7

# The log widths that are tried first, in standard deviations.
_WIDTHS = (-1.5, -0.5, 0.5)

# The centre is first tried at the mean of so many of the highest nodes.
_HIGHEST = (1, 3, 8)

# The error inside the innermost node sets in over this much of the coordinate, and not as a jump.
_EDGE = 0.25

# A peak is taken to be at least this share of its unit wide.
_LEAST_SHARE = 0.01

# The most inputs for axes at any angle.
_TILTED = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class Peak(Reduced):
    """t = log(1 + ‖(I + S)(z - c) / w‖^2) / 2, which gives each scale of distance the same room.

    Its parameters are the centre c, log w, and if it is ``tilted`` the strict upper triangle of S.
    """

    tilted: bool = False

    is_local = True
    own_scale = 0.0

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        # Later nodes may crowd on the peak, so the first of them say what is usual.
        Y, n, d = setting.Y, len(setting.X), setting.chart.space.dim
        early = slice(min(n // 2 + 1, max(n // 4, _USUAL)))
        sizes = (Y - Y[early].median(0).values).abs()
        tops, rows = sizes.max(0)
        # Far out in a tail, a large value is growth or a change of regime.
        inner = ~are_outer(setting.charts.measure, setting.X[rows])
        # Beside a gap at a face, the largest two may as well lie on a pole there.
        beside = strips(setting.charts.measure, setting.X, _GAP)
        inner &= ~beside[:, sizes.topk(min(n, 2), 0).indices].all(1).any(0)
        if not (inner & (tops > _OUTLYING * sizes[early].quantile(0.75, 0))).all():
            return
        for tilted in (False, True)[: 1 + (d <= _TILTED)]:
            for log in setting.logarithms:
                for chart in dict.fromkeys([setting.chart, setting.charts.own]):
                    rungs = [cls(setting, chart, nu, log, tilted=tilted) for nu in SMOOTHNESS]
                    yield from rungs if cls.may_reduce(setting, rungs[0].size) else ()

    @property
    def label(self) -> str:  # type: ignore[override]
        return "around a tilted peak" if self.tilted else "around a peak"

    @property
    def refines(self) -> bool:  # type: ignore[override]
        return True

    @property
    def extends(self) -> str:  # type: ignore[override]
        return replace(self, tilted=False).kind if self.tilted else ""

    @property
    def size(self) -> int:
        d = len(self.lengthscale)
        return 2 * d + self.tilted * d * (d - 1) // 2

    def _shear(self, own: Tensor) -> Tensor:
        d = len(self.lengthscale)
        above, eye = tuple(torch.triu_indices(d, d, 1, device=own.device)), torch.eye(d).to(own)
        return eye.index_put(above, own[2 * d :]) if self.tilted else eye

    def reduce(self, own: Tensor, Z: Tensor) -> Tensor:
        own, d = own[0], Z.shape[-1]
        offsets = (Z - own[:d]) @ (self._shear(own) / own[d : 2 * d].exp()).mT
        return offsets.square().sum(-1, keepdim=True).log1p() / 2

    def jacobian(self, own: Array, Z: Array) -> tuple[Array, Array]:
        d, rows, columns = Z.shape[-1], *np.triu_indices(Z.shape[-1] * self.tilted, 1)
        rates, shear = np.exp(-own[d : 2 * d]), np.eye(d)
        shear[rows, columns] = own[2 * d :]
        offsets = (Z - own[:d]) * rates
        turned = offsets @ shear.T
        squares, pull = np.square(turned).sum(-1), turned @ shear
        slopes = [-pull * rates, -pull * offsets, turned[:, rows] * offsets[:, columns]]
        return np.log1p(squares) / 2, np.concatenate(slopes, -1) / (1 + squares[:, None])

    def focus(self, theta: Tensor) -> Focus:
        own, (center, spread) = self.parts(theta)[3][0], self.chart.moments
        top, logs = own[: 2 * len(center)].chunk(2)
        # The profile may fall long before its own unit, as a Gaussian's does.
        sizes = (self.setting.Y - self.setting.Y.median(0).values).abs()
        low = (sizes < sizes.amax(0) / 2).all(-1)
        radii = (2 * self.reduce(own[None], self.coordinates(self.setting.X))[:, 0]).expm1().sqrt()
        widths = (logs.exp() * radii.where(low, 1).min().clamp(_LEAST_SHARE, 1)).clamp_max(1)
        Z = center + spread * torch.stack([top, top - widths * top.sign()])
        return Focus(peak=self.chart.back(Z))

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        """The nodes and the values, as the process sees them."""
        return self.coordinates(self.setting.X), self.warp(self.setting.Y).latent(self.setting.Y)

    def errors(self, theta: Tensor, X: Tensor, mean: Tensor) -> list[Error]:
        """A share of the rise inside the innermost node, which no residual vouches for."""
        own, (nodes, values) = self.parts(theta)[3], self._table
        innermost, row = self.reduce(own, nodes)[:, 0].min(0)
        depth = innermost - self.reduce(own, self.coordinates(X))[..., 0]
        inside = smooth_step(depth / (_EDGE * innermost.clamp(TINY, 1)))
        rise = mean - values[row].unsqueeze(-1)
        return [Error(EXTRAPOLATED * inside * rise, cause="growth")]

    def guesses(self, near: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        if self.tilted:
            assert near is not None and isinstance(near[0], Peak)
            known = torch.cat([part.flatten() for part in near[0].parts(near[1])[2:]])
            return torch.nn.functional.pad(known, (0, self.size + 1 - len(known))).unsqueeze(0)
        Y, Z = self.setting.Y, self.coordinates(self.setting.X)
        sizes = (Y - Y.median(0).values).abs()
        order = (sizes / sizes.amax(0)).mean(-1).argsort(descending=True)
        tops = (Z[order[:count]].mean(0) for count in _HIGHEST)
        rate = Z.new_full((1,), -0.5)
        return torch.stack([torch.cat([rate, c, 0 * c + w]) for c in tops for w in _WIDTHS])
