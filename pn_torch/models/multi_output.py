"""Models of many related outputs, on shared nodes or each on its own."""

from __future__ import annotations

from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.posteriors import Posterior
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from pn_torch import embeddings
from pn_torch.embeddings.outputs import components
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import Observation, condition
from pn_torch.gp.constants import (
    CorrelatedMean,
    KernelWithConstants,
    OutputCovariance,
    default_mean,
    few_nodes,
    level,
    moments,
)
from pn_torch.gp.kronecker import Kronecker, is_separable
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Process
from pn_torch.gp.windows import Windows, neighbourhoods
from pn_torch.kernels import LearntTaskKernel, SeparableKernel
from pn_torch.kernels.tasks import as_task_kernel
from pn_torch.measures.alignment import arranged, read_data
from pn_torch.measures.labels import input_names, permutation
from pn_torch.measures.tables import Labels
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.models.hyperparameters import NoiseLikelihood, default_kernel, scaled
from pn_torch.tensors import (
    ArrayLike,
    as_count,
    as_points,
    as_tensor,
    as_values,
    as_variances,
    join,
    precision_of,
    rounding_variance,
)

#: Up to this many values a ``MultiOutputGP`` is exact. Beyond, a window holds ``WINDOW`` of them.
EXACT, WINDOW = 6000, 1280


class _RelatedGP(FunctionalGP):
    """What the two models share: a matrix-valued kernel, and constants that follow it."""

    def _prior(self) -> Prior:
        kernel, mean = self.covar_module, self.mean_module
        kernel = KernelWithConstants(kernel, mean) if isinstance(mean, CorrelatedMean) else kernel
        return Prior(kernel, mean, self.dim, self.likelihood.noise.double())

    def custom_fit(self, mll: Any, **options: Any) -> Any:
        """As for one output, in at most 400 steps: correlations near 1 converge very slowly."""
        limits = {"options": {"maxiter": 400, "maxcor": 50}}
        return super().custom_fit(
            mll, **options | {"optimizer_kwargs": options.get("optimizer_kwargs") or limits}
        )

    @property
    def task_covariance(self) -> Tensor:
        """B, ``D x D``, for a separable kernel."""
        parts = components(self.covar_module)
        if len(parts) > 1:
            raise AttributeError("The kernel is not separable, so it has no single B.")
        every = torch.arange(self.num_outputs, device=self.train_X.device)
        return parts[0].task(every[:, None], every[None])


def _given_outputs(B: Any, kernel: Kernel | None, count: int, rank: int | None) -> tuple[Any, int]:
    """B as a module, if it is given, and the number of outputs that it or the kernel has."""
    is_matrix = kernel is not None and embeddings.num_outputs(kernel) > 1
    if is_matrix + (B is not None) + (rank is not None) > 1:
        raise ValueError("Give only one of task_covariance, rank and a matrix-valued covar_module.")
    if B is None:
        return None, embeddings.num_outputs(kernel) if is_matrix else count
    B = as_task_kernel(B, count)
    return B, B.num_tasks


def _matrix_kernel(
    X: Tensor, sizes: Tensor, variances: Tensor, B: Any, kernel: Kernel | None, rank: int | None
) -> Kernel:
    """The kernel of all outputs. What is not given starts at the outputs' ``D`` variances."""
    if kernel is not None and embeddings.num_outputs(kernel) > 1:
        return kernel.to(X)
    if kernel is None:
        size = variances.new_ones(())
        if B is not None:
            every = torch.arange(len(variances), device=X.device)
            own = B.to(X).entries(every, every).detach()
            size = (variances / own)[own > 0].mean().nan_to_num(1.0)
        kernel = scaled(default_kernel(X, X).base_kernel, size)
    if B is None:
        size = level(components(kernel.to(X))[0].rule, few_nodes(X)).detach().mean()
        # With more factors than the values support, B would explain their noise too.
        rank = min(max(int(sizes.sum()) // len(sizes) // 4, 2), 16) if rank is None else rank
        B = LearntTaskKernel(len(variances), rank, (variances / (size if size > 0 else 1)).sqrt())
    return SeparableKernel(kernel, B).to(X)


def _variances(sizes: Tensor, means: Tensor, squares: Tensor) -> Tensor:
    """Each output's variance; else the mean of the others'; else the mean square; else 1."""
    variances = squares.mean(0) / sizes.clamp_min(1)
    for fallback in (variances[variances > 0].mean(), means.square().mean(), 1.0):
        variances = torch.where(variances > 0, variances, fallback)
    return variances


class KroneckerGP(_RelatedGP):
    """D outputs at the same n nodes, under the kernel B k(x, x'), in O(n³ + D³) time.

    Without noise the means are those of independent quadrature, whatever B is: the gain is speed
    and the joint covariance. Noise that differs between nodes falls to the dense solver.

    Args:
        train_X: ``n x d`` nodes.
        train_Y: ``[batch] x n x D`` values.
        train_Yvar: Their noise variances: one in all, one per output (``1 x D``) or one per value.
        task_covariance: B, as a positive semi-definite matrix, an ``IndexKernel``, or a
            :class:`~pn_torch.kernels.FeatureTaskKernel`. ``None`` makes it a parameter to fit.
        covar_module: The scalar kernel k. The default is that of :class:`FunctionalGP`.
        mean_module: A mean. The default is unknown constants that are correlated through B.
        learn_noise: Whether to fit one noise variance per output, on top of ``train_Yvar``.
        rank: The rank of a learnt B, besides its diagonal; D or more is full rank. The default is a
            quarter of the values per output, between 2 and 16.

    Example:
        >>> X = torch.linspace(0, 1, 12, dtype=torch.float64)
        >>> model = pn.KroneckerGP(X, torch.stack([2 * X, 6 * X**2], -1), None, [[1, 1], [1, 2]])
        >>> pn.integrate_model(model, pn.Uniform(0, 1)).mean.round(decimals=2).tolist()
        [1.0, 2.0]
    """

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        task_covariance: Any = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        learn_noise: bool = False,
        rank: int | None = None,
    ) -> None:
        train_X, train_Y, train_Yvar, names = read_data(train_X, train_Y, train_Yvar)
        if names[1] and (task_names := input_names(task_covariance)):
            permutation(task_names, names[1], "task_covariance", "column")
            task_covariance = arranged(task_covariance, names[1], "task_covariance")
        X = as_points(train_X, "train_X")
        n, self._precision = X.shape[-2], precision_of(train_Y)
        Y = as_values(train_Y, n, "train_Y").to(X.device)
        B, D = _given_outputs(task_covariance, covar_module, Y.shape[-1], rank)
        if Y.shape[-1] != D and n:
            raise ValueError(f"train_Y has {Y.shape[-1]} columns, but there are {D} outputs in B.")
        Y = Y if n else Y.new_zeros(0, D)
        Yvar = None if train_Yvar is None else as_variances(train_Yvar, Y, "train_Yvar")
        outputs = torch.arange(D, device=X.device).repeat(n)
        values = Y.detach().flatten(-2).unsqueeze(0).flatten(end_dim=-2)
        sizes, *others = moments(outputs, values, D)
        variances = _variances(sizes, *others)
        kernel = _matrix_kernel(X, sizes, variances, B, covar_module, rank)
        if mean_module is None and (learn_noise or (Yvar is not None and Yvar.any())):
            mean_module = default_mean(kernel, X, outputs, values, noisy=True)
        super().__init__(X, train_Y if n else Y, Yvar, kernel, mean_module, learn_noise)
        self.input_names, self.output_names = names

    def _condition(self, process: Process, observation: Observation) -> Process:
        X, D = _nodes(observation), self.num_outputs
        if X is None or observation.functional.blocks[0][0].output is not None:
            return condition(process, observation)
        assert observation.values is not None
        Y = observation.values.unflatten(-1, (-1, D))
        rounding = rounding_variance(Y, self._precision)
        noise = (observation.noise - rounding.flatten()).unflatten(-1, (-1, D)).clamp_min(0)
        noise = noise + process.noise if observation.process_noise else noise
        variances, prior = noise.flatten(end_dim=-2).mean(0), process
        if isinstance(process, Kronecker):
            prior, variances = process.base, process.variances
            X, Y = join([process.X, X], -2), join([process.Y, Y], -2)
            rounding = torch.cat([process.rounding, rounding])
        alike = ((noise - variances).abs() <= 1e-12 * variances + rounding.amax(0)).all()
        if alike and isinstance(prior, Prior) and is_separable(prior, X):
            return Kronecker(prior, X, Y, variances, rounding)
        return condition(process, observation)


def _nodes(observation: Observation) -> Tensor | None:
    """The ``n x d`` nodes, if the observation is of plain values and has no batch of nodes."""
    term, *others = observation.functional.terms()
    plain = term.atom.is_value and not isinstance(term.coefficient, Tensor) and not others
    return term.atom.X if plain and term.atom.X.ndim == 2 and len(term.atom.X) else None


class MultiOutputGP(_RelatedGP):
    """D related outputs, each with its own nodes, in the long format of ``MultiTaskGP``.

    Up to 6,000 values the posterior is exact. Beyond, each output is conditioned on its most
    correlated neighbours, at linear cost; the variance is then the true error of that rule.

    Candidates and test points may have the task column, which is rounded, or lack it and stand
    for every output. Functionals have only the ``d`` inputs, and name outputs by ``output=``.

    Args:
        train_X: ``n x (d + 1)`` nodes, with each row's output, counted from 0, in one column.
        train_Y: ``n`` or ``[batch] x n x 1`` values. A batch shares one factorisation.
        task_feature: The index of that column.
        train_Yvar: The values' noise variances. ``None`` means no noise.
        task_covariance: B, as in :class:`KroneckerGP`.
        covar_module: A scalar kernel on the ``d`` inputs. Or a matrix-valued one, such as a sum of
            :class:`~pn_torch.kernels.SeparableKernel` or an
            :class:`~pn_torch.kernels.AutoregressiveKernel`, which has its own B.
        mean_module: A mean. The default is unknown constants that are correlated through B.
        learn_noise: Whether to fit one noise variance per output, on top of ``train_Yvar``.
        rank: The rank of a learnt B, as in :class:`KroneckerGP`.
        num_outputs: D, if B is learnt and some outputs have no rows yet.
        window: The most values in a window. Giving it asks for windows at any size.

    Example:
        >>> x = torch.linspace(0, 1, 16, dtype=torch.float64)
        >>> X = torch.stack([x, torch.arange(16) % 2], -1)  # the outputs take turns
        >>> model = pn.MultiOutputGP(X, 3 * x**2 * (1 + X[:, 1]), task_covariance=[[1, 2], [2, 4]])
        >>> pn.integrate_model(model, pn.Uniform(0, 1)).mean.round(decimals=2).tolist()
        [1.0, 2.0]
    """

    #: The label of the task column. The model of a result, whose data had none, keeps this one.
    _task_name = "fidelity"

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        task_feature: int = -1,
        train_Yvar: ArrayLike = None,
        task_covariance: Any = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        learn_noise: bool = False,
        rank: int | None = None,
        num_outputs: int | None = None,
        window: int | None = None,
    ) -> None:
        train_X, train_Y, train_Yvar, (labels, _) = read_data(train_X, train_Y, train_Yvar)
        rows = as_points(train_X, "train_X")
        width = rows.shape[-1]
        if width < 2 or not -width <= task_feature < width:
            raise ValueError(
                f"train_X must hold the inputs and the column task_feature={task_feature}, but has "
                f"shape {tuple(rows.shape)}."
            )
        Y = as_values(train_Y, rows.shape[-2], "train_Y").to(rows.device)
        if Y.shape[-1] != 1:
            raise ValueError(
                f"train_Y must hold one value per row, but has {Y.shape[-1]} columns. Outputs on "
                "shared nodes belong in KroneckerGP, and unrelated data sets in a batch x n x 1."
            )
        Yvar = None if train_Yvar is None else as_variances(train_Yvar, Y, "train_Yvar")
        self.task_feature, self.dim = task_feature % width, width - 1
        X, outputs = self._columns(rows, "train_X")
        seen = outputs.unique()
        count = len(seen) if num_outputs is None else as_count(num_outputs, "num_outputs", least=1)
        B, D = _given_outputs(task_covariance, covar_module, max(count, 1), rank)
        if len(seen) and seen[-1] >= D:
            raise ValueError(
                f"train_X names output {int(seen[-1])}, but there are {D} outputs, counted from 0. "
                "If some have no rows yet, give num_outputs or a larger task_covariance."
            )
        outputs, values = torch.broadcast_tensors(outputs, Y.detach().squeeze(-1))
        if rows.ndim == 2:
            outputs = outputs[(0,) * (outputs.ndim - 1)]
        outputs, values = outputs.flatten(), values.reshape(-1 if len(seen) else 1, outputs.numel())
        sizes, *others = moments(outputs, values, D)
        variances = _variances(sizes, *others)
        kernel = _matrix_kernel(X, sizes, variances, B, covar_module, rank)
        noisy = learn_noise or (Yvar is not None and bool(Yvar.any()))
        if mean_module is None and (noisy or not _are_shared(X, D)):
            mean_module = default_mean(kernel, X, outputs, values, noisy)
        super().__init__(rows, train_Y, Yvar, kernel, mean_module, learn_noise)
        if learn_noise:
            self.likelihood = NoiseLikelihood(1e-2 * variances, learn=True)
        self.window = None if window is None else as_count(window, "window", least=1)
        capacity = max(WINDOW, 3 * int(sizes.max()))
        if window is None and len(outputs) > max(EXACT, 2 * capacity):
            self.window = capacity
        self._blocks: Tensor | None = None
        if labels:
            self._task_name = labels[self.task_feature]
            self.input_names = tuple(label for label in labels if label != self._task_name)

    def columns(self, labels: Labels) -> Labels:
        """The inputs, and the task column if the table has it."""
        names, column = self.input_names, self.task_feature
        if names is None or self._task_name not in (str(label).strip() for label in labels or ()):
            return names
        return (*names[:column], self._task_name, *names[column:])

    def _columns(self, X: Tensor, name: str | None = None) -> tuple[Tensor, Tensor]:
        """The inputs and the outputs' indices. Data, which have a ``name``, are not rounded."""
        column = self.task_feature
        labels = X[..., column].detach()
        bad = (labels < 0) | (labels != labels.round())
        if name and bad.any():
            index = tuple(bad.nonzero()[0].tolist())
            raise ValueError(
                f"Column {column} of {name} must hold the outputs' indices, whole numbers from 0, "
                f"but has {labels[index].item()} in row {index[-1]}."
            )
        return torch.cat([X[..., :column], X[..., column + 1 :]], -1), labels.round().long()

    def observe(self, X: Tensor) -> Functional:
        """Each row's own output; or every output, if ``X`` lacks the task column."""
        X = as_points(X)
        if X.shape[-1] != self.dim + 1:
            return Evaluation(X)
        inputs, outputs = self._columns(X)
        return Evaluation(inputs, outputs.unsqueeze(-1))

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """BoTorch's posterior of each row's own output, or of all if there is no task column."""
        X = as_points(self._read_points(X))
        if output_indices is not None and X.shape[-1] > self.dim:
            raise ValueError("Give either output_indices or a task column in X, not both.")
        return super().posterior(X, output_indices, observation_noise, posterior_transform)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """A new model with more rows. Without a task column, ``Y`` is ``[batch] x q x D``."""
        X, Y, noise = self._read_data(X, Y, noise)
        X, D, column = as_points(X), self.num_outputs, self.task_feature
        if X.shape[-1] == self.dim and as_values(Y, X.shape[-2]).shape[-1] == D:
            Y = as_tensor(Y, "Y", dtype=None)
            Y = Y.reshape(-1, D) if Y.ndim < 2 else Y
            noise = None if noise is None else as_variances(noise, Y).flatten(-2).unsqueeze(-1)
            labels = torch.arange(D).to(X).repeat(*X.shape[:-1]).unsqueeze(-1)
            X, Y = X.repeat_interleave(D, -2), Y.flatten(-2).unsqueeze(-1)
            X = torch.cat([X[..., :column], labels, X[..., column:]], -1)
        self._columns(as_points(X, "X", self.dim + 1), "X" if X.ndim == 2 else None)
        return super().condition_on_observations(X, Y, noise, **kwargs)

    def _condition(self, process: Process, observation: Observation) -> Process:
        X, seen = _nodes(observation), observation.functional
        plain = X is not None and seen.size(self.num_outputs) == len(X)
        if not (self.window and plain and isinstance(process, Prior | Windows)):
            return condition(process, observation)
        assert X is not None and observation.values is not None
        outputs, values = seen.outputs(self.num_outputs), observation.values
        noise = observation.noise + process.noise[outputs] * observation.process_noise
        if noise.ndim > 1 or self.covar_module.batch_shape:
            return condition(process, observation)
        if isinstance(process, Windows):
            earlier, process = process, process.base
            X, outputs = torch.cat([earlier.X, X]), torch.cat([earlier.outputs, outputs])
            values, noise = (
                join([earlier.values, values], -1, 1),
                torch.cat([earlier.variances, noise]),
            )
        if self._blocks is None:
            # Fixed once, so that the likelihood stays smooth while B is fitted.
            sizes = outputs.bincount(minlength=self.num_outputs)
            covariance = OutputCovariance(self.covar_module, X)
            self._blocks = neighbourhoods(covariance, sizes, self.window)[0]
        return Windows(process, X, outputs, values, noise, self.window, self._blocks.to(outputs))


def _are_shared(X: Tensor, count: int) -> bool:
    """Whether ``count`` outputs have the same nodes, so that no constant can help another."""
    X = X.detach().flatten(end_dim=-2)
    return len(X[:, 0].unique()) * count <= len(X) and len(X.unique(dim=0)) * count <= len(X)
