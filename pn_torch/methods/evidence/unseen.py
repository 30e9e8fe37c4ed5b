"""Further modes that no node has ruled out, and the nodes that would rule out most of them."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.methods.evidence.depth import bulk_depth
from pn_torch.methods.evidence.space import Scores
from pn_torch.methods.evidence.tuning import TUNING

_PLACES = 512


class UnseenModes:
    """Supposed modes: copies of the known peak, as high and up to 16 times narrower, anywhere.

    One is ruled out if it would have raised the value at some node, and to a level that shows.

    Args:
        scores: The prior's coordinates.
        X: ``n x d`` nodes.
        depth: Their depths. That of a node with no value yet is infinite.
        points: ``N x d`` points that stand for the posterior.
        shares: Their weights.
        seed: Fixes the supposed modes' places.

    Attributes:
        share: What such a mode is expected to add to the log evidence, if there is one.
        open: The share of them that no node has ruled out.
    """

    def __init__(
        self, scores: Scores, X: Tensor, depth: Tensor, points: Tensor, shares: Tensor, seed: int
    ) -> None:
        d, Z = scores.dim, scores(points)
        center = shares @ Z
        values, vectors = torch.linalg.eigh((Z - center).mT * shares @ (Z - center))
        whitening = vectors * values.clamp_min(1e-24).rsqrt()
        self.places = scores.measure.sample(_PLACES, seed + 1, "sobol")
        Z = scores(self.places)
        self._U, self._widths = (Z - center) @ whitening, X.new_tensor(TUNING.unseen_widths)
        self._shows = TUNING.shows * bulk_depth(d)
        self._open = ~self._noticed((scores(X) - center) @ whitening, depth).any(-1)
        prior = (scores.log_density(Z) - scores.log_density(center[None])).clamp_max(0).exp()
        added = self._widths.unsqueeze(-1) ** d * prior
        self.share, self.open = (added * self._open).mean(), self._open.double().mean()

    def _noticed(self, U: Tensor, depth: Tensor) -> Tensor:
        """For each width, place and node, whether that node would show that mode."""
        falls = torch.cdist(self._U, U).square() / (2 * self._widths[:, None, None] ** 2)
        return falls < (depth + 1).clamp_max(self._shows)

    def explore(self, count: int) -> Tensor:
        """At most ``count`` points, each of which rules out the most that the others leave."""
        # At a place, the known peak is taken to be Gaussian.
        noticed = self._noticed(self._U, self._U.square().sum(-1) / 2).flatten(0, 1).to(self._U)
        # A narrow mode may be the higher one, so it counts for more than its volume.
        weights = self._widths.unsqueeze(-1) ** (self._U.shape[-1] - 1)
        masses = (weights * self._open).flatten()
        chosen: list[int] = []
        while len(chosen) < count and masses.any():
            chosen.append(int((masses @ noticed).argmax()))
            masses = masses * (1 - noticed[:, chosen[-1]])
        return self.places[chosen]
