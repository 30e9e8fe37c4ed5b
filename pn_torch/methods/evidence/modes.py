"""Whether the peak that was found is the highest, and the nodes that would tell.

Three things are tried once a peak is reached: its mirror images, rays from it across the prior,
and further climbs. Each has fixed points, which are looked up among the nodes. So nothing
is kept between stages, and a stored run gives the same answer.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pn_torch.methods.evidence.depth import FLOOR, Frame
from pn_torch.methods.evidence.landscape import Landscape
from pn_torch.methods.evidence.line import hiding_places, is_rugged
from pn_torch.methods.evidence.rays import Rays
from pn_torch.methods.evidence.search import batch_size, climb, is_reached, local_maximum
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import on_host

_MODES = TUNING.modes


class LocalSearch(NamedTuple):
    """A climb beside the first.

    Attributes:
        rows: Its nodes so far.
        wanted: The coordinates of its next nodes, or ``None`` once it is at a mode.
        led: Whether a start or a mirror image led to it, and not chance.
    """

    rows: Tensor
    wanted: Tensor | None
    led: bool


class ModeSearch:
    """The search for other modes.

    Args:
        nodes: The run so far.
        starts: The user's points. With any, the highest mode is taken to be near one of them.
        seed: Fixes the rays, and the draws from which climbs start.
    """

    def __init__(self, nodes: Landscape, starts: Tensor | None, seed: int) -> None:
        self.nodes, self.starts, self.seed = nodes, starts, seed
        self.depth, self.none = nodes.search_depth, nodes.raw[:0]
        # On a line the nodes themselves show the valleys, and draws fill the gaps between them.
        self._has_room = nodes.plain.is_normal and nodes.dim > 1
        self._explores = self._has_room and starts is None
        self.rays = Rays(nodes, seed, self._explores)
        # A rate of counts has the form of a precision.
        self._counts = sum(own.observations for own in nodes.scales if own.power < 0 or nodes.scale)
        self._low = max(_MODES.low * nodes.bulk, _MODES.low_per_count * self._counts)

    def under_way(self, total: int) -> Tensor:
        """The next coordinates of a climb that has begun, if it leads or is still worth them."""
        own = self.climbs[-1] if self.climbs else None
        if own is None or own.wanted is None or not len(own.rows):
            return self.none
        needed = self.is_open and len(self.nodes.raw) < _MODES.shares[-1] * total
        return own.wanted if needed or self.depth[own.rows].min() == 0 else self.none

    def next(self, total: int, quadratic: bool) -> Tensor:
        """The coordinates that the search needs at a peak, in a run of ``total`` nodes."""
        n, (early, late, last) = len(self.nodes.raw), _MODES.shares
        if n < early * total:
            return self._restarts[1]
        usual = 0 if quadratic else min(_MODES.rays, int(_MODES.ray * total))
        if len(Z := self._images(int(_MODES.mirrors * total))):
            return Z
        suspect = (self.rays.seen.valleys and self._is_low) or self._is_poor
        if len(Z := self.rays.missing(2 * usual if suspect else usual)):
            return Z
        if len(Z := self._restarts[1]):
            return Z
        if self.nodes.dim == 1:
            return self._on_line() if self._is_rugged_line and n < last * total else self.none
        if not self.is_open:
            d, (number, excess, Z) = self.nodes.dim, self.rays.ripples
            room = min(late * total, total - TUNING.spare * (d + 1) * (d + 2) / 2)
            room = _MODES.undecided * total if number and excess >= 0 else room
            return Z if n + len(Z) <= room else self.none
        wanted = self.climbs[-1].wanted if n < last * total else None
        return self.none if wanted is None else wanted

    # Mirror images.

    @cached_property
    def _bulk(self) -> Tensor:
        """The rows in and near the bulk, the best first."""
        order = self.depth.argsort(stable=True)
        return order[self.depth[order] < _MODES.low * self.nodes.bulk]

    @cached_property
    def _mirrored(self) -> Tensor:
        """For each row of the bulk and each mirror, the row of the image, or -1."""
        nodes = self.nodes
        if not len(nodes.mirrors.orders):
            return self._bulk.new_zeros(len(self._bulk), 0)
        unit, images = nodes.taken.std(0).clamp_min(1e-150), nodes.mirrors(nodes.X[self._bulk])
        tree = KDTree(on_host(nodes.taken / unit))
        gaps, rows = tree.query(on_host(images / unit), p=np.inf, distance_upper_bound=1e-9)
        return self._bulk.new_tensor(np.where(gaps < 1e-9, rows, -1))

    def _images(self, most: int) -> Tensor:
        """Those of the peak that lie apart from it, within the prior, and have not been tried."""
        nodes, best = self.nodes, int(self._bulk[0])
        untried = (self._mirrored < 0).all(0)
        if not untried.any() or (most := most - int((~untried).sum())) <= 0:
            return self.none
        X = nodes.mirrors(nodes.X[best])[untried]
        Z = nodes.plain(X)
        inside = ((nodes.plain.points(Z) - X).abs() <= 1e-9 * (X.abs() + nodes.X.std(0))).all(-1)
        inside &= Z.abs().amax(-1) < max(TUNING.prior_reach, nodes.Z[best].abs().max().item() + 1)
        return Z[inside & ~self._within(nodes.scores(X), self._bulk)][:most]

    def _within(self, Z: Tensor, rows: Tensor) -> Tensor:
        """Flags for the points that lie on the peak that ``rows`` have climbed."""
        heights = self.nodes.heights(rows)
        depth = heights.max() - heights
        frame = Frame.of(self.nodes.Z[rows], depth.where(depth < FLOOR, torch.inf))
        return ((Z - frame.center) @ frame.whitening).norm(dim=-1) < _MODES.within

    # Further climbs.

    @cached_property
    def _restarts(self) -> tuple[list[int], Tensor]:
        """The starts and the high images that a valley parts from the peak; and points to ask."""
        nodes, n, pairs = self.nodes, len(self.nodes.X), []
        if self.starts is not None:
            rows = nodes.find(nodes.plain(self.starts))
            rows = rows[(rows >= 0) & (rows < n)]
            rows = rows[nodes.depth[rows].argsort(stable=True)]
            known = rows[nodes.depth[rows] < FLOOR].tolist()
            pairs += [(known[0], row) for row in known[1 : _MODES.starts]]
        images = []
        for k, mirror in ((self._mirrored >= 0) & (self._mirrored < n)).nonzero().tolist():
            first, second = sorted([int(self._bulk[k]), int(self._mirrored[k, mirror])])
            if self.depth[[first, second]].max() < _MODES.low * nodes.bulk:
                images.append((first, second))
        apart = [
            (i, j) for i, j in dict.fromkeys(images) if (nodes.Z[i] - nodes.Z[j]).norm() > 1e-6
        ]
        pairs += sorted(apart, key=lambda pair: -nodes.Y[pair[1]].item())[: _MODES.images]
        leads, missing = [], [self.none]
        for first, second in pairs * self._has_room:
            middle, unasked = nodes.values_at((nodes.Z[first] + nodes.Z[second])[None] / 2)
            missing.append(unasked)
            if middle is not None and len(middle):
                heights = nodes.heights(torch.cat([middle, middle.new_tensor([first, second])]))
                leads += [second] * bool(
                    heights[0] < heights[1:].min() - _MODES.valley - nodes.blur
                )
        return leads, torch.cat(missing)

    @cached_property
    def climbs(self) -> list[LocalSearch]:
        """Those that have ended, and then the next."""
        found = []
        for own in self._climbs():
            found.append(own)
            if own.wanted is not None:
                break
        return found

    def _climbs(self) -> Iterator[LocalSearch]:
        nodes = self.nodes
        for row in self._restarts[0]:
            yield self._followed(row, True)
        for k in count(4) if self._explores else ():
            draws = nodes.plain.measure.sample(nodes.dim + 3, self.seed + k, "sobol")
            rows, unasked = nodes.values_at(nodes.plain(draws))
            if rows is None:
                yield LocalSearch(self._bulk[:0], unasked, False)
            elif (nodes.depth[rows] < FLOOR).any():
                yield self._followed(int(rows[nodes.heights(rows).argmax()]), False)

    def _followed(self, row: int, led: bool) -> LocalSearch:
        """The climb from a node, which heeds only its own values."""
        nodes = self.nodes
        rows, wanted = self._bulk.new_tensor([row]), nodes.around(row)
        while True:
            new, unasked = nodes.values_at(wanted)
            if new is None:
                return LocalSearch(rows, unasked, led)
            new = new[~torch.isin(new, rows)]
            rows = torch.cat([rows, new])
            heights = nodes.heights(rows)
            if not len(new) or is_reached(heights.max() - heights, nodes.dim):
                return LocalSearch(rows, None, led)
            wanted = nodes.step(nodes.raw, rows, batch_size(nodes.dim), len(rows))

    # One parameter.

    @cached_property
    def _is_rugged_line(self) -> bool:
        return self.nodes.dim == 1 and self.starts is None and is_rugged(self.nodes)

    @cached_property
    def _gaps(self) -> Tensor:
        """The places on a rugged line where a higher peak could hide, unless they are few."""
        if not self._is_rugged_line:
            return self.none
        places, share = hiding_places(self.nodes, self.seed)
        return places if share > _MODES.hidden else self.none

    def _on_line(self) -> Tensor:
        """Two steps up a flank that may lead higher, and points in the gaps."""
        nodes, n = self.nodes, len(self.nodes.raw)
        if self.other_mode is None:
            return self._gaps[: max(batch_size(1), n // 7)]
        steps = climb(nodes.Z, nodes.depth, nodes.noise, self.other_mode, 2, n)
        return torch.cat([steps, self._gaps[:2]])

    # The conclusion.

    @property
    def _is_low(self) -> bool:
        return bool(self.rays.seen.number) and self.rays.seen.fall < self._low

    @property
    def _is_poor(self) -> bool:
        """Whether a nonlinear model's noise takes up much of the data. That passes for a peak."""
        return self._is_low and bool(self._counts) and not self.rays.seen.polynomial

    @cached_property
    def other_mode(self) -> int | None:
        """A node that may lie on another mode's flank. In many inputs deep ones are common."""
        nodes = self.nodes
        deepest = _MODES.deepest[self.starts is not None] * nodes.bulk if nodes.dim > 2 else FLOOR
        return local_maximum(nodes.Z, nodes.depth, deepest)

    @cached_property
    def _counted(self) -> tuple[int, int]:
        """How many high modes chance has added to the first, and how often it met one again."""
        nodes, ended = self.nodes, [own for own in self.climbs if own.wanted is None]
        if not ended:
            return 0, 0
        first = min(int(own.rows[1:].min()) for own in ended if len(own.rows) > 1)
        tops = [torch.arange(first).to(self._bulk), *(own.rows for own in ended)]
        tops = [rows[nodes.heights(rows).argmax()] for rows in tops]
        heights = torch.cat([nodes.heights(top[None]) for top in tops])
        high = heights > heights.max() - self._low
        known, added, again = [0] * bool(high[0]), 0, 0
        for k, own in enumerate(ended, 1):
            if not high[k]:
                continue
            same = [j for j in known if self._within(nodes.Z[tops[j]][None], own.rows)]
            level = any((heights[j] - heights[k]).abs() < _MODES.met * nodes.bulk for j in same)
            again += level and not own.led
            added += bool(known) and not same and not own.led
            known += [k] * (not level)
        return added, again

    @cached_property
    def is_open(self) -> bool:
        """Whether there is reason to expect a mode that no climb has reached, of any height."""
        if self._is_rugged_line:
            return bool(len(self._gaps)) or self.other_mode is not None
        (added, again), seen = self._counted, self.rays.seen
        if any(own.led and own.wanted is not None for own in self.climbs):
            return True
        # On a rough plateau every climb ends alike, however high a needle stands elsewhere.
        if self._is_low and seen.valleys >= _MODES.rugged * seen.number:
            return True
        # Whatever called for a climb still holds once that climb has found a higher peak.
        required = self._is_poor or any(len(own.rows) and not own.led for own in self.climbs)
        rippled = self.rays.ripples.excess >= _MODES.decisive
        return again < added + (_MODES.repeats[1] if rippled else _MODES.repeats[0] * required)

    @property
    def is_cut_short(self) -> bool:
        """Whether ripples or another mode may show, and the transects that would tell ran out."""
        _, excess, unasked = self.rays.ripples
        return bool(len(unasked)) and (excess > 0 or self.other_mode is not None)

    @property
    def chance(self) -> float:
        """That of a further mode: (p w + k) / (w + m), if k of m rays and climbs showed one."""
        added, again = self._counted
        (prior, weight), trials = TUNING.unseen_chance, self.rays.seen.number + added + again
        return (prior * weight + self.rays.seen.valleys + added) / (weight + trials)
