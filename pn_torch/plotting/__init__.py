"""Pictures. They need Matplotlib, which the ``plot`` extra installs."""

from pn_torch.plotting.design import criterion

__all__ = ["criterion"]
