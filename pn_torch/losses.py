"""Losses l(x, a): what it costs to answer ``a`` when the truth is ``x``.

Any callable that maps two ``... x t`` tensors to ``...`` is a loss too. The classes here also
know their Bayes acts and their expectations under a Gaussian.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from statistics import NormalDist
from typing import TypeAlias

import torch
from torch import Tensor

from pn_torch.tensors import EPS, TINY, ArrayLike, as_covariance, as_points, as_tensor, check_finite

__all__ = ["Custom", "Loss", "Norm", "Pinball", "SquaredError", "ZeroOne"]

#: A :class:`Loss`, or a function of the truth and the act.
LossLike: TypeAlias = Callable[[Tensor, Tensor], Tensor]

# The search for a Bayes act starts from the best of this many draws, and takes this many steps.
_STARTS, _STEPS = 16, 40


class Loss(ABC):
    """A loss, with a general search for the Bayes act."""

    @abstractmethod
    def __call__(self, x: Tensor, a: Tensor) -> Tensor:
        """The loss, from two tensors that broadcast to ``... x t`` to ``...``."""

    def expected(self, draws: Tensor, weights: Tensor, act: Tensor) -> Tensor:
        """The weighted mean loss of a ``... x t`` act. Shapes as in :meth:`bayes_act`."""
        return (self(draws, act.unsqueeze(-2)) * weights).sum(-1)

    def bayes_act(self, draws: Tensor, weights: Tensor) -> Tensor:
        """The ``... x t`` act of least expected loss.

        The best of the mean and some draws is refined by Rprop, which uses only the signs of
        gradients and so solves a whole batch at once. The act carries no gradient; by the
        envelope theorem, that of the least expected loss is right without it.

        Args:
            draws: ``... x M x t`` states.
            weights: ``... x M`` probabilities.
        """
        draws, weights = draws.detach(), weights.detach()
        mean = _mean(draws, weights)
        levels = (torch.arange(_STARTS).to(draws) + 0.5) / _STARTS
        few = draws.shape[-2] <= 4 * _STARTS
        starts = draws if few else _ranked(draws, draws[..., :1], weights, levels)
        best, least = self._best_of([mean, *starts.unbind(-2)], draws, weights)
        spread = _mean((draws - mean.unsqueeze(-2)).square(), weights).sqrt()
        start, step = best, torch.zeros_like(best, requires_grad=True)
        optimizer = torch.optim.Rprop([step], lr=0.05, step_sizes=(1e-12, 1.0))
        for _ in range(_STEPS):
            with torch.enable_grad():
                act = start + spread * step
                value = self.expected(draws, weights, act)
                if not value.requires_grad:
                    break
                (step.grad,) = torch.autograd.grad(value.sum(), step)
            best = torch.where((value < least).unsqueeze(-1), act.detach(), best)
            least = torch.fmin(value.detach(), least)
            optimizer.step()
        return best

    def _best_of(self, acts: list[Tensor], draws: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        least, index = torch.stack([self.expected(draws, weights, act) for act in acts]).min(0)
        choices = torch.stack([act.expand(*least.shape, -1) for act in acts])
        return choices.take_along_dim(index[None, ..., None], dim=0)[0], least


class Custom(Loss):
    """Any function as a loss. A bare callable is wrapped in this.

    Args:
        function: Maps the truth and the act, each ``... x t``, to ``...``.
        actions: ``K x t`` acts to choose from, if not every vector is one.

    Example:
        >>> alarm = pn.losses.Custom(lambda x, a: 9 * x * (1 - a) + (1 - x) * a, actions=[0, 1])
        >>> alarm.bayes_act(torch.tensor([[0.0], [1.0]]), torch.tensor([0.8, 0.2])).item()
        1.0
    """

    def __init__(self, function: LossLike, actions: ArrayLike = None) -> None:
        if not callable(function) or isinstance(function, type):
            raise ValueError(
                f"A loss is an object such as pn.losses.Norm(2), or a function of the truth and "
                f"the act, but got {function!r}."
            )
        self.function = function
        self.actions = None if actions is None else as_points(actions, "actions")

    def __call__(self, x: Tensor, a: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(x.shape[:-1], a.shape[:-1])
        value = self.function(x.expand(*shape, -1), a.expand(*shape, -1))
        if not isinstance(value, Tensor) or value.shape not in (shape, (*shape, 1)):
            raise ValueError(
                "A loss must reduce the last dimension of two tensors, from `... x t` to `...`, "
                f"but it mapped {(*shape, x.shape[-1])} to {getattr(value, 'shape', type(value))}."
            )
        return value.to(x).reshape(shape)

    def bayes_act(self, draws: Tensor, weights: Tensor) -> Tensor:
        if self.actions is None:
            return super().bayes_act(draws, weights)
        return self._best_of(list(self.actions.to(draws)), draws.detach(), weights)[0]


class ErrorLoss(Loss):
    """A loss that depends only on the weighted error (x - a) R, with Gaussian closed forms.

    Unless :meth:`log_risk` says otherwise, the loss grows with a norm of that error. The mean of
    a Gaussian is then its Bayes act (Anderson's lemma).

    Attributes:
        root: R: ``None``, a number, its diagonal, or a ``t x r`` matrix.
    """

    root: Tensor | None = None

    @abstractmethod
    def of_error(self, error: Tensor) -> Tensor:
        """The loss of ``... x r`` weighted errors."""

    def log_expected(self, variances: Tensor) -> Tensor | None:
        """log E loss for centred Gaussian weighted errors, if their variances determine it."""
        return None

    def log_risk(self, variances: Tensor) -> Tensor | None:
        """As :meth:`log_expected`, for the Bayes act in place of the mean."""
        return self.log_expected(variances)

    def log_along(self, errors: Tensor, dim: int) -> Tensor:
        """log E loss(r e) over r ~ chi(dim), for each of the ``... x r`` weighted errors e.

        A Gaussian error is A u r, for a uniform direction u. Integrating the radius r out leaves
        less noise in a Monte Carlo average, and no jumps.
        """
        raise NotImplementedError(f"{type(self).__name__} needs log_expected or log_along.")

    def __call__(self, x: Tensor, a: Tensor) -> Tensor:
        return self.of_error(weigh(x - a, self.root))


class SquaredError(ErrorLoss):
    """(x - a)^T Λ (x - a): by default the sum of squares over the target's components.

    Args:
        weight: Λ: a number, ``t`` weights, or a positive semi-definite ``t x t`` matrix.

    Example:
        >>> pn.losses.SquaredError([1, 0.25])(torch.tensor([3.0, 4.0]), torch.zeros(2)).item()
        13.0
    """

    def __init__(self, weight: ArrayLike = None) -> None:
        self.root = _square_root(weight)

    def of_error(self, error: Tensor) -> Tensor:
        return error.square().sum(-1)

    def log_expected(self, variances: Tensor) -> Tensor:
        return variances.sum(-1).log()

    def bayes_act(self, draws: Tensor, weights: Tensor) -> Tensor:
        return _mean(draws, weights)


class Norm(ErrorLoss):
    """(sum_i w_i ‖x_i - a_i‖^p)^(power / p), and the largest ‖x_i - a_i‖^power for infinite p.

    Args:
        p: The order, from 1 to ``math.inf``.
        power: The exponent of the norm.
        weight: One weight or ``t``. Quadrature weights make this the L^p norm of a function.
    """

    def __init__(self, p: float = 2.0, power: float = 1.0, weight: ArrayLike = None) -> None:
        if not (p >= 1 and 0 < power < math.inf):
            raise ValueError(f"A Norm needs p >= 1 and power > 0, but got {p} and {power}.")
        self.p, self.power = float(p), float(power)
        if weight is not None:
            weight = _weights(weight)
            self.root = weight ** (1 / p) * (weight > 0)

    def _norm(self, error: Tensor) -> Tensor:
        if self.p <= 2:
            return torch.linalg.vector_norm(error, self.p, dim=-1)
        norm = error.abs().amax(-1)
        if math.isfinite(self.p):
            unit = norm.detach().clamp_min(TINY)  # so that high powers stay in range
            norm = unit * torch.linalg.vector_norm(error / unit.unsqueeze(-1), self.p, dim=-1)
        return norm

    def of_error(self, error: Tensor) -> Tensor:
        return self._norm(error) ** self.power

    def log_along(self, errors: Tensor, dim: int) -> Tensor:
        q = self.power
        moment = q / 2 * math.log(2) + math.lgamma((dim + q) / 2) - math.lgamma(dim / 2)
        return q * self._norm(errors).clamp_min(TINY).log() + moment

    def log_expected(self, variances: Tensor) -> Tensor | None:
        q = self.power
        if q != self.p and variances.shape[-1] > 1:
            return None
        moment = math.lgamma((q + 1) / 2) - math.log(math.pi) / 2
        return (q / 2 * (2 * variances).log()).logsumexp(-1) + moment


class ZeroOne(ErrorLoss):
    """1 outside the ball (x - a)^T Λ (x - a) <= epsilon^2, and 0 inside.

    Args:
        epsilon: The tolerance. 0 suits a discrete quantity, such as whether a level is exceeded.
        weight: Λ, as for :class:`SquaredError`.
    """

    def __init__(self, epsilon: float = 0.0, weight: ArrayLike = None) -> None:
        if not 0 <= epsilon < math.inf:
            raise ValueError(f"epsilon must be finite and not negative, but is {epsilon}.")
        self.epsilon, self.root = float(epsilon), _square_root(weight)

    def of_error(self, error: Tensor) -> Tensor:
        return (torch.linalg.vector_norm(error, dim=-1) > self.epsilon).to(error)

    def log_expected(self, variances: Tensor) -> Tensor | None:
        if variances.shape[-1] > 1:
            return None
        return math.log(2) + torch.special.log_ndtr(-self.epsilon / variances[..., 0].sqrt())

    def log_along(self, errors: Tensor, dim: int) -> Tensor:
        a, x = dim / 2, self.epsilon**2 / 2 / errors.square().sum(-1).clamp_min(TINY**0.5)
        x = x.clamp_min(TINY)
        tail = torch.special.gammaincc(x.new_tensor(a), x)
        # Where the chi-squared tail underflows, its leading term still ranks designs.
        far = tail < 1e-290
        leading = a * x.log() - x - math.lgamma(a) - torch.where(far, x - a + 1, 1.0).log()
        return torch.where(far, leading, torch.where(far, 1.0, tail).log())


class Pinball(ErrorLoss):
    """The sum of level (x_i - a_i) where the answer is too low, and (1 - level) (a_i - x_i) else.

    Its Bayes act is the quantile at ``level``, which lies strictly between 0 and 1.
    """

    def __init__(self, level: float) -> None:
        if not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, but is {level}.")
        self.level = float(level)

    def of_error(self, error: Tensor) -> Tensor:
        return torch.maximum(self.level * error, (self.level - 1) * error).sum(-1)

    def log_expected(self, variances: Tensor) -> Tensor:
        return (variances.sqrt().sum(-1) * NormalDist().pdf(0)).log()

    def log_risk(self, variances: Tensor) -> Tensor:
        normal = NormalDist()
        return (variances.sqrt().sum(-1) * normal.pdf(normal.inv_cdf(self.level))).log()

    def bayes_act(self, draws: Tensor, weights: Tensor) -> Tensor:
        return _ranked(draws, draws, weights, draws.new_tensor([self.level])).squeeze(-2)


def as_loss(loss: LossLike | None) -> Loss:
    """A :class:`Loss` as it is, a function as :class:`Custom`, and ``None`` as squared error."""
    return SquaredError() if loss is None else loss if isinstance(loss, Loss) else Custom(loss)


def as_quantity(transform: Callable[[Tensor], Tensor] | None, draws: Tensor, name: str) -> Tensor:
    """The ``... x k`` quantity that a loss compares, from ``... x t`` draws."""
    if transform is None:
        return draws
    values = transform(draws)
    if not isinstance(values, Tensor) or draws.shape[:-1] not in (values.shape, values.shape[:-1]):
        raise ValueError(
            f"{name} must map a tensor `... x t` to `...` or `... x k`, but it mapped "
            f"{tuple(draws.shape)} to {getattr(values, 'shape', type(values).__name__)}."
        )
    return values.to(draws).reshape(*draws.shape[:-1], -1)


def weigh(values: Tensor, root: Tensor | None) -> Tensor:
    """``... x t`` values times :attr:`ErrorLoss.root`."""
    if root is None:
        return values
    if root.ndim and len(root) != values.shape[-1]:
        raise ValueError(
            f"The weights are for {len(root)} components, but the target has {values.shape[-1]}."
        )
    return values @ root.to(values) if root.ndim == 2 else values * root.to(values)


def _weights(weight: ArrayLike) -> Tensor:
    weight = check_finite(as_tensor(weight, "weight"), "weight").detach()
    if weight.ndim > 1 or (weight < 0).any() or not weight.any():
        raise ValueError("weight must be a number or a vector, not negative and not all zero.")
    return weight


def _square_root(weight: ArrayLike) -> Tensor | None:
    """R with R R^T = Λ, and as many columns as Λ has rank."""
    if weight is None:
        return None
    if as_tensor(weight, "weight").ndim < 2:
        return _weights(weight).sqrt()
    matrix = as_covariance(weight, "weight").detach()
    # Unit diagonal first, so that the rank does not depend on the components' units.
    scale = _weights(matrix.diagonal()).sqrt()
    unit = torch.where(scale > 0, scale, 1.0)
    values, vectors = torch.linalg.eigh(matrix / unit / unit.unsqueeze(-1))
    keep = values > 8 * len(values) * EPS * values[-1]
    return scale.unsqueeze(-1) * vectors[:, keep] * values[keep].sqrt()


def _mean(draws: Tensor, weights: Tensor) -> Tensor:
    return (weights.unsqueeze(-2) @ draws).squeeze(-2)


def _ranked(draws: Tensor, keys: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """The draws at the weighted quantiles of ``keys`` (1 or t columns): ``... x levels x t``."""
    batch = torch.broadcast_shapes(draws.shape[:-2], weights.shape[:-1])
    order = keys.mT.argsort(-1).expand(*batch, -1, -1)
    cumulative = weights.expand(*batch, -1).unsqueeze(-2).take_along_dim(order, -1).cumsum(-1)
    ranks = torch.searchsorted(cumulative, (levels * cumulative[..., -1:]).contiguous())
    return draws.expand(*batch, -1, -1).take_along_dim(order.gather(-1, ranks).mT, -2)
