"""The default inference: an average over kernels, with an allowance for all of them being wrong."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from botorch.models import ModelListGP
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.gp.repeats import first_rows
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.allowance import allowance
from pn_torch.inference.averaging import CALIBRATIONS, Member, members
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.data import Data, groups, twins
from pn_torch.inference.diagnostics import Summary, diagnose
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.families import families, typical_lengthscale
from pn_torch.inference.result import Result
from pn_torch.inference.rule import Rule, kappa, rule
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.models import FunctionalGP, PolynomialMean
from pn_torch.models.hyperparameters import scaled
from pn_torch.models.view import join_outputs
from pn_torch.tensors import EPS, TINY, as_count, map_tensors, sum_of

# The values' slope, in standard deviations per lengthscale, at which a node's rounding counts.
_SLOPE = 4.0

# The relative error of the 1-D rule for a density.
_LINE_RULE = 1e-10


@dataclass(frozen=True)
class Inference:
    """The options of the default inference, as :func:`~pn_torch.integrate_data` describes them."""

    learn_noise: bool = False
    calibration: str = "average"
    degree: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "degree", as_count(self.degree, "degree"))
        if self.calibration not in CALIBRATIONS:
            raise ValueError(
                f"calibration must be one of {CALIBRATIONS}, but is {self.calibration!r}."
            )

    def __call__(
        self,
        table: Table,
        measure: Measure,
        control: Tensor | None = None,
    ) -> Result:
        """The integrals of a table's ``m`` outputs.

        ``control`` holds, for each output, the values of a function whose integral is 0. Its
        coefficient is integrated out and reported as ``diagnostics["control"]``, and the result's
        model describes what it leaves.
        """
        X, Y, Yvar, precision, node_precision = table
        check_size(len(X))
        with torch.no_grad():
            measure = map_tensors(measure, Tensor.detach)
            given = torch.zeros_like(Y) if Yvar is None else Yvar.detach()
            rounding = precision, node_precision
            fit = _Fit(self, X.detach(), Y.detach(), given, measure, *rounding, control)
            summary = fit.summary()
        mass, weights = measure.mass, summary.weights
        offset = Y.detach().mean(0).nan_to_num(0)
        center = mass * (offset + (weights.mT * (Y - offset)).sum(0))
        units = (mass * fit.stddev) ** 2
        digits = _LINE_RULE if summary.method is Method.LINE_RULE else 2 * EPS
        spread = units * summary.variance + (max(precision, digits) * center.detach()) ** 2
        spread = torch.where(summary.variance.isinf(), torch.inf, spread.clamp_min(TINY))
        matrix = partial(_scale_matrix, spread, summary.standardized)
        distribution = Distribution(center, spread, matrix, max(fit.dof, 1))
        flags, diagnostics = diagnose(summary, fit.kappa, fit.dof)
        diagnostics |= {} if control is None else {"control": fit.slopes}
        return Result(
            distribution,
            fit.model(),
            X,
            Y,
            torch.where(spread.isinf(), torch.inf, units * summary.model_variance),
            str(summary.method),
            flags=flags,
            diagnostics=diagnostics,
            rule=partial(_block_weights, mass * weights),
        )


class _Fit:
    """One run of the inference, on ``n x m`` values with ``n x m`` known noise variances."""

    def __init__(
        self,
        options: Inference,
        X: Tensor,
        Y: Tensor,
        Yvar: Tensor,
        measure: Measure,
        precision: float,
        node_precision: float,
        control: Tensor | None,
    ) -> None:
        self.options, self.shape, measure = options, Y.shape, measure.normalized()
        lengthscale = typical_lengthscale(measure)
        first = twins(X, lengthscale)
        distinct = first == torch.arange(len(X), device=X.device)
        self.kept = torch.ones_like(distinct)
        if not options.learn_noise and len(X):
            # A twin would pass for a perfect prediction, and hide its sibling's residual.
            exact = Yvar.sum(-1) == 0
            first_rows(X, Y, exact, precision)
            tolerance = 1e-5 * (Y.amax(0) - Y.amin(0)) + 4 * precision * Y.abs()
            agree = ((Y - Y[first]).abs() <= tolerance).all(-1)
            self.kept = distinct | ~(agree & exact & exact[first])
        self.X, self.Y, self.Yvar = X[self.kept], Y[self.kept], Yvar[self.kept]
        self.dof = len(self.X) - math.comb(measure.dim + options.degree, options.degree)
        self.dof -= control is not None
        self.control = None if control is None else control[self.kept].detach()
        self.slopes = Y.new_zeros(Y.shape[-1])

        centered = self.Y - self.Y[:1]
        self.centered = centered - centered.mean(0)
        size = self.centered.abs().sum(0).nan_to_num(0).clamp_min(TINY)  # squares may underflow
        variance = (self.centered / size).square().mean(0)
        self.stddev = torch.hypot(size * variance.sqrt(), self.Yvar.mean(0).sqrt()).nan_to_num(0)
        moved = (_SLOPE * node_precision * self.X / lengthscale).square().sum(-1, keepdim=True)
        unit = self.stddev.clamp_min(TINY)
        self.noise = (self.Yvar.sqrt() / unit) ** 2 + ((precision * self.Y / unit) ** 2 + moved) / 3

        found = families(measure, self.X, charts=not options.degree)
        self.kappa = kappa(found[0], X[distinct]) if len(X) else X.new_ones(())
        self.exhausted = not (options.learn_noise or Yvar.any() or self.kappa)
        if options.learn_noise:
            found = [replace(family, nugget=True) for family in found[:-1]]
        self.families = found[:1] if self.exhausted else found
        self.best: dict[int, tuple[Member, Rule, int]] = {}

    def summary(self) -> Summary:
        """Fit every output that varies. The others keep their average and an infinite variance."""
        summary = Summary.unknown(self.kept, self.shape[-1], self.X)
        varies = self.stddev > 4 * EPS * self.Y.abs().mean(0)
        if self.exhausted:
            summary.variance[~varies | (self.dof < 1)] = 0
        outputs = (varies & (self.dof > 0)).nonzero()[:, 0]
        Y, degree = (self.centered / self.stddev)[:, outputs], self.options.degree
        control = None if self.control is None else self.control[:, outputs] / self._reach(outputs)
        for columns, data in groups(self.X, Y, self.noise[:, outputs], degree, control):
            self._average(data, outputs[columns], summary)
        return summary

    def _reach(self, outputs: Tensor) -> Tensor:
        """The unit of the controls."""
        assert self.control is not None
        return self.control[:, outputs].abs().mean(0).clamp_min(TINY**0.5)

    def _average(self, data: Data, outputs: Tensor, summary: Summary) -> None:
        """Write the average over kernels into the entries of ``outputs``."""
        found = members(self.families, data, self.options.calibration)
        rules = [rule(Candidate(member.family, data), member.theta) for member in found]
        weights = sum_of(m.share.unsqueeze(-1) * r.weights for m, r in zip(found, rules))
        mean = (weights * data.Y.mT).sum(-1)
        summary.add(outputs, self.kept, found, rules, weights)
        summary.allowance[outputs] = sum(
            m.share * (allowance(r, data, self.kappa) + r.tails) for m, r in zip(found, rules)
        )
        summary.variance[outputs] = summary.allowance[outputs] + sum(
            m.share * (m.inflation * r.variance + r.sampling + (r.weights @ data.Y - mean) ** 2)
            for m, r in zip(found, rules)
        )
        if data.control is not None:
            unit = self.stddev[outputs] / self._reach(outputs)
            self.slopes[outputs] = rules[0].coefficients[-1] * unit
        for column, output in enumerate(outputs.tolist()):
            self.best[output] = found[0], rules[0], column

    def model(self) -> FunctionalGP | ModelListGP:
        """The most probable GP, in the user's units; a list of them for several outputs."""
        return join_outputs([self._model(output) for output in range(self.shape[-1])])

    def _model(self, output: int) -> FunctionalGP:
        X, Y, Yvar = self.X, self.Y[:, [output]], self.Yvar[:, [output]]
        Y = Y if self.control is None else Y - self.slopes[output] * self.control[:, [output]]
        if output not in self.best:
            return FunctionalGP(X, Y, Yvar, learn_noise=self.options.learn_noise)
        (family, theta, *_), fitted, column = self.best[output]
        variance = (fitted.scale[column] * self.stddev[output] ** 2).clamp_min(TINY)
        kernel = scaled(family.module(theta[: len(family.lengthscale)]), variance)
        mean = PolynomialMean(self.options.degree, torch.stack([X.amin(0), X.amax(0)]))
        model = FunctionalGP(X, Y, Yvar if Yvar.any() else None, kernel, mean, family.nugget)
        if family.nugget:
            model.likelihood.noise_covar.noise = (fitted.nugget * variance).clamp_min(TINY)
        return model.eval()


def _scale_matrix(spread: Tensor, residuals: Tensor) -> Tensor:
    """The errors of two integrals are as correlated as their leave-one-out residuals."""
    directions = torch.nn.functional.normalize(residuals, dim=0, eps=TINY)
    roots = directions * spread.nan_to_num(posinf=0).sqrt()
    return (roots.mT @ roots).diagonal_scatter(spread)


def _block_weights(weights: Tensor) -> Tensor:
    """``m x n`` weights, each output's on its own values, as ``m x n m``."""
    return torch.diag_embed(weights.mT, dim1=0, dim2=2).flatten(1)
