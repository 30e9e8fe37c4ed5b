"""Dependent inputs with given marginals."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from pn_torch.measures.alignment import arranged, by_label
from pn_torch.measures.base import Measure, MeasureLike, as_measure
from pn_torch.measures.box import Uniform
from pn_torch.measures.composite import Mixture, Product, product
from pn_torch.measures.continuous import Continuous
from pn_torch.measures.conversion import misread
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.laws import NumPyLaw, probing
from pn_torch.measures.tabulated import Tabulated
from pn_torch.tensors import ArrayLike, as_covariance, as_tensor


class GaussianCopula(Measure):
    """Inputs x_i = F_i^-1(Phi(s_i)), whose normal scores s are N(0, correlation).

    Its standard coordinates are the independent normals L^-1 s, for the Cholesky factor L of the
    correlation (the Nataf transformation).

    Args:
        marginals: A list or a dict of 1-D distributions with densities, or numbers for inputs
            that are held fixed.
        correlation: The ``d x d`` correlation of the normal scores, or one number for every
            pair. For a rank correlation r it is 2 sin(pi r / 6). A labelled one is matched to
            the inputs' names, and may leave out those that are held fixed.

    Example:
        >>> import scipy.stats
        >>> load, area = scipy.stats.gumbel_r(10), scipy.stats.lognorm(0.1)
        >>> pn.GaussianCopula({"load": load, "area": area}, 0.6).names
        ('load', 'area')
    """

    def __init__(
        self, marginals: Sequence[MeasureLike] | Mapping[str, MeasureLike], correlation: ArrayLike
    ) -> None:
        joint = Product(*marginals) if isinstance(marginals, Sequence) else as_measure(marginals)
        if len(joint.blocks()) < joint.dim or joint.mass != 1:
            raise ValueError("marginals must be probability distributions of one input each.")
        self.dim, self.names = joint.dim, joint.names
        self.marginals = [joint.marginal([i]).named(None) for i in range(self.dim)]
        self._varies = [bool(part.bounds.diff(dim=0) > 1e-150) for part in self.marginals]
        if self.names is None:
            names, (correlation,) = by_label(correlation=correlation)
            self.names = names if names and len(names) == self.dim else None
        else:
            free = [name for name, varies in zip(self.names, self._varies) if varies]
            correlation = arranged(correlation, free, "correlation")
        matrix = _correlation(correlation, self._varies).to(joint.device)
        self._scores = Gaussian(matrix.new_zeros(self.dim), matrix)
        self._charts = [
            _chart(part, self.label(i)) if self._varies[i] else Gaussian(part.bounds[0], 0.0)
            for i, part in enumerate(self.marginals)
        ]

    def __repr__(self) -> str:
        return f"GaussianCopula({self.marginals}, {self.correlation.tolist()})"

    @property
    def correlation(self) -> Tensor:
        """The ``d x d`` correlation of the normal scores."""
        return self._scores.covariance

    @property
    def bounds(self) -> Tensor:
        return torch.cat([part.bounds for part in self.marginals], dim=-1)

    @property
    def device(self) -> torch.device:
        return self.correlation.device

    def from_unit(self, U: Tensor) -> Tensor:
        return self.unstandardize(torch.special.ndtri(U))

    def standard(self) -> Measure:
        # An input that is held fixed has a coordinate that is always 0.
        zero = self._scores.mean
        return Gaussian(zero, zero.new_tensor(self._varies)).named(self.names)

    def standardize(self, X: Tensor) -> Tensor:
        scores = [chart.standardize(x) for chart, x in zip(self._charts, X.split(1, dim=-1))]
        root = torch.linalg.cholesky(self.correlation)
        identity = torch.eye(self.dim, dtype=root.dtype, device=root.device)
        return torch.cat(scores, -1) @ torch.linalg.solve_triangular(root, identity, upper=False).mT

    def unstandardize(self, Z: Tensor) -> Tensor:
        scores = (Z @ torch.linalg.cholesky(self.correlation).mT).split(1, dim=-1)
        return torch.cat([chart.unstandardize(s) for chart, s in zip(self._charts, scores)], -1)

    def blocks(self) -> list[list[int]]:
        return self._scores.blocks()

    def marginal(self, dims: Sequence[int]) -> Measure:
        new = copy.copy(self)
        for key in ("marginals", "_varies", "_charts"):
            setattr(new, key, [getattr(self, key)[i] for i in dims])
        vars(new).update(dim=len(dims), _scores=self._scores.marginal(dims))
        found = product(new.marginals) if len(new.blocks()) == new.dim else new
        return found.named(self.names_of(dims))

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        new = copy.copy(self)
        for key in ("marginals", "_charts"):
            moves = zip(getattr(self, key), shift.split(1), scale.split(1))
            setattr(new, key, [part.affine(a, b) for part, a, b in moves])
        return new

    def moments(self, powers: Tensor) -> Tensor:
        """Exact where a product has one input of each dependent group at most."""
        if any(((powers[:, block] > 0).sum(-1) > 1).any() for block in self.blocks()):
            return super().moments(powers)
        return product(self.marginals).moments(powers)


def _correlation(given: ArrayLike, varies: list[bool]) -> Tensor:
    """The checked ``d x d`` matrix, from one for all inputs, or for those that vary."""
    matrix, free = as_tensor(given, "correlation", dtype=None), torch.tensor(varies).nonzero()[:, 0]
    if not matrix.ndim:
        matrix = torch.where(torch.eye(len(free), device=matrix.device) > 0, 1, matrix)
    if matrix.shape == (len(varies), len(varies)):
        matrix = matrix[free][:, free]
    if matrix.shape != (len(free), len(free)):
        raise ValueError(
            f"correlation must be {len(varies)} x {len(varies)}, one row for each marginal, but "
            f"has shape {tuple(matrix.shape)}."
        )
    if not ((matrix.diagonal() - 1).abs() < 1e-5).all():
        raise ValueError(f"correlation must have 1 on its diagonal: {matrix.diagonal().tolist()}.")
    matrix = as_covariance(matrix, "correlation")
    full = torch.eye(len(varies), dtype=matrix.dtype, device=matrix.device)
    full[free.unsqueeze(-1), free] = matrix / matrix.diagonal().outer(matrix.diagonal()).sqrt()
    if torch.linalg.eigvalsh(full.detach())[0] < 1e-12:
        raise ValueError(
            "correlation is singular, so some inputs are functions of others. Leave those out, "
            "and compute them in the integrand."
        )
    return full


def _chart(part: Measure, label: str) -> Any:
    """The same distribution, with its normal score as its standard coordinate."""
    if isinstance(part, Continuous):
        return part
    if isinstance(part, Gaussian):
        unit = Continuous(NumPyLaw("norm()", stats.norm()), part.device)
        return unit.affine(part.mean, part.stddev)
    if isinstance(part, Uniform):
        unit = Continuous(NumPyLaw("uniform()", stats.uniform()), part.device)
        return unit.affine(part.lower, part.upper - part.lower)
    if isinstance(part, Mixture):
        return Continuous(_mixed(part, label), part.device)
    kind = "is discrete" if isinstance(part, Empirical) else "has no known density"
    raise ValueError(
        f"The marginal of {label} {kind}, and a copula needs densities. If that input is "
        "independent, join it to the copula of the others with pn.Product."
    )


def _mixed(mixture: Mixture, label: str) -> NumPyLaw:
    charts = [_chart(part, label).to("cpu") for part in mixture.components]
    supports = np.array([chart.support for chart in charts])

    def logpdf(x: Any) -> Any:
        logs = torch.stack([chart.log_density(torch.from_numpy(x)) for chart in charts], -1)
        return (logs + mixture.weights.cpu().log()).logsumexp(-1).numpy()

    with probing():
        seeds = torch.cat([chart.knots() for chart in charts]).numpy()
        table = Tabulated(logpdf, (supports.min(), supports.max()), seeds)
    if not abs(table.total - 1) < 1e-6:
        raise misread(f"The marginal of {label}", f"its density sums to {table.total:.7g}")
    return NumPyLaw(repr(mixture), table)
