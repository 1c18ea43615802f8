"""The Slurm launcher: job arrays chained by dependencies, which run without the launching process."""

import io
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr, suppress
from itertools import batched

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from tta_bench.core.errors import InputError
from tta_bench.core.locking import hold_lock
from tta_bench.storage.failures import JobFailure
from tta_bench.sweep.jobs.base import Job, ResourceClass
from tta_bench.sweep.launchers.base import MAX_DEFAULT_THREAD_COUNT, JobCallback, LaunchSettings
from tta_bench.sweep.launchers.slurm.allocation import Allocation, select_allocation
from tta_bench.sweep.launchers.slurm.cluster import Cluster
from tta_bench.sweep.launchers.slurm.commands import (
    QueuedTask,
    SlurmCommandError,
    exclude_caller_variables,
    load_task_ids,
    read_queue,
    run_slurm_command,
    save_task_ids,
)
from tta_bench.sweep.launchers.slurm.tasks import JobBatch, Task, group_jobs, merge_batches

logger = logging.getLogger(__name__)

_MAX_TIMEOUTS = 20
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1, 30
_ROUTINE_REASONS = {"None", "Dependency", "JobArrayTaskLimit", "BeginTime"}


class SlurmLauncher:
    """Submits every task or none, within the cluster's limits, whatever the caller's environment."""

    is_detached = True

    def __init__(self, settings: LaunchSettings) -> None:
        self._settings = settings
        self._output_directory = settings.output_directory
        self._log_directory = settings.output_directory.slurm_directory / "logs"
        self._cluster = Cluster(settings.slurm)
        self._cpu_allocation = select_allocation(settings.slurm, self._cluster, can_use_gpu=False)
        self._gpu_allocation = select_allocation(settings.slurm, self._cluster, can_use_gpu=True)
        core_count = self._cluster.get_limits(self._cpu_allocation.partition).max_cpu_count
        self._runner = settings.create_runner(core_count or MAX_DEFAULT_THREAD_COUNT)
        self._jobs: Sequence[Job] = ()
        self._task_ids: dict[str, str] = {}
        """The ID of the task that runs each job, by job key."""
        self._new_array_ids: list[str] = []

    def submit(self, jobs: Sequence[Job]) -> None:
        """Submit the jobs that no earlier launcher left in the queue."""
        self._jobs = jobs
        with hold_lock(self._output_directory.slurm_directory / "submitting.lock"):
            queue = read_queue()
            previous_task_ids = load_task_ids(self._output_directory)
            self._task_ids = {key: task_id for key, task_id in previous_task_ids.items() if task_id in queue}
            pending_plans = [plan for plan in self._settings.pending_plans if plan.key not in self._task_ids]
            groups = self._fit_submission_limit(
                group_jobs([job for job in jobs if job.key not in self._task_ids]), len(pending_plans)
            )
            try:
                for group in groups:
                    for batches in batched(group, self._cluster.max_array_length, strict=False):
                        self._submit_batches(batches)
                for plan in pending_plans:
                    [self._task_ids[plan.key]] = self._submit_array(
                        "accept", [plan.accept_if_current], plan.verify_jobs, self._cpu_allocation, cpu_count=1
                    )
                if self._new_array_ids:  # they were submitted on hold, so that none starts if a later one is rejected
                    run_slurm_command("scontrol", "release", ",".join(self._new_array_ids))
                save_task_ids(self._output_directory, self._task_ids)
            except BaseException:
                self._cancel_tasks(self._new_array_ids)
                raise
        self._log_capped_time_limits()
        logger.info(
            "The jobs are in Slurm's queue, and run even if you log out. See: tta-bench status %s",
            self._output_directory.root,
        )

    def _fit_submission_limit(self, groups: list[list[JobBatch]], extra_task_count: int) -> list[list[JobBatch]]:
        free_count = self._cluster.count_free_task_slots(
            [self._cpu_allocation.partition, self._gpu_allocation.partition]
        )
        required_count = len(groups) + extra_task_count
        if free_count is None or required_count == 0:
            return groups
        if free_count < required_count:
            raise InputError(
                f"the sweep requires at least {required_count} Slurm tasks, and the cluster's MaxSubmitJobs or "
                f"MaxJobCount allows {max(free_count, 0)} more; nothing was submitted"
            )
        return merge_batches(groups, free_count - extra_task_count)

    def _submit_batches(self, batches: Sequence[JobBatch]) -> None:
        first_job = batches[0][0]
        can_use_gpu = first_job.resource_class is ResourceClass.ACCELERATOR
        allocation = self._gpu_allocation if can_use_gpu else self._cpu_allocation
        task_ids = self._submit_array(
            first_job.stage,
            [Task(self._runner, batch, allocation.device) for batch in batches],
            [*job.dependencies for batch in batches for job in batch],
            allocation,
            self._runner.get_thread_count(first_job, allocation.requests_gpu),
        )
        for batch, task_id in zip(batches, task_ids, strict=True):
            self._task_ids |= {job.key: task_id for job in batch}

    def _submit_array(
        self,
        stage: str,
        tasks: Sequence[Callable[[], None]],
        dependencies: Iterable[Job],
        allocation: Allocation,
        cpu_count: int,
    ) -> list[str]:
        """Submit `tasks` as one held array that starts after `dependencies`, and return the task IDs."""
        array_ids = {_get_array_id(self._task_ids[job.key]) for job in dependencies if job.key in self._task_ids}
        executor = submitit.SlurmExecutor(self._log_directory, max_num_timeout=_MAX_TIMEOUTS)
        executor.update_parameters(
            job_name=f"tta-{stage}",
            # With afterok, one failed model would block every other; a job checks its own dependencies.
            dependency=":".join(["afterany", *sorted(array_ids)]) if array_ids else None,
            **allocation.get_submitit_parameters(cpu_count),
        )
        try:
            with exclude_caller_variables(), redirect_stderr(io.StringIO()):  # submitit also prints sbatch's error
                task_ids = [slurm_job.job_id for slurm_job in executor.submit_array(tasks)]
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(f"Slurm refused the {stage} jobs, and nothing was left queued: {error}") from None
        self._new_array_ids.append(_get_array_id(task_ids[0]))
        return task_ids

    def _log_capped_time_limits(self) -> None:
        config = self._settings.slurm
        level = logging.WARNING if "minutes" in config.model_fields_set else logging.INFO
        allocations = (self._cpu_allocation, self._gpu_allocation)
        for partition, minutes in {allocation.partition: allocation.minutes for allocation in allocations}.items():
            if minutes < config.minutes:
                message = "slurm.minutes is %d, over the limit of the partition %s; its jobs request %d minutes."
                logger.log(level, message, config.minutes, partition or "(default)", minutes)

    def _cancel_tasks(self, task_ids: Sequence[str]) -> None:
        if task_ids:
            try:
                run_slurm_command("scancel", *task_ids)
            except SlurmCommandError as error:
                logger.warning("%s", error)

    def wait(self, on_job_complete: JobCallback) -> dict[str, JobFailure]:
        failures: dict[str, JobFailure] = {}
        unsuccessful_keys: set[str] = set()
        logged_reasons = set(_ROUTINE_REASONS)
        queued_jobs, start_time = list(self._jobs), time.monotonic()
        while queued_jobs:
            time.sleep(min(_MIN_POLL_SECONDS + (time.monotonic() - start_time) / 60, _MAX_POLL_SECONDS))
            try:
                queue = read_queue()
            except SlurmCommandError as error:  # squeue fails transiently when slurmctld is overloaded
                logger.warning("%s; retrying", error)
                continue
            remaining_jobs, blocked_task_ids = [], set()
            for job in queued_jobs:  # dependencies precede their dependents
                if any(dependency.key in unsuccessful_keys for dependency in job.dependencies):
                    unsuccessful_keys.add(job.key)
                    blocked_task_ids.add(self._task_ids[job.key])
                elif self._task_ids[job.key] in queue:
                    remaining_jobs.append(job)
                elif job.is_complete(self._output_directory):
                    on_job_complete(job)
                else:
                    unsuccessful_keys.add(job.key)
                    failures[job.key] = self._load_failure(job)
            queued_jobs = remaining_jobs
            if blocked_task_ids:
                self._cancel_blocked_tasks(blocked_task_ids & queue.keys(), unsuccessful_keys)
            _log_new_reasons([queue[self._task_ids[job.key]] for job in queued_jobs], logged_reasons)
        # This process has accepted or discarded the pending plans itself.
        accept_task_ids = {self._task_ids[plan.key] for plan in self._settings.pending_plans}
        with suppress(SlurmCommandError):
            self._cancel_tasks(sorted(accept_task_ids & read_queue().keys()))
        return failures

    def _cancel_blocked_tasks(self, task_ids: set[str], unsuccessful_keys: set[str]) -> None:
        """Cancel those of `task_ids` in which every job depends on a failed job."""
        runnable_task_ids = {task_id for key, task_id in self._task_ids.items() if key not in unsuccessful_keys}
        self._cancel_tasks(sorted(task_ids - runnable_task_ids))

    def _load_failure(self, job: Job) -> JobFailure:
        if failure := JobFailure.load(self._output_directory, job.key):
            return failure
        cause = f"Slurm task {self._task_ids[job.key]} ended without a result; see its log in {self._log_directory}"
        failure = JobFailure(cause=cause, kind="died")
        with suppress(OSError):
            failure.save(self._output_directory, job.key)
        return failure


def _get_array_id(task_id: str) -> str:
    return task_id.partition("_")[0]


def _log_new_reasons(tasks: Iterable[QueuedTask], logged_reasons: set[str]) -> None:
    for task in tasks:
        if task.state == "PENDING" and task.reason not in logged_reasons:
            logged_reasons.add(task.reason)
            logger.info("Tasks are pending in Slurm with the reason %s.", task.reason)
