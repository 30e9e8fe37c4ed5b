"""Any linear functionals of a table's function, from one fit of the default inference."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.functionals import Atom, Functional
from pn_torch.gp.combination import side_by_side
from pn_torch.gp.joint import Joint, pieces
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Process
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.calibrated import Calibrated
from pn_torch.inference.distribution import Distribution, half_width_factor, t_factor
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.measures import Empirical, Gaussian, Measure, Uniform
from pn_torch.measures.composite import product
from pn_torch.measures.scores import factors_of
from pn_torch.methods.dense import Inference, TableFit, integral_of
from pn_torch.models import as_process
from pn_torch.models.view import split_outputs
from pn_torch.tensors import EPS, TINY, join, map_tensors

# The mean is summed over a rule this many times finer than the variance. The difference between
# the two rules counts as its error.
_FINER = 4

# Up to so many integrals have their correlations from those rules. More share so many points,
# and get at least the last number each.
_FEW, _SHARED, _LEAST = 8, 4096, 16

# A box for an input that is held reaches this share further, so that no point is on a face.
_MARGIN = 0.01


def _atoms(functional: Functional) -> list[Atom]:
    return [term.atom for term in functional.terms()]


def _cover(functional: Functional, X: Tensor) -> Measure:
    """A probability measure over the ``n x d`` nodes and all that ``functional`` reads.

    It gives the fit its units and its charts. Inputs that are always integrated against the same
    measure keep that one.
    """
    atoms = _atoms(functional)
    points = [X] + [
        (a.at(a.measure.sample(64, 0, "sobol")) if a.measure else a).X.flatten(end_dim=-2)
        for a in atoms
    ]

    def around(i: int) -> Measure:
        x = torch.cat([part[:, i] for part in points])
        measures = [(a.measure, a.dims.index(i)) for a in atoms if a.measure and i in a.dims]
        if all(isinstance(f, Uniform | Empirical) for m, _ in measures for f in factors_of(m)):
            lower, upper = torch.cat([x, *(m.bounds[:, k] for m, k in measures)]).aminmax()
            margin = _MARGIN * (upper - lower) * (len(measures) < len(atoms))
            return Uniform(lower - margin, upper + margin) if lower < upper else Empirical(lower)
        return Gaussian(x.mean(), x.var())

    shared, dims = atoms[0].measure, atoms[0].dims
    if not (
        shared
        and dims == tuple(range(dims[0], dims[-1] + 1))
        and all(a.measure and a.dims == dims and shared.matches(a.measure) for a in atoms)
    ):
        return product([around(i) for i in range(functional.dim)])
    before, after = range(dims[0]), range(dims[-1] + 1, functional.dim)
    return product([*map(around, before), shared.named(None), *map(around, after)])


@torch.no_grad()
def functionals_of(
    functional: Functional, table: Table, inference: Inference, names: tuple[str, ...] | None
) -> Result:
    """The joint Student-t distribution of the functional's components, without a graph."""
    check_functional(functional, table.X.shape[-1], table.Y.shape[-1])
    functional = map_tensors(functional.to(table.X.device), Tensor.detach)
    fit = TableFit(inference, table, _cover(functional, table.X.detach()).named(names))
    whole = integral_of(fit)
    own = [as_process(model) for model in split_outputs(whole.model)]
    plains = [p.plain or p if isinstance(p, Calibrated) else p for p in own]
    correlation = getattr(whole.model, "correlation", None)
    coarse, fine = (_calibrated(fit, plains, correlation, fineness) for fineness in (1, _FINER))

    def moments(piece: Functional) -> list[Tensor]:
        marginal, mean = coarse(piece), fine(piece).mean
        variance = marginal.model_variance
        rule = (mean - marginal.mean).square() + (max(table.precision, 2 * EPS) * mean).square()
        draws = marginal.sampling_error.square().sum(-1)
        return torch.broadcast_tensors(mean, variance + rule + draws, variance)

    parts = zip(*map(moments, pieces(functional, coarse.num_outputs)))
    mean, variance, shared = (join(list(part), -1, 1) for part in parts)
    variance, flags = variance.nan_to_num(math.inf, math.inf), whole.flags
    if not fit.coverage.gaps:
        unknown = whole.distribution.spread.isinf()[functional.outputs(coarse.num_outputs)]
        variance = variance.masked_fill(unknown, math.inf)
    elif variance.isfinite().all():  # the table has gaps, but not where it was asked
        flags = tuple(flag for flag in flags if flag not in fit.coverage.messages())
    matrix = partial(_scale_matrix, coarse, functional, shared, variance)
    dof = whole.distribution.dof
    return Result(
        Distribution(mean, variance, matrix, dof, unit=half_width_factor(dof) / t_factor(dof)),
        whole.model,
        table.X,
        table.Y,
        shared.nan_to_num(math.inf, math.inf),
        "the fitted posterior, summed over points",
        flags=flags,
        diagnostics={
            k: v for k, v in whole.diagnostics.items() if k not in ("allowance", "errors")
        },
        posterior=whole.posterior,
        fits=whole.fits,
    )


def _calibrated(fit: TableFit, plains: list[Process], correlation: Any, fineness: int) -> Process:
    """The fit's posterior, with an ordinary GP for each output as its control variate."""
    outputs = [
        Calibrated(fit.posterior, j, fit.X, plain.noise, plain, fineness=fineness)
        for j, plain in enumerate(plains)
    ]
    return outputs[0] if len(outputs) == 1 else Joint(side_by_side(outputs), correlation)


@torch.no_grad()
def _scale_matrix(
    process: Process, functional: Functional, shared: Tensor, spread: Tensor
) -> Tensor:
    """The part ``shared`` of each ``spread`` is correlated as in ``process``; the rest is not."""
    check_size(spread.shape[-1])
    count = sum(atom.X.shape[-2] for atom in _atoms(functional) if atom.measure)
    if count > _FEW:
        size = max(_LEAST, 2 ** int(math.log2(_SHARED / count)))
        functional = functional.with_measures(
            lambda a: Empirical(a.measure.sample(size, 0, "sobol"))
        )
    if isinstance(process, Joint):
        matrix = (marginal := process(functional)).cross(marginal)
    else:
        marginals = list(map(process, pieces(functional, 1)))
        matrix = join([join([a.cross(b) for b in marginals], -1) for a in marginals], -2)
    matrix = matrix.nan_to_num(0, 0, 0)
    roots = shared.nan_to_num(0, 0).sqrt() / matrix.diagonal(0, -2, -1).clamp_min(TINY).sqrt()
    matrix = roots.unsqueeze(-1) * matrix * roots.unsqueeze(-2)
    return matrix.diagonal_scatter(spread, 0, -2, -1)
