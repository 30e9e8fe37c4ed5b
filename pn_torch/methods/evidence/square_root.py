"""The square-root warp."""

from __future__ import annotations

import copy
import math

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.families.base import Family
from pn_torch.families.setting import Charts, Setting
from pn_torch.functionals import Evaluation
from pn_torch.gp.prior import Prior
from pn_torch.gp.repeats import is_new
from pn_torch.inference.average import best_only
from pn_torch.inference.data import Data
from pn_torch.inference.fit import Effort
from pn_torch.inference.record import Fitter
from pn_torch.inference.warps import Warp
from pn_torch.measures import Empirical
from pn_torch.measures.alignment import read_data
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.methods.evidence.warped import WarpedGP, as_scalar_data
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.models.hyperparameters import input_spans, scaled
from pn_torch.tensors import TINY, ArrayLike, check_finite

# A value may pass the bound by this many standard deviations of its noise.
_SLACK = 6


class SquareRootGP(WarpedGP):
    """WSABI-L: a model of a function with a known bound, f = lower + g^2 / 2 or upper - g^2 / 2.

    If the zero-mean GP g has the posterior mean m and covariance C, then f has the mean
    lower + m^2 / 2 and, to first order, the covariance m(x) C(x, x') m(x'). That vanishes where m
    does, so the model sees no risk far from its nodes. Source: Gunter et al. (2014), *Sampling for
    Inference in Probabilistic Models with Fast Bayesian Quadrature*.

    Args:
        train_X: ``n x d`` nodes.
        train_Y: ``n`` values of f.
        train_Yvar: Their noise variances. ``None`` means no noise.
        covar_module: The kernel of g, used as given. By default an RBF and a product Matérn-5/2
            kernel are fitted, and the more probable one is kept.
        lower: The bound below f. It is 0 if neither bound is given.
        upper: Or the bound above f.
        fitter: Makes the fit. :func:`~pn_torch.load` passes one that needs no search.

    Example:
        >>> X = torch.linspace(-4, 4, 24, dtype=torch.float64)
        >>> model = pn.SquareRootGP(X, (-4 * X**2).exp())
        >>> round(pn.integrate_model(model, pn.Gaussian(0, 1)).mean.item(), 3)
        0.333
    """

    @any_grad_mode
    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        covar_module: Kernel | None = None,
        *,
        lower: float | None = None,
        upper: float | None = None,
        fitter: Fitter | None = None,
    ) -> None:
        super().__init__()
        train_X, train_Y, train_Yvar, names = read_data(train_X, train_Y, train_Yvar)
        self.input_names, self.output_names = names
        X, Y, Yvar = as_scalar_data(train_X, train_Y, train_Yvar)
        self.train_X, self.train_Y = X, check_finite(Y, "train_Y")
        bounds = [float(bound) for bound in (lower, upper) if bound is not None] or [0.0]
        if len(bounds) > 1 or not math.isfinite(bounds[0]):
            raise ValueError(f"Give one finite bound, not lower={lower} and upper={upper}.")
        self.offset, self.sign = bounds[0], 1.0 if upper is None else -1.0
        excess, spread = self.sign * (Y - self.offset), 0.0 if Yvar is None else Yvar.sqrt()
        if (past := excess < -_SLACK * spread).any():
            row = int(past.nonzero()[0, 0])
            raise ValueError(
                f"train_Y has {Y[row].item()} in row {row}, past the bound {self.offset}."
            )
        if not (excess > 0).any():
            raise ValueError(f"Every value is at the bound {self.offset}, so the scale is unknown.")
        latent = (2 * excess.clamp_min(0)).sqrt()
        # The delta method, kept finite at the bound, where g is about the root of the noise.
        noise = None if Yvar is None else Yvar / (latent.square() + spread).clamp_min(TINY)
        kernel = copy.deepcopy(covar_module) or _kernel(X, latent, noise, fitter or Fitter())
        self.base = FunctionalGP(X, latent, noise, kernel, ZeroMean())
        self.requires_grad_(False)

    def unwarp(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        latent = torch.where(latent.abs() > 1e-150, latent, 1e-150)
        return (latent.square() / 2).log(), 2 / latent


class _AroundZero(Family):
    """A stationary kernel with a mean of zero, which is the bound."""

    @property
    def lengthscale(self) -> Tensor:
        return input_spans(self.setting.X) / 4

    def process(self, theta: Tensor) -> Prior:
        return Prior(self.kernel(theta), ZeroMean(), self.width, self.noise(theta))

    def warp(self, Y: Tensor) -> Warp:
        return Warp(Y, origin=0.0)


def _kernel(X: Tensor, G: Tensor, noise: Tensor | None, fit: Fitter) -> Kernel:
    """The more probable of a product Matérn-5/2 and an RBF kernel for the ``n x 1`` values of g."""
    rows = is_new(X, X[:0])
    data = Data(Evaluation(X[rows]), G[rows], None if noise is None else noise[rows].sqrt())
    setting = Setting(X, G, Charts(Empirical(X)))
    families = [_AroundZero(setting, setting.charts.own, nu) for nu in (2.5, math.inf)]
    fitted = fit(families, data, average=best_only, effort=Effort(40, TUNING.gain))
    best, family = fitted.best, fitted.best.family
    assert isinstance(family, Family)
    kernel = family.module(best.theta[: len(family.root)])
    return scaled(kernel, (best.scale * fitted.warp.unit.square())[0])
