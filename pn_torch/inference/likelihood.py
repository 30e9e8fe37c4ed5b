"""The marginal likelihood of a family's parameters, with its gradient and its information."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pn_torch.gp.solvers.likelihood import Misfit
from pn_torch.inference.gram import Gram
from pn_torch.tensors import TINY, Array

# The most functions from which the information is measured.
_INFORMATIVE = 4


@dataclass(frozen=True, eq=False)
class Model:
    """``k`` functions y ~ N(H beta, s K(theta) + noise), with flat priors on beta and on log s.

    Without noise each function's s is integrated out. With it, log s is the last entry of theta.

    Attributes:
        gram: Maps the other entries to K.
        basis: H, ``n x r`` independent columns.
        values: ``n x k``.
        noise: ``n`` variances, or ``None``.
        log_slope: The ``k`` means of log |dy/dg|, which return a density to the user's units.
        precision: That of the prior of K's parameters.
        flat: Those whose prior is flat. Their precision only damps a step.
    """

    gram: Callable[[Array], Gram]
    basis: Array
    values: Array
    noise: Array | None
    log_slope: Array
    precision: Array
    flat: slice = field(default_factory=lambda: slice(0))


class Likelihood:
    """That of a model at ``theta``.

    With P as in ``DenseSolver.precision``, a = P y / sqrt(s) and v_p = (dK/dtheta_p) a, the loss
    has the gradient tr((P - a a^T) dK/dtheta_p) / 2. The average information, which needs no second
    derivative, is v_p^T P v_q / 2, less the part that an unknown s takes up. Source: Gilmour,
    Thompson and Cullis (1995), *Average Information REML*.

    Attributes:
        scores: The ``k`` logarithms of the marginal likelihood times the prior of theta.
        loss: Minus their mean, or infinity in place of NaN.
        likeliest_scale: The ``k`` values of s that suit the residuals best.
    """

    def __init__(self, model: Model, theta: Array) -> None:
        own = theta[: len(model.precision)]
        self.model, self.theta, self.gram = model, theta, model.gram(own)
        matrix, self.dof = self.gram.matrix, len(model.basis) - model.basis.shape[-1]
        if model.noise is not None:
            matrix = matrix + np.diag(model.noise / np.exp(theta[-1]))
        self.misfit = misfit = Misfit(matrix, model.basis, model.values)
        self.scale = self.likeliest_scale = misfit.squares / max(self.dof, 1) + TINY
        if model.noise is None:
            deviance = self.dof * (1 + np.log(self.scale))
        else:
            self.scale = np.exp(theta[-1:])
            deviance = self.dof * theta[-1] + misfit.squares / self.scale
        self.pull = model.precision @ own
        self.pull[model.flat] = 0
        shared = misfit.log_det + self.pull @ own
        self.scores = -0.5 * (deviance + shared) - self.dof * model.log_slope
        loss = -float(self.scores.sum()) / len(self.scores)
        self.loss = math.inf if math.isnan(loss) else loss

    @cached_property
    def _dual(self) -> Array:
        """The ``n x k`` columns a."""
        return self.misfit.dual() / np.sqrt(self.scale)

    @cached_property
    def _weights(self) -> Array:
        """Twice the gradient of the loss in K."""
        return self.misfit.precision(less=self._dual / math.sqrt(self._dual.shape[-1]))

    def gradient(self) -> Array:
        """That of the loss in theta."""
        return self._gradient(self.gram.gradient(self._weights))

    def information(self) -> Array:
        """``P x P``, without the prior's."""
        return self._information(self.gram.changes(self._dual[:, :_INFORMATIVE]))

    def leverage(self, entries: slice) -> Array:
        """The ``n`` shares by which fitting K's ``entries`` has shrunk each left-out residual.

        To first order they are coefficients on the columns v_p, so they take
        P V (V^T P V + precision)^-1 V^T P from P, whose diagonal divides those residuals.
        """
        whitener, dual = self.misfit.whitener(), self._dual
        V = whitener @ self.gram.changes(dual[:, :1])[entries, :, 0].T
        solved = np.linalg.solve(V.T @ V + self.model.precision[entries, entries], V.T @ whitener)
        return (solved * (V.T @ whitener)).sum(0) / (np.square(whitener).sum(0) + TINY)

    def derivatives(self) -> tuple[Array, Array]:
        """The gradient, and the information with the prior's, which stands for the Hessian."""
        return self._derivatives

    @cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        gradient, changes = self.gram.derivatives(self._weights, self._dual[:, :_INFORMATIVE])
        hessian, own = self._information(changes), len(gradient)
        hessian[:own, :own] += self.model.precision
        return self._gradient(gradient), hessian

    def _gradient(self, of_gram: Array) -> Array:
        if self.model.noise is None:
            return of_gram / 2 + self.pull
        shrinking = self.misfit.squares.mean() + self._weights.diagonal() @ self.model.noise
        return np.append(of_gram / 2 + self.pull, (self.dof - shrinking / self.scale) / 2)

    def _information(self, changes: Array) -> Array:
        dual, noise, k = self._dual, self.model.noise, changes.shape[-1]
        if noise is not None:  # K a, up to a part in H that P does not see
            own = self.model.values / np.sqrt(self.scale) - noise[:, None] / self.scale * dual
            changes = np.concatenate([changes, own[None, :, :k]])
        rows = changes.transpose(0, 2, 1)
        whitened = self.misfit.whiten(rows.reshape(-1, len(dual)).T).T.reshape(len(rows), -1)
        information = whitened @ whitened.T
        if noise is None:
            along = (rows * dual.T[:k]).sum(-1)
            information -= along @ along.T / max(self.dof, 1)
        return information / (2 * k)
