"""Parsing of CSV, TSV and xlsx label tables. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import read_bytes, read_text
from tta_bench.data.readers.file_index import FileIndex, MissingSiteError, casefold_name, find_unique_file
from tta_bench.data.readers.workbook import UNCOMPUTED_FORMULA, read_workbook

MAX_TABLE_SIZE_MB = 500
_MAX_HEADER_LINE = 50
_SEPARATORS = ",;\t|"

type _Records = Iterator[tuple[int, list[str]]]


class MissingColumnsError(InputError):
    """No line of a table names all required columns."""


class _QuotingError(InputError):
    pass


class TableRow(NamedTuple):
    line_number: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    """A table's header, and the non-empty records below it, each with its line number and `len(header)` cells."""

    path: Path
    header: list[str]
    records: list[tuple[int, list[str]]]

    def select_columns(self, names: Sequence[str]) -> list[TableRow]:
        """Return the rows with only the named columns. Case, spaces and punctuation in a name are ignored."""
        header_keys = list(map(get_column_key, self.header))
        for name in names:
            if (count := header_keys.count(get_column_key(name))) > 1:
                raise InputError(f"{self.path}: the column {name!r} appears {count} times")
        indices = {name: header_keys.index(get_column_key(name)) for name in names}
        rows = [
            TableRow(line_number, {name: cells[index] for name, index in indices.items()})
            for line_number, cells in self.records
        ]
        for line_number, cells in rows:
            for name in (name for name, cell in cells.items() if cell == UNCOMPUTED_FORMULA):
                raise InputError(
                    f"{self.path}, line {line_number}: the column {name!r} has a formula without a stored result; "
                    "open the workbook in a spreadsheet program and save it, or replace the formulas with values"
                )
        return rows


def read_table(path: Path, required_columns: Sequence[str]) -> Table:
    """Read the table below the first line that names all `required_columns`, on any sheet and with any separator."""
    required_keys = list(map(get_column_key, required_columns))
    tables: dict[str, Table] = {}
    best_score, nearest_header = (0, 0), ""
    for description, records in _iterate_parse_candidates(path):
        for header in _iterate_header_candidates(records):
            header_keys = set(map(get_column_key, header))
            match_count = sum(key in header_keys for key in required_keys)
            if match_count == len(required_keys):
                tables[description] = Table(path, header, _read_body(path, header, records))
                break
            if (score := (match_count, sum(map(bool, header)))) > best_score:
                best_score, nearest_header = score, ", ".join(filter(None, header))[:200]
    if len(tables) > 1:
        raise InputError(f"{path}: {' and '.join(tables)} each have these columns; keep one")
    if not tables:
        raise MissingColumnsError(
            f"{path}: no line names the columns {', '.join(required_columns)}; the nearest is {nearest_header!r}"
        )
    return next(iter(tables.values()))


def read_label_table(file_index: FileIndex, suffix: str, columns: Sequence[str]) -> tuple[Path, list[TableRow]]:
    """Find and read a publisher's label file. A file of that name with other columns is skipped.

    Args:
        file_index: The data directory.
        suffix: The last components of the file's path.
        columns: The columns to read.
    """
    tables, skip_reasons = {}, []
    for candidate in file_index.find_all(suffix):
        try:
            tables[candidate] = read_table(Path(candidate), columns)
        except MissingColumnsError as error:
            skip_reasons.append(str(error))
    if skip_reasons and not tables:
        raise MissingSiteError(f"there is no publisher's {suffix} below {file_index.root} ({skip_reasons[0]})")
    path = find_unique_file(file_index, suffix, list(tables))
    return path, tables[str(path)].select_columns(columns)


def check_known_value(path: Path, line_number: int, column: str, value: str, known_values: Sequence[str]) -> None:
    """Raise `InputError` for an unknown value in a column that selects rows, because its row would be left out."""
    if value not in known_values:
        raise InputError(
            f"{path}, line {line_number}: {column} is {value!r}; expected one of {', '.join(known_values)}"
        )


def get_column_key(name: str) -> str:
    """Return the form in which column names are compared."""
    return re.sub(r"[\W_]", "", casefold_name(name))


def _iterate_header_candidates(records: _Records) -> Iterator[list[str]]:
    with suppress(_QuotingError):  # quoted cells raise it under the wrong separator
        for _, cells in islice(records, _MAX_HEADER_LINE):
            yield cells


def _read_body(path: Path, header: list[str], records: _Records) -> list[tuple[int, list[str]]]:
    body = []
    for line_number, cells in records:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}: more cells than columns; quote a cell that contains the separator"
            )
        padded_cells = cells[: len(header)] + [""] * (len(header) - len(cells))
        if any(cells) and padded_cells != header:  # concatenated files repeat the header
            body.append((line_number, padded_cells))
    return body


def _iterate_parse_candidates(path: Path) -> Iterator[tuple[str, _Records]]:
    """Yield a description and the records of each sheet of a workbook, or of a text file under each separator."""
    if path.suffix.lower() in {".xls", ".ods", ".numbers"}:
        raise InputError(f"{path}: save the table as .xlsx or .csv")
    if path.suffix.lower() in {".xlsx", ".xlsm"}:
        for title, rows in read_workbook(path, read_bytes(path, MAX_TABLE_SIZE_MB)).items():
            yield f"the sheet {title!r}", enumerate(rows, start=1)
        return
    lines = io.StringIO(read_text(path, MAX_TABLE_SIZE_MB), newline=None).readlines()
    for separator in _SEPARATORS:
        yield f"the separator {separator!r}", _parse_lines(path, lines, separator)


def _parse_lines(path: Path, lines: Sequence[str], separator: str) -> _Records:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if reader.line_num > line_number and _spans_rows(
                cells, lines[line_number - 1 : reader.line_num], separator
            ):
                raise csv.Error(f"a quoted cell continues to line {reader.line_num} and contains other rows")
            yield line_number, [cell.strip() for cell in cells]
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise _QuotingError(
            f'{path}, line {line_number}: {error}; close the quotation mark, or delete it if it is a ditto mark (")'
        ) from None


def _spans_rows(cells: Sequence[str], lines: Sequence[str], separator: str) -> bool:
    """Return whether a record of several lines is several rows between stray quotation marks, not a multi-line cell."""
    for cell in (cell for cell in cells if "\n" in cell and separator in cell):
        starts_with_bare_quote = cell.lstrip(" ")[0] in {"\n", separator}
        complete_row_count = sum(line.count(separator) >= len(cells) - 1 for line in lines)
        if starts_with_bare_quote or (complete_row_count > 1 and cell.count(separator) >= len(cells) - 1):
            return True
    return False
