"""The knowledge gradient of any quantity, with constraints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.sampling import MCSampler
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.design.acquisition.base import log_mean
from pn_torch.design.acquisition.space import in_order
from pn_torch.design.criteria.draws import Normals
from pn_torch.design.criteria.knowledge import log_feasible_rise, log_rise, log_rise_by_draws
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.inference.model import ModelPosterior
from pn_torch.measures import MeasureLike
from pn_torch.measures.labels import output_index
from pn_torch.methods.decisions.problem import Constraint, Goal, Problem
from pn_torch.methods.decisions.shortlist import Shortlist, scores_of
from pn_torch.models.integrated import split_inputs
from pn_torch.models.names import inputs_of, outputs_of, read_points
from pn_torch.models.view import training_data
from pn_torch.quantities import Quantity
from pn_torch.tensors import TINY, ArrayLike, as_count, as_points, join

# A new value is taken to leave this share of its variance, so that a repeat tells nothing.
_JITTER = 1e-6

# The candidates of a stage, for each decision.
_PER_DECISION = 6

# Candidates are scored in batches of about this many numbers.
_BATCH = 2**21


class Knowledge:
    """How new values of f would move the scores of a shortlist's decisions, and what that gains.

    Args:
        shortlist: The best decision and its challengers.
        count: How many of them to keep.
        normal: The draws of the new values.
        noise: For each score, the noise variance of a new value of its output.
    """

    @torch.no_grad()
    def __init__(
        self, shortlist: Shortlist, count: int, normal: Normals, noise: Sequence[Tensor]
    ) -> None:
        self.scores, self.normal, self.unit = shortlist.scores, normal, shortlist.unit
        self.decisions, self.lines, stddev = found = shortlist.finalists(count)
        self.targets = [score.at(own) for score, own in zip(self.scores, self.lines)]
        self.means, self.stddev = found.mean / self.unit[:, None], stddev / self.unit[:, None]
        self.means[0] -= shortlist.floor / self.unit[0]
        posteriors = [score.posterior for score in self.scores]
        self.noise = dict(zip(posteriors, noise))
        self.sources = [list(self.noise).index(own) for own in posteriors]

    def _moments(self, X: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """For ``[batch] x q x d`` points, each source's covariance and each score's with it."""
        flat, matrices, crosses = X.flatten(0, -2), [], []
        beliefs = [posterior.at(flat) for posterior in self.noise]
        for (posterior, noise), at in zip(self.noise.items(), beliefs):
            at = posterior.at(X) if X.ndim > 2 else at
            matrix = at.covariance(at, 0).nan_to_num(0, 0, 0)
            variances = at.stddev()[..., 0, :].square().nan_to_num(0, 0)
            own = variances * (1 + _JITTER) + noise + TINY**0.5
            matrices.append(matrix.diagonal_scatter(own, 0, -2, -1))
        for source, target, lines, unit in zip(self.sources, self.targets, self.lines, self.unit):
            cross = lines.summed(beliefs[source].covariance(target, 0).nan_to_num(0, 0, 0))
            crosses.append(cross.unflatten(0, X.shape[:-1]) / unit)
        return matrices, crosses

    def _log_rise(self, shifts: Tensor, stddev: Tensor) -> Tensor:
        """The ``[batch]`` log gains, from ``[batch] x G x q x D`` moves of the means."""
        q, means = shifts.shape[-2], self.means
        if len(means) == 1 and q == 1:
            return log_rise(means[0], shifts[..., 0, 0, :]) + self.unit[0].log()
        normal = self.normal(self.normal.count, q * len(self.noise), 0, means)
        if len(means) == 1:
            logs = log_rise_by_draws(means[0], shifts[..., 0, :, :], normal)
        else:
            logs = log_feasible_rise(means, stddev, shifts, normal, self.sources)
        return log_mean(logs) + self.unit[0].log()

    def __call__(self, X: Tensor) -> Tensor:
        """The logarithm of the gain from each of ``b x q x d`` sets of points."""
        size = len(self.scores) * len(self.decisions) * max(8 * self.normal.count, 64 * X.shape[1])
        if len(X) > (step := max(_BATCH // size, 1)):
            return torch.cat(list(map(self, X.split(step))))
        matrices, crosses = self._moments(X)
        roots = [cholesky(matrix, tries=MAX_TRIES) for matrix in matrices]
        shifts = [solve_triangular(roots[s], cross) for s, cross in zip(self.sources, crosses)]
        return self._log_rise(torch.stack(shifts, -3), self.stddev)

    @torch.no_grad()
    def greedy(self, taken: Tensor, pending: Tensor, count: int) -> Tensor:
        """Up to ``count`` new nodes, each the best once those before it count as observed."""
        each = -(-_PER_DECISION // len(self.lines))
        pool = torch.cat([own.nodes[:, :each].flatten(0, 1) for own in self.lines])
        X = torch.cat([pending, pool[is_new(pool, taken)]])
        matrices, crosses = self._moments(X)
        floors = [_JITTER * matrix.diagonal() for matrix in matrices]
        variances, chosen = self.stddev.square(), list[int]()
        while len(chosen) < min(len(pending) + count, len(X)):
            roots = [m.diagonal().maximum(floor).sqrt() for m, floor in zip(matrices, floors)]
            shifts = torch.stack([c / roots[s][:, None] for s, c in zip(self.sources, crosses)], 1)
            i = len(chosen)
            if i >= len(pending):
                gains = self._log_rise(shifts.unsqueeze(-2), variances.sqrt())
                gains[chosen] = -torch.inf
                i = int(gains.nan_to_num(-torch.inf, neginf=-torch.inf).argmax())
            chosen.append(i)
            columns = [matrix[i] / root[i] for matrix, root in zip(matrices, roots)]
            matrices = [m.addr(c, c, alpha=-1) for m, c in zip(matrices, columns)]
            crosses = [
                c.addr(columns[s], own, alpha=-1)
                for s, c, own in zip(self.sources, crosses, shifts[i])
            ]
            variances = (variances - shifts[i].square()).maximum(1e-2 * variances)
        return X[chosen[len(pending) :]]


class qQuantityKnowledgeGradient(AcquisitionFunction):
    r"""Where to evaluate f next, to find the x with the best quantity of f(x, w) or f(x + w).

    ``acqf(X)`` is log KG of ``batch x q x d`` inputs of f together with ``X_pending``: the expected
    rise in the worth of the best decision, which is the fall in its Bayes risk.

    .. math:: \mathrm{KG}(X) = E_y \max_x u(x \mid y) - \max_x u(x).

    The worth u is the quantity g(x), to first order in f. With constraints it is g(x), less about
    its least value, times the chance that all hold. The maximum runs over :attr:`decisions`.
    For a plain mean, :class:`qIntegratedKnowledgeGradient` has exact integrals, and takes costs.

    Args:
        model: One model of f, with any number of outputs. It is read once, and its outputs count
            as independent.
        measure: The distribution of w.
        bounds: ``2 x len(x)`` bounds of x, or another form that :func:`maximize` takes.
        quantity: One of :mod:`pn_torch.quantities`; the mean by default.
        X_pending: ``n x d`` points whose values are on their way.
        output: The index or the name of the output that the quantity is of.
        maximize: Whether a larger quantity is better.
        constraints: Any :class:`Constraint` on the model's outputs.
        perturb: Whether the model's inputs are x + w.
        dims: Otherwise, the inputs that w occupies; by default the last.
        noise: The noise variance of a new value of any output. By default the model's own.
        num_decisions: The most rows of :attr:`decisions`.
        sampler: Gives the kind, the number and the seed of the draws; 128 Sobol points by default.
        seed: Fixes :attr:`decisions`, and the points that stand for w.

    Attributes:
        best: The decision to take now, ``1 x len(x)``.
        decisions: ``best``, and challengers that are drawn by their expected gain on it.
        space: A measure whose ``bounds`` hold the inputs of f that are worth a search.

    Example:
        >>> square, w = pn.Uniform([0, 0], [1, 1]), pn.Uniform(0, 1)
        >>> X = square.sample(24, seed=0, method="sobol")
        >>> model = pn.FunctionalGP(X, -((X[:, 0] - X[:, 1] ** 2) ** 2))
        >>> worst = pn.quantities.ExpectedShortfall(0.05)
        >>> acqf = pn.qQuantityKnowledgeGradient(model, w, [[0], [1]], worst)
        >>> round(acqf.best.item(), 1), acqf(X[:3, None] + 0.01).shape
        (0.5, torch.Size([3]))
    """

    _log = True

    @any_grad_mode
    def __init__(
        self,
        model: Any,
        measure: MeasureLike,
        bounds: Any,
        quantity: Quantity | None = None,
        X_pending: ArrayLike = None,
        *,
        output: int | str = 0,
        maximize: bool = True,
        constraints: Constraint | Sequence[Constraint] = (),
        perturb: bool = False,
        dims: Sequence[int] | None = None,
        noise: float | None = None,
        num_decisions: int = 48,
        sampler: MCSampler | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(model)
        count, seed = as_count(num_decisions, "num_decisions", 2), as_count(seed, "seed")
        objective = Goal(quantity, output, 1 if maximize else -1)  # type: ignore[arg-type]
        problem, posterior = (
            Problem.of(bounds, measure, objective, constraints, perturb),
            ModelPosterior(model),
        )
        own = posterior.process.noise.detach()
        if noise is not None and not noise >= 0:
            raise ValueError(f"noise is a variance, which cannot be negative, but is {noise}.")
        variances = own if noise is None else torch.full_like(own, noise)
        self._problem = problem = _placed(problem, dims, posterior.dim, inputs_of(model)).to(
            own.device
        )
        X = training_data(model)[0]
        known = X is not None and X.shape[1:] == (problem.dim,)
        X = X.detach() if known and X is not None else problem.space.sample(32, seed, "sobol")
        with torch.no_grad():
            if not posterior.at(X[:1]).stddev().isfinite().all():
                raise ValueError("The data do not determine the model's unknown mean. Add some.")
            names = outputs_of(model)
            scores = scores_of(problem, posterior, X, posterior.mean(X), names, seed)
            shortlist = Shortlist(scores, X, seed)
        noises = [
            variances[output_index(goal.output, names, len(own))]
            * (goal.quantity.transform is None)
            for goal in problem.goals
        ]
        self._knowledge = Knowledge(shortlist, count, Normals(sampler, 128), noises)
        self.best, self.decisions = shortlist.best, self._knowledge.decisions
        self.space = problem.space
        self.set_X_pending(X_pending)

    def _points(self, X: ArrayLike, name: str) -> Tensor:
        return as_points(read_points(self.model, X, name), name, self._problem.dim).to(
            self.best.device
        )

    def set_X_pending(self, X_pending: ArrayLike = None) -> None:
        """Set the ``n x d`` points that count as observed, though their values are not known."""
        self.X_pending = (
            None if X_pending is None else self._points(X_pending, "X_pending").detach()
        )

    def forward(self, X: ArrayLike) -> Tensor:
        """The ``batch`` values of ``batch x q x d`` candidates. Larger is better."""
        X = self._points(X, "X")
        X = X if self.X_pending is None else join([self.X_pending.to(X), X], -2)
        return self._knowledge(X.reshape(-1, *X.shape[-2:])).view(X.shape[:-2] or 1)


def _placed(problem: Problem, dims: Sequence[int] | None, dim: int, names: Any) -> Problem:
    """The problem for a model with ``dim`` inputs, of which w occupies ``dims``."""
    if dim != problem.dim:
        raise ValueError(
            f"The model has {dim} inputs, but the bounds and the measure give f {problem.dim}."
        )
    if problem.dims is None:
        if dims is not None:
            raise ValueError("With perturb=True the noise is added to every input, so omit dims.")
        own = in_order(problem.choices, names)
        return replace(problem, choices=own, measure=in_order(problem.measure, own.names))
    if dims is None and names and set(problem.measure.names or [None]) <= set(names):
        dims = [names.index(name) for name in problem.measure.names or ()]
    dims, kept = split_inputs(problem.dims if dims is None else dims, problem.measure, dim, names)
    return replace(
        problem, choices=in_order(problem.choices, names and [names[i] for i in kept]), dims=dims
    )
