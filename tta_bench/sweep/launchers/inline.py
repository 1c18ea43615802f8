"""The inline launcher: jobs run serially in the calling process, where debuggers and profilers work."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tta_bench.core.errors import InputError
from tta_bench.storage.failures import JobFailure
from tta_bench.sweep.job_runner import describe_failure
from tta_bench.sweep.launchers.base import AttachedLauncher, JobCallback, LaunchSettings


class InlineLauncher(AttachedLauncher):
    """Propagates the first exception of a job, and leaves standard output and standard error unredirected."""

    def __init__(self, settings: LaunchSettings) -> None:
        self._runner = settings.create_runner(torch.get_num_threads(), is_in_process=True)

    def wait(self, on_job_complete: JobCallback) -> dict[str, JobFailure]:
        refusals: dict[str, JobFailure] = {}
        refused_stage = None
        with _isolate_process_state():
            for job in self._jobs:
                if refused_stage not in {None, job.stage}:
                    break  # the refused stage runs to its end, so that one message lists every unreadable file
                try:
                    self._runner.run_or_raise(job, redirect_output=False)
                except (InputError, OSError) as error:
                    failure = describe_failure(job, error)
                    if failure.kind != "refused":
                        # The command line would report these two types without a traceback.
                        raise RuntimeError(f"the job {job.title!r} failed: {failure.cause}") from error
                    refusals[job.key], refused_stage = failure, job.stage
                except Exception as error:
                    error.add_note(f"Raised in the job {job.title!r}.")
                    raise
                else:
                    on_job_complete(job)
        return refusals


@contextmanager
def _isolate_process_state() -> Iterator[None]:
    """Give jobs the settings of a worker process, and restore the caller's settings and generators afterwards."""
    thread_count, default_dtype = torch.get_num_threads(), torch.get_default_dtype()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    cuda_devices = range(torch.cuda.device_count())
    try:
        torch.set_default_dtype(torch.float32)
        with (
            torch.random.fork_rng(cuda_devices),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False),
        ):
            yield
    finally:
        torch.set_num_threads(thread_count)
        torch.set_default_dtype(default_dtype)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
