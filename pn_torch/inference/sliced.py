"""A belief about f in other inputs: in w alone for f(x, w) or f(x + w), or in a chart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pn_torch.inference.errors import Belief
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import Posterior, Wrapped
from pn_torch.measures import Measure


class Slice(Wrapped):
    """The belief about w -> f(points(w)).

    Args:
        inner: That about f.
        dim: The number of inputs in w.
        points: Maps ``... x dim`` values of w to the inputs of f.
        law: Maps a measure for w to the law of those inputs, if that is known.
    """

    def __init__(
        self,
        inner: Posterior,
        dim: int,
        points: Callable[[Tensor], Tensor],
        law: Callable[[Measure], Measure] | None = None,
    ) -> None:
        super().__init__(inner)
        self.dim, self.points, self.law = dim, points, law

    def on(self, inner: Posterior) -> Posterior:
        """The same slice of another belief. Its limits stay outside, where quantities see them."""
        if not isinstance(inner, Limited):
            return Slice(inner, self.dim, self.points, self.law)
        own = self.on(inner.inner)
        return Limited(
            own, own if inner.latent is inner.inner else self.on(inner.latent), inner.atoms
        )

    def peak(self, output: int) -> None:
        return None

    def mean(self, X: Tensor) -> Tensor:
        return self.inner.mean(self.points(X))

    def median(self, X: Tensor) -> Tensor:
        return self.inner.median(self.points(X))

    def at(self, X: Tensor) -> Belief:
        return self.inner.at(self.points(X))

    def paths(self, X: Tensor, *args: Any, **options: Any) -> Tensor:
        return self.inner.paths(self.points(X), *args, **options)

    def integral(self, measure: Measure) -> Belief | None:
        return self.inner.integral(self.law(measure)) if self.law else None
