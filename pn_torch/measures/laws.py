"""The functions of a 1-D distribution with a density."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.tensors import TensorTree


class Law(TensorTree, ABC):
    """What :class:`Continuous` needs of a distribution.

    With ``upper``, probabilities count from the upper end, so that small ones keep their digits.

    Attributes:
        support: The ends of the support.
        breaks: Points at which the density is known to jump.
    """

    support: tuple[float, float]
    breaks: Sequence[float] = ()

    @abstractmethod
    def log_density(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def probability(self, x: Tensor, upper: bool = False) -> Tensor:
        """The mass below ``x``, or above it."""

    @abstractmethod
    def quantile(self, p: Tensor, upper: bool = False) -> Tensor:
        """The inverse of :meth:`probability`."""

    def draw(self, u: Tensor) -> Tensor:
        """Uniform numbers as draws. Journals record these, so they never change."""
        return self.quantile(u)


class NumPyLaw(Law):
    """A law from the functions of a frozen SciPy distribution, or of anything that has them.

    Args:
        name: What to call it.
        functions: An object with ``support``, ``logpdf``, ``cdf``, ``ppf``, ``sf`` and ``isf``.
        upper: Another, whose ``sf`` and ``isf`` are better.
        frozen: The frozen distribution that the user gave, from which it can be made again.
    """

    def __init__(self, name: str, functions: Any, upper: Any = None, frozen: Any = None) -> None:
        self.name, self.frozen = name, frozen
        self.functions, self.upper = functions, upper or functions
        start, end = functions.support()
        self.support = float(start), float(end)

    def __repr__(self) -> str:
        return self.name

    def log_density(self, x: Tensor) -> Tensor:
        return through_numpy(self.functions.logpdf, x)

    def probability(self, x: Tensor, upper: bool = False) -> Tensor:
        return through_numpy(self.upper.sf if upper else self.functions.cdf, x)

    def quantile(self, p: Tensor, upper: bool = False) -> Tensor:
        return through_numpy(self.upper.isf if upper else self.functions.ppf, p)


def through_numpy(function: Callable[[Any], Any], x: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.as_tensor(np.asarray(function(x.detach().cpu().numpy()))).to(x)


@contextmanager
def probing() -> Iterator[list[warnings.WarningMessage]]:
    """For calls that look for where a distribution's functions fail, about which these may warn."""
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as warned:
        yield warned
