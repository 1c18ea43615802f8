"""Finds and deletes the cache files that no sweep in an output directory refers to."""

from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import PARTIAL_FILE_SUFFIX
from tta_bench.core.locking import is_locked
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.pending_plan import read_accepted_indexes, read_pending_plans


def find_unused_files(output_directory: OutputDirectory) -> list[Path]:
    """Return the cache files of jobs that no plan lists, the partial files of killed jobs, and refused plans."""
    indexes, refused_plan_paths = read_accepted_indexes(output_directory), []
    for path, pending in read_pending_plans(output_directory):
        if pending.is_refused(output_directory):
            refused_plan_paths.append(path)
        else:
            indexes += pending.indexes
    job_keys = {job.key for index in indexes for job in index.jobs}
    if any(map(is_locked, output_directory.jobs_directory.glob("*.lock"))):
        raise InputError(f"a sweep is running in {output_directory.root}; run `clean` after it has ended")
    job_cache_directories = (  # in these, every file name starts with a job key
        output_directory.images_directory,
        output_directory.features_directory,
        output_directory.checks_directory,
        output_directory.training_directory,
    )
    cache_paths = [*directory.rglob("*") for directory in job_cache_directories]
    unused_paths = [path for path in cache_paths if path.is_file() and path.name.partition(".")[0] not in job_keys]
    for directory in (output_directory.records_directory, output_directory.checkpoints_directory):
        unused_paths += directory.glob(f".*{PARTIAL_FILE_SUFFIX}")
    return sorted([*unused_paths, *refused_plan_paths])


def clean_cache(output_directory: OutputDirectory, dry_run: bool) -> dict[Path, int]:
    """Delete the unused files, unless `dry_run` is set, and return their sizes in bytes by path."""
    file_sizes = {path: path.stat().st_size for path in find_unused_files(output_directory)}
    if not dry_run:
        for path in file_sizes:
            path.unlink()
    return file_sizes
