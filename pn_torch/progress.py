"""The progress bar of anything that may take long."""

from __future__ import annotations

import threading

from tqdm import tqdm


class Bar(tqdm):
    """tqdm shares its lock with forked processes, so one that is killed could hang the rest."""

    _lock = threading.RLock()
    monitor_interval = 0
