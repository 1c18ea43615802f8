"""The state of each job, read from the output directory and from Slurm's queue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from tta_bench.core.locking import is_locked
from tta_bench.storage.failures import JobFailure
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import JobSummary, SweepIndex
from tta_bench.sweep.completion import find_pending_keys
from tta_bench.sweep.launchers.slurm.commands import QueuedTask, find_queued_tasks
from tta_bench.sweep.pending_plan import read_accepted_indexes, read_pending_plans

JobState = Literal["done", "running", "waiting", "failed"]
JOB_STATES: tuple[JobState, ...] = get_args(JobState)


@dataclass(frozen=True)
class JobStatus:
    summary: JobSummary
    state: JobState
    failure: JobFailure | None = None
    slurm_reason: str | None = None
    """Why the job's Slurm task is pending, if it is."""


@dataclass(frozen=True)
class SweepStatus:
    index: SweepIndex
    jobs: list[JobStatus]
    is_accepted: bool
    """False until the plan's verify job has passed."""


def load_sweep_statuses(output_directory: OutputDirectory) -> list[SweepStatus]:
    """Return the status of every accepted and pending plan in `output_directory`."""
    indexes = [(index, True) for index in read_accepted_indexes(output_directory)]
    indexes += [(index, False) for _, pending in read_pending_plans(output_directory) for index in pending.indexes]
    pending_keys = {*find_pending_keys(output_directory, index) for index, _ in indexes}
    queued_tasks = find_queued_tasks(output_directory, pending_keys)
    return [
        SweepStatus(
            index,
            [_get_job_status(output_directory, job, job.key in pending_keys, queued_tasks) for job in index.jobs],
            is_accepted,
        )
        for index, is_accepted in indexes
    ]


def _get_job_status(
    output_directory: OutputDirectory, job: JobSummary, is_pending: bool, queued_tasks: Mapping[str, QueuedTask]
) -> JobStatus:
    if not is_pending:
        return JobStatus(job, "done")
    if is_locked(output_directory.get_lock_path(job.key)):
        return JobStatus(job, "running")
    if (task := queued_tasks.get(job.key)) and task.state == "PENDING":
        return JobStatus(job, "waiting", slurm_reason=task.reason)
    if failure := JobFailure.load(output_directory, job.key):
        return JobStatus(job, "failed", failure)
    return JobStatus(job, "waiting")
