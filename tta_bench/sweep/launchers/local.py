"""The local launcher: one pool of worker processes for the visible GPUs and the CPU cores."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait as wait_for_connections

import torch

from tta_bench.storage.failures import JobFailure
from tta_bench.sweep.jobs.base import STAGES, Job, ResourceClass
from tta_bench.sweep.launchers.base import AttachedLauncher, JobCallback, LaunchSettings
from tta_bench.sweep.launchers.config import ResourceConfig
from tta_bench.sweep.launchers.worker import Worker

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
CPU = "cpu"


def get_worker_limits(resources: ResourceConfig, core_count: int) -> dict[str, int]:
    """Return the maximum number of workers by device. CUDA's indices count only the visible GPUs."""
    gpu_limits = {f"cuda:{index}": resources.workers_per_gpu for index in range(torch.cuda.device_count())}
    return gpu_limits | {CPU: resources.workers or max(core_count - sum(gpu_limits.values()), 1)}


class LocalLauncher(AttachedLauncher):
    """Retries a job whose worker dies or runs out of memory, and continues with the other jobs after a failure."""

    def __init__(self, settings: LaunchSettings) -> None:
        core_count = torch.get_num_threads()
        self._runner = settings.create_runner(core_count)
        self._worker_limits = get_worker_limits(settings.resources, core_count)
        self._core_count = max(core_count, self._worker_limits[CPU], self._runner.thread_count)
        self._workers: list[Worker] = []

    def wait(self, on_job_complete: JobCallback) -> dict[str, JobFailure]:
        incomplete_keys = {job.key for job in self._jobs}
        dependency_keys = {job.key: {dependency.key for dependency in job.dependencies} for job in self._jobs}
        queue = sorted(self._jobs, key=_get_priority)
        attempt_counts: Counter[str] = Counter()
        failures: dict[str, JobFailure] = {}
        try:
            while True:
                queue = self._dispatch_ready_jobs(
                    queue, lambda job: dependency_keys[job.key].isdisjoint(incomplete_keys)
                )
                running = {worker.connection: (worker, worker.job) for worker in self._workers if worker.job}
                if not running:
                    return failures
                for connection in wait_for_connections(list(running)):
                    worker, job = running[connection]  # type: ignore[index]
                    attempt_counts[job.key] += 1
                    if (failure := worker.receive_result()) is None:
                        incomplete_keys.remove(job.key)
                        on_job_complete(job)
                        continue
                    worker.stop()  # a failed job may have left its CUDA context unusable
                    self._workers.remove(worker)
                    if failure.kind in {"died", "memory"} and attempt_counts[job.key] < MAX_ATTEMPTS:
                        logger.info("Retrying %s: %s", job.title, failure.cause)
                        # A job that ran out of memory is retried last, when fewer jobs share its device.
                        queue.insert(len(queue) if failure.kind == "memory" else 0, job)
                        continue
                    failures[job.key] = failure
                    with suppress(OSError):
                        failure.save(self._runner.output_directory, job.key)
                    if failure.kind == "disk":
                        return failures
        finally:
            for worker in self._workers:
                worker.stop()

    def _dispatch_ready_jobs(self, queue: list[Job], is_ready: Callable[[Job], bool]) -> list[Job]:
        """Submit each ready job for which a worker is available, and return the remaining queue."""
        remaining_jobs, saturated_classes = [], set()
        for job in queue:
            if job.resource_class not in saturated_classes and is_ready(job):
                if worker := self._acquire_worker(job):
                    logger.debug("Starting on %s: %s", worker.device, job.title)
                    worker.submit_job(job)
                    continue
                saturated_classes.add(job.resource_class)
            remaining_jobs.append(job)
        return remaining_jobs

    def _acquire_worker(self, job: Job) -> Worker | None:
        """Return an idle worker for `job`, starting one if necessary, or None if its device is at its limit."""
        job_counts = Counter(worker.device for worker in self._workers if worker.job)
        gpus = [device for device in self._worker_limits if device != CPU]
        if gpus and job.resource_class is ResourceClass.ACCELERATOR:
            device = min(gpus, key=job_counts.__getitem__)
        else:
            device = CPU
            cpu_jobs = [job, *(worker.job for worker in self._workers if worker.job and worker.device == CPU)]
            if sum(self._runner.get_thread_count(cpu_job, on_gpu=False) for cpu_job in cpu_jobs) > self._core_count:
                return None
        if job_counts[device] >= self._worker_limits[device]:
            return None
        for worker in self._workers:
            if worker.device == device and not worker.job:
                return worker
        self._workers.append(Worker(self._runner, device))
        return self._workers[-1]


def _get_priority(job: Job) -> tuple[bool, float]:
    """Return a sort key. Dependencies precede terminal jobs, which are sorted by descending cost.

    Among dependencies the latest stage is first, so that terminal jobs become ready while other models still train.
    """
    if job.stage == STAGES[-1]:
        return True, -job.estimated_cost
    return False, -STAGES.index(job.stage)
