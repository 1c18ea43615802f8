"""Aligned columns for a terminal."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from rich.cells import cell_len

from tta_bench.collect.table_layout import FormattedCell, Section, TableLayout

_COLUMN_SEPARATOR = "  "
_LINE_WIDTH = 120
_RANK_MARKS = {1: "▲", 2: "△", None: ""}
_LEGEND = "▲ best and △ second best in a column; * p ≤ 0.05 and ** p ≤ 0.01 between them, on (target, seed) pairs."


def replace_control_characters(text: str) -> str:
    """Replace line breaks, escape codes and other unprintable characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def _format_cell(cell: FormattedCell) -> str:
    marks = _RANK_MARKS[cell.rank] + "*" * cell.star_count
    parts = [cell.text, f"± {cell.std_text}" if cell.std_text else "", marks, cell.suffix]
    return replace_control_characters(" ".join(filter(None, parts)))


def _format_row(cells: Sequence[str], widths: Sequence[int]) -> str:
    padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
    return _COLUMN_SEPARATOR.join(padded).rstrip()


def _wrap_text(text: str, line_width: int) -> str:
    return textwrap.fill(replace_control_characters(text), line_width, break_long_words=False, break_on_hyphens=False)


def _compute_span(widths: Sequence[int]) -> int:
    return sum(widths) + len(_COLUMN_SEPARATOR) * (len(widths) - 1)


def format_grid(layout: TableLayout) -> list[str]:
    """Return the lines of the header and the rows. The last is a rule as wide as the table."""
    names = [replace_control_characters(name) for _, group in layout.header for name in group]
    bodies = [[list(map(_format_cell, row)) for row in section.rows] for section in layout.sections]
    widths = [max(map(cell_len, column)) for column in zip(names, *[*body for body in bodies], strict=True)]
    group_titles = [replace_control_characters(title) for title, _ in layout.header]
    group_widths, start = [], 0
    for title, (_, group) in zip(group_titles, layout.header, strict=True):
        stop = start + len(group)
        widths[stop - 1] += max(cell_len(title) - _compute_span(widths[start:stop]), 0)
        group_widths.append(_compute_span(widths[start:stop]))
        start = stop
    table_width = _compute_span(widths)
    lines = [_format_row(group_titles, group_widths), _format_row(names, widths)]
    for section, body in zip(layout.sections, bodies, strict=True):
        title = f"── {replace_control_characters(section.title)} " if section.title else ""
        lines.append(title + "─" * (table_width - cell_len(title)))
        lines += [_format_row(row, widths) for row in body]
    return [*lines, "─" * table_width]


def _select_groups(layout: TableLayout, start: int, stop: int) -> TableLayout:
    """Return the first group of columns, which names the rows, and the groups from `start` to `stop`."""
    offsets = [0, *accumulate(len(names) for _, names in layout.header)]
    sections = [
        Section(section.title, [[*row[: offsets[1]], *row[offsets[start] : offsets[stop]]] for row in section.rows])
        for section in layout.sections
    ]
    return replace(layout, header=[layout.header[0], *layout.header[start:stop]], sections=sections)


def _split_to_width(layout: TableLayout, width: int) -> Iterator[TableLayout]:
    """Yield consecutive groups of columns that fit `width`. A single group is never split."""
    start = 1
    for stop in range(2, len(layout.header)):
        if cell_len(format_grid(_select_groups(layout, start, stop + 1))[-1]) > width:
            yield _select_groups(layout, start, stop)
            start = stop
    yield _select_groups(layout, start, len(layout.header))


def _format_table(layout: TableLayout, line_width: int) -> str:
    parts = _split_to_width(layout, line_width) if line_width else [layout]
    grid, line_width = [*format_grid(part) for part in parts], line_width or _LINE_WIDTH
    heading = [_wrap_text(layout.title, line_width), _wrap_text(layout.caption, line_width), ""]
    notes = [_LEGEND, *layout.notes] if layout.has_ranks else layout.notes
    return "\n".join([*heading, *grid, *(_wrap_text(note, line_width) for note in notes)]) + "\n"


def render_text(layouts: Sequence[TableLayout], line_width: int | None = None) -> str:
    """Return the tables, with their text wrapped and their columns split to fit `line_width`.

    By default that is the terminal's width. Without a terminal or the variable COLUMNS, each table stays whole.
    """
    line_width = line_width or shutil.get_terminal_size(fallback=(0, 0)).columns
    return "\n".join(_format_table(layout, line_width) for layout in layouts)
