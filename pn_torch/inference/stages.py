"""When a run looks at its values."""

from __future__ import annotations

#: Beyond this many nodes, none depends on the values.
ADAPTED = 512

#: The share of each later stage that ignores the values, so that no model chooses its own test.
EXPLORING = 0.25

#: A stage that would add less than this share of the nodes joins its neighbour.
SMALL = 0.15

#: The first stage has so many nodes for each input.
FIRST_PER_INPUT = 8

# Or this share of the budget, if that is more.
_FIRST_SHARE = 0.25

# On fewer values some family may fit well by chance, and a tolerance would pick just those runs.
_EARLY, _EARLY_MARGIN = 32, 10.0


def first_stage(least: float, total: int) -> float:
    """About the size of the first stage: at least ``least``, but at most half of the ``total``."""
    return min(max(_FIRST_SHARE * min(total, ADAPTED), least), total / 2, ADAPTED / 2)


def stage_end(n: int, total: int | None, first: float, fewest: int) -> int:
    """The number of nodes after the stage that follows the first ``n``.

    From ``fewest``, a power of 2, stages end at 16, 24, 32, 48, 64 and so on, which keeps 8 workers
    busy. None ends before ``first``.
    """
    end = fewest
    while end < first or end <= (1 + SMALL) * n:
        end = end * 3 // 2 if end.bit_count() == 1 else end * 4 // 3
    return total if total is not None and total < (1 + SMALL) * end else end


def early_margin(count: int) -> float:
    """How many times within its tolerance a run must be, to stop at ``count`` values."""
    return _EARLY_MARGIN if count < _EARLY else 1.0
