"""Measures in Ax's JSON files. The names and fields here are a stored format.

Ax empties a file before it encodes what goes into it, so a measure that could not be encoded would
cost the user the last snapshot. One that has no exact form is therefore stored as draws.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ax.exceptions.core import AxError
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY
from scipy import stats

from pn_torch import measures
from pn_torch.measures import Continuous, Empirical, Measure, as_measure, discretize

# Version 2 adds the record "Named" around a measure of version 1, which has no names.
VERSION = 2

_FIELDS: dict[type, tuple[str, ...]] = {
    measures.Uniform: ("lower", "upper"),
    measures.Lebesgue: ("lower", "upper"),
    measures.Gaussian: ("mean", "covariance"),
    measures.Empirical: ("points", "weights", "sampling_error"),
    measures.Mixture: ("weights", "components"),
    measures.Product: ("factors",),
    measures.UniformSphere: ("dim",),
}


def register_measures(kind: Any = Measure) -> None:
    """Let Ax store every class of measure that has been defined so far."""
    CORE_ENCODER_REGISTRY.setdefault(kind, _encode)
    for subclass in kind.__subclasses__():
        register_measures(subclass)


def _encode(measure: Measure) -> dict[str, Any]:
    if measure.names:
        fields = {"version": VERSION, "names": list(measure.names), "measure": measure.named(None)}
        return {"__type": "pn_torch.Named", **fields}
    name = f"pn_torch.{type(measure).__name__}"
    if type(measure) in _FIELDS:
        return {"__type": name} | {key: getattr(measure, key) for key in _FIELDS[type(measure)]}
    try:
        fields = {"__type": name, **_law(measure)}
        loaded = object_from_json(json.loads(json.dumps(object_to_json(fields))))
        if loaded.sample(16, 0).allclose(measure.sample(16, 0).cpu(), rtol=1e-9, atol=0):
            return fields
    except (AttributeError, AxError, TypeError, ValueError):
        pass
    draws = discretize(measure).points
    warnings.warn(
        f"{measure} has no stored form, so {len(draws):,} draws from it are saved in its place. "
        "They only guide the trials: integrate_experiment takes the measure itself.",
        stacklevel=2,
    )
    return _encode(Empirical(draws))


def _law(measure: Any) -> dict[str, Any]:
    """The name and the arguments of the SciPy or torch distribution behind ``measure``."""
    if frozen := getattr(measure.law, "frozen", None):
        fields = {"name": frozen.dist.name, "args": list(frozen.args), "kwds": frozen.kwds}
        if isinstance(frozen.dist, stats.rv_histogram):
            edges = frozen.dist._hbins
            bins = [np.diff(frozen.dist.cdf(edges)).tolist(), edges.tolist()]
            fields |= {"name": "rv_histogram", "bins": bins}
        return fields
    law = measure.law.distribution
    # A distribution that has both is built from one.
    names = [name for name in law.arg_constraints if name != "probs" or not hasattr(law, "logits")]
    return {"name": type(law).__name__, "args": [], "kwds": {n: getattr(law, n) for n in names}}


def _from_law(name: str, args: list, kwds: dict, bins: list | None = None) -> Measure:
    # The name comes from a file, so it may select nothing but a distribution.
    family = getattr(stats, name, None) if bins is None else stats.rv_histogram(bins, density=False)
    if isinstance(family, stats.rv_continuous):
        return as_measure(family(*args, **kwds))
    family = getattr(torch.distributions, name, None)
    if not isinstance(family, type) or not issubclass(family, torch.distributions.Distribution):
        raise ValueError(f"{name!r} is not a distribution of SciPy or torch.")
    return as_measure(family(**kwds))


def _named(version: int, **fields: Any) -> Measure:
    if version > VERSION:
        raise ValueError(
            f"This measure was saved in format {version}; upgrade pn_torch to load it."
        )
    return fields["measure"].named(fields["names"])


_BUILDERS: dict[type, Callable[..., Measure]] = {kind: kind for kind in _FIELDS}
_BUILDERS |= {measures.Product: lambda factors: measures.Product(*factors), Continuous: _from_law}
CORE_DECODER_REGISTRY.update({f"pn_torch.{kind.__name__}": _BUILDERS[kind] for kind in _BUILDERS})
CORE_DECODER_REGISTRY["pn_torch.Named"] = _named
register_measures()
