"""The user's own sites, as a table of path, label, site and, optionally, patient and metadata."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from tta_bench.core.config import NameList, StrictModel
from tta_bench.core.errors import InputError, format_error_list
from tta_bench.data.datasets import SiteLocation, SiteReader
from tta_bench.data.labels import MISSING_VALUES, find_probable_typos, get_class_key
from tta_bench.data.patients import is_patient_column, is_possible_patient_column, normalize_patient_id
from tta_bench.data.readers.file_index import casefold_name
from tta_bench.data.readers.image_folder import normalize_site_name
from tta_bench.data.readers.label_table import MissingColumnsError, Table, TableRow, get_column_key, read_table
from tta_bench.data.readers.path_resolver import PathResolver
from tta_bench.data.sites import Sample

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_DITTO_MARK = re.compile(r"""-?["'\u201c\u201d\u201e\u2033\u3003,;]+-?|ditto|idem|(same )?as above""", re.IGNORECASE)
_MIN_BLANK_PATIENT_ROW_COUNT = 3


class ManifestColumns(StrictModel):
    """The header of each manifest column.

    Attributes:
        patient: None finds the column by its header. False means that the manifest has none.
        metadata: Further columns, by which results can be grouped.
    """

    path: str = "path"
    label: str = "label"
    site: str = "site"
    patient: str | Literal[False] | None = None
    metadata: NameList = Field([], exclude_if=lambda names: not names)

    @field_validator("patient", mode="before")
    @classmethod
    def _parse_absent_column(cls, value: object) -> object:
        return False if isinstance(value, str) and value.lower() in {"false", "none"} else value


def discover_manifest_sites(
    manifest_path: Path,
    data_directory: Path,
    columns: ManifestColumns,
    site_name: str | None,
    has_patient_pattern: bool = False,
) -> dict[str, SiteReader]:
    """Return a reader for each site of a manifest, by site name.

    Args:
        manifest_path: The table.
        data_directory: Relative paths start from it, or from the table's directory.
        columns: The table's headers.
        site_name: The site of every row, for a table without a site column.
        has_patient_pattern: Whether file names give the patient ids, so that the table needs no patient column.
    """
    names = [columns.path, columns.label, None if site_name else columns.site, columns.patient, *columns.metadata]
    required_columns = [name for name in names if name]
    try:
        table = read_table(manifest_path, required_columns)
    except MissingColumnsError as error:
        advice = "Name its columns under dataset.columns; for a table of one site, give dataset.site"
        raise InputError(f"{error}. {advice}") from None
    if columns.patient is None:
        patient_column = _find_patient_column(table, columns, has_patient_pattern)
        columns = columns.model_copy(update={"patient": patient_column or False})
    rows = table.select_columns([*required_columns, columns.patient] if columns.patient else required_columns)
    if not rows:
        raise InputError(f"{manifest_path} has no rows below its header")
    _check_ditto_marks(manifest_path, rows)
    resolver = PathResolver([manifest_path.parent, data_directory])
    return {
        name: SiteReader(
            partial(_read_samples, manifest_path, site_rows, columns, resolver),
            location=SiteLocation(manifest_path, (name, get_column_key(columns.path), get_column_key(columns.label))),
        )
        for name, site_rows in _group_rows_by_site(manifest_path, rows, columns.site, site_name).items()
    }


def _find_patient_column(table: Table, columns: ManifestColumns, has_patient_pattern: bool) -> str | None:
    """Return the header of the patient column, or None if there is none. Raise if that is not certain."""
    used_keys = {get_column_key(name) for name in (columns.path, columns.label, columns.site)}
    headers = {
        index: name
        for index, name in enumerate(table.header)
        if get_column_key(name) not in used_keys and any(cells[index] for _, cells in table.records)
    }
    candidates = [name for name in headers.values() if get_column_key(name) in {"patient", "patientid"}]
    candidates = candidates or list(filter(is_patient_column, headers.values()))
    if len(candidates) == 1:
        return candidates[0]
    if not candidates and not has_patient_pattern:
        candidates = [
            name
            for index, name in headers.items()
            if is_possible_patient_column(name, [cells[index] for _, cells in table.records])
        ]
    if candidates:
        raise InputError(
            f"{table.path}: the column {' or '.join(map(repr, candidates))} may identify patients; name the patient "
            "column under dataset.columns.patient, or write `patient: none` there if the table has none"
        )
    return None


def _check_ditto_marks(manifest_path: Path, rows: Sequence[TableRow]) -> None:
    problems = [
        f"line {line_number}: the column {column!r} has the ditto mark {cell!r}; write the value itself"
        for line_number, cells in rows
        for column, cell in cells.items()
        if _DITTO_MARK.fullmatch(cell)
    ]
    _raise_for_problems(manifest_path, problems)


def _group_rows_by_site(
    manifest_path: Path, rows: Sequence[TableRow], site_column: str, site_name: str | None
) -> dict[str, list[TableRow]]:
    rows_by_site, problems = defaultdict(list), []
    first_spellings: dict[str, str] = {}
    for row in rows:
        name = normalize_site_name(site_name or row.cells[site_column])
        if name and not _SPREADSHEET_ERROR.fullmatch(name) and name != "#N/A":
            rows_by_site[first_spellings.setdefault(casefold_name(name), name)].append(row)
        else:
            problems.append(f"line {row.line_number} has no site: {', '.join(filter(None, row.cells.values()))[:80]}")
    row_counts = {name: len(site_rows) for name, site_rows in rows_by_site.items()}
    for typo, name in find_probable_typos(row_counts).items():
        problems += [
            f"line {row.line_number}: the site {typo!r} looks like a typo of {name!r}" for row in rows_by_site[typo]
        ]
    _raise_for_problems(manifest_path, problems)
    return rows_by_site


def _read_samples(
    manifest_path: Path, rows: Sequence[TableRow], columns: ManifestColumns, resolver: PathResolver
) -> list[Sample]:
    samples, problems = [], []
    first_rows: dict[str, TableRow] = {}
    for row in rows:
        raw_path, label = row.cells[columns.path], row.cells[columns.label]
        patient = row.cells[columns.patient] if columns.patient else ""
        paths = resolver.find_files(raw_path) if raw_path else []
        prefix = f"line {row.line_number}: {raw_path!r}"
        if label.lower() in MISSING_VALUES or _SPREADSHEET_ERROR.fullmatch(label):
            problems.append(f"{prefix} has no label" + (f" ({label!r})" if label else ""))
        elif _SPREADSHEET_ERROR.fullmatch(patient):
            problems.append(f"{prefix} has the spreadsheet error {patient!r} as its patient")
        elif not paths:
            problems.append(f"{prefix} not found in {' or '.join(resolver.base_directories)}")
        elif len(paths) > 1:
            problems.append(f"{prefix} could be {' or '.join(paths)}")
        elif (first_row := first_rows.setdefault(paths[0], row)) is not row:
            first_label = first_row.cells[columns.label]
            has_conflict = get_class_key(first_label) != get_class_key(label)
            conflict = f", there with the label {first_label!r}" if has_conflict else ""
            problems.append(f"{prefix} is on line {first_row.line_number} too{conflict}")
        else:
            metadata = {name: row.cells[name] for name in columns.metadata}
            samples.append(Sample(paths[0], label, normalize_patient_id(patient), metadata=metadata))
    _raise_for_problems(manifest_path, problems)
    if columns.patient:
        _check_omitted_patients(manifest_path, rows, columns.patient)
    return samples


def _check_omitted_patients(manifest_path: Path, rows: Sequence[TableRow], patient_column: str) -> None:
    """Reject ids that are written only on each patient's first row, as a CSV export of merged cells has them."""
    patients = [row.cells[patient_column] for row in rows if row.cells[patient_column]]
    blank_rows = [
        row for previous, row in pairwise(rows) if previous.cells[patient_column] and not row.cells[patient_column]
    ]
    if len(set(patients)) == len(patients) and len(blank_rows) >= max(_MIN_BLANK_PATIENT_ROW_COUNT, len(patients) / 2):
        raise InputError(
            f"{manifest_path}, line {blank_rows[0].line_number}: the column {patient_column!r} is empty below most "
            "ids, as in an export of merged cells; repeat the id on each row, or write `unknown` where there is none"
        )


def _raise_for_problems(manifest_path: Path, problems: Sequence[str]) -> None:
    if problems:
        raise InputError(format_error_list(f"{manifest_path} has {len(problems)} invalid row(s)", problems))
