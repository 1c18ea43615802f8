"""Passes the incomplete jobs of a plan to a launcher, and reports progress and failures."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from tta_bench.core.errors import InputError
from tta_bench.core.progress import log_progress
from tta_bench.core.registry import Registry
from tta_bench.models.backbones import backbones
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.base import STAGES, Job
from tta_bench.sweep.jobs.source_statistics import get_statistics_versions
from tta_bench.sweep.launchers import check_launcher_name, create_launcher
from tta_bench.sweep.pending_plan import PendingPlan
from tta_bench.sweep.plan import SweepPlan
lazy from tta_bench.algorithms import algorithms
lazy from tta_bench.sweep.launchers.base import Launcher, LaunchSettings

logger = logging.getLogger(__name__)


def describe_plan(plan: SweepPlan) -> Iterator[str]:
    """Yield the lines that `--dry-run` prints: one for each job, and the totals."""
    jobs = plan.list_jobs()
    pending_keys = {job.key for job in plan.list_jobs(pending=True)}
    for job in jobs:
        yield f"{'to run' if job.key in pending_keys else 'done':6}  {job.title}"
    settings_counts = {grid.label: len(grid.settings) for grid in plan.algorithm_grids}
    target_run_count = validation_run_count = 0
    for entry in {entry.key: entry for entry in plan.entries}.values():
        if entry.role == "target":
            target_run_count += settings_counts.get(entry.method, 1)
        else:
            validation_run_count += settings_counts.get(entry.method, 1)
    yield (
        f"{plan.sweep.name}: {len(jobs):,} jobs, {len(pending_keys):,} to run; "
        f"{target_run_count + validation_run_count:,} runs "
        f"({target_run_count:,} on targets, {validation_run_count:,} on the source's validation images)"
    )


def run_plans(plans: Sequence[SweepPlan], launcher: str = "local", wait: bool = True) -> bool:
    """Run the incomplete jobs of `plans`, and return whether none failed.

    Args:
        plans: Plans with one output directory. They run as one job graph, with the resources of the first.
        launcher: `local`, `inline` or `slurm`.
        wait: If False, the Slurm launcher returns once the jobs are submitted.

    Raises:
        InputError: The data, a backbone or the cluster was refused before any training. No stored plan has changed.
    """
    sweep, output_directory = plans[0].sweep, plans[0].output_directory
    jobs_by_plan = [plan.list_jobs(pending=True) for plan in plans]
    jobs = {job.key: job for job in sorted(chain(*jobs_by_plan), key=lambda job: STAGES.index(job.stage))}
    pending_plans = [
        PendingPlan(plan, tuple(job for job in plan_jobs if job.stage == "verify"))
        for plan, plan_jobs in zip(plans, jobs_by_plan, strict=True)
    ]
    check_launcher_name(launcher)
    if not jobs:
        _accept_verified_plans(pending_plans)
        logger.info("Nothing to run: %s has every record.", output_directory.root)
        return True

    settings = LaunchSettings(
        output_directory=output_directory,
        plugins=tuple(dict.fromkeys(*plan.sweep.plugins for plan in plans)),
        precision=sweep.precision,
        resources=sweep.resources,
        slurm=sweep.slurm,
        entry_names=_list_entry_names(plans),
        pending_plans=[pending for pending in pending_plans if pending.verify_jobs],
    )
    job_launcher = create_launcher(launcher, settings)
    for plan in plans:
        plan.resolve_weights()
    try:
        return _launch_jobs(job_launcher, jobs, pending_plans, wait, output_directory)
    except InputError:
        for pending in pending_plans:
            pending.discard()
        raise


def _list_entry_names(plans: Sequence[SweepPlan]) -> list[tuple[Registry[Any], str]]:
    algorithm_names = {grid.algorithm for plan in plans for grid in plan.algorithm_grids}
    algorithm_names.update(get_statistics_versions())
    backbone_names = {backbone.name for plan in plans for backbone in plan.sweep.backbones}
    return [
        *((algorithms, name) for name in sorted(algorithm_names)),
        *((backbones, name) for name in sorted(backbone_names) if name in backbones),
    ]


def _launch_jobs(
    launcher: Launcher,
    jobs: Mapping[str, Job],
    pending_plans: list[PendingPlan],
    wait: bool,
    output_directory: OutputDirectory,
) -> bool:
    """Run `jobs`, by key. Each of `pending_plans` is accepted, and removed from that list, once it is verified."""
    total_counts = Counter(job.stage for job in jobs.values())
    completed_counts: Counter[str] = Counter()

    failure_paths = [output_directory.get_failure_path(key) for key in jobs]
    previous_failure_times = {path: path.stat().st_mtime_ns for path in failure_paths if path.exists()}

    def accept_verified_plans() -> None:
        _accept_verified_plans(pending_plans)
        if not pending_plans:
            _delete_unchanged_files(previous_failure_times)  # `status` now shows these jobs as waiting

    def on_job_complete(job: Job) -> None:
        if job.stage == "verify":
            accept_verified_plans()
        completed_counts[job.stage] += 1
        logger.debug("Completed: %s", job.title)
        log_progress(job.stage, completed_counts[job.stage], total_counts[job.stage])

    logger.info("%d job(s) to run.", len(jobs))
    for pending in pending_plans:
        pending.store()
    launcher.submit(list(jobs.values()))
    accept_verified_plans()
    if launcher.is_detached and not wait:
        return True
    for stage, total_count in total_counts.items():
        log_progress(stage, 0, total_count)
    failures = launcher.wait(on_job_complete)
    if refusals := [failure.cause for failure in failures.values() if failure.kind == "refused"]:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    for key, failure in failures.items():
        logger.error("%s failed:\n  %s\n  Log: %s", jobs[key].title, failure.cause, output_directory.get_log_path(key))
    if failures:
        skipped_count = len(jobs) - completed_counts.total() - len(failures)
        logger.error("%d job(s) failed and %d did not run.", len(failures), skipped_count)
    return not failures


def _delete_unchanged_files(modification_times: Mapping[Path, int]) -> None:
    for path, modification_time in modification_times.items():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime_ns == modification_time:
                path.unlink()


def _accept_verified_plans(pending_plans: list[PendingPlan]) -> None:
    for pending in [pending for pending in pending_plans if pending.is_verified()]:
        pending.accept()
        pending_plans.remove(pending)
