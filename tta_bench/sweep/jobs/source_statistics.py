"""Adds to a checkpoint the statistics of its source that algorithms and the site report require."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

lazy import torch

from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import hash_json
from tta_bench.core.locking import hold_lock
from tta_bench.core.plugins import get_algorithm_version
from tta_bench.core.versions import REFERENCE_VERSION, list_raised_versions
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import JobSummary
from tta_bench.sweep.jobs.base import Job, JobContext, require_unchanged
from tta_bench.sweep.jobs.features import FeaturesJob
from tta_bench.sweep.jobs.prepare import PrepareJob
from tta_bench.sweep.jobs.specs import DomainSpec, SourceModelSpec, VerificationSpec
from tta_bench.sweep.jobs.train import TrainJob
lazy from tta_bench.algorithms import algorithms
lazy from tta_bench.algorithms.parts.source_model import add_statistics_namespace
lazy from tta_bench.evaluation.screening.screener import ImageScreener
lazy from tta_bench.models.checkpoints import Checkpoint
lazy from tta_bench.sweep.jobs.domain_loading import create_source_loader
lazy from tta_bench.sweep.jobs.site_loading import load_cached_sites

_REFERENCE_SUMMARY = {"source reference": str(REFERENCE_VERSION)}


def get_statistics_versions() -> dict[str, str]:
    """Return the version of every registered algorithm's source statistics, so that a checkpoint serves them all."""
    return {name: _get_statistics_version(name) for name in algorithms if algorithms[name].has_source_statistics()}


def _get_statistics_version(algorithm_name: str) -> str:
    return "+".join([get_algorithm_version(algorithms[algorithm_name]), *list_raised_versions("features")])


@dataclass(frozen=True, eq=False)
class SourceStatisticsJob(Job):
    stage = "summarise"

    model: SourceModelSpec
    verification: VerificationSpec
    statistics_versions: dict[str, str]

    @cached_property
    def key(self) -> str:
        return hash_json(self.stage, (self.model.key, self.statistics_versions | _REFERENCE_SUMMARY))

    @property
    def title(self) -> str:
        return f"summarise {self.model.name}"

    @property
    def dependencies(self) -> Sequence[Job]:
        return [
            TrainJob(self.model, self.verification),
            *map(PrepareJob, self.model.source),
            FeaturesJob(DomainSpec(self.model), self.verification),
        ]

    def get_output_path(self, output_directory: OutputDirectory) -> Path:
        return self.model.get_checkpoint_path(output_directory)

    def summarize(self, output_directory: OutputDirectory) -> JobSummary:
        versions = self.statistics_versions | _REFERENCE_SUMMARY
        return super().summarize(output_directory).model_copy(update={"statistics_versions": versions})

    def run(self, context: JobContext) -> None:
        output_directory = context.output_directory
        checkpoint_path = self.get_output_path(output_directory)
        source_loader = create_source_loader(self.model, context)
        labels = source_loader.load_example_labels()
        with hold_lock(output_directory.get_lock_path(self.model.key)), torch.no_grad():
            checkpoint = Checkpoint.load(checkpoint_path)
            for name, version in self.statistics_versions.items():
                if checkpoint.metadata.summaries.get(name) != version:
                    require_unchanged(f"the algorithm {name}", version, _get_statistics_version(name))
                    statistics = algorithms[name].compute_source_statistics(source_loader.source, labels)
                    checkpoint.statistics.update(add_statistics_namespace(name, statistics))
                    checkpoint.metadata.summaries[name] = version
            if not _REFERENCE_SUMMARY.items() <= checkpoint.metadata.summaries.items():
                source = load_cached_sites(self.model.source, output_directory)
                screener = ImageScreener(checkpoint, context.device_config.device)
                checkpoint = replace(checkpoint, reference=screener.compute_reference(source.pixels, source.labels))
                checkpoint.metadata.summaries.update(_REFERENCE_SUMMARY)
            checkpoint.save(checkpoint_path)
        write_atomic(output_directory.get_marker_path(self.key), "")
