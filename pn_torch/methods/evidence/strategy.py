"""The strategy behind ``log_evidence``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from pn_torch.design.acquisition.space import candidates
from pn_torch.gp.repeats import is_new
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.record import Fitter, Records
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.measures import Measure, as_measure
from pn_torch.methods.evidence import LogGP, SquareRootGP, WarpedGP
from pn_torch.methods.evidence.depth import depths
from pn_torch.methods.evidence.design import peak_design
from pn_torch.methods.evidence.errors import cautions, error_budget
from pn_torch.methods.evidence.logarithm import MAX_NODES
from pn_torch.methods.evidence.parameters import parameters
from pn_torch.methods.evidence.posterior import LogLikelihood
from pn_torch.methods.evidence.search import around, climb, is_quadratic, is_reached, rival
from pn_torch.methods.evidence.space import Scores
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import as_count, as_tensor


@dataclass(frozen=True, eq=False)
class Evidence(Strategy):
    """The method of :func:`~pn_torch.log_evidence`, for a :class:`~pn_torch.Study`.

    A run starts from the prior and climbs to a peak. Each later stage fits the model and adds an
    eighth more nodes, of which some look for other modes.

    Attributes:
        measure: The prior: a measure or a distribution.
        seed: Fixes the nodes.
        warp: ``"log"`` for :class:`~pn_torch.LogGP`, or ``"square root"`` for
            :class:`~pn_torch.SquareRootGP` on the likelihood divided by its best value.
        learn_noise: Whether the log-likelihood has noise of an unknown variance.
        Yvar: The known noise variance of each value that is told without one of its own.
        records: Those of a saved result, which take the place of the searches.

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
        vars(self).update(measure=measure, seed=seed, Yvar=Yvar.item())

    @property
    def noisy(self) -> bool:
        return self.learn_noise or self.Yvar > 0

    @torch.no_grad()
    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = history.taken.X
        n = len(taken)
        total = n + (least if remaining is None else int(remaining))
        if total > MAX_NODES:
            raise ValueError(f"An evidence takes at most {MAX_NODES:,} evaluations, not {total:,}.")
        scores = Scores(self.measure)
        X = self._stage(history, scores, least, MAX_NODES if remaining is None else total)
        count = max(len(X), least) if remaining is None else min(max(len(X), least), total - n)
        if int(is_new(X, taken).sum()) < count:
            sobol = self.measure.sample(8 * (n + count), self.seed, "sobol")
            X = torch.cat([X, sobol, candidates(self.measure, count, self.seed)])
        return Nodes.of(X[is_new(X, taken)][:count])

    def _stage(self, history: History, scores: Scores, least: int, total: int) -> Tensor:
        """The nodes that the run needs now. Any that are taken give way to draws from the prior."""
        X, Y, d = history.done.X, history.Y.flatten(), scores.dim
        n, Z = len(history.taken.X), scores(X)
        few = d // 2 + 3

        def draws(until: int) -> Tensor:
            return self.measure.sample(until - 1, self.seed, "sobol")[max(n - 1, 0) :]

        if not n:
            # Not the very centre, where a likelihood is often singular.
            return torch.cat([scores.points(scores(draws(2)) / 32), draws(few)])
        if len(Y) < few or not _varies(Y):
            return draws(few if n < few else n + max(4, n // 8))
        depth = scores.posterior_depths(Z, Y)
        if n == few:
            return scores.points(around(Z[depth.argmin()]))
        return self._adapted(history, scores, depth, least, total)

    def _adapted(
        self, history: History, scores: Scores, depth: Tensor, least: int, total: int
    ) -> Tensor:
        """Climb to the best peak, then to any other that shows, and refine the model."""
        taken, Z, d = history.taken.X, scores(history.done.X), scores.dim
        n, known = len(taken), self._noise(history)
        noise = torch.full_like(depth, self.learn_noise) + (0.0 if known is None else known[:, 0])
        seed = self.seed * MAX_NODES + n
        standard, own = self.measure.standardize(history.done.X), depths(history.Y[:, 0])
        if not (is_reached(depth, d) or is_quadratic(standard, own)):
            count = max(least, 4, d // 2)
            return scores.points(climb(Z, depth, noise, int(depth.argmin()), count, seed))
        count, X = min(max(least, 4, n // 8), total - n), taken[:0]
        if (start := rival(Z, depth)) is not None:
            X = scores.points(climb(Z, depth, noise, start, min(count, max(3, count // 2)), seed))
            X = X[is_new(X, taken)]
        if len(X) == count:
            return X
        model, waiting = self._model(history, TUNING.quick), torch.cat([taken[len(Z) :], X])
        return torch.cat([X, peak_design(model, scores, depth, count - len(X), waiting, seed)])

    @torch.no_grad()
    def estimate(self, history: History) -> Result:
        X, Y = history.done.X, history.Y.reshape(-1, 1)
        result = partial(
            Result, X=X, Y=Y, name="Log evidence", method=f"{self.warp} warp", measure=self.measure
        )
        if len(X) <= self.measure.dim + 1 or not _varies(Y):
            mean = (Y.logsumexp(0) - math.log(max(len(Y), 1))) + math.log(self.measure.mass)
            infinite = torch.full_like(mean, math.inf)
            flag = "The values are too few or all equal, so the likelihood's scale is unknown."
            return result(_Unknown(mean, infinite), None, model_variance=infinite, flags=(flag,))
        fitter, scores = Fitter(self.records), Scores(self.measure)
        model = self._model(history, TUNING.thorough, fitter)
        tangent = model.tangent(self.measure, self.seed)
        depth = scores.posterior_depths(scores(X), Y[:, 0])
        parts = error_budget(model, tangent, scores, depth, self.seed)
        variance = torch.stack(list(parts.values())).square().sum(0, keepdim=True)
        spread = variance * (1 - 2 / TUNING.dof)
        return result(
            Distribution(Y.amax(0) + tangent.value, spread, dof=TUNING.dof),
            model,
            model_variance=parts["model"].square().reshape(1),
            flags=cautions(parts),
            diagnostics={"errors": {name: part.item() for name, part in parts.items()}},
            posterior=LogLikelihood(model, Y.max()),
            parameters=parameters(model, tangent, self.measure, self.seed),
            fits=tuple(fitter.fits),
        )

    def _noise(self, history: History) -> Tensor | None:
        """The ``n x 1`` known variances: those that were told, or else the common one."""
        if not self.Yvar:
            return history.Yvar
        told = torch.zeros_like(history.Y) if history.Yvar is None else history.Yvar
        return told.where(told > 0, self.Yvar)

    def _model(self, history: History, steps: int, fitter: Fitter | None = None) -> WarpedGP:
        X, Y, Yvar = history.done.X, history.Y, self._noise(history)
        if self.warp == "log":
            measure, noisy = self.measure, self.learn_noise
            return LogGP(X, Y, Yvar, measure=measure, learn_noise=noisy, steps=steps, fitter=fitter)
        ratios = (-depths(Y)).exp()
        Yvar = None if Yvar is None else Yvar * ratios.square()
        return SquareRootGP(X, ratios, Yvar, fitter=fitter)


def _varies(Y: Tensor) -> bool:
    return bool((Y[:1] != Y).any())


class _Unknown(Distribution):
    """No knowledge at all, around a centre that may be minus infinity."""

    def quantile(self, p: float) -> Tensor:
        return self.center if p == 0.5 else self.spread * (p - 0.5)
