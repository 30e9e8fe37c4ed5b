"""The joint distribution of several quantities of several outputs.

One pass draws all outputs together on the same points. For many outputs that is the answer. A few
outputs, a transform, and an output whose event is too rare for those points get points of their
own. Their draws then take the ranks of the pass's (Iman and Conover, 1982), and so stay coupled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.inference.limited import Limited
from pn_torch.inference.mixing import paths_in_parts
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.result import Result
from pn_torch.progress import Bar
from pn_torch.quantities.draws import Sampled, around
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.output import QUICK, Effort, Output
from pn_torch.quantities.outputs import Outputs
from pn_torch.quantities.sample import Sample
from pn_torch.quantities.transformed import Transformed
from pn_torch.tensors import EPS

if TYPE_CHECKING:
    from pn_torch.quantities.base import Plan, Quantity

#: With more outputs than this, their quantities come in one pass.
FEW = 8

# The draws of the function, and those of a pass over many outputs.
_PATHS, _OF_MANY = 256, 64

# Up to so many outputs, the latter are repeated with other errors of the sums, to make the former.
_REPEATED = 512

# The share of one quantity's points at which its draws are exact, and the number in a pass.
_EXACT, _ANCHORS = 0.6, 256

# The levels at which a flag's mean stands for its draws.
_SHARES = 128

# The most of many outputs that get points of their own, for each quantity.
_REFINED = 8

_BAR_DELAY = 2.0


class Block(NamedTuple):
    """One quantity's ``k`` components, for each of its ``m`` outputs or for its transform.

    Attributes:
        center: ``m x k`` best guesses.
        changes: ``S x m x k`` changes on draws of the function.
        error: The same, from the error of the sums.
    """

    center: Tensor
    changes: Tensor
    error: Tensor


def most_moments(integral: Result) -> Tensor:
    """For each output, the highest moment that the values bound; -1 if not even its quantiles."""
    known, m = integral.distribution.half_width.isfinite(), len(integral.mean)
    found = [2 if integral.moments is None else integral.moments(j) for j in range(m)]
    counts = torch.as_tensor(found, device=known.device)
    return counts.clamp_min(1).where(known, -(counts != 0).long())


@any_grad_mode
@torch.no_grad()
def joint(
    integral: Any,
    quantities: Sequence[Quantity],
    inputs: Inputs,
    effort: Effort,
    outputs: Sequence[int],
    progress: bool = True,
) -> tuple[Sampled, list[int], dict[Any, int]]:
    """The distribution of the quantities' components in order, with the ``outputs`` fastest.

    Also each quantity's number of components, and the moments that each transform seems to have.
    """
    rows, most = list(outputs), most_moments(integral)
    if isinstance(integral.posterior, Limited) and "levels" in integral.diagnostics:
        best = (
            integral.X[:, -1] == integral.X[:, -1].max()
        )  # only its runs show how far atoms reach
        integral = replace(integral, X=integral.X[best], Y=integral.Y[best])
    transforms = [q.transform for q in quantities if q.transform is not None]
    views = {t: Transformed(integral.posterior, t, integral.Y) for t in transforms}
    plain = [i for i, quantity in enumerate(quantities) if quantity.transform is None]
    many, coupled = len(rows) > FEW and bool(plain), len(rows) * bool(plain) + len(views) > 1
    counts: dict[Any, int] = {}
    with Bar(
        total=2 + len(plain) * many,
        desc="Quantities",
        bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]",
        delay=_BAR_DELAY,
        miniters=0,
        leave=False,
        disable=not progress,
    ) as bar:
        shared = _Shared(integral, inputs, quantities, views, rows, many, bar) if coupled else None
        blocks: list[Any] = [None] * len(quantities)
        jobs: dict[Any, list[int]] = {t: [] for t in views}
        for i, quantity in enumerate(quantities):
            if quantity.transform is not None:
                jobs[quantity.transform].append(i)
                continue
            blocks[i], places = (
                shared.block(i, most[rows]) if shared and many else (None, range(len(rows)))
            )
            for place in places:
                jobs.setdefault(place, []).append(i)
        bar.total = bar.n + len(jobs) + 1e-6  # the parts of the pass are rounded
        for source, indices in jobs.items():
            asked, place = [quantities[i] for i in indices], 0 if source in views else source
            if source in views:
                view = views[source]
                output = Output(view, integral.X, inputs, 0, effort, Y=view.values)
                counts[source] = moments = _moments_of(output, most, integral.constant)
                output = _refitted(output, integral.posterior, view.reads)
            else:
                index, least = rows[place], QUICK if many else effort
                Y = None if integral.Y is None else integral.Y[:, index]
                output = Output(integral.posterior, integral.X, inputs, index, least, Y=Y)
                if not many:
                    output = _refitted(output, integral.posterior, itemgetter(index))
                moments = int(most[rows[place]])
            for i, own in zip(indices, _alone(asked, output, moments)):
                own = shared.coupled(i, place, own) if shared else own
                blocks[i] = _placed(blocks[i], own, place, 1 if source in views else len(rows))
            bar.update()

    del shared  # with thousands of outputs, each of these takes hundreds of megabytes
    draws, bounds, valid, sizes = [], [], [], [block.center.shape[-1] for block in blocks]
    for quantity in quantities:
        center, changes, error = blocks.pop(0)
        bounded = (
            most[rows]
            if quantity.transform is None
            else most.new_tensor(counts[quantity.transform])
        )
        known = (quantity.moments <= bounded).expand(center.mT.shape).flatten()
        deviations = (changes + error).mT.flatten(1).where(known, 0)
        draws.append(around(center.mT.flatten(), deviations, quantity.relative))
        bounds.append(center.new_tensor(quantity.bounds).unsqueeze(-1).expand(2, len(known)))
        of_outputs = quantity.transform is None and quantity.failed_as is None
        if of_outputs and isinstance(integral.posterior, Limited):
            atoms = integral.posterior.atoms.of(rows)
            draws[-1], bounds[-1] = (quantity.within(t[-1], atoms) for t in (draws, bounds))
        valid.append(known & draws[-1].isfinite().all(0))
    limits = torch.cat(bounds, -1)
    draws = [torch.cat(draws, -1).clamp_(*limits)]
    return Sampled.of(draws[0], limits, torch.cat(valid)), sizes, counts


def _refitted(output: Output, whole: Posterior, reads: Callable[[Tensor], Any]) -> Output:
    """The output by a fit of its own, if it ``reads`` any that the ``whole`` fit does not suit."""
    if not (isinstance(whole, Limited) and whole.refit and whole.apart is not None):
        return output
    if output.Y is None or not (output.Y.diff().any() and whole.apart.any() and reads(whole.apart)):
        return output
    own = whole.refit(output.Y.unsqueeze(-1))
    return Output(own, output.X, output.inputs, 0, output.effort, Y=output.Y)


def _placed(block: Block | None, own: Block, place: int, count: int) -> Block:
    """The block of ``count`` outputs, with one's ``own`` in its ``place``."""
    block = block or Block(*(t.repeat_interleave(count, -2) for t in own))
    for whole, part in zip(block, own):
        whole[..., place, :] = part[..., 0, :]
    return block


def _moments_of(output: Output, most: Tensor, constant: Tensor) -> int:
    """Those of a transform: no more than its own tail allows, or any output that it reads."""
    view: Transformed = output.posterior
    inherited = [count for count in (-1, 0, 1) if view.reads((most == count) & ~constant)]
    unknown = bool((most < 0).all())
    return -1 if unknown else min([*inherited, output.tail_moments()])


class _Reading(NamedTuple):
    """What a pass reads from draws of all outputs, through a transform's ``view``."""

    outputs: Outputs
    drawn: Sample
    of: Callable[[Tensor], Tensor]
    steep: bool
    view: Transformed | None
    whole: bool = False  # whether the sums of its draws must err as much as the integrals do

    def __call__(self, values: Tensor) -> Tensor:
        return self.of(self.view(values.mT).unsqueeze(-2) if self.view else values)


class _Shared:
    """The pass over all outputs, for the ``rows`` that are wanted.

    Attributes:
        changes: For each quantity ``i`` that a pass can give, its ``S x m x k`` changes. Under
            ``~i`` are those of the sums of its values, if they may be needed.
    """

    def __init__(
        self,
        integral: Any,
        inputs: Inputs,
        quantities: Sequence[Quantity],
        views: dict[Any, Transformed],
        rows: list[int],
        many: bool,
        bar: Any,
    ) -> None:
        self.rows, self.quantities = rows, quantities
        outputs = Outputs(integral.posterior, inputs, (integral.X, integral.Y) if many else None)
        self.passes = [None if q.transform else q.together(outputs) for q in quantities]
        readings: dict[int, _Reading] = {}
        for i, (quantity, own) in enumerate(zip(quantities, self.passes)):
            view = views.get(quantity.transform)
            own = quantity.together(Outputs(view, inputs)) if view else own
            if own is not None:
                belief = outputs if view else own.outputs
                whole = many and not view and quantity.moments > 0
                whole = whole and own.drawn is outputs.drawn(wide=True)
                readings[i] = _Reading(belief, own.drawn, own.of, own.steep, view, whole)
            if not many or own is None or own.steep:
                drawn = outputs.drawn(wide=False)
                of = partial(torch.matmul, other=drawn.weights.unsqueeze(-1))
                readings[~i] = _Reading(outputs, drawn, of, False, view)
        count = _OF_MANY if many else _PATHS
        found = _changes_of(readings, count, bool((most_moments(integral) >= 0).any()), bar)
        self.count, self.bar = _OF_MANY if many and len(rows) > _REPEATED else _PATHS, bar
        self.changes = {key: own.repeat(self.count // len(own), 1, 1) for key, own in found.items()}

    def block(self, i: int, most: Tensor) -> tuple[Block | None, Sequence[int]]:
        """That of quantity ``i``, and the places of the outputs that need points of their own."""
        if (own := self.passes[i]) is None:
            return None, range(len(self.rows))
        found: list[Any] = [t if t is None else t[self.rows] for t in own.summed()]
        center, error, need, stddev = found
        changes = self.changes[i][:, self.rows]
        if stddev is not None:
            changes = stddev * torch.special.ndtri((_ranks(changes) + 0.5).to(changes) / self.count)
        self.bar.update()
        block = Block(
            center, changes, _sum_errors(center, error, np.random.default_rng(i), self.count)
        )
        if need is None:
            return block, ()
        need, places = (need * (self.quantities[i].moments <= most)).topk(min(_REFINED, len(need)))
        return block, places[need > 0].tolist()

    def coupled(self, i: int, place: int, own: Block) -> Block:
        """One output's ``own`` block, in the order of the pass."""
        row, step = 0 if self.quantities[i].transform else self.rows[place], _PATHS // self.count
        changes, error = own.changes[step // 2 :: step], own.error[::step]
        if ~i in self.changes:
            changes = changes[_ranks(self.changes[~i][:, row, 0])]
        if i in self.changes and self.changes[i].shape[-1] == changes.shape[-1]:
            guide = self.changes[i][:, row, None]
            # An event that the pass's points never reach is only coupled through the sums.
            varies = (guide != guide.median(0).values).double().mean(0) > 0.5
            changes = changes.sort(0).values.gather(0, _ranks(guide)).where(varies, changes)
        return Block(own.center, changes, error)


def _ranks(draws: Tensor) -> Tensor:
    return draws.argsort(0).argsort(0)


def _changes_of(
    readings: dict[int, _Reading], count: int, known: bool, bar: Any
) -> dict[int, Tensor]:
    """Each reading's ``S x m x k`` changes, on ``count`` draws; 0 unless f is ``known``."""
    found: dict[int, Tensor] = {}
    for outputs, steep in dict.fromkeys((own.outputs, own.steep) for own in readings.values()):
        alike = {key: own for key, own in readings.items() if own.outputs is outputs}
        some = {key: own for key, own in alike.items() if own.steep == steep}
        # The same points and the same seed give the same draws, however steep.
        samples = {id(own.drawn): own.drawn.points for own in alike.values()}
        X, sizes = (
            outputs.inputs.points(torch.cat([*samples.values()])),
            [*map(len, samples.values())],
        )
        means = dict(zip(samples, outputs.posterior.median(X).mT.split(sizes, -1)))
        centers = {key: own(means[id(own.drawn)]) for key, own in some.items()}
        # Results that were kept one by one would fragment the heap between the large draws.
        found |= {key: own.new_zeros(count, *own.shape) for key, own in centers.items()}
        start, sizes_of_errors, squares = 0, dict[int, Any](), dict[int, Any]()
        wholes = {id(own.drawn): own.drawn.weights for own in some.values() if own.whole}
        for paths in (
            paths_in_parts(outputs.posterior, X, count, 0, _ANCHORS, steep) if known else ()
        ):
            parts = dict(zip(samples, paths.mT.split(sizes, -1)))
            rows = slice(start, start := start + len(paths))
            for key, own in some.items():
                found[key][rows] = own(parts[id(own.drawn)]) - centers[key]
            for key, weights in wholes.items():
                errors = (parts[key] - means[key]) / outputs.stddev
                squares[key] = squares.get(key, 0) + (errors @ weights).square().sum(0) / count
                sizes_of_errors[key] = sizes_of_errors.get(key, 0) + errors.abs_().sum(0)
            bar.update(len(paths) / count * len(some) / len(readings))
        for key, own in some.items():
            if own.whole and (place := id(own.drawn)) in squares:
                # So few points may miss where the error lies, as far out in a tail.
                shape = sizes_of_errors[place] / (sizes_of_errors[place] @ wholes[place])[:, None]
                missing = (1 - squares[place]).relu().sqrt()[:, None] * outputs.stddev
                moved = own(means[place] + (missing * shape).nan_to_num(0, 0, 0)) - centers[key]
                normal = moved.new_tensor(np.random.default_rng(0).standard_normal((count, 1, 1)))
                found[key] += normal / normal.square().mean().sqrt() * moved
    return found


def _alone(quantities: Sequence[Quantity], output: Output, moments: int) -> list[Block]:
    """The blocks of one output, whose draws come in the order of their sums.

    Nothing is drawn for a quantity that needs more ``moments``.
    """
    if any(shares := [_of_flag(quantity, output) for quantity in quantities]):
        others = [quantity for quantity, own in zip(quantities, shares) if own is None]
        rest = iter(_alone(others, output, moments))
        return [own or next(rest) for own in shares]
    plans, random = [q.plan(output) for q in quantities], np.random.default_rng(output.index)
    paths: dict[tuple[bool, int], Tensor] = {}
    for belief, steep in dict.fromkeys((p.output, p.steep) for p in plans) if moments >= 0 else ():
        own = [plan for plan in plans if plan.output is belief and plan.steep == steep]
        samples = {(steep, id(s)): s for plan in own for s in plan.samples}
        X = output.inputs.points(torch.cat([sample.points for sample in samples.values()]))
        exact = int(_EXACT * output.effort.drawn)
        values = belief.posterior.paths(X, _PATHS, output.index, exact, steep)[..., 0]
        parts = values.split([len(s.points) for s in samples.values()], -1)
        order = (parts[0] @ own[0].samples[0].weights).argsort()
        paths.update(zip(samples, (part[order] for part in parts)))
    blocks = []
    for quantity, plan in zip(quantities, plans):
        changes = plan.center.new_zeros(_PATHS, len(plan.center))
        if quantity.moments <= moments:
            changes = _changes(plan, [paths[plan.steep, id(sample)] for sample in plan.samples])
        error = _sum_errors(plan.center, plan.error, random)
        blocks.append(Block(plan.center[None], changes[:, None], error[:, None]))
    return blocks


def _of_flag(quantity: Quantity, output: Output) -> Block | None:
    """For an output with two values, its integral is the whole of its distribution."""
    whole = output.posterior
    own_law = quantity.of_inputs or quantity.failed_as is not None
    if own_law or not (isinstance(whole, Limited) and whole.atoms.is_flag.all()):
        return None
    belief, values = whole.integral(output.inputs.measure), whole.atoms.limits.mT
    if belief is None or not belief.stddev().isfinite().all():
        return None
    own, levels = belief.distribution(3), (np.arange(_SHARES) + 0.5) / _SHARES
    shares = (torch.cat([own.center, *map(own.quantile, levels)]) - values[0, 0]) / values.diff()[0]
    try:
        found = torch.stack([quantity._checked(values, torch.stack([1 - p, p])) for p in shares])
    except NotImplementedError:  # it has a plan of its own
        return None
    changes = (found[1:] - found[0]).repeat_interleave(_PATHS // _SHARES, 0)
    return Block(found[0], changes, 0 * changes)


def _changes(plan: Plan, paths: list[Tensor]) -> Tensor:
    """``S x k`` changes of the quantity on draws of the function."""
    output, means = plan.output, [sample.values for sample in plan.samples]
    if not plan.steep:
        paths = [output.summed(y) if s is output.drawn else y for s, y in zip(plan.samples, paths)]
    return plan.of(*paths) - plan.of(*means)


def _sum_errors(
    center: Tensor, root: Tensor, random: np.random.Generator, count: int = _PATHS
) -> Tensor:
    """``S x ...`` draws of the error of some sums, with a ``... x r`` root, and of rounding."""
    root = torch.cat([root, 16 * EPS * center.unsqueeze(-1)], -1)
    normal = root.new_tensor(random.standard_normal((root.shape[-1], count)))
    return (root @ normal).movedim(-1, 0)
