"""What ``solve_pde`` returns."""

from __future__ import annotations

from functools import cached_property
from typing import cast

from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.inference.errors import Error
from pn_torch.inference.model import CalibratedGP, ModelPosterior
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.result import Result
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.families import Radial
from pn_torch.methods.pde.stretch import as_sums
from pn_torch.tensors import ArrayLike, sum_of, tensors_in


class PDESolution(CalibratedGP):
    """The belief about a PDE's solution that :func:`solve_pde` returns: a BoTorch model.

    Its posterior of any functional includes the allowance for a wrong prior.

    Attributes:
        interior: The ``n x d`` nodes at which the equation holds.
        boundary: The nodes at which the conditions hold, one condition after another.
        inflation: The factor, 1 or more, by which the band is wider than the kernel's own, at
            most, on nine tenths of the domain.
        converged: Whether the tolerance was met; with none, whether the check puts the error below
            1% of the solution's standard deviation.
        reason: Why no more nodes were added.
    """

    interior: Tensor
    boundary: Tensor
    inflation: float = 1.0
    converged: bool = False
    reason: str = ""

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
        return Result.of(
            self.process()(Evaluation(self.train_X[:0])),
            self,
            posterior=posterior,
            inputs=self.input_names,
        )


class Widened(Process):
    """The best member of a fit with the errors of its allowance, for any functional.

    Args:
        fitted: The fit.
        data: Its data, with any graph that the user's coefficients and values have.
        noise: The variance of a new value's noise.
        plain: The ordinary GP that the model would otherwise be.
    """

    num_outputs = 1

    def __init__(self, fitted: Fitted, data: Collocation, noise: Tensor, plain: Process) -> None:
        self.errors, self.noise, self.dim = fitted.errors, noise, plain.dim
        self.best, self.family = fitted.best.process, cast(Radial, fitted.best.family)
        self.unit = fitted.warp.unit
        if any(tensor.requires_grad for tensor in tensors_in([data.functional, data.Y])):
            seen = Observation(self.family.pull(data.functional), data.Y.mT / self.unit)
            self.best = Conditioned(self.family.process(fitted.best.theta), seen)

    def __call__(self, functional: Functional) -> Marginal:
        check_functional(functional, self.dim, 1)
        return _WidenedMarginal(self, functional.to(self.unit.device))


class _WidenedMarginal(Marginal):
    process: Widened

    def __init__(self, process: Widened, functional: Functional) -> None:
        self.best = process.best(process.family.pull(functional))
        if not process.family.stretch:
            super().__init__(process, self.best.functional, self.best.method)
        elif not functional.measures():
            super().__init__(process, functional, self.best.method)
        else:
            super().__init__(process, as_sums(functional), Method.DISCRETIZED)

    @cached_property
    def mean(self) -> Tensor:
        return self.process.unit * self.best.mean.reshape(self.best.basis.shape[:-1])

    @property
    def basis(self) -> Tensor:
        return self.best.basis

    @property
    def weights(self) -> Tensor:
        return self.best.weights

    @cached_property
    def errors(self) -> list[Error]:
        errors = self.process.errors.of(self.functional, self.best)
        return [error._replace(scale=self.process.unit * error.scale) for error in errors]

    @cached_property
    def prior_variance(self) -> Tensor:
        return sum_of(
            scale.square() * (1 if own is None else own.prior_variance)
            for scale, own, *_ in self.errors
        )

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return sum_of(error.stddev().square() for error in self.errors)
        assert isinstance(other, _WidenedMarginal)
        return sum_of(
            a.unsqueeze(-1) * b.unsqueeze(-2) * (1 if own is None else own.cross(theirs))
            for (a, own, *_), (b, theirs, *_) in zip(self.errors, other.errors)
        )
