"""Probabilistic numerics for PyTorch, GPyTorch and BoTorch."""

import importlib

from pn_torch import kernels
from pn_torch.functionals import Evaluation, Functional, Integral

# Scaffolding while the layers are being built: re-export what each one has so far.
for _name in (
    "measures embeddings models losses operators criteria acquisition estimate study "
    "quadrature multi_fidelity pde evidence test_functions"
).split():
    try:
        _module = importlib.import_module(f"pn_torch.{_name}")
    except Exception as _error:
        if getattr(_error, "name", None) != f"pn_torch.{_name}":
            print(f"pn_torch.{_name} does not import: {_error!r}")
    else:
        if _name not in ("losses", "operators", "test_functions"):
            globals().update({k: getattr(_module, k) for k in getattr(_module, "__all__", ())})
