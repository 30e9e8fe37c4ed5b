"""A family whose process has seen the gradients before the values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.families.base import Family
from pn_torch.families.gradients.agreement import Agreement, agreement, disagree
from pn_torch.families.gradients.folds import Folds, cross_validated
from pn_torch.families.gradients.kernel import DifferentiableKernel, RoughKernel
from pn_torch.families.gradients.process import GivenBoth, GivenGradients
from pn_torch.families.gradients.sample import SPAN, Sample
from pn_torch.families.gradients.tuning import kernel_at, tuned
from pn_torch.families.setting import Setting
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import Conditioned, Observation, Residuals
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import AutogradGram
from pn_torch.inference.likelihood import Model
from pn_torch.inference.warps import Warp
from pn_torch.tensors import TINY, on_host

#: The most derivatives that a process observes. Its factor then takes 75 MB.
MAX_DERIVATIVES = 3072

#: The fewest nodes at which gradients can be checked against values.
FEWEST_NODES = 8

# The most inputs whose derivatives are left out in turn, to find which are wrong.
_SUSPECTS = 3


@dataclass(frozen=True, eq=False)
class WithGradients(Family):
    """A process that is given the gradients, with a metric from their covariance.

    Its data in a fit are the values, as any family's are, and its score is how well it predicts
    each from the nodes before it. So it wins only as far as the gradients help. Its parameters come
    from a search of its own, on values and gradients together.
    """

    variants_of_fit: list[WithGradients] = field(default_factory=list, repr=False)

    label = "with gradients"
    has_embeddings = False
    is_linear = False

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        if setting.gradients is None or not setting.may_sum or len(setting.X) < FEWEST_NODES:
            return
        found: list[WithGradients] = []
        for log in setting.logarithms:
            for chart in dict.fromkeys([setting.chart, setting.charts.own]):
                family = cls(setting, chart, logarithm=log, variants_of_fit=found)
                found += [family] * bool(family.sample.known.any())
        yield from found

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Rational quadratic {self.kind}"

    @cached_property
    def _frame(self) -> tuple[Tensor, Tensor]:
        """The centre of the nodes in the chart, and about a standard deviation."""
        return self.chart(self.setting.X).mean(0), self.lengthscale / (
            SPAN * self.chart.measure.dim**0.5
        )

    def coordinates(self, X: Tensor) -> Tensor:
        return (self.chart(X) - self._frame[0]) / self._frame[1]

    def warp(self, Y: Tensor) -> Warp:
        return super().warp(self.setting.Y)  # the same for any subset, as the gradients' units are

    @cached_property
    def sample(self) -> Sample:
        X, Y, warp = self.setting.X, self.setting.Y, self.warp(self.setting.Y)
        gradients = self.setting.gradients_in(self.chart) / warp.slope(Y).unsqueeze(-1)
        gradients = (gradients * self._frame[1]).transpose(0, 1)
        return Sample.of(self.coordinates(X), warp.latent(Y).mT, gradients).flattened()

    @cached_property
    def state(self) -> Tensor:  # type: ignore[override]
        return tuned(self.sample)

    @cached_property
    def _kernel(self) -> DifferentiableKernel:
        return kernel_at(self.state, self.sample.spread, self.sample.open)

    def kernel(self, theta: Tensor) -> DifferentiableKernel:
        return self._kernel

    def noise(self, theta: Tensor) -> Tensor:
        return self._kernel.own.nugget.reshape(1) * self.setting.learn_noise

    def _given(self, sample: Sample, metric: Sample) -> GivenGradients:
        """The process for ``sample``, with the metric of another. Noise replaces the nugget."""
        own = kernel_at(self.state, metric.spread, metric.open).own
        kernel = DifferentiableKernel(own._replace(nugget=own.nugget * (not self.setting.noisy)))
        seen = sample.derivatives(MAX_DERIVATIVES, metric.spread)
        return GivenGradients(kernel, sample, seen, self.noise(self.root))

    def _with_values(self, process: GivenGradients) -> GivenBoth:
        """The process given its sample's values, whose noise is as the search found it."""
        noise = self._kernel.own.nugget * (self.setting.noisy and not self.setting.learn_noise)
        return GivenBoth(
            process, Observation(Evaluation(process.sample.Z), process.sample.whole, noise)
        )

    @cached_property
    def _folds(self) -> Folds | None:
        if not self.sample.needs_folds:
            return None
        return cross_validated(self.sample, lambda *both: self._with_values(self._given(*both)))

    @cached_property
    def _process(self) -> GivenGradients:
        sample = self.sample.without(self._folds.curvature) if self._folds else self.sample
        return self._given(sample, self.sample)

    @cached_property
    def _both(self) -> GivenBoth:
        return self._with_values(self._process)

    @cached_property
    def _refitted(self) -> Residuals | None:
        """The folds' residuals, shrunk as the process expects if only one node were left out."""
        if self._folds is None:
            return None
        (rows, _, (errors, variances)), own = self._folds, self._both.leave_one_out().variances
        ratios = torch.ones_like(own)
        for fold, (_, covariance) in zip(rows, self._both.leave_groups_out(rows)):
            ratios[fold] = (own[fold] / covariance.diagonal()).clamp_max(1)
        return Residuals(errors * ratios.sqrt(), variances * ratios)

    def process(self, theta: Tensor) -> GivenGradients:  # type: ignore[override]
        return self._process

    def _on(self, observed: Functional) -> GivenGradients:
        """The process that is given the gradients at these of the nodes alone."""
        Z, n = next(observed.terms()).atom.X, len(self.sample.Z)
        if len(Z) == n:
            return self._process
        rows = torch.cdist(Z, self.sample.Z, p=torch.inf).argmin(-1)
        return self._given(self._process.sample.rows(rows), self.sample)

    def conditioned(self, theta: Tensor, seen: Observation) -> Conditioned:
        process = self._on(seen.functional)
        return GivenBoth(process, seen, self._refitted if process is self._process else None)

    def scored(self, model: Model, observed: Functional) -> Model:
        process, n = self._on(observed), len(model.values)
        noise, order = self.root.new_zeros(n), process.sample.order
        if model.noise is not None:
            scale = process.whitened.square().mean() + TINY**0.5
            noise = (noise.new_tensor(model.noise) / scale).clamp_max(1 / TINY**0.25)
        errors, variances = process.innovations(noise)
        if self._refitted:  # the metric flatters these as it does the process's own residuals
            honest, own = (
                r.values.norm(dim=-1) for r in (self._refitted, self._both.leave_one_out())
            )
            errors = errors * (honest / (own + TINY)).clamp_min(1).unsqueeze(-1)
        # The first node only fixes the constant, which other families' bases have at unit length.
        variances = torch.cat([variances[:1], variances]) - noise[order]
        matrix = variances.maximum(variances.new_tensor(TINY**0.25)).diag()
        return replace(
            model,
            gram=partial(AutogradGram, _second, matrix, self.root),
            basis=np.eye(n, 1) / n**0.5,
            values=on_host(torch.nn.functional.pad(errors, (1, 0)).mT),
            noise=None if model.noise is None else model.noise[on_host(order)],
        )

    @cached_property
    def agreement(self) -> Agreement:
        """That of the values with the gradients."""
        slope = self.warp(self.setting.Y).slope(self.setting.Y)
        return agreement(self._both, slope.abs().log().mean(0))

    @property
    def is_refuted(self) -> bool:  # type: ignore[override]
        return disagree([family.agreement for family in self.variants_of_fit], self.sample)

    def culprit(self) -> int | None:
        """The input without whose derivatives the others agree with the values, if there is one."""
        gradients, scores = self.setting.gradients, {}
        assert gradients is not None

        def without(i: int) -> WithGradients:
            rest = gradients.index_fill(-1, gradients.new_tensor(i).long(), torch.nan)
            return replace(self, setting=replace(self.setting, gradients=rest))

        for column in self.agreement.evidence[:-1].argsort(descending=True)[:_SUSPECTS].tolist():
            if (other := without(i := self.chart.corners.inputs[column])).sample.seen:
                other.restore(self.state)
                scores[i] = other.agreement.score
        # Only the first suspect, and the best at these parameters, get a search of their own.
        likely = {*list(scores)[:1], *sorted(scores, key=scores.__getitem__)[-1:]}
        found = {i: own.score for i in likely if (own := without(i).agreement).is_sound}
        return max(found, key=found.__getitem__, default=None)

    def basis(self, observed: Functional) -> Tensor:
        return self.root.new_ones(observed.size(), 1)

    @cached_property
    def root(self) -> Tensor:  # type: ignore[override]
        return self.lengthscale.new_zeros(0, 0)

    def split(self, theta: Tensor) -> tuple[Tensor, ...]:
        return (
            theta.new_zeros(self.width),
            theta[:0],
            theta.new_zeros(int(self.setting.learn_noise)),
        )

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        return self.root.new_zeros(1, 0)

    def roughest(self, theta: Tensor) -> tuple[ProcessFamily, Tensor]:
        return self._rough, theta

    @cached_property
    def rough_kernel(self) -> RoughKernel:
        return RoughKernel(self._kernel.own)

    @cached_property
    def _rough(self) -> _Rough:
        return _Rough(self.setting, self.chart, 0.5, self.logarithm, smooth=self)


@dataclass(frozen=True, eq=False)
class _Rough(Family):
    """The rough process in the same metric, which is given the values alone."""

    smooth: WithGradients = field(kw_only=True)

    has_embeddings = False

    @cached_property
    def root(self) -> Tensor:  # type: ignore[override]
        return self.smooth.root

    def coordinates(self, X: Tensor) -> Tensor:
        return self.smooth.coordinates(X)

    def kernel(self, theta: Tensor) -> Kernel:
        return self.smooth.rough_kernel

    def noise(self, theta: Tensor) -> Tensor:
        return self.smooth.noise(theta)

    def basis(self, observed: Functional) -> Tensor:
        return self.smooth.basis(observed)


def _second(theta: Any, matrix: Tensor) -> Tensor:
    return matrix
