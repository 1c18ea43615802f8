"""Reproduces two statements of docs/paper.md about the FunOTTA authors' files.

python -m benchmarks.paper_files DATA     where DATA holds their DR_splits.csv
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from tta_bench.data.readers.file_index import FileIndex
from tta_bench.data.readers.published_splits import read_published_splits
from tta_bench.resources import PACKAGE_DATA_DIRECTORY

_MAX_ROUNDING_ERROR = 0.15


def list_inconsistent_averages() -> Iterator[str]:
    """Yield each published row whose printed average differs from the mean of its cells."""
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for cell in csv.DictReader((PACKAGE_DATA_DIRECTORY / "published.csv").read_text(encoding="utf-8").splitlines()):
        rows["Table {table}, {backbone}, {algorithm}, {metric}".format_map(cell)][cell["target"]] = float(cell["mean"])
    for name, cells in rows.items():
        printed = cells.pop("Average", None)
        if printed is not None and cells and abs(printed - (mean := fmean(cells.values()))) > _MAX_ROUNDING_ERROR:
            yield f"{name}: printed {printed}, mean of its cells {mean:.2f}"


def compute_patient_leak_fractions(data_directory: Path) -> Iterator[float]:
    """Yield, for each published split, the fraction of validation images whose patient is in the training set."""
    splits = read_published_splits(FileIndex(data_directory), "DR_splits.csv")
    patients = [image.split("_")[0] for image in splits]
    for fold in zip(*splits.values(), strict=True):
        training_patients = {
            patient for patient, is_validation in zip(patients, fold, strict=True) if not is_validation
        }
        yield fmean(
            patient in training_patients for patient, is_validation in zip(patients, fold, strict=True) if is_validation
        )


if __name__ == "__main__":
    print(*list_inconsistent_averages(), sep="\n")
    for fold_number, fraction in enumerate(compute_patient_leak_fractions(Path(sys.argv[1])), start=1):
        print(f"Fold {fold_number}: {fraction:.0%} of the validation images have the patient's other eye in training")
