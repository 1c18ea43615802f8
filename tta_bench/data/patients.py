"""Patient ids: their normal form, and their extraction from table columns, file names and DICOM headers."""

import os
import re
from collections.abc import Sequence
from typing import Literal

from tta_bench.core.errors import InputError, format_error_list
from tta_bench.data.array_items import parse_item_path
from tta_bench.data.images.dicom import read_dicom_patient_id
from tta_bench.data.labels import MISSING_VALUES, normalize_label
from tta_bench.data.readers.file_index import casefold_name
from tta_bench.data.sites import Sample

PatientIdScope = Literal["global", "local"]

_MISSING_IDS = MISSING_VALUES | {"none", "unknown", "anonymous", "anonymized", "anonymised"}
_MAX_LISTED_FILES = 5
_NON_DICOM_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".ppm", ".jp2", ".tif", ".tiff")
_MIN_DISTINCT_ID_COUNT = 3
_MAX_MEAN_GROUP_SIZE = 8

_PERSON = r"(?:patient|patiente|paciente|paziente|pacjent|pat|pt|subject|subj|participant|person|individual|donor)"
_NUMBER = r"(?:id|ids|uid|no|nr|num|number|code|identifier|key|ref|index)"
_PATIENT_COLUMN = re.compile(
    rf"(?:anon|anonymous|anonymi[sz]ed|hashed|unique)?(?:{_PERSON}(?:en)?{_NUMBER}?|{_NUMBER}{_PERSON})"
    rf"|(?:mrn|pid|ptid|usubjid|nhs|medicalrecord){_NUMBER}?"
)
_PERSON_WORD = re.compile(rf"\b{_PERSON}\b|patient|pa[cz]ient|subject|participant|mrn|患者|病人|환자|пациент")
_ID_WORD = re.compile(
    rf"\b(?:{_NUMBER}|uuid|guid|name|surname|case|accession|study|exam|visit|encounter|chart|nhi|ssn)\b"
)
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([ ,.'])\d{3}(?:\1\d{3})*")
_PERSON_ID_WORDS = re.compile(rf"\b(?:{_PERSON} ?(?:level )?(?:{_NUMBER}|uuid|guid|name)|mrn|pid)\b")
_ID_VALUE = re.compile(r"[a-z]+[-_ ]?\d{2,}|\d{5,}")
_ATTRIBUTE_WORD = re.compile(
    r"\b(?:age|sex|gender|level|grade|label|class|diagnosis|date|time|year|weight|height|race|ethnicity|position"
    r"|size|width|bytes|orientation|site|cent(?:er|re)|camera|device|scanner|machine|model|grader|reader|operator"
    r"|disease|image|img|file ?name|row|slice|frame|field|view|fold|split|icd\d*|quality|number of|no of)\b"
)


def normalize_patient_id(patient: str) -> str:
    """Return the stored form of an id: `007` and `7.0` become `7`, letters are casefolded, and a placeholder is ""."""
    return "" if patient.strip().lower() in _MISSING_IDS else casefold_name(normalize_label(patient))


def get_patient_key(patient: str) -> str:
    """Return the form in which ids are compared: normalized, and without thousands separators."""
    patient = normalize_patient_id(patient)
    return re.sub(r"\D", "", patient) if _GROUPED_DIGITS.fullmatch(patient) else patient


def is_patient_column(header: str) -> bool:
    """Return whether a column header certainly means the patient id, as `Patient No`, `subject_id` and `MRN` do."""
    return bool(_PATIENT_COLUMN.fullmatch(re.sub(r"[\W_]", "", casefold_name(header))))


def is_possible_patient_column(header: str, values: Sequence[str]) -> bool:
    """Return whether a column could identify patients.

    Args:
        header: The column's header.
        values: Its cells. They must repeat, because otherwise they link no images.
    """
    words = casefold_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", header.replace("#", " no"))).strip()
    ids = [patient for value in values if (patient := normalize_patient_id(value))]
    distinct_count = len(set(ids))
    if distinct_count == len(ids) or distinct_count < _MIN_DISTINCT_ID_COUNT:
        return False
    if _ATTRIBUTE_WORD.search(words):  # `Patient Age` is an attribute, but `Site Patient ID` is not
        return bool(_PERSON_ID_WORDS.search(words))
    if _PERSON_WORD.search(words) or _ID_WORD.search(words) or words.endswith("id"):
        return True
    return len(ids) <= _MAX_MEAN_GROUP_SIZE * distinct_count and all(map(_ID_VALUE.fullmatch, ids))


def apply_patient_pattern(
    site_name: str, samples: Sequence[Sample], pattern: re.Pattern[str], is_required: bool
) -> list[Sample]:
    """Return `samples` with each missing patient id taken from the file name.

    Args:
        site_name: The site, for the error message.
        samples: The site's images.
        pattern: The id is its first group that matches, or the whole match if it has no groups.
        is_required: Whether every file name must match, unless the site has patient ids from elsewhere.
    """
    result, unmatched_paths = [], []
    for sample in samples:
        match = pattern.search(os.path.basename(sample.path))
        if match is None:
            unmatched_paths.append(sample.path)
        groups = (match.groups() or [match[0]]) if match else ()
        result.append(sample._replace(patient=sample.patient or next(filter(None, groups), "")))
    if is_required and unmatched_paths and not any(sample.patient for sample in samples):
        headline = (
            f"dataset.patient_pattern '{pattern.pattern}' does not match {len(unmatched_paths)} of the {len(samples)} "
            f"file names of the site {site_name!r}, so a patient could be in both its training and validation images. "
            "Correct the pattern, or write `patient_pattern: {SITE: PATTERN}` for the sites whose file names hold ids. "
            "For example"
        )
        raise InputError(format_error_list(headline, unmatched_paths[:_MAX_LISTED_FILES]))
    return result


def apply_dicom_patient_ids(samples: Sequence[Sample]) -> list[Sample]:
    """Return `samples` with each missing patient id taken from the `PatientID` of a DICOM file."""
    return [
        sample
        if sample.patient or sample.path.lower().endswith(_NON_DICOM_SUFFIXES) or parse_item_path(sample.path)
        else sample._replace(patient=normalize_patient_id(read_dicom_patient_id(sample.path) or ""))
        for sample in samples
    ]
