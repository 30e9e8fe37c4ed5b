"""Families of Gaussian processes, among which the data choose. Each has a file of its own.

Pass a list of them, and of GPyTorch kernels, as ``families=`` to :func:`~pn_torch.integrate` or its
kin. A subclass of :class:`Family` is a new one.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeAlias

from gpytorch.kernels import Kernel
from linear_operator.utils.errors import NanError

from pn_torch.families.additive import Additive
from pn_torch.families.average import Average
from pn_torch.families.base import Family
from pn_torch.families.breaks import Broken
from pn_torch.families.directions import Directions
from pn_torch.families.from_kernel import FromKernel
from pn_torch.families.gradients import WithGradients
from pn_torch.families.growth import Growth
from pn_torch.families.local import Local
from pn_torch.families.nugget import Nugget
from pn_torch.families.peak import Peak
from pn_torch.families.polynomial import Polynomial
from pn_torch.families.setting import Charts, Setting
from pn_torch.families.sides import TwoSided
from pn_torch.families.sphere import Sphere, SphereNugget
from pn_torch.families.stationary import Stationary
from pn_torch.families.taylor import Taylor
from pn_torch.functionals import Evaluation
from pn_torch.measures import Uniform

__all__ = [
    "Additive",
    "Average",
    "Broken",
    "Directions",
    "Family",
    "Growth",
    "Local",
    "Nugget",
    "Peak",
    "Polynomial",
    "Setting",
    "Sphere",
    "SphereNugget",
    "Stationary",
    "Taylor",
    "TwoSided",
    "WithGradients",
    "default",
]

#: A subclass of :class:`Family`, or a GPyTorch kernel.
FamilyLike: TypeAlias = type[Family] | Kernel


def default() -> list[FamilyLike]:
    """The families of a default call. Each search starts from the best of those before it."""
    kinds = Stationary, Sphere, Polynomial, Broken, TwoSided, Growth, Additive, Taylor, Local
    return [*kinds, Nugget, SphereNugget, Directions, Peak, WithGradients, Average]


def as_families(given: Any) -> tuple[FamilyLike, ...]:
    """A family, a kernel or a list of them, checked. Kernels are copied."""
    found = default() if given is None else given if isinstance(given, list | tuple) else [given]
    for each in found or [given]:
        if not (isinstance(each, Kernel) or isinstance(each, type) and issubclass(each, Family)):
            raise TypeError(
                "families must list GPyTorch kernels, such as PeriodicKernel() with its brackets, "
                f"or subclasses of pn.families.Family without any, but has {each!r}. For the "
                "default's too, write [*pn.families.default(), kernel]."
            )
    return tuple(
        FromKernel.checked(k) if isinstance(k, Kernel) else k for k in dict.fromkeys(found)
    )


def check_families(families: Iterable[FamilyLike], dim: int) -> None:
    """Let the user's own meet ``dim`` inputs, so that a mistake costs no evaluation."""
    if own := [each for each in families if not getattr(each, "optional", False)]:
        X = (cube := Uniform([1] * dim, 2)).sample(8, seed=0)
        for family in variants(own, Setting(X, X[:, :1], Charts(cube))):
            with suppress(NanError):  # these are not the measure's points
                family.covariance(X.new_zeros(len(family.root)), family.pull(Evaluation(X)))


def variants(families: Iterable[FamilyLike], setting: Setting) -> list[Family]:
    """Each form that the ``families`` take in a ``setting``, in the order in which to try them."""
    found: list[Family] = []
    for each in families:
        if isinstance(each, Kernel):
            found.append(FromKernel.of(each, setting, {family.name for family in found}))
        else:
            found += each.variants(setting)
    return found
