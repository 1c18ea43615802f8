"""PAPILA: both eyes of 244 patients, with one workbook for each eye."""

import re

from tta_bench.core.errors import InputError
from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.labels import normalize_label
from tta_bench.data.readers.file_index import find_unique_file, resolve_sample_paths
from tta_bench.data.readers.label_table import read_table
from tta_bench.data.readers.smdg import CLASSES
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "figshare, article 14798004: PAPILA.zip",
    "see the figshare record. Cite Kovalyk et al., Scientific Data 9:291, 2022",
    "ClinicalData/patient_data_od.xlsx and patient_data_os.xlsx, FundusImages/RET002OD.jpg",
)
_DIAGNOSES = {"0": CLASSES[0], "1": CLASSES[1], "2": None}  # 2 is a suspect


def read_samples(request: Request) -> list[Sample]:
    """Return the healthy and the glaucomatous eyes."""
    samples = []
    for eye in ("OD", "OS"):
        table = read_table(find_unique_file(request.file_index, f"patient_data_{eye.lower()}.xlsx"), ["Diagnosis"])
        eye_samples = []
        # The header has three rows, and the name of the first column, ID, is alone in the third.
        for (_, (patient, *_)), row in zip(table.records, table.select_columns(["Diagnosis"]), strict=True):
            if patient in {"", "ID"} and row.cells["Diagnosis"] in {"", "Diagnosis"}:
                continue
            diagnosis = normalize_label(row.cells["Diagnosis"])
            if not re.fullmatch(r"#\d{3}", patient) or diagnosis not in _DIAGNOSES:
                raise InputError(
                    f"{table.path}, line {row.line_number}: ID is {patient!r} and Diagnosis is {diagnosis!r}; "
                    "expected an ID such as '#002', and 0, 1 or 2"
                )
            if label := _DIAGNOSES[diagnosis]:
                eye_samples.append(Sample(f"FundusImages/RET{patient[1:]}{eye}.jpg", label, f"PAPILA {patient[1:]}"))
        samples += resolve_sample_paths(request.file_index, table.path, eye_samples)
    return samples
