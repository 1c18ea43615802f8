"""`tta-bench status`, `tta-bench clean` and `tta-bench list`."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tta_bench.cli.application import EXIT_FAILURE
from tta_bench.cli.options import OutputDirectoryArgument, PluginsOption
from tta_bench.storage.output_directory import OutputDirectory
lazy from tta_bench.core.plugins import load_plugins
lazy from tta_bench.listing import format_registry_listing
lazy from tta_bench.sweep.cleanup import clean_cache
lazy from tta_bench.sweep.status import JOB_STATES, SweepStatus, load_sweep_statuses

ListingKind = StrEnum("ListingKind", ["algorithms", "settings", "datasets", "backbones", "sweeps"])


def run_status_command(output_directory: OutputDirectoryArgument = Path("out")) -> None:
    """Show which jobs are done, running, waiting and failed, and the paths of the checkpoints."""
    output = OutputDirectory(output_directory)
    statuses = load_sweep_statuses(output)
    for status in statuses:
        print("\n".join(_format_sweep_status(status, output)))
    if any(job.state == "failed" for status in statuses for job in status.jobs):
        raise typer.Exit(EXIT_FAILURE)


def _format_sweep_status(status: SweepStatus, output_directory: OutputDirectory) -> Iterator[str]:
    index = status.index
    yield f"{index.name}: dataset {index.dataset}, from {index.source_name}, protocol {index.protocol}"
    if not status.is_accepted:
        yield "  This plan has not passed its data checks, so `collect` does not show it."
    for file_name in index.sweep_files:
        yield f"  Resolved sweep file: {output_directory.sweeps_directory / file_name}"
    counts = Counter((job.summary.stage, job.state) for job in status.jobs)
    yield f"  {'':10}" + "".join(f"{state:>9}" for state in JOB_STATES)
    for stage in dict.fromkeys(job.summary.stage for job in status.jobs):
        yield f"  {stage:10}" + "".join(f"{counts[stage, state]:9}" for state in JOB_STATES)
    for reason, job_count in Counter(job.slurm_reason for job in status.jobs if job.slurm_reason).items():
        yield f"  Pending in Slurm: {job_count} job(s), reason {reason}"
    for job in status.jobs:
        title, log_path = job.summary.title, output_directory.get_log_path(job.summary.key)
        output_path = output_directory.root / job.summary.output
        if job.state == "running":
            yield f"  Running: {title}\n    Log: {log_path}"
        elif job.failure:
            yield f"  Failed: {title}\n    {job.failure.cause}\n    Log: {log_path}"
        elif job.summary.stage == "train" and output_path.exists():
            yield f"  Checkpoint of {title.partition(' ')[2]}: {output_path}"


def run_clean_command(
    output_directory: OutputDirectoryArgument = Path("out"),
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, and delete nothing.")] = False,
) -> None:
    """Delete the cached images and features that no sweep uses. Records and checkpoints are never deleted."""
    file_sizes = clean_cache(OutputDirectory(output_directory), dry_run)
    if dry_run:
        for path in file_sizes:
            print(path)
    size_mb = sum(file_sizes.values()) / 2**20
    print(f"{'Would delete' if dry_run else 'Deleted'} {len(file_sizes)} file(s), {size_mb:,.1f} MB.")


def run_list_command(kind: Annotated[ListingKind, Argument()], plugins: PluginsOption = None) -> None:
    """List the registered algorithms, their settings, datasets, backbones or shipped sweeps."""
    load_plugins(plugins or ())
    print(format_registry_listing(kind))
