"""The names of inputs and outputs, and how two lists of labels are matched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from pn_torch.measures.tables import (
    Labels,
    column_labels,
    series_name,
    upright,
)

Names: TypeAlias = tuple[str, ...] | None

#: For each categorical input by its column, the label that each number there stands for.
Categories: TypeAlias = dict[int, dict[float, Any]]


class Columns(tuple[str, ...]):
    """The names of some inputs, if they have any, which also know the inputs' ``categories``."""

    categories: Categories


def with_categories(names: Names, categories: Categories) -> Names:
    """``names``, such that ``read_table`` turns labels into their numbers."""
    if not categories:
        return names
    columns = Columns(names or ())
    columns.categories = categories
    return columns


def label_text(label: Any) -> str:
    """A category's label as a file or a table of text has it."""
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return str(getattr(label, "__name__", label))


def as_names(labels: Labels) -> Names:
    """Labels as the names of inputs. Numbers, which pandas gives by default, name nothing."""
    if not labels or not all(isinstance(label, str) for label in labels):
        return None
    return tuple(map(heading, labels))


def input_names(X: Any) -> Names:
    """The names that a table's columns give to the inputs, unless they repeat."""
    return None if isinstance(X, Tensor) else _distinct(as_names(column_labels(X)))


def output_names(Y: Any, X: Any = None) -> Names:
    """The names of the outputs whose values at ``X`` are ``Y``, unless they repeat.

    They are the name of a series, or any labels of columns but 0, 1, 2, ..., such as times.
    """
    labels = column_labels(upright(Y, None, X))
    if labels is None:
        return as_names([series_name(Y)])
    return None if is_default(labels) else _distinct(tuple(map(heading, labels)))


def _distinct(names: Names) -> Names:
    return names if names and len(set(names)) == len(names) else None


def heading(label: Any) -> str:
    """The text by which labels are matched."""
    return str(label).strip()  # a header that was typed as "a, b" holds " b"


def is_default(labels: Sequence[Any]) -> bool:
    """Whether they are 0, 1, 2, ..., as pandas gives where there are none."""
    return list(labels) == list(range(len(labels)))


def listed(labels: Sequence[Any]) -> str:
    """The first few, for a message."""
    return ", ".join(map(repr, labels[:12])) + (", ..." if len(labels) > 12 else "")


def positions(labels: Sequence[Any], wanted: Sequence[Any], name: str, kind: str) -> list[int]:
    """Where each of ``wanted`` stands among ``labels``, which an error calls ``kind``."""
    texts, own = [heading(label) for label in labels], [heading(label) for label in wanted]
    counts, places = Counter(texts), {text: i for i, text in enumerate(texts)}
    if missing := [label for label, text in zip(wanted, own) if text not in places]:
        raise ValueError(f"{name} has no {kind} {listed(missing)}; it has {listed(labels)}.")
    others = places.keys() - set(own)
    for label, text in zip(wanted, own):
        if counts[text] > 1:
            raise ValueError(f"{name} has the {kind} {label!r} more than once.")
        if f"{text}.1" in others:
            raise ValueError(
                f"{name} has the {kind} {label!r} and also '{text}.1', which is how pandas reads a "
                "repeated heading. Drop the one that is not meant."
            )
    return [places[text] for text in own]


def output_index(output: int | str, names: Names, count: int) -> int:
    """The place among ``count`` outputs of one that is given by its index or its name."""
    if names and output in names:
        return names.index(output)
    if isinstance(output, str) or output not in range(-count, count):
        raise ValueError(f"Output {output!r} does not exist: f has {list(names or ()) or count}.")
    return int(output) % count


def permutation(labels: Sequence[Any], wanted: Sequence[Any], name: str, kind: str) -> list[int]:
    """As :func:`positions`, where no label may be left over."""
    order = positions(labels, wanted, name, kind)
    if others := [labels[i] for i in sorted(set(range(len(labels))) - set(order))]:
        raise ValueError(
            f"{name} has the {kind} {listed(others)}, where only {listed(wanted)} belong."
        )
    return order
