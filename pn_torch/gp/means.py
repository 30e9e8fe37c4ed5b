"""Functionals of a prior mean, known or unknown."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from gpytorch.means import ConstantMean, LinearMean, Mean, MultitaskMean, ZeroMean
from torch import Tensor

from pn_torch.embeddings.polynomial import monomial_powers
from pn_torch.functionals import Atom
from pn_torch.measures import Empirical, NoExactRule
from pn_torch.tensors import ArrayLike, as_count, as_tensor, sum_of


class UnknownMean(Mean, ABC):
    """A mean sum_j beta_j h_j(x), whose coefficients have a flat prior and are integrated out."""

    @abstractmethod
    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        """The atom applied to each h_j, for the given outputs: ``[batch] x n x k x p``."""

    def forward(self, x: Tensor) -> Tensor:
        raise TypeError(f"{type(self).__name__} has no values; it works in pn_torch's models only.")


class DerivedMean(Mean, ABC):
    """A known mean that is made from another, and gives its own functionals."""

    @abstractmethod
    def of(self, atom: Atom, outputs: Tensor) -> Tensor:
        """What :func:`known_mean` returns."""


class PolynomialMean(UnknownMean):
    """An unknown polynomial for each output. Quadrature is then exact for such polynomials.

    Degree 0 is the default unknown constant. Source: Karvonen, Oates and Särkkä (2018),
    *A Bayes-Sard Cubature Method*.

    Args:
        degree: The largest total degree.
        bounds: A ``2 x d`` box around the data. It only rescales the monomials, which matters
            for rounding when the inputs are far from [-1, 1].
    """

    def __init__(self, degree: int = 0, bounds: ArrayLike = None) -> None:
        super().__init__()
        self.degree = as_count(degree, "degree")
        self.register_buffer("bounds", None if bounds is None else as_tensor(bounds, "bounds"))

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        if not self.degree:
            monomials = torch.full_like(atom.X[..., :1], float(not any(atom.order)))
        else:
            factor: Tensor | float = 1.0
            if self.bounds is not None:
                width = self.bounds[1] - self.bounds[0]
                width = torch.where(width > 0, width, 1.0)
                atom, factor = atom.affine(-self.bounds.sum(0) / width, 2 / width)
            monomials = factor * atom.monomials(monomial_powers(atom.dim, self.degree).to(outputs))
        own = outputs.unsqueeze(-1) == torch.arange(num_outputs, device=outputs.device)
        return (own.unsqueeze(-1) * monomials[..., None, None, :]).flatten(-2)


def known_mean(mean: Mean, atom: Atom, outputs: Tensor) -> Tensor:
    """The atom applied to a mean with known values: broadcasts to ``[batch] x n x k``."""
    if isinstance(mean, DerivedMean):
        return mean.of(atom, outputs)
    if type(mean) is MultitaskMean:
        parts = (known_mean(part, atom, outputs) for part in mean.base_means)
        return sum_of(part * (outputs == i) for i, part in enumerate(parts))
    if type(mean) is ZeroMean or isinstance(mean, UnknownMean):
        return torch.zeros_like(atom.X[..., :1])
    if type(mean) is ConstantMean:
        constant = mean.constant[..., None, None]
        return torch.full_like(atom.X[..., :1], float(not any(atom.order))) * constant
    if type(mean) is LinearMean:
        monomials = atom.monomials(monomial_powers(atom.dim, 1).to(outputs))
        bias = 0.0 if mean.bias is None else mean.bias.unsqueeze(-1)
        return monomials[..., 1:] @ mean.weights.double() + monomials[..., :1] * bias
    if atom.is_value:
        return mean(atom.X).unsqueeze(-1)
    if isinstance(atom.measure, Empirical):
        values = known_mean(mean, atom.at(atom.measure.points), outputs[..., :1, :1])
        return atom.measure.rule_weights @ values.unflatten(-2, (atom.X.shape[-2], -1))
    raise NoExactRule(f"The mean {type(mean).__name__} has no exact derivatives or integrals.")
