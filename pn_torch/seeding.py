"""Fixed draws from code that can only use torch's global generators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of ``devices``, and put them back afterwards.

    No other is touched. ``torch.manual_seed`` would seed every GPU, even one not yet in use.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for device in (d for d in devices if d.type not in ("cpu", "meta")):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            with backend.device(device):
                backend.manual_seed(seed)
        yield
