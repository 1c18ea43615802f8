"""The FunOTTA authors' five source splits, where the user supplies them."""

from collections.abc import Sequence

from tta_bench.core.errors import InputError
from tta_bench.data.readers.file_index import FileIndex
from tta_bench.data.readers.label_table import read_label_table
from tta_bench.data.sites import Sample

_FOLD_COLUMNS = [f"fold {number}" for number in range(1, 6)]


def read_published_splits(file_index: FileIndex, file_name: str) -> dict[str, tuple[bool, ...]]:
    """Return, for each image id, whether each split validates on it. The result is empty if the file is absent."""
    if not file_index.find_all(file_name):
        return {}
    path, rows = read_label_table(file_index, file_name, ["ID", *_FOLD_COLUMNS])
    for line_number, cells in rows:
        if not {cells[fold].lower() for fold in _FOLD_COLUMNS} <= {"train", "val"}:
            raise InputError(f"{path}, line {line_number}: a fold is neither train nor val")
    return {cells["ID"]: tuple(cells[fold].lower() == "val" for fold in _FOLD_COLUMNS) for _, cells in rows}


def attach_published_splits(
    file_index: FileIndex, file_name: str, samples: Sequence[Sample], image_ids: Sequence[str]
) -> list[Sample]:
    """Return `samples` with the validation folds that `file_name` gives for `image_ids`, if that file is present."""
    if not (splits := read_published_splits(file_index, file_name)):
        return list(samples)
    if unlisted_ids := [image_id for image_id in image_ids if image_id not in splits]:
        raise InputError(f"{file_name} lacks {len(unlisted_ids)} of the source's images, such as {unlisted_ids[0]}")
    return [
        sample._replace(validation_folds=splits[image_id]) for sample, image_id in zip(samples, image_ids, strict=True)
    ]
