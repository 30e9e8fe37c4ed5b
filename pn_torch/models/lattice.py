"""A Gaussian process on lattice nodes, solved by the FFT."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from pn_torch import embeddings
from pn_torch.functionals import Atom, Evaluation, Functional, Term, block_shape
from pn_torch.gp.conditioned import Observation, condition
from pn_torch.gp.means import known_mean
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal, Process, Updated
from pn_torch.gp.solvers.cholesky import MAX_DENSE
from pn_torch.gp.solvers.circulant import CirculantSolver, eigenvalues, in_order
from pn_torch.gp.solvers.dense import Projection
from pn_torch.kernels import ShiftInvariantKernel
from pn_torch.measures.alignment import read_data
from pn_torch.measures.lattice import lattice_positions
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.models.hyperparameters import log_normal, output_variances, scaled
from pn_torch.tensors import ArrayLike, as_points, as_values, join, sum_of


class LatticeGP(FunctionalGP):
    """:class:`FunctionalGP` on a whole rank-1 lattice in the unit cube, in O(n log n) per output.

    The kernel has period 1 in each input, so this suits periodic functions. For others,
    :func:`~pn_torch.integrate` applies a periodising transform by itself.

    Args:
        train_X: ``n x d`` lattice points, in any order.
        train_Y: ``n x m`` values. The outputs are independent and share the kernel.
        train_Yvar: One noise variance for all values. ``None`` means no noise.
        covar_module: A scalar kernel that depends only on (x - x') mod 1. The default is a scaled
            :class:`~pn_torch.kernels.ShiftInvariantKernel` of order 2, with priors.
        mean_module: A mean. The default is an unknown constant, which is integrated out.

    Example:
        >>> cube = pn.Uniform([0, 0], 1)
        >>> X = cube.sample(4096, seed=0, method="lattice")
        >>> model = pn.LatticeGP(X, (torch.pi * X).sin().square().prod(-1))
        >>> round(pn.integrate_model(model, cube).mean.item(), 10)
        0.25
    """

    _nodes_may_repeat = False

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
    ) -> None:
        train_X, train_Y, train_Yvar, names = read_data(train_X, train_Y, train_Yvar)
        X = as_points(train_X, "train_X")
        Y = as_values(train_Y, X.shape[-2], "train_Y").to(X.device)
        if X.ndim > 2 or Y.ndim > 2:
            raise ValueError("LatticeGP takes n x d nodes and n x m values, without batches.")
        positions = lattice_positions(X)
        if covar_module is None:
            weights = torch.full_like(X[0], 1 / X.shape[-1]).detach()
            options = log_normal("weights", weights, 3.0)
            kernel = ShiftInvariantKernel(2, ard_num_dims=len(weights), **options).to(X)
            kernel.weights = weights
            covar_module = scaled(kernel, output_variances(Y).mean())
        if embeddings.num_outputs(covar_module) > 1:
            raise ValueError("covar_module must be a scalar kernel; the outputs share it.")
        super().__init__(X, train_Y, train_Yvar, covar_module, mean_module)
        if self.train_Yvar is not None and (self.train_Yvar != self.train_Yvar[0, 0]).any():
            raise ValueError("On a lattice, train_Yvar must be the same for all values.")
        self.positions, (self.input_names, self.output_names) = positions, names

    def _condition(self, process: Process, observation: Observation) -> Process:
        if isinstance(process, Prior):
            return OnLattice(process, observation, self.positions.to(process.noise.device))
        return condition(process, observation)


class OnLattice(Process):
    """``prior`` given the values of all its outputs on a lattice, with one solver for them all."""

    def __init__(self, prior: Prior, observation: Observation, positions: Tensor) -> None:
        self.prior, self.dim = prior, prior.dim
        self.num_outputs, self.noise = prior.num_outputs, prior.noise
        self.scalar = Prior(prior.kernel, prior.mean, prior.dim, prior.noise[:1])
        atom = next(observation.functional.terms()).atom
        self.nodes = self.scalar(Evaluation(atom.X))
        column = self.nodes.cross(self.scalar(Evaluation(atom.X[:1])))[..., 0]
        column = in_order(column, positions)
        self._check_circulant(column, atom.X, positions)
        spectrum = eigenvalues(column, torch.as_tensor(observation.noise).mean())
        self.solver = CirculantSolver(spectrum, positions, self.nodes.basis)
        if self.solver.undetermined(self.nodes.basis[:1]).shape[-1]:
            raise ValueError("The lattice has too few nodes to determine the unknown mean.")
        outputs = torch.arange(self.num_outputs, device=positions.device).unsqueeze(0)
        assert observation.values is not None
        values = observation.values.unflatten(-1, (len(positions), -1))
        self.residual = values - known_mean(prior.mean, atom, outputs)

    @torch.no_grad()
    def _check_circulant(self, column: Tensor, X: Tensor, positions: Tensor) -> None:
        rows = slice(None, None, max(len(X) // 11, 1))
        actual = embeddings.covariance(self.prior.kernel, Evaluation(X[rows]), Evaluation(X[rows]))
        expected = column[..., (positions[rows, None] - positions[rows]) % len(X)]
        if ((actual - expected).abs() > 1e-8 * column[..., :1, None]).any():
            raise ValueError(
                f"LatticeGP needs a kernel of (x - x') mod 1, such as ShiftInvariantKernel, but "
                f"this {type(self.prior.kernel).__name__} is not one. Use FunctionalGP."
            )

    @cached_property
    def whitened(self) -> Tensor:
        """``n x m``, the values less their prior mean, whitened."""
        return self.solver.whiten(self.residual)

    def update(self, projection: Projection) -> Tensor:
        """``[batch] x t x m``, what the values add to the means of an atom's ``t`` components."""
        weights = self.solver.whitened_weights(projection)
        if weights.requires_grad or weights[..., 1:, :].any():
            return weights.mT @ self.whitened
        # The integral over the cube reads frequency 0 alone, which needs no transform.
        level = self.residual.mean(-2, keepdim=True).expand_as(self.residual)
        return weights[..., :1, :].mT @ self.solver.whiten(level)[..., :1, :]

    def log_likelihood(self) -> Tensor:
        """The ``[batch]`` log density of the values under the prior."""
        return self.solver.log_likelihood(self.solver.fit(self.residual))

    def project(self, atom: Atom) -> Projection:
        """What the lattice explains of an atom, which is the same for each output."""
        n, count = self.residual.shape[-2], atom.X.shape[:-1].numel()
        if 4 * n * count > MAX_DENSE**2:
            raise ValueError(
                f"{count:,} targets and {n:,} nodes need {8e-9 * n * count:,.1f} GB for a matrix, "
                f"which is too large. Ask for {MAX_DENSE**2 // (4 * n):,} at a time."
            )
        target = self.scalar(Functional([(Term(atom),)]))
        return self.solver.project(self.nodes.cross(target), target.basis)

    def __call__(self, functional: Functional) -> Marginal:
        return _LatticeMarginal(self, self.prior(functional))


class _Part(NamedTuple):
    """A term: its atom's projection, and its ``[batch] x n x k`` outputs and coefficients."""

    projection: Projection
    outputs: Tensor
    coefficient: Tensor


class _LatticeMarginal(Updated):
    process: OnLattice

    def __init__(self, process: OnLattice, before: Marginal) -> None:
        super().__init__(process, before)
        m = process.num_outputs

        def part(term: Term, shape: tuple[int, ...]) -> _Part:
            coefficient = term.atom.X.new_ones(shape) * term.coefficient
            return _Part(process.project(term.atom), term.outputs(m).expand(shape), coefficient)

        self.blocks = [[part(t, block_shape(b, m)) for t in b] for b in self.functional.blocks]

    def _chosen(self, part: _Part) -> Tensor:
        """``[batch] x n x k x m``: each component's coefficient, at its output."""
        chosen = torch.nn.functional.one_hot(part.outputs, self.process.num_outputs)
        return chosen * part.coefficient.unsqueeze(-1)

    @cached_property
    def mean(self) -> Tensor:
        def update(part: _Part) -> Tensor:
            means = self.process.update(part.projection)
            index = part.outputs[(None,) * (means.ndim - part.outputs.ndim)]
            means = means[(None,) * (index.ndim - means.ndim)]
            return (part.coefficient * means.take_along_dim(index, dim=-1)).flatten(-2)

        return self.before.mean + join([sum_of(map(update, block)) for block in self.blocks], -1, 1)

    @property
    def basis(self) -> Tensor:
        return self.before.basis[..., :0]

    @property
    def weights(self) -> Tensor:
        def own(part: _Part) -> Tensor:
            rule = self.process.solver.weights(part.projection)[..., None, :, None]
            return (rule * self._chosen(part).unsqueeze(-2)).flatten(-2).flatten(-3, -2)

        return join([sum_of(map(own, block)) for block in self.blocks], -2)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            own = [sum_of(_variance_fall(s, t) for s in b for t in b) for b in self.blocks]
            return self.before.cross(None) - join(own, -1, 1)
        assert isinstance(other, _LatticeMarginal)
        rows = [
            join([sum_of(_covariance_fall(s, t) for s in a for t in b) for b in other.blocks], -1)
            for a in self.blocks
        ]
        return self.before.cross(other.before) - join(rows, -2)


def _variance_fall(s: _Part, t: _Part) -> Tensor:
    explained, unknown = ((a * b).sum(-2) for a, b in zip(s.projection, t.projection))
    factor = s.coefficient * t.coefficient * (s.outputs == t.outputs)
    return (factor * (explained - unknown).unsqueeze(-1)).flatten(-2)


def _covariance_fall(s: _Part, t: _Part) -> Tensor:
    same = s.outputs[..., None, None] == t.outputs[..., None, None, :, :]
    factor = s.coefficient[..., None, None] * t.coefficient[..., None, None, :, :] * same
    fall = factor * s.projection.reduction(t.projection)[..., :, None, :, None]
    return fall.flatten(-2).flatten(-3, -2)
