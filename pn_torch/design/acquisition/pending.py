"""Pending nodes of an acquisition function that may sit inside BoTorch's wrappers."""

from __future__ import annotations

import copy
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction, FixedFeatureAcquisitionFunction
from torch import Tensor

from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.models.view import training_data


def _wrapped(acqf: AcquisitionFunction) -> dict[str, AcquisitionFunction]:
    children = acqf.named_children()
    return {name: child for name, child in children if isinstance(child, AcquisitionFunction)}


def with_pending(acqf: Any, X: Tensor) -> AcquisitionFunction:
    """A copy of ``acqf`` with the ``n x d`` points ``X`` pending too. It shares the model."""
    new = copy.copy(acqf)
    new._modules, new._buffers = dict(acqf._modules), dict(acqf._buffers)
    if isinstance(acqf, FixedFeatureAcquisitionFunction):
        X = acqf._construct_X_full(X)
    for name, inner in (wrapped := _wrapped(acqf)).items():
        setattr(new, name, with_pending(inner, X))
    if not wrapped:
        pending = getattr(acqf, "X_pending", None)
        new.set_X_pending(X if pending is None else torch.cat([pending.to(X), X]))
    return new


def taken_nodes(acqf: Any) -> list[Tensor]:
    """Sets of ``n x d`` nodes that are pending, or whose values the model knows exactly."""
    if wrapped := _wrapped(acqf):
        sets = [X for inner in wrapped.values() for X in taken_nodes(inner)]
        if isinstance(acqf, FixedFeatureAcquisitionFunction):
            free = [i for i, k in enumerate(acqf._selector) if k < acqf.d - acqf.values.shape[-1]]
            sets = [X[(acqf._construct_X_full(X[:, free]) == X).all(-1)][:, free] for X in sets]
        return sets
    nodes = [getattr(acqf, "X_pending", None)]
    if isinstance(acqf, DesignAcquisition) and acqf.observes_values:
        exact = not (acqf.belief.process.noise.any() if acqf.noise is None else acqf.noise)
        nodes.append(training_data(acqf.model)[0] if exact else None)
    return [X.detach().flatten(end_dim=-2) for X in nodes if X is not None]
