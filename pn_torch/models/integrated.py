"""A model with some of its inputs integrated out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Atom, Evaluation, Term
from pn_torch.gp.combination import Combination, Member
from pn_torch.gp.process import Process
from pn_torch.gp.smoothed import Smoothed
from pn_torch.measures import Empirical, Measure, MeasureLike, Product, as_measure
from pn_torch.measures.labels import Names, permutation
from pn_torch.measures.tables import point_labels
from pn_torch.models.access import batch_shape_of
from pn_torch.models.base import FrozenModel, ProcessModel
from pn_torch.models.names import inputs_of, outputs_of
from pn_torch.models.view import as_process, default_observe, region_of
from pn_torch.tensors import ArrayLike, as_points

# Where an integral over w would cost as much as many values, this many points stand for w, or
# twice as many in several dimensions. A finite w of up to `_MOST_POINTS` is summed exactly.
_RULE, _MOST_POINTS = 32, 128

# The points for the mean under input noise.
_FINE = 512


def split_inputs(
    dims: Sequence[int], measure: Measure, dim: int, names: Names
) -> tuple[tuple[int, ...], list[int]]:
    """The inputs ``dims`` that ``measure`` covers, counted from 0, and the others among ``dim``.

    If the inputs have ``names``, and the measure too, the first are in the order of the measure's.
    """
    covered = tuple(int(i) + dim * (i < 0) for i in dims)
    kept = [i for i in range(dim) if i not in covered]
    if len(covered) != measure.dim or len(kept) != dim - measure.dim:
        raise ValueError(
            f"dims must name {measure.dim} different inputs out of {dim}, but is {dims}."
        )
    if names and measure.names and len(names) == dim:
        own = [names[i] for i in covered]
        order = permutation(own, measure.names, f"At dims={list(dims)}, the model", "input")
        covered = tuple(covered[i] for i in order)
    return covered, kept


def cheap_rule(measure: Measure, method: Method, seed: int = 0) -> Measure:
    """The normalised ``measure``, or a few points in its place if its own rule is a long sum."""
    if isinstance(measure, Empirical):
        if len(measure.points) <= _MOST_POINTS:
            return Empirical(measure.points, measure.weights)
        return Empirical(measure.sample(_MOST_POINTS, seed, "sobol"))
    if method in (Method.CLOSED_FORM, Method.LINE_RULE):
        return measure.normalized()
    return Empirical(measure.sample(_RULE * min(measure.dim, 2), seed, "sobol"))


class IntegratedModel(ProcessModel):
    """g(x) = the integral of f(x, w) over w, as a BoTorch model of the remaining inputs x.

    With ``perturb=True`` it is that of f(x + w), for noise in the inputs themselves. That is a sum
    over 512 Sobol points for the mean, and 32 or 64 for covariances; a short finite w is exact.

    Any acquisition function that reads a posterior can then maximise an expectation. The model
    holds the posterior of ``model`` as it is now; build a new one after refitting.

    Args:
        model: A model of f that :func:`~pn_torch.integrate_model` accepts.
        measure: The distribution of w.
        dims: The inputs of ``model`` that w occupies, in the order of the measure's coordinates.
        dim: The number of inputs of ``model``. It is needed only for a model that keeps no data.
        perturb: Whether w is added to the inputs. It then has as many, and ``dims`` is omitted.

    Example:
        >>> X = pn.Uniform([0, 0], [1, 1]).sample(32, seed=0, method="sobol")
        >>> model = pn.FunctionalGP(X, X[:, 0] * X[:, 1])
        >>> expectation = pn.IntegratedModel(model, pn.Uniform(0, 1), dims=[1])
        >>> round(expectation.posterior(torch.tensor([[0.5]])).mean.item(), 2)
        0.25
    """

    def __init__(
        self,
        model: Any,
        measure: MeasureLike,
        dims: Sequence[int] | None = None,
        *,
        dim: int | None = None,
        perturb: bool = False,
    ) -> None:
        super().__init__()
        process, self.measure = as_process(model, dim), as_measure(measure)
        names, self.perturb = inputs_of(model), perturb
        if perturb != (dims is None):
            raise ValueError(
                "Give either dims, the inputs that w occupies, or perturb=True to add w to all."
            )
        if dims is None:
            if self.measure.dim != process.dim:
                raise ValueError(
                    f"With perturb=True the noise needs the model's {process.dim} inputs, but the "
                    f"measure has {self.measure.dim}. In pn.Product, 0 stands for no noise."
                )
            order = split_inputs(range(process.dim), self.measure, process.dim, names)[0]
            self.dims, self._kept = tuple[int, ...](), list(range(process.dim))
            own = self.measure.normalized().to(process.noise.device)
            coarse: Any = cheap_rule(own, Method.DISCRETIZED)
            whole = isinstance(own, Empirical) and len(own.points) <= _FINE
            fine: Any = own if whole else Empirical(own.sample(_FINE, 0, "sobol"))
            columns = sorted(self._kept, key=order.__getitem__)
            self._rules = [Empirical(r.points[:, columns], r.weights) for r in (fine, coarse)]
        else:
            self.dims, self._kept = split_inputs(dims, self.measure, process.dim, names)
        if not self._kept:
            raise ValueError("No input would remain; use integrate_model for the whole integral.")
        self._is_ensemble = is_ensemble(model)
        parts = batch_shape_of(model), default_observe(model), region_of(model)
        self._full = FrozenModel(process, *parts, self._is_ensemble)
        self._full.input_names = names
        self.input_names = names and tuple(names[i] for i in self._kept)
        self.output_names = self._full.output_names = outputs_of(model)

    @property
    def batch_shape(self) -> torch.Size:
        return self._full.batch_shape

    def region(self) -> Tensor:
        return self._full.region()[:, self._kept]

    def _reader(self, X: ArrayLike) -> ProcessModel:
        """The model of f if ``X`` is a table that has a column of w, and otherwise this one."""
        own = set(self._full.input_names or ()) - set(self.input_names or ())
        return self._full if own & set(point_labels(X) or ()) else self

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> ProcessModel:
        """The model of g after values of f at points (x, w), or of g itself at points x.

        With ``perturb`` they are always values of f.
        """
        X, Y, noise = self._reader(X)._read_data(X, Y, noise)
        if as_points(X).shape[-1] == len(self._kept) and not self.perturb:
            return super().condition_on_observations(X, Y, noise)
        return self._of(self._full.condition_on_observations(X, Y, noise))

    def fantasize(self, X: Tensor, *args: Any, **kwargs: Any) -> ProcessModel:
        """Models of g after draws of the values of f at points (x, w), or of g at points x."""
        X = as_points(self._reader(X)._read_points(X))
        if X.shape[-1] == len(self._kept) and not self.perturb:
            return super().fantasize(X, *args, **kwargs)
        return self._of(self._full.fantasize(X, *args, **kwargs))

    def _of(self, model: ProcessModel) -> IntegratedModel:
        return IntegratedModel(model, self.measure, self.dims or None, perturb=self.perturb)

    def for_draws(self) -> tuple[Process, int]:
        if self.perturb:
            return self.process(), len(self._rules[1].points)
        rule = cheap_rule(self.measure, self.process()(Evaluation(self.region()[:1])).method)
        return self._over(rule), len(rule.points) if isinstance(rule, Empirical) else 1

    def _lift(self, measure: Measure, term: Term) -> Term:
        atom, dim = term.atom, len(self._kept) + len(self.dims)
        X = atom.X.new_zeros(*atom.X.shape[:-1], dim)
        X[..., self._kept] = atom.X
        orders = dict(zip(self._kept, atom.order))
        lifted = Atom(
            X,
            tuple(orders.get(i, 0) for i in range(dim)),
            Product(measure, atom.measure) if atom.measure else measure,
            self.dims + tuple(self._kept[i] for i in atom.dims),
        )
        return Term(lifted, term.output, term.coefficient * self.measure.mass)

    def _weighed(self, term: Term) -> Term:
        return Term(term.atom, term.output, term.coefficient * self.measure.mass)

    def process(self) -> Process:
        """The posterior of g."""
        return self._process

    @cached_property
    def _process(self) -> Process:
        if self.perturb:
            own = Smoothed(self._full.process(), *self._rules)
            return Combination([Member(own, self._weighed)], own.dim, own.noise)
        return self._over(self.measure.normalized())

    def _over(self, measure: Measure) -> Process:
        full = self._full.process()
        return Combination(
            [Member(full, partial(self._lift, measure))], len(self._kept), full.noise
        )
