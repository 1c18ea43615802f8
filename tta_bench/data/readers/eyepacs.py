from collections import defaultdict
from collections.abc import Mapping

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_json
from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.readers.file_index import FileIndex, resolve_sample_paths
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.readers.published_splits import attach_published_splits, read_published_splits
from tta_bench.data.sites import Sample

DOWNLOAD_INFO = DownloadInfo(
    "kaggle.com/competitions/diabetic-retinopathy-detection (an account; about 88 GB). For the paper's own subset and "
    "splits, add Kaggle_subset.csv and DR_splits.csv from github.com/Casperqian/FunOTTA",
    "the competition's rules, no redistribution. Credit EyePACS and the California Healthcare Foundation, Kaggle 2015",
    "trainLabels.csv, train/10_left.jpeg",
)


def read_samples(request: Request) -> list[Sample]:
    """Return the authors' subset if its file is present, else as many images of each grade as the rarest has."""
    file_index = request.file_index
    label_path, rows = read_label_table(file_index, "trainLabels.csv", ["image", "level"])
    grades = {f"{cells['image']}.jpeg": cells["level"] for _, cells in rows}
    names = _read_published_subset(file_index) or _sample_balanced_subset(grades)
    if unlisted_names := [name for name in names if name not in grades]:
        raise InputError(
            f"{label_path} lacks {len(unlisted_names)} of the authors' images, such as {unlisted_names[0]}"
        )
    samples = resolve_sample_paths(
        file_index,
        label_path,
        (Sample(f"train/{name}", grades[name], f"Kaggle {name.partition('_')[0]}") for name in names),
    )
    if request.protocol_spec.uses_published_splits:
        return attach_published_splits(file_index, "DR_splits.csv", samples, names)
    return samples


def _read_published_subset(file_index: FileIndex) -> list[str]:
    if file_index.find_all("Kaggle_subset.csv"):
        return [cells["ID"] for _, cells in read_label_table(file_index, "Kaggle_subset.csv", ["ID"])[1]]
    return list(read_published_splits(file_index, "DR_splits.csv"))


def _sample_balanced_subset(grades: Mapping[str, str]) -> list[str]:
    names_by_grade = defaultdict(list)
    for name in sorted(grades, key=hash_json):
        names_by_grade[grades[name]].append(name)
    images_per_grade = min(map(len, names_by_grade.values()), default=0)
    return [name for names in names_by_grade.values() for name in names[:images_per_grade]]
