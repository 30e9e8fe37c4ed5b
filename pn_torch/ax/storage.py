"""Measures in Ax's JSON files, in the forms of :mod:`pn_torch.measures.stored`.

Ax empties a file before it encodes what goes into it, so a measure that could not be encoded would
cost the user the last snapshot. One that has no exact form is therefore stored as draws.
"""

from __future__ import annotations

import json
import warnings
from contextlib import suppress
from typing import Any

from ax.exceptions.core import AxError
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY

from pn_torch.measures import Empirical, Measure, discretize
from pn_torch.measures.stored import BUILDERS, form_of, same_draws

# The kinds that Ax's files hold. Another would need a new version of their format.
_KINDS = ("Uniform", "Lebesgue", "Gaussian", "Empirical", "UniformSphere", "Continuous")
_WRAPPERS = ("Mixture", "Product", "Named")


def register_measures(kind: Any = Measure) -> None:
    """Let Ax store every class of measure that has been defined so far."""
    CORE_ENCODER_REGISTRY.setdefault(kind, _encode)
    for subclass in kind.__subclasses__():
        register_measures(subclass)


def _encode(measure: Measure) -> dict[str, Any]:
    with suppress(AttributeError, AxError, TypeError, ValueError):
        kind, fields = form_of(measure)
        form = {"__type": f"pn_torch.{kind}", **fields}
        if kind in _KINDS + _WRAPPERS and (
            kind != "Continuous" or same_draws(measure, _loaded(form))
        ):
            return form
    draws = discretize(measure).points
    warnings.warn(
        f"{measure} has no stored form, so {len(draws):,} draws from it are saved in its place. "
        "They only guide the trials: integrate_experiment takes the measure itself.",
        stacklevel=2,
    )
    return _encode(Empirical(draws))


def _loaded(form: dict[str, Any]) -> Measure:
    return object_from_json(json.loads(json.dumps(object_to_json(form))))


CORE_DECODER_REGISTRY.update({f"pn_torch.{kind}": BUILDERS[kind] for kind in _KINDS + _WRAPPERS})
register_measures()
