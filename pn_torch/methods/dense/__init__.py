"""The default method: adaptive nodes, and a dense fit over several families of kernels."""

from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.options import Inference
from pn_torch.methods.dense.result import integral_of
from pn_torch.methods.dense.strategy import Integration

__all__ = ["Inference", "Integration", "TableFit", "integral_of"]
