"""The design criteria by Monte Carlo, for any model that can be simulated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from pn_torch.design.criteria.estimate import REPLICATES, Estimate
from pn_torch.design.criteria.problem import DesignProblem, Utility
from pn_torch.losses import LossLike, as_loss, as_quantity
from pn_torch.measures import MeasureLike, as_measure
from pn_torch.measures.base import unit_points
from pn_torch.seeding import seeded
from pn_torch.tensors import as_count, as_points, as_tensor

# The prior's draws grow until a posterior rests on this many of them, in effect.
_ENOUGH, _TOO_FEW, _MAX_DRAWS = 20, 4, 2**16

# Likelihoods are computed this many at a time.
_CHUNK = 2**21


class _Posteriors(NamedTuple):
    """The posteriors after ``K`` outcomes, as weights on ``M`` draws from the prior.

    Attributes:
        truth: ``K x t``, the quantity in the state that gave each outcome.
        own: The ``K`` log likelihoods of those states.
        draws: ``M x t``, the quantity in each draw.
        logits: The ``K x M`` log likelihoods of the draws.
    """

    truth: Tensor
    own: Tensor
    draws: Tensor
    logits: Tensor


class SimulatedProblem(DesignProblem[Estimate]):
    """A design problem given by a prior sampler, a likelihood and a loss.

    Outcomes are simulated from fixed draws, so a criterion is a deterministic function of the
    experiment, and the difference of two estimates is a paired comparison. Each posterior is the
    prior's draws weighted by the likelihood. Their number grows as far as the posterior's width
    demands, and Richardson extrapolation removes the leading bias.

    Args:
        prior: A measure or a distribution, or a function from ``n`` to ``n x k`` draws.
        likelihood: Maps ``n x k`` states and an experiment to the torch distribution of the
            outcomes, with one row for each state; or to the outcomes, if there is no noise.
        loss: The loss between two values of the quantity; squared error by default.
        quantity: Maps ``... x k`` states to what the loss compares. By default the states.
        posterior: Maps ``n`` outcomes and the experiment to the torch distribution of the quantity,
            if that is known. It is needed for continuous outcomes without noise.
        outer: The number of simulated outcomes.
        inner: The least number of draws that stand for one posterior.
        seed: Fixes the draws.

    Example:
        >>> normal = torch.distributions.Normal
        >>> problem = pn.SimulatedProblem(pn.Gaussian(0, 1), lambda x, e: normal(e * x, 1.0))
        >>> round(problem.bayes_risk(2.0).mean.item(), 2)  # 1 / (1 + e^2)
        0.2
    """

    def __init__(
        self,
        prior: MeasureLike | Callable[[int], Any],
        likelihood: Callable[[Tensor, Any], Distribution | Tensor],
        loss: LossLike | None = None,
        quantity: Callable[[Tensor], Tensor] | None = None,
        posterior: Callable[[Tensor, Any], Distribution] | None = None,
        *,
        outer: int = 2048,
        inner: int = 512,
        seed: int = 0,
    ) -> None:
        if isinstance(prior, Distribution) and prior.event_shape:
            self.prior: Any = lambda n: prior.sample((n,)).reshape(n, -1)
        else:
            self.prior = prior if callable(prior) else as_measure(prior)
        self.likelihood, self.loss = likelihood, as_loss(loss)
        self.quantity, self.posterior = quantity, posterior
        self.count = math.ceil(as_count(outer, "outer", REPLICATES) / REPLICATES)
        self.inner, self.seed = as_count(inner, "inner", 2), as_count(seed, "seed")
        self._draws: dict[tuple[int, int], Tensor] = {}

    def bayes_risk(self, experiment: Any) -> Estimate:
        def risk(draws: Tensor, weights: Tensor) -> Tensor:
            return self.loss.expected(draws, weights, self.loss.bayes_act(draws, weights))

        if self.posterior is not None:
            return self._each(lambda i: risk(*self._known(experiment, i)[:2]))
        return self._weighted(experiment, lambda p: risk(p.draws, p.logits.softmax(-1)))

    def bpn(self, experiment: Any) -> Estimate:
        def known(replicate: int) -> Tensor:
            draws, weights, exact = self._known(experiment, replicate)
            if not exact:
                return self.loss(draws, draws.roll(1, -2)).mean(-1)
            pairs = self.loss(draws.unsqueeze(-2), draws.unsqueeze(-3))
            return (weights.unsqueeze(-1) * pairs * weights.unsqueeze(-2)).sum((-2, -1))

        def weighted(p: _Posteriors) -> Tensor:
            return (self.loss(p.truth.unsqueeze(-2), p.draws) * p.logits.softmax(-1)).sum(-1)

        return self._each(known) if self.posterior else self._weighted(experiment, weighted)

    def information_gain(self, experiment: Any) -> Estimate:
        def gain(p: _Posteriors) -> Tensor:
            return p.own - p.logits.logsumexp(-1) + math.log(len(p.draws))

        return self._weighted(experiment, gain)

    def bed(self, experiment: Any, utility: Utility) -> Estimate:
        """-E u(e, x, y) (Equation 7). ``x`` holds ``n`` states and ``y`` their outcomes."""

        def values(replicate: int) -> Tensor:
            x, y = self._simulate(experiment, replicate)
            utilities = as_tensor(utility(experiment, x, y), "The utility")
            if utilities.numel() != len(x):
                raise ValueError("A utility must give one number for each row of x and y.")
            return -utilities

        return self._each(values)

    def _each(self, values: Callable[[int], Tensor]) -> Estimate:
        replicates = torch.stack([values(i).mean() for i in range(REPLICATES)])
        if replicates.isnan().any():
            raise ValueError("The criterion is NaN; check the likelihood and the loss or utility.")
        return Estimate(replicates)

    def _stream(self, replicate: int, purpose: int) -> int:
        return (self.seed * REPLICATES + replicate) * 4 + purpose

    def _states(self, replicate: int, n: int) -> Tensor:
        """``n x k`` fixed draws from the prior."""
        if (replicate, n) not in self._draws:
            seed = self._stream(replicate, 0)
            with _seeded(seed):
                x = self.prior(n) if callable(self.prior) else self.prior.sample(n, seed, "sobol")
            x = as_points(x, "The prior's draws").detach()
            if x.shape[:-1] != (n,):
                raise ValueError(f"prior({n}) must be {n} x k, but has shape {tuple(x.shape)}.")
            self._draws[replicate, n] = x
        return self._draws[replicate, n]

    def _outcomes(self, x: Tensor, experiment: Any) -> Any:
        law = self.likelihood(x, experiment)
        while isinstance(law, Independent):
            law = law.base_dist
        shape = law.batch_shape if isinstance(law, Distribution) else getattr(law, "shape", ())
        if shape[:1] != (len(x),):
            raise ValueError(
                "likelihood must return a torch distribution or a tensor with one row for each of "
                f"the {len(x)} states, but returned {type(law).__name__} of shape {tuple(shape)}."
            )
        return law

    def _simulate(self, experiment: Any, replicate: int, n: int = 0) -> tuple[Tensor, Tensor]:
        """The first of ``n`` states, and an outcome for each."""
        x = self._states(replicate, max(n, self.count))[: self.count]
        law = self._outcomes(x, experiment)
        if not isinstance(law, Distribution):
            return x, law
        if law.has_rsample and not law.event_shape and not callable(self.prior):
            # Further coordinates of the states' own Sobol sequence keep the pairs even.
            key, dim = (replicate, -law.batch_shape.numel()), self.prior.unit_dim
            if key not in self._draws:
                size, seed = law.batch_shape[1:].numel(), self._stream(replicate, 1)
                self._draws[key] = unit_points(len(x), dim + size, seed, "sobol")[:, dim:].to(x)
            with suppress(NotImplementedError):
                return x, law.icdf(self._draws[key].reshape(law.batch_shape))
        with _seeded(self._stream(replicate, 2)):
            return x, law.rsample() if law.has_rsample else law.sample()

    def _known(self, experiment: Any, replicate: int) -> tuple[Tensor, Tensor, bool]:
        """``K x J x t`` values and ``K x J`` weights from ``posterior``; whether they are exact."""
        assert self.posterior is not None
        x, y = self._simulate(experiment, replicate)
        law = self.posterior(y, experiment)
        if not isinstance(law, Distribution) or law.batch_shape[:1] != (len(x),):
            raise ValueError("posterior must return a torch distribution with a row per outcome.")
        if exact := law.has_enumerate_support and law.batch_shape.numel() == len(x):
            draws = law.enumerate_support()
            weights = law.log_prob(draws).exp().reshape(len(draws), -1).mT
        else:
            with _seeded(self._stream(replicate, 3)):
                draws = (law.rsample if law.has_rsample else law.sample)((self.inner,))
            weights = x.new_full((len(x), self.inner), 1 / self.inner)
        return draws.reshape(len(draws), len(x), -1).transpose(0, 1).to(x), weights.to(x), exact

    def _posteriors(self, experiment: Any, replicate: int, n: int) -> Iterator[_Posteriors]:
        """The posteriors on ``n`` draws, which include the true states, in chunks of outcomes."""
        states, (_, y) = self._states(replicate, n), self._simulate(experiment, replicate, n)
        law = self._outcomes(states, experiment)
        draws = as_quantity(self.quantity, states, "quantity")
        step = max(1, _CHUNK // (n * max(y[0].numel(), draws.shape[-1])))
        for start in range(0, len(y), step):
            seen = y[start : start + step].unsqueeze(1)
            logits = law.log_prob(seen) if isinstance(law, Distribution) else (seen == law).log()
            logits = logits.reshape(len(seen), n, -1).to(states).sum(-1)
            # Discrete outcomes jump as the experiment moves, which the gradient would miss.
            logits = logits if y.requires_grad else logits.detach()
            yield _Posteriors(
                draws[start : start + len(seen)], logits.diagonal(start), draws, logits
            )

    @torch.no_grad()
    def _draws_needed(self, experiment: Any) -> int:
        n = max(self.inner, 2 * self.count)
        while True:
            weights = [
                p.logits.softmax(-1).square().sum(-1) for p in self._posteriors(experiment, 0, n)
            ]
            effective = 1 / torch.cat(weights).mean().item()
            if not effective < _ENOUGH or n >= _MAX_DRAWS:
                break
            n *= 4 if effective < _ENOUGH / 2 and 4 * n <= _MAX_DRAWS else 2
        if effective < _TOO_FEW:
            raise ValueError(
                f"The posterior is too narrow: it rests on about {effective:.1f} of {n:,} draws "
                "from the prior. Give its distribution as `posterior`, or raise `inner`."
            )
        return n

    def _weighted(self, experiment: Any, value: Callable[[_Posteriors], Tensor]) -> Estimate:
        n = self._draws_needed(experiment)

        def extrapolated(p: _Posteriors) -> Tensor:
            half = p._replace(draws=p.draws[: n // 2], logits=p.logits[:, : n // 2])
            return 2 * value(p) - value(half)  # the bias goes as 1 / n

        return self._each(
            lambda i: torch.cat([extrapolated(p) for p in self._posteriors(experiment, i, n)])
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed torch's and NumPy's global generators, and put them back afterwards."""
    state = np.random.get_state()
    with seeded(seed, *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))):
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            np.random.set_state(state)
