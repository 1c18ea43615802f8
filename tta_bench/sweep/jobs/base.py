"""A job is a function of its inputs, and its output is stored under a hash of their content."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from tta_bench.core.errors import InputError
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import JobSummary
from tta_bench.sweep.completion import is_job_complete

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import
    from tta_bench.models.device import DeviceConfig

STAGES = ("prepare", "verify", "train", "features", "summarise", "adapt")


class ResourceClass(Enum):
    """The hardware that a launcher gives a job."""

    ONE_CORE = "one core"
    CORES = "several cores"
    ACCELERATOR = "a GPU, or else several cores"


@dataclass(frozen=True)
class JobContext:
    """What a launcher provides to a running job."""

    output_directory: OutputDirectory
    device_config: DeviceConfig
    thread_count: int


def require_unchanged(description: object, expected: object, actual: object) -> None:
    """Refuse an input that changed after planning, whose output would be stored under the old input's key."""
    if expected != actual:
        raise InputError(f"{description} has changed since the sweep was planned; run the sweep again")


class Job(ABC):
    """One unit of work. A subclass holds immutable specifications; only `dependencies` refers to other jobs."""

    stage: ClassVar[str]
    """One of `STAGES`. A job depends only on jobs of earlier stages."""

    @property
    @abstractmethod
    def key(self) -> str:
        """A hash of the stage and of everything that the output depends on."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def get_output_path(self, output_directory: OutputDirectory) -> Path: ...

    @abstractmethod
    def run(self, context: JobContext) -> None: ...

    @property
    def dependencies(self) -> Sequence[Job]:
        return ()

    @property
    def record_keys(self) -> list[str]:
        """The records that the job writes."""
        return []

    @property
    def resource_class(self) -> ResourceClass:
        return ResourceClass.ACCELERATOR

    @property
    def estimated_cost(self) -> float:
        """A relative measure of its work, so that a launcher can start long jobs first."""
        return 0

    def summarize(self, output_directory: OutputDirectory) -> JobSummary:
        """Return the job as a sweep's index stores it."""
        output = self.get_output_path(output_directory).relative_to(output_directory.root).as_posix()
        dependency_keys = list(dict.fromkeys(job.key for job in self.dependencies))
        return JobSummary(key=self.key, stage=self.stage, title=self.title, output=output, needs=dependency_keys)

    def is_complete(self, output_directory: OutputDirectory) -> bool:
        return is_job_complete(output_directory, self.summarize(output_directory), self.record_keys)
