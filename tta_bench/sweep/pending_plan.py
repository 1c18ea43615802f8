"""Plans whose verify job has not passed yet.

A plan is saved only after its verify job has passed, so a refused sweep changes no table.
Until then it is stored apart, where `status` and `clean` read it and `collect` does not.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from tta_bench.core.hashing import hash_json
from tta_bench.storage.documents import CorruptFileError, read_document, write_document
from tta_bench.storage.failures import JobFailure
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import SweepIndex, list_index_paths, read_indexes
from tta_bench.sweep.launchers.slurm.commands import find_queued_tasks

if TYPE_CHECKING:  # `dataclass` would resolve lazy imports, and `status` must not import torch
    from tta_bench.sweep.jobs.base import Job
    from tta_bench.sweep.plan import SweepPlan

logger = logging.getLogger(__name__)

VALIDATION_STAGES = {"prepare", "verify"}
"""An InputError in one of these stages refuses the sweep."""


class PendingIndexes(BaseModel):
    """The stored form of a pending plan."""

    indexes: list[SweepIndex]

    def is_refused(self, output_directory: OutputDirectory) -> bool:
        keys = {job.key for index in self.indexes for job in index.jobs if job.stage in VALIDATION_STAGES}
        failures = (JobFailure.load(output_directory, key) for key in keys)
        return any(failure and failure.kind == "refused" for failure in failures)


@dataclass(frozen=True, eq=False)
class PendingPlan:
    plan: SweepPlan
    verify_jobs: tuple[Job, ...]
    """The plan's incomplete verify jobs."""

    @cached_property
    def key(self) -> str:
        """Equal for every launch of the same plan."""
        return hash_json([index.model_dump(mode="json", exclude={"planned_at"}) for index in self.plan.indexes])

    @property
    def path(self) -> Path:
        return _get_pending_directory(self.plan.output_directory) / f"{self.key}.json"

    def is_verified(self) -> bool:
        return all(job.is_complete(self.plan.output_directory) for job in self.verify_jobs)

    def store(self) -> None:
        write_document(self.path, PendingIndexes(indexes=list(self.plan.indexes)))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    def accept(self) -> None:
        """Save the plan, and discard the earlier pending plans that it supersedes."""
        self.plan.save()
        self.discard()
        for path, other in read_pending_plans(self.plan.output_directory):
            if self._supersedes(path.stem, other):
                path.unlink(missing_ok=True)

    def _supersedes(self, other_key: str, other: PendingIndexes) -> bool:
        """An earlier plan of the same sweep is kept only while Slurm is due to accept it, and its data is current."""
        output_directory, index, other_index = self.plan.output_directory, self.plan.indexes[0], other.indexes[0]
        if other_index.name != index.name or other_index.planned_at > index.planned_at:
            return False
        if other.is_refused(output_directory):
            return True
        if other_index.key != index.key:
            return False
        contents = {site.name: site.content for site in (*index.source, *index.targets)}
        other_sites = (*other_index.source, *other_index.targets)
        is_stale = any(contents.get(site.name, site.content) != site.content for site in other_sites)
        return is_stale or not find_queued_tasks(output_directory, {other_key})

    def accept_if_current(self) -> None:
        """Accept the plan if it is verified, unless a later plan has superseded it."""
        if self.path.exists() and self.is_verified():
            self.accept()


def read_pending_plans(output_directory: OutputDirectory) -> Iterator[tuple[Path, PendingIndexes]]:
    for path in sorted(_get_pending_directory(output_directory).glob("[!.]*.json")):
        try:
            yield path, read_document(path, PendingIndexes)
        except FileNotFoundError:  # accepted since the directory was listed
            pass
        except CorruptFileError as error:
            logger.warning("%s", error)


def read_accepted_indexes(output_directory: OutputDirectory) -> list[SweepIndex]:
    """Return what `read_indexes` does, or an empty list if the directory holds only pending plans."""
    has_pending_plans = any(read_pending_plans(output_directory))
    if has_pending_plans and not list_index_paths(output_directory):
        return []
    return read_indexes(output_directory)


def _get_pending_directory(output_directory: OutputDirectory) -> Path:
    return output_directory.jobs_directory / "pending"
