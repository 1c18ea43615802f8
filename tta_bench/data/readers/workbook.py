"""Reading of xlsx workbooks as text, with merged cells filled and uncomputed formulas marked."""

import io
import warnings
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

lazy from openpyxl import load_workbook
lazy from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

from tta_bench.core.errors import InputError

UNCOMPUTED_FORMULA = "\0uncomputed formula"
"""The text of a cell whose formula has no stored result. No workbook can contain it."""

type SheetRows = list[list[str]]

_STYLESHEET = "xl/styles.xml"


def read_workbook(path: Path, content: bytes) -> dict[str, SheetRows]:
    """Return the cells of each sheet, by its title.

    Args:
        path: The file, for error messages.
        content: Its bytes.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # about formatting that openpyxl does not support
            workbook = _load_workbook(content)
            has_placeholder_results = _is_calculated_on_load(content)
            return {sheet.title: _read_sheet(sheet, has_placeholder_results) for sheet in workbook.worksheets}
    except MemoryError:
        raise
    except Exception as error:  # openpyxl raises many types on malformed XML
        raise InputError(f"{path} is not a readable workbook ({type(error).__name__}: {error})") from None


def _load_workbook(content: bytes) -> Any:
    try:
        return load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except TypeError, ValueError, IndexError, SyntaxError:
        # openpyxl rejects stylesheets that Excel accepts. Cell values need one only to be recognized as dates.
        unstyled = io.BytesIO()
        with ZipFile(io.BytesIO(content)) as archive, ZipFile(unstyled, "w") as unstyled_archive:
            for member in archive.infolist():
                if member.filename != _STYLESHEET:
                    unstyled_archive.writestr(member, archive.read(member.filename))
        return load_workbook(unstyled, read_only=True, data_only=True)


def _is_calculated_on_load(content: bytes) -> bool:
    """Return whether the writer left all calculation to Excel. XlsxWriter then stores 0 as each formula's result."""
    with ZipFile(io.BytesIO(content)) as archive:
        return "xl/workbook.xml" in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")


def _read_sheet(sheet: Any, has_placeholder_results: bool) -> SheetRows:
    sheet.reset_dimensions()  # some programs store a wrong size, which would truncate the table
    rows = [["" if value is None else str(value).strip() for value in row] for row in sheet.iter_rows(values_only=True)]
    # In read-only mode, openpyxl reports neither merged ranges nor which values come from formulas.
    with sheet._get_source() as source:
        uncomputed_cells, merged_ranges = _scan_sheet(source, has_placeholder_results)
    for formula_row_number, formula_column_number in map(coordinate_to_tuple, uncomputed_cells):
        _set_cell(rows[formula_row_number - 1], formula_column_number - 1, UNCOMPUTED_FORMULA)
    populated_rows = [any(row) for row in rows]
    for column_number, first_row_number, _, last_row_number in map(range_boundaries, merged_ranges):
        if column_number and first_row_number and last_row_number and first_row_number <= len(rows):
            value = "".join(rows[first_row_number - 1][column_number - 1 : column_number])
            for row_index in range(first_row_number, min(last_row_number, len(rows))):
                if populated_rows[row_index]:
                    _set_cell(rows[row_index], column_number - 1, value)
    return rows


def _scan_sheet(source: IO[bytes], has_placeholder_results: bool) -> tuple[list[str], list[str]]:
    """Return the coordinates of a sheet's uncomputed formulas, and its merged ranges."""
    uncomputed_cells, merged_ranges = [], []
    for _, element in iterparse(source):
        tag = element.tag.rpartition("}")[2]
        if tag == "c" and element.find("{*}f") is not None:
            result, is_text = element.findtext("{*}v"), element.get("t") in {"str", "inlineStr"}
            if not is_text and (not result or (has_placeholder_results and result == "0")):
                uncomputed_cells.append(element.attrib["r"])
        elif tag == "mergeCell":
            merged_ranges.append(element.attrib["ref"])
        elif tag == "row":
            element.clear()
    return uncomputed_cells, merged_ranges


def _set_cell(row: list[str], column_index: int, value: str) -> None:
    row += [""] * (column_index + 1 - len(row))
    row[column_index] = value
