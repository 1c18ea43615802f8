"""A long-lived process that runs jobs on one device."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from types import ModuleType

from tta_bench.core.garbage_collection import freeze_imported_objects
from tta_bench.storage.failures import JobFailure
from tta_bench.sweep.job_runner import JobRunner, configure_job_process
from tta_bench.sweep.jobs.base import Job


class Worker:
    def __init__(self, runner: JobRunner, device: str) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP are not fork-safe
        self.device = device
        self.job: Job | None = None
        self.connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_jobs, args=(child_connection, runner, device), daemon=True)
        with _hide_main_module():
            self._process.start()
        child_connection.close()

    def submit_job(self, job: Job) -> None:
        self.job = job
        # A large job fills the pipe's buffer while a new worker is still importing, which would block the launcher.
        threading.Thread(target=self._send_job, args=(job,), daemon=True).start()

    def _send_job(self, job: Job) -> None:
        with suppress(OSError):  # `receive_result` reports a dead worker
            self.connection.send(job)

    def receive_result(self) -> JobFailure | None:
        """Block until the submitted job ends, and return its failure, or None if it succeeded."""
        self.job = None
        try:
            failure: JobFailure | None = self.connection.recv()
        except EOFError, OSError:
            self.stop()
            exit_code = self._process.exitcode or 0
            reason = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
            hint = ", which the out-of-memory killer sends" if exit_code == -signal.SIGKILL else ""
            return JobFailure(cause=f"the worker terminated with {reason}{hint}", kind="died")
        return failure

    def stop(self) -> None:
        """Kill the process. That is safe at any time, because jobs write their outputs atomically."""
        self._process.kill()
        self._process.join()


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep a spawned process from executing the user's script, which may call `run_sweep` at its top level."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _serve_jobs(connection: Connection, runner: JobRunner, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher stops its workers
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    configure_job_process()
    with suppress(EOFError, OSError):
        while True:
            with freeze_imported_objects():
                connection.send(runner.run(connection.recv(), device))
    gc.unfreeze()  # otherwise triton reports its frozen objects as leaks when the interpreter exits


def _exit_with_launcher() -> None:
    if launcher_process := multiprocessing.parent_process():
        launcher_process.join()
        os._exit(1)
