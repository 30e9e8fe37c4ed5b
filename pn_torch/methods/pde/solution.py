"""What ``solve_pde`` returns."""

from __future__ import annotations

from functools import cached_property

from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.inference.model import CalibratedGP, ModelPosterior
from pn_torch.inference.posterior import Error, Fitted
from pn_torch.inference.result import Result
from pn_torch.tensors import ArrayLike, sum_of


class PDESolution(CalibratedGP):
    """The belief about a PDE's solution that :func:`solve_pde` returns: a BoTorch model.

    Its posterior of any functional includes the allowance for a wrong prior.

    Attributes:
        interior: The ``n x d`` nodes at which the equation holds.
        boundary: The nodes at which the conditions hold, one condition after another.
        inflation: The factor, 1 or more, by which the band is wider than the kernel's own, at
            most, on nine tenths of the domain.
    """

    interior: Tensor
    boundary: Tensor
    inflation: float = 1.0

    def predict(self, X: ArrayLike) -> Result:
        """The solution at ``n x d`` points, in bounded memory for any ``n``.

        Returns:
            A result whose ``mean``, ``stddev`` and ``interval()`` are each ``n x 1``.
        """
        return self._result().predict(X)

    def paths(self, X: ArrayLike, count: int, seed: int = 0) -> Tensor:
        """``count x n x 1`` joint draws of the solution at ``n x d`` points, fixed by ``seed``."""
        return self._result().paths(X, count, seed)

    def _result(self) -> Result:
        """A result with no number of its own, and this model behind it."""
        posterior = ModelPosterior(self)
        posterior.size = sum(seen.functional.size() for seen in self.observations)
        return Result.of(self.process()(Evaluation(self.interior[:0])), self, posterior=posterior)


class Widened(Process):
    """The mean of ``plain`` with the errors of ``fitted``, which are exact for any functional.

    Args:
        fitted: The fit.
        noise: The variance of a new value's noise.
        plain: The best member as an ordinary GP, in the user's units and with their gradients.
    """

    num_outputs = 1

    def __init__(self, fitted: Fitted, noise: Tensor, plain: Process) -> None:
        self.fitted, self.noise, self.plain, self.dim = fitted, noise, plain, plain.dim

    def __call__(self, functional: Functional) -> Marginal:
        return _WidenedMarginal(self, self.plain(functional))


class _WidenedMarginal(Marginal):
    process: Widened

    def __init__(self, process: Widened, plain: Marginal) -> None:
        super().__init__(process, plain.functional, plain.method)
        self.plain = plain

    @property
    def mean(self) -> Tensor:
        return self.plain.mean

    @property
    def basis(self) -> Tensor:
        return self.plain.basis

    @property
    def weights(self) -> Tensor:
        return self.plain.weights

    @cached_property
    def errors(self) -> list[Error]:
        fitted = self.process.fitted
        errors = fitted.errors.at(self.functional, fitted.best(self.functional))
        return [error._replace(scale=fitted.warp.unit * error.scale) for error in errors]

    @cached_property
    def prior_variance(self) -> Tensor:
        return sum_of(
            scale.square() * (1 if own is None else own.prior_variance)
            for scale, own in self.errors
        )

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return sum_of(error.stddev().square() for error in self.errors)
        assert isinstance(other, _WidenedMarginal)
        return sum_of(
            a.unsqueeze(-1) * b.unsqueeze(-2) * (1 if own is None else own.cross(theirs))
            for (a, own), (b, theirs) in zip(self.errors, other.errors)
        )
