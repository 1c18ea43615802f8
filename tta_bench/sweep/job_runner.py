"""Runs one job under any launcher: it holds the job's lock, writes its log and stores its failure."""

import errno
import logging
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass

lazy import torch

from tta_bench.core.errors import InputError
from tta_bench.core.garbage_collection import freeze_imported_objects, pause_collection
from tta_bench.core.locking import hold_lock
from tta_bench.core.logs import capture_log_records
from tta_bench.core.plugins import ExportedEntry, import_plugins, install_entry
from tta_bench.data.images.decode import raise_pillow_pixel_limit
from tta_bench.models.names import Precision
from tta_bench.storage.failures import JobFailure
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.base import Job, JobContext, ResourceClass
from tta_bench.sweep.pending_plan import VALIDATION_STAGES
lazy from tta_bench.models.device import DeviceConfig, configure_process, release_memory

logger = logging.getLogger(__name__)


def configure_job_process() -> None:
    """Apply the process-wide settings of a worker or a Slurm task. Never call it in the user's process."""
    with pause_collection(), freeze_imported_objects():
        configure_process()  # imports torch
    raise_pillow_pixel_limit()


@dataclass(frozen=True)
class JobRunner:
    """Everything that a process needs to run a job."""

    output_directory: OutputDirectory
    plugins: tuple[str, ...]
    precision: Precision
    thread_count: int
    """For multi-threaded jobs. It affects the rounding of sums, so it must not depend on the number of workers."""
    exported_entries: tuple[ExportedEntry, ...] = ()

    def get_thread_count(self, job: Job, on_gpu: bool) -> int:
        return 1 if on_gpu or job.resource_class is ResourceClass.ONE_CORE else self.thread_count

    def run(self, job: Job, device: str | None = None) -> JobFailure | None:
        """Run `job` as `run_or_raise` does, and return its failure, or None if it succeeded."""
        try:
            self.run_or_raise(job, device)
        except Exception as error:
            return describe_failure(job, error)
        return None

    def run_or_raise(self, job: Job, device: str | None = None, redirect_output: bool = True) -> None:
        """Run `job` unless it is complete. An exception is stored as the job's failure and raised again.

        Args:
            job: A job whose dependencies are complete.
            device: The device for a job that can use a GPU. By default it is the current GPU, if there is one.
            redirect_output: Whether standard output and standard error go to the job's log, as log records do.
        """
        with ExitStack() as stack:
            stack.enter_context(hold_lock(self.output_directory.get_lock_path(job.key)))
            log_path = self.output_directory.get_log_path(job.key)
            log_file = stack.enter_context(log_path.open("a", buffering=1, encoding="utf-8", errors="replace"))
            stack.enter_context(capture_log_records(log_file))
            if redirect_output:
                stack.enter_context(redirect_stdout(log_file))
                stack.enter_context(redirect_stderr(log_file))
            try:
                self._run_locked(job, device)
            except Exception as error:
                with suppress(OSError):  # if the disk is full, only the launcher reports the failure
                    traceback.print_exc(file=log_file)
                    describe_failure(job, error).save(self.output_directory, job.key)
                raise

    def _run_locked(self, job: Job, device: str | None) -> None:
        self.output_directory.get_failure_path(job.key).unlink(missing_ok=True)
        import_plugins(self.plugins)
        for entry in self.exported_entries:
            install_entry(entry)
        if job.is_complete(self.output_directory):  # another launcher ran it
            return
        logger.info("Running: %s", job.title)
        for dependency in job.dependencies:
            if not dependency.is_complete(self.output_directory):
                raise RuntimeError(f"its dependency {dependency.title!r} is incomplete")
        can_use_gpu = job.resource_class is ResourceClass.ACCELERATOR
        device_config = DeviceConfig.select_device(self.precision, device if can_use_gpu else "cpu")
        if device_config.device.index is not None:
            torch.cuda.set_device(device_config.device)
        thread_count = self.get_thread_count(job, on_gpu=device_config.device.type == "cuda")
        torch.set_num_threads(thread_count)
        job.run(JobContext(self.output_directory, device_config, thread_count))
        if job.resource_class is not ResourceClass.ONE_CORE:
            release_memory()


def describe_failure(job: Job, error: Exception) -> JobFailure:
    """Classify the exception that `job` raised. The kind decides whether a launcher retries the job."""
    if isinstance(error, InputError):
        return JobFailure(cause=str(error), kind="refused" if job.stage in VALIDATION_STAGES else "error")
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return JobFailure(cause=cause, kind="memory")
    is_disk_full = isinstance(error, OSError) and error.errno in {errno.ENOSPC, errno.EDQUOT}
    return JobFailure(cause=cause, kind="disk" if is_disk_full else "error")
