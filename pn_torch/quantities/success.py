"""Quantities that need no values where runs fail.

Given success, X follows the measure times the chance of success at each point. A quantity is
estimated under that measure as under any other, and its changes over draws of the region are one
more part of its error. A value for the failed runs joins that distribution with the region's mass.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.discrepancy.unexplored import where_runs_succeed
from pn_torch.inference.errors import Belief
from pn_torch.inference.failures import DRAWS, Failures, before_admitting
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import ANCHORS, Posterior, Wrapped
from pn_torch.measures import BATCHES, Empirical
from pn_torch.quantities.draws import Sampled
from pn_torch.quantities.inputs import Inputs, thinned
from pn_torch.quantities.joint import FEW
from pn_torch.quantities.noise import atoms_of_runs
from pn_torch.quantities.output import Effort, Output
from pn_torch.quantities.outputs import Outputs
from pn_torch.quantities.proposal import Proposal
from pn_torch.quantities.transformed import Transformed
from pn_torch.tensors import TINY

if TYPE_CHECKING:
    from pn_torch.quantities.base import Plan, Quantity

#: What :func:`~pn_torch.quantities.joint.joint` returns.
Joint: TypeAlias = tuple[Sampled, list[int], dict[Any, int]]

# The points that stand for the measure, the share from a wide normal, and those for the region.
_POINTS, _WIDE, _FLAGGED = 2**14, 0.25, 1024

# The points for the region follow the deviation of its flag, plus this.
_EVEN = 0.05

# The region need not have a shape that its fit expects, so its changes count this much.
_MISSHAPEN = 1.25

# The draws of the region, for a few outputs and for many.
_REGIONS = 256, 32

# A number that stands for infinity, and the size from which a result is taken for it.
_HUGE, _LARGE = 1e150, 1e100

# A point whose chance of success is below this has none.
_HOPELESS = 1e-6


def check_options(quantity: Quantity) -> None:
    """Refuse a ``given_success`` or a ``failed_as`` that has no meaning for the quantity."""
    value, name = quantity.failed_as, type(quantity).__name__
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value)
    ):
        raise TypeError(f"failed_as must be a number, such as 0 or math.inf, but is {value!r}.")
    if value is not None and quantity.given_success:
        raise ValueError(
            "given_success leaves the failed runs out, and failed_as counts them. Give one."
        )
    if value is not None and math.isinf(value) and quantity.moments > 0:
        raise ValueError(
            f"{name} needs a finite failed_as. An infinite one suits a Probability or a Quantile."
        )
    if quantity.with_noise and quantity.of_inputs:
        raise ValueError(
            f"{name} shares the variance of the mean value among the inputs, and takes no "
            "with_noise. For the noise's share, compare StdDev() with StdDev(with_noise=True)."
        )
    if quantity.given_success and quantity.of_inputs:
        raise ValueError(
            f"{name} needs independent inputs, and with given_success they depend on each other. "
            "Give failed_as a value, or neither."
        )


def condition(quantity: Quantity) -> str:
    """What its label must add."""
    if quantity.failed_as is not None:
        return f" with failed runs as {quantity.failed_as:g}"
    return " given success" if quantity.given_success else ""


def with_failures(
    joint: Callable[..., Joint],
    integral: Any,
    quantities: Sequence[Quantity],
    inputs: Inputs,
    effort: Effort,
    outputs: Sequence[int],
    progress: bool,
) -> Joint:
    """``joint`` of the other arguments, for quantities of which some may be about failures."""
    failures = integral.failures or Failures(integral.X)
    run = partial(joint, effort=effort, outputs=outputs, progress=progress)

    def route(quantity: Quantity) -> str:
        if quantity.of_runs:
            return "runs"
        if failures.region is None or not quantity.given_success and quantity.failed_as is None:
            return "plain"
        return "filled" if quantity.of_inputs else "weighted"

    routes = list(map(route, quantities))
    if set(routes) == {"plain"}:
        return run(integral, quantities, inputs)
    parts: dict[int, Sampled] = {}
    sizes, moments = [1] * len(quantities), dict[Any, int]()
    for kind in dict.fromkeys(routes):
        places = [i for i, own in enumerate(routes) if own == kind]
        for some in [places] if kind in ("plain", "weighted") else [[i] for i in places]:
            asked = [quantities[i] for i in some]
            if kind == "runs":
                parts[some[0]] = _chance(failures)
                continue
            how = {"weighted": _Success(failures, inputs, outputs).joint, "filled": _filled}
            found, counts, seen = how.get(kind, _plain)(run, integral, asked, inputs)
            widths = [k * (1 if q.transform else len(outputs)) for q, k in zip(asked, counts)]
            columns = torch.arange(sum(widths), device=found.center.device).split(widths)
            for i, count, own in zip(some, counts, columns):
                parts[i], sizes[i] = _columns(found, own), count
            moments |= seen
    return _joined([parts[i] for i in sorted(parts)]), sizes, moments


def _plain(run: Callable[..., Joint], *arguments: Any) -> Joint:
    return run(*arguments)


def _of_successes(integral: Any, inputs: Inputs) -> Any:
    """The result without its doubt where runs fail, as at a label that has no success."""
    before = before_admitting(integral.posterior)
    posterior = where_runs_succeed(before, integral.failures.chance)
    if posterior is not before and (belief := posterior.integral(inputs.measure)) is not None:
        integral = replace(integral, distribution=belief.distribution(3))
    return replace(integral, posterior=posterior)


def _chance(failures: Failures) -> Sampled:
    center, draws = failures.overall()
    known = torch.ones_like(draws[:1], dtype=torch.bool)
    found = Sampled.of(_shuffled(draws).unsqueeze(-1), draws.new_tensor([[0], [1]]), known)
    return replace(found, center=center.reshape(1))


def _shuffled(rising: Tensor) -> Tensor:
    """In one order for all quantities, so that they err together as the region's mass does."""
    return rising[np.random.default_rng(0).permutation(DRAWS).tolist()]


def _columns(whole: Sampled, own: Tensor) -> Sampled:
    names = "center", "spread", "unit", "draws", "bounds"
    return replace(whole, **{name: getattr(whole, name)[..., own] for name in names})


def _joined(parts: Sequence[Sampled]) -> Sampled:
    names = "center", "spread", "unit", "bounds"
    fields: Any = {name: torch.cat([getattr(part, name) for part in parts], -1) for name in names}
    return Sampled(**fields, draws=torch.cat([_repeated(part.draws) for part in parts], -1))


def _repeated(draws: Tensor) -> Tensor:
    return draws[torch.arange(DRAWS, device=draws.device) % len(draws)]


class _Success:
    """The measure given success, as weighted points, and draws of the region at some of them."""

    def __init__(self, failures: Failures, inputs: Inputs, outputs: Sequence[int]) -> None:
        self.failures, self.inputs, self.outputs = failures, inputs, list(outputs)

    @cached_property
    def _rule(self) -> tuple[Tensor, Tensor, Tensor]:
        """``N x d`` points, their weights under the measure, and their chances of success."""
        inputs, proposal = self.inputs, Proposal.centered(self.inputs).watching(_WIDE)
        rules = (proposal.draw(inputs, _POINTS // BATCHES, i)[1] for i in range(BATCHES))
        Z, weights = (inputs.finite or [*map(torch.cat, [*zip(*rules)][:2])])[:2]
        chances = 1 - self.failures.chance(X := inputs.points(Z))
        return X, weights / weights.sum(), chances.where(chances > _HOPELESS, TINY**0.5)

    @cached_property
    def _regions(self) -> tuple[Tensor, Tensor]:
        """Fewer points, and their weights given success on draws of a growing region."""
        X, weights, chances = self._rule
        rows, weights = thinned(weights, (chances * (1 - chances)).sqrt() + _EVEN, _FLAGGED, False)
        weights, count = weights / weights.sum(), _REGIONS[len(self.outputs) > FEW]
        depths = _depths(self.failures, X[rows], count)
        depths = depths[((depths > 0.5).to(X) @ weights).argsort()]
        # Each draw is cut at the level that gives it its mass, whose doubt is the calibrated one.
        order = depths.argsort(-1, descending=True)
        kept = (weights[order].cumsum(-1) - self._masses(count).unsqueeze(-1)).relu()
        drawn = torch.empty_like(kept).scatter(-1, order, kept.minimum(weights[order]))
        return X[rows], drawn + TINY**0.5

    def _masses(self, count: int) -> Tensor:
        return self.failures.masses.view(count, -1).mean(-1)

    @torch.no_grad()
    def joint(
        self, run: Callable[..., Joint], integral: Any, asked: list[Quantity], inputs: Inputs
    ) -> Joint:
        X, weights, chances = self._rule
        sampled = inputs.finite is None or inputs.measure.has_draws
        given = Inputs(Empirical(X, weights * chances, sampled))
        integral = _of_successes(integral, inputs)
        mass = float(1 - weights @ chances)
        wanted = [q if q.failed_as is None else _WithValue(q, mass) for q in asked]
        found, counts, moments = run(integral, wanted, given)
        drawn = torch.cat([self._on(integral, quantity) for quantity in asked], -1)
        middle = drawn.median(0).values
        errors = _repeated(found.draws) + _MISSHAPEN * _mirrored(drawn - middle) - drawn
        draws = (drawn + errors.where(errors.abs() < _LARGE, 0)).clamp(*found.bounds)
        widths = [k * (1 if q.transform else len(self.outputs)) for q, k in zip(asked, counts)]
        draws = torch.cat(
            list(map(partial(self._held, integral), asked, draws.split(widths, 1))), 1
        )
        noisy = [q.with_noise and not q.is_linear for q, k in zip(asked, widths) for _ in range(k)]
        endless = draws.abs() > _LARGE
        found = Sampled.of(draws, found.bounds, found.spread.isfinite())
        draws = draws.where(~endless, draws * math.inf)
        center = draws.median(0).values.where(
            endless.any(0) | endless.new_tensor(noisy), found.center
        )
        unit = found.unit.masked_fill(endless.any(0), math.inf)  # type: ignore[union-attr]
        return replace(found, center=center, unit=unit, draws=draws), counts, moments

    def _held(self, integral: Any, quantity: Quantity, draws: Tensor) -> Tensor:
        """A quantity's ``S x k m`` draws, back on the outputs' steps and within their limits."""
        limited = isinstance(integral.posterior, Limited)
        if (
            quantity.transform
            or quantity.failed_as is not None
            or not (limited or quantity.with_noise)
        ):
            return draws
        atoms = atoms_of_runs(integral.Y) if quantity.with_noise else integral.posterior.atoms
        draws = draws.unflatten(1, (-1, len(self.outputs)))
        return quantity.within(draws, atoms.of(self.outputs)).flatten(1)

    def _on(self, integral: Any, quantity: Quantity) -> Tensor:
        """The quantity of the fit's mean at the few points, on each draw of the region."""
        (X, drawn), posterior = self._regions, integral.posterior
        if quantity.transform:
            values = Transformed(posterior, quantity.transform, integral.Y).mean(X).mT
        else:
            values = posterior.median(X).mT[self.outputs]

        def of(weights: Tensor, mass: Tensor) -> Tensor:
            own: Any = quantity if quantity.failed_as is None else _WithValue(quantity, float(mass))
            return own._checked(values, weights).mT.flatten()

        rows = torch.arange(DRAWS, device=X.device) * len(drawn) // DRAWS
        found = torch.stack(list(map(of, drawn, self._masses(len(drawn)))))[rows]
        return _shuffled(found)


def _mirrored(changes: Tensor) -> Tensor:
    """``S x k`` changes in the same order, with the longer of their two tails on both sides.

    Draws are more ragged than a true region, so none reaches a limit that the truth may lie on.
    """
    ordered, order = changes.sort(0)
    other = -ordered.flip(0)
    longer = (other.abs() > ordered.abs()) & (other.abs() < _LARGE)
    return changes.scatter(0, order, other.where(longer, ordered))


def _depths(failures: Failures, X: Tensor, count: int) -> Tensor:
    """``count x t`` draws of a function that rises into the region, and is 1/2 at its edge."""
    # Where no run was tried nothing can be drawn, and the answer has no bounds in any case.
    region: Any = failures.region
    region = where_runs_succeed(region, lambda X: torch.ones_like(X[:, 0]))
    if not isinstance(region, Limited) or region.latent is not region.inner:
        return getattr(region, "latent", region).paths(X, count)[..., 0]
    # A fit to the flag itself, as on a line, is flat on both sides. So the depth is the distance
    # from the edge, which may lie nearer or further by its own distance from a success.
    inside, unit = failures.chance(X) > 0.5, X.std(0).nan_to_num(1).clamp_min(TINY**0.5)
    distances = torch.cdist(X / unit, X / unit).masked_fill(inside == inside[:, None], _LARGE)
    (depths, edges), nodes = distances.min(-1), failures.succeeded[: 16 * _FLAGGED]
    gaps, rows = torch.cdist(X[edges] / unit, nodes / unit).min(-1)
    shifts = X.new_tensor(np.random.default_rng(0).uniform(-1, 1, (count, len(nodes))))
    return 0.5 + depths.where(inside, -depths) + gaps * shifts[:, rows]


class _WithValue:
    """A quantity of the outputs given success and of its ``failed_as``, which has this ``mass``."""

    def __init__(self, quantity: Quantity, mass: float) -> None:
        assert quantity.failed_as is not None
        self.quantity, self.mass = quantity, mass
        self.value = min(max(quantity.failed_as, -_HUGE), _HUGE)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.quantity, name)

    def _checked(self, values: Tensor, weights: Tensor) -> Tensor:
        pad = partial(torch.nn.functional.pad, pad=(0, 1))
        weights = pad((1 - self.mass) * weights / weights.sum(), value=self.mass)
        return self.quantity._checked(pad(values, value=self.value), weights)

    def plan(self, output: Output) -> Plan:
        plan = self.quantity.plan(output)
        sample, drawn = plan.output.sample, plan.samples[0]
        sample = sample._replace(values=plan.output.shown(sample.values))
        return replace(
            plan,
            center=self._checked(sample.values, sample.weights),
            error=output.error(sample, lambda rows, w: self._checked(sample.values[rows], w)),
            samples=[drawn],
            of=lambda values: self._checked(plan.output.shown(values), drawn.weights),
        )

    def together(self, outputs: Outputs) -> Any:
        if (own := self.quantity.together(outputs)) is None:
            return None

        def of(values: Tensor) -> Tensor:
            found = self._checked(values.flatten(0, -2), own.drawn.weights)
            return found.unflatten(0, values.shape[:-1])

        return own._replace(summed=partial(own.outputs.summed, self._checked, True), of=of)


def _filled(
    run: Callable[..., Joint], integral: Any, asked: list[Quantity], inputs: Inputs
) -> Joint:
    """That of one quantity that needs the function at every point, with a value in the region."""
    integral = _of_successes(integral, inputs)
    quantity, posterior, options = copy.copy(asked[0]), integral.posterior, {}
    if transform := quantity.transform:
        posterior, options = Transformed(posterior, transform, integral.Y), {"outputs": [0]}
        vars(quantity).update(transform=None)
    assert quantity.failed_as is not None
    filled = replace(integral, posterior=_Filled(posterior, integral.failures, quantity.failed_as))
    found, counts, _ = run(filled, [quantity], inputs, **options)
    return found, counts, {transform: 2} if transform else {}


class _Filled(Wrapped):
    """The function that is a given ``value`` in the region where runs fail."""

    def __init__(self, inner: Posterior, failures: Failures, value: float) -> None:
        super().__init__(inner)
        self.failures, self.value, self.signed = failures, value, torch.zeros_like(inner.signed)
        self.region: Any = failures.region

    def mean(self, X: Tensor) -> Tensor:
        return self.inner.mean(X).masked_fill(self.failures.chance(X)[:, None] > 0.5, self.value)

    def at(self, X: Tensor) -> Belief:
        at, chance = self.inner.at(X), self.failures.chance(X).unsqueeze(-2)
        errors = [error.times(1 - chance) for error in at.errors]
        jump = self.value - at.mean
        errors += [e.times(jump)._replace(loadings=None) for e in self.region.at(X).errors]
        return Belief(at.mean.masked_fill(chance > 0.5, self.value), errors)

    def paths(
        self, X: Tensor, count: int, seed: int = 0, exact: int = ANCHORS, steep: bool = False
    ) -> Tensor:
        flags = self.region.paths(X, count, seed + 1, exact) > 0.5
        return self.inner.paths(X, count, seed, exact, steep).masked_fill(flags, self.value)
