"""Format-independent headers and cells, and the formatting of numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

MISSING_VALUE_TEXT = "–"

type Header = list[tuple[str, list[str]]]
"""Groups of columns: each group's name, and the names of its columns."""


@dataclass(frozen=True)
class FormattedCell:
    """A cell's text and marks. `value` is what the HTML report sorts by."""

    text: str
    value: float | None = None
    std_text: str = ""
    rank: int | None = None
    star_count: int = 0
    marks: str = ""
    interval_text: str = ""
    tooltip: str = ""

    @property
    def suffix(self) -> str:
        return f"{self.marks} {self.interval_text}".strip()


@dataclass(frozen=True)
class Section:
    """Consecutive rows under one title, which may be empty."""

    title: str
    rows: list[list[FormattedCell]]


@dataclass(frozen=True)
class TableLayout:
    """One table, ready for any of the human-readable formats. `rule` is its selection rule, if it has one."""

    title: str
    caption: str
    header: Header
    sections: list[Section]
    notes: list[str] = field(default_factory=list)
    rule: str = ""

    @property
    def has_ranks(self) -> bool:
        return any(cell.rank for section in self.sections for row in section.rows for cell in row)


@dataclass(frozen=True)
class Report:
    """One value of `--report`: tables for reading, and the same numbers as records for CSV and JSON."""

    layouts: Sequence[TableLayout]
    records: Sequence[dict[str, Any]]


def format_number(value: float | None, decimals: int = 1) -> str:
    """Format a value with no negative zero, or as a dash if it is missing."""
    return MISSING_VALUE_TEXT if value is None or math.isnan(value) else f"{value:z,.{decimals}f}"


def format_number_cell(value: float | None, decimals: int = 1) -> FormattedCell:
    """Return a sortable cell with the text of `format_number`."""
    return FormattedCell(format_number(value, decimals), None if value is None or math.isnan(value) else value)


def format_signed(value: float, decimals: int = 1) -> str:
    """Format a change with its sign, unless it rounds to zero."""
    return format_number(0, decimals) if round(value, decimals) == 0 else f"{value:+.{decimals}f}"


def format_interval(interval: tuple[float, float] | None) -> str:
    return f"[{format_number(interval[0])}, {format_number(interval[1])}]" if interval else ""


def format_p_value(p_value: float | None) -> str:
    return "<0.001" if p_value is not None and p_value < 0.001 else format_number(p_value, 3)


def format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in settings.items())
