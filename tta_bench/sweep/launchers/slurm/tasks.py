"""Groups jobs into Slurm tasks."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from submitit.helpers import DelayedSubmission

from tta_bench.sweep.job_runner import JobRunner, configure_job_process
from tta_bench.sweep.jobs.base import Job, ResourceClass
from tta_bench.sweep.jobs.scoring import ScoringJob

_MAX_SHORT_JOB_COST = 50_000

type JobBatch = list[Job]
"""The jobs of one task."""


@dataclass(frozen=True)
class Task:
    """Jobs that run serially in one allocation and one process."""

    runner: JobRunner
    jobs: JobBatch
    device: str | None

    def __call__(self) -> None:
        configure_job_process()
        failed_titles = [job.title for job in self.jobs if self.runner.run(job, self.device)]
        if failed_titles:
            raise RuntimeError(f"failed: {'; '.join(failed_titles)}; see `tta-bench status`")

    def checkpoint(self) -> DelayedSubmission:
        """Make submitit requeue the task on preemption or timeout. Complete jobs are skipped, and training resumes."""
        return DelayedSubmission(self)


def group_jobs(jobs: Sequence[Job]) -> list[list[JobBatch]]:
    """Return, for each stage and resource class in the order of `jobs`, the batch of each of its tasks.

    The short jobs of one model and target share a task, because each takes less time than starting a process.
    """
    groups: dict[Hashable, dict[Hashable, JobBatch]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        batch_key: Hashable = job.key
        is_short = job.resource_class is ResourceClass.ONE_CORE and job.estimated_cost < _MAX_SHORT_JOB_COST
        if is_short and isinstance(job, ScoringJob):
            batch_key = (job.model.key, job.domains[0].name)
        groups[job.stage, job.resource_class][batch_key].append(job)
    return [list(batches.values()) for batches in groups.values()]


def merge_batches(groups: Sequence[list[JobBatch]], max_task_count: int) -> list[list[JobBatch]]:
    """Merge batches within the longest groups until at most `max_task_count` remain, and at least one in each."""
    max_length = max(min(max(map(len, groups), default=1), max_task_count), 1)
    while max_length > 1 and sum(min(len(group), max_length) for group in groups) > max_task_count:
        max_length -= 1
    return [
        [[*batch for batch in group[offset::max_length]] for offset in range(min(len(group), max_length))]
        for group in groups
    ]
