"""`tta-bench check`."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tta_bench.cli.options import DataDirectoryOption, OutputDirectoryOption, OverridesOption, SweepFileArgument
from tta_bench.core.garbage_collection import pause_collection
from tta_bench.storage.output_directory import OutputDirectory
lazy from tta_bench.data.images.decode import raise_pillow_pixel_limit
lazy from tta_bench.data.inspection import InspectionCache, SiteReport, inspect_dataset
lazy from tta_bench.sweep.config import read_sweep
lazy from tta_bench.sweep.config_checks import validate_sweep
lazy from tta_bench.sweep.imported_models import resolve_imported_models

_MAX_LISTED_DUPLICATES = 5


def run_check_command(
    sweep_file: SweepFileArgument,
    data_directory: DataDirectoryOption = Path("data"),
    output_directory: OutputDirectoryOption = Path("out"),
    overrides: OverridesOption = None,
) -> None:
    """Check a sweep's data: missing sites, class counts, unreadable files, duplicates and overlap."""
    output = OutputDirectory(output_directory.absolute())
    cache = InspectionCache(output.generated_data_directory, output.file_hashes_directory, output.identities_directory)
    is_writable = _is_writable(output.cache_directory)  # without a cache, `check` is only slower
    with pause_collection():
        raise_pillow_pixel_limit()
        sweep = read_sweep(sweep_file, overrides or ())
        validate_sweep(sweep, output.catalogs_directory if is_writable else None)
    imported = resolve_imported_models(sweep, data_directory)
    report = inspect_dataset(
        imported.dataset,
        data_directory.absolute(),
        sweep.protocol,
        image_size=sweep.image_size,
        full_decode=sweep.full_decode,
        thread_count=os.process_cpu_count() or 1,
        checkpoints=imported.training_images,
        has_imported_checkpoint=imported.has_foreign_model,
        cache=cache if is_writable else None,
    )
    print(f"Dataset {report.title}, protocol {report.protocol}" + (" (synthetic)" if report.synthetic else ""))
    for site in report.sites:
        print("", *_format_site(site), sep="\n")
    for note in report.notes:
        print(f"\n{note}")
    report.raise_for_errors()
    print("\nReady.")


def _is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, which need not exist."""
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    return existing_path.is_dir() and os.access(existing_path, os.W_OK)


def _format_site(site: SiteReport) -> Iterator[str]:
    heading = f"{site.name} ({site.role}): {site.state}"
    if site.state == "found":
        yield f"{heading}, {site.image_count} images, {site.patient_count or 'no'} known patients"
        yield from _format_counts(site)
    else:
        yield f"{heading}\n  {site.error}"
    if site.download_info:
        yield f"  get it:     {site.download_info.location}"
        yield f"  terms:      {site.download_info.terms}"
        yield f"  layout:     {site.download_info.layout}"


def _format_counts(site: SiteReport) -> Iterator[str]:
    yield f"  classes:    {_join_values(site.classes)}"
    yield f"  counts:     {_join_values(site.class_counts)}"
    if site.published_counts:
        comparison = "the same" if site.published_counts == site.class_counts else "different"
        yield f"  published:  {_join_values(site.published_counts)} ({comparison})"
    yield f"  unreadable: {len(site.unreadable)}"
    conflicts = f" ({site.conflict_count} with conflicting labels)" if site.duplicate_groups else ""
    yield f"  duplicates: {sum(len(group) - 1 for group in site.duplicate_groups)}{conflicts}"
    for group in site.duplicate_groups[:_MAX_LISTED_DUPLICATES]:
        yield "    " + " = ".join(group[:_MAX_LISTED_DUPLICATES])


def _join_values(values: Iterable[object]) -> str:
    return " / ".join(map(str, values))
