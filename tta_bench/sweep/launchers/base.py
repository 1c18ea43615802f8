"""The interface that every launcher implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tta_bench.core.plugins import export_entry
from tta_bench.core.registry import Registry
from tta_bench.models.names import Precision
from tta_bench.storage.failures import JobFailure
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.job_runner import JobRunner
from tta_bench.sweep.jobs.base import Job
from tta_bench.sweep.launchers.config import ResourceConfig, SlurmConfig
from tta_bench.sweep.pending_plan import PendingPlan

MAX_DEFAULT_THREAD_COUNT = 8

type JobCallback = Callable[[Job], None]


@dataclass(frozen=True)
class LaunchSettings:
    """Everything that a launcher needs besides the jobs."""

    output_directory: OutputDirectory
    plugins: tuple[str, ...]
    precision: Precision
    resources: ResourceConfig
    slurm: SlurmConfig
    entry_names: Sequence[tuple[Registry[Any], str]] = ()
    """The registered algorithms and backbones that the jobs use."""
    pending_plans: Sequence[PendingPlan] = ()
    """The plans that await their verify jobs. A detached launcher must call `accept_if_current` after those jobs."""

    def create_runner(self, core_count: int, is_in_process: bool = False) -> JobRunner:
        """Return the runner for a machine with `core_count` cores.

        Unless `is_in_process`, it carries the entries that only this process has registered, such as a notebook's.
        """
        entry_names = () if is_in_process else self.entry_names
        entries = tuple(filter(None, (export_entry(registry, name, self.plugins) for registry, name in entry_names)))
        thread_count = self.resources.threads or min(core_count, MAX_DEFAULT_THREAD_COUNT)
        return JobRunner(self.output_directory, self.plugins, self.precision, thread_count, entries)


class Launcher(Protocol):
    """Runs each job after its dependencies. A job that depends on a failed job is not run."""

    is_detached: bool
    """Whether submitted jobs run even if `wait` is never called."""

    def submit(self, jobs: Sequence[Job]) -> None:
        """Enqueue the incomplete `jobs`, which are in the order of their stages; or raise and enqueue none."""

    def wait(self, on_job_complete: JobCallback) -> dict[str, JobFailure]:
        """Block until no submitted job can run, and return the failures by job key.

        Args:
            on_job_complete: Called in this process after each job that succeeds.
        """


class AttachedLauncher:
    """The base of the launchers whose jobs run only during `wait`."""

    is_detached = False
    _jobs: Sequence[Job] = ()

    def submit(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
