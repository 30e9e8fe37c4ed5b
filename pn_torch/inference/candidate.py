"""One family on the data: its likelihood, and its process at given parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.gp.conditioned import Conditioned, ConditionedMarginal, Observation, Residuals
from pn_torch.gp.solvers.likelihood import column_space
from pn_torch.inference.data import Data
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.jackknife import Jackknife
from pn_torch.inference.likelihood import Likelihood, Model
from pn_torch.inference.rules import Focus
from pn_torch.tensors import TINY, Array, on_host

# Noise below this share of the values' variance is lost in the solver's jitter.
_NEGLIGIBLE = 1e-18

# The most that the log scale is in doubt, where it is a parameter.
_SCALE_WIDTH = 8.0

# A leverage that is closer to 1 is rounding.
_LEAST_FREEDOM = 1e-12


class Hypothesis:
    """That the data come from a family. Calling it on theta gives a :class:`Candidate`.

    The covariance is scale x kernel + noise. The mean's coefficients and the scale are integrated
    out. With known noise the scale is not conjugate, so its logarithm is a last entry of theta.

    Attributes:
        values: The ``k x n`` values, as the family's process sees them.
        noise: ``n`` variances in those units, or ``None``.
        log_slope: The ``k`` means of log |dy/dg|, which return a density to the user's units.
        root: The root of the prior covariance of theta.
    """

    def __init__(self, family: ProcessFamily, data: Data) -> None:
        self.family, self.data, self.warp = family, data, family.warp(data.Y)
        self.observed, self.values = family.pull(data.functional), self.warp.latent(data.Y).mT
        slope = self.warp.slope(data.Y).abs()
        self.noise, self.root, self.log_slope = None, family.root, slope.log().mean(0)
        if data.error is not None:
            noise = (data.error / slope).amax(-1).clamp_max(1e50).square()
            if noise.max() > _NEGLIGIBLE * self.values.square().mean():
                width = self.root.new_full((1, 1), _SCALE_WIDTH)
                self.noise, self.root = noise, torch.block_diag(self.root, width)

    def __call__(self, theta: Tensor) -> Candidate:
        return Candidate(self, theta)

    def __getstate__(self) -> dict[str, Any]:
        """Without the model, whose closed forms are local functions."""
        return {name: value for name, value in vars(self).items() if name != "model"}

    def like(self, theta: Tensor) -> Candidate:
        """The candidate at parameters that were fitted to other data, or for another smoothness."""
        same = len(self.root) == len(theta)
        return self(theta if same else self.completed(theta[: len(self.family.root)]))

    def completed(self, own: Tensor) -> Tensor:
        """theta, from the family's own parameters and, if it is needed, a likely scale."""
        return own if self.noise is None else own.new_tensor(self.start(on_host(own)))

    def start(self, own: Array) -> Array:
        """The same on the host."""
        if self.noise is None:
            return own
        theta = np.append(own, np.log(max(np.square(self.model.values).mean(), TINY)))
        for _ in range(2):
            theta[-1] = np.log(Likelihood(self.model, theta).likeliest_scale.mean())
        return theta

    def of(self, family: ProcessFamily) -> Hypothesis:
        """That of a family of the same kind, which shares all but its kernel."""
        new = copy.copy(self)
        new.family = family
        if "model" in vars(self):
            new.model = replace(self.model, gram=family.gram(self.observed))
        return new

    def log_prior(self, theta: Tensor) -> Tensor:
        """Up to a constant. That of the log scale is flat."""
        own = theta[: len(self.family.root)]
        pull = self.precision @ own
        pull[self.family.flat] = 0
        return -0.5 * own @ pull

    @cached_property
    def precision(self) -> Tensor:
        """That of the prior of the family's own parameters."""
        whitener = self.family.root.inverse()
        return whitener.mT @ whitener

    def known_noise(self, theta: Tensor) -> Tensor | float:
        """The ``n`` known noise variances, over the scale."""
        return 0.0 if self.noise is None else self.noise / theta[-1].exp()

    @cached_property
    def log_mean(self) -> Tensor | float:
        """The ``k`` log densities, in the user's units, of what the family's own mean takes out."""
        own = self.family.log_density_of_mean(self.observed, self.values)
        return (
            own - (self.model.basis.shape[-1] - 1) * self.log_slope if torch.is_tensor(own) else own
        )

    @cached_property
    def model(self) -> Model:
        """What the likelihood needs, on the host."""
        noise = None if self.noise is None else on_host(self.noise)
        basis = on_host(column_space(self.family.basis(self.observed)))
        values, log_slope, precision = map(
            on_host, (self.values.mT, self.log_slope, self.precision)
        )
        gram = self.family.gram(self.observed)
        model = Model(gram, basis, values, noise, log_slope, precision, self.family.flat)
        return self.family.scored(model, self.observed)


class Curvature(NamedTuple):
    """The Gaussian approximation to the posterior of theta.

    Attributes:
        root: A ``P x P`` root of its covariance.
        log_occam: The log of its volume over the prior's, without the next.
        log_flat: The same for the entries with a flat prior, were the others known.
        parameters: The effective number of other parameters that the data have fixed.
    """

    root: Tensor
    log_occam: Tensor
    log_flat: Tensor
    parameters: float


@dataclass(frozen=True, eq=False)
class Candidate:
    """A family at the parameters ``theta``, given the data."""

    hypothesis: Hypothesis
    theta: Tensor

    @cached_property
    def process(self) -> Conditioned:
        """The posterior at unit scale. Its batch holds the ``k`` functions, with one factor."""
        hypothesis, own = self.hypothesis, self.theta[: len(self.family.root)]
        noise = hypothesis.known_noise(self.theta)
        seen = Observation(hypothesis.observed, hypothesis.values, noise)
        return self.family.conditioned(own, seen)

    @property
    def family(self) -> ProcessFamily:
        return self.hypothesis.family

    @property
    def likeliest_scale(self) -> Tensor:
        """The ``k`` scales that suit the residuals best."""
        return self.process.fit.quadratic[:, 0] / max(float(self.process.solver.dof), 1.0) + TINY

    @cached_property
    def scale(self) -> Tensor:
        """The ``k`` factors on the process's covariance."""
        if self.hypothesis.noise is None:
            return self.likeliest_scale
        return self.theta[-1].exp().expand(len(self.hypothesis.values))

    @cached_property
    def noise(self) -> Tensor:
        """The ``n`` noise variances of the values, known and learnt, at unit scale."""
        known = self.hypothesis.known_noise(self.theta)
        return (self.process.noise + known).expand(len(self.hypothesis.data.Y))

    @cached_property
    def left_out(self) -> Residuals:
        """``k x n`` leave-one-out residuals of the process, and ``n`` variances at unit scale."""
        residuals, variances = found = self.jackknife.left_out
        if (free := self.freedom) is None:
            return found
        # Those parameters would move with the value. One that fixes them alone has no prediction.
        unknown = (self.scale.unsqueeze(-1) * variances * (1 / free - 1)).sqrt()
        return Residuals((residuals.abs() / free).maximum(unknown).copysign(residuals), variances)

    def _likelihood(self) -> Likelihood:
        """That whose derivatives may be compared with the prior's range."""
        return Likelihood(self.hypothesis.model, on_host(self.family.canonical(self.theta)))

    @cached_property
    def freedom(self) -> Tensor | None:
        """1 less the ``n`` leverages of the values on the entries with a flat prior, if any."""
        flat = self.family.flat
        return (1 - self.leverage(flat)).clamp(_LEAST_FREEDOM, 1) if flat.stop else None

    def leverage(self, entries: slice = slice(None)) -> Tensor:
        """That of each of the ``n`` values on some of the family's parameters."""
        with np.errstate(all="ignore"):
            return self.theta.new_tensor(self._likelihood().leverage(entries)).nan_to_num(1)

    @cached_property
    def jackknife(self) -> Jackknife:
        return Jackknife(self.process)

    @cached_property
    def doubt(self) -> Tensor:
        """The ``k`` largest leave-one-out residuals, each over its value plus a typical one."""
        sizes = self.hypothesis.values.abs()
        sizes = sizes + sizes.quantile(0.75, dim=-1, keepdim=True) + TINY**0.5
        return (self.left_out.values.abs() / sizes).amax(-1)

    def __call__(self, functional: Functional) -> ConditionedMarginal:
        """The process's marginal for a functional in the user's coordinates."""
        return self.process(self.family.pull(functional))

    @cached_property
    def curvature(self) -> Curvature:
        """From the average information."""
        root = self.hypothesis.root
        if not len(self.theta):
            return Curvature(root, root.new_zeros(()), root.new_zeros(()), 0.0)
        with np.errstate(all="ignore"):
            found = self._likelihood().information()
        information = root.mT @ root.new_tensor(found) @ root
        information, flat = information.nan_to_num(0, 0, 0), self.family.flat
        values, vectors = torch.linalg.eigh(information)
        values = 1 + values.clamp_min(0)
        own = 1 + torch.linalg.eigvalsh(information[flat, flat]).relu()
        log_flat, count = -0.5 * own.log().sum(), (1 - 1 / values).sum() - (1 - 1 / own).sum()
        root, log_occam = root @ vectors * values.rsqrt(), -0.5 * values.log().sum()
        return Curvature(root, log_occam - log_flat, log_flat, count.item())

    @property
    def log_flat(self) -> Tensor | float:
        """What a score lacks for all that has a flat prior: entries of theta, and the mean."""
        return self.hypothesis.log_mean + (self.curvature.log_flat if self.family.flat.stop else 0)

    @property
    def focus(self) -> Focus:
        return self.family.focus(self.theta)


#: How well a candidate does for each of the ``k`` functions, as a logarithm. Larger is better.
Score: TypeAlias = Callable[[Candidate], Tensor]


def marginal_likelihood(candidate: Candidate) -> Tensor:
    """The log of the marginal likelihood times the prior of theta. It has no graph."""
    with np.errstate(all="ignore"):
        found = Likelihood(candidate.hypothesis.model, on_host(candidate.theta))
    return candidate.theta.new_tensor(found.scores)


def cross_validation(candidate: Candidate) -> Tensor:
    """The log of the leave-one-out predictive densities times the prior of theta."""
    residuals, variances = candidate.jackknife.left_out
    squares, scale = residuals.square() / variances, candidate.scale
    if candidate.hypothesis.noise is None:
        scale = squares.mean(-1) + TINY
    log_unit = scale.log() + 2 * candidate.hypothesis.log_slope
    misfit = squares.sum(-1) / scale + variances.log().sum() + len(variances) * log_unit
    return candidate.hypothesis.log_prior(candidate.theta) - 0.5 * misfit
