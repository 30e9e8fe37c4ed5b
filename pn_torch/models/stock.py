"""Read a user's exact GPyTorch or BoTorch model, without changing it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gpytorch
import numpy as np
import torch
from botorch.models import KroneckerMultiTaskGP, MultiTaskGP
from botorch.utils.transforms import is_ensemble
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.means import Mean, MultitaskMean
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from pn_torch import embeddings
from pn_torch.functionals import Evaluation, Functional, Term
from pn_torch.gp.combination import Combination, Member, per_output
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Process
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.models.access import (
    NOISE_ROWS,
    between_rows,
    outputs_are_batched,
    private_copy,
    raw_inputs,
)
from pn_torch.models.task_column import TaskColumnKernel, TaskColumnMean
from pn_torch.models.transforms import input_map, outcome_map
from pn_torch.models.warping import Warping, bends


class StockModel:
    """The data, transforms and layout of an exact GP, read from a private float64 copy.

    The kernel's coordinates are those after the input transform and before the outcome
    transform is undone. The constructor raises a ``ValueError`` for a model of any other kind.
    """

    def __init__(self, model: Any) -> None:
        X = raw_inputs(model)
        if not isinstance(model, ExactGP) or X is None:
            raise ValueError("Only an exact GP with one tensor of inputs is read this way.")
        if not isinstance(model.likelihood, _GaussianLikelihoodBase):
            raise ValueError("Only an exact GP with Gaussian noise is read this way.")
        self.X, self.copy = X, (model := private_copy(model))
        self.batched = outputs_are_batched(model)
        self.task_feature = model._task_feature if isinstance(model, MultiTaskGP) else None
        self.columns = [i for i in range(self.X.shape[-1]) if i != self.task_feature]
        check_size(model.train_targets.numel() // model.train_inputs[0].shape[:-2].numel())

        transform = getattr(model, "input_transform", None)
        self.bends = bends(transform) and self.task_feature is None and X.ndim == 2
        shift, scale = input_map(None if self.bends else transform, X.new_zeros(X.shape[-1]))
        self.shift, self.scale = shift[..., self.columns], scale[..., self.columns]
        if self.task_feature is None:
            labelled = None
            count = (
                model.num_outputs
                if self.batched
                else embeddings.num_outputs(self._part(model, Kernel))
            )
            self.tasks = torch.arange(count, device=self.X.device)
        else:
            labelled = self._with_tasks(self.X.new_zeros(1, len(self.columns)))
            self.tasks = self._task_indices(model.transform_inputs(labelled)).reshape(
                -1, len(labelled)
            )[0]
        outcome = getattr(model, "outcome_transform", None)
        affine = None if outcome is None else outcome_map(outcome, labelled, self.task_feature)
        zeros = self.X.new_zeros(len(self.tasks))
        self.offset, self.unit = (zeros + t for t in affine or (0.0, 1.0))

    def _part(self, model: Any, kind: type) -> Any:
        parts = [child for child in model.children() if isinstance(child, kind)]
        if len(parts) != 1:
            raise ValueError(f"The model has {len(parts)} {kind.__name__} modules, not one.")
        return parts[0]

    def _task_indices(self, X: Tensor) -> Tensor:
        return self.copy._map_tasks(X[..., self.task_feature].long()).long()

    def _with_tasks(self, X: Tensor) -> Tensor:
        """Each point with each output's label in the task column, outputs fastest."""
        labels = X.new_tensor(self.copy._output_tasks).repeat(X.shape[-2])
        X, column = X.repeat_interleave(len(self.copy._output_tasks), dim=-2), self.task_feature
        return torch.cat(
            [X[..., :column], labels.expand(X.shape[:-1])[..., None], X[..., column:]], -1
        )

    def _observed(self, X: Tensor) -> Functional:
        """The functional of training inputs, in the kernel's coordinates."""
        if self.task_feature is None:
            return Evaluation(X)
        return Evaluation(X[..., self.columns], self._task_indices(X).unsqueeze(-1))

    def _prior(self, modules: Any) -> Prior:
        kernel, mean = self._part(modules, Kernel), self._part(modules, Mean)
        if self.task_feature is not None:
            kernel = TaskColumnKernel(kernel, self.task_feature, len(self.columns))
            if not isinstance(mean, MultitaskMean):
                mean = TaskColumnMean(mean, self.task_feature, self.copy.num_tasks)
        noise = self.X.new_zeros(embeddings.num_outputs(kernel))
        return Prior(kernel, mean, len(self.columns), noise)

    def _added(self, likelihood: Any, X: Tensor, variances: Tensor | float = 0.0) -> Tensor:
        """The covariance that the likelihood adds to values at ``X`` with these ``variances``.

        A robust likelihood scales with them, and ``MultiTaskGP``'s differs from its parameters.
        """
        prior = self.copy.forward(X)
        own = DiagLinearOperator(torch.zeros_like(prior.loc) + variances)
        with warnings.catch_warnings(action="ignore"):  # that X is not the training data
            noisy = likelihood(type(prior)(prior.mean, own), [X])
        return noisy.covariance_matrix.double() - own.to_dense()

    def _new_noise(self, likelihood: Any, observed: Functional) -> Tensor:
        """``[batch] x m`` noise variances of new values."""
        for module in likelihood.modules():
            if isinstance(module, FixedGaussianNoise):
                variances = module.noise + getattr(likelihood, "second_noise", 0.0)
                return self._mean_noise(variances, observed)
        # With another number of rows than the data, nothing applies that belongs to single rows.
        train = self.copy.train_inputs[0].detach().double()
        rows = torch.cat([train[..., :NOISE_ROWS, :]] * 2, -2)
        rows = rows[..., 1:, :] if rows.shape == train.shape else rows

        def at(X: Tensor) -> Tensor:
            variances = self._added(likelihood, X).diagonal(dim1=-2, dim2=-1)
            return variances.unflatten(-1, (X.shape[-2], -1)).mean(-2)

        if self.task_feature is None:
            return at(rows).squeeze(-1) if self.batched else at(rows)
        column = torch.arange(rows.shape[-1], device=rows.device) == self.task_feature
        return torch.cat([at(rows.masked_fill(column, t)) for t in self.copy._output_tasks], -1)

    def _mean_noise(self, variances: Tensor, observed: Functional) -> Tensor:
        """Each output's mean of the variances that came with the data; of all, if it has none."""
        if self.task_feature is None:
            return variances.mean(-1, keepdim=not self.batched)
        own = observed.outputs(self.copy.num_tasks).unsqueeze(-2) == self.tasks.unsqueeze(-1)
        own = own | ~own.any(-1, keepdim=True)
        return (own * variances.unsqueeze(-2)).sum(-1) / own.sum(-1)

    def _per_value(self, per_output_values: Tensor, observed: Functional, tasks: int) -> Tensor:
        """``[batch] x m`` numbers, laid out as the training targets are."""
        if self.batched:
            return per_output_values.unsqueeze(-1)
        # A task that is not an output takes the first output's.
        position = torch.zeros(tasks, dtype=torch.long, device=self.X.device)
        position[self.tasks] = torch.arange(len(self.tasks), device=self.X.device)
        return per_output(per_output_values, position[observed.outputs(tasks)].unsqueeze(-2))[
            ..., 0, :
        ]

    def training_values(self) -> Tensor:
        """``[batch] x n x m`` values in the user's units."""
        return self._as_table(lambda offset, unit: offset + unit * self._targets())

    def training_noise(self) -> Tensor | None:
        """The variances that came with those values, if any did."""
        fixed = [m for m in self.copy.likelihood.modules() if isinstance(m, FixedGaussianNoise)]
        if not fixed:
            return None
        given = fixed[0].noise.detach().double().expand_as(self._targets())
        return self._as_table(lambda _, unit: unit**2 * given)

    def _as_table(self, untransform: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """``untransform(offset, unit)``, from the targets' layout to ``[batch] x n x m``."""
        prior, observed = self._prior(self.copy), self._observed(self.copy.train_inputs[0])
        offset, unit = (
            self._per_value(t, observed, prior.num_outputs) for t in (self.offset, self.unit)
        )
        values = untransform(offset, unit)
        if is_ensemble(self.copy) and values.ndim > 1 + self.batched:
            values = values.select(-2 - self.batched, 0)
        return values.mT if self.batched else values.unflatten(-1, (self.X.shape[-2], -1))

    def _targets(self) -> Tensor:
        targets = self.copy.train_targets.detach().double()
        several = self.task_feature is None and not self.batched and len(self.tasks) > 1
        return targets.flatten(-2) if several else targets

    def process(self, modules: Any = None) -> Process:
        """The posterior in the user's units, at the hyperparameters of ``modules`` or the copy."""
        modules = self.copy if modules is None else modules
        prior = self._prior(modules)
        train, warping = self.copy.train_inputs[0].detach().double(), None
        if self.bends:
            own = modules is self.copy
            transform = (
                modules.input_transform if own else private_copy(modules, True).input_transform
            )
            warping = Warping.of(transform, self.X[0])
            train = warping.forward(self.X).expand_as(train)
        observed = self._observed(train)
        noise = self._added(modules.likelihood, train, prior(observed).prior_variance)
        inner = Conditioned(prior, Observation(observed, self._targets(), noise_covariance=noise))
        new_noise = self._new_noise(modules.likelihood, observed)
        units = self._per_value(self.unit, observed, prior.num_outputs).unsqueeze(-2)
        members = [
            Member(inner, partial(self._lift, warping, index), self.batched, units)
            for index in np.ndindex(self.shift.shape[:-1])
        ]
        return Combination(members, len(self.columns), new_noise * self.unit**2, self.offset)

    def _lift(self, warping: Warping | None, index: tuple[int, ...], term: Term) -> Term:
        """A term in the kernel's coordinates, for the batch member ``index`` of the transform."""
        if warping is None:
            atom, factor = term.atom.affine(self.shift[index], self.scale[index])
        else:
            atom, factor = warping(term.atom), self.scale.new_ones(())
        outputs = term.outputs(0)
        chosen = torch.zeros_like(self.shift[..., :1, None])
        chosen[index] = 1
        coefficient = term.coefficient * factor * chosen * per_output(self.unit, outputs)
        if not self.batched:
            return Term(atom, self.tasks[outputs], coefficient)
        own = outputs.unsqueeze(-3) == self.tasks[:, None, None]
        atom = replace(atom, X=atom.X.unsqueeze(-3))
        return Term(atom, torch.zeros_like(outputs).unsqueeze(-3), coefficient.unsqueeze(-3) * own)

    def check(self, process: Process) -> None:
        """Refuse a model whose own prior or predictions differ from those of ``process``."""
        few = self.copy.train_inputs[0][..., :8, :].double()
        X = self.X[..., self.columns]
        probes = between_rows(X)
        exact = gpytorch.settings.fast_computations(False, False, False)
        with torch.no_grad(), exact, warnings.catch_warnings(action="ignore"):
            prior = self._prior(self.copy)(self._observed(few))
            own = self.copy.forward(few)
            interleaved = not isinstance(own, MultitaskMultivariateNormal) or own._interleaved
            scale = prior.prior_variance.max().sqrt()
            agree = (
                interleaved
                and _close(own.loc, prior.mean, 1e-6 * (scale + prior.mean.abs().max()))
                and _close(own.covariance_matrix, prior.cross(prior), 1e-5 * scale**2)
            )
            if agree:
                marginal = process(
                    Evaluation(probes.unsqueeze(-3) if is_ensemble(self.copy) else probes)
                )
                mean, variance = self._predict(probes)
                scale = marginal.prior_variance.max().sqrt()
                size = scale + (mean - mean.mean()).abs().max() + 1e-9 * mean.abs().max()
                agree = _close(mean, marginal.mean, 1e-3 * size)
                # KroneckerMultiTaskGP's own variance is wrong when its tasks' noises differ.
                if not isinstance(self.copy, KroneckerMultiTaskGP):
                    agree = agree and _close(variance, marginal.variance, 1e-3 * scale**2 + 1e-10)
        if not agree:
            raise ValueError("The model does more than a plain exact GP.")

    def _predict(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own means and variances, outputs fastest."""
        X = X if self.task_feature is None else self._with_tasks(X)
        own = self.copy.posterior(X) if hasattr(self.copy, "posterior") else self.copy(X)
        by_output = hasattr(self.copy, "posterior") or isinstance(own, MultitaskMultivariateNormal)
        return (
            (own.mean.flatten(-2), own.variance.flatten(-2))
            if by_output
            else (own.mean, own.variance)
        )


def _close(own: Tensor, ours: Tensor, tolerance: Tensor) -> bool:
    return own.shape[-1] == ours.shape[-1] and bool(((own - ours).abs() <= tolerance).all())
