"""The process that a kernel and a mean define."""

from __future__ import annotations

from functools import cached_property

import torch
from gpytorch.kernels import Kernel, RBFKernel
from gpytorch.means import Mean
from torch import Tensor

from pn_torch import embeddings
from pn_torch.embeddings.outputs import components
from pn_torch.embeddings.pair import Pair, Rule, in_chunks
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.means import UnknownMean, known_mean
from pn_torch.gp.process import Marginal, Process
from pn_torch.measures import NoExactRule


class Prior(Process):
    """GP(mean, kernel) on R^dim, with the ``[batch] x m`` observation ``noise``."""

    def __init__(self, kernel: Kernel, mean: Mean, dim: int, noise: Tensor) -> None:
        self.kernel, self.mean, self.dim, self.noise = kernel, mean, dim, noise
        self.num_outputs = noise.shape[-1]

    @cached_property
    def level(self) -> Tensor | None:
        """k(x, x), if it is one constant."""
        if not _is_level(self.kernel) or _has_graph(self.kernel):
            return None
        with torch.inference_mode(False):
            origin = Evaluation(self.noise.new_zeros(1, self.dim))
            return embeddings.covariance(self.kernel, origin, None, 1)[0]

    @cached_property
    def scalar_rule(self) -> Rule | None:
        """The kernel's rule, if there is one output, no batch, and no known mean."""
        if (
            self.num_outputs > 1
            or self.kernel.batch_shape
            or not isinstance(self.mean, UnknownMean)
        ):
            return None
        first, *others = components(self.kernel)
        return None if others else first.rule

    def __getstate__(self) -> dict[str, object]:
        """Without the rule, which may be a local function."""
        return {name: value for name, value in vars(self).items() if name != "scalar_rule"}

    def __call__(self, functional: Functional) -> PriorMarginal:
        check_functional(functional, self.dim, self.num_outputs)
        if functional.device != self.noise.device:
            functional = functional.to(self.noise.device)
        if functional.is_values and functional.blocks[0][0].output is None and self.scalar_rule:
            return _Values(self, functional)
        try:
            return PriorMarginal(self, *embeddings.make_exact(self.kernel, functional))
        except NoExactRule:  # the mean has none
            discrete = embeddings.discretized(functional)
            return PriorMarginal(self, discrete, embeddings.Method.DISCRETIZED)


def check_functional(functional: Functional, dim: int, num_outputs: int) -> None:
    """Refuse a functional of a function with other inputs or more outputs."""
    if functional.dim != dim:
        raise ValueError(
            f"The dimensions differ: the model has {dim} inputs, but the points or the measure "
            f"have {functional.dim}."
        )
    for term in functional.terms():
        term.shape(num_outputs)  # refuses a gradient that does not name its outputs
        if term.output is not None and (term.output >= num_outputs).any():
            raise ValueError(
                f"Output {int(term.output.max())} does not exist: the model has {num_outputs}."
            )


class PriorMarginal(Marginal):
    """A functional under a :class:`Prior`."""

    process: Prior

    def __init__(self, prior: Prior, functional: Functional, method: embeddings.Method) -> None:
        super().__init__(prior, functional, method)
        mean, m = prior.mean, prior.num_outputs
        self._mean = functional.apply(lambda a, i: known_mean(mean, a, i).unsqueeze(-1), m)
        if isinstance(mean, UnknownMean):
            self._basis = functional.apply(lambda atom, i: mean.basis(atom, i, m), m)
        else:
            self._basis = torch.zeros_like(self._mean[..., :0])

    @property
    def mean(self) -> Tensor:
        return self._mean.squeeze(-1)

    @property
    def basis(self) -> Tensor:
        return self._basis

    def _covariance(self, other: Functional | None) -> Tensor:
        prior = self.process
        return embeddings.covariance(prior.kernel, self.functional, other, prior.num_outputs)

    @cached_property
    def prior_variance(self) -> Tensor:
        return self._covariance(None)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self.prior_variance
        if other is self and self.mean.shape[-1] == 1:
            return self.prior_variance.unsqueeze(-1)  # a double integral can be costly
        covariance = self._covariance(other.functional)
        if other is self:
            vars(self).setdefault("prior_variance", covariance.diagonal(dim1=-2, dim2=-1).clone())
        return covariance


class _Values(PriorMarginal):
    """The values of one output. An optimiser asks for a few at a time, so each call counts."""

    def __init__(self, prior: Prior, functional: Functional) -> None:
        Marginal.__init__(self, prior, functional, embeddings.Method.CLOSED_FORM)
        term = functional.blocks[0][0]
        self.atom, shape = term.atom, term.atom.X.shape[:-1]
        self._mean = self.atom.X.new_zeros(*shape, 1)
        basis = prior.mean.basis(self.atom, term.outputs(1), 1)
        self._basis = basis.expand(*shape, 1, -1).squeeze(-2)

    def _covariance(self, other: Functional | None) -> Tensor:
        prior = self.process
        if other is None:
            level = prior.level
            return super()._covariance(None) if level is None else level.expand(self.mean.shape)
        term = other.blocks[0][0]
        if not (other.is_values and term.output is None and other.dim == prior.dim):
            return super()._covariance(other)
        pair, rule = Pair(self.atom, term.atom), prior.scalar_rule
        if not (rule and all(shape := pair.shape)):
            return super()._covariance(other)
        matrix = in_chunks(rule, pair)
        return matrix if matrix.shape == shape else matrix.expand(shape)


def _is_level(kernel: Kernel) -> bool:
    """Whether k(x, x) is one number. A subclass does not inherit ``is_level``."""
    kinds = (type(part) for part in kernel.modules() if isinstance(part, Kernel))
    return all(kind is RBFKernel or vars(kind).get("is_level") for kind in kinds)


def _has_graph(kernel: Kernel) -> bool:
    held = [item for part in kernel.modules() for item in vars(part).values()]
    tensors = [*held, *kernel.parameters(), *kernel.buffers()]
    return any(isinstance(item, Tensor) and item.requires_grad for item in tensors)
