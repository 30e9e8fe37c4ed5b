"""What a fit chooses among."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.process import Process
from pn_torch.inference.errors import Error
from pn_torch.inference.gram import AutogradGram, Gram, with_noise
from pn_torch.inference.likelihood import Model
from pn_torch.inference.rules import Focus
from pn_torch.inference.warps import Warp
from pn_torch.measures import Measure
from pn_torch.tensors import Array


class ProcessFamily(ABC):
    """Gaussian processes of unit scale, with ``P`` parameters theta ~ N(0, root root^T).

    Attributes:
        name: What the diagnostics call it.
        kind: Families of one kind differ only in smoothness. A fit climbs from one to the next,
            and so passes over those that cannot win.
        nu: Its smoothness.
        root: The ``P x P`` lower triangular root of the prior covariance. ``P`` may be 0.
        optional: Whether it is passed over once another predicts every value to rounding.
        refines: Whether it is worth a try only if its warp has done about as well as any.
        own_scale: The weight of its fitted scale, beside that of the residuals nearby, in the
            allowance. A family for functions with local features has little use for one scale.
        optimism: The factor by which its residuals understate the variance between the nodes.
        has_embeddings: Whether it has exact integrals wherever a product kernel has.
        is_local: Whether its winning shows that f is harder in some places than in others.
        follows_tails: Whether it goes on growing beyond the nodes, so that they should follow.
        largest_break: The ``k`` sizes of its jumps, in latent units, which no residual shows.
        is_given: Whether it is a user's, whose parameters may be many, or fixed to many digits.
        is_flexible: Whether it has parameters enough to suit a few nodes one by one.
        is_linear: Whether its mean is a weighted sum of the latent values, and of nothing else.
        is_refuted: Whether the data rule it out, whatever its score.
        state: What it has fitted by itself, besides theta, which a record keeps.
        is_exact: Whether it can do better than a kernel's solve, whose rounding is about 1e-8.
        is_floor: Whether no other family may be used whose integral is more in doubt.
        extends: The kind from whose best fit its search starts, unless that is far behind.
        restarts: From how many of its best starts a search begins.
        flat: The entries of theta that have a flat prior, of which the root gives only the range.
            They may be very many, so the score that ranks the family has them integrated out.
        bounds: The least and the largest theta.
    """

    name: str
    kind: str
    nu: float = math.inf
    root: Tensor
    optional = False
    refines = False
    has_embeddings = True
    is_local = False
    follows_tails = False
    largest_break: Tensor | float = 0.0
    own_scale = 0.5
    optimism = 1.0
    is_given = False
    is_flexible = False
    is_linear = True
    is_refuted = False
    state: Tensor | None = None
    is_exact = False
    is_floor = False
    extends = ""
    restarts = 1
    flat = slice(0)
    bounds: tuple[Tensor | float, Tensor | float] = (-25.0, 25.0)

    @abstractmethod
    def process(self, theta: Tensor) -> Process:
        """The prior, on the coordinates of :meth:`pull`. It is differentiable in ``theta``."""

    def gram(self, observed: Functional) -> Callable[[Array], Gram]:
        """The prior's covariance of pulled observations, as a function of theta."""
        return partial(AutogradGram, self.covariance, observed, self.root)

    def covariance(self, theta: Tensor, observed: Functional) -> Tensor:
        """The same at one theta: ``n x n``, with the noise."""
        marginal = self.process(theta)(observed)
        return with_noise(marginal.cross(marginal), marginal.noise)

    def basis(self, observed: Functional) -> Tensor:
        """``n x p`` columns that span the unknown mean at pulled observations."""
        return self.process(self.root.new_zeros(len(self.root)))(observed).basis

    def log_density_of_mean(self, observed: Functional, values: Tensor) -> Tensor | float:
        """That of the part of ``k x n`` values that only this family's unknown mean spans.

        The likelihood leaves that part out, and could not be compared with another's without it.
        """
        return 0.0

    def pull(self, functional: Functional) -> Functional:
        """A functional of the user's function, as one of the process: a change of coordinates."""
        return functional

    def integral(self, measure: Measure | None = None) -> Functional | None:
        """The pulled integral against a measure, or the fit's own, if it may have a closed form."""
        return None

    def errors(self, theta: Tensor, X: Tensor, mean: Tensor) -> list[Error]:
        """What no residual shows, at ``[batch] x 1 x t x d`` points with the latent ``mean``."""
        return []

    def focus(self, theta: Tensor) -> Focus:
        """Where a sum over the measure needs its points."""
        return Focus()

    def is_underdetermined(self, values: float) -> bool:
        """Whether so many different values are too few to fix the ``flat`` entries of theta."""
        return False

    def warp(self, Y: Tensor) -> Warp:
        """The map between the ``n x k`` values and those of the process."""
        return Warp(Y)

    def observation(self, theta: Tensor, seen: Observation) -> Observation:
        """What the process is given, if the warp or the noise depends on ``theta``.

        The family's score must then account for that warp's Jacobian.
        """
        return seen

    def conditioned(self, theta: Tensor, seen: Observation) -> Conditioned:
        """The process given the values."""
        return Conditioned(self.process(theta), self.observation(theta, seen))

    def canonical(self, theta: Tensor) -> Tensor:
        """Of all theta that give the same process, the one for which ``root`` is the range."""
        return theta

    def scored(self, model: Model, observed: Functional) -> Model:
        """The model whose likelihood is the family's score, given that of the values' prior."""
        return model

    def restore(self, state: Tensor) -> None:
        """Take a recorded :attr:`state`, in place of fitting one."""
        vars(self)["state"] = state

    def roughest(self, theta: Tensor) -> tuple[ProcessFamily, Tensor]:
        """A like family whose paths are continuous and no more, and its theta for this one's."""
        return self, theta

    def shares_coordinates(self, other: ProcessFamily) -> bool:
        """Whether ``other`` is sure to :meth:`pull` as this one does."""
        return other is self

    def blurred(self, width: float) -> ProcessFamily | None:
        """If its kernel has a kink wherever two points share an input, one without those kinks.

        That kernel is averaged over ``width`` lengthscales around its second point.
        """
        return None

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        """``S x P`` values of theta to try first, given the best family so far and its theta."""
        return self.root.new_zeros(1, len(self.root))
