"""Measures as names and numbers, for files. The names and fields here are a stored format.

A name from a file is only ever looked up among the measures below, and among the distributions and
transforms of SciPy and torch.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.distributions as td
from scipy import stats
from torch import Tensor

from pn_torch.measures.base import Measure, as_measure
from pn_torch.measures.bijected import law_behind
from pn_torch.measures.box import Lebesgue, Uniform
from pn_torch.measures.categorical import Categorical
from pn_torch.measures.composite import Mixture, Product
from pn_torch.measures.continuous import Continuous
from pn_torch.measures.copula import GaussianCopula
from pn_torch.measures.draws import Draws
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.region import Region
from pn_torch.measures.sphere import UniformSphere
from pn_torch.tensors import map_tensors

# Version 2 adds the record "Named" around a measure of version 1, which has no names.
VERSION = 2

_FIELDS: dict[type, tuple[str, ...]] = {
    Uniform: ("lower", "upper"),
    Lebesgue: ("lower", "upper"),
    Region: ("lower", "upper"),
    Gaussian: ("mean", "covariance"),
    Empirical: ("points", "weights", "sampling_error"),
    Mixture: ("weights", "components"),
    Product: ("factors",),
    UniformSphere: ("dim",),
    GaussianCopula: ("marginals", "correlation"),
}

# Where an attribute is not called after its argument, and the arguments that define no law.
_ATTRIBUTES = {"base_distribution": "base_dist"}
_IGNORED = ("validate_args", "cache_size", "lims", "covariance_matrix", "precision_matrix")


class NoStoredForm(ValueError):
    """A measure holds code, such as a user's class or a limit that is a function."""


def form_of(item: Any) -> tuple[str, dict[str, Any]]:
    """The kind of a measure, or of a part of one, and the arguments of that kind's builder."""
    if isinstance(item, td.Distribution | td.Transform):
        return "Torch", _torch_arguments(item)
    if not isinstance(item, Measure):
        raise NoStoredForm(f"{item!r} has no stored form.")
    if item.names:
        return "Named", {"version": VERSION, "names": list(item.names), "measure": item.named(None)}
    if type(item) in _FIELDS:
        return type(item).__name__, {key: getattr(item, key) for key in _FIELDS[type(item)]}
    if type(item) is Categorical:
        if not all(type(label) in (str, int, float, bool, type(None)) for label in item.labels):
            raise NoStoredForm(f"{item!r} has labels that are neither text nor numbers.")
        return "Categorical", {"labels": json.dumps(item.labels), "weights": item.weights}
    if type(item) is Draws:
        return "Draws", item.fields()
    law: Any = item.law if type(item) is Continuous else None
    if hasattr(law, "distribution"):
        return "Continuous", {"args": [], **_torch_arguments(law.distribution)}
    if isinstance(frozen := getattr(law, "frozen", None), stats.gaussian_kde):
        fields = {"dataset": frozen.dataset, "weights": frozen.weights, "factor": frozen.factor}
        return "KernelDensity", fields
    if frozen is None:
        raise NoStoredForm(f"{item!r} has no stored form.")
    fields = {"name": frozen.dist.name, "args": list(frozen.args), "kwds": frozen.kwds}
    if type(frozen.dist) is stats.rv_histogram:
        edges = frozen.dist._hbins
        bins = [np.diff(frozen.dist.cdf(edges)).tolist(), edges.tolist()]
        return "Continuous", fields | {"name": "rv_histogram", "bins": bins}
    if type(frozen.dist) is not type(getattr(stats, frozen.dist.name, None)):
        raise NoStoredForm(f"{item!r} is not one of SciPy's own.")
    return "Continuous", fields


def _torch_arguments(item: Any) -> dict[str, Any]:
    """The name of its class in torch, and the arguments. A GPyTorch prior is its distribution."""
    if isinstance(item, td.transforms._InverseTransform):
        return {"name": "inverse", "kwds": {"transform": item.inv}}
    kind = next(k for k in type(item).__mro__ if k.__module__.startswith("torch.distributions"))
    if not type(item).__module__.startswith(("torch.", "gpytorch.", "pn_torch.")):
        raise NoStoredForm(f"{type(item).__name__} is not one of torch's own.")
    names = [name for name in inspect.signature(kind).parameters if name not in _IGNORED]
    # A distribution that has both is built from one.
    names = [name for name in names if name != "probs" or "logits" not in names]
    kwds = {name: getattr(item, _ATTRIBUTES.get(name, name)) for name in names}
    return {"name": kind.__name__, "kwds": kwds}


def _from_torch(name: str, kwds: dict[str, Any]) -> Any:
    if name == "inverse":
        return kwds["transform"].inv
    kind = getattr(td, name, None)
    if not (isinstance(kind, type) and issubclass(kind, td.Distribution | td.Transform)):
        raise ValueError(f"{name!r} is not a distribution of SciPy or torch.")
    return kind(**kwds)


def _from_law(
    name: str, args: list, kwds: dict, bins: list | None = None, float32: bool = False
) -> Measure:
    family = getattr(stats, name, None) if bins is None else stats.rv_histogram(bins, density=False)
    if not isinstance(family, stats.rv_continuous):
        kwds = {key: map_tensors(v, Tensor.float) for key, v in kwds.items()} if float32 else kwds
        return as_measure(_from_torch(name, kwds))
    return as_measure(family(*map(float, args), **{key: float(v) for key, v in kwds.items()}))


def _from_kde(dataset: Tensor, weights: Tensor, factor: float) -> Measure:
    return as_measure(stats.gaussian_kde(dataset.numpy(), float(factor), weights.numpy()))


def _named(version: int, **fields: Any) -> Measure:
    if version > VERSION:
        raise ValueError(
            f"This measure was saved in format {version}; upgrade pn_torch to load it."
        )
    return fields["measure"].named(fields["names"])


#: For each kind, what makes it from its fields.
BUILDERS: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in _FIELDS} | {
    "Product": lambda factors: Product(*factors),
    "Categorical": lambda labels, weights: Categorical(dict(zip(json.loads(labels), weights))),
    "Continuous": _from_law,
    "Draws": Draws.restored,
    "KernelDensity": _from_kde,
    "Torch": _from_torch,
    "Named": _named,
}


def encode(item: Any) -> Any:
    """A measure as dicts and lists of text, numbers and arrays.

    Raises:
        NoStoredForm: If they would not give the same measure back.
    """
    if isinstance(item, str | int | float | np.number | np.ndarray | Tensor | None):
        return item
    if isinstance(item, list | tuple):
        return list(map(encode, item))
    if isinstance(item, dict):
        return {key: encode(value) for key, value in item.items()}
    # Draws are stored as their distribution if they can be, since a prior uses its density.
    if (law := law_behind(item)) is not None and not item.names:
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):
            form = {"kind": "Continuous", "args": [], **encode(_torch_arguments(law))}
            if same_draws(item, decode(form)):
                return form
    try:
        kind, fields = form_of(item)
        form = {"kind": kind, **encode(fields)}
        if kind not in ("Continuous", "KernelDensity"):
            return form
        # Other libraries' classes may hold more than their arguments tell. Torch's Gumbel, for one,
        # holds numbers that it derived from them in the precision in which they came.
        for tried, rounding in ((form, 0.0), (form | {"float32": True}, 2.0**-23)):
            if same_draws(item, decode(tried), rounding):
                return tried
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise NoStoredForm(str(error)) from error
    raise NoStoredForm(f"{item!r} is more than its arguments.")


def decode(form: Any) -> Any:
    """The inverse of :func:`encode`, on the CPU."""
    if isinstance(form, list):
        return list(map(decode, form))
    if isinstance(form, np.ndarray):
        return torch.as_tensor(form)
    if not isinstance(form, dict):
        return form.detach().cpu() if isinstance(form, Tensor) else form
    fields = {key: decode(value) for key, value in form.items() if key != "kind"}
    return BUILDERS[form["kind"]](**fields) if "kind" in form else fields


def same_draws(measure: Measure, other: Measure, rounding: float = 0.0) -> bool:
    """Whether a measure that was built again on the CPU is the first, up to rounding."""
    draws = measure.sample(16, 0).cpu()
    return other.sample(16, 0).allclose(draws, 1e-9, rounding * draws.abs().median().item())
