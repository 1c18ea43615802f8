"""The one definition of a complete job, shared by the planner, the launchers and `status`. It imports no torch."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_bytes
from tta_bench.records import read_record, read_verified_prediction_bytes
from tta_bench.storage.documents import CorruptFileError
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import JobSummary, SweepIndex

logger = logging.getLogger(__name__)

RESULT_STAGES = ("summarise", "adapt")
"""The stages whose outputs a sweep is run for. Another job is needed only while one of these waits for it."""


def is_job_complete(output_directory: OutputDirectory, job: JobSummary, record_keys: Sequence[str] = ()) -> bool:
    """Return whether a job's output exists and is valid. A corrupt record is logged.

    Args:
        output_directory: The sweep's output directory.
        job: The job.
        record_keys: The records that an `adapt` job writes.
    """
    path = output_directory.root / job.output
    if not path.exists():
        return False
    match job.stage:
        case "features":  # features are valid only while the checkpoint that produced them exists
            return output_directory.get_checkpoint_path(path.parent.name).exists()
        case "summarise":
            has_marker = output_directory.get_marker_path(job.key).exists()
            return has_marker and job.statistics_versions.items() <= _read_checkpoint(path)[1].items()
        case "adapt":
            return all(_is_record_current(output_directory, key) for key in record_keys)
    return True


def find_pending_keys(
    output_directory: OutputDirectory, index: SweepIndex, required_keys: Iterable[str] = ()
) -> set[str]:
    """Return the keys of the incomplete result jobs, and of the incomplete jobs that those depend on.

    Args:
        output_directory: The sweep's output directory.
        index: The plan.
        required_keys: Jobs that are needed even if no result waits for them.
    """
    record_keys = defaultdict(set)
    for entry in index.entries:
        record_keys[entry.job].add(entry.key)
    dependency_keys, pending_keys = set(required_keys), set()
    for job in reversed(index.jobs):  # a job's dependencies precede it
        is_required = job.stage in RESULT_STAGES or job.key in dependency_keys
        if is_required and not is_job_complete(output_directory, job, sorted(record_keys[job.key])):
            pending_keys.add(job.key)
            dependency_keys.update(job.needs)
    return pending_keys


def hash_trained_head(checkpoint_path: Path) -> str:
    """Return the hash of a checkpoint's head, which records store as `provenance.trained_hash`."""
    return _read_checkpoint(checkpoint_path)[0]


def _is_record_current(output_directory: OutputDirectory, key: str) -> bool:
    path = output_directory.get_record_path(key)
    try:
        record = read_record(path)
        read_verified_prediction_bytes(path, record)
        # A checkpoint that was deleted and trained again can have other weights under the same key.
        checkpoint_path = output_directory.get_checkpoint_path(record.provenance.checkpoint)
        return record.provenance.trained_hash == hash_trained_head(checkpoint_path)
    except FileNotFoundError:
        return False
    except CorruptFileError as error:
        logger.warning("%s; the sweep will compute it again", error)
        return False


def _read_checkpoint(path: Path) -> tuple[str, dict[str, str]]:
    """Return the hash of the head, and the version of each algorithm's source statistics."""
    file_stat = path.stat()
    return _read_checkpoint_version(path, (file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns))


@lru_cache(maxsize=256)
def _read_checkpoint_version(path: Path, file_version: tuple[int, ...]) -> tuple[str, dict[str, str]]:
    """`file_version` is only part of the cache key."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()["tta_bench"])
            return hash_bytes(file.get_tensor("head.weight").tobytes()), metadata.get("summaries", {})
    except SafetensorError as error:
        raise InputError(f"{path} cannot be read: {error}; delete it to train the model again") from None
