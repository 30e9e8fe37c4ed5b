"""The measure of draws from Markov chains."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.measures.base import BATCHES, Measure, batch_error
from pn_torch.measures.composite import Mixture, Product
from pn_torch.measures.draws.chains import batch_labels, mixing, principal_axes
from pn_torch.measures.draws.density import Function, are_gradients, gradients
from pn_torch.measures.draws.edges import edges, is_box
from pn_torch.measures.draws.sites import Layout, layout_of, split
from pn_torch.measures.draws.stein import Stein, Weights
from pn_torch.measures.empirical import Empirical
from pn_torch.tensors import Array, check_finite, on_host

# A chain with fewer draws shows no autocorrelation, and such chains are read as one.
_SHORTEST = 8

# The jackknife of a quantile or a tail's mean is skewed, and needs this factor to cover 95%.
_ON_STEPS = 1.3

# A tail needs so many visits, unless it has this mass.
_VISITS, _NEAR_TAIL = 4.0, 0.049

# With the points, their sites, the cautions and the weights, these are a stored format.
_NUMBERS = "chains", "widening", "shortfall", "effective_size", "converged", "degree"

_UNUSED = "So the scores are not used, and the interval is that of the draws alone."


class Draws(Empirical):
    r"""A distribution that is known by draws, in one Markov chain or several.

    Every result under it includes the chains' own error. With ``log_prob`` or ``score``, Stein
    control variates remove most of that error, and cost no evaluation of f. They are weights on
    the draws, under which :math:`\Delta u + \nabla u \cdot \nabla \log p` sums to its true mean, 0,
    for polynomials u. Source: Mira, Solgi and Imparato (2013), *Zero Variance Markov Chain Monte
    Carlo for Bayesian Estimators*.

    Args:
        samples: ``n x d`` or ``chains x n x d`` draws in their order, without the warm-up. Or a
            table, or a dict of sites that are each ``[chains] x n x ...``, as Pyro and NumPyro
            return. A function to integrate gets the sites' entries as the columns of ``n x d``.
        log_prob: The log density of those same parameters, up to a constant. It maps ``n x d``
            points, or the dict of sites, to ``n`` values. Outside the support it returns minus
            infinity or NaN, or raises a ``ValueError``. It is differentiated by autograd, or else
            by differences.
        score: Its gradient: such a function, or its values, laid out as ``samples``.
        group_by_chain: Whether the first dimension counts chains. By default it does in an array of
            three dimensions, and in a dict whose sites all begin with ``chains x n``, chains < n.
        pointwise: Whether those functions take one point at a time.
        numpy: Whether they take NumPy arrays rather than tensors.

    Attributes:
        points: The ``N x d`` draws, chain after chain.
        rule_weights: The ``N`` weights of an average over them. Some may be negative.
        degree: That of the control variates' polynomials; 0 if there are none.
        effective_size: The number of independent draws that the slowest parameter is worth.
        converged: Whether the chains agree well enough to bound an expectation.
        cautions: What is wrong with the chains or the score. Results repeat them.

    Example:
        >>> samples = 1 + torch.randn(4, 500, 2, generator=torch.Generator().manual_seed(0))
        >>> draws = pn.Draws(samples, log_prob=lambda X: -(X - 1).square().sum(-1) / 2)
        >>> round(pn.integrate(lambda X: X.prod(-1), draws, budget=16).mean.item(), 3)
        1.0
    """

    @any_grad_mode
    def __init__(
        self,
        samples: Any,
        log_prob: Callable[[Any], Any] | None = None,
        score: Any = None,
        *,
        group_by_chain: bool | None = None,
        pointwise: bool = False,
        numpy: bool = False,
    ) -> None:
        layout = layout_of(samples, group_by_chain)
        if (count := int(np.prod(layout.leading))) < _SHORTEST * BATCHES // 2:
            raise ValueError(
                f"There are {count} draws, and their error takes {_SHORTEST * BATCHES // 2} to "
                "estimate. If the first dimension counts chains, pass group_by_chain=True. For the "
                "measure of just these points, use pn.Empirical."
            )
        super().__init__(check_finite(layout.flat(samples, "samples"), "samples"), None, True)
        self.names, self.shapes = layout.names, layout.sites
        self.chains = count // layout.leading[-1] if layout.leading[-1] >= _SHORTEST else 1
        X = on_host(self.points).reshape(self.chains, -1, self.dim)
        self.widening, self.effective_size, self.converged, caution = mixing(X, self.label)
        self.cautions: tuple[str, ...] = (caution,) * bool(caution)
        found = self._controls(layout, log_prob, score, pointwise, numpy)
        found = found or (Weights.equal(self._labels),) * 2
        self.degree, self.shortfall = found[0].degree, found[0].shortfall
        # For smooth statistics and for steps: the weights of all draws, then without each batch.
        self._rules = self.weights.new_tensor(np.stack([np.vstack(own[:2]) for own in found]))

    @classmethod
    def restored(cls, points: Tensor, shapes: list[Any], cautions: list[str], **own: Any) -> Draws:
        """From what :meth:`fields` gave, without the user's functions."""
        new = cls.__new__(cls)
        Empirical.__init__(new, points, None, True)
        new.shapes, new.cautions = tuple((k, tuple(s)) for k, s in shapes), tuple(cautions)
        vars(new).update({key: own[key] for key in _NUMBERS}, _rules=own["rules"])
        return new

    def fields(self) -> dict[str, Any]:
        """Its stored form."""
        own = {key: getattr(self, key) for key in ("points", "shapes", "cautions", *_NUMBERS)}
        return own | {"rules": self._rules}

    def __repr__(self) -> str:
        chains = f"{self.chains} chains of " * (self.chains > 1)
        controls = f", control variates of degree {self.degree}" * bool(self.degree)
        return f"Draws({chains}{len(self.points) // self.chains} in {self.dim}-D{controls})"

    def sites(self, X: Any) -> dict[str, Any]:
        """``... x d`` points as a dict like that of the samples, for a function of the sites."""
        if not self.shapes:
            raise ValueError("These draws did not come as a dict, so they have no sites.")
        return split(X, self.shapes)

    @property
    def _labels(self) -> Array:
        return batch_labels(self.chains, len(self.points) // self.chains)

    def _controls(
        self, layout: Layout, log_prob: Any, score: Any, *form: bool
    ) -> tuple[Weights, ...] | None:
        """The control variates' weights, if there is a score and the draws bear it out."""
        if log_prob is None and score is None:
            return None
        X = on_host(self.points)
        # Whole numbers are discrete parameters, in which a density has no gradient.
        moves = (X != X.round()).any(0) & (np.ptp(X, 0) > 0)
        distinct, places = self.points.detach().unique_consecutive(return_inverse=True, dim=0)
        density = None
        if log_prob is not None:
            density = Function(log_prob, "log_prob", layout, distinct, 1, *form)
        if callable(score):
            score = Function(score, "score", layout, distinct, self.dim, *form)
        scores = _scores(density, score, layout, distinct, places, moves)
        if not (moves.any() and self.converged):
            return None
        inside = density.is_finite if density else None
        limits, factor = edges(X, scores, moves, self.effective_size, inside)
        if inside and not is_box(X, limits, moves, inside):
            self.cautions += (
                "log_prob ends beside the draws, at a boundary that involves several parameters. "
                f"{_UNUSED} To use them, pass draws and a density in unconstrained parameters.",
            )
            return None
        stein = Stein(X, scores, limits, moves)
        if (sizes := stein.misfit(self.chains)) is not None:
            where = f" in {self.label(int(sizes.argmax()))}" if np.ptp(sizes) else ""
            self.cautions += (
                f"The score does not fit the draws{where}: its Stein identities fail by more than "
                f"chance. {_UNUSED} Check its sign, its parameters and any Jacobian, and that the "
                "sampler is exact and has converged.",
            )
            return None
        smooth, rough = stein.weights(self._labels, len(distinct))
        return smooth._replace(shortfall=smooth.shortfall * factor ** bool(smooth.degree)), rough

    @property
    def rule_weights(self) -> Tensor:
        return self.weights_for(smooth=True)

    def weights_for(self, smooth: bool) -> Tensor:
        """Those for a smooth statistic, or the gentler ones for a step, as a probability has."""
        return self._rules[int(not smooth), 0]

    def error_of(self, statistic: Callable[[Tensor], Tensor], smooth: bool = True) -> Tensor:
        """A ``k x BATCHES`` root of the error of a statistic of such weights, by the jackknife."""
        without = [statistic(weights).reshape(-1) for weights in self._rules[int(not smooth), 1:]]
        factor = (BATCHES - 1) * self.widening * (self.shortfall if smooth else _ON_STEPS)
        return factor * batch_error(torch.stack(without, -1), -1)

    def averages(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Those of ``k x N`` values and their errors: by either weights, and by equal ones."""
        for smooth in (True, False):
            yield values @ self.weights_for(smooth), self.error_of(values.matmul, smooth)
        without = values @ values.new_tensor(Weights.equal(self._labels).without).mT
        yield values.mean(-1), (BATCHES - 1) * self.widening * batch_error(without, -1)

    def _pseudo_values(self, without: Tensor) -> Tensor:
        """Weights whose sums vary as a batch's mean would, from those ``without`` that batch."""
        factor = (BATCHES - 1) * self.widening * self.shortfall
        return self.rule_weights + factor * (self.rule_weights - without)

    def batch_factors(self) -> Tensor:
        batches = self._pseudo_values(self._rules[0, 1:])
        return torch.cat([self.rule_weights[None], batches]) / self.weights

    def batch(self, index: int) -> Measure:
        """Draws come from that batch alone, and sums use the jackknife's pseudo-value."""
        if not self.sampling_error:
            return self
        new, without = copy.copy(self), self._rules[0, 1 + index]
        new.weights, new.sampling_error = (without == 0).double() / (without == 0).sum(), False
        new._rules = self._pseudo_values(without).expand(2, 1, -1)
        return new

    def check_tail(self, mass: float, name: str) -> None:
        """Refuse a quantity of a tail that the chains have hardly visited."""
        # A visit to a far tail is shorter than the autocorrelation, and longer than one draw.
        if mass < min(_VISITS / (len(self.points) * self.effective_size) ** 0.5, _NEAR_TAIL):
            raise ValueError(
                f"The {name} lies beyond what {len(self.points):,} draws can show, which are worth "
                f"{self.effective_size:,.0f} independent ones. Run the sampler for longer."
            )

    def reweighted(self, rows: slice | Tensor, weights: Tensor) -> Empirical:
        new = Empirical.__new__(Empirical)
        new.points, new.weights, new.sampling_error = self.points[rows], weights, False
        new.dim, new.names = self.dim, self.names
        return new

    def marginal(self, dims: Sequence[int]) -> Measure:
        new: Any = super().marginal(dims)
        new.shapes = self.shapes if list(dims) == list(range(self.dim)) else ()
        return new

    # The standard coordinates are uncorrelated, and as near to the user's as such can be.

    def _whitening(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the matrix that whitens, and its inverse."""
        if (known := vars(self).get("_frames")) is None or known[0] is not self.points:
            scales, roots, axes = principal_axes(X := on_host(self.points))
            roots = np.where(roots > 0, roots, 1.0)
            parts = (
                X.mean(0),
                axes / roots @ axes.T / scales[:, None],
                axes * roots @ axes.T * scales,
            )
            known = self._frames = _Cache((self.points, *map(self.weights.new_tensor, parts)))
        return known[1:]

    def standard(self) -> Measure:
        return self.moved(self.standardize(self.points))

    def standardize(self, X: Tensor) -> Tensor:
        center, forward, _ = self._whitening()
        return (X - center) @ forward

    def unstandardize(self, Z: Tensor) -> Tensor:
        center, _, back = self._whitening()
        return center + Z @ back


class _Cache(tuple):
    """Tensors that are no parameters of the measure, so that comparisons and copies pass them."""


def _scores(
    density: Function | None,
    score: Any,
    layout: Layout,
    distinct: Tensor,
    places: Tensor,
    moves: Array,
) -> Array:
    """The ``N x d`` scores of the draws ``distinct[places]``, which are 0 where nothing moves."""
    flags = torch.as_tensor(moves, device=distinct.device)
    if score is None:
        assert density is not None
        found = gradients(density, distinct, flags)[places]
    elif callable(score):
        with torch.enable_grad():  # it may itself differentiate
            found = score(distinct)[places]
    else:
        found = layout.flat(score, "score").to(distinct)
    if found.shape[1] != len(moves):
        raise ValueError(f"score has {found.shape[1]} columns, but the draws have {len(moves)}.")
    found = check_finite(found.detach().where(flags, 0.0), "The score")
    if density and score is not None and not are_gradients(found, density, distinct[places], flags):
        raise ValueError("score is not the gradient of log_prob. Pass only the one that is right.")
    return on_host(found)


def draws_in(measure: Measure) -> list[Draws]:
    """The parts of a measure that are :class:`Draws`."""
    if isinstance(measure, Product | Mixture):
        parts = measure.factors if isinstance(measure, Product) else measure.components
        return [found for part in parts for found in draws_in(part)]
    return [measure] if isinstance(measure, Draws) else []


def widening_of(measure: Measure) -> float:
    """The factor on an error from points that are sampled from each of a measure's batches."""
    return max((part.widening for part in draws_in(measure)), default=1.0)


def cautions_of(measure: Measure) -> tuple[str, ...]:
    """What is wrong with any chains or scores in a measure."""
    return tuple(dict.fromkeys(text for part in draws_in(measure) for text in part.cautions))
