"""The strategy behind ``log_evidence``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from pn_torch.design.acquisition.space import candidates
from pn_torch.gp.repeats import first_equal, is_new
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.record import Fitter, Records
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.measures import Measure, as_measure, cautions_of, draws_in
from pn_torch.measures.tables import is_series
from pn_torch.methods.evidence import LogGP, SquareRootGP, WarpedGP
from pn_torch.methods.evidence.depth import FLOOR, depths
from pn_torch.methods.evidence.design import peak_design
from pn_torch.methods.evidence.errors import cautions, error_budget
from pn_torch.methods.evidence.flat import average, is_flat
from pn_torch.methods.evidence.landscape import Landscape
from pn_torch.methods.evidence.logarithm import MAX_NODES
from pn_torch.methods.evidence.modes import ModeSearch
from pn_torch.methods.evidence.parameters import parameters
from pn_torch.methods.evidence.posterior import LogLikelihood
from pn_torch.methods.evidence.search import (
    around,
    batch_size,
    climb,
    is_quadratic,
    is_reached,
)
from pn_torch.methods.evidence.space import Scores
from pn_torch.methods.evidence.summary import summarize
from pn_torch.methods.evidence.symmetry import log_density
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import ArrayLike, as_count, as_tensor

_LEAST_BUDGET, _PER_PARAMETER = 64, 25


@dataclass(frozen=True, eq=False)
class Evidence(Strategy):
    """The method of :func:`~pn_torch.log_evidence`, for a :class:`~pn_torch.Study`.

    A run climbs to a peak from the prior or from ``start``, and then looks for other modes. Each
    later stage fits the model and adds a seventh more nodes.

    Attributes:
        measure: The prior: a measure or a distribution.
        seed: Fixes the nodes.
        warp: ``"log"`` for :class:`~pn_torch.LogGP`, or ``"square root"`` for
            :class:`~pn_torch.SquareRootGP` on the likelihood divided by its best value.
        learn_noise: Whether the log-likelihood has noise of an unknown variance.
        Yvar: The known noise variance of each value that is told without one of its own.
        records: Those of a saved result, which take the place of the searches.
        start: One point or several near the highest peaks, as in :func:`~pn_torch.log_evidence`.

    Example:
        >>> study = pn.Study(pn.Evidence(pn.Gaussian(0, 1)), budget=12)
        >>> while trials := study.ask(4):
        ...     for trial in trials:
        ...         study.tell(trial.id, -4 * trial.x**2)
        >>> round(study.result().mean.exp().item(), 2)
        0.33
    """

    measure: Measure
    seed: int = 0
    warp: str = "log"
    learn_noise: bool = False
    Yvar: float = 0.0
    records: Records | None = None
    start: Any = None
    costs = (1.0,)
    kind: ClassVar[str] = "log evidence"
    log_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.warp not in ("log", "square root"):
            raise ValueError(f"warp must be 'log' or 'square root', but is {self.warp!r}.")
        if self.learn_noise and self.warp != "log":
            raise ValueError("Only warp='log' learns noise. Give its variance as Yvar instead.")
        Yvar = as_tensor(self.Yvar, "Yvar")
        if Yvar.numel() != 1 or not 0 <= Yvar.item() < math.inf:
            raise ValueError(
                f"Yvar must be one variance for all values, but is {self.Yvar}. A study's tell "
                "and add take one for each value."
            )
        measure, seed = as_measure(self.measure), as_count(self.seed, "seed")
        if measure.categories:
            raise ValueError(
                "log_evidence takes no Categorical prior. Call it once for each label, and add up "
                "the evidences times the labels' weights."
            )
        vars(self).update(measure=measure, seed=seed, Yvar=Yvar.item())
        if self.start is not None:
            vars(self).update(start=_checked_start(self.start, self._scores))

    @property
    def noisy(self) -> bool:
        return self.learn_noise or self.Yvar > 0

    @cached_property
    def _scores(self) -> Scores:
        return Scores(self.measure)

    @property
    def default_budget(self) -> int:
        return min(max(_LEAST_BUDGET, _PER_PARAMETER * self.measure.dim), MAX_NODES)

    @torch.no_grad()
    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken, prior = history.taken.X, self._scores.measure
        n = len(taken)
        total = n + (least if remaining is None else int(remaining))
        if total > MAX_NODES:
            raise ValueError(f"An evidence takes at most {MAX_NODES:,} evaluations, not {total:,}.")
        # Without a budget the run is planned for the default one, and then for twice that.
        planned = self.default_budget << (n // self.default_budget).bit_length()
        X = self._stage(history, least, planned if remaining is None else total)
        count = max(len(X), least) if remaining is None else min(max(len(X), least), total - n)
        if int(is_new(X, taken).sum()) < count:
            sobol = prior.sample(8 * (n + count), self.seed, "sobol")
            X = torch.cat([X, sobol, candidates(prior, count, self.seed)])
        return Nodes.of(X[is_new(X, taken)][:count])

    def _draws(self, history: History, more: int) -> tuple[Tensor, Tensor]:
        """The rows of the prior's first draws that have values, and the next ``more`` to ask."""
        taken = history.taken.X
        X = self._scores.measure.sample(len(taken) + more, self.seed, "sobol")
        rows = first_equal(torch.cat([taken, X]))[len(taken) :]
        return rows[rows < len(history.Y)], X[rows >= len(taken)][:more]

    def _stage(self, history: History, least: int, total: int) -> Tensor:
        """The nodes that the run needs now. Any that are taken give way to draws from the prior."""
        scores, taken, Y = self._scores, history.taken.X, history.Y.flatten()
        n, first = len(taken), scores.dim // 2 + 3 if self.start is None else len(self.start)
        if self.start is not None and (new := is_new(self.start, taken)).any():
            return self.start[new]
        if not n:
            # Not the very centre, where a likelihood is often singular.
            draws = self._draws(history, first - 1)[1]
            return torch.cat([scores.points(scores(draws[:1]) / 32), draws])
        begins = n == first and len(Y) == n and bool((Y > -FLOOR).any())
        uninformed = len(Y) < first or not _varies(Y) or is_flat(Y, scores.dim)
        if uninformed and not (begins and self.start is not None):
            return self._draws(history, first - n if n < first else max(4, n // 8))[1]
        modes = self._modes(history)
        best = int(modes.nodes.depth.argmin())
        given = self.start is not None and not is_new(history.done.X[[best]], self.start)
        fresh = begins or (given and not is_reached(modes.depth, scores.dim))
        if fresh and len(Z := modes.nodes.values_at(around(modes.nodes.raw[best]))[1]):
            return scores.points(Z)
        return self._adapted(history, modes, least, total)

    def _adapted(self, history: History, modes: ModeSearch, least: int, total: int) -> Tensor:
        """Climb to the best peak, look for others, and refine the model."""
        nodes, taken, d = modes.nodes, history.taken.X, modes.nodes.dim
        n, scores = len(taken), nodes.plain
        seed, reached = self.seed * MAX_NODES + n, is_reached(modes.depth, d)
        exact = is_quadratic(
            scores.measure.standardize(nodes.scores.fold(nodes.X)), depths(nodes.Y)
        )
        Z = nodes.values_at(nodes.scale_check)[1]
        Z = Z if len(Z) else modes.under_way(total)
        if not len(Z) and not (reached or exact):
            rows = torch.arange(len(nodes.Z), device=Z.device)
            return scores.points(nodes.step(nodes.Z, rows, max(least, batch_size(d)), seed))
        Z = Z if len(Z) or not reached else modes.next(total, exact)
        count = max(least, len(Z)) if len(Z) else max(least, min(max(4, n // 7), total - n))
        if not len(Z) and (start := modes.other_mode) is not None:
            size = min(count, max(3, count // 2))
            Z = climb(nodes.Z, nodes.depth, nodes.noise, start, size, seed)
        X = scores.points(Z) if len(Z) else taken[:0]
        if len(X := X[is_new(X, taken)]) >= count:
            return X
        model = self._model(history, nodes, TUNING.quick)
        waiting, left = torch.cat([taken[len(nodes.Z) :], X]), count - len(X)
        more = peak_design(model, nodes.scores, nodes.depth, modes.chance, left, waiting, seed)
        return torch.cat([X, more])

    def _modes(self, history: History) -> ModeSearch:
        known = self._noise(history)
        noise = torch.full_like(history.Y, self.learn_noise) + (0.0 if known is None else known)
        nodes = Landscape(self._scores, history, noise[:, 0], self.warp == "log")
        return ModeSearch(nodes, self.start, self.seed)

    @torch.no_grad()
    def estimate(self, history: History) -> Result:
        X, Y = history.done.X, history.Y.reshape(-1, 1)
        result = partial(Result, X=X, Y=Y, name="Log evidence", measure=self.measure)
        method, log_mass = f"{self.warp} warp", math.log(self.measure.mass)
        if len(X) <= self._scores.dim + 1 or not _varies(Y):
            mean = (Y.logsumexp(0) - math.log(max(len(Y), 1))) + log_mass
            infinite = torch.full_like(mean, math.inf)
            flag = "The values are too few or all equal, so the likelihood's scale is unknown."
            unknown = _Unknown(mean, infinite)
            return result(unknown, None, model_variance=infinite, method=method, flags=(flag,))
        fitter, modes = Fitter(self.records), self._modes(history)
        model = self._model(history, modes.nodes, TUNING.thorough, fitter)
        tangent = model.tangent(self.measure, self.seed)
        mean, parts = Y.amax(0) + tangent.value, error_budget(model, tangent, modes, self.seed)
        own, rows = parts["model"].square().reshape(1), self._draws(history, 0)[0]
        # An average counts where nearly all the nodes are draws, and no other value stands out.
        plain = not (self.noisy or self._scores.log_ratio(modes.nodes.Z).any())
        if plain and 2 * len(rows) > len(X) and is_flat(Y[:, 0], self._scores.dim):
            value, error = average(Y[rows, 0])
            if error < torch.stack(list(parts.values())).norm():
                mean, method = Y[rows].amax(0) + value + log_mass, "average over the prior"
                own, parts = 0 * own, {name: 0 * error for name in parts} | {"sampling": error}
        # The prior may itself be a posterior with a caution, or chains that have not mixed.
        if not all(part.converged for part in draws_in(self.measure)):
            parts["prior"] = mean.new_tensor(math.inf)
        flags = (*cautions_of(self.measure), *cautions(parts))
        return result(
            _distribution(mean, parts),
            model,
            model_variance=own,
            method=method,
            flags=flags,
            diagnostics={"errors": {name: part.item() for name, part in parts.items()}},
            posterior=LogLikelihood(model, Y.max()),
            parameters=parameters(model, tangent, self.measure, flags, self.seed),
            summarize=summarize,
            fits=tuple(fitter.fits),
        )

    def _noise(self, history: History) -> Tensor | None:
        """The ``n x 1`` known variances: those that were told, or else the common one."""
        if not self.Yvar:
            return history.Yvar
        told = torch.zeros_like(history.Y) if history.Yvar is None else history.Yvar
        return told.where(told > 0, self.Yvar)

    def _model(
        self, history: History, nodes: Landscape, steps: int, fitter: Fitter | None = None
    ) -> WarpedGP:
        X, Y, Yvar = history.done.X, history.Y, self._noise(history)
        if self.warp == "log":
            return LogGP(
                X,
                Y,
                Yvar,
                measure=nodes.plain.measure,
                learn_noise=self.learn_noise,
                steps=steps,
                symmetry=nodes.scores.symmetry,
                fitter=fitter,
            )
        ratios = (-depths(Y)).exp()
        Yvar = None if Yvar is None else Yvar * ratios.square()
        return SquareRootGP(X, ratios, Yvar, fitter=fitter)


def _varies(Y: Tensor) -> bool:
    return bool((Y[:1] != Y).any())


class _Unknown(Distribution):
    """No knowledge at all, around a centre that may be minus infinity."""

    def quantile(self, p: float) -> Tensor:
        return self.center if p == 0.5 else self.spread * (p - 0.5)


@dataclass(frozen=True, eq=False)
class _AtLeast(Distribution):
    """The evidence of the modes that were found, to which others may add any amount."""

    found: Distribution | None = None

    def quantile(self, p: float) -> Tensor:
        assert self.found is not None
        return self.center if p == 0.5 else self.found.quantile(p) if p < 0.5 else self.spread


def _distribution(mean: Tensor, parts: dict[str, Tensor]) -> Distribution:
    errors = [Error(size.reshape(1, 1), cause=cause) for cause, size in parts.items()]
    known = [error for error in errors if error.cause != "peak elsewhere"]
    found = Belief(mean.reshape(1, 1), known).distribution(TUNING.dof)
    if parts["peak elsewhere"].isfinite():
        return found
    return _AtLeast(mean, torch.full_like(mean, math.inf), dof=TUNING.dof, found=found)


def _checked_start(start: ArrayLike, scores: Scores) -> Tensor:
    """One point or ``k x d``, which must lie where the prior does."""
    prior = scores.measure
    if isinstance(start, Mapping) or is_series(start):
        start = {
            key: as_tensor(value, f"start[{key!r}]").reshape(-1) for key, value in start.items()
        }
    elif isinstance(start, list | tuple) and start and isinstance(start[0], Mapping):
        return torch.cat([_checked_start(point, scores) for point in start])
    elif not hasattr(start, "columns"):
        start = as_tensor(start, "start")
        start = start[None] if start.ndim == 1 and prior.dim > 1 else start
    X = prior.check_points(start, "start").detach().to(prior.device)
    if X.ndim != 2 or not len(X):
        raise ValueError(f"start must be one point or k x d, but has shape {tuple(X.shape)}.")
    if (outside := log_density(prior, X).isneginf()).any():
        raise ValueError(f"start has {X[outside][0].tolist()}, which the prior rules out.")
    return X[is_new(X, X[:0])]
