"""The knowledge gradient of an expectation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from botorch.sampling import MCSampler
from torch import Tensor

from pn_torch.design.acquisition.base import DesignAcquisition, log_mean
from pn_torch.design.acquisition.decisions import best_decision, challengers
from pn_torch.design.acquisition.space import as_space, in_order, nearest
from pn_torch.design.criteria.draws import Normals
from pn_torch.design.criteria.estimate import REPLICATES, Estimate
from pn_torch.design.criteria.forecast import Forecast
from pn_torch.design.criteria.knowledge import log_rise, log_rise_by_draws
from pn_torch.functionals import Functional, Integral
from pn_torch.gp.process import Process
from pn_torch.measures import Measure, MeasureLike, Product, as_measure
from pn_torch.models.integrated import cheap_rule, split_inputs
from pn_torch.models.names import inputs_of
from pn_torch.models.view import training_data
from pn_torch.tensors import ArrayLike, as_count, join, map_tensors


class qIntegratedKnowledgeGradient(DesignAcquisition):
    r"""Where to evaluate f(x, w) next, to find the x with the best g(x) = E f(x, w) over w.

    The Bayes risk of that decision is E max g - max E g. Evaluating the points ``X`` lowers it by
    the expected rise of the best posterior mean,

    .. math:: \mathrm{KG}(X) = E_y \max_x E[g(x) \mid y] - \max_x E[g(x)].

    ``acqf(X)`` is log KG of ``batch x q x d`` points (x, w) together with ``X_pending``, and
    ``criterion(X)`` is -KG. With a cost model, ``acqf(X)`` is log(what ``X`` adds) - log(cost).
    The maximum runs over :attr:`decisions` and the points' own x. It is exact for one observation,
    and an average over fixed draws for more. Source: Toscano-Palmerin and Frazier (2022),
    *Bayesian Optimization with Expensive Integrands*.

    Args:
        model: A model of f that :func:`~pn_torch.integrate_model` accepts. It is read once.
        measure: The distribution of w, continuous or finite.
        dims: The inputs that w occupies, in the order of the measure's coordinates.
        bounds: ``2 x (d - len(dims))`` bounds of x, or a measure on whose support x lies, such as
            ``pn.Empirical(options)``.
        X_pending: ``n x d`` points whose values are on their way.
        cost_model: A BoTorch cost model, or a function from points to one positive cost each.
        noise: The noise variance of a new value, or a function from points to ``[batch] x q``
            variances. By default the model's own.
        maximize: Whether a larger g is better.
        output: The output that is f, if the model has several.
        num_decisions: The most rows of :attr:`decisions`.
        sampler: Gives the kind, the number and the seed of the draws; 512 Sobol points by default.
        seed: Fixes :attr:`decisions`.

    Attributes:
        best: The decision to take now, ``1 x (d - len(dims))``: it has the best posterior mean.
        decisions: ``best``, and challengers that are drawn by their expected gain on it.

    Example:
        >>> square, w = pn.Uniform([0, 0], [1, 1]), pn.Uniform(0, 1)
        >>> X = square.sample(24, seed=0, method="sobol")
        >>> model = pn.FunctionalGP(X, -((X[:, 0] - X[:, 1] ** 2) ** 2))
        >>> acqf = pn.qIntegratedKnowledgeGradient(model, w, dims=[1], bounds=[[0], [1]])
        >>> round(acqf.best.item(), 1), pn.optimal_design(acqf, acqf.space, 2).shape
        (0.3, torch.Size([2, 2]))
    """

    resolution = 1e-3

    def __init__(
        self,
        model: Any,
        measure: MeasureLike,
        dims: Sequence[int],
        bounds: MeasureLike | ArrayLike,
        X_pending: ArrayLike = None,
        cost_model: Callable[[Tensor], Tensor] | None = None,
        *,
        noise: float | Callable[[Tensor], Tensor] | None = None,
        maximize: bool = True,
        output: int | None = None,
        num_decisions: int = 96,
        sampler: MCSampler | None = None,
        seed: int = 0,
    ) -> None:
        self.measure = map_tensors(as_measure(measure), Tensor.detach)
        self._choices = map_tensors(as_space(bounds), Tensor.detach)
        dim, names = self.measure.dim + self._choices.dim, inputs_of(model)
        self.dims, self._kept = split_inputs(dims, self.measure, dim, names)
        self._names = names if names and len(names) == dim else None
        self._choices = in_order(
            self._choices, self._names and [self._names[i] for i in self._kept]
        )
        self._output, self._sign = output, 1.0 if maximize else -1.0
        self._count, self._seed = (
            as_count(num_decisions, "num_decisions", 2),
            as_count(seed, "seed"),
        )
        self._normal = Normals(sampler, default_size=512)
        everything = self._expectation(self.measure, self._choices.bounds[:1])
        super().__init__(model, everything, None, None, X_pending, cost_model, noise=noise)

    def _expectation(self, measure: Measure, x: Tensor) -> Functional:
        """g, or -g if it is to be small, at ``[batch] x n`` decisions."""
        integral = Integral(measure, self._output, self.dims, at=x)
        return integral if self._sign > 0 else -integral

    def _target(self, process: Process, target: Functional) -> Functional:
        device = process.noise.device
        self.measure, self._choices = self.measure.to(device), self._choices.to(device)
        probe = process(target)
        if probe.mean.shape != (1,):
            raise ValueError(
                f"The knowledge gradient needs one model of one output, but this one gives means "
                f"of shape {tuple(probe.mean.shape)}. With several outputs, name one as `output`."
            )
        if probe.variance.isinf().any():
            raise ValueError("The data do not determine the model's unknown mean. Add some.")
        self._rule = cheap_rule(self.measure, probe.method, self._seed)
        nodes = training_data(self.model)[0]
        fits = nodes is not None and nodes.shape[1:] == (process.dim,)
        known = (
            nodes[:, self._kept].detach() if fits and nodes is not None else self._choices.bounds
        )
        self.best = best_decision(
            lambda x: process(self._expectation(self.measure, x)), self._choices, known, self._seed
        )
        others = challengers(
            lambda x: process(self._expectation(self._rule, x)),
            self._choices,
            self.best,
            self._count - 1,
            self._seed,
        )
        if not len(others):
            raise ValueError("bounds allow only one decision, so there is nothing to learn.")
        self.decisions = torch.cat([self.best, others])
        return self._expectation(self._rule, self.decisions)

    @property
    def space(self) -> Measure:
        """The points (x, w) with x in its bounds and w on its support, for ``optimal_design``."""
        order = np.argsort([*self._kept, *self.dims]).tolist()
        space = Product(self._choices, self.measure.normalized()).marginal(order)
        return space.named(self._names or space.names)

    def suggestions(self, count: int, seed: int) -> Tensor:
        X = self.best.new_empty(count, len(self._kept) + len(self.dims))
        X[:, self._kept] = self.decisions[
            torch.arange(count, device=X.device) % len(self.decisions)
        ]
        X[:, self.dims] = self.measure.sample(count, seed + 1, "sobol")
        return X

    def _draws_held(self) -> int:
        return len(self.decisions)

    def _lines(self, forecast: Forecast) -> tuple[Tensor, list[Tensor]]:
        """The means of g at the decisions and the points' own x, and how each forecast moves them.

        The moves are ``[batch] x k x t``: first for the pending points, if there are any.
        """
        planned = forecast.belief.planned
        forecasts = [forecast] if planned is None else [planned, forecast]
        points = [next(f.process.observed.functional.terms()).atom.X for f in forecasts]
        x = join(points, -2)[..., self._kept]
        x = nearest(self._choices, x.flatten(end_dim=-2)).view_as(x)
        own = self._present.process(self._expectation(self._rule, x))
        means, shifts = join([self._present.target.mean, own.mean], -1, 1), []
        for step in forecasts:
            own = moved = step.process.update(own)
            shifts.append(join([step.projection.explained, moved.projection.explained], -1))
        return means, shifts

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        """The logarithm of the rise, which here is to be large."""
        means, (*pending, new) = self._lines(forecast)
        unit = self._present.scale.mean().sqrt()
        means, shifts = (means - means[..., :1]) / unit, join([*pending, new], -2) / unit
        if (count := shifts.shape[-2]) <= 1:
            return (log_rise(means, shifts.sum(-2)) + unit.log()).unsqueeze(0)
        normal = self._normal(self._normal.count, count, 0, means)
        free = 0 if self.cost_model is None else count - new.shape[-2]
        return log_rise_by_draws(means, shifts, normal, free) + unit.log()

    def batch_size(self, X: Tensor) -> int:
        several = len(X) > 1 or self.belief.planned is not None
        draws = REPLICATES * self._normal.count if several else 0
        return max(
            1, super().batch_size(X) * len(self.decisions) // max(len(self.decisions), draws)
        )

    def _value(self, X: Tensor) -> Tensor:
        value = log_mean(self._evaluate(X)[0])
        return value if self.cost_model is None else value - self.cost(X).sum(-1).log()

    def estimate(self, X: ArrayLike) -> Estimate:
        return Estimate(-self._evaluate(self._points(X))[0].exp())
