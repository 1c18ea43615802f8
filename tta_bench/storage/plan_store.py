"""Stores an accepted plan under `sweeps/`: its indexes and its resolved sweep file."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import hash_json
from tta_bench.core.locking import hold_lock
from tta_bench.storage.documents import CorruptFileError, read_document, write_document
from tta_bench.storage.index_merging import merge_indexes
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import SweepIndex, list_index_paths

logger = logging.getLogger(__name__)


def store_plan(output_directory: OutputDirectory, indexes: Sequence[SweepIndex], sweep_file_text: str) -> None:
    """Merge a plan into the stored plan of its name, dataset, protocol and source.

    If that would hide a finished result, the plan is stored beside it as "<name> (variant <number>)".

    Args:
        output_directory: The sweep's output directory.
        indexes: The plan's index for each source.
        sweep_file_text: The resolved sweep file.
    """
    sweep_file_name = f"{hash_json(sweep_file_text)}.yaml"
    indexes = [index.model_copy(update={"sweep_files": [sweep_file_name]}) for index in indexes]
    with hold_lock(output_directory.get_lock_path("sweeps")):
        merged_indexes, replaced_paths = _merge_under_available_name(output_directory, indexes)
        write_atomic(output_directory.sweeps_directory / sweep_file_name, sweep_file_text)
        paths = [output_directory.sweeps_directory / f"{index.key}.json" for index in merged_indexes]
        for path, index in zip(paths, merged_indexes, strict=True):
            write_document(path, index)
        for path in replaced_paths.difference(paths):
            path.unlink()
    name, stored_name = indexes[0].name, merged_indexes[0].name
    if stored_name != name:
        logger.info(
            "This run cannot share the tables of the finished sweep %r, so it is stored as %r.", name, stored_name
        )


def read_valid_indexes(output_directory: OutputDirectory) -> dict[Path, SweepIndex]:
    """Return the stored indexes by path. A corrupt one is skipped, so that running its sweep again replaces it."""
    indexes = {}
    for path in list_index_paths(output_directory):
        with suppress(CorruptFileError):
            indexes[path] = read_document(path, SweepIndex)
    return indexes


def _merge_under_available_name(
    output_directory: OutputDirectory, indexes: Sequence[SweepIndex]
) -> tuple[list[SweepIndex], set[Path]]:
    """Return the merged indexes under the first name at which they hide nothing, and the files that they replace."""
    stored_indexes, name = read_valid_indexes(output_directory), indexes[0].name
    all_indexes, variant_number = list(stored_indexes.values()), 0
    while True:
        replaced = {path: stored for path, stored in stored_indexes.items() if _is_same_sweep(stored, indexes[0])}
        if merged_indexes := _merge_plans(output_directory, list(replaced.values()), indexes, all_indexes):
            return merged_indexes, set(replaced)
        variant_number += 1
        indexes = [index.model_copy(update={"name": f"{name} (variant {variant_number})"}) for index in indexes]


def _is_same_sweep(stored: SweepIndex, new: SweepIndex) -> bool:
    if new.scheme == "fixed":
        return stored.key == new.key
    return all(getattr(stored, field) == getattr(new, field) for field in ("name", "dataset", "protocol", "scheme"))


def _merge_plans(
    output_directory: OutputDirectory,
    stored_indexes: Sequence[SweepIndex],
    new_indexes: Sequence[SweepIndex],
    all_indexes: Sequence[SweepIndex],
) -> list[SweepIndex] | None:
    """Return the indexes that replace `stored_indexes`, or None if a finished result would be hidden."""
    has_every_site = _list_site_names(stored_indexes) <= _list_site_names(new_indexes)
    merged_indexes = {index.key: index for index in new_indexes}
    for stored in stored_indexes:
        if stored.key in merged_indexes:
            if (merged := merge_indexes(output_directory, stored, merged_indexes[stored.key], all_indexes)) is None:
                return None
            merged_indexes[stored.key] = merged
        elif not has_every_site and _has_records(output_directory, stored):
            return None
    return list(merged_indexes.values())


def _has_records(output_directory: OutputDirectory, index: SweepIndex) -> bool:
    return any(output_directory.get_record_path(entry.key).exists() for entry in index.entries)


def _list_site_names(indexes: Sequence[SweepIndex]) -> set[str]:
    return {site.base_site or site.name for index in indexes for site in (*index.source, *index.targets)}
