"""The usual quantities of a result, as a table."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from pn_torch.inference.result import Result, rounded
from pn_torch.quantities.base import (
    Quantity,
    as_quantities,
    cautions,
    checked_inputs,
    integral_behind,
    joint,
    output_label,
)
from pn_torch.quantities.levels import Quantile
from pn_torch.quantities.moments import Mean, SobolIndices, StdDev
from pn_torch.quantities.output import FULL, QUICK, Effort

_USUAL = Mean(), StdDev(), Quantile(0.05), Quantile(0.5), Quantile(0.95)
_INDICES = SobolIndices("first"), SobolIndices("total")

_READING = (
    "The standard deviation and the quantiles say how the output varies with its inputs.",
    "Each interval says how well that number is known, and more evaluations shrink it.",
)
_DEPENDENT = "The inputs all depend on each other, so they have no Sobol indices."

# The most outputs that are printed.
_PRINTED = 16


class Row(NamedTuple):
    """One estimate, with the ends of its interval. ``input`` is empty except for an index."""

    output: str
    quantity: str
    input: str
    estimate: float
    lower: float
    upper: float


@dataclass(frozen=True, repr=False)
class Summary:
    """What :meth:`Result.summary` returns. It prints as text, and in a notebook as a table.

    Attributes:
        rows: The estimates. ``pandas.DataFrame(summary.rows)`` is a table of them.
        level: The probability of each interval.
        notes: The lines below the table.
    """

    rows: list[Row]
    level: float
    notes: tuple[str, ...]

    def _tables(self) -> Iterator[list[list[str]]]:
        """For each output, its distribution and its inputs' shares, each with a row of headings."""
        interval = f"{100 * self.level:g}% interval"
        outputs = [list(rows) for _, rows in groupby(self.rows, lambda row: row.output)]
        for rows in outputs[:_PRINTED]:
            table = [[f"Distribution of {rows[0].output}", "Estimate", f"Its {interval}"]]
            for row in (row for row in rows if not row.input):
                estimate, lower, upper = rounded(*row[3:])
                table.append([row.quantity, estimate, f"[{lower}, {upper}]"])
            yield table
            indices = [row for row in rows if row.input]
            pairs = zip(indices[: len(indices) // 2], indices[len(indices) // 2 :])
            table = [["Share of its variance", "Alone", interval, "In total", interval]]
            for first, total in sorted(pairs, key=lambda pair: -pair[1].estimate):
                table.append([first.input, *_share(first), *_share(total)])
            yield from [table] * bool(indices)
        if len(outputs) > _PRINTED:
            yield [[f"... and {len(outputs) - _PRINTED:,} more outputs, which are in `rows`"]]

    def __repr__(self) -> str:
        def text(table: list[list[str]]) -> str:
            table = [[c if c.isprintable() else repr(c) for c in cells] for cells in table]
            first, *widths = (max(map(len, column)) for column in zip(*table))
            return "\n".join(
                "   ".join([cells[0].ljust(first), *map(str.rjust, cells[1:], widths)])
                for cells in table
            )

        return "\n\n".join([*map(text, self._tables()), "\n".join(self.notes)])

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            first = f'<{tag} style="text-align: left">{html.escape(cells[0])}</{tag}>'
            rest = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells[1:])
            return f"<tr>{first}{rest}</tr>"

        tables = [
            f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>"
            for head, *body in self._tables()
        ]
        notes = "<br>".join(map(html.escape, self.notes))
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}<p>{notes}</p></div>'


def _share(row: Row) -> list[str]:
    return [f"{row.estimate:.3f}", f"[{row.lower:.3f}, {row.upper:.3f}]"]


def summarize(
    result: Result, others: Sequence[Quantity], level: float, asked: Sequence[Quantity] = ()
) -> Summary:
    """The ``asked`` and the ``others`` as an estimate gives them, and the rest more quickly."""
    integral = integral_behind(result)
    wanted = [*asked, *(q for q in others if q not in asked)]
    wanted = [q for q in as_quantities(wanted) if q not in _INDICES] if wanted else []
    inputs = checked_inputs(integral.measure, wanted)
    usual, indices = [q for q in _USUAL if q not in wanted], _INDICES * (len(inputs.groups) > 1)
    names = [(q.name, "") for q in usual] + [(q.name, x) for q in indices for x in inputs.labels]
    rows = _rows(integral, [*usual, *indices], QUICK, level, names)
    rows += _rows(integral, wanted, FULL, level)
    order = {output_label(integral, j): j for j in range(len(integral.mean))}
    rows.sort(key=lambda row: (order[row.output], bool(row.input)))

    notes = [f"From {len(integral.X):,} evaluations.", *_READING]
    notes += [_DEPENDENT] * (inputs.dim > 1 and not indices)
    notes += [f"Caution: {flag}" for flag in cautions(result, _USUAL)]
    return Summary(rows, level, tuple(notes))


def _rows(
    integral: Result,
    quantities: Sequence[Quantity],
    effort: Effort,
    level: float,
    names: Sequence[tuple[str, str]] = (),
) -> list[Row]:
    """A row for each output and component, under ``names`` or else the quantities' own labels."""
    if not quantities:
        return []
    m = len(integral.mean)
    distribution, labels = joint(integral, quantities, effort, range(m))
    found = replace(integral, distribution=distribution)
    numbers = [t.view(-1, m).mT.tolist() for t in (found.mean, *found.interval(level))]
    return [
        Row(output_label(integral, j), *name, *values)
        for j, columns in enumerate(zip(*numbers))
        for name, *values in zip(names or [(label, "") for label in labels], *columns)
    ]
