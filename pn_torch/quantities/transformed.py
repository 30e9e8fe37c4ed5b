"""A user's function of all outputs, such as a curve's peak, as a posterior with one output."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.distribution import Band
from pn_torch.inference.errors import Belief, Error, by_cause
from pn_torch.inference.limited import Limited
from pn_torch.inference.mixing import paths_in_parts
from pn_torch.inference.posterior import ANCHORS, CHUNK, Posterior
from pn_torch.tensors import EPS, TINY, as_tensor, root_sum_of_squares

#: Maps ``... x m`` values to ``...`` numbers or flags.
Transform: TypeAlias = Callable[[Tensor], Any]

# The pairs of draws that give the doubt at a point, and the factor on their errors. It lets them
# see a rival for a minimum that is several standard deviations behind.
_PAIRS, _REACH = 8, 2.5

# The doubt at a point is at least this share of the values' spread.
_LEAST = 1e-12


def name_of(transform: Transform) -> str:
    """What to call its values."""
    name = getattr(transform, "__name__", "<lambda>")
    return "the transform" if name == "<lambda>" else name


class Transformed(Posterior):
    """The belief about T(f(x)). Its draws are T of joint draws of all outputs.

    T need not be smooth. Its :meth:`at` is a normal approximation, which only guides where points
    and nodes go.

    Args:
        whole: The belief about the ``m`` outputs.
        transform: T.
        Y: The ``n x m`` values so far.
    """

    def __init__(self, whole: Posterior, transform: Transform, Y: Tensor) -> None:
        self.whole, self.transform, self.Y = whole, transform, Y.detach()
        self.dim, self.size = whole.dim, max(whole.size, _PAIRS * len(whole.signed))
        self.signed = torch.zeros_like(whole.signed[:1])
        if whole.held_out is not None:
            self.held_out = whole.held_out.mapped(lambda Y: self(Y).unsqueeze(-1))

    def __call__(self, Y: Tensor) -> Tensor:
        """T at ``... x m`` values.

        A fit may pass the range in which T is defined, so there it is held to that of the values.
        """
        values = self._apply(Y)
        if not (known := values.isfinite()).all():
            values = values.where(known, self._apply(Y.clamp(*self.Y.aminmax(dim=0))))
            if not values.isfinite().all():
                row = Y.clamp(*self.Y.aminmax(dim=0))[~values.isfinite()][0].tolist()
                raise ValueError(
                    f"transform must return finite numbers, but did not for the outputs "
                    f"[{', '.join(f'{y:.4g}' for y in row[:6])}{', ...' * (len(row) > 6)}]."
                )
        return values

    def _apply(self, Y: Tensor) -> Tensor:
        # It gets rows, so Y[:, 0] works as Y[..., 0] does, and a copy that it may change.
        rows = Y.reshape(-1, Y.shape[-1])
        found = self.transform(rows.clone())
        if isinstance(found, tuple):
            raise TypeError(
                "transform must return one tensor, but returned a tuple. For the peak, write "
                "Y.amax(-1), since Y.max(-1) also returns its place."
            )
        found = as_tensor(found, "What transform returns").to(Y)
        if found.shape not in ((len(rows),), (len(rows), 1)):
            raise ValueError(
                "transform must map n x m outputs to n numbers, as lambda Y: Y.amax(-1) does, but "
                f"from shape {tuple(rows.shape)} it returned {tuple(found.shape)}."
            )
        return found.reshape(Y.shape[:-1])

    @cached_property
    def values(self) -> Tensor:
        """T at the ``n`` nodes."""
        return self(self.Y)

    def reads(self, outputs: Tensor) -> bool:
        """Whether T changes with the flagged outputs."""
        moves = outputs * (self.Y.abs().amax(0) + 1) * self.Y.new_tensor([[[-1e3]], [[1e3]]])
        return not (self._apply(self.Y + moves) == self.values).all()

    def across_zero(self) -> Tensor:
        """``2 x n`` values of T, with the outputs that keep one sign next to 0 and far past it."""
        factors = self.Y.new_tensor([[[EPS]], [[-1e3]]])
        return self._apply((factors * self.Y).where(self.whole.signed, self.Y))

    def mean(self, X: Tensor) -> Tensor:
        parts = X.split(max(4 * CHUNK // len(self.whole.signed), 16))
        return torch.cat([self(self.whole.median(part)) for part in parts]).unsqueeze(-1)

    def at(self, X: Tensor) -> Belief:
        whole = self.whole
        at = (whole.latent if isinstance(whole, Limited) else whole).at(X)

        def shown(h: Tensor) -> Tensor:
            return self(whole.atoms(h) if isinstance(whole, Limited) else h)

        center, stddev = at.mean.mT, at.stddev().mT.nan_to_num(0, 0)
        root = by_cause(at.errors, lambda error: 1.0).get(at.errors[0].cause)
        rank = (center if root is None else root).shape[-1]
        normal = X.new_tensor(np.random.default_rng(0).standard_normal((_PAIRS, rank)))
        normal = torch.nn.functional.normalize(normal if root is None else normal @ root.mT, dim=0)
        normal = torch.cat([normal, -normal]) * _PAIRS**0.5
        ones = torch.ones_like(center).unsqueeze(-2)
        band = Band(center.unsqueeze(-2), ones, unit=stddev.unsqueeze(-2), signed=self.whole.signed)
        mean = shown(center)
        changes = shown(band.from_normal(_REACH * normal)) - mean.unsqueeze(-1)
        least = _LEAST * (self.values.std().nan_to_num(0) + self.values.abs().max()) + TINY**0.25
        size = root_sum_of_squares(changes, -1) / (_REACH * len(normal) ** 0.5) + least
        # Each error counts as it does in the outputs with which T moves.
        shares = ((changes / size.unsqueeze(-1)).detach() @ normal).square() + TINY**0.25
        shares, unit = (shares / shares.sum(-1, keepdim=True)).mT, stddev.mT + TINY
        errors = []
        for error in at.errors:
            squares = (error.scale.nan_to_num(0, 0, 0) / unit).square()
            scale = ((shares * squares).sum(-2) + TINY).sqrt() * size
            errors.append(Error(scale.unsqueeze(-2), error.marginal, error.cause))
        return Belief(mean.unsqueeze(-2), errors)

    @torch.no_grad()
    def paths(
        self, X: Tensor, count: int, seed: int = 0, exact: int = ANCHORS, steep: bool = False
    ) -> Tensor:
        parts = paths_in_parts(self.whole, X, count, seed, exact, steep)
        return torch.cat(list(map(self, parts))).unsqueeze(-1)
