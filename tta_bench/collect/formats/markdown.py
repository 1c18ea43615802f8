"""GitHub-flavored Markdown."""

import re
from collections.abc import Iterable, Sequence

from tta_bench.collect.formats.text import replace_control_characters
from tta_bench.collect.table_layout import FormattedCell, TableLayout

_RANK_DELIMITERS = {1: "**", 2: "_", None: ""}
_LEGEND = (
    r"**Best** and _second best_ in a column; \* p ≤ 0.05 and \*\* p ≤ 0.01 between them, on (target, seed) pairs."
)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", replace_control_characters(text))


def _format_cell(cell: FormattedCell) -> str:
    delimiter = _RANK_DELIMITERS[cell.rank]
    parts = [
        delimiter + escape_markdown(cell.text) + delimiter,
        f"± {cell.std_text}" if cell.std_text else "",
        r"\*" * cell.star_count,
        escape_markdown(cell.suffix),
    ]
    return " ".join(filter(None, parts))


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_table(layout: TableLayout) -> str:
    names = [escape_markdown(f"{title} {name}".strip()) for title, group in layout.header for name in group]
    lines = [f"### {escape_markdown(layout.title)}", "", escape_markdown(layout.caption), ""]
    for section in layout.sections:
        first_name = f"{names[0]} ({escape_markdown(section.title)})" if section.title else names[0]
        lines += [_format_row([first_name, *names[1:]]), _format_row(["---", *["--:"] * (len(names) - 1)])]
        lines += [*(_format_row(map(_format_cell, row)) for row in section.rows), ""]
    if layout.has_ranks:
        lines.append(f"- {_LEGEND}")
    lines += [f"- {escape_markdown(note)}" for note in layout.notes]
    return "\n".join(lines).rstrip() + "\n"


def render_markdown(layouts: Sequence[TableLayout]) -> str:
    return "\n".join(map(_format_table, layouts))
